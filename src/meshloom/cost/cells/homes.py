"""Streams that share a home: the units that each one's words pass, and how long they wait for one another there."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod

from meshloom.design.access import Box
from meshloom.ir.layout import Layout

SAMPLES = 6
"""Streams are taken to go in step, and are compared at so many of their blocks, from the first to the last."""


def samples(layout: Layout, box: Box, counts: Mapping[str, int], earlier: int) -> list[tuple[range, int]]:
    """For each sampled block of a stream, the stretch of addresses that its box of a window lies in, and its words. A
    line buffer starts so many lines `earlier`."""
    blocks, found = prod(counts.values()), dict[int, tuple[range, int]]()
    numbers = [round(each * (blocks - 1) / (SAMPLES - 1)) for each in range(SAMPLES)]
    for number in set(numbers):
        rest, counters = number, {}
        for name, count in reversed(list(counts.items())):
            rest, counters[name] = divmod(rest, count)
        low, high, words = layout.offset, layout.offset, 1
        for at, ((digit,), origin, extent) in enumerate(zip(layout.axes, box.origin, box.extent, strict=True)):
            start = origin.at(counters)
            first, last = max(start - earlier * (at == number == 0), 0), min(start + extent, digit.size) - 1
            low, high, words = low + first * digit.stride, high + last * digit.stride, words * max(0, last - first + 1)
        found[number] = range(low, high + 1) if words else range(0), words
    return [found[number] for number in numbers]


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
