"""The heuristic's hot loops: anneal a placement in space and time, then negotiate routes while still moving tasks.

A resource is a link or an element's registers in one slot: (link or links + element) * II + slot.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshloom.native import Floats, Ints, kernel

MAX_SPAN = 512
"""Cycles that a value may live."""

MODULUS = 2**31 - 1
_NEVER = 1 << 24
_UNREACHED = 1e9
_HOP_COST = 1.0
_WAIT_COST = 0.35
_OVERUSE_COST = 6.0
_DETOUR = 4
_COOLING_STEPS = 40
_STATE_STEPS = 12


class TaskGraph(NamedTuple):
    """Task v is an end of the edges `incident[first[v]:first[v + 1]]`, and can run where `allowed[v * elements + e]`.
    `lag` is an edge's distance times II, and `weight` the price of a cycle that it is short of."""

    tasks: int
    edges: int
    latency: Ints
    interval: Ints
    allowed: Ints
    first: Ints
    incident: Ints
    producer: Ints
    consumer: Ints
    lag: Ints
    delay: Ints
    routed: Ints
    weight: Floats
    gravity: Floats


class LinkTable(NamedTuple):
    """The links into element e are numbers `entering[e]` up to `entering[e + 1]`, from the elements in `origin`."""

    ii: int
    elements: int
    links: int
    registers: int
    hops: Ints
    entering: Ints
    origin: Ints


class TaskPlacement(NamedTuple):
    """`owner[element * II + slot]` is the task that holds it, or -1. `move` is the last proposal: two tasks, each with
    the element and time that it is to take."""

    site: Ints
    time: Ints
    owner: Ints
    move: Ints
    random: NDArray[np.int64]


class Routes(NamedTuple):
    """Task v's tree is `length[v]` hops from `v * room`: each a resource, a cycle and the element that it reaches.
    The second half of those arrays keeps the trees that a rejected move restores. `steps[0]` counts the work done.
    The rest is scratch."""

    room: int
    length: Ints
    resource: Ints
    cycle: Ints
    reached: Ints
    usage: Ints
    history: Floats
    cost: Floats
    parent: Ints
    through: Ints
    touched: Ints
    steps: NDArray[np.int64]


def _random(placed: TaskPlacement, limit: int) -> int:
    """A Lehmer generator: its products fit 64 bits, whose overflow compiled code leaves undefined."""
    placed.random[0] = placed.random[0] * 48271 % MODULUS
    return int(placed.random[0] * limit >> 31)


def _accepts(placed: TaskPlacement, rise: float, temperature: float) -> bool:
    return rise <= 0 or _random(placed, 1 << 24) < math.exp(-rise / temperature) * (1 << 24)


def _needed(graph: TaskGraph, fabric: LinkTable, edge: int, start: int, end: int) -> int:
    """Cycles from the producer to the consumer, when they are on those elements."""
    further = max(0, fabric.hops[start * fabric.elements + end] - 1) * graph.routed[edge]
    return int(graph.delay[edge] + further - graph.lag[edge])


def _slack(graph: TaskGraph, fabric: LinkTable, placed: TaskPlacement, edge: int) -> int:
    producer, consumer = graph.producer[edge], graph.consumer[edge]
    needed = _needed(graph, fabric, edge, placed.site[producer], placed.site[consumer])
    return int(placed.time[consumer] - placed.time[producer] - needed)


