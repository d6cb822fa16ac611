"""Reasons about the bounds of slices while a program is being read.

A bound is put in terms of constants and the counters of the loops around it. A scalar argument that it rests on becomes
a size, so that the loops over a slice have affine bounds.
"""

import math

from meshloom.analysis.ranges import Facts
from meshloom.errors import Span
from meshloom.frontend.core.code import Code
from meshloom.frontend.core.simplify import position
from meshloom.frontend.core.terms import ZERO, fold
from meshloom.frontend.core.values import ElementIndexes, NeedsConstant, Number
from meshloom.ir import walk
from meshloom.ir.affine import Affine, linear, spelled
from meshloom.ir.function import Const, Expr, Load, Var


class Extents:
    """Integer arithmetic at one place of the program. No later statement changes the value of a result."""

    def __init__(self, code: Code, span: Span) -> None:
        self.code, self.span = code, span
        self._facts = Facts()
        self._is_exact: dict[str, bool] = {}

    def _exact(self, name: str) -> bool:
        """Whether a variable follows from scalar arguments and counters alone."""
        if name not in self._is_exact:
            definition = self.code.definitions.get(name)
            self._is_exact[name] = (
                all(map(self._exact, walk.reads(definition))) if definition else self.code.is_settled(Var(name, "int"))
            )
        return self._is_exact[name]

    def _learn(self, *expressions: Expr) -> Facts:
        code, facts = self.code, self._facts
        for name in sorted(walk.reads(*expressions)):
            if name in facts.ranges:
                continue
            if fixed := code.fixed.of(Var(name, "int")):
                code.fix(fixed)
                facts.assign(name, Const(fixed.value))
            elif name in code.counters:
                self._learn_counter(Var(name, "int"), *code.counters[name])
            elif definition := code.definitions.get(name):
                inner = [*walk.parts(definition)]
                if self._exact(name) or not any(
                    isinstance(p, Load) or getattr(p, "kind", "") == "float" for p in inner
                ):
                    self._learn(definition)
                if code.is_settled(definition):
                    facts.assign(name, position(definition, facts, self.span))
                else:
                    facts.ranges[name] = facts.range(definition)
        return facts

    def _learn_counter(self, counter: Var, start: Expr, stop: Expr, step: int) -> None:
        facts = self._facts
        facts.ranges[counter.name] = -math.inf, math.inf
        if not self.code.is_settled(start, stop):
            stop = counter
        if not self.code.is_settled(start):
            return
        first, end = (position(bound, self._learn(bound), self.span) for bound in (start, stop))
        if (
            isinstance(first, Const)
            and isinstance(end, Const)
            and (points := range(int(first.value), int(end.value), step))
        ):
            end = Const(points[-1] + (1 if step > 0 else -1))
        facts.order(*((first, counter) if step > 0 else (counter, first)))
        if end != counter:
            facts.order(*((counter, end, 1) if step > 0 else (end, counter, 1)))

    def form(self, expression: Expr) -> Affine | None:
        return linear(self.simplest(expression))

    def simplest(self, expression: Expr) -> Expr:
        return position(expression, self._learn(expression), self.span)

    def settled(self, expression: Expr) -> Expr:
        """The value as it is now: an affine form, if need be over a new variable."""
        if (fixed := self.code.known(Number(expression, "int"))) is not None:
            return Const(fixed)
        if self.code.is_settled(expression) and linear(simplest := self.simplest(expression)) is not None:
            return simplest
        return self.simplest(self.code.temporary(Number(expression, "int"), self.span).expr)

    def apply(self, op: str, left: Expr, right: Expr | int) -> Expr:
        right = Const(right) if isinstance(right, int) else right
        for low, high in ((left, right), (right, left)) if op in ("min", "max") else ():
            if self.at_most(low, high):
                return low if op == "min" else high
        return self.settled(fold(op, self.span, left, right))

    def at_most(self, left: Expr, right: Expr, gap: int = 0) -> bool:
        return self._learn(left, right).at_most(self.simplest(left), self.simplest(right), gap)

    def length(self, extent: Expr) -> Expr:
        """An extent may be negative, which stands for 0."""
        return self.apply("max", extent, ZERO)

    def equal(self, one: Expr, other: Expr) -> bool:
        return one == other or self.simplest(one) == self.simplest(other)

    def require(self, op: str, left: Expr, right: Expr, message: str) -> None:
        """Stops the run unless the comparison holds."""
        self.code.check(self.simplest(fold(op, self.span, left, right)), message, self.span)

    def most(self, extent: Expr) -> int:
        most = self._learn(extent).range(self.simplest(extent))[1]
        if most == math.inf:
            raise unknown_size(self.span)
        return max(int(most), 0)

    def product(self, shape: ElementIndexes) -> Expr:
        total: Expr = Const(1)
        for extent in shape:
            total = self.apply("mul", total, self.length(extent))
        return total

    def constants(self, shape: ElementIndexes) -> tuple[int, ...]:
        if not all(isinstance(extent, Const) for extent in shape):
            raise unknown_size(self.span)
        return tuple(map(self.most, shape))

    def divided(self, index: Expr, extent: Expr) -> tuple[Expr, Expr]:
        """The quotient and the remainder of an index that is not negative."""
        size = int(extent.value) if isinstance(extent, Const) else 0
        if size and self.code.is_settled(index) and (form := self.form(index)) is not None:
            whole = Affine(form.const // size, tuple((name, c // size) for name, c in form.terms if not c % size))
            rest = spelled(form.plus(whole, -size), self.span)
            if self.at_most(ZERO, rest) and self.at_most(rest, Const(size), 1):
                return spelled(whole, self.span), rest
        return fold("floordiv", self.span, index, extent), fold("mod", self.span, index, extent)

    def never_meet(self, one: Expr, other: Expr) -> bool:
        if self.at_most(one, other, 1) or self.at_most(other, one, 1):
            return True
        gap = self.form(fold("sub", self.span, one, other))
        return gap is not None and bool(gap.terms) and gap.const % math.gcd(*(c for _, c in gap.terms)) != 0


def unknown_size(span: Span) -> NeedsConstant:
    return NeedsConstant("a size must follow from constants, scalar arguments and the sizes of other arrays", span)
