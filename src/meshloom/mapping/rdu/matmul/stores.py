"""The way out for a product's results: from the collectors, through funnels and the epilogue, to memory."""

from functools import partial
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.matmul.problem import Units
from meshloom.design.access import Access, Box, Pin
from meshloom.design.blocks import Move
from meshloom.design.design import Buffer
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.program import Op, Signal, Wait
from meshloom.design.roles import STORE_PREFIX
from meshloom.ir.addresses import stretch_of
from meshloom.ir.tensor import Tensor
from meshloom.mapping.rdu.held import CopyReader, HeldOperand
from meshloom.mapping.rdu.homes import Homes, MemoryEnd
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
    def __init__(self, task: MatmulTask, schedule: GemmSchedule, loops: TileLoops, homes: Homes) -> None:
        self.task, self.problem, self.s, self.loops, self.homes = task, task.problem, schedule, loops, homes
        self.phase = phase = homes.phase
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
        fan = int(self.problem.fan_in(self.s))
        for level in range(2, 2 + self.s.funnels):
            memories = [self._funnel(memories[first : first + fan], level) for first in range(0, len(memories), fan)]
        self.phase.region += bool(self.problem.epilogue.cells)
        for name in ("C", *self.problem.extras) if len(memories) > 1 else ():
            if self.problem.tiers[name] == "sram" and name not in self._held:
                stretches = [self._stretch(name, _pieces(memory)) for memory in memories]
                self.homes.spread(self._tensor(name), name in self.problem.results, stretches)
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
            tiles = self.loops.around(self.loops.counters("C"), [*credits, *body, *tokens])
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
        name = STORE_PREFIX + pieces[0].buffer.name
        task, sinks = self.task, [self._end(each, name) for each in problem.results]
        pcus = task.epilogue.units(phase, name)
        copies = {each: self._copy(each, f"{name} {each}", sinks[0]) for each in self._held}
        ends = {x: MemoryEnd(copies[x].units) if x in copies else self._end(x, name) for x in task.extras.values()}
        sources = {task.product: unit} | {term: ends[each].units[-1] for term, each in task.extras.items()}
        wired = task.epilogue.wire(phase, name, pcus, sources, [sink.units for sink in sinks])

        def read(x: str, box: Box, pin: Pin) -> Access:
            return self._held[x].read(copies[x], box, pin) if x in copies else ends[x].access(box, pin)

        lanes, moves = int(problem.move_lanes(problem.stored, self.s)), []
        for piece in pieces:
            box = partial(self.loops.in_window, extent=piece.extent, origin=piece.origin)
            reads = [read(each, box(each), wired.reads[term]) for term, each in task.extras.items()]
            results = zip(problem.results, sinks, wired.writes, strict=True)
            writes = tuple(sink.access(box(each), pin) for each, sink, pin in results)
            sums = self._access(piece, wired.reads[task.product])
            moves.append(Move((sums, *reads), writes, lanes, wired.at(box("C").origin)))
        last = wired.writes[0].unit
        units = [unit, *chain(*(x.units for x in sinks)), *pcus, *chain(*(x.units for x in ends.values()))]
        stage = phase.stage(name, phase.units[last].kind, level, dict.fromkeys(units))
        is_host = len(memory) == 1 and (phase.units[last].kind == "ag" or not problem.target.has_ported_memories)
        self._take(stage, last if is_host else unit, memory, moves)
        for each, copy in copies.items():
            self._held[each].readers.append(CopyReader(stage, copy))

    def _copy(self, operand: str, name: str, sink: MemoryEnd) -> Buffer:
        """Of a held operand, for the store that ends at `sink`."""
        problem = self.problem
        lodges = operand == problem.lodger and Units(problem, self.s).lodges
        unit = sink.units[-1] if lodges else self.phase.unit(name, "pmu")
        return self.phase.buffer(Buffer(name, problem.precision(operand), self._held[operand].shape, 1, (unit,)))

    def _tensor(self, operand: str) -> Tensor:
        return self.problem.tensors[self.problem.windows[operand].tensor]

    def _end(self, operand: str, name: str) -> MemoryEnd:
        return self.homes.end(self._tensor(operand), f"{name} {operand}", operand in self.problem.results)

    def _stretch(self, operand: str, pieces: list[ResultPiece]) -> range:
        """The addresses that a store touches."""
        boxes = [self.loops.covered(operand, piece.origin[0], piece.extent[0]) for piece in pieces]
        rows = range(min(box[1].start for box in boxes), max(box[1].stop for box in boxes))
        return stretch_of(self.problem.windows[operand], self._tensor(operand).size, [boxes[0][0], rows, boxes[0][2]])

    def _access(self, piece: ResultPiece, pin: Pin) -> Access:
        return Access(self.loops.in_buffer(piece.buffer.name, "C", piece.extent), pin)


def _pieces(memory: list[_Filled]) -> list[ResultPiece]:
    return [piece for filled in memory for piece in filled.source.pieces]
