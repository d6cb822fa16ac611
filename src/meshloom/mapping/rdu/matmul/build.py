"""Builds the phase that a schedule describes: loads into feed buffers, the grid of multipliers, and the stores."""

from itertools import product

from msgspec.structs import replace

from meshloom.cost.matmul.problem import Units
from meshloom.design.access import Access, Affine, Box, Pin, Range
from meshloom.design.blocks import Move, Multiplier, Product
from meshloom.design.design import Buffer, Phase
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.program import Op, Signal, Wait
from meshloom.design.region import StreamSchedule
from meshloom.ir.addresses import stretch_of
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Dataflow
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.rdu.homes import Homes, MemoryEnd
from meshloom.mapping.rdu.matmul.line_buffers import LineBand
from meshloom.mapping.rdu.matmul.loops import TileLoops, only
from meshloom.mapping.rdu.matmul.stores import ResultPiece, Stores, StoreSource
from meshloom.mapping.rdu.matmul.task import MatmulTask


def with_preloaded_blocks(phase: Phase, blocks: int) -> Phase:
    """The phase with so many first blocks of B, which its buffers have slots for, left to earlier calls."""
    assert isinstance(phase.schedule, GemmSchedule)
    stages = (replace(each, preloaded=blocks) if each.name.startswith("load B") else each for each in phase.stages)
    return replace(phase.rescheduled(replace(phase.schedule, b_preloaded=blocks)), stages=tuple(stages))


