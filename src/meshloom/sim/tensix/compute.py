"""A compute engine. The packer empties one half of DST while the matrix unit fills the other."""

import numpy as np

from meshloom.design.tensix import Acquire, Math, Multiply, Pack, Packer, TensixOp, TileLoad, Unpacker
from meshloom.design.tensix_groups import DstSweep, GroupOp
from meshloom.errors import BadInput, CheckFailed
from meshloom.ir.formats import Array
from meshloom.ir.precision import Precision
from meshloom.sim.engine import Coroutine, Process
from meshloom.sim.formats import rounded
from meshloom.sim.memory import rubbish
from meshloom.sim.tensix.arithmetic import TF32_BITS, multiply, packed, truncated
from meshloom.sim.tensix.chip import Chip, tiles_transposed
from meshloom.sim.tensix.sweeps import sweep
from meshloom.target.tensix import PASSES, TILE


class ComputeEngine:
    def __init__(self, chip: Chip, process: Process, math: Math) -> None:
        self.chip, self.process, self.math, self.target = chip, process, math, chip.target
        self.buffers = chip.machine.buffers
        self.unpacker, self.packer = Unpacker("multiply"), Packer("")
        self.dst: Array | None = None
        self.packed_at = [0.0, 0.0]
        process.counters.update(math.arguments)

    def run(self, op: TensixOp | GroupOp) -> Coroutine:
        process = self.process
        match op:
            case Acquire():
                self.dst = None
                yield from process.work(
                    max(0.0, self.packed_at[0] - process.clock.now) + self.target.core.subblock_cycles
                )
            case Unpacker():
                self.unpacker = op
            case Packer():
                self.packer = op
            case TileLoad():
                yield from process.work(self._load(op))
            case Multiply():
                yield from process.work(self._multiply(op))
            case Pack():
                done = max(process.clock.now, self.packed_at[1]) + self._pack(op)
                self.packed_at = [self.packed_at[1], done]
                process.land(done - process.clock.now)
            case DstSweep():
                for number, preparing, making, packing in sweep(op, self.chip, process, self.math):
                    first = max(preparing + making, self.packed_at[1] - process.clock.now)
                    yield from process.work(first + (number - 1) * max(making, packing))
                    self.packed_at[1] = process.clock.now + packing
                    process.land(packing)
            case _:
                raise CheckFailed(f"{process.stage.name} has a {type(op).__name__}, which only a movement engine runs")

    def _accumulator(self, shape: tuple[int, int]) -> Array:
        if shape[0] * shape[1] > self.target.dst_tiles(self.math.accumulator):
            raise CheckFailed(f"{self.process.stage.name} overruns DST with {shape[0]}x{shape[1]} tiles")
        size = shape[0] * TILE, shape[1] * TILE
        if self.dst is None:
            self.dst = np.zeros(size, np.float32 if self.math.accumulator.is_float else np.int64)
        if self.dst.shape != size:
            raise CheckFailed(f"{self.process.stage.name} uses DST in two shapes at once")
        return self.dst

    def _place(self, op: TileLoad | Multiply | Pack) -> tuple[int, int]:
        return op.row.at(self.process.counters), op.column.at(self.process.counters)

    def _load(self, op: TileLoad) -> float:
        height, width = op.shape
        block = self.chip.block(self.process, op.buffer, False, self._place(op), (1 if op.repeat else height, width))
        precision, dst = self.buffers[op.buffer].precision, self._accumulator(op.shape)
        if precision is Precision.Fp32 and not op.direct:
            block = truncated(block, TF32_BITS)
        mode = self.unpacker.mode
        block = np.tile(tiles_transposed(block) if mode == "transpose" else block, (height if op.repeat else 1, 1))
        dst[...] = dst + 2 * block if mode == "add" else block
        if self.unpacker.buffer != op.buffer or (precision is Precision.Int32 and not op.direct):
            dst[...] = rubbish(dst)
        self.chip.used(op.buffer, dst.size)
        return height * width * self.target.load_cycles(precision)

    def _multiply(self, op: Multiply) -> float:
        (row, column), (height, width), math = self._place(op), op.shape, self.math
        a = self.chip.block(self.process, op.a, False, (row, 0), (height, op.steps))
        b = self.chip.block(self.process, op.b, False, (0, column), (op.steps, width))
        dst = self._accumulator(op.shape)
        if self.unpacker.mode == "multiply" and a.dtype.kind == b.dtype.kind == dst.dtype.kind:
            multiply(dst, a, tiles_transposed(b) if op.transpose_b else b, PASSES[math.fidelity], math.accumulator)
        else:
            dst[...] = rubbish(dst)
        self.chip.used(op.a, a.size)
        self.chip.used(op.b, b.size)
        self.chip.multiplied(op.a, dst.size * a.shape[1], PASSES[math.fidelity])
        formats = self.buffers[op.a].precision, self.buffers[op.b].precision
        return op.steps * self.target.step_cycles(op.shape, math.fidelity, *formats)

    def _pack(self, op: Pack) -> float:
        place = self.chip.block(self.process, op.buffer, True, self._place(op), op.shape)
        precision, packer, values = self.buffers[op.buffer].precision, self.packer, self._accumulator(op.shape)
        if packer.relu:
            values = np.maximum(values, 0)
        if precision is Precision.Int32 and np.abs(values).max() >= 2**31:
            raise BadInput("a sum overflows int32: the bias is too large", field="bias")
        configured = self.buffers.get(packer.buffer)
        if configured is None or configured.precision is not precision or values.dtype.kind != place.dtype.kind:
            place[...] = rubbish(place)
        else:
            values = packed(values, precision)
            place[...] = rounded(place + values, precision) if packer.accumulate else values
        self.chip.used(op.buffer, place.size, writes=True)
        self.chip.used(op.buffer, place.size * packer.accumulate)
        return op.shape[0] * op.shape[1] * self.target.pack_cycles(precision, packer.accumulate)
