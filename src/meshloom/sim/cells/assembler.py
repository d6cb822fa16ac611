"""Turns a placed `Compute` into instructions. An operand is whatever the routes bring to its input, when they do."""

from collections.abc import Callable
from typing import NamedTuple

from meshloom.design import cells
from meshloom.design.access import Pin
from meshloom.design.cells import Carry, Cell, Compute, Count, Fold, Operand, Position, Read, Repeat, Step, Write
from meshloom.errors import CheckFailed, Span
from meshloom.ir.limits import MAX_STEPS
from meshloom.ir.signatures import SIGNATURES
from meshloom.sim.cells.datapath import tables as t
from meshloom.sim.cells.datapath.arithmetic import CellOp
from meshloom.sim.machine import Machine
from meshloom.target.rdu import Rdu

_LARGEST = 2**63 - 1
_NOTHING = 0
"""The operand of an instruction that has no use for it: a register that holds 0."""


class RegisterValue(NamedTuple):
    """A value in `register`. Its own unit can read it from `ready` on, and it leaves at `leaves`."""

    register: int
    lanes: int
    unit: int
    ready: int
    leaves: int
    loop: int = -1

    @property
    def operand(self) -> int:
        return 2 * self.register + (self.lanes > 1)


class FaultPlace(NamedTuple):
    """What a fault's message needs of an instruction."""

    span: Span
    about: str


