"""Lays a product's schedule out on the chip: its buffers, multicasts, tensors and programs."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import compress, product
from typing import Literal

from meshloom.cost.tensix.problem import TensixProblem
from meshloom.design.design import Buffer, Phase
from meshloom.design.tensix import PRODUCT_ARGUMENTS, Fanout, Movement, TensixSchedule
from meshloom.ir.gemm import Gemm
from meshloom.ir.rounding import ceil_div
from meshloom.mapping.tensix.programs import CHANNELS, FED, Programs, Role
from meshloom.mapping.tensix.storage import circular_buffers, shards
from meshloom.mapping.tensix.wiring import CoreWiring, TeamCore, TeamGrid, placed
from meshloom.target.tensix import TILE, Tensix


def assemble(gemm: Gemm, problem: TensixProblem, target: Tensix, schedule: TensixSchedule) -> Phase:
    return _Assembly(gemm, problem, target, schedule).phase()


class _Assembly:
    """Core number n is unit n."""

    def __init__(self, gemm: Gemm, problem: TensixProblem, target: Tensix, schedule: TensixSchedule) -> None:
        self.problem, self.target, self.schedule = problem, target, schedule
        self.programs = Programs(gemm, problem, schedule)
        self.cores = placed(TeamGrid.of(schedule), target)
        self.circular_buffers = circular_buffers(problem, schedule)
        self.writing = "A" if schedule.a_noc == schedule.c_noc else "B"
        self.wiring = CoreWiring(gemm.name, target, self.cores)
        self.builder = self.wiring.builder
        self.stages: list[dict[str, int]] = []
        self.fanouts: dict[tuple[int, str], Fanout] = {}

    def phase(self) -> Phase:
        for name, buffer in self.circular_buffers.items():
            self.wiring.circular_buffer(name, *buffer)
        for unit in range(len(self.cores)):
            self._add_core(unit)
        for operand in "AB":
            fed = [FED[operand], *[FED["bias"]] * (operand == "B" and self.problem.bias)]
            for group in self.wiring.lines(along_row=operand == "A"):
                ends = {unit: (self.stages[unit][operand], self._noc(unit, operand)) for unit in group}
                self.fanouts[group[0], operand] = self.wiring.multicast(operand, ends, fed)
        self._add_storage()
        self._add_programs()
        return self.wiring.finish(self.schedule)

    def _add_core(self, unit: int) -> None:
        reader, compute, writer = self.wiring.engines[unit]
        a, b = (writer, reader) if self.writing == "A" else (reader, writer)
        self.stages.append({"A": a, "B": b, "compute": compute})
        for name in self.circular_buffers:
            source, sink = {"a": a, "b": b, "bias_row": b}.get(name, compute), writer if name == "out" else compute
            self.wiring.channel(unit, name, source, sink)

    def _role(self, core: TeamCore, operand: str) -> Role:
        position, size = (core.column, self.schedule.split[1]) if operand == "A" else (core.row, self.schedule.split[0])
        return "alone" if size == 1 else "receiver" if position else "sender"

    def _noc(self, unit: int, operand: str) -> Literal[0, 1]:
        core, (height, width) = self.cores[unit], self.schedule.team
        swapped = core.y % height > 0 and core.x % width >= self.schedule.swap_from
        return 1 if self.schedule.a_noc ^ (operand == "B") ^ swapped else 0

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
            self.wiring.net(
                f"{builder.units[home].name}.{'write' if writes else 'read'}{noc}", home, units, noc, writes
            )

    def _add_programs(self) -> None:
        rounds, down, across, _ = self.problem.trip_counts(self.schedule)
        height, width = self.schedule.block
        compute, movement = self.programs.compute(), cache(self.programs.movement)
        for unit, core in enumerate(self.cores):
            self.wiring.program(unit, self.stages[unit]["compute"], compute, CHANNELS)
            for operand in "AB":
                role, writes = self._role(core, operand), operand == self.writing
                loads = role != "receiver"
                firsts = core.team * rounds, core.row * down * height, core.column * across * width
                used = self.problem.batch > 1 and (loads or writes), *(writes or (loads and operand == n) for n in "AB")
                arguments = dict(compress(zip(PRODUCT_ARGUMENTS, firsts, strict=True), used))
                fanout = self.fanouts.get((unit, operand))
                opening = Movement(0 if writes else 1, self._noc(unit, operand), arguments, fanout)
                self.wiring.program(
                    unit, self.stages[unit][operand], (opening, *movement(operand, role, writes)), CHANNELS
                )


def _holders(name: str, core: TeamCore, counts: Sequence[int]) -> list[int]:
    """The cores whose shards a core touches: those of its own part, and all along K."""
    teams, rows, columns = (range(count) for count in counts)
    own_team = teams if name == "bias" else teams[core.team : core.team + 1]
    own_rows = rows if name in ("B", "bias") else rows[core.row : core.row + 1]
    own_columns = columns if name == "A" else columns[core.column : core.column + 1]
    return [
        (team * len(rows) + row) * len(columns) + column
        for team, row, column in product(own_team, own_rows, own_columns)
    ]
