"""How a product's streams share the home of an operand that is on the chip.

A home's units hold stretches of its addresses. So streams keep out of each other's way if each has its own stretch of
the operand's rows. Those that have the same rows are abreast, and take turns at their units.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import prod

import numpy as np

from meshloom.cost.links import home_inputs, home_stride
from meshloom.cost.matmul.lines import reach
from meshloom.cost.matmul.problem import Many, MatmulProblem, Tiling, Units
from meshloom.design.access import Access
from meshloom.design.blocks import Move
from meshloom.design.design import Phase
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.program import counted
from meshloom.ir.formats import Array
from meshloom.ir.layout import Digit
from meshloom.ir.rounding import ceil_div

STORES_ABREAST = 2
"""The most stores that write the same rows of a home whose units have one output."""
READERS_PORTS = 2 / 3
"""The share of a unit's ports that streams take in the mean, since some units have more than others."""
STRADDLING = 9 / 8
"""Stores that take turns at two units each wait for the slower, which leaves the other idle for a while."""
FOREIGN_TAPS = 2 / 3
"""The share of a window that lies a line or more from its middle."""
SAMPLES = 61
"""Of a stream's rows, and of its columns, to find the units that it reads."""


def most_streams(problem: MatmulProblem, name: str) -> int:
    """Those that the home serves at once. One, unless the operand is A or like C, and its rows rise through the whole
    home. Where a unit has one output, a stream's own rows must also be longer than its halo."""
    layout = problem.windows[name]
    _, rows, columns = layout.axes
    if name == "B" or problem.tiers[name] != "sram" or problem.gemm.batch > 1 or name in problem.held:
        return 1
    steps = [digit for digit in rows if digit.size > 1]
    rises = all(digit.stride > reach(steps[at + 1 :]) / 2 for at, digit in enumerate(steps))
    if not rises or min(digit.stride for digit in columns) < 0:
        return 1
    is_whole = 2 * (reach(rows) + reach(columns) + 1) > problem.tensors[layout.tensor].size
    apart = 1 + reach(rows) // (1 + reach(columns))
    apart = problem.gemm.m if apart > 2 and problem.target.has_ported_memories else apart
    return min(_units(problem, name), apart) if is_whole else 1


def _units(problem: MatmulProblem, name: str) -> int:
    return problem.home_pmus(problem.windows[name].tensor)


def _stride(problem: MatmulProblem) -> int:
    return home_stride(problem.target, problem.options)


def share_evenly(streams: Many, units: Many) -> Many:
    """Whether so many streams seldom meet in a unit: each has the same number, or has at least two."""
    return (units % streams == 0) | (2 * streams <= units)


def crowded(problem: MatmulProblem, s: GemmSchedule, units: Units, name: str) -> Many:
    """Whether an operand on the chip has more streams than its home can serve. In a shared phase it leaves ports for
    the other parts."""
    streams, pmu = units.streams[name], problem.target.pmu
    if (most := most_streams(problem, name)) == 1:
        return streams > 1
    beside, shares = abreast(problem, s, units, name), problem.options.share < 1
    if not problem.target.has_ported_memories:
        fits = (streams <= most) & share_evenly(streams, _units(problem, name))
        fits &= beside <= (1 if name == "A" else STORES_ABREAST)
    elif name in problem.results:
        fits = _inputs(problem, s, units, name) <= home_inputs(problem.target, problem.options)
    else:
        fits = ceil_div(streams, most) <= min(pmu.vector_out, pmu.scalar_in) * READERS_PORTS / (1 + shares)
    return (streams > 1) & np.logical_not(fits)


def _inputs(problem: MatmulProblem, s: GemmSchedule, units: Units, name: str) -> Many:
    """Of the unit of a result's home that most stores write. A seam that falls inside a unit brings the stores of both
    sides there, and so do funnels that straddle two bands. If the stores read the home too, its links take inputs."""
    beside, (rows, aligned) = abreast(problem, s, units, name), _store_rows(problem, s, units, name)
    tensor = problem.windows[name].tensor
    bands = ceil_div(problem.gemm.m, rows) + np.logical_not(aligned)
    is_read = sum(each.tensor == tensor for each in problem.windows.values()) > 1
    links = is_read * np.minimum(2 * _stride(problem), ceil_div(rows, problem.gemm.m) - 1 + 2 * ~aligned)
    return np.ceil(beside) * bands + links + (name == "C") * units.lodges


