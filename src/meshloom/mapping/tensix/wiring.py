"""Cores on the chip: a unit and three stages for each, their circular buffers' channels, and their multicasts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, product
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.design.design import Buffer, Channel, Phase
from meshloom.design.engines import renumbered
from meshloom.design.netlist import Route
from meshloom.design.program import Op, Signal, Wait
from meshloom.design.region import Schedule
from meshloom.design.tensix import Fanout, Multicast, NocBarrier, Pair, TensixSchedule
from meshloom.ir.precision import Precision
from meshloom.mapping.builder import PhaseBuilder
from meshloom.target.tensix import NETWORKS, TILE, Tensix


class TeamGrid(NamedTuple):
    """So many `teams`, each a rectangle of cores that cuts its work into `split` rows and columns of parts."""

    team: Pair
    teams: int
    split: Pair

    @classmethod
    def of(cls, schedule: TensixSchedule) -> "TeamGrid":
        return cls(schedule.team, schedule.teams, schedule.split)

    @property
    def cores(self) -> int:
        return self.teams * self.team[0] * self.team[1]


class TeamCore(NamedTuple):
    """A core at logical (x, y), which makes part (`row`, `column`) of its team's work."""

    x: int
    y: int
    team: int
    row: int
    column: int


class Engines(NamedTuple):
    """A core's stages."""

    reader: int
    compute: int
    writer: int


def placed(grid: TeamGrid, target: Tensix) -> list[TeamCore]:
    """Team by team, and row by row within each: the order of the parts."""
    (height, width), cores = grid.team, []
    for team, y, x in product(range(grid.teams), range(height), range(width)):
        down, across = divmod(team, target.mesh.cols // width)
        cores.append(TeamCore(across * width + x, down * height + y, team, *divmod(y * width + x, grid.split[1])))
    return cores


class CoreWiring:
    """Core number n is unit n. A core knows a channel by its buffer's name, with ".multicast" for the handshake."""

    def __init__(self, name: str, target: Tensix, cores: list[TeamCore]) -> None:
        self.target, self.cores, self.builder = target, cores, PhaseBuilder(name)
        self.engines: list[Engines] = []
        self._channels: list[dict[str, int]] = [{} for _ in cores]
        for core in cores:
            unit = self.builder.unit(f"core{_place(core)}", "core", core.y * target.mesh.cols + core.x)
            hosts = zip(Engines._fields, ("movement", "compute", "movement"), strict=True)
            stages = (self.builder.stage(f"{use}{_place(core)}", on, n, [unit]) for n, (use, on) in enumerate(hosts))
            self.engines.append(Engines(*stages))

    def circular_buffer(self, name: str, precision: Precision, slot: Pair, depth: int) -> None:
        """On every core. A `slot` is so many rows and columns of tiles."""
        shape, everywhere = (slot[0] * TILE, slot[1] * TILE), tuple(range(len(self.cores)))
        self.builder.buffers[name] = Buffer(name, precision, shape, depth, everywhere)

    def channel(self, unit: int, name: str, source: int, sink: int) -> None:
        """Between two stages of a core, for its copy of a circular buffer."""
        depth = self.builder.buffers[name].depth
        self._channels[unit][name] = len(self.builder.channels)
        self.builder.channels.append(Channel(name + _place(self.cores[unit]), source, (sink,), (name,), depth))

    def lines(self, along_row: bool) -> list[list[int]]:
        """The cores of each row or column of parts, where there are several."""
        lines = defaultdict(list)
        for unit, core in enumerate(self.cores):
            lines[core.team, core.row if along_row else core.column].append(unit)
        return [line for line in lines.values() if len(line) > 1]

    def multicast(self, label: str, ends: Mapping[int, tuple[int, int]], buffers: Iterable[str]) -> Fanout:
        """`ends` has each unit's stage and NOC, the sender's first. They get a tree for the data and its flag, and a
        join on each NOC that receivers answer on."""
        builder, (sender, *receivers) = self.builder, ends
        noc, place = ends[sender][1], _place(self.cores[sender])
        token = self.net(f"{label}{place}.multicast", sender, receivers, noc)
        for back in (0, 1):
            if answering := [unit for unit in receivers if ends[unit][1] == back]:
                credit = self.net(f"{label}{place}.ready{back}", sender, answering, back, join=True)
        writer, *readers = (stage for stage, _ in ends.values())
        for name in (f"{buffer}.multicast" for buffer in buffers):
            for unit in ends:
                self._channels[unit][name] = len(builder.channels)
            builder.channels.append(Channel(name + place, writer, tuple(readers), (), 0, token, credit))
        return fanout_to([self.cores[unit][:2] for unit in receivers], len(receivers), noc)

    def net(self, name: str, root: int, leaves: Iterable[int], noc: int, join: bool = False) -> int:
        """Fixed routes from one place form a tree. Those into one place are the other NOC's tree, backwards."""
        builder, sites = self.builder, self.target.graph.sites
        net = builder.net(name, root, leaves, NETWORKS[noc], join)
        entry, *exits = (sites[builder.units[pin.unit].site].switches[0] for pin in (net.root, *net.leaves))
        links = {link: None for end in exits for link in pairwise(self.target.route(noc ^ join, entry, end))}
        builder.nets[-1] = replace(net, route=Route(entry, tuple(links), tuple(exits)))
        return len(builder.nets) - 1

    def program(self, unit: int, stage: int, ops: tuple[Op, ...], channels: Sequence[str]) -> None:
        """Gives a stage a program that numbers its channels by their place in `channels`."""
        numbers = [self._channels[unit].get(name, -1) for name in channels]
        self.builder.program(stage, renumbered(ops, numbers.__getitem__))

    def finish(self, schedule: Schedule) -> Phase:
        return replace(self.builder.finish(schedule), router="noc-fixed")


def fanout_to(places: Sequence[Pair], receivers: int, noc: int) -> Fanout:
    """The least rectangle round these cores."""
    xs, ys = zip(*places, strict=True)
    near, far = (min(xs), min(ys)), (max(xs), max(ys))
    return Fanout(*((far, near) if noc else (near, far)), receivers)


def _place(core: TeamCore) -> str:
    return f"({core.x},{core.y})"


def reserve(channel: int, count: int = 1) -> Op:
    return Wait(channel, "credit", count)


def push(channel: int, count: int = 1) -> Op:
    return Signal(channel, "token", count)


def wait(channel: int) -> Op:
    return Wait(channel, "token")


def pop(channel: int) -> Op:
    return Signal(channel, "credit")


def sending(buffer: str, handshake: int) -> list[Op]:
    """Multicasts a filled slot once every receiver has room. `handshake` is the channel that they share."""
    return [Wait(handshake, "credit"), Multicast(buffer), NocBarrier("flush"), Signal(handshake, "token")]


def receiving(handshake: int) -> list[Op]:
    """Tells the sender that a slot is free, and waits until it is filled."""
    return [Signal(handshake, "credit"), Wait(handshake, "token")]
