"""One forward pass: constants and copies propagate, decided tests go, and indexes become plain linear forms."""

import math
from collections.abc import Iterable

from meshloom.analysis.intervals import ANY
from meshloom.analysis.ranges import Facts
from meshloom.errors import Span
from meshloom.frontend.core.terms import WRAP, ZERO, can_fail, fold
from meshloom.ir import walk
from meshloom.ir.affine import spelled
from meshloom.ir.function import Apply, Assign, Check, Const, Expr, For, If, Load, Stmt, Store, Var, While
from meshloom.ir.walk import Body


def simplify(body: Body, facts: Facts) -> Body:
    return _Simplifier().block(body, facts)[0]


def _expression(node: Expr, facts: Facts) -> Expr:
    match node:
        case Const():
            return node
        case Var():
            return facts.copies.get(node.name, node)
        case Load():
            return Load(node.array, tuple(position(at, facts, node.span) for at in node.index), node.span)
    if node.op in ("select", "fselect"):
        condition = _expression(node.args[0], facts)
        then = _expression(node.args[1], facts.given(condition, True))
        return fold(node.op, node.span, condition, then, _expression(node.args[2], facts.given(condition, False)))
    args = [_expression(arg, facts) for arg in node.args]
    if node.op == WRAP:
        index, length, first = args
        if facts.at_most(ZERO, index):
            return fold("sub", node.span, index, first)
        if facts.at_most(index, ZERO, 1):
            return fold("add", node.span, index, length)
    may_fold = node.op in ("lt", "le", "eq", "ne") and not can_fail(*args)
    if may_fold and (value := facts.decide(node.op, *args)) is not None:
        return Const(int(value))
    return fold(node.op, node.span, *args)


def position(node: Expr, facts: Facts, span: Span) -> Expr:
    """An index or a loop bound. These alone take the values of the parameters that are sizes."""
    return _normal(_expression(node, facts), facts, span)


def _normal(node: Expr, facts: Facts, span: Span) -> Expr:
    if (form := facts.form(node)) is not None:
        return spelled(form, span)
    if isinstance(node, Apply):
        return fold(node.op, node.span, *(_normal(arg, facts, span) for arg in node.args))
    return node


class _Simplifier:
    def __init__(self) -> None:
        self.floors: dict[tuple[int, str], float] = {}  # the best lower bound still unrefuted, by loop and variable
        self.tested: set[str] = set()  # what the enclosing While loops test

    def block(self, body: Iterable[Stmt], facts: Facts) -> tuple[Body, Facts]:
        """`facts` is used up; the facts at the end come back."""
        done: list[Stmt] = []
        for statement in body:
            match statement:
                case If():
                    made, facts = self._branch(statement, facts)
                case For():
                    made, facts = self._counted(statement, facts)
                case While():
                    made, facts = self._open(statement, facts)
                case _:
                    made = self._simple(statement, facts)
            done += made
        return tuple(done), facts

    def _simple(self, node: Assign | Store | Check, facts: Facts) -> Body:
        if isinstance(node, Store):
            index = tuple(position(at, facts, node.span) for at in node.index)
            return (Store(node.array, index, _expression(node.value, facts), node.span),)
        if isinstance(node, Check):
            condition = _expression(node.condition, facts)
            passes = isinstance(condition, Const) and condition.value
            return () if passes else (Check(condition, node.message, node.span),)
        name, value = node.target.name, _expression(node.value, facts)
        if value == node.target:
            return ()
        if name in self.tested and (form := facts.form(value)) and form.const and form.unknowns == [name]:
            value = spelled(form, node.span)  # a counter's step, however it was written
        facts.assign(name, value)
        return (Assign(node.target, value, node.span),)

    def _branch(self, node: If, facts: Facts) -> tuple[Body, Facts]:
        condition = _expression(node.condition, facts)
        if isinstance(condition, Const):
            return self.block(node.then if condition.value else node.otherwise, facts)
        then, after_then = self.block(node.then, facts.given(condition, True))
        otherwise, after_otherwise = self.block(node.otherwise, facts.given(condition, False))
        facts.merge(walk.writes(then + otherwise), after_then, after_otherwise)
        return (If(condition, then, otherwise, node.span),), facts

    def _counted(self, node: For, facts: Facts) -> tuple[Body, Facts]:
        start, stop = position(node.start, facts, node.span), position(node.stop, facts, node.span)
        low, high = (start, stop) if node.step > 0 else (stop, start)
        if facts.at_most(high, low) and not can_fail(start, stop):
            return (), facts
        is_entered = facts.at_most(low, high, 1)
        inside = facts.branch()
        inside.forget([node.var])
        inside.order(low, Var(node.var, "int"), int(node.step < 0))
        inside.order(Var(node.var, "int"), high, int(node.step > 0))
        while True:
            body, end = self.block(node.body, self._at_head(node, inside))
            if self._floors_hold(node, end):
                break
        end.forget([node.var])
        after = end if is_entered else self._at_head(node, facts)
        return (For(node.var, start, stop, node.step, body, node.span),), after

    def _open(self, node: While, facts: Facts) -> tuple[Body, Facts]:
        if _expression(node.condition, facts) == ZERO:
            return (), facts
        outer = self.tested
        self.tested = outer | walk.reads(node.condition)
        while True:
            head = self._at_head(node, facts)
            condition = _expression(node.condition, head)
            body, end = self.block(node.body, head.given(condition, True))
            if self._floors_hold(node, end):
                break
        self.tested = outer
        return (While(condition, body, node.span),), head.given(condition, False)

    def _at_head(self, loop: For | While, entry: Facts) -> Facts:
        """What holds on every iteration, guessing that a variable which starts at 0 or more stays at or above that."""
        head = entry.branch()
        written = walk.writes(loop.body)
        head.forget(written)
        for name in written:
            low = entry.ranges.get(name, ANY)[0]
            floor = min(low if low >= 0 else -math.inf, self.floors.get((id(loop), name), math.inf))
            self.floors[id(loop), name] = floor
            head.ranges[name] = floor, math.inf
        return head

    def _floors_hold(self, loop: For | While, end: Facts) -> bool:
        """Checks the guess after an iteration, and weakens it where it failed."""
        hold = True
        for name in walk.writes(loop.body):
            low = end.ranges.get(name, ANY)[0]
            if low < self.floors[id(loop), name]:
                self.floors[id(loop), name] = 1 if low >= 1 else 0 if low >= 0 else -math.inf
                hold = False
        return hold


def spell_wraps(body: Body) -> Body:
    """The indexes whose sign stayed unknown, as selects."""
    return walk.rewritten(body, _unwrapped)


def _unwrapped(node: Expr) -> Expr:
    node = walk.with_children(node, _unwrapped)
    if not isinstance(node, Apply) or node.op != WRAP:
        return node
    (index, length, first), span = node.args, node.span
    from_start = fold("sub", span, index, first)
    return fold("select", span, fold("lt", span, index, ZERO), fold("add", span, index, length), from_start)
