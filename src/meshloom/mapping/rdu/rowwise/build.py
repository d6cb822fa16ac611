"""Builds the phase that a plan describes. Each step is a region, and each team has its own buffers between them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, product
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.design.access import Access, Affine, Box, Pin, affine
from meshloom.design.blocks import Move, Multiplier, Product
from meshloom.design.design import Buffer, Phase
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.program import Loop, Op, Signal, Wait
from meshloom.design.region import Schedule, StreamSchedule
from meshloom.design.roles import RESULT_PREFIX
from meshloom.ir.layout import Layout
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Dataflow, Options
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.rdu.held import CopyReader, HeldOperand
from meshloom.mapping.rdu.homes import Homes, MemoryEnd
from meshloom.mapping.rdu.rowwise.plan import RowPlan, Segment
from meshloom.mapping.rdu.rowwise.steps import RowProduct, RowSweep, StepLink

Team = tuple[int, int]
"""A squad, and a team's number in it."""


class Counters(NamedTuple):
    """Where a segment's counters stand. `tile` numbers the tiles of the whole run, and `batch` its batches."""

    segment: Segment
    names: tuple[str, str]
    tile: Affine
    batch: Affine


class _Handover(NamedTuple):
    """A stage writes `buffers`, and signals so from its unit `source`."""

    writer: int
    source: int
    buffers: list[Buffer]


