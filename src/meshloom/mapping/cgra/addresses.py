"""Turns each access into base-and-index form, and finds the order that accesses must keep."""

from collections.abc import Iterator
from itertools import combinations
from math import prod
from typing import NamedTuple

from meshloom.analysis import dependence
from meshloom.analysis.symbols import Symbols, TermDefinition
from meshloom.errors import Span
from meshloom.ir.affine import Affine, single
from meshloom.ir.function import Function
from meshloom.mapping.cgra.dfg import in_order
from meshloom.mapping.lowering.linear import Form
from meshloom.mapping.lowering.nest import Nest, NestLoop, NestValue, Put, depth, is_access
from meshloom.mapping.lowering.values import NestValues

HeapAccess = NestValue | Put


class Address(NamedTuple):
    """The element that an access reaches is the sum of its two operands and `offset`, which comes to `form`. The
    axes in `checked` pass through a cell that checks their range."""

    array: str
    offset: int
    form: Form
    checked: tuple[int, ...]


def flatten(function: Function, nest: Nest, values: NestValues) -> dict[HeapAccess, Address]:
    """Rewrites the index of every access in place, as the part that outer loops decide and the rest.

    The port checks the address against the whole array. So only an axis after the first needs a check of its own,
    and only where the loops' ranges do not settle it.
    """
    shapes = {array.name: array.shape for array in function.arrays}
    steps = in_order(nest).steps
    operands: dict[HeapAccess, tuple[NestValue, ...]] = {}
    addresses: dict[HeapAccess, Address] = {}
    for access in (item for items in steps.values() for item in items if is_access(item)):
        array, index = (access.array, access.index) if isinstance(access, Put) else (access.detail, access.args)
        shape, axes = shapes[array], []
        built = meant = Affine[NestValue]()
        for axis, position in enumerate(index):
            form = seen = values.forms.of(position)
            low, high = values.forms.interval(form)
            if axis and not 0 <= low <= high < shape[axis]:
                exact = values.apply("add", (_sum(form, values, access.span), values.const(form.const)), access.span)
                checked = values.node("bound", (exact, values.const(shape[axis])), "int", access.span)
                form = single(checked)
                axes.append(axis)
                seen = seen if checked.scope is access.scope else form
            built, meant = built.plus(form, prod(shape[axis + 1 :])), meant.plus(seen, prod(shape[axis + 1 :]))
        inner = _outermost_first(built)[-1:]
        parts = built.without(inner), built.plus(built.without(inner), -1)
        operands[access] = tuple(_sum(part, values, access.span) for part in parts)
        addresses[access] = Address(array, built.const, meant, tuple(axes))
    # Last, since a linear form cannot be read through a load whose operands are younger than itself.
    for access, pair in operands.items():
        if isinstance(access, Put):
            access.index = pair
        else:
            access.args = pair
    return addresses


def _outermost_first(form: Form) -> list[NestValue]:
    return sorted(form.unknowns, key=lambda term: (depth(term.scope), term.serial))


def _sum(form: Form, values: NestValues, span: Span) -> NestValue:
    """The form without its constant, outer terms first so that their sum leaves the inner loops."""
    total = None
    for term in _outermost_first(form):
        scaled = values.apply("mul", (term, values.const(form.coefficient(term))), span)
        total = values.apply("add", (total, scaled), span) if total else scaled
    return total or values.const(0)


def conflicts(
    accesses: list[HeapAccess], addresses: dict[HeapAccess, Address], loop: NestLoop | None
) -> Iterator[tuple[HeapAccess, HeapAccess, int]]:
    """(earlier, later, iterations between) for the accesses of one body that may reach the same element."""
    symbols = Symbols[NestValue](lambda term: _definition(term, loop))
    loops = (loop.index,) if loop else ()
    for first, second in combinations(accesses, 2):
        a, b = addresses[first], addresses[second]
        if a.array != b.array or not (isinstance(first, Put) or isinstance(second, Put)):
            continue
        comparable = not a.form.plus(b.form, -1).terms and a.checked == b.checked
        one, other = (dependence.Subscripts((each.form,) if comparable else (), loops) for each in (a, b))
        if dependence.meet(one, other, symbols, len(loops)):
            yield first, second, 0
        if any(term.scope is loop and term.op != "index" for term in a.form.unknowns):
            one = other = dependence.Subscripts((), loops)
        for earlier, later, pair in ((second, first, (other, one)), (first, second, (one, other))) if loop else ():
            if ahead := dependence.distance(*pair, symbols, 0):
                yield earlier, later, ahead


def _definition(term: NestValue, loop: NestLoop | None) -> TermDefinition:
    """A context's bounds and the values from outside it are set by the sequencer, so it must suit any."""
    if loop and term is loop.index and loop.bounds:
        ends = (single(NestValue("argument", (), "int", loop.span, None)) for _ in loop.bounds)
        return TermDefinition(1, "index", tuple(ends), loop.step)
    return TermDefinition(int(loop is not None and term.scope is loop))
