"""What a placed phase leaves free for a stream that loads a later call's weights: room, ports and links."""

from collections import Counter, defaultdict, deque
from copy import copy
from functools import cached_property
from math import ceil, prod

from meshloom.design.blocks import Move
from meshloom.design.design import Design
from meshloom.design.netlist import Route
from meshloom.design.program import counted
from meshloom.ir.record import by_identity
from meshloom.mapping.rdu.layout import unit_bytes
from meshloom.target.rdu import Rdu

BUSY_BANKS = 0.35
"""A memory unit that its own phase writes in over this share of the cycles would be held up by a further stream."""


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


class SpareWires:
    """Of a part with one phase, which runs for so many `cycles`. It remembers what it has handed out."""

    def __init__(self, part: Design, target: Rdu, cycles: int) -> None:
        (self._phase,), self._target, self._cycles = part.phases, target, cycles
        nets, units = [net for net in self._phase.nets if net.network == "vector"], self._phase.units
        self._homes = {tensor.name for tensor in part.tensors}
        self._load = Counter(link for net in nets for link in net.directed_links)
        self._inputs = Counter(units[leaf.unit].site for net in nets for leaf in net.leaves)
        taken = {unit.site for unit in units}
        free = ((number, site) for number, site in enumerate(target.graph.sites) if site.kind == "ag")
        self._generators = {switch: number for number, site in free if number not in taken for switch in site.switches}
        self._after = defaultdict[int, list[int]](list)
        for start, end in target.graph.links:
            self._after[start].append(end)

    @cached_property
    def _busy(self) -> set[int]:
        """The sites that are written by anything but moves into buffers, or too often."""
        phase, buffers = self._phase, {each.name: each for each in self._phase.buffers if each.name not in self._homes}
        vectors, ports = defaultdict[int, float](float), set()
        for op, counts in (each for stage in phase.stages for each in counted(stage.program, {})):
            for write in op.writes if isinstance(op, Move) else ():
                if (buffer := buffers.get(write.box.memory)) and len(buffer.units) == 1:
                    words = prod(counts.values()) * prod(write.box.extent)
                    vectors[write.pin.unit] += words / self._target.bank_words(buffer.precision)
                    ports.add(write.pin)
        inputs = (leaf for net in phase.nets if net.network == "vector" for leaf in net.leaves)
        busy = {leaf.unit for leaf in inputs if leaf not in ports}
        busy |= {unit for unit, count in vectors.items() if count > BUSY_BANKS * self._cycles}
        return {phase.units[unit].site for unit in busy}

    def open_sites(self) -> list[int]:
        """The memory units that could take a further stream."""
        reached = self._ways().keys()
        memories = ((number, site) for number, site in enumerate(self._target.graph.sites) if site.kind == "pmu")
        return [number for number, site in memories if self._is_open(number) and not reached.isdisjoint(site.switches)]

    def _ways(self) -> dict[int, int]:
        """The switch before each on its shortest free way from a free address generator, the nearest first."""
        before, capacity = {switch: switch for switch in self._generators}, self._target.graph.capacity["vector"]
        queue = deque(before)
        while queue:
            for other in self._after[switch := queue.popleft()]:
                if other not in before and self._load[switch, other] < capacity:
                    before[other] = switch
                    queue.append(other)
        return before

    def _is_open(self, site: int) -> bool:
        return self._inputs[site] < self._target.pmu.vector_in and site not in self._busy

    def copy(self) -> "SpareWires":
        twin = copy(self)
        twin._load, twin._inputs = self._load.copy(), self._inputs.copy()
        return twin

    def stream_to(self, site: int) -> tuple[int, int, Route] | None:
        """Takes an input of that memory unit, and the nearest free address generator. Gives the generator's site, the
        input and the route; or None if there is no way."""
        before, switches = self._ways() if self._is_open(site) else {}, self._target.graph.sites[site].switches
        if (last := next((switch for switch in before if switch in switches), None)) is None:
            return None
        entry, links = last, list[tuple[int, int]]()
        while before[entry] != entry:
            links.insert(0, (before[entry], entry))
            entry = before[entry]
        generator = self._generators[entry]
        self._generators = {at: each for at, each in self._generators.items() if each != generator}
        self._load.update(links)
        self._inputs[site] += 1
        return generator, self._inputs[site] - 1, Route(entry, tuple(links), (last,))
