"""What counting alone can refuse, before any search."""

from collections import Counter
from collections.abc import Collection, Sequence

from meshloom.design.netlist import Net, Unit
from meshloom.errors import BadInput, Refused
from meshloom.target.graph import ResourceGraph


class Unroutable(Refused):
    """`resource`, of `network` if it has one, ran out. `overuse` says how far off the design is: the sites or ports
    that it lacks, or the nets over capacity, summed over all links. `unit` numbers one that lacks ports."""

    unit: int | None = None

    def __init__(self, resource: str, needed: int, available: int, network: str = "", overuse: int = 0) -> None:
        self.resource, self.needed, self.available, self.network = resource, needed, available, network
        self.overuse = max(overuse, needed - available)
        shortage = f"{network} {resource}: needs {needed}, has {available}".lstrip()
        extent = f"; {overuse} too many on all links together" if overuse > needed - available else ""
        super().__init__(f"the design does not place and route ({shortage}{extent})", [shortage])

    def __reduce__(self) -> tuple[type["Unroutable"], tuple[str, int, int, str, int]]:
        return Unroutable, (self.resource, self.needed, self.available, self.network, self.overuse)


def check_sites(units: Sequence[Unit], graph: ResourceGraph, reserved: Collection[int]) -> None:
    """A pinned unit may stand on a reserved site: the reservation keeps the others off it."""
    if strays := [site for site in reserved if not 0 <= site < len(graph.sites)]:
        raise BadInput(f"cannot reserve site {strays[0]}: the last is {len(graph.sites) - 1}", field="reserved")
    pinned = Counter(unit.site for unit in units if unit.site >= 0)
    for unit in units:
        if unit.site >= len(graph.sites) or (unit.site >= 0 and graph.sites[unit.site].kind != unit.kind):
            raise Unroutable(f"{unit.kind} at site {unit.site}, for {unit.name}", 1, 0)
        if pinned[unit.site] > 1:
            raise Unroutable(f"{unit.kind} at site {unit.site}, for {unit.name}", pinned[unit.site], 1)
    closed = Counter(graph.sites[site].kind for site in set(reserved) - set(pinned))
    for kind, needed in Counter(unit.kind for unit in units).items():
        if needed > (available := graph.count(kind) - closed[kind]):
            raise Unroutable(f"{kind} sites", needed, available)


def check_ports(units: Sequence[Unit], nets: Sequence[Net], graph: ResourceGraph) -> None:
    pins = {(net.root, net.network, not net.join) for net in nets}
    pins |= {(leaf, net.network, net.join) for net in nets for leaf in net.leaves}
    used = Counter([(pin.unit, network, output) for pin, network, output in pins])
    if over := [key for key, needed in used.items() if needed > graph.ports[units[key[0]].kind][key[1]][key[2]]]:
        index, network, output = key = min(over)
        available = graph.ports[units[index].kind][network][output]
        ports = f"{'outputs' if output else 'inputs'} of {units[index].name}"
        shortage = Unroutable(ports, used[key], available, network)
        shortage.unit = index
        raise shortage


def check_links(nets: Sequence[Net], graph: ResourceGraph, crowd: int) -> None:
    """A switch touches at most `crowd` sites, so a tree over n units has at least n / crowd switches."""
    least: Counter[str] = Counter()
    for net in nets:
        least[net.network] += (len({pin.unit for pin in (net.root, *net.leaves)}) - 1) // crowd
    for network, needed in least.items():
        available = len(graph.links) * graph.capacity[network]
        if needed > available:
            raise Unroutable("links", needed, available, network)
