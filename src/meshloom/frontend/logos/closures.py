"""Compiles LOGOS expressions to closures over a frame, a list with a slot for each variable."""

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

from meshloom.errors import BadInput, Span, suggest
from meshloom.frontend.logos import syntax as s
from meshloom.frontend.logos.meter import CallFrame, Closure, Meter
from meshloom.frontend.logos.runtime import OPERATIONS, ORDERINGS
from meshloom.frontend.logos.survey import Survey
from meshloom.frontend.logos.values import Seq, UnplacedError

UNSET = object()

# What Python does the same way on two ints or two floats, while an int stays small.
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_COMPARISONS = ORDERINGS | {"==": operator.eq, "!=": operator.ne}
_ON_POSITIVES = {"/": operator.floordiv, "//": operator.floordiv, "%": operator.mod}
_SMALL = 2**120


def failing(message: str, span: Span) -> Closure:
    """An error that is reported only if the run gets there."""

    def fail(_: CallFrame) -> NoReturn:
        raise BadInput(message, span)

    return fail


def placed(meaning: Callable[..., Any], span: Span) -> Callable[..., Any]:
    def apply(*values: Any) -> Any:
        try:
            return meaning(*values)
        except UnplacedError as fault:
            raise BadInput(str(fault), span) from None

    return apply


class ExpressionCompiler:
    """`scopes` maps names to slots. A function also sees Main's top-level variables, `shared`.

    `comparisons` has the sides of each one compiled so far that can be evaluated again to no effect.
    """

    def __init__(self, shared: dict[str, int], meter: Meter, call: Callable[[s.Call], Closure]) -> None:
        self.scopes: list[dict[str, int]] = [{}]
        self.slots = 0
        self.shared = shared
        self.meter = meter
        self.survey = Survey()
        self.comparisons: list[tuple[Closure, Closure]] = []
        self.call = call

    def slot(self, name: str) -> int | None:
        return next((scope[name] for scope in reversed(self.scopes) if name in scope), None)

    def declare(self, name: str) -> int:
        if name not in self.scopes[-1]:
            self.scopes[-1][name] = self.slots
            self.slots += 1
        return self.scopes[-1][name]

    def holder(self, node: s.Name) -> tuple[Closure, int]:
        """Finds the frame that holds a variable, and its slot there."""
        if (slot := self.slot(node.name)) is not None:
            return lambda frame: frame, slot
        if node.name not in self.shared:
            known = sorted({name for scope in self.scopes for name in scope} | self.shared.keys())
            return failing(f"unknown name '{node.name}'; {suggest(node.name, known)}", node.span), 0
        main, at = self.meter.main, self.shared[node.name]
        early = failing(f"'{node.name}' is a variable of Main, which has not set it", node.span)
        return lambda frame: main if at < len(main) and main[at] is not UNSET else early(frame), at

    def kept(self, node: s.Expr) -> Closure:
        """A value that something will hold on to. If it is a sequence that is held already, it is now shared."""
        value = self.value(node)
        if not isinstance(node, s.Name) and not (isinstance(node, s.Operation) and node.op == "item"):
            return value

        def keep(frame: CallFrame) -> Any:
            found = value(frame)
            if type(found) is Seq:
                found.shared = True
            return found

        return keep

    def operands(self, nodes: tuple[s.Expr, ...]) -> list[Closure]:
        """An operand is kept if a call in a later one could change it."""
        calls = [at for at, node in enumerate(nodes) if at and self.survey.has_calls(node)]
        return [self.kept(node) if calls and at < calls[-1] else self.value(node) for at, node in enumerate(nodes)]

    def value(self, node: s.Expr) -> Closure:
        match node:
            case s.Literal(constant):
                return lambda _: constant
            case s.Name():
                return self._variable(node)
            case s.Empty():
                return lambda _: Seq()
            case s.Call():
                return self.call(node)
            case s.Between(ops, args, span):
                return _between([placed(OPERATIONS[op], span) for op in ops], *self.operands(args))
        parts = self.operands(node.args)
        if node.op in ("and", "or"):
            first, second = parts
            if node.op == "and":
                return lambda frame: bool(first(frame) and second(frame))
            return lambda frame: bool(first(frame) or second(frame))
        meaning = placed(OPERATIONS[node.op], node.span)
        if node.op not in ("item", "length", "not"):
            meaning = self.meter.weighed(meaning)
        if node.op in _COMPARISONS and not self.survey.has_calls(node):
            self.comparisons.append((parts[0], parts[1]))
        if len(parts) == 2:
            return _binary(node.op, meaning, *parts)
        if len(parts) == 1:
            (only,) = parts
            return lambda frame: meaning(only(frame))
        return lambda frame: meaning(*[part(frame) for part in parts])

    def _variable(self, node: s.Name) -> Closure:
        if (slot := self.slot(node.name)) is not None:
            return operator.itemgetter(slot)
        if node.name == "pi" and "pi" not in self.shared:
            return lambda _: math.pi
        find, at = self.holder(node)
        return lambda frame: find(frame)[at]


def _between(compare: list[Callable[..., Any]], low: Closure, middle: Closure, high: Closure) -> Closure:
    return lambda frame: compare[0](low(frame), (value := middle(frame))) and compare[1](value, high(frame))


def _binary(op: str, meaning: Callable[..., Any], left: Closure, right: Closure) -> Closure:
    """The usual operands take a short cut, and all others the full `meaning`."""
    quick: Any = _ARITHMETIC.get(op) or _COMPARISONS.get(op) or _ON_POSITIVES.get(op)
    least = -_SMALL

    def arithmetic(frame: CallFrame) -> Any:
        a, b = left(frame), right(frame)
        if type(a) is int and type(b) is int:
            if least < (result := quick(a, b)) < _SMALL:
                return result
        elif type(a) is float and type(b) is float:
            return quick(a, b)
        return meaning(a, b)

    def comparison(frame: CallFrame) -> Any:
        a, b = left(frame), right(frame)
        return quick(a, b) if type(a) is type(b) and (type(a) is int or type(a) is float) else meaning(a, b)

    def division(frame: CallFrame) -> Any:
        a, b = left(frame), right(frame)
        return quick(a, b) if type(a) is int and type(b) is int and a >= 0 and b > 0 else meaning(a, b)

    def item(frame: CallFrame) -> Any:
        a, b = left(frame), right(frame)
        return a[b - 1] if type(b) is int and type(a) is Seq and 0 < b <= len(a) else meaning(a, b)

    if quick:
        return arithmetic if op in _ARITHMETIC else comparison if op in _COMPARISONS else division
    return item if op == "item" else lambda frame: meaning(left(frame), right(frame))
