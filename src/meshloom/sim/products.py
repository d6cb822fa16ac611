"""Runs a `Product`: each multiplier gets the blocks that its routes bring, and drains along its own route."""

from collections import Counter
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np

from meshloom.design.access import Pin
from meshloom.design.blocks import Multiplier, Product
from meshloom.errors import CheckFailed
from meshloom.ir.formats import Array, carrier
from meshloom.ir.products import exact_product
from meshloom.ir.workload import Dataflow
from meshloom.sim.engine import Activity, Process
from meshloom.sim.machine import Machine
from meshloom.sim.memory import BufferState
from meshloom.sim.ports import Port
from meshloom.target.rdu import Rdu


class _Streams:
    """Blocks that are stacked (`axis` 0) or set side by side (1). The joined block is kept until one is rewritten."""

    def __init__(self, ports: list[Port], axis: int) -> None:
        self.ports, self._axis = ports, axis
        self._ends = [0, *accumulate(port.access.box.extent[1 + axis] for port in ports)]
        self._joined: dict[tuple[int, ...], tuple[list[int], Array]] = {}

    def indexes(self, ports: list[Port]) -> Any:
        """Where some of the streams lie in the joined block."""
        places = [self.ports.index(port) for port in ports]
        if places == list(range(places[0], places[-1] + 1)):
            return slice(self._ends[places[0]], self._ends[places[-1] + 1])
        return np.concatenate([np.arange(self._ends[place], self._ends[place + 1]) for place in places])

    def read(self, counters: dict[str, int]) -> Array:
        key, versions = [], []
        for port in self.ports:
            assert isinstance(port.memory, BufferState)
            slot = port.memory.slot(port.access.box, counters)
            key += [slot, *(origin.at(counters) for origin in port.access.box.origin if origin.terms)]
            versions.append(port.memory.writes[slot])
        kept = self._joined.get(tuple(key))
        if kept is None or kept[0] != versions:
            blocks = [port.memory.read(port.access.box, counters)[0] for port in self.ports]
            kept = self._joined[tuple(key)] = versions, np.concatenate(blocks, self._axis)
        return kept[1]


class _Group:
    """Multipliers that share streams. One matrix product computes what all their accumulators hold."""

    def __init__(self, a: list[Port], b: list[Port]) -> None:
        if len({port.access.box.extent[2] for port in a} | {port.access.box.extent[1] for port in b}) > 1:
            raise CheckFailed("deadlock: a multiplier's streams differ in length")
        self.a, self.b = _Streams(a, 0), _Streams(b, 1)
        self.sums: Array | None = None


class _Wired(NamedTuple):
    output: Pin
    group: _Group
    rows: Any
    columns: Any
    addend: Pin | None


class _Block(NamedTuple):
    """A multiplier's accumulators, and the product that each of them covers."""

    accumulators: int
    rows: int
    depth: int
    columns: int


class _Grid:
    """A product's multipliers as the routes connect them."""

    def __init__(self, op: Product, machine: Machine, target: Rdu) -> None:
        self.reads = {access.pin: Port(access, machine, False) for access in op.reads}
        self.writes = [Port(access, machine, True) for access in op.writes]
        self._machine = machine
        self._leaves_at = {pin: port.latency for pin, port in self.reads.items()}
        streams = [(self._streams(each, each.a), self._streams(each, each.b)) for each in op.multipliers]
        groups = _groups(streams)
        self.groups = list(dict.fromkeys(groups))
        self.wired: list[_Wired] = []
        for each, (a, b), group in zip(op.multipliers, streams, groups, strict=True):
            inputs = [Pin(each.unit, port) for port in (*each.a, *each.b, each.addend) if port is not None]
            self._leaves_at[Pin(each.unit, 0)] = max(map(self._arrival, inputs)) + target.pcu.stages
            addend = None if each.addend is None else machine.driver(inputs[-1]).pin
            self.wired.append(_Wired(Pin(each.unit, 0), group, group.a.indexes(a), group.b.indexes(b), addend))
        self.latency = max(self._arrival(port.access.pin) + port.latency for port in self.writes)
        spills = {access.box.memory for access in op.reads} & {access.box.memory for access in op.writes}
        self.round_trip = self.latency + 1 if spills else 0
        self.sources = [machine.driver(port.access.pin).pin for port in self.writes]
        self.blocks = {
            _Block(len(a) * len(b), *a[0].access.box.extent[1:], b[0].access.box.extent[2]) for a, b in streams
        }

    def _arrival(self, pin: Pin) -> int:
        driver = self._machine.driver(pin)
        if driver.pin not in self._leaves_at:
            raise self._machine.starved(pin, "its route brings nothing from this product")
        return self._leaves_at[driver.pin] + driver.hops

    def _streams(self, multiplier: Multiplier, ports: tuple[int, ...]) -> list[Port]:
        found = []
        for pin in (Pin(multiplier.unit, port) for port in ports):
            port = self.reads.get(self._machine.driver(pin).pin)
            if port is None or port.access.when or not isinstance(port.memory, BufferState):
                raise self._machine.starved(pin, "its route brings no operand")
            found.append(port)
        return found


