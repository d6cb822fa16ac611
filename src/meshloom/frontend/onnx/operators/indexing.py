"""Operators whose addresses come from data: gathers, scatters, and the places of the largest elements."""

import math
from collections.abc import Sequence
from math import prod

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue, constant, loops, scalar
from meshloom.frontend.onnx.call import NodeCall, Operator, Unsupported, is_known
from meshloom.frontend.onnx.operators.elementwise import op_for
from meshloom.frontend.onnx.operators.movement import slice_of
from meshloom.ir import views
from meshloom.ir.function import Const, Expr
from meshloom.ir.layout import Layout


def _gather(builder: GraphBuilder, call: NodeCall, table: GraphValue, indexes: GraphValue, axis: int) -> GraphValue:
    """Known indexes that are evenly spaced are a slice."""
    limit = table.shape[axis]
    if is_known(indexes):
        chosen = indexes.value({}).reshape(-1).astype(np.int64)
        if chosen.min() < -limit or chosen.max() >= limit:
            raise BadInput(f"an index is outside the {limit} elements of axis {axis}")
        chosen %= limit
        step = int(chosen[1] - chosen[0]) if len(chosen) > 1 else 1
        if step and np.all(np.diff(chosen) == step):
            taken = range(int(chosen[0]), int(chosen[-1]) + step, step)
            return builder.reshape(slice_of(builder, table, axis, taken), call.shape)
    call.seed_within(indexes, builder, 0, limit - 1)
    return builder.gather(table, indexes, axis)


