"""Ranks the schedules of one run of statements with the model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from math import ceil, lcm, prod
from typing import NamedTuple

from msgspec import structs

from meshloom.cost.cells.phase import PhaseModel
from meshloom.design.design import Phase
from meshloom.errors import BadInput, Refused
from meshloom.mapping.lowering.dependence import Access, accesses, carry_hindrance, hindrance, memory_hindrance
from meshloom.mapping.lowering.linear import on_indexes
from meshloom.mapping.lowering.nest import Loop, around, depth, loops
from meshloom.mapping.lowering.order import Ordered
from meshloom.mapping.rdu.cells import lower_bounds, relays, tiling
from meshloom.mapping.rdu.cells.netlist import Netlist
from meshloom.mapping.rdu.cells.plan import Choice, Part, Plan
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.pnr import Unroutable
from meshloom.pnr.bounds import check_ports, check_sites

TILES, TILES_EACH = 64, 24
"""Tiles in all and for each instance: enough that the first load and the last store are a small share of the run."""
LEAST_TILE_WORDS = 256
LEAST_BUSY = 16
"""An instance with fewer cycles of work does not pay for the merging of its result."""
ROOM = 0.85
"""The share of a kind of unit that instances may take and still be likely to route."""
UNIT_COST, DIRECT_LOAD_COST, DIRECT_STORE_COST = 0.0005, 0.15, 0.04
"""What the ranking adds for each unit, and for streaming with no buffer to ride out the DRAM's stalls. Nothing waits
for a store, so that costs less."""
GOOD_ENOUGH = 1.06
SHORT_PHASE, NEAR_ENOUGH = 10_000, 1.25
"""Loops are not worth transforming in a phase of fewer cycles, nor in one this near to its arrays' time in the DRAM."""


class Candidate(NamedTuple):
    draft: Netlist
    model: PhaseModel

    @property
    def cost(self) -> float:
        unbuffered = (each for each in self.draft.plan.storages if each.box is None)
        risk = max((DIRECT_LOAD_COST if any(each.copies) else DIRECT_STORE_COST for each in unbuffered), default=0)
        return self.model.cycles * (1 + UNIT_COST * len(self.model.phase.units) + risk)


