"""A plan with units and nets. It is timed once with guessed distances, to rank it, and again when it is routed."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count, product
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from meshloom.cost.cells.phase import PhaseModel
from meshloom.cost.cells.streams import GUESSED_HOPS
from meshloom.design.access import Affine
from meshloom.design.cells import LoopFacts, LoopSchedule, Share
from meshloom.design.design import Channel, Phase
from meshloom.design.program import Signal, Wait
from meshloom.design.wiring import Wiring
from meshloom.errors import Refused
from meshloom.ir.formats import Array
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.lowering.dependence import hindrance
from meshloom.mapping.lowering.nest import NestLoop, NestValue, loops
from meshloom.mapping.rdu.cells import records, tiling
from meshloom.mapping.rdu.cells.boxes import COMPUTE, STORE
from meshloom.mapping.rdu.cells.datapath import Datapath, walk_steps
from meshloom.mapping.rdu.cells.instances import Instance
from meshloom.mapping.rdu.cells.modulo_schedule import HopCounts, Timetable
from meshloom.mapping.rdu.cells.plan import Plan
from meshloom.mapping.rdu.cells.recurrence_sites import MAX_UNITS, HopCosts, drawn_together, straightened
from meshloom.mapping.rdu.cells.storage import ArrayStorage
from meshloom.mapping.rdu.cells.streams import attach_direct, connect_storages
from meshloom.mapping.rdu.cells.wires import Wires
from meshloom.mapping.rdu.homes import Homes
from meshloom.mapping.rdu.layout import deepen, lay_out

PLACEMENTS, FEW_UNITS = 16, 16
DRAWN_PLACEMENTS = 8
_AMPLE_SLACK = 8


def _all_apart(hops: int) -> HopCounts:
    return HopCounts(lambda network, pin: hops, lambda net: hops, lambda chain: len(chain) - 1)


def _hop_costs(tables: list[Timetable], waiting: Mapping[int, float]) -> HopCosts:
    """A hop with some slack counts for less."""
    costs = defaultdict[tuple[int, int], float](float)
    for table in tables:
        for loop in (loop for loop in table.bounds if loop and loop.number in waiting):
            for ends, slack in table.slack_between(loop).items():
                if slack < _AMPLE_SLACK:
                    costs[ends] += waiting[loop.number] / table.bounds[loop].ii / (1 + slack)
    return costs


class _Layout(NamedTuple):
    phase: Phase
    tables: list[Timetable]


class Netlist:
    """`stages` are those that compute: the instances, then the join if there is one."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.problem, choice = plan, plan.problem, plan.choice
        name, body = self.problem.function.name, self.problem.function.body
        line = body[plan.passage.start].span.line if body else 0
        self.builder = PhaseBuilder(f"{name}:{line}" if line else name)
        self.homes = Homes(self.builder, self.problem.target, self.problem.homes)
        on_chip = {each.name: self.homes.buffer(each) for each in self.problem.tensors.values() if each.tier == "sram"}
        self.wires, ids = Wires(bool(choice.pools)), count()
        contiguous = any(each.halo or (each.per_tile and each.array.name in on_chip) for each in plan.storages)
        contiguous |= bool(choice.pools)
        self.instances: list[Instance] = []
        for number in range(choice.par):
            name = f"compute{number}" if choice.par > 1 else "compute"
            path = Datapath(name, plan.partition, self.builder, ids, [])
            tiles = tiling.tiles_of(plan.levels, plan.ways, number, contiguous)
            self.instances.append(Instance(self.builder.stage(name, "pcu", COMPUTE), path, tiles))
        connect_storages(plan, self.homes, self.instances)
        self.join = None
        if plan.cells.join:
            path = Datapath("join", plan.cells.join, self.builder, ids, [instance.path for instance in self.instances])
            self.join = Instance(self.builder.stage("join", "pcu", STORE + 1), path, tiling.InstanceTiles([], []))
            for access in plan.joined:
                attach_direct(ArrayStorage(self.problem.arrays[access.array], None, [[access]]), path, self.builder)
            self._await_results(self.join)
        self.stages = [*self.instances, *filter(None, [self.join])]
        for instance, run in product(self.instances, (run for each in plan.storages for run in each.runs)):
            self.wires.slide(tuple(instance.path.ids[load.item] for load in run if isinstance(load.item, NestValue)))
        for stage in self.stages:
            stage.path.connect(self.wires)
        self.homes.link()
        self.wires.connect(self.builder, self.problem.target)

    def array_on(self, unit: int | None) -> str | None:
        """The array that a unit loads or stores, if any."""
        places = (place for each in self.instances for own in each.path.places.values() for place in own)
        return next((place.access.array for place in places if unit in place.chain), None)

    def _await_results(self, join: Instance) -> None:
        """Each instance's token runs beside the first result that the join takes from it."""
        ends: dict[int, tuple[int, int]] = {}
        for item in walk_steps(join.path.partition):
            for value in join.path.partition.reads(item):
                if value.op == "instance":
                    ends.setdefault(value.detail, (join.path.source(value).unit, join.path.readers(item)[0]))
        spanned = len({stage.level for stage in self.builder.stages if stage.level >= COMPUTE})
        for number, (source, sink) in sorted(ends.items()):
            instance, name = self.instances[number], f"{self.instances[number].path.name}.done"
            channel = len(self.builder.channels)
            token = len(self.builder.nets)
            self.builder.channels.append(Channel(name, instance.stage, (join.stage,), (), spanned, token))
            self.builder.net(f"{name}.token", source, [sink], "scalar")
            instance.handshakes.after[0].append(Signal(channel, "token"))
            join.handshakes.before[0].append(Wait(channel, "token"))

    def guessed(self) -> PhaseModel:
        phase = self._timed(self._tables(_all_apart(GUESSED_HOPS), alike=True))
        return PhaseModel(phase, self.problem.target, self.problem.tensors, None)

    def routed(self, guess: PhaseModel, waiting: Mapping[int, float], effort: float) -> Phase:
        """A recurrence that crosses units pays for each hop on every trip, so it gets the best of some placements.
        `waiting` has the loops that such recurrences hold up, with their shares of the cycles. With an `effort` of 1,
        their units are drawn together `DRAWN_PLACEMENTS` times."""
        target, options = self.problem.target, self.problem.options
        crosses = any(each.recurrence_ii > target.pcu.stages + 1 for each in guess.schedule.loops)
        attempts = PLACEMENTS if crosses and len(guess.phase.units) <= FEW_UNITS else 1
        seeded = (replace(options, seed=options.seed ^ attempt) for attempt in range(attempts))
        layouts = [self._layout(lay_out(guess.phase, target, each), guess) for each in seeded]
        is_free = not (options.reserved or options.occupied) and all(unit.site < 0 for unit in guess.phase.units)
        if is_free and (attempts := round(DRAWN_PLACEMENTS * effort * sum(waiting.values()) + 0.3)):
            with suppress(Refused):
                layouts += self._drawn(layouts[0].phase, guess, waiting, attempts)
        return min((each.phase for each in layouts), key=self.cycles) if layouts[1:] else layouts[0].phase

    def cycles(self, routed: Phase) -> float:
        target = self.problem.target
        return PhaseModel(routed, target, self.problem.tensors, Wiring(routed, target.graph)).cycles

    def _drawn(
        self, first: Phase, guess: PhaseModel, waiting: Mapping[int, float], attempts: int
    ) -> Iterator["_Layout"]:
        """Each attempt gives more weight to the hops that held up the last."""
        nearest = self._tables(_all_apart(1), alike=False)
        costs = Counter(_hop_costs(nearest, waiting))
        target, options = self.problem.target, self.problem.options
        for attempt in range(attempts if 0 < len({unit for ends in costs for unit in ends}) <= MAX_UNITS else 0):
            seeded = replace(options, seed=options.seed ^ attempt)
            drawn = replace(guess.phase, units=drawn_together(first, costs, target.graph, seeded.seed))
            placed = straightened(lay_out(drawn, target, seeded, patient=False), costs, target.graph)
            yield (layout := self._layout(placed, guess))
            if all(a.bounds == b.bounds for a, b in zip(layout.tables, nearest, strict=True)):
                return
            costs.update({ends: cost for ends, cost in _hop_costs(layout.tables, waiting).items() if ends in costs})

    def retimed(self, placed: Phase, guess: PhaseModel) -> Phase:
        """The guessed phase, timed by the routes that it has been given."""
        return self._layout(placed, guess).phase

    def _layout(self, placed: Phase, guess: PhaseModel) -> "_Layout":
        target = self.problem.target
        wiring = Wiring(placed, target.graph)
        distances = HopCounts(
            lambda network, pin: wiring.to_cells(network, pin, (pin.unit,), self.wires.partners) or 0,
            lambda net: wiring.hops[net] or 0,
            lambda chain: wiring.along(chain) or 0,
        )
        tables = self._tables(distances, alike=False)
        phase = replace(self._timed(tables), units=placed.units, nets=placed.nets, router=placed.router)
        return _Layout(deepen(phase, target, guess.token_cycles), tables)

    def _tables(self, distances: HopCounts, alike: bool) -> list[Timetable]:
        """Where all instances are `alike`, the first one's cells stand in for the others'."""
        problem, tables = self.problem, list[Timetable]()
        for number, stage in enumerate(self.stages):
            own = stage is self.join or not alike or not number
            tables.append(
                Timetable(stage.path, self.wires, distances, problem.tensors, self._shares(stage, number))
                if own
                else tables[0]
            )
        return tables

    def _timed(self, tables: list[Timetable]) -> Phase:
        plan, problem = self.plan, self.problem
        for number, (stage, table) in enumerate(zip(self.stages, tables, strict=True)):
            outputs = plan.cells.outputs if stage is self.join or not plan.tops else {}
            shares = self._shares(stage, number)
            compute = records.compute(table, self.wires, shares, outputs, problem.width, plan.cells.nest.fixed)
            self.builder.program(stage.stage, stage.handshakes.program([compute], stage.tiles.counts), stage.path.units)
        return self.builder.finish(self._schedule(tables[: len(self.instances)]))

    def _shares(self, instance: Instance, number: int) -> dict[NestLoop, Share]:
        plan = self.plan
        if instance is self.join:
            return {}
        if plan.tops and not plan.levels:
            return {plan.tops[0]: Share(plan.choice.tile[0], Affine(number), plan.choice.par)}
        chunks = zip(plan.levels, instance.tiles.chunks, strict=True)
        return {loop: Share(level.size, chunk) for level, chunk in chunks for loop in level.loops}

    def _dealt(self, at: int) -> Array:
        """For each iteration of a level's loop, the place along that level of the instances that take it."""
        level, ways = self.plan.levels[at], self.plan.ways
        places = np.zeros(level.chunks, np.int64)
        for place, instance in enumerate(self.instances[:: prod(ways[at + 1 :])][: ways[at]]):
            chunk, numbers = instance.tiles.chunks[at], np.arange(instance.tiles.counts[at])
            places[chunk.const + chunk.terms[0][1] * numbers] = place
        return np.repeat(places, level.size)[: len(level.values)]

    def _schedule(self, tables: list[Timetable]) -> LoopSchedule:
        plan, facts = self.plan, []
        for loop in loops(plan.partition.body):
            counts, lanes = self.problem.trip_counts.of(loop.number), plan.choice.lanes.get(loop.number, 1)
            bounds = max((table.bounds[loop] for table in tables), key=lambda each: each.ii)
            carried = bounds.carried or (
                str(hindrance(loop, self.problem.forms) or "") if self.problem.accumulates else ""
            )
            totals = counts.entries, counts.total(), counts.total(lanes)
            may_differ = plan.choice.par > 1 and any(each is not None for each in counts.owners)
            loads = counts.loads(lanes, [*map(self._dealt, range(len(plan.levels)))]) if may_differ else ()
            facts.append(LoopFacts(loop.number, *totals, counts.counted, *bounds[:3], carried, loads))
        tile = tuple(level.size for level in plan.levels) or plan.choice.tile
        lanes = max(plan.choice.lanes.values(), default=1)
        ordered = (hindrance(loop, self.problem.forms) for loop in plan.partition.body if isinstance(loop, NestLoop))
        serial = str(plan.hindrance or next(filter(None, ordered), "")) if plan.choice.par == 1 else ""
        return LoopSchedule(
            plan.choice.par,
            lanes,
            tile,
            tuple(facts),
            serial,
            plan.compulsory(writes=False),
            plan.compulsory(writes=True),
        )
