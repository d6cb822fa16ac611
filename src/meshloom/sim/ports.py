"""An RDU memory's end of a stream: what an access reaches, and how long its data takes to get in or out."""

from abc import abstractmethod
from collections.abc import Iterable
from itertools import pairwise
from math import prod
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from meshloom.design.access import Access
from meshloom.design.design import Buffer
from meshloom.errors import CheckFailed
from meshloom.ir.addresses import addresses
from meshloom.ir.formats import Array
from meshloom.sim.engine import Process
from meshloom.sim.formats import rounded
from meshloom.sim.homes import SharedHome
from meshloom.sim.machine import Machine
from meshloom.sim.memory import BufferState, Overlap, TensorWindow
from meshloom.target.rdu import Rdu

Reached = TypeVar("Reached")


class Port(Generic[Reached]):
    """An operation opens a port, which gives the place that the present counters address, and closes it when done."""

    latency: int
    moved: float = 0
    """The elements of all the places that it has opened."""
    repeats: float = 1
    """How often a product streams each of them."""

    def __init__(self, access: Access, writing: bool) -> None:
        self.access, self.writing = access, writing
        self._share = tuple(slice(start, start + n) for start, n in zip(access.offset, access.box.extent, strict=False))

    @abstractmethod
    def open(self, process: Process) -> Reached: ...

    @abstractmethod
    def close(self, place: Reached) -> None: ...

    @abstractmethod
    def read(self, place: Reached) -> Array:
        """A copy of the box."""

    @abstractmethod
    def _write(self, place: Reached, block: Array) -> None: ...

    def keep(self, place: Reached, block: Array) -> None:
        """Writes this port's share of an arriving block."""
        box, block = self.access.box, block[self._share]
        if block.shape != box.extent:
            raise CheckFailed(f"{box.memory} expects a block of {box.extent} and gets one of {block.shape}")
        self._write(place, block)


class Held(NamedTuple):
    """A slot that a stage is using, and its box there."""

    slot: int
    stage: str
    block: Array


class BufferPort(Port[Held]):
    def __init__(self, access: Access, machine: Machine, writing: bool, memory: BufferState) -> None:
        super().__init__(access, writing)
        self.memory, self.latency = memory, _buffer_latency(access, machine, writing, memory.buffer)
        self._elements = prod(access.box.extent)
        moves = any(origin.terms for origin in access.box.origin)
        self._part = None if moves else memory.part(access.box, {})

    def open(self, process: Process) -> Held:
        memory, box = self.memory, self.access.box
        slot = memory.slot(box, process.counters)
        memory.enter(slot, process.stage.name, self.writing)
        self.moved += self._elements
        part = memory.part(box, process.counters) if self._part is None else self._part
        return Held(slot, process.stage.name, part[slot, ...])

    def close(self, place: Held) -> None:
        self.memory.leave(place.slot, place.stage, self.writing)

    def read(self, place: Held) -> Array:
        return place.block.copy()

    def _write(self, place: Held, block: Array) -> None:
        place.block[...] = rounded(block, self.memory.precision)
        self.memory.writes[place.slot] += 1


class WindowPort(Port[Overlap]):
    """`dram` is None for a tensor on the chip. A burst there is what the banks serve in a cycle."""

    home: SharedHome | None = None

    def __init__(self, access: Access, machine: Machine, writing: bool, memory: TensorWindow) -> None:
        super().__init__(access, writing)
        target, unit = machine.target, machine.phase.units[access.pin.unit]
        assert isinstance(target, Rdu)
        self.memory, self.dram = memory, None
        if buffer := machine.buffers.get(memory.tensor.name):
            self.home = SharedHome(access, machine, writing, buffer) if access.units else None
            self.latency = self.home.latency if self.home else _buffer_latency(access, machine, writing, buffer)
            self._burst_words = target.bank_words(memory.precision)
        elif unit.kind == "ag":
            self.dram = dram = target.drams[memory.tensor.tier]
            self.latency = dram.write_latency if writing else dram.read_latency
            self._burst_words = target.burst_words(dram.tier, memory.precision)
        else:
            raise CheckFailed(f"{unit.name} cannot reach {memory.tensor.name}")

    def open(self, process: Process) -> Overlap:
        place = self.memory.inside(self.access.box, process.counters)
        self.moved += prod(place.extent)
        return place

    def close(self, place: Overlap) -> None:
        pass

    def read(self, place: Overlap) -> Array:
        return self.memory.read(self.access.box, place)

    def _write(self, place: Overlap, block: Array) -> None:
        self.memory.write(place, block)

    def bursts(self, place: Overlap) -> int:
        return self.memory.bursts(self.access.box, place, self._burst_words)


