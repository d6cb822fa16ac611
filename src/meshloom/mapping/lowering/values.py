"""Makes values: folds constants, applies identities, and shares what is equal."""

from collections.abc import Mapping
from dataclasses import replace
from math import isinf
from typing import Any

from meshloom.analysis.intervals import of_order
from meshloom.errors import Span
from meshloom.ir.ops import COMPARISONS, OPS, Kind, for_kind
from meshloom.mapping.lowering.linear import Forms
from meshloom.mapping.lowering.nest import NestLoop, NestValue, depth, upstream

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "or": 0, "xor": 0, "and": -1, "shl": 0, "shr": 0, "div": 1, "floordiv": 1}
"""A second operand that leaves the first as it is."""
_LARGEST = 2**63
"""A constant from here up is left to a cell, which reports it with its line."""


class NestValues:
    def __init__(self, fixed: Mapping[str, int]) -> None:
        self.forms = Forms(fixed)
        self._shared: dict[tuple[Any, ...], NestValue] = {}

    def node(
        self,
        op: str,
        args: tuple[NestValue, ...],
        kind: Kind,
        span: Span,
        detail: Any = None,
        scope: NestLoop | None = None,
    ) -> NestValue:
        """The one value with this operation and these operands, in the outermost loop that can hold it."""
        key = op, args, kind, repr(detail), scope
        if key not in self._shared:
            scope = max((scope, *(arg.scope for arg in args)), key=depth)
            carries = frozenset().union(*(arg.carries for arg in args))
            self._shared[key] = NestValue(op, args, kind, span, scope, detail, carries)
        return self._shared[key]

    def const(self, number: int | float) -> NestValue:
        if isinstance(number, float):
            return self.node("const", (), "float", Span(), number)
        return self.node("const", (), "int", Span(), int(number))

    def argument(self, name: str, kind: Kind) -> NestValue:
        return self.node("argument", (), kind, Span(), name)

    def padded(self, value: NestValue, shape: tuple[int, ...]) -> NestValue:
        """A select as one load, if it only puts a constant in place of what is outside an array of that shape."""
        if value.op not in ("select", "fselect") or value.args[1].op != "load" or value.args[2].op != "const":
            return value
        (test, load, fill), span = value.args, value.span
        tests = {each for each in upstream([test], lambda each: each.op in ("and", "le", "lt")) if each.op != "and"}
        joined = all(
            arg.op in ("and", "le", "lt") for each in upstream([test], lambda x: x.op == "and") for arg in each.args
        )
        bounds = set[NestValue]()
        for place, size in zip(load.args, shape, strict=True):
            bounds |= {
                self.apply("le", (self.const(0), place), span),
                self.apply("lt", (place, self.const(size)), span),
            }
        if not joined or not tests or tests != bounds - {self.const(1)}:
            return value
        padded = replace(load, fill=fill.detail, serial=value.serial)
        return self._shared.setdefault((value,), padded)

    def select(self, condition: NestValue, chosen: NestValue, other: NestValue, span: Span) -> NestValue:
        return self.apply(for_kind("select", chosen.kind), (condition, chosen, other), span)

    def apply(self, op: str, args: tuple[NestValue, ...], span: Span) -> NestValue:
        operation = OPS[op]
        if op in ("select", "fselect"):
            return self._chosen(*args) or self.node(op, args, operation.gives, span)
        if all(arg.op == "const" for arg in args) and (folded := self._folded(op, args)):
            return folded
        # Which operand a float minimum gives matters for a NaN or a signed zero.
        if operation.commutes and op not in ("fmin", "fmax", "pymin", "pymax"):
            args = tuple(sorted(args, key=lambda arg: (arg.op == "const", arg.serial)))
        return self._simpler(op, args, span) or self.node(op, args, operation.gives, span)

    def _folded(self, op: str, args: tuple[NestValue, ...]) -> NestValue | None:
        """Float arithmetic is left to the cells, which round it."""
        if OPS[op].takes.strip("i") and op != "fneg":
            return None
        try:
            number = OPS[op].meaning(*(arg.detail for arg in args))
        except (ArithmeticError, ValueError):
            return None
        return self.const(number) if -_LARGEST <= number < _LARGEST else None

    def _chosen(self, condition: NestValue, chosen: NestValue, other: NestValue) -> NestValue | None:
        if condition.op == "const":
            return chosen if condition.detail else other
        if condition.op in COMPARISONS and chosen.kind == "int" and (chosen.constant, other.constant) == (1, 0):
            return condition
        return chosen if chosen is other else None

    def _simpler(self, op: str, args: tuple[NestValue, ...], span: Span) -> NestValue | None:
        if op in ("lt", "le"):
            left, right = map(self.forms.of, args)
            # Terms that cancel must be bounded too, or the comparison would be another one at a fixed width.
            if any(isinf(end) for side in (left, right) for end in self.forms.interval(side)):
                return None
            least, most = of_order(op, self.forms.interval(left.plus(right, -1)))
            return self.const(least) if least == most else None
        if len(args) != 2 or args[1].op != "const" or args[1].kind != "int":
            return None
        first, number = args[0], args[1].detail
        if op == "sub" and abs(number) < _LARGEST:
            return self.apply("add", (first, self.const(-number)), span)
        if _NEUTRAL.get(op) == number or (op == "ne" and number == 0 and first.op in COMPARISONS):
            return first
        nested = OPS[op].associates and first.op == op and first.args[1].op == "const"
        if nested and (both := self._folded(op, (first.args[1], args[1]))):
            return self.apply(op, (first.args[0], both), span)
        return None
