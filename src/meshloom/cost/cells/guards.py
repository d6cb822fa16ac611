"""How often a store is enabled, where loop indexes alone decide that."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from meshloom.analysis.trip_counts import ON_ARRAYS
from meshloom.design.cells import Cell, Count, Immediate, Index, Operand, Position, Repeat, Write
from meshloom.ir.formats import Array

SAMPLES = 2048
_LARGEST = 2**31


class _FromData(Exception):
    pass


def enabled_share(store: Write, loops: Sequence[Count | Repeat], maker: Callable[[Operand, int], Cell | None]) -> float:
    """By a sample of the iterations of the `loops` around it; 1 if data decide. `maker` gives the cell behind an
    operand of a unit."""
    if isinstance(store.guard, Immediate):
        return 1.0
    indexes: dict[int, Array] = {}

    @cache
    def value(operand: Operand, unit: int) -> Array:
        if isinstance(operand, Immediate) and isinstance(operand.value, int) and abs(operand.value) < _LARGEST:
            return np.full(SAMPLES, operand.value)
        if isinstance(operand, Index) and operand.loop in indexes:
            return indexes[operand.loop]
        if (cell := maker(operand, unit)) is None or cell.op not in ("copy", *ON_ARRAYS):
            raise _FromData
        args = [value(arg, cell.unit) for arg in cell.args]
        return args[0] if cell.op == "copy" else np.asarray(ON_ARRAYS[cell.op](*args), np.int64)

    def bound(position: Position, unit: int) -> Array:
        return sum((each * value(term, unit) for term, each in position.terms), np.full(SAMPLES, position.const))

    weights = np.ones(SAMPLES)
    try:
        with np.errstate(divide="ignore"):
            for level, loop in enumerate(loops):
                if isinstance(loop, Repeat) or max(abs(loop.start.const), abs(loop.stop.const)) >= _LARGEST:
                    continue
                unit = loop.sequencer.unit if loop.sequencer else -1
                start = bound(loop.start, unit)
                lengths = np.maximum(0, -((start - bound(loop.stop, unit)) // loop.step))
                indexes[loop.loop] = start + loop.step * (_fractions(level) * lengths).astype(np.int64)
                weights = weights * lengths
            return float(weights @ (value(store.guard, store.unit) != 0) / max(weights.sum(), 1))
    except _FromData:
        return 1.0


@cache
def _fractions(level: int) -> Array:
    """Evenly spread from 0 to 1, in an order of each level's own."""
    return (np.random.RandomState(level).permutation(SAMPLES) + 0.5) / SAMPLES
