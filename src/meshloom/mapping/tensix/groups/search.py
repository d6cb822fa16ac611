"""Finds the sharing and the blocks that the model finds best.

Each likely sharing is tried with a few guesses at its blocks. From the best guess of each of the `FINALISTS`, and from
every guess of the first few of those, the search changes one block at a time for as long as that gains.
"""

from collections.abc import Iterator
from functools import cache
from math import gcd, inf, prod

from meshloom.cost.objective import Objective
from meshloom.cost.tensix.groups import Pricing, tasks
from meshloom.cost.tensix.guards import mean_iterations
from meshloom.cost.tensix.preloads import SlotLoad
from meshloom.design.program import Loop
from meshloom.design.tensix import Pair
from meshloom.design.tensix_groups import (
    CACHE_TILES,
    DstSweep,
    Gather,
    Scatter,
    factor_buffers,
)
from meshloom.errors import Refused, exhausted
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Fidelity, Options
from meshloom.mapping.tensix.groups.couriers import Courier
from meshloom.mapping.tensix.groups.feeding import Feeder
from meshloom.mapping.tensix.groups.in_place import slots_in_shard
from meshloom.mapping.tensix.groups.lowering import GroupLowering, divisible, first_of
from meshloom.mapping.tensix.groups.masks import guards
from meshloom.mapping.tensix.groups.pieces import OperandCutter, Pieces
from meshloom.mapping.tensix.groups.plan import Blocks, GroupPlan, PricedLowering, rank
from meshloom.mapping.tensix.groups.registers import RegisterAllocator
from meshloom.mapping.tensix.groups.sharing import CoreSharing, sharings
from meshloom.mapping.tensix.groups.windows import TransferPlan, plane_of
from meshloom.mapping.tensix.request import in_tiles
from meshloom.mapping.tensix.storage import even_sides
from meshloom.target.tensix import PASSES, TILE, full_fidelity, tile_bytes

TRIED_SHARINGS, TRIED_STREAMS, TRIED_SHARES, FINALISTS, THOROUGH = 16, 12, 10, 5, 3
MOST_GAIN = 1.25
"""Other blocks seldom make the compute engine's own work so many times shorter."""
FEEDS_GAIN = 2
"""A second engine and a second NOC at most halve the time."""
MOST_EXCESS = 0.5
"""Pieces seldom make a plan fit that is so much too large without them."""
LIKELY_TILES = 8
"""A block about so many tiles long hides its latencies, and does not delay the start by much."""
CACHES = 2
"""Circular buffers that are left for the engines' caches."""


def search(registers: RegisterAllocator, options: Options, l1_bytes: int, courier: Courier | None) -> GroupPlan:
    """`l1_bytes` are those that the circular buffers may take."""
    space = _GroupSpace(registers, options, l1_bytes, courier)
    every = list(sharings(registers.dimensions, divisible(registers), space.target, options.par))
    if not every:
        raise Refused(f"no arrangement of {options.par} cores suits this work", [f"--par {options.par}"])
    every.sort(key=lambda sharing: (prod(space.shares(sharing)), sharing.grid.cores))
    plain = [each for each in every if not each.beside]
    likely = [each for each in plain if not each.cuts_tiled][:TRIED_SHARINGS]
    likely += space.varied(sorted(plain, key=space.streaming)) if registers.multiplied else []
    likely = [*dict.fromkeys(likely), *filter(space.is_thin, every)]
    guessed = (sorted(space.guesses(each), key=rank) for each in likely if each.beside or space.may_win(each))
    ranked = sorted(guessed, key=lambda plans: rank(plans[0]))
    finalists = [plans for plans in ranked if not plans[0].sharing.beside][:FINALISTS]
    starts = [*(plans[0] for plans in finalists), *(plans[0] for plans in ranked if plans[0].banked)]
    starts += [plan for plans in finalists[:THOROUGH] for plan in plans[1:] if not plan.excess]
    best = min(
        (space.improved(plan) for plan in starts if plan is starts[0] or plan.banked or not space.is_far(plan)),
        key=rank,
    )
    if best.excess:
        needed, name = len(best.shapes) + CACHES, "the smallest blocking"
        if needed > (most := space.target.core.circular_buffers):
            raise exhausted(name, "circular buffers", needed, most)
        raise exhausted(name, "L1 bytes on a core", round((1 + best.excess) * l1_bytes), l1_bytes)
    return best


