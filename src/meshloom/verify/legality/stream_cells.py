"""What the cells on a move's path ask of their compute units."""

from collections.abc import Iterator
from itertools import groupby

from meshloom.design.blocks import RowFold, StreamCells
from meshloom.design.cells import Cell, Immediate, Input, Local
from meshloom.ir.ops import OPS
from meshloom.target.capability import for_operation
from meshloom.target.rdu import Rdu

ResourceUse = tuple[str, int, int]
"""A resource, how much of it is needed, and how much there is."""

_ON_64_BITS = ("wadd", "wsub", "wmul", "wshl", "ushr", "popcount")


def demands(through: StreamCells, target: Rdu) -> Iterator[ResourceUse]:
    for unit, group in groupby(through.cells, key=lambda cell: cell.unit):
        cells, free = list(group), 0
        for cell in cells:
            yield f"stages before cell {cell.id}", free, cell.stage
            free = cell.stage + _latency(cell, target)
        yield "stages for its cells", free, target.pcu.stages
        sent = {Local(value) for send in through.sends if send.unit == unit for value in send.values}
        yield "registers for its cells", _live_values(cells, sent), target.pcu.registers
    for cell in through.cells:
        literals = [arg.value for arg in cell.args if isinstance(arg, Immediate) and isinstance(arg.value, int)]
        bits = [1 + (~value if value < 0 else value).bit_length() for value in literals]
        yield "bits for an integer", max([64 * (cell.op in _ON_64_BITS), *bits]), through.width


def _latency(cell: Cell | RowFold, target: Rdu) -> int:
    return target.latency(cell.op) if cell.op in OPS and for_operation(cell.op).held_by(target) else 1


def _live_values(cells: list[Cell | RowFold], sent: set[Local]) -> int:
    """The most values that pass from one stage to the next."""
    live: set[Local | Input] = {*sent}
    most = len(live)
    for cell in reversed(cells):
        live = live - {Local(cell.id)} | {arg for arg in cell.args if isinstance(arg, Local | Input)}
        most = max(most, len(live))
    return most
