"""Chooses loop transformations by the model: a step is kept if its phases cost less than those that it replaces."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from meshloom.analysis import variables
from meshloom.errors import BadInput, Refused
from meshloom.ir import walk
from meshloom.ir.function import For, Function, Stmt
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.mapping.rdu.cells.phases import cost, phases
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.mapping.rdu.cells.search import Search

LEAST_CYCLES = 2000
"""A shorter phase is not worth the time that the search takes."""
NEAR_ENOUGH = 1.25
"""Nor is one that is this near to the time that its arrays take to cross the DRAM's pins."""
LEAST_GAIN = 1.05


class Optimiser:
    """`problem` and `searches` are those of the function after the `steps`. `source` is the function before them, with
    the arguments that they build in among its sizes."""

    def __init__(self, problem: CellsProblem, args: Mapping[str, Any]) -> None:
        self.problem, self.source, self._args = problem, problem.function, args
        self.steps: list[Rewrite] = []
        self.declined: list[str] = []
        self.searches = phases(problem, 0, len(problem.function.body))
        options, slow = problem.options, [each.part for each in self.searches if _is_slow(each)]
        is_pinned = options.as_written or problem.tile or options.par or options.lanes
        if is_pinned or not problem.arrays or not slow:
            return
        sized = replace(self.source, sizes=tuple(dict.fromkeys([*self.source.sizes, *problem.lowering.fixed])))
        self._function = sized
        self._costs = {(each.part.start, each.part.stop): each.cost for each in self.searches}
        for part in reversed(slow):
            for place in reversed(range(part.start, part.stop)):
                if isinstance(self._function.body[place], For):
                    self._improve(place, place + 1)
        self._fuse()
        if self.steps:
            searches = phases(changed := self._posed(self._function), 0, len(self._function.body))
            if cost(searches) < cost(self.searches):
                self.source, self.problem, self.searches = sized, changed, searches
            else:
                self.steps = []

    def _posed(self, function: Function) -> CellsProblem:
        return CellsProblem(function, self.problem.target, self.problem.options, self._args, self.problem.width)

    def _fuse(self) -> None:
        """Tries each nest with the next, from the last, where the two use an array."""
        loops = [place for place, each in enumerate(self._function.body) if isinstance(each, For)]
        for first, second in reversed(list(pairwise(loops))):
            body = self._function.body
            if second == first + 1 and _arrays(body[first]) & _arrays(body[second]):
                self._improve(first, second + 1, fusing=True)

    def _improve(self, start: int, stop: int, fusing: bool = False) -> None:
        function, best, least = self._function, None, None
        for step in self._alternatives(start, stop):
            assert isinstance(step.result, Function)
            end = stop + len(step.result.body) - len(function.body)
            if fusing and len(walk.loops(step.result.body)) >= len(walk.loops(function.body)):
                continue
            try:
                cycles = cost(phases(self._posed(step.result), start, end))
            except (Refused, BadInput):
                continue
            least = least or self._cost(start, stop) / LEAST_GAIN
            if cycles < least:
                best, least = step, cycles
            else:
                self.declined.append(f"{'; '.join(step.notes)}: the model finds it no faster")
        if best and isinstance(best.result, Function):
            self.steps.append(best)
            self._function = best.result
            self._costs = {span: each for span, each in self._costs.items() if span[1] <= start}

    def _cost(self, start: int, stop: int) -> float:
        return self._costs.get((start, stop)) or cost(phases(self._posed(self._function), start, stop))

    def _alternatives(self, start: int, stop: int) -> Iterator[Rewrite]:
        from meshloom.transform.loops.reschedule import reschedules
        from meshloom.transform.loops.schedules import Outline

        target = self.problem.target
        chip = Outline(
            self.problem.lanes,
            2 * (target.pmu.stages + target.pcu.stages + 5),
            target.pcus // 8,
            Precision(f"int{self.problem.width}"),
        )
        yield from reschedules(self._function, start, stop, chip)


def _is_slow(search: Search) -> bool:
    best = min(search.candidates, key=lambda candidate: candidate.cost, default=None)
    return best is not None and best.model.cycles > max(LEAST_CYCLES, NEAR_ENOUGH * best.model.compulsory_cycles)


def _arrays(statement: Stmt) -> set[str]:
    return variables.loaded([statement]) | variables.stored([statement])
