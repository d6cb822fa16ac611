"""When each step of a datapath happens, and the least II of each of its loops."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable
from graphlib import TopologicalSorter
from itertools import combinations
from math import ceil
from typing import NamedTuple

from meshloom.design.access import Pin
from meshloom.ir.layout import row_major
from meshloom.ir.tensor import Tensor
from meshloom.mapping.lowering.dependence import Hindrance, NestAccess, distance, may_alias
from meshloom.mapping.lowering.nest import Item, NestLoop, NestValue, around, depth, loops
from meshloom.mapping.rdu.cells.banks import bank_cycles, lane_strides
from meshloom.mapping.rdu.cells.datapath import Datapath, PlacedAccess, walk_steps
from meshloom.mapping.rdu.cells.longest_paths import Constraint, earliest, slacks
from meshloom.mapping.rdu.cells.partition import is_relayed
from meshloom.mapping.rdu.cells.wires import Wires

_FOLLOWER_SLACK = 1
"""Only one of a sequencer's followers is the farthest."""


class HopCounts(NamedTuple):
    """Hops to an input on a network, over a whole net, and along a buffer's chain."""

    to_pin: Callable[[str, Pin], int]
    of_net: Callable[[int], int]
    of_chain: Callable[[tuple[int, ...]], int]


class IiBounds(NamedTuple):
    resource: int
    recurrence: int
    memory: int
    carried: str = ""

    @property
    def ii(self) -> int:
        return max(1, self.resource, self.recurrence, self.memory)


class _Lag(NamedTuple):
    """`after` is at least `cycles` later than `before`; with a `loop`, than `before` in the previous trip. A whole run
    of the loops `between`, each inside the one before, then lies between the two as well."""

    before: Hashable
    after: Hashable
    cycles: int
    loop: NestLoop | None = None
    why: Hindrance | None = None
    between: tuple[NestLoop, ...] = ()