def _propose(graph: TaskGraph, fabric: LinkTable, placed: TaskPlacement, task: int) -> bool:
    """Picks a place near a neighbour in the graph, at about the right time, and swaps with the task that has it."""
    first, degree = graph.first[task], graph.first[task + 1] - graph.first[task]
    site = placed.site[task]
    if degree and _random(placed, 3):
        edge = graph.incident[first + _random(placed, degree)]
        site = placed.site[graph.producer[edge] + graph.consumer[edge] - task]
    for _ in range(_random(placed, 3)):
        ways = fabric.entering[site + 1] - fabric.entering[site]
        if ways:
            site = fabric.origin[fabric.entering[site] + _random(placed, ways)]
    while not graph.allowed[task * fabric.elements + site]:
        site = _random(placed, fabric.elements)
    early, late = -_NEVER, _NEVER
    for edge_number in range(first, first + degree):
        edge = graph.incident[edge_number]
        producer, consumer = graph.producer[edge], graph.consumer[edge]
        if producer != task:
            early = max(early, placed.time[producer] + _needed(graph, fabric, edge, placed.site[producer], site))
        elif consumer != task:
            late = min(late, placed.time[consumer] - _needed(graph, fabric, edge, site, placed.site[consumer]))
    if early == -_NEVER and late == _NEVER:
        time = _random(placed, fabric.ii)
    elif early == -_NEVER:
        time = late - _random(placed, 3)
    elif late == _NEVER:
        time = early + _random(placed, 3)
    else:
        time = min(early, late) + _random(placed, abs(late - early) + 1)
    if not _random(placed, 4):
        time += _random(placed, 5) - 2
    if time < 0:
        return False
    other = placed.owner[site * fabric.ii + time % fabric.ii]
    move = placed.move
    move[0], move[1], move[2], move[3] = task, site, time, -1 if other == task else other
    if move[3] < 0:
        return True
    behind = (placed.time[other] - placed.time[task]) % fabric.ii
    move[4], move[5] = placed.site[task], placed.time[other] - behind
    if move[5] < 0 or _random(placed, fabric.ii) < behind:
        move[5] += fabric.ii
    return bool(graph.allowed[other * fabric.elements + move[4]])


def _move_length(move: Ints) -> int:
    """It has three numbers for one task, or for each of two."""
    return 3 if move[3] < 0 else 6


def _exchange(placed: TaskPlacement) -> None:
    """Makes the proposed move, and turns the proposal into its undoing."""
    move = placed.move
    for at in range(0, _move_length(move), 3):
        task = move[at]
        placed.site[task], move[at + 1] = move[at + 1], placed.site[task]
        placed.time[task], move[at + 2] = move[at + 2], placed.time[task]


def _slots_free(graph: TaskGraph, fabric: LinkTable, placed: TaskPlacement) -> bool:
    """Whether the moved tasks, which may hold several slots, meet neither a third nor each other."""
    task, other = placed.move[0], placed.move[3]
    for moved in (task, other):
        for cycle in range(graph.interval[moved] if moved >= 0 else 0):
            owner = placed.owner[placed.site[moved] * fabric.ii + (placed.time[moved] + cycle) % fabric.ii]
            if owner >= 0 and owner != task and owner != other:
                return False
    if other < 0 or placed.site[task] != placed.site[other]:
        return True
    gap = (placed.time[other] - placed.time[task]) % fabric.ii
    return bool(graph.interval[task] <= gap <= fabric.ii - graph.interval[other])


def _commit(graph: TaskGraph, fabric: LinkTable, placed: TaskPlacement) -> None:
    move = placed.move
    for claiming in range(2):
        for at in range(0, _move_length(move), 3):
            task = move[at]
            site, time = (placed.site[task], placed.time[task]) if claiming else (move[at + 1], move[at + 2])
            for cycle in range(graph.interval[task]):
                placed.owner[site * fabric.ii + (time + cycle) % fabric.ii] = task if claiming else -1


def _estimate(graph: TaskGraph, fabric: LinkTable, placed: TaskPlacement, urgency: float) -> float:
    """The moved tasks' share of the cost: hops, waits, and cycles that their edges are short of."""
    total = 0.0
    for at in range(0, _move_length(placed.move), 3):
        task = placed.move[at]
        total += graph.gravity[task] * placed.time[task]
        for edge_number in range(graph.first[task], graph.first[task + 1]):
            edge = graph.incident[edge_number]
            producer, consumer = graph.producer[edge], graph.consumer[edge]
            if at and placed.move[0] in (producer, consumer):
                continue
            slack = _slack(graph, fabric, placed, edge)
            if slack < 0:
                total -= slack * graph.weight[edge] * urgency
            if graph.routed[edge]:
                total += _HOP_COST * fabric.hops[placed.site[producer] * fabric.elements + placed.site[consumer]]
                total += _WAIT_COST * max(slack, 0)
    return total


