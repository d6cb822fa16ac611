"""How a group's transfers and sweeps overlap. The mapper ranks its candidates as the report times them."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from meshloom.cost.tensix.groups import BlockTransfer, CoreWork
from meshloom.cost.tensix.shards import Locality
from meshloom.target.tensix import Tensix

_READS, _WRITES, _SHARDS = 0, 2, 4
"""Where the links of NOC 0 stand in a list of loads: those from DRAM, to it, and between cores. NOC 1's follow each."""


class Feed(NamedTuple):
    """The `engine` that moves a buffer's blocks, and the number of cores that share each. A `banked` tensor is read
    by cores beside its banks, of which the busiest bank serves this share. One in L1 `lies` partly on the
    cores that move it. A `preloaded` buffer has its first block already."""

    engine: int
    sharers: int = 1
    banked: float = 0.0
    lies: Locality = Locality()
    preloaded: bool = False


class GroupCost(NamedTuple):
    """`engines` are the busy cycles of the writer and the reader, and `dram` those that DRAM and its links need.
    The busier NOC needs `between_cores` for what passes between shards. Each engine has `spare` cycles in one piece
    after its last gather."""

    cycles: float
    computes: float
    engines: tuple[float, float]
    dram: float
    dram_bytes: float
    fill: float
    between_cores: float
    spare: tuple[float, float]


def batched(moves: Sequence[BlockTransfer], feeds: Mapping[str, Feed]) -> set[str]:
    """The buffers whose engine goes on to its next gather, and then waits for both. A multicast has to wait first."""
    found, before, batches = set[str](), ["", ""], [-1, -1]
    for move in moves:
        if move.cycles and not move.writes:
            engine, sharers, _, _, preloaded = feeds[move.buffer]
            if before[engine] and batches[engine] == move.batch and not preloaded:
                found.add(before[engine])
            before[engine], batches[engine] = "" if sharers > 1 or preloaded else move.buffer, move.batch
    return found


class _Stream(NamedTuple):
    """A buffer's `move`, which is made so many `times`, each in `cycles`. All cores' blocks together keep
    the links busy for `held` cycles, and those of its own NOC, number `link` among the loads, for `own`."""

    move: BlockTransfer
    feed: Feed
    times: float
    cycles: float
    held: float
    link: int
    own: float


class _Traffic:
    """The `streams` that move anything, the `loads` of the links, the `bytes` of DRAM, and the cycles of the banks
    that are read from `beside` them. The share `swapped` of the cores have their engines on the other NOCs."""

    def __init__(
        self, work: CoreWork, feeds: Mapping[str, Feed], reader_noc: int, swapped: float, cores: int, target: Tensix
    ) -> None:
        self.streams: list[_Stream] = []
        self.loads, self.bytes, self.beside = [0.0] * 6, 0.0, 0.0
        dram, loads, sharing = target.dram, self.loads, batched(work.moves, feeds)
        for move in work.moves:
            engine, sharers, banked, (local, _), preloaded = feed = feeds[move.buffer]
            if not (times := move.times - preloaded) or not move.cycles:
                continue
            cycles, movers, noc = move.cycles, cores / sharers, reader_noc ^ (not engine)
            if sharers > 1:
                cycles += target.multicast_cycles(move.size)
            elif move.buffer in sharing:
                cycles -= move.latency
            other, size = swapped * (sharers == 1), move.dram * movers
            self.bytes += times * size
            if banked:
                held = size * banked / target.bank_bytes_per_cycle
                self.beside += times * held
                self.streams.append(_Stream(move, feed, times, cycles, held, noc, 0.0))
                continue
            if size:
                rates = dram.write_bytes_per_cycle if move.writes else dram.read_bytes_per_cycle
                kind, own, away = _WRITES if move.writes else _READS, size / rates[noc], size / rates[1 - noc]
            else:
                kind, own = _SHARDS, move.remote * (1 - local) * movers / target.noc.all_to_all
                away = own
            own, away = own * (1 - other), away * other
            loads[kind + noc] += times * own
            loads[kind + 1 - noc] += times * away
            self.streams.append(_Stream(move, feed, times, cycles, own if own > away else away, kind + noc, own))
        self._in_step = {each.feed.engine for each in self.streams if each.feed.sharers > 1 and each.move.times > 1}

    def queueing(self, stream: _Stream, computes: float) -> float:
        """What a sender's read waits behind other traffic on its links: half of what comes between two of its reads,
        for as much of the time as those links are busy. Engines that a multicast keeps in step all make their own
        reads at once, and go on when the last has come."""
        load, move = self.loads[stream.link], stream.move
        if move.times < 2 or stream.feed.engine not in self._in_step:
            return 0.0
        if stream.feed.sharers == 1:
            return max(0.0, stream.held + move.latency - move.cycles)
        busy = load / max(load, computes, stream.times * stream.cycles)
        return max(0.0, busy * (load / stream.times - stream.own) / 2 - (move.cycles - move.latency))


