"""The events of a phase on Tensix cores. A transfer goes the mean distance to its tensor's homes."""

from collections import defaultdict
from math import prod

from meshloom.cost.activity.programs import Counters, inside, runs, times
from meshloom.design import events
from meshloom.design.design import Design, Phase
from meshloom.design.program import Op
from meshloom.design.tensix import Load, Math, Movement, Multicast, Multiply, Pack, Packer, Read, Write
from meshloom.design.tensix_distances import Distances
from meshloom.target.tensix import PASSES, TILE, Tensix, tile_bytes


def phase_events(design: Design, phase: Phase) -> dict[str, float]:
    tally = _Tally(design, phase)
    for stage in phase.stages:
        opening = stage.program[0]
        if isinstance(opening, Movement):
            fixed = {name: range(value, value + 1) for name, value in opening.arguments.items()}
            for op, counters in runs(stage.program, fixed):
                tally.movement(op, counters, stage.units[0], opening)
        elif isinstance(opening, Math):
            for op, counters in runs(stage.program, {}):
                tally.math(op, times(counters), opening)
    return {**tally.counts, events.CONFIGURED: len({stage.units[0] for stage in phase.stages})}


class _Tally:
    def __init__(self, design: Design, phase: Phase) -> None:
        assert isinstance(design.target, Tensix)
        self.counts: dict[str, float] = defaultdict(float)
        self.buffers = {buffer.name: buffer for buffer in phase.buffers}
        self.dram, self.distances = events.dram_bytes(design.target.dram.tier), Distances(phase, design.target)
        self.accumulates = False

    def _bytes(self, buffer: str, tiles: float) -> float:
        return tiles * tile_bytes(self.buffers[buffer].precision)

    def _slot(self, buffer: str) -> tuple[int, int]:
        rows, columns = self.buffers[buffer].shape
        return rows // TILE, columns // TILE

    def _transfer(self, tensor: str, size: float, writes: bool, core: int, noc: int) -> None:
        near, far = (events.SRAM_READ, events.SRAM_WRITE) if writes else (events.SRAM_WRITE, events.SRAM_READ)
        self.counts[near] += size
        self.counts[far if tensor in self.buffers else self.dram] += size
        self.counts[events.HOPS] += size * self.distances.mean(core, tensor, noc, writes)

    def movement(self, op: Op, counters: Counters, core: int, opening: Movement) -> None:
        if isinstance(op, Read | Write):
            size = self._bytes(op.buffer, inside(op.origin, (1, *self._slot(op.buffer)), op.limit, counters))
            self._transfer(op.tensor, size, isinstance(op, Write), core, opening.noc)
        elif isinstance(op, Multicast) and opening.fanout:
            size = self._bytes(op.buffer, times(counters) * prod(self._slot(op.buffer)))
            self.counts[events.SRAM_READ] += size
            self.counts[events.SRAM_WRITE] += size * opening.fanout.num_dests
            self.counts[events.HOPS] += size * self.distances.multicast(core, opening.noc)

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
        elif isinstance(op, Load):
            self.counts[events.SRAM_READ] += self._bytes(op.buffer, count * prod(op.shape))
        elif isinstance(op, Packer):
            self.accumulates = op.accumulate
        elif isinstance(op, Pack):
            self._pack(op.buffer, count * prod(op.shape), self.accumulates)