class GemmBuilder:
    def __init__(self, task: MatmulTask, schedule: GemmSchedule) -> None:
        problem = task.problem.with_lines() if schedule.lines else task.problem
        self.task, self.problem, self.s = task, problem, schedule
        self.loops = TileLoops(problem.gemm, schedule)
        self.phase = PhaseBuilder(problem.gemm.name)
        self.phase.windows = dict(problem.windows)
        self.homes = Homes(self.phase, problem.target, problem.options)
        places = product(range(schedule.rows), range(schedule.cols), range(schedule.groups))
        self.grid: dict[tuple[int, ...], int] = {
            (r, c, g): self.phase.unit(f"mul{r}.{c}.{g}", "pcu") for r, c, g in places
        }
        self.compute = self.phase.stage("multiply", "pcu", 1, self.grid.values())
        self._ports: dict[tuple[int, str], list[int]] = {}
        self._reads: list[Access] = []
        self._writes: list[Access] = []
        self._bands: dict[int, LineBand] = {}
        self._waits: list[Op] = []
        self._signals: list[Op] = []

    def build(self) -> Phase:
        s, loops = self.s, self.loops
        for operand in "AB":
            self._feed(operand)
        sources = [
            self._collect(row, col)
            for row in range(0, s.rows, s.gather_rows)
            for col in range(0, s.cols, s.gather_cols)
        ]
        channels = Stores(self.task, s, loops, self.homes).drain(self.compute, sources)
        self.homes.link()
        self._waits += only(loops.last("q"), [Wait(channel, "credit") for channel in channels])
        self._signals += only(loops.last("q"), [Signal(channel, "token") for channel in channels])
        multipliers = tuple(
            Multiplier(
                unit,
                tuple(self._ports[unit, "A"]),
                tuple(self._ports[unit, "B"]),
                *self._ports.get((unit, "addend"), ()),
            )
            for unit in self.grid.values()
        )
        multiply = Product(
            tuple(self._reads),
            multipliers,
            tuple(self._writes),
            s.dataflow,
            (s.lanes_m, s.lanes_n, s.lanes_k),
            self.problem.accumulator,
            drain=None if s.spills else loops.last("q"),
            short=loops.first("q") if s.skip else None,
            skip=s.skip,
        )
        body = [*self._waits, multiply, *self._signals]
        memories = [access.pin.unit for access in (*self._reads, *self._writes)]
        self.phase.program(self.compute, loops.around(list(loops.counts), body), memories)
        if not (pcus := self.problem.epilogue.pcus):
            return with_preloaded_blocks(self.phase.finish(s), s.b_preloaded)
        stores = int(Units(self.problem, s).stores)
        budgets = {"pcu": len(self.grid)}, {"pcu": stores * pcus}
        return with_preloaded_blocks(self.phase.finish(s, StreamSchedule(stores, pcus), budgets=budgets), s.b_preloaded)

    def _stream(self, name: str, source: int, role: str, multipliers: list[int]) -> Pin:
        """A net from `source` into a port of each multiplier."""
        net = self.phase.net(name, source, multipliers)
        for leaf in net.leaves:
            self._ports.setdefault((leaf.unit, role), []).append(leaf.port)
        return net.root

    def _feed(self, operand: str) -> None:
        """A buffer for each stream of A (along a row of the grid) or of B (along a column), and their loaders."""
        s, loops, is_a = self.s, self.loops, operand == "A"
        each, share, depth = (s.a_streams, s.a_share, s.a_depth) if is_a else (s.b_streams, s.b_share, s.b_depth)
        streams = each * (s.rows if is_a else s.cols)
        extent = (s.block_m, s.chunk) if is_a else (s.chunk, s.block_n)
        banking = (s.lanes_m, s.lanes_k) if is_a else (s.lanes_k, s.lanes_n)
        if s.dataflow is Dataflow.WeightStationary:
            banking = (1, banking[1])
        channels: list[int] = []
        room = self.problem.options.feed_room if s.b_preloaded and not is_a else None
        sites = sorted(room.sites[: streams * s.groups]) if room else [-1] * streams * s.groups
        layout = self.problem.windows[operand]
        tensor = self.problem.tensors[layout.tensor]
        if tensor.tier == "sram" and is_a and not self.problem.lines and share < streams * s.groups:
            loaders = product(range(s.groups), range(0, streams, share))
            boxes = (loops.covered("A", first * s.block_m, share * s.block_m) for _, first in loaders)
            self.homes.spread(tensor, False, [stretch_of(layout, tensor.size, box) for box in boxes])
        for group, first in product(range(s.groups), range(0, streams, share)):
            buffers = []
            for stream in range(first, min(first + share, streams)):
                name, line = f"{operand}{stream}.{group}", stream // each
                unit = self.phase.unit(name, "pmu", sites[stream * s.groups + group])
                precision = self.problem.precision(operand)
                buffers.append(self.phase.buffer(Buffer(name, precision, (1, *extent), depth, (unit,), banking)))
                places = (
                    [(line, c, group) for c in range(s.cols)] if is_a else [(r, line, group) for r in range(s.rows)]
                )
                pin = self._stream(name, unit, operand, [self.grid[place] for place in places])
                self._reads.append(Access(loops.in_buffer(name, operand, extent), pin))
            channels.append(self._load(operand, buffers, first, group))
        if tensor.tier == "sram" and len(self._bands) > 1:
            self.homes.spread(tensor, False, [band.stretch for band in self._bands.values()])
        for band in self._bands.values():
            band.finish(self.homes.end(tensor, f"fill {band.name}", False))
        self._bands.clear()
        reuse = loops.reused_over(operand)
        self._waits += only(loops.first(reuse), [Wait(channel, "token") for channel in channels])
        self._signals += only(loops.last(reuse), [Signal(channel, "credit") for channel in channels])

    def _load(self, operand: str, buffers: list[Buffer], first: int, group: int) -> int:
        """A stage that fetches one box and multicasts it; each buffer keeps its share. Gives their channel."""
        phase, loops, name = self.phase, self.loops, f"load {buffers[0].name}"
        _, rows, columns = buffers[0].shape
        down, across = (rows, 0) if operand == "A" else (0, columns)
        extent = (rows + down * (len(buffers) - 1), columns + across * (len(buffers) - 1))
        along_k = group * self.s.chunk
        origin = (first * rows, along_k) if operand == "A" else (along_k, first * columns)
        problem, pmus = self.problem, [buffer.units[0] for buffer in buffers]
        if band := self._band(first * rows) if operand == "A" and problem.lines else None:
            lines = band.copy(buffers[0].name)
            end = MemoryEnd(lines.units)
        else:
            end = self.homes.end(problem.tensors[problem.windows[operand].tensor], name, False)
        holders = end.units
        net = phase.net(name, holders[-1], pmus)
        writes = tuple(
            Access(loops.in_buffer(buffer.name, operand, (rows, columns)), pin, (0, index * down, index * across))
            for index, (buffer, pin) in enumerate(zip(buffers, net.leaves, strict=True))
        )
        lanes = int(self.problem.move_lanes(buffers[0].precision, self.s))
        box = loops.in_window(operand, extent, origin)
        move = Move((band.read(lines, box, net.root) if band else end.access(box, net.root),), writes, lanes)
        stage = phase.stage(name, phase.units[holders[-1]].kind, 0, [*holders, *pmus])
        channel = phase.channel(name, stage, [self.compute], [buffer.name for buffer in buffers], holders[-1], pmus)
        body: list[Op] = [Wait(channel, "credit"), move, Signal(channel, "token")]
        if band:
            band.serve(stage, lines, body)
        else:
            phase.program(stage, loops.around(loops.counters(operand), body))
        return channel

    def _band(self, row: int) -> LineBand:
        top = row - row % self.s.band_height
        if top not in self._bands:
            self._bands[top] = LineBand(self.problem, self.s, self.loops, self.phase, top)
        return self._bands[top]

    def _collect(self, row: int, col: int) -> StoreSource:
        """The memory unit that the multipliers from (row, col) on drain to."""
        s, phase, name = self.s, self.phase, f"C{row}.{col}"
        height, width = s.a_streams * s.block_m, s.b_streams * s.block_n
        rows, cols = min(s.gather_rows, s.rows - row), min(s.gather_cols, s.cols - col)
        unit = phase.unit(name, "pmu")
        shape, banking = (1, rows * height, cols * width), self._banking(self.problem.drained)
        buffer = phase.buffer(Buffer(name, self.problem.drained, shape, s.c_depth, (unit,), banking))
        for r, c in product(range(rows), range(cols)):
            box = self.loops.in_buffer(name, "C", (height, width), (r * height, c * width))
            self._writes.append(
                Access(box, self._sum(row + r, col + c, unit), when=self.loops.last("q") if s.spills else None)
            )
        return StoreSource(unit, [ResultPiece(buffer, (row * height, col * width))])

    def _banking(self, precision: Precision) -> tuple[int, int]:
        """As much of a pass's results as the banks take in a cycle."""
        words = self.problem.target.bank_words(precision)
        columns = min(self.s.lanes_n, words)
        return min(self.s.lanes_m, words // columns), columns

    def _sum(self, row: int, col: int, collector: int) -> Pin:
        """Chains one place's groups into the collector, and through a buffer of partial sums if they spill."""
        s, phase, name = self.s, self.phase, f"sum{row}.{col}"
        chain = [self.grid[row, col, group] for group in range(s.groups)]
        for group in range(1, s.groups):
            self._stream(f"{name}.{group}", chain[group - 1], "addend", [chain[group]])
        if not s.spills:
            return phase.net(name, chain[-1], [collector]).leaves[0]
        unit, shape = phase.unit(name, "pmu"), (1, s.a_streams * s.block_m, s.b_streams * s.block_n)
        phase.buffer(Buffer(name, self.problem.accumulator, shape, 1, (unit,), self._banking(self.problem.accumulator)))
        to_collector, to_partial = phase.net(name, chain[-1], [collector, unit]).leaves
        box, chunks = Box(name, (Affine(),) * 3, shape), self.loops.counts["q"]
        self._reads.append(
            Access(box, self._stream(f"{name}.back", unit, "addend", chain[:1]), when=Range("q", 1, chunks))
        )
        self._writes.append(Access(box, to_partial, when=Range("q", 0, chunks - 1)))
        return to_collector
