"""Runs a `Compute`: one stage's cells, with their registers and their clock."""

from collections import Counter
from math import ceil

import numpy as np

from meshloom.design.access import Pin
from meshloom.design.cells import Compute, Count, Immediate, Send
from meshloom.errors import BadInput, CheckFailed, MeshloomError
from meshloom.ir.limits import MAX_OPEN_ITERATIONS, MAX_STEPS, NOT_ENDED, out_of_steps
from meshloom.ir.precision import Precision
from meshloom.sim.cells.assembler import Assembler
from meshloom.sim.cells.datapath import arithmetic
from meshloom.sim.cells.datapath import tables as t
from meshloom.sim.cells.datapath.machine import run_datapath
from meshloom.sim.cells.views import FROM_ORIGIN, Views
from meshloom.sim.engine import Bandwidth, Coroutine, Process
from meshloom.sim.machine import Machine

HAZARDS = "hazards"
"""The key, in a run's notes, of the count of stale reads."""


def run_compute(op: Compute, machine: Machine, process: Process) -> Coroutine:
    stage = _stage(op, machine)
    if (rest := stage.free - machine.clock.now) > 0:
        yield from process.work(rest)
    slots = stage.views.aim(process.counters)
    for state, slot, writing in slots:
        state.enter(slot, process.stage.name, writing)
    cycles = stage.run(process.counters)
    yield from process.work(cycles + 1, stage.transfers())
    stage.free = machine.clock.now + op.ii - 1

    def release() -> None:
        for state, slot, writing in slots:
            state.leave(slot, process.stage.name, writing)

    process.land(stage.program.latency - 1, release)


def _stage(op: Compute, machine: Machine) -> "_CellStage":
    return machine.shared(id(op), lambda: _CellStage(op, machine))


def _senders(machine: Machine) -> dict[tuple[str, Pin], tuple[Send, Compute]]:
    ops = [op for op in machine.phase.ops if isinstance(op, Compute)]
    return {(send.network, Pin(send.unit, send.port)): (send, op) for op in ops for send in op.sends}


