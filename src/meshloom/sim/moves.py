"""Runs a `Move`: blocks leave their memories, follow the routes, and land where those lead."""

from itertools import groupby
from math import ceil, log2, prod

from meshloom.design.access import Pin
from meshloom.design.blocks import Move, RowFold
from meshloom.design.cells import Input
from meshloom.ir.signatures import SIGNATURES
from meshloom.sim.engine import Bandwidth, Coroutine, Process
from meshloom.sim.machine import Machine
from meshloom.sim.memory import BufferState, TensorWindow
from meshloom.sim.ports import Opened, WindowPort, opened, port_of
from meshloom.sim.stream_cells import run_cells
from meshloom.target.rdu import Rdu


class _Path:
    """A move's ports, the output that drives each input on the way, and the longest time from a read to a write."""

    def __init__(self, op: Move, machine: Machine, target: Rdu) -> None:
        self.reads = [port_of(access, machine, writing=False) for access in op.reads]
        self.writes = [port_of(access, machine, writing=True) for access in op.writes]
        self.source: dict[Pin, Pin] = {}
        leaves_at = {port.access.pin: port.latency for port in self.reads}

        def arrival(pin: Pin) -> int:
            self.source[pin] = machine.driver(pin).pin
            return machine.arrival(pin, leaves_at, "move")

        cells, sends = (op.through.cells, op.through.sends) if op.through else ((), ())
        for unit, own in groupby(cells, key=lambda cell: cell.unit):
            ports = {arg.port for cell in own for arg in cell.args if isinstance(arg, Input)}
            last = max((arrival(Pin(unit, port)) for port in ports), default=0)
            leaves_at |= {Pin(unit, send.port): last + target.pcu.stages for send in sends if send.unit == unit}
        self.latency = max(arrival(port.access.pin) + port.latency for port in self.writes)
        self.interval = max((target.interval(cell.op) for cell in cells if cell.op in SIGNATURES), default=1)
        self.row_cycles = 0
        """For a move with accumulators, which take whole rows, padding and all."""
        if fold := max((target.latency(cell.op) for cell in cells if isinstance(cell, RowFold)), default=0):
            *outer, columns = max(port.access.box.extent for port in self.reads)
            row = ceil(columns / op.lanes) * max(self.interval, fold) + ceil(log2(op.lanes)) * fold
            self.row_cycles = prod(outer) * row


def run_move(op: Move, machine: Machine, process: Process) -> Coroutine:
    target = machine.target
    assert isinstance(target, Rdu)
    path = machine.shared(id(op), lambda: _Path(op, machine, target))
    process.moves += 1
    if process.moves <= process.stage.preloaded:
        if not machine.has_preloads:
            _as_if_preloaded(op, machine, process)
        return
    reads, writes = opened(path.reads, process), opened(path.writes, process)

    blocks = {port.access.pin: port.read(place) for port, place in reads}
    if op.through:
        run_cells(op.through, blocks, path.source, process.counters, machine.state.scalars)

    words, cycles, transfers = _cost(reads + writes, machine, target)
    yield from process.work(max(1, cycles, path.row_cycles, ceil(words / op.lanes) * path.interval), transfers)
    for port, place in reads:
        port.close(place)

    def land() -> None:
        for port, place in writes:
            if (block := blocks.get(path.source[port.access.pin])) is None:
                raise machine.starved(port.access.pin, "nothing was sent")
            port.keep(place, block)
            port.close(place)

    process.land(path.latency, land)


def _as_if_preloaded(op: Move, machine: Machine, process: Process) -> None:
    """A part that runs without its network finds its first blocks in place."""
    source = machine.memories[op.reads[0].box.memory]
    assert isinstance(source, TensorWindow)
    block = source.read(op.reads[0].box, source.inside(op.reads[0].box, process.counters))
    for write in op.writes:
        buffer = machine.memories[write.box.memory]
        assert isinstance(buffer, BufferState)
        share = tuple(slice(start, start + n) for start, n in zip(write.offset, write.box.extent, strict=False))
        buffer.part(write.box, process.counters)[buffer.slot(write.box, process.counters)] = block[share]


def _cost(ports: Opened, machine: Machine, target: Rdu) -> tuple[int, int, list[tuple[Bandwidth, float]]]:
    """The elements that stream, the cycles of the slowest memory port, and the transfers that share a bandwidth.

    What overhangs a tensor is not streamed.
    """
    windows = [(port, place) for port, place in ports if isinstance(port, WindowPort)]
    buffers = [port for port, _ in ports if not isinstance(port, WindowPort)]
    # A load or a store stops where its tensor does. Between buffers, whole boxes move.
    whole = not windows or {port.writing for port in buffers} == {False, True}
    words, cycles, transfers = max((prod(port.access.box.extent) for port in buffers if whole), default=0), 0, []
    for each in (each for each in buffers if each.writing):
        if each.access.units or each.access.pin.unit in machine.contended:
            banks = machine.shared(("banks", each.access.pin.unit, True), lambda: Bandwidth(machine.clock, 1.0))
            transfers.append((banks, prod(each.access.box.extent) / target.bank_words(each.memory.precision)))
    for port, inside in windows:
        words, bursts = max(words, prod(inside.extent)), port.bursts(inside)
        if port.dram:
            size = port.dram.burst_bytes * bursts
            cycles = max(cycles, ceil(size / target.ag.bytes_per_cycle))
            transfers.append(machine.dram(port.dram.tier, size, port.writing))
        else:
            cycles = max(cycles, bursts)
            transfers += port.home.transfers(port.memory, inside, bursts) if port.home else []
    return words, cycles, transfers
