"""Looks for arguments on which a summary and its source differ, by running both."""

import math
import random
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from meshloom.errors import BadInput
from meshloom.interp.evaluate import evaluate
from meshloom.ir.function import Function
from meshloom.ir.ops import OPS
from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.summary import BodySummary, LoopSummary, Summary, is_scalar
from meshloom.verify.equivalence.terms import Term

MAX_WORK = 300_000
"""Terms that are evaluated over all trials. One trial may take half of what is left."""
MAX_SOURCE_STEPS = 20_000
MAX_ELEMENTS = 20_000
TRIALS = 24
EDGES = {0: 1, 2: 0}
"""The trials in which every scalar that may vary has one value, for loops of one iteration or none."""
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Difference:
    arguments: dict[str, Any]
    what: str


class _GivenUp(Exception):
    """The budget is spent, or a symbol has no value."""


class _Stopped(Exception):
    """The summary fails one of its checks."""


@dataclass
class _History:
    """Every value that an array's elements have had. An array term's value is a history and a count of its writes."""

    first: Any
    times: dict[tuple[int, ...], list[int]] = field(default_factory=dict)
    values: list[Any] = field(default_factory=list)

    def at(self, index: tuple[int, ...], time: int) -> Any:
        times = self.times.get(index, [])
        if earlier := bisect_right(times, time - 1):
            return self.values[times[earlier - 1]]
        if not isinstance(self.first, np.ndarray):
            return self.first
        array = self.first.reshape(-1) if len(index) != self.first.ndim else self.first
        return array[index].item() if all(0 <= at < size for at, size in zip(index, array.shape, strict=True)) else 0

    def written(self, index: tuple[int, ...], value: Any, time: int) -> tuple["_History", int]:
        history = self
        if time != len(self.values):
            times = {key: [at for at in ats if at < time] for key, ats in self.times.items()}
            history = _History(self.first, times, self.values[:time])
        history.times.setdefault(index, []).append(time)
        history.values.append(value)
        return history, time + 1


