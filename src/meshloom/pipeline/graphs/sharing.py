"""Maps the calls of a planned phase side by side, so that they pay for one configuration.

Each is mapped on its share of the units. Loops are timed by their routes, so they keep those, and each takes what the
ones before it have left. The other parts are then placed and routed again, all together.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from meshloom.design.design import Design
from meshloom.design.seal import sealed
from meshloom.design.shared_phase import SharedPhase
from meshloom.errors import Refused
from meshloom.ir.function import Function
from meshloom.mapping.rdu.barriers import PortKey, ports_taken, shared_phase
from meshloom.mapping.rdu.side_by_side import together
from meshloom.pipeline import families
from meshloom.pipeline.graphs.parts import MappedPart, PartMapper, PartRequest, with_share
from meshloom.pipeline.graphs.shares import repeated
from meshloom.pnr.routing import link_loads
from meshloom.target.rdu import Rdu

LATENCIES = 4
"""Few calls take less than so many of the DRAM's latencies."""
ROUTABLE = 0.58
"""Parts whose own routes take more than this share of the vector links seldom route together."""


class Sharing:
    """`parts` has those of the calls that share a phase, by their numbers, and `phases` has those phases."""

    def __init__(self, requests: Sequence[PartRequest], target: Rdu, mapper: PartMapper) -> None:
        self.requests, self.target, self.mapper = requests, target, mapper
        self._keys = [each.key for each in requests]
        self._laid_out: dict[tuple[bytes, ...], dict[bytes, MappedPart]] = {}
        self.parts: dict[int, MappedPart] = {}
        self.phases: list[SharedPhase] = []

    def share(self, calls: range) -> None:
        """As one phase if they fit, and else as few as they need."""
        start = calls.start
        while start < calls.stop - 1:
            stop = self._fitting(start, calls.stop)
            end = min(repeated(self._keys, start, stop), calls.stop) if stop > start else start
            spans = dict.fromkeys(range(start, each) for each in (end, *range(stop, start + 1, -1)))
            start = next((span.stop for span in spans if self._shared(span)), start + 1)

    def _fitting(self, start: int, stop: int) -> int:
        """The first call that repeats an earlier one, or for which the chip has no room."""
        keys, graph, used, ports = self._keys, self.target.graph, Counter[str](), Counter[PortKey]()
        homes = set(self.requests[start].options.reserved).union(*self.requests[start].options.sites.values())
        room = {kind: graph.count(kind) - len(homes) * (kind == "pmu") for kind in ("pcu", "pmu", "ag")}
        room["links"] = int(ROUTABLE * len(graph.links) * graph.capacity["vector"])
        for at in range(start, stop):
            if at > start and keys[at] == keys[at - 1]:
                continue
            if keys[at] in keys[start:at] or not self._makes_do(self.requests[at]):
                return at
            phase, *others = self.mapper.required(self.requests[at]).design.phases
            used.update(unit.kind for unit in phase.units if unit.site not in homes)
            used.update(pcu=1, links=sum(len(net.directed_links) for net in phase.nets if net.network == "vector"))
            ports.update({key: count for key, count in ports_taken(phase).items() if key[0] in homes})
            crowded = any(count > graph.ports["pmu"][network][side] for (_, network, side), count in ports.items())
            if others or crowded or any(used[kind] > room[kind] for kind in room):
                return at
        return stop

    def _makes_do(self, request: PartRequest) -> bool:
        """Whether its share costs a call less than a configuration would. Only a long one tries the whole chip."""
        if self.mapper.refusal(request):
            return False
        spare = self.mapper.required(request).estimate.modeled_cycles - self.target.reconfigure_cycles
        is_short = spare < LATENCIES * self.target.dram.read_latency
        return is_short or spare < self.mapper.hoped_cycles(with_share(request, 1))

    def _shared(self, calls: range) -> bool:
        """Makes them a phase, if they have several parts, which route with their barriers, and that is faster."""
        keys = self._keys[calls.start : calls.stop]
        if len(order := tuple(dict.fromkeys(keys))) < 2:
            return False
        requests = [self.requests[calls.start + keys.index(key)] for key in order]
        turns, reserved = len(list(groupby(keys))), requests[0].options.reserved
        try:
            if order not in self._laid_out:
                self._laid_out[order] = {}
                self._laid_out[order] = dict(zip(order, self._side_by_side(requests), strict=True))
            if not (parts := self._laid_out[order]):
                return False
            designs = [part.design for part in parts.values()]
            phase = shared_phase(calls.start, len(calls), designs, turns > len(order), reserved)
        except Refused:
            return False
        alone = sum(self.mapper.required(self.requests[at]).estimate.modeled_cycles for at in calls)
        saved = (turns - 1) * (self.target.reconfigure_cycles - max(barrier.hops for barrier in phase.barriers))
        if sum(parts[key].estimate.modeled_cycles for key in keys) >= alone + saved:
            return False
        self.phases.append(phase)
        self.parts |= {at: parts[self._keys[at]] for at in calls}
        return True

    def _side_by_side(self, requests: Sequence[PartRequest]) -> list[MappedPart]:
        loops: dict[int, Design] = {}
        for at, request in enumerate(requests):
            if isinstance(request.call.callee, Function):
                loops[at] = self._beside(request, [*loops.values()])
        others = {at: self.mapper.required(each).design for at, each in enumerate(requests) if at not in loops}
        fixed, reserved = [*loops.values()], requests[0].options.reserved
        designs = dict(zip(others, together([*others.values()], fixed, reserved) if others else (), strict=True))
        return [_saying_so(designs[at] if at in designs else loops[at]) for at in range(len(requests))]

    def _beside(self, request: PartRequest, others: Sequence[Design]) -> Design:
        if not others:
            return self.mapper.required(request).design
        (call, options), phases = request, [each.phases[0] for each in others]
        taken = {unit.site for phase in phases for unit in phase.units}.difference(*options.sites.values())
        loads = link_loads(self.target.graph, (net for phase in phases for net in phase.nets))
        crowded = replace(options, reserved=tuple(sorted(taken.union(options.reserved))), link_loads=loads)
        design = self.mapper.required(PartRequest(call, crowded)).design
        if len(design.phases) != 1:
            raise Refused(f"{call.name} takes several phases", ["Fusion(phase)"])
        return replace(design, options=options)


def _saying_so(design: Design) -> MappedPart:
    share = design.options.share
    phase = replace(design.phases[0], narrowed=f"it shares its phase, and has {share:.0%} of the chip's units")
    design = sealed(replace(design, phases=(phase,)))
    return MappedPart(design, families.estimate(design))