def _first_wait(stream: _Stream, computes: float) -> float:
    """All cores first want what they lack above their shards: the upper part of a halo, and all of a drift. That grows
    evenly from core to core, so fewer want each later block. The last core queues behind them all for each of its own,
    and works on those before meanwhile."""
    move, (local, drift) = stream.move, stream.feed.lies
    remote = stream.held * move.times
    if drift <= 0 or remote <= 0:
        return remote * move.upper
    drifted, blocks = remote * min(1.0, drift / (1 - local)), 2 * drift * move.times
    waits = (
        drifted * (1 - max(0.0, 1 - (n + 1) / blocks) ** 2) + (n + 1) * move.latency - n * computes / move.times
        for n in range(ceil(blocks))
    )
    return max(remote * move.upper, (remote - drifted) * move.upper + max(waits))


def group_cost(
    work: CoreWork, feeds: Mapping[str, Feed], reader_noc: int, swapped: float, cores: int, target: Tensix
) -> GroupCost:
    """Gathering, computing and scattering overlap, but for the first block and the last. An engine that also writes
    gathers nothing meanwhile, so what it feeds starts each block of results late. The largest stream from
    other cores `starts` after what its engine gathers before it."""
    traffic, computes, one_round = (
        _Traffic(work, feeds, reader_noc, swapped, cores, target),
        work.computes,
        work.one_round,
    )
    results = [move for move in work.moves if move.writes]
    blocks = max(move.times for move in results)
    stops = max((move.times for move in results if not move.is_late), default=1)
    gathering, first, queued, ahead, per_block = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0], [computes] * 2, [0.0, 0.0]
    starts, latest = [(0.0, 0.0), (0.0, 0.0)], [(0.0, 0.0), (0.0, 0.0)]
    last = fill = scattering = late = stalls = restarts = 0.0
    for stream in traffic.streams:
        move, (engine, sharers, _, lies, preloaded), times, cycles, held, link, _ = stream
        if move.writes:
            scattering += times * cycles
            last += max(cycles, held)
            late += times * max(cycles, held) * move.is_late
            continue
        noc, steady = link % 2, cycles + traffic.queueing(stream, computes)
        gathering[engine] += times * steady
        if move.times > move.slots:
            ahead[engine] = min(ahead[engine], computes * move.slots / move.times)
            per_block[engine] += steady
        if link >= _SHARDS:
            starts[noc] = max(starts[noc], (times * held, first[engine]))
        if preloaded:
            first[engine] += target.multicast_cycles(0) * (sharers > 1)
        else:
            queued[noc] += _first_wait(stream, computes) if lies.local > 0.5 and move.times == blocks > 1 else held
            first[engine] = max(first[engine] + cycles, queued[noc] + max(0, cycles - move.cycles))
        fill = max(fill, first[engine] - move.lead)
        latest[engine] = max(latest[engine], (move.times, move.lead))
        if not engine:
            stalls += (min(move.times, stops) - 1) * cycles
            restarts = max(restarts, min(move.times, stops) - 1)
    reads, writes, remote = (max(traffic.loads[kind : kind + 2]) for kind in (_READS, _WRITES, _SHARDS))
    memory = max(traffic.bytes / target.dram_bytes_per_cycle, traffic.beside, reads, writes)
    tails, tail, writer = (
        [one_round - lead for _, lead in latest],
        one_round - max(latest)[1],
        gathering[0] + scattering,
    )
    # An engine fills its slots, and then waits for the compute engine, which may still lack another's first block.
    idle = [
        max(0.0, fill + one_round - own - busy / times) if times > 2 and waits else 0.0
        for own, busy, waits, (times, _) in zip(first, (writer, gathering[1]), per_block, latest, strict=True)
    ]
    if latest[0][0] <= 1:
        writer_ends = writer + fill - first[0] + one_round
    elif stops > 1:
        writer_ends = writer + idle[0] + tails[0] * (restarts + 1)
    else:
        writer_ends = gathering[0] + idle[0] + max(tails[0] + last, late)
    total = max(
        fill + computes + stalls + (restarts + 1) * last,
        gathering[1] + idle[1] + tails[1] + last,
        writer_ends,
        fill + computes - ahead[0] + per_block[0] + late,
        max(reads, traffic.beside) + tail + last,
        writes + fill + one_round,
        max(memory, remote, sum(starts[0]), sum(starts[1])) + tail,
    )
    spare = [total - max(gathering[each], first[each]) for each in (0, 1)]
    spare = [
        min(own, most + last - block) if block else own
        for own, most, block in zip(spare, ahead, per_block, strict=True)
    ]
    spare[0] = 0.0 if restarts else spare[0] - max(late, scattering)
    if stops > 1:  # the compute engine stops once both slots of results are full
        spare[0] = min(spare[0], fill + 2 * computes / stops - last - gathering[0])
    writers, readers = (max(0.0, min(each, total - memory)) for each in spare)
    cycles = target.timing.launch_cycles + total + target.dram.latency * any(move.dram for move in results)
    return GroupCost(cycles, computes, (writer, gathering[1]), memory, traffic.bytes, fill, remote, (writers, readers))
