"""The values of the cells on a move's path, a block at a time."""

from collections.abc import Mapping

import numpy as np

from meshloom.design.access import Pin
from meshloom.design.blocks import RowFold, StreamCells
from meshloom.design.cells import Argument, Cell, Immediate, Index, Input, Operand
from meshloom.errors import CheckFailed
from meshloom.ir.addresses import addresses
from meshloom.ir.formats import Array
from meshloom.ir.signatures import SIGNATURES
from meshloom.sim.elementwise import MEANINGS


def run_cells(
    through: StreamCells,
    blocks: dict[Pin, Array],
    drivers: Mapping[Pin, Pin],
    counters: Mapping[str, int],
    scalars: Mapping[str, int | float],
) -> None:
    """Adds what the cells send to `blocks`, which has the block on each output. `drivers` has the output that the
    routes connect to each input."""
    extent = max(block.shape for block in blocks.values())
    if any(block.shape not in (extent, (*extent[:-1], 1)) for block in blocks.values()):
        raise CheckFailed("deadlock: the streams into a compute unit differ in length")
    types = {"f": np.dtype(np.float32), "i": np.dtype(f"int{through.width}")}
    values: dict[tuple[int, int], Array] = {}

    def operand(arg: Operand, cell: Cell | RowFold) -> Array:
        match arg:
            case Immediate(value):
                return np.asarray(value)
            case Argument(name):
                return np.asarray(scalars[name])
            case Index(number):
                position = through.positions[number]
                starts = (origin.at(counters) for origin in position.origin)
                return addresses(position.layout, [range(at, at + n) for at, n in zip(starts, extent, strict=True)])[0]
            case Input(port=port):
                found = blocks.get(drivers[Pin(cell.unit, port)])
            case _:
                found = values.get((cell.unit, arg.id))
        if found is None:
            raise CheckFailed(f"deadlock: cell {cell.id} waits for a value that nothing sends it")
        return found

    for cell in through.cells:
        args = [operand(arg, cell) for arg in cell.args]
        if isinstance(cell, RowFold):
            result = _folded(cell.op, np.broadcast_to(args[0], extent).astype(np.float32, copy=False))
        elif cell.op == "copy":
            result = args[0]
        else:
            typed = (
                arg.astype(types[kind], copy=False) for arg, kind in zip(args, SIGNATURES[cell.op].takes, strict=True)
            )
            result = np.asarray(MEANINGS[cell.op](*typed)).astype(types[SIGNATURES[cell.op].gives[0]], copy=False)
        values[cell.unit, cell.id] = result
        for send in through.sends:
            if (send.unit, send.values) == (cell.unit, (cell.id,)):
                blocks[Pin(send.unit, send.port)] = (
                    result if isinstance(cell, RowFold) else np.broadcast_to(result, extent)
                )


def _folded(op: str, rows: Array) -> Array:
    """Each row's total, by halves."""
    totals: Array = MEANINGS[op](np.float32(SIGNATURES[op].identity), rows)
    while (length := totals.shape[-1]) > 1:
        half = length // 2
        totals[..., :half] = MEANINGS[op](totals[..., :half], totals[..., length - half :])
        totals = totals[..., : length - half]
    return totals
