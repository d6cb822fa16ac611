"""The stages that move blocks between arrays and buffers: their bursts, their pace and their latency."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import product
from math import ceil, prod

import numpy as np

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
    their `stage` are equal."""

    stage: int = field(compare=False)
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
    def _chains(self) -> dict[str, int]:
        return {buffer.name: len(buffer.units) for buffer in self.phase.buffers}

    def dram_cycles(self, array: str, size: float, writes: bool) -> float:
        tier = self.tensors[array].tier
        return 0 if tier == "sram" else size / self.target.bytes_per_cycle(tier, writes)

    def handover(self, stage: int) -> int:
        """The longest that a token of the stage takes to reach its reader."""
        nets = [channel.token for channel in self.channels[stage] if channel.writer == stage]
        hops = [net_latency(self.wiring, net) if self.wiring else GUESSED_HOPS for net in nets]
        return max(hops) + self.target.timing.handover_cycles if hops else 0

    def stream(self, stage: int, moves: list[tuple[Move, dict[str, int]]]) -> StreamCost:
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
        chain = len(move.reads[0].units) or self._chains.get(source, 1)
        leaving = target.pmu.stages * chain + chain - 1
        reading, writing = (dram.read_latency, dram.write_latency) if dram else (leaving, 1)
        access = leaving + writing if writes else reading + 1 + self.handover(stage)
        size = count * dram.burst_bytes if dram else 0
        return StreamCost(
            stage=stage,
            array=tensor.name,
            writes=writes,
            blocks=blocks,
            credits=min(each.credits for each in self.channels[stage]),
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
