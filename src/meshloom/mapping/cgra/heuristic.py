"""The fast search: annealing and negotiated routing at one II, on one corner of the array."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from meshloom.mapping.cgra import anneal_route
from meshloom.mapping.cgra.problem import NO_PATH, Corner, Hop, ModuloMapping, ModuloProblem
from meshloom.native import Ints

EFFORTS = ((2500, 30), (2500, 60), (6000, 150), (6000, 150), (12000, 300), (12000, 300))
"""For each try, the annealer's moves for each task and the router's rounds."""

SIZES = (600, 1500, 3000)
"""Tasks times II. Past each, the last try is left out: it costs more, and one cycle of II matters less."""

HOPELESS = 0.25
"""Overused resources for each task, from which a further try is not worth its time."""

MOVE_STEPS = 60
"""What a move of the annealer costs, in the router's steps."""


class Attempt(NamedTuple):
    """Any mapping, and the start times of the try that came nearest, for the exact search to search around."""

    mapping: ModuloMapping | None
    times: list[int]
    steps: int


def search(problem: ModuloProblem, corner: Corner, ii: int, seed: int, budget: int) -> Attempt:
    """No try starts once `budget` steps are spent, and none routes for more than half of them."""
    able_elements = corner.able_elements(problem)
    graph, fabric = _graph(problem, corner, ii), _fabric(corner, ii)
    nearest, least_overuse, steps = problem.earliest(ii)[0], np.inf, 0
    tries = len(EFFORTS) - sum(graph.tasks * ii > size for size in SIZES)
    for attempt, (moves, rounds) in enumerate(EFFORTS[:tries]):
        if steps >= budget:
            break
        steps += MOVE_STEPS * moves * graph.tasks
        placed = _first_fit(problem, [able_elements[task.units] for task in problem.tasks], fabric, seed * 64 + attempt)
        if placed is None:
            break
        if not _place(graph, fabric, placed, moves * graph.tasks):
            continue
        routes = _empty_routes(graph, fabric)
        overuse = anneal_route.negotiate(graph, fabric, placed, routes, rounds, budget // 2)
        steps += int(routes.steps[0])
        if overuse == 0:
            return Attempt(_mapping(fabric, placed, routes), placed.time.tolist(), steps)
        if 0 < overuse < least_overuse:
            nearest, least_overuse = placed.time.tolist(), overuse
        if attempt and least_overuse > HOPELESS * graph.tasks + 2:
            break
    return Attempt(None, nearest, steps)


def _place(
    graph: anneal_route.TaskGraph, fabric: anneal_route.LinkTable, placed: anneal_route.TaskPlacement, moves: int
) -> bool:
    """While hot, whole chains drift apart in time, and no single move brings them back. So each task then drops to its
    earliest stage, and a cool pass lets those that wait move up again."""
    if not anneal_route.anneal(graph, fabric, placed, moves, 0.0):
        return False
    placed.time[:] %= fabric.ii
    anneal_route.anneal(graph, fabric, placed, 0, 1.0)
    return bool(anneal_route.anneal(graph, fabric, placed, moves // 4, 0.7))


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)


def _graph(problem: ModuloProblem, corner: Corner, ii: int) -> anneal_route.TaskGraph:
    """An edge weighs more the less slack its tightest recurrence has, since no later stage can make up for it."""
    tasks, edges, able_elements = problem.tasks, problem.edges, corner.able_elements(problem)
    incident: list[list[int]] = [[] for _ in tasks]
    for number, edge in enumerate(edges):
        for end in {edge.producer, edge.consumer}:
            incident[end].append(number)
    paths = problem.longest_paths(ii)
    weights = [
        2.5 if back == NO_PATH else 3.0 + 4.0 / (1 + edge.distance * ii - edge.delay - back)
        for edge in edges
        for back in [paths[edge.consumer, edge.producer]]
    ]
    inner = {edge.producer for edge in edges if not edge.distance}
    return anneal_route.TaskGraph(
        tasks=len(tasks),
        edges=len(edges),
        latency=_ints(task.latency for task in tasks),
        interval=_ints(task.interval for task in tasks),
        allowed=_ints(element in able_elements[task.units] for task in tasks for element in range(len(corner.sites))),
        first=_ints(accumulate(map(len, incident), initial=0)),
        incident=_ints(number for numbers in incident for number in numbers),
        producer=_ints(edge.producer for edge in edges),
        consumer=_ints(edge.consumer for edge in edges),
        lag=_ints(edge.distance * ii for edge in edges),
        delay=_ints(edge.delay for edge in edges),
        routed=_ints(edge.routed for edge in edges),
        weight=np.array(weights, np.float32),
        gravity=np.array([0.05 if task in inner else 0.6 for task in range(len(tasks))], np.float32),
    )


def _fabric(corner: Corner, ii: int) -> anneal_route.LinkTable:
    links = sorted((end, start) for start, end in corner.links)
    entering = np.searchsorted([end for end, _ in links], range(len(corner.sites) + 1))
    origin = _ints(start for _, start in links)
    return anneal_route.LinkTable(
        ii, len(corner.sites), len(links), corner.target.registers, corner.hops.ravel(), _ints(entering), origin
    )


def _first_fit(
    problem: ModuloProblem, able_elements: list[frozenset[int]], fabric: anneal_route.LinkTable, seed: int
) -> anneal_route.TaskPlacement | None:
    """Gives each task free slots, the most confined first. Dependences are left to the annealer."""
    ii, tasks, times = fabric.ii, problem.tasks, problem.earliest(fabric.ii)[0]
    sites, owner = [0] * len(tasks), [-1] * (fabric.elements * ii)
    wanted = [sum(1 / len(able) for able in able_elements if element in able) for element in range(fabric.elements)]
    for task in sorted(range(len(tasks)), key=lambda task: (len(able_elements[task]), -tasks[task].interval)):
        held = range(tasks[task].interval)
        starts = range(times[task], times[task] + ii)
        free = (
            (site, time)
            for site in sorted(able_elements[task], key=lambda site: (wanted[site], site))
            for time in starts
            if time % ii % len(held) == 0 and all(owner[site * ii + (time + cycle) % ii] < 0 for cycle in held)
        )
        if (place := next(free, None)) is None:
            return None
        sites[task], times[task] = place
        for cycle in held:
            owner[sites[task] * ii + (times[task] + cycle) % ii] = task
    state = np.array([(seed + 1) * 0x9E3779B97F4A7C15 % (anneal_route.MODULUS - 1) + 1], np.int64)
    return anneal_route.TaskPlacement(_ints(sites), _ints(times), _ints(owner), np.zeros(6, np.int32), state)


def _empty_routes(graph: anneal_route.TaskGraph, fabric: anneal_route.LinkTable) -> anneal_route.Routes:
    room = 2 * anneal_route.MAX_SPAN
    resources, states = (fabric.links + fabric.elements) * fabric.ii, (anneal_route.MAX_SPAN + 1) * fabric.elements
    resource, cycle, reached = np.zeros((3, 2 * graph.tasks * room), np.int32)
    parent, through = np.zeros((2, states), np.int32)
    length, touched = np.zeros((2, 2 * graph.tasks), np.int32)
    usage, history, cost = np.zeros(resources, np.int32), np.zeros(resources, np.float32), np.zeros(states, np.float32)
    scratch = cost, parent, through, touched
    return anneal_route.Routes(room, length, resource, cycle, reached, usage, history, *scratch, np.zeros(1, np.int64))


def _mapping(
    fabric: anneal_route.LinkTable, placed: anneal_route.TaskPlacement, routes: anneal_route.Routes
) -> ModuloMapping:
    def hop(at: int) -> Hop:
        link, end = int(routes.resource[at]) // fabric.ii, int(routes.reached[at])
        return Hop(int(routes.cycle[at]), int(fabric.origin[link]) if link < fabric.links else end, end)

    starts = range(0, len(placed.site) * routes.room, routes.room)
    trees = [[hop(start + at) for at in range(length)] for start, length in zip(starts, routes.length, strict=False)]
    return ModuloMapping(fabric.ii, placed.site.tolist(), placed.time.tolist(), trees)
