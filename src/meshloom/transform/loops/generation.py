"""Writes a schedule as loops again. isl finds their bounds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import islpy as isl
from msgspec.structs import replace

from meshloom.analysis import intervals
from meshloom.analysis.intervals import is_inside
from meshloom.analysis.polyhedra import Piece, Variable
from meshloom.errors import Span
from meshloom.ir import walk
from meshloom.ir.affine import Affine, linear
from meshloom.ir.function import Apply, ArrayVar, Assign, Const, Expr, For, If, Load, Store, Var
from meshloom.ir.walk import Body
from meshloom.transform.loops.names import FreshNames
from meshloom.transform.loops.propagation import Known
from meshloom.transform.loops.schedules import Band
from meshloom.transform.loops.statements import Copier, StandIn, plain
from meshloom.transform.loops.storage import PieceTimes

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


class Unwritable(Exception):
    """The schedule needs something that a function cannot say plainly."""


def times_of(nodes: Sequence[Band | Piece]) -> PieceTimes:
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


class LoopGenerator:
    """`body` is the new loops, which `copier` has filled. `spans` are those of the function's statements."""

    def __init__(
        self,
        nodes: Sequence[Band | Piece],
        stand_ins: Mapping[Variable, StandIn],
        names: FreshNames,
        spans: Sequence[Span],
        arrays: Sequence[ArrayVar],
    ) -> None:
        self._times = times = times_of(nodes)
        self._pieces = {f"S{number}": piece for number, piece in enumerate(times)}
        self._stand_ins, self._names, self._spans = stand_ins, names, spans
        self._gathering = set(_gathering(nodes))
        self._indexes: dict[str, Var] = {}
        holders = (*arrays, *(stand_in.holder for stand_in in stand_ins.values()))
        self._shapes = {each.name: each.shape for each in holders if isinstance(each, ArrayVar)}
        self._known, self.copier = Known({}, {}), Copier()
        maps = (
            f"{name}[{', '.join(piece.names('a'))}] -> [{', '.join(piece.text(form, 'a') for form in times[piece])}]"
            f" : {' and '.join(piece.facts('a')) or 'true'}"
            for name, piece in self._pieces.items()
        )
        # Atomic loops have one copy of each piece, with guards: more copies would each need units and ports.
        time = ", ".join(f"t{level}" for level in range(len(next(iter(times.values())))))
        build = isl.AstBuild.from_context(isl.Set("{ : }")).set_options(isl.UnionMap(f"{{ [{time}] -> atomic[x] }}"))
        self.body = self._node(build.node_from_schedule_map(isl.UnionMap(f"{{ {'; '.join(maps)} }}")))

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
        end = Apply("add", (self._value(test.get_op_arg(1), span), Const(int(test.get_op_type() == _OP.le))), span)
        index = self._indexes[node.for_get_iterator().get_id().get_name()] = Var(self._names.fresh(hint), "int")
        step = node.for_get_inc().get_val().to_python()
        if step > 1 and linear(start) is None:
            raise Unwritable  # the checker could not follow strides that nest
        inner, stop = node.for_get_body(), plain(end, span)
        self._known.ranges[index.name] = intervals.of_index(
            self._known.interval(start), self._known.interval(stop), step
        )
        loop = For(index.name, start, stop, step, self._node(inner), span)
        is_alone = inner.get_type() == isl.ast_node_type.user and self._piece(inner) in self._gathering
        return self._in_a_scalar(loop) if is_alone else (loop,)

    def _in_a_scalar(self, loop: For) -> Body:
        """A loop that gathers into one element does so in a scalar, unless it may be empty with no such element."""
        (store,) = loop.body
        if not isinstance(store, Store) or loop.var in walk.reads(*store.index):
            return (loop,)
        exists = is_inside(map(self._known.interval, store.index), self._shapes[store.array])
        if walk.reads(loop.start, loop.stop) and not exists:
            return (loop,)
        total, span = Var(self._names.fresh(store.array), "float"), store.span

        def held(part: Expr) -> Expr:
            if isinstance(part, Load) and part.array == store.array:
                return total if [*map(linear, part.index)] == [*map(linear, store.index)] else part
            return Apply(part.op, tuple(map(held, part.args)), part.span) if isinstance(part, Apply) else part

        update = self.copier.changed(store, Assign(total, held(store.value), span))
        first = Assign(total, Load(store.array, store.index, span), span)
        return first, replace(loop, body=(update,)), Store(store.array, store.index, total, span)

    def _piece(self, node: isl.AstNode) -> Piece:
        return self._pieces[node.user_get_expr().get_op_arg(0).get_id().get_name()]

    def _source(self, node: isl.AstNode) -> tuple[Span, str]:
        """The line and the variable of the source's loop that a new one most resembles."""
        first = node
        while (kind := first.get_type()) != isl.ast_node_type.user:
            if kind == isl.ast_node_type.block:
                first = first.block_get_children().get_at(0)
            else:
                first = first.for_get_body() if kind == isl.ast_node_type.for_ else first.if_get_then_node()
        piece = self._piece(first)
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
            return plain(Apply("sub", (Const(0), args[0]), span), span)
        if op not in _ARITHMETIC:
            raise Unwritable
        return plain(reduce(lambda a, b: Apply(_ARITHMETIC[op], (a, b), span), args), span)

    def _instance(self, call: isl.AstExpr) -> Body:
        piece = self._pieces[call.get_op_arg(0).get_id().get_name()]
        values: dict[str, Affine] = defaultdict(Affine)
        for at, loop in enumerate(piece.loops, 1):
            if (form := linear(self._value(call.get_op_arg(at), Span()))) is None:
                raise Unwritable
            values[loop.var] = form
        stand_ins = {touch.variable.name: self._stand_ins.get(touch.variable) for touch in piece.touches}
        return self.copier.copy(piece.body, piece.place, values, lambda name, _: stand_ins.get(name))


def _gathering(nodes: Sequence[Band | Piece]) -> Iterator[Piece]:
    for node in nodes:
        if isinstance(node, Band):
            yield from node.rows if node.gathers else _gathering(node.children)
