"""The stages that move blocks between arrays and buffers: their bursts, their pace and their latency."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, product
from math import ceil, prod
from operator import truediv

import numpy as np

from meshloom.cost.cells import homes
from meshloom.cost.links import net_latency
from meshloom.cost.traffic import Counts, first_alike, origins
from meshloom.design.access import Box
from meshloom.design.blocks import Move
from meshloom.design.design import Channel, Phase
from meshloom.design.wiring import Wiring
from meshloom.ir.addresses import bursts
from meshloom.ir.formats import Array
from meshloom.ir.layout import Layout
from meshloom.ir.tensor import Tensor
from meshloom.target.rdu import Rdu

GUESSED_HOPS = 3
"""The length of a net that is not routed yet."""


@dataclass(frozen=True)
class StreamCost:
    """A stage that moves `blocks` of one array. `cycles` is its time if it had the DRAM to itself, `dram` the time
    that it takes from all, and `latency` runs from the end of a block to its arrival. Streams that differ only in
    their `stage`, their `channel` and the cycles that they take of a home's `ports` in each slice of time are equal."""

    stage: int = field(compare=False)
    channel: int = field(compare=False)
    ports: tuple[Mapping[object, float], ...] = field(compare=False)
    alone: tuple[float, ...] = field(compare=False)
    array: str
    writes: bool
    blocks: int
    credits: int
    words: int
    bytes: int
    cycles: float
    dram: float
    latency: int
    first_words: int
    last_words: int
    waits: float = 0.0
    """Of its cycles, those for which others have its home's units."""

    def held_to(self, waits: Sequence[float]) -> "StreamCost":
        """With the time that each sampled block takes where it meets others."""
        waits = list(map(max, waits, self.alone))
        if sum(waits) <= sum(self.alone) + 0.01:
            return self
        between = max(self.blocks - 2, 0) / (len(waits) - 2)
        slower = truediv(*(each[0] + between * sum(each[1:-1]) + each[-1] or 1 for each in (waits, self.alone)))
        first, last = (waits[end] / (self.alone[end] or 1) / slower for end in (0, -1))
        ends = min(self.words, round(self.first_words * first)), min(self.words, round(self.last_words * last))
        cycles = self.cycles * slower
        return replace(self, cycles=cycles, waits=cycles - self.cycles, first_words=ends[0], last_words=ends[1])

    def whole(self) -> float:
        return 1.0

    def first_share(self) -> float:
        return self.first_words / max(self.words, 1)

    def last_share(self) -> float:
        return self.last_words / max(self.words, 1)

    def credited_share(self) -> float:
        """What it can move before any credit comes back."""
        return min(1.0, max(self.first_share(), self.credits / self.blocks))


StreamPart = Callable[[StreamCost], float]


def beside(
    own: list[StreamCost],
    streams: list[StreamCost],
    needed: StreamPart = StreamCost.whole,
    ready: StreamPart = StreamCost.whole,
) -> float:
    """The time for `own` streams to move what is `needed`, while all `streams` move what is `ready` at equal rates."""
    if not any(each.dram for each in own):
        return max((each.cycles * needed(each) for each in own), default=0.0)
    sizes = sorted(Counter([stream.dram * ready(stream) for stream in streams]).items())

    def time(stream: StreamCost) -> float:
        """It goes at its own pace once the others that are left cannot fill the DRAM."""
        if not stream.dram:
            return stream.cycles * needed(stream)
        size, pace = stream.dram * needed(stream), stream.cycles / stream.dram
        cycles, moved, left = 0.0, 0.0, len(streams)
        for each, count in sizes:
            cycles += (min(size, each) - moved) * max(left, pace)
            moved, left = min(size, each), left - count
        return cycles + (size - moved) * pace

    return max(map(time, {(each.dram, each.cycles, needed(each)): each for each in own}.values()), default=0.0)


