"""Symbolic execution of a function's statements. What a loop does is left to a subclass."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

from meshloom.ir import walk
from meshloom.ir.function import Assign, Check, Const, Expr, For, Function, If, Load, Stmt, Store, Var, While
from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.summary import (
    BodySummary,
    CounterSymbol,
    LoopSummary,
    Register,
    Summary,
    entering,
    final_symbols,
    index_symbol,
    is_scalar,
    observed_names,
    value_after,
)
from meshloom.verify.equivalence.terms import Term
from meshloom.verify.findings import Undecided, require

TermsByName = dict[str, Term]
"""Variables and arrays by name."""


class Execution:
    """Runs both sides of each condition. With `flat`, an element is named by its row-major address."""

    def __init__(self, terms: Terms, function: Function, flat: bool = False) -> None:
        self.terms = terms
        self.function = function
        self.flat = flat
        self.shapes = {array.name: array.shape for array in function.arrays}
        self.checks: list[Term] = []
        self.loops_seen = 0

    def start(self, inputs: Mapping[str, Term]) -> TermsByName:
        """The inputs, and 0 for each other variable."""
        values = {}
        for statement in walk.statements(self.function.body):
            if isinstance(statement, Assign):
                values[statement.target.name] = self._zero(statement.target)
        return values | dict(inputs)

    def run(self, body: Iterable[Stmt], values: TermsByName, guard: Term) -> None:
        """Updates `values`. A scalar's term is right where `guard` holds, and an array's everywhere."""
        terms = self.terms
        for statement in body:
            match statement:
                case Assign():
                    values[statement.target.name] = self.value(statement.value, values)
                case Store():
                    index, value = self.index(statement, values), self.value(statement.value, values)
                    values[statement.array] = terms.write(values[statement.array], index, value, guard)
                case Check():
                    self.checks.append(terms.any([terms.negation(guard), self.value(statement.condition, values)]))
                case If():
                    self._branch(statement, values, guard)
                case _:
                    self.loops_seen += 1
                    self.loop(statement, self.loops_seen - 1, values, guard)

    def value(self, expression: Expr, values: TermsByName) -> Term:
        match expression:
            case Const():
                return constant(self.terms, expression.value)
            case Var():
                return values.get(expression.name) or self._zero(expression)
            case Load():
                index = self.index(expression, values)
                return self.terms.read(values[expression.array], index)
        return self.terms.apply(expression.op, *(self.value(arg, values) for arg in expression.args))

    def index(self, access: Load | Store, values: TermsByName) -> list[Term]:
        require(access.array in self.shapes, f"there is no array '{access.array}'")
        index, shape = [self.value(part, values) for part in access.index], self.shapes[access.array]
        if self.flat and len(index) == 1:
            return index
        require(len(index) == len(shape), f"'{access.array}' has {len(shape)} axes, not {len(index)}")
        if not self.flat:
            return index
        address = self.terms.zero
        for axis, part in enumerate(index):
            address = self.terms.apply("mac", part, self.terms.const(prod(shape[axis + 1 :])), address)
        return [address]

    def entry(self, node: For | While, values: TermsByName, guard: Term) -> tuple[Term, CounterSymbol | None]:
        """Whether a loop has a first iteration, and its counter."""
        if isinstance(node, While):
            return self.terms.all([guard, self.value(node.condition, values)]), None
        start, stop = self.value(node.start, values), self.value(node.stop, values)
        index = index_symbol(self.terms, node.var, start, stop, node.step)
        return entering(self.terms, guard, start, stop, node.step), CounterSymbol(index, start, stop, node.step)

    def iteration(self, node: For | While, values: TermsByName) -> tuple[list[Term], Term | None]:
        """Runs a loop's body once. Gives its checks, and whether a While goes on."""
        outer, self.checks = self.checks, []
        self.run(node.body, values, self.terms.one)
        checks, self.checks = self.checks, outer
        return checks, self.terms.truth(self.value(node.condition, values)) if isinstance(node, While) else None

    def loop(self, node: For | While, number: int, values: TermsByName, guard: Term) -> None:
        raise NotImplementedError

    def _branch(self, node: If, values: TermsByName, guard: Term) -> None:
        terms = self.terms
        condition = terms.truth(self.value(node.condition, values))
        taken = dict(values)
        self.run(node.then, taken, terms.all([guard, condition]))
        values |= {name: taken[name] for name in self.shapes}
        self.run(node.otherwise, values, terms.all([guard, terms.negation(condition)]))
        for name, value in taken.items():
            if is_scalar(value) and value is not values[name]:
                values[name] = terms.choose(condition, value, values[name])

    def _zero(self, variable: Var) -> Term:
        return self.terms.const(0.0 if variable.kind == "float" else 0)


def constant(terms: Terms, value: int | float) -> Term:
    """A program's literal. One that a word cannot hold has no term."""
    if isinstance(value, int) and terms.wrap(value) != value:
        raise Undecided(f"the constant {value if abs(value) < 2**128 else 'given'} needs more than {terms.width} bits")
    return terms.const(value)


class _Summarising(Execution):
    def __init__(self, terms: Terms, function: Function, flat: bool) -> None:
        super().__init__(terms, function, flat)
        self.loops: list[LoopSummary] = []

    def loop(self, node: For | While, number: int, values: TermsByName, guard: Term) -> None:
        terms = self.terms
        entered, counter = self.entry(node, values, guard)
        now = {name: terms.symbol(name, values[name].sort) for name in sorted(walk.writes(node.body))}
        inner = values | now | ({node.var: counter.seen(terms)} if counter and isinstance(node, For) else {})
        outer, self.loops = self.loops, []
        checks, again = self.iteration(node, inner)
        body, self.loops = BodySummary(self.loops, checks), outer
        control = [entered, *([counter.start, counter.stop] if counter else []), *([again] if again else [])]
        finals = final_symbols(terms, control, [(now[name], values[name], inner[name]) for name in now])
        registers = []
        for name, final in zip(now, finals, strict=True):
            after = value_after(terms, entered, final, values[name])
            registers.append(Register(name, now[name], values[name], inner[name], final, after))
            values[name] = after
        self.loops.append(LoopSummary(number, entered, counter, again, registers, body))


def summarise(
    terms: Terms, function: Function, inputs: Mapping[str, Term], results: Sequence[str] = (), flat: bool = False
) -> Summary:
    """A function's own summary. Each register claims to be the variable of its name."""
    run = _Summarising(terms, function, flat)
    values = run.start(inputs)
    run.run(function.body, values, terms.one)
    left = {name: values.get(name, terms.zero) for name in results or observed_names(function)}
    return Summary(dict(inputs), BodySummary(run.loops, run.checks), left)