class _CellStage:
    """`free` is when the next run may start."""

    def __init__(self, op: Compute, machine: Machine) -> None:
        self.op, self.machine, self.free = op, machine, 0.0
        self._senders = machine.shared("senders", lambda: _senders(machine))
        self.views = Views(op, machine)
        self.program = program = Assembler(op, machine, self._sent, self.views.latency)
        lists = program.code, program.linears, program.terms, program.loops, program.accesses
        code, linears, terms, loops, accesses = (np.array([*words, 0], np.int64) for words in lists)
        zeros = np.zeros(t.STATE, np.int64), np.zeros(len(program.places), np.int64)
        self.tables = t.Tables(code, linears, terms, loops, accesses, self.views.table, self.views.axes, *zeros)
        machine.events.at_end.append(self._count)
        kinds = np.int64, np.float32, np.int64
        files = [np.zeros(program.registers, kind) for kind in kinds]
        self.registers = t.Registers(
            *files, *(np.zeros(self.views.stamped + 1, kind) for kind in (np.int64, np.int64, np.float32))
        )
        state = self.tables.state
        state[t.STEPS_LEFT], state[t.ITERATION_LIMIT], state[t.LIMIT] = (
            MAX_STEPS,
            MAX_OPEN_ITERATIONS,
            2 ** (min(op.width, 64) - 1) - 1,
        )
        self._configure()

    def _count(self) -> None:
        counters, code, made = self.machine.events, self.program.code, dict[int, int]()
        for number, lanes in enumerate(self.tables.executed.tolist()):
            op, row = (code[number * t.INSTRUCTION + field] for field in (t.OP, t.ROW))
            if op < t.COPY:
                counters.worked(self.program.places[number].about, lanes, self.op.width)
            elif op in (t.READ, t.WRITE):
                view = self.op.views[self.tables.accesses[row * t.ACCESS + t.VIEW]]
                if view.buffer:
                    counters.touched(lanes * self.views.tensors[view.array].precision.bytes, op == t.WRITE)
            if op <= t.COPY or op in (t.READ, t.COMMIT):
                made[code[number * t.INSTRUCTION + t.RESULT] >> 1] = lanes
        registers = {value: each.register for value, each in self.program.made.items()}
        finals = {carry.final for loop in self.program.counters for carry in loop.carries}
        for send in self.op.sends:
            words = sum(made.get(registers.get(value, -1), 0) for value in send.values if value not in finals)
            counters.sent[send.network, Pin(send.unit, send.port)] += 4 * words

    def _sent(self, network: str, pin: Pin) -> Send | None:
        return self._senders[network, pin][0] if (network, pin) in self._senders else None

    def _configure(self) -> None:
        scalars, limit = self.machine.state.scalars, int(self.tables.state[t.LIMIT])
        for name, value in self.op.fixed.items():
            if scalars.get(name) != value:
                raise BadInput(f"this design is sized for {name} = {value}: compile it again for another", field=name)
        for register, operand in self.program.presets.items():
            if not isinstance(operand, Immediate) and operand.name not in scalars:
                raise CheckFailed(f"a cell reads an argument '{operand.name}' that nothing sets")
            number = operand.value if isinstance(operand, Immediate) else scalars[operand.name]
            if isinstance(number, float) or (not isinstance(operand, Immediate) and operand.kind == "float"):
                self.registers.reals[register] = number
            elif -limit - 1 <= number <= limit:
                self.registers.ints[register] = number
            else:
                self.registers.faults[register] = arithmetic.TOO_WIDE

    def _import(self) -> None:
        """Takes the other stages' values as they stand."""
        for register, number in self.program.imports.items():
            other = _stage(next(op for send, op in self._senders.values() if number in send.values), self.machine)
            if number not in other.program.made:
                raise CheckFailed(f"deadlock: nothing makes value {number}, which a cell waits for")
            for own, theirs in zip(self.registers[:2], other.registers[:2], strict=True):
                own[register] = theirs[other.program.made[number].register]
            fault = int(other.registers.faults[other.program.made[number].register])
            if fault and fault % t.FAULTS != arithmetic.TOO_WIDE:
                raise other.error(fault)
            self.registers.faults[register] = fault % t.FAULTS

    def run(self, counters: dict[str, int]) -> int:
        """Evaluates the cells, and gives the cycles that the clock advanced."""
        state, notes = self.tables.state, self.machine.state.notes
        self._import()
        for row, loop in enumerate(self.program.counters):
            if isinstance(loop, Count) and loop.share:
                self.tables.loops[row * t.LOOP + t.CHUNK] = loop.share.chunk.at(counters)
        start = state[t.CLOCK] = ceil(self.machine.clock.now - 1e-6)
        fault = run_datapath(self.tables, self.registers, FROM_ORIGIN)
        notes[HAZARDS] = notes.get(HAZARDS, 0) + int(state[t.HAZARDS])
        state[t.HAZARDS], state[t.RUNS] = 0, state[t.RUNS] + 1
        for output, register in self.program.outputs:
            fault = fault or int(self.registers.faults[register])
            file = self.registers.reals if output.kind == "float" else self.registers.ints
            self.machine.state.scalars[output.name] = file[register].item()
        if fault:
            raise self.error(fault)
        self.views.round_stores()
        return int(state[t.CLOCK]) - start

    def transfers(self) -> list[tuple[Bandwidth, float]]:
        """The bursts that the cells' own address generators moved in the last run."""
        sizes: Counter[tuple[str, bool]] = Counter()
        accesses, code = self.tables.accesses, self.program.code
        for at in range(0, len(code), t.INSTRUCTION) if len(self.views.buffers) < len(self.op.views) else ():
            if code[at + t.OP] in (t.READ, t.WRITE):
                row = code[at + t.ROW] * t.ACCESS
                tier = self.views.tensors[self.op.views[accesses[row + t.VIEW]].array].tier
                if dram := self.views.target.drams.get(tier):
                    sizes[tier, code[at + t.OP] == t.WRITE] += int(accesses[row + t.BURSTS]) * dram.burst_bytes
                accesses[row + t.BURSTS] = 0
        return [self.machine.dram(tier, size, writes) for (tier, writes), size in sizes.items()]

    def error(self, fault: int) -> MeshloomError:
        instruction, reason = divmod(fault, t.FAULTS)
        span, about = self.program.places[instruction - 1]
        if hazards := self.machine.state.notes.get(HAZARDS):
            return CheckFailed(f"{span}: the run went wrong after {hazards} stale reads", hazards=hazards)
        if reason == t.OUTSIDE_BUFFER:
            return CheckFailed(f"{span}: an access to {about} runs outside its buffer")
        if reason == t.OUT_OF_STEPS:
            return out_of_steps(MAX_STEPS, span)
        has_wider = self.op.width < 64 and Precision.Int64 in self.machine.target.precisions
        wider = "; arguments that need more must be given when it is compiled" if has_wider else ""
        messages = {
            arithmetic.TOO_WIDE: f"an integer here does not fit the design's {self.op.width} bits{wider}",
            arithmetic.ZERO_DIVISOR: "division by zero",
            arithmetic.NO_VALUE: f"'{about}' has no value for these operands",
            arithmetic.OUTSIDE_ARRAY: f"an index is out of range for {about}",
            t.REFUSED: about,
            t.NEVER_ENDS: NOT_ENDED,
            t.TOO_WIDE_TO_STORE: f"{self.tables.state[t.DETAIL]} does not fit an element of {about}",
        }
        return BadInput(messages[reason], span)
