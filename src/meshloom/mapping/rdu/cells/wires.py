"""Gives the values that cross between units their ports and nets."""

from collections import Counter, defaultdict
from typing import NamedTuple

from meshloom.design.access import Pin
from meshloom.design.cells import Input, Send
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.lowering.nest import NestLoop, depth
from meshloom.target.rdu import Rdu


class Producer(NamedTuple):
    """Value `id`, which `unit` makes in each trip of `scope`."""

    id: int
    unit: int
    scope: NestLoop | None


class PortArrival(NamedTuple):
    """`delay` counts the words that go through the port first."""

    input: Input
    pin: Pin
    delay: int


class Wires:
    """With `thrifty` memory units, the loads that one of those serves for the same readers share a net."""

    def __init__(self, thrifty: bool = False) -> None:
        self._thrifty, self._runs = thrifty, dict[int, tuple[int, ...]]()
        self.held: set[int] = set()
        """The values that their readers keep from earlier trips, since their outputs slide."""
        self.sends: list[Send] = []
        self.ports: list[list[Producer]] = []
        self.arrivals: dict[tuple[int, str, int], PortArrival] = {}
        self.partners: dict[int, int] = {}
        self._wanted: dict[tuple[int, str], dict[Producer, dict[int, None]]] = defaultdict(lambda: defaultdict(dict))

    def want(self, source: Producer, network: str, reader: int) -> None:
        if reader != source.unit:
            self._wanted[source.unit, network][source][reader] = None

    def slide(self, run: tuple[int, ...]) -> None:
        """Asks for an output for just these loads of a window."""
        self._runs |= dict.fromkeys(run, run)

    def connect(self, builder: PhaseBuilder, target: Rdu) -> None:
        """Each value gets an output of its own while they last, and then the busiest are kept apart. Values for a
        unit that is short of inputs share an output."""
        used: Counter[tuple[int, str, bool]] = Counter()
        for net in builder.nets:
            used[net.root.unit, net.network, not net.join] += 1
            used.update((pin.unit, net.network, net.join) for pin in net.leaves)
        for (unit, network), readers in self._wanted.items():
            for reader in (reader for ends in readers.values() for reader in ends):
                used[reader, network, False] += 1 + (self._has_halves(unit, network) and reader not in self.partners)

        def spare(unit: int, network: str, output: bool) -> int:
            return target.graph.ports[builder.units[unit].kind][network][output] - used[unit, network, output]

        for (unit, network), readers in self._wanted.items():
            bundles: dict[object, list[Producer]] = defaultdict(list)
            for source, ends in readers.items():
                own = tuple(ends) if self._thrifty and builder.units[unit].kind == "pmu" else source
                short = next((end for end in ends if spare(end, network, output=False) < 0), None)
                run = self._runs.get(source.id, ())
                bundles[("run", run) if run else own if short is None else short].append(source)
            busiest = sorted(bundles.values(), key=lambda bundle: -max(depth(source.scope) for source in bundle))
            free = max(1, spare(unit, network, output=True))
            for port in range(min(free, len(busiest))):
                sources = sorted(
                    (source for bundle in busiest[port::free] for source in bundle), key=lambda each: each.id
                )
                if sorted(run := self._runs.get(sources[0].id, ())) == [each.id for each in sources]:
                    sources.sort(key=lambda each: run.index(each.id))
                self._net(builder, network, sources, [reader for source in sources for reader in readers[source]])

    def _has_halves(self, unit: int, network: str) -> bool:
        return network == "vector" and unit in self.partners

    def _net(self, builder: PhaseBuilder, network: str, sources: list[Producer], readers: list[int]) -> None:
        unit, readers, partners = sources[0].unit, list(dict.fromkeys(readers)), self.partners
        name = f"{builder.units[unit].name}.{network}{sources[0].id}"
        if self._has_halves(unit, network):
            net = builder.net(name, unit, readers, network)
            builder.net(f"{name}.upper", partners[unit], [partners.get(each, each) for each in readers], network)
        else:
            net = builder.net(
                name, unit, [*readers, *(partners[each] for each in readers if each in partners)], network
            )
        self.sends.append(Send(unit, network, net.root.port, tuple(source.id for source in sources)))
        self.ports.append(sources)
        if network == "vector" and self.sends[-1].values == self._runs.get(sources[0].id):
            self.held.update(self.sends[-1].values[:-1])
        for word, source in enumerate(sources):
            delay = sum(earlier.scope is source.scope for earlier in sources[:word])
            for pin in net.leaves:
                self.arrivals[source.id, network, pin.unit] = PortArrival(Input(network, pin.port, word), pin, delay)
