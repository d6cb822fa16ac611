"""Who makes each value of a phase, and which value each input gets along the routes."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from meshloom.design.access import Pin
from meshloom.design.cells import (
    Carry,
    Cell,
    Compute,
    Count,
    Fold,
    Input,
    Local,
    Operand,
    Read,
    Repeat,
    Require,
    Send,
    Step,
    Write,
)
from meshloom.design.design import Buffer, Phase
from meshloom.design.program import Signal, Wait
from meshloom.design.wiring import Wiring
from meshloom.target.rdu import Rdu
from meshloom.verify.findings import Refuted, require
from meshloom.verify.iteration_domain import Leaf, accesses
from meshloom.verify.slots import Slots

MAX_DEPTH = 40
NO_UNIT = -1

Scope = tuple[Count | Repeat, ...]
"""The loops around a step, outermost first."""


class Made(NamedTuple):
    """A value comes from `maker`, in each trip of `scope`. A carry's final is made outside its loop."""

    id: int
    stage: int
    maker: Cell | Fold | Read | Carry
    scope: Scope

    @property
    def is_final(self) -> bool:
        return isinstance(self.maker, Carry) and self.id == self.maker.final


class Arrival(NamedTuple):
    """A value reaches its reader `cycles` after it leaves its unit. `network` is empty if it stays on that unit."""

    value: Made
    network: str
    cycles: int


class Runner(NamedTuple):
    """Stage number `stage`, whose `leaf` runs `compute`."""

    stage: int
    name: str
    leaf: Leaf
    compute: Compute


def scoped_steps(body: tuple[Step, ...], scope: Scope = ()) -> Iterator[tuple[Step, Scope]]:
    """Every step in the order of the text, with the loops around it."""
    require(len(scope) <= MAX_DEPTH, f"cells nest more than {MAX_DEPTH} loops deep")
    for step in body:
        yield step, scope
        if isinstance(step, Count | Repeat):
            yield from scoped_steps(step.body, (*scope, step))


def operands(step: Step) -> list[Operand]:
    """What a step reads as it starts."""
    match step:
        case Cell() | Fold():
            return list(step.args)
        case Require():
            return [step.condition]
        case Read():
            return [operand for axis in step.index for operand, _ in axis.terms]
        case Write():
            return [*(operand for axis in step.index for operand, _ in axis.terms), step.guard, step.value]
        case Count():
            return [step.guard, *(operand for bound in (step.start, step.stop) for operand, _ in bound.terms)]
    return [step.first]


def reader(step: Step) -> int:
    """The unit that takes a step's operands. A loop with no sequencer has none, and reads only what is everywhere."""
    if isinstance(step, Count | Repeat):
        return step.sequencer.unit if step.sequencer else NO_UNIT
    return step.unit


def same_scope(a: Scope, b: Scope) -> bool:
    return len(a) == len(b) and (not a or a[-1] is b[-1])


