"""From the best schedule to the best that routes, with effort in proportion to the cycles at stake."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.design.design import Phase
from meshloom.mapping.rdu.layout import lay_out, start_of
from meshloom.mapping.rdu.matmul.build import GemmBuilder
from meshloom.mapping.rdu.matmul.search import TIE, Ranked, Search, best_of, first_choice, searches_of
from meshloom.mapping.rdu.matmul.task import MatmulTask
from meshloom.pnr import Unroutable

NARROWER = 0.93
WIDE = 100
"""Each time that a grid misses by so many links, up to three times, the next is `NARROWER`."""

HOPEFUL = 80
PATIENT_TRIES = 2
"""So many grids that missed by no more than `HOPEFUL` links get the routers' full effort."""

TENTATIVE_UNITS, PATIENT_EFFORT = 1500, 8
"""With tentative sites, no more is tried once the grids that missed after the first have so many units in all. A
unit counts several times under the routers' full effort."""

WORTH_SHARE, WORTH_CYCLES, WORTH_UNIT_CYCLES = 0.012, 30, 0.2
"""What a grid must gain, over one that has routed, to be worth that effort: a share, in all, and for each unit."""


class Miss(NamedTuple):
    ranked: Ranked
    failure: Unroutable


def best_routed(task: MatmulTask) -> Phase:
    """Tries grids briefly, best first, until one routes. Then goes back to those that were clearly better."""
    misses, found = _first_to_route(task)
    if found:
        enough = found[0].cost - max(WORTH_CYCLES, WORTH_SHARE * found[0].cost, WORTH_UNIT_CYCLES * found[0].units)
        hopeful = [miss for miss in misses if miss.ranked.cost < enough and miss.failure.overuse <= HOPEFUL]
    else:
        hopeful = sorted(misses, key=lambda miss: miss.failure.overuse)
    for miss in hopeful[:PATIENT_TRIES]:
        if task.problem.options.tentative and PATIENT_EFFORT * miss.ranked.units > TENTATIVE_UNITS:
            continue
        if isinstance(phase := _laid_out(task, miss.ranked, patient=True), Phase):
            found = miss.ranked, phase
            break
    if not found:
        raise hopeful[0].failure
    ranked, phase = found
    if not misses or ranked.cost <= misses[0].ranked.cost * (1 + TIE):
        return phase
    s, shortage = misses[0].ranked.schedule, "; ".join(misses[0].failure.missing)
    grid = f"{s.rows * s.groups} x {s.cols} PCUs with {s.a_streams + s.b_streams} streams each"
    return replace(phase, narrowed=f"a faster grid, of {grid}, did not route ({shortage})")


def _first_to_route(task: MatmulTask) -> tuple[list[Miss], tuple[Ranked, Phase] | None]:
    """A near miss rules out little but its own grid. Every third miss with the same streams narrows grids of all
    shapes, so that the search ends."""
    searches: list[Search] = []
    ranked = first_choice(task.problem)
    misses: list[Miss] = []
    tries: Counter[tuple[int, ...]] = Counter()
    while isinstance(result := _laid_out(task, ranked, patient=False), Unroutable):
        misses.append(Miss(ranked, result))
        if task.problem.options.tentative and sum(miss.ranked.units for miss in misses[1:]) > TENTATIVE_UNITS:
            return misses, None
        streams = tuple(sorted((ranked.schedule.a_streams, ranked.schedule.b_streams)))
        tries[streams] += 1
        steps, tired = min(3, result.overuse // WIDE), tries[streams] % 3 == 0
        searches = searches or searches_of(task.problem)
        for search in searches:
            search.rule_out(ranked.schedule, NARROWER ** max(steps, tired), any_shape=tired or steps == 3)
        if not (narrower := best_of(searches)):
            return misses, None
        ranked = narrower
    return misses, (ranked, result)


def _laid_out(task: MatmulTask, ranked: Ranked, patient: bool) -> Phase | Unroutable:
    target, options = task.problem.target, task.problem.options
    builder = GemmBuilder(task, ranked.schedule)
    try:
        phase = builder.build()
        start = start_of(phase, builder.grid, target, options)
        return lay_out(phase, target, options, start, patient)
    except Unroutable as failure:
        return failure
