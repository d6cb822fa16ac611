"""Streams that share a home: the units that each one's words pass, and how long they wait for one another there."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshloom.design.access import Box
from meshloom.ir.layout import Layout


class HomeWay(NamedTuple):
    """The share of a stream's words that passes each unit, and the longest time from a unit's banks to the stream."""

    shares: dict[int, float]
    latency: int


def stretch(layout: Layout, boxes: Sequence[tuple[Box, Mapping[str, int]]]) -> range:
    """The addresses from the first to the last that boxes of a window touch, as their counters run."""
    low = high = layout.offset
    for at, (digit,) in enumerate(layout.axes):
        ends = []
        for box, counts in boxes:
            origin, moves = box.origin[at].const, [step * (counts[name] - 1) for name, step in box.origin[at].terms]
            ends += [
                origin + sum(min(0, each) for each in moves),
                origin + sum(max(0, each) for each in moves) + box.extent[at] - 1,
            ]
        first, last = max(min(ends), 0), min(max(ends), digit.size - 1)
        if first > last:
            return range(0)
        low, high = low + first * digit.stride, high + last * digit.stride
    return range(low, high + 1)


def held_shares(addresses: range, home: Sequence[int], size: int) -> dict[int, float]:
    """How much of a stretch each unit holds."""
    each, shares = size / len(home), {}
    for at in range(int(addresses.start / each), int(addresses[-1] / each) + 1) if addresses else ():
        shares[home[at]] = (min(addresses.stop, (at + 1) * each) - max(addresses.start, at * each)) / len(addresses)
    return shares


def read_way(
    units: Sequence[int], held: Mapping[int, float], links: Mapping[int, Mapping[int, int]], stages: int
) -> HomeWay:
    """Each of `units` passes its words to the last of the later ones that it has a link to. `links` give the hops."""
    following, latencies = dict[int, int](), {units[-1]: stages}
    for unit in units[-2::-1]:
        if (later := next((each for each in latencies if each in links[unit]), None)) is not None:
            following[unit], latencies[unit] = later, stages + links[unit][later] + latencies[later]
    shares = {unit: held.get(unit, 0.0) for unit in units}
    for unit in (unit for unit in units if unit in following):
        shares[following[unit]] += shares[unit]
    return HomeWay(shares, max(latencies.values()))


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
