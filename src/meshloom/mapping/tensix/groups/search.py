"""Finds the sharing and the blocks that the model finds best.

Each likely sharing is tried with a few guesses at its blocks. From the best guess of each of the `FINALISTS`, and from
every guess of the first few of those, the search changes one block at a time for as long as that gains.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from math import inf, prod
from typing import NamedTuple

from meshloom.cost.objective import Objective
from meshloom.cost.tensix.groups import CoreWork, Feed, GroupCost, Pricing, group_cost, tasks
from meshloom.cost.tensix.guards import mean_iterations
from meshloom.cost.tensix.shards import busiest_bank, local_share
from meshloom.design import events
from meshloom.design.access import Affine
from meshloom.design.program import Loop
from meshloom.design.tensix import Pair
from meshloom.design.tensix_groups import (
    CACHE_TILES,
    Contract,
    DstSweep,
    Gather,
    Scatter,
    factor_buffers,
    subblocks,
)
from meshloom.errors import Refused, exhausted
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Fidelity, Options
from meshloom.mapping.tensix.groups.in_place import slots_in_shard
from meshloom.mapping.tensix.groups.lowering import GroupLowering, divisible, first_of
from meshloom.mapping.tensix.groups.masks import guards
from meshloom.mapping.tensix.groups.registers import RegisterAllocator
from meshloom.mapping.tensix.groups.sharing import CoreSharing, bank_shard, sharings
from meshloom.mapping.tensix.groups.terms import TileTerm
from meshloom.mapping.tensix.groups.windows import TransferPlan, plane_of
from meshloom.mapping.tensix.request import in_tiles
from meshloom.mapping.tensix.storage import even_sides
from meshloom.target.tensix import PASSES, TILE, full_fidelity, tile_bytes

TRIED_SHARINGS, TRIED_STREAMS, FINALISTS, THOROUGH = 16, 8, 5, 3
MOST_GAIN = 1.25
"""Other blocks seldom make the compute engine's own work so many times shorter."""
LIKELY_TILES = 8
"""A block about so many tiles long hides its latencies, and does not delay the start by much."""
SWAP_PERIODS, SWAP_SHARE = (8, 6, 4), 16
"""One in so many cores may exchange its NOCs where DRAM is busy, and one in two where traffic between shards takes over
a `SWAP_SHARE`th of the time."""
UNMEASURED_HANDICAP = 1.05
"""No published run has scattered readers on both NOCs at once, so readers beside the banks go first where they tie."""
HIDDEN_DRAM_WEIGHT = 0.5
"""Time that DRAM is busy counts this much even where it is hidden, since those bytes take most of the energy."""
CACHES = 2
"""Circular buffers that are left for the engines' caches."""

Blocks = tuple[int, ...]


class PricedLowering(NamedTuple):
    """A lowering, with what pricing it needs."""

    lowering: GroupLowering
    pricing: Pricing
    transfers: dict[str, Gather | Scatter]


class GroupPlan(NamedTuple):
    """`counts` are a core's blocks along each dimension. It is too large for the chip by `excess`, as a ratio.
    `guards` are those of the loops, by counter, and `planes` those of the transfers, by buffer. `in_place` has the
    slots of each buffer that is laid over a shard. It would take `floor` cycles if it never waited for a block."""

    excess: float
    cycles: float
    sharing: CoreSharing
    blocks: Blocks
    counts: Blocks
    priced: PricedLowering
    shapes: dict[str, Pair]
    feeds: dict[str, Feed] = {}
    reader_noc: int = 0
    banked: dict[str, Pair] = {}
    swapped: frozenset[int] = frozenset()
    guards: dict[str, tuple[Affine, ...]] = {}
    planes: dict[str, int] = {}
    in_place: dict[str, int] = {}
    floor: float = 0.0


def _rank(plan: GroupPlan) -> tuple[float, int, int]:
    return plan.excess, round(plan.cycles), plan.sharing.grid.cores


