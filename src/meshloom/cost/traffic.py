"""The bursts that a phase's moves issue, counted from their addresses."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice, product
from math import prod

import numpy as np

from meshloom.design.access import Affine, Box
from meshloom.design.blocks import Move
from meshloom.design.design import Phase
from meshloom.design.program import Op, counted
from meshloom.ir.addresses import bursts
from meshloom.ir.formats import Array
from meshloom.ir.layout import Digit, Layout

Counts = tuple[tuple[str, int], ...]

LONG_WALK = 1000
"""Fewer origins than this are quicker to count one by one."""


def window_bursts(phase: Phase, words: Mapping[str, int]) -> Counter[str]:
    """Bursts of `words[name]` elements on each window, for moves whose axes follow different counters."""
    total: Counter[str] = Counter()
    for stage in phase.stages:
        for box, counts in _boxes(stage.program, {}):
            if layout := phase.windows.get(box.memory):
                used = {counter for origin in box.origin for counter, _ in origin.terms}
                repeats = prod(count for counter, count in counts.items() if counter not in used)
                total[box.memory] += repeats * box_bursts(layout, box, counts, words[box.memory])
    return total


def preloaded_bursts(phase: Phase, words: int) -> int:
    """Those of the moves that earlier calls have done for the phase's loaders."""
    total = 0
    for stage in (each for each in phase.stages if each.preloaded):
        box, counts = next(_boxes(stage.program, {}))
        for values in islice(product(*map(range, counts.values())), stage.preloaded):
            starts = tuple(Affine(origin.at(dict(zip(counts, values, strict=True)))) for origin in box.origin)
            total += box_bursts(phase.windows[box.memory], Box("", starts, box.extent), {}, words)
    return total


def box_bursts(layout: Layout, box: Box, counts: Mapping[str, int], words: int) -> int:
    """Of a box at every origin that it takes."""
    return _counted(layout, *first_alike(layout, box, counts, words), words)


def first_alike(layout: Layout, box: Box, counts: Mapping[str, int], words: int) -> tuple[Box, Counts]:
    """A key that is equal for most streams of an operand, because they differ only by whole bursts."""
    starts = tuple(
        _moved_back(origin, counts, digits[0].size - length, words) if _is_even(digits) else origin
        for origin, length, digits in zip(box.origin, box.extent, layout.axes, strict=True)
    )
    return Box("", starts, box.extent), tuple(counts.items())


def _is_even(digits: tuple[Digit, ...]) -> bool:
    return len(digits) == 1 and digits[0].border < 0


def _moved_back(origin: Affine, counts: Mapping[str, int], last_whole: int, words: int) -> Affine:
    """The origin moved back by whole bursts, if its boxes never overhang."""
    rises = origin.const >= 0 and all(step >= 0 for _, step in origin.terms)
    last = origin.const + sum(step * (counts[counter] - 1) for counter, step in origin.terms)
    return Affine(origin.const % words, origin.terms) if rises and last <= last_whole else origin


@lru_cache(maxsize=1 << 14)
def _counted(layout: Layout, box: Box, counters: Counts, words: int) -> int:
    counts = dict(counters)
    axes = [
        _folded(origin, counts, digits[0].size - length, words) if _is_even(digits) else [(_values(origin, counts), 1)]
        for origin, length, digits in zip(box.origin, box.extent, layout.axes, strict=True)
    ]
    return sum(
        prod(times for _, times in parts) * bursts(layout, [starts for starts, _ in parts], box.extent, words)
        for parts in product(*axes)
    )


def _folded(origin: Affine, counts: Mapping[str, int], last_whole: int, words: int) -> list[tuple[Array, int]]:
    """An origin's values in parts, each with how often it counts. Boxes that do not overhang repeat their alignment
    after `words` even steps, so a long walk is counted from one such period and its two ends."""
    step, count = min((step for _, step in origin.terms), default=0), 1
    for counter, each in sorted(origin.terms, key=lambda term: term[1]):
        if each != step * count or step < 0:
            return [(_values(origin, counts), 1)]
        count *= counts[counter]
    if count < LONG_WALK:
        return [(_values(origin, counts), 1)]
    first = min(count, max(0, -(origin.const // step)))
    periods = max(0, min(count, (last_whole - origin.const) // step + 1) - first) // words
    ends, period = np.r_[:first, first + periods * words : count], np.arange(first, first + words)
    return [(origin.const + step * ends, 1), (origin.const + step * period, periods)]


def _boxes(program: tuple[Op, ...], counts: dict[str, int]) -> Iterator[tuple[Box, dict[str, int]]]:
    for op, around in counted(program, counts):
        if isinstance(op, Move):
            yield from ((access.box, around) for access in (*op.reads, *op.writes))


def origins(box: Box, counts: Mapping[str, int]) -> list[Array]:
    """Every value that each axis's origin takes."""
    return [_values(origin, counts) for origin in box.origin]


def _values(origin: Affine, counts: Mapping[str, int]) -> Array:
    values = np.array([origin.const])
    for counter, step in origin.terms:
        values = np.add.outer(values, step * np.arange(counts[counter])).ravel()
    return values
