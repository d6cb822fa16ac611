"""A function is the matrix product that its design's windows describe.

Its effects must come down to `C[c] += A[a] * B[b]` over a box of loops, perhaps after C is cleared. Each loop is then
one dimension of the product, with the same trips and the same three strides.
"""

from collections import Counter
from typing import NamedTuple

from meshloom.design.design import Design, Phase
from meshloom.ir.function import Function
from meshloom.ir.gemm import MAX_DIMENSION
from meshloom.ir.layout import Layout
from meshloom.verify.findings import Findings, Refuted, Undecided, require
from meshloom.verify.loop_product.effects import Effect, Effects, Element, Linear, Operation, Running, Value


class _Update(NamedTuple):
    """`result` gains the product of `factors` in every trip of `loops`. The stores of `cleared` must zero it first."""

    loops: tuple[tuple[int, int], ...]
    result: Element
    factors: tuple[Value, ...]
    cleared: list[Effect]


def check(design: Design, findings: Findings) -> None:
    function = design.workload
    assert isinstance(function, Function)
    require(len(design.phases) == 1, "a function that is a product takes one phase")
    windows = _windows(design.phases[0])
    arrays = {array.name: array for array in function.arrays}
    _tensors(design, function)
    kinds = {arrays[window.tensor].precision.is_float for window in windows.values()}
    require(len(kinds) == 1, "the product mixes floats and integers")
    effects = Effects(function)
    update = _update(effects.found, "f" if True in kinds else "")
    cleared = [each for each in update.cleared if isinstance(each.target, Element)]
    result = windows["C"]
    require(result.tensor not in (windows["A"].tensor, windows["B"].tensor), "the product overwrites an operand")
    require(_is_one_to_one(result), "two elements of the product share an address")
    same = any(_matches(update, factors, windows) for factors in (update.factors, update.factors[::-1]))
    require(same, "equivalence: the windows are not the elements that the source multiplies and stores")
    require(all(_clears(each, update) for each in cleared), "the source clears other elements than it sums")
    counts = not cleared and arrays[result.tensor].role == "parameter"
    addend = windows.get("addend")
    require(addend == (result if counts else None), "equivalence: the design starts its sums from other values")
    if addend and True in kinds:
        require(not design.options.ordered_floats, "the sums start from 0 and not from C, against --ordered-floats")
        findings.assume(f"the former value of '{result.tensor}' may be added last to its float sum")
    findings.steps += len(effects.found)
    findings.prove("equivalence: the source's loops are the product that the design computes")
    findings.assume("the front end read the source rightly")
    findings.assume("the source ends without an error")
    for name, value in effects.fixed.items():
        findings.assume(f"'{name}' is {value}, which the design's sizes have built in")


def _windows(phase: Phase) -> dict[str, Layout]:
    windows = phase.windows
    require(windows.keys() - {"addend"} == {"A", "B", "C"}, "a product's windows are A, B, C and perhaps its addend")
    for name, window in windows.items():
        plain = [len(axis) for axis in window.axes] == [1, 1, 1] and not window.borders
        require(plain and all(0 < size <= MAX_DIMENSION for size in window.shape), f"window {name} is not a matrix")
    return windows


def _tensors(design: Design, function: Function) -> None:
    """Each tensor is an array of the function, that comes in if it is a parameter and goes out if it is a result."""
    arrays = {array.name: array for array in function.arrays}
    returned = {result.name for result in function.results}
    if not returned <= arrays.keys() or any(result.length for result in function.results):
        raise Undecided("the function returns something other than whole arrays")
    tensors = {tensor.name: tensor for tensor in design.tensors}
    written = design.phases[0].windows["C"].tensor
    for name, tensor in tensors.items():
        array = arrays.get(name)
        if array is None or (array.precision, array.shape) != (tensor.precision, tensor.shape):
            raise Refuted(f"tensor '{name}' is no array of the function")
        comes_in, goes_out = tensor.role in ("input", "inout"), tensor.role in ("output", "inout")
        wanted = name in returned or (array.writes_through and name == written)
        require(comes_in == (array.role == "parameter") and goes_out >= wanted, f"tensor '{name}' has the wrong role")
        require(tensor.role != "input" or name != written, f"the product overwrites the input '{name}'")
    require(returned <= tensors.keys(), "a returned array has no tensor")
    on_chip = any(buffer.name in tensors for buffer in design.phases[0].buffers)
    if on_chip or any(tensor.tier == "sram" for tensor in design.tensors):
        raise Undecided("a function's product has an array on the chip")


