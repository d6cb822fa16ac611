"""The cycles of one phase of a function: the longest of the few paths that can bind a metapipeline."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise, product
from math import ceil, prod
from operator import attrgetter

import numpy as np

from meshloom.design.access import Box
from meshloom.design.blocks import Move
from meshloom.design.cells import Compute, LoopSchedule
from meshloom.design.design import Phase
from meshloom.design.program import Loop, Op
from meshloom.design.wiring import Wiring
from meshloom.ir.addresses import bursts
from meshloom.ir.formats import Array
from meshloom.ir.gemm import Tensor
from meshloom.target.rdu import Rdu
from meshloom.timing.links import net_latency
from meshloom.timing.loops.nest import NestModel, Work
from meshloom.timing.traffic import origins as origins

GUESSED_HOPS = 3
"""The length of a net that is not routed yet."""


@dataclass(frozen=True)
class Stream:
    """A stage that moves `blocks` of one array. `cycles` is its time if it had the DRAM to itself, `dram` the time
    that it takes from all, and `latency` runs from the end of a block to its arrival."""

    stage: int
    array: str
    writes: bool
    blocks: int
    credits: int
    words: int
    bytes: int
    cycles: float
    dram: float
    latency: int
    first_share: float
    last_share: float


@dataclass(frozen=True)
class Datapath:
    """A stage that computes. `dram` is the time that its own address generators take from all."""

    stage: int
    op: Compute
    work: Work
    dram: float

    @property
    def cycles(self) -> float:
        return max(self.work.busy, self.dram)


class PhaseModel:
    """Without a `wiring`, distances are guessed."""

    def __init__(self, phase: Phase, target: Rdu, tensors: Mapping[str, Tensor], wiring: Wiring | None) -> None:
        assert isinstance(phase.schedule, LoopSchedule)
        self.phase, self.schedule, self.target, self.tensors, self._wiring = (
            phase,
            phase.schedule,
            target,
            tensors,
            wiring,
        )
        self.streams: list[Stream] = []
        self.paths: list[Datapath] = []
        for number, stage in enumerate(phase.stages):
            ops = list(_ops(stage.program, {}))
            op, counts = ops[-1]
            if isinstance(op, Compute):
                place = Fraction(len(self.paths) % self.schedule.par, self.schedule.par)
                work = NestModel(op, counts, place, phase, target, tensors).work
                dram = sum(self._dram_cycles(array, size, writes) for (array, writes), size in work.bytes.items())
                self.paths.append(Datapath(number, op, work, dram))
            else:
                self.streams.append(self._stream(number, [(op, counts) for op, counts in ops if isinstance(op, Move)]))
        self.instances, self.joins = self.paths[: self.schedule.par], self.paths[self.schedule.par :]
        self.dram_bytes = round(
            sum(each.bytes for each in self.streams) + sum(sum(each.work.bytes.values()) for each in self.paths)
        )
        self.dram_cycles = sum(each.dram for each in self.streams) + sum(each.dram for each in self.paths)
        self.busiest = max([*(each.work.busy for each in self.paths), *(each.cycles for each in self.streams)])
        self.slowest = max(self.instances, key=lambda path: path.cycles + path.op.latency)
        self.cycles = target.timing.startup_cycles + self._cycles()

    @property
    def compulsory_cycles(self) -> float:
        sides = (False, self.schedule.must_read), (True, self.schedule.must_write)
        sizes = [
            (array, count * self.tensors[array].precision.bytes, writes)
            for writes, side in sides
            for array, count in side.items()
        ]
        return sum(self._dram_cycles(*size) for size in sizes)

    @property
    def token_cycles(self) -> tuple[float, ...]:
        blocks = {stream.stage: stream.blocks for stream in self.streams}
        ends = ((channel.writer, *channel.readers) for channel in self.phase.channels)
        return tuple(self.cycles / max(blocks.get(stage, 1) for stage in stages) for stages in ends)

    def consumers(self, load: Stream) -> int:
        """The instances whose buffers a load fills."""
        channel = next(each for each in self.phase.channels if each.writer == load.stage)
        return sum(path.stage in channel.readers for path in self.instances)

    def _dram_cycles(self, array: str, size: float, writes: bool) -> float:
        return size / self.target.bytes_per_cycle(self.tensors[array].tier, writes)

    def _token(self, stages: set[int]) -> int:
        """The longest hand-over on the channels that these stages write."""
        nets = [channel.token for channel in self.phase.channels if channel.writer in stages]
        hops = [net_latency(self._wiring, net) if self._wiring else GUESSED_HOPS for net in nets]
        return max(hops) + self.target.timing.handover_cycles if hops else 0

    def _stream(self, stage: int, moves: list[tuple[Move, dict[str, int]]]) -> Stream:
        target, (move, counts) = self.target, moves[-1]
        writes = move.writes[0].box.memory in self.phase.windows
        layout = self.phase.windows[(move.writes if writes else move.reads)[0].box.memory]
        tensor = self.tensors[layout.tensor]
        dram = target.drams[tensor.tier]
        size, words, edges = 0, 0, []
        for each, own in moves:
            box = (each.writes if writes else each.reads)[0].box
            for starts, repeats in _placements(box, own):
                count = bursts(layout, starts, box.extent, int(dram.burst_bytes / tensor.precision.bytes))
                axes = zip(starts, box.extent, layout.shape, strict=True)
                inside = [np.clip(at + length, 0, end) - np.clip(at, 0, end) for at, length, end in axes]
                size += repeats * count * dram.burst_bytes
                words += repeats * prod(int(lengths.sum()) for lengths in inside)
                edges.append(
                    (prod(int(lengths[0]) for lengths in inside), prod(int(lengths[-1]) for lengths in inside))
                )
        blocks = prod(counts.values())
        cycles = max(size / target.ag.bytes_per_cycle, blocks * ceil(words / blocks / move.lanes), blocks)
        hops = (
            max(self._wiring.drivers["vector"][each.pin].hops for each in move.writes) if self._wiring else GUESSED_HOPS
        )
        latency = hops + (
            target.pmu.stages + dram.write_latency if writes else dram.read_latency + 1 + self._token({stage})
        )
        shares = sum(first for first, _ in edges[: len(moves)]) / max(words, 1), edges[-1][1] / max(words, 1)
        credits = min(each.credits for each in self.phase.channels if stage in (each.writer, *each.readers))
        dram_cycles = self._dram_cycles(tensor.name, size, writes)
        return Stream(stage, tensor.name, writes, blocks, credits, words, size, cycles, dram_cycles, latency, *shares)

    def _cycles(self) -> float:
        """The run ends with the instance that ends last. A join that waits for none runs beside them."""
        merge = max((path.cycles + path.op.latency - 1 for path in self.joins), default=0)
        awaited = any(path.stage in channel.readers for path in self.joins for channel in self.phase.channels)
        shared = self._shared_cycles()
        cycles, self.stalled = max(self._finish(path, shared, merge * awaited) for path in self.instances)
        return max(cycles, merge)

    def _finish(self, path: Datapath, shared: float, merge: float) -> tuple[float, float]:
        """When an instance's last result lands, and how long it has waited for operands by then."""
        channels = self.phase.channels
        near = {each.writer for each in channels if path.stage in each.readers}
        near |= {reader for each in channels if each.writer == path.stage for reader in each.readers}
        loads, stores = ([each for each in self.streams if each.writes == side] for side in (False, True))
        own_loads, own_stores = ([each for each in side if each.stage in near] for side in (loads, stores))
        direct = sum(each.dram for each in self.instances)
        computing = max(path.cycles, direct * path.work.busy / self.slowest.work.busy)
        tile, final = computing * path.work.first_share, computing * path.work.last_share

        first = _beside(own_loads, loads, _first, _credited)
        arrive = max((stream.latency for stream in own_loads), default=0)
        through = path.op.latency - 1 + self._token({path.stage})
        leave = max((stream.latency for stream in own_stores), default=0)
        tail = max(_beside(own_stores, stores, _last, _last) + leave, merge)

        tiled = [stream for stream in own_loads if stream.blocks > 1]
        # The loads get ahead of the stores until the first result comes, as far as their credits go, and stay ahead.
        ahead = (first + arrive + tile + through) / max(sum(stream.dram for stream in loads), 1.0)
        ahead = min([1.0, ahead, *map(_credited, tiled)])
        unstored = sum(stream.dram * max(ahead, stream.last_share) for stream in stores)
        loaded = max(_beside(own_loads, loads), shared - unstored - direct / path.work.runs)
        finish = max(
            first + arrive + computing + through + tail,
            loaded + arrive + final + through + tail if tiled else 0,
            first + arrive + tile + through + _beside(own_stores, stores) + leave,
            shared + (leave if stores else through + merge),
            self._credits(tiled, tile, through, first + arrive + tail),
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

    def _credits(self, tiled: list[Stream], tile: float, through: float, ends: float) -> float:
        """A buffer's slots each go round once for every `credits` tiles."""
        longest = 0.0
        for stream in tiled:
            lines = max((view.slots for view in self.paths[0].op.views if view.array == stream.array), default=1)
            turn = stream.cycles / stream.blocks + stream.latency + tile + through + self._token({stream.stage})
            rounds = (stream.blocks - 1) // max(1, stream.credits - lines + 1)
            longest = max(longest, ends + rounds * turn + tile + through)
        return longest


def _placements(box: Box, counts: dict[str, int]) -> Iterator[tuple[list[Array], int]]:
    """Each axis's origins, for every combination to be moved so many times. A diagonal goes a step at a time."""
    uses = Counter(counter for origin in box.origin for counter, _ in origin.terms)
    tied = [counter for counter, axes in uses.items() if axes > 1]
    repeats = prod(count for counter, count in counts.items() if counter not in uses)
    starts = origins(box, counts | dict.fromkeys(tied, 1))
    for turns in product(*(range(counts[counter]) for counter in tied)):
        at = dict.fromkeys(counts, 0) | dict(zip(tied, turns, strict=True))
        yield (
            [values + origin.at(at) - origin.const for values, origin in zip(starts, box.origin, strict=True)],
            repeats,
        )


Share = Callable[[Stream], float]
"""A part of a stream's words."""
_first: Share = attrgetter("first_share")
_last: Share = attrgetter("last_share")


def _whole(stream: Stream) -> float:
    return 1.0


def _credited(stream: Stream) -> float:
    return min(1.0, max(stream.first_share, stream.credits / stream.blocks))


def _beside(own: list[Stream], streams: list[Stream], needed: Share = _whole, ready: Share = _whole) -> float:
    """The time for `own` streams to move what is `needed`, while all `streams` move what is `ready` at equal rates."""
    most = max((stream.dram * needed(stream) for stream in own), default=0.0)
    together = sum(min(most, stream.dram * ready(stream)) for stream in streams)
    return max([together, *(stream.cycles * needed(stream) for stream in own)])


def _ops(program: tuple[Op, ...], counts: dict[str, int]) -> Iterator[tuple[Move | Compute, dict[str, int]]]:
    for op in program:
        if isinstance(op, Loop):
            yield from _ops(op.body, counts | {op.counter: op.count})
        elif isinstance(op, Move | Compute):
            yield op, counts