class Search:
    """`candidates` are those that fit the chip. If there are none, `refusal` says why."""

    def __init__(self, problem: CellsProblem, part: Part) -> None:
        self.problem, self.part, self.forms = problem, part, problem.forms
        self.nest, self.after = part.lowered(problem, {}, {})
        for loop in loops(self.nest.body):
            if (values := self.forms.values(loop)) and abs(values.stop - values.start) >= 2**63:
                raise BadInput("the range of this loop does not fit 64 bits", loop.span)
        self.tops = [item for item in self.nest.body if isinstance(item, Loop)]
        steps = Ordered(self.nest.body, self.nest.outputs.values(), self.forms, fuse=False).steps
        self.found = [access for items in steps.values() for access in accesses(items, self.forms)]
        self.chain = tiling.chain(self.tops, self.forms) if self.found else []
        self.candidates: list[Candidate] = []
        self.refusal: Refused | None = None
        try:
            self._search()
            self._stream_results()
        except Refused as refusal:
            self.refusal = refusal

    @property
    def empty(self) -> bool:
        return not self.nest.body and not self.nest.outputs

    @property
    def cost(self) -> float:
        return min((candidate.cost for candidate in self.candidates), default=float("inf"))

    @property
    def is_slow(self) -> bool:
        best = min(self.candidates, key=lambda candidate: candidate.cost, default=None)
        return best is not None and best.model.cycles > max(SHORT_PHASE, NEAR_ENOUGH * best.model.compulsory_cycles)

    def routed(self) -> Phase:
        """The best candidate that routes. One that does not gives way to a narrower one. It alone is then left."""
        narrowed = ""
        while self.candidates:
            best = min(self.candidates, key=lambda candidate: candidate.cost)
            self.candidates.remove(best)
            choice = best.draft.plan.choice
            try:
                phase = best.draft.routed(best.model)
            except Refused as failure:
                self.refusal = failure
                narrowed = f"{len(best.model.phase.units)} units did not route ({'; '.join(failure.missing)})"
                if choice.par > 1 and not self.problem.options.par:
                    self._try(self._widened(choice, choice.par * 3 // 4))
                elif (copies := max((len(each.copies) for each in best.draft.plan.storages), default=1)) > 1:
                    self._try(replace(choice, copies=copies // 2))
                continue
            self.candidates = [best]
            schedule = structs.replace(phase.schedule, must_take=lower_bounds.least_cycles(self.problem, self.nest))
            return structs.replace(phase.rescheduled(schedule), narrowed=narrowed)
        assert self.refusal
        raise self.refusal

    def _search(self) -> None:
        pinned = bool(self.tops and (self.problem.tile or (self.problem.options.par or 1) > 1))
        for lanes in self._lane_choices():
            for levels in self._level_choices(pinned):
                settled = self._spread(Choice(lanes, tuple(loop.number for loop in self.tops), (1,) * levels))
                if any(each.model.cycles < GOOD_ENOUGH * each.model.compulsory_cycles for each in self.candidates):
                    return
                if settled:
                    break
            if not pinned:
                self._try(Choice(lanes))

    def _stream_results(self) -> None:
        """A buffer drains only once its tile is whole. Where the last one's wait shows, results may go straight out."""
        if not self.candidates:
            return
        draft, model = min(self.candidates, key=lambda candidate: candidate.cost)
        results = {each.array.name for each in draft.plan.storages if not each.copies and not each.fills_drain}
        tails = {each.array for each in model.streams if each.cycles / each.blocks > DIRECT_STORE_COST * model.cycles}
        if results & tails:
            self._try(replace(draft.plan.choice, direct=draft.plan.choice.direct | results & tails))

    def _level_choices(self, pinned: bool) -> range:
        if self.problem.tile and self.tops:
            return range(len(self.problem.tile), len(self.problem.tile) + 1)
        dealt = not self.found and len(self.tops) == 1 and not self.problem.options.as_written
        return range(1, 2 if dealt else max(pinned, len(self.chain)) + 1)

    def _spread(self, choice: Choice) -> bool:
        """Tries one instance, then as many as bring its busiest stage down to the DRAM's pace. True if cutting a
        further level into tiles could not help."""
        pinned = self.problem.options.par
        single = self._try(self._widened(choice, pinned or 1))
        if single is None:
            return False
        plan, model = single.draft.plan, single.model
        if plan.hindrance:
            return any(map(carry_hindrance, self.tops))
        wanted = min(self._room(single), ceil(model.busiest / max(model.dram_cycles, LEAST_BUSY) - 0.02))
        hopeless = max(model.busiest / max(wanted, 1), model.dram_cycles) * GOOD_ENOUGH > self.cost
        par = 1 if pinned or hopeless else wanted
        while par > 1 and self._try(wider := self._widened(choice, par)) is None:
            par = wider.par * 3 // 4
        if par > 3 and model.busiest / par < model.slowest.op.latency * 2:
            self._try(self._widened(choice, par // 2))
        finest = self._finest(choice)
        roomy = prod(level.chunks for level in finest) >= TILES_EACH * max(wanted, 2)
        return roomy and self._fits(finest, []) and all(each.box for each in plan.storages)

    def _room(self, single: Candidate) -> int:
        """How many such instances the chip is likely to route. They share the loads that do not move."""
        used = Counter(unit.kind for unit in single.model.phase.units)
        shared = Counter(ag=sum(not each.per_tile and each.box is not None for each in single.draft.plan.storages))
        graph = self.problem.target.graph
        return min(int((graph.count(kind) * ROOM - shared[kind]) / count) for kind, count in (used - shared).items())

    def _try(self, choice: Choice) -> Candidate | None:
        """Adds the choice, and its variants that keep more on the chip. Gives the best."""
        if (plain := self._fitted(choice)) is None:
            return None
        found, large = [plain], _reused(plain)
        for count in range(len(large), 0, -1):
            if chained := self._fitted(replace(choice, chained=frozenset(large[:count]))):
                found.append(chained)
        best = min(found, key=lambda candidate: candidate.cost)
        shared = (loads for each in best.draft.plan.storages if each.coherent for loads in each.copies)
        if any(len({load.item.scope for load in loads}) < len(loads) for loads in shared):
            copied = replace(choice, chained=best.draft.plan.choice.chained, copied_in_recurrences=True)
            found += filter(None, [self._fitted(copied)])
        return min(found, key=lambda candidate: candidate.cost)

    def _fitted(self, choice: Choice) -> Candidate | None:
        """Adds the choice, with relays, fewer copies or arrays left in DRAM if the memory units call for that."""
        while True:
            try:
                draft = Netlist(Plan(self.problem, self.part, choice))
            except Refused as refusal:
                self.refusal = self.refusal or refusal
                return None
            try:
                builder, graph = draft.builder, self.problem.target.graph
                check_sites(builder.units, graph, self.problem.options.reserved)
                check_ports(builder.units, builder.nets, graph)
            except Unroutable as shortage:
                self.refusal = shortage
                if (eased := _eased(draft, shortage)) is None:
                    return None
                choice = eased
                continue
            self.candidates.append(Candidate(draft, draft.guessed()))
            return self.candidates[-1]

    def _lane_choices(self) -> Iterator[dict[int, int]]:
        """For each depth, innermost first, lanes on the loops nearest to it that can take them. Then none."""
        asked, everything = self.problem.options.lanes, loops(self.nest.body)
        able = [loop for loop in everything if self._takes_lanes(loop)]
        if asked and asked > 1 and everything and not able:
            inner = max(everything, key=depth)
            why = hindrance(inner, self.forms)
            raise Refused(f"--lanes {asked} needs iterations that can run side by side, and {why} keeps them in order")
        seen: list[dict[int, int]] = []
        for wanted in sorted({depth(loop) for loop in able}, reverse=True):
            chosen: list[Loop] = []
            for loop in sorted(able, key=lambda loop: (abs(depth(loop) - wanted), -depth(loop))):
                if not any(loop in around(other) or other in around(loop) for other in chosen):
                    chosen.append(loop)
            lanes = {loop.number: count for loop in chosen if (count := asked or self._most_lanes(loop)) > 1}
            if lanes and lanes not in seen:
                seen.append(lanes)
                yield lanes
        # Lanes can lose where they gather, idle on short rows, or cost more to fold than they save.
        regular = all(on_indexes(form) for access in self.found for form in access.index)
        turns = [self.problem.trips.of(loop.number) for loop in able]
        sure = regular and all(each.counted == "bounds" for each in turns) and any(each.total() > 200 for each in turns)
        if not seen or not (asked or (sure and self.candidates)):
            yield {}

    def _takes_lanes(self, loop: Loop) -> bool:
        """Loops inside it must turn alike on every lane."""
        if hindrance(loop, self.forms):
            return False
        for inner in loops(loop.body):
            terms = [term for bound in inner.bounds for term in self.forms.of(bound).unknowns]
            uneven = any(term is loop.index or (term.op != "index" and loop in around(term.scope)) for term in terms)
            if uneven or not inner.bounds or loop in around(inner.guard.scope):
                return False
        return True

    def _most_lanes(self, loop: Loop) -> int:
        lanes = min(self.problem.lanes, max(1, self.problem.trips.of(loop.number).longest))
        return min(lanes, 2**self.problem.target.pcu.stages) if loop.carries else lanes

    def _widened(self, choice: Choice, par: int) -> Choice:
        """The choice for `par` instances, or for as many fewer as can share its tiles as evenly."""
        finest = self._finest(choice)
        if self.problem.tile:
            finest = [level._replace(size=size) for level, size in zip(finest, self.problem.tile, strict=False)]
        if finest and not self.problem.options.par:
            found = (
                (tiling.rounds(finest, ways), count)
                for count in range(1, par + 1)
                for ways in tiling.splits(finest, count)
            )
            par = min(found)[1]
        return replace(choice, par=par, tile=self.problem.tile or self._tile(choice, finest, par))

    def _finest(self, choice: Choice) -> list[tiling.Level]:
        """The choice's levels with their smallest chunks, or none if it has no tiles. An outer level whose stores
        keep it in order stays whole. Bursts are wasted only to make a tile fit a memory unit, and lanes only to
        give each instance of --par a tile."""
        levels = self.chain[: len(choice.tile)] if len(self.chain) >= len(choice.tile) else []
        whole = self._in_order(levels)
        sizes = {at: self._grain(level, choice.lanes) for at, level in enumerate(levels) if level not in whole}
        narrow = {at: min(size, self._lanes_of(levels[at], choice.lanes)) for at, size in sizes.items()}
        trials = (
            [level._replace(size=each.get(at, level.size)) for at, level in enumerate(levels)]
            for each in (sizes, narrow)
        )
        sizes = narrow if not self._fits(next(trials), []) and self._fits(next(trials), []) else sizes
        while True:
            finest = [level._replace(size=sizes.get(at, level.size)) for at, level in enumerate(levels)]
            if any(tiling.splits(finest, self.problem.options.par or 1)) or max(sizes.values(), default=1) == 1:
                return finest
            sizes = {at: ceil(size / 2) for at, size in sizes.items()}

    def _in_order(self, levels: list[tiling.Level]) -> list[tiling.Level]:
        return [level for level in levels[:-1] if any(memory_hindrance(loop, self.forms) for loop in level.loops)]

    def _tile(self, choice: Choice, levels: list[tiling.Level], par: int) -> tuple[int, ...]:
        """Outer levels are cut as fine as they go, and the last into as many tiles as the run needs. Each tile
        pays again for the trips of a level that stays in order, so under one an instance takes as few as it can."""
        if not levels:
            return (choice.lanes.get(choice.tops[0], 1),) * len(choice.tile)
        last, grain = levels[-1], levels[-1].size
        sizes = [(self._words(access, levels), self._words(access, [])) for access in self.found]
        moving = max((whole for tile, whole in sizes if tile < whole), default=0)
        wanted = par * max(1, min(max(TILES // par, TILES_EACH), moving // (par * LEAST_TILE_WORDS)))
        chunks = ceil((par if self._in_order(levels) else wanted) / prod(level.chunks for level in levels[:-1]))
        size = grain * ceil(len(last.values) / (chunks * grain))
        while size > grain and not self._shares_out([*levels[:-1], last._replace(size=size)], levels, par):
            size = grain * min(size // grain - 1, ceil(size / grain * 0.8))
        return (*(level.size for level in levels[:-1]), size)

    def _shares_out(self, levels: list[tiling.Level], finest: list[tiling.Level], par: int) -> bool:
        return any(tiling.splits(levels, par)) and self._fits(levels, finest)

    def _lanes_of(self, level: tiling.Level, lanes: dict[int, int]) -> int:
        return lcm(*(lanes.get(loop.number, 1) for loop in level.loops))

    def _grain(self, level: tiling.Level, lanes: dict[int, int]) -> int:
        """The least chunk that wastes neither lanes nor bursts."""
        grain = self._lanes_of(level, lanes)
        burst = self.problem.target.dram.burst_bytes // 4
        steps = (
            abs(each.index[-1].coefficient(loop.index)) for each in self.found if each.index for loop in level.loops
        )
        if any(0 < step * abs(level.values.step) < burst for step in steps):
            grain = lcm(grain, burst)
        return min(grain, len(level.values))

    def _words(self, access: Access, levels: list[tiling.Level]) -> int:
        return tiling.words(tiling.footprint(access, self.problem.arrays[access.array].shape, levels, self.forms))

    def _fits(self, levels: list[tiling.Level], finest: list[tiling.Level]) -> bool:
        """Whether a memory unit holds three tiles of every array, as far as the `finest` tiles would help."""
        for access in self.found:
            size = self._words(access, levels)
            too_large = (
                3 * size * self.problem.arrays[access.array].precision.bytes > self.problem.target.pmu.kib * 1024
            )
            if too_large and (not finest or size > self._words(access, finest)):
                return False
        return True


def _reused(candidate: Candidate) -> list[str]:
    """The arrays that are left in DRAM and moved several times over, or written and read back. The smallest come
    first, as far as the chip holds them."""
    plan, moved = candidate.draft.plan, Counter[tuple[str, bool]]()
    for path in candidate.model.paths:
        moved.update({key: round(size) for key, size in path.work.bytes.items()})
    sizes = {}
    for storage in plan.storages:
        name, size = storage.array.name, prod(storage.array.shape) * storage.array.precision.bytes
        is_reused = moved[name, False] + moved[name, True] > 2.5 * size or (storage.stores and any(storage.copies))
        if storage.box is None and name not in plan.choice.direct and is_reused:
            sizes[name] = size
    names = sorted(sizes, key=sizes.__getitem__)
    room = plan.problem.target.sram_bytes / plan.choice.par
    return [name for name, total in zip(names, accumulate(sizes[name] for name in names), strict=True) if total <= room]


def _eased(draft: Netlist, shortage: Unroutable) -> Choice | None:
    """The next choice to try when memory units, or the ports of one, run out."""
    choice, storages = draft.plan.choice, [each for each in draft.plan.storages if each.box is not None]
    crowded = draft.array_on(shortage.resource.partition(" of ")[2])
    if crowded and crowded not in choice.direct:
        key = crowded, shortage.network
        count, most = choice.relayed.get(key, 1), len(relays.operands(draft.plan.cut, *key))
        if count < most:
            return replace(choice, relayed={**choice.relayed, key: min(most, count + shortage.overuse)})
        others = {other: count for other, count in choice.relayed.items() if other[0] != crowded}
        return replace(choice, relayed=others, direct=choice.direct | {crowded})
    if shortage.resource != "pmu sites" or not storages:
        return None
    if (copies := max(len(each.copies) for each in storages)) > 1:
        return replace(choice, copies=copies // 2)
    alone = choice.par == 1 and not choice.chained
    return replace(choice, direct=choice.direct | {storages[-1].array.name}) if alone else None
