"""Shares compute units among a group's steps so that their rates balance."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from math import inf
from operator import itemgetter
from typing import Any

import numpy as np

from meshloom.cost.objective import TRAFFIC_WEIGHT, Objective
from meshloom.cost.regions import multiplier_stages
from meshloom.design import events
from meshloom.ir.precision import Precision
from meshloom.ir.record import by_identity
from meshloom.ir.rounding import ceil_div, even_cut
from meshloom.ir.workload import Dataflow
from meshloom.mapping.rdu.home_sites import ribbon_folds
from meshloom.mapping.rdu.rowwise.home_streams import home_streams, may_have_inputs
from meshloom.mapping.rdu.rowwise.masks import MaskedAxis
from meshloom.mapping.rdu.rowwise.plan import Multipliers, RowPlan
from meshloom.mapping.rdu.rowwise.steps import RowProduct, Steps
from meshloom.mapping.rdu.rowwise.timing import TEAM_HOPS, rough_bytes, rough_cycles
from meshloom.target.rdu import Rdu

_MultiplierShape = tuple[tuple[int, int, int], int]
"""A multiplier's lanes and streams."""

HEIGHTS = (1, 2, 4, 8, 16, 32)
COUNTS = (1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 24)
MAX_STREAMS = 3
CUTS = (1, 3, 5, 8)
FINALISTS, EVENED, MEETINGS = 40, 3, 8
UNIT_WEIGHT = 0.03
"""A plan's cost is its cycles, and this share more if it takes the whole chip: a small one routes sooner."""


def best_plan(steps: Steps, pcus: int, pmus: int, objective: Objective) -> RowPlan | None:
    """Of those that fit so many units. Plans are ranked as if their streams never met in a home, and the first few
    are then costed with those meetings."""
    copies = ((team, teams, squads) for team in _teams(steps) for teams, squads in _copies(team, pcus, pmus))
    promising = sorted(copies, key=lambda each: _promise(objective, *each))
    plans = (replace(team, teams=teams, squads=squads) for team, teams, squads in promising)
    finalists = list(islice((plan for plan in plans if _fits_ribbon(plan) and may_have_inputs(plan)), FINALISTS))
    finalists += [even for plan in finalists[:EVENED] if (even := _evened(plan)) != plan and _fits(even, pmus)]
    cut = (replace(plan, cuts=cuts) for plan in finalists for cuts in (CUTS if plan.mask.shortened else (1,)))
    hopes = sorted(((plan_cost(plan, objective, meeting=False), plan) for plan in cut), key=itemgetter(0))
    best, least = None, inf
    for hope, plan in islice((each for each in hopes if home_streams(each[1]).has_ports), MEETINGS):
        if hope >= least:
            break
        if (cost := plan_cost(plan, objective)) < least:
            best, least = plan, cost
    return best


def _fits_ribbon(plan: RowPlan) -> bool:
    """Teams that follow a wide home have only the links along its ribbon for all the streams of second factors."""
    target = plan.steps.target
    if (folds := ribbon_folds(target, max(plan.steps.homes.values(), default=0))) == 1:
        return True
    feeds = sum(each.feeds for each in plan.multipliers.values())
    return feeds * plan.abreast <= target.graph.capacity["vector"] * target.mesh.cols / folds


def _promise(objective: Objective, team: RowPlan, teams: int, squads: int) -> float:
    """The cost of so many copies of a team, if its slowest step alone set the pace."""
    steps = team.steps
    tiles = ceil_div(steps.batch, squads) * ceil_div(steps.rows, team.height * teams)
    cycles = (tiles + len(steps.steps)) * team.period
    if objective.is_time:
        return cycles * _weight(team, teams * squads)
    return _cost(replace(team, teams=teams, squads=squads), cycles, objective)


def _evened(plan: RowPlan) -> RowPlan:
    """With streams that divide the columns of a second factor that is slow to load, so no loaders share a burst."""
    multipliers, lanes = dict(plan.multipliers), plan.steps.target.lanes
    for step, own in plan.multipliers.items():
        is_slow = plan.loads[step][1] > plan.loaders[step] * plan.total(plan.tile_cycles[step])
        if is_slow and step.b.tensor not in plan.steps.homes:
            options = (Multipliers(*kind, count) for kind in _kinds(plan.steps, step, plan.height) for count in COUNTS)
            even = (each for each in options if each.pcus <= own.pcus and not step.width % (each.feeds))
            sizes = plan.height, step.width, step.depth, lanes(step.accumulator)
            multipliers[step] = min((each.cycles(*sizes), each.feeds, each) for each in even)[-1]
    return replace(plan, multipliers=multipliers)


def _fits(plan: RowPlan, pmus: int) -> bool:
    return plan.has_ports and plan.squads * (plan.squad_pmus + plan.teams * plan.team_pmus) <= pmus


def plan_cost(plan: RowPlan, objective: Objective, meeting: bool = True) -> float:
    return _cost(plan, rough_cycles(plan, TRAFFIC_WEIGHT * objective.is_time, meeting), objective)


def _cost(plan: RowPlan, cycles: float, objective: Objective) -> float:
    """Plans do the same arithmetic, and differ in what they fetch and read again."""
    if objective.is_time:
        return cycles * _weight(plan, plan.teams * plan.squads)
    steps, read = plan.steps, 0.0
    for step, ((rows, columns, _), streams, pcus) in plan.multipliers.items():
        words = steps.batch * steps.rows * step.width * step.depth * (1 / rows + 1 / (columns * streams * pcus))
        read += words * plan.precision(step.b).bytes
    moved = {
        events.dram_bytes(steps.target.tiers[0]): rough_bytes(plan),
        events.SRAM_READ: read,
        events.HOPS: TEAM_HOPS * read,
    }
    return objective.cost(cycles, moved) * _weight(plan, plan.teams * plan.squads)


