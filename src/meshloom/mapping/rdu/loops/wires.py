"""Gives the values that cross between units their ports and nets."""

from collections import defaultdict
from typing import NamedTuple

from meshloom.design.access import Pin
from meshloom.design.cells import Input, Send
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.lowering.nest import Loop, depth
from meshloom.target.rdu import Rdu


class Source(NamedTuple):
    """Value `id`, which `unit` makes in each trip of `scope`."""

    id: int
    unit: int
    scope: Loop | None


class Arrival(NamedTuple):
    """`delay` counts the words that go through the port first."""

    input: Input
    pin: Pin
    delay: int


class Wires:
    def __init__(self) -> None:
        self.sends: list[Send] = []
        self.ports: list[list[Source]] = []
        self.arrivals: dict[tuple[int, str, int], Arrival] = {}
        self._wanted: dict[tuple[int, str], dict[Source, dict[int, None]]] = defaultdict(lambda: defaultdict(dict))

    def want(self, source: Source, network: str, reader: int) -> None:
        if reader != source.unit:
            self._wanted[source.unit, network][source][reader] = None

    def connect(self, builder: PhaseBuilder, target: Rdu) -> None:
        """Each value gets an output of its own while they last, and then the busiest are kept apart. Those for one
        memory unit alone share an output, as they take turns at its banks anyway."""
        taken: dict[tuple[int, str], int] = defaultdict(int)
        for net in builder.nets:
            for pin in net.leaves if net.join else [net.root]:
                taken[pin.unit, net.network] += 1
        for (unit, network), readers in self._wanted.items():
            free = max(1, target.graph.ports[builder.units[unit].kind][network][1] - taken[unit, network])
            bundles: dict[object, list[Source]] = defaultdict(list)
            for source, ends in readers.items():
                stored = all(builder.units[end].kind == "pmu" for end in ends)
                bundles[frozenset(ends) if stored else source].append(source)
            busiest = sorted(bundles.values(), key=lambda bundle: -max(depth(source.scope) for source in bundle))
            for port in range(min(free, len(busiest))):
                sources = sorted(
                    (source for bundle in busiest[port::free] for source in bundle), key=lambda each: each.id
                )
                self._net(builder, network, sources, [reader for source in sources for reader in readers[source]])

    def _net(self, builder: PhaseBuilder, network: str, sources: list[Source], readers: list[int]) -> None:
        unit = sources[0].unit
        net = builder.net(f"{builder.units[unit].name}.{network}{sources[0].id}", unit, dict.fromkeys(readers), network)
        self.sends.append(Send(unit, network, net.root.port, tuple(source.id for source in sources)))
        self.ports.append(sources)
        for word, source in enumerate(sources):
            delay = sum(earlier.scope is source.scope for earlier in sources[:word])
            for pin in net.leaves:
                self.arrivals[source.id, network, pin.unit] = Arrival(Input(network, pin.port, word), pin, delay)