class TermEvaluator:
    """Values of terms. An operation that has no value gives 0 or NaN."""

    def __init__(self, terms: Terms, budget: int = MAX_WORK) -> None:
        self.terms, self.budget = terms, budget
        self.work = 0

    def run(self, block: BodySummary, known: dict[Term, Any]) -> None:
        for loop in block.loops:
            self._loop(loop, known)
        if not all(self.value(check, known) for check in block.checks):
            raise _Stopped

    def value(self, root: Term, known: dict[Term, Any]) -> Any:
        stack = [root]
        while stack:
            term = stack[-1]
            if term in known:
                stack.pop()
            elif waiting := [arg for arg in term.args if arg not in known]:
                stack += waiting
            else:
                known[stack.pop()] = self._operation(term, [known[arg] for arg in term.args])
                self._spend(1)
        return known[root]

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > self.budget:
            raise _GivenUp

    def _loop(self, loop: LoopSummary, known: dict[Term, Any]) -> None:
        carried = [self.value(register.init, known) for register in loop.registers]
        if self.value(loop.entered, known):
            for bound in self._iterations(loop, known):
                self._spend(1 + len(known) // 16)
                inner = known | bound | {each.now: value for each, value in zip(loop.registers, carried, strict=True)}
                self.run(loop.body, inner)
                carried = [self.value(register.next, inner) for register in loop.registers]
                if loop.again and not self.value(loop.again, inner):
                    break
        known |= {register.final: value for register, value in zip(loop.registers, carried, strict=True)}

    def _iterations(self, loop: LoopSummary, known: dict[Term, Any]) -> Iterator[dict[Term, Any]]:
        if counter := loop.counter:
            for index in range(self.value(counter.start, known), self.value(counter.stop, known), counter.step):
                yield {counter.index: index}
        while not counter:
            yield {}

    def _operation(self, term: Term, args: list[Any]) -> Any:
        match term.op:
            case "const":
                return term.data
            case "symbol":
                raise _GivenUp
            case "poly":
                atoms = {arg.number: value for arg, value in zip(term.args, args, strict=True)}
                products = (math.prod((atoms[atom] for atom in key), start=factor) for key, factor in term.data.items())
                return self.terms.wrap(sum(products))
            case "all":
                return int(all(args))
            case "filled":
                return _History(args[0]), 0
            case "read":
                return args[0][0].at(tuple(args[1:]), args[0][1])
            case "write":
                return args[0][0].written(tuple(args[3:]), args[2], args[0][1]) if args[1] else args[0]
            case "and" | "or" | "xor" | "min" | "max":
                return reduce(OPS[term.op].meaning, args)
        try:
            value = OPS[term.op].meaning(*args)
        except (ArithmeticError, ValueError):
            return 0 if term.sort == "int" else math.nan
        return self.terms.wrap(value) if term.sort == "int" else value


def find_difference(terms: Terms, function: Function, summary: Summary, flat: bool = False) -> Difference | None:
    """Tries seeded arguments, within a budget of steps. The source's side is `ir.evaluate`."""
    if sum(math.prod(array.shape) for array in function.arrays) > MAX_ELEMENTS:
        return None
    left = MAX_WORK
    for trial in range(TRIALS):
        arguments = _arguments(function, summary, trial)
        try:
            expected = evaluate(function, arguments, steps=min(MAX_SOURCE_STEPS, left // 8), observe=True)
        except BadInput:
            continue
        if expected.observed and expected.observed.bits > terms.width:
            continue
        interpreter = TermEvaluator(terms, left // 2)
        try:
            what = _compare(interpreter, summary, arguments, expected.scalars | expected.arrays, flat)
        except _GivenUp:
            what = ""
        except _Stopped:
            what = "the design stops at a check that the source passes"
        if what:
            return Difference({name: np.asarray(value).tolist() for name, value in arguments.items()}, what)
        left -= interpreter.work
    return None


def _arguments(function: Function, summary: Summary, trial: int) -> dict[str, Any]:
    """Small numbers, in turn signed, fit to be indexes, and sorted as a sparse matrix's row starts are."""
    chance = random.Random(trial)
    arguments: dict[str, Any] = {}
    for scalar in function.scalars:
        keep = scalar.name in function.sizes or summary.inputs[scalar.name].op == "const" or trial % 2
        drawn = chance.randint(-3, 4 + 3 * trial) if scalar.kind == "int" else chance.uniform(-2, 4)
        if trial in EDGES:
            drawn = type(drawn)(EDGES[trial])
        arguments[scalar.name] = scalar.value if keep else drawn
    shortest = min((size for array in function.arrays for size in array.shape), default=1)
    for array in (array for array in function.arrays if array.role == "parameter"):
        style, size = trial // 2 % 4, math.prod(array.shape)
        if array.precision.is_float:
            drawn_values: list[Any] = [chance.randint(1 if style % 2 else -32, 32) / 8 for _ in range(size)]
        else:
            low, high = ((-9, 9), (0, min(shortest, 100) - 1), (0, min(shortest, 100) - 1), (-120, 120))[style]
            drawn_values = [chance.randint(low, max(low, high)) for _ in range(size)]
        arguments[array.name] = np.reshape(sorted(drawn_values) if style == 2 else drawn_values, array.shape)
    return arguments


def _compare(
    interpreter: TermEvaluator, summary: Summary, arguments: Mapping[str, Any], expected: Mapping[str, Any], flat: bool
) -> str:
    known = {
        term: arguments[name] if is_scalar(term) else (_History(arguments[name]), 0)
        for name, term in summary.inputs.items()
        if term.op == "symbol"
    }
    interpreter.run(summary.body, known)
    for name, wanted in expected.items():
        got = interpreter.value(summary.results[name], known)
        if not isinstance(wanted, np.ndarray):
            pairs = [(name, wanted, got)]
        else:
            pairs = [
                (f"{name}{list(index)}", value.item(), got[0].at((address,) if flat else index, got[1]))
                for address, (index, value) in enumerate(np.ndenumerate(wanted))
            ]
        for place, source, design in pairs:
            if _differ(source, design):
                return f"{place} is {design} in the design and {source} in the source"
    return ""


def _differ(source: int | float, design: int | float) -> bool:
    if isinstance(source, int):
        return source != design
    return math.isfinite(source) and not math.isclose(source, design, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
