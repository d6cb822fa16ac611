"""A compute engine hands on each block of each result as the source has it. Its program runs on symbols."""

from collections import defaultdict
from typing import NamedTuple

from meshloom.design.access import Affine
from meshloom.design.engines import EngineProgram
from meshloom.design.program import Loop, Op, Signal, Wait, leaves
from meshloom.design.tensix_groups import DstSweep, Fill, FloatImmediate, Vector
from meshloom.ir.precision import Precision
from meshloom.target.tensix import FACE, TILE
from meshloom.verify.findings import Refuted, Undecided, require
from meshloom.verify.tensix.blocks import CountedLoops
from meshloom.verify.tensix.groups.blocks import BlockPieces, BlockSpace, Dst, TermBlock, together
from meshloom.verify.tensix.groups.induction import after

MAX_GROUP_STEPS = 100_000


class Traded(NamedTuple):
    """The block that a buffer's slot is fed, or must be given, in each iteration of `loops`."""

    block: TermBlock
    loops: CountedLoops


class SymbolicEngine:
    """A buffer's slot is `reserved` until it is pushed, and then `pushed` until it is popped. Only one that is
    `waited` for may be read. `coarsest` is the narrowest format that the source has."""

    def __init__(
        self,
        space: BlockSpace,
        program: EngineProgram,
        fed: dict[str, Traded],
        owed: dict[str, Traded],
        registers: int,
        coarsest: int,
    ) -> None:
        self.space, self.ports, self.fed, self.owed = space, program.ports, fed, owed
        self.registers, self.coarsest = registers, coarsest
        self.reserved: dict[str, TermBlock | None] = {}
        self.pushed: dict[str, list[TermBlock]] = defaultdict(list)
        self.waited: set[str] = set()
        self.delivered: set[str] = set()
        self.margins: list[list[Affine]] = []
        self.steps = 0
        self._run(program.ops[1:], ())
        require(not self._occupied(), "ends with pushes and pops that do not balance")
        require(self.delivered == owed.keys(), "does not make every result")

    def _run(self, program: tuple[Op, ...], loops: CountedLoops) -> None:
        for op in program:
            self.steps += 1
            if self.steps > MAX_GROUP_STEPS:
                raise Undecided("a compute engine's program takes too many steps to follow")
            match op:
                case Loop():
                    self._loop(op, (*loops, (op.counter, op.count)))
                case Wait() | Signal():
                    port = self.ports[op.channel]
                    require(op.count == 1 and not port.remote, f"passes more than one slot of buffer '{port.buffer}'")
                    (self._take if isinstance(op, Wait) else self._give)(port.buffer, op.side, loops)
                case DstSweep():
                    self._sweep(op)
                case _:
                    raise Refuted(f"has a {type(op).__name__}, which a group's compute engine does not run")

    def _loop(self, loop: Loop, loops: CountedLoops) -> None:
        """What a loop carries is followed twice: first to learn which way round it lies, and then as it does."""
        made = {op.buffer for op in leaves(loop.body) if isinstance(op, DstSweep)}
        require(not loop.guards or made.isdisjoint(self.owed), "may leave out a block of its results")
        before = self._occupied()
        carried = sorted(made.intersection(name for name, _ in before))
        starts = updates = [self._only(name) for name in carried]
        symbols = [self.space.symbols.form("carried", (name, loop.counter)) for name in carried]
        others = {name: list(queue) for name, queue in self.pushed.items() if queue and name not in carried}
        for _ in range(2 if carried else 1):
            frames = [
                together(0, TermBlock(0, {}, a.frame), TermBlock(0, {}, b.frame)).frame
                for a, b in zip(starts, updates, strict=True)
            ]
            for name, symbol, frame in zip(carried, symbols, frames, strict=True):
                require(
                    self.space.buffers[name].precision is Precision.Fp32,
                    f"keeps a running value in '{name}' in less than fp32",
                )
                self._replace(name, TermBlock(symbol, {}, frame))
            self._run(loop.body, loops)
            kept = all(self.pushed[name] == queue for name, queue in others.items())
            require(
                kept and self._occupied() == before,
                f"ends an iteration of '{loop.counter}' with pushes and pops that do not balance",
            )
            updates = [self._only(name) for name in carried]
        require(frames == [each.frame for each in updates], "carries a block whose axes change")
        for name, block in zip(
            carried,
            after(loop, self.space, list(zip(symbols, starts, updates, strict=True)), self.margins),
            strict=True,
        ):
            self._replace(name, block)

    def _occupied(self) -> set[tuple[str, object]]:
        queues = {(name, (len(queue), name in self.waited)) for name, queue in self.pushed.items() if queue}
        return {*queues, *((name, "reserved") for name in self.reserved)}

    def _only(self, name: str) -> TermBlock:
        blocks = [*self.pushed[name], *[self.reserved.get(name)] * (name in self.reserved)]
        if len(blocks) != 1 or blocks[0] is None or blocks[0].pieces:
            raise Refuted(f"carries other than one block of buffer '{name}' round a loop")
        return blocks[0]

    def _replace(self, name: str, block: TermBlock) -> None:
        if name in self.reserved:
            self.reserved[name] = block
        else:
            self.pushed[name] = [block]

    def _take(self, buffer: str, side: str, loops: CountedLoops) -> None:
        """The chip's waits only look, so an engine must have passed on what it waited for before it waits again."""
        if side == "credit":
            require(buffer not in self.reserved, f"reserves buffer '{buffer}' again before it has pushed it")
            self.reserved[buffer] = None
            return
        require(buffer not in self.waited, f"waits for more than one slot of buffer '{buffer}'")
        if buffer in self.fed:
            require(loops == self.fed[buffer].loops, f"does not take buffer '{buffer}' at the pace that it is filled")
            self.pushed[buffer].append(self.fed[buffer].block)
        require(self.pushed[buffer], f"waits for a slot of buffer '{buffer}' that it has not pushed")
        self.waited.add(buffer)

    def _give(self, buffer: str, side: str, loops: CountedLoops) -> None:
        if side == "credit":
            require(buffer in self.waited, f"pops more of buffer '{buffer}' than it has waited for")
            self.waited.remove(buffer)
            self.pushed[buffer].pop(0)
        elif (block := self.reserved.pop(buffer, None)) is None:
            raise Refuted(f"pushes a slot of buffer '{buffer}' that it has not filled")
        elif buffer in self.owed:
            self._deliver(buffer, block, loops)
        else:
            self.pushed[buffer].append(block)

    def _deliver(self, buffer: str, block: TermBlock, loops: CountedLoops) -> None:
        wanted = self.owed[buffer].block
        require(loops == self.owed[buffer].loops, f"does not fill buffer '{buffer}' at the pace that it is written")
        require(block.term == wanted.term, f"gives buffer '{buffer}' other values than the source stores")
        placed = block.at.items() <= wanted.at.items() and block.flat == wanted.flat and not block.pieces
        upright = all(own in ("all", side) for own, side in zip(block.frame, wanted.frame, strict=True))
        require(placed and upright, f"gives buffer '{buffer}' another block than is written from it")
        self.delivered.add(buffer)

    def _front(self, buffer: str) -> TermBlock:
        require(buffer in self.waited, f"reads buffer '{buffer}' without waiting for it")
        return self.pushed[buffer][0]

    def _sweep(self, op: DstSweep) -> None:
        symbols = self.space.symbols
        block = Dst(self.space, op, self.registers, self._front).register(0)
        self.steps += len(op.steps)
        if op.relu:
            block = together(symbols.apply("fmax", block.term, symbols.zero), block)
        if op.ceiling:
            held_exactly = 0 < op.ceiling.bits < 0x7F80_0000 and not op.ceiling.bits % 2**16 and not op.ceiling.scalar
            require(op.relu and held_exactly, "gives the packer a ceiling that it does not take")
            block = together(symbols.apply("fmin", block.term, symbols.literal(op.ceiling)), block)
        if op.accumulate:
            if (held := self.reserved.get(op.buffer)) is None or op.relu or held.flat or held.pieces:
                raise Refuted(f"adds to a slot of buffer '{op.buffer}' that holds nothing to add to")
            require(self.space.buffers[op.buffer].precision is Precision.Fp32, "adds up in less than fp32")
            block = together(symbols.apply("fadd", held.term, block.term), held, block)
        bits = self.space.buffers[op.buffer].precision.bits
        if op.tilizes:
            plain = all(isinstance(step, Fill | Vector) or getattr(step, "mode", "") == "tilize" for step in op.steps)
            require(plain and not op.flatten, "does more than element-wise work on what it tilizes")
            require(bits in (8, 16), "tilizes into a format that it cannot")
        require(op.flatten or not op.plane, "packs tiles in planes")
        if op.flatten:
            require(bits == 16, "flattens into a format that it cannot")
            width = self.space.shape(op.buffer)[1] * TILE
            block = TermBlock(block.term, block.at, block.frame, flat=op.plane or width)
            even = block.flat > 0 and not block.flat % TILE and not width % block.flat
            require(even, "flattens into planes that are no whole tiles, or that do not divide its block")
        if op.pieces != 1 or op.piece:
            block = self._with_earlier_pieces(op, block)
        self._pack(op.buffer, block)

    def _with_earlier_pieces(self, op: DstSweep, block: TermBlock) -> TermBlock:
        """Pieces are made from left to right, each by tilizing alone."""
        alone = op.tilizes and len(op.steps) == 1 and not (op.accumulate or op.relu)
        even = 0 <= op.piece < op.pieces and not self.space.shape(op.buffer)[1] % op.pieces
        require(alone and even, f"makes a piece of buffer '{op.buffer}' in a way that it cannot")
        before = block._replace(pieces=BlockPieces(1, op.pieces, range(op.piece))) if op.piece else None
        require(self.reserved.get(op.buffer) == before, f"puts pieces of different blocks in buffer '{op.buffer}'")
        return block._replace(
            pieces=BlockPieces(1, op.pieces, range(op.piece + 1)) if op.piece + 1 < op.pieces else None
        )

    def _pack(self, buffer: str, block: TermBlock) -> None:
        require(buffer in self.reserved, f"packs into buffer '{buffer}' without reserving it")
        precision, side = self.space.buffers[buffer].precision, block.frame[1]
        require(precision.is_float and precision not in (Precision.Fp16, Precision.Fp8), f"packs {precision}")
        fine = precision.bits >= self.coarsest or block.term == self.space.symbols.zero
        require(fine, f"keeps a value in {precision}, which is coarser than any tensor")
        if precision.is_block:
            whole = side == "all" or (isinstance(side, int) and not self.space.sizes[side] % FACE)
            require(
                whole or block.padding[1] == FloatImmediate(), f"lets padding set the exponents of buffer '{buffer}'"
            )
        rounded = block.padding if set(block.padding) <= {None, FloatImmediate()} else (None, None)
        self.reserved[buffer] = block._replace(padding=rounded)
