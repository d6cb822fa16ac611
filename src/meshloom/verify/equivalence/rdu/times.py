"""Every value has arrived when it is read, and accesses that may meet keep their order, at the loops' IIs.

The clock never goes back, and goes on by at least a loop's II between two of its trips. So it is enough to compare the
times of two steps, with one II added where they are in different trips.
"""

from collections.abc import Sequence

from meshloom.design.cells import Carry, Count, Input, Local, Operand, Read, Repeat, Sequencer, Write
from meshloom.verify.equivalence.rdu.datapath import Touch
from meshloom.verify.equivalence.rdu.dependence import AccessOrder, common_levels
from meshloom.verify.equivalence.rdu.tiles import iterations, share_of
from meshloom.verify.equivalence.rdu.units import StagedStep, UnitRules
from meshloom.verify.equivalence.rdu.wires import NO_UNIT, Made, Scope, operands, reader, scoped_steps
from meshloom.verify.equivalence.terms import Term
from meshloom.verify.findings import Refuted, require
from meshloom.verify.iteration_domain import runs


class Times:
    """Building it refutes a stage that reads anything too early."""

    def __init__(self, units: UnitRules, touches: Sequence[Touch], orders: Sequence[AccessOrder]) -> None:
        self.units, self.wires, self.compute, self.target = units, units.wires, units.compute, units.target
        self._finals: dict[int, int] = {}
        for step, scope in units.steps:
            if isinstance(step, Count | Repeat):
                self._check_start(step.time, scope)
            else:
                self._check_step(step, scope)
        for loop, scope in units.loops:
            self._check_steering(loop)
            for carry in loop.carries:
                self._check_carry(carry, loop, scope)
        for order in orders:
            self._check_order(touches[order.before], touches[order.after], order.depth)
        for output in self.compute.outputs:
            self._due([output.value], output.unit, self.compute.latency, f"the output '{output.name}'")
        if runs(units.runner.leaf.domain) > 1:
            slowest = max((loop.ii for loop, scope in units.loops if not scope), default=0)
            require(
                self.compute.ii >= slowest, f"stage '{units.runner.name}' starts a run sooner than its loop's II allows"
            )

    def _latency(self, step: Read | Write) -> int:
        """Until a load's value leaves, or a store can be seen."""
        view = self.compute.views[step.view]
        if view.buffer is not None:
            chain = self.wires.chains[step.unit]
            if (hops := self.wires.wiring.along(chain)) is None:
                raise Refuted(f"no route chains the units of buffer '{view.buffer}'")
            return self.target.pmu.stages * len(chain) + hops if isinstance(step, Read) else 1
        dram = self.target.drams[self.units.tensors[view.array].tier]
        return max(1, dram.read_latency if isinstance(step, Read) else dram.write_latency)

    def _leaves(self, value: Made) -> int:
        maker = value.maker
        if isinstance(maker, Read):
            return maker.time + self._latency(maker)
        if not isinstance(maker, Carry):
            return maker.time - maker.stage + self.target.pcu.stages
        if value.is_final and value.id not in self._finals:
            self._finals[value.id] = max(self._arrives(each, maker.unit) for each in (maker.init, maker.next))
        return self._finals[value.id] if value.is_final else maker.time

    def _arrives(self, operand: Operand, unit: int) -> int:
        if not isinstance(operand, Local | Input):
            return 0
        value, _, cycles = self.wires.arrival(operand, unit)
        return self._leaves(value) + cycles if value.stage == self.units.runner.stage else 0

    def _due(self, reads: Sequence[Operand], unit: int, time: int, what: str) -> None:
        for operand in reads:
            if isinstance(operand, Local | Input) and (arrives := self._arrives(operand, unit)) > time:
                raise Refuted(
                    f"{what} is due in cycle {time} of stage '{self.units.runner.name}', and arrives in {arrives}"
                )

    def _check_start(self, time: int, scope: Scope) -> None:
        require(
            time >= (scope[-1].time if scope else 0),
            f"stage '{self.units.runner.name}' has a step before its loop starts",
        )

    def _check_step(self, step: Read | Write | StagedStep, scope: Scope) -> None:
        reads = operands(step)
        if isinstance(step, Read | Write):
            start, end = step.time, step.time + self._latency(step)
        else:
            start = step.time - step.stage
            end = start + self.target.pcu.stages
            reads = [
                each
                for each in reads
                if not isinstance(each, Local) or isinstance(self.wires.made[each.id].maker, Carry)
            ]
        self._check_start(start, scope)
        self._due(reads, step.unit, start, f"an operand at line {step.span.line}")
        require(end <= self.compute.latency, f"stage '{self.units.runner.name}' signals before its work has landed")

    def _check_carry(self, carry: Carry, loop: Count | Repeat, scope: Scope) -> None:
        name = f"'{carry.variable}'"
        self._check_start(carry.time, (*scope, loop))
        self._due([carry.init], carry.unit, carry.time, f"the first value of {name}")
        if carry.accumulates and (cell := self.units.accumulator(carry, (*scope, loop))):
            require(loop.ii >= self.units.stages(cell), f"the accumulator of {name} is slower than its loop's II")
        else:
            self._due(
                [carry.next], carry.unit, carry.time + loop.ii - 1, f"at an II of {loop.ii}, the next value of {name}"
            )
        self._due([Local(carry.final)], carry.unit, self.compute.latency, f"the last value of {name}")

    def _check_steering(self, loop: Count | Repeat) -> None:
        """A loop whose trips depend on data needs its sequencer's net to every unit that works in it."""
        if loop.sequencer is None:
            return
        unit, inside = loop.sequencer.unit, [step for step, _ in scoped_steps(loop.body)]
        carries = [carry for each in (loop, *inside) if isinstance(each, Count | Repeat) for carry in each.carries]
        followers = {*map(reader, inside), *(carry.unit for carry in carries)} - {unit, NO_UNIT}
        followers |= {other for each in followers for other in self.wires.chains.get(each, ())}
        hops = self._control_hops(loop.sequencer, followers) if followers else 0
        what = f"a bound or condition of the loop at line {loop.span.line}"
        self._due(operands(loop), unit, loop.time - hops, what)
        if isinstance(loop, Repeat):
            self._due([loop.again], unit, loop.time + loop.ii - 1 - hops, what)

    def _control_hops(self, sequencer: Sequencer, followers: set[int]) -> int:
        wires, name = self.wires, self.wires.name(sequencer.unit)
        if sequencer.net is None or not 0 <= sequencer.net < len(wires.phase.nets):
            raise Refuted(f"the sequencer on {name} has no net")
        net = wires.phase.nets[sequencer.net]
        taken = ("scalar", net.root) in wires.sends or ("scalar", net.root, True) in wires.other_pins
        own = net.network == "scalar" and net.root.unit == sequencer.unit and not (net.join or taken)
        reaches = own and followers <= {leaf.unit for leaf in net.leaves}
        require(reaches, f"the sequencer on {name} does not reach every unit of its loops")
        return wires.wiring.hops[sequencer.net] or 0

    def _check_order(self, before: Touch, after: Touch, depth: int | None) -> None:
        views, slack = (
            self.compute.views,
            0 if depth is None else before.levels[depth].step.ii + _between(before, after, depth + 1),
        )
        if depth is not None and before.levels[depth].lanes > 1:
            slack = 0
        for first in before.steps:
            for second in after.steps:
                if views[first.view].buffer == views[second.view].buffer:
                    gap = 0 if isinstance(first, Read) else 1 if isinstance(second, Write) else self._latency(first)
                    if second.time + slack < first.time + gap:
                        lines = f"at line {second.span.line} may overtake that at line {first.span.line}"
                        raise Refuted(f"the access to '{after.array}' {lines}")


def _between(a: Touch, b: Touch, depth: int) -> int:
    """What the loops from `depth` in add to the clock between two accesses that meet in different entries of them.

    Where an axis is the same multiple of a loop's index in both, they meet at one index: so the rest of the first
    entry and the start of the second make a whole run of that loop.
    """
    levels = common_levels(a, b)[depth:]
    if not levels or not (counter := levels[0].counter) or share_of(levels[0]):
        return 0
    pinned = (
        x is y and (x is counter.index or _is_multiple(x, counter.index)) for x, y in zip(a.index, b.index, strict=True)
    )
    count = -(-(iterations(counter) or 0) // levels[0].lanes)
    if not count or levels[0].entered.op != "const" or not any(pinned):
        return 0
    return (count - 1) * levels[0].step.ii + count * _between(a, b, depth + 1)


def _is_multiple(term: Term, index: Term) -> bool:
    """Whether a term is a constant plus a multiple of an index, and cannot wrap to the same value twice."""
    if term.op != "poly" or term.data.keys() - {()} != {(index.number,)}:
        return False
    return bool(abs(term.data[index.number,]) * (index.high - index.low) < 2**32)
