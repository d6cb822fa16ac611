"""What a slot or a register holds, and what each step of a sweep makes of it."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial, reduce
from typing import Literal, NamedTuple, cast

from meshloom.design.access import Affine
from meshloom.design.design import Buffer
from meshloom.design.tensix_groups import (
    BF16_EXACT,
    EXTREMES,
    IMMEDIATES,
    UNPACKED_EXACT,
    VECTOR_OPS,
    ByRow,
    Contract,
    DstSweep,
    Fill,
    FloatImmediate,
    Hide,
    Mask,
    Reduce,
    TileStep,
    Unpack,
    Vector,
)
from meshloom.design.tensix_storage import slot_tiles
from meshloom.ir.ops import IDENTITIES
from meshloom.ir.precision import Precision
from meshloom.target.tensix import TILE, tiles
from meshloom.verify.findings import Refuted, require
from meshloom.verify.tensix.groups.symbols import FormTable

TileAxis = int | Literal["all", "first"]
"""Along an axis of its tiles a block follows a dimension, is the same all the way, or means something only at first."""


class BlockPieces(NamedTuple):
    """A block is cut along an `axis` into a `number` of equal pieces, of which those that are `held` are there."""

    axis: int
    number: int
    held: range


class TermBlock(NamedTuple):
    """The values of the expression `term`, in the block number `at` of each dimension. `padding` is what lies past
    the end along each axis, where that is known. One in row-major order has planes of `flat` columns. It may be
    only some `pieces` of the block."""

    term: int
    at: dict[int, Affine]
    frame: tuple[TileAxis, TileAxis] = ("all", "all")
    padding: tuple[FloatImmediate | None, FloatImmediate | None] = (None, None)
    flat: int = 0
    pieces: BlockPieces | None = None


class BlockSpace(NamedTuple):
    """The `sizes` of the dimensions, and the tiles in a block of each, or 0."""

    symbols: FormTable
    sizes: list[int]
    blocks: tuple[int, ...]
    buffers: dict[str, Buffer]

    def shape(self, buffer: str) -> tuple[int, int]:
        return slot_tiles(self.buffers[buffer].shape)

    def count(self, dimension: int) -> int:
        """The blocks along a dimension."""
        size, block = self.sizes[dimension], self.blocks[dimension]
        return -(-tiles(size) // block) if block else size


def together(term: int, *operands: TermBlock) -> TermBlock:
    """The block of a term that is made element by element."""
    frame: list[TileAxis] = []
    for sides in zip(*(each.frame for each in operands), strict=True):
        distinct = set(sides) - {"all"}
        require(len(distinct) < 2, "combines tiles whose elements do not correspond")
        frame.append(distinct.pop() if distinct else "all")
    return _placed(term, operands, (frame[0], frame[1]))


def _placed(term: int, operands: tuple[TermBlock, ...], frame: tuple[TileAxis, TileAxis]) -> TermBlock:
    at: dict[int, Affine] = {}
    for dimension, place in (item for each in operands for item in each.at.items()):
        require(at.setdefault(dimension, place) == place, "combines blocks from different places")
    require(frame[0] != frame[1] or isinstance(frame[0], str), "has one dimension along both axes of its tiles")
    return TermBlock(term, at, frame)


class Dst:
    """The registers of one sweep. `front` gives the slot of a buffer that the engine has waited for."""

    def __init__(self, space: BlockSpace, sweep: DstSweep, limit: int, front: Callable[[str], TermBlock]) -> None:
        self.space, self.symbols, self.limit, self.front = space, space.symbols, limit, front
        self.shape = sweep.swept(space.shape(sweep.buffer))
        self.sweep = sweep
        self.registers: dict[int, TermBlock | None] = defaultdict(lambda: TermBlock(self.symbols.zero, {}))
        for step in sweep.steps:
            last = step.register + isinstance(step, Reduce)
            require(step.register >= 0 and last < limit, f"needs register {last} of DST, which has {limit}")
            self.registers[step.register] = self._step(step)

    def register(self, number: int) -> TermBlock:
        if not 0 <= number < self.limit or (block := self.registers[number]) is None:
            raise Refuted(f"uses register {number} of DST, which holds nothing")
        return block

    def _step(self, step: TileStep) -> TermBlock:
        symbols = self.symbols
        match step:
            case Fill(_, value):
                return TermBlock(symbols.literal(value), {})
            case Unpack(register, buffer, mode, add, minus) if minus:
                whole, taken = self._unpack(step), self._unpack(Unpack(register, minus, "column"))
                alike = self.space.buffers[buffer].precision is self.space.buffers[minus].precision
                floats = whole.term not in symbols.bounds and taken.term not in symbols.bounds
                require(mode == "copy" and not add and alike and floats, "subtracts what the matrix unit cannot")
                return together(symbols.apply("fsub", whole.term, taken.term), whole, taken)
            case Unpack(register, _, mode, True):
                own, block = self.register(register), self._unpack(step)
                require(
                    mode == "copy" and symbols.bounds.get(own.term, 0) <= BF16_EXACT, "adds what the matrix unit cannot"
                )
                require(symbols.forms[own.term][0] not in ("part", "carried"), "cuts a partial sum to TF32")
                return together(symbols.apply("fadd", own.term, block.term), own, block)
            case Unpack():
                return self._unpack(step)
            case Vector(op, register, operands):
                held = [each for each in operands if isinstance(each, int)]
                given = [place for place, each in enumerate(operands) if isinstance(each, FloatImmediate)]
                many = op in EXTREMES and len(held) == len(operands) > 2
                fits = (many or len(operands) == VECTOR_OPS.get(op)) and set(given) <= set(IMMEDIATES.get(op, ()))
                require(fits and register in held, f"gives '{op}' operands that the vector unit does not take")
                blocks = [
                    self.register(n) if isinstance(n, int) else TermBlock(symbols.literal(n), {}) for n in operands
                ]
                if op == "fdiv" and isinstance(divisor := operands[1], FloatImmediate):
                    inexact = blocks[0].term not in symbols.bounds and symbols.forms[blocks[0].term][0] == "fold"
                    require(inexact and divisor.has_reciprocal, "takes a reciprocal for a division that must be exact")
                terms = [each.term for each in blocks]
                return together(
                    reduce(partial(symbols.apply, op), terms) if many else symbols.apply(op, *terms), *blocks
                )
            case Mask():
                return self._masked(self.register(step.register), step)
            case Hide():
                return self._hidden(self.register(step.register), step)
            case Contract():
                return self._contract(step)
            case ByRow():
                return self._by_row(step)
            case Reduce(op, register, buffer, axis, mask):
                block, shape = self._stored(buffer), self.space.shape(buffer)
                require(mask is None or mask.axis == axis, "masks another axis than it folds")
                block = self._masked(block, mask) if mask else block
                require(self.shape == ((shape[0], 1) if axis else (1, shape[1])), f"runs outside buffer '{buffer}'")
                self.registers[register + 1] = None
                frame: tuple[TileAxis, TileAxis] = (block.frame[0], "first") if axis else ("first", block.frame[1])
                return self._folded(op, block._replace(frame=frame), self._along(block, axis, IDENTITIES[op]))

    def _unpack(self, step: Unpack) -> TermBlock:
        if step.mode == "tilize":
            return self._tilized(step)
        block, shape = self._stored(step.buffer), self.space.shape(step.buffer)
        if step.mode == "copy" and shape[0] == 1 and block.frame[0] == "all":
            shape = self.shape[0], shape[1]
        elif step.mode == "transpose":
            block, shape = TermBlock(block.term, block.at, block.frame[::-1]), shape[::-1]
        spread = step.mode == "element", step.mode in ("column", "element")
        for side, own, wanted, repeated in zip(block.frame, shape, self.shape, spread, strict=True):
            require(own == (1 if repeated else wanted), f"runs outside buffer '{step.buffer}'")
            require(not repeated or isinstance(side, str), f"repeats one row or column of '{step.buffer}' for all")
        if any(spread):
            return TermBlock(
                block.term, block.at, ("all" if spread[0] else block.frame[0], "all" if spread[1] else block.frame[1])
            )
        return block

    def _tilized(self, step: Unpack) -> TermBlock:
        block, (rows, columns) = self.front(step.buffer), self.space.shape(step.buffer)
        width = self.space.blocks[side] if isinstance(side := block.frame[1], int) else columns
        own = BlockPieces(1, self.sweep.pieces, range(self.sweep.piece, self.sweep.piece + 1))
        require(
            block.pieces == (own if own.number > 1 else None), f"takes '{step.buffer}' for another piece of its block"
        )
        sides = rows, width // own.number
        require(
            block.flat == (step.plane or columns * TILE) and sides == self.shape, f"tilizes '{step.buffer}' wrongly"
        )
        require(self.space.buffers[step.buffer].precision is Precision.Bf16, "tilizes a format that it cannot")
        require(block.term not in self.symbols.bounds, f"rounds an integer in buffer '{step.buffer}'")
        return TermBlock(block.term, block.at, block.frame)

    def _by_row(self, step: ByRow) -> TermBlock:
        block, row, shape = self._stored(step.a), self._stored(step.b), self.space.shape(step.a)
        fits = shape == self.shape or (shape == (1, 1) and block.frame == ("all", "all"))
        require(fits and self.space.shape(step.b) == (1, self.shape[1]), f"runs outside '{step.a}' or '{step.b}'")
        require(isinstance(row.frame[0], str), f"repeats one row of '{step.b}' for all")
        term = self.symbols.apply(step.op, block.term, row.term)
        exact = block.term == self.symbols.zero or term not in self.symbols.bounds
        require(exact, "combines integers on the matrix unit, which rounds")
        found = together(term, block, TermBlock(row.term, row.at, ("all", row.frame[1])))
        if step.op == "fadd":
            return found
        own = self.register(step.register)
        return together(self.symbols.apply("fadd", own.term, term), own, found)

    def _stored(self, buffer: str, pieces: BlockPieces | None = None) -> TermBlock:
        """A slot as the unpacker takes it, which keeps only so many bits of an integer."""
        block, precision = self.front(buffer), self.space.buffers[buffer].precision
        require(not block.flat, f"takes buffer '{buffer}' for tiles while it is in row-major order")
        require(block.pieces == pieces, f"takes buffer '{buffer}' for another part of its block than it holds")
        exact = {Precision.Fp32: UNPACKED_EXACT, Precision.Bf16: BF16_EXACT}.get(precision, 1)
        one_byte = self.symbols.forms[block.term][0] == "read" and exact > 1
        require(one_byte or self.symbols.bounds.get(block.term, 0) <= exact, f"rounds an integer in buffer '{buffer}'")
        return block._replace(pieces=None)

    def _masked(self, block: TermBlock, mask: Mask) -> TermBlock:
        side = block.frame[mask.axis]
        right = isinstance(side, int) and (mask.length, mask.block) == (self.space.sizes[side], block.at[side])
        require(right, "masks something other than the padding")
        return block._replace(padding=(None, mask.value) if mask.axis else (mask.value, None))

    def _hidden(self, block: TermBlock, step: Hide) -> TermBlock:
        """It stands for the source's comparison that has the same tests."""
        symbols, tiled = self.symbols, (step.rows, step.columns)
        condition = next((number for number, tests in symbols.tests.items() if tests == frozenset(step.tests)), None)
        if condition is None:
            raise Refuted("hides other elements than any mask of the source")
        steps = [(int(name[1:]), by) for test in step.tests for name, by in test.terms if name.startswith("#")]
        for dimension, by in steps:
            fits = (
                abs(by) == 1 and self.space.blocks[dimension] == self.shape[tiled.index(dimension)]
                if dimension in tiled
                else not self.space.blocks[dimension]
            )
            require(fits, "hides elements by a place that its tiles do not follow")
        at = {dimension: step.origin[dimension] for dimension, _ in steps}
        down, across = (side if side is not None and side in at else "all" for side in tiled)
        places = _placed(condition, (TermBlock(condition, at),), cast(tuple[TileAxis, TileAxis], (down, across)))
        return together(symbols.apply("fselect", condition, block.term, symbols.literal(step.value)), block, places)

    def _along(self, block: TermBlock, axis: int, identity: float) -> int:
        """The dimension that a fold along an axis takes, if no padding can join it."""
        side = block.frame[axis]
        if not isinstance(side, int):
            raise Refuted("folds along an axis that holds no dimension")
        size = self.space.sizes[side]
        require(not tiles(size) % self.space.blocks[side], "folds tiles past the end of a dimension")
        require(not size % TILE or block.padding[axis] == FloatImmediate.of(identity), "lets padding into a fold")
        return side

    def _factor(self, buffer: str, axis: int, rest: str) -> tuple[TermBlock, tuple[int, int]]:
        """A whole block, and its shape. With a `rest`, it is in halves along the axis."""
        rows, columns = self.space.shape(buffer)
        if not rest:
            return self._stored(buffer), (rows, columns)
        first, second = (
            self._stored(name, BlockPieces(axis, 2, range(n, n + 1))) for n, name in enumerate((buffer, rest))
        )
        alike = self.space.buffers[buffer].precision is self.space.buffers[rest].precision
        require(first == second and alike, f"takes '{buffer}' and '{rest}' for halves of one block")
        return first, (rows, 2 * columns) if axis else (2 * rows, columns)

    def _contract(self, step: Contract) -> TermBlock:
        own, halves_a = self.register(step.register), self.front(step.a).pieces is not None
        left, (rows, depth) = self._factor(step.a, 1, step.rest * halves_a)
        right, (length, columns) = self._factor(step.b, 0, step.rest * (not halves_a))
        require((depth, rows, columns) == (length, *self.shape), "multiplies slots that do not match")
        ones = TermBlock(self.symbols.literal(FloatImmediate.of(1.0)), {})
        factors = [(block, axis) for block, axis in ((left, 1), (right, 0)) if block != ones] or [(left, 1)]
        along, *others = (self._along(block, axis, 0.0) for block, axis in factors)
        require(others in ([], [along]), "multiplies along two different dimensions")
        product = self.symbols.apply("fmul", left.term, right.term) if others else factors[0][0].term
        terms = _placed(product, (left, right), (left.frame[0], right.frame[1]))
        require(terms.term not in self.symbols.bounds, "multiplies integers on the matrix unit, which rounds")
        total = self._folded("fadd", terms, along)
        return together(self.symbols.apply("fadd", own.term, total.term), own, total)

    def _folded(self, op: str, block: TermBlock, dimension: int) -> TermBlock:
        if self.space.count(dimension) > 1 or block.at[dimension] != Affine():
            return TermBlock(self.symbols.form("part", (op, dimension), (block.term,)), block.at, block.frame)
        at = {each: place for each, place in block.at.items() if each != dimension}
        return TermBlock(self.symbols.fold(op, frozenset([dimension]), block.term), at, block.frame)
