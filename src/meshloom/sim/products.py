"""Runs a `Product`: each multiplier gets the blocks that its routes bring, and drains along its own route."""

from collections import Counter
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np

from meshloom.design.access import Pin
from meshloom.design.blocks import Multiplier, Product
from meshloom.errors import CheckFailed
from meshloom.ir.formats import Array, carrier
from meshloom.ir.workload import Dataflow
from meshloom.sim.engine import Coroutine, Process
from meshloom.sim.integer_product import exact_product
from meshloom.sim.machine import Machine
from meshloom.sim.ports import AnyPort, BufferPort, Opened, opened, port_of
from meshloom.target.rdu import Rdu


class _JoinedStreams:
    """Blocks that are stacked (`axis` 0) or set side by side (1). The joined block is kept until one is rewritten."""

    def __init__(self, ports: list[BufferPort], axis: int) -> None:
        self.ports, self._axis = ports, axis
        self._ends = [0, *accumulate(port.access.box.extent[1 + axis] for port in ports)]
        self._moving = [origin for port in ports for origin in port.access.box.origin if origin.terms]
        self._joined: dict[tuple[int, ...], tuple[list[int], Array]] = {}

    def indexes(self, ports: list[BufferPort]) -> Any:
        """Where some of the streams lie in the joined block."""
        places = [self.ports.index(port) for port in ports]
        if places == list(range(places[0], places[-1] + 1)):
            return slice(self._ends[places[0]], self._ends[places[-1] + 1])
        return np.concatenate([np.arange(self._ends[place], self._ends[place + 1]) for place in places])

    def read(self, places: dict[AnyPort, Any], counters: dict[str, int]) -> Array:
        slots = [places[port].slot for port in self.ports]
        key = (*slots, *[origin.at(counters) for origin in self._moving])
        versions = [port.memory.writes[slot] for port, slot in zip(self.ports, slots, strict=True)]
        kept = self._joined.get(key)
        if kept is None or kept[0] != versions:
            blocks = [places[port].block[0] for port in self.ports]
            kept = self._joined[key] = versions, np.concatenate(blocks, self._axis)
        return kept[1]


class _StreamSharers:
    """Multipliers that share streams. One matrix product computes what all their accumulators hold."""

    def __init__(self, a: list[BufferPort], b: list[BufferPort]) -> None:
        if len({port.access.box.extent[2] for port in a} | {port.access.box.extent[1] for port in b}) > 1:
            raise CheckFailed("deadlock: a multiplier's streams differ in length")
        self.a, self.b = _JoinedStreams(a, 0), _JoinedStreams(b, 1)
        self.sums: Array | None = None


class _WiredMultiplier(NamedTuple):
    output: Pin
    group: _StreamSharers
    rows: Any
    columns: Any
    addend: Pin | None


class _Accumulators(NamedTuple):
    """A multiplier's accumulators, and the product that each of them covers."""

    accumulators: int
    rows: int
    depth: int
    columns: int


