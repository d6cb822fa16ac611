"""What is known about the integers at one point of a function."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from meshloom.analysis.intervals import ANY, HUGE, Interval, clamped, hull, of_form, of_operation
from meshloom.ir.affine import Affine, combine, linear
from meshloom.ir.function import Apply, Const, Expr, Load, Var

_MAX_RELATIONS = 16
_PROOF_DEPTH = 3


@dataclass
class Facts:
    """`ranges` bounds variables and the elements of arrays. A variable in `copies` equals a constant or another
    variable, and one in `forms` a linear form. Every form in `relations` is at least 0."""

    ranges: dict[str, Interval] = field(default_factory=dict)
    copies: dict[str, Const | Var] = field(default_factory=dict)
    forms: dict[str, Affine] = field(default_factory=dict)
    relations: tuple[Affine, ...] = ()
    cited: set[str] = field(default_factory=set)  # every name that a copy or a form has ever rested on

    def branch(self) -> "Facts":
        return Facts(dict(self.ranges), dict(self.copies), dict(self.forms), self.relations, self.cited)

    def forget(self, names: Iterable[str]) -> None:
        gone = set(names)
        for name in gone:
            self.ranges.pop(name, None)
            self.copies.pop(name, None)
            self.forms.pop(name, None)
        self.relations = tuple(form for form in self.relations if gone.isdisjoint(form.unknowns))
        if not gone.isdisjoint(self.cited):
            self.forms = {name: form for name, form in self.forms.items() if gone.isdisjoint(form.unknowns)}
            self.copies = {
                name: copy for name, copy in self.copies.items() if isinstance(copy, Const) or copy.name not in gone
            }

    def assign(self, name: str, value: Expr) -> None:
        bounds, form = self.range(value), self.form(value)
        self.forget([name])
        self.ranges[name] = bounds
        if isinstance(value, Const):
            self.copies[name] = value
        elif isinstance(value, Var) and value.name != name:
            self.copies[name] = value
            self.cited.add(value.name)
        if form is not None and name not in form.unknowns and len(form.terms) < _MAX_RELATIONS:
            self.forms[name] = form
            self.cited.update(form.unknowns)

    def merge(self, names: set[str], one: "Facts", other: "Facts") -> None:
        """Become what holds after a branch whose two sides assign `names`."""
        self.forget(names)
        for name in names:
            self.ranges[name] = hull(one.ranges.get(name, ANY), other.ranges.get(name, ANY))

    def form(self, expression: Expr) -> Affine | None:
        """The expression as a linear form over the oldest variables that it can be written in."""
        match expression:
            case Var(name, "int") if name in self.forms:
                return self.forms[name]
            case Apply("add" | "sub" | "mul" as op, (a, b)):
                left, right = self.form(a), self.form(b)
                if left is not None and right is not None:
                    return _small(combine(op, left, right))
            case Apply() | Load():
                pass
            case _:
                return linear(expression)
        low, high = self.range(expression)
        return Affine(int(low)) if low == high and _is_plain(expression) else None

    def range(self, expression: Expr) -> Interval:
        match expression:
            case Const(int(value)):
                return clamped(value, value)
            case Var(name, "int") | Load(name):
                return self.ranges.get(name, ANY)
            case Apply(op, args):
                low, high = clamped(*of_operation(op, [self.range(arg) for arg in args]))
                if op == "sub" and low < 0 and self.relations and (form := linear(expression)) is not None:
                    low = 0 if self.nonnegative(form.substituted(self.forms)) else low
                return low, high
        return ANY

    def nonnegative(self, form: Affine, depth: int = _PROOF_DEPTH) -> bool:
        """By the ranges alone, or after taking away relations that each cancel a variable."""
        if not _small(form):
            return False
        least = of_form(form, lambda name: self.ranges.get(name, ANY))[0]
        if least >= 0 or not depth:
            return least >= 0
        for relation in reversed(self.relations):
            factors = {form.coefficient(name) // c for name, c in relation.terms if not form.coefficient(name) % c}
            for factor in factors:
                if factor > 0 and self.nonnegative(form.plus(relation, -factor), depth - 1):
                    return True
        return False

    def at_most(self, left: Expr, right: Expr, gap: int = 0) -> bool:
        """Whether left + gap <= right is certain."""
        if self.range(left)[1] + gap <= self.range(right)[0]:
            return True
        slack = self._slack(left, right, gap)
        return slack is not None and self.nonnegative(slack)

    def _slack(self, left: Expr, right: Expr, gap: int) -> Affine | None:
        a, b = self.form(left), self.form(right)
        return None if a is None or b is None else b.plus(a, -1).shifted(-gap)

    def decide(self, op: str, left: Expr, right: Expr) -> bool | None:
        """The value of an integer comparison, if that is certain."""
        if op in ("lt", "le"):
            if self.at_most(left, right, int(op == "lt")):
                return True
            return False if self.at_most(right, left, int(op == "le")) else None
        if self.at_most(left, right, 1) or self.at_most(right, left, 1):
            return op == "ne"
        return op == "eq" if self.at_most(left, right) and self.at_most(right, left) else None

    def order(self, left: Expr, right: Expr, gap: int = 0) -> None:
        """Learn that left + gap <= right."""
        if (slack := self._slack(left, right, gap)) is not None:
            self.relations = (*self.relations[1 - _MAX_RELATIONS :], slack)
        if isinstance(left, Var):
            low, high = self.range(left)
            self.ranges[left.name] = low, min(high, self.range(right)[1] - gap)
        if isinstance(right, Var):
            low, high = self.range(right)
            self.ranges[right.name] = max(low, self.range(left)[0] + gap), high

    def given(self, condition: Expr, holds: bool) -> "Facts":
        """The facts on one side of a branch."""
        side = self.branch()
        side._assume(condition, holds)
        return side

    def _assume(self, condition: Expr, holds: bool) -> None:
        match condition:
            case Apply("lt" | "le" as op, (left, right)):
                if holds:
                    self.order(left, right, int(op == "lt"))
                else:
                    self.order(right, left, int(op == "le"))
            case Apply("eq" | "ne" as op, (left, right)) if holds != (op == "eq"):
                if self.at_most(left, right):
                    self.order(left, right, 1)
                elif self.at_most(right, left):
                    self.order(right, left, 1)
            case Apply("select", (first, second, other)) if holds and other == Const(0):
                self._assume(first, holds=True)
                self._assume(second, holds=True)
            case Apply("select", (first, other, second)) if not holds and other == Const(1):
                self._assume(first, holds=False)
                self._assume(second, holds=False)


def fixed(values: Mapping[str, int], nonnegative: Iterable[str] = ()) -> Facts:
    """The facts on entry, when the scalars `values` cannot change and some arrays hold nothing negative."""
    ranges = {name: clamped(value, value) for name, value in values.items()}
    forms: dict[str, Affine] = {name: Affine(value) for name, value in values.items()}
    return Facts(ranges | dict.fromkeys(nonnegative, (0, math.inf)), forms=forms)


def _is_plain(expression: Expr) -> bool:
    """Whether an expression of one possible value may be replaced by it: a quotient with such a range has one."""
    return not isinstance(expression, Load) and (
        not isinstance(expression, Apply) or (expression.op in _EXACT and all(map(_is_plain, expression.args)))
    )


_EXACT = {"add", "sub", "mul", "min", "max", "floordiv", "div"}


def _small(form: Affine | None) -> Affine | None:
    """None if repeated products have made its numbers huge."""
    return form if form and all(abs(each) < HUGE for each in (form.const, *dict(form.terms).values())) else None
