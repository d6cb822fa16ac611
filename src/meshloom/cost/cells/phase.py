"""The cycles of one phase of a function: the longest of the few paths that can bind a metapipeline."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, pairwise
from math import inf

from meshloom.cost.cells.nest import NestModel, Work
from meshloom.cost.cells.streams import PhaseOnChip, StreamCost, beside
from meshloom.design.blocks import Move
from meshloom.design.cells import Compute, LoopSchedule
from meshloom.design.design import Phase
from meshloom.design.program import Op, counted
from meshloom.design.wiring import Wiring
from meshloom.ir.tensor import Tensor
from meshloom.target.rdu import Rdu


@dataclass(frozen=True)
class DatapathCost:
    """A stage that computes. `dram` is the time that its own address generators take from all."""

    stage: int
    op: Compute
    work: Work
    dram: float

    @property
    def cycles(self) -> float:
        return max(self.work.busy, self.dram)


class PhaseModel:
    """`busiest` is the most cycles that any stage works, and `stalled` how long the last instance waits for operands.
    Without a `wiring`, distances are guessed."""

    def __init__(self, phase: Phase, target: Rdu, tensors: Mapping[str, Tensor], wiring: Wiring | None) -> None:
        assert isinstance(phase.schedule, LoopSchedule)
        self.phase, self.schedule, self.target, self.tensors = phase, phase.schedule, target, tensors
        self._setting = setting = PhaseOnChip(phase, target, tensors, wiring)
        moves: dict[int, list[tuple[Move, dict[str, int]]]] = {}
        self.paths: list[DatapathCost] = []
        for number, stage in enumerate(phase.stages):
            ops = list(_ops(stage.program, {}))
            op, counts = ops[-1]
            if isinstance(op, Compute):
                place = Fraction(len(self.paths) % self.schedule.par, self.schedule.par)
                work = NestModel(op, counts, place, phase, target, tensors).work
                dram = sum(setting.dram_cycles(array, size, writes) for (array, writes), size in work.bytes.items())
                self.paths.append(DatapathCost(number, op, work, dram))
            else:
                moves[number] = [(op, counts) for op, counts in ops if isinstance(op, Move)]
        self.streams = setting.streams(moves)
        self.instances, self.joins = self.paths[: self.schedule.par], self.paths[self.schedule.par :]
        direct = sum(size for path in self.paths for size in path.work.bytes.values())
        self.dram_bytes = round(direct) + sum(stream.bytes for stream in self.streams)
        self.dram_cycles = sum(each.dram for each in self.streams) + sum(each.dram for each in self.paths)
        self.busiest = max([*(each.work.busy for each in self.paths), *(each.cycles for each in self.streams)])
        self.slowest = max(self.instances, key=lambda path: path.cycles + path.op.latency)
        self.cycles = target.timing.startup_cycles + self._cycles()

    @property
    def compulsory_cycles(self) -> float:
        sides = (False, self.schedule.must_read), (True, self.schedule.must_write)
        return sum(
            self._setting.dram_cycles(array, count * self.tensors[array].precision.bytes, writes)
            for writes, side in sides
            for array, count in side.items()
        )

    @property
    def token_cycles(self) -> tuple[float, ...]:
        blocks = {stream.channel: stream.blocks for stream in self.streams}
        return tuple(self.cycles / blocks.get(number, 1) for number in range(len(self.phase.channels)))

    def consumers(self, load: StreamCost) -> int:
        """The instances whose buffers a load fills."""
        return sum(path.stage in self.phase.channels[load.channel].readers for path in self.instances)

    def _cycles(self) -> float:
        """The run ends with the instance that ends last. A join that waits for none runs beside them."""
        merge = max((path.cycles + path.op.latency - 1 for path in self.joins), default=0)
        awaited = any(path.stage in each.readers for path in self.joins for each in self._setting.channels[path.stage])
        shared = self._shared_cycles()
        by_stage = {stage: list(own) for stage, own in groupby(self.streams, lambda stream: stream.stage)}
        owns = [
            tuple(each for stage in self._neighbours(path.stage) for each in by_stage.get(stage, ()))
            for path in self.instances
        ]
        starts, earliest, distinct = {own: self._start(own) for own in set(owns)}, dict[object, float](), {}
        stored = [[port for each in own if each.writes for port in each.ports[0]] for own in owns]
        for own, ports in zip(owns, stored, strict=True):
            earliest |= {port: min(earliest.get(port, inf), starts[own]) for port in ports}
        for path, own, ports in zip(self.instances, owns, stored, strict=True):
            work, through = path.work, path.op.latency - 1 + self._setting.handover(path.stage)
            lag = min((starts[own] - earliest[port] for port in ports), default=0)
            key = own, through, lag, path.dram, work.busy, work.first_share, work.last_share, work.runs
            distinct[key] = path, own, through, starts[own], lag
        cycles, self.stalled = max(self._finish(*each, shared, merge * awaited) for each in distinct.values())
        return max(cycles, merge)

    def _start(self, own: tuple[StreamCost, ...]) -> float:
        """When an instance with these streams has its first tile."""
        loads, parts = [each for each in self.streams if not each.writes], _by_latency(own).items()
        times = (beside(late, loads, StreamCost.first_share, StreamCost.credited_share) + at for at, late in parts)
        return max(times, default=0)

    def _neighbours(self, stage: int) -> list[int]:
        """The stages that hand it blocks, or take its own."""
        ends = (each.readers if each.writer == stage else (each.writer,) for each in self._setting.channels[stage])
        return sorted({other for stages in ends for other in stages})

    def _finish(
        self,
        path: DatapathCost,
        own: tuple[StreamCost, ...],
        through: int,
        start: float,
        lag: float,
        shared: float,
        merge: float,
    ) -> tuple[float, float]:
        """When an instance's last result lands, and how long it has waited for operands by then. It has its `own`
        streams, and a value takes `through` cycles to pass it. Its `start` is `lag` cycles after that of another
        whose stores take turns with its own."""
        loads, stores = ([each for each in self.streams if each.writes == side] for side in (False, True))
        own_loads, own_stores = ([each for each in own if each.writes == side] for side in (False, True))
        direct = sum(each.dram for each in self.instances)
        computing = max(path.cycles, direct * path.work.busy / self.slowest.work.busy)
        tile, final = computing * path.work.first_share, computing * path.work.last_share

        by_latency = _by_latency(own)
        leave = max((stream.latency for stream in own_stores), default=0)
        tail = max(beside(own_stores, stores, StreamCost.last_share, StreamCost.last_share) + leave, merge)

        tiled = [stream for stream in own_loads if stream.blocks > 1]
        # The loads get ahead of the stores until the first result comes, as far as their credits go, and stay ahead.
        ahead = (start + tile + through) / max(sum(stream.dram for stream in loads), 1.0)
        ahead = min([1.0, ahead, *map(StreamCost.credited_share, tiled)])

        def early(stream: StreamCost) -> float:
            """What a stream has moved when the loads end."""
            return 1 - max(ahead, stream.last_share()) if stream.writes else 1.0

        unstored = sum(stream.dram * (1 - early(stream)) for stream in stores)
        loaded = max((beside(late, self.streams, ready=early) + at for at, late in by_latency.items()), default=0)
        if shared:
            loaded = max(loaded, shared - unstored - direct / path.work.runs + max(by_latency, default=0))
        finish = max(
            start + computing + through + tail,
            loaded + final + through + tail if tiled else 0,
            start + tile + through + beside(own_stores, stores) - min([lag, *(x.waits for x in own_stores)]) + leave,
            shared + (leave if stores else through + merge),
            self._credits(tiled, tile, through, start + tail),
        )
        return finish, finish - path.work.busy - through - tail

    def _shared_cycles(self) -> float:
        """The DRAM's time, and more where instances with less work leave the others too few to keep it busy."""
        shares = sorted(path.work.busy for path in self.instances)
        steps = pairwise([0.0, *shares])
        paces = (
            max(self.dram_cycles * active / sum(shares), self.busiest / shares[-1] * (active < len(shares)))
            for active in range(len(shares), 0, -1)
        )
        return sum((high - low) * pace for (low, high), pace in zip(steps, paces, strict=True))

    def _credits(self, tiled: list[StreamCost], tile: float, through: float, ends: float) -> float:
        """A buffer's slots each go round once for every `credits` tiles."""
        longest = 0.0
        for stream in tiled:
            lines = max((view.slots for view in self.paths[0].op.views if view.array == stream.array), default=1)
            round_trip = (
                stream.cycles / stream.blocks + stream.latency + tile + through + self._setting.handover(stream.stage)
            )
            rounds = (stream.blocks - 1) // max(1, stream.credits - lines + 1)
            longest = max(longest, ends + rounds * round_trip + tile + through)
        return longest


def _by_latency(streams: tuple[StreamCost, ...]) -> dict[int, list[StreamCost]]:
    """The loads that take each latency, or a longer one."""
    loads = [each for each in streams if not each.writes]
    return {each.latency: [other for other in loads if other.latency >= each.latency] for each in loads}


def _ops(program: tuple[Op, ...], counts: dict[str, int]) -> Iterator[tuple[Move | Compute, dict[str, int]]]:
    return ((op, around) for op, around in counted(program, counts) if isinstance(op, Move | Compute))