class Assembler:
    """`presets` are the registers that the host fills, and `imports` those that other stages do, by value number.
    `sent` finds the `Send` on an output of any stage, and `latency` an access's."""

    def __init__(
        self,
        op: Compute,
        machine: Machine,
        sent: Callable[[str, Pin], cells.Send | None],
        latency: Callable[[Read | Write], int],
    ) -> None:
        assert isinstance(machine.target, Rdu)
        self.op, self.machine, self.target, self._sent, self._latency = op, machine, machine.target, sent, latency
        self.code: list[int] = []
        self.linears: list[int] = []
        self.terms: list[int] = []
        self.loops: list[int] = []
        self.accesses: list[int] = []
        self.places: list[FaultPlace] = []
        self.counters: list[Count | Repeat] = []
        self.made: dict[int, RegisterValue] = {}
        self.presets: dict[int, cells.Immediate | cells.Argument] = {}
        self.imports: dict[int, int] = {}
        self.registers, self.latency = 1, 1
        self._own = {value for send in op.sends for value in send.values}
        self._chains = {buffer.units[-1]: buffer.units for buffer in machine.phase.buffers}
        self._partners = dict(op.pairs)
        self._indexes: dict[int, RegisterValue] = {}
        self._lanes, self._loop = 1, -1
        self._block(op.body)
        self.outputs = [(each, self._operand(each.value, each.unit, None).register) for each in op.outputs]
        self._emit(t.STOP, FaultPlace(Span(), ""))

    def _fresh(self, lanes: int) -> int:
        self.registers += lanes
        return self.registers - lanes

    def _emit(
        self, op: int, place: FaultPlace, lanes: int = 1, result: int = 0, *args: int, row: int = 0, time: int = 0
    ) -> None:
        self.code += [op, lanes, 2 * result, *args, *[_NOTHING] * (3 - len(args)), row, time]
        self.places.append(place)

    def _arriving(self, operand: Operand, unit: int) -> RegisterValue:
        """The operand, with the time at which it is on `unit` as `ready`."""
        name = self.machine.phase.units[unit].name if unit >= 0 else "a counter"
        if isinstance(operand, cells.Immediate | cells.Argument):
            self.presets[register := self._fresh(1)] = operand
            return RegisterValue(register, 1, unit, 0, 0)
        if isinstance(operand, cells.Index):
            if operand.loop not in self._indexes:
                raise CheckFailed(f"{name} reads the index of a loop that it is not in")
            return self._indexes[operand.loop]
        if isinstance(operand, cells.Local):
            if operand.id not in self.made or self.made[operand.id].unit != unit:
                raise CheckFailed(f"{name} reads value {operand.id}, which it has not made")
            return self.made[operand.id]
        pin = Pin(unit, operand.port)
        driver = self.machine.driver(pin, operand.network)
        send = self._sent(operand.network, driver.pin)
        if send is None or not 0 <= operand.word < len(send.values):
            raise self.machine.starved(pin, "its route brings no such value")
        number = send.values[operand.word]
        if number not in self._own:
            self.imports[register := self._fresh(1)] = number
            return RegisterValue(register, 1, unit, 0, 0)
        made = self.made.get(number)
        if made is None or made.unit != send.unit:
            raise self.machine.starved(pin, "what its route brings is not made by then")
        hops = self.machine.wiring.to_cells(operand.network, pin, self._chains.get(unit, (unit,)), self._partners)
        if hops is None:
            raise self.machine.starved(pin, "its route misses a unit of the buffer or of a pair")
        queued = sum(each in self.made and self.made[each].loop == made.loop for each in send.values[: operand.word])
        return made._replace(ready=made.leaves + hops + queued, lanes=made.lanes if operand.network == "vector" else 1)

    def _operand(self, operand: Operand, unit: int, due: int | None) -> RegisterValue:
        made = self._arriving(operand, unit)
        if due is not None and made.ready > due:
            name = self.machine.phase.units[unit].name
            raise CheckFailed(f"{name} reads an operand at cycle {due} of its trip, and it arrives at {made.ready}")
        if 1 < made.lanes < self._lanes:
            raise CheckFailed(f"a vector of {made.lanes} lanes reaches a cell that has {self._lanes}")
        return made

    def _linear(self, linear: Position, unit: int, due: int) -> None:
        first, const, terms = len(self.terms) // t.TERM, linear.const, list(linear.terms)
        if abs(const) > _LARGEST:
            const, terms = 0, [*terms, (cells.Immediate(const), 1)]
        for operand, coefficient in terms:
            # Each term has an equal part of the room, so the sum cannot wrap.
            largest = (_LARGEST - abs(const)) // max(1, abs(coefficient) * len(terms))
            self.terms += [self._operand(operand, unit, due).operand, _held(coefficient), largest]
        self.linears += [const, first, len(self.terms) // t.TERM]

    def _block(self, body: tuple[Step, ...]) -> None:
        for step in body:
            if isinstance(step, Count | Repeat):
                self._nest(step)
            elif isinstance(step, Read | Write):
                self._access(step)
            else:
                self._stage(step)

    def _stage(self, step: Cell | Fold | cells.Require) -> None:
        start, active = step.time - step.stage, int(self._lanes == 1)
        leaves = start + self.target.pcu.stages
        self.latency = max(self.latency, leaves)
        operands = (step.condition,) if isinstance(step, cells.Require) else step.args
        args = [
            self._operand(each, step.unit, start if isinstance(each, cells.Input) else step.time) for each in operands
        ]
        if isinstance(step, cells.Require):
            self._emit(t.REQUIRE, FaultPlace(step.span, step.message), active, 0, args[0].operand)
            return
        takes = {"copy": 1, "pick": 2}.get(step.op) or (len(SIGNATURES[step.op].takes) if step.op in SIGNATURES else -1)
        if len(args) != takes - (isinstance(step, Fold) and step.op != "pick"):
            raise CheckFailed(f"a cell has {len(args)} operands for '{step.op}'")
        stages, place = self.target.latency(step.op) if step.op in SIGNATURES else 1, FaultPlace(step.span, step.op)
        if isinstance(step, Fold):
            register, lanes = self._fold(step, args, place), 1
            stages *= (step.lanes - 1).bit_length()
        else:
            lanes = self._lanes if self._lanes > 1 else min((arg.lanes for arg in args if arg.lanes > 1), default=1)
            if lanes > self.target.pcu.lanes * (1 + (step.unit in self._partners)):
                raise CheckFailed(f"{self.machine.phase.units[step.unit].name} has no partner for its {lanes} lanes")
            register = self._fresh(lanes)
            self._emit(_opcode(step.op), place, lanes * active, register, *(arg.operand for arg in args))
        self.made[step.id] = RegisterValue(register, lanes, step.unit, step.time + stages, leaves, self._loop)

    def _fold(self, fold: Fold, args: list[RegisterValue], place: FaultPlace) -> int:
        """The tree pairs each lane of the lower half with one of the upper."""
        most = self.target.pcu.lanes * (1 + (fold.unit not in self._partners))
        if not 1 <= fold.lanes <= most or any(1 < arg.lanes < fold.lanes for arg in args):
            raise CheckFailed(f"a fold of {fold.lanes} lanes gets fewer")
        register, left = self._fresh(fold.lanes), fold.lanes
        self._emit(t.PICK if fold.op == "pick" else t.COPY, place, left, register, *(arg.operand for arg in args))
        while left > 1 and fold.op != "pick":
            upper = (left + 1) // 2
            self._emit(_opcode(fold.op), place, left - upper, register, 2 * register + 1, 2 * (register + upper) + 1)
            left = upper
        return register

    def _access(self, step: Read | Write) -> None:
        latency, row, active = self._latency(step), len(self.accesses) // t.ACCESS, int(self._lanes == 1)
        self.accesses += [step.view, len(self.linears) // t.LINEAR, latency, -1, 0]
        for linear in step.index:
            self._linear(linear, step.unit, step.time)
        place, done = FaultPlace(step.span, self.op.views[step.view].array), step.time + latency
        self.latency = max(self.latency, done)
        if isinstance(step, Write):
            args = (self._operand(each, step.unit, step.time).operand for each in (step.value, step.guard))
            self._emit(t.WRITE, place, active, 0, *args, row=row, time=step.time)
        else:
            self.made[step.id] = RegisterValue(self._fresh(self._lanes), self._lanes, step.unit, done, done, self._loop)
            padding = (step.fill, cells.Immediate(1)) if step.fill else ()
            args = (self._operand(each, step.unit, None).operand for each in padding)
            self._emit(t.READ, place, active, self.made[step.id].register, *args, row=row, time=step.time)

    def _nest(self, loop: Count | Repeat) -> None:
        width, step, share = (loop.lanes, loop.step, loop.share) if isinstance(loop, Count) else (1, 1, None)
        sequencer, dealt = loop.sequencer, share is None or (share.size > 0 and share.every >= 0)
        if not (
            1 <= width <= 2 * self.target.pcu.lanes and min(width, self._lanes) == 1 and loop.ii > 0 and step and dealt
        ):
            raise CheckFailed(f"the counter of the loop at {loop.span} cannot be set as the design asks")
        row, place, outside = len(self.counters), FaultPlace(loop.span, ""), (self._lanes, self._loop)
        self.counters.append(loop)
        self.loops += [0] * t.LOOP
        unit = sequencer.unit if sequencer else -1
        control = self.machine.wiring.hops[sequencer.net] if sequencer and sequencer.net is not None else 0
        if control is None:
            raise CheckFailed("deadlock: the sequencer's route does not reach all the units that follow it")
        due, bounds = max(0, loop.time - control), len(self.linears) // t.LINEAR
        for linear in (loop.start, loop.stop) if isinstance(loop, Count) else ():
            self._linear(linear, unit, due)
        guard = self._operand(loop.guard if isinstance(loop, Count) else loop.first, unit, due)
        self._lanes, self._loop = max(width, self._lanes), loop.loop
        lags = [self._lag(carry, loop) for carry in loop.carries]
        chains = [self._start(carry, lag, outside[1] < 0) for carry, lag in zip(loop.carries, lags, strict=True)]

        index = self._indexes[loop.loop] = RegisterValue(self._fresh(width), width, -1, 0, 0)
        self._emit(t.ENTER if isinstance(loop, Count) else t.BEGIN, place, 1, index.register, guard.operand, row=row)
        body, stale = len(self.places), sum(lag > 1 for lag in lags)
        self._block(loop.body)
        again = self._arriving(loop.again, unit) if isinstance(loop, Repeat) else guard
        stale += isinstance(loop, Repeat) and again.ready > 0 and again.ready + control >= loop.time + loop.ii
        finals = {
            carry.final: self._commit(carry, chain, outside[1])
            for carry, chain in zip(loop.carries, chains, strict=True)
        }
        self._emit(t.NEXT if isinstance(loop, Count) else t.AGAIN, place, 1, index.register, again.operand, row=row)

        settings = [bounds, _held(step), width, max(loop.ii, self._busiest_port(loop)), stale, body, len(self.places)]
        settings += [0, min(share.size, MAX_STEPS), share.every] if share else []
        self.loops[row * t.LOOP : row * t.LOOP + len(settings)] = settings
        self.made |= finals
        self._lanes, self._loop = outside
        del self._indexes[loop.loop]

    def _busiest_port(self, loop: Count | Repeat) -> int:
        """A port sends a word a cycle, and holds the loop up if a trip has more. It does not send again what it sent
        in the trip before."""
        loads, most = {step.id: step for step in loop.body if isinstance(step, Read)}, 1
        for send in self.op.sends:
            own = [each for each in send.values if each in self.made and self.made[each].loop == self._loop]
            sent = [loads[each] for each in own if each in loads]
            earlier = {_element(each, loop, -1) for each in sent} if isinstance(loop, Count) else set()
            most = max(most, len(own) - sum(_element(each, loop, 0) in earlier for each in sent))
        return most

    def _lag(self, carry: Carry, loop: Count | Repeat) -> int:
        """How many trips old the value is that a trip finds in the register."""
        wanted = carry.next.id if isinstance(carry.next, cells.Local) else None
        cell = next((step for step in loop.body if isinstance(step, Cell | Fold) and step.id == wanted), None)
        if cell is None:
            raise CheckFailed(f"the next value of {carry.variable} is not made by a cell of its own loop and unit")
        back = cell.time - cell.stage + self.target.pcu.stages + 1 - carry.time
        if carry.accumulates and cell.op in cells.ACCUMULATING and cells.Local(carry.id) in cell.args:
            back = self.target.latency(cell.op)
        return min(max(1, -(-back // loop.ii)), 64)

    def _start(self, carry: Carry, lag: int, persists: bool) -> list[int]:
        """The registers that a value passes through on its way round, the newest first."""
        init, chain = self._operand(carry.init, carry.unit, carry.time), [self._fresh(self._lanes) for _ in range(lag)]
        for register in chain:
            self._emit(t.START if persists else t.COPY, FaultPlace(carry.span, ""), self._lanes, register, init.operand)
        self.made[carry.id] = RegisterValue(chain[-1], self._lanes, carry.unit, carry.time, carry.time, self._loop)
        return chain

    def _commit(self, carry: Carry, chain: list[int], outer: int) -> RegisterValue:
        update = self._operand(carry.next, carry.unit, None)
        active = int(self._lanes == 1)
        place = FaultPlace(carry.span, "")
        for older, newer in zip(chain[:0:-1], chain[-2::-1], strict=False):
            self._emit(t.COPY, place, active, older, 2 * newer + (not active))
        may_mend = carry.role == "partial" and carry.kind == "int"
        self._emit(t.COPY if may_mend else t.COMMIT, place, active, chain[0], update.operand)
        return RegisterValue(chain[0], self._lanes, carry.unit, update.leaves, update.leaves, outer)


def _element(load: Read, loop: Count | Repeat, trips: int) -> object:
    """What a load reads, so many trips on. One whose address comes from data is like no other."""
    if not isinstance(loop, Count) or any(not isinstance(x, cells.Index) for axis in load.index for x in axis.unknowns):
        return load.id, trips
    index, step = cells.Index(loop.loop), trips * loop.step * loop.lanes
    return load.view, tuple(axis.shifted(step * axis.coefficient(index)) for axis in load.index)


def _held(number: int) -> int:
    """A step or a coefficient that is larger than any bound acts just like the largest."""
    return max(-_LARGEST, min(number, _LARGEST))


def _opcode(op: str) -> int:
    return t.COPY if op == "copy" else CellOp[op.upper().replace("FSELECT", "SELECT")]
