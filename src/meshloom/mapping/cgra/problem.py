"""What the modulo scheduler solves, and the bounds that counting gives."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshloom.ir.rounding import ceil_div
from meshloom.target.cgra import MEMORY, Cgra

NO_PATH = -(2**28)


class Task(NamedTuple):
    """One instruction. It needs an element that has all of `units`, and holds it for `interval` cycles."""

    units: frozenset[str] = frozenset()
    latency: int = 1
    interval: int = 1


class Edge(NamedTuple):
    """The consumer, `distance` iterations on, starts at least `delay` cycles after the producer. A `routed` edge
    carries the producer's result, and its delay is the producer's latency."""

    producer: int
    consumer: int
    distance: int
    delay: int
    routed: bool = True


@dataclass(frozen=True)
class ModuloProblem:
    tasks: tuple[Task, ...]
    edges: tuple[Edge, ...]

    def longest_paths(self, ii: int) -> NDArray[np.int32]:
        """The fewest cycles from each task's start to each other's. Only valid at or above the recurrence bound."""
        paths = np.full((len(self.tasks),) * 2, NO_PATH, np.int32)
        np.fill_diagonal(paths, 0)
        for producer, consumer, distance, delay, _ in self.edges:
            paths[producer, consumer] = max(paths[producer, consumer], delay - distance * ii)
        for via in range(len(paths)):
            starts = np.flatnonzero(paths[:, via] > NO_PATH // 2)
            paths[starts] = np.maximum(paths[starts], paths[starts, via, None] + paths[via])
        paths[paths < NO_PATH // 2] = NO_PATH
        return paths

    def earliest(self, ii: int) -> tuple[list[int], list[int]]:
        """Each task's earliest start, and the tasks of any recurrence that `ii` is too short for."""
        times = [0] * len(self.tasks)
        causes = list(range(len(times)))
        moved = None
        for _ in range(sum(edge.distance > 0 for edge in self.edges) + 2):
            moved = None
            for producer, consumer, distance, delay, _ in self._edges_in_order:
                if times[producer] + delay - distance * ii > times[consumer]:
                    times[consumer] = times[producer] + delay - distance * ii
                    causes[consumer], moved = producer, consumer
            if moved is None:
                return times, []
        assert moved is not None
        chain = [moved]
        while (cause := causes[chain[-1]]) not in chain:
            chain.append(cause)
        return times, chain[chain.index(cause) :]

    @cached_property
    def recurrence(self) -> tuple[int, list[int]]:
        """The least II that every cycle of dependences allows, and the tasks of the longest; 0 with no cycle."""
        low, high = 0, sum(edge.delay for edge in self.edges)
        tasks: list[int] = []
        while low < high:
            middle = min((low + high) // 2, 2 * low + 2)
            if late := self.earliest(middle)[1]:
                low, tasks = middle + 1, late
            else:
                high = middle
        return low, tasks

    @cached_property
    def _edges_in_order(self) -> list[Edge]:
        """So that one pass settles everything within an iteration."""
        from graphlib import TopologicalSorter

        order = TopologicalSorter({task: [] for task in range(len(self.tasks))})
        for edge in self.edges:
            if not edge.distance:
                order.add(edge.consumer, edge.producer)
        rank = {task: place for place, task in enumerate(order.static_order())}
        return sorted(self.edges, key=lambda edge: rank[edge.producer])

    def length(self, times: list[int]) -> int:
        """The cycles of one iteration whose tasks start at those times."""
        return max((time + task.latency for time, task in zip(times, self.tasks, strict=True)), default=0)

    def within(self, tasks: list[int]) -> "ModuloProblem":
        """The relaxation that keeps only `tasks`."""
        number = {task: place for place, task in enumerate(tasks)}
        edges = [
            edge._replace(producer=number[edge.producer], consumer=number[edge.consumer])
            for edge in self.edges
            if edge.producer in number and edge.consumer in number
        ]
        return ModuloProblem(tuple(self.tasks[task] for task in tasks), tuple(edges))


@dataclass(frozen=True)
class Corner:
    """The part of the resource graph in the first `rows` and `cols`, with its elements numbered from 0."""

    target: Cgra
    rows: int
    cols: int

    @cached_property
    def sites(self) -> list[int]:
        return [row * self.target.mesh.cols + col for row in range(self.rows) for col in range(self.cols)]

    @cached_property
    def links(self) -> list[tuple[int, int]]:
        number = {site: element for element, site in enumerate(self.sites)}
        return [(number[a], number[b]) for a, b in self.target.graph.links if a in number and b in number]

    @cached_property
    def hops(self) -> NDArray[np.int32]:
        """Links on the shortest path between each two elements."""
        hops = np.full((len(self.sites),) * 2, len(self.sites), np.int32)
        np.fill_diagonal(hops, 0)
        for start, end in self.links:
            hops[start, end] = 1
        for via in range(len(hops)):
            np.minimum(hops, hops[:, via, None] + hops[via], out=hops)
        return hops

    def able_elements(self, problem: ModuloProblem) -> dict[frozenset[str], frozenset[int]]:
        """The elements that can run each kind of task."""
        return {
            units: frozenset(at for at, site in enumerate(self.sites) if all(self.target.has(site, u) for u in units))
            for units in dict.fromkeys(task.units for task in problem.tasks)
        }


class CountingBounds(NamedTuple):
    """The least II that the elements and the memory ports allow. `scarce` is the unit that sets `resource`."""

    resource: int
    memory: int
    scarce: str


def counting_bounds(problem: ModuloProblem, corner: Corner) -> CountingBounds | None:
    """Each set of elements must find slots for the tasks that can run nowhere else. None if a task has no element."""
    able_elements = corner.able_elements(problem)
    if not all(able_elements.values()):
        return None
    slots: Counter[frozenset[str]] = Counter()
    for task in problem.tasks:
        slots[task.units] += task.interval
    resource, memory, scarce = ceil_div(slots.total(), len(corner.sites)), 0, ""
    for units, able in able_elements.items():
        rivals = [other for other in able_elements if able_elements[other] <= able]
        if MEMORY in units and len(able) == len(corner.sites):  # then it is the elements that the others take
            rivals = [other for other in rivals if MEMORY in other]
        bound = ceil_div(sum(slots[other] for other in rivals), len(able))
        bound = max([bound, *(task.interval for task in problem.tasks if task.units == units)])
        if MEMORY in units:
            memory = max(memory, bound)
        elif bound > resource:
            resource, scarce = bound, "+".join(sorted(units))
    return CountingBounds(resource, memory, scarce)


class Hop(NamedTuple):
    """In cycle `time` a value leaves `start` for a neighbour's link, or for a register if `end` is `start`."""

    time: int
    start: int
    end: int


class ModuloMapping(NamedTuple):
    """Each task's element and first cycle, and the tree of hops that takes its result to its consumers."""

    ii: int
    sites: list[int]
    times: list[int]
    routes: list[list[Hop]]