class _GroupSpace:
    def __init__(self, registers: RegisterAllocator, options: Options, l1_bytes: int, courier: Courier | None) -> None:
        self.registers, self.options, self.l1_bytes, self.courier = registers, options, l1_bytes, courier
        self.terms, self.dimensions, self.target = registers.terms, registers.dimensions, registers.terms.target
        self.extents = [self.dimensions.extent(each) for each in range(len(self.dimensions.sizes))]
        self.folded = self.dimensions.of(self.terms.folded)
        self._transfers: dict[object, TransferPlan] = {}
        self.priced, self.plan = cache(self._priced), cache(self._plan)
        self._site_steps = cache(lambda sharing: None if sharing.beside else sharing.site_steps(self.target))
        self._least, self._product_cycles, self._senders = inf, 0, cache(self._count_senders)
        self._preload_choices = cache(lambda *loads: courier.choices(dict(loads), self.target) if courier else [])
        self.cutter = OperandCutter(registers, courier.weights if courier else frozenset())
        self.pinned, self.objective = self._pinned(), Objective(self.target, options.minimize)
        self.feeder = Feeder(self.terms, self.objective, may_carry=bool(courier))

    def shares(self, sharing: CoreSharing) -> list[int]:
        return list(map(ceil_div, self.extents, sharing.splits))

    def varied(self, ranked: list[CoreSharing]) -> list[CoreSharing]:
        """The first few, and the first that gives a core each of a few shares. On a large grid, the first few may
        differ only in their idle cores."""
        firsts = dict[Blocks, CoreSharing]()
        for sharing in ranked:
            firsts.setdefault(tuple(self.shares(sharing)), sharing)
        return [*ranked[:TRIED_STREAMS], *list(firsts.values())[:TRIED_SHARES]]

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
        length = ceil_div(self.extents[dimension], sharing.splits[dimension])
        return _block_sides(length, dimension in self.folded, self.cutter.runs.get(dimension, 1))

    def may_win(self, sharing: CoreSharing) -> bool:
        """Not if a core's share of the products alone takes longer than the best plan so far."""
        shares, products = self.shares(sharing), (fold for fold in self.terms.folds if self.dimensions.factors(fold))
        count = sum(prod(shares[n] for n in self.dimensions.of(fold.args[0].variables)) for fold in products)
        is_plain = self.objective.is_time and not self.registers.hidden
        return not is_plain or count * self._product_cycles < self._least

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
            plan = min(smaller, key=rank)
        return plan

    def improved(self, plan: GroupPlan) -> GroupPlan:
        while rank(best := min(self._neighbours(plan), key=rank, default=plan)) < rank(plan):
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

    def _priced(self, looped: frozenset[int], dealt: tuple[Pair, ...], pieces: Pieces) -> PricedLowering:
        lowering = GroupLowering(self.registers, looped, dict(dealt), dict(pieces), self._transfers)
        found, formats = (
            list(tasks(lowering.program)),
            {name: buffer.precision for name, buffer in lowering.writer.buffers.items()},
        )
        products = [pair for op, _ in found if isinstance(op, DstSweep) for pair in factor_buffers(op)]
        needed: list[Fidelity] = [full_fidelity(formats[a], formats[b]) for a, b in products]
        fidelity: Fidelity = max(needed, key=PASSES.__getitem__) if needed else "hifi2"
        fidelity = self.target.safe_fidelity(fidelity, Precision.Fp32)
        self._product_cycles = self.target.core.pass_cycles * PASSES[self.options.fidelity or fidelity]
        pricing = Pricing(found, formats, self.terms.tensors, self.target, self.options.fidelity or fidelity)
        transfers = {op.buffer: op for op, _ in found if isinstance(op, Gather | Scatter)}
        return PricedLowering(lowering, pricing, transfers, {n: lowering.writer.buffers[n].depth for n in transfers})

    def _plan(self, sharing: CoreSharing, blocks: Blocks) -> GroupPlan:
        counts = tuple(map(ceil_div, self.shares(sharing), blocks))
        looped = frozenset(dimension for dimension, count in enumerate(counts) if count > 1)
        priced = self.priced(looped, (), ())
        parts = {
            each: max(sharing.splits[each], sharing.grid.split[1] * (each == sharing.across))
            for each in priced.lowering.divisible
        }
        # Cores work in step, so they can leave out most where their blocks under a mask are neighbours.
        masked = {name for mask in priced.lowering.masks.values() for test in mask.tests for name in test.unknowns}
        dealt = tuple((each, n) for each, n in parts.items() if n > 1 and each in looped and f"#{each}" in masked)
        plans: list[GroupPlan] = []
        for pieces in self.cutter.choices(sharing, blocks):
            priced = self.priced(looped, dealt, pieces)
            buffers = priced.lowering.writer.buffers
            widths = [(op, buffers[name].sides(blocks)[1] * TILE) for name, op in priced.transfers.items() if op.pitch]
            layouts = (tuple((op.buffer, plane_of(op, width, gaps)) for op, width in widths) for gaps in (False, True))
            plan = GroupPlan(0.0, 0.0, sharing, blocks, counts, priced, {})
            for planes in dict.fromkeys(layouts):
                plans += (self._costed(each, parts) for each in self._shaped(plan._replace(planes=dict(planes))))
            if all(map(self._is_lost, plans)) or any(map(self._is_at_floor, plans)):
                break
        return min(plans, key=rank)

    def _shaped(self, plan: GroupPlan) -> Iterator[GroupPlan]:
        """With its slots' shapes, for each choice of the buffers that are preloaded."""
        blocks, priced, shapes = plan.blocks, plan.priced, {}
        for name, buffer in priced.lowering.writer.buffers.items():
            rows, columns = buffer.sides(blocks)
            if plane := plan.planes.get(name):
                columns = columns * priced.transfers[name].pitch // plane
            shapes[name] = rows, columns
        plan = plan._replace(shapes=shapes)
        if not (courier := self.courier):
            yield plan
            return
        loads = {}
        for op, counters in priced.pricing.tasks:
            if isinstance(op, Gather) and courier.can_load(op) and priced.lowering.masks.keys().isdisjoint(counters):
                row, buffer = plan.sharing.along_row(op), priced.lowering.writer.buffers[op.buffer]
                if senders := self._senders(plan.sharing, row):
                    load = SlotLoad(*shapes[op.buffer], buffer.precision, senders, row is not None)
                    loads[op.buffer] = load, plan.bytes_of(op.buffer)
        yield from (plan._replace(early=each) for each in self._preload_choices(*loads.items()))

    def _count_senders(self, sharing: CoreSharing, along_row: bool | None) -> int:
        """0 unless the courier has a core among those that share each block. It cannot read a bank's shard."""
        assert self.courier
        sites, columns = self.courier.sites, self.target.mesh.cols
        lines = [] if sharing.beside else sharing.lines(along_row, self.target)
        return len(lines) * all(any(core.y * columns + core.x in sites for core in line) for line in lines)

    def _costed(self, plan: GroupPlan, parts: dict[int, int]) -> GroupPlan:
        """`parts` are those that each dimension is shared out in."""
        blocks, counts, priced, shapes = plan.blocks, plan.counts, plan.priced, plan.shapes
        loops = {counter: counts[dimension] for counter, dimension in priced.lowering.writer.loops.items()}
        in_place = self._in_place(plan, shapes, loops)
        laid = in_place.keys() | plan.preloaded
        size = sum(plan.bytes_of(name) for name in shapes if name not in laid)
        if any(op.cached for op in priced.transfers.values()):
            size += CACHES * CACHE_TILES * tile_bytes(Precision.Bf16)
        excess = max(size / self.l1_bytes, 1 + max(0, len(shapes) + CACHES - self.target.core.circular_buffers)) - 1
        plan = plan._replace(excess=excess, in_place=in_place)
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
        work = priced.pricing.work({**loops, **means}, shapes, useful, plan.planes, in_place, priced.depths | in_place)
        plan = plan._replace(guards=found, floor=self.feeder.floor(plan, work))
        fed = self.feeder.choices(plan, work, spans, self.l1_bytes - size, self._least)
        plan = next(fed)
        is_open = not self._is_hopeless(plan) and not (
            self.objective.is_time and plan.cycles > FEEDS_GAIN * self._least
        )
        while is_open and not self._is_at_floor(plan) and (other := next(fed, None)):
            plan = min(plan, other, key=rank)
        self._least = min(self._least, plan.cycles)
        return plan

    def _is_lost(self, plan: GroupPlan) -> bool:
        """Whether pieces could not save it, which take less of L1 and of the courier's time."""
        return plan.excess > MOST_EXCESS or (self.objective.is_time and plan.floor - plan.early.overrun > self._least)

    def _is_at_floor(self, plan: GroupPlan) -> bool:
        return self.objective.is_time and not plan.excess and plan.cycles <= plan.floor + 1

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
                or lowering.writer.buffers[op.buffer].pieces > 1
            ):
                continue
            if (steps := self._site_steps(plan.sharing)) is None:
                break
            shares = {first_of(n): (lowering.first(n, 1, plan.counts[n]), step) for n, step in steps.items()}
            if depth := slots_in_shard(op, tensor, shapes[op.buffer], [(n, loops[n]) for n in counters], shares):
                found[op.buffer] = depth
        return found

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


@cache
def _block_sides(length: int, divides: bool, run: int) -> list[int]:
    """Those that cut a length evenly, and the next even ones up, which a larger subblock divides. One that `divides`
    it must not cut a window's runs of so many tiles into shreds."""
    even = even_sides(length) | {length}
    if divides:
        return sorted(side for side in even if not length % side and 2 * gcd(side, run) >= min(side, run))
    return sorted(even | {side + side % 2 for side in even if side > 2})
