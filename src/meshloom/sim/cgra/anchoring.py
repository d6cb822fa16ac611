"""A scalar loop on the array in two ways: its cells one iteration at a time, and its words cycle by cycle."""

from dataclasses import replace
from itertools import count
from typing import Any

from meshloom.design.cgra import CgraOperand, Context
from meshloom.design.cgra_wiring import Issue, trace
from meshloom.design.design import Design
from meshloom.ir.function import Function
from meshloom.sim.cells import Anchor
from meshloom.sim.cgra.array import read_fixed
from meshloom.sim.cgra.element import scalar_meaning, value_of
from meshloom.sim.cgra.sequencer import CgraSequencer
from meshloom.sim.machine import RunArguments
from meshloom.sim.run import run
from meshloom.target.cgra import Cgra


def anchor(design: Design, arguments: RunArguments) -> Anchor:
    """A hazard is a read that comes before its value could arrive. Below the II, every instruction keeps its place
    and its time within the iteration, and every loop starts its iterations a cycle sooner."""
    target, function, op = design.target, design.workload, design.phases[0].configuration
    assert isinstance(target, Cgra) and isinstance(function, Function)
    pipelined = run(design, arguments)
    serial = [_Serial(context, target) for context in op.contexts]
    scalars: dict[str, Any] = {scalar.name: arguments.get(scalar.name, scalar.value) for scalar in function.scalars}
    sequencer = CgraSequencer(op, target, scalars, [each.run for each in serial])
    sequencer.run(op.program)
    fabric = replace(pipelined, cycles=sequencer.cycles, scalars=scalars | sequencer.results(), stages=())
    quicker = [each for each in serial if each.context.ii > 1 and each.context.loop is not None]
    below = sum(each.hazards(each.context.ii - 1) for each in quicker) if quicker else None
    return Anchor(fabric, pipelined, sum(each.hazards(each.context.ii) for each in serial), below)


class _Serial:
    """Runs a context with no overlap. An operand takes the latest result of the instruction that its route leads to."""

    def __init__(self, context: Context, target: Cgra) -> None:
        self.context = context
        self._issues = trace(context, target)
        self._bits = target.word_bits
        self._runs = self._iterations = 0

    def hazards(self, ii: int) -> int:
        """The reads so far that would be stale at this II."""
        stale = 0
        for issue in self._issues:
            for operand in issue.instruction.operands:
                if operand.routed:
                    origin, carried = issue.origins[operand.routed], int(operand.fixed is not None)
                    producer = self._issues[origin.producer]
                    late = producer.time + producer.latency + max(0, origin.hops - 1) > issue.time + carried * ii
                    stale += (late or origin.distance != carried) * (self._iterations - carried * self._runs)
        return stale

    def run(self, scalars: list[Any], indexes: range | None) -> int:
        """`words` holds each instruction's result, the same of the iteration before, the index, and the constants."""
        size = len(self._issues)
        words: list[Any] = [0] * (2 * size + 1)

        def entry(number: int, issue: Issue, operand: CgraOperand, first: bool) -> int:
            if operand.routed and not (first and operand.fixed):
                return issue.origins[operand.routed].producer + size * (operand.fixed is not None)
            assert operand.fixed
            if operand.fixed.kind in ("chain", "index"):
                return number if operand.fixed.kind == "chain" else 2 * size
            words.append(read_fixed(operand.fixed, scalars))
            return len(words) - 1

        cells, later = (
            [
                (
                    number,
                    scalar_meaning(cell, self._bits),
                    [entry(number, issue, each, first) for each in cell.operands],
                )
                for number, issue in enumerate(self._issues)
                for cell in issue.instruction.cells
            ]
            for first in (True, False)
        )
        stop = next((number for number, issue in enumerate(self._issues) if issue.instruction.stops), None)
        before, self._runs = self._iterations, self._runs + 1
        for words[2 * size] in count() if indexes is None else indexes:
            for number, meaning, entries in cells:
                words[number] = meaning(*[words[at] for at in entries])
            cells, words[size : 2 * size] = later, words[:size]
            self._iterations += 1
            if stop is not None and not value_of(words[stop]):
                break
        for word, issue in zip(words, self._issues, strict=False):
            if issue.instruction.capture is not None:
                scalars[issue.instruction.capture] = word
        return (self._iterations - before) * self.context.length
