"""One phase in motion: its wires, memories and channels, and the stages that run on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from math import prod
from typing import Any, TypeVar

from meshloom.design import events
from meshloom.design.access import Pin
from meshloom.design.blocks import Move, Product, StreamCells
from meshloom.design.design import Design, Phase
from meshloom.design.program import Loop, Op, Signal, Wait, When, as_unknowns
from meshloom.design.wiring import Driver, Wiring
from meshloom.errors import CheckFailed, exhausted
from meshloom.ir.formats import Array
from meshloom.ir.layout import dense
from meshloom.sim.counters import EventCounters
from meshloom.sim.engine import Bandwidth, Clock, Coroutine, Process, Tally
from meshloom.sim.memory import BufferState, TensorWindow
from meshloom.target.rdu import Rdu

T = TypeVar("T")

MAX_STEPS = 10**8
"""The most that a phase's stages may run together: some minutes' work. A step is one operation, or one of a move's
or a product's accesses."""

_HANDLERS = {
    "Move": ("moves", "run_move"),
    "Product": ("products", "run_product"),
    "Compute": ("cells", "run_compute"),
}


@dataclass
class State:
    """What outlives a phase. `tensors` are flat; `scalars` holds the arguments, and what the design returns."""

    tensors: dict[str, Array]
    scalars: dict[str, int | float]
    dram_bytes: int = 0
    notes: dict[str, Any] = field(default_factory=dict)


