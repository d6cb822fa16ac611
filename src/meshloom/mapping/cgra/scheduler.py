"""Modulo scheduling with placement and routing: the least II that any rung maps on any corner of the array.

What a rung does on a corner depends on nothing outside that corner. So an array tries all that a smaller one in its
corner would, and never ends with a worse II.
"""

from math import isqrt
from typing import Literal, NamedTuple

from meshloom.design.cgra import Bounds
from meshloom.errors import Refused, exhausted
from meshloom.mapping.cgra import exact, heuristic
from meshloom.mapping.cgra.problem import Corner, Hop, Mapping, Problem, count
from meshloom.target.cgra import MEMORY, Cgra

MAX_TASKS = 1024
MAX_SIDE = 24
"""One loop uses at most this many rows and columns."""


class Scheduled(NamedTuple):
    """`mapping` is in the target's own site numbers, and starts in cycle 0."""

    mapping: Mapping
    bounds: Bounds


def schedule(problem: Problem, target: Cgra, seed: int, what: str) -> Scheduled:
    if len(problem.tasks) > MAX_TASKS:
        raise exhausted(what, "operations in one loop", len(problem.tasks), MAX_TASKS)
    whole = Corner(target, target.mesh.rows, target.mesh.cols)
    counts = count(problem, whole)
    if counts is None:
        raise _lacking(problem, whole, what)
    recurrence = problem.recurrence[0]
    least = bound = max(1, counts.resource, counts.memory, recurrence)
    corners = _corners(problem, target)
    for ii in range(bound, target.config_words + 1):
        usable = [corner for corner, fewest in corners if fewest <= ii]
        found = _attempt(problem, usable, whole, ii, seed)
        if found == "impossible":
            least += least == ii
        elif found != "unknown":
            bounds = Bounds(counts.resource, recurrence, counts.memory, least, found[1], counts.scarce)
            return Scheduled(found[0], bounds)
    if least > target.config_words:
        raise exhausted(what, "configuration words", least, target.config_words)
    shortage = f"links and registers: no II from {least} to {target.config_words} could be routed"
    raise Refused(f"{what} does not fit ({shortage})", [shortage])


def _lacking(problem: Problem, whole: Corner, what: str) -> Refused:
    from meshloom.ir.ops import OPS

    alu = {operation.alu for operation in OPS.values()}
    absent = [unit for units, home in whole.homes(problem).items() if not home for unit in sorted(units)]
    missing = [unit if unit == MEMORY else f"Alu({unit})" if unit in alu else f"Func({unit})" for unit in absent]
    return Refused(f"{what} needs {', '.join(missing)}, which no element of {whole.target.name} has", missing)


def _corners(problem: Problem, target: Cgra) -> list[tuple[Corner, int]]:
    """Corners with their counting bounds, largest first, from one that is roomy even at the least II that the
    recurrences allow. Only the whole of a torus has its links round the back, so a torus starts from that."""
    rows, cols, least = target.mesh.rows, target.mesh.cols, max(1, problem.recurrence[0])
    roomy = max(4, isqrt(3 * len(problem.tasks) // least) + 1)
    found = []
    for side in range(1, min(max(rows, cols), MAX_SIDE) + 1):
        corner = Corner(target, min(side, rows), min(side, cols))
        if counts := count(problem, corner):
            found.append((corner, max(counts.resource, counts.memory)))
            if side >= roomy and found[-1][1] <= least and target.topology == "mesh":
                break
    return found[::-1]


def _attempt(
    problem: Problem, corners: list[Corner], whole: Corner, ii: int, seed: int
) -> tuple[Mapping, Literal["annealing", "sat"]] | Literal["impossible", "unknown"]:
    if max(problem.earliest(ii)[0]) >= whole.target.stages * ii:
        return "impossible"
    near: list[list[int]] = []
    for corner in corners:
        mapping, times = heuristic.search(problem, corner, ii, seed)
        if mapping and (mapping := _finished(mapping, problem, corner)):
            return mapping, "annealing"
        if not near and exact.refutes(problem, whole, ii):
            return "impossible"
        near.append(times)
    for corner, times in zip(corners, near, strict=True):
        mapping = exact.close_gap(problem, corner, ii, times)
        if mapping and (mapping := _finished(mapping, problem, corner)):
            return mapping, "sat"
    return "unknown"


def _finished(mapping: Mapping, problem: Problem, corner: Corner) -> Mapping | None:
    """The mapping in the target's terms; None if it has more stages than the sequencer."""
    first, sites = min(mapping.times, default=0), corner.sites
    times = [time - first for time in mapping.times]
    if any(
        (time + task.latency - 1) // mapping.ii >= corner.target.stages
        for time, task in zip(times, problem.tasks, strict=True)
    ):
        return None
    routes = [[Hop(time - first, sites[start], sites[end]) for time, start, end in tree] for tree in mapping.routes]
    return Mapping(mapping.ii, [sites[element] for element in mapping.sites], times, routes)