def _gather_elements(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    (table, indexes), along = call.inputs, call.axis(0)
    _check_inside(indexes.shape, table.shape, along)
    for axis, size in enumerate(indexes.shape):
        table = table if axis == along else slice_of(builder, table, axis, range(size))
    call.seed_within(indexes, builder, 0, table.shape[along] - 1)
    return builder.gather_elements(table, indexes, along)


def _check_inside(inner: Sequence[int], outer: Sequence[int], along: int) -> None:
    if len(inner) != len(outer) or any(inner[axis] > outer[axis] for axis in range(len(inner)) if axis != along):
        raise BadInput(f"indexes of shape {list(inner)} do not fit data of shape {list(outer)}")


def _row_numbers(
    builder: GraphBuilder, coordinates: Sequence[GraphValue], sizes: Sequence[int], given: range
) -> Layout:
    """Row-major addresses. The `given` coordinates are the user's, which count from the end if they are negative. One
    that is outside its axis gives an address outside them all, so that the run stops."""

    def address(*places: Expr) -> Expr:
        total: Expr = Const(0)
        inside: Expr = Const(1)
        for axis, (place, size) in enumerate(zip(places, sizes, strict=True)):
            if axis in given:
                inside = scalar("and", inside, scalar("and", scalar("le", -size, place), scalar("lt", place, size)))
                place = scalar("mod", place, size)
            total = scalar("mac", total, size, place) if axis else place
        return scalar("select", inside, total, prod(sizes))

    return builder.map(address, *coordinates)


def _point_rows(builder: GraphBuilder, call: NodeCall, batch: int) -> tuple[GraphValue, int]:
    """For GatherND and ScatterND: each point's row in the data, and how many leading axes number the rows."""
    data, points = call.inputs[:2]
    *outer, depth = points.shape or (0,)
    leading = data.shape[: batch + depth]
    if not depth or len(leading) < batch + depth or tuple(outer[:batch]) != leading[:batch]:
        raise BadInput(f"indexes of shape {list(points.shape)} do not fit data of shape {list(data.shape)}")
    if is_known(points):
        places = (*np.indices(outer)[:batch], *np.moveaxis(points.value({}), -1, 0))
        if any(np.any((place < -size) | (place >= size)) for place, size in zip(places, leading, strict=True)):
            raise BadInput(f"an index is outside the shape {list(leading)}")
        return constant(np.asarray(np.ravel_multi_index(places, leading, mode="wrap"))), len(leading)
    call.seed_within(points, builder, 0, min(leading[batch:]) - 1)
    given = (slice_of(builder, points, len(outer), range(axis, axis + 1)) for axis in range(depth))
    coordinates = [builder.positions(outer, axis) for axis in range(batch)]
    coordinates += [views.transposed(each, range(len(outer))) for each in given]
    return _row_numbers(builder, coordinates, leading, range(batch, len(leading))), len(leading)


def _gather_points(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    table, (rows, leading) = call.inputs[0], _point_rows(builder, call, call.attributes.get("batch_dims", 0))
    return _gather(
        builder, call, builder.reshape(table, (prod(table.shape[:leading]), *table.shape[leading:])), rows, 0
    )


def _scattered(builder: GraphBuilder, call: NodeCall, rows: GraphValue, updates: GraphValue) -> GraphValue:
    data, reduction = call.inputs[0], call.attributes.get("reduction", b"none").decode(errors="replace")
    if reduction not in ("none", "add", "mul", "max", "min"):
        raise Unsupported(f"the reduction '{reduction}'")
    result = builder.copy(builder.view(data), row_major=True)
    loops.scatter(builder, result, rows, updates, "" if reduction == "none" else op_for(builder, reduction, data))
    return result


def _scatter_points(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    (data, _, updates), (rows, leading) = call.inputs, _point_rows(builder, call, 0)
    if updates.shape != rows.shape + data.shape[leading:]:
        raise BadInput(f"its updates must have the shape {list(rows.shape + data.shape[leading:])}")
    return _scattered(builder, call, rows, updates)


def _scatter_elements(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    (data, indexes, updates), along = call.inputs, call.axis(0)
    _check_inside(indexes.shape, data.shape, along)
    if updates.shape != indexes.shape:
        raise BadInput(f"its updates must have the shape {list(indexes.shape)}")
    call.seed_within(indexes, builder, 0, data.shape[along] - 1)
    places = [indexes if axis == along else builder.positions(indexes.shape, axis) for axis in range(len(data.shape))]
    return _scattered(builder, call, _row_numbers(builder, places, data.shape, range(along, along + 1)), updates)


def _update_cache(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """TensorScatter: each batch's new entries go along one axis, from that batch's own start."""
    (cache, update), along, starts = call.inputs[:2], call.axis(-2), call.optional(2)
    shape, length = update.shape[: along + 1], cache.shape[along]
    if starts:
        call.seed_within(starts, builder, 0, length - shape[along])
        starts = builder.reshape(starts, (shape[0], *[1] * along))
    circular = call.attributes.get("mode") == b"circular"

    def place(start: Expr, step: Expr) -> Expr:
        return scalar("mod", scalar("add", start, step), length) if circular else scalar("add", start, step)

    *places, steps = (builder.positions(shape, axis) for axis in range(along + 1))
    places.append(builder.map(place, starts or 0, steps))
    rows = _row_numbers(builder, places, cache.shape[: along + 1], range(along, along + 1))
    return _scattered(builder, call, rows, update)


def _one_hot(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    indexes, _, values = call.inputs
    rank, axis = len(call.shape), call.axis(-1, len(call.shape))
    depth, whole = call.shape[axis], builder.kind(indexes) == "int"
    call.seed_within(indexes, builder, 0, depth - 1)
    spread = views.grouped(
        builder.view(indexes), *([] if each == axis else [each - (each > axis)] for each in range(rank))
    )

    def chosen(index: Expr, place: Expr, off: Expr, on: Expr) -> Expr:
        index = index if whole else scalar("ftoi", index)
        hit = scalar("or", scalar("eq", index, place), scalar("eq", index, scalar("sub", place, depth)))
        return scalar(op_for(builder, "select", values), hit, on, off)

    off, on = (slice_of(builder, values, 0, range(each, each + 1)) for each in range(2))
    places = builder.positions(call.shape, axis)
    return builder.map(chosen, spread, places, off, on, precision=builder.precision(values))


def _place_of_extreme(builder: GraphBuilder, x: GraphValue, axis: int, extreme: str, last: bool = False) -> Layout:
    """A NaN is both the largest and the smallest, as in NumPy."""

    def place(element: Expr, best: Expr, here: Expr) -> Expr:
        found = scalar(op_for(builder, "eq", x), element, best)
        found = scalar("or", found, scalar("fne", element, element)) if builder.kind(x) == "float" else found
        return scalar("select", found, here, 0 if last else x.shape[axis] - 1)

    best = builder.reduce(op_for(builder, extreme, x), x, [axis])
    places = builder.map(place, x, best, builder.positions(x.shape, axis))
    return builder.reduce("max" if last else "min", places, [axis])


def _arg_extreme(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    last = bool(call.attributes.get("select_last_index"))
    return builder.reshape(
        _place_of_extreme(builder, call.inputs[0], call.axis(0), call.op[3:].lower(), last), call.shape
    )


def _hard_max(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """Before operator set 13, it runs over its axis and all after it."""
    x, axis = call.inputs[0], call.axis(1 if call.opset < 13 else -1)
    x = builder.reshape(x, (*x.shape[:axis], prod(x.shape[axis:]))) if call.opset < 13 else x
    best, places = _place_of_extreme(builder, x, axis, "max"), builder.positions(x.shape, axis)
    return builder.reshape(builder.map(lambda *both: scalar("itof", scalar("eq", *both)), best, places), call.shape)


def _top(builder: GraphBuilder, call: NodeCall) -> list[GraphValue | None]:
    x, axis, largest = call.inputs[0], call.axis(-1), call.attributes.get("largest", 1)
    order = [each for each in range(len(x.shape)) if each != axis] + [axis]

    def key(element: Expr) -> Expr:
        if builder.kind(x) == "int":
            return element if largest else scalar("xor", element, -1)
        element = scalar("fselect", scalar("fne", element, element), math.inf, element)
        return element if largest else scalar("fneg", element)

    if builder.precision(x).bits > 32:
        raise Unsupported("an input in uint32")
    keys = builder.map(key, views.transposed(builder.view(x), order))
    places = views.transposed(loops.largest(builder, keys, call.shape[axis]), map(order.index, range(len(order))))
    return [builder.gather_elements(x, places, axis), places]


def _reverse_sequences(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    x, lengths = call.inputs
    time, batch = call.attributes.get("time_axis", 0), call.attributes.get("batch_axis", 1)
    call.seed_within(lengths, builder, 1, x.shape[time])

    def source(step: Expr, length: Expr) -> Expr:
        return scalar("select", scalar("lt", step, length), scalar("sub", scalar("sub", length, 1), step), step)

    spread = builder.reshape(lengths, [size if axis == batch else 1 for axis, size in enumerate(x.shape)])
    return builder.gather_elements(x, builder.map(source, builder.positions(x.shape, time), spread), time)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("Scatter", "ScatterElements"), _scatter_elements),
    "Gather": lambda builder, call: _gather(builder, call, call.inputs[0], call.inputs[1], call.axis(0)),
    "GatherElements": _gather_elements,
    "GatherND": _gather_points,
    "Hardmax": _hard_max,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequences,
    "ScatterND": _scatter_points,
    "TensorScatter": _update_cache,
    "TopK": _top,
}
SELECTING = tuple(name for name in OPERATORS if not name.startswith("Scatter"))
