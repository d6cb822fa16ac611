"""Modulo scheduling with placement and routing: the least II that either search maps on any corner of the array.

A corner is the first so many rows and columns. What is tried on it depends on nothing outside it. So an array
tries all that a smaller one would, and never ends with a worse II.
"""

from dataclasses import dataclass
from math import isqrt
from typing import Literal, NamedTuple

from meshloom.design.cgra import Bounds
from meshloom.errors import Refused, exhausted
from meshloom.ir.ops import OPS
from meshloom.mapping.cgra import exact, heuristic
from meshloom.mapping.cgra.problem import Corner, Hop, ModuloMapping, ModuloProblem, counting_bounds
from meshloom.target.cgra import MEMORY, Cgra

MAX_TASKS = 1024
MAX_SIDE = 24
"""One loop uses at most this many rows and columns."""

BUDGET = 3_000_000_000
"""The steps for which a corner tries every II. After that it doubles its stride with each II that fails, and gives
each a quarter as many, and no SAT."""


class Scheduled(NamedTuple):
    """`mapping` is in the target's own site numbers, and starts in cycle 0."""

    mapping: ModuloMapping
    bounds: Bounds


@dataclass
class _CornerSearch:
    """One corner's progress: the `ii` that it tries next, and the steps that it has `spent`."""

    corner: Corner
    ii: int
    spent: int = 0
    stride: int = 1

    def advance(self) -> None:
        """It ends on the longest II that the words allow, which is the easiest to route."""
        last = self.corner.target.config_words
        self.stride *= 1 if self.spent < BUDGET else 2
        self.ii = min(self.ii + self.stride, max(last, self.ii + 1))


def schedule(problem: ModuloProblem, target: Cgra, seed: int, what: str) -> Scheduled:
    if len(problem.tasks) > MAX_TASKS:
        raise exhausted(what, "operations in one loop", len(problem.tasks), MAX_TASKS)
    whole = Corner(target, target.mesh.rows, target.mesh.cols)
    counts = counting_bounds(problem, whole)
    if counts is None:
        raise _lacking(problem, whole, what, f"no element of {target.name} has")
    recurrence, in_flight = problem.recurrence[0], _in_flight(problem, target)
    least = bound = max(counts.resource, counts.memory, in_flight)
    if bound > target.config_words:
        raise exhausted(what, "configuration words", bound, target.config_words)
    searches = [_CornerSearch(corner, max(fewest, in_flight)) for corner, fewest in _corners(problem, target)]
    if not searches:
        reach = Corner(target, min(target.mesh.rows, MAX_SIDE), min(target.mesh.cols, MAX_SIDE))
        raise _lacking(problem, reach, what, f"is not in the first {MAX_SIDE} rows and columns, all that one loop uses")
    for ii in range(bound, target.config_words + 1):
        if found := _attempt(problem, [search for search in searches if search.ii == ii], seed):
            mapping, method = found
            bounds = Bounds(counts.resource, recurrence, counts.memory, in_flight, least, method, counts.scarce)
            return Scheduled(mapping, bounds)
        if least == ii and exact.refutes(problem, whole, ii, BUDGET // 4):
            least += 1
    shortage = f"links and registers: no route was found at an II from {bound} to {target.config_words}"
    raise Refused(f"{what} does not fit ({shortage})", [shortage])


def _in_flight(problem: ModuloProblem, target: Cgra) -> int:
    """The least II that the recurrences allow, and at which the longest chain fits the sequencer's stages."""

    ii = max(1, problem.recurrence[0])
    while problem.length(problem.earliest(ii)[0]) > target.stages * ii:
        ii += 1
    return ii


def _lacking(problem: ModuloProblem, corner: Corner, what: str, where: str) -> Refused:
    alu = {operation.alu for operation in OPS.values()}
    absent = [unit for units, able in corner.able_elements(problem).items() if not able for unit in sorted(units)]
    missing = [unit if unit == MEMORY else f"Alu({unit})" if unit in alu else f"Func({unit})" for unit in absent]
    return Refused(f"{what} needs {', '.join(missing)}, which {where}", missing)


def _corners(problem: ModuloProblem, target: Cgra) -> list[tuple[Corner, int]]:
    """Corners with their counting bounds, largest first, from one that is roomy even at the least II that the
    recurrences allow. Only the whole of a torus has its links round the back, so a torus starts from that."""
    rows, cols, least = target.mesh.rows, target.mesh.cols, max(1, problem.recurrence[0])
    roomy = max(4, isqrt(3 * len(problem.tasks) // least) + 1)
    found = []
    for side in range(1, min(max(rows, cols), MAX_SIDE) + 1):
        corner = Corner(target, min(side, rows), min(side, cols))
        if counts := counting_bounds(problem, corner):
            found.append((corner, max(counts.resource, counts.memory)))
            if len(corner.sites) >= roomy**2 and found[-1][1] <= least and target.topology == "mesh":
                break
    return found[::-1]


def _attempt(
    problem: ModuloProblem, due: list[_CornerSearch], seed: int
) -> tuple[ModuloMapping, Literal["annealing", "sat"]] | None:
    """Tries each corner at its II with the fast search, and then with the exact one."""
    near: list[list[int]] = []
    for search in due:
        budget = BUDGET if search.spent < BUDGET else BUDGET // 4
        mapping, times, steps = heuristic.search(problem, search.corner, search.ii, seed, budget)
        if mapping and (mapping := _finished(mapping, problem, search.corner)):
            return mapping, "annealing"
        search.spent += steps
        near.append(times)
    for search, times in zip(due, near, strict=True):
        if search.spent < BUDGET:
            mapping, steps = exact.close_gap(problem, search.corner, search.ii, times)
            if mapping and (mapping := _finished(mapping, problem, search.corner)):
                return mapping, "sat"
            search.spent += steps
        search.advance()
    return None


def _finished(mapping: ModuloMapping, problem: ModuloProblem, corner: Corner) -> ModuloMapping | None:
    """The mapping in the target's terms; None if it has more stages than the sequencer."""
    first, sites = min(mapping.times, default=0), corner.sites
    times = [time - first for time in mapping.times]
    if problem.length(times) > corner.target.stages * mapping.ii:
        return None
    routes = [[Hop(time - first, sites[start], sites[end]) for time, start, end in tree] for tree in mapping.routes]
    return ModuloMapping(mapping.ii, [sites[element] for element in mapping.sites], times, routes)
