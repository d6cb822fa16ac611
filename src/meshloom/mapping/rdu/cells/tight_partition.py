"""A partition that spends compute units to make the recurrences short."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import combinations, groupby, takewhile
from typing import Any, NamedTuple

from meshloom.mapping.lowering.dependence import accesses, distance
from meshloom.mapping.lowering.nest import Assertion, Item, NestLoop, NestValue, Put, around, upstream
from meshloom.mapping.lowering.order import Relayed
from meshloom.mapping.rdu.cells.datapath import walk_steps
from meshloom.mapping.rdu.cells.partition import Partition, StagedItem, is_relayed, is_work
from meshloom.mapping.rdu.cells.recurrence_groups import Groups, Link, Recurrences

_HOP = 1
_STEERING = 3
"""About the cycles from a loop's bound, through its sequencer, to its units."""
_SELDOM = 0.001
"""A loop with less than this share of the busiest one's trips is left out."""


class Grouping(NamedTuple):
    """The `groups` of a nest's recurrences, where the `clones` stand in for operands. Relays change neither."""

    groups: Groups
    clones: Relayed


def best_grouping(make: Callable[[Relayed], "TightPartition"]) -> Grouping:
    """`make` gives the partition in which some values stand in for operands."""
    cycles, groups = (plain := make({})).grouped()
    if (clones := plain.clones(groups)) and (other := make(clones).grouped())[0] < cycles:
        return Grouping(other[1], clones)
    return Grouping(groups, {})


