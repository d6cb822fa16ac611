"""Line buffers, which hold the rows of a convolution's image that the present tile needs."""

from collections.abc import Sequence
from math import ceil, floor

from meshloom.cost.matmul.lines import reach
from meshloom.cost.matmul.problem import MatmulProblem, line_pmus
from meshloom.design.access import Access, Affine, Box, LineGather, Pin, affine
from meshloom.design.design import Buffer
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.program import Loop, Op, Signal, Wait
from meshloom.design.roles import LINES
from meshloom.ir.layout import Digit, Layout
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.rdu.held import CopyReader, fill, whole_slot
from meshloom.mapping.rdu.homes import MemoryEnd
from meshloom.mapping.rdu.matmul.loops import TileLoops

FILL = -1
"""The level of the stages that fill these buffers."""


class LineBand:
    """The line buffers for one band of A's rows. Each tile moves them on by one block, and needs `slots` blocks."""

    def __init__(
        self, problem: MatmulProblem, s: GemmSchedule, loops: TileLoops, phase: PhaseBuilder, top: int
    ) -> None:
        """The band starts at row `top` of a tile."""
        lines, layout = problem.lines, problem.windows["A"]
        assert lines
        self.problem, self.loops, self.phase, self.lines = problem, loops, phase, lines
        self.name, (start, height) = f"A{LINES}{top}", loops.band(top)
        self._passes, self._tiles, self._within = loops.row_counters()
        self._count = loops.count(self._tiles)
        words, exact = problem.source_words("A"), lines.slope * height
        grain = words if self._count * words <= exact else 1
        needed = exact - lines.slope + lines.halo
        self._step = ceil((exact if self._count > 1 else min(needed, lines.words(height)) + words) / grain) * grain
        drift = (self._step - exact) * (self._count - 1)
        begin = lines.first + lines.slope * start
        unclipped = self._count > 1 or problem.gemm.batch > 1
        self._first = floor((begin - drift if unclipped else max(begin, lines.low)) / grain) * grain
        end = begin + needed if unclipped else min(begin + needed, lines.high)
        self.slots = max(1, ceil((end - self._first) / self._step))
        last = begin + needed + exact * (self._count - 1) + reach(layout.axes[0])
        low = min(max(lines.low, floor(begin)), lines.high - 1)
        stretch = Digit(max(1, min(lines.high, ceil(last)) - low), 1)
        phase.windows[self.name] = Layout(layout.tensor, ((Digit(1, 0),), (lines.planes,), (stretch,)), low)
        slot_bytes = lines.planes.size * self._step * problem.precision("A").bytes
        self._pmus = max(int(line_pmus(problem, s)), ceil(self.slots * slot_bytes / problem.pmu_bytes))
        blocks = loops.count(self._passes) * (self._count + self.slots - 1)
        in_flight = ceil(2 * problem.target.dram.read_latency * problem.target.ag.bytes_per_cycle / slot_bytes)
        wanted = self.slots + 2 + max(self.slots, in_flight)
        self._depth = min(int(self._pmus * problem.pmu_bytes // slot_bytes), wanted, blocks)
        self._lanes = int(problem.move_lanes(problem.precision("A"), s))
        self._readers: list[CopyReader] = []
        self._bodies: list[Sequence[Op]] = []

    def copy(self, name: str) -> Buffer:
        units = tuple(self.phase.unit(f"{name}{LINES}{number}", "pmu") for number in range(self._pmus))
        shape = (1, self.lines.planes.size, self._step)
        return self.phase.buffer(Buffer(name + LINES, self.problem.precision("A"), shape, self._depth, units))

    def read(self, copy: Buffer, box: Box, pin: Pin) -> Access:
        tile = self.loops.number(self._tiles)
        first = affine(self._first, **self._batch(), **{counter: self._step * by for counter, by in tile.items()})
        return Access(
            whole_slot(copy, affine(0, **self._pass_slots(), **tile)), pin, gather=LineGather(box, first, self.slots)
        )

    def serve(self, stage: int, copy: Buffer, body: Sequence[Op]) -> None:
        """Makes `stage` a reader, with `body` for each of its blocks."""
        self._readers.append(CopyReader(stage, copy))
        self._bodies.append(body)

    @property
    def stretch(self) -> range:
        """The addresses of the image that it fetches."""
        window = self.phase.windows[self.name]
        return range(window.offset, window.offset + reach([digit for (digit,) in window.axes]) + 1)

    def finish(self, source: MemoryEnd) -> None:
        loops, phase, lead = self.loops, self.phase, self.slots - 1
        along = affine(self._first - phase.windows[self.name].offset, **self._batch(), r=self._step)
        box = Box(self.name, (Affine(), Affine(), along), self._readers[0].buffer.shape)
        slot = affine(0, **self._pass_slots(), r=1)
        filler, channel, body = fill(phase, source, self._readers, box, slot, self._lanes, FILL)
        phase.program(filler, loops.around(self._passes, [Loop("r", self._count + lead, tuple(body))]))
        for (stage, _), own in zip(self._readers, self._bodies, strict=True):
            tile = [Wait(channel, "token"), *loops.around(self._within, own), Signal(channel, "credit")]
            ahead, behind = ([Wait(channel, "token", lead)], [Signal(channel, "credit", lead)]) if lead else ([], [])
            phase.program(stage, loops.around(self._passes, [*ahead, *loops.around(self._tiles, tile), *behind]))

    def _batch(self) -> dict[str, int]:
        return {"b": self.problem.windows["A"].axes[0][0].stride} if "b" in self.loops.counts else {}

    def _pass_slots(self) -> dict[str, int]:
        blocks = self._count + self.slots - 1
        return {counter: by * blocks for counter, by in self.loops.number(self._passes).items()}