@dataclass(frozen=True)
class PhaseOnChip:
    """A phase on its chip. Without a `wiring`, distances are guessed."""

    phase: Phase
    target: Rdu
    tensors: Mapping[str, Tensor]
    wiring: Wiring | None

    @cached_property
    def channels(self) -> Mapping[int, list[Channel]]:
        """Those that each stage writes or reads."""
        found = defaultdict[int, list[Channel]](list)
        for channel in self.phase.channels:
            for stage in {channel.writer, *channel.readers}:
                found[stage].append(channel)
        return found

    @cached_property
    def _chains(self) -> dict[str, tuple[int, ...]]:
        return {buffer.name: buffer.units for buffer in self.phase.buffers}

    @cached_property
    def _numbers(self) -> Mapping[str, list[int]]:
        """Of each buffer's channels, the last first."""
        found = defaultdict[str, list[int]](list)
        for number, channel in enumerate(self.phase.channels):
            for name in channel.buffers:
                found[name].insert(0, number)
        return found

    def dram_cycles(self, array: str, size: float, writes: bool) -> float:
        tier = self.tensors[array].tier
        return 0 if tier == "sram" else size / self.target.bytes_per_cycle(tier, writes)

    def handover(self, stage: int) -> int:
        """The longest that a token of the stage takes to reach its reader."""
        nets = [channel.token for channel in self.channels[stage] if channel.writer == stage]
        hops = [net_latency(self.wiring, net) if self.wiring else GUESSED_HOPS for net in nets]
        return max(hops) + self.target.timing.handover_cycles if hops else 0

    @cached_property
    def _links(self) -> Mapping[int, Mapping[int, int]]:
        """The hops from each unit to those that it sends vectors to."""
        found, drivers = defaultdict[int, dict[int, int]](dict), self.wiring.drivers["vector"] if self.wiring else {}
        for net in (net for net in self.phase.nets if net.network == "vector"):
            found[net.root.unit] |= {
                pin.unit: drivers[pin].hops if pin in drivers else GUESSED_HOPS for pin in net.leaves
            }
        return found

    def streams(self, stages: Mapping[int, list[tuple[Move, dict[str, int]]]]) -> list[StreamCost]:
        """One for each box of each stage. A stage's boxes take turns, and so do the streams that meet in a home."""
        found: list[StreamCost] = []
        for stage, moves in stages.items():
            boxes = defaultdict[tuple[str, str], list[tuple[Move, dict[str, int]]]](list)
            for move, counts in moves:
                boxes[move.reads[0].box.memory, move.writes[0].box.memory].append((move, counts))
            own = [self._stream(stage, each) for each in boxes.values()]
            cycles, firsts = (
                sum(each.cycles for each in own),
                accumulate(each.cycles * each.first_share() for each in own),
            )
            in_turn = (
                replace(x, cycles=cycles, first_words=round(x.words * y / cycles))
                for x, y in zip(own, firsts, strict=True)
            )
            found += in_turn if len(own) > 1 else own
        if not any(any(each.ports) for each in found):
            return found
        waits = zip(*map(homes.contended, zip(*(each.ports for each in found), strict=True)), strict=True)
        return [each.held_to(own) for each, own in zip(found, waits, strict=True)]

    def _stream(self, stage: int, moves: list[tuple[Move, dict[str, int]]]) -> StreamCost:
        """`moves` come with their counters. A line buffer's first rows have a move of their own."""
        target, (move, counts) = self.target, moves[-1]
        writes = move.writes[0].box.memory in self.phase.windows
        boxes = [((each.writes if writes else each.reads)[0].box, own) for each, own in moves]
        layout = self.phase.windows[boxes[0][0].memory]
        tensor = self.tensors[layout.tensor]
        dram = target.drams.get(tensor.tier)

        burst_words = target.burst_words(tensor.tier, tensor.precision)
        alike = tuple(first_alike(layout, box, own, burst_words) for box, own in boxes)
        count, words, first, last = _moved(layout, alike, burst_words)

        blocks = prod(counts.values())
        source = move.reads[0].box.memory if writes else tensor.name
        leaving = (target.pmu.stages + 1) * len(self._chains.get(source, (0,))) - 1
        slices: tuple[Mapping[object, float], ...] = ({},) * homes.SAMPLES
        alone: tuple[float, ...] = ()
        if units := (move.writes if writes else move.reads)[0].units:
            following, leaving = ({}, leaving) if writes else homes.read_way(units, self._links, target.pmu.stages)
            sampled = homes.samples(layout, *boxes[-1], sum(box.extent[0] for box, _ in boxes[:-1]))
            ports: dict[tuple[range, int], Mapping[object, float]] = {}
            for part, size in set(sampled):
                passing = homes.passing(homes.held_shares(part, self._chains[tensor.name], tensor.size), following)
                ports[part, size] = {(unit, writes): x * size * count / max(words, 1) for unit, x in passing.items()}
            slices = tuple(ports[each] for each in sampled)
            alone = tuple(size * count / max(words, 1) for _, size in sampled)
        buffer = (move.reads if writes else move.writes)[0].box.memory
        channel = next(at for at in self._numbers[buffer] if (self.phase.channels[at].writer == stage) != writes)
        reading, writing = (dram.read_latency, dram.write_latency) if dram else (leaving, 1)
        access = leaving + writing if writes else reading + 1 + self.handover(stage)
        size = count * dram.burst_bytes if dram else 0
        return StreamCost(
            stage=stage,
            channel=channel,
            ports=slices,
            alone=alone,
            array=tensor.name,
            writes=writes,
            blocks=blocks,
            credits=min(each.credits for each in self.channels[stage] if writes or buffer in each.buffers),
            words=words,
            bytes=size,
            cycles=max(
                size / target.ag.bytes_per_cycle if dram else count, blocks * max(1, ceil(words / blocks / move.lanes))
            ),
            dram=self.dram_cycles(tensor.name, size, writes),
            latency=access + self._hops(move),
            first_words=first,
            last_words=last,
        )

    def _hops(self, move: Move) -> int:
        if self.wiring is None:
            return GUESSED_HOPS
        return max(self.wiring.drivers["vector"][write.pin].hops for write in move.writes)


