"""Assembles a phase: hands out unit, port, net, stage and channel numbers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from meshloom.design.access import Pin
from meshloom.design.design import Buffer, Channel, Phase, Stage
from meshloom.design.netlist import Net, Unit
from meshloom.design.program import Loop, Op, Signal, Wait, When
from meshloom.design.region import Region, Schedule, TilePort, TileType
from meshloom.ir.layout import Layout


class PhaseBuilder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.units: list[Unit] = []
        self.nets: list[Net] = []
        self.buffers: dict[str, Buffer] = {}
        self.channels: list[Channel] = []
        self.stages: list[Stage] = []
        self.windows: dict[str, Layout] = {}
        self.region = 0
        """The region that new stages join."""
        self._first_nets: dict[tuple[int, str], int] = {}
        self._ports: dict[tuple[int, str, bool], int] = {}

    def unit(self, name: str, kind: str, site: int = -1) -> int:
        self.units.append(Unit(name, kind, site))
        return len(self.units) - 1

    def pin(self, unit: int, network: str, output: bool) -> Pin:
        """The unit's next free port."""
        port = self._ports.get(key := (unit, network, output), 0)
        self._ports[key] = port + 1
        return Pin(unit, port)

    def fill(self, name: str, source: int, buffers: Sequence[Buffer]) -> tuple[Pin, list[Pin]]:
        """A net to every unit of the buffers: its root, and the input that writes each."""
        net = self.net(name, source, [unit for buffer in buffers for unit in buffer.units])
        pins = {pin.unit: pin for pin in net.leaves}
        return net.root, [pins[buffer.units[-1]] for buffer in buffers]

    def net(self, name: str, root: int, leaves: Iterable[int], network: str = "vector", join: bool = False) -> Net:
        """A net between fresh ports of the given units."""
        ends = tuple([self.pin(leaf, network, join) for leaf in leaves])
        self._first_nets.setdefault((root, network), len(self.nets))
        self.nets.append(Net(name, network, self.pin(root, network, not join), ends, join))
        return self.nets[-1]

    def buffer(self, buffer: Buffer) -> Buffer:
        """Adds the buffer, and the nets that chain its units."""
        self.buffers[buffer.name] = buffer
        for link, (unit, following) in enumerate(zip(buffer.units, buffer.units[1:], strict=False)):
            self.net(f"{buffer.name}.chain{link}", unit, [following])
        return buffer

    def branch(self, name: str, root: int, leaf: int) -> None:
        """Adds a leaf to the vector net that leaves a unit, or makes that net."""
        if (number := self._first_nets.get((root, "vector"))) is None:
            self.net(name, root, [leaf])
        else:
            net = self.nets[number]
            self.nets[number] = replace(net, leaves=(*net.leaves, self.pin(leaf, "vector", output=False)))

    def stage(self, name: str, host: str, level: int, units: Iterable[int] = ()) -> int:
        """A stage that `program` completes, once the channels that it waits on have numbers."""
        self.stages.append(Stage(name, host, level, tuple(units), (), self.region))
        return len(self.stages) - 1

    def program(self, stage: int, program: Iterable[Op], units: Iterable[int] = ()) -> None:
        """Sets a stage's program, and adds `units` to it."""
        before = self.stages[stage]
        self.stages[stage] = replace(
            before, program=tuple(program), units=tuple(dict.fromkeys((*before.units, *units)))
        )

    def channel(
        self, name: str, writer: int, readers: Sequence[int], buffers: Sequence[str], source: int, sinks: Sequence[int]
    ) -> int:
        """A channel with a credit for each slot of its buffers, and its token and credit nets, which run between the
        writer's unit `source` and the readers' units `sinks`."""
        token = credit = None
        if remote := [sink for sink in sinks if sink != source]:
            token, credit = len(self.nets), len(self.nets) + 1
            self.net(f"{name}.token", source, remote, "scalar")
            self.net(f"{name}.credit", source, remote, "scalar", join=True)
        credits = min((self.buffers[buffer].depth for buffer in buffers), default=1)
        self.channels.append(Channel(name, writer, tuple(readers), tuple(buffers), credits, token, credit))
        return len(self.channels) - 1

    def finish(self, *schedules: Schedule, budgets: Sequence[dict[str, int]] = ()) -> Phase:
        """The phase, with a region for each schedule."""
        ports = self._tile_ports()
        regions = tuple(
            Region(schedule, budget or {}, *(tuple(dict.fromkeys(ports[number, side])) for side in (False, True)))
            for number, (schedule, budget) in enumerate(zip_longest(schedules, budgets))
        )
        parts = tuple(self.units), tuple(self.nets), tuple(self.buffers.values()), tuple(self.channels)
        return Phase(self.name, *parts, tuple(self.stages), regions, self.windows)

    def _tile_ports(self) -> dict[tuple[int, bool], list[TilePort]]:
        """By their region, and whether they are its outputs."""
        ports, orders = defaultdict[tuple[int, bool], list[TilePort]](list), dict[int, dict[int, _Order]]()
        for number, channel in enumerate(self.channels):
            here = self.stages[channel.writer].region
            if others := [reader for reader in channel.readers if self.stages[reader].region != here]:
                buffers = (self.buffers[name] for name in channel.buffers)
                tiles = tuple(TileType(each.name, each.precision, each.shape) for each in buffers)
                for stage in (channel.writer, *others):
                    if stage not in orders:
                        orders[stage] = defaultdict(tuple)
                        for own, order in _token_orders(self.stages[stage].program, ()):
                            orders[stage][own] += order
                    port = TilePort(number, tiles, orders[stage][number])
                    ports[self.stages[stage].region, stage == channel.writer].append(port)
        return ports


_Order = tuple[tuple[str, int], ...]


def _token_orders(program: tuple[Op, ...], around: _Order) -> Iterator[tuple[int, _Order]]:
    """Each use of a channel's tokens, and the counters round it, but for those that a condition holds to one value."""
    for op in program:
        if isinstance(op, Loop):
            yield from _token_orders(op.body, (*around, (op.counter, op.count)))
        elif isinstance(op, When):
            counts = dict(around) | {op.range.counter: op.range.stop - op.range.start}
            yield from _token_orders(op.body, tuple(counts.items()))
        elif isinstance(op, Wait | Signal) and op.side == "token":
            yield op.channel, tuple(each for each in around if each[1] > 1)
