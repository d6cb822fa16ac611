"""Whether two accesses can name one element. What cannot be shown apart may meet.

An index is a polynomial modulo 2^width. The symbols in `varying` may have other values at the two accesses, and the
rest have the same.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from math import gcd
from typing import NamedTuple

from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.rdu.datapath import CellLoop, Touch
from meshloom.verify.equivalence.rdu.integer_sets import can_meet
from meshloom.verify.equivalence.summary import CounterSymbol
from meshloom.verify.equivalence.terms import Polynomial, combined
from meshloom.verify.findings import Undecided

MAX_ACCESSES = 500


class _IndexGap(NamedTuple):
    """The difference of two indexes is from `low` to `high`, and is `const` plus a multiple of `divisor`."""

    low: int
    high: int
    const: int
    divisor: int


def parted(terms: Terms, polynomial: Polynomial, varying: int) -> tuple[Polynomial, Polynomial]:
    """The monomials that stay, and those that vary."""
    stays: Polynomial = {}
    varies: Polynomial = {}
    for monomial, factor in polynomial.items():
        (varies if any(terms.table[atom].symbols & varying for atom in monomial) else stays)[monomial] = factor
    return stays, varies


def _gap(terms: Terms, a: Polynomial, b: Polynomial, varying: int) -> _IndexGap:
    (stays_a, varies_a), (stays_b, varies_b) = parted(terms, a, varying), parted(terms, b, varying)
    stays = combined(stays_a, stays_b, -1)
    (low, high), (low_a, high_a), (low_b, high_b) = map(terms.bounds, (stays, varies_a, varies_b))
    const = stays.pop((), 0)
    divisor = gcd(*stays.values(), *varies_a.values(), *varies_b.values())
    return _IndexGap(low + low_a - high_b, high + high_a - low_b, const, divisor)


def may_meet(terms: Terms, a: Touch, b: Touch, varying: int) -> bool:
    modulus = 1 << terms.width
    if terms.zero in (*a.conditions, *b.conditions):
        return False
    for first, second in zip(a.index, b.index, strict=True):
        low, high, const, divisor = _gap(terms, terms.polynomial(first), terms.polynomial(second), varying)
        if low <= -modulus or high >= modulus:
            divisor = gcd(divisor, modulus)
        elif low > 0 or high < 0:
            return False
        if (divisor and const % divisor) or first.high < second.low or second.high < first.low:
            return False
    return True


def may_cross(
    terms: Terms, a: Touch, b: Touch, at_a: CounterSymbol | None, at_b: CounterSymbol | None, varying: int
) -> bool:
    """Whether the two may meet in different iterations of loops that have one start and one step."""
    if not may_meet(terms, a, b, varying):
        return False
    if at_a is None or at_b is None:
        return True
    reach = max(at_a.index.high, at_b.index.high) - min(at_a.index.low, at_b.index.low)
    for first, second in zip(a.index, b.index, strict=True):
        rest_a, rest_b = dict(terms.polynomial(first)), dict(terms.polynomial(second))
        factor = rest_a.pop((at_a.index.number,), 0)
        if factor and factor == rest_b.pop((at_b.index.number,), 0):
            low, high, _, _ = _gap(terms, rest_a, rest_b, varying)
            stride = abs(factor * at_a.step)
            fewest, most = -(-low // stride), high // stride
            wraps = abs(factor) * reach + max(-low, high) >= 1 << terms.width
            if not wraps and (fewest > most or fewest == most == 0):
                return False
    return reach > 0


def conflicts(touches: Sequence[Touch]) -> Iterator[tuple[int, int]]:
    """The places of each two accesses to one array, in order, of which one at least is a store. A store is also paired
    with itself."""
    for array in dict.fromkeys(touch.array for touch in touches if touch.value):
        own = [place for place, touch in enumerate(touches) if touch.array == array]
        if len(own) > MAX_ACCESSES:
            raise Undecided(f"the written array '{array}' has over {MAX_ACCESSES} loads and stores in one phase")
        yield from ((a, b) for a, b in combinations_with_replacement(own, 2) if touches[a].value or touches[b].value)


def common_levels(a: Touch, b: Touch) -> list[CellLoop]:
    return [first for first, second in zip(a.levels, b.levels, strict=False) if first is second]


def meet_in_a_trip(terms: Terms, a: Touch, b: Touch) -> bool:
    """Whether the two may meet within one trip of all the loops around both."""
    depth, varying = len(common_levels(a, b)), 0
    for level in (*a.levels[depth:], *b.levels[depth:]):
        varying |= level.inside
    return may_meet(terms, a, b, varying) and can_meet(terms, a, b, varying)


def carried_by(terms: Terms, a: Touch, b: Touch, level: CellLoop) -> bool:
    """Whether `b` may meet `a` in a later trip of one entry of a loop around both."""
    crosses = may_cross(terms, a, b, level.counter, level.counter, level.inside)
    return crosses and can_meet(terms, a, b, level.inside, level.counter)


class AccessOrder(NamedTuple):
    """Access number `after` may meet number `before` in the same trip; or in a later one of the loop at `depth`."""

    before: int
    after: int
    depth: int | None


def orders(terms: Terms, touches: Sequence[Touch]) -> list[AccessOrder]:
    found = []
    for first, second in conflicts(touches):
        a, b = touches[first], touches[second]
        if first != second and meet_in_a_trip(terms, a, b):
            found.append(AccessOrder(first, second, None))
        for depth, level in enumerate(common_levels(a, b)):
            for before, after in {(first, second), (second, first)}:
                if carried_by(terms, touches[before], touches[after], level):
                    found.append(AccessOrder(before, after, depth))
    return found
