"""The events of a phase on an RDU. Tokens, credits and the nets that chain a buffer's units are left out."""

from collections import defaultdict
from fractions import Fraction
from math import prod
from typing import Any

from meshloom.cost.activity.programs import CounterRanges, inside, runs, times, within
from meshloom.design import events
from meshloom.design.access import Access, Pin
from meshloom.design.blocks import Move, Product
from meshloom.design.cells import Cell, Compute, Count, Fold, LoopSchedule, Read, Repeat, Step, Write
from meshloom.design.design import Design, Phase
from meshloom.ir.precision import Precision
from meshloom.ir.record import by_identity
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Dataflow
from meshloom.target.rdu import Rdu


@by_identity(64)
def phase_events(design: Design, phase: Phase) -> dict[str, float]:
    tally = _RduEvents(design, phase)
    for stage in phase.stages:
        for op, counters in runs(stage.program, {}):
            if isinstance(op, Move):
                tally.move(op, counters)
            elif isinstance(op, Product):
                tally.product(op, counters)
            elif isinstance(op, Compute):
                tally.compute(op, counters)
    return {**tally.counts, events.CONFIGURED: len(phase.units)}


class _RduEvents:
    def __init__(self, design: Design, phase: Phase) -> None:
        assert isinstance(design.target, Rdu)
        self.target, self.phase, self.instances = design.target, phase, 0
        self.counts: dict[str, float] = defaultdict(float)
        self.tensors = design.tensors_by_name
        self.buffers = {buffer.name: buffer for buffer in phase.buffers}
        nets = [net for net in phase.nets if not net.join]
        self.switches = {(net.network, net.root): 1 + len(net.route.links) for net in nets if net.route}
        self.drivers = {leaf: net.root for net in nets if net.network == "vector" for leaf in net.leaves}

    def _sent(self, pin: Pin, size: float, network: str = "vector") -> None:
        self.counts[events.HOPS] += size * self.switches.get((network, pin), 0)

    def _worked(self, op: str, count: float, width: int = 32) -> None:
        for name in events.operations(op, "fp32", f"int{width}"):
            self.counts[name] += count

    def _touched(self, memory: str, size: float, writes: bool) -> None:
        on_chip = events.SRAM_WRITE if writes else events.SRAM_READ
        self.counts[on_chip if memory in self.buffers else events.dram_bytes(self.tensors[memory].tier)] += size

    def _stream(self, access: Access, counters: CounterRanges, writes: bool, repeats: float = 1) -> Precision:
        box, counters = access.sent, within(counters, access.when)
        window = self.phase.windows.get(box.memory)
        if tensor := self.tensors.get(window.tensor if window else box.memory):
            home: Any = self.buffers[access.box.memory] if access.gather else tensor
            elements = inside(box.origin, box.extent, window.shape if window else tensor.shape, counters)
        else:
            home, elements = self.buffers[box.memory], times(counters) * prod(box.extent)
        size = elements * repeats * home.precision.bytes
        self._touched(home.name, size, writes)
        if not writes:
            self._sent(access.pin, size)
        precision: Precision = home.precision
        return precision

    def move(self, op: Move, counters: CounterRanges) -> None:
        for accesses, writes in ((op.reads, False), (op.writes, True)):
            for access in accesses:
                self._stream(access, counters, writes)
        if cells := op.through:
            elements = times(counters) * max(prod(each.sent.extent) for each in op.reads or op.writes)
            for cell in cells.cells:
                self._worked(cell.op, elements, cells.width)
            for send in cells.sends:
                self._sent(Pin(send.unit, send.port), 4 * elements)

    def product(self, op: Product, counters: CounterRanges) -> None:
        """A block is streamed again for each pass over the other operand's, but for weights that stay in place. Their
        partial sums go round instead, once for each step."""
        reads = {access.pin: access for access in op.reads}
        draining, holds_weights = within(counters, op.drain), op.dataflow is Dataflow.WeightStationary
        skipped = op.skip * times(within(counters, op.short)) / max(1, times(counters)) if op.short else 0
        repeats: dict[Pin, float] = {}
        adder, multiplies, steps = f"{'FAdd' if op.accumulator.is_float else 'Add'} {op.accumulator}", 0.0, 1.0
        for each in op.multipliers:
            a, b = ([self.drivers[Pin(each.unit, port)] for port in ports] for ports in (each.a, each.b))
            (_, rows, depth), columns = reads[a[0]].box.extent, reads[b[0]].box.extent[2]
            used = 1 - skipped / depth
            repeats |= dict.fromkeys(a, used * ceil_div(columns, op.lanes[1]))
            repeats |= dict.fromkeys(b, used * (1 if holds_weights else ceil_div(rows, op.lanes[0])))
            steps = ceil_div(depth, op.lanes[2]) * used if holds_weights else 1
            results = rows * len(a) * columns * len(b)
            multiplies += times(counters) * results * depth * used
            self.counts[adder] += times(draining) * results * (each.addend is not None)
            self._sent(Pin(each.unit, 0), times(draining) * results * steps * op.accumulator.bytes)
        formats = {
            access.pin: self._stream(access, counters, False, repeats.get(access.pin, steps)) for access in op.reads
        }
        for access in op.writes:
            self._stream(access, draining, True, steps)
        widest = max((formats[pin] for pin in repeats), key=lambda precision: precision.bits)
        self.counts[f"{'FMul' if widest.is_float else 'Mul'} {widest}"] += multiplies
        self.counts[adder] += multiplies

    def compute(self, op: Compute, counters: CounterRanges) -> None:
        from meshloom.cost.cells.nest import NestModel

        schedule = self.phase.schedule
        assert isinstance(schedule, LoopSchedule)
        place, counts = Fraction(self.instances % schedule.par, schedule.par), {k: len(v) for k, v in counters.items()}
        iterations = NestModel(op, counts, place, self.phase, self.target, self.tensors).work.iterations
        made: dict[int, float] = {}
        self.instances += 1

        def block(body: tuple[Step, ...], count: float) -> None:
            for step in body:
                if isinstance(step, Count | Repeat):
                    made.update({carry.id: iterations[step.loop] for carry in step.carries})
                    block(step.body, iterations[step.loop])
                elif isinstance(step, Cell | Fold):
                    self._worked(step.op, count * (step.lanes - 1 if isinstance(step, Fold) else 1), op.width)
                elif isinstance(step, Read | Write):
                    view = op.views[step.view]
                    size = count * self.tensors[view.array].precision.bytes
                    self._touched(view.buffer or view.array, size, isinstance(step, Write))
                if isinstance(step, Cell | Fold | Read):
                    made[step.id] = count

        block(op.body, times(counters))
        for send in op.sends:
            self._sent(Pin(send.unit, send.port), 4 * sum(made.get(value, 0) for value in send.values), send.network)