class TightPartition(Partition):
    """The cells on a cycle share units only with each other, and the rest only with those that wait for the same
    cycles. `trips` has how often each loop goes round again."""

    def __init__(self, trips: Mapping[NestLoop, int], *given: Any) -> None:
        super().__init__(*given)
        self._trips = trips

    @cached_property
    def _runs(self) -> dict[Item, tuple[NestLoop | None, int]]:
        return {
            item: (scope, number)
            for scope, items in self.steps.items()
            for number, (_, run) in enumerate(groupby(items, lambda item: isinstance(item, NestLoop)))
            for item in run
        }

    @cached_property
    def _cycles(self) -> Recurrences:
        items = list(walk_steps(self))
        held = [value for carry in self.carries.values() for value in (carry.value, carry.final)]
        least = _SELDOM * max(self._trips.values())
        links = (link for link in self._links(items) if link.loop is None or self._trips[link.loop] >= least)
        return Recurrences([*items, *held], list(links))

    def grouped(self) -> tuple[int, Groups]:
        return self._cycles.grouped(filter(_takes_a_unit, walk_steps(self)), self._trips, self._can_share)

    def cut_round(self, groups: Groups) -> Partition:
        self._groups, self._upstream = groups, self._cycles.upstream
        return self.cut()

    def clones(self, groups: Groups) -> Relayed:
        """A group that has the stages to compute for itself what it takes from other groups gets cells for that."""
        found: dict[tuple[Item, NestValue], NestValue] = {}
        for group in (group for cell, group in groups.items() if cell is group[0]):
            beside = {cell for cell in groups if self._runs[cell] == self._runs[group[0]] and cell not in group}
            taken = [value for cell in group for value in self.order.reads(cell)]
            needed = upstream(taken, beside.__contains__)
            if sum(map(self.stages, [*needed, *_staged(group)])) <= self.target.pcu.stages:
                own: dict[NestValue, NestValue] = {}
                for old in needed:
                    args = tuple(own.get(arg, arg) for arg in old.args)
                    own[old] = NestValue(old.op, args, old.kind, old.span, old.scope, old.detail, old.carries)
                found |= {(cell, old): new for cell in group for old, new in own.items()}
        return found

    def _can_share(self, items: list[Item]) -> bool:
        group = _staged(items)
        is_one_run = len({self._runs[item] for item in group}) == 1
        return is_one_run and sum(map(self.stages, group)) <= self.target.pcu.stages and self._fits(group)

    def _links(self, items: list[Item]) -> Iterator[Link]:
        pcu, pmu, known = self.target.pcu.stages, self.target.pmu.stages, set(items)

        def after(value: NestValue, item: Item, more: int = 0, loop: NestLoop | None = None) -> Iterator[Link]:
            if value in known:
                yield Link(value, item, (pmu if value.op == "load" else pcu) + _HOP + more, loop)
            elif value.op in ("carry", "final") and value.detail.next in self.carries:
                yield Link(value, item, more, loop)

        for item in items:
            for value in self.order.reads(item):
                yield from after(value, item, _STEERING * isinstance(item, NestLoop))
            if scope := self.scopes[item]:
                yield Link(scope, item, 0)
            if isinstance(item, NestLoop):
                yield from after(item.again, item, _STEERING, item) if item.again else ()
                for carry in item.carries:
                    yield from (Link(item, carry.value, 0), Link(carry.next, carry.final, pcu + _HOP))
                    yield from (link for end in (carry.value, carry.final) for link in after(carry.init, end))
                    if carry not in self.accumulators:
                        yield Link(carry.next, carry.value, pcu + 1, item)
        yield from (Link(first, second, int(isinstance(first, Put))) for first, second in self._kept_in_order(items))
        found = list(accesses(items, self.forms))
        for store in (each for each in found if each.writes):
            for load in (each for each in found if each.array == store.array and not each.writes):
                shared = (loop for loop in around(store.item.scope) if loop in around(load.item.scope))
                carrying = (loop for loop in shared if distance(store, load, loop, self.forms))
                yield from (Link(store.item, load.item, 1, loop) for loop in carrying)

    def _kept_in_order(self, items: list[Item]) -> Iterator[tuple[Item, Item]]:
        """A store keeps its place among the accesses to its array."""
        by_array = defaultdict(list)
        for access in accesses(filter(self.order.is_effect, items), self.forms):
            by_array[access.array].append(access)
        for own in by_array.values():
            yield from ((a.item, b.item) for a, b in combinations(own, 2) if a.writes or b.writes)

    def _cut_run(self, run: list[Item], scope: NestLoop | None) -> list[Item]:
        ordered, groups, upstream = list(self._by_groups(run)), self._groups, self._upstream
        for at, first in enumerate(ordered):
            if first in groups and first not in self.stage:
                self._place(_staged(groups[first]))
            elif _takes_a_unit(first) and first not in self.stage:
                others = {each for each in run if each in groups or upstream[each] != upstream[first]}
                alike = takewhile(lambda each: not (is_work(each) and each in others), ordered[at:])  # noqa: B023
                self._place(self._longest_group(list(alike), set()))
        return ordered

    def _by_groups(self, run: list[Item]) -> Iterator[Item]:
        """The run with each group's cells in a row, and those that wait for the fewest cycles first."""
        groups, place = self._groups, {item: number for number, item in enumerate(run)}
        leader = {item: groups.get(item, [item])[0] for item in run}
        needs: dict[Item, set[Item]] = {item: set() for item in leader.values()}
        unlocks: dict[Item, set[Item]] = defaultdict(set)
        reads = [(value, item) for item in run for value in self.order.reads(item) if value in place]
        for before, after in (*reads, *self._kept_in_order(run)):
            if leader[before] is not leader[after]:
                needs[leader[after]].add(leader[before])
                unlocks[leader[before]].add(leader[after])
        rank = {item: (self._upstream[item].bit_count(), item in groups, place[item]) for item in needs}
        ready = [rank[item] for item in needs if not needs[item]]
        heapify(ready)
        while ready:
            item = run[heappop(ready)[-1]]
            yield from groups.get(item, [item])
            for later in unlocks[item]:
                needs[later].remove(item)
                if not needs[later]:
                    heappush(ready, rank[later])


def _takes_a_unit(item: Item) -> bool:
    return is_work(item) and not is_relayed(item)


def _staged(items: list[Item]) -> list[StagedItem]:
    return [item for item in items if isinstance(item, NestValue | Assertion)]
