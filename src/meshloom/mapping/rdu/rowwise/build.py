"""Builds the phase that a plan describes. Each step is a region, and each team has its own buffers between them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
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
from meshloom.mapping.rdu.rowwise.home_streams import StreamName, home_streams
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


_Fetch = tuple[Box, dict[str, tuple[Box, tuple[int, int, int]]]]
"""A box that is loaded, and for each buffer that keeps a share of it: where, and from which offset."""
_ONCE, _EACH_BATCH, _EACH_TILE, _EACH_SLIVER = range(4)


class RowBuilder:
    """`grid` has each compute unit by its team and its place in it."""

    def __init__(self, plan: RowPlan, options: Options) -> None:
        self.plan, self.steps, self.phase = plan, plan.steps, PhaseBuilder(plan.steps.group.name)
        self.grid: dict[tuple[int, ...], int] = {}
        self._teams = list(product(range(plan.squads), range(plan.teams)))
        self._counters = list(self._numbered())
        self._names = {link: f"{'rows' if link.maker else 'in'}{at}" for at, link in enumerate(self.steps.links)}
        self._rates: dict[str, int] = defaultdict(lambda: _EACH_TILE)
        """How often each buffer is filled."""
        self._sharers = {link: group for group in plan.sharing for link in group}
        self._buffers: dict[tuple[StepLink, Team], Buffer] = {}
        for link, team in product(self._names, self._teams):
            self._buffers[link, team] = self._link_buffer(link, team)
        self._readers: dict[str, int] = {}
        self._handovers: list[_Handover] = []
        self._work: dict[int, Callable[[Counters], list[Op]]] = {}
        self._held: dict[StepLink, HeldOperand] = {}
        self._places: dict[Team, int] = defaultdict(int)
        self._homes = Homes(self.phase, plan.steps.target, options, plan.steps.target.chain_stride)
        self._tensors = {
            name: replace(tensor, tier="sram") if name in self.steps.homes else tensor
            for name, tensor in self.steps.tensors.items()
        }
        self._streams = home_streams(plan)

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
        first = now.segment.first * plan.teams * plan.height + team[1] * plan.pitch
        step = plan.height * (1 if plan.has_stretches else plan.teams)
        return affine(team[0] * plan.batches, **{b: 1}), affine(first, **{t: step}), Affine()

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
        (depth, units), rows = plan.slots(link), plan.pitch if link in plan.kept else plan.height
        if link.joins_sweeps and plan.slivers > 1:
            depth, rows, self._rates[name] = depth * plan.slivers, rows // plan.slivers, _EACH_SLIVER
        shape = (1, self.steps.held[link]) if link in self.steps.held else (rows, plan.stored_columns(link))
        m, _, k = plan.multipliers[link.user].lanes if isinstance(link.user, RowProduct) else (1, 1, 1)
        if (first := self._sharers.get(link, [link])[0]) != link:
            shared = self._buffers[first, team].units
            return self.phase.buffer(Buffer(name, link.precision, (1, *shape), depth, shared, (m, k)))
        return self._buffer(name, link.precision, shape, (depth, units), (m, k))

    def _rows(self, buffer: Buffer, now: Counters, columns: int, start: int = 0, sliver: range | None = None) -> Box:
        """The present block, or a `sliver` of its rows."""
        rows, rate = sliver or range(self.plan.height), self._rates[buffer.name]
        top, slot = Affine(rows.start), now.tile
        if rate == _ONCE:
            top, slot = affine(rows.start, **{now.names[1]: self.plan.height}), Affine()
        elif rate == _EACH_SLIVER:
            steps = {counter: step * self.plan.slivers for counter, step in now.tile.terms}
            top, slot = Affine(), affine(rows.start // len(rows), **steps)
        return Box(buffer.name, (Affine(), top, Affine(start)), (1, len(rows), columns), slot)

    def _pcu(self, name: str, team: Team) -> int:
        band, side = divmod(team[0], self.plan.abreast)
        place = band * self.plan.teams + team[1], side * self.plan.team_pcus + self._places[team]
        unit = self.grid[place] = self.phase.unit(name, "pcu")
        self._places[team] += 1
        return unit

    def _end(self, layout: Layout, name: str, stream: StreamName) -> MemoryEnd:
        tensor, streams = self._tensors[layout.tensor], self._streams
        if stream in streams.reads:
            return self._homes.through(tensor, streams.chain(stream), streams.ends[stream])
        if stream in streams.writes:
            return self._homes.through(tensor, streams.writes[stream].units)
        return MemoryEnd((self.phase.unit(name, "ag"),))

    def _loader(
        self, stream: StreamName, buffers: list[Buffer], fetches: Callable[[Counters], list[_Fetch]], alone: bool = True
    ) -> None:
        """A stage whose one net reaches all the buffers. Unless it fills them `alone`, it takes turns at them."""
        assert not isinstance(stream.of, Layout)
        name = f"load {buffers[0].name}" + f" from {stream.start}" * (not alone)
        end = self._end(self.steps.layout_of(stream.of), name, stream)
        root, pins = self.phase.fill(name, end.units[-1], buffers)
        inputs = {each.name: (pin, () if alone else each.units) for each, pin in zip(buffers, pins, strict=True)}
        units = [*end.units, *(unit for buffer in buffers for unit in buffer.units)]
        stage = self.phase.stage(name, self.phase.units[root.unit].kind, 0, units)
        lanes = self.steps.target.move_lanes(buffers[0].precision)

        def move(source: Box, shares: dict[str, tuple[Box, tuple[int, int, int]]]) -> Op:
            writes = (Access(box, inputs[x][0], offset, units=inputs[x][1]) for x, (box, offset) in shares.items())
            return Move((end.access(source, root),), tuple(writes), lanes)

        self._work[stage] = lambda now: [move(*each) for each in fetches(now)]
        self._handovers.append(_Handover(stage, root.unit, buffers))

    def _load_rows(self, link: StepLink) -> None:
        plan, share = self.plan, self.plan.share(link)
        self._window(self._names[link], self.steps.layout_of(link))
        together = plan.squads if plan.is_shared(link) else 1
        for squad, first in product(range(0, plan.squads, together), range(0, plan.teams, share)):
            squads, teams = range(squad, squad + together), range(first, min(first + share, plan.teams))
            buffers = [self._buffers[link, team] for team in product(squads, teams)]
            self._rates |= {buffer.name: _ONCE for buffer in buffers if link in plan.kept}
            self._loader(StreamName(link, squad, first), buffers, partial(self._row_fetches, link, squads, teams))

    def _row_fetches(self, link: StepLink, squads: range, teams: range, now: Counters) -> list[_Fetch]:
        """One for all the teams, if their rows lie together."""
        plan, once = self.plan, link in self.plan.kept
        columns, rows = plan.columns(link, now.segment), plan.pitch if once else plan.height
        fetches = []
        for own in [teams] if rows == plan.pitch else [range(team, team + 1) for team in teams]:
            origin = self._origin(now, (squads[0], own[0]))
            shares = {}
            for team in product(squads, own):
                buffer = self._buffers[link, team]
                box = (
                    Box(buffer.name, (Affine(),) * 3, (1, rows, columns)) if once else self._rows(buffer, now, columns)
                )
                shares[buffer.name] = box, (0, (team[1] - own[0]) * rows, 0)
            origin = (Affine(origin[0].const), Affine(origin[1].const), Affine()) if once else origin
            fetches.append((Box(self._names[link], origin, (1, len(own) * rows, columns)), shares))
        return fetches

    def _feeds(self, step: RowProduct, squad: int) -> list[Buffer]:
        """A buffer for each stream of the second factor, which stays for a whole batch."""
        plan, own = self.plan, self.plan.multipliers[step]
        window = self._window(f"factor{self.phase.region}", step.b)
        shape, slots = (step.depth, own.block(step.width)), plan.feed_slots(step)
        feeds = [
            self._buffer(f"{window}.{squad}.{stream}", plan.precision(step.b), shape, slots, own.lanes[:0:-1])
            for stream in range(own.feeds)
        ]
        self._rates |= {feed.name: _EACH_BATCH for feed in feeds}
        in_depth, share = plan.is_cut_in_depth(step), plan.share(step)

        def fetches(first: int, filled: list[Buffer], now: Counters) -> list[_Fetch]:
            boxes = [self._feed_box(step, feed, now) for feed in filled]
            _, depth, block = boxes[0].extent
            top, left, depth = (first, 0, min(share, depth - first)) if in_depth else (0, first * block, depth)
            shares = {
                box.memory: (
                    replace(box, origin=(Affine(), Affine(top), Affine()), extent=(1, depth, block)),
                    (0, 0, at * block),
                )
                for at, box in enumerate(boxes)
            }
            origin = self._origin(now, (squad, 0))[0], Affine(top), Affine(left)
            return [(Box(window, origin, (1, depth, len(filled) * block)), shares)]

        for first in range(0, plan.parts(step), share):
            filled, alone = feeds if in_depth else feeds[first : first + share], not in_depth or plan.loaders[step] == 1
            self._loader(StreamName(step, squad, first), filled, partial(fetches, first, filled), alone)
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
        ends = [self._end(layout, f"{name} {layout.tensor}", StreamName(layout, *team)) for layout in sweep.stores]
        sinks = [end.units for end in ends]
        sources = {link.term: buffer.units[-1] for link, buffer in inputs.items()}
        wired = cells.wire(phase, name, pcus, sources, [*(each.units for each in outputs.values()), *sinks])
        units = [*pcus, *chain(*sinks), *chain(*(each.units for each in (*inputs.values(), *outputs.values())))]
        stage = phase.stage(name, phase.units[units[0]].kind, level, units)
        windows = [
            self._window(f"{RESULT_PREFIX}{phase.region}.{at}", layout) for at, layout in enumerate(sweep.stores)
        ]

        def move(now: Counters, sliver: range) -> Op:
            batch, top, left = self._origin(now, team)
            origin, extent = (batch, top.shifted(sliver.start), left), (1, len(sliver), plan.width(sweep, now.segment))

            def box(link: StepLink) -> Box:
                return self._rows(self._buffers[link, team], now, plan.columns(link, now.segment), 0, sliver)

            reads = [
                self._held[link].read(buffer, Box(self._names[link], origin, extent), wired.reads[link.term])
                if link in self._held
                else Access(box(link), wired.reads[link.term])
                for link, buffer in inputs.items()
            ]
            stores = zip(ends, windows, wired.writes[len(outputs) :], strict=True)
            stored = (end.access(Box(window, origin, extent), pin) for end, window, pin in stores)
            writes = (*map(Access, map(box, outputs), wired.writes), *stored)
            return Move(tuple(reads), writes, self.steps.sweep_lanes[sweep], wired.at(origin))

        rows = plan.height // max(plan.slivers_of(sweep))
        self._work[stage] = lambda now: [move(now, range(top, top + rows)) for top in range(0, plan.height, rows)]
        for link, buffer in inputs.items():
            if link in self._held:
                self._held[link].readers.append(CopyReader(stage, buffer))
            else:
                self._readers[buffer.name] = stage
        source = pcus[-1] if pcus else next(iter(sources.values()))
        self._handovers += [_Handover(stage, source, [buffer]) for buffer in outputs.values()]

    def _program(self) -> None:
        """Puts each stage's work between its waits and its signals, in the loops of every segment."""
        plan, phase = self.plan, self.phase
        waits: dict[tuple[int, int], list[Op]] = defaultdict(list)
        signals: dict[tuple[int, int], list[Op]] = defaultdict(list)
        for link, held in self._held.items():
            phase.region = self.steps.steps.index(link.user)
            self._window(self._names[link], held.layout)
            source = self._end(held.layout, f"fill {self._names[link]}", StreamName(link))
            channel = held.finish(source, plan.fill_lanes(link), 0)
            for stage, _ in held.readers:
                waits[stage, _ONCE].append(Wait(channel, "token"))
        rates: dict[int, int] = {}
        for writer, unit, buffers in self._handovers:
            names, sinks = [buffer.name for buffer in buffers], [buffer.units[-1] for buffer in buffers]
            readers = list(dict.fromkeys(self._readers[name] for name in names))
            channel = phase.channel(names[0], writer, readers, names, unit, sinks)
            rate = self._rates[names[0]]
            rates[writer] = min(rate, _EACH_TILE)
            waits[writer, rate].append(Wait(channel, "credit"))
            signals[writer, rate].append(Signal(channel, "token"))
            for reader in readers:
                waits[reader, rate].append(Wait(channel, "token"))
                signals[reader, rate] += [Signal(channel, "credit")] * (rate != _ONCE)

        def between(stage: int, rate: int, body: list[Op]) -> tuple[Op, ...]:
            return *waits[stage, rate], *body, *signals[stage, rate]

        for stage, work in self._work.items():
            rate, program = rates.get(stage, _EACH_TILE), list[Op]()
            for now in self._counters:
                (b, t), body = now.names, [each for op in work(now) for each in between(stage, _EACH_SLIVER, [op])]
                if rate == _EACH_TILE:
                    body = [Loop(t, now.segment.tiles, between(stage, _EACH_TILE, body))]
                program += body if rate == _ONCE else [Loop(b, self.plan.batches, between(stage, _EACH_BATCH, body))]
            phase.program(stage, between(stage, _ONCE, program))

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
            b_share=own.feeds if plan.is_cut_in_depth(step) else plan.share(step),
            gather_rows=1,
            gather_cols=ceil_div(own.pcus, plan.collectors(step) or 1),
            funnels=int(plan.collectors(step) > 0),
            move_lanes=self.steps.target.move_lanes(plan.sums(step)),
        )
