"""Chooses the engine and the NOC that move each of a plan's blocks, and scores the result."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import product
from math import prod

from meshloom.cost.objective import Objective
from meshloom.cost.tensix.groups import CoreWork
from meshloom.cost.tensix.overlap import Feed, GroupCost, group_cost
from meshloom.cost.tensix.shards import busiest_bank, locality
from meshloom.design import events
from meshloom.design.tensix import Pair
from meshloom.design.tensix_groups import (
    Contract,
    DstSweep,
    Gather,
    subblocks,
)
from meshloom.ir.precision import Precision
from meshloom.mapping.tensix.groups.plan import GroupPlan
from meshloom.mapping.tensix.groups.sharing import CoreSharing, bank_shard
from meshloom.mapping.tensix.groups.terms import TileTerms
from meshloom.target.tensix import PASSES, TILE, tile_bytes

SWAP_PERIODS, SWAP_SHARE = (8, 6, 4), 16
"""One in so many cores may exchange its NOCs where DRAM is busy, and one in two where traffic between shards takes over
a `SWAP_SHARE`th of the time. Where both hold, so may one in three."""
UNMEASURED_HANDICAP = 1.05
"""No published run has scattered readers on both NOCs at once, so readers beside the banks go first where they tie."""
HIDDEN_DRAM_WEIGHT = 0.5
"""Time that DRAM is busy counts this much even where it is hidden, since those bytes take most of the energy."""
MORE_SLOTS = 3
"""A buffer that cannot hold all its blocks gains at most so many slots."""


class Feeder:
    """A group that `may_carry` the next one's preloads keeps its writer free where it can."""

    def __init__(self, terms: TileTerms, objective: Objective, may_carry: bool) -> None:
        self.terms, self.target, self.objective, self.may_carry = terms, terms.target, objective, may_carry
        self._swaps = cache(self._swapped)

    def choices(
        self, plan: GroupPlan, work: CoreWork, spans: dict[int, int], room: int, least: float
    ) -> Iterator[GroupPlan]:
        """`spans` are the lengths of a core's parts, and `room` the bytes of L1 that the plan leaves. `least` is the
        best score so far."""
        feeds, lines, banked = self._feeds(plan, work, spans)
        owns = [()] if banked else _writers_gathers(work, feeds, plan, bool(lines))
        for multicasts, gathers in product(_writers_shares(lines), owns):
            written = (*multicasts, *gathers)
            fed = feeds | {name: feeds[name]._replace(engine=0) for name in written}
            deep = self._deepened(plan, work, fed, room)
            for noc in (0,) if banked or not written else (0, 1):
                yield from self._scored(
                    plan._replace(feeds=fed, reader_noc=noc, banked=banked, moves=deep.moves), deep, least
                )

    def floor(self, plan: GroupPlan, work: CoreWork) -> float:
        """No choice scores less in time. Each block in DRAM is read at least once for each team."""
        sharing, moved = plan.sharing, 0.0
        for move in (move for move in work.moves if move.dram):
            row = sharing.along_row(op) if isinstance(op := plan.priced.transfers[move.buffer], Gather) else None
            movers = sharing.grid.cores / (1 if row is None else sharing.grid.split[row])
            moved += (move.times - (move.buffer in plan.preloaded)) * move.dram * movers
        return self._time(plan, self.target.timing.launch_cycles + work.computes, moved)

    def _time(self, plan: GroupPlan, cycles: float, dram_bytes: float) -> float:
        hidden = HIDDEN_DRAM_WEIGHT * (dram_bytes + plan.early.dram_bytes) / self.target.dram_bytes_per_cycle
        return cycles + plan.early.overrun + hidden

    def _feeds(
        self, plan: GroupPlan, work: CoreWork, spans: dict[int, int]
    ) -> tuple[dict[str, Feed], dict[str, bool], dict[str, Pair]]:
        """With the reader taking every gather; whether each multicast goes along a row; and the shards in banks. An
        engine multicasts to one rectangle, with two semaphores a buffer."""
        sharing, target, transfers = plan.sharing, self.target, plan.priced.transfers
        uses = Counter(op.window.tensor for op in transfers.values())
        feeds, lines, banked = {}, dict[str, bool](), dict[str, Pair]()
        for move in sorted(work.moves, key=lambda move: -move.times * move.size):
            op, early = transfers[move.buffer], move.buffer in plan.preloaded
            feed, tensor = Feed(0 if move.writes else 1, preloaded=early), self.terms.tensors.get(op.window.tensor)
            row = sharing.along_row(op) if isinstance(op, Gather) and not (early and move.times == 1) else None
            if row is not None and 2 * len(lines) + 2 <= target.core.semaphores:
                lines[move.buffer], feed = row, Feed(1, sharing.grid.split[row], preloaded=early)
            elif tensor and tensor.shard and sharing.is_in_order(target):
                parts = [(each, sharing.splits[each], span) for each, span in spans.items()]
                feed = feed._replace(lies=locality(op, tensor, tuple(parts)))
            elif tensor and uses[tensor.name] == 1 and (shard := bank_shard(op, tensor, sharing, spans)):
                banked[tensor.name], feed = shard, Feed(1, 1, busiest_bank(tensor, shard, target))
            feeds[move.buffer] = feed
        return feeds, lines, banked

    def _deepened(self, plan: GroupPlan, work: CoreWork, feeds: dict[str, Feed], room: int) -> CoreWork:
        """An engine's buffers may take the room that is left, so that it runs further ahead and is sooner free for
        preloads. Once results have a slot for every block, none of them holds the writer's gathers up."""
        deep, left = dict[str, int](), [room, plan.early.room // 2]  # the rest is for the next layer's
        for engine in () if plan.guards else (0, 1):
            own = [move for move in work.moves if move.cycles and move.times > move.slots]
            own = [move for move in own if feeds[move.buffer].engine == engine]
            if not own or not (self.may_carry or len({move.writes for move in own}) > 1):
                continue
            most = round(max(move.times for move in own))
            for more in (most, *(range(min(most, MORE_SLOTS), 0, -1) if self.may_carry else ())):
                slots = [round(move.times if move.writes else min(move.times, move.slots + more)) for move in own]
                wanted = left.copy()
                for move, count in zip(own, slots, strict=True):
                    wanted[move.buffer in plan.preloaded] -= (count - move.slots) * move.size
                if min(wanted) >= 0:
                    left, deep = wanted, deep | {move.buffer: count for move, count in zip(own, slots, strict=True)}
                    break
        moves = [move._replace(slots=deep[move.buffer]) if move.buffer in deep else move for move in work.moves]
        return work._replace(moves=moves)

    def _scored(self, plan: GroupPlan, work: CoreWork, least: float) -> Iterator[GroupPlan]:
        """As it is, and with some cores exchanging their NOCs, which at best halves the load of the links."""
        sharing, noc, cores = plan.sharing, plan.reader_noc, plan.sharing.grid.cores
        costs = group_cost(work, plan.feeds, noc, 0.0, cores, self.target)
        yield plan._replace(cycles=(score := self._score(plan, costs)))
        if self.objective.is_time and score - max(costs.dram, costs.between_cores) / 2 > least:
            return
        from_dram, from_cores = 2 * costs.dram > costs.cycles, SWAP_SHARE * costs.between_cores > costs.cycles
        periods = (*SWAP_PERIODS * from_dram, *(2,) * from_cores, *(3,) * (from_dram and from_cores))
        for swapped in self._swaps(sharing, periods) if not (noc or sharing.beside) else ():
            both = self._score(plan, group_cost(work, plan.feeds, noc, len(swapped) / cores, cores, self.target))
            yield plan._replace(cycles=both * (UNMEASURED_HANDICAP if from_dram else 1), swapped=swapped)

    def _score(self, plan: GroupPlan, costs: GroupCost) -> float:
        if self.objective.is_time:
            return self._time(plan, costs.cycles, costs.dram_bytes)
        own = _core_events(plan, self.target.dst_tiles(Precision.Fp32))
        counts = {event: count * plan.sharing.grid.cores for event, count in own.items()}
        return self.objective.cost(costs.cycles, counts | {events.dram_bytes(self.target.dram.tier): costs.dram_bytes})

    def _swapped(self, sharing: CoreSharing, periods: tuple[int, ...]) -> set[frozenset[int]]:
        cores = sharing.cores(self.target) if periods else []
        return {frozenset(units) for period in periods if (units := sharing.swapped(cores, period))}


def _writers_shares(lines: dict[str, bool]) -> list[tuple[str, ...]]:
    """The multicasts that the writer may take from the reader. `lines` says which go along rows, the largest first."""
    rows, columns = (tuple(name for name, own in lines.items() if own is row) for row in (True, False))
    if rows and columns:
        return [columns, rows]
    return list(dict.fromkeys([(), (*lines,), (*lines,)[:1], (*lines,)[1:]]))


def _writers_gathers(
    work: CoreWork, feeds: dict[str, Feed], plan: GroupPlan, multicasts: bool
) -> list[tuple[str, ...]]:
    """Those of a core's own that the writer may take: every other piece of a block; or all, if there are `multicasts`
    too; or else every other one, if it has nothing to write before the end."""
    buffers, moving = plan.priced.lowering.writer.buffers, [move for move in work.moves if move.cycles]
    own = [move.buffer for move in moving if not move.writes and feeds[move.buffer].sharers == 1]
    own = [name for name in own if name not in plan.preloaded]
    is_idle = not any(move.writes and move.times > 1 for move in moving)
    pieces = [name for name in own if buffers[name].pieces > 1][1::2] * is_idle
    taken = pieces or (own if multicasts and plan.preloaded else own[1::2] * is_idle)
    return [(), tuple(taken)] if taken else [()]


def _core_events(plan: GroupPlan, dst_tiles: int) -> dict[str, float]:
    """The larger of one core's, with a block's padding. Each slot is written and read, and a product's operands again
    for each subblock."""
    pricing, loops, products, touched = plan.priced.pricing, plan.priced.lowering.writer.loops, 0, 0.0
    for op, counters in pricing.tasks:
        made = (
            prod(plan.shapes[op.buffer])
            // getattr(op, "pieces", 1)
            * prod(plan.counts[loops[each]] for each in counters)
        )
        touched += 2 * made * tile_bytes(pricing.formats[op.buffer])
        for step in op.steps if isinstance(op, DstSweep) else ():
            if isinstance(op, DstSweep) and isinstance(step, Contract):
                a, b = (tile_bytes(pricing.formats[name]) for name in (step.a, step.b))
                products += (count := made * step.depth(plan.shapes))
                parts = subblocks(op, plan.shapes[op.buffer], dst_tiles)
                fetched = sum(each.number * (each.shape[0] * a + each.shape[1] * b) for each in parts)
                touched += count * fetched / prod(plan.shapes[op.buffer])
    passes = products * TILE**3 * PASSES[pricing.fidelity]
    return {f"{events.PASS} {Precision.Bf16}": passes, events.SRAM_READ: touched, events.CONFIGURED: 1}
