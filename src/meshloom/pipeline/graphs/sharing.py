"""Lets short calls share a phase, each in its own band of the mesh, so that they pay for one configuration.

A call's rows are priced at their share of a configuration, and it takes the band that costs least with its own cycles.
Consecutive calls then fill a phase, and go round it again for as long as they repeat.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from math import inf
from typing import Any, NamedTuple

from meshloom.cost.graph_bound import lower_bound
from meshloom.design.design import Design
from meshloom.design.seal import sealed
from meshloom.design.shared_phase import SharedPhase
from meshloom.errors import Refused
from meshloom.ir.function import Function
from meshloom.ir.graph import Call, Graph
from meshloom.ir.record import by_identity
from meshloom.mapping.rdu import bands
from meshloom.pipeline import families
from meshloom.pipeline.graphs.parts import MappedPart, PartMapper, PartRequest
from meshloom.target.rdu import Rdu

BANDS = 2, 4, 8
"""A call may have the share of the mesh that leaves room for so many like it."""
LEAST_ROWS = 4
SHORT, LONG = 0.75, 6
"""In configurations: a call whose lower bound is under the first gains more by a shared phase than by any home, and one
whose bound is over the second hardly gains."""
SLOWER = 0.4
"""On half as many rows a short call takes about so much longer, beyond its latency."""
ROOMY = 2 / 3
"""A design that takes under this share of each kind of unit would be no faster with more."""
LIKE_THE_CHIP = 256
"""A band with so many compute units ranks a short call's variants as the whole chip would, in half the time."""


_least_cycles = by_identity(256)(lower_bound)


class Seat(NamedTuple):
    """A call's `rows` of switches, and about the cycles that it would take with the `whole` chip."""

    rows: int
    whole: float


