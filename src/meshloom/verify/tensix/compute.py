"""A compute engine hands on every tile of its block as the whole sum over K, in the accumulator's precision.

The program runs on symbols that say what a tile holds. Loops within a chunk run in full. A sum's chunks are counted
back from the present one, so the loops over chunks and blocks soon reach a state that an iteration leaves as it is, and
that state then holds for the rest of their iterations.
"""

from collections import Counter
from itertools import pairwise, product
from typing import Literal, NamedTuple

from meshloom.design.engines import EngineProgram
from meshloom.design.program import Loop, Op, Signal, Wait, When
from meshloom.design.tensix import Acquire, Math, Multiply, Pack, Packer, TileLoad, Unpacker
from meshloom.ir.precision import Precision
from meshloom.verify.findings import Refuted, Undecided, expect, require
from meshloom.verify.iteration_domain import flatten
from meshloom.verify.tensix.blocks import Duty, nest
from meshloom.verify.tensix.cores import Subject

MAX_PRODUCT_STEPS = 1_000_000
MAX_ITERATIONS_TO_SETTLE = 4

TilePlace = tuple[int, int]


class TileSum(NamedTuple):
    """Tile (`row`, `column`) of the block. `chunks` says which it holds: none, only this one, all up to and including
    this one, all before it, or some that can no longer be completed. `biases` are the terms of the bias in it."""

    row: int
    column: int
    chunks: Literal["none", "this", "all", "before", "stale"]
    biases: tuple[int, ...] = ()
    clamped: bool = False


class OperandTile(NamedTuple):
    """A tile of this chunk of A, which is `upright` unless its rows and columns are exchanged."""

    row: int
    column: int
    upright: bool


TileValue = TileSum | OperandTile
Slot = dict[TilePlace, TileValue]


def check_compute(subject: Subject, program: EngineProgram, duty: Duty) -> int:
    """The steps that the proof took."""
    _check_pace(program, duty)
    engine = _SymbolicEngine(subject, program, duty)
    engine.run(program.ops[1:])
    if not duty.blocks:
        engine.end_block()
    require(not engine.packer.accumulate and not engine.packer.relu, "ends with the packer's accumulation or ReLU on")
    return engine.steps


def _check_pace(program: EngineProgram, duty: Duty) -> None:
    """The engine takes its inputs in the loops that they are fed in, so an iteration's slots are those fed in it."""
    paces = {duty.a: duty.blocks + duty.chunks, duty.b: duty.blocks + duty.chunks, duty.bias: duty.blocks}
    uses: Counter[str] = Counter()
    loops: dict[str, set[int]] = {counter: set() for counter, _ in duty.blocks + duty.chunks}
    for op, _, domain in flatten(program.ops):
        for axis in domain:
            loops.get(axis.counter, set()).add(axis.loop)
        if isinstance(op, Wait | Signal) and (buffer := program.ports[op.channel].buffer) in paces:
            uses[buffer] += 1
            require(nest(domain) == paces[buffer], f"does not take buffer '{buffer}' at the pace that it is filled")
    require(all(uses[buffer] == 2 for buffer in paces if buffer), "does not wait for and pop each input once")
    require(all(len(numbers) == 1 for numbers in loops.values()), "has two loops over its chunks or its blocks")


