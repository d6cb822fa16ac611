"""Turns each access into base-and-index form, and finds the order that accesses must keep."""

from collections.abc import Iterator
from itertools import combinations
from math import prod
from typing import NamedTuple, TypeGuard

from meshloom.errors import Span
from meshloom.ir.function import Function
from meshloom.mapping.lowering.linear import ZERO, Form
from meshloom.mapping.lowering.nest import Item, Loop, Nest, Put, Value, depth
from meshloom.mapping.lowering.order import Ordered
from meshloom.mapping.lowering.values import Values

Access = Value | Put


class Address(NamedTuple):
    """The element that an access reaches is the sum of its two operands and `offset`, which comes to `form`. The
    axes in `checked` pass through a cell that checks their range."""

    array: str
    offset: int
    form: Form
    checked: tuple[int, ...]

    def stride(self, loop: Loop | None) -> int | None:
        """Elements from one iteration of `loop` to the next; None if that varies."""
        if loop is None:
            return 0
        if any(term.scope is loop and term.op != "index" for term in self.form.terms):
            return None
        return self.form.terms.get(loop.index, 0) * loop.step if loop.bounds else 0


def flatten(function: Function, nest: Nest, values: Values) -> dict[Access, Address]:
    """Rewrites the index of every access in place, as the part that outer loops decide and the rest.

    The port checks the address against the whole array. So only an axis after the first needs a check of its own,
    and only where the loops' ranges do not settle it.
    """
    shapes = {array.name: array.shape for array in function.arrays}
    steps = Ordered(nest.body, nest.outputs.values(), None, False).steps
    operands: dict[Access, tuple[Value, ...]] = {}
    addresses: dict[Access, Address] = {}
    for access in (item for items in steps.values() for item in items if is_access(item)):
        array, index = (access.array, access.index) if isinstance(access, Put) else (access.detail, access.args)
        shape, built, meant, axes = shapes[array], ZERO, ZERO, []
        for axis, position in enumerate(index):
            form = seen = values.forms.of(position)
            low, high = values.forms.interval(form)
            if axis and not 0 <= low <= high < shape[axis]:
                exact = values.apply("add", (_sum(form, values, access.span), values.const(form.const)), access.span)
                checked = values.node("bound", (exact, values.const(shape[axis])), "int", access.span)
                form = Form(0, {checked: 1})
                axes.append(axis)
                seen = seen if checked.scope is access.scope else form
            built, meant = built.plus(form, prod(shape[axis + 1 :])), meant.plus(seen, prod(shape[axis + 1 :]))
        inner = sorted(built.terms, key=lambda term: (depth(term.scope), term.serial))[-1:]
        parts = built.without(inner), Form(0, {term: built.terms[term] for term in inner})
        operands[access] = tuple(_sum(part, values, access.span) for part in parts)
        addresses[access] = Address(array, built.const, meant, tuple(axes))
    # Last, since a linear form cannot be read through a load whose operands are younger than itself.
    for access, pair in operands.items():
        if isinstance(access, Put):
            access.index = pair
        else:
            access.args = pair
    return addresses


def is_access(item: Item) -> TypeGuard[Access]:
    return isinstance(item, Put) or (isinstance(item, Value) and item.op == "load")


def _sum(form: Form, values: Values, span: Span) -> Value:
    """The form without its constant, outer terms first so that their sum leaves the inner loops."""
    total = None
    for term in sorted(form.terms, key=lambda term: (depth(term.scope), term.serial)):
        scaled = values.apply("mul", (term, values.const(form.terms[term])), span)
        total = values.apply("add", (total, scaled), span) if total else scaled
    return total or values.const(0)


def conflicts(
    accesses: list[Access], addresses: dict[Access, Address], loop: Loop | None
) -> Iterator[tuple[Access, Access, int]]:
    """(earlier, later, iterations between) for the accesses of one body that may reach the same element."""
    for first, second in combinations(accesses, 2):
        a, b = addresses[first], addresses[second]
        if a.array != b.array or not (isinstance(first, Put) or isinstance(second, Put)):
            continue
        gap, stride = a.form.plus(b.form, -1), a.stride(loop)
        unknown = gap.terms or a.checked != b.checked
        if unknown or not gap.const:
            yield first, second, 0
        if loop is None:
            continue
        if unknown or stride is None or not (stride or gap.const):
            yield second, first, 1
            yield first, second, 1
        elif stride and gap.const and gap.const % stride == 0:
            ahead = gap.const // stride
            yield (first, second, ahead) if ahead > 0 else (second, first, -ahead)
