"""Writes a schedule as loops again. isl finds their bounds."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce

import islpy as isl
from msgspec.structs import replace

from meshloom.analysis.polyhedra import Piece, size
from meshloom.errors import Span
from meshloom.ir import walk
from meshloom.ir.affine import Affine, linear, spelled
from meshloom.ir.function import Apply, Assign, Const, Expr, For, If, Load, Stmt, Store, Var
from meshloom.ir.walk import Body
from meshloom.transform.loops.names import Names
from meshloom.transform.loops.schedules import Band
from meshloom.transform.loops.storage import Home, Times

_OP = isl.ast_expr_op_type
_ARITHMETIC = {
    _OP.add: "add",
    _OP.sub: "sub",
    _OP.mul: "mul",
    _OP.min: "min",
    _OP.max: "max",
    _OP.div: "floordiv",
    _OP.fdiv_q: "floordiv",
    _OP.pdiv_q: "floordiv",
    _OP.pdiv_r: "mod",
    _OP.zdiv_r: "mod",
    _OP.eq: "eq",
    _OP.lt: "lt",
    _OP.le: "le",
    _OP.and_: "and",
    _OP.and_then: "and",
    _OP.or_: "or",
    _OP.or_else: "or",
}
_MIRRORED = {_OP.gt: "lt", _OP.ge: "le"}

Witness = dict[str, tuple[int | str, ...]]


class Unwritable(Exception):
    """The schedule needs something that a function cannot say plainly."""


def times_of(nodes: Sequence[Band | Piece]) -> Times:
    """For each piece: its place among its siblings, then its loop's row, and so on inwards."""

    def walked(siblings: Sequence[Band | Piece]) -> Iterator[tuple[Piece, list[Affine]]]:
        for place, node in enumerate(siblings):
            if isinstance(node, Piece):
                yield node, [Affine(place)]
            else:
                yield from ((piece, [Affine(place), node.rows[piece], *rest]) for piece, rest in walked(node.children))

    found = dict(walked(nodes))
    length = max(map(len, found.values()))
    return {piece: [*time, *[Affine()] * (length - len(time))] for piece, time in found.items()}


