"""Finds the transfers that need move nothing, since each core's blocks lie one after another in its own shard."""

from collections.abc import Mapping, Sequence
from math import prod

from meshloom.design.tensix import Pair
from meshloom.design.tensix_groups import Gather, Scatter
from meshloom.design.tensix_storage import PAGE_ELEMENTS, pages
from meshloom.ir.tensor import Tensor
from meshloom.target.tensix import TILE


def slots_in_shard(
    op: Gather | Scatter, tensor: Tensor, slot: Pair, loops: Sequence[tuple[str, int]], shares: Mapping[str, Pair]
) -> int:
    """How many slots a circular buffer has if it is laid over the shard, or 0 if it cannot be. `loops` are those
    around the transfer. `shares` has, for each argument that differs between cores, how far it and the core's site
    move from one part to the next."""
    window, (rows, columns) = op.window, slot
    moving = [n for n, axis in enumerate(window.axes) if any(digit.stride for digit in axis)]
    if op.grain == "elements" or op.lookup or window.borders or window.offset:
        return 0
    if any(len(window.axes[n]) > 1 for n in moving):
        return 0
    side, page, whole = (1, 1, pages(tensor)) if op.grain == "tiles" else (TILE, PAGE_ELEMENTS, tensor.size)
    narrow = isinstance(op, Scatter) and op.is_narrow(slot) and [n * columns * TILE for _, n in loops] == [op.run]
    if op.grain == "runs" and not (narrow or op.pitch == op.run == columns * TILE):
        return 0
    if isinstance(op, Scatter) and prod(window.shape[n] for n in moving) != whole:
        return 0
    sides = {op.rows: rows * side, op.columns: columns * side}
    moves = {name: by * sides.get(n, 1) * window.axes[n][0].stride for n in moving for name, by in op.origin[n].terms}
    if any(moves.get(name, 0) * by != sites * tensor.shard * page for name, (by, sites) in shares.items()):
        return 0
    (pitch, step), depth, repeats = op.spacing(slot), 1, False
    for counter, count in reversed(loops):
        repeats |= counter not in moves
        if counter in moves and (repeats or moves[counter] != depth * step * (TILE if narrow else page)):
            return 0
        depth *= 1 if repeats else count
    beside = pitch == columns or depth * columns <= pitch
    return depth if beside and (depth - 1) * step + (rows - 1) * pitch + columns <= tensor.shard else 0
