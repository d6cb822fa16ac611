"""Cuts a function's top-level statements into phases."""

from meshloom.analysis import variables
from meshloom.ir import walk
from meshloom.ir.function import Stmt
from meshloom.mapping.rdu.cells.plan import Part
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.mapping.rdu.cells.search import PlanSearch


def phases(problem: CellsProblem, start: int, stop: int) -> list[PlanSearch]:
    """For statements `start` to `stop`. Each piece joins the phase before it, unless a new configuration pays for
    itself."""
    lowering = problem.lowering
    env = lowering.part(0, start, lowering.parameters, None)[1] if start else lowering.parameters
    first, *stops = (start + cut for cut in cuts(problem.function.body[start:stop]))
    searches = [PlanSearch(problem, Part(start, first, env))]
    for end in stops:
        last = searches[-1]
        apart = PlanSearch(problem, Part(last.part.stop, end, last.after))
        together = PlanSearch(problem, Part(last.part.start, end, last.part.env))
        switch = 0 if last.empty or apart.empty else problem.target.timing.reconfigure_cycles
        if together.candidates and together.cost <= last.cost + switch + apart.cost:
            searches[-1] = together
        else:
            searches.append(apart)
    return searches


def cost(searches: list[PlanSearch]) -> float:
    switches = max(0, sum(not each.empty for each in searches) - 1)
    return sum(each.cost for each in searches) + switches * searches[0].problem.target.timing.reconfigure_cycles


def cuts(body: tuple[Stmt, ...]) -> list[int]:
    """Where a phase may end: round each loop, but for statements on scalars alone, which stay beside it."""
    cuts, previous = [], None
    for place, statement in enumerate(body):
        if walk.loops([statement]):
            kind = "loop"
        elif variables.loaded([statement]) or variables.stored([statement]):
            kind = "memory"
        else:
            continue
        if previous and "loop" in (kind, previous):
            cuts.append(place)
        previous = kind
    return [*cuts, len(body)]
