"""The model's account of a placed phase whose regions hand blocks of rows on to one another."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, cached_property, partial
from math import ceil, prod
from typing import NamedTuple

from meshloom.cost.banks import BankUser, holdings, in_turns, passing
from meshloom.cost.estimate import Estimate, Limit, StageRow, stage_row
from meshloom.cost.graph_bound import lower_bound
from meshloom.cost.links import chain_latency, move_latency, net_latency
from meshloom.cost.regions import (
    RegionTime,
    block_cycles,
    crowding,
    fetched_by,
    makespan,
    multiplier_stages,
    sweep_cycles,
    through_buffer,
)
from meshloom.cost.traffic import box_bursts, origins
from meshloom.design.access import Access, Pin
from meshloom.design.blocks import Move, Product, RowFold
from meshloom.design.design import Design, Stage
from meshloom.design.program import Loop, Op, Signal
from meshloom.design.roles import RESULT_PREFIX
from meshloom.design.wiring import wiring_of
from meshloom.ir.addresses import stretch_of
from meshloom.ir.graph import Graph
from meshloom.ir.rounding import ceil_div
from meshloom.target.rdu import Rdu

FIRST_LEVEL = 2
"""That of the stages which take what is loaded."""


class _StageWork(NamedTuple):
    """One stage: for each run of its loops, how many blocks it has and the cycles of one. `dram` is the DRAM's time
    for the first block and for all, and `dram_by_run` for each run."""

    counts: list[int]
    cycles: list[float]
    latency: int
    dram: tuple[float, float]
    dram_bytes: int
    dram_by_run: list[float]

    @property
    def total(self) -> float:
        return sum(count * cycles for count, cycles in zip(self.counts, self.cycles, strict=True))


class _RowwiseModel:
    def __init__(self, design: Design, target: Rdu) -> None:
        (self.phase,), self.target = design.phases, target
        self.wiring = wiring_of(self.phase, target.graph)
        self.tensors = design.tensors_by_name
        self.buffers = {buffer.name: buffer for buffer in self.phase.buffers}
        self._reach = {name: chain_latency(target, len(x.units)) for name, x in self.buffers.items()}
        for name, layout in self.phase.windows.items():
            dram, writing = target.drams.get(self.tensors[layout.tensor].tier), name.startswith(RESULT_PREFIX)
            if dram:
                self._reach[name] = dram.write_latency if writing else dram.read_latency
            else:
                self._reach[name] = 1 if writing else self._reach[layout.tensor]
        self.work = [self._work(stage) for stage in self.phase.stages]
        self._first_in_turn: dict[int, float] = {}
        self._take_turns()
        self.dram_cycles = sum(each.dram[1] for each in self.work)
        self._loads = [each for each, stage in zip(self.work, self.phase.stages, strict=True) if not stage.level]
        fills = (each for each in self.phase.channels if not self.phase.stages[each.writer].level)
        self._credited = [(self.work[each.writer], each.credits) for each in fills]
        eager = ((min(x.dram[1], x.dram[0] * n), x.dram[1] / x.total) for x, n in self._credited if x.dram_bytes)
        self._in_a_crowd = cache(partial(fetched_by, streams=Counter((round(a, 1), round(b, 4)) for a, b in eager)))
        """Beside what the loads fetch before they need a credit."""
        self._tiles = max(sum(each.counts) for each in self.work)
        self.regions = list(self._regions())
        self.cycles = target.timing.startup_cycles + max(
            makespan(self.regions), self.dram_cycles + target.dram.write_latency
        )

    def _take_turns(self) -> None:
        """Slows the stages that meet in memory units to the pace of the busiest of those."""
        credits, users = {each.writer: each.credits for each in self.phase.channels}, dict[int, BankUser]()
        for number, (stage, work) in enumerate(zip(self.phase.stages, self.work, strict=True)):
            shares = defaultdict[Hashable, float](float)
            for loops, ops in _bodies(stage.program, {}):
                for op in (op for op in ops if isinstance(op, Move)):
                    for access in (access for access in (*op.reads, *op.writes) if access.units):
                        for unit, vectors in self._vectors(access, loops, access in op.writes):
                            shares[unit] += vectors / work.total
            if shares:
                users[number] = BankUser(shares, work.cycles[0], work.total, credits.get(number, 1))
        for number, (first, total) in zip(users, in_turns(list(users.values())), strict=True):
            work, self._first_in_turn[number] = self.work[number], first
            self.work[number] = work._replace(cycles=[each * total / work.total for each in work.cycles])

    def _vectors(self, access: Access, loops: dict[str, int], writing: bool) -> Iterator[tuple[Hashable, float]]:
        """Those that pass each of its units. A stream's words are taken to lie evenly in its stretch of a home."""
        layout = self.phase.windows.get(access.box.memory)
        buffer = self.buffers[layout.tensor if layout else access.box.memory]
        words = self.target.bank_words(buffer.precision)
        if not layout:
            yield (access.pin.unit, True), prod(loops.values()) * prod(access.box.extent) / words
            return
        starts = zip(origins(access.box, loops), access.box.extent, strict=True)
        indexes, size = [range(each.min(), each.max() + n) for each, n in starts], self.tensors[layout.tensor].size
        places = holdings(stretch_of(layout, size, indexes) or range(1), size, len(buffer.units))
        shares, units = {buffer.units[at]: share for at, share in places.items()}, sorted(access.units)
        bursts = box_bursts(layout, access.box, loops, words)
        held = [bursts * shares.get(unit, 0) for unit in units]
        moved = held if writing else passing(held, units.index(access.pin.unit), self.target.chain_stride)
        yield from (((unit, writing), vectors) for unit, vectors in zip(units, moved, strict=True))

    def _reach_of(self, access: Access, writing: bool) -> int:
        """The latency between a memory and the pin."""
        if writing and access.box.memory in self.buffers:
            return 1
        if access.units and not writing:
            before = sum(unit < access.pin.unit for unit in access.units)
            farthest = max(before, len(access.units) - 1 - before)
            return chain_latency(self.target, 1 + ceil_div(farthest, self.target.chain_stride))
        return self._reach[access.box.memory]

    def _work(self, stage: Stage) -> _StageWork:
        counts, cycles, latency, shared, size = [], [], 0, [], 0
        for loops, ops in _bodies(stage.program, {}):
            blocks, own, dram = prod(loops.values()), 0.0, 0.0
            for op in ops:
                busy = self._product(op) if isinstance(op, Product) else self._move(op)
                is_paced = stage.level > 0 or self._is_narrow(op)
                for access in (*op.reads, *op.writes) if isinstance(op, Move) else ():
                    if not (layout := self.phase.windows.get(access.box.memory)):
                        continue
                    tensor = self.tensors[layout.tensor]
                    bursts = box_bursts(
                        layout, access.box, loops, self.target.burst_words(tensor.tier, tensor.precision)
                    )
                    if tensor.tier == "sram":
                        busy = max(busy * is_paced, bursts / blocks, 1)
                    else:
                        moved = bursts * self.target.drams[tensor.tier].burst_bytes
                        busy = max(busy * is_paced, moved / blocks / self.target.ag.bytes_per_cycle, 1)
                        dram += moved / self.target.bytes_per_cycle(tensor.tier, access in op.writes)
                        size += moved
                own += busy
            counts.append(blocks)
            cycles.append(own)
            shared.append(dram)
            latency = latency or self._latency(ops[-1])
        return _StageWork(counts, cycles, latency, (shared[0] / counts[0], sum(shared)), size, shared)

    def _is_narrow(self, op: Move | Product) -> bool:
        """Whether a load has fewer lanes than its memory would serve."""
        buffer = self.buffers.get(op.writes[0].box.memory)
        return bool(buffer and isinstance(op, Move) and op.lanes < self.target.move_lanes(buffer.precision))

    def _move(self, move: Move) -> float:
        _, rows, columns = max(read.sent.extent for read in move.reads)
        cells = move.through.cells if move.through else ()
        interval = self.target.longest_interval(cell.op for cell in cells)
        fold = max((self.target.latency(cell.op) for cell in cells if isinstance(cell, RowFold)), default=0)
        if fold:
            return sweep_cycles(rows, columns, move.lanes, interval, fold)
        return ceil_div(rows * columns, move.lanes) * interval

    def _product(self, product: Product) -> float:
        (_, height, _), (_, depth, block) = product.reads[0].box.extent, product.reads[-1].box.extent
        streams, vector = len(product.multipliers[0].b), self.target.lanes(product.accumulator)
        banks: Counter[int] = Counter()
        for write in product.writes:
            banks[write.pin.unit] += ceil_div(
                prod(write.box.extent), self.target.bank_words(self.buffers[write.box.memory].precision)
            )
        return max(block_cycles((height, block, depth), product.lanes, streams, vector), *banks.values())

    def _latency(self, op: Move | Product) -> int:
        if isinstance(op, Move):
            sides = (op.reads, False), (op.writes, True)
            reach = {each.box.memory: self._reach_of(each, writing) for side, writing in sides for each in side}
            return move_latency(op, self.wiring, self.target, reach)
        drivers = self.wiring.drivers["vector"]
        leaving = {read.pin: self._reach[read.box.memory] for read in op.reads}

        def through(write: Pin) -> int:
            unit, own = drivers[write].pin.unit, op.multipliers[0]
            inputs = (drivers[Pin(unit, port)] for port in (*own.a, *own.b))
            return (
                max(leaving[each.pin] + each.hops for each in inputs) + self.target.pcu.stages + drivers[write].hops + 1
            )

        return max(through(write.pin) for write in op.writes)

    def _regions(self) -> Iterator[RegionTime]:
        """A time for each stage but the loads, which hold up the stages that they feed."""
        phase, work, handover = self.phase, self.work, self.target.timing.handover_cycles
        onward, ready, fed, stalls = (defaultdict[int, float](float) for _ in range(4))
        paces = {number: [each.total] for number, each in enumerate(work) if phase.stages[number].level}
        tokens = Counter(channel for stage in phase.stages for channel in _tokens(stage.program))
        given, taken = defaultdict[int, int](lambda: 1), defaultdict[int, int](lambda: 1)
        for at, channel in enumerate(phase.channels):
            slivers = tokens[at] // len(work[channel.writer].counts)
            given[channel.writer] = max(given[channel.writer], slivers)
            writer, token = work[channel.writer], net_latency(self.wiring, channel.token) + handover
            onward[channel.writer] = max(onward[channel.writer], token)
            first, last = self._fetched(writer, channel.credits) if channel.writer not in paces else (0, 0)
            if first and (turn := self._first_in_turn.get(channel.writer)):
                first = max(first, turn) if writer.dram_bytes else turn
            for number in channel.readers:
                reader, taken[number] = work[number], max(taken[number], slivers)
                if first:
                    ready[number] = max(ready[number], first + writer.latency + token)
                    using = reader.cycles[-1] * reader.counts[-1] / writer.counts[-1]
                    done = max(last + reader.cycles[-1], self._soonest(writer) + using)
                    fed[number] = max(fed[number], done + writer.latency + token)
                if len(writer.counts) == len(reader.counts) and sum(writer.counts) > channel.credits:
                    round_trip = writer.latency + 2 * token + reader.latency
                    held = [t * n / own for t, n, own in zip(reader.cycles, reader.counts, writer.counts, strict=True)]
                    if channel.credits == 1:
                        loading = max(writer.total, sum(x.dram[1] for x in self._loads if x.counts == writer.counts))
                        stalls[number] = max(stalls[number], loading - first + (sum(writer.counts) - 1) * round_trip)
                    else:
                        depth = channel.credits // slivers
                        rounds = through_buffer(writer.cycles, held, writer.counts, round_trip, depth)
                        paces[number].append(rounds + depth * held[-1])
        storing = defaultdict[int, float](float)
        for number in paces:
            storing[phase.stages[number].level] += work[number].dram[1]
        top = min(phase.stages[number].level for number in paces)
        slowed = self._slowed(max(map(max, paces.values())))
        for number, own in paces.items():
            level, each = phase.stages[number].level, work[number]
            total = max(*own, each.total + stalls[number], slowed * (level == top), storing[level])
            first, last = each.cycles[0] / given[number], each.cycles[-1] / taken[number]
            yield RegionTime(level, first, total, last, each.latency + onward[number], ready[number], fed[number])

    def _fetched(self, load: _StageWork, credits: int) -> tuple[float, float]:
        """When a load's first block has left the DRAM, and its last. Streams share alike, and one that waits for
        credits ends with the rest."""
        if not load.dram_bytes:
            return load.cycles[0], load.total
        beside_first = (min(x.dram[1], x.dram[0] * min(n, load.cycles[0] / x.cycles[0])) for x, n in self._credited)
        first = max(load.cycles[0], sum(beside_first))
        waits = credits < sum(load.counts) == self._tiles
        beside = sum(min(each.dram[1], load.dram[1]) for each in self._loads) / sum(x.dram[1] for x in self._loads)
        first = max(first, self._in_a_crowd(load.dram[0], load.dram[1] / load.total))
        return first, max(load.total, self._loaded * (1 if waits else beside))

    def _soonest(self, load: _StageWork) -> float:
        """When a load could end, if it never waited for a credit."""
        return max(load.total, self._in_a_crowd(load.dram[1], load.dram[1] / load.total))

    @cached_property
    def _loaded(self) -> float:
        """When the DRAM has moved all but the results of the tiles that are still on their way. It is sooner if the
        loads have it to themselves for most of their time, before the first results come to take their share."""
        fetched = sum(each.dram[1] for each in self._loads)
        levels = {stage.level: each for each, stage in zip(self.work, self.phase.stages, strict=True)}
        way = sum(each.latency + each.cycles[-1] for each in levels.values()) - levels[max(levels)].latency
        behind = (self.dram_cycles - fetched) * min(1, max(1 / self._tiles, way / self.dram_cycles))
        streams, loads = (sum(bool(each.dram_bytes) for each in own) for own in (self.work, self._loads))
        alone = min(fetched, way - levels[max(levels)].cycles[-1])
        return min(self.dram_cycles - behind, alone + (fetched - alone) * streams / loads)

    def _slowed(self, busiest: float) -> float:
        """The steps' time where the DRAM holds them up for part of the run only: while second factors come in, or in
        the segments that have little to work out. It is 0 if there is no such part."""
        work = self.work
        fetched = (each for each in self._loads if each.dram_bytes and sum(each.counts) < self._tiles)
        kept = [(each.dram[1] - each.dram[0], each.total - each.cycles[0]) for each in fetched]
        lost = crowding(busiest, [x.dram[1] for x in work if sum(x.counts) == self._tiles and x.dram[1]], kept)
        if lost:
            # The steps go on with what the busiest stream brought while they waited for their first operands.
            steady = (x for x in self.phase.channels if sum(work[x.writer].counts) == self._tiles)
            channel = max(steady, key=lambda x: work[x.writer].dram[1] * (not self.phase.stages[x.writer].level))
            ahead = min(channel.credits, max(x.dram[0] for x in self._loads) / max(1, work[channel.writer].dram[0]))
            lost = max(0, lost - ahead * busiest / self._tiles)
        runs = [each for each in work if len(each.counts) == max(len(x.counts) for x in work) > 1]
        by_run = (
            max(
                sum(x.dram_by_run[run] - x.dram[0] * (not run) for x in runs),
                *(x.counts[run] * x.cycles[run] for x in runs),
            )
            for run in range(len(runs[0].counts) if runs else 0)
        )
        return max((busiest + lost) * bool(lost), sum(by_run))


