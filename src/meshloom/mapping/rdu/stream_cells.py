"""Cuts element-wise work over compute units, and wires those into the path of a move."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from meshloom.design.access import Affine, Pin
from meshloom.design.blocks import ElementIndex, RowFold, StreamCells
from meshloom.design.cells import Cell, Immediate, Index, Input, Local, Operand, Send
from meshloom.errors import Span, exhausted
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.rdu.terms import MatrixTerm, upstream
from meshloom.target.rdu import Rdu

_EVERYWHERE = ("scalar", "position")
"""Terms that every unit has without a net."""


class Wired(NamedTuple):
    """One instance of the cells: the output that each source must drive, and the input at which
    each result arrives. `at` gives the cells for a block with that origin."""

    reads: dict[MatrixTerm, Pin]
    writes: list[Pin]
    at: Callable[[tuple[Affine, ...]], StreamCells | None]


class CellChain:
    """The cells that make `results` from `sources`, which are the reads and products behind them and any of `stops`.
    Each of `runs` is the cells of one compute unit. `wide` asks for 64-bit integers."""

    def __init__(
        self,
        name: str,
        results: Sequence[MatrixTerm],
        target: Rdu,
        wide: bool = False,
        stops: Collection[MatrixTerm] = (),
    ) -> None:
        self._target = target
        self.results = [MatrixTerm("copy", (term,)) if term.op in _EVERYWHERE else term for term in results]
        terms = upstream(self.results, stops)
        self.cells = [term for term in terms if term.is_cell and term not in stops]
        self.sources = [term for term in terms if term not in self.cells and term.op not in _EVERYWHERE]
        self.positions = [term for term in terms if term.op == "position"]
        self.width = 64 if self.cells and (wide or any(map(_is_wide, terms))) else 32
        self.interval = target.longest_interval(cell.op for cell in self.cells)
        self.fold_latency = max((target.latency(cell.combiner) for cell in self.cells if cell.combiner), default=0)
        self.runs: list[list[MatrixTerm]] = []
        done = 0
        while done < len(self.cells):
            stops_at = range(min(len(self.cells), done + target.pcu.stages), done, -1)
            stop = next((stop for stop in stops_at if not self._shortage(done, stop)), None)
            if stop is None:
                raise exhausted(f"the element-wise work of {name}", *self._shortage(done, done + 1)[0])
            self.runs.append(self.cells[done:stop])
            done = stop

    @property
    def depth(self) -> int:
        """The compute units on the longest way from a source to a result."""
        depths: dict[MatrixTerm, int] = {}
        for run in self.runs:
            depths |= dict.fromkeys(run, 1 + max((depths.get(arg, 0) for arg in _inputs(run)), default=0))
        return max(depths.values(), default=0)

    def _latency(self, cell: MatrixTerm) -> int:
        return 1 if cell.op == "copy" else self._target.latency(cell.combiner or cell.op)

    def _shortage(self, start: int, stop: int) -> list[tuple[str, int, int]]:
        """What one compute unit lacks for those cells."""
        run, pcu = self.cells[start:stop], self._target.pcu
        sent = {*self.results, *(arg for cell in self.cells[stop:] for arg in cell.args)} & set(run)
        live, registers = set(sent), len(sent)
        for cell in reversed(run):
            live = live - {cell} | {arg for arg in cell.args if arg.op not in _EVERYWHERE}
            registers = max(registers, len(live))
        needs = (
            ("PCU stages", sum(map(self._latency, run)), pcu.stages),
            ("PCU vector inputs", len(_inputs(run)), pcu.vector_in),
            ("PCU vector outputs", len(sent), pcu.vector_out),
            ("PCU registers", registers, pcu.registers),
        )
        return [need for need in needs if need[1] > need[2]]

    def units(self, phase: PhaseBuilder, name: str) -> list[int]:
        """The compute units of a new instance."""
        return [phase.unit(f"{name} cells{number}", "pcu") for number in range(len(self.runs))]

    def wire(
        self,
        phase: PhaseBuilder,
        name: str,
        units: list[int],
        sources: Mapping[MatrixTerm, int],
        sinks: Sequence[Sequence[int]],
    ) -> Wired:
        """Adds an instance's nets. `sources` has the unit that sends each source, and `sinks` the units that each
        result must reach."""
        makers = {**sources, **{cell: unit for unit, run in zip(units, self.runs, strict=True) for cell in run}}
        numbers = {cell: number for number, cell in enumerate(self.cells)}
        ports: dict[tuple[MatrixTerm, int], int] = {}
        reads, writes, sends = {}, dict[int, Pin](), []
        for number, term in enumerate([*self.sources, *self.cells]):
            users = [unit for unit, run in zip(units, self.runs, strict=True) if term in _inputs(run)]
            stored = [at for at, result in enumerate(self.results) if result is term]
            if leaves := [*users, *(unit for at in stored for unit in sinks[at])]:
                net = phase.net(f"{name} value{number}" if number else name, makers[term], leaves)
                pins = {pin.unit: pin for pin in net.leaves}
                ports |= {(term, unit): pins[unit].port for unit in users}
                writes |= {at: pins[sinks[at][-1]] for at in stored}
                if term in numbers:
                    sends.append(Send(net.root.unit, "vector", net.root.port, (numbers[term],)))
                else:
                    reads[term] = net.root

        def operand(term: MatrixTerm, unit: int) -> Operand:
            if term.op in _EVERYWHERE:
                return term.scalar or Index(self.positions.index(term))
            return Input("vector", ports[term, unit]) if (term, unit) in ports else Local(numbers[term])

        def record(cell: MatrixTerm, unit: int, stage: int) -> Cell | RowFold:
            args = tuple(operand(arg, unit) for arg in cell.args)
            if cell.combiner:
                return RowFold(numbers[cell], cell.combiner, args, unit, stage)
            return Cell(numbers[cell], cell.op, args, unit, stage, stage, Span())

        cells = tuple(
            record(cell, unit, stage)
            for unit, run in zip(units, self.runs, strict=True)
            for cell, stage in zip(run, accumulate(map(self._latency, run), initial=0), strict=False)
        )

        def at(origin: tuple[Affine, ...]) -> StreamCells | None:
            positions = tuple(ElementIndex(term.layout, origin) for term in self.positions if term.layout)
            return StreamCells(cells, tuple(sends), self.width, positions) if cells else None

        return Wired(reads, [writes[number] for number in range(len(self.results))], at)


def _inputs(run: list[MatrixTerm]) -> set[MatrixTerm]:
    return {arg for cell in run for arg in cell.args if arg.op not in _EVERYWHERE} - set(run)


def _is_wide(term: MatrixTerm) -> bool:
    if isinstance(term.scalar, Immediate):
        return isinstance(term.scalar.value, int) and not -(2**31) <= term.scalar.value < 2**31
    return term.op in ("wadd", "wsub", "wmul", "wshl", "ushr", "popcount")
