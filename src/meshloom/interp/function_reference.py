"""A function as the reference of a design."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from meshloom.interp.arithmetic import Arithmetic
from meshloom.interp.comparison import TRIALS, Reference, Results
from meshloom.interp.evaluate import evaluate
from meshloom.interp.graph_reference import FP32_GAIN, NARROW_GAIN
from meshloom.interp.outcome import Outcome
from meshloom.interp.rounding import nearest
from meshloom.interp.vm import Mode, VirtualMachine
from meshloom.ir.complex_parts import IMAGINARY, numbered, other_part
from meshloom.ir.formats import Array
from meshloom.ir.function import Function
from meshloom.ir.limits import OutOfSteps
from meshloom.ir.precision import Precision

_SHORT_RUN = 2**17
"""Up to so many steps, Python runs a function sooner than machine code is loaded."""

_DOING = {
    "fadd": "sum",
    "fmac": "sum",
    "fsub": "difference",
    "fmul": "product",
    "fdiv": "quotient",
    "frem": "remainder",
}
_DOING |= dict.fromkeys(("flt", "fle", "feq", "fne"), "comparison") | {"fpow": "power"}
_DOING |= dict.fromkeys(("ftoi", "ffloor", "frint"), "rounding to a whole number")
_WAYS_OUT = {
    "overflows": "scale the values down, or work with their logarithms",
    "underflows": "scale the values up, or work with their logarithms",
    "flips": "pass float32 arguments, or leave a margin round the boundary",
    "loses them": "subtract a common offset from the arguments first, use integers, or rewrite it not to cancel",
}


def numpy_outcome(function: Function, args: Mapping[str, Any], steps: int) -> Outcome:
    """What NumPy gives. The machine runs a long function; the evaluator names any fault, and has exact integers."""
    meant = function.as_numpy or function
    try:
        outcome = evaluate(meant, args, steps=min(steps, _SHORT_RUN))
    except OutOfSteps as error:
        ran = None
        if max(error.at_least, _SHORT_RUN) < steps:
            ran = VirtualMachine(meant, Arithmetic()).run(args, Mode.EXACT, steps=steps)
        outcome = ran or evaluate(meant, args, steps=steps)
    return outcome.renamed(meant, function)


def stored_arguments(function: Function, args: Mapping[str, Any]) -> dict[str, Any]:
    """A format narrower than fp32 counts as an argument's own type."""
    narrow = [a for a in function.arrays if a.precision.is_float and a.precision.bits < 32 and a.name in args]
    with np.errstate(all="ignore"):
        return {**args, **{array.name: nearest(args[array.name], array.precision) for array in narrow}}


def _labels(function: Function) -> list[str]:
    """What a message calls each result."""
    written = {array.name for array in function.output_arrays}
    several = sum(result.part != IMAGINARY for result in function.results) > 1
    return [
        result.name if result.name in written else f"result {at}" if several else f"the result{result.part}"
        for at, result in zip(numbered(function), function.results, strict=True)
    ]


def results_of(function: Function, outcome: Outcome) -> dict[str, Array]:
    results = {array.name: outcome.arrays[array.name] for array in function.output_arrays}
    return results | dict(zip(_labels(function), map(np.asarray, outcome.returned(function)), strict=True))


class FunctionReference(Reference):
    """`expected` is the outcome of the source, on its `stored_arguments`."""

    def __init__(self, function: Function, args: Mapping[str, Any], expected: Outcome, arithmetic: Arithmetic) -> None:
        self.function, self.args, self.arithmetic = function, args, arithmetic
        self.expected, self.steps = results_of(function, expected), 4 * expected.steps + _SHORT_RUN
        self.names = {array.name: array.name for array in function.output_arrays}
        self.names |= dict(zip(_labels(function), (result.name for result in function.results), strict=True))
        formats = {array.name: array.precision for array in function.arrays if array.precision.is_float}
        self.formats = {label: formats.get(name, arithmetic.working) for label, name in self.names.items()}
        self.is_narrow = {*formats.values(), arithmetic.working} != {Precision.Fp32}
        self.gain = NARROW_GAIN if self.is_narrow else FP32_GAIN
        # A function with no source was made from a graph, whose own types are the chip's.
        self.exact_integers = self.stays_finite = bool(function.source) and not self.is_narrow

    @property
    def answer(self) -> Results:
        return self.expected

    @cached_property
    def _machine(self) -> VirtualMachine:
        return VirtualMachine(self.function, self.arithmetic)

    def _runs(self, machine: VirtualMachine, mode: Mode, count: int = 1) -> Iterator[Results]:
        outcomes = (machine.run(self.args, mode, seed, self.steps) for seed in range(1, count + 1))
        return (results_of(self.function, outcome) for outcome in outcomes if outcome)

    @cached_property
    def exact(self) -> Results:
        return next(self._runs(self._machine, Mode.EXACT), self.answer) if self.function.as_numpy else self.answer

    def trials(self) -> Iterator[tuple[Results, bool]]:
        yield from ((results, False) for results in self._runs(self._machine, Mode.NEAREST))
        yield from ((results, True) for results in self._runs(self._machine, Mode.DISTURBED, TRIALS))

    def own_answers(self) -> Iterator[Results]:
        yield self.answer
        if not self.exact_integers:
            yield from self._runs(self._machine, Mode.NEAREST)
            yield from self._runs(
                VirtualMachine(self.function, Arithmetic(self.arithmetic.working)), Mode.DISTURBED, TRIALS
            )

    def other_part(self, name: str) -> Array | None:
        return self.answer.get(other_part(name) or "")

    def written(self, name: str) -> Array | bool:
        if self.answer[name].size > 1 and self._machine.run(self.args, Mode.EXACT, steps=self.steps):
            with suppress(KeyError):
                return self._machine.written(self.names[name])[: self.answer[name].size]
        return True

    def cause(self, name: str, at: int) -> str:
        if self.arithmetic.advice:
            return f"They go in the sums of its products; {self.arithmetic.advice}"
        self._machine.run(self.args, Mode.TRACED, steps=self.steps)
        if not (blamed := self._machine.culprit(self.names[name], at)):
            return ""
        node, what = blamed
        way = "use a wider --dtype" if self.is_narrow else _WAYS_OUT[what]
        what = "comes out otherwise" if what == "flips" else what
        return f"The {_DOING.get(node.op, node.op)} at {node.span} {what} in {self._machine.narrowest}; {way}"
