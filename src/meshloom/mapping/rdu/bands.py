"""Bands of whole rows of the mesh, in which the parts of a shared phase lie side by side.

A band is a smaller chip of the same kind. A part is mapped on that, and then moved down to its rows.
"""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import count

from msgspec.structs import replace

from meshloom.design.access import Pin
from meshloom.design.design import Design, Phase
from meshloom.design.netlist import Net, Route, Unit
from meshloom.design.shared_phase import Barrier, SharedPhase
from meshloom.errors import exhausted
from meshloom.ir.record import by_identity
from meshloom.target.graph import Link, ResourceGraph
from meshloom.target.rdu import Rdu


def usable_rows(target: Rdu) -> int:
    """The rows of switches, from the top, that have an address generator at both ends."""
    ends = Counter(y for _, y in {(site.x, site.y) for site in target.graph.sites if site.kind == "ag"})
    return next(row for row in count() if ends[row] < 2)


def band(target: Rdu, rows: int) -> Rdu:
    """The chip that so many rows of switches enclose. Their number is even, so that each band starts alike."""
    return replace(target, mesh=replace(target.mesh, rows=rows - 1), ag=replace(target.ag, count=2 * rows))


def moved(design: Design, target: Rdu, top: int) -> Design:
    """A band's design on the whole chip, from row `top` down."""
    own, (phase,) = design.target, design.phases
    assert isinstance(own, Rdu)
    places = {(site.x, site.y): number for number, site in enumerate(target.graph.sites)}
    sites, shift = [places[site.x, site.y + top] for site in own.graph.sites], top * (target.mesh.cols + 1)

    def shifted(net: Net) -> Net:
        assert net.route
        links = tuple((start + shift, end + shift) for start, end in net.route.links)
        return replace(
            net, route=Route(net.route.entry + shift, links, tuple(each + shift for each in net.route.exits))
        )

    phase = replace(
        phase,
        units=tuple(replace(unit, site=sites[unit.site]) for unit in phase.units),
        nets=tuple(map(shifted, phase.nets)),
        narrowed=f"it shares its phase, and has {own.mesh.rows} of the mesh's {target.mesh.rows} rows",
    )
    return replace(design, target=target, phases=(phase,))


def shared_phase(
    first: int, calls: int, phases: Sequence[Phase], tops: Sequence[int], loops: bool, target: Rdu
) -> SharedPhase:
    """With the barriers between `phases`, whose bands start at `tops`. Each has a compute unit of the row between
    two bands for its root. With `loops`, the last phase leads back to the first."""
    wires, barriers = _ControlNets(phases, target.graph), []
    gaps = [top - 1 for top in tops[1:]] + [tops[len(tops) // 2] - 1] * loops
    for number, row in enumerate(gaps):
        root = wires.spare_unit(f"barrier {number}", target.mesh.cols / 2, row + 0.5)
        arrive = wires.net(f"barrier {number}.arrive", root, number, join=True)
        barriers.append(Barrier(arrive, wires.net(f"barrier {number}.release", root, (number + 1) % len(phases))))
    return SharedPhase(first, calls, tuple(wires.units), tuple(barriers))


class _ControlNets:
    """Adds scalar nets on the ports and the links that placed phases leave free."""

    def __init__(self, phases: Sequence[Phase], graph: ResourceGraph) -> None:
        self.graph, self.units, self._generators = graph, list[Unit](), list[range]()
        self._load, self._ports = Counter[Link](), Counter[tuple[int, bool]]()
        self._neighbours = _neighbours(graph)
        for phase in phases:
            start = len(self.units)
            self.units += [unit for unit in phase.units if unit.kind == "ag"]
            self._generators.append(range(start, len(self.units)))
            for net in (net for net in phase.nets if net.network == "scalar"):
                self._occupy(net)
                for pin, is_output in ((net.root, not net.join), *((leaf, net.join) for leaf in net.leaves)):
                    self._ports[phase.units[pin.unit].site, is_output] += 1

    def spare_unit(self, name: str, x: float, y: float) -> int:
        taken = {unit.site for unit in self.units}
        row = [(abs(at.x - x), n) for n, at in enumerate(self.graph.sites) if (at.kind, at.y) == ("pcu", y)]
        if not (free := [site for _, site in sorted(row) if site not in taken]):
            raise exhausted(name, "PCUs", len(row) + 1, len(row))
        self.units.append(Unit(name, "pcu", free[0]))
        return len(self.units) - 1

    def net(self, name: str, root: int, phase: int, join: bool = False) -> Net:
        """Between a unit and the address generators of one of the phases."""
        leaves = self._generators[phase]
        entry, *exits = (self.graph.sites[self.units[unit].site].switches[0] for unit in (root, *leaves))
        pins = tuple(self._pin(leaf, join) for leaf in leaves)
        net = Net(name, "scalar", self._pin(root, not join), pins, join, self._route(name, entry, exits, join))
        self._occupy(net)
        return net

    def _pin(self, number: int, is_output: bool) -> Pin:
        unit = self.units[number]
        port, ports = self._ports[unit.site, is_output], self.graph.ports[unit.kind]["scalar"][is_output]
        if port >= ports:
            raise exhausted(unit.name, "scalar ports", port + 1, ports)
        self._ports[unit.site, is_output] += 1
        return Pin(number, port)

    def _occupy(self, net: Net) -> None:
        assert net.route
        self._load.update(net.directed_links)

    def _route(self, name: str, entry: int, exits: Sequence[int], join: bool) -> Route:
        """Shortest paths, by a breadth-first search of the links that have room."""
        capacity, parents, waiting, queue = self.graph.capacity["scalar"], {entry: entry}, set(exits), deque([entry])
        while queue and waiting:
            waiting.discard(switch := queue.popleft())
            for other in self._neighbours[switch]:
                if other not in parents and self._load[(other, switch) if join else (switch, other)] < capacity:
                    parents[other] = switch
                    queue.append(other)
        if waiting:
            raise exhausted(name, "scalar nets on a link", capacity + 1, capacity)
        needed = set[int]()
        for switch in exits:
            while switch != entry and switch not in needed:
                needed.add(switch)
                switch = parents[switch]
        return Route(entry, tuple((parents[end], end) for end in parents if end in needed), tuple(exits))


@by_identity(4)
def _neighbours(graph: ResourceGraph) -> dict[int, list[int]]:
    """Those along a row come first, so that a tree runs out to the edges and then along them."""
    found: dict[int, list[int]] = {}
    for start, end in sorted(graph.links, key=lambda link: abs(link[0] - link[1])):
        found.setdefault(start, []).append(end)
    return found
