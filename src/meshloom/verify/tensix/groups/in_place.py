"""A circular buffer that is laid over a shard has, in each of its slots, the block that its transfer names."""

from math import prod

from meshloom.design.design import Buffer
from meshloom.design.tensix_groups import Gather, Scatter
from meshloom.design.tensix_storage import PAGE_ELEMENTS, pages, slot_tiles
from meshloom.ir.tensor import Tensor
from meshloom.target.tensix import TILE
from meshloom.verify.findings import require
from meshloom.verify.tensix.blocks import CountedLoops


def check_slots(op: Gather | Scatter, loops: CountedLoops, tensor: Tensor | None, buffer: Buffer) -> None:
    """The slots are apart and within the shard, and each iteration's block lies as far in as its slot does."""
    name, window, (rows, columns) = op.window.tensor, op.window, slot_tiles(buffer.shape)
    require(tensor and tensor.shard, f"lays buffer '{op.buffer}' over '{name}', which has no shards")
    assert tensor
    moving = [axis for axis in window.axes if any(digit.stride for digit in axis)]
    plain = op.grain != "elements" and not op.lookup and not window.borders and all(len(each) == 1 for each in moving)
    if narrow := plain and op.is_narrow((rows, columns)):
        across = [count * columns * TILE for _, count in loops] == [op.run] and buffer.depth == loops[0][1]
        plain = isinstance(op, Scatter) and across and not op.plane
    elif plain and op.grain == "runs":
        plain = op.pitch == op.run == columns * TILE and op.plane in (0, op.pitch)
    require(plain, f"has blocks that do not lie in '{name}' as they do in buffer '{op.buffer}'")
    pitch, step = op.spacing((rows, columns))
    apart = pitch == columns or buffer.depth * columns <= pitch
    last = (buffer.depth - 1) * step + (rows - 1) * pitch + columns
    require(apart and last <= tensor.shard, f"has slots of buffer '{op.buffer}' that overlap or leave their shard")
    whole = prod(axis[0].size for axis in moving) == (pages(tensor) if op.grain == "tiles" else tensor.size)
    require(whole or isinstance(op, Gather), f"may pack past its blocks, over other elements of '{name}'")
    moves, slots = _moves(op, buffer), 1
    for counter, count in reversed(loops):
        expected = slots * step * (TILE if narrow else PAGE_ELEMENTS) if slots < buffer.depth else 0
        require(count == 1 or moves.get(counter, 0) == expected, f"takes the blocks of '{name}' in another order")
        slots *= count if expected else 1
    require(slots == buffer.depth, f"does not go round buffer '{op.buffer}' as it goes through its shard")


def check_start(op: Gather | Scatter, tensor: Tensor, buffer: Buffer, site: int, arguments: dict[str, int]) -> None:
    moves = _moves(op, buffer)
    start = op.window.offset * _elements(op) + sum(moves.get(name, 0) * value for name, value in arguments.items())
    require(start == site * tensor.shard * PAGE_ELEMENTS, f"takes its own shard of '{tensor.name}' for another's")


def _elements(op: Gather | Scatter) -> int:
    """Those in a unit of the window's addresses."""
    return PAGE_ELEMENTS if op.grain == "tiles" else 1


def _moves(op: Gather | Scatter, buffer: Buffer) -> dict[str, int]:
    """How far a step of each counter or argument moves the block, in stored elements."""
    unit = TILE if op.grain == "tiles" else 1
    sides = {op.rows: buffer.shape[0] // unit, op.columns: buffer.shape[1] // unit}
    return {
        name: by * sides.get(number, 1) * axis[-1].stride * _elements(op)
        for number, (axis, origin) in enumerate(zip(op.window.axes, op.origin, strict=True))
        for name, by in origin.terms
    }
