"""Masks that depend only on an element's place, and the iterations that they leave with nothing to do."""

from collections.abc import Mapping, Sequence

from meshloom.design.tensix_groups import Hide
from meshloom.ir.affine import Affine, combine, single
from meshloom.mapping.tensix.groups.dimensions import Dimensions
from meshloom.mapping.tensix.groups.terms import TileTerm
from meshloom.target.tensix import TILE


def hiding(term: TileTerm, dimensions: Dimensions) -> tuple[Affine, ...]:
    """If the term puts a literal wherever some test of the place is negative, those tests."""
    if term.op != "fselect" or term.args[2].op != "literal":
        return ()
    tests = _tests(term.args[0], dimensions)
    steps = (test.coefficient(f"#{dimension}") for test in tests for dimension in range(dimensions.tiled))
    return tests if all(abs(step) < 2 for step in steps) else ()


def _tests(term: TileTerm, dimensions: Dimensions) -> tuple[Affine, ...]:
    if term.op == "and":
        first, second = (_tests(arg, dimensions) for arg in term.args)
        return first + second if first and second else ()
    if term.op in ("fle", "flt"):
        low, high = (_form(arg, dimensions) for arg in term.args)
        return (high.plus(low, -1).shifted(-(term.op == "flt")),) if low and high else ()
    return ()


def _form(term: TileTerm, dimensions: Dimensions) -> Affine | None:
    """A place is read as the sum of its bytes, of which the first stands for all here."""
    if term.bound is None:
        return None
    if term.op == "literal":
        return single(f"${term.literal.scalar}") if term.literal.scalar else Affine(int(term.literal.value))
    if term.layout and not term.layout.tensor:
        axes = {f"#{n}": axis for n, axis in enumerate(dimensions.access(term.layout).window.axes)}
        moving = {name: axis for name, axis in axes.items() if any(digit.stride for digit in axis)}
        if any(len(axis) > 1 for axis in moving.values()):
            return None
        return Affine() if term.byte else Affine(0, tuple((name, axis[0].stride) for name, axis in moving.items()))
    if term.op in ("fadd", "fsub", "fmul") and not term.over:
        left, right = (_form(arg, dimensions) for arg in term.args)
        return left and right and combine(term.op[1:], left, right)
    return None


def guards(mask: Hide, blocks: Sequence[int], counts: Mapping[str, int], last: Mapping[str, int]) -> tuple[Affine, ...]:
    """Each test where it is largest in a block, on any core, but for those that always hold. `counts` are the
    counters', and the arguments run from 0 to their `last`."""
    height, width = (1 if dimension is None else blocks[dimension] * TILE for dimension in (mask.rows, mask.columns))
    found = []
    for corner, down, across in mask.planes(height, width):
        most = max(0, down * (height - 1)) + max(0, across * (width - 1))
        guard = corner.without(last).shifted(most + sum(max(0, corner.coefficient(each) * last[each]) for each in last))
        least = guard.const + sum(min(0, step * (counts.get(name, 1) - 1)) for name, step in guard.terms)
        if least < 0 or not counts.keys() >= set(guard.unknowns):
            found.append(guard)
    return tuple(found)
