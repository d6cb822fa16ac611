"""Ranks the schedules of one run of statements with the model."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, islice
from math import ceil, inf, prod
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from meshloom.cost.cells.phase import PhaseModel
from meshloom.design.design import Phase
from meshloom.errors import BadInput, Refused
from meshloom.ir import walk
from meshloom.mapping.lowering.dependence import accesses, carry_hindrance, hindrance
from meshloom.mapping.lowering.forwarding import waiting_loads
from meshloom.mapping.lowering.linear import on_indexes
from meshloom.mapping.lowering.nest import NestLoop, around, depth, loops
from meshloom.mapping.lowering.order import Ordered
from meshloom.mapping.rdu.capacity import free_sites
from meshloom.mapping.rdu.cells import lower_bounds, relays, sketch, tiling
from meshloom.mapping.rdu.cells.netlist import Netlist
from meshloom.mapping.rdu.cells.passages import Passage
from meshloom.mapping.rdu.cells.pins import Pins, lane_obstacle
from meshloom.mapping.rdu.cells.plan import MAX_COPIES, Choice, Plan
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.mapping.rdu.cells.tile_sizes import TILES_EACH, TileSizes
from meshloom.pnr import Unroutable
from meshloom.pnr.bounds import check_ports, check_sites

LEAST_BUSY = 16
"""An instance with fewer cycles of work does not pay for the merging of its result."""
ROOM = 0.85
"""The share of a kind of unit that instances may take and still be likely to route."""
UNIT_COST, DIRECT_LOAD_COST, DIRECT_STORE_COST = 0.0005, 0.15, 0.04
"""What the ranking adds for each unit, and for streaming with no buffer to ride out the DRAM's stalls. Nothing waits
for a store, so that costs less."""
GOOD_ENOUGH = 1.06
CLOSE, FEW_INSTANCES, MAX_SKETCHES = 1.1, 24, 6
"""Sketches that are so close to the best are tried too, while they are quick to build. Others are only spares."""
SURE_GAIN = 0.75
"""Guessed distances can favour one recurrence over another, but not by as much as this."""
LEAST_WAIT = 0.03
"""The share of a phase's cycles from which a loop's recurrence is worth shortening."""
SHORT_PHASE, NEAR_ENOUGH = 10_000, 1.25
"""Loops are not worth transforming in a phase of fewer cycles, nor in one this near to its arrays' time in the DRAM."""


class Candidate(NamedTuple):
    netlist: Netlist
    model: PhaseModel

    @property
    def cost(self) -> float:
        if self.netlist.plan.choice.pools and self.netlist.plan.is_buffered:
            return sketch.weighed(self.model.cycles, float(len(self.model.phase.units)), self.model.target)
        unbuffered = (each for each in self.netlist.plan.storages if each.box is None)
        risk = max((DIRECT_LOAD_COST if any(each.copies) else DIRECT_STORE_COST for each in unbuffered), default=0)
        return self.model.cycles * (1 + UNIT_COST * len(self.model.phase.units) + risk)

    @property
    def waiting(self) -> dict[int, float]:
        """The loops of some weight whose pace is set by a recurrence that no one compute unit holds, with their shares
        of the cycles. There are none in a short phase, nor in a fused group, whose loops are in order already."""
        model, cycles = self.model, self.model.slowest.work.cycles
        if model.cycles <= SHORT_PHASE or self.netlist.problem.function.is_fused:
            return {}
        paced = (each for each in model.schedule.loops if each.recurrence_ii > max(each.resource_ii, each.memory_ii))
        leaving = (each.loop for each in paced if each.recurrence_ii != model.target.pcu.stages + 1)
        return {loop: share for loop in leaving if (share := cycles.get(loop, 0) / model.cycles) > LEAST_WAIT}

    def routed(self, effort: float) -> Phase:
        return self.netlist.routed(self.model, self.waiting, effort)


_COST = attrgetter("cost")


class Ranking(NamedTuple):
    """Of a search's best candidate. Its `waiting` loops are counted from the passage's first."""

    cost: float
    is_slow: bool
    waiting: Mapping[int, float] = {}


Rankings = dict[Hashable, Ranking]
"""By what a search depends on. The forms of one function share them, since a step leaves most statements alone."""