def _weight(plan: RowPlan, teams: int) -> float:
    streams = sum(each.feeds for each in plan.multipliers.values())
    return 1 + UNIT_WEIGHT * (plan.team_pcus + streams) * teams / (2 * plan.steps.target.pcus)


@by_identity(16)
def _teams(steps: Steps) -> list[RowPlan]:
    """For each height, and each time that a product could take for it, the fewest multipliers that keep up."""
    mask, teams = MaskedAxis(steps), []
    for height in (each for each in HEIGHTS if each < 2 * steps.rows):
        choices = {step: _choices(steps, step, height) for step in steps.multiplies}
        seen = set()
        for period in sorted({cycles for own in choices.values() for cycles in own} if choices else {0}):
            chosen = {step: [each for time, each in own.items() if time <= period] for step, own in choices.items()}
            if all(chosen.values()) and (key := tuple(own[0] for own in chosen.values())) not in seen:
                seen.add(key)
                team = RowPlan(steps, mask, height, steps.rows, 1, dict(zip(chosen, key, strict=True)))
                teams += [team] * team.has_ports
    return teams


def _choices(steps: Steps, step: RowProduct, height: int) -> dict[int, Multipliers]:
    """By their cycles for a tile, each faster and larger than the one before."""
    target, found = steps.target, dict[int, Multipliers]()
    if not (kinds := _kinds(steps, step, height)):
        return found
    m, n, k, streams = np.array([(*lanes, streams) for lanes, streams in kinds], float).T
    many: Any = (m, n, k), streams, np.array(COUNTS)[:, None]
    floor = ceil_div(height * step.width, target.bank_words(step.accumulator))
    times = np.maximum(floor, Multipliers(*many).cycles(height, step.width, step.depth, target.lanes(step.accumulator)))
    for count, own, best in zip(COUNTS, times, (times * (1 + UNIT_WEIGHT * streams)).argmin(axis=1), strict=True):
        if (cycles := int(own[best])) < min(found, default=cycles + 1):
            found[cycles] = Multipliers(kinds[best][0], kinds[best][1], count)
    return found


def _kinds(steps: Steps, step: RowProduct, height: int) -> list[_MultiplierShape]:
    """Each way to use one compute unit with one stream of rows."""
    formats = steps.inputs(step)[0].precision, steps.tensors[step.b.tensor].precision
    return [kind for kind in _all_shapes(steps.target, *formats) if kind[0][0] <= height]


@by_identity(16)
def _all_shapes(target: Rdu, *formats: Precision) -> list[_MultiplierShape]:
    pcu, kinds = target.pcu, []
    vector, (a_words, b_words) = (
        min(map(target.lanes, formats)),
        (target.move_lanes(x) for x in formats),
    )
    general = Dataflow.OutputStationary in target.dataflows
    sides = [side for side in HEIGHTS if general or side == 1]
    depths = [2**power for power in range(vector.bit_length())]
    for m, n, k, streams in product(sides, sides, depths, range(1, 1 + (MAX_STREAMS if general else 1))):
        stages = multiplier_stages((m, n, k), streams, vector)
        fits = m * n * k <= vector or (pcu.systolic and k == 1)
        ports = streams + 1 <= min(pcu.vector_in, pcu.registers - 1)
        if fits and ports and stages <= pcu.stages and m * k <= a_words and n * k <= b_words:
            kinds.append(((m, n, k), streams))
    for m in sides if general and pcu.systolic and min(pcu.vector_in, pcu.registers - 1) > 1 else ():
        # Two steps of the sum at once halve a narrow product's time. Their tree takes a stage.
        if 2 * m <= a_words and 2 * m * (n := min(b_words, (pcu.stages - 1) * vector // m) // 2) > vector:
            kinds.append(((m, n, 2), 1))
    return kinds


def _copies(team: RowPlan, pcus: int, pmus: int) -> Iterator[tuple[int, int]]:
    """Teams and squads: for each number of squads, the fewest teams that take as few tiles as the most that fit."""
    steps, ags = team.steps, team.steps.target.ag.count - len(team.steps.held)
    blocks, loaded = ceil_div(steps.rows, team.height), sum(steps.tensor_of(x) not in steps.homes for x in team.loads)
    for squads in sorted(
        {ceil_div(steps.batch, rounds) for rounds in (*range(1, 9), steps.batch)} | {min(2, steps.batch)}
    ):
        most = min(
            pcus // squads // team.team_pcus,
            (pmus // squads - team.squad_pmus) // team.team_pmus,
            (ags // squads - loaded) // steps.dram_results
            if steps.dram_results
            else blocks * (ags // squads >= loaded),
        )
        counts = [most, most * 7 // 8, most // 2]
        for units in (steps.homes[each.tensor] for each in steps.group.results if each.tensor in steps.homes):
            inputs = steps.target.pmu.vector_in
            counts += [min(most, each // squads) for each in (inputs, units * inputs, units * (inputs - 1))]
        for teams in {min(blocks, each) for each in counts if each > 0}:
            yield even_cut(blocks, teams), squads