class _SymbolicEngine:
    def __init__(self, subject: Subject, program: EngineProgram, duty: Duty) -> None:
        self.subject, self.ports, self.duty = subject, program.ports, duty
        math = program.ops[0]
        assert isinstance(math, Math)
        self.accumulator = math.accumulator
        self.buffers = {buffer.name: buffer for buffer in subject.phase.buffers}
        self.shapes = {port.buffer: subject.tiles(port.buffer) for port in program.ports}
        self.bias_terms = self.shapes[duty.bias][0] if duty.bias else 0
        self.paced = dict(duty.blocks + duty.chunks)
        self.last_chunk = duty.chunks[0][1] - 1 if duty.chunks else 0
        self.counters: dict[str, int] = {}
        self.steps = self.chunk = self.strips_out = 0
        self.unpacker, self.packer = Unpacker("multiply"), Packer("")
        self.dst: Slot | None = None
        self.dst_shape: TilePlace | None = None
        self.reserved: dict[str, list[Slot]] = {name: [] for name in self.shapes}
        self.pushed: dict[str, list[Slot]] = {name: [] for name in self.shapes}
        self.held: dict[str, Slot] = {}
        self.positions: dict[str, int] = {}
        self.settings: dict[object, object] = {}
        for op, _, _ in flatten(program.ops):
            if isinstance(op, Wait) and op.count > 1:
                self.positions[program.ports[op.channel].buffer] = 0

    def run(self, program: tuple[Op, ...]) -> None:
        for op in program:
            self._count(1)
            match op:
                case Loop():
                    self._loop(op)
                case When():
                    if op.range.holds(self.counters):
                        self.run(op.body)
                case Wait():
                    self._take(self.ports[op.channel].buffer, op)
                case Signal():
                    self._give(self.ports[op.channel].buffer, op)
                case Acquire():
                    require(self.dst is None, "acquires DST twice")
                    self.dst, self.dst_shape = {}, None
                case Unpacker():
                    require(op.mode == "multiply" or op.buffer in self.shapes, "unpacks from a buffer that it lacks")
                    self._always(("mode", op.buffer), op.mode)
                    self.unpacker = op
                case Packer():
                    require(op.buffer in self.shapes, "packs to a buffer that it lacks")
                    self.packer = op
                case TileLoad():
                    self._load(op)
                case Multiply():
                    self._multiply(op)
                case Pack():
                    self._pack(op)
                case _:
                    raise Refuted(f"has a {type(op).__name__}, which a compute engine cannot run")

    def end_block(self) -> None:
        require(self.strips_out == self.duty.strips, f"gives {self.strips_out} of a block's {self.duty.strips} strips")
        left = self.dst is not None or self.held or any(self.reserved.values()) or any(self.pushed.values())
        require(not left, "ends a block with pushes and pops that do not balance, or with DST in use")
        self.strips_out = self.chunk = 0

    def _loop(self, loop: Loop) -> None:
        if loop.counter not in self.paced:
            for iteration in range(loop.count):
                self.counters[loop.counter] = iteration
                self._count(1)
                self.run(loop.body)
            self.counters.pop(loop.counter, None)
            return
        require(loop.count == self.paced[loop.counter], f"runs '{loop.counter}' at another pace than it is fed")
        over_k = (loop.counter, loop.count) in self.duty.chunks
        edges = {0, loop.count, *_edges(loop.body, loop.counter), *((1, loop.count - 1) if over_k else ())}
        for start, stop in pairwise(sorted(edge for edge in edges if 0 <= edge <= loop.count)):
            for iteration in range(start, stop):
                if iteration - start == MAX_ITERATIONS_TO_SETTLE:
                    raise Undecided(f"the loop over '{loop.counter}' does not settle into a pattern")
                before, self.counters[loop.counter] = self._state(), iteration
                if over_k:
                    self._start_chunk(iteration)
                self.run(loop.body)
                if self.duty.blocks[-1:] == ((loop.counter, loop.count),):
                    self.end_block()
                if self._state() == before:
                    break

    def _slots(self) -> list[Slot]:
        queues = (*self.reserved.values(), *self.pushed.values())
        return [self.dst or {}, *self.held.values(), *(slot for queue in queues for slot in queue)]

    def _state(self) -> object:
        queues = [len(queue) for queue in (*self.reserved.values(), *self.pushed.values())]
        engine = self.unpacker, self.packer, self.dst is None, self.dst_shape, self.strips_out
        return engine, queues, list(self.held), dict(self.positions), [dict(slot) for slot in self._slots()]

    def _start_chunk(self, chunk: int) -> None:
        self.chunk = chunk
        for slot in self._slots():
            for place, value in slot.items():
                if isinstance(value, OperandTile):
                    slot[place] = TileSum(-1, -1, "stale")
                elif value.chunks != "none":
                    slot[place] = value._replace(chunks="before" if value.chunks == "all" else "stale")

    def _take(self, buffer: str, op: Wait) -> None:
        """The chip's waits only look, so an engine must have passed on what it waited for before it waits again."""
        if op.side == "credit":
            require(not self.reserved[buffer], f"reserves buffer '{buffer}' again before it has pushed it")
            end = self.positions.get(buffer, 0) + op.count
            require(end <= self.buffers[buffer].depth, f"reserves past the end of buffer '{buffer}'")
            self.reserved[buffer] = [{} for _ in range(op.count)]
            return
        require(op.count == 1 and buffer not in self.held, f"waits for more than one slot of buffer '{buffer}'")
        if buffer in (self.duty.a, self.duty.b, self.duty.bias):
            self.held[buffer] = {}
        else:
            require(self.pushed[buffer], f"waits for a slot of buffer '{buffer}' that it has not pushed")
            self.held[buffer] = self.pushed[buffer].pop(0)

    def _give(self, buffer: str, op: Signal) -> None:
        if op.side == "credit":
            require(op.count == 1 and buffer in self.held, f"pops more of buffer '{buffer}' than it has waited for")
            del self.held[buffer]
            return
        require(op.count <= len(self.reserved[buffer]), f"pushes more of buffer '{buffer}' than it has reserved")
        if buffer in self.positions:
            self.positions[buffer] = (self.positions[buffer] + op.count) % self.buffers[buffer].depth
        for _ in range(op.count):
            slot = self.reserved[buffer].pop(0)
            if buffer == self.duty.out:
                self._deliver(slot)
            else:
                self.pushed[buffer].append(slot)

    def _deliver(self, slot: Slot) -> None:
        (height, width), gemm = self.shapes[self.duty.out], self.subject.gemm
        for row, column in product(range(height), range(width)):
            wanted = TileSum(self.strips_out * height + row, column, "all", tuple(range(self.bias_terms)), gemm.relu)
            if slot.get((row, column)) != wanted or self.chunk != self.last_chunk:
                raise Refuted(
                    f"gives tile {wanted[:2]} of a block as {slot.get((row, column))}, which is not its result"
                )
        self.strips_out += 1

    def _load(self, op: TileLoad) -> None:
        dst, top, left = self._use(op)
        require(self.unpacker.buffer == op.buffer and self.unpacker.mode != "multiply", "loads with the unpacker unset")
        precision = self.buffers[op.buffer].precision
        self._always(("direct", op.buffer), op.direct)
        require(not op.direct or (precision is self.accumulator and precision.bits == 32), "loads 16 bits directly")
        require(op.direct or precision is not Precision.Int32, "loads int32 through the unpacker, which cannot hold it")
        halves = op.buffer == self.duty.bias and self.bias_terms > 1
        require(halves == (self.unpacker.mode == "add"), "must add the halves of a split bias, and nothing else")
        require(not (halves and op.direct), "adds from a buffer that goes round the unpacker")
        for row, column in product(*map(range, op.shape)):
            value = self._read(op.buffer, top + row * (not op.repeat), left + column)
            if halves:
                value = _added(dst[row, column], value) if (row, column) in dst else value
            elif self.unpacker.mode == "transpose":
                value = expect(value, OperandTile, "transposes a sum")
                value = value._replace(upright=not value.upright)
            elif precision is Precision.Fp32 and not op.direct and isinstance(value, TileSum):
                self._cut_to_tf32(value)
            dst[row, column] = value

    def _cut_to_tf32(self, value: TileSum) -> None:
        """A narrower result, or a 16-bit DST, loses those bits anyway."""
        final = value.chunks == "none" or self._is_complete(value)
        require(final, "reloads an fp32 partial sum as TF32, against the accumulator policy")
        shows = self.subject.gemm.precision("C") is self.accumulator is Precision.Fp32
        require(not shows, "cuts an fp32 result or its bias to TF32")

    def _multiply(self, op: Multiply) -> None:
        dst, top, left = self._use(op)
        duty, (depth, width) = self.duty, self.shapes[self.duty.b]
        require(self.unpacker.mode == "multiply", "multiplies with the unpacker set to load")
        self._always("product", (op.a, op.b, op.shape, op.transpose_b))
        require(op.b == duty.b and op.b in self.held, "multiplies by a slot of B that it has not waited for")
        require(op.transpose_b == self.subject.gemm.transpose_b, "multiplies by B's tiles the wrong way round")
        require(0 <= left <= width - op.shape[1], f"runs outside buffer '{op.b}'")
        steps = min(depth, self.subject.extents["A"][2] - self.chunk * depth)
        require(op.steps == steps, f"takes {op.steps} steps of a chunk that has {steps}")
        for row in range(op.shape[0]):
            self._count(steps)
            a = [self._read(op.a, top + row, k) for k in range(steps)]
            require(
                a == [OperandTile(top + row, k, True) for k in range(steps)], "multiplies by tiles that are not A's"
            )
            for column in range(op.shape[1]):
                term = TileSum(top + row, left + column, "this" if self.chunk else "all")
                dst[row, column] = _added(dst[row, column], term) if (row, column) in dst else term

    def _pack(self, op: Pack) -> None:
        dst, top, left = self._use(op)
        require(self.reserved.get(op.buffer), f"packs into buffer '{op.buffer}' without reserving it")
        packer, precision, slots = self.packer, self.buffers[op.buffer].precision, self.reserved[op.buffer]
        require(packer.buffer and self.buffers[packer.buffer].precision is precision, "packs in the wrong format")
        require(not packer.accumulate or (precision.is_float and not packer.relu), "accumulates what the packer cannot")
        height, width = self.shapes[op.buffer]
        inside = 0 <= top <= len(slots) * height - op.shape[0] and 0 <= left <= width - op.shape[1]
        require(inside, f"packs outside what it has reserved of buffer '{op.buffer}'")
        for row, column in product(*map(range, op.shape)):
            require((row, column) in dst, "packs a tile of DST that holds nothing")
            value, slot, place = dst[row, column], slots[(top + row) // height], ((top + row) % height, left + column)
            if isinstance(value, OperandTile):
                exact = precision is (Precision.Bf16 if self.accumulator.is_float else Precision.Int8)
                require(exact and not packer.relu, "changes the values of A as it transposes them")
            elif precision is not self.accumulator:
                final = op.buffer == self.duty.out and self._is_complete(value) and not packer.accumulate
                require(final, f"keeps a partial sum as {precision}, against the accumulator policy")
            if packer.relu and isinstance(value, TileSum):
                value = value._replace(clamped=True)
            if packer.accumulate:
                require(place in slot, f"adds to a tile of buffer '{op.buffer}' that holds nothing")
                value = _added(slot[place], value)
            slot[place] = value
        self.dst = None

    def _use(self, op: TileLoad | Multiply | Pack) -> tuple[Slot, int, int]:
        """DST, and the place that an operation names."""
        height, width = op.shape
        capacity = self.subject.target.dst_tiles(self.accumulator)
        require(
            min(op.shape) > 0 and height * width <= capacity,
            f"needs {height}x{width} tiles of DST, which holds {capacity}",
        )
        if self.dst is None:
            raise Refuted("uses DST without acquiring it")
        require(self.dst_shape in (None, op.shape), "uses DST in two shapes at once")
        self.dst_shape = op.shape
        for name, _ in op.row.terms + op.column.terms:
            require(name in self.counters and name not in self.paced, f"addresses a buffer by '{name}'")
        self._count(height * width)
        return self.dst, op.row.at(self.counters), op.column.at(self.counters)

    def _read(self, buffer: str, row: int, column: int) -> TileValue:
        if buffer not in self.held:
            raise Refuted(f"reads buffer '{buffer}' without waiting for it")
        height, width = self.shapes[buffer]
        if 0 <= row < height and 0 <= column < width:
            if buffer == self.duty.a:
                return OperandTile(row, column, not self.subject.gemm.transpose_a)
            if buffer == self.duty.bias:
                return TileSum(-1, column, "none", biases=(row,))
        if (row, column) not in self.held[buffer]:
            raise Refuted(f"reads tile {row, column} of buffer '{buffer}', which holds nothing of use")
        return self.held[buffer][row, column]

    def _is_complete(self, value: TileSum) -> bool:
        return value.chunks == "all" and self.chunk == self.last_chunk

    def _always(self, setting: object, value: object) -> None:
        """A kernel is built with one value of each of these."""
        require(self.settings.setdefault(setting, value) == value, "needs two settings where a kernel has one")

    def _count(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_PRODUCT_STEPS:
            raise Undecided("a compute engine's block takes too many steps to follow")


def _added(old: TileValue, new: TileValue) -> TileSum:
    if (
        isinstance(old, TileSum)
        and isinstance(new, TileSum)
        and old.column == new.column
        and not (old.clamped or new.clamped)
    ):
        if old.chunks == "none":
            return new._replace(biases=old.biases + new.biases)
        if old.row == new.row and (old.chunks, new.chunks) == ("before", "this"):
            return TileSum(old.row, old.column, "all", old.biases + new.biases)
    raise Refuted(f"adds {new} to {old}, so a sum does not take each chunk once")


def _edges(program: tuple[Op, ...], counter: str) -> set[int]:
    """The values of a counter at which a condition changes."""
    edges = set()
    for op in program:
        if isinstance(op, When) and op.range.counter == counter:
            edges |= {op.range.start, op.range.stop}
        if isinstance(op, Loop | When):
            edges |= _edges(op.body, counter)
    return edges