@kernel
def anneal(graph: TaskGraph, fabric: LinkTable, placed: TaskPlacement, moves: int, start: float) -> int:
    """Cools from `start`, 0 being hot and 1 cold, and gives 1 if all dependences then hold. An edge that is still short
    delays its consumer by whole IIs, which keeps every slot and settles unless the edge is on a recurrence."""
    for step in range(_COOLING_STEPS):
        progress = start + (1.0 - start) * step / (_COOLING_STEPS - 1)
        temperature, urgency = 2.5 * math.exp(-3.0 * progress), 1.0 + 2.0 * progress
        for _ in range(moves // _COOLING_STEPS):
            if not _propose(graph, fabric, placed, _random(placed, graph.tasks)):
                continue
            rise = 0.0
            for sign in range(-1, 2, 2):
                rise += sign * _estimate(graph, fabric, placed, urgency)
                if sign < 0:
                    _exchange(placed)
            if _accepts(placed, rise, temperature) and _slots_free(graph, fabric, placed):
                _commit(graph, fabric, placed)
            else:
                _exchange(placed)
    for _ in range(graph.tasks + 1):
        settled = True
        for edge in range(graph.edges):
            slack = _slack(graph, fabric, placed, edge)
            if slack < 0:
                placed.time[graph.consumer[edge]] -= slack // fabric.ii * fabric.ii
                settled = False
        if settled:
            return 1
    return 0


def _spare(fabric: LinkTable, routes: Routes, resource: int) -> int:
    return int((1 if resource < fabric.links * fabric.ii else fabric.registers) - routes.usage[resource])


def _price(fabric: LinkTable, routes: Routes, resource: int, own: int) -> float:
    """What one more value on a resource costs, when the path in hand has `own` on it already."""
    base = _HOP_COST if resource < fabric.links * fabric.ii else _WAIT_COST
    if _spare(fabric, routes, resource) > own:
        return float(base + 0.2 * routes.history[resource])
    return float(base + _OVERUSE_COST + routes.history[resource])


def _own_uses(routes: Routes, state: int, resource: int) -> int:
    """A value that lives longer than II competes with its own later iterations."""
    uses = 0
    while routes.parent[state] >= 0:
        uses += routes.through[state] == resource
        state = routes.parent[state]
        routes.steps[0] += 1
    return uses


def _search(fabric: LinkTable, routes: Routes, start: int, end: int, born: int, span: int) -> None:
    """The cheapest way to each (age, element) from the states of the tree, which have cost 0."""
    size = fabric.elements
    for age in range(1, span + 1):
        slot = (born + age - 1) % fabric.ii
        for site in range(size):
            state, out, back = age * size + site, fabric.hops[start * size + site], fabric.hops[end * size + site]
            if out > age or back > span - age or out + back > fabric.hops[start * size + end] + _DETOUR:
                continue
            routes.steps[0] += _STATE_STEPS
            for link in range(fabric.entering[site], fabric.entering[site + 1] + 1):
                waits = link == fabric.entering[site + 1]
                before = (age - 1) * size + (site if waits else fabric.origin[link])
                resource = (fabric.links + site if waits else link) * fabric.ii + slot
                cost = routes.cost[before] + _price(fabric, routes, resource, 0)
                if cost < routes.cost[state] and age > fabric.ii:
                    own = _own_uses(routes, before, resource)
                    cost = routes.cost[before] + _price(fabric, routes, resource, own)
                if cost < routes.cost[state]:
                    routes.cost[state], routes.parent[state], routes.through[state] = cost, before, resource


def _route(graph: TaskGraph, fabric: LinkTable, placed: TaskPlacement, routes: Routes, task: int) -> float:
    """Grows the task's tree to each consumer in turn, and gives its price."""
    size, start, born = fabric.elements, placed.site[task], placed.time[task] + graph.latency[task] - 1
    base, total = task * routes.room, 0.0
    routes.length[task] = 0
    for edge_number in range(graph.first[task], graph.first[task + 1]):
        edge = graph.incident[edge_number]
        if graph.producer[edge] != task or not graph.routed[edge]:
            continue
        end = placed.site[graph.consumer[edge]]
        span = placed.time[graph.consumer[edge]] + graph.lag[edge] - born
        if span >= MAX_SPAN or routes.length[task] + span > routes.room:
            return _UNREACHED
        for state in range((span + 1) * size):
            routes.cost[state], routes.parent[state] = _UNREACHED, -1
        routes.cost[start] = 0.0
        routes.steps[0] += span * size
        for hop in range(base, base + routes.length[task]):
            routes.cost[(routes.cycle[hop] + 1 - born) * size + routes.reached[hop]] = 0.0
        _search(fabric, routes, start, end, born, span)
        state = span * size + end
        while routes.parent[state] >= 0:
            hop, resource = base + routes.length[task], routes.through[state]
            routes.resource[hop], routes.reached[hop] = resource, state % size
            routes.cycle[hop] = born + state // size - 1
            total += _price(fabric, routes, resource, 0)
            routes.usage[resource] += 1
            routes.length[task] += 1
            state = routes.parent[state]
    return total


def _release(fabric: LinkTable, routes: Routes, task: int) -> float:
    total = 0.0
    for hop in range(task * routes.room, task * routes.room + routes.length[task]):
        routes.usage[routes.resource[hop]] -= 1
        total += _price(fabric, routes, routes.resource[hop], 0)
    return total


def _copy_tree(routes: Routes, source: int, copy: int, usage: int) -> None:
    routes.length[copy] = routes.length[source]
    for hop in range(routes.length[source]):
        old, new = source * routes.room + hop, copy * routes.room + hop
        routes.resource[new], routes.cycle[new] = routes.resource[old], routes.cycle[old]
        routes.reached[new] = routes.reached[old]
        routes.usage[routes.resource[old]] += usage


def _list_touched(graph: TaskGraph, fabric: LinkTable, placed: TaskPlacement, routes: Routes) -> int:
    """Lists the trees that a move changes, and counts them; 0 if the move breaks a dependence."""
    count = 0
    for at in range(0, _move_length(placed.move), 3):
        task = placed.move[at]
        for edge_number in range(graph.first[task], graph.first[task + 1]):
            edge = graph.incident[edge_number]
            if _slack(graph, fabric, placed, edge) < 0:
                return 0
            routes.touched[count] = graph.producer[edge]
            place = 0
            while routes.touched[place] != graph.producer[edge]:
                place += 1
            count += place == count
    return count


def _reroute(
    graph: TaskGraph, fabric: LinkTable, placed: TaskPlacement, routes: Routes, count: int, temperature: float
) -> bool:
    """Routes the touched trees again, and keeps them unless they cost too much more than before."""
    rise = 0.0
    for place in range(count):
        _copy_tree(routes, routes.touched[place], graph.tasks + routes.touched[place], 0)
        rise -= _release(fabric, routes, routes.touched[place])
    for place in range(count):
        rise += _route(graph, fabric, placed, routes, routes.touched[place])
    if rise < _UNREACHED / 2 and _accepts(placed, rise, temperature):
        return True
    for place in range(count):
        _release(fabric, routes, routes.touched[place])
        _copy_tree(routes, graph.tasks + routes.touched[place], routes.touched[place], 1)
    return False


def _congested(fabric: LinkTable, routes: Routes, task: int) -> bool:
    for hop in range(task * routes.room, task * routes.room + routes.length[task]):
        if _spare(fabric, routes, routes.resource[hop]) < 0:
            return True
    return False


@kernel
def negotiate(
    graph: TaskGraph, fabric: LinkTable, placed: TaskPlacement, routes: Routes, rounds: int, steps: int
) -> int:
    """Gives the values still over capacity, 0 for a legal routing, or -1 if a value lives too long to route, or
    `steps` run out.

    A round routes each congested tree again, tries moving the tasks at its ends, and makes what is overused dearer.
    """
    overuse = 0
    for round_number in range(rounds):
        for task in range(graph.tasks):
            if routes.steps[0] > steps:
                return -1
            degree = graph.first[task + 1] - graph.first[task]
            for attempt in range(1 if round_number < 4 else 12):
                if round_number and not _congested(fabric, routes, task):
                    break
                routes.touched[0], count = task, 1
                if attempt:
                    edge = graph.incident[graph.first[task] + _random(placed, degree)]
                    end = graph.consumer[edge] if _random(placed, 3) else graph.producer[edge]
                    if not _propose(graph, fabric, placed, end):
                        continue
                    _exchange(placed)
                    count = _list_touched(graph, fabric, placed, routes) if _slots_free(graph, fabric, placed) else 0
                kept = count > 0 and _reroute(graph, fabric, placed, routes, count, 0.7 if attempt else _UNREACHED)
                if not round_number and not kept:
                    return -1
                if attempt and kept:
                    _commit(graph, fabric, placed)
                elif attempt:
                    _exchange(placed)
        overuse = 0
        for resource in range((fabric.links + fabric.elements) * fabric.ii):
            over = max(0, -_spare(fabric, routes, resource))
            routes.history[resource] = routes.history[resource] * 0.98 + over
            overuse += over
        if not overuse or (round_number >= 4 and overuse > graph.tasks + 16):
            break
    return overuse
