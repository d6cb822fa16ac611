"""The bursts that a phase's moves issue, counted from their addresses."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod

import numpy as np

from meshloom.design.access import Box
from meshloom.design.blocks import Move
from meshloom.design.design import Phase
from meshloom.design.program import Loop, Op
from meshloom.ir.addresses import bursts
from meshloom.ir.formats import Array


def window_bursts(phase: Phase, words: Mapping[str, int]) -> Counter[str]:
    """Bursts of `words[name]` elements on each window, for moves whose axes follow different counters."""
    total: Counter[str] = Counter()
    for stage in phase.stages:
        for box, counts in _boxes(stage.program, {}):
            if layout := phase.windows.get(box.memory):
                used = {counter for origin in box.origin for counter, _ in origin.terms}
                repeats = prod(count for counter, count in counts.items() if counter not in used)
                total[box.memory] += repeats * bursts(layout, origins(box, counts), box.extent, words[box.memory])
    return total


def _boxes(program: tuple[Op, ...], counts: dict[str, int]) -> Iterator[tuple[Box, dict[str, int]]]:
    for op in program:
        if isinstance(op, Loop):
            yield from _boxes(op.body, counts | {op.counter: op.count})
        elif isinstance(op, Move):
            yield from ((access.box, counts) for access in (*op.reads, *op.writes))


def origins(box: Box, counts: Mapping[str, int]) -> list[Array]:
    """Every value that each axis's origin takes."""
    found = []
    for origin in box.origin:
        values = np.array([origin.const])
        for counter, step in origin.terms:
            values = np.add.outer(values, step * np.arange(counts[counter])).ravel()
        found.append(values)
    return found
