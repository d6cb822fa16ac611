"""The way out for a product's results: from the collectors, through funnels and the epilogue, to memory."""

from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.matmul.problem import MatmulProblem
from meshloom.design.access import Access, Pin
from meshloom.design.blocks import Elementwise, Move
from meshloom.design.design import Buffer
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.program import Op, Signal, Wait
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.rdu.matmul.loops import Nest


class Piece(NamedTuple):
    """A buffer that holds the part of a tile of results that starts at `origin`."""

    buffer: Buffer
    origin: tuple[int, int]

    @property
    def extent(self) -> tuple[int, int]:
        return self.buffer.shape[1], self.buffer.shape[2]


class Source(NamedTuple):
    """Pieces in one memory unit, which one stage writes."""

    unit: int
    pieces: list[Piece]


def memory_end(problem: MatmulProblem, phase: PhaseBuilder, operand: str, name: str) -> tuple[int, ...]:
    """The units through which a stream reaches an operand: a new address generator, or the PMUs that hold it."""
    if problem.tiers[operand] != "sram":
        return (phase.unit(name, "ag"),)
    sites = problem.options.sites.get(operand) or (-1,) * problem.home_pmus(operand)
    units = tuple(phase.unit(f"{operand}.home{index}", "pmu", site) for index, site in enumerate(sites))
    return phase.buffer(
        Buffer(operand, problem.gemm.precision(operand), problem.storage[operand].shape, 1, units)
    ).units


class _Filled(NamedTuple):
    """A source, with the stage that fills it and that stage's unit which signals so."""

    source: Source
    writer: int
    signaller: int


class Stores:
    def __init__(self, problem: MatmulProblem, schedule: GemmSchedule, nest: Nest, phase: PhaseBuilder) -> None:
        self.problem, self.s, self.nest, self.phase = problem, schedule, nest, phase
        self._bodies: dict[int, list[Op]] = {}
        self._outgoing: dict[int, list[int]] = {}

    def drain(self, compute: int, collectors: list[Source]) -> list[int]:
        """Builds every stage after the multipliers, and gives the channels that those write to."""
        memories = [[_Filled(source, compute, source.unit)] for source in collectors]
        fan = self.problem.fan_in
        for level in range(2, 2 + self.s.funnels):
            memories = [self._funnel(memories[first : first + fan], level) for first in range(0, len(memories), fan)]
        for memory in memories:
            self._store(memory, 2 + self.s.funnels)
        for stage, body in self._bodies.items():
            credits = [Wait(channel, "credit") for channel in self._outgoing.get(stage, ())]
            tokens = [Signal(channel, "token") for channel in self._outgoing.get(stage, ())]
            self.phase.program(stage, self.nest.around(self.nest.counters("C"), [*credits, *body, *tokens]))
        return self._outgoing[compute]

    def _take(self, stage: int, sink: int, memory: list[_Filled], moves: list[Move]) -> None:
        """Makes `stage` the reader of all that one memory unit holds. Its unit `sink` gets the tokens."""
        channels = []
        for source, writer, signaller in memory:
            buffers = [piece.buffer.name for piece in source.pieces]
            channels.append(self.phase.channel(f"drain {buffers[0]}", writer, [stage], buffers, signaller, [sink]))
            self._outgoing.setdefault(writer, []).append(channels[-1])
        waits, signals = [Wait(each, "token") for each in channels], [Signal(each, "credit") for each in channels]
        self._bodies[stage] = [*waits, *moves, *signals]

    def _funnel(self, memories: list[list[_Filled]], level: int) -> list[_Filled]:
        """Copies what several memory units hold into one more."""
        phase, filled = self.phase, []
        unit = phase.unit(f"{_pieces(memories[0])[0].buffer.name}.funnel", "pmu")
        for memory in memories:
            below, pieces = memory[0].source.unit, _pieces(memory)
            name = f"funnel {pieces[0].buffer.name}"
            net = phase.net(name, below, [unit])
            copies = [
                Piece(phase.buffer(replace(piece.buffer, name=f"{piece.buffer.name}+", units=(unit,))), piece.origin)
                for piece in pieces
            ]
            lanes = int(self.problem.funnel_lanes(self.s))
            moves = [
                Move((self._access(piece, net.root),), (self._access(copy, net.leaves[0]),), lanes)
                for piece, copy in zip(pieces, copies, strict=True)
            ]
            stage = phase.stage(name, "pmu", level, [below, unit])
            self._take(stage, below, memory, moves)
            filled.append(_Filled(Source(unit, copies), stage, unit))
        return filled

    def _store(self, memory: list[_Filled], level: int) -> None:
        problem, phase = self.problem, self.phase
        unit, pieces = memory[0].source.unit, _pieces(memory)
        name = f"store {pieces[0].buffer.name}"
        holders = memory_end(problem, phase, "C", name)
        units, extras = [unit, *holders], {}
        through: tuple[Elementwise, ...] = ()
        if steps := problem.gemm.epilogue:
            pcu = phase.unit(f"{name} epilogue", "pcu")
            read = phase.net(name, unit, [pcu]).root
            for extra in problem.extras:
                extras[extra] = phase.net(f"{name} {extra}", phase.unit(f"{name} {extra}", "ag"), [pcu]).root
            write = phase.net(f"{name} result", pcu, holders).leaves[-1]
            units += [pcu, *(pin.unit for pin in extras.values())]
            through = (Elementwise(pcu, ("product", *extras), steps),)
        else:
            net = phase.net(name, unit, holders)
            read, write = net.root, net.leaves[-1]
        lanes = int(problem.move_lanes(problem.drained, self.s))
        moves = []
        for piece in pieces:
            others = [
                Access(self.nest.in_window(extra, piece.extent, piece.origin), pin) for extra, pin in extras.items()
            ]
            result = Access(self.nest.in_window("C", piece.extent, piece.origin), write)
            moves.append(Move((self._access(piece, read), *others), (result,), lanes, through))
        stage = phase.stage(name, phase.units[write.unit].kind, level, units)
        self._take(stage, write.unit if len(memory) == 1 else unit, memory, moves)

    def _access(self, piece: Piece, pin: Pin) -> Access:
        return Access(self.nest.in_buffer(piece.buffer.name, "C", piece.extent), pin)


def _pieces(memory: list[_Filled]) -> list[Piece]:
    return [piece for filled in memory for piece in filled.source.pieces]