class Generator:
    """`body` is the new loops. `homes` says, for a piece and a name in it, where that variable lives now."""

    def __init__(
        self, times: Times, homes: Callable[[Piece, str], Home | None], names: Names, spans: Mapping[int, Span]
    ) -> None:
        self._pieces = {f"S{number}": piece for number, piece in enumerate(times)}
        self._homes, self._names, self._spans = homes, names, spans
        self._indexes: dict[str, Var] = {}
        self._origins: dict[int, tuple[int, dict[str, Affine]]] = {}
        maps = (
            f"{name}[{', '.join(piece.names('a'))}] -> [{', '.join(piece.text(form, 'a') for form in times[piece])}]"
            f" : {' and '.join(piece.facts('a')) or 'true'}"
            for name, piece in self._pieces.items()
        )
        build = isl.AstBuild.from_context(isl.Set("{ : }"))
        self._times = times
        self.body = self._node(build.node_from_schedule_map(isl.UnionMap(f"{{ {'; '.join(maps)} }}")))

    def witness(self, first: int) -> Witness:
        """For each statement, if the body starts at number `first`: the one that it stands for, and under "NUMBER VAR"
        the value of each of that one's loops, as a constant and then variables with their coefficients."""
        found: Witness = {}
        for number, statement in enumerate(walk.statements(self.body), first):
            place, values = self._origins.get(id(statement), (-1, {}))
            for inner in range(size([statement])) if place >= 0 else ():
                found[str(number + inner)] = (place + inner,)
                for var, form in values.items():
                    found[f"{number + inner} {var}"] = (form.const, *(each for term in form.terms for each in term))
        return found

    def _node(self, node: isl.AstNode) -> Body:
        kind = node.get_type()
        if kind == isl.ast_node_type.block:
            children = node.block_get_children()
            return tuple(each for at in range(children.n_ast_node()) for each in self._node(children.get_at(at)))
        if kind == isl.ast_node_type.user:
            return self._instance(node.user_get_expr())
        span, hint = self._source(node)
        if kind == isl.ast_node_type.if_:
            otherwise = self._node(node.if_get_else_node()) if node.if_has_else_node() else ()
            return (If(self._value(node.if_get_cond(), span), self._node(node.if_get_then_node()), otherwise, span),)
        test, start = node.for_get_cond(), self._value(node.for_get_init(), span)
        if test.get_op_type() not in (_OP.le, _OP.lt) or test.get_op_arg(0).get_type() != isl.ast_expr_type.id:
            raise Unwritable
        stop = Apply("add", (self._value(test.get_op_arg(1), span), Const(int(test.get_op_type() == _OP.le))), span)
        index = self._indexes[node.for_get_iterator().get_id().get_name()] = Var(self._names.fresh(hint), "int")
        step = node.for_get_inc().get_val().to_python()
        return (For(index.name, start, _plain(stop, span), step, self._node(node.for_get_body()), span),)

    def _source(self, node: isl.AstNode) -> tuple[Span, str]:
        """The line and the variable of the source's loop that a new one most resembles."""
        first = node
        while (kind := first.get_type()) != isl.ast_node_type.user:
            if kind == isl.ast_node_type.block:
                first = first.block_get_children().get_at(0)
            else:
                first = first.for_get_body() if kind == isl.ast_node_type.for_ else first.if_get_then_node()
        piece = self._pieces[first.user_get_expr().get_op_arg(0).get_id().get_name()]
        if node.get_type() == isl.ast_node_type.for_:
            row = self._times[piece][int(node.for_get_iterator().get_id().get_name()[1:])]
            for loop in (loop for loop in piece.loops if row.coefficient(loop.var)):
                return self._spans[loop.place], loop.var if len(row.terms) == 1 else "wave"
        return piece.body[0].span, "index"

    def _value(self, expression: isl.AstExpr, span: Span) -> Expr:
        if expression.get_type() == isl.ast_expr_type.int:
            return Const(expression.get_val().to_python())
        if expression.get_type() == isl.ast_expr_type.id:
            return self._indexes[expression.get_id().get_name()]
        op = expression.get_op_type()
        args = [self._value(expression.get_op_arg(at), span) for at in range(expression.get_op_n_arg())]
        if op in _MIRRORED:
            return Apply(_MIRRORED[op], (args[1], args[0]), span)
        if op == _OP.minus:
            return _plain(Apply("sub", (Const(0), args[0]), span), span)
        if op not in _ARITHMETIC:
            raise Unwritable
        return _plain(reduce(lambda a, b: Apply(_ARITHMETIC[op], (a, b), span), args), span)

    def _instance(self, call: isl.AstExpr) -> Body:
        piece = self._pieces[call.get_op_arg(0).get_id().get_name()]
        values: dict[str, Affine] = defaultdict(Affine)
        for at, loop in enumerate(piece.loops, 1):
            if (form := linear(self._value(call.get_op_arg(at), Span()))) is None:
                raise Unwritable
            values[loop.var] = form
        body = _Renaming(values, lambda name: self._homes(piece, name)).block(piece.body)
        for at, statement in enumerate(body):
            self._origins[id(statement)] = piece.place + size(body[:at]), values
        return body


class _Renaming:
    """Gives statements the new loops' variables, and their variables' new homes."""

    def __init__(self, values: Mapping[str, Affine], homes: Callable[[str], Home | None]) -> None:
        self._values, self._homes = values, homes

    def block(self, body: Body) -> Body:
        return tuple(map(self._statement, body))

    def _statement(self, old: Stmt) -> Stmt:
        new = walk.with_blocks(walk.with_operands(old, lambda each: self._expression(each, old.span)), self.block)
        if not isinstance(new, Assign | Store):
            return replace(new)
        target = self._moved(new.target if isinstance(new, Assign) else Load(new.array, new.index, new.span), new.span)
        if isinstance(target, Var):
            return Assign(target, new.value, new.span)
        return Store(target.array, target.index, new.value, new.span)

    def _expression(self, old: Expr, span: Span) -> Expr:
        if isinstance(old, Var) and old.name in self._values:
            return spelled(self._values[old.name], span)
        if isinstance(old, Apply):
            return Apply(old.op, tuple(self._expression(arg, span) for arg in old.args), old.span)
        if isinstance(old, Load):
            old = Load(old.array, tuple(self._expression(each, span) for each in old.index), old.span)
        return old if isinstance(old, Const) else self._moved(old, span)

    def _moved(self, old: Var | Load, span: Span) -> Var | Load:
        name, index = (
            (old.name, ()) if isinstance(old, Var) else (old.array, tuple(_plain(each, span) for each in old.index))
        )
        if (home := self._homes(name)) is None:
            return old if isinstance(old, Var) else Load(name, index, old.span)
        if isinstance(home.holder, Var):
            return home.holder
        prefix = (spelled(form.substituted(self._values), span) for form in home.prefix)
        return Load(home.holder.name, (*prefix, *index), span)


def _plain(expression: Expr, span: Span) -> Expr:
    return spelled(form, span) if (form := linear(expression)) else expression