class Machine:
    """An operation is run by `handler(op, machine, process) -> Coroutine`: those of `_HANDLERS` by name, and a
    family's own by `sim.<family>.run_op`."""

    def __init__(self, design: Design, phase: Phase, state: State, clock: Clock) -> None:
        self.design, self.phase, self.state, self.clock = design, phase, state, clock
        self.target = design.target
        self.wiring = Wiring(phase, design.target.graph)
        self.buffers = {buffer.name: buffer for buffer in phase.buffers}
        self.processes = [Process(clock, index, stage) for index, stage in enumerate(phase.stages)]
        tensors = design.tensors_by_name
        layouts = {name: dense(name, tensor.shape) for name, tensor in tensors.items()} | phase.windows
        self.memories: dict[str, BufferState | TensorWindow] = {
            **{name: BufferState(buffer) for name, buffer in self.buffers.items() if name not in tensors},
            **{name: TensorWindow(tensors[at.tensor], state.tensors[at.tensor], at) for name, at in layouts.items()},
        }
        self._tokens = [{reader: Tally([each.writer]) for reader in each.readers} for each in phase.channels]
        self._credits = [Tally(channel.readers, channel.credits) for channel in phase.channels]
        self._handover = self.target.timing.handover_cycles if isinstance(self.target, Rdu) else 0
        self._shared: dict[object, Any] = {}
        self.has_preloads = False
        """Whether earlier calls have run, and left the buffers what their preloaded moves would bring."""
        self.contended: set[int] = set()
        """The memory units at whose banks moves take turns to write."""
        self.events = EventCounters(phase, state.notes)

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """The phase's one object for `key`, such as a handler's plan for an operation or a family's links."""
        if key not in self._shared:
            self._shared[key] = make()
        found: T = self._shared[key]
        return found

    def dram(self, tier: str, size: int, write: bool) -> tuple[Bandwidth, float]:
        """Counts `size` bytes of an RDU's traffic, and gives the transfer that `Process.work` takes for them."""
        target = self.target
        assert isinstance(target, Rdu)
        self.state.dram_bytes += size
        self.events.counts[events.dram_bytes(tier)] += size
        return self.shared(tier, lambda: Bandwidth(self.clock, 1.0)), size / target.bytes_per_cycle(tier, write)

    def driver(self, pin: Pin, network: str = "vector") -> Driver:
        """The output that the routes connect to an input."""
        if driver := self.wiring.drivers[network].get(pin):
            return driver
        raise self.starved(pin, "no route reaches it")

    def arrival(self, pin: Pin, leaves_at: Mapping[Pin, int], what: str) -> int:
        """When a vector reaches an input, given when each output of this move or product sends it."""
        driver = self.driver(pin)
        if driver.pin not in leaves_at:
            raise self.starved(pin, f"its route brings nothing from this {what}")
        return leaves_at[driver.pin] + driver.hops

    def hops(self) -> dict[tuple[int, int], int]:
        """From each unit to each that it sends vectors to."""
        return {(driver.pin.unit, pin.unit): driver.hops for pin, driver in self.wiring.drivers["vector"].items()}

    def starved(self, pin: Pin, why: str) -> CheckFailed:
        return CheckFailed(f"deadlock: {self.phase.units[pin.unit].name} waits on input {pin.port}, but {why}")

    def run(self) -> float:
        """Runs every stage to its end, and gives the time when the last result has landed."""
        if (steps := sum(_steps(stage.program, {}) for stage in self.phase.stages)) > MAX_STEPS:
            raise exhausted(f"simulating {self.phase.name} in blocks this small", "simulated steps", steps, MAX_STEPS)
        for process in self.processes:
            process.start(self._run(process.stage.program, process))
        self.clock.run()
        if stuck := [process for process in self.processes if process.finished is None]:
            raise self._deadlock(stuck[0])
        self.events.finish()
        if isinstance(self.target, Rdu):
            self.events.counts[events.CONFIGURED] += len(self.phase.units)
        return max((max(process.finished or 0, process.settled) for process in self.processes), default=self.clock.now)

    def _run(self, program: tuple[Op, ...], process: Process) -> Coroutine:
        for op in program:
            if isinstance(op, Loop):
                known = process.counters | as_unknowns(self.state.scalars) if op.guards else {}
                for iteration in op.iterations(known):
                    process.counters[op.counter] = iteration
                    yield from self._run(op.body, process)
            elif isinstance(op, When):
                if op.range.holds(process.counters):
                    yield from self._run(op.body, process)
            elif isinstance(op, Wait):
                yield from self.wait(op, process)
            elif isinstance(op, Signal):
                self.signal(op, process)
            else:
                if isinstance(op, Move) and op.through:
                    self._count_cells(op, op.through)
                yield from _handler(type(op).__name__, self.target.family)(op, self, process)

    def _count_cells(self, op: Move, cells: StreamCells) -> None:
        elements = max(prod(access.sent.extent) for access in op.reads or op.writes)
        for cell in cells.cells:
            self.events.worked(cell.op, elements, cells.width)
        for send in cells.sends:
            self.events.sent["vector", Pin(send.unit, send.port)] += 4 * elements

    def wait(self, op: Wait, process: Process) -> Coroutine:
        tally = self._tokens[op.channel][process.index] if op.side == "token" else self._credits[op.channel]
        return tally.take(process, op.count, f"a {op.side} of {self.phase.channels[op.channel].name}")

    def signal(self, op: Signal, process: Process, latency: float | None = None) -> None:
        """Sends a signal over its net, which takes a cycle a hop unless the family gives its own `latency`."""
        process.given[op.channel, op.side] += op.count
        channel, forward = self.phase.channels[op.channel], op.side == "token"
        net = channel.token if forward else channel.credit
        hops = 0 if net is None else self.wiring.hops[net]
        if hops is None:
            return
        if latency is None:
            latency = hops + self._handover * forward
        arrival = max(self.clock.now, process.settled) + latency
        for tally in self._tokens[op.channel].values() if forward else [self._credits[op.channel]]:
            self.clock.at(arrival, partial(tally.give, process.index, op.count))

    def _deadlock(self, process: Process) -> CheckFailed:
        """Follows who waits for whom, to a cycle or to a stage that has ended."""
        path: list[Process] = []
        while process not in path and process.finished is None:
            path.append(process)
            if not process.waits_for[1]:
                break
            process = self.processes[process.waits_for[1][0]]
        cycle = path[path.index(process) :] if process in path and process.waits_for[1] else path
        waits = [f"{each.stage.name} waits for {each.waits_for[0]}" for each in cycle]
        ending = f"back to {process.stage.name}" if process.finished is None else f"{process.stage.name} has ended"
        return CheckFailed(f"deadlock: {' -> '.join([*waits, ending])}", waits=waits)


def _steps(program: tuple[Op, ...], counts: dict[str, int]) -> int:
    total = 0
    for op in program:
        if isinstance(op, Loop):
            total += _steps(op.body, counts | {op.counter: op.count})
        elif isinstance(op, When):
            iterations = range(counts[op.range.counter])[max(0, op.range.start) : max(0, op.range.stop)]
            total += _steps(op.body, counts | {op.range.counter: len(iterations)})
        else:
            total += prod(counts.values()) * (len(op.reads) + len(op.writes) if isinstance(op, Move | Product) else 1)
    return total


Handler = Callable[[Any, Machine, Process], Coroutine]
RunArguments = Mapping[str, Array | int | float]


@cache
def _handler(op: str, family: str) -> Handler:
    module, name = _HANDLERS.get(op, (family, "run_op"))
    handler: Handler = getattr(import_module(f"meshloom.sim.{module}"), name)
    return handler
