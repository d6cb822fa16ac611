"""What the cells on a move's path send, given the blocks that the move reads."""

from collections.abc import Callable, Mapping

from meshloom.design.access import Pin
from meshloom.design.blocks import StreamCells
from meshloom.design.cells import Argument, Cell, Immediate, Index, Input, Operand
from meshloom.verify.findings import require
from meshloom.verify.iteration_domain import Domain, normal
from meshloom.verify.matrices import Matrices
from meshloom.verify.pieces import Block, Piece, Sum, Value, overlaid, triple

Source = Callable[[Pin, Mapping[Pin, Value]], Value]
"""Gives what reaches an input, from what each output has sent."""


def sent_blocks(
    through: StreamCells, reads: Mapping[Pin, Block], domain: Domain, matrices: Matrices, source: Source
) -> dict[Pin, Block]:
    extents = {block.extent for block in reads.values()}
    require(len(extents) == 1, "combines blocks of different sizes")
    (extent,), blocks = extents, list(reads.values())
    for position in through.positions:
        origin = [normal(axis, domain) for axis in position.origin]
        start, terms = triple(axis.const for axis in origin), tuple(axis.terms for axis in origin)
        blocks.append(Block(extent, [Piece((0, 0, 0), extent, start, terms, matrices.position(position.layout))]))
    sent: dict[Pin, Block] = {Pin(send.unit, send.port): Block(extent, []) for send in through.sends}
    for parts in overlaid(blocks):
        require(len({(part.at, part.terms) for part in parts}) == 1, "combines different elements of its inputs")
        outputs = dict(zip(reads, (part.value for part in parts), strict=False))
        _work(through, outputs, [part.value for part in parts[len(reads) :]], matrices, source)
        for pin, block in sent.items():
            block.pieces.append(parts[0]._replace(value=outputs[pin]))
    return sent


def _work(
    through: StreamCells, outputs: dict[Pin, Value], positions: list[Value], matrices: Matrices, source: Source
) -> None:
    """Adds what the cells send to `outputs`, for one element."""
    values: dict[int, int] = {}

    def operand(arg: Operand, cell: Cell) -> int:
        match arg:
            case Immediate(value):
                return matrices.literal(value)
            case Argument(name):
                return matrices.number("scalar", name)
            case Index(number):
                found = positions[number]
            case Input(port=port):
                found = source(Pin(cell.unit, port), outputs)
            case _:
                found = values[arg.id]
        return matrices.number("unfinished", found) if isinstance(found, Sum) else found

    for cell in through.cells:
        values[cell.id] = matrices.applied(cell.op, [operand(arg, cell) for arg in cell.args])
        outputs |= {Pin(send.unit, send.port): values[cell.id] for send in through.sends if send.values == (cell.id,)}
