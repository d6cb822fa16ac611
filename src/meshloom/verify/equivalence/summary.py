"""A program as terms: each loop is one symbolic iteration. Every family reads its designs back into this form."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from meshloom.ir.function import Function
from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.terms import Term, symbols_of


@dataclass
class Register:
    """A scalar or an array that a loop carries. The symbol `now` is its value in an iteration: first `init`, and then
    what `next` was. The symbol `final` is `next` of the last iteration, and `after` the value once the loop is over.

    It claims to be the source's `variable`; or, with `reduces`, to gather `element` of every iteration for it.
    """

    variable: str
    now: Term
    init: Term
    next: Term
    final: Term
    after: Term
    reduces: str = ""
    element: Term | None = None


@dataclass
class CounterSymbol:
    """The symbol `index` runs over range(start, stop, step)."""

    index: Term
    start: Term
    stop: Term
    step: int

    def seen(self, terms: Terms) -> Term:
        """The index as the body reads it: a constant, if it can have just one value."""
        return terms.const(self.index.low) if self.index.low == self.index.high else self.index


@dataclass
class BodySummary:
    """The loops of a body in order, and the conditions without which it stops the run."""

    loops: list["LoopSummary"] = field(default_factory=list)
    checks: list[Term] = field(default_factory=list)


@dataclass
class LoopSummary:
    """Claims to be the source's loop `number`. It has a first iteration if `entered`, and more by its counter or
    `again`."""

    number: int
    entered: Term
    counter: CounterSymbol | None
    again: Term | None
    registers: list[Register]
    body: BodySummary


@dataclass
class Summary:
    """`inputs` has the parameters and arrays as the run finds them, and `results` what it leaves, by name."""

    inputs: dict[str, Term]
    body: BodySummary
    results: dict[str, Term]


def inputs_of(terms: Terms, function: Function, fixed: Mapping[str, int]) -> dict[str, Term]:
    inputs = {
        scalar.name: terms.const(fixed[scalar.name]) if scalar.name in fixed else terms.symbol(scalar.name, scalar.kind)
        for scalar in function.scalars
    }
    for array in function.arrays:
        is_float = array.precision.is_float
        if array.role == "local":
            inputs[array.name] = terms.filled(terms.const(0.0 if is_float else 0))
        else:
            inputs[array.name] = terms.symbol(array.name, "float array" if is_float else "int array")
    return inputs


def observed_names(function: Function) -> list[str]:
    """Its results, and the arrays that its caller sees written."""
    return list(dict.fromkeys([*function.result_names, *(array.name for array in function.output_arrays)]))


def entering(terms: Terms, guard: Term, start: Term, stop: Term, step: int) -> Term:
    return terms.all([guard, terms.apply("lt", start, stop) if step > 0 else terms.apply("lt", stop, start)])


def index_symbol(terms: Terms, name: str, start: Term, stop: Term, step: int) -> Term:
    low, high = (start.low, stop.high - 1) if step > 0 else (stop.low + 1, start.high)
    if start.op == "const":
        slack = (high - low) % abs(step)
        low, high = (low, high - slack) if step > 0 else (low + slack, high)
    return terms.symbol(name, "int", low, high)


def final_symbols(terms: Terms, control: list[Term], carried: list[tuple[Term, Term, Term]]) -> list[Term]:
    """A symbol for the last value of each (now, init, next). It mentions all that the value depends on, so that no
    dependence hides behind a loop."""
    finals = []
    for now, init, following in carried:
        symbols = symbols_of([following, *control])
        while True:
            before = symbols
            for other, other_init, other_next in carried:
                if other.symbols & symbols:
                    symbols |= other_init.symbols | other_next.symbols
            if symbols == before:
                break
        final = terms.symbol(f"last {now.data}", now.sort)
        final.symbols |= symbols | (0 if is_scalar(now) else init.symbols | now.symbols)
        finals.append(final)
    return finals


def value_after(terms: Terms, entered: Term, final: Term, init: Term) -> Term:
    """An array's `final` stands for a loop of no iterations too."""
    return terms.choose(entered, final, init) if is_scalar(final) else final


def is_scalar(term: Term) -> bool:
    return term.sort in ("int", "float")


def all_loops(block: BodySummary) -> Iterator[LoopSummary]:
    for loop in block.loops:
        yield loop
        yield from all_loops(loop.body)
