"""What the cells on a move's path send, given the blocks that the move reads."""

from collections.abc import Callable, Mapping

from meshloom.design.access import Affine, Pin
from meshloom.design.blocks import RowFold, StreamCells
from meshloom.design.cells import Argument, Cell, Immediate, Index, Input, Operand
from meshloom.ir.ops import IDENTITIES
from meshloom.verify.findings import Refuted, require
from meshloom.verify.iteration_domain import Domain, normal, span
from meshloom.verify.masks import settled
from meshloom.verify.matrices import Matrices
from meshloom.verify.pieces import Block, Patch, PieceValue, Sum, Triple, constants_and_terms, merged, overlaid

ArrivalOf = Callable[[Pin, Mapping[Pin, PieceValue]], PieceValue]
"""Gives what reaches an input, from what each output has sent."""


def sent_blocks(
    through: StreamCells, reads: Mapping[Pin, Block], domain: Domain, matrices: Matrices, source: ArrivalOf
) -> dict[Pin, Block]:
    extent = max(block.extent for block in reads.values())
    blocks = [block for block in reads.values() if block.extent == extent]
    pins = [pin for pin, block in reads.items() if block.extent == extent]
    for pin, block in reads.items():
        if block.extent != extent:
            require(block.extent == (*extent[:2], 1), "combines blocks of different sizes")
            blocks.append(Block(extent, [_along_its_row(piece, extent, matrices) for piece in block.pieces]))
            pins.append(pin)
    for position in through.positions:
        origin = [normal(axis, domain) for axis in position.origin]
        start, terms = constants_and_terms(origin)
        blocks.append(Block(extent, [Patch((0, 0, 0), extent, start, terms, matrices.position(position.layout))]))
    folds = {cell.id: cell.op for cell in through.cells if isinstance(cell, RowFold)}
    sent: dict[Pin, Block] = {Pin(send.unit, send.port): Block(extent, []) for send in through.sends}
    held = [reads[pin].extent != extent for pin in pins] + [False] * len(through.positions)
    for parts in overlaid(blocks):
        placed = [part for part in parts if not _in_any_batch(part, domain, matrices)] or parts
        rows = {(part.at[1], part.terms[1]) for part in parts}
        columns = {(part.at[2], part.terms[2]) for part, still in zip(parts, held, strict=True) if not still}
        batches = {(part.at[0], part.terms[0]) for part in placed}
        require(len(batches) == len(rows) == len(columns) == 1, "combines different elements of its inputs")
        at, terms = (placed[0].at[0], *parts[0].at[1:]), (placed[0].terms[0], *parts[0].terms[1:])
        outputs = dict(zip(pins, (part.value for part in parts), strict=False))
        _work(through, outputs, [part.value for part in parts[len(pins) :]], matrices, source)
        for pin, block in sent.items():
            block.pieces.append(Patch(parts[0].low, parts[0].high, at, terms, outputs[pin]))
    for send in through.sends:
        if op := folds.get(send.values[0]):
            pin = Pin(send.unit, send.port)
            totals = [_folded(op, piece, extent, domain, matrices) for piece in merged(sent[pin].pieces)]
            sent[pin] = Block((*extent[:2], 1), totals)
    return sent


def is_idle(matrices: Matrices, value: int, piece: Patch, domain: Domain, column: int, idle: float) -> bool:
    """Whether a mask makes the value `idle` from that column on, in every row that the piece ever has."""
    first, last = span(Affine(piece.at[1], piece.terms[1]), domain)
    found = settled(matrices, value, range(first, last + piece.high[1] - piece.low[1]), column) == idle
    matrices.skips |= found
    return found


def _in_any_batch(piece: Patch, domain: Domain, matrices: Matrices) -> bool:
    """Whether it is of an operand that is the same in every batch, and was read from one that exists."""
    layout = matrices.reads.get(piece.value) if isinstance(piece.value, int) else None
    if not layout or any(digit.stride or digit.step for digit in layout.axes[0]):
        return False
    first, last = span(Affine(piece.at[0], piece.terms[0]), domain)
    return first >= 0 and last + piece.high[0] - piece.low[0] <= layout.shape[0]


def _along_its_row(piece: Patch, extent: Triple, matrices: Matrices) -> Patch:
    is_fold = isinstance(piece.value, int) and matrices.keys[piece.value][0] == "fold"
    require(is_fold, "holds a value for a whole row that is no total of it")
    return piece._replace(high=(*piece.high[:2], extent[2]))


def _folded(op: str, piece: Patch, extent: Triple, domain: Domain, matrices: Matrices) -> Patch:
    key = matrices.keys[piece.value] if isinstance(piece.value, int) else ()
    argument = key[-1] if key else None
    if not isinstance(argument, int) or (op, argument) not in matrices.folds:
        raise Refuted("folds rows of another value than the workload's")
    value, length = matrices.folds[op, argument]
    whole = (piece.low[2], piece.high[2], piece.at[2], piece.terms[2]) == (0, extent[2], 0, ())
    short = extent[2] < length and is_idle(matrices, argument, piece, domain, extent[2], IDENTITIES[op])
    require(whole and (extent[2] == length or short), "folds other columns than those of a whole row")
    return piece._replace(high=(*piece.high[:2], 1), value=value)


def _work(
    through: StreamCells,
    outputs: dict[Pin, PieceValue],
    positions: list[PieceValue],
    matrices: Matrices,
    source: ArrivalOf,
) -> None:
    """Adds what the cells send to `outputs`, for one element."""
    values: dict[int, int] = {}

    def operand(arg: Operand, cell: Cell | RowFold) -> int:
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
        args = [operand(arg, cell) for arg in cell.args]
        # Until its row ends, a fold's register is no value of the workload's.
        values[cell.id] = (
            matrices.number("folding", *args) if isinstance(cell, RowFold) else matrices.applied(cell.op, args)
        )
        outputs |= {Pin(send.unit, send.port): values[cell.id] for send in through.sends if send.values == (cell.id,)}
