"""Which blocks of a channel a stage holds at each point of its program.

A channel's blocks are numbered from 0. A stage that has waited `taken` times and signalled `given` times holds those
from `given` up to `taken`. Both counts are affine in the counters between the bounds of the conditions around the
handshakes, so a few points of each such region settle a claim for every iteration.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from meshloom.design.access import Affine
from meshloom.design.program import Signal, Wait
from meshloom.verify.findings import Undecided
from meshloom.verify.iteration_domain import CounterTerms, Domain, Leaf, runs

MAX_REGIONS = 4096

CounterValues = list[int]


class Event(NamedTuple):
    domain: Domain
    order: int
    amount: int


class End(NamedTuple):
    """One stage's waits and signals on one side of a channel: as its writer, or as a reader."""

    waits: list[Event]
    signals: list[Event]


Seen = tuple[tuple[Domain, bool, int], ...]
"""Events as one operation sees them: where each runs, whether it is earlier in the text, and its amount."""


def ends(program: list[Leaf]) -> defaultdict[tuple[int, bool], End]:
    """A program's handshakes, by channel and by whether they are the writer's."""
    found: defaultdict[tuple[int, bool], End] = defaultdict(lambda: End([], []))
    for op, order, domain in program:
        if isinstance(op, Wait):
            found[op.channel, op.side == "credit"].waits.append(Event(domain, order, op.count))
        elif isinstance(op, Signal):
            found[op.channel, op.side == "token"].signals.append(Event(domain, order, op.count))
    return found


def total(events: list[Event]) -> int:
    return sum(runs(event.domain) * event.amount for event in events)


def gives_only_what_it_holds(end: End) -> bool:
    return all(_fewest_held(domain, *_seen(end, order)) >= amount for domain, order, amount in end.signals)


def block_number(end: End, order: int, domain: Domain, slot: Affine, depth: int) -> Affine | None:
    """The number of the held block that is in `slot`, for the operation at `order`. None if at times there is none."""
    return _block_number(domain, *_seen(end, order), slot.const, slot.terms, depth)


def _seen(end: End, order: int) -> tuple[Seen, Seen]:
    return (
        tuple([(domain, place < order, amount) for domain, place, amount in end.waits]),
        tuple([(domain, place < order, amount) for domain, place, amount in end.signals]),
    )


@lru_cache(maxsize=1024)
def _fewest_held(domain: Domain, waits: Seen, signals: Seen) -> int:
    def held(point: CounterValues) -> int:
        return _count(waits, domain, point) - _count(signals, domain, point)

    return min(held(_lowest(held, region)) for region in _regions(domain, waits + signals))


@lru_cache(maxsize=1024)
def _block_number(
    domain: Domain, waits: Seen, signals: Seen, start: int, steps: CounterTerms, depth: int
) -> Affine | None:
    """Guesses the number from the first point and its neighbours, then checks the guess everywhere."""
    names, slot = [axis.counter for axis in domain], Affine(start, steps)

    def at(address: Affine, point: CounterValues) -> int:
        return address.at(dict(zip(names, point, strict=True)))

    def oldest_in_slot(point: CounterValues) -> int:
        given = _count(signals, domain, point)
        return given + (at(slot, point) - given) % depth

    first, slopes = _slopes(oldest_in_slot, [(axis.start, axis.stop) for axis in domain])
    const = first - sum(slope * axis.start for slope, axis in zip(slopes, domain, strict=True))
    number = Affine(const, tuple((name, slope) for name, slope in zip(names, slopes, strict=True) if slope))

    def not_given(point: CounterValues) -> int:
        return at(number, point) - _count(signals, domain, point)

    def taken(point: CounterValues) -> int:
        return _count(waits, domain, point) - 1 - at(number, point)

    for region in _regions(domain, waits + signals):
        for margin in (not_given, taken):
            if margin(worst := _lowest(margin, region)) < 0:
                if oldest_in_slot(worst) >= _count(waits, domain, worst):
                    return None
                raise Undecided("a buffer's slots are used in an order that is not affine in the counters")
    return number


def _count(events: Seen, domain: Domain, point: CounterValues) -> int:
    """What the events have added up to when the operation at `domain` reaches `point`."""
    count = 0
    for where, is_earlier, amount in events:
        remaining = amount * runs(where)
        for (loop, _, start, stop), own, value in zip(where, domain, point, strict=False):
            if loop != own.loop:
                count += remaining * is_earlier
                break
            remaining //= stop - start
            count += remaining * (min(max(value, start), stop) - start)
            if not start <= value < stop:
                break
        else:
            count += remaining * is_earlier
    return count


def _regions(domain: Domain, events: Seen) -> Iterator[tuple[tuple[int, int], ...]]:
    """The domain, cut wherever an event starts or stops."""
    edges = {axis.loop: {axis.start, axis.stop} for axis in domain}
    for where, _, _ in events:
        for other, own in zip(where, domain, strict=False):
            if other.loop == own.loop:
                edges[own.loop].update(edge for edge in (other.start, other.stop) if own.start < edge < own.stop)
    if prod(len(cuts) - 1 for cuts in edges.values()) > MAX_REGIONS:
        raise Undecided(f"the conditions around a channel's handshakes make over {MAX_REGIONS} cases")
    return product(*(pairwise(sorted(cuts)) for cuts in edges.values()))


def _slopes(function: Callable[[CounterValues], int], region: Sequence[tuple[int, int]]) -> tuple[int, list[int]]:
    """A function's value at the first point of a region, and its step along each axis from there."""
    corner = [start for start, _ in region]
    first = function(corner)
    return first, [
        function([*corner[:axis], start + 1, *corner[axis + 1 :]]) - first if stop - start > 1 else 0
        for axis, (start, stop) in enumerate(region)
    ]


def _lowest(function: Callable[[CounterValues], int], region: Sequence[tuple[int, int]]) -> CounterValues:
    """Where an affine function is least."""
    _, slopes = _slopes(function, region)
    return [stop - 1 if slope < 0 else start for slope, (start, stop) in zip(slopes, region, strict=True)]
