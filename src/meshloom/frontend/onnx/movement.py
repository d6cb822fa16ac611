"""Operators that only move elements. Most are views, and cost nothing."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Literal

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, Host, Value, constant, derived
from meshloom.frontend.onnx.call import NodeCall, Operator, unsupported
from meshloom.frontend.onnx.elementwise import number
from meshloom.ir import views
from meshloom.ir.formats import Array
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.views import Window

# With a whole scale, these pairs of a coordinate transform and a rounding all repeat each element.
REPEATING = {(b"asymmetric", b"floor")} | {
    (transform, rounding)
    for transform in (b"half_pixel", b"pytorch_half_pixel")
    for rounding in (b"round_prefer_floor", b"round_prefer_ceil")
}


def windows_of(builder: GraphBuilder, value: Value, windows: Sequence[Window]) -> Layout:
    """`views.windowed`, of a copy if the value's own view has no such windows."""
    if min((window.size for window in windows), default=1) < 1:
        raise BadInput("a window must have at least one element")
    view = views.windowed(builder.view(value), windows) or views.windowed(builder.dense(value), windows)
    assert view, "each axis of a dense tensor is one digit"
    return view


def _slice_of(builder: GraphBuilder, value: Value, axis: int, taken: range) -> Layout:
    view = views.sliced(builder.view(value), axis, taken) or views.sliced(builder.dense(value), axis, taken)
    assert view, "each axis of a dense tensor is one digit"
    return view


def _reshape(builder: GraphBuilder, call: NodeCall) -> Value:
    if prod(call.shape) != prod(call.inputs[0].shape):
        raise BadInput(f"{list(call.inputs[0].shape)} cannot be reshaped to {list(call.shape)}")
    return builder.reshape(call.inputs[0], call.shape)


def _dropout(builder: GraphBuilder, call: NodeCall) -> Value:
    if call.scalar(2, "training mode"):
        raise unsupported("training mode")
    return call.inputs[0]


def _transpose(builder: GraphBuilder, call: NodeCall) -> Value:
    return views.transposed(builder.view(call.inputs[0]), call.attributes.get("perm", range(len(call.shape))[::-1]))


def _depth_to_space(builder: GraphBuilder, call: NodeCall) -> Value:
    (images, _, height, width), channels, block = call.inputs[0].shape, call.shape[1], call.attributes["blocksize"]
    if call.attributes.get("mode") == b"CRD":
        parts = builder.reshape(call.inputs[0], (images, channels, block, block, height, width))
        return views.grouped(parts, [0], [1], [4, 2], [5, 3])
    parts = builder.reshape(call.inputs[0], (images, block, block, channels, height, width))
    return views.grouped(parts, [0], [3], [4, 1], [5, 2])


def _slice(builder: GraphBuilder, call: NodeCall) -> Value:
    starts, ends = call.integers(1, "starts") or [], call.integers(2, "ends") or []
    axes = call.integers(3, "axes") or range(len(starts))
    steps = call.integers(4, "steps") or [1] * len(starts)
    x = call.inputs[0]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        x = _slice_of(builder, x, axis % len(x.shape), range(size)[max(start, -size) : end : step])
    return x


