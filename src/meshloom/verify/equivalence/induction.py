"""What must hold for a summary to equal a function, by induction over each loop.

The source is run on the summary's own symbols. Where a register claims to be a variable, the variable takes its
symbol for one iteration, and two obligations follow: the two start equal, and they are equal again after the iteration.
"""

from dataclasses import dataclass

from meshloom.ir import walk
from meshloom.ir.function import For, Function, While
from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.execution import Execution, TermsByName
from meshloom.verify.equivalence.gathering import element_of
from meshloom.verify.equivalence.summary import (
    BodySummary,
    CounterSymbol,
    LoopSummary,
    Register,
    Summary,
    is_scalar,
    observed_names,
    value_after,
)
from meshloom.verify.equivalence.terms import Term, own_symbol
from meshloom.verify.findings import Undecided, require

ALWAYS = -1


@dataclass(frozen=True)
class Obligation:
    """`source` equals `design` wherever `given` holds, up to the order of an outermost chain of the float operation
    `reorder`. It is needed only if another that is needed mentions one of the symbols in `supports`."""

    what: str
    source: Term
    design: Term
    given: Term
    supports: int = ALWAYS
    reorder: str | None = None
    gathered: tuple[Term, Term] | None = None
    """For a reduction's step, what each side adds to it. If these are equal, then so are the sides."""


def obligations(terms: Terms, function: Function, summary: Summary, flat: bool = False) -> list[Obligation]:
    """Together these show that the summary gives the function's results whenever the function ends without an error."""
    for name in observed_names(function):
        require(name in summary.results, f"the design has no output '{name}'")
    run = _Matching(terms, function, summary.body, flat)
    values = run.start(summary.inputs)
    run.run(function.body, values, terms.one)
    run.close(summary.body, run.checks, "the function")
    for name in observed_names(function):
        run.claim(f"the result '{name}'", values.get(name, terms.zero), summary.results[name], name)
    return _needed(run.found)


def _needed(found: list[Obligation]) -> list[Obligation]:
    symbols, before = 0, -1
    while symbols != before:
        before = symbols
        kept = [each for each in found if each.supports == ALWAYS or each.supports & symbols]
        for each in kept:
            symbols |= each.source.symbols | each.design.symbols | each.given.symbols
    return kept


