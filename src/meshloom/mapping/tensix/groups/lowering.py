"""Lowers a group to one sequential program, of which each engine then takes its own operations.

A block is made when it is first needed, in the outermost loop that it varies with, and stays in L1 until that loop's
iteration ends.
"""

from collections.abc import Mapping
from functools import partial
from typing import Literal, cast

from msgspec.structs import replace

from meshloom.analysis.masks import HIDING
from meshloom.design.access import Affine
from meshloom.design.tensix import Triple
from meshloom.design.tensix_groups import (
    UNPACKED_EXACT,
    ByRow,
    Contract,
    Fill,
    FloatImmediate,
    Gather,
    Hide,
    Mask,
    Reduce,
    Scatter,
    TileStep,
    Unpack,
    Vector,
)
from meshloom.ir.layout import Layout
from meshloom.ir.ops import IDENTITIES
from meshloom.ir.precision import Precision
from meshloom.mapping.tensix.groups.dimensions import Dimensions, planned_transfer
from meshloom.mapping.tensix.groups.registers import OnlineSoftmax, RegisterAllocator, operands
from meshloom.mapping.tensix.groups.terms import TileTerm, moving, refusal
from meshloom.mapping.tensix.groups.windows import FLAT, SlotFrame, TransferPlan
from meshloom.mapping.tensix.groups.writer import LoopBody, Open, ProgramWriter, sweep_of, widened
from meshloom.target.tensix import FACE, TILE, tile_bytes

_ZERO = FloatImmediate()
_LEAST_UNPACKED = FloatImmediate(0xFF7F_E000)
"""The least finite number that the unpacker keeps. A running maximum that started lower would rescale by a NaN."""
_WIDE = Precision.Fp32
MIN_REPEATS = 4
"""Repeating a row down a tile pays if each core then copies that tile so many times."""


def first_of(dimension: int) -> str:
    """The run-time argument that says where a core's share of a dimension starts."""
    return f"first{dimension}"


def divisible(registers: RegisterAllocator) -> list[int]:
    """The dimensions that cores can share out: each result has them, and no fold. Those not tiled come first."""
    terms, dimensions = registers.terms, registers.dimensions
    common = frozenset.intersection(*(dimensions.of(moving(layout)) for layout, _ in terms.outputs))
    common -= dimensions.of(terms.folded)
    strides = dimensions.access(terms.outputs[0][0]).window.axes
    return sorted(common, key=lambda each: (each < dimensions.tiled, -abs(strides[each][-1].stride)))


