"""The sequencer: runs the program of contexts and outer loops over its scalars."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from meshloom.design import events
from meshloom.design.cgra import CgraSchedule, Control, LoopRange, Modulo, OuterLoop
from meshloom.errors import BadInput, Refused, exhausted
from meshloom.ir.dataflow_graph import DataflowGraph
from meshloom.ir.function import Function
from meshloom.ir.limits import MAX_OPEN_ITERATIONS
from meshloom.sim.cgra.array import Elements, read_fixed
from meshloom.sim.cgra.element import as_fp32, value_of
from meshloom.sim.cgra.heap import HeapMemory
from meshloom.sim.engine import Coroutine, Process
from meshloom.sim.machine import Machine
from meshloom.target.cgra import Cgra

MAX_CYCLES = 50_000_000

ContextRunner = Callable[[list[Any], range | None], int]
"""Runs one context on the scalars, over its indexes or until it stops, and gives its cycles."""


def run_op(op: Modulo, machine: Machine, process: Process) -> Coroutine:
    """The engine's handler. The expected iterations serve only to refuse at once a run that would be too long."""
    target, state, schedule, workload = machine.target, machine.state, machine.phase.schedule, machine.design.workload
    assert isinstance(target, Cgra) and isinstance(schedule, CgraSchedule)
    if isinstance(workload, DataflowGraph):
        raise Refused("a dataflow graph has no values to simulate; `map` schedules it and checks it", ["values"])
    scalars = workload.scalars if isinstance(workload, Function) else ()
    if all(state.scalars[scalar.name] == scalar.value for scalar in scalars):
        _check_length(
            sum(trips.total * context.ii for trips, context in zip(schedule.trips, op.contexts, strict=False))
        )
    heap = HeapMemory(op.heap, state.tensors, target.word_bits)
    elements = [Elements(context, target, heap) for context in op.contexts]
    sequencer = CgraSequencer(op, target, state.scalars, [each.run for each in elements])
    sequencer.run(op.program)
    state.notes["stage_cycles"] = [(each.busy, each.stalled) for each in elements]
    state.scalars |= sequencer.results()
    state.dram_bytes += heap.moved
    machine.events.counts[events.dram_bytes("sram")] += heap.moved
    machine.events.counts[events.CONFIGURED] += sequencer.loaded
    for each in elements:
        each.count(machine.events)
    for tensor in machine.design.tensors:
        if tensor.goes_out:
            state.tensors[tensor.name][:] = heap.view(tensor.name)
    yield from process.work(sequencer.cycles)


def _check_length(cycles: int) -> None:
    if cycles > MAX_CYCLES:
        raise exhausted("the simulation", "simulated cycles", cycles, MAX_CYCLES)


class CgraSequencer:
    def __init__(
        self, op: Modulo, target: Cgra, arguments: Mapping[str, int | float], runners: list[ContextRunner]
    ) -> None:
        self.cycles = 0
        self.loaded = sum(len(context.words) for context in op.contexts if context.resident)
        self._op, self._runners = op, runners
        self._scalars: list[Any] = [0.0 if scalar.kind == "float" else 0 for scalar in op.scalars]
        for name, scalar in op.arguments.items():
            value = arguments[name]
            if op.scalars[scalar].kind == "int":
                target.check_argument(name, int(value))
            self._scalars[scalar] = as_fp32(value) if op.scalars[scalar].kind == "float" else int(value)

    def results(self) -> dict[str, int | float]:
        return {name: value_of(self._scalars[scalar]) for name, scalar in self._op.results.items()}

    def run(self, program: tuple[Control, ...]) -> None:
        for step in program:
            enabled = value_of(read_fixed(step.guard, self._scalars))
            if isinstance(step, OuterLoop):
                self.cycles += 1
                if enabled:
                    self._iterate(step)
                continue
            context = self._op.contexts[step.context]
            self.cycles += context.start_cycles
            self.loaded += 0 if context.resident else len(context.words)
            indexes = self._range(context.counter, context.lanes) if enabled and context.counter else None
            if enabled and (indexes is None or indexes):
                _check_length(0 if indexes is None else (indexes[-1] - indexes[0]) // indexes.step * context.ii)
                self.cycles += self._runners[step.context](self._scalars, indexes)

    def _range(self, counter: LoopRange, lanes: int = 1) -> range:
        start, stop = (value_of(read_fixed(end, self._scalars)) for end in (counter.start, counter.stop))
        return range(start, stop, counter.step * lanes)

    def _iterate(self, loop: OuterLoop) -> None:
        for index in self._range(loop.counter) if loop.counter else count():
            if loop.counter:
                self._scalars[loop.scalar] = index
            elif index == MAX_OPEN_ITERATIONS:
                raise BadInput(f"an outer loop has not ended after {index:,} iterations, the limit for one loop")
            self.run(loop.body)
            self.cycles += 1
            _check_length(self.cycles)
            if not loop.counter and not value_of(self._scalars[loop.scalar]):
                break
