"""Recognises a function that is one matrix product, whatever the order of its loops."""

from math import prod

from meshloom.ir.affine import Affine
from meshloom.ir.function import ArrayVar, Function
from meshloom.ir.layout import Digit, Layout
from meshloom.mapping.lowering.linear import Form, Forms
from meshloom.mapping.lowering.nest import Demand, Loop, Nest, Put, Value, around, walk


def product_windows(function: Function, nest: Nest, forms: Forms) -> dict[str, Layout] | None:
    """The windows of `design.loop_product`, if the nest does nothing else. Its sums must be partial carries.

    The sum is kept in C, which may first be cleared, or in a variable that is then stored or added to C.
    """
    arrays = {array.name: array for array in function.arrays}
    puts = [item for item in walk(nest.body) if isinstance(item, Put)]
    if nest.outputs or not 1 <= len(puts) <= 2 or any(isinstance(item, Demand) for item in walk(nest.body)):
        return None
    *clearing, put = puts
    if not all(each.guard.constant and each.array == put.array for each in puts):
        return None
    term, adds = _without_old(put)
    nested = around(put.scope)
    in_variable = term.op == "final"
    if in_variable:
        carry = term.detail
        if carry.role != "partial" or carry.next.op not in ("add", "fadd") or carry.loop.scope is not put.scope:
            return None
        term, nested = next(arg for arg in carry.next.args if arg is not carry.value), [*nested, carry.loop]
    elif not adds:
        return None
    if term.op not in ("mul", "fmul") or any(arg.op != "load" or arg.detail == put.array for arg in term.args):
        return None
    found = [_strides(arrays[load.detail], load.args, nested, forms) for load in term.args]
    windows = _windows([*found, _strides(arrays[put.array], put.index, nested, forms)], nested, forms)
    if windows is None or (in_variable and windows[1] is not nested[-1]):
        return None
    if clearing and not _clears(clearing[0], put, windows[1], arrays[put.array], forms):
        return None
    starts_empty = clearing or not adds or arrays[put.array].role == "local"
    return windows[0] if starts_empty else windows[0] | {"addend": windows[0]["C"]}


def _without_old(put: Put) -> tuple[Value, bool]:
    """What is stored, apart from the element's own former value, and whether that is added."""
    for old, rest in (put.value.args, put.value.args[::-1]) if put.value.op in ("add", "fadd") else ():
        if old.op == "load" and old.detail == put.array and old.args == put.index and old.scope is put.scope:
            return rest, True
    return put.value, False


_Strides = tuple[str, int, dict[Loop, int]]
"""An array, the first element that is used, and the elements from one iteration of each loop to the next."""


def _strides(array: ArrayVar, index: tuple[Value, ...], nested: list[Loop], forms: Forms) -> _Strides | None:
    """None unless the loops alone decide the index, and keep it inside the array."""
    flat: Form = Affine()
    for axis, value in enumerate(index):
        low, high = forms.interval(forms.of(value))
        if low < 0 or high >= array.shape[axis]:
            return None
        flat = flat.plus(forms.of(value), prod(array.shape[axis + 1 :]))
    first = flat.const
    strides: dict[Loop, int] = {}
    for loop in nested:
        values = forms.values(loop)
        if not values or not loop.guard.constant:
            return None
        coefficient = flat.coefficient(loop.index)
        first += coefficient * values[0]
        strides |= {loop: coefficient * values.step} if coefficient else {}
    return (array.name, first, strides) if all(stride > 0 for stride in strides.values()) else None


def _windows(found: list[_Strides | None], nested: list[Loop], forms: Forms) -> tuple[dict[str, Layout], Loop] | None:
    """The windows, and the loop of the sum. Which of A, B and C a loop moves says what it is."""
    if not all(found):
        return None
    a, b, c = filter(None, found)
    roles = {tuple(loop in each[2] for each in (a, b, c)): loop for loop in nested}
    batch, i, j, k = (
        roles.get(role) for role in ((True,) * 3, (True, False, True), (False, True, True), (True, True, False))
    )
    if not i or not j or not k or len(nested) != 3 + bool(batch):
        return None
    if c[2][i] < c[2][j]:
        a, b, i, j = b, a, j, i
    sizes = {loop: len(forms.values(loop) or ()) for loop in nested}
    reach = 0
    for loop in sorted(c[2], key=c[2].__getitem__):
        if c[2][loop] <= reach:
            return None
        reach += c[2][loop] * (sizes[loop] - 1)

    def window(operand: _Strides, *axes: Loop | None) -> Layout:
        digits = (Digit(sizes[loop], operand[2][loop]) if loop else Digit(1, 0) for loop in axes)
        return Layout(operand[0], tuple((digit,) for digit in digits), operand[1])

    return {"A": window(a, batch, i, k), "B": window(b, batch, k, j), "C": window(c, batch, i, j)}, k


def _clears(zeroing: Put, put: Put, summing: Loop, array: ArrayVar, forms: Forms) -> bool:
    """Whether the first store zeroes just the elements that the second sums into, each before its sum starts."""
    if zeroing.value.constant != 0 or summing in around(zeroing.scope):
        return False
    shapes = []
    for each in (zeroing, put):
        found = _strides(array, each.index, around(each.scope), forms)
        if found is None:
            return False
        common = [found[2].get(loop) for loop in around(zeroing.scope) if loop in around(put.scope)]
        shapes.append(
            (found[1], common, sorted((stride, len(forms.values(loop) or ())) for loop, stride in found[2].items()))
        )
    return shapes[0] == shapes[1]
