"""How often a stage's operations run, and how much of their boxes lies inside a tensor."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from meshloom.design.access import Affine, Range
from meshloom.design.program import Loop, Op, When

CounterRanges = Mapping[str, range]


def runs(program: tuple[Op, ...], counters: CounterRanges) -> Iterator[tuple[Op, CounterRanges]]:
    """Each operation, with the values of the counters at which it runs."""
    for op in program:
        if isinstance(op, Loop):
            for inner in op.ranges(counters):
                yield from runs(op.body, inner)
        elif isinstance(op, When):
            yield from runs(op.body, within(counters, op.range))
        else:
            yield op, counters


def within(counters: CounterRanges, when: Range | None) -> CounterRanges:
    if when is None:
        return counters
    held = counters[when.counter]
    return {**counters, when.counter: range(max(held.start, when.start), min(held.stop, when.stop))}


def times(counters: CounterRanges) -> int:
    return prod(map(len, counters.values()))


def inside(origin: Sequence[Affine], extent: Sequence[int], sizes: Sequence[int], counters: CounterRanges) -> float:
    """A box's elements within `sizes`, over all its runs. Its axes are taken to follow different counters."""
    total = float(times(counters))
    for start, length, size in zip(origin, extent, sizes, strict=True) if total else ():
        total *= _mean_length(start.const, tuple((counters[name], step) for name, step in start.terms), length, size)
    return total


@lru_cache(maxsize=4096)
def _mean_length(first: int, terms: tuple[tuple[range, int], ...], length: int, size: int) -> float:
    ends = [sorted((values[0] * step, values[-1] * step)) for values, step in terms]
    if first + sum(low for low, _ in ends) >= 0 and first + sum(high for _, high in ends) + length <= size:
        return length
    starts = np.array([first])
    for values, step in terms:
        starts = np.add.outer(starts, step * np.arange(values.start, values.stop)).ravel()
    return float((np.clip(starts + length, 0, size) - np.clip(starts, 0, size)).mean())
