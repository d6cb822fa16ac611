"""Streams that share a home: the units that each one's words pass, and how long they wait for one another there."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from meshloom.design.access import Box
from meshloom.ir.layout import Layout

SLICES = 4


def stretches(layout: Layout, box: Box, counts: Mapping[str, int], earlier: int) -> list[range]:
    """The addresses that a box of a window touches in each of `SLICES` equal parts of its stream's time, as far as its
    outermost counter moves it. A line buffer starts so many lines `earlier`."""
    outer = next((name for name, count in counts.items() if count > 1), "")
    found = []
    for part in range(SLICES):
        spans = {name: (0, count - 1) for name, count in counts.items()}
        if outer:
            spans[outer] = part * counts[outer] // SLICES, ((part + 1) * counts[outer] - 1) // SLICES
        low, high, is_empty = layout.offset, layout.offset, False
        for at, ((digit,), origin, extent) in enumerate(zip(layout.axes, box.origin, box.extent, strict=True)):
            first, last = (
                origin.const + sum(end(step * x for x in spans[name]) for name, step in origin.terms)
                for end in (min, max)
            )
            first, last = max(first - earlier * (at == part == 0), 0), min(last + extent, digit.size) - 1
            low, high, is_empty = low + first * digit.stride, high + last * digit.stride, is_empty or first > last
        found.append(range(0) if is_empty else range(low, high + 1))
    return found


def held_shares(addresses: range, home: Sequence[int], size: int) -> dict[int, float]:
    """How much of a stretch each unit holds."""
    each, shares = size / len(home), {}
    for at in range(int(addresses.start / each), int(addresses[-1] / each) + 1) if addresses else ():
        shares[home[at]] = (min(addresses.stop, (at + 1) * each) - max(addresses.start, at * each)) / len(addresses)
    return shares


def read_way(units: Sequence[int], links: Mapping[int, Mapping[int, int]], stages: int) -> tuple[dict[int, int], int]:
    """The later one of a stream's `units` that each passes its words to, and the longest time from a unit's banks to
    the stream. `links` give the hops."""
    following, latencies = dict[int, int](), {units[-1]: stages}
    for unit in units[-2::-1]:
        if (later := next((each for each in latencies if each in links[unit]), None)) is not None:
            following[unit], latencies[unit] = later, stages + links[unit][later] + latencies[later]
    return dict(reversed(following.items())), max(latencies.values())


def passing(held: Mapping[int, float], following: Mapping[int, int]) -> dict[int, float]:
    """The share of a stream's words that leaves each unit."""
    shares = dict(held)
    for unit, later in following.items():
        if unit in shares:
            shares[later] = shares.get(later, 0.0) + shares[unit]
    return shares


def contended(loads: Sequence[Mapping[object, float]]) -> list[float]:
    """For each stream, given its cycles of each port, the time by which its busiest port has served it, in equal turns
    with the others."""
    users = defaultdict[object, list[float]](list)
    for own in loads:
        for port, cycles in own.items():
            users[port].append(cycles)
    return [
        max((sum(min(cycles, each) for each in users[port]) for port, cycles in own.items()), default=0)
        for own in loads
    ]