class Sharing:
    """`mappers` has one for each height of band, the tallest first. With none, the chip has no bands worth having."""

    def __init__(self, target: Rdu, whole: PartMapper, args: Mapping[str, Any]) -> None:
        self.target, self.whole, self.rows = target, whole, bands.usable_rows(target)
        self._barrier = target.mesh.cols + target.mesh.rows
        self._latency = target.dram.read_latency + target.dram.write_latency + self._barrier
        heights = (self.rows // (2 * count) * 2 for count in BANDS)
        worthwhile = (rows for rows in heights if rows >= LEAST_ROWS and self.price(rows) < target.reconfigure_cycles)
        self.mappers = {rows: PartMapper(bands.band(target, rows), args) for rows in worthwhile}
        self._seats: dict[bytes, Seat | None] = {}
        self._moved: dict[tuple[bytes, int], MappedPart] = {}

    def price(self, rows: int) -> float:
        """What a call in such a band pays instead of a whole configuration."""
        return self.target.reconfigure_cycles * rows / self.rows + self._barrier

    def is_short(self, group: object) -> bool:
        half = next(iter(self.mappers.values())).target
        return isinstance(group, Graph) and _least_cycles(group, half) < SHORT * self.target.reconfigure_cycles

    def judge(self, group: Graph) -> tuple[PartMapper, float]:
        """Where to compare ways of running a group, and the cycles that each further call costs there."""
        rows, half = next(iter(self.mappers.items()))
        if rows * self.target.mesh.cols // 2 >= LIKE_THE_CHIP and self.is_short(group):
            return half, self.price(rows)
        return self.whole, self.target.reconfigure_cycles

    def shared(
        self, requests: Sequence[PartRequest], groups: Sequence[Call]
    ) -> tuple[dict[int, MappedPart], tuple[SharedPhase, ...]]:
        """The parts of the calls that share a phase, by their numbers, and those phases."""
        keys, known = [each.key for each in requests], dict[bytes, bool]()
        for key, request, group in zip(keys, requests, groups, strict=True):
            known[key] = known[key] if key in known else self._may_share(request, group.callee)
        seats: dict[int, Seat] = {}
        for may, numbers in groupby(range(len(keys)), lambda at: known[keys[at]]):
            run = list(numbers)
            if may and len({keys[at] for at in run}) > 1:
                seats |= {at: seat for at in run if (seat := self._seat(requests[at], groups[at].callee))}
        spans = list(_phases(keys, {at: seat.rows for at, seat in seats.items()}, self.rows))
        for span in spans:
            self._widen(span, keys, seats)
        for rows, mapper in self.mappers.items():
            mapper.prepare(requests[at] for span in spans for at in span if seats[at].rows == rows)
        parts, phases = dict[int, MappedPart](), []
        for span in spans:
            if found := self._phase(span, requests, keys, seats):
                parts |= found[0]
                phases.append(found[1])
        return parts, tuple(phases)

    def _may_share(self, request: PartRequest, group: object) -> bool:
        """It must keep nothing on the chip, and half of the compute units must not hold it up."""
        (call, options), (rows, half) = request, next(iter(self.mappers.items()))
        returns = isinstance(call.callee, Function) and bool(call.callee.results)
        keeps = options.reserved or options.occupied or "sram" in options.tier.values()
        if returns or keeps or not isinstance(group, Graph):
            return False
        least, reconfigure = lower_bound(group, self.target), self.target.reconfigure_cycles
        computing = lower_bound(group, half.target, [tensor.name for tensor in group.tensors])
        return least < LONG * reconfigure and (1 + SLOWER) * computing < least + reconfigure - self.price(rows)

    def _seat(self, request: PartRequest, group: object) -> Seat | None:
        if (key := request.key) not in self._seats:
            assert isinstance(group, Graph)
            self._seats[key] = self._best_seat(request, lower_bound(group, self.target))
        return self._seats[key]

    def _best_seat(self, request: PartRequest, least: int) -> Seat | None:
        """The whole chip is tried only where twice the speed of half of it would be worth a configuration."""
        (rows, half), *smaller = self.mappers.items()
        cycles, gain = half.hoped_cycles(request), self.target.reconfigure_cycles - self.price(rows)
        whole = max(least, min(cycles, (cycles + self._latency) / 2))
        if cycles < inf and cycles - whole >= gain:
            has_room = isinstance(request.call.callee, Function) and _has_room(half.required(request).design)
            whole = cycles if has_room else self.whole.hoped_cycles(request)
        if not cycles - whole < gain:
            return None
        for fewer, mapper in smaller:
            gain = self.price(rows) - self.price(fewer)
            if SLOWER * (cycles - self._latency) >= gain or (slower := mapper.hoped_cycles(request)) - cycles >= gain:
                break
            rows, cycles = fewer, slower
        return Seat(rows, whole)

    def _widen(self, span: range, keys: Sequence[bytes], seats: dict[int, Seat]) -> None:
        """Gives the rows that a phase has left to its calls, those with the fewest first."""
        rows = {keys[at]: seats[at].rows for at in span}
        for taller, shorter in reversed(list(pairwise(self.mappers))):
            for key in rows:
                if rows[key] == shorter and sum(rows.values()) + taller - shorter <= self.rows:
                    rows[key] = taller
        seats |= {at: seats[at]._replace(rows=rows[keys[at]]) for at in span}

    def _phase(
        self, span: range, requests: Sequence[PartRequest], keys: Sequence[bytes], seats: Mapping[int, Seat]
    ) -> tuple[dict[int, MappedPart], SharedPhase] | None:
        """None unless its designs and barriers route, and beat the calls' own configurations."""
        firsts = {keys[at]: at for at in reversed(span)}
        order = sorted(firsts.values())
        if any(self.mappers[seats[at].rows].refusal(requests[at]) for at in order):
            return None
        alone = {keys[at]: self.mappers[seats[at].rows].required(requests[at]) for at in order}
        turns = len(list(groupby(keys[at] for at in span)))
        cycles = sum(alone[keys[at]].estimate.modeled_cycles for at in span)
        cycles -= (turns - 1) * (self.target.reconfigure_cycles - self._barrier)
        if any(len(each.design.phases) != 1 for each in alone.values()) or (
            cycles >= sum(seats[at].whole for at in span)
            and cycles >= sum(self.whole.hoped_cycles(requests[at]) for at in span)
        ):
            return None
        tops = list(accumulate((seats[at].rows for at in order[:-1]), initial=0))
        parts = {key: self._at(key, part, top) for (key, part), top in zip(alone.items(), tops, strict=True)}
        placed = [part.design.phases[0] for part in parts.values()]
        try:
            phase = bands.shared_phase(span.start, len(span), placed, tops, turns > len(order), self.target)
        except Refused:
            return None
        return {at: parts[keys[at]] for at in span}, phase

    def _at(self, key: bytes, part: MappedPart, top: int) -> MappedPart:
        if (key, top) not in self._moved:
            design = bands.moved(part.design, self.target, top)
            self._moved[key, top] = MappedPart(sealed(design), families.estimate(design))
        return self._moved[key, top]


def _has_room(design: Design) -> bool:
    used = (Counter(unit.kind for unit in phase.units) for phase in design.phases)
    return all(count < ROOMY * design.target.graph.count(kind) for each in used for kind, count in each.items())


def _phases(keys: Sequence[bytes], rows: Mapping[int, int], room: int) -> Iterator[range]:
    """Runs of calls that have bands, each as long as its distinct calls fit and then repeat in the same order."""
    start = 0
    while start < len(keys):
        stop, taken = start, dict[bytes, int]()
        while stop in rows and (keys[stop] not in taken or keys[stop] == keys[stop - 1]):
            if sum((taken | {keys[stop]: rows[stop]}).values()) > room:
                break
            taken[keys[stop]] = rows[stop]
            stop += 1
        period = stop - start
        while period and stop in rows and keys[stop] == keys[stop - period]:
            stop += 1
        if len(taken) > 1:
            yield range(start, stop)
        start = max(stop, start + 1)