@lru_cache(maxsize=1 << 12)
def _moved(layout: Layout, boxes: tuple[tuple[Box, Counts], ...], burst_words: int) -> tuple[int, int, int, int]:
    """The bursts and the words of all the boxes, then the words of the first blocks and of the last."""
    count, words, firsts, last = 0, 0, [], 0
    for box, own in boxes:
        for starts, repeats in _placements(box, dict(own)):
            inside = _inside(layout, starts, box)
            count += repeats * bursts(layout, starts, box.extent, burst_words)
            words += repeats * prod(int(lengths.sum()) for lengths in inside)
            firsts.append(prod(int(lengths[0]) for lengths in inside))
            last = prod(int(lengths[-1]) for lengths in inside)
    return count, words, sum(firsts[: len(boxes)]), last


def _inside(layout: Layout, starts: list[Array], box: Box) -> list[Array]:
    """On each axis, how much of the box lies inside the window at each of its origins."""
    axes = zip(starts, box.extent, layout.shape, strict=True)
    return [np.maximum(0, np.minimum(start + length, end) - np.maximum(start, 0)) for start, length, end in axes]


def _placements(box: Box, counts: dict[str, int]) -> Iterator[tuple[list[Array], int]]:
    """Each axis's origins, for every combination to be moved so many times. A diagonal goes a step at a time."""
    uses = Counter(counter for origin in box.origin for counter, _ in origin.terms)
    tied = [counter for counter, axes in uses.items() if axes > 1]
    repeats = prod(count for counter, count in counts.items() if counter not in uses)
    starts = origins(box, counts | dict.fromkeys(tied, 1))
    for values in product(*(range(counts[counter]) for counter in tied)):
        at = dict.fromkeys(counts, 0) | dict(zip(tied, values, strict=True))
        shifts = (origin.at(at) - origin.const for origin in box.origin)
        yield [values + shift for values, shift in zip(starts, shifts, strict=True)], repeats