def _update(effects: list[Effect], prefix: str) -> _Update:
    """The effects as one update. A running sum that is stored after its loop updates the element that it goes to."""
    match effects:
        case [*cleared, Effect(loops, Element() as result, value)] if factors := _factors(value, result, prefix):
            return _Update(loops, result, factors, cleared)
        case [*cleared, Effect(outer, Running() as total, first), step, Effect(last, Element() as result, stored)]:
            inside = outer == last == step.loops[: len(outer)] and step.target == total
            if inside and (factors := _factors(step.value, total, prefix)):
                if _is_zero(first) and stored == total:
                    return _Update(step.loops, result, factors, [*cleared, Effect(outer, result, first)])
                added = _is_zero(first) and _added_to(stored, result, prefix) == total
                if added or (first == result and stored == total):
                    return _Update(step.loops, result, factors, cleared)
    raise Undecided("the source is not a sum of products")


def _is_zero(value: Value) -> bool:
    return value in (Linear(0), 0.0)


def _added_to(value: Value, total: Value, prefix: str) -> Value | None:
    match value:
        case Operation(op, (a, b)) if op == f"{prefix}add" and total in (a, b):
            return b if a == total else a
    return None


def _factors(value: Value, total: Value, prefix: str) -> tuple[Value, ...] | None:
    term = _added_to(value, total, prefix)
    return term.args if isinstance(term, Operation) and term.op == f"{prefix}mul" and len(term.args) == 2 else None


def _matches(update: _Update, factors: tuple[Value, ...], windows: dict[str, Layout]) -> bool:
    elements = [each for each in (*factors, update.result) if isinstance(each, Element)]
    a, b, c = (windows[name] for name in "ABC")
    if [(each.array, each.address.const) for each in elements] != [(at.tensor, at.offset) for at in (a, b, c)]:
        return False
    strides = [dict(each.address.strides) for each in elements]
    loops = Counter((trips, *(each.get(loop, 0) for each in strides)) for loop, trips in update.loops if trips > 1)
    (a_batch, a_row, a_k), (b_batch, b_k, b_column), (c_batch, c_row, c_column) = (
        [axis[0].stride for axis in window.axes] for window in (a, b, c)
    )
    batch, m, n = c.shape
    dimensions = (
        (batch, a_batch, b_batch, c_batch),
        (m, a_row, 0, c_row),
        (n, 0, b_column, c_column),
        (a.shape[2], a_k, b_k, 0),
    )
    return loops == Counter(each for each in dimensions if each[0] > 1)


def _is_one_to_one(window: Layout) -> bool:
    reach = 0
    for stride, size in sorted((abs(axis[0].stride), axis[0].size) for axis in window.axes if axis[0].size > 1):
        if stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


def _clears(store: Effect, update: _Update) -> bool:
    """Whether, in each trip of the loops that they share, an earlier store zeroes just what the update then sums."""
    if not isinstance(store.target, Element) or not _is_zero(store.value):
        return False
    shared = {loop for loop in store.loops if loop in update.loops and loop[1] > 1}

    def reach(loops: tuple[tuple[int, int], ...], element: Element) -> object:
        strides = dict(element.address.strides)
        moving = [(loop, strides[loop[0]]) for loop in loops if loop[0] in strides]
        steps = Counter((loop if loop in shared else loop[1], stride) for loop, stride in moving)
        return element.array, element.address.const, steps

    apart = all(number in dict(update.result.address.strides) for number, _ in shared)
    return apart and reach(store.loops, store.target) == reach(update.loops, update.result)
