"""Copies statements into new loops, and keeps the witness that says which of the source's each one is."""

from collections.abc import Callable, Collection, Mapping
from functools import partial, reduce
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.analysis.polyhedra import Polyhedra, size
from meshloom.errors import Span
from meshloom.ir import walk
from meshloom.ir.affine import Affine, linear, spelled
from meshloom.ir.function import Apply, ArrayVar, Assign, Const, Expr, For, Function, Load, Stmt, Store, Var
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body


class StandIn(NamedTuple):
    """A scalar in place of a variable; or an array whose index is `prefix`, then the variable's own. In a
    `ring`, the first of those is taken modulo its axis. With a `skew`, the first is the sum of them all times those
    factors, and the last that has a factor is left out."""

    holder: Var | ArrayVar
    prefix: tuple[Affine, ...] = ()
    ring: bool = False
    skew: tuple[int, ...] = ()


StandInFinder = Callable[[str, bool], StandIn | None]
"""Where a name now lives, for a load or for a store; None if it stays."""


class Copier:
    def __init__(self) -> None:
        self._origins: dict[int, tuple[Stmt, int, Mapping[str, Affine]]] = {}

    def copy(
        self, body: Body, place: int, values: Mapping[str, Affine], stand_ins: StandInFinder = lambda *_: None
    ) -> Body:
        """The statements from number `place` on, with `values` for some of their loops' variables."""
        copied = _Renaming(values, stand_ins).block(body)
        for at, statement in enumerate(copied):
            self._origins[id(statement)] = statement, place + size(body[:at]), values
        return copied

    def changed(self, old: Stmt, new: Stmt) -> Stmt:
        """A copy that only keeps its values in other places."""
        self._origins[id(new)] = new, *self._origins[id(old)][1:]
        return new

    def with_loops(self, nest: Polyhedra, places: Collection[int], change: Callable[[For, int], Body]) -> Body:
        """The nest's statements, with a `change` to the outermost of the loops that have these numbers."""

        def block(body: Body, first: int) -> Body:
            made: list[Stmt] = []
            for at, statement in enumerate(body):
                place = first + size(body[:at])
                if isinstance(statement, For) and place in places:
                    made += change(statement, place)
                elif any(place < inner < place + size([statement]) for inner in places):
                    made.append(walk.with_blocks(statement, partial(block, first=place + 1)))
                else:
                    made += self.copy((statement,), place, {})
            return tuple(made)

        return block(nest.function.body[nest.start : nest.stop], size(nest.function.body[: nest.start]))

    def step(self, function: Function, span: range, body: Body, added: list[ArrayVar], notes: list[str]) -> Rewrite:
        """The step that puts `body` for the top-level statements in `span`. Local arrays that go unused are dropped.

        Its witness has, for each statement's number, the one that it stands for; and under "NUMBER VAR" the value of
        each of that one's loops, as a constant and then variables with their coefficients.
        """
        witness: dict[str, tuple[int | str, ...]] = {}
        for number, statement in enumerate(walk.statements(body), size(function.body[: span.start])):
            _, place, values = self._origins.get(id(statement), (None, -1, {}))
            for inner in range(size([statement])) if place >= 0 else ():
                witness[str(number + inner)] = (place + inner,)
                for var, form in values.items():
                    witness[f"{number + inner} {var}"] = (form.const, *(each for term in form.terms for each in term))
        whole = (*function.body[: span.start], *body, *function.body[span.stop :])
        used = walk.writes(whole) | {result.name for result in function.results}
        used |= walk.reads(*walk.expressions(whole))
        arrays = (each for each in (*function.arrays, *added) if each.name in used or each.role != "local")
        result = replace(function, arrays=tuple(arrays), body=whole, source=None, as_numpy=None)
        return Rewrite("reschedule", result, tuple(dict.fromkeys(notes)), witness)


class _Renaming:
    def __init__(self, values: Mapping[str, Affine], stand_ins: StandInFinder) -> None:
        self._values, self._stand_ins = values, stand_ins

    def block(self, body: Body) -> Body:
        return tuple(map(self._statement, body))

    def _statement(self, old: Stmt) -> Stmt:
        new = walk.with_blocks(walk.with_operands(old, lambda each: self._expression(each, old.span)), self.block)
        if not isinstance(new, Assign | Store):
            return new
        place = new.target if isinstance(new, Assign) else Load(new.array, new.index, new.span)
        if isinstance(target := self._moved(place, new.span, writes=True), Var):
            return Assign(target, new.value, new.span)
        return Store(target.array, target.index, new.value, new.span)

    def _expression(self, old: Expr, span: Span) -> Expr:
        if isinstance(old, Var) and old.name in self._values:
            return spelled(self._values[old.name], span)
        new = walk.with_children(old, lambda each: self._expression(each, span))
        return self._moved(new, span, writes=False) if isinstance(new, Var | Load) else new

    def _moved(self, old: Var | Load, span: Span, writes: bool) -> Var | Load:
        name = old.name if isinstance(old, Var) else old.array
        index = () if isinstance(old, Var) else tuple(plain(each, span) for each in old.index)
        if (stand_in := self._stand_ins(name, writes)) is None:
            return old if isinstance(old, Var) else Load(name, index, old.span)
        if isinstance(stand_in.holder, Var):
            return stand_in.holder
        index = ring_index(stand_in, index, span) if stand_in.ring else index
        prefix = (spelled(form.substituted(self._values), span) for form in stand_in.prefix)
        return Load(stand_in.holder.name, (*prefix, *index), span)


def ring_index(ring: StandIn, index: tuple[Expr, ...], span: Span) -> tuple[Expr, ...]:
    assert isinstance(ring.holder, ArrayVar)
    first, dropped = index[0], max((at for at, factor in enumerate(ring.skew) if factor), default=0)
    if ring.skew:
        terms = (Apply("mul", (Const(factor), each), span) for factor, each in zip(ring.skew, index, strict=True))
        first = plain(reduce(lambda a, b: Apply("add", (a, b), span), terms), span)
    slot = Apply("mod", (first, Const(ring.holder.shape[len(ring.prefix)])), span)
    return slot, *index[:dropped], *index[dropped + 1 :]


def plain(expression: Expr, span: Span) -> Expr:
    if isinstance(expression, Apply) and expression.op == "mod":
        return replace(expression, args=(plain(expression.args[0], span), expression.args[1]))
    return spelled(form, span) if (form := linear(expression)) else expression
