"""The events of a phase on Tensix cores. A transfer goes the mean distance to its tensor's homes."""

from collections import defaultdict
from math import prod

from meshloom.cost.activity import DRAM_HOPS
from meshloom.cost.activity.programs import CounterRanges, inside, runs, times
from meshloom.cost.activity.tensix_distances import Distances
from meshloom.design import events
from meshloom.design.access import Affine
from meshloom.design.design import Design, Phase
from meshloom.design.engines import preloaded
from meshloom.design.program import Op, as_unknowns
from meshloom.design.tensix import (
    Fanout,
    Math,
    Movement,
    Multicast,
    Multiply,
    Pack,
    Packer,
    TileLoad,
    TilePreload,
    TileRead,
    TileWrite,
)
from meshloom.design.tensix_groups import (
    ByRow,
    Contract,
    DstSweep,
    Gather,
    Reduce,
    Scatter,
    Unpack,
    Vector,
    subblocks,
)
from meshloom.design.tensix_storage import element_bytes, slot_tiles
from meshloom.target.tensix import PASSES, TILE, Tensix, tile_bytes


def phase_events(design: Design, phase: Phase) -> dict[str, float]:
    tally = _TensixEvents(design, phase)
    scalars = as_unknowns({each.name: each.value for each in getattr(design.workload, "scalars", ())})
    for stage in phase.stages:
        opening = stage.program[0]
        if isinstance(opening, Movement):
            fixed = {name: range(value, value + 1) for name, value in (scalars | opening.arguments).items()}
            for op, counters in runs(stage.program, fixed):
                tally.movement(op, counters, stage.units[0], opening)
        elif isinstance(opening, Math):
            for op, counters in runs(stage.program, {name: range(at, at + 1) for name, at in scalars.items()}):
                tally.math(op, times(counters), opening)
    return {**tally.counts, events.CONFIGURED: len({stage.units[0] for stage in phase.stages})}


