"""Whether two accesses can touch the same element, and how many iterations apart.

The answer is exact where indexes and bounds are affine, and anything else may take any value. A test of ranges and
common factors settles most questions. The rest go to isl, which is imported only then.
"""

from functools import lru_cache
from math import gcd
from typing import Generic, NamedTuple

from meshloom.analysis.intervals import is_finite
from meshloom.analysis.symbols import Constraints, Symbols, integer_set
from meshloom.ir.affine import Affine, T
from meshloom.ir.rounding import ceil_div


class Subscripts(NamedTuple, Generic[T]):
    """An access's index on each axis, and the index of each loop around it, outermost first."""

    axes: tuple[Affine[T], ...]
    loops: tuple[T, ...]


def meet(a: Subscripts[T], b: Subscripts[T], symbols: Symbols[T], shared: int = 0) -> bool:
    """Whether the two may touch one element within one iteration of the outermost `shared` loops."""
    axes = _telling_axes(a, b, symbols, shared)
    if not axes or all(first == second for first, second in axes):
        return axes is not None
    return _least(_system(a, b, axes, symbols, shared), "0") is not None


def distance(a: Subscripts[T], b: Subscripts[T], symbols: Symbols[T], level: int) -> int | None:
    """The fewest iterations of their loop number `level` after which `b` may touch what `a` did; None if it never
    does in a later iteration. The loops outside that one stand still."""
    axes, index = _telling_axes(a, b, symbols, level), a.loops[level]
    if not axes:
        return None if axes is None else 1
    step = symbols.definition(index).step
    for first, second in axes:
        if (stride := first.coefficient(index) * step) and stride == second.coefficient(index) * step:
            low, high = _gap(first.without([index]), second.without([index]), symbols, level)[:2]
            if is_finite((low, high)):
                low, high = (low, high) if stride > 0 else (-high, -low)
                if max(1, ceil_div(int(low), abs(stride))) > int(high) // abs(stride):
                    return None
    system = _system(a, b, axes, symbols, level)
    ahead = f"{1 if step > 0 else -1}*({system.name(index, 1)} - {system.name(index, 0)})"
    system.facts.append(f"{ahead} >= 1")
    least = _least(system, ahead)
    return least and ceil_div(least, abs(step))


def _gap(first: Affine[T], second: Affine[T], symbols: Symbols[T], shared: int) -> tuple[float, float, int]:
    """The range of `first` less `second`, and a number that divides all but its constant."""
    still = [term for term in (*first.unknowns, *second.unknowns) if symbols.definition(term).depth <= shared]
    ones, others = first.without(still), second.without(still)
    both = first.plus(ones, -1).plus(second.plus(others, -1), -1)
    (low, high), (a_low, a_high), (b_low, b_high) = map(symbols.interval, (both, ones, others))
    divisor = gcd(*(each for form in (both, ones, others) for _, each in form.terms))
    return low + a_low - b_high, high + a_high - b_low, divisor


def _telling_axes(
    a: Subscripts[T], b: Subscripts[T], symbols: Symbols[T], shared: int
) -> list[tuple[Affine[T], Affine[T]]] | None:
    """The axes that may yet keep the two apart; None if one is sure to."""
    axes = []
    for first, second in zip(a.axes, b.axes, strict=True):
        low, high, divisor = _gap(first, second, symbols, shared)
        if low > 0 or high < 0 or (divisor and (first.const - second.const) % divisor):
            return None
        known = (symbols.definition(term) for term in (*first.unknowns, *second.unknowns))
        if divisor and not any(each.depth > shared and not each.op for each in known):
            axes.append((first, second))
    return axes


def _system(
    a: Subscripts[T], b: Subscripts[T], axes: list[tuple[Affine[T], Affine[T]]], symbols: Symbols[T], shared: int
) -> Constraints[T]:
    system = Constraints(symbols, shared)
    for side, reference in enumerate((a, b)):
        for index in reference.loops:
            system.name(index, side)
    for first, second in axes:
        system.facts.append(f"{system.text(first, 0)} = {system.text(second, 1)}")
    return system


def _least(system: Constraints[T], value: str) -> int | None:
    return _solved(("d", *system.names.values()), (*system.facts, f"d = {value}"))


@lru_cache(maxsize=2**14)
def _solved(names: tuple[str, ...], facts: tuple[str, ...]) -> int | None:
    """The least first coordinate of a set of integer points, or None if it is empty."""
    points = integer_set(names, facts)
    return None if points.is_empty() else int(points.dim_min_val(0).to_python())