class GatherPort(WindowPort):
    """A window's box, read out of the slots of a line buffer."""

    def __init__(self, access: Access, machine: Machine, lines: BufferState, window: TensorWindow) -> None:
        assert isinstance(machine.target, Rdu) and access.gather
        Port.__init__(self, replace(access, box=access.gather.box), False)
        self.memory, self.dram, self._lines, self._gather, self._first = window, None, lines, access.gather, access.box
        self.latency = _buffer_latency(access, machine, False, lines.buffer)
        self._burst_words = machine.target.bank_words(lines.precision)
        self._held: list[int] = []
        self._stage, self._layout = "", window.layout
        if lines.buffer.shape[1] > 1:
            *others, (plane, *taps) = window.layout.axes
            plane = replace(plane, stride=access.gather.slots * lines.buffer.shape[2])
            self._layout = replace(window.layout, axes=(*others, (plane, *taps)))

    def open(self, process: Process) -> Overlap:
        lines, slot = self._lines, self._first.slot.at(process.counters)
        self._stage = process.stage.name
        self._held = [(slot + n) % lines.buffer.depth for n in range(self._gather.slots)]
        for each in self._held:
            lines.enter(each, self._stage, writing=False)
        self._start = self._gather.first.at(process.counters)
        return super().open(process)

    def close(self, place: Overlap) -> None:
        for each in self._held:
            self._lines.leave(each, self._stage, writing=False)

    def read(self, place: Overlap) -> Array:
        data = self._lines.data
        block, (planes, width) = np.zeros(self.access.box.extent, data.dtype), data.shape[2:]
        if all(place.extent):
            address, real = addresses(self._layout, place.ranges)
            address = np.where(real, address - self._start, 0)
            if address.min() < 0 or address.max() >= planes * width * len(self._held):
                raise CheckFailed(f"a gather runs outside the slots that it holds of {self._lines.buffer.name}")
            block[place.box] = np.where(
                real, np.concatenate([data[each, 0] for each in self._held], 1).take(address), 0
            )
        return block


AnyPort = BufferPort | WindowPort
Opened = list[tuple[AnyPort, Any]]


def opened(ports: Iterable[AnyPort], process: Process) -> Opened:
    """The ports that are active at the present counters, each with its place."""
    counters = process.counters
    return [(port, port.open(process)) for port in ports if not port.access.when or port.access.when.holds(counters)]


def port_of(access: Access, machine: Machine, writing: bool) -> AnyPort:
    port = _port(access, machine, writing)

    def count() -> None:
        size = port.moved * port.repeats * port.memory.precision.bytes
        if not (isinstance(port, WindowPort) and port.dram):
            machine.events.touched(size, writing)
        if not writing:
            machine.events.sent["vector", access.pin] += size

    machine.events.at_end.append(count)
    return port


def _port(access: Access, machine: Machine, writing: bool) -> AnyPort:
    memory = machine.memories[access.box.memory]
    if isinstance(memory, TensorWindow):
        return WindowPort(access, machine, writing, memory)
    if access.gather and isinstance(window := machine.memories[access.gather.box.memory], TensorWindow):
        return GatherPort(access, machine, memory, window)
    return BufferPort(access, machine, writing, memory)


def _buffer_latency(access: Access, machine: Machine, writing: bool, buffer: Buffer) -> int:
    assert isinstance(machine.target, Rdu)
    if access.pin.unit not in buffer.units:
        raise CheckFailed(f"{machine.phase.units[access.pin.unit].name} cannot reach {buffer.name}")
    return 1 if writing else machine.target.pmu.stages * len(buffer.units) + _chain_hops(machine, buffer.units)


def _chain_hops(machine: Machine, units: tuple[int, ...]) -> int:
    if len(units) == 1:
        return 0
    links = machine.hops()
    for link in pairwise(units):
        if link not in links:
            raise CheckFailed(
                f"deadlock: no route chains {machine.phase.units[link[0]].name} to the next of its buffer"
            )
    return sum(links[link] for link in pairwise(units))