def _store_rows(problem: MatmulProblem, s: GemmSchedule, units: Units, name: str) -> tuple[Many, Many]:
    """Those that a store writes, times the home's units; and whether its seams are also those of units."""
    collectors, m = ceil_div(s.cols, s.gather_cols), problem.gemm.m
    rows = s.gather_rows * s.a_streams * s.block_m * np.maximum(1, units.pieces // collectors)
    rows = _units(problem, name) * rows * ceil_div(m, s.height)
    whole = (collectors % units.pieces == 0) | (units.pieces % collectors == 0)
    return rows, whole & ((rows % m == 0) | (m % rows == 0))


def abreast(problem: MatmulProblem, s: GemmSchedule, units: Units, name: str) -> Many:
    """How many of an operand's streams have each row of a tile."""
    if name == "A":
        return 1 if problem.lines else s.groups
    return np.maximum(1, ceil_div(s.cols, s.gather_cols) / units.pieces)


def chain(problem: MatmulProblem, s: GemmSchedule, units: Units, name: str) -> Many:
    """The units that the farthest word of a stream passes through."""
    streams, count = units.streams[name], _units(problem, name)
    own = np.ceil(count * abreast(problem, s, units, name) / streams)
    farthest = own - 1 + np.maximum(1, _halo(problem) * (name == "A"))
    return np.where(streams > 1, 1 + np.ceil(np.minimum(farthest, count - 1) / _stride(problem)), count)


def _halo(problem: MatmulProblem) -> float:
    """How far A's windows reach beyond their own rows either way, in units of its home."""
    layout = problem.windows["A"]
    _, rows, columns = layout.axes
    beyond = max(0, 1 + reach(columns) - reach(rows) / max(1, problem.gemm.m - 1))
    return beyond / 2 * _units(problem, "A") / problem.tensors[layout.tensor].size


def band_share(problem: MatmulProblem, s: GemmSchedule, tiling: Tiling) -> Many:
    """That of A's rows which a whole band walks."""
    return np.minimum(1, s.band_height * tiling.tiles_m / problem.gemm.m)


def contention(problem: MatmulProblem, s: GemmSchedule, tiling: Tiling, units: Units, name: str) -> Many:
    """How much longer an operand's busiest stream takes than it would with its units to itself."""
    if (most := most_streams(problem, name)) == 1:
        return 1
    streams, beside = units.streams[name], abreast(problem, s, units, name)
    crowd, own = streams / most, most * beside / streams
    if name in problem.results:  # they meet in the units that one box spans
        spanned = most * s.gather_rows * s.a_streams * s.block_m / problem.gemm.m
        turns = beside / np.maximum(spanned, np.minimum(1, own))
        return np.where(turns > 1, turns * np.where(_store_rows(problem, s, units, name)[1], 1, STRADDLING), 1)
    passed = 1 - 1 / np.clip(own, 1, beside)
    if name == "A":
        passed = passed + _foreign(problem, streams / beside, band_share(problem, s, tiling) * most, crowd)
    return np.ceil(crowd) + np.maximum(crowd, np.minimum(1, beside * (crowd > 0.5))) * passed


def _foreign(problem: MatmulProblem, bands: Many, stretch: Many, crowd: Many) -> Many:
    """How often a word of A leaves a unit at which another band's stream ends. Bands need their neighbours' units for
    their halos, and since whole tiles make each `stretch` longer than its share."""
    halo, stride, own = _halo(problem), _stride(problem), np.maximum(1, stretch)
    drift = np.maximum(0, bands - 2) * np.maximum(0, stretch - _units(problem, "A") / bands) * (crowd <= 1)
    share = 2 * halo / (own + 2 * halo) if problem.lines else FOREIGN_TAPS * np.minimum(1, halo / own)
    distance = drift + (halo / 2 if problem.lines else halo)
    passes = np.maximum(1, (distance + (stride - 1) / 2) / (stride * own))
    return np.minimum(1, share + drift / own) * passes * (bands > 1) * ((crowd > 0.5) | (halo > own))


def busiest_unit(problem: MatmulProblem, phase: Phase, windows: dict[str, float]) -> float:
    """The most that one unit of A's home sends, of the bursts that are read through each of these `windows`; or that
    one stream brings. A word passes every unit on its way to the last of its stream."""
    tensor, stride = problem.tensors[problem.windows["A"].tensor], _stride(problem)
    home = next((buffer.units for buffer in phase.buffers if buffer.name == tensor.name), ())
    places, sent = {unit: number for number, unit in enumerate(home)}, np.zeros(len(home))
    for name, bursts in windows.items():
        reads = list(_reads(phase, name, tensor.size))
        total = sum(words for _, words, _ in reads)
        for read, words, at in reads:
            held = np.bincount(at * len(home) // tensor.size, minlength=len(home)) * (bursts * words / total / at.size)
            last, touched = places[read.pin.unit], held.nonzero()[0]
            for unit in range(touched[0], last):
                held[min(unit + stride, last)] += held[unit]
            for unit in range(touched[-1], last, -1):
                held[max(unit - stride, last)] += held[unit]
            sent += held
    return float(sent.max(initial=0)) or max(windows.values())


def _reads(phase: Phase, window: str, size: int) -> Iterator[tuple[Access, int, Array]]:
    """Each read of a window from a shared home of that `size`, its weight, and a sample of its addresses."""
    layout = phase.windows[window]
    for op, counts in (each for stage in phase.stages for each in counted(stage.program, {})):
        if isinstance(op, Move) and (read := op.reads[0]).box.memory == window and read.units:
            at, words = np.array(layout.offset), 1
            for axis, origin, extent in zip(layout.axes, read.box.origin, read.box.extent, strict=True):
                walks = tuple((step, counts[counter]) for counter, step in origin.terms)
                steps, inside = _along(axis, origin.const, walks, extent)
                at, words = np.add.outer(at, steps), words * inside
            if (at := at[(at >= 0) & (at < size)]).size:
                yield read, words, at


@lru_cache(maxsize=1024)
def _along(axis: tuple[Digit, ...], first: int, walks: tuple[tuple[int, int], ...], extent: int) -> tuple[Array, int]:
    """A sample of what the indexes of boxes add to the address, and how many there are. The boxes start at `first`, and
    then at each step of the `walks`."""
    starts, sizes = np.array([first]), [digit.size for digit in axis]
    for step, count in walks:
        starts = np.add.outer(starts, step * _sample(count)).ravel()
    indexes = np.add.outer(starts, np.arange(extent)).ravel()
    indexes = indexes[(indexes >= 0) & (indexes < prod(sizes))]
    digits = np.unravel_index(indexes[_sample(indexes.size)], sizes)
    return np.asarray(sum(value * digit.stride for value, digit in zip(digits, axis, strict=True))), indexes.size


def _sample(count: int) -> Array:
    return np.arange(min(count, SAMPLES)) * count // max(1, min(count, SAMPLES))
