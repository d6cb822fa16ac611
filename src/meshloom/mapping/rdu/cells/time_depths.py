"""How many steps of a time loop the chip can run at once."""

from collections.abc import Iterator
from math import ceil, inf

from meshloom.analysis import variables
from meshloom.analysis.polyhedra import Polyhedra
from meshloom.ir.function import For
from meshloom.mapping.rdu.cells.search import ROOM
from meshloom.target.rdu import Rdu
from meshloom.transform.loops.reschedule import MAX_PIECES, MAX_SWEEPS
from meshloom.transform.loops.unrolling import length

_USUAL_SWEEPS = 16
_GUARDED_UNITS = 4.5
"""About the compute units of a fused sweep or copy, with its guards."""
_LINE_ROWS = 8
"""About what a line buffer between two time steps holds."""


def steps(nest: Polyhedra) -> int:
    return (length(nest.pieces[0].loops[0]) or 0) if nest.pieces and nest.pieces[0].loops else 0


def _sweeps(nest: Polyhedra) -> int:
    loop = nest.function.body[nest.start]
    return sum(isinstance(each, For) for each in loop.body) if isinstance(loop, For) else 0


def usual(nest: Polyhedra) -> int:
    """More steps than these take long to map, and gain little unless the sweeps are short."""
    return _USUAL_SWEEPS // max(_sweeps(nest), 1)


def deepest(nest: Polyhedra, target: Rdu) -> tuple[int, int]:
    """With whole arrays on the chip, and with line buffers. Each load has a copy of either. It is 0 where the loop is
    no time loop."""
    loop, arrays = nest.function.body[nest.start], {array.name: array for array in nest.function.arrays}
    if not (sweeps := _sweeps(nest)) or not steps(nest) or not nest.carries(0):
        return 0, 0
    lasting = {name: array for name, array in arrays.items() if name not in nest.temporaries}
    loaded = (touch.variable.name for piece in nest.pieces for touch in piece.touches if not touch.writes)
    chains = [target.pmus_for(lasting[name].bytes) for name in loaded if name in lasting]
    stored = [lasting[name] for name in variables.stored([loop]) if name in lasting]
    room, pieces = target.pmus * ROOM - 2, len(nest.pieces) + len(stored)
    resident = min(MAX_SWEEPS // sweeps, room / max(sum(chains), 1))
    streamed = min(
        min(MAX_PIECES - pieces, target.pcus / _GUARDED_UNITS) / pieces,
        (room - len(stored)) / max(len(chains) + len(stored), 1),
    )
    row = max((ceil(each.bytes / each.shape[0]) for each in stored if len(each.shape) > 1), default=inf)
    fits = row * _LINE_ROWS <= target.pmu.bytes
    return min(steps(nest), int(resident)), min(steps(nest), int(streamed)) * fits


def factors(nest: Polyhedra, most: int) -> Iterator[int]:
    """Ever smaller, and each such that few steps are left over."""
    tried = set[int]()
    while most > 1:
        if (factor := min(range(2, most + 1), key=lambda each: sum(divmod(steps(nest), each)))) not in tried:
            tried.add(factor)
            yield factor
        most = most * 2 // 3