class RowBuilder:
    """`grid` has each compute unit by its team and its place in it."""

    def __init__(self, plan: RowPlan, options: Options) -> None:
        self.plan, self.steps, self.phase = plan, plan.steps, PhaseBuilder(plan.steps.group.name)
        self.grid: dict[tuple[int, ...], int] = {}
        self._teams = list(product(range(plan.squads), range(plan.teams)))
        self._counters = list(self._numbered())
        self._names = {link: f"{'rows' if link.maker else 'in'}{at}" for at, link in enumerate(self.steps.links)}
        self._buffers = {(link, team): self._link_buffer(link, team) for link in self._names for team in self._teams}
        self._readers: dict[str, int] = {}
        self._handovers: list[_Handover] = []
        self._work: dict[int, Callable[[Counters], list[Op]]] = {}
        self._per_batch: set[str] = set()
        self._held: dict[StepLink, HeldOperand] = {}
        self._places: dict[Team, int] = defaultdict(int)
        self._homes = Homes(self.phase, plan.steps.target, options)
        self._tensors = {
            name: replace(tensor, tier="sram") if name in self.steps.homes else tensor
            for name, tensor in self.steps.tensors.items()
        }
        reads = plan.home_reads(plan.squads)
        for name in self.steps.homes:
            self._homes.overlap(self._tensors[name], name not in reads, reads[name] or len(self._teams))

    def build(self) -> Phase:
        schedules, budgets = list[Schedule](), []
        for region, step in enumerate(self.steps.steps):
            self.phase.region, level = region, 2 * step.level
            for link in self.steps.inputs(step):
                if link in self.steps.held and link.term.layout:
                    self._held[link] = HeldOperand(
                        self.phase, self._names[link], link.term.layout, self.steps.held[link]
                    )
                elif not link.maker:
                    self._load_rows(link)
            if isinstance(step, RowProduct):
                for squad in range(self.plan.squads):
                    self._multiply(step, squad, level)
                schedules.append(self._schedule(step))
                pcus = self.plan.multipliers[step].pcus
            else:
                for team in self._teams:
                    self._sweep(step, team, level)
                pcus = len(self.steps.chains[step].runs)
                schedules.append(StreamSchedule(len(self._teams), pcus))
            budgets.append({"pcu": pcus * len(self._teams)})
        self._program()
        self._homes.link()
        return self.phase.finish(*schedules, budgets=budgets)

    def _numbered(self) -> Iterator[Counters]:
        tiles = 0
        for number, segment in enumerate(self.plan.segments):
            b, t = f"b{number}", f"t{number}"
            tile = affine(tiles, **{b: segment.tiles, t: 1})
            yield Counters(segment, (b, t), tile, affine(number * self.plan.batches, **{b: 1}))
            tiles += self.plan.batches * segment.tiles

    def _origin(self, now: Counters, team: Team) -> tuple[Affine, Affine, Affine]:
        """Of a team's rows in a window."""
        plan, (b, t) = self.plan, now.names
        first = (now.segment.first * plan.teams + team[1]) * plan.height
        return affine(team[0], **{b: plan.squads}), affine(first, **{t: plan.teams * plan.height}), Affine()

    def _window(self, name: str, layout: Layout) -> str:
        self.phase.windows[name] = layout
        return name

    def _buffer(
        self,
        name: str,
        held: Precision,
        shape: tuple[int, int],
        slots: tuple[int, int],
        banking: tuple[int, int] = (1, 1),
    ) -> Buffer:
        units = tuple(self.phase.unit(f"{name}.{number}", "pmu") for number in range(slots[1]))
        return self.phase.buffer(Buffer(name, held, (1, *shape), slots[0], units, banking))

    def _link_buffer(self, link: StepLink, team: Team) -> Buffer:
        plan, name = self.plan, f"{self._names[link]}.{team[0]}.{team[1]}"
        shape = (1, self.steps.held[link]) if link in self.steps.held else (plan.height, plan.stored_columns(link))
        m, _, k = plan.multipliers[link.user].lanes if isinstance(link.user, RowProduct) else (1, 1, 1)
        return self._buffer(name, link.precision, shape, plan.slots(link), (m, k))

    def _rows(self, buffer: Buffer, now: Counters, columns: int, start: int = 0) -> Box:
        return Box(buffer.name, (Affine(), Affine(), Affine(start)), (1, self.plan.height, columns), now.tile)

    def _pcu(self, name: str, team: Team) -> int:
        unit = self.grid[team[0] * self.plan.teams + team[1], self._places[team]] = self.phase.unit(name, "pcu")
        self._places[team] += 1
        return unit

    def _end(self, layout: Layout, name: str, writing: bool = False) -> MemoryEnd:
        return self._homes.end(self._tensors[layout.tensor], name, writing)

    def _loader(
        self, layout: Layout, buffers: list[Buffer], boxes: Callable[[Counters], tuple[Box, list[Box]]], axis: int
    ) -> None:
        """A stage that fetches one box. Each buffer keeps the next share of it along `axis`, and the one after the
        last share starts again."""
        name = f"load {buffers[0].name}"
        end = self._end(layout, name)
        root, pins = self.phase.fill(name, end.units[-1], buffers)
        units = [*end.units, *(unit for buffer in buffers for unit in buffer.units)]
        stage = self.phase.stage(name, self.phase.units[root.unit].kind, 0, units)

        def work(now: Counters) -> list[Op]:
            source, shares = boxes(now)
            offsets = (
                tuple(at * box.extent[axis] % source.extent[axis] * (own == axis) for own in range(3))
                for at, box in enumerate(shares)
            )
            writes = tuple(map(Access, shares, pins, offsets))
            return [Move((end.access(source, root),), writes, self.steps.target.move_lanes(buffers[0].precision))]

        self._work[stage] = work
        self._handovers.append(_Handover(stage, root.unit, buffers))

    def _load_rows(self, link: StepLink) -> None:
        plan = self.plan
        assert link.term.layout
        window, share = self._window(self._names[link], link.term.layout), ceil_div(plan.teams, plan.loaders[link])
        together = plan.squads if plan.is_shared(link) else 1
        for squad, first in product(range(0, plan.squads, together), range(0, plan.teams, share)):
            teams = range(first, min(first + share, plan.teams))
            buffers = [self._buffers[link, team] for team in product(range(squad, squad + together), teams)]

            def boxes(now: Counters, team: Team = (squad, first), own: list[Buffer] = buffers) -> tuple[Box, list[Box]]:
                columns = plan.columns(link, now.segment)
                source = Box(window, self._origin(now, team), (1, len(own) // together * plan.height, columns))
                return source, [self._rows(buffer, now, columns) for buffer in own]

            self._loader(link.term.layout, buffers, boxes, 1)

    def _feeds(self, step: RowProduct, squad: int) -> list[Buffer]:
        """A buffer for each stream of the second factor, which stays for a whole batch."""
        plan, own = self.plan, self.plan.multipliers[step]
        window = self._window(f"factor{self.phase.region}", step.b)
        shape, slots = (step.depth, own.block(step.width)), plan.feed_slots(step)
        feeds = [
            self._buffer(f"{window}.{squad}.{stream}", plan.precision(step.b), shape, slots, own.lanes[:0:-1])
            for stream in range(own.feeds)
        ]
        self._per_batch.update(feed.name for feed in feeds)
        share = ceil_div(len(feeds), plan.loaders[step])
        for first in range(0, len(feeds), share):

            def boxes(now: Counters, first: int = first) -> tuple[Box, list[Box]]:
                shares = [self._feed_box(step, feed, now) for feed in feeds[first : first + share]]
                _, depth, block = shares[0].extent
                origin = self._origin(now, (squad, 0))[0], Affine(), Affine(first * block)
                return Box(window, origin, (1, depth, len(shares) * block)), shares

            self._loader(step.b, feeds[first : first + share], boxes, 2)
        return feeds

    def _feed_box(self, step: RowProduct, feed: Buffer, now: Counters) -> Box:
        block = self.plan.multipliers[step].block(self.plan.width(step, now.segment))
        return Box(feed.name, (Affine(),) * 3, (1, self.plan.depth(step, now.segment), block), now.batch)

    def _multiply(self, step: RowProduct, squad: int, level: int) -> None:
        plan, phase, own = self.plan, self.phase, self.plan.multipliers[step]
        name, (link,) = f"multiply{phase.region}.{squad}", self.steps.inputs(step)
        teams, feeds = [(squad, team) for team in range(plan.teams)], self._feeds(step, squad)
        pcus = [[self._pcu(f"{name}.{team[1]}.{at}", team) for at in range(own.pcus)] for team in teams]
        rows = [self._buffers[link, team] for team in teams]
        stage = phase.stage(name, "pcu", level, chain(*pcus))
        a_roots = [phase.net(each.name, each.units[-1], units).root for each, units in zip(rows, pcus, strict=True)]
        b_roots = [
            phase.net(feed.name, feed.units[-1], [units[at // own.streams] for units in pcus]).root
            for at, feed in enumerate(feeds)
        ]
        drains = [
            each for team, units in zip(teams, pcus, strict=True) for each in self._drains(step, team, units, stage)
        ]
        multipliers = tuple(Multiplier(unit, (0,), tuple(range(1, 1 + own.streams))) for unit in chain(*pcus))

        def work(now: Counters) -> list[Op]:
            depth, block = plan.depth(step, now.segment), own.columns(plan.width(step, now.segment))
            reads = [Access(self._rows(each, now, depth), pin) for each, pin in zip(rows, a_roots, strict=True)]
            reads += [Access(self._feed_box(step, each, now), pin) for each, pin in zip(feeds, b_roots, strict=True)]
            writes = tuple(Access(self._rows(buffer, now, block, at * block), pin) for buffer, at, pin in drains)
            return [Product(tuple(reads), multipliers, writes, self._dataflow(step), own.lanes, step.accumulator)]

        self._work[stage] = work
        self._readers |= dict.fromkeys((buffer.name for buffer in (*rows, *feeds)), stage)
        phase.program(stage, (), [unit for each in (*rows, *feeds, *(x[0] for x in drains)) for unit in each.units])

    def _drains(self, step: RowProduct, team: Team, pcus: list[int], stage: int) -> Iterator[tuple[Buffer, int, Pin]]:
        """Where a team's multipliers write: each buffer, a block's place in it, and its input."""
        plan, own = self.plan, self.plan.multipliers[step]
        outputs = [self._buffers[link, team] for link in self.steps.outputs(step)]
        gather, groups = len(pcus), [outputs]
        if collectors := plan.collectors(step):
            gather, name = ceil_div(len(pcus), collectors), f"sums{self.phase.region}.{team[0]}.{team[1]}"
            shape, slots = (plan.height, gather * own.columns(step.width)), plan.collector_slots(step)
            groups = [
                [self._buffer(f"{name}.{at}", plan.sums(step), shape, slots)] for at in range(0, len(pcus), gather)
            ]
            self._funnel(step, [buffer for (buffer,) in groups], gather, outputs)
        self._handovers += [_Handover(stage, buffer.units[-1], [buffer]) for buffer in chain(*groups)]
        for at, unit in enumerate(pcus):
            buffers = groups[at // gather]
            pins = self.phase.fill(self.phase.units[unit].name, unit, buffers)[1]
            yield from ((buffer, at % gather, pin) for buffer, pin in zip(buffers, pins, strict=True))

    def _funnel(self, step: RowProduct, collectors: list[Buffer], gather: int, outputs: list[Buffer]) -> None:
        """Copies each collector in turn to its columns of the buffers that take the product."""
        plan, own = self.plan, self.plan.multipliers[step]
        units = [unit for buffer in (*collectors, *outputs) for unit in buffer.units]
        stage = self.phase.stage(f"funnel {collectors[0].name}", "pmu", 2 * step.level + 1, units)
        nets = [self.phase.fill(f"funnel {each.name}", each.units[-1], outputs) for each in collectors]
        lanes = self.steps.target.move_lanes(plan.sums(step))

        def work(now: Counters) -> list[Op]:
            block, moves = own.columns(plan.width(step, now.segment)), list[Op]()
            for at, (collector, (root, pins)) in enumerate(zip(collectors, nets, strict=True)):
                columns = min(gather, own.pcus - at * gather) * block
                writes = tuple(
                    map(Access, (self._rows(each, now, columns, at * gather * block) for each in outputs), pins)
                )
                moves.append(Move((Access(self._rows(collector, now, columns), root),), writes, lanes))
            return moves

        self._work[stage] = work
        self._readers |= dict.fromkeys((each.name for each in collectors), stage)
        self._handovers += [_Handover(stage, collectors[0].units[-1], [buffer]) for buffer in outputs]

    def _sweep(self, sweep: RowSweep, team: Team, level: int) -> None:
        plan, phase, cells = self.plan, self.phase, self.steps.chains[sweep]
        name = f"sweep{phase.region}.{team[0]}.{team[1]}"
        inputs, outputs = (
            {x: self._buffers[x, team] for x in side(sweep)} for side in (self.steps.inputs, self.steps.outputs)
        )
        pcus = [self._pcu(f"{name} cells{number}", team) for number in range(len(cells.runs))]
        ends = [self._end(layout, f"{name} {layout.tensor}", True) for layout in sweep.stores]
        sinks = [end.units for end in ends]
        sources = {link.term: buffer.units[-1] for link, buffer in inputs.items()}
        wired = cells.wire(phase, name, pcus, sources, [*(each.units for each in outputs.values()), *sinks])
        units = [*pcus, *chain(*sinks), *chain(*(each.units for each in (*inputs.values(), *outputs.values())))]
        stage = phase.stage(name, phase.units[units[0]].kind, level, units)
        windows = [
            self._window(f"{RESULT_PREFIX}{phase.region}.{at}", layout) for at, layout in enumerate(sweep.stores)
        ]

        def work(now: Counters) -> list[Op]:
            origin, extent = self._origin(now, team), (1, plan.height, plan.width(sweep, now.segment))
            reads = [
                self._held[link].read(buffer, Box(self._names[link], origin, extent), wired.reads[link.term])
                if link in self._held
                else Access(self._rows(buffer, now, plan.columns(link, now.segment)), wired.reads[link.term])
                for link, buffer in inputs.items()
            ]
            boxes = [self._rows(buffer, now, plan.columns(link, now.segment)) for link, buffer in outputs.items()]
            stores = zip(ends, windows, wired.writes[len(boxes) :], strict=True)
            stored = (end.access(Box(window, origin, extent), pin) for end, window, pin in stores)
            writes = (*map(Access, boxes, wired.writes), *stored)
            return [Move(tuple(reads), writes, self.steps.sweep_lanes[sweep], wired.at(origin))]

        self._work[stage] = work
        for link, buffer in inputs.items():
            if link in self._held:
                self._held[link].readers.append(CopyReader(stage, buffer))
            else:
                self._readers[buffer.name] = stage
        source = pcus[-1] if pcus else next(iter(sources.values()))
        self._handovers += [_Handover(stage, source, [buffer]) for buffer in outputs.values()]

    def _program(self) -> None:
        """Puts each stage's work between its waits and its signals, in the loops of every segment."""
        phase = self.phase
        first: dict[int, list[Op]] = defaultdict(list)
        waits: dict[tuple[int, bool], list[Op]] = defaultdict(list)
        signals: dict[tuple[int, bool], list[Op]] = defaultdict(list)
        for link, held in self._held.items():
            phase.region = self.steps.steps.index(link.user)
            self._window(self._names[link], held.layout)
            channel = held.finish(
                self._end(held.layout, f"fill {self._names[link]}"), self.steps.target.move_lanes(link.precision), 0
            )
            for stage, _ in held.readers:
                first[stage].append(Wait(channel, "token"))
        for writer, source, buffers in self._handovers:
            names, sinks = [buffer.name for buffer in buffers], [buffer.units[-1] for buffer in buffers]
            readers, kept = list(dict.fromkeys(self._readers[name] for name in names)), names[0] in self._per_batch
            channel = phase.channel(names[0], writer, readers, names, source, sinks)
            waits[writer, kept].append(Wait(channel, "credit"))
            signals[writer, kept].append(Signal(channel, "token"))
            for reader in readers:
                waits[reader, kept].append(Wait(channel, "token"))
                signals[reader, kept].append(Signal(channel, "credit"))
        for stage, work in self._work.items():
            for now in self._counters:
                (b, t), body = now.names, work(now)
                if waits[stage, False]:
                    body = [Loop(t, now.segment.tiles, (*waits[stage, False], *body, *signals[stage, False]))]
                first[stage].append(Loop(b, self.plan.batches, (*waits[stage, True], *body, *signals[stage, True])))
            phase.program(stage, first[stage])

    def _dataflow(self, step: RowProduct) -> Dataflow:
        own = self.plan.multipliers[step]
        return Dataflow.Reduction if own.lanes[0] * own.lanes[1] * own.streams == 1 else Dataflow.OutputStationary

    def _schedule(self, step: RowProduct) -> GemmSchedule:
        plan, own, (link,) = self.plan, self.plan.multipliers[step], self.steps.inputs(step)
        return GemmSchedule(
            self._dataflow(step),
            *own.lanes,
            a_streams=1,
            b_streams=own.streams,
            rows=len(self._teams),
            cols=own.pcus,
            groups=1,
            block_m=plan.height,
            block_n=own.block(step.width),
            chunk=step.depth,
            skip=0,
            spills=False,
            outer_b=True,
            keeps=True,
            panel=1,
            a_depth=plan.slots(link)[0],
            b_depth=plan.feed_slots(step)[0],
            c_depth=plan.slots(self.steps.outputs(step)[0])[0],
            a_share=ceil_div(plan.teams, plan.loaders.get(link, plan.teams)),
            b_share=ceil_div(own.feeds, plan.loaders[step]),
            gather_rows=1,
            gather_cols=ceil_div(own.pcus, plan.collectors(step) or 1),
            funnels=int(plan.collectors(step) > 0),
            move_lanes=self.steps.target.move_lanes(plan.sums(step)),
        )
