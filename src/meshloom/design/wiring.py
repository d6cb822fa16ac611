"""What a phase's routes really connect, and over how many hops."""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise

from meshloom.design.access import Pin
from meshloom.design.design import Phase
from meshloom.design.netlist import Net, Unit
from meshloom.ir.record import Record, by_identity
from meshloom.target.graph import ResourceGraph


class Driver(Record, frozen=True):
    pin: Pin
    hops: int


def leaf_hops(net: Net, units: tuple[Unit, ...], graph: ResourceGraph) -> list[int | None]:
    """Switches between the root and each leaf, or None for a leaf that the route does not reach."""
    route = net.route
    if route is None or route.entry not in graph.sites[units[net.root.unit].site].switches:
        return [None] * len(net.leaves)
    depth = route.hops_to
    if len(net.leaves) == len(route.exits) == 1:
        (leaf,), (switch,) = net.leaves, route.exits
        return [depth.get(switch) if switch in graph.sites[units[leaf.unit].site].switches else None]
    exits = dict(zip(net.leaves, route.exits, strict=False))
    return [
        depth.get(exits[leaf]) if exits.get(leaf) in graph.sites[units[leaf.unit].site].switches else None
        for leaf in net.leaves
    ]


class Wiring:
    """`drivers[network][input pin]` is the output that reaches it. `hops[net]` is the net's longest path, or None
    where a leaf is cut off."""

    def __init__(self, phase: Phase, graph: ResourceGraph) -> None:
        self.drivers: dict[str, dict[Pin, Driver]] = {network: {} for network in graph.capacity}
        self.hops: list[int | None] = []
        for net in phase.nets:
            reached = leaf_hops(net, phase.units, graph)
            self.hops.append(None if None in reached else max(filter(None, reached), default=0))
            for leaf, hops in () if net.join else zip(net.leaves, reached, strict=True):
                if hops:
                    self.drivers[net.network][leaf] = Driver(net.root, hops)

    @cached_property
    def _between(self) -> dict[tuple[str, Pin, int], int]:
        """Hops from an output to a unit."""
        return {
            (network, each.pin, leaf.unit): each.hops
            for network, own in self.drivers.items()
            for leaf, each in own.items()
        }

    def farthest(self, network: str, output: Pin, chain: tuple[int, ...]) -> int | None:
        """Hops from an output until all the units of a buffer have its word, or None if one never does."""
        hops = [self._between.get((network, output, unit)) for unit in chain]
        return None if None in hops else max(filter(None, hops))

    def to_cells(self, network: str, pin: Pin, chain: tuple[int, ...], partners: Mapping[int, int]) -> int | None:
        """Hops until all the lanes for an input have come, to each unit of its `chain` and to its unit's partner.
        None if some never do."""
        output = self.drivers[network][pin].pin
        hops = [self.farthest(network, output, chain)]
        if network == "vector" and output.unit in partners:
            output = Pin(partners[output.unit], output.port)
        if pin.unit in partners:
            upper = self.drivers[network].get(Pin(partners[pin.unit], pin.port))
            hops.append(upper.hops if upper and upper.pin == output else None)
        else:
            hops.append(self.farthest(network, output, chain))
        return None if None in hops else max(filter(None, hops))

    def along(self, chain: tuple[int, ...]) -> int | None:
        """Hops from the first unit of a buffer through each to the last, or None if a link is missing."""
        hops = [self._between.get(("vector", Pin(unit, 0), following)) for unit, following in pairwise(chain)]
        return None if None in hops else sum(filter(None, hops))


@by_identity(64)
def wiring_of(phase: Phase, graph: ResourceGraph) -> Wiring:
    """The model, its advice and the report all ask for a part's."""
    return Wiring(phase, graph)
