"""How many of a product's streams can share the home of an operand that is on the chip.

A home's units hold stretches of its addresses. So streams keep out of each other's way if each has its own stretch of
the operand's rows.
"""

from collections.abc import Mapping

import numpy as np

from meshloom.cost.matmul.lines import reach
from meshloom.cost.matmul.problem import Many, MatmulProblem, Tiling, Units
from meshloom.design.blocks import Move
from meshloom.design.design import Phase
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.ir.rounding import ceil_div

STORES_ABREAST = 2
"""The most stores that write the same rows of a home."""


def most_streams(problem: MatmulProblem, name: str) -> int:
    """One, unless the operand is A or like C, and its rows rise through the whole home."""
    layout = problem.windows[name]
    _, rows, columns = layout.axes
    if name == "B" or problem.tiers[name] != "sram" or problem.gemm.batch > 1 or name in problem.held:
        return 1
    steps = [digit for digit in rows if digit.size > 1]
    rises = all(digit.stride > reach(steps[at + 1 :]) / 2 for at, digit in enumerate(steps))
    if not rises or min(digit.stride for digit in columns) < 0:
        return 1
    is_whole = 2 * (reach(rows) + reach(columns) + 1) > problem.tensors[layout.tensor].size
    return min(problem.home_pmus(layout.tensor), 1 + reach(rows) // (1 + reach(columns))) if is_whole else 1


def share_evenly(streams: Many, units: Many) -> Many:
    """Whether so many streams seldom meet in a unit: each has the same number, or has at least two."""
    return (units % streams == 0) | (2 * streams <= units)


def crowded(problem: MatmulProblem, s: GemmSchedule, units: Units, name: str) -> Many:
    """Whether an operand on the chip has more streams than its home can serve."""
    streams = units.streams[name]
    if (most := most_streams(problem, name)) == 1:
        return streams > 1
    apart = bool(problem.lines) | (s.groups == 1) if name == "A" else abreast(s, units) <= STORES_ABREAST
    fits = (streams <= most) & share_evenly(streams, problem.home_pmus(problem.windows[name].tensor))
    return (streams > 1) & np.logical_not(fits & apart)


def abreast(s: GemmSchedule, units: Units) -> Many:
    """How many stores write each row of a tile."""
    return np.maximum(1, ceil_div(s.cols, s.gather_cols) / units.pieces)


def chain(problem: MatmulProblem, units: Units, name: str) -> Many:
    """The units that one stream's reads pass through."""
    streams = units.streams[name]
    return ceil_div(problem.home_pmus(problem.windows[name].tensor), streams) + (streams > 1)


def band_share(problem: MatmulProblem, s: GemmSchedule, tiling: Tiling) -> Many:
    """That of A's rows which a whole band walks."""
    return np.minimum(1, s.band_height * tiling.tiles_m / problem.gemm.m)


def contention(problem: MatmulProblem, s: GemmSchedule, tiling: Tiling, units: Units) -> Many:
    """How much longer A's busiest stream takes where its last unit also serves its neighbours. They need it for their
    halos, and since whole tiles make each stretch longer than its share."""
    if most_streams(problem, "A") == 1:
        return 1
    (_, rows, columns), streams = problem.windows["A"].axes, units.streams["A"]
    stretch = band_share(problem, s, tiling)
    foreign = np.maximum(0, streams - 2) * np.maximum(0, stretch - 1 / streams)
    foreign = foreign + reach(columns) / (1 + reach(rows)) * (streams > 1)
    return 1 + np.minimum(1, foreign / stretch) * (2 * streams > problem.home_pmus(problem.windows["A"].tensor))


def busiest_unit(problem: MatmulProblem, phase: Phase, bursts: Mapping[str, float]) -> float:
    """The most that one unit sends, of the `bursts` that are read through each of these windows of A's tensor. In a
    home, a word passes every unit from its own to the last of its stream."""
    tensor = problem.tensors[problem.windows["A"].tensor]
    home = next((buffer.units for buffer in phase.buffers if buffer.name == tensor.name), ())
    edges, sent = np.linspace(0, tensor.size, len(home) + 1), np.zeros(len(home))
    moves = (op for op in phase.ops if isinstance(op, Move))
    for read in (move.reads[0] for move in moves if move.reads[0].units and move.reads[0].box.memory in bursts):
        (low, high), last = phase.windows[read.box.memory].reach, home.index(read.pin.unit)
        held = np.diff(np.clip(edges, low, high + 1)) * bursts[read.box.memory] / (high + 1 - low)
        sent += np.concatenate([held[:last].cumsum(), [held.sum()], held[:last:-1].cumsum()[::-1]])
    return max(*bursts.values(), float(sent.max(initial=0)))
