"""Lays a schedule out on the chip: a unit for each core and bank, their stages, channels and fixed routes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise, product
from typing import Literal, NamedTuple

from msgspec.structs import replace

from meshloom.cost.tensix.problem import TensixProblem
from meshloom.design.design import Buffer, Channel, Phase
from meshloom.design.engines import renumbered
from meshloom.design.netlist import Route
from meshloom.design.program import Op
from meshloom.design.tensix import Fanout, Movement, TensixSchedule
from meshloom.ir.gemm import Gemm
from meshloom.ir.rounding import ceil_div
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.tensix.programs import CHANNELS, FED, Programs, Role
from meshloom.mapping.tensix.storage import rings, shards
from meshloom.target.tensix import NETWORKS, TILE, Tensix


class Core(NamedTuple):
    """A core at logical (x, y), which makes part (`row`, `column`) of its team's product."""

    x: int
    y: int
    team: int
    row: int
    column: int
    swapped: bool


def assemble(gemm: Gemm, problem: TensixProblem, target: Tensix, schedule: TensixSchedule) -> Phase:
    return _Assembly(gemm, problem, target, schedule).phase()


def _cores(target: Tensix, schedule: TensixSchedule) -> list[Core]:
    """Team by team, and row by row within each: the order of the parts of C."""
    (height, width), columns = schedule.team, schedule.split[1]
    cores = []
    for team, y, x in product(range(schedule.teams), range(height), range(width)):
        down, across = divmod(team, target.mesh.cols // width)
        swapped = y > 0 and x >= schedule.swap_from
        cores.append(Core(across * width + x, down * height + y, team, *divmod(y * width + x, columns), swapped))
    return cores


class _Assembly:
    """Core number n is unit n."""

    def __init__(self, gemm: Gemm, problem: TensixProblem, target: Tensix, schedule: TensixSchedule) -> None:
        self.problem, self.target, self.schedule = problem, target, schedule
        self.programs = Programs(gemm, problem, schedule)
        self.cores = _cores(target, schedule)
        self.rings = rings(problem, schedule)
        self.writing = "A" if schedule.a_noc == schedule.c_noc else "B"
        self.builder = PhaseBuilder(gemm.name)
        self.sites = target.graph.sites
        self.stages: list[dict[str, int]] = []
        self.channels: list[dict[str, int]] = [{} for _ in self.cores]
        self.fanouts: dict[tuple[int, str], Fanout] = {}

    def phase(self) -> Phase:
        builder, everywhere = self.builder, tuple(range(len(self.cores)))
        for name, (precision, (rows, columns), depth) in self.rings.items():
            builder.buffers[name] = Buffer(name, precision, (rows * TILE, columns * TILE), depth, everywhere)
        for core in self.cores:
            self._add_core(core)
        for operand in "AB":
            for group in self._groups(operand):
                self._add_multicast(operand, group)
        self._add_storage()
        self._add_programs()
        return replace(builder.finish(self.schedule), router="noc-fixed")

    def _add_core(self, core: Core) -> None:
        builder, place = self.builder, f"({core.x},{core.y})"
        unit = builder.unit(f"core{place}", "core", core.y * self.target.mesh.cols + core.x)
        reader = builder.stage(f"reader{place}", "movement", 0, [unit])
        compute = builder.stage(f"compute{place}", "compute", 1, [unit])
        writer = builder.stage(f"writer{place}", "movement", 2, [unit])
        a, b = (writer, reader) if self.writing == "A" else (reader, writer)
        self.stages.append({"A": a, "B": b, "compute": compute})
        for name, ring in self.rings.items():
            source, sink = {"a": a, "b": b, "bias_row": b}.get(name, compute), writer if name == "out" else compute
            self.channels[unit][name] = len(builder.channels)
            builder.channels.append(Channel(f"{name}{place}", source, (sink,), (name,), ring.depth))

    def _groups(self, operand: str) -> list[list[int]]:
        """The cores that share each part of an operand, where there are several. The first of them loads it."""
        groups = defaultdict(list)
        for unit, core in enumerate(self.cores):
            groups[core.team, core.row if operand == "A" else core.column].append(unit)
        return [group for group in groups.values() if len(group) > 1]

    def _role(self, core: Core, operand: str) -> Role:
        position, size = (core.column, self.schedule.split[1]) if operand == "A" else (core.row, self.schedule.split[0])
        return "alone" if size == 1 else "receiver" if position else "sender"

    def _noc(self, unit: int, operand: str) -> Literal[0, 1]:
        return 1 if self.schedule.a_noc ^ (operand == "B") ^ self.cores[unit].swapped else 0

    def _add_multicast(self, operand: str, group: list[int]) -> None:
        """A tree for the data and its flag, and a join on each NOC that receivers answer on."""
        builder, (sender, *receivers) = self.builder, group
        noc, place = self._noc(sender, operand), builder.units[sender].name.removeprefix("core")
        token = self._net(f"{operand}{place}.multicast", sender, receivers, noc)
        for back in (0, 1):
            if answering := [unit for unit in receivers if self._noc(unit, operand) == back]:
                credit = self._net(f"{operand}{place}.ready{back}", sender, answering, back, join=True)
        for tensor in (operand, "bias") if operand == "B" and self.problem.bias else (operand,):
            name = f"{FED[tensor]}.multicast"
            for unit in group:
                self.channels[unit][name] = len(builder.channels)
            writer, *readers = (self.stages[unit][operand] for unit in group)
            builder.channels.append(Channel(name + place, writer, tuple(readers), (), 0, token, credit))
        xs, ys = [self.cores[unit].x for unit in receivers], [self.cores[unit].y for unit in receivers]
        near, far = (min(xs), min(ys)), (max(xs), max(ys))
        self.fanouts[sender, operand] = Fanout(*((far, near) if noc else (near, far)), len(receivers))

    def _add_storage(self) -> None:
        """The homes of the tensors, and a net from each home to the cores that it serves."""
        builder, problem = self.builder, self.problem
        in_l1 = shards(problem, self.schedule)
        banks = []
        if len(in_l1) < len(problem.extents):
            banks = [
                builder.unit(f"bank{n}", "bank", self.target.cores + n) for n in range(len(self.target.dram.banks))
            ]
        served: dict[tuple[int, int, bool], dict[int, None]] = defaultdict(dict)
        for name, extent in problem.extents.items():
            operand = {"C": self.writing, "bias": "B"}.get(name, name)
            if shard := in_l1.get(name):
                counts = [ceil_div(size, part) for size, part in zip(extent, shard, strict=True)]
                holders = tuple(range(counts[0] * counts[1] * counts[2]))
                shape = (shard[0], shard[1] * TILE, shard[2] * TILE)
                builder.buffers[name] = Buffer(name, problem.precision(name), shape, 1, holders)
            for unit, core in enumerate(self.cores):
                if name == "C" or self._role(core, operand) != "receiver":
                    for home in _holders(name, core, counts) if shard else banks:
                        if home != unit:
                            served[home, self._noc(unit, operand), name == "C"][unit] = None
        for (home, noc, writes), units in served.items():
            self._net(f"{builder.units[home].name}.{'write' if writes else 'read'}{noc}", home, units, noc, writes)

    def _net(self, name: str, root: int, leaves: Iterable[int], noc: int, join: bool = False) -> int:
        """Fixed routes from one place form a tree. Those into one place are the other NOC's tree, backwards."""
        builder = self.builder
        net = builder.net(name, root, leaves, NETWORKS[noc], join)
        entry, *exits = (self.sites[builder.units[pin.unit].site].switches[0] for pin in (net.root, *net.leaves))
        links = {link: None for end in exits for link in pairwise(self.target.route(noc ^ join, entry, end))}
        builder.nets[-1] = replace(net, route=Route(entry, tuple(links), tuple(exits)))
        return len(builder.nets) - 1

    def _add_programs(self) -> None:
        rounds, down, across, _ = self.problem.trips(self.schedule)
        height, width = self.schedule.block
        compute, movement = self.programs.compute(), cache(self.programs.movement)
        for unit, core in enumerate(self.cores):
            numbers = [self.channels[unit].get(name, -1) for name in CHANNELS]
            self._program(self.stages[unit]["compute"], (), compute, numbers)
            for operand in "AB":
                role, writes = self._role(core, operand), operand == self.writing
                loads = role != "receiver"
                arguments = {}
                if self.problem.batch > 1 and (loads or writes):
                    arguments["first_batch"] = core.team * rounds
                if writes or (loads and operand == "A"):
                    arguments["first_row"] = core.row * down * height
                if writes or (loads and operand == "B"):
                    arguments["first_col"] = core.column * across * width
                fanout = self.fanouts.get((unit, operand))
                opening = Movement(0 if writes else 1, self._noc(unit, operand), arguments, fanout)
                self._program(self.stages[unit][operand], (opening,), movement(operand, role, writes), numbers)

    def _program(self, stage: int, opening: tuple[Op, ...], text: tuple[Op, ...], numbers: Sequence[int]) -> None:
        self.builder.program(stage, (*opening, *renumbered(text, numbers.__getitem__)))


def _holders(name: str, core: Core, counts: Sequence[int]) -> list[int]:
    """The cores whose shards a core touches: those of its own part, and all along K."""
    teams, rows, columns = (range(count) for count in counts)
    own_team = teams if name == "bias" else teams[core.team : core.team + 1]
    own_rows = rows if name in ("B", "bias") else rows[core.row : core.row + 1]
    own_columns = columns if name == "A" else columns[core.column : core.column + 1]
    return [
        (team * len(rows) + row) * len(columns) + column
        for team, row, column in product(own_team, own_rows, own_columns)
    ]