def _tokens(program: tuple[Op, ...]) -> Iterator[int]:
    """The channel of each operation that gives a token. A block that is handed on in slivers has one for each."""
    for op in program:
        if isinstance(op, Loop):
            yield from _tokens(op.body)
        elif isinstance(op, Signal) and op.side == "token":
            yield op.channel


def _bodies(program: tuple[Op, ...], loops: dict[str, int]) -> Iterator[tuple[dict[str, int], list[Move | Product]]]:
    if ops := [op for op in program if isinstance(op, Move | Product)]:
        yield loops, ops
    for op in program:
        if isinstance(op, Loop):
            yield from _bodies(op.body, loops | {op.counter: op.count})


def estimate(design: Design) -> Estimate:
    target, graph = design.target, design.workload
    assert isinstance(target, Rdu) and isinstance(graph, Graph)
    model = _RowwiseModel(design, target)
    phase, cycles, work = model.phase, ceil(model.cycles), model.work
    firsts = [next(_bodies(stage.program, {}))[1][0] for stage in phase.stages]
    products = [op for op in firsts if isinstance(op, Product)]
    busiest = max((at for at, stage in enumerate(phase.stages) if stage.level), key=lambda at: work[at].total)
    iterations, dram_cycles = ceil(work[busiest].total), ceil(model.dram_cycles)
    fill = ceil(max(0, cycles - max(region.total for region in model.regions)))
    pcus = sum(unit.kind == "pcu" for unit in phase.units)
    fed = (op for op, stage in zip(firsts, phase.stages, strict=True) if stage.level == FIRST_LEVEL)
    working: Sequence[Move | Product] = products or [*fed]
    operand, copies = model.buffers[working[0].reads[0].box.memory].precision, sum(map(_instances, working))
    cells = sum(_cells(op, target.lanes(operand)) * _instances(op) for op in firsts)
    multiplied = sum(
        _macs(op) * prod(loops.values())
        for stage in phase.stages
        for loops, ops in _bodies(stage.program, {})
        for op in ops
    )
    limit, limited_by = _limit(model, busiest, isinstance(firsts[busiest], Product), pcus)
    return Estimate(
        precision=operand,
        par=copies,
        par_capacity=target.pcus - pcus + copies if products else target.pcus * copies // pcus,
        stages=tuple(_stage_rows(model, firsts, target.lanes(operand))),
        token_cycles=(tuple(cycles / sum(work[channel.writer].counts) for channel in phase.channels),),
        fu_share=cells / (pcus * target.pcu.stages),
        iterations=iterations,
        fill_cycles=fill,
        compute_cycles=fill + iterations - 1,
        operand_stall_cycles=max(0, cycles - fill - iterations),
        dram_bytes=sum(each.dram_bytes for each in work),
        dram_cycles=dram_cycles,
        modeled_cycles=cycles,
        lower_bound_cycles=lower_bound(graph, target, [each.name for each in design.tensors if each.tier == "sram"]),
        bound="dram" if dram_cycles > fill + iterations else "compute",
        limit=limit,
        limited_by=limited_by,
        macs=graph.macs,
        flops=2 * min(graph.macs, multiplied) * operand.is_float,
        peak_macs=target.peak_macs(operand) * max(1, graph.macs / (multiplied or graph.macs or 1)),
        details={"regions": len(phase.regions), "issued_macs": multiplied},
    )