def search(registers: RegisterAllocator, options: Options, l1_bytes: int) -> GroupPlan:
    """`l1_bytes` are those that the circular buffers may take."""
    space = _GroupSpace(registers, options, l1_bytes)
    every = list(sharings(registers.dimensions, divisible(registers), space.target, options.par))
    if not every:
        raise Refused(f"no arrangement of {options.par} cores suits this work", [f"--par {options.par}"])
    every.sort(key=lambda sharing: (prod(space.shares(sharing)), sharing.grid.cores))
    plain = [each for each in every if not each.beside]
    likely = [each for each in plain if not each.cuts_tiled][:TRIED_SHARINGS]
    likely += sorted(plain, key=space.streaming)[:TRIED_STREAMS] if registers.multiplied else []
    likely = [*dict.fromkeys(likely), *filter(space.is_thin, every)]
    ranked = sorted((sorted(space.guesses(each), key=_rank) for each in likely), key=lambda plans: _rank(plans[0]))
    finalists = [plans for plans in ranked if not plans[0].sharing.beside][:FINALISTS]
    starts = [*(plans[0] for plans in finalists), *(plans[0] for plans in ranked if plans[0].banked)]
    starts += [plan for plans in finalists[:THOROUGH] for plan in plans[1:] if not plan.excess]
    best = min(
        (space.improved(plan) for plan in starts if plan is starts[0] or plan.banked or not space.is_far(plan)),
        key=_rank,
    )
    if best.excess:
        needed, name = len(best.shapes) + CACHES, "the smallest blocking"
        if needed > (most := space.target.core.circular_buffers):
            raise exhausted(name, "circular buffers", needed, most)
        raise exhausted(name, "L1 bytes on a core", round((1 + best.excess) * l1_bytes), l1_bytes)
    return best