def _split(builder: GraphBuilder, call: NodeCall) -> list[Value]:
    axis = call.axis(0)
    sizes = [shape[axis] for shape in call.shapes]
    ranges = [range(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]
    return [_slice_of(builder, call.inputs[0], axis, taken) for taken in ranges]


def _concat(builder: GraphBuilder, call: NodeCall) -> Value:
    parts = [part for part in call.inputs if prod(part.shape)]
    return parts[0] if len(parts) == 1 else builder.concatenate(parts, call.axis(0))


def _repeated(view: Layout, shape: Sequence[int], *, each: bool) -> Layout:
    """The view grown to `shape` by repeating each element, or the whole of each axis."""
    repeats = [(Digit(wanted // size, 0),) for wanted, size in zip(shape, view.shape, strict=True)]
    return views.with_axes(view, (a + b if each else b + a for a, b in zip(view.axes, repeats, strict=True)))


def _resize(builder: GraphBuilder, call: NodeCall) -> Value:
    x, attributes = call.inputs[0], call.attributes
    transform = attributes.get("coordinate_transformation_mode", b"half_pixel")
    rounding = attributes.get("nearest_mode", b"round_prefer_floor")
    scales = call.constant(1 if call.opset < 11 else 2, "scales")
    whole = not any(wanted % size for wanted, size in zip(call.shape, x.shape, strict=True))
    whole = whole and (scales is None or not np.any(scales % 1))
    repeats = call.opset < 11 or (transform, rounding) in REPEATING
    if attributes.get("mode", b"nearest") != b"nearest" or not whole or not repeats:
        raise unsupported("resizing other than to the nearest element, by a whole factor,")
    return _repeated(builder.view(x), call.shape, each=True)


def _gather_points(builder: GraphBuilder, call: NodeCall) -> Value:
    """GatherND, whose constant indexes become one index along the leading axes together."""
    table, points = call.inputs[0], call.constant(1, "indexes")
    if points is None or call.attributes.get("batch_dims"):
        raise unsupported("batch_dims")
    leading = table.shape[: points.shape[-1]]
    if np.any(points < np.negative(leading)) or np.any(points >= leading):
        raise BadInput(f"an index is outside the shape {list(leading)}")
    indexes = constant(np.asarray(np.ravel_multi_index(tuple(np.moveaxis(points, -1, 0)), leading, mode="wrap")))
    return _gather(builder, call, builder.reshape(table, (prod(leading), *table.shape[len(leading) :])), indexes, 0)


def _gather(builder: GraphBuilder, call: NodeCall, table: Value, indexes: Value, axis: int) -> Value:
    """Known indexes that are evenly spaced are a slice."""
    limit = table.shape[axis]
    if isinstance(indexes, Host) and indexes.known:
        chosen = indexes.value({}).reshape(-1).astype(np.int64)
        if chosen.min() < -limit or chosen.max() >= limit:
            raise BadInput(f"an index is outside the {limit} elements of axis {axis}")
        chosen %= limit
        step = int(chosen[1] - chosen[0]) if len(chosen) > 1 else 1
        if step and np.all(np.diff(chosen) == step):
            taken = range(int(chosen[0]), int(chosen[-1]) + step, step)
            return builder.reshape(_slice_of(builder, table, axis, taken), call.shape)
    call.seed_within(indexes, builder, 0, limit - 1)
    return builder.gather(table, indexes, axis)


def _pad(builder: GraphBuilder, call: NodeCall) -> Value:
    x, mode = call.inputs[0], call.attributes.get("mode", b"constant")
    pads, rank = call.integers(1, "pads") or [], len(call.shape)
    before = dict(zip((axis % rank for axis in call.integers(3, "axes") or range(rank)), pads, strict=False))
    if not any(pads):
        return x
    if mode == b"constant":
        view = windows_of(
            builder, x, [Window(1, 1, 1, before.get(axis, 0), size) for axis, size in enumerate(call.shape)]
        )
        view = views.transposed(view, range(rank))
        return builder.copy(view, number(builder, call.scalar(2, "value"), x))
    if mode not in (b"edge", b"reflect", b"wrap") or min(pads) < 0:
        raise unsupported("a mode other than constant, edge, reflect or wrap, or a negative pad in the last three,")
    for axis, pad in before.items():
        if extra := call.shape[axis] - x.shape[axis]:
            sources = partial(_padded_range, x.shape[axis], (pad, extra - pad), mode.decode())
            x = builder.gather(x, derived(sources, (call.shape[axis],), kind="int"), axis)
    return x


def _padded_range(size: int, pads: tuple[int, int], mode: Literal["edge", "reflect", "wrap"]) -> Array:
    return np.pad(np.arange(size), pads, mode)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Dropout": _dropout,
    "Expand": lambda builder, call: views.broadcast(builder.view(call.inputs[0]), call.shape),
    "Gather": lambda builder, call: _gather(builder, call, call.inputs[0], call.inputs[1], call.axis(0)),
    "GatherND": _gather_points,
    "Identity": lambda builder, call: call.inputs[0],
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Tile": lambda builder, call: _repeated(builder.view(call.inputs[0]), call.shape, each=False),
    "Transpose": _transpose,
}