class PlanSearch:
    """`candidates` are those that fit the chip. If there are none, `refusal` says why. The search is put off for as
    long as `known` answers for it."""

    def __init__(self, problem: CellsProblem, passage: Passage, known: Rankings) -> None:
        self.problem, self.passage, self.forms, self._known = problem, passage, problem.forms, known
        self.nest, self.after = passage.lowered(problem, {}, {})
        for loop in loops(self.nest.body):
            if (values := self.forms.values(loop)) and abs(values.stop - values.start) >= 2**63:
                raise BadInput("the range of this loop does not fit 64 bits", loop.span)
        self.tops = self.nest.tops
        steps = Ordered(self.nest.body, self.nest.outputs.values(), self.forms, fuse=False).steps
        self.found = [access for items in steps.values() for access in accesses(items, self.forms)]
        self.chain = tiling.chain(self.tops, self.forms) if self.found else []
        self.pins = Pins(problem, self.nest)
        self.sizes = TileSizes(problem, self.pins, self.found, self.chain)
        self.candidates: list[Candidate] = []
        self._tried: dict[str, Candidate | None] = {}
        self.refusal: Refused | None = None
        self._is_searched = False

    @property
    def empty(self) -> bool:
        return not self.nest.body and not self.nest.outputs

    @property
    def cost(self) -> float:
        return self._ranking().cost

    @property
    def least(self) -> float:
        """A bound on its cost, with no search. Loops over arrays that cannot be cut into tiles have one instance."""
        counts = (self.problem.trip_counts.of(loop.number) for loop in loops(self.nest.body))
        trips = max((each.total() for each in counts if each.counted == "bounds"), default=0)
        return trips / self.problem.lanes / 2 if self.found and not self.chain else 0

    @property
    def is_slow(self) -> bool:
        return self._ranking().is_slow

    @property
    def waiting(self) -> dict[int, float]:
        return {self._first_loop + loop: share for loop, share in self._ranking().waiting.items()}

    @cached_property
    def _first_loop(self) -> int:
        return len(walk.loops(self.problem.function.body[: self.passage.start]))

    def _ranking(self) -> Ranking:
        if not self._is_searched:
            if (key := self.passage.signature(self.problem, self.nest)) not in self._known:
                self._run()
                self._known[key] = self._ranking()
            return self._known[key]
        if (best := min(self.candidates, key=_COST, default=None)) is None:
            return Ranking(inf, is_slow=False)
        is_slow = best.model.cycles > max(SHORT_PHASE, NEAR_ENOUGH * best.model.compulsory_cycles)
        return Ranking(best.cost, is_slow, {loop - self._first_loop: each for loop, each in best.waiting.items()})

    def _run(self) -> None:
        self._is_searched = True
        try:
            self.pins.check()
            if self._sketch(self.problem.target.pcus):
                return
            self._search()
            self._tighten()
            self._stream_ends()
        except Refused as refusal:
            self.refusal = refusal

    def routed(self, share: float = 1.0) -> Phase:
        """The best candidate that routes. One that does not gives way to a narrower one. It alone is then left. The
        larger its `share` of the function's time, the more placements it gets."""
        narrowed = ""
        if not self._is_searched:
            self._run()
        while self.candidates:
            best = min(self.candidates, key=_COST)
            self.candidates.remove(best)
            choice = best.netlist.plan.choice
            try:
                phase = best.routed(share)
            except Refused as failure:
                self.refusal = failure
                narrowed = f"{len(best.model.phase.units)} units did not route ({'; '.join(failure.missing)})"
                if choice.pools and choice.par > 1:
                    self.candidates, self._tried = [], {}
                    self._sketch(choice.par * 3 // 4)
                elif choice.par > 1 and not self.pins.par:
                    self._try(self.sizes.widened(choice, choice.par * 3 // 4))
                elif (copies := best.netlist.plan.most_copies) > 1:
                    self._try(replace(choice, copies=copies // 2))
                continue
            best, phase = self._unless_no_tighter(best, phase, share)
            self.candidates = [best]
            return self.finished(phase, narrowed)
        assert self.refusal
        raise self.refusal

    def finished(self, phase: Phase, narrowed: str = "") -> Phase:
        schedule = structs.replace(phase.schedule, must_take=lower_bounds.least_cycles(self.problem, self.nest))
        return structs.replace(phase.rescheduled(schedule), narrowed=narrowed)

    @property
    def best(self) -> Candidate:
        return min(self.candidates, key=_COST)

    def narrowed(self, share: float) -> Candidate:
        """The best sketch with that share of the instances, if there is one. The candidates stay as they are."""
        if share >= 1:
            return self.best
        other = copy(self)
        other.candidates, other._tried = [], {}
        return other.best if other._sketch(max(1, int(share * self.best.netlist.plan.choice.par))) else self.best

    def _sketch(self, most: int) -> bool:
        """Tries the cuts that the rough model likes best, for up to so many instances. False if it has no say."""
        problem = self.problem
        regular = all(on_indexes(form) for access in self.found for form in access.index)
        is_free = problem.function.is_fused and not (problem.options.pins_loops or problem.options.ordered_floats)
        if not (is_free and regular and self.chain and len(self.tops) == 1):
            return False
        base = Choice({}, (self.tops[0].number,), (1,) * min(len(self.chain), sketch.MAX_LEVELS), pools=1)
        lanes = sketch.likely_lanes(problem, self.nest, self.found, list(islice(self._lane_choices(), 4)))
        plans = filter(None, (sketch.probes(problem, self.passage, replace(base, lanes=each)) for each in lanes))
        found = [each for own in plans for each in sketch.Sketcher(own, self.free_sites(), ROOM, most).sketches()]
        tried = set[object]()
        for cost, choice in sorted(found, key=_COST):
            if self.candidates and (cost > CLOSE * min(map(_COST, found)) or len(tried) * choice.par > FEW_INSTANCES):
                break
            if (key := (choice.ways, choice.apart, *choice.lanes.items())) not in tried and len(tried) < MAX_SKETCHES:
                tried.add(key)
                self._fitted(choice)
        return bool(self.candidates)

    def free_sites(self) -> dict[str, int]:
        problem = self.problem
        free = {kind: free_sites(problem.target, problem.options, kind) for kind in ("pcu", "pmu", "ag")}
        return free | {"pmu": free["pmu"] - sum(len(problem.homes.sites.get(name, ())) for name in problem.tensors)}

    def _unless_no_tighter(self, best: Candidate, phase: Phase, share: float) -> tuple[Candidate, Phase]:
        """A tight plan has more units to place, so where it promises little, the routes decide."""
        plain = min((each for each in self.candidates if not each.netlist.plan.choice.tight), key=_COST, default=None)
        if best.netlist.plan.choice.tight and plain and best.cost > SURE_GAIN * plain.cost:
            with suppress(Refused):
                if plain.netlist.cycles(other := plain.routed(share)) <= best.netlist.cycles(phase):
                    return plain, other
        return best, phase

    def _search(self) -> None:
        pinned = bool(self.tops and (self.problem.tile or (self.pins.par or 1) > 1))
        placed = (
            frozenset(name for name, each in self.problem.arrays.items() if each.place == at) for at in ("dram", "sram")
        )
        base = Choice({}, direct=next(placed), chained=next(placed))
        tops, ways = tuple(loop.number for loop in self.tops), self.pins.ways if self.found and pinned else ()
        for lanes in self._lane_choices():
            for levels in self._level_choices(pinned):
                settled = self._spread(replace(base, lanes=lanes, tops=tops, tile=(1,) * levels, ways=ways))
                if any(model.cycles < self._good_enough(model.compulsory_cycles) for _, model in self.candidates):
                    return
                if settled:
                    break
            if not pinned and self._least_alone(lanes) < self.cost:
                self._try(replace(base, lanes=lanes))

    def _least_alone(self, lanes: dict[int, int]) -> float:
        """The cycles of one instance with these lanes, however it is tiled: a cycle for each vector of iterations, and
        no fewer than a plan's that had buffers for all."""
        counts = (
            (self.problem.trip_counts.of(loop.number), lanes.get(loop.number, 1)) for loop in loops(self.nest.body)
        )
        vectors = max((each.total(width) // max(lanes.values(), default=1) for each, width in counts), default=0)
        buffered = (
            model.slowest.work.busy
            for netlist, model in self.candidates
            if netlist.plan.choice.lanes == lanes and netlist.plan.choice.par == 1 and netlist.plan.is_buffered
        )
        return max(vectors, min(buffered, default=0) / GOOD_ENOUGH)

    def _good_enough(self, least: float) -> float:
        """The cycles within which nothing much is left to gain, where the work takes `least`. A fused group's time
        also has a configuration and the DRAM's latency in it, which no schedule saves."""
        target = self.problem.target
        if not self.problem.function.is_fused:
            return GOOD_ENOUGH * least
        fixed = target.reconfigure_cycles + target.dram.read_latency + target.dram.write_latency
        return GOOD_ENOUGH * (least + fixed) - target.reconfigure_cycles

    def _tighten(self) -> None:
        """Where the best plan waits for recurrences that cross units, it is tried with those made short."""
        if self.candidates and not self.problem.options.as_written:
            best = min(self.candidates, key=_COST)
            if waiting := best.waiting:
                held_up = [loop for loop in loops(self.nest.body) if loop.number in waiting]
                choice = best.netlist.plan.choice
                forwarded = frozenset(waiting_loads(held_up, self.forms, choice.lanes))
                self._try(replace(choice, tight=True, forwarded=forwarded, relayed={} if forwarded else choice.relayed))

    def _stream_ends(self) -> None:
        """A buffer is used, or drained, only once its tile is whole. Where the wait for the last or the first one
        shows, results may go straight out, and operands come straight in. So may results whose tile would be loaded
        first, only because guards leave holes in it."""
        if self.candidates:
            plan = min(self.candidates, key=_COST).netlist.plan
            if holed := {each.array.name for each in plan.storages if each.fills_drain and not each.copies}:
                self._try(replace(plan.choice, direct=plan.choice.direct | holed))
        for loading, risk in ((False, DIRECT_STORE_COST), (True, DIRECT_LOAD_COST)) if self.candidates else ():
            netlist, model = min(self.candidates, key=_COST)
            one_way = {
                each.array.name
                for each in netlist.plan.storages
                if (not each.stores if loading else not each.copies and not each.fills_drain)
            }
            slow = {each.array for each in model.streams if each.cycles / each.blocks > risk * model.cycles}
            if one_way & slow:
                self._try(replace(netlist.plan.choice, direct=netlist.plan.choice.direct | one_way & slow))

    def _level_choices(self, pinned: bool) -> range:
        if self.problem.tile and self.tops:
            return range(len(self.problem.tile), len(self.problem.tile) + 1)
        first = max(1, len(self.pins.ways))
        dealt = not self.found and len(self.tops) == 1 and not self.problem.options.as_written
        return range(first, (1 if dealt and first == 1 else max(pinned * first, len(self.chain))) + 1)

    def _spread(self, choice: Choice) -> bool:
        """Tries one instance, then as many as bring its busiest stage down to the DRAM's pace. True if cutting a
        further level into tiles could not help."""
        pinned = self.pins.par
        single = self._try(self.sizes.widened(choice, pinned or 1))
        if single is None:
            return False
        plan, model = single.netlist.plan, single.model
        if plan.hindrance:
            return any(map(carry_hindrance, self.tops))
        useful = ceil(model.busiest / max(model.dram_cycles, LEAST_BUSY) - 0.02)
        wanted, copies = min(self._room(single), useful), plan.most_copies
        fewer = ceil(copies / max(1, round(model.busiest / model.slowest.work.busy)))
        if wanted < useful and fewer < copies <= choice.copies == MAX_COPIES and not pinned:
            self._spread(replace(choice, copies=fewer))  # cells that wait for their streams may as well share banks
        hopeless = self._good_enough(max(model.busiest / max(wanted, 1), model.dram_cycles)) > self.cost
        par = 1 if pinned or hopeless else wanted
        while par > 1 and self._try(wider := self.sizes.widened(choice, par)) is None:
            par = wider.par * 3 // 4
        if par > 3 and model.busiest / par < model.slowest.op.latency * 2:
            self._try(self.sizes.widened(choice, par // 2))
        finest = self.sizes.finest(choice)
        roomy = prod(level.chunks for level in finest) >= TILES_EACH * max(wanted, 2)
        return (roomy or hopeless) and self.sizes.fits(finest, []) and plan.is_buffered

    def _room(self, single: Candidate) -> int:
        """How many such instances the chip is likely to route. They share the homes, and the loads that do not move."""
        used = Counter(unit.kind for unit in single.model.phase.units)
        shared = Counter(ag=sum(not each.per_tile and each.box is not None for each in single.netlist.plan.storages))
        free, homes = self.free_sites(), self.problem.homes.sites
        used["pmu"] -= sum(len(homes.get(name, ())) for name in self.problem.tensors)
        fitting = {kind: (free[kind] - shared[kind]) / count for kind, count in (used - shared).items()}
        room = int(ROOM * min(fitting.values()))
        if self.problem.options.tentative:  # between homes, the address generators move little
            room = min(int(x if kind == "ag" else min(x, ceil(ROOM * x))) for kind, x in fitting.items())
        tiled = [len(homes[x.array.name]) for x in single.netlist.plan.storages if x.per_tile and x.array.name in homes]
        return min([room, *tiled])

    def _try(self, choice: Choice) -> Candidate | None:
        """Adds the choice, and its variants that keep more on the chip. Gives the best."""
        if (plain := self._fitted(choice)) is None:
            return None
        found, large = [plain], _reused(plain)
        for count in range(len(large), 0, -1):
            if chained := self._fitted(replace(choice, chained=choice.chained.union(large[:count]))):
                found.append(chained)
        best = min(found, key=_COST)
        shared = (loads for each in best.netlist.plan.storages if each.coherent for loads in each.copies)
        if any(len({load.item.scope for load in loads}) < len(loads) for loads in shared):
            copied = replace(choice, chained=best.netlist.plan.choice.chained, copied_in_recurrences=True)
            found += filter(None, [self._fitted(copied)])
        return min(found, key=_COST)

    def _fitted(self, choice: Choice) -> Candidate | None:
        if (key := repr(choice)) not in self._tried:
            self._tried[key] = self._fit(choice)
        return self._tried[key]

    def _fit(self, choice: Choice) -> Candidate | None:
        """Adds the choice, with relays, fewer copies or arrays left in DRAM if the memory units call for that."""
        while True:
            try:
                netlist = Netlist(Plan(self.problem, self.passage, choice))
            except Refused as refusal:
                self.refusal = self.refusal or refusal
                return None
            try:
                builder, graph = netlist.builder, self.problem.target.graph
                check_sites(builder.units, graph, self.problem.options.reserved)
                check_ports(builder.units, builder.nets, graph)
            except Unroutable as shortage:
                self.refusal = shortage
                if (eased := _eased(netlist, shortage)) is None:
                    return None
                choice = eased
                continue
            self.candidates.append(Candidate(netlist, netlist.guessed()))
            return self.candidates[-1]

    def _lane_choices(self) -> Iterator[dict[int, int]]:
        """For each depth, innermost first, lanes on the loops nearest to it that can take them. Then none."""
        asked, everything, hinted = self.problem.options.lanes, loops(self.nest.body), self.pins.lanes
        given = {loop.number: count for loop, count in hinted.items() if count > 1}
        able = [loop for loop in everything if loop not in hinted and not lane_obstacle(loop, self.forms)]
        if asked and asked > 1 and everything and not able and not hinted:
            inner = max(everything, key=depth)
            why = hindrance(inner, self.forms)
            raise Refused(f"--lanes {asked} needs iterations that can run side by side, and {why} keeps them in order")
        seen: list[dict[int, int]] = []
        for wanted in sorted({depth(loop) for loop in able}, reverse=True):
            chosen = [loop for loop in hinted if loop.number in given]
            for loop in sorted(able, key=lambda loop: (abs(depth(loop) - wanted), -depth(loop))):
                if not any(loop in around(other) or other in around(loop) for other in chosen):
                    chosen.append(loop)
            lanes = {
                loop.number: count
                for loop in chosen
                if (count := hinted.get(loop) or asked or self._most_lanes(loop)) > 1
            }
            if lanes and lanes not in seen:
                seen.append(lanes)
                yield lanes
        # Lanes can lose where they gather, idle on short rows, or cost more to fold than they save.
        regular = all(on_indexes(form) for access in self.found for form in access.index)
        trip_counts = [self.problem.trip_counts.of(loop.number) for loop in able]
        sure = (
            regular
            and all(each.counted == "bounds" for each in trip_counts)
            and any(each.total() > 200 for each in trip_counts)
        )
        if not seen or not (asked or (sure and self.candidates)):
            yield given

    def _most_lanes(self, loop: NestLoop) -> int:
        lanes = min(self.problem.lanes, max(1, self.problem.trip_counts.of(loop.number).longest))
        return min(lanes, 2**self.problem.target.pcu.stages) if loop.carries else lanes


def _reused(candidate: Candidate) -> list[str]:
    """The arrays that are left in DRAM and moved several times over, or written and read back. The smallest come
    first, as far as the chip holds them."""
    plan, moved = candidate.netlist.plan, Counter[tuple[str, bool]]()
    for path in candidate.model.paths:
        moved.update({key: round(size) for key, size in path.work.bytes.items()})
    sizes = {}
    for storage in plan.storages:
        name, size = storage.array.name, storage.array.bytes
        is_reused = moved[name, False] + moved[name, True] > 2.5 * size or (storage.stores and any(storage.copies))
        if storage.box is None and name not in plan.choice.direct and is_reused:
            sizes[name] = size
    names = sorted(sizes, key=sizes.__getitem__)
    room = plan.problem.target.sram_bytes / plan.choice.par
    return [name for name, total in zip(names, accumulate(sizes[name] for name in names), strict=True) if total <= room]


def _eased(netlist: Netlist, shortage: Unroutable) -> Choice | None:
    """The next choice to try when memory units, or the ports of one, run out."""
    choice, storages = netlist.plan.choice, [each for each in netlist.plan.storages if each.box is not None]
    crowded = netlist.array_on(shortage.unit)
    if crowded and crowded not in choice.direct:
        key = crowded, shortage.network
        count, most = choice.relayed.get(key, 1), len(relays.operands(netlist.plan.partition, *key))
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