def _macs(op: Move | Product) -> int:
    if isinstance(op, Move):
        return 0
    return len(op.multipliers) * len(op.multipliers[0].b) * op.reads[0].box.extent[1] * prod(op.reads[-1].box.extent)


def _instances(op: Move | Product) -> int:
    return len(op.multipliers) if isinstance(op, Product) else 1


def _cells(op: Move | Product, vector: int) -> int:
    if isinstance(op, Move):
        return len(op.through.cells) if op.through else 0
    return multiplier_stages(op.lanes, len(op.multipliers[0].b), vector)


def _stage_rows(model: _RowwiseModel, firsts: list[Move | Product], vector: int) -> Iterator[StageRow]:
    last = {stage.level: number for number, stage in enumerate(model.phase.stages)}
    for level, number in sorted(last.items()):
        stage, op = model.phase.stages[number], firsts[number]
        pcus = 1 if isinstance(op, Product) else len(op.through.units) if op.through else 0
        name = stage.name.split()[0].split(".")[0] if level else "load"
        latency = model.work[number].latency
        yield stage_row(name, stage.host, resource=1, memory=1, latency=latency, cells=_cells(op, vector), pcus=pcus)


def _limit(model: _RowwiseModel, busiest: int, multiplies: bool, pcus: int) -> tuple[Limit, str]:
    phase, busy = model.phase, model.work[busiest].total
    if max(busy, model.dram_cycles) < model.cycles / 2:
        return "latency", (
            f"Latency: a block of rows passes {len(phase.regions)} regions in turn, which takes most of so short a run."
        )
    if model.dram_cycles > busy:
        return "dram", f"DRAM bandwidth: {pcus} PCUs keep up with it."
    what = "a product" if multiplies else "a sweep along the rows"
    rate = (
        f"Compute: {pcus} of {model.target.pcus} PCUs in {len(phase.regions)} regions, of which {what} is the slowest"
    )
    if phase.narrowed:
        return "links", f"{rate}, because {phase.narrowed}."
    return "compute", f"{rate}."
