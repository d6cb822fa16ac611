"""Which iteration of a writer made the block that a reader sees: division in a mixed radix."""

from functools import lru_cache

from meshloom.design.access import Affine
from meshloom.verify.iteration_domain import CounterTerms, Domain, at_first, normal
from meshloom.verify.pieces import Triple, constants_and_terms

Solution = tuple[tuple[str, Affine], ...]
"""Counters of the writer, in terms of the reader's."""


def solve(written: Affine, writer: Domain, read: Affine, reader: Domain) -> Solution | None:
    """The only values of the counters in `written` at which it equals `read`, or None if that cannot be shown.

    The writer's counters are the digits of a block's number. Each of the reader's steps is split over those digits,
    which is right as long as no digit ever carries.
    """
    weights, strides = dict(written.terms), dict(read.terms)
    digits = sorted((axis for axis in writer if axis.counter in weights), key=lambda axis: -weights[axis.counter])
    first = at_first(read, reader) - at_first(written, writer)
    if first < 0 or min((*weights.values(), *strides.values()), default=0) < 0:
        return None
    solution = []
    for place, digit in enumerate(digits):
        weight = weights[digit.counter]
        if sum(weights[lower.counter] * (lower.size - 1) for lower in digits[place + 1 :]) >= weight:
            return None
        const, first = divmod(first, weight)
        greatest, terms = const, []
        for axis in reader:
            step, strides[axis.counter] = divmod(strides.get(axis.counter, 0), weight)
            greatest += step * (axis.size - 1)
            const -= step * axis.start
            terms.append((axis.counter, step))
        if greatest >= digit.size:
            return None
        solution.append((digit.counter, Affine(const + digit.start, tuple(terms))))
    return None if first or any(strides.values()) else tuple(solution)


@lru_cache(maxsize=1024)
def substituted(
    terms: tuple[CounterTerms, ...], solution: Solution, added: tuple[CounterTerms, ...], reader: Domain
) -> tuple[Triple, tuple[CounterTerms, ...]] | None:
    """The constants and terms of three coordinates in the reader's counters, with `added` on top. None if they use a
    counter that the solution leaves open."""
    known = dict(solution)
    coordinates = []
    for own, extra in zip(terms, added, strict=True):
        if any(counter not in known for counter, _ in own):
            return None
        const = sum(known[counter].const * weight for counter, weight in own)
        spread = [(name, step * weight) for counter, weight in own for name, step in known[counter].terms]
        coordinates.append(normal(Affine(const, (*spread, *extra)), reader))
    return constants_and_terms(coordinates)