class _MultiplierGrid:
    """A product's multipliers as the routes connect them."""

    def __init__(self, op: Product, machine: Machine, target: Rdu) -> None:
        self.reads = {access.pin: port_of(access, machine, writing=False) for access in op.reads}
        self.writes = [port_of(access, machine, writing=True) for access in op.writes]
        self._machine = machine
        self._leaves_at = {pin: port.latency for pin, port in self.reads.items()}
        streams = [(self._streams(each, each.a), self._streams(each, each.b)) for each in op.multipliers]
        groups = _groups(streams)
        self.groups = list(dict.fromkeys(groups))
        self.wired: list[_WiredMultiplier] = []
        for each, (a, b), group in zip(op.multipliers, streams, groups, strict=True):
            inputs = [Pin(each.unit, port) for port in (*each.a, *each.b, each.addend) if port is not None]
            self._leaves_at[Pin(each.unit, 0)] = max(map(self._arrival, inputs)) + target.pcu.stages
            addend = None if each.addend is None else machine.driver(inputs[-1]).pin
            self.wired.append(
                _WiredMultiplier(Pin(each.unit, 0), group, group.a.indexes(a), group.b.indexes(b), addend)
            )
        self.latency = max(self._arrival(port.access.pin) + port.latency for port in self.writes)
        spills = {access.box.memory for access in op.reads} & {access.box.memory for access in op.writes}
        self.round_trip = self.latency + 1 if spills else 0
        self.sources = {port: machine.driver(port.access.pin).pin for port in self.writes}
        self.bank_cycles = {
            port: -(-prod(port.access.box.extent) // target.bank_words(port.memory.precision)) for port in self.writes
        }
        self.blocks = {
            _Accumulators._make((len(a) * len(b), *a[0].access.box.extent[1:], b[0].access.box.extent[2]))
            for a, b in streams
        }
        self.runs: Counter[tuple[int, bool]] = Counter()
        """By the steps that they skip, and whether they drain."""
        machine.events.at_end.insert(0, partial(self._count, op, streams))

    def _count(self, op: Product, streams: list[tuple[list[BufferPort], list[BufferPort]]]) -> None:
        """Each pass streams its operands again, but for weights, whose partial sums go round at each step instead."""
        counters, kind = self._machine.events, "F" if op.accumulator.is_float else ""
        stays, runs = op.dataflow is Dataflow.WeightStationary, self.runs.total()
        drains = sum(count for (_, drains), count in self.runs.items() if drains)
        for wired, (a, b) in zip(self.wired, streams, strict=True) if runs else ():
            (_, rows, depth), columns = a[0].access.box.extent, b[0].access.box.extent[2]
            steps = sum((depth - skip) * count for (skip, _), count in self.runs.items())
            rounds = steps / runs / depth * -(-depth // op.lanes[2]) if stays else 1
            for ports, passes in ((a, -(-columns // op.lanes[1])), (b, 1 if stays else -(-rows // op.lanes[0]))):
                for port in ports:
                    port.repeats = passes * steps / (runs * depth)
            if wired.addend in self.reads:
                self.reads[wired.addend].repeats = rounds
            results = len(a) * rows * len(b) * columns
            widest = max((port.memory.precision for port in (*a, *b)), key=lambda precision: precision.bits)
            counters.counts[f"{kind}Mul {widest}"] += results * steps
            counters.counts[f"{kind}Add {op.accumulator}"] += results * (steps + drains * bool(wired.addend))
            counters.sent["vector", wired.output] += results * drains * rounds * op.accumulator.bytes
        for written in self.writes if runs else ():
            written.repeats = rounds

    def _arrival(self, pin: Pin) -> int:
        return self._machine.arrival(pin, self._leaves_at, "product")

    def _streams(self, multiplier: Multiplier, ports: tuple[int, ...]) -> list[BufferPort]:
        found = []
        for pin in (Pin(multiplier.unit, port) for port in ports):
            port = self.reads.get(self._machine.driver(pin).pin)
            if not isinstance(port, BufferPort) or port.access.when:
                raise self._machine.starved(pin, "its route brings no operand")
            found.append(port)
        return found


def _groups(streams: list[tuple[list[BufferPort], list[BufferPort]]]) -> list[_StreamSharers]:
    """Each multiplier's group: rows that meet the same columns make one."""
    columns: dict[tuple[BufferPort, ...], dict[BufferPort, None]] = {}
    for a, b in streams:
        columns.setdefault(tuple(a), {}).update(dict.fromkeys(b))
    rows: dict[tuple[BufferPort, ...], dict[BufferPort, None]] = {}
    for row, met in columns.items():
        rows.setdefault(tuple(met), {}).update(dict.fromkeys(row))
    groups = {met: _StreamSharers(list(row), list(met)) for met, row in rows.items()}
    return [groups[tuple(columns[tuple(a)])] for a, _ in streams]


def run_product(op: Product, machine: Machine, process: Process) -> Coroutine:
    target = machine.target
    assert isinstance(target, Rdu)
    grid = machine.shared(id(op), lambda: _MultiplierGrid(op, machine, target))
    counters = process.counters
    skip = op.skip if op.short and op.short.holds(counters) else 0
    drains = op.drain is None or op.drain.holds(counters)
    grid.runs[skip, drains] += 1
    reads, writes = dict(opened(grid.reads.values(), process)), opened(grid.writes, process) if drains else []

    for group in grid.groups:
        a, b = group.a.read(reads, counters)[:, skip:], group.b.read(reads, counters)[skip:]
        if machine.design.options.ordered_floats and op.accumulator.is_float:
            group.sums = _in_order(a, b, group.sums)
            continue
        sums = a @ b if op.accumulator.is_float else exact_product(a, b).astype(carrier(op.accumulator))
        group.sums = sums if group.sums is None else group.sums + sums
    cycles = max(_cycles(op, target, skip, drains, block, grid.round_trip) for block in grid.blocks)
    yield from process.work(max(cycles, _bank_cycles(grid, writes)))
    drained = _drain(grid, reads) if drains else {}
    for port, place in reads.items():
        port.close(place)

    def land() -> None:
        for port, place in writes:
            if (block := drained.get(grid.sources[port])) is None:
                raise machine.starved(port.access.pin, "its route brings no result")
            port.keep(place, block)
            port.close(place)

    process.land(grid.latency, land)


def _in_order(a: Array, b: Array, held: Array | None) -> Array:
    """Adds one step of K at a time to the sums that are `held`. A matrix product would choose its own order."""
    sums = np.zeros((len(a), b.shape[1]), a.dtype) if held is None else held
    for column, row in zip(a.T, b, strict=True):
        sums += column[:, None] * row
    return sums


def _drain(grid: _MultiplierGrid, reads: dict[AnyPort, Any]) -> dict[Pin, Array]:
    drained: dict[Pin, Array] = {}
    for output, group, rows, columns, addend in grid.wired:
        assert group.sums is not None
        block = group.sums[None, rows][:, :, columns]
        other = drained.get(addend) if addend else None
        if addend and (port := grid.reads.get(addend)) and port in reads:
            other = port.read(reads[port])
        if other is not None and other.shape != block.shape:
            raise CheckFailed("deadlock: a multiplier's addend differs in length from its block")
        drained[output] = block if other is None else block + other
    for group in grid.groups:
        group.sums = None
    return drained


def _cycles(op: Product, target: Rdu, skip: int, drains: bool, block: _Accumulators, round_trip: int) -> int:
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


def _bank_cycles(grid: _MultiplierGrid, writes: Opened) -> int:
    """The busiest memory unit's time to take its share of the results."""
    cycles: Counter[int] = Counter()
    for port, _ in writes:
        cycles[port.access.pin.unit] += grid.bank_cycles[port]
    return max(cycles.values(), default=0)
