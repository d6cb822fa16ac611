"""Whole-array operations whose addresses or order depend on data, as calls of small functions."""

from collections.abc import Sequence
from math import inf, prod

from meshloom.frontend.graph_builder.builder import GraphBuilder, GraphValue
from meshloom.ir.expressions import NOWHERE, assignment, scalar
from meshloom.ir.function import ArrayVar, Const, Expr, For, Function, Load, Stmt, Store, Var
from meshloom.ir.layout import Layout
from meshloom.ir.ops import for_kind, signed_range
from meshloom.ir.precision import Precision


def scatter(builder: GraphBuilder, result: Layout, rows: GraphValue, updates: GraphValue, combiner: str = "") -> None:
    """Takes a whole tensor as rows of one width. Each row of the updates, in order, replaces the row of the `result`
    that `rows` numbers, or is combined with it."""
    count, precision = prod(rows.shape), builder.precision(result)
    width = prod(updates.shape) // count
    arrays = (
        ArrayVar("rows", builder.precision(rows), (count,), "parameter", nonnegative=True),
        ArrayVar("updates", builder.precision(updates), (count, width), "parameter"),
        ArrayVar("result", precision, (prod(result.shape) // width, width), "parameter", writes_through=True),
    )
    i, j, row = (Var(name, "int") for name in ("i", "j", "row"))
    value = _load("updates", i, j)
    value = scalar(combiner, _load("result", row, j), value) if combiner else value
    body = _loop(
        i, count, [assignment(row, _load("rows", i)), _loop(j, width, [Store("result", (row, j), value, NOWHERE)])]
    )
    reads = {"rows": builder.dense(rows), "updates": builder.dense(updates), "result": result}
    builder.call(Function("scatter", (), arrays, (body,), ()), reads, {"result": result})


def largest(builder: GraphBuilder, keys: GraphValue, count: int) -> Layout:
    """Where the `count` largest keys of each row are, the largest first and equal ones in order. No key may be a NaN.

    Each is found by two reductions over the keys that rank after the one before it, so the row is never reordered.
    """
    *outer, width = keys.shape
    rows, kind = prod(outer), builder.kind(keys)
    low, high = (-inf, inf) if kind == "float" else signed_range(32)
    equal, less, larger, select = (for_kind(op, kind) for op in ("eq", "lt", "max", "select"))
    r, t, j, last_at, best_at = (Var(name, "int") for name in ("r", "t", "j", "last_at", "best_at"))
    last, best, key = (Var(name, kind) for name in ("last", "best", "key"))
    tied = scalar("and", scalar(equal, key, last), scalar("lt", last_at, j))
    later = scalar("or", scalar(less, key, last), tied)
    found = scalar("and", later, scalar(equal, key, best))
    read = assignment(key, _load("keys", r, j))
    find = [
        assignment(best, Const(low)),
        _loop(j, width, [read, assignment(best, scalar(larger, best, scalar(select, later, key, low)))]),
        assignment(best_at, Const(width)),
        _loop(j, width, [read, assignment(best_at, scalar("min", best_at, scalar("select", found, j, width)))]),
        Store("places", (r, t), best_at, NOWHERE),
        assignment(last, best),
        assignment(last_at, best_at),
    ]
    body = _loop(r, rows, [assignment(last, Const(high)), assignment(last_at, Const(-1)), _loop(t, count, find)])
    arrays = (
        ArrayVar("keys", builder.precision(keys), (rows, width), "parameter"),
        ArrayVar("places", Precision.Int32, (rows, count), "parameter", writes_through=True),
    )
    source, places = builder.dense(keys), builder.empty((*outer, count), Precision.Int32)
    builder.call(Function("largest", (), arrays, (body,), ()), {"keys": source}, {"places": places})
    return places


def _load(array: str, *indexes: Expr) -> Expr:
    return Load(array, indexes, NOWHERE)


def _loop(counter: Var, count: int, body: Sequence[Stmt]) -> Stmt:
    return For(counter.name, Const(0), Const(count), 1, tuple(body), NOWHERE)
