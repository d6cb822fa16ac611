"""Writes the expressions of one reading, with the types that its variables have settled on."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from meshloom.errors import Span
from meshloom.frontend.core import dtypes
from meshloom.frontend.core.fixed_values import FixedValue
from meshloom.frontend.core.terms import ONE, ZERO, fold, negated
from meshloom.frontend.core.values import (
    PYTHON,
    ArrayView,
    Dtypes,
    Key,
    Number,
    NumberType,
    Value,
    common_type,
    is_unbounded,
    kind_of,
    literal,
    pieces,
    rebuilt,
)
from meshloom.frontend.core.writer import StatementWriter
from meshloom.ir import walk
from meshloom.ir.function import Assign, Const, Expr, If, Var
from meshloom.ir.ops import OPS, for_kind

_DEEPEST_EXPRESSION = 16

_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "lt", ">=": "le"}


class Code(StatementWriter):
    """One reading of a program: what both languages lower their numbers and their control flow with."""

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

    def given_type(self, number: Number) -> NumberType:
        if number.type == "float" and self._infinite(number):
            return "infinite"
        return "zero" if number.type == "int" and number.constant == 0 else number.type

    def held_as(self, type: NumberType, number: Number, span: Span) -> Number:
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
        if is_unbounded(types) and types != {"infinite"}:
            return [self.held_as("unbounded", each, span) for each in (left, right)]
        return []

    def settled_type(self, key: Key, otherwise: NumberType, span: Span) -> NumberType:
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

    def apply(self, op: str, span: Span, *operands: Number | float, type: NumberType | None = None) -> Number:
        """An operation of the table. Integer operands become floats where it takes floats."""
        self.spend(span)
        numbers = (each if isinstance(each, Number) else literal(each) for each in operands)
        pairs = zip(numbers, OPS[op].takes, strict=True)
        args = [self.as_float(number, span) if kind == "f" else number for number, kind in pairs]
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
        return self.apply(op, span, left, right, type=float_type(left, right))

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
        return self.apply("fpow", span, base, exponent, type=float_type(base, exponent))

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
            return replace(
                self.apply(for_kind("select", kind_of(type)), span, test, one, other, type=type), dtypes=either
            )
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


def float_type(left: Number, right: Number) -> NumberType:
    """That of a result which runs as a float. It is sure to be one in the source too only if an operand is."""
    return "float" if "float" in (left.type, right.type) else "mixed"
