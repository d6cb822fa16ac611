"""The way out for a product's results: from the collectors, through funnels and the epilogue, to memory."""

from functools import partial
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.design.access import Access, Box, Pin
from meshloom.design.blocks import Move
from meshloom.design.design import Buffer
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.program import Op, Signal, Wait
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.rdu.held import HeldOperand, Reader
from meshloom.mapping.rdu.homes import memory_end
from meshloom.mapping.rdu.matmul.line_buffers import FILL
from meshloom.mapping.rdu.matmul.loops import TileLoops
from meshloom.mapping.rdu.matmul.task import MatmulTask


class ResultPiece(NamedTuple):
    """A buffer that holds the part of a tile of results that starts at `origin`."""

    buffer: Buffer
    origin: tuple[int, int]

    @property
    def extent(self) -> tuple[int, int]:
        return self.buffer.shape[1], self.buffer.shape[2]


class StoreSource(NamedTuple):
    """Pieces in one memory unit, which one stage writes."""

    unit: int
    pieces: list[ResultPiece]


class _Filled(NamedTuple):
    """A source, with the stage that fills it and that stage's unit which signals so."""

    source: StoreSource
    writer: int
    signaller: int


class Stores:
    def __init__(self, task: MatmulTask, schedule: GemmSchedule, nest: TileLoops, phase: PhaseBuilder) -> None:
        self.task, self.problem, self.s, self.nest, self.phase = task, task.problem, schedule, nest, phase
        self._held = {
            name: HeldOperand(phase, name, task.problem.windows[name], words)
            for name, words in task.problem.held.items()
            if schedule.holds
        }
        self._bodies: dict[int, list[Op]] = {}
        self._outgoing: dict[int, list[int]] = {}

    def drain(self, compute: int, collectors: list[StoreSource]) -> list[int]:
        """Builds every stage after the multipliers, and gives the channels that those write to."""
        memories = [[_Filled(source, compute, source.unit)] for source in collectors]
        fan = self.problem.fan_in
        for level in range(2, 2 + self.s.funnels):
            memories = [self._funnel(memories[first : first + fan], level) for first in range(0, len(memories), fan)]
        self.phase.region += bool(self.problem.epilogue.cells)
        for memory in memories:
            self._store(memory, 2 + self.s.funnels)
        filled = [
            held.finish(
                self._end(name, "fill"), int(self.problem.move_lanes(self.problem.precision(name), self.s)), FILL
            )
            for name, held in self._held.items()
        ]
        for stage, body in self._bodies.items():
            credits = [Wait(channel, "credit") for channel in self._outgoing.get(stage, ())]
            tokens = [Signal(channel, "token") for channel in self._outgoing.get(stage, ())]
            first = [Wait(channel, "token") for channel in filled if stage in self.phase.channels[channel].readers]
            tiles = self.nest.around(self.nest.counters("C"), [*credits, *body, *tokens])
            self.phase.program(stage, [*first, *tiles])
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
                ResultPiece(
                    phase.buffer(replace(piece.buffer, name=f"{piece.buffer.name}+", units=(unit,))), piece.origin
                )
                for piece in pieces
            ]
            lanes = int(self.problem.funnel_lanes(self.s))
            moves = [
                Move((self._access(piece, net.root),), (self._access(copy, net.leaves[0]),), lanes)
                for piece, copy in zip(pieces, copies, strict=True)
            ]
            stage = phase.stage(name, "pmu", level, [below, unit])
            self._take(stage, below, memory, moves)
            filled.append(_Filled(StoreSource(unit, copies), stage, unit))
        return filled

    def _store(self, memory: list[_Filled], level: int) -> None:
        problem, phase = self.problem, self.phase
        unit, pieces = memory[0].source.unit, _pieces(memory)
        name = f"store {pieces[0].buffer.name}"
        task, sinks = self.task, [self._end(each, name) for each in problem.results]
        pcus = task.epilogue.units(phase, name)
        copies = {
            each: phase.buffer(
                Buffer(f"{name} {each}", problem.precision(each), held.shape, 1, (phase.unit(f"{name} {each}", "pmu"),))
            )
            for each, held in self._held.items()
        }
        ends = {term: copies[x].units if x in copies else self._end(x, name) for term, x in task.extras.items()}
        sources = {task.product: unit} | {term: units[-1] for term, units in ends.items()}
        wired = task.epilogue.wire(phase, name, pcus, sources, sinks)

        def read(operand: str, box: Box, pin: Pin) -> Access:
            return self._held[operand].read(copies[operand], box, pin) if operand in copies else Access(box, pin)

        lanes, moves = int(problem.move_lanes(problem.stored, self.s)), []
        for piece in pieces:
            box = partial(self.nest.in_window, extent=piece.extent, origin=piece.origin)
            reads = [read(each, box(each), wired.reads[term]) for term, each in task.extras.items()]
            writes = tuple(Access(box(each), pin) for each, pin in zip(problem.results, wired.writes, strict=True))
            sums = self._access(piece, wired.reads[task.product])
            moves.append(Move((sums, *reads), writes, lanes, wired.at(box("C").origin)))
        last = wired.writes[0].unit
        units = [unit, *chain(*sinks), *pcus, *chain(*ends.values())]
        stage = phase.stage(name, phase.units[last].kind, level, dict.fromkeys(units))
        self._take(stage, last if len(memory) == 1 else unit, memory, moves)
        for each, copy in copies.items():
            self._held[each].readers.append(Reader(stage, copy))

    def _end(self, operand: str, name: str) -> tuple[int, ...]:
        problem = self.problem
        tensor = problem.tensors[problem.windows[operand].tensor]
        return memory_end(self.phase, tensor, f"{name} {operand}", problem.target, problem.options)

    def _access(self, piece: ResultPiece, pin: Pin) -> Access:
        return Access(self.nest.in_buffer(piece.buffer.name, "C", piece.extent), pin)


def _pieces(memory: list[_Filled]) -> list[ResultPiece]:
    return [piece for filled in memory for piece in filled.source.pieces]