def _groups(streams: list[tuple[list[Port], list[Port]]]) -> list[_Group]:
    """Each multiplier's group: rows that meet the same columns make one."""
    columns: dict[tuple[Port, ...], dict[Port, None]] = {}
    for a, b in streams:
        columns.setdefault(tuple(a), {}).update(dict.fromkeys(b))
    rows: dict[tuple[Port, ...], dict[Port, None]] = {}
    for row, met in columns.items():
        rows.setdefault(tuple(met), {}).update(dict.fromkeys(row))
    groups = {met: _Group(list(row), list(met)) for met, row in rows.items()}
    return [groups[tuple(columns[tuple(a)])] for a, _ in streams]


def run_product(op: Product, machine: Machine, process: Process) -> Activity:
    target = machine.target
    assert isinstance(target, Rdu)
    grid = machine.shared(id(op), lambda: _Grid(op, machine, target))
    counters = dict(process.counters)
    skip = op.skip if op.short and op.short.holds(counters) else 0
    drains = op.drain is None or op.drain.holds(counters)
    reads = [port for port in grid.reads.values() if port.active(counters)]
    writes = [pair for pair in zip(grid.writes, grid.sources, strict=True) if drains and pair[0].active(counters)]
    reading, writing = [port.hold(process) for port in reads], [port.hold(process) for port, _ in writes]

    for group in grid.groups:
        a, b = group.a.read(counters)[:, skip:], group.b.read(counters)[skip:]
        sums = a @ b if op.accumulator.is_float else exact_product(a, b).astype(carrier(op.accumulator))
        group.sums = sums if group.sums is None else group.sums + sums
    cycles = max(_cycles(op, target, skip, drains, block, grid.round_trip) for block in grid.blocks)
    yield from process.work(max(cycles, _bank_cycles([port for port, _ in writes], target)))
    drained = _drain(grid, counters) if drains else {}
    for release in reading:
        release()

    def land() -> None:
        for (port, source), release in zip(writes, writing, strict=True):
            if source not in drained:
                raise machine.starved(port.access.pin, "its route brings no result")
            port.keep(drained[source], counters)
            release()

    process.land(grid.latency, land)


def _drain(grid: _Grid, counters: dict[str, int]) -> dict[Pin, Array]:
    drained: dict[Pin, Array] = {}
    for output, group, rows, columns, addend in grid.wired:
        assert group.sums is not None
        block = group.sums[rows][:, columns][None]
        other = drained.get(addend) if addend else None
        if addend and (port := grid.reads.get(addend)) and port.active(counters):
            other = port.memory.read(port.access.box, counters)
        if other is not None and other.shape != block.shape:
            raise CheckFailed("deadlock: a multiplier's addend differs in length from its block")
        drained[output] = block if other is None else block + other
    for group in grid.groups:
        group.sums = None
    return drained


def _cycles(op: Product, target: Rdu, skip: int, drains: bool, block: _Block, round_trip: int) -> int:
    """A multiplier's time for one block. A spilled sum cannot be used again before its `round_trip` is over."""
    sizes = block.rows, block.columns, block.depth - skip
    row_passes, column_passes, steps = (-(-size // lanes) for size, lanes in zip(sizes, op.lanes, strict=True))
    if op.dataflow is Dataflow.WeightStationary:
        # Each set of weights is shifted in, then the rows stream by with their partial sums.
        return steps * max(column_passes * (op.lanes[2] + row_passes), round_trip)
    if op.drain and row_passes * column_passes > 1:
        raise CheckFailed("a multiplier holds sums for more results than it has accumulators")
    vectors = block.accumulators * -(-op.lanes[0] * op.lanes[1] // target.lanes(op.accumulator))
    return max(row_passes * column_passes * (steps + (vectors - 1) * drains), round_trip)


def _bank_cycles(writes: list[Port], target: Rdu) -> int:
    """The busiest memory unit's time to take its share of the results."""
    cycles: Counter[int] = Counter()
    for port in writes:
        cycles[port.access.pin.unit] += -(-prod(port.access.box.extent) // target.bank_words(port.memory.precision))
    return max(cycles.values(), default=0)