class GroupLowering:
    """`looped` are the dimensions of which a core takes several blocks. `masks` has, for a counter, the mask that may
    hide whole iterations of it. The blocks of a dimension that is `dealt` go to so many cores in turn, and those of any
    other in runs. A product's operand that is in `pieces` comes in so many buffers: two if it is in tiles."""

    def __init__(
        self,
        registers: RegisterAllocator,
        looped: frozenset[int],
        dealt: Mapping[int, int],
        pieces: Mapping[TileTerm, int],
        transfers: dict[object, TransferPlan],
    ) -> None:
        self.dealt, self.pieces, self.masks = dealt, pieces, dict[str, Hide]()
        self.registers, self.terms, self.looped, self._transfers = registers, registers.terms, looped, transfers
        self.dimensions: Dimensions = registers.dimensions
        self.divisible = divisible(registers)
        self.writer = ProgramWriter(looped)
        self._tilized_on_use = set[TileTerm]()
        self._running: dict[TileTerm, str] = {}
        self._inner: dict[TileTerm, TileTerm] = {}
        self.writer.nest(self.divisible, {}, self.writer.root, self._outputs)
        self.program = self.writer.closed(self.writer.root)

    def first(self, dimension: int, part: int, count: int) -> int:
        """Where a part of `count` blocks starts."""
        return part if dimension in self.dealt else part * count

    def _outputs(self, loops: Open, scope: LoopBody) -> None:
        for layout, value in sorted(self.terms.outputs, key=lambda output: -len(output[1].variables)):
            rest = sorted(self.dimensions.of(moving(layout)).difference(self.divisible), reverse=True)
            self.writer.nest(rest, loops, scope, partial(self._write, layout, value))

    def _write(self, layout: Layout, value: TileTerm, loops: Open, scope: LoopBody) -> None:
        (frame, grain, window, _), tensor = self._transfer(layout, None), self.terms.tensors[layout.tensor]
        precision = tensor.precision if grain == "tiles" else _carrier(tensor.precision, _WIDE)
        if value.op == "fadd" and value.over and not self.registers.survives(value) and self._accumulates(value):
            out = self._accumulated(value, frame, loops, scope)
        else:
            value, relu, ceiling = self.registers.clamped(value)
            if grain != "runs" and precision.bits in (8, 16):
                reads = self.registers.private_reads(value)
                direct = all(self._is_row_major(each, frame) and self._scope(each, loops) is scope for each in reads)
                self._tilized_on_use = reads if direct else set()
            steps, self._tilized_on_use = self._use(value, frame, 0, loops), set()
            out = self.writer.buffer("out", precision, frame, 1 + bool(scope.depth))
            sweep = widened(sweep_of(out, steps), self.registers.limit)
            self.writer.fill(scope, replace(sweep, relu=relu, ceiling=ceiling, flatten=grain == "runs"))
        scope.ops.append(Scatter(window, out, self._origin(moving(layout), loops), *frame, grain))

    def _is_row_major(self, read: TileTerm, frame: SlotFrame) -> bool:
        assert read.layout
        return self._transfer(read.layout, read)[:2] == (frame, "runs")

    def _use(self, term: TileTerm, frame: SlotFrame, register: int, loops: Open) -> list[TileStep]:
        """The steps that put a term's tile in a register, from L1 if it is there."""
        if term.op == "literal":
            return [Fill(register, term.literal)]
        if term in self._tilized_on_use:
            scope = self._scope(term, loops)
            return [Unpack(register, self.writer.hold(scope, self._gathered(term, frame, loops, scope)), "tilize")]
        own = self._within(term, frame)
        if term.op == "read" and own == frame and self._natural(term, own) != own:
            return [Unpack(register, self._block(term, own[::-1], loops), "transpose")]
        made = self._scope(term, loops).blocks
        if term.args and own == frame and None in own and (term, own) not in made and (term, own[::-1]) in made:
            return [Unpack(register, made[term, own[::-1]], "transpose")]
        if term.op == "read" or term in self.registers.kept or self._accumulates(term) or (term.over and own != frame):
            if self._is_repeated(term, own, frame, loops):
                return [Unpack(register, self._repeated((term,), own, loops))]
            return [self._spread(register, self._block(term, own, loops), own, frame)]
        return self._make(term, frame, register, loops)

    def _spread(self, register: int, buffer: str, own: SlotFrame, frame: SlotFrame) -> TileStep:
        """A row is added to zeros, since the unpacker repeats one only in a DST of 16 bits."""
        rows, columns = own[0] != frame[0], own[1] != frame[1]
        if columns or not rows:
            return Unpack(register, buffer, "element" if rows else "column" if columns else "copy")
        return ByRow("fadd", register, self._zeros(), buffer)

    def _is_repeated(self, term: TileTerm, own: SlotFrame, frame: SlotFrame, loops: Open) -> bool:
        """Whether a stored row is worth repeating down a tile first: many rows of tiles use it, or there are several
        products, whose biases the matrix unit can then add up."""
        rows, columns = frame
        if not term.stored or term.op != "read" or rows is None or columns is None or own != (None, columns):
            return False
        inside = rows in loops and loops[rows].depth < self._scope(term, loops).depth
        spoiled = term.stored.is_block and self.dimensions.sizes[columns] % FACE
        tall = self.dimensions.extent(rows) >= MIN_REPEATS * self.terms.target.cores
        return (tall or len(self.registers.multiplied) > 2) and not inside and not spoiled

    def _repeated(self, rows: tuple[TileTerm, ...], own: SlotFrame, loops: Open) -> str:
        """Their sum, all the way down a row of tiles."""
        scope = self._scope(rows[0], loops)
        if (key := ("repeated", rows, own)) not in scope.blocks:
            row = self._block(rows[-1], own, loops)
            steps: list[TileStep] = [
                ByRow("fadd", 0, self._repeated(rows[:-1], own, loops) if rows[1:] else self._zeros(), row)
            ]
            scope.blocks[key] = self.writer.made(scope, self.writer.buffers[row].precision, own, steps)
        return scope.blocks[key]

    def _zeros(self) -> str:
        """One tile, in the format that is unpacked fastest."""
        if "zeros" not in self.writer.root.blocks:
            formats = (each for each in self.terms.target.precisions if each.is_float)
            self.writer.root.blocks["zeros"] = self.writer.made(
                self.writer.root, min(formats, key=tile_bytes), (None, None), []
            )
        return self.writer.root.blocks["zeros"]

    def _make(self, term: TileTerm, frame: SlotFrame, register: int, loops: Open) -> list[TileStep]:
        if not term.args:
            return self._use(term, frame, register, loops)
        if term.over:
            return self._fold(term, frame, register, loops, [])
        if (found := self.registers.summands(term)) and self._within(term, frame) == frame:
            return self._fold(found[0], frame, register, loops, self._sum(found[1], frame, register, loops))
        if term in self.registers.hidden:
            return [*self._use(term.args[1], frame, register, loops), self._hide(term, frame, register, loops)]
        args, immediate = operands(term)
        places = sorted((n for n in range(len(args)) if n != immediate), key=lambda n: -self.registers.need(args[n]))
        steps = [step for n, place in enumerate(places) for step in self._use(args[place], frame, register + n, loops)]
        match term.op, steps:
            case "fsub", [Unpack(_, whole, "copy", False, ""), Unpack(_, taken, "column")] if places == [0, 1]:
                alike = self.writer.buffers[whole].precision is self.writer.buffers[taken].precision
                if alike and all(arg.bound is None for arg in args):
                    return [Unpack(register, whole, minus=taken)]
        given = (args[n].literal if n == immediate else register + places.index(n) for n in range(len(args)))
        return [*steps, Vector(term.op, register, tuple(given))]

    def _hide(self, term: TileTerm, frame: SlotFrame, register: int, loops: Open) -> Hide:
        origin = self._origin(term.args[0].variables, loops)
        return Hide(register, self.registers.hidden[term], origin, *frame, term.args[2].literal)

    def _sum(self, terms: list[TileTerm], frame: SlotFrame, register: int, loops: Open) -> list[TileStep]:
        """The matrix unit adds a second stored value faster than the vector unit does, and the first loses nothing."""
        own = [self._within(term, frame) for term in terms[:2]]
        stored = all(term.op == "read" and self._natural(term, at) == at for term, at in zip(terms, own, strict=False))
        if paired := stored and frame[0] is not None and own == [(None, frame[1]), frame]:
            row, block = (self._block(term, at, loops) for term, at in zip(terms, own, strict=False))
        alike = stored and len({(term.variables, term.stored) for term in terms[:2]}) < len(own)
        steps: list[TileStep]
        if paired:
            steps = [ByRow("fadd", register, block, row)]
        elif paired := alike and self._is_repeated(terms[0], own[0], frame, loops):
            steps = [Unpack(register, self._repeated((terms[0], terms[1]), own[0], loops))]
        else:
            steps = self._use(terms[0], frame, register, loops)
        for term in terms[1 + paired :]:
            stays = not (term in self.registers.kept or self._accumulates(term))
            if stays and term.over and self.dimensions.factors(term):
                steps = self._fold(term, frame, register, loops, steps)
                continue
            match steps, self._use(term, frame, register + 1, loops):
                case [Unpack(minus="")], [Unpack(_, buffer, "copy", minus="")]:
                    steps.append(Unpack(register, buffer, add=True))
                case _, more:
                    steps += [*more, Vector("fadd", register, (register, register + 1))]
        return steps

    def _fold(
        self, fold: TileTerm, frame: SlotFrame, register: int, loops: Open, start: list[TileStep]
    ) -> list[TileStep]:
        """A fold over the present block of its dimensions. A product is added to what `start` makes."""
        (body,), along = fold.args, self.dimensions.tiled_of(fold.over)
        if not along:
            return self._scaled(fold, frame, register, loops) or self._use(body, frame, register, loops)
        if factors := self.dimensions.factors(fold):
            left = frame[0] in self.dimensions.tiled_of(factors[0].variables) or (
                frame[1] in self.dimensions.tiled_of(factors[1].variables)
            )
            a, *a_rest = self._operand(factors[not left], (frame[0], along[0]), 1, loops)
            b, *b_rest = self._operand(factors[left], (along[0], frame[1]), 0, loops)
            return [*(start or [Fill(register, _ZERO)]), Contract(register, a, b, *a_rest, *b_rest)]
        if len(along) == 2:
            over = frozenset(self.dimensions.variables[along[1]])
            body = self._inner.setdefault(
                fold, TileTerm(fold.op, (body,), body.variables - over, over, bound=fold.bound)
            )
        axis: Literal[0, 1] = 0 if frame[1] is not None or len(along) == 2 else 1
        wide, tall = (frame[0], along[0]), (along[0], frame[1])
        if fold.op == "fadd" and body in self.registers.multiplied and body.args and body.bound is None:
            # The matrix unit's operand is summed fastest by a product with ones.
            terms, ones = self._factor(body, wide if axis else tall, axis, loops), self._ones(tall if axis else wide)
            return [Fill(register, _ZERO), Contract(register, *((terms, ones) if axis else (ones, terms)))]
        source = self._block(body, wide if axis else tall, loops)
        mask = self._mask(register, axis, along[0], IDENTITIES[fold.op], loops)
        return [Reduce(cast(Literal["fadd"], fold.op), register, source, axis, mask)]

    def _scaled(self, fold: TileTerm, frame: SlotFrame, register: int, loops: Open) -> list[TileStep]:
        """A sum's term on the matrix unit, if it is a stored block times a stored row, as a depthwise filter's is."""
        (body,), wanted = fold.args, [frame, (None, frame[1])]
        if (fold.op, body.op) != ("fadd", "fmul") or body.over or body in self.registers.kept or None in frame:
            return []
        pairs = list(zip(sorted(body.args, key=lambda arg: self._within(arg, frame) != frame), wanted, strict=True))
        if not all(
            arg.op == "read"
            and arg.stored not in (None, _WIDE)
            and self._within(arg, frame) == self._natural(arg, at) == at
            for arg, at in pairs
        ):
            return []
        return [Fill(register, _ZERO), ByRow("fmul", register, *(self._block(arg, at, loops) for arg, at in pairs))]

    def _ones(self, frame: SlotFrame) -> str:
        if frame not in self.writer.root.blocks:
            self.writer.root.blocks[frame] = self.writer.made(
                self.writer.root, Precision.Bf16, frame, [Fill(0, FloatImmediate.of(1.0))]
            )
        return self.writer.root.blocks[frame]

    def _operand(self, term: TileTerm, frame: SlotFrame, axis: Literal[0, 1], loops: Open) -> list[str]:
        """The buffer of a product's operand, or those of its two halves. Runs are made into tiles a piece at a time,
        so that starts before the last has come."""
        pieces, scope = self.pieces.get(term, 1), self._scope(term, loops)
        in_runs = pieces > 1 and self._is_row_major(term, frame)
        if pieces < 2 or self._natural(term, frame) != frame or (in_runs and not axis):
            return [self._factor(term, frame, axis, loops)]
        names = (self._gathered(term, frame, loops, scope, (frame[axis] or 0, pieces, n)) for n in range(pieces))
        if not in_runs:
            return [self.writer.hold(scope, name) for name in names]
        tiles = self._for_tiles(term, frame)
        scope.ops.append(self.writer.reserve(tiles))
        for piece, name in enumerate(names):
            sweep = replace(sweep_of(tiles, [Unpack(0, name, "tilize")]), piece=piece, pieces=pieces)
            scope.ops += [self.writer.wait(name), sweep, self.writer.pop(name)]
        scope.ops.append(self.writer.push(tiles))
        return [self.writer.hold(scope, tiles)]

    def _factor(self, term: TileTerm, frame: SlotFrame, axis: Literal[0, 1], loops: Open) -> str:
        """An operand of the matrix unit, in 16 bits or fewer, with zeros past the end of the summed dimension."""
        mask, scope = self._mask(0, axis, frame[axis] or 0, 0.0, loops), self._scope(term, loops)
        direct = term in self.registers.kept or (term.op == "read" and self._natural(term, frame) == frame)
        if direct and not mask and self.writer.buffers[name := self._block(term, frame, loops)].precision is not _WIDE:
            return name
        if (key := (term, frame, axis)) not in scope.blocks:
            blocked = axis and term.stored in (Precision.Bfp8, Precision.Bfp4)
            steps = [*self._use(term, frame, 0, loops), *([mask] if mask else [])]
            scope.blocks[key] = self.writer.made(scope, Precision.Bfp8 if blocked else Precision.Bf16, frame, steps)
        return scope.blocks[key]

    def _mask(self, register: int, axis: Literal[0, 1], dimension: int, value: float, loops: Open) -> Mask | None:
        size = self.dimensions.sizes[dimension]
        block = Affine(0, ((loops[dimension].counter, 1),) if dimension in loops else ())
        return Mask(register, axis, block, size, FloatImmediate.of(value)) if size % TILE else None

    def _block(self, term: TileTerm, frame: SlotFrame, loops: Open) -> str:
        """The buffer that holds the term's present block, in a frame of just its own dimensions."""
        if term in self._running:
            return self._running[term]
        if not self.registers.survives(term):
            what = f"bring back from L1 an integer that may pass {UNPACKED_EXACT:,}"
            raise refusal(self.terms.operations[-1], what, "Alu(int32)")
        scope = self._scope(term, loops)
        if (term, frame) not in scope.blocks:
            if term.op == "read" and self._natural(term, frame) == frame:
                name = self._read(term, frame, loops, scope)
            elif self._accumulates(term):
                name = self._accumulated(term, frame, loops, scope)
            else:
                narrow = term in self.registers.multiplied or (term.op == "read" and term.stored is not _WIDE)
                name = self.writer.made(
                    scope, Precision.Bf16 if narrow else _WIDE, frame, self._make(term, frame, 0, loops)
                )
            scope.blocks[term, frame] = name
        return scope.blocks[term, frame]

    def _gathered(
        self, term: TileTerm, frame: SlotFrame, loops: Open, scope: LoopBody, piece: Triple | None = None
    ) -> str:
        """A `piece` has the dimension that is cut, the number of pieces, and which of them it is."""
        assert term.layout
        transfer, stored = self._transfer(term.layout, term), term.stored or Precision.Bf16
        precision = stored if transfer.grain == "tiles" else _carrier(stored, Precision.Bf16)
        # A piece of runs is soon made into tiles, and is fetched again while the others are.
        depth = 1 + bool(scope.depth and not (piece and transfer.grain == "runs"))
        name = self.writer.buffer("in", precision, frame, depth, *(piece or ())[:2])
        origin = list(self._origin(term.variables, loops))
        if piece:
            origin[piece[0]] = origin[piece[0]].times(piece[1]).shifted(piece[2])
        gather = Gather(transfer.window, name, tuple(origin), *frame, transfer.grain)
        lookup = self.dimensions.access(term.layout, term).lookup
        scope.ops.append(replace(gather, fill=term.literal, byte=term.byte, lookup=lookup))
        return name

    def _read(self, term: TileTerm, frame: SlotFrame, loops: Open, scope: LoopBody) -> str:
        """In tiles."""
        name = self._gathered(term, frame, loops, scope)
        if not self._is_row_major(term, frame):
            return self.writer.hold(scope, name)
        tiles = self._for_tiles(term, frame)
        self.writer.fill_from(scope, name, sweep_of(tiles, [Unpack(0, name, "tilize")]))
        return self.writer.hold(scope, tiles)

    def _for_tiles(self, term: TileTerm, frame: SlotFrame) -> str:
        """A new buffer, for a read of runs once it is in tiles."""
        whole_faces = frame[1] is not None and not self.dimensions.sizes[frame[1]] % FACE
        blocked = term.stored and term.stored.is_block and whole_faces and term in self.registers.multiplied
        return self.writer.buffer("value", Precision.Bfp8 if blocked else Precision.Bf16, frame, 1)

    def _accumulates(self, term: TileTerm) -> bool:
        """Whether it is a fold that takes a loop, or a sum that one is added to."""
        found = None if term.over or term.op != "fadd" else self.registers.summands(term)
        return not self.looped.isdisjoint(self.dimensions.of((found[0] if found else term).over))

    def _accumulated(self, term: TileTerm, frame: SlotFrame, loops: Open, scope: LoopBody) -> str:
        """The packer adds up a sum in L1, where it keeps all of fp32. Any other fold goes round through DST. A
        sum of integers that the unpacker would round is left for a movement engine to take."""
        fold, others = (None if term.over else self.registers.summands(term)) or (term, [])
        if not others and (softmax := self.registers.softmax(fold)):
            needed = self.dimensions.of(frozenset[int]().union(*(each.variables for each in softmax.sums)))
            if needed & self.looped <= loops.keys():
                return self._online(softmax, term, frame, loops)
        over = self.dimensions.of(fold.over).difference(self.dimensions.tiled_of(fold.over)[1:])
        adds, first = fold.op == "fadd", FloatImmediate.of(IDENTITIES[fold.op])
        start: list[TileStep] = self._sum(others, frame, 0, loops) if others else [Fill(0, first)]
        name = self.writer.buffer("total", _WIDE, frame, 1 if adds else 2)

        def step(inner: Open, body: LoopBody) -> None:
            steps = self._fold(fold, frame, 0, inner, [])
            if adds:
                body.ops.append(sweep_of(name, steps, accumulate=True))
            else:
                self._update(body, name, [*steps, Unpack(1, name), Vector(fold.op, 0, (0, 1))], fold.op == "fmul")

        reserve, push = self.writer.reserve(name), self.writer.push(name)
        scope.ops += [reserve, sweep_of(name, start), *[push] * (not adds)]
        self.writer.nest(sorted(over, reverse=True), loops, scope, step)
        scope.ops += [push] * adds
        return self.writer.hold(scope, name) if self.registers.survives(term) else name

    def _online(self, softmax: OnlineSoftmax, wanted: TileTerm, frame: SlotFrame, loops: Open) -> str:
        """Online softmax: each chunk raises the running maximum, and scales the sums so far to match."""
        peak, (along,) = softmax.peak, self.dimensions.tiled_of(wanted.over)
        row = next(iter(self.dimensions.tiled_of(peak.variables)), None)
        side, least = frame.index(row), _LEAST_UNPACKED if peak is softmax.largest else operands(peak)[0][1].literal

        def framed(term: TileTerm) -> SlotFrame:
            other = next((each for each in self.dimensions.tiled_of(term.variables) if each != row), None)
            return (other, row) if side else (row, other)

        scope = max((self._scope(each, loops) for each in softmax.sums), key=lambda each: each.depth)
        totals = {each: self.writer.buffer("total", _WIDE, framed(each), 2) for each in (peak, *softmax.sums)}
        for each, name in totals.items():
            self.writer.fill(scope, sweep_of(name, [Fill(0, least if each is peak else _ZERO)]))

        def step(inner: Open, body: LoopBody) -> None:
            before, own = totals[peak], framed(peak)
            body.ops.append(self.writer.wait(before))
            raised = [*self._fold(softmax.largest, own, 0, inner, []), Unpack(1, before), Vector("fmax", 0, (0, 1))]
            now = self._running[peak] = self.writer.made(body, _WIDE, own, raised)
            fall: list[TileStep] = [Unpack(0, before), Unpack(1, now), Vector("fsub", 0, (0, 1))]
            scale = self.writer.made(body, _WIDE, own, [*fall, Vector("exp", 0, (0,))])
            self.writer.fill(body, sweep_of(before, [Unpack(0, now)]))
            body.ops.append(self.writer.pop(before))
            for each in softmax.sums:
                name, at = totals[each], framed(each)
                steps: list[TileStep] = [Unpack(0, name), self._spread(1, scale, own, at)]
                steps.append(Vector("fmul", 0, (0, 1)))
                if self.dimensions.factors(each):
                    steps = self._fold(each, at, 0, inner, steps)
                else:
                    steps += [*self._fold(each, at, 1, inner, []), Vector("fadd", 0, (0, 1))]
                self._update(body, name, steps, True)
            del self._running[peak]
            (scores,) = softmax.largest.args
            if scores in self.registers.hidden and scores.args[2].literal.value <= HIDING:
                self.masks[body.counter] = self._hide(scores, (row, along), 0, inner)

        self.writer.nest([along], loops, scope, step)
        for each, name in totals.items():
            self.writer.hold(scope, name)
            self._scope(each, loops).blocks |= {(each, framed(each)): name} if self._scope(each, loops) is scope else {}
        return totals[wanted]

    def _update(self, scope: LoopBody, name: str, steps: list[TileStep], rounds: bool) -> None:
        """Replaces a running value. The unpacker will cut it short, which without rounding would add up to a bias."""
        self.writer.fill_from(scope, name, sweep_of(name, [*steps, *[Vector("round_tf32", 0, (0,))] * rounds]))

    def _scope(self, term: TileTerm, loops: Open) -> LoopBody:
        return self.writer.innermost(self.dimensions.of(term.variables), loops)

    def _origin(self, variables: frozenset[int], loops: Open) -> tuple[Affine, ...]:
        used, origin = self.dimensions.of(variables), []
        for each in range(len(self.dimensions.sizes)):
            terms = [(first_of(each), 1)] * (each in self.divisible)
            terms += [(loops[each].counter, self.dealt.get(each, 1))] if each in loops else []
            origin.append(Affine(0, tuple(terms) if each in used else ()))
        return tuple(origin)

    def _within(self, term: TileTerm, frame: SlotFrame) -> SlotFrame:
        tiled = self.dimensions.tiled_of(term.variables)
        return frame[0] if frame[0] in tiled else None, frame[1] if frame[1] in tiled else None

    def _natural(self, read: TileTerm, wanted: SlotFrame) -> SlotFrame:
        """The frame that a read arrives in. Single elements of a vector can be put either way round."""
        assert read.layout
        transfer = self._transfer(read.layout, read)
        return wanted if transfer.grain == "elements" and None in wanted else transfer.frame

    def _transfer(self, layout: Layout, term: TileTerm | None) -> TransferPlan:
        if (key := term or layout) not in self._transfers:
            paging = self.terms.tensors[layout.tensor].paging if layout.tensor else FLAT
            self._transfers[key] = planned_transfer(self.terms, self.dimensions, layout, term, paging)
        return self._transfers[key]


def _carrier(precision: Precision, of_integers: Precision) -> Precision:
    """The format in which a flat tensor's elements reach a slot, or leave one."""
    return of_integers if not precision.is_float else _WIDE if precision is _WIDE else Precision.Bf16