class WireReader:
    def __init__(self, phase: Phase, slots: Slots, target: Rdu) -> None:
        self.phase, self.slots, self.target = phase, slots, target
        self.wiring = Wiring(phase, target.graph)
        self.runners = [
            Runner(stage, phase.stages[stage].name, leaf, leaf.op)
            for stage, program in enumerate(slots.programs)
            for leaf in program
            if isinstance(leaf.op, Compute)
        ]
        require(len({each.stage for each in self.runners}) == len(self.runners), "a stage has two nests of cells")
        self.buffers_on = defaultdict[int, list[Buffer]](list)
        for buffer in phase.buffers:
            for unit in buffer.units:
                self.buffers_on[unit].append(buffer)
        self.chains = {buffer.units[-1]: buffer.units for buffer in phase.buffers}
        self.partners = {unit: partner for each in self.runners for unit, partner in each.compute.pairs}
        self.made: dict[int, Made] = {}
        self.sends: dict[tuple[str, Pin], Send] = {}
        self._arrivals: dict[tuple[Input, int], Arrival] = {}
        for runner in self.runners:
            self._note_values(runner)
        for runner in self.runners:
            for send in runner.compute.sends:
                self._note_send(runner, send)

    def arrival(self, operand: Local | Input, unit: int) -> Arrival:
        if isinstance(operand, Local):
            value = self.made.get(operand.id)
            if value is None or value.maker.unit != unit:
                raise Refuted(f"{self.name(unit)} reads value {operand.id}, which it does not make")
            return Arrival(value, "", 0)
        if (operand, unit) not in self._arrivals:
            self._arrivals[operand, unit] = self._routed(operand, unit)
        return self._arrivals[operand, unit]

    def name(self, unit: int) -> str:
        require(0 <= unit < len(self.phase.units), f"cells are on unit {unit}, which does not exist")
        return f"unit '{self.phase.units[unit].name}'"

    def follows(self, later: Runner, earlier: Runner) -> bool:
        """Whether one stage's cells wait for a token that the other gives only after its last run."""
        for number, channel in enumerate(self.phase.channels):
            if channel.writer == earlier.stage and later.stage in channel.readers:
                waits = self.slots.ends[later.stage][number, False].waits
                signals = self.slots.ends[earlier.stage][number, True].signals
                waited = any(not wait.domain and wait.order < later.leaf.order for wait in waits)
                if waited and all(not each.domain and each.order > earlier.leaf.order for each in signals):
                    return True
        return False

    @cached_property
    def other_pins(self) -> set[tuple[str, Pin, bool]]:
        """The ports that moves and channels use, and whether each is an output."""
        pins = set()
        for program in self.slots.programs:
            for op, _, _ in program:
                pins |= {("vector", access.pin, not writing) for access, writing in accesses(op)}
                if isinstance(op, Wait | Signal):
                    channel = self.phase.channels[op.channel]
                    if (number := channel.token if op.side == "token" else channel.credit) is not None:
                        net = self.phase.nets[number]
                        pins |= {(net.network, pin, True) for pin in (net.leaves if net.join else [net.root])}
        return pins

    def _routed(self, operand: Input, unit: int) -> Arrival:
        driver = self.wiring.drivers.get(operand.network, {}).get(Pin(unit, operand.port))
        send = self.sends.get((operand.network, driver.pin)) if driver else None
        if driver is None or send is None or not 0 <= operand.word < len(send.values):
            raise Refuted(
                f"no value reaches word {operand.word} of {operand.network} input {operand.port} of {self.name(unit)}"
            )
        value = self.made[send.values[operand.word]]
        queued = sum(same_scope(self.made[earlier].scope, value.scope) for earlier in send.values[: operand.word])
        hops = self.wiring.to_cells(
            operand.network, Pin(unit, operand.port), self.chains.get(unit, (unit,)), self.partners
        )
        if hops is None:
            raise Refuted(
                f"value {value.id} reaches {self.name(unit)}, but not all the units of its buffer or its pair"
            )
        return Arrival(value, operand.network, hops + queued)

    def _note_values(self, runner: Runner) -> None:
        for step, scope in scoped_steps(runner.compute.body):
            if isinstance(step, Cell | Fold | Read):
                self._note(Made(step.id, runner.stage, step, scope))
            elif isinstance(step, Count | Repeat):
                for carry in step.carries:
                    self._note(Made(carry.id, runner.stage, carry, (*scope, step)))
                    self._note(Made(carry.final, runner.stage, carry, scope))

    def _note(self, value: Made) -> None:
        require(self.made.setdefault(value.id, value) is value, f"two values have the number {value.id}")

    def _note_send(self, runner: Runner, send: Send) -> None:
        name, pin = self.name(send.unit), Pin(send.unit, send.port)
        free = (send.network, pin) not in self.sends and (send.network, pin, True) not in self.other_pins
        require(free, f"{send.network} output {send.port} of {name} has two uses")
        self.sends[send.network, pin] = send
        for number in send.values:
            value = self.made.get(number)
            own = value and value.maker.unit == send.unit and value.stage == runner.stage
            require(own, f"{name} sends value {number}, which it does not make")