class Timetable:
    """`time` is by event: a compute unit's number, an access's item and unit, a loop, a carry's value or its final."""

    def __init__(
        self,
        path: Datapath,
        wires: Wires,
        distances: HopCounts,
        tensors: dict[str, Tensor],
        chunked: Container[NestLoop],
    ) -> None:
        self._chunked = chunked
        self.path, self.partition, self.target = path, path.partition, path.partition.target
        self._wires, self._distances, self._tensors = wires, distances, tensors
        self._edges: list[_Lag] = []
        self._ends: dict[Hashable, int] = {}
        steps = list(walk_steps(self.partition))
        self._places = [place for item in steps for place in path.places.get(item, ())]
        for item in steps:
            self._constrain(item)
        self._order_memory()
        self._sort_edges()
        self._loads = self._count_loads()
        self.bounds: dict[NestLoop | None, IiBounds] = {}
        for loop in reversed(loops(self.partition.body)):
            self.bounds[loop] = self._least(loop)
        self.time = self._solve(self._edges, {loop: each.ii for loop, each in self.bounds.items()}) or {}
        self.latency = max((self.time[event] + cycles for event, cycles in self._ends.items()), default=1)
        tops = [each.ii for loop, each in self.bounds.items() if loop and loop.scope is None]
        self.bounds[None] = IiBounds(self._load("resource", None), max(tops, default=0), self._load("memory", None))

    def events(self, item: Item) -> list[Hashable]:
        if isinstance(item, NestLoop) or is_relayed(item):
            return [item]
        return [self.path.pcu[item]] if item in self.path.pcu else [(item, unit) for unit in self.path.readers(item)]

    def _memory_latency(self, place: PlacedAccess) -> int:
        if self.path.views[place.view].buffer:
            return (
                1
                if place.access.writes
                else self.target.pmu.stages * len(place.chain) + self._distances.of_chain(place.chain)
            )
        dram = self.target.drams[self._tensors[place.access.array].tier]
        return max(1, dram.write_latency if place.access.writes else dram.read_latency)

    def _arrival(self, value: NestValue, item: Item, reader: int) -> tuple[Hashable, int] | None:
        """The event that makes an operand and the cycles from there to its reader, unless it is already there."""
        source = self.path.source(value)
        cycles = 0
        if source.unit != reader:
            network = self.partition.network(value, item)
            chain = next((place.chain for place in self.path.places.get(item, ()) if place.unit == reader), (reader,))
            arrivals = (self._wires.arrivals[source.id, network, unit] for unit in chain)
            cycles = max(self._distances.to_pin(network, arrival.pin) + arrival.delay for arrival in arrivals)
        if value.op in ("carry", "final"):
            return value, cycles
        if value.op == "load":
            return (value, source.unit), cycles + self._memory_latency(self.path.places[value][0])
        if value.op == "instance" or source.unit == reader:
            return None
        return self.events(value)[0], cycles + self.target.pcu.stages

    def _constrain(self, item: Item) -> None:
        scope, stages = self.partition.scopes[item], self.target.pcu.stages
        self._edges += [_Lag(scope, event, 0) for event in self.events(item)]
        if isinstance(item, NestLoop):
            self._constrain_loop(item)
            return
        for place in self.path.places.get(item, ()):
            self._ends[item, place.unit] = self._memory_latency(place)
        if item in self.path.pcu:
            self._ends[self.events(item)[0]] = stages
        wired = self.partition.reads(item)
        for event, reader in zip(self.events(item), self.path.readers(item), strict=True):
            for value in self.partition.order.reads(item):
                if value in wired and (arrival := self._arrival(value, item, reader)):
                    self._edges.append(_Lag(arrival[0], event, arrival[1]))

    def _constrain_loop(self, loop: NestLoop) -> None:
        stages, sequencer = self.target.pcu.stages, self.path.sequencers.get(loop)
        if sequencer and (wired := self.partition.reads(loop)):
            control = 0 if sequencer.net is None else self._distances.of_net(sequencer.net)
            for value in self.partition.order.reads(loop):
                if value in wired and (arrival := self._arrival(value, loop, sequencer.unit)):
                    self._edges.append(_Lag(arrival[0], loop, arrival[1] + control))
            if loop.again in wired and (arrival := self._arrival(loop.again, loop, sequencer.unit)):
                why = Hindrance.of_condition(loop)
                self._edges.append(_Lag(arrival[0], loop, arrival[1] + control + 1, loop, why))
        for carry in loop.carries:
            unit = self.path.pcu[carry.next]
            self._edges += [_Lag(loop, carry.value, 0), _Lag(unit, carry.final, stages)]
            if carry.init in self.partition.reads(carry.next) and (
                arrival := self._arrival(carry.init, carry.next, unit)
            ):
                self._edges += [_Lag(arrival[0], end, arrival[1]) for end in (carry.value, carry.final)]
            self._ends[carry.final] = 0
            if carry not in self.partition.accumulators:
                why = Hindrance.of_carry(carry)
                self._edges.append(_Lag(unit, carry.value, stages + 1, loop, why))

    def _order_memory(self) -> None:
        """Accesses that may meet keep the order of the text, within a trip and from one trip to the next."""
        forms = self.partition.forms
        for first, second in combinations(self._places, 2):
            if first.view != second.view:
                continue
            a, b = ((place.access.item, place.unit) for place in (first, second))
            if may_alias(first.access, second.access, forms):
                self._edges.append(_Lag(a, b, self._gap(first, second)))
            why = Hindrance.of_store((first if first.access.writes else second).access)
            for loop in around(first.access.item.scope):
                if loop not in around(second.access.item.scope):
                    break
                if distance(first.access, second.access, loop, forms):
                    self._edges.append(_Lag(a, b, self._gap(first, second)))
                if distance(second.access, first.access, loop, forms):
                    between = self._between(first.access, second.access, loop)
                    self._edges.append(_Lag(b, a, self._gap(second, first), loop, why, between))

    def _between(self, a: NestAccess, b: NestAccess, loop: NestLoop) -> tuple[NestLoop, ...]:
        """The loops inside `loop`, of fixed length, in which two accesses meet only at the same index."""
        found = []
        for inner, other in zip(around(a.item.scope), around(b.item.scope), strict=False):
            if depth(inner) > depth(loop):
                pinned = any(x == y and x.unknowns == [inner.index] for x, y in zip(a.index, b.index, strict=True))
                fixed = inner.guard.constant and self.partition.forms.values(inner) and inner not in self._chunked
                if inner is not other or not (pinned and fixed):
                    break
                found.append(inner)
        return tuple(found)

    def _duration(self, nest: tuple[NestLoop, ...], iis: dict[NestLoop | None, int]) -> int:
        """How far one run of some loops, each inside the one before, advances the clock."""
        if not nest:
            return 0
        count = ceil(len(self.partition.forms.values(nest[0]) or ()) / self.partition.lanes.get(nest[0].number, 1))
        return (count - 1) * iis[nest[0]] + count * self._duration(nest[1:], iis)

    def _gap(self, first: PlacedAccess, second: PlacedAccess) -> int:
        if not first.access.writes:
            return 0
        return 1 if second.access.writes else self._memory_latency(first)

    def _sort_edges(self) -> None:
        """In this order one sweep settles all but the edges between trips."""
        sorter: TopologicalSorter[Hashable] = TopologicalSorter({None: ()})
        for edge in self._edges:
            if edge.loop is None:
                sorter.add(edge.after, edge.before)
        rank = {event: number for number, event in enumerate(sorter.static_order())}
        self._edges = sorted(
            dict.fromkeys(self._edges), key=lambda edge: (rank[edge.before], rank[edge.after], edge.cycles)
        )

    def _solve(
        self, edges: list[_Lag], iis: dict[NestLoop | None, int], skip: Hindrance | None = None
    ) -> dict[Hashable, int] | None:
        """The earliest times at these IIs, or None if there are none."""
        return earliest(self._constraints([edge for edge in edges if edge.loop is None or edge.why != skip], iis))

    def _constraints(self, edges: list[_Lag], iis: dict[NestLoop | None, int]) -> list[Constraint]:
        gaps = {
            key: iis[key[0]] + self._duration(key[1], iis)
            for key in {(edge.loop, edge.between) for edge in edges if edge.loop}
        }
        return [
            (before, after, cycles - gaps[loop, between] if loop else cycles)
            for before, after, cycles, loop, _, between in edges
        ]

    def slack_between(self, loop: NestLoop) -> dict[tuple[int, int], float]:
        """For two units on a loop's recurrences, how much later the second could hear from the first at the same II.
        A sequencer's net is as slow as its way to the farthest unit."""
        edges = [edge for edge in self._recurrences(loop) if edge.loop in (None, loop)]
        iis, found = {each: bounds.ii for each, bounds in self.bounds.items()}, dict[tuple[int, int], float]()
        for edge, slack in zip(edges, slacks(self._constraints(edges, iis)), strict=True):
            first, second = self._unit(edge.before), self._unit(edge.after)
            if first is not None and second is not None and first != second:
                found[first, second] = min(slack, found.get((first, second), slack))
        for inner, sequencer in self.path.sequencers.items():
            if steered := [slack for (first, _), slack in found.items() if first == sequencer.unit]:
                followers = {unit for item in walk_steps(self.partition, inner) for unit in self.path.listeners(item)}
                found |= {
                    (sequencer.unit, unit): min(steered) + _FOLLOWER_SLACK for unit in followers - {sequencer.unit}
                }
        return found

    def _unit(self, event: Hashable) -> int | None:
        if isinstance(event, NestLoop):
            return next(iter(self.path.readers(event)), None)
        if isinstance(event, NestValue):
            return self.path.source(event).unit
        return event[1] if isinstance(event, tuple) else event if isinstance(event, int) else None

    def _recurrences(self, loop: NestLoop) -> list[_Lag]:
        """The edges that can lie on a cycle through a loop and those inside it. Other loops' trips do not overlap."""
        inside = {loop, *loops(loop.body)}
        carried = [edge for edge in self._edges if edge.loop in inside]
        later, earlier = {edge.after for edge in carried}, {edge.before for edge in carried}
        for edge in self._edges:
            if edge.loop is None and edge.before in later:
                later.add(edge.after)
        for edge in reversed(self._edges):
            if edge.loop is None and edge.after in earlier:
                earlier.add(edge.before)
        return [
            edge
            for edge in self._edges
            if edge.loop in inside or (edge.loop is None and edge.before in later and edge.after in earlier)
        ]

    def _least(self, loop: NestLoop) -> IiBounds:
        inner = {each: bounds.ii for each, bounds in self.bounds.items() if loop in around(each)}
        held = [self.partition.stages(carry.next) for carry in loop.carries if carry in self.partition.accumulators]
        reasons = list(dict.fromkeys(edge.why for edge in self._edges if edge.loop is loop))
        edges = self._recurrences(loop) if reasons else []
        low = high = 1
        while reasons and self._solve(edges, inner | {loop: high}) is None:
            low, high = high + 1, 2 * high + 5
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self._solve(edges, inner | {loop: middle}) is None else (low, middle)
        carried = ""
        if high > 1:
            alone = (why for why in reasons if self._solve(edges, inner | {loop: high - 1}, why))
            carried = str(next(alone, reasons[0]))
        recurrence = max([*held, high if reasons else 0])
        return IiBounds(self._load("resource", loop), recurrence, self._load("memory", loop), carried)

    def _load(self, kind: str, scope: NestLoop | None) -> int:
        return max(self._loads[kind, scope].values(), default=int(kind == "resource"))

    def _count_loads(self) -> dict[tuple[str, NestLoop | None], Counter[Hashable]]:
        """The cycles that each port, function unit and bank is busy, in one trip of a loop and of those inside it."""
        loads: dict[tuple[str, NestLoop | None], Counter[Hashable]] = defaultdict(Counter)

        def add(kind: str, scope: NestLoop | None, resource: Hashable, cycles: int) -> None:
            for loop in (None, *around(scope)):
                loads[kind, loop][resource] += cycles

        def sent_in(value: int | None, scope: NestLoop | None) -> NestLoop | None:
            """A value that slides is sent only as its loop starts."""
            return scope.scope if scope and value in self._wires.held else scope

        memories = {place.unit for place in self._places}
        for number, sources in enumerate(self._wires.ports):
            for source in sources if sources[0].unit in self.path.units else ():
                add("memory" if source.unit in memories else "resource", sent_in(source.id, source.scope), number, 1)
        for work in self.path.pcu:
            if isinstance(work, NestValue) and work.op != "copy":
                op = work.detail[0] if work.op == "fold" else self.partition.order.operation(work)[0]
                add("resource", work.scope, work, 1 if op == "pick" else self.target.interval(op))
        for place in self._places:
            shared = place.access.writes and place.unit in self.path.refilled
            item = place.access.item
            scope = sent_in(self.path.ids[item] if isinstance(item, NestValue) else None, item.scope)
            add("memory", scope, (place.unit, place.access.writes), self._cycles(place) + shared)
        return loads

    def _cycles(self, place: PlacedAccess) -> int:
        """How long one trip's lanes keep the banks, or the address generator. Unknown addresses may all collide."""
        access, tensor, view = place.access, self._tensors[place.access.array], self.path.views[place.view]
        loop, strides = self.partition.laned(access.item.scope), lane_strides(access, self.partition)
        if view.buffer or loop is None:
            return bank_cycles(access, self.partition, view.skew, tensor.precision)
        lanes, burst = self.partition.lanes[loop.number], self.target.drams[tensor.tier].burst_bytes
        if None in strides:
            return lanes
        step = abs(sum((moved or 0) * stride for moved, stride in zip(strides, row_major(tensor.shape), strict=True)))
        return max(1, ceil(lanes * min(step * tensor.precision.bytes, burst) / self.target.ag.bytes_per_cycle))
