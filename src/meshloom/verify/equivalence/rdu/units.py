"""A stage's cells keep within their units: stages, registers, lanes, networks, ports and banks."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise
from math import ceil, gcd, prod
from operator import mul

from meshloom.design.cells import (
    ACCUMULATING,
    Carry,
    Cell,
    Count,
    Fold,
    Index,
    Input,
    Local,
    Operand,
    Read,
    Repeat,
    Require,
    Send,
    Write,
)
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.target.capability import for_operation
from meshloom.verify.equivalence.rdu.wires import (
    Arrival,
    Runner,
    Scope,
    WireReader,
    operands,
    reader,
    same_scope,
    scoped_steps,
)
from meshloom.verify.findings import Undecided, require
from meshloom.verify.iteration_domain import runs

StagedStep = Cell | Fold | Require
"""What takes stages of a compute unit."""


def laned(scope: Scope) -> Count | None:
    return next((loop for loop in scope if isinstance(loop, Count) and loop.lanes > 1), None)


class UnitRules:
    """Building it refutes a stage that breaks a rule. `work` has the cells of each compute unit."""

    def __init__(self, wires: WireReader, runner: Runner, tensors: dict[str, Tensor]) -> None:
        self.wires, self.runner, self.tensors, self.target = wires, runner, tensors, wires.target
        self.compute = runner.compute
        self.steps = list(scoped_steps(self.compute.body))
        self.loops = [(step, scope) for step, scope in self.steps if isinstance(step, Count | Repeat)]
        self.work: dict[int, list[StagedStep]] = defaultdict(list)
        self._own = set(wires.phase.stages[runner.stage].units)
        self._viewed = {view.buffer for view in self.compute.views}
        self._sent = {number for send in self.compute.sends for number in send.values}
        self._lanes: dict[int, int] = {}
        """Of each value that has any."""
        self._check_places()
        for unit, work in self.work.items():
            self._check_pipeline(unit, work)
        self._check_carries()
        self._check_networks()
        self._check_pairs()
        self._check_rates()

    def arrivals(self, reads: list[Operand], unit: int) -> list[Arrival]:
        return [self.wires.arrival(operand, unit) for operand in reads if isinstance(operand, Local | Input)]

    def reads(self) -> Iterator[tuple[Operand, int, Scope]]:
        """Every operand, with the unit and the loops in which it is read."""
        for step, scope in self.steps:
            yield from ((operand, reader(step), scope) for operand in operands(step))
        for loop, scope in self.loops:
            for carry in loop.carries:
                yield from ((carry.init, carry.unit, scope), (carry.next, carry.unit, (*scope, loop)))
            if isinstance(loop, Repeat):
                yield loop.again, reader(loop), (*scope, loop)
        yield from ((output.value, output.unit, ()) for output in self.compute.outputs)

    def stages(self, work: StagedStep) -> int:
        """A stage for each cycle of latency; for a fold, as many at each level of its tree."""
        each = self.target.latency(work.op) if not isinstance(work, Require) and work.op in OPS else 1
        return each * (work.lanes - 1).bit_length() if isinstance(work, Fold) else each

    def _check_unit(self, unit: int, kind: str) -> None:
        name = self.wires.name(unit)
        require(self.wires.phase.units[unit].kind == kind, f"{name} does the work of a {kind}, which it is not")
        require(unit in self._own, f"stage '{self.runner.name}' uses {name}, which is not its own")

    def _check_places(self) -> None:
        run_of: dict[int, int] = {}
        run = 0
        cells = [step for step, _ in self.steps if isinstance(step, Cell | Fold | Require)]
        working = {step.unit for step in cells if not isinstance(step, Cell) or step.op != "copy"}
        working |= {carry.unit for loop, _ in self.loops for carry in loop.carries}
        self._relays = {step.unit for step in cells} - working
        before: Scope = ()
        generators = {pin.unit for network, pin, _ in self.wires.other_pins if network == "vector"}
        for step, scope in self.steps:
            run += isinstance(step, Count | Repeat) or not same_scope(scope, before)
            before = scope
            if isinstance(step, Read | Write):
                self._check_memory(step, generators)
            elif not isinstance(step, Count | Repeat):
                self._check_unit(step.unit, "pcu")
                require(
                    step.unit in self._relays or run_of.setdefault(step.unit, run) == run,
                    f"{self.wires.name(step.unit)} has cells of two loop bodies",
                )
                self.work[step.unit].append(step)
                if not isinstance(step, Require) and step.op in OPS:
                    needed = for_operation(step.op)
                    require(needed.held_by(self.target), f"a cell needs {needed}, which the target lacks")
        for unit in (loop.sequencer.unit for loop, _ in self.loops if loop.sequencer):
            self._check_unit(unit, "pcu")
            require(unit not in self.work, f"{self.wires.name(unit)} is a sequencer and has cells")
        for output in self.compute.outputs:
            require(output.unit in self._own, f"the output '{output.name}' is on a unit of another stage")

    def _check_memory(self, step: Read | Write, generators: set[int]) -> None:
        view = self.compute.views[step.view]
        self._check_unit(step.unit, "ag" if view.buffer is None else "pmu")
        if view.buffer is None:
            require(
                self.tensors[view.array].tier != "sram", f"an address generator cannot reach '{view.array}' in SRAM"
            )
            require(step.unit not in generators, f"{self.wires.name(step.unit)} has two streams")
            generators.add(step.unit)
        else:
            chain = self.wires.slots.buffers[view.buffer].units
            require(chain[-1] == step.unit, f"{self.wires.name(step.unit)} is not the end of buffer '{view.buffer}'")
            require(not view.skew or view.skew[-1] % 2, f"a row of buffer '{view.buffer}' is not spread over its banks")
            for unit in chain:
                self._check_unit(unit, "pmu")
                if not all(each.name in self._viewed and each.units == chain for each in self.wires.buffers_on[unit]):
                    raise Undecided(f"{self.wires.name(unit)} shares its banks between cells and another buffer")

    def _check_pipeline(self, unit: int, work: list[StagedStep]) -> None:
        """One operation a stage, in step with the others, and few enough values from each stage to the next."""
        name, pcu = self.wires.name(unit), self.target.pcu
        apart = unit in self._relays and not any(isinstance(arg, Local) for each in work for arg in operands(each))
        together = apart or len({each.time - each.stage for each in work}) == 1
        require(together, f"the cells of {name} do not pass through it together")
        free = 0
        for each in sorted(work, key=lambda each: each.stage):
            require(each.stage >= free, f"stage {each.stage} of {name} has two operations, or does not exist")
            free = each.stage + self.stages(each)
        require(free <= pcu.stages, f"{name} needs {free} stages, and has {pcu.stages}")

        carries = [carry for loop, _ in self.loops for carry in loop.carries if carry.unit == unit]
        born = {each.id: each.stage + self.stages(each) for each in work if not isinstance(each, Require)}
        last = dict.fromkeys(born.keys() & self._sent, pcu.stages)
        halved = set[int]()
        for each in work:
            for arrival in self.arrivals(operands(each), unit):
                number = arrival.value.id
                if unit not in self.wires.partners and arrival.value.maker.unit in self.wires.partners:
                    halved.add(number)
                require(
                    arrival.network or born.get(number, 0) <= each.stage,
                    f"stage {each.stage} of {name} reads a value before it is made",
                )
                if number in born or arrival.network == "vector":
                    last[number] = max(last.get(number, 0), each.stage)
        held = {carry.next.id for carry in carries if isinstance(carry.next, Local)}
        for edge in sorted(set(born.values())):
            live = len(carries) + sum(
                1 + (each in halved)
                for each, until in last.items()
                if born.get(each, 0) <= edge <= until and each not in held
            )
            require(
                live <= pcu.registers, f"{name} needs {live} registers after stage {edge - 1}, and has {pcu.registers}"
            )

    def _check_carries(self) -> None:
        """Only a stage's own accumulator may take a new value sooner than one can go round the unit."""
        readers = Counter(
            arrival.value.id for operand, unit, _ in self.reads() for arrival in self.arrivals([operand], unit)
        )
        for loop, scope in self.loops:
            for carry in loop.carries:
                self._check_unit(carry.unit, "pcu")
                if carry.accumulates:
                    cell = self.accumulator(carry, (*scope, loop))
                    alone = cell and readers[carry.id] == 1 and carry.id not in self._sent
                    require(alone, f"'{carry.variable}' is not accumulated by one stage on its own")

    def accumulator(self, carry: Carry, scope: Scope) -> Cell | None:
        made = self.wires.made.get(carry.next.id) if isinstance(carry.next, Local) else None
        if made is None or not isinstance(cell := made.maker, Cell) or not same_scope(made.scope, scope):
            return None
        own = cell.args[-1:] if cell.op.endswith("mac") else cell.args
        return cell if cell.op in ACCUMULATING and Local(carry.id) in own else None

    def _check_networks(self) -> None:
        """The scalar network carries single words that steer, that are held, or that a reduction leaves."""
        for step, scope in self.steps:
            if isinstance(step, Count | Repeat):
                if loop := laned((*scope, step)):
                    self._lanes |= {number: loop.lanes for carry in step.carries for number in (carry.id, carry.final)}
            elif isinstance(step, Cell | Fold | Read):
                inputs = [self._lanes.get(each.value.id, 0) for each in self.arrivals(operands(step), step.unit)]
                if loop := laned(scope):
                    self._lanes[step.id] = loop.lanes
                elif not isinstance(step, Fold) and any(inputs):
                    self._lanes[step.id] = max(inputs)
        for send in self.compute.sends:
            narrow = send.network == "vector" or self._lanes.keys().isdisjoint(send.values)
            require(narrow, f"{self.wires.name(send.unit)} sends a value with lanes on the scalar network")
        for step, scope in self.steps:
            if not isinstance(step, Cell | Fold | Write):
                continue
            for value, network, _ in self.arrivals(
                [step.value] if isinstance(step, Write) else operands(step), step.unit
            ):
                streams = scope and same_scope(value.scope, scope) and not isinstance(value.maker, Carry)
                require(not (streams and network == "scalar"), f"value {value.id} streams on the scalar network")

    def _check_pairs(self) -> None:
        """More lanes than a unit has take a partner that does nothing else. Only a fold joins the halves."""
        most, partners = self.target.lanes(Precision(f"int{self.compute.width}")), dict(self.compute.pairs)
        busy = {*self.work, *partners, *(carry.unit for loop, _ in self.loops for carry in loop.carries)}
        for unit, partner in partners.items():
            self._check_unit(unit, "pcu")
            self._check_unit(partner, "pcu")
            require(partner not in busy, f"{self.wires.name(partner)} is a partner, and has other work")
            busy.add(partner)
        for step, scope in self.steps:
            if isinstance(step, Count | Repeat):
                require(not (partners and step.sequencer), "a sequencer cannot steer pairs of units")
                lanes, units = (loop.lanes if (loop := laned((*scope, step))) else 1), [x.unit for x in step.carries]
                require(
                    lanes <= most * (1 + bool(partners)),
                    f"a loop has {lanes} lanes, and a unit {most} at {self.compute.width} bits",
                )
            elif isinstance(step, Fold):
                lanes, units = 1, []
                require(step.unit not in partners, f"{self.wires.name(step.unit)} folds only its own half of the lanes")
            elif isinstance(step, Cell | Require):
                own = [self._lanes.get(each.value.id, 1) for each in self.arrivals(operands(step), step.unit)]
                lanes, units = max([*own, loop.lanes if (loop := laned(scope)) else 1]), [step.unit]
            else:
                continue
            for unit in units if lanes > most else ():
                require(unit in partners, f"{self.wires.name(unit)} has no partner for its {lanes} lanes")

    def _check_rates(self) -> None:
        """No port, bank or function unit is busy for longer than the II of any loop around its work."""
        busy: dict[int, Counter[Hashable]] = defaultdict(Counter)

        def add(scope: Scope, resource: str, cycles: int) -> None:
            for owner in (self.compute, *scope):
                busy[id(owner)][resource] += cycles

        kept = {number for send in self.compute.sends if self._slides(send) for number in send.values[:-1]}
        for send in self.compute.sends:
            for number in send.values:
                add(
                    self.wires.made[number].scope[: -1 if number in kept else None],
                    f"{send.network} output {send.port} of {self.wires.name(send.unit)}",
                    1,
                )
        for step, scope in self.steps:
            if isinstance(step, Cell | Fold) and step.op in OPS and self.target.interval(step.op) > 1:
                add(scope, f"the function unit of value {step.id}", self.target.interval(step.op))
            elif isinstance(step, Read | Write):
                read_in = scope[:-1] if isinstance(step, Read) and step.id in kept else scope
                add(read_in, self._port(step.unit, isinstance(step, Write)), self._memory_cycles(step, scope))
        moving = self._moving()
        for owner in (self.compute, *(loop for loop, _ in self.loops)):
            require(owner.ii >= 1, "a loop has an II below 1")
            for resource, own in busy[id(owner)].items():
                cycles = own + (resource in moving)
                require(cycles <= owner.ii, f"{resource} takes {cycles} cycles a trip, at an II of {owner.ii}")

    @property
    def has_sliding_windows(self) -> bool:
        return any(map(self._slides, self.compute.sends))

    @property
    def has_padded_loads(self) -> bool:
        return any(isinstance(step, Read) and step.fill for step, _ in self.steps)

    def _slides(self, send: Send) -> bool:
        """Whether each of its loads is the next one's of the trip before, and leaves by no other output."""
        made = [self.wires.made[number] for number in send.values]
        loads, scope = [each.maker for each in made if isinstance(each.maker, Read)], made[0].scope if made else ()
        if len(loads) < max(2, len(made)) or not scope or not all(same_scope(each.scope, scope) for each in made):
            return False
        loop, array = scope[-1], self.compute.views[loads[0].view].array
        if not isinstance(loop, Count) or loop.lanes > 1 or (loop.share and loop.share.every):
            return False
        stores = (step for step, _ in self.steps if isinstance(step, Write))
        elsewhere = (number for other in self.compute.sends if other is not send for number in other.values)
        if any(self.compute.views[each.view].array == array for each in stores) or set(elsewhere) & set(send.values):
            return False
        index, alike = Index(loop.loop), len({(each.view, each.time) for each in loads}) == 1
        return (
            alike
            and len({repr(each.fill) for each in loads if each.fill}) < 2
            and all(
                a.terms == b.terms
                and all(isinstance(operand, Index) for operand, _ in a.terms)
                and b.const - a.const == loop.step * sum(factor for operand, factor in a.terms if operand == index)
                for earlier, later in pairwise(loads)
                for a, b in zip(earlier.index, later.index, strict=True)
            )
        )

    def _port(self, unit: int, writing: bool) -> str:
        return f"{'writing' if writing else 'reading'} on {self.wires.name(unit)}"

    def _moving(self) -> set[str]:
        """The memory ports that moves use while the cells run. Each then takes a cycle of every trip."""
        slots = self.wires.slots
        return {
            self._port(unit, writing)
            for name in filter(None, (view.buffer for view in self.compute.views))
            for writing, uses in ((False, slots.reads[name]), (True, slots.writes[name]))
            for unit in slots.buffers[name].units
            if any(runs(use.domain) > 1 for use in uses)
        }

    def _memory_cycles(self, step: Read | Write, scope: Scope) -> int:
        """The cycles for one trip's lanes. Those whose addresses come from data may all want one bank."""
        loop = laned(scope)
        if loop is None:
            return 1
        view, index = self.compute.views[step.view], Index(loop.loop)
        tensor = self.tensors[view.array]
        strides = [loop.step * sum(factor for operand, factor in axis.terms if operand == index) for axis in step.index]
        gathered = [
            any(each.value.id in self._lanes for each in self.arrivals(axis.unknowns, step.unit)) for axis in step.index
        ]
        if not any(strides) and not any(gathered):
            return 1
        if view.buffer is None:
            elements = abs(sum(stride * prod(tensor.shape[axis + 1 :]) for axis, stride in enumerate(strides)))
            each = min(elements * tensor.precision.bytes, self.target.drams[tensor.tier].burst_bytes)
            return loop.lanes if any(gathered) else max(1, ceil(loop.lanes * each / self.target.ag.bytes_per_cycle))
        skew = ((0,) * len(strides) + (view.skew or (1, 1)))[-len(strides) :]
        if any(map(mul, skew, gathered)):
            return loop.lanes
        vectors = ceil(loop.lanes / self.target.move_lanes(tensor.precision))
        if strides[-1] == 1 and not any(strides[:-1]) and not any(gathered):
            return vectors
        banks = min(self.target.bank_words(tensor.precision), self.target.pmu.banks)
        return max(vectors, ceil(loop.lanes * gcd(sum(map(mul, skew, strides)), banks) / banks))