class _Matching(Execution):
    def __init__(self, terms: Terms, function: Function, block: BodySummary, flat: bool) -> None:
        super().__init__(terms, function, flat)
        self.unmatched = list(block.loops)
        self.given = terms.one
        self.found: list[Obligation] = []

    def claim(self, what: str, source: Term, design: Term, name: str = "", supports: int = ALWAYS) -> None:
        if source.sort != design.sort:
            raise Undecided(f"{what} is of kind {design.sort} in the design, and {source.sort} in the source")
        if not is_scalar(source) and source is not design:
            index = [self.terms.symbol("index") for _ in range(1 if self.flat else len(self.shapes[name]))]
            source, design = self.terms.read(source, index), self.terms.read(design, index)
        self.found.append(Obligation(what, source, design, self.given, supports))

    def close(self, block: BodySummary, checks: list[Term], where: str) -> None:
        """Ends a body: the design has no loop of its own in it, and passes its checks where the source does."""
        if self.unmatched:
            raise Undecided(f"{where} has no loop number {self.unmatched[0].number}")
        if block.checks:
            passed = self.terms.all([self.given, *checks])
            self.found.append(
                Obligation(f"the checks of {where}", self.terms.one, self.terms.all(block.checks), passed)
            )

    def loop(self, node: For | While, number: int, values: TermsByName, guard: Term) -> None:
        terms, where = self.terms, f"the loop at line {node.span.line}"
        entered, counter = self.entry(node, values, guard)
        twin = next((loop for loop in self.unmatched if loop.number == number), None)
        if twin:
            self.unmatched = [loop for loop in self.unmatched if loop is not twin]
            self.claim(f"the entry to {where}", entered, twin.entered)
        outer, siblings = self.given, self.unmatched
        self.given = terms.all([outer, entered])
        index = self._index(counter, twin, where)
        written = sorted(walk.writes(node.body))
        registers = {each.variable: each for each in twin.registers if each.variable in written} if twin else {}
        now, following = self._iteration(node, values, twin, index, [name for name in written if name not in registers])
        after = {
            name: self._carry(each, values[name], now[name], following[name], entered, outer, where)
            for name, each in registers.items()
        }
        self.given, self.unmatched = outer, siblings
        for name in now.keys() - registers.keys():
            after[name] = values[name] if entered is terms.zero else terms.symbol(f"last {name}", values[name].sort)
        values |= after

    def _index(self, counter: CounterSymbol | None, twin: LoopSummary | None, where: str) -> Term | None:
        if twin is None:
            return counter.seen(self.terms) if counter else None
        if (counter and counter.step) != (twin.counter and twin.counter.step):
            raise Undecided(f"{where} has another step in the design")
        if counter is None or twin.counter is None:
            return None
        self.claim(f"the start of {where}", counter.start, twin.counter.start)
        self.claim(f"the end of {where}", counter.stop, twin.counter.stop)
        return twin.counter.seen(self.terms)

    def _iteration(
        self, node: For | While, values: TermsByName, twin: LoopSummary | None, index: Term | None, unclaimed: list[str]
    ) -> tuple[TermsByName, TermsByName]:
        """The changing variables before one iteration, and all of them after it."""
        terms, where = self.terms, f"the loop at line {node.span.line}"
        now = {name: terms.symbol(name, values[name].sort) for name in unclaimed}
        written = walk.writes(node.body)
        for each in twin.registers if twin else ():
            if each.variable in written:
                if each.now.sort != values[each.variable].sort:
                    raise Undecided(f"'{each.variable}' is of another kind in the design")
                now[each.variable] = terms.symbol(each.variable, each.now.sort) if each.reduces else each.now
        mark, seen = len(self.found), self.loops_seen
        while True:
            following = values | now | ({node.var: index} if index and isinstance(node, For) else {})
            self.unmatched = list(twin.body.loops) if twin else []
            checks, again = self.iteration(node, following)
            steady = [name for name in unclaimed if name in now and following[name] in (now[name], values[name])]
            if not steady:
                break
            # A variable that the iteration leaves as it was, or resets to its first value, is no unknown: go again.
            now = {name: symbol for name, symbol in now.items() if name not in steady}
            self.found[mark:], self.loops_seen = [], seen
        for name in (name for name in unclaimed if name not in now):
            self.claim(f"'{name}', which {where} should leave alone,", following[name], values[name], name)
        if twin:
            self.close(twin.body, checks, where)
            if again and twin.again:
                self.claim(f"the condition of {where}", again, twin.again)
        return now, following

    def _carry(
        self, register: Register, init: Term, now: Term, following: Term, entered: Term, outer: Term, where: str
    ) -> Term:
        """States a register's obligations, and gives the variable's value after the loop."""
        terms, name, op = self.terms, register.variable, register.reduces
        supports = own_symbol(register.now) | own_symbol(register.final)
        step = f"'{name}' after an iteration of {where}"
        if register.element:
            # Always needed: op(init, after) may simplify to a term that mentions no symbol of the register.
            reorder = op if now.sort == "float" else None
            added = element_of(terms, following, now, op)
            design, gathered = terms.apply(op, now, register.element), (added, register.element) if added else None
            self.found.append(Obligation(step, following, design, self.given, ALWAYS, reorder, gathered))
            return terms.apply(op, init, register.after)
        self.claim(step, following, register.next, name, supports)
        if is_scalar(init):
            self.claim(f"'{name}' on entry to {where}", init, register.init, name, own_symbol(register.now))
        else:
            inner, self.given = self.given, outer
            self.claim(f"'{name}' on entry to {where}", init, register.init, name, supports)
            self.given = inner
        return value_after(terms, entered, register.final, init)
