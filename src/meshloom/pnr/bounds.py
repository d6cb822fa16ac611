"""What counting alone can refuse, before any search."""

from collections import Counter
from collections.abc import Collection, Sequence

from meshloom.design.netlist import Net, Unit
from meshloom.errors import Refused
from meshloom.target.graph import ResourceGraph


class Unroutable(Refused):
    """`resource` ran out. `overuse` says how far off the design is: the sites or ports that it lacks, or the nets
    over capacity, summed over all links."""

    def __init__(self, resource: str, needed: int, available: int, overuse: int | None = None) -> None:
        self.resource, self.needed, self.available = resource, needed, available
        self.overuse = needed - available if overuse is None else overuse
        shortage = f"{resource}: needs {needed}, has {available}"
        extent = "" if overuse is None else f"; {overuse} over capacity on all links together"
        super().__init__(f"the design does not place and route ({shortage}{extent})", [shortage])

    def __reduce__(self) -> tuple[type["Unroutable"], tuple[str, int, int, int | None]]:
        return Unroutable, (self.resource, self.needed, self.available, self.overuse)


def check_sites(units: Sequence[Unit], graph: ResourceGraph, reserved: Collection[int]) -> None:
    """A pinned unit may stand on a reserved site: the reservation keeps the others off it."""
    pinned = Counter(unit.site for unit in units if unit.site >= 0)
    for unit in units:
        if unit.site >= len(graph.sites) or (unit.site >= 0 and graph.sites[unit.site].kind != unit.kind):
            raise Unroutable(f"{unit.kind} at site {unit.site}, for {unit.name}", 1, 0)
        if pinned[unit.site] > 1:
            raise Unroutable(f"{unit.kind} at site {unit.site}, for {unit.name}", pinned[unit.site], 1)
    available = Counter(site.kind for site in graph.sites)
    available.subtract(graph.sites[site].kind for site in set(reserved) - set(pinned))
    for kind, needed in Counter(unit.kind for unit in units).items():
        if needed > available[kind]:
            raise Unroutable(f"{kind} sites", needed, available[kind])


def check_ports(units: Sequence[Unit], nets: Sequence[Net], graph: ResourceGraph) -> None:
    pins = {(net.root, net.network, not net.join) for net in nets}
    pins |= {(leaf, net.network, net.join) for net in nets for leaf in net.leaves}
    for (index, network, output), needed in sorted(Counter((pin.unit, *side) for pin, *side in pins).items()):
        unit = units[index]
        available = graph.ports[unit.kind][network][output]
        if needed > available:
            raise Unroutable(f"{network} {'outputs' if output else 'inputs'} of {unit.name}", needed, available)
