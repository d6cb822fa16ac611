"""The barriers between the parts of a shared phase, on the ports and the links that the parts leave free."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence

from meshloom.design.access import Pin
from meshloom.design.blocks import Move
from meshloom.design.design import Design, Phase, Stage
from meshloom.design.netlist import Net, Route, Unit
from meshloom.design.program import leaves
from meshloom.design.shared_phase import Barrier, SharedPhase
from meshloom.errors import exhausted
from meshloom.ir.record import by_identity
from meshloom.target.graph import Link, ResourceGraph

PortKey = tuple[int, str, bool]
"""A site, a network, and whether its outputs are meant."""


@by_identity(64)
def ports_taken(phase: Phase) -> Counter[PortKey]:
    sites = [unit.site for unit in phase.units]
    taken = Counter((sites[net.root.unit], net.network, not net.join) for net in phase.nets)
    taken.update((sites[leaf.unit], net.network, net.join) for net in phase.nets for leaf in net.leaves)
    return taken


def shared_phase(first: int, calls: int, parts: Sequence[Design], loops: bool, reserved: Iterable[int]) -> SharedPhase:
    """Each barrier has a spare compute unit for its root. With `loops`, the last part leads back to the first."""
    wires, barriers = _ControlNets(parts, reserved), []
    for number, (before, after) in enumerate(zip(parts, [*parts[1:], *parts[:loops]], strict=False)):
        done, held = _last_to_work(before), wires.holding(after)
        root = wires.spare_unit(f"barrier {number}", [*done, *held])
        arrive = wires.net(f"barrier {number}.arrive", root, done, join=True)
        barriers.append(Barrier(arrive, wires.net(f"barrier {number}.release", root, held)))
    return SharedPhase(first, calls, tuple(wires.units), tuple(barriers))


def _last_to_work(part: Design) -> list[Unit]:
    """Its address generators, and the homes of its results."""
    (phase,), results = part.phases, {tensor.name for tensor in part.tensors if tensor.goes_out}
    homes = [phase.units[unit] for buffer in phase.buffers if buffer.name in results for unit in buffer.units]
    return [unit for unit in phase.units if unit.kind == "ag"] + homes


def _reaches_home(stage: Stage, phase: Phase, homes: set[str]) -> bool:
    moves = [op for op in leaves(stage.program) if isinstance(op, Move)]
    memories = (access.box.memory for move in moves for access in (*move.reads, *move.writes))
    return not moves or any((phase.windows[x].tensor if x in phase.windows else x) in homes for x in memories)


class _ControlNets:
    """Adds scalar nets to placed parts."""

    def __init__(self, parts: Sequence[Design], reserved: Iterable[int]) -> None:
        self.graph, self.units = parts[0].target.graph, dict[Unit, int]()
        self._load, self._ports = Counter[Link](), Counter[PortKey]()
        self._taken = {unit.site for part in parts for unit in part.phases[0].units}.union(reserved)
        for (phase,) in (part.phases for part in parts):
            self._ports.update(ports_taken(phase))
            self._load.update(link for net in phase.nets if net.network == "scalar" for link in net.directed_links)

    def holding(self, part: Design) -> list[Unit]:
        """Its address generators, and a unit of each stage that reaches a home: the one with most inputs to spare."""
        (phase,), homes = part.phases, {x.name for x in part.tensors if x.tier == "sram" and x.role != "temporary"}
        held = {number for number, unit in enumerate(phase.units) if unit.kind == "ag"}
        shared = {unit for buffer in phase.buffers if buffer.name in homes for unit in buffer.units}
        for stage in (each for each in phase.stages if held.isdisjoint(each.units)):
            if not shared.isdisjoint(stage.units) and _reaches_home(stage, phase, homes):
                inputs = {at: self._ports[phase.units[at].site, "scalar", False] for at in stage.units}
                held.add(min(inputs, key=lambda at: (at in shared, inputs[at])))
        return [phase.units[number] for number in sorted(held)]

    def spare_unit(self, name: str, near: Sequence[Unit]) -> Unit:
        sites = self.graph.sites
        xs, ys = zip(*((sites[unit.site].x, sites[unit.site].y) for unit in near), strict=True)
        x, y = (min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2
        free = [number for number, at in enumerate(sites) if at.kind == "pcu" and number not in self._taken]
        if not free:
            raise exhausted(name, "PCUs", self.graph.count("pcu") + 1, self.graph.count("pcu"))
        self._taken.add(site := min(free, key=lambda number: abs(sites[number].x - x) + abs(sites[number].y - y)))
        return Unit(name, "pcu", site)

    def net(self, name: str, root: Unit, ends: Sequence[Unit], join: bool = False) -> Net:
        pins = tuple(self._pin(unit, join) for unit in ends)
        route = self._route(name, root.site, [unit.site for unit in ends], join)
        net = Net(name, "scalar", self._pin(root, not join), pins, join, route)
        self._load.update(net.directed_links)
        return net

    def _pin(self, unit: Unit, is_output: bool) -> Pin:
        port, ports = self._ports[unit.site, "scalar", is_output], self.graph.ports[unit.kind]["scalar"][is_output]
        if port >= ports:
            raise exhausted(unit.name, "scalar ports", port + 1, ports)
        self._ports[unit.site, "scalar", is_output] += 1
        return Pin(self.units.setdefault(unit, len(self.units)), port)

    def _route(self, name: str, root: int, ends: Sequence[int], join: bool) -> Route:
        """Shortest paths over the links that have room. Each joins the tree if it can, or else takes the emptiest."""
        sites, capacity, neighbours = self.graph.sites, self.graph.capacity["scalar"], _neighbours(self.graph)
        entry, load = sites[root].switches[0], self._load
        depths, before, queue = {entry: 0}, defaultdict[int, list[tuple[int, int]]](list), deque([entry])
        while queue:
            for other in neighbours[switch := queue.popleft()]:
                if (nets := load.get((other, switch) if join else (switch, other), 0)) < capacity:
                    if other not in depths:
                        depths[other] = depths[switch] + 1
                        queue.append(other)
                    before[other] += [(nets, switch)] * (depths[other] > depths[switch])
        parents, exits = {entry: entry}, []
        for end in ends:
            if not (reached := [switch for switch in sites[end].switches if switch in depths]):
                raise exhausted(name, "scalar nets on a link", capacity + 1, capacity)
            exits.append(switch := min(reached, key=lambda each: (each not in parents, depths[each])))
            while switch not in parents:
                parents[switch] = min(before[switch], key=lambda way: (way[1] not in parents, way[0]))[1]
                switch = parents[switch]
        return Route(entry, tuple((parents[end], end) for end in depths if end in parents and end != entry), (*exits,))


@by_identity(4)
def _neighbours(graph: ResourceGraph) -> dict[int, list[int]]:
    """Those along a row come first, so that a tree runs out to the edges and then along them."""
    found: dict[int, list[int]] = {}
    for start, end in sorted(graph.links, key=lambda link: abs(link[0] - link[1])):
        found.setdefault(start, []).append(end)
    return found
