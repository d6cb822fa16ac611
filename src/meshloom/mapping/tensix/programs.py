"""The programs of a core's engines.

They are written once for all cores: a wait or a signal names its channel by its place in `CHANNELS`, and
`assemble` renumbers them for each core.
"""

from collections.abc import Iterable
from typing import Literal

from meshloom.cost.tensix.problem import TensixProblem
from meshloom.design.access import Affine, Range, affine
from meshloom.design.program import Loop, Op, When
from meshloom.design.tensix import (
    PRODUCT_ARGUMENTS,
    PRODUCT_BUFFERS,
    PRODUCT_COUNTERS,
    Acquire,
    Math,
    Multiply,
    NocBarrier,
    Pack,
    Packer,
    SpreadRow,
    TensixSchedule,
    TileLoad,
    TileRead,
    TileWrite,
    Unpacker,
    ZeroPadding,
    is_transposed,
)
from meshloom.ir.gemm import Gemm
from meshloom.mapping.tensix.wiring import pop, push, receiving, reserve, sending, wait
from meshloom.target.tensix import TILE

Role = Literal["alone", "sender", "receiver"]
"""How an engine gets an operand: it reads it for itself, reads and multicasts it, or is sent it."""

FED = dict(zip(("A", "B", "bias"), PRODUCT_BUFFERS, strict=False))
"""The buffer that each tensor is read into."""

CHANNELS = (*PRODUCT_BUFFERS, *(f"{buffer}.multicast" for buffer in FED.values()))
_ZERO = Affine()


def _reserve(channel: str, count: int = 1) -> Op:
    return reserve(CHANNELS.index(channel), count)


def _push(channel: str, count: int = 1) -> Op:
    return push(CHANNELS.index(channel), count)


def _wait(channel: str) -> Op:
    return wait(CHANNELS.index(channel))


def _pop(channel: str) -> Op:
    return pop(CHANNELS.index(channel))


def _loop(counter: str, count: int, body: Iterable[Op]) -> list[Op]:
    """A loop of one iteration is left out, and `Programs._at` drops its counter from addresses."""
    return [Loop(counter, count, tuple(body))] if count > 1 else list(body)


def _unpacking(mode: Literal["copy", "transpose", "add"], buffer: str, body: list[Op]) -> list[Op]:
    return [Unpacker(mode, buffer), *body, Unpacker("multiply")]