class _TensixEvents:
    def __init__(self, design: Design, phase: Phase) -> None:
        assert isinstance(design.target, Tensix)
        self.counts: dict[str, float] = defaultdict(float)
        self.buffers = {buffer.name: buffer for buffer in phase.buffers}
        self.dram, self.distances = events.dram_bytes(design.target.dram.tier), Distances(phase, design.target)
        self.target, self.tensors = design.target, design.tensors_by_name
        self.shapes = {name: slot_tiles(each.shape) for name, each in self.buffers.items() if len(each.shape) == 2}
        self.accumulates, self.preloaded = False, preloaded(phase)

    def _bytes(self, buffer: str, tiles: float) -> float:
        return tiles * tile_bytes(self.buffers[buffer].precision)

    def _transfer(self, tensor: str, size: float, writes: bool, core: int, noc: int) -> None:
        """A `tensor` with no name is in DRAM."""
        near, far = (events.SRAM_READ, events.SRAM_WRITE) if writes else (events.SRAM_WRITE, events.SRAM_READ)
        spread = bool(tensor and self.tensors[tensor].shard)
        on_chip, hops = spread or tensor in self.buffers, size * self.distances.mean(core, tensor, noc, writes, spread)
        self.counts[near] += size
        self.counts[far if on_chip else self.dram] += size
        self.counts[events.HOPS if on_chip else DRAM_HOPS] += hops

    def movement(self, op: Op, counters: CounterRanges, core: int, opening: Movement) -> None:
        if isinstance(op, TileRead | TileWrite):
            size = self._bytes(op.buffer, inside(op.origin, (1, *self.shapes[op.buffer]), op.limit, counters))
            self._transfer(op.tensor, size, isinstance(op, TileWrite), core, opening.noc)
        elif isinstance(op, Gather | Scatter) and op.window.tensor and not op.in_place:
            unit = 1 if op.grain == "tiles" else TILE
            sides = dict(
                zip((op.rows, op.columns), (unit * side for side in op.block(self.shapes[op.buffer])), strict=True)
            )
            extent = [sides.get(axis, 1) for axis in range(len(op.origin))]
            corner = [*map(Affine.times, op.origin, extent)]
            count = inside(corner, extent, op.window.shape, counters)
            if op.buffer in self.preloaded:
                count -= inside(corner, extent, op.window.shape, {name: each[:1] for name, each in counters.items()})
            size = self._bytes(op.buffer, count) if unit == 1 else count * element_bytes(self.tensors[op.window.tensor])
            if op.plane:
                size *= op.pitch / min(op.plane, op.run)
            self._transfer(op.window.tensor, size, isinstance(op, Scatter), core, opening.noc)
        elif isinstance(op, Multicast) and opening.fanout:
            slots = times(counters) - (op.buffer in self.preloaded)
            size = self._bytes(op.buffer, slots * prod(self.shapes[op.buffer]))
            self._multicast(size, opening.fanout, self.distances.multicast(core, opening.noc))
        elif isinstance(op, TilePreload):
            size = prod(op.shape) * tile_bytes(op.precision)
            self._transfer("", size, False, core, opening.noc)
            if op.fanout:
                self._multicast(size, op.fanout, self.distances.to_rectangle(core, op.fanout, opening.noc))

    def _multicast(self, size: float, fanout: Fanout, switches: int) -> None:
        self.counts[events.SRAM_READ] += size
        self.counts[events.SRAM_WRITE] += size * fanout.num_dests
        self.counts[events.HOPS] += size * switches

    def _multiply(self, a: str, b: str, shape: tuple[int, int], steps: float, math: Math) -> None:
        passes = steps * prod(shape) * TILE**3 * PASSES[math.fidelity]
        self.counts[f"{events.PASS} {self.buffers[a].precision}"] += passes
        self.counts[events.SRAM_READ] += self._bytes(a, steps * shape[0]) + self._bytes(b, steps * shape[1])

    def _pack(self, buffer: str, tiles: float, accumulates: bool) -> None:
        self.counts[events.SRAM_WRITE] += self._bytes(buffer, tiles)
        self.counts[events.SRAM_READ] += self._bytes(buffer, tiles) * accumulates

    def math(self, op: Op, count: int, opening: Math) -> None:
        if isinstance(op, Multiply):
            self._multiply(op.a, op.b, op.shape, count * op.steps, opening)
        elif isinstance(op, TileLoad):
            self.counts[events.SRAM_READ] += self._bytes(op.buffer, count * prod(op.shape))
        elif isinstance(op, Packer):
            self.accumulates = op.accumulate
        elif isinstance(op, Pack):
            self._pack(op.buffer, count * prod(op.shape), self.accumulates)
        elif isinstance(op, DstSweep):
            self._sweep(op, count, opening)

    def _unpack(self, buffer: str, count: int) -> None:
        self.counts[events.SRAM_READ] += self._bytes(buffer, count * prod(self.shapes[buffer]))

    def _sweep(self, op: DstSweep, count: int, opening: Math) -> None:
        """A product reads its operands again for each subblock."""
        shape = op.swept(self.shapes[op.buffer])
        for step in op.steps:
            if isinstance(step, Contract):
                for each in subblocks(op, self.shapes[op.buffer], self.target.dst_tiles(opening.accumulator)):
                    self._multiply(step.a, step.b, each.shape, count * each.number * step.depth(self.shapes), opening)
            if isinstance(step, Unpack) and step.mode in ("copy", "tilize"):
                self.counts[events.SRAM_READ] += self._bytes(step.buffer, count * prod(shape))
            elif isinstance(step, Unpack | Reduce):
                self._unpack(step.buffer, count)
            if isinstance(step, Unpack) and step.minus:
                self._unpack(step.minus, count)
            if isinstance(step, ByRow):
                self.counts[events.SRAM_READ] += sum(
                    self._bytes(each, count * prod(shape)) for each in (step.a, step.b)
                )
            if isinstance(step, Vector | Reduce | ByRow):
                tiles = prod(self.shapes[step.buffer] if isinstance(step, Reduce) else shape)
                tiles *= step.operations if isinstance(step, Vector) else 1
                for name in events.operations(step.op, "fp32", "int32"):
                    self.counts[name] += count * tiles * TILE**2
        self._pack(op.buffer, count * prod(shape), op.accumulate)
