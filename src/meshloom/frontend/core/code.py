"""Writes statements: operations, temporaries, branches and loops."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from meshloom.errors import BadInput, Span
from meshloom.frontend.core import dtypes
from meshloom.frontend.core.exits import Exit
from meshloom.frontend.core.fixed_values import FixedValue, FixedValues
from meshloom.frontend.core.terms import ONE, ZERO, fold, negated
from meshloom.frontend.core.values import (
    PYTHON,
    ArrayView,
    Dtypes,
    Key,
    Lessons,
    Number,
    Renewal,
    Type,
    Value,
    common_type,
    kind_of,
    literal,
    pieces,
    rebuilt,
)
from meshloom.ir import walk
from meshloom.ir.function import Assign, Check, Const, Expr, For, Hint, If, Scalar, Stmt, Var, While
from meshloom.ir.ops import OPS

MAX_OPERATIONS = 20_000  # statements and operations, once calls are inlined
_DEEPEST_EXPRESSION = 16

_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "lt", ">=": "le"}


class TooLarge(BadInput):
    """No further reading can make the program smaller."""


class Code:
    """One reading of a program. Statements go to the end of `block`."""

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

    # Types.

    def reads_as_numpy(self) -> bool:
        """To be asked at each place where NumPy's meaning is not the design's."""
        self.differs_from_numpy = True
        return self.as_numpy

    def settled_dtypes(self, key: Key, otherwise: Dtypes = PYTHON) -> Dtypes:
        return frozenset().union(*self.lessons.dtypes.get(key, {}).values()) or otherwise

    def _infinite(self, number: Number) -> int:
        """The sign of a number that is known to be infinite, in a language where integers compare with one; else 0."""
        node = number.expr
        while isinstance(node, Var) and node.name in self.definitions:
            node = self.definitions[node.name]
        is_infinite = self.truths_are_numbers and isinstance(node, Const) and abs(node.value) == math.inf
        return (1 if node == Const(math.inf) else -1) if is_infinite else 0

    def given_type(self, number: Number) -> Type:
        if number.type == "float" and self._infinite(number):
            return "infinite"
        return "zero" if number.type == "int" and number.constant == 0 else number.type

    def held_as(self, type: Type, number: Number, span: Span) -> Number:
        """The number as a place of `type` holds it."""
        if type != "unbounded":
            return self.as_float(number, span) if kind_of(type) == "float" else number
        if sign := self._infinite(number):
            return literal(sign * self.infinity)
        if number.type == "int":
            message = "this integer is too large for a variable that starts as an infinity; start it as an integer"
            most = literal(self.infinity)
            number = dtypes.required(
                self, number, lambda n: self.apply("lt", span, self.absolute(n, span), most), message, span
            )
        return replace(number, type="int")

    def finite_integer(self, number: Number, span: Span) -> Number:
        """An unbounded number as the integer that it must be here. Any other stays as it is."""
        if number.type != "unbounded":
            return number
        number = self.reusable(replace(number, type="int"), span)
        finite = self.apply("ne", span, self.absolute(number, span), literal(self.infinity))
        self.check(finite.expr, "an integer is needed here, and this is still an infinity", span)
        return number

    def _as_unbounded(self, left: Number, right: Number, span: Span) -> list[Number]:
        """Both as integers, if they are integers and infinities, with at least one that may be either."""
        types = {self.given_type(left), self.given_type(right)}
        if (
            types <= {"infinite", "unbounded", "int", "zero"}
            and types & {"infinite", "unbounded"}
            and types != {"infinite"}
        ):
            return [self.held_as("unbounded", each, span) for each in (left, right)]
        return []

    def settled_type(self, key: Key, otherwise: Type, span: Span) -> Type:
        """The type that covers all that earlier readings saw given to a variable or an array."""
        seen = self.lessons.types.get(key)
        return common_type(set(seen.values()), span, self.truths_are_numbers) if seen else otherwise

    def note_type(self, key: Key, number: Number, span: Span) -> None:
        """What a place gives replaces what it gave in the last reading, when less was known."""
        place = self.path, span
        self._visits[key, place] += 1
        self.lessons.types.setdefault(key, {})[place, self._visits[key, place]] = self.given_type(number)
        self.lessons.dtypes.setdefault(key, {})[place, self._visits[key, place]] = number.dtypes

    def give(self, key: Key, place: Number, number: Number, span: Span) -> Expr:
        """Notes that a place with the types of `place` is given `number`, and converts it."""
        self.note_type(key, number, span)
        if self.settled_type(key, place.type, span) != place.type or self.settled_dtypes(key) != place.dtypes:
            self.lessons.news = True
        return self.held_as(place.type, number, span).expr

    def as_float(self, number: Number, span: Span) -> Number:
        if number.type == "unbounded":
            whole = self.reusable(replace(number, type="int"), span)
            is_infinite = self.apply("eq", span, self.absolute(whole, span), literal(self.infinity))
            scale = self.apply("fselect", span, is_infinite, literal(math.inf), literal(1.0))
            return self.apply("fmul", span, whole, scale, type="mixed")
        return number if number.is_float else self.apply("itof", span, number)

    def truth(self, number: Number, span: Span) -> Number:
        number = replace(number, dtypes=PYTHON)
        return number if number.type == "bool" else self.compare("!=", number, Number(ZERO, "int"), span)

    # Expressions.

    def apply(self, op: str, span: Span, *args: Number, type: Type | None = None) -> Number:
        """An operation of the table. Integer operands become floats where it takes floats."""
        self.spend(span)
        takes = OPS[op].takes
        args = tuple(self.as_float(arg, span) if kind == "f" else arg for arg, kind in zip(args, takes, strict=True))
        made = fold(op, span, *(arg.expr for arg in args))
        return self.shallow(Number(made, type or OPS[op].gives, max(arg.depth for arg in args) + 1), span)

    def shallow(self, number: Number, span: Span) -> Number:
        if isinstance(number.expr, Const | Var):
            return replace(number, depth=0)
        return self.temporary(number, span) if number.depth > _DEEPEST_EXPRESSION else number

    def arithmetic(self, op: str, left: Number, right: Number, span: Span, keeps_nans: bool = False) -> Number:
        """add, sub, mul, min or max: on floats if either side is one."""
        if not left.is_float and not right.is_float:
            return self.apply(op, span, left, right)
        if op in ("min", "max") and (integers := self._as_unbounded(left, right, span)):
            return self.apply(op, span, *integers, type="unbounded")
        op = f"py{op}" if op in ("min", "max") and not keeps_nans else f"f{op}"
        return self.apply(op, span, left, right, type="float" if "float" in (left.type, right.type) else "mixed")

    def compare(self, symbol: str, left: Number, right: Number, span: Span) -> Number:
        common = dtypes.promoted((left, right))
        left, right = self._as_unbounded(left, right, span) or dtypes.operands(self, (left, right), common, span)
        truth = frozenset(name and "bool" for name in common)
        op = ("f" if left.is_float or right.is_float else "") + _COMPARISONS[symbol]
        left, right = (right, left) if ">" in symbol else (left, right)
        if left.constant is not None and right.constant is not None:
            return Number(fold(op, span, left.expr, right.expr), "bool", 0, truth)  # exactly, with no conversion
        return replace(self.apply(op, span, left, right, type="bool"), dtypes=truth)

    def negation(self, condition: Number, span: Span) -> Number:
        return self.shallow(Number(negated(condition.expr, span), "bool", condition.depth + 1), span)

    def absolute(self, number: Number, span: Span) -> Number:
        if number.is_float:
            return self.apply("fabs", span, number, type=number.type.replace("unbounded", "mixed"))
        number = self.reusable(number, span)
        return self.apply("max", span, number, self.apply("sub", span, Number(ZERO, "int"), number))

    def power(self, base: Number, exponent: Number, span: Span) -> Number:
        """A small constant power is a product, which needs no function unit."""
        if exponent.constant in (2, 3, 4):
            base = self.reusable(self.as_float(base, span) if exponent.is_float else base, span)
            product = base
            for _ in range(int(exponent.constant or 0) - 1):
                product = self.arithmetic("mul", product, base, span)
            return replace(product, type="float") if exponent.type == "float" else product
        if not base.is_float and not exponent.is_float:
            return self.apply("pow", span, base, exponent)
        return self.apply(
            "fpow", span, base, exponent, type="float" if "float" in (base.type, exponent.type) else "mixed"
        )

    def temporary(self, number: Number, span: Span, hint: str = "t") -> Number:
        """The value as it is now, in a variable that nothing else assigns."""
        variable = Var(self.fresh(hint), kind_of(number.type))
        self.definitions[variable.name] = number.expr
        self.fixed.define(variable.name, number.expr)
        self.emit(Assign(variable, number.expr, span))
        return replace(number, expr=variable, depth=0)

    def variable(self, first: Number, span: Span, hint: str) -> Var:
        """A variable that the caller goes on to assign."""
        variable = Var(self.fresh(hint), kind_of(first.type))
        self.emit(Assign(variable, first.expr, span))
        return variable

    def is_settled(self, *expressions: Expr) -> bool:
        """Whether no later statement can change their values."""
        names = walk.reads(*expressions)
        return all(name in self.definitions or name in self.scalars or name in self.counters for name in names)

    def settled(self, number: Number, span: Span) -> Number:
        """The value as it is now, as a constant or a variable."""
        is_plain = isinstance(number.expr, Const | Var) and self.is_settled(number.expr)
        return number if is_plain else self.temporary(number, span)

    def offset(self, start: Expr, count: Expr, step: int, span: Span) -> Expr:
        """start + count * step"""
        return fold("add" if step > 0 else "sub", span, start, fold("mul", span, count, Const(abs(step))))

    def reusable(self, number: Number, span: Span) -> Number:
        """The value in a form that one expression can repeat at no cost."""
        return number if isinstance(number.expr, Const | Var) else self.temporary(number, span)

    def pinned(self, value: Value, span: Span) -> Value:
        """The value as it is now, whatever later statements assign or store."""
        if isinstance(value, Number):
            return value if isinstance(value.expr, Const) else self.temporary(value, span)
        if isinstance(value, ArrayView):
            return replace(value, prefix=tuple(self.temporary(Number(at, "int"), span).expr for at in value.prefix))
        parts = pieces(value)
        return value if parts is None else rebuilt(value, [self.pinned(part, span) for part in parts])

    def in_order(self, makers: Iterable[Callable[[], Value]], span: Span) -> list[Value]:
        """Operands from left to right. Those already made are pinned before the statements of a later one."""
        values: list[Value] = []
        safe = 0
        for make in makers:
            with self.writing([]) as statements:
                value = make()
            if statements:
                values[safe:] = [self.pinned(earlier, span) for earlier in values[safe:]]
                safe = len(values)
                self.block += statements
            values.append(value)
        return values

    def choose(self, test: Number, then: Callable[[], Number], otherwise: Callable[[], Number], span: Span) -> Number:
        """Evaluates only the side that `test` picks."""
        if test.constant is not None:
            return then() if test.constant else otherwise()
        with self.writing([]) as first:
            one = then()
        with self.writing([]) as second:
            other = otherwise()
        type = common_type([self.given_type(one), self.given_type(other)], span, self.truths_are_numbers)
        either = one.dtypes | other.dtypes
        with self.writing(first):
            one = self.held_as(type, one, span)
        with self.writing(second):
            other = self.held_as(type, other, span)
        if not first and not second:
            op = "fselect" if kind_of(type) == "float" else "select"
            return replace(self.apply(op, span, test, one, other, type=type), dtypes=either)
        chosen = Var(self.fresh("t"), kind_of(type))
        for side, number in ((first, one), (second, other)):
            with self.writing(side):
                self.emit(Assign(chosen, number.expr, span))
        self.emit(If(test.expr, tuple(first), tuple(second), span))
        return Number(chosen, type, 0, either)

    def select(self, test: Number, one: Number, other: Number, span: Span) -> Number:
        return self.choose(test, lambda: one, lambda: other, span)

    def both(self, first: Number, second: Callable[[], Number], span: Span) -> Number:
        return self.choose(first, second, lambda: Number(ZERO, "bool"), span)

    def either(self, first: Number, second: Callable[[], Number], span: Span) -> Number:
        return self.choose(first, lambda: Number(ONE, "bool"), second, span)

    def known(self, number: Number) -> int | None:
        """An integer's value, if constants and scalar arguments fix it. Those arguments become sizes."""
        if not (found := self.fixed.of(number.expr)):
            return None
        self.fix(found)
        return int(found.value)

    def fix(self, found: FixedValue) -> None:
        self.sizes |= found.arguments
        self.rounds_sizes |= found.is_rounded and bool(found.arguments)

    def constant(self, number: Number) -> int | float | None:
        """Its value, if constants alone fix it."""
        found = self.fixed.of(number.expr)
        return found.value if found and not found.arguments else None

    # Control.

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
