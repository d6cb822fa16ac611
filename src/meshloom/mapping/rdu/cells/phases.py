"""Cuts a function's top-level statements into phases."""

from collections import Counter
from itertools import pairwise
from math import inf

from meshloom.analysis import variables
from meshloom.ir import walk
from meshloom.ir.function import Stmt
from meshloom.mapping.lowering.lower import Env
from meshloom.mapping.rdu.cells import search
from meshloom.mapping.rdu.cells.passages import Passage
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.mapping.rdu.cells.search import PlanSearch, Rankings

_STREAM_SHARE = 0.15


class Phases:
    """The phases of one problem. No run of statements is searched twice."""

    def __init__(self, problem: CellsProblem, known: Rankings) -> None:
        self.problem, self.known, self._kinds = problem, known, [*map(_kind, problem.function.body)]
        self._searched: dict[object, PlanSearch] = {}

    def of(self, start: int, stop: int) -> list[PlanSearch]:
        """For statements `start` to `stop`, and those that stay beside them. Each piece joins the phase before it,
        unless a new configuration pays for itself."""
        lowering = self.problem.lowering
        start = start if any(self._kinds[:start]) else 0
        stop = next((place for place in range(stop, len(self._kinds)) if self._kinds[place]), len(self._kinds))
        first, *stops = (start + cut for cut in _cuts(self._kinds[start:stop]))
        env = lowering.passage(0, start, lowering.parameters, None)[1] if start else lowering.parameters
        searches = [self._search(start, first, env)]
        for end in stops:
            last = searches[-1]
            apart = self._search(last.passage.stop, end, last.after)
            together = self._search(last.passage.start, end, last.passage.env)
            switch = 0 if last.empty or apart.empty else self.problem.target.timing.reconfigure_cycles
            if together.least <= (bar := last.cost + switch + apart.cost) and inf > together.cost <= bar:
                searches[-1] = together
            else:
                searches.append(apart)
        return searches

    def whole(self) -> list[PlanSearch]:
        return self.of(0, len(self.problem.function.body))

    def _search(self, start: int, stop: int, env: Env) -> PlanSearch:
        if (key := (start, stop, frozenset(env.items()))) not in self._searched:
            self._searched[key] = PlanSearch(self.problem, Passage(start, stop, env), self.known)
        return self._searched[key]


def cost(searches: list[PlanSearch]) -> float:
    switches = max(0, sum(not each.empty for each in searches) - 1)
    return sum(each.cost for each in searches) + switches * searches[0].problem.target.timing.reconfigure_cycles


def streamed_again(searches: list[PlanSearch]) -> list[str]:
    """The matrices that several nests load, where moving one of those copies takes a good share of all the time."""
    problem, least = searches[0].problem, max(search.SHORT_PHASE, _STREAM_SHARE * cost(searches))
    loads = Counter(name for each in problem.function.body for name in variables.loaded([each]))
    return [
        name
        for name, tensor in problem.tensors.items()
        if loads[name] > 1 and len(tensor.shape) > 1 and tensor.tier != "sram"
        if tensor.bytes / problem.target.bytes_per_cycle(tensor.tier, write=False) > least
    ]


def _kind(statement: Stmt) -> str:
    """Empty for one on scalars alone."""
    if walk.loops([statement]):
        return "loop"
    return "memory" if variables.accessed([statement]) else ""


def _cuts(kinds: list[str]) -> list[int]:
    """Where a phase may end: round each loop, but for statements on scalars alone, which stay beside it."""
    working = [(place, kind) for place, kind in enumerate(kinds) if kind]
    return [*(place for (_, previous), (place, kind) in pairwise(working) if "loop" in (previous, kind)), len(kinds)]