class Programs:
    def __init__(self, gemm: Gemm, problem: TensixProblem, schedule: TensixSchedule) -> None:
        self.gemm, self.problem, self.schedule = gemm, problem, schedule
        self._direct = problem.loads_directly(schedule.accumulator)
        rounds, down, across, self.chunks = problem.trip_counts(schedule)
        (self.height, self.width), (self.sub_height, self.sub_width) = schedule.block, schedule.subblock
        self.strips = self.height // self.sub_height
        within = self.strips, self.width // self.sub_width, schedule.chunk, schedule.bias_terms
        self.trip_counts = dict(zip(PRODUCT_COUNTERS, (rounds, down, across, self.chunks, *within), strict=True))

    def movement(self, operand: str, role: Role, writes: bool) -> tuple[Op, ...]:
        """Feeds "A", or "B" and the bias, and perhaps writes C."""
        block = self._feed("bias", role) if operand == "B" and self.problem.bias else []
        block += self._each("chunk", self._feed(operand, role))
        if writes:
            origin = self._origin("batch", "row", "col", strip=self.sub_height)
            write = TileWrite("C", "out", origin, self.problem.extents["C"])
            block += self._each("strip", [_wait("out"), write, NocBarrier("flush"), _pop("out")])
        ending = [NocBarrier("all")] if writes or role != "alone" else []
        return (*self._blocks(block), *ending)

    def compute(self) -> tuple[Op, ...]:
        schedule = self.schedule
        if schedule.carry == "packer":
            block = self._packer_block()
        elif schedule.carry == "dst" and self.chunks > 1:
            block = self._held_block()
        else:
            block = self._reloading_block()
        if self.problem.bias:
            block = [_wait("bias_row"), *block, _pop("bias_row")]
        left_on = self.problem.relu or (schedule.carry == "packer" and not self._finishes)
        return (Math(schedule.fidelity, schedule.accumulator), *self._blocks(block), *[Packer("out")] * left_on)

    def _feed(self, tensor: str, role: Role) -> list[Op]:
        buffer = FED[tensor]
        handshake = CHANNELS.index(f"{buffer}.multicast")
        if role == "receiver":
            return [_reserve(buffer), *receiving(handshake), _push(buffer)]
        axes = {"A": ("batch", "row", "k"), "B": ("batch", "k", "col"), "bias": ("", "", "col")}[tensor]
        transposed = is_transposed(self.gemm, tensor)
        read = TileRead(tensor, buffer, self._origin(*axes), self.problem.extents[tensor], transposed)
        ops = [_reserve(buffer), read, NocBarrier("read")]
        if tensor == "bias":
            ops.append(SpreadRow(buffer, split=self.schedule.bias_terms > 1))
        elif self.problem.padded_k:
            length = self.gemm.k - (self.chunks - 1) * self.schedule.chunk * TILE
            ops += self._in_chunks(-1, None, [ZeroPadding(buffer, 1 if tensor == "A" else 0, length, transposed)])
        if role == "sender":
            ops += sending(buffer, handshake)
        return [*ops, _push(buffer)]

    def _held_block(self) -> list[Op]:
        """The block is one subblock, and stays in DST from its first chunk to its last."""
        pack = [_reserve("out"), self._pack("out"), _push("out")]
        return [self._out_packer, Acquire(), *self._bias(), *self._chunks(self._multiply()), *pack]

    def _reloading_block(self) -> list[Op]:
        """Each chunk but the last spills its subblocks, and the next takes them up again."""
        schedule = self.schedule
        load = TileLoad("sums", _ZERO, _ZERO, schedule.subblock, direct=True)
        reload = _unpacking("copy", "sums", [_wait("sums"), load, _pop("sums")])
        spill = [_reserve("sums"), Pack("sums", _ZERO, _ZERO, schedule.subblock), _push("sums")]
        subblock = [Acquire(), *self._in_chunks(0, 1, self._bias()), *self._in_chunks(1, None, reload)]
        subblock += [*self._multiply(), *self._in_chunks(0, -1, spill), *self._last([self._pack("out")])]
        strip = [*self._last([_reserve("out")]), *self._each("subblock", subblock), *self._last([_push("out")])]
        packer = [*self._in_chunks(0, -1, [Packer("sums")]), *self._last([self._out_packer])]
        return self._chunks([*packer, *self._each("strip", strip)])

    def _packer_block(self) -> list[Op]:
        """The packer adds each chunk to a block that stays reserved in L1, so no partial sum comes back into DST."""
        sums = "sums" if self._finishes else "out"
        subblock = [Acquire(), *self._in_chunks(0, 1, self._bias()), *self._multiply()]
        in_block = self._pack(sums, self._at(strip=self.sub_height))
        if self._finishes or self.strips == 1:
            strip = self._each("subblock", [*subblock, in_block])
            ending = [_push(sums, self.strips)]
        else:
            # A push moves the write pointer on, so in the last chunk every strip is the first.
            subblock += [*self._in_chunks(0, -1, [in_block]), *self._last([self._pack(sums)])]
            strip = [*self._each("subblock", subblock), *self._last([_push(sums)])]
            ending = []
        packer = [*self._in_chunks(0, 1, [Packer(sums)]), *self._in_chunks(1, None, [Packer(sums, accumulate=True)])]
        block = [_reserve(sums, self.strips), *self._chunks([*packer, *self._each("strip", strip)]), *ending]
        if self._finishes:
            load = TileLoad(sums, _ZERO, self._column, self.schedule.subblock, self._direct)
            copy = self._each("subblock", [Acquire(), load, self._pack("out")])
            strip = [_wait(sums), _reserve("out"), *copy, _push("out"), _pop(sums)]
            block += [self._out_packer, *_unpacking("copy", sums, self._each("strip", strip))]
        return block

    def _chunks(self, body: list[Op]) -> list[Op]:
        """The loop over K around `body`. The multiplier can transpose only B, so A passes through DST first."""
        a = "a"
        before: list[Op] = []
        if self.problem.transpose_a:
            a, shape = "a_upright", (self.sub_height, 1)
            place = self._at(strip=self.sub_height), self._at(k=1)
            transposing = self._each("k", [Acquire(), TileLoad("a", *place, shape), Pack(a, *place, shape)])
            transposing = _unpacking("transpose", "a", self._each("strip", transposing))
            before = [_wait("a"), _reserve(a), Packer(a), *transposing, _push(a), _pop("a")]
        return self._each("chunk", [*before, _wait(a), _wait("b"), *body, _pop(a), _pop("b")])

    def _multiply(self) -> list[Op]:
        def product(steps: int) -> Op:
            a = "a_upright" if self.problem.transpose_a else "a"
            row = self._at(strip=self.sub_height)
            return Multiply(a, "b", row, self._column, self.schedule.subblock, steps, self.gemm.transpose_b)

        chunk = self.schedule.chunk
        if short := self.problem.k % chunk:
            return [*self._in_chunks(0, -1, [product(chunk)]), *self._last([product(short)])]
        return [product(chunk)]

    def _bias(self) -> list[Op]:
        """The bias is the sum's first term, so it is rounded no more than the others."""
        if not self.problem.bias:
            return []
        if self.schedule.bias_terms > 1:
            load = TileLoad("bias_row", self._at(term=1), self._column, self.schedule.subblock, repeat=True)
            return _unpacking("add", "bias_row", self._each("term", [load]))
        load = TileLoad("bias_row", _ZERO, self._column, self.schedule.subblock, self._direct, repeat=True)
        return _unpacking("copy", "bias_row", [load])

    def _pack(self, buffer: str, row: Affine = _ZERO) -> Op:
        return Pack(buffer, row, self._column, self.schedule.subblock)

    @property
    def _finishes(self) -> bool:
        return self.problem.finishes(self.schedule.carry, self.schedule.accumulator)

    @property
    def _out_packer(self) -> Op:
        return Packer("out", relu=self.problem.relu)

    @property
    def _column(self) -> Affine:
        return self._at(subblock=self.sub_width)

    def _origin(self, batch: str, row: str, column: str, **inner: int) -> tuple[Affine, Affine, Affine]:
        """Where the present block starts along three of the product's axes. `inner` adds to its row."""
        first_batch, first_row, first_col = ({name: 1} for name in PRODUCT_ARGUMENTS)
        along = {
            "batch": self._at(**first_batch, batch=1) if self.problem.batch > 1 else _ZERO,
            "row": self._at(**first_row, block_row=self.height, **inner),
            "col": self._at(**first_col, block_col=self.width),
            "k": self._at(chunk=self.schedule.chunk),
            "": _ZERO,
        }
        return along[batch], along[row], along[column]

    def _at(self, **terms: int) -> Affine:
        return affine(0, **{name: step for name, step in terms.items() if self.trip_counts.get(name) != 1})

    def _each(self, counter: str, body: Iterable[Op]) -> list[Op]:
        return _loop(counter, self.trip_counts[counter], body)

    def _blocks(self, body: list[Op]) -> list[Op]:
        return self._each("batch", self._each("block_row", self._each("block_col", body)))

    def _in_chunks(self, start: int, stop: int | None, body: list[Op]) -> list[Op]:
        """`body` in the chunks that the slice [start:stop] picks."""
        picked = range(self.chunks)[start:stop]
        if not picked or not body:
            return []
        return body if len(picked) == self.chunks else [When(Range("chunk", picked.start, picked.stop), tuple(body))]

    def _last(self, body: list[Op]) -> list[Op]:
        return self._in_chunks(-1, None, body)
