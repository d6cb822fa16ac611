"""What a placed phase leaves free for a stream that loads a later call's weights: room, ports and links."""

from collections import Counter, defaultdict, deque
from copy import copy
from functools import cached_property
from heapq import heappop, heappush
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

from meshloom.design.blocks import Move
from meshloom.design.design import Design
from meshloom.design.netlist import Route
from meshloom.design.program import counted
from meshloom.ir.record import by_identity
from meshloom.mapping.rdu.layout import unit_bytes
from meshloom.target.graph import Link, ResourceGraph
from meshloom.target.rdu import Rdu

BUSY_BANKS = 0.35
"""A memory unit that its own phase writes in over this share of the cycles would be held up by a further stream."""


class Way(NamedTuple):
    """The site of a stream's address generator, the input that it reaches, and its route."""

    generator: int
    port: int
    route: Route


@by_identity(256)
def site_bytes(part: Design) -> Counter[int]:
    """The most that the part's buffers take on each site, without the homes of its arguments."""
    homes, most = {each.name for each in part.tensors if each.role != "temporary"}, Counter[int]()
    for phase in part.running_phases:
        most |= Counter({phase.units[unit].site: ceil(size) for unit, size in unit_bytes(phase, homes).items()})
    return most


def credited_bytes(part: Design) -> float:
    """What the loaders of a part with one phase can fetch from DRAM before any credit comes back."""
    (phase,) = part.phases
    buffers = {buffer.name: buffer for buffer in phase.buffers}
    loaded = (name for each in phase.channels if phase.stages[each.writer].host == "ag" for name in each.buffers)
    return sum(each.bytes for each in map(buffers.__getitem__, loaded))


class _Taken:
    """What a part with one phase takes itself, over so many `cycles`."""

    def __init__(self, part: Design, target: Rdu, cycles: int) -> None:
        (phase,), homes = part.phases, {tensor.name for tensor in part.tensors}
        nets, units = [net for net in phase.nets if net.network == "vector"], phase.units
        self.load = Counter(link for net in nets for link in net.directed_links)
        self.inputs = Counter(units[leaf.unit].site for net in nets for leaf in net.leaves)
        sites, buffers = {unit.site for unit in units}, {x.name: x for x in phase.buffers if x.name not in homes}
        free = ((number, site) for number, site in enumerate(target.graph.sites) if site.kind == "ag")
        self.generators = {switch: number for number, site in free if number not in sites for switch in site.switches}
        """The free ones, by their switches."""
        vectors, ports = defaultdict[int, float](float), set()
        for op, counts in (each for stage in phase.stages for each in counted(stage.program, {})):
            for write in op.writes if isinstance(op, Move) else ():
                if (buffer := buffers.get(write.box.memory)) and len(buffer.units) == 1:
                    words = prod(counts.values()) * prod(write.box.extent)
                    vectors[write.pin.unit] += words / target.bank_words(buffer.precision)
                    ports.add(write.pin)
        busy = {leaf.unit for net in nets for leaf in net.leaves if leaf not in ports}
        busy |= {unit for unit, count in vectors.items() if count > BUSY_BANKS * cycles}
        self.busy = {units[unit].site for unit in busy}
        """The sites that are written by anything but moves into buffers, or too often."""


_taken = by_identity(64)(_Taken)


@by_identity(4)
def _neighbours(graph: ResourceGraph) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """The switches that each one's links lead to, and those that they come from."""
    after, before = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for start, end in graph.links:
        after[start].append(end)
        before[end].append(start)
    return after, before


class SpareWires:
    """Of a part with one phase, which runs for so many `cycles`. It remembers what it has handed out."""

    def __init__(self, part: Design, target: Rdu, cycles: int) -> None:
        self._part, self._target, self._cycles = part, target, cycles
        self._load, self._inputs, self._used, self._closed = Counter[Link](), Counter[int](), set[int](), set[int]()
        self._capacity, self.is_spent = target.links.vector, False
        """It is spent once no free address generator has a way into the mesh."""

    @cached_property
    def _own(self) -> _Taken:
        return _taken(self._part, self._target, self._cycles)

    @property
    def generators(self) -> int:
        """How many are free."""
        return len(set(self._own.generators.values()) - self._used)

    def _has_room(self, link: Link) -> bool:
        return self._own.load.get(link, 0) + self._load.get(link, 0) < self._capacity

    def _is_open(self, site: int) -> bool:
        inputs = self._own.inputs[site] + self._inputs[site]
        return inputs < self._target.pmu.vector_in and site not in self._own.busy and site not in self._closed

    def open_sites(self) -> list[int]:
        """The memory units that could take a further stream."""
        reached = {switch for switch, generator in self._own.generators.items() if generator not in self._used}
        queue, (after, _) = deque(reached), _neighbours(self._target.graph)
        while queue:
            for other in after[switch := queue.popleft()]:
                if other not in reached and self._has_room((switch, other)):
                    reached.add(other)
                    queue.append(other)
        memories = ((number, site) for number, site in enumerate(self._target.graph.sites) if site.kind == "pmu")
        return [number for number, site in memories if self._is_open(number) and not reached.isdisjoint(site.switches)]

    def copy(self) -> "SpareWires":
        twin = copy(self)
        twin._load, twin._inputs = self._load.copy(), self._inputs.copy()
        twin._used, twin._closed = set(self._used), set(self._closed)
        return twin

    def stream_to(self, site: int, alone: bool) -> Way | None:
        """Takes an input of that memory unit, and the nearest free address generator; or None if there is no way. A
        stream that needs the unit's banks `alone` is the last to get there."""
        if self.is_spent or not self._is_open(site) or not (switches := self._shortest(site)):
            return None
        generator, port = self._own.generators[switches[0]], self._own.inputs[site] + self._inputs[site]
        self._used.add(generator)
        self._load.update(links := tuple(pairwise(switches)))
        self._inputs[site] += 1
        self._closed.update([site] * alone)
        return Way(generator, port, Route(switches[0], links, (switches[-1],)))

    def _shortest(self, site: int) -> list[int]:
        """The switches of a free way to the site. The search goes back from there, first towards the nearest edge."""
        graph, generators = self._target.graph, self._own.generators
        width, (_, before) = self._target.mesh.cols + 1, _neighbours(graph)
        onward = {switch: switch for switch in graph.sites[site].switches}
        heap = sorted((2 * min(switch % width, width - 1 - switch % width), 0, switch) for switch in onward)
        while heap:
            _, back, switch = heappop(heap)
            if switch in generators and generators[switch] not in self._used:
                way = [switch]
                while onward[way[-1]] != way[-1]:
                    way.append(onward[way[-1]])
                return way
            for other in before[switch]:
                if other not in onward and self._has_room((other, switch)):
                    onward[other] = switch
                    heappush(heap, (2 * min(other % width, width - 1 - other % width) - back, back - 1, other))
        self.is_spent = 2 * len(onward) > len(before)
        return []