class _GroupSpace:
    def __init__(self, registers: RegisterAllocator, options: Options, l1_bytes: int) -> None:
        self.registers, self.options, self.l1_bytes = registers, options, l1_bytes
        self.terms, self.dimensions, self.target = registers.terms, registers.dimensions, registers.terms.target
        self.extents = [self.dimensions.extent(each) for each in range(len(self.dimensions.sizes))]
        self.folded = self.dimensions.of(self.terms.folded)
        self._transfers: dict[object, TransferPlan] = {}
        self.priced, self.plan, self._swaps = cache(self._priced), cache(self._plan), cache(self._swapped)
        self._site_steps = cache(lambda sharing: None if sharing.beside else sharing.site_steps(self.target))
        self._least = inf
        self._operands = dict(self._tiled_operands())
        self.pinned, self.objective = self._pinned(), Objective(self.target, options.minimize)

    def shares(self, sharing: CoreSharing) -> list[int]:
        return list(map(ceil_div, self.extents, sharing.splits))

    def streaming(self, sharing: CoreSharing) -> float:
        """A guess at a product's time, in tile products: a core's own, the busiest sender's, or the NOC's. Reading a
        tile and multicasting it takes about two."""
        shares, noc, sent, crossing = self.shares(sharing), self.target.noc, 0, 0.0
        lines = dict(zip((sharing.down, sharing.across), sharing.grid.split, strict=True))
        for own in (self.dimensions.of(each.variables) for each in self.registers.multiplied):
            tiles = prod(shares[each] for each in own)
            senders = sharing.grid.cores / prod(cores for dimension, cores in lines.items() if dimension not in own)
            sent, crossing = max(sent, 2 * tiles), crossing + tiles * senders * noc.bytes_per_cycle / noc.all_to_all
        times = prod(shares), sent, crossing
        return max(times) + sum(times) / 4

    def is_thin(self, sharing: CoreSharing) -> bool:
        """Whether it has cores beside the banks, and a product's operand that only one of them needs each part of."""
        tiled = [self.dimensions.count(factor.variables) for factor in self.registers.multiplied]
        made = max((self.dimensions.count(term.variables) for term in self.terms.every), default=0)
        return sharing.beside and max(tiled, default=0) >= max(made / LIKELY_TILES, self.target.cores)

    def sides(self, sharing: CoreSharing, dimension: int) -> list[int]:
        """A folded dimension's block divides it, so that only its last tile has padding."""
        if dimension >= self.dimensions.tiled or dimension in self.pinned:
            return [self.pinned.get(dimension, 1)]
        return _block_sides(ceil_div(self.extents[dimension], sharing.splits[dimension]), dimension in self.folded)

    def guesses(self, sharing: CoreSharing) -> list[GroupPlan]:
        """A product may also keep all of one operand, and stream the rows or the columns of the other past it."""
        plans = [self.fitted(self.plan(sharing, self.guess(sharing)))]
        if self.registers.multiplied and sharing.down is not None and not self.is_far(plans[0]):
            for streamed in {sharing.down, sharing.across} - {None}:
                ends = (self.sides(sharing, each)[-(each != streamed)] for each in range(len(self.extents)))
                plans.append(self.plan(sharing, tuple(ends)))
        return plans

    def is_far(self, plan: GroupPlan) -> bool:
        """Whether it computes for so long that no other blocks are likely to make its sharing the best."""
        return self.objective.is_time and plan.floor > MOST_GAIN * self._least

    def guess(self, sharing: CoreSharing) -> Blocks:
        """A dimension that several folds or results go along is best held whole."""
        folds = [term for term in self.terms.folds if not self.dimensions.factors(term)]
        whole = {dimension for fold in folds for dimension in self.dimensions.tiled_of(fold.over)}
        if any(self.registers.softmax(fold) for fold in folds):
            whole = set()
        blocks = []
        for dimension in range(len(self.extents)):
            sides = self.sides(sharing, dimension)
            most = inf if dimension in whole else 1 if whole and not self.registers.multiplied else LIKELY_TILES
            blocks.append(max(side for side in sides if side <= most or side == sides[0]))
        return tuple(blocks)

    def fitted(self, plan: GroupPlan) -> GroupPlan:
        """Halves blocks until the buffers fit."""
        while plan.excess:
            smaller = []
            for dimension, block in enumerate(plan.blocks):
                if halves := [
                    side for side in self.sides(plan.sharing, dimension) if side <= ceil_div(block, 2) < block
                ]:
                    smaller.append(self._changed(plan, dimension, halves[-1]))
            if not smaller:
                break
            plan = min(smaller, key=_rank)
        return plan

    def improved(self, plan: GroupPlan) -> GroupPlan:
        while _rank(best := min(self._neighbours(plan), key=_rank, default=plan)) < _rank(plan):
            plan = best
        return plan

    def _neighbours(self, plan: GroupPlan) -> Iterator[GroupPlan]:
        for dimension, block in enumerate(plan.blocks):
            sides = self.sides(plan.sharing, dimension)
            at = sides.index(block)
            even = [side for side in sides if not self.shares(plan.sharing)[dimension] % side]
            nearest = [side for side in even if side < block][-1:] + [side for side in even if side > block][:1]
            nearest += [side for side in sides if side in (2 * block, block / 2)]
            for side in sorted({*sides[max(0, at - 1) : at + 2], *nearest, sides[0], sides[-1]} - {block}):
                changed = self._changed(plan, dimension, side)
                yield self.fitted(changed) if side == sides[-1] else changed

    def _changed(self, plan: GroupPlan, dimension: int, side: int) -> GroupPlan:
        return self.plan(plan.sharing, (*plan.blocks[:dimension], side, *plan.blocks[dimension + 1 :]))

    def _priced(self, looped: frozenset[int], dealt: tuple[Pair, ...], halved: TileTerm | None) -> PricedLowering:
        lowering = GroupLowering(self.registers, looped, dict(dealt), halved, self._transfers)
        found, formats = (
            list(tasks(lowering.program)),
            {name: buffer.precision for name, buffer in lowering.writer.buffers.items()},
        )
        products = [pair for op, _ in found if isinstance(op, DstSweep) for pair in factor_buffers(op)]
        needed: list[Fidelity] = [full_fidelity(formats[a], formats[b]) for a, b in products]
        fidelity: Fidelity = max(needed, key=PASSES.__getitem__) if needed else "hifi2"
        fidelity = self.target.safe_fidelity(fidelity, Precision.Fp32)
        pricing = Pricing(found, formats, self.terms.tensors, self.target, self.options.fidelity or fidelity)
        return PricedLowering(lowering, pricing, {op.buffer: op for op, _ in found if isinstance(op, Gather | Scatter)})

    def _plan(self, sharing: CoreSharing, blocks: Blocks) -> GroupPlan:
        counts = tuple(map(ceil_div, self.shares(sharing), blocks))
        looped = frozenset(dimension for dimension, count in enumerate(counts) if count > 1)
        priced = self.priced(looped, (), None)
        parts = {
            each: max(sharing.splits[each], sharing.grid.split[1] * (each == sharing.across))
            for each in priced.lowering.divisible
        }
        # Cores work in step, so they can leave out most where their blocks under a mask are neighbours.
        masked = {name for mask in priced.lowering.masks.values() for test in mask.tests for name in test.unknowns}
        dealt = tuple((each, n) for each, n in parts.items() if n > 1 and each in looped and f"#{each}" in masked)
        plans: list[GroupPlan] = []
        for halved in (None, *self._halvable(sharing, blocks)):
            priced = self.priced(looped, dealt, halved)
            pitched = [op for op in priced.transfers.values() if op.pitch]
            layouts = (
                tuple((op.buffer, plane_of(op, blocks[op.columns or 0] * TILE, gaps)) for op in pitched)
                for gaps in (False, True)
            )
            plan = GroupPlan(0.0, 0.0, sharing, blocks, counts, priced, {})
            plans += [self._costed(plan._replace(planes=dict(each)), parts) for each in dict.fromkeys(layouts)]
            if plans[0].excess or self._is_hopeless(plans[0]):
                break
        return min(plans, key=_rank)

    def _halvable(self, sharing: CoreSharing, blocks: Blocks) -> list[TileTerm]:
        """Where a team is one line, both engines can multicast along it: the largest operand that it shares, if any."""
        lines = [
            each for each, cores in zip((sharing.down, sharing.across), sharing.grid.split, strict=True) if cores > 1
        ]
        sizes = {
            term: prod(blocks[each] for each in own)
            for term, (along, own) in self._operands.items()
            if len(lines) == 1 and lines[0] not in own and not blocks[along] % 2
        }
        return [term for term in sorted(sizes, key=sizes.__getitem__)[-1:] if sizes[term] >= LIKELY_TILES]

    def _tiled_operands(self) -> Iterator[tuple[TileTerm, tuple[int, frozenset[int]]]]:
        """Those that one product reads in tiles with no padding along its sum; that dimension; and all of their own."""
        dimensions = self.dimensions
        for fold in self.terms.folds:
            for term in dimensions.factors(fold):
                (along,), tensor = (
                    dimensions.tiled_of(fold.over),
                    term.layout and self.terms.tensors.get(term.layout.tensor),
                )
                whole = len(self.registers.users[term]) == 1 and not dimensions.sizes[along] % TILE
                if whole and tensor and tensor.paging and tensor.precision.bits <= 16:
                    yield term, (along, dimensions.of(term.variables))

    def _costed(self, plan: GroupPlan, parts: dict[int, int]) -> GroupPlan:
        """`parts` are those that each dimension is shared out in."""
        blocks, counts, priced, shapes = plan.blocks, plan.counts, plan.priced, {}
        for name, (_, frame, _, halves) in priced.lowering.writer.buffers.items():
            rows, columns = (1 if each is None else blocks[each] // (1 + (each == halves)) for each in frame)
            if plane := plan.planes.get(name):
                columns = columns * priced.transfers[name].pitch // plane
            shapes[name] = rows, columns
        loops = {counter: counts[dimension] for counter, dimension in priced.lowering.writer.loops.items()}
        in_place = self._in_place(plan, shapes, loops)
        own = ((name, buffer) for name, buffer in priced.lowering.writer.buffers.items() if name not in in_place)
        size = sum(prod(shapes[name]) * buffer.depth * tile_bytes(buffer.precision) for name, buffer in own)
        if any(op.cached for op in priced.transfers.values()):
            size += CACHES * CACHE_TILES * tile_bytes(Precision.Bf16)
        excess = max(size / self.l1_bytes, 1 + max(0, len(shapes) + CACHES - self.target.core.circular_buffers)) - 1
        plan = plan._replace(excess=excess, shapes=shapes, in_place=in_place)
        if excess:
            return plan
        spans = {each: counts[each] * blocks[each] for each in priced.lowering.divisible}
        useful = {each: self.extents[each] / (span * parts[each]) for each, span in spans.items()}
        last = {first_of(each): priced.lowering.first(each, n - 1, counts[each]) for each, n in parts.items()}
        found = {counter: guards(mask, blocks, loops, last) for counter, mask in priced.lowering.masks.items()}
        means = {
            name: mean_iterations(Loop(name, loops[name], (), each), loops, self.terms.graph)
            for name, each in found.items()
        }
        work = priced.pricing.work({**loops, **means}, shapes, useful, plan.planes, in_place)
        plan = plan._replace(guards=found, floor=self.target.timing.launch_cycles + work.computes)
        fed = self._fed(plan, work, spans)
        plan = next(fed) if self._is_hopeless(plan) else min(fed, key=_rank)
        self._least = min(self._least, plan.cycles)
        return plan

    def _is_hopeless(self, plan: GroupPlan) -> bool:
        """Whether no way to feed it could beat the best so far. It may still lead to a plan that does."""
        return self.objective.is_time and plan.floor > self._least

    def _in_place(self, plan: GroupPlan, shapes: dict[str, Pair], loops: dict[str, int]) -> dict[str, int]:
        """A loop that may leave out iterations would lose its place in the shard."""
        lowering, found = plan.priced.lowering, dict[str, int]()
        for op, counters in plan.priced.pricing.tasks:
            if not isinstance(op, Gather | Scatter) or not lowering.masks.keys().isdisjoint(counters):
                continue
            tensor = self.terms.tensors.get(op.window.tensor)
            if (
                not tensor
                or not tensor.shard
                or tensor.role == "inout"
                or lowering.writer.buffers[op.buffer].halves is not None
            ):
                continue
            if (steps := self._site_steps(plan.sharing)) is None:
                break
            shares = {first_of(n): (lowering.first(n, 1, plan.counts[n]), step) for n, step in steps.items()}
            if depth := slots_in_shard(op, tensor, shapes[op.buffer], [(n, loops[n]) for n in counters], shares):
                found[op.buffer] = depth
        return found

    def _fed(self, plan: GroupPlan, work: CoreWork, spans: dict[int, int]) -> Iterator[GroupPlan]:
        """Each choice of engines and NOCs. An engine multicasts to one rectangle, with two semaphores a buffer."""
        sharing, target, transfers = plan.sharing, self.target, plan.priced.transfers
        uses = Counter(op.window.tensor for op in transfers.values())
        feeds, lines, banked = {}, dict[str, bool](), dict[str, Pair]()
        for move in sorted(work.moves, key=lambda move: -move.times * move.size):
            op, feed = transfers[move.buffer], Feed(0 if move.writes else 1)
            tensor = self.terms.tensors.get(op.window.tensor)
            row = sharing.along_row(op) if isinstance(op, Gather) else None
            if row is not None and 2 * len(lines) + 2 <= target.core.semaphores:
                lines[move.buffer], feed = row, Feed(1, sharing.grid.split[row])
            elif tensor and tensor.shard and sharing.is_in_order(target):
                parts = [(each, sharing.splits[each], span) for each, span in spans.items()]
                feed = feed._replace(local=local_share(op, tensor, tuple(parts)))
            elif tensor and uses[tensor.name] == 1 and (shard := bank_shard(op, tensor, sharing, spans)):
                banked[tensor.name], feed = shard, Feed(1, 1, busiest_bank(tensor, shard, target))
            feeds[move.buffer] = feed
        for written in _writers_shares(lines):
            fed = feeds | {name: feeds[name]._replace(engine=0) for name in written}
            for noc in (0,) if banked or not written else (0, 1):
                chosen = plan._replace(feeds=fed, reader_noc=noc, banked=banked)
                costs = group_cost(work, fed, noc, 0.0, cores := sharing.grid.cores, target)
                yield chosen._replace(cycles=self._score(plan, costs))
                from_dram, from_cores = 2 * costs.dram > costs.cycles, SWAP_SHARE * costs.between_cores > costs.cycles
                periods = (*SWAP_PERIODS * from_dram, *(2,) * from_cores)
                for swapped in self._swaps(sharing, periods) if not (noc or sharing.beside) else ():
                    both = self._score(plan, group_cost(work, fed, noc, len(swapped) / cores, cores, target))
                    yield chosen._replace(cycles=both * (UNMEASURED_HANDICAP if from_dram else 1), swapped=swapped)

    def _score(self, plan: GroupPlan, costs: GroupCost) -> float:
        if self.objective.is_time:
            return costs.cycles + HIDDEN_DRAM_WEIGHT * costs.dram_bytes / self.target.dram_bytes_per_cycle
        own = _core_events(plan, self.target.dst_tiles(Precision.Fp32))
        counts = {event: count * plan.sharing.grid.cores for event, count in own.items()}
        return self.objective.cost(costs.cycles, counts | {events.dram_bytes(self.target.dram.tier): costs.dram_bytes})

    def _swapped(self, sharing: CoreSharing, periods: tuple[int, ...]) -> set[frozenset[int]]:
        cores = sharing.cores(self.target) if periods else []
        return {frozenset(units) for period in periods if (units := sharing.swapped(cores, period))}

    def _pinned(self) -> dict[int, int]:
        """`--tile` is the block of the results, and `--tile-k` that of the products' sums."""
        options, sizes, pinned = self.options, self.dimensions.sizes, {}
        tiled = [each for each in divisible(self.registers) if each < self.dimensions.tiled]
        for dimension, side in zip(tiled, (options.tile[0], options.tile[-1]) if options.tile else (), strict=False):
            pinned[dimension] = in_tiles(side, sizes[dimension], "tile")
        for term in self.terms.folds if options.tile_k else ():
            for dimension in self.dimensions.tiled_of(term.over)[:1]:
                pinned[dimension] = in_tiles(options.tile_k or 0, sizes[dimension], "tile-k")
                if self.extents[dimension] % pinned[dimension]:
                    option = f"--tile-k {options.tile_k}"
                    raise Refused(f"{option} does not divide a sum of {self.extents[dimension]} tiles", [option])
        return pinned


def _writers_shares(lines: dict[str, bool]) -> list[tuple[str, ...]]:
    """The multicasts that the writer may take from the reader. `lines` says which go along rows, the largest first."""
    rows, columns = (tuple(name for name, own in lines.items() if own is row) for row in (True, False))
    if rows and columns:
        return [columns, rows]
    return list(dict.fromkeys([(), (*lines,), (*lines,)[:1], (*lines,)[1:]]))


def _core_events(plan: GroupPlan, dst_tiles: int) -> dict[str, float]:
    """The larger of one core's, with a block's padding. Each slot is written and read, and a product's operands again
    for each subblock."""
    pricing, loops, products, touched = plan.priced.pricing, plan.priced.lowering.writer.loops, 0, 0.0
    for op, counters in pricing.tasks:
        made = prod(plan.shapes[op.buffer]) * prod(plan.counts[loops[each]] for each in counters)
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


@cache
def _block_sides(length: int, divides: bool) -> list[int]:
    """Those that cut a length evenly, and the next even ones up, which a larger subblock divides."""
    even = even_sides(length) | {length}
    if divides:
        return sorted(side for side in even if not length % side)
    return sorted(even | {side + side % 2 for side in even if side > 2})
