"""The exact search: placement and routing at one II as SAT, under a budget of conflicts."""

from collections import defaultdict
from typing import Literal

import numpy as np

from meshloom.mapping.cgra.problem import NO_PATH, Corner, Hop, ModuloMapping, ModuloProblem
from meshloom.pnr.sat import Cnf, interruptible

MAX_STATES = 20_000
"""The most (value, element, cycle) triples that are worth encoding."""

CONFLICT_WORK = 40_000_000
"""Conflicts times states: a conflict costs more on a larger formula."""

MAX_CONFLICTS = 20_000
CONFLICT_STEPS, STATE_STEPS = 30_000, 20_000
"""What a conflict costs, and encoding a state, in the router's steps."""

REACH = 2
"""Cycles that a task may move from the heuristic's time."""

SatAnswer = ModuloMapping | Literal["impossible", "unknown"]


def close_gap(problem: ModuloProblem, corner: Corner, ii: int, near: list[int]) -> tuple[ModuloMapping | None, int]:
    """Any mapping whose times are about `near`, and the steps spent."""
    answer, steps = solve(problem, corner, ii, [range(time, time + 2 * REACH + 1) for time in near])
    return answer if isinstance(answer, ModuloMapping) else None, steps


def refutes(problem: ModuloProblem, corner: Corner, ii: int, budget: int) -> bool:
    """Whether some recurrence cannot be mapped even with the array to itself. Around a recurrence each task's time
    is bounded on both sides, so this search misses nothing, and its failure is a proof."""
    paths = problem.longest_paths(ii)
    together = (paths > NO_PATH) & (paths.T > NO_PATH)
    for anchor in np.unique(together.argmax(axis=1)):
        members = np.flatnonzero(together[anchor]).tolist()
        windows = [range(paths[anchor, task], 1 - paths[task, anchor]) for task in members]
        if len(members) > 1 and budget > 0:
            answer, steps = solve(problem.within(members), corner, ii, windows)
            if answer == "impossible":
                return True
            budget -= steps
    return False


@interruptible
def solve(problem: ModuloProblem, corner: Corner, ii: int, windows: list[range]) -> tuple[SatAnswer, int]:
    """Searches every mapping that starts each task within its window, and counts the steps."""
    lives = [range(0)] * len(problem.tasks)
    for producer, consumer, distance, delay, routed in problem.edges:
        if routed:
            last = max(lives[producer].stop, windows[consumer].stop + distance * ii)
            lives[producer] = range(windows[producer].start + delay, last)
    states = sum(map(len, lives + windows)) * len(corner.sites)
    if states > MAX_STATES:
        return "unknown", 0
    from pysat.solvers import Cadical195

    formula = _ModuloFormula(problem, corner, ii, windows, lives)
    with Cadical195(bootstrap_with=formula.clauses) as solver:
        solver.conf_budget(min(MAX_CONFLICTS, CONFLICT_WORK // states))
        satisfied = solver.solve_limited()
        steps = STATE_STEPS * states + CONFLICT_STEPS * solver.accum_stats()["conflicts"]
        if satisfied:
            return formula.mapping(set(solver.get_model())), steps
    return "unknown" if satisfied is None else "impossible", steps


class _ModuloFormula(Cnf):
    """`starts[task][element, time]`: the task issues there. `holds[task, element, time]`: its result can be read
    there, which takes one of the `ways` in."""

    def __init__(
        self, problem: ModuloProblem, corner: Corner, ii: int, windows: list[range], lives: list[range]
    ) -> None:
        super().__init__()
        self.problem, self.corner, self.ii = problem, corner, ii
        able_elements = corner.able_elements(problem)
        self.starts = [
            {(site, time): self.variable() for site in sorted(able_elements[task.units]) for time in window}
            for task, window in zip(problem.tasks, windows, strict=True)
        ]
        sites = range(len(corner.sites))
        self.holds = {
            (task, site, time): self.variable() for task, life in enumerate(lives) for site in sites for time in life
        }
        self.ways: dict[tuple[int, int, int], list[tuple[int, int]]] = defaultdict(list)
        self._place()
        self._route()
        self._depend(windows)

    def _place(self) -> None:
        slots = defaultdict(list)
        for task, starts in zip(self.problem.tasks, self.starts, strict=True):
            self.clauses.append(list(starts.values()))
            self.at_most(1, list(starts.values()))
            for (site, time), start in starts.items():
                for cycle in range(task.interval):
                    slots[site, (time + cycle) % self.ii].append(start)
        for literals in slots.values():
            self.at_most(1, literals)

    def _route(self) -> None:
        origins = [[site] for site in range(len(self.corner.sites))]
        for start, end in self.corner.links:
            origins[end].append(start)
        users = defaultdict(list)
        for (task, site, time), held in self.holds.items():
            issued = time - self.problem.tasks[task].latency
            for origin in origins[site]:
                sources = self.starts[task].get((origin, issued)), self.holds.get((task, origin, time - 1))
                if any(sources):
                    way = self.variable()
                    self.clauses.append([-way, *filter(None, sources)])
                    self.ways[task, site, time].append((way, origin))
                    users[origin, site, time % self.ii].append(way)
            self.clauses.append([-held, *(way for way, _ in self.ways[task, site, time])])
        for (origin, site, _), literals in users.items():
            self.at_most(self.corner.target.registers if origin == site else 1, literals)

    def _depend(self, windows: list[range]) -> None:
        """Times alone settle an edge with no route, and let the solver see a late one without trying its routes."""
        at = [{time: self.variable() for time in window} for window in windows]
        for task, starts in enumerate(self.starts):
            self.clauses += [[-start, at[task][time]] for (_, time), start in starts.items()]
        for producer, consumer, distance, delay, routed in self.problem.edges:
            lag = distance * self.ii
            for early, first in at[producer].items():
                self.clauses += [[-first, -then] for late, then in at[consumer].items() if late + lag < early + delay]
            for (site, time), start in self.starts[consumer].items() if routed else ():
                self.clauses.append([-start, *filter(None, [self.holds.get((producer, site, time + lag))])])

    def mapping(self, true: set[int]) -> ModuloMapping:
        """Walks back from each consumer, so that only the hops in use are kept."""
        places = [next(place for place, start in starts.items() if start in true) for starts in self.starts]
        trees: list[set[Hop]] = [set() for _ in places]
        for producer, consumer, distance, delay, routed in self.problem.edges:
            site, arrival = places[consumer][0], places[consumer][1] + distance * self.ii
            for time in range(arrival, places[producer][1] + delay - 1, -1) if routed else ():
                origin = next(origin for way, origin in self.ways[producer, site, time] if way in true)
                trees[producer].add(Hop(time - 1, origin, site))
                site = origin
        return ModuloMapping(self.ii, [site for site, _ in places], [time for _, time in places], [*map(sorted, trees)])
