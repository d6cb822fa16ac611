"""Writes the statements of one reading: fresh names, blocks, branches and loops."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.exits import Exit
from meshloom.frontend.core.fixed_values import FixedValues
from meshloom.frontend.core.lessons import Lessons
from meshloom.frontend.core.terms import ONE, ZERO, negated
from meshloom.frontend.core.values import Key, Number, Renewal
from meshloom.ir.function import Assign, Check, Expr, For, Hint, If, Scalar, Stmt, Var, While

MAX_OPERATIONS = 20_000  # statements and operations, once calls are inlined


class TooLarge(BadInput):
    """No further reading can make the program smaller."""


class StatementWriter:
    """The state of one reading of a program. Statements go to the end of `block`."""

    def __init__(self, lessons: Lessons, truths_are_numbers: bool) -> None:
        self.lessons = lessons
        self.truths_are_numbers = truths_are_numbers
        self.as_numpy = False  # see `dtypes`
        self.differs_from_numpy = False
        self.has_large_integers = False  # among the arguments: too large for fp32 to hold
        self.infinity = 2**63 - 1  # what an unbounded variable holds for one
        self.prologue: list[Stmt] = []  # what runs once, before all else
        self.block: list[Stmt] = []
        self.path: tuple[Span, ...] = ()  # the calls being inlined
        self.loops: list[tuple[Exit, Exit]] = []  # the break and the continue of each enclosing loop
        self.iteration: object = None  # stands for the innermost loop of the program
        self.copy: tuple[Hashable, ...] = ()  # tells apart the copies of unrolled code
        self.counters: dict[str, tuple[Expr, Expr, int]] = {}  # the start, stop and step of each
        self.operands: dict[Expr, Key] = {}  # the small operand that each load of a broadcast belongs to
        self.hints: dict[Span, Hint] = {}
        self.marks: dict[str, Renewal] = {}
        self.scalars: dict[str, Scalar] = {}
        self.sizes: set[str] = set()
        self.fixed = FixedValues(self.scalars)
        self.rounds_sizes = False  # whether a size comes from a float
        self.definitions: dict[str, Expr] = {}  # of the variables that are assigned only once
        self.taken: set[str] = set()
        self._suffixes: Counter[str] = Counter()
        self._visits: Counter[Hashable] = Counter()
        self._operations = 0

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self.taken:
            self._suffixes[hint] += 1
            name = f"{hint}_{self._suffixes[hint] + 1}"
        self.taken.add(name)
        return name

    def key(self, span: Span, what: Hashable) -> Key:
        return self.path, self.copy, span, what

    def numbered_key(self, span: Span, what: Hashable) -> Key:
        """Another one each time that it is asked for."""
        key = self.key(span, what)
        self._visits[key] += 1
        return key, self._visits[key]

    @contextmanager
    def instance(self, tag: Hashable) -> Iterator[None]:
        """What is read inside learns nothing from other readings of the same text."""
        outer, self.copy = self.copy, (*self.copy, tag)
        try:
            yield
        finally:
            self.copy = outer

    def mark(self, renewal: Renewal, span: Span) -> None:
        """Notes it as an assignment to a variable that nothing reads."""
        self.marks[name := self.fresh("renewal")] = renewal
        self.emit(Assign(Var(name, "int"), ZERO, span))

    def spend(self, span: Span) -> None:
        self._operations += 1
        if self._operations > MAX_OPERATIONS * (8 if self.as_numpy else 1):
            raise TooLarge(
                f"with its calls inlined, the function passes {MAX_OPERATIONS:,} operations, the limit", span
            )

    def emit(self, *statements: Stmt) -> None:
        for statement in statements:
            self.spend(statement.span)
            self.block.append(statement)

    def check(self, condition: Expr, message: str, span: Span) -> None:
        if condition != ONE:
            self.emit(Check(condition, message, span))

    @contextmanager
    def writing(self, block: list[Stmt]) -> Iterator[list[Stmt]]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def branch(self, test: Number, then: Callable[[], None], otherwise: Callable[[], None], span: Span) -> None:
        with self.writing([]) as first:
            then()
        with self.writing([]) as second:
            otherwise()
        self.emit(If(test.expr, tuple(first), tuple(second), span))

    def count(self, hint: str, start: Expr, stop: Expr, step: int, body: Callable[[Number], None], span: Span) -> None:
        """A loop over range(start, stop, step)."""
        name = self.fresh(hint)
        self.counters[name] = start, stop, step
        iteration, way_out = self._iteration(lambda: body(Number(Var(name, "int"), "int")), span)
        self.emit(*way_out.close((For(name, start, stop, step, iteration, span),), span, self.fresh))

    def repeat(self, condition: Callable[[], Number], body: Callable[[], None], span: Span) -> None:
        """A loop that tests before each iteration. What the test needs runs before the loop and after each one."""
        with self.writing([]) as testing, self._iterating():
            test = condition()
        iteration, way_out = self._iteration(body, span)
        going = test.expr
        first = iteration[0] if iteration and not testing and going == ONE else None
        if isinstance(first, If) and not first.otherwise and way_out.is_all_of(first.then):
            going, iteration = negated(first.condition, span), iteration[1:]  # `while True`, then `if done: break`
        self.emit(*way_out.close((*testing, While(going, (*iteration, *testing), span)), span, self.fresh))

    def _iteration(self, body: Callable[[], None], span: Span) -> tuple[tuple[Stmt, ...], Exit]:
        way_out, way_on = self.exit("stopped"), self.exit("skipped")
        self.loops.append((way_out, way_on))
        with self.writing([]) as iteration, self._iterating():
            body()
        self.loops.pop()
        return way_on.close(tuple(iteration), span, self.fresh), way_out

    @contextmanager
    def _iterating(self) -> Iterator[None]:
        outer, self.iteration = self.iteration, object()
        yield
        self.iteration = outer

    def exit(self, hint: str) -> Exit:
        return Exit(Var(self.fresh(hint), "int"))
