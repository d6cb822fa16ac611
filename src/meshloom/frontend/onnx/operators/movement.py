"""Operators that only move elements. Most are views, and cost nothing."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Literal

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue, constant, derived, scalar
from meshloom.frontend.onnx.call import NodeCall, Operator, Unsupported, known_number
from meshloom.frontend.onnx.operators.elementwise import number_like, op_for
from meshloom.ir import views
from meshloom.ir.formats import Array
from meshloom.ir.function import Expr
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.precision import Precision
from meshloom.ir.views import Window


def windows_of(builder: GraphBuilder, value: GraphValue, windows: Sequence[Window]) -> Layout:
    """`views.windowed`, of a copy if the value's own view has no such windows."""
    if min((window.size for window in windows), default=1) < 1:
        raise BadInput("a window must have at least one element")
    view = views.windowed(builder.view(value), windows) or views.windowed(builder.dense(value), windows)
    assert view, "each axis of a dense tensor is one digit"
    return view


def slice_of(builder: GraphBuilder, value: GraphValue, axis: int, taken: range) -> Layout:
    view = views.sliced(builder.view(value), axis, taken) or views.sliced(builder.dense(value), axis, taken)
    assert view, "each axis of a dense tensor is one digit"
    return view


def _dropout(builder: GraphBuilder, call: NodeCall) -> list[GraphValue | None]:
    if call.scalar(2, "training mode") and (not call.optional(1) or call.scalar(1, "ratio")):
        raise Unsupported("training mode")
    kept = builder.view(constant(np.ones((), bool if call.opset >= 10 else np.float32)))
    return [call.inputs[0], views.broadcast(kept, call.shape)]


def _transpose(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    return views.transposed(builder.view(call.inputs[0]), call.attributes.get("perm", range(len(call.shape))[::-1]))


def _depth_to_space(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    (images, _, height, width), channels, block = call.inputs[0].shape, call.shape[1], call.attributes["blocksize"]
    if call.attributes.get("mode") == b"CRD":
        parts = builder.reshape(call.inputs[0], (images, channels, block, block, height, width))
        return views.grouped(parts, [0], [1], [4, 2], [5, 3])
    parts = builder.reshape(call.inputs[0], (images, block, block, channels, height, width))
    return views.grouped(parts, [0], [3], [4, 1], [5, 2])


def _space_to_depth(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    (images, channels, _, _), (_, _, height, width) = call.inputs[0].shape, call.shape
    block = call.attributes["blocksize"]
    if call.inputs[0].shape[2:] != (height * block, width * block):
        raise BadInput(f"its sides are not multiples of {block}")
    parts = builder.reshape(call.inputs[0], (images, channels, height, block, width, block))
    return views.grouped(parts, [0], [1, 3, 5] if call.attributes.get("mode") == b"CRD" else [3, 5, 1], [2], [4])


def _slice(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    starts, ends = call.integers(1, "starts") or [], call.integers(2, "ends") or []
    axes = call.integers(3, "axes") or range(len(starts))
    steps = call.integers(4, "steps") or [1] * len(starts)
    x = call.inputs[0]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        x = slice_of(builder, x, axis % len(x.shape), range(size)[max(start, -size) : end : step])
    return x


def _split(builder: GraphBuilder, call: NodeCall) -> list[GraphValue | None]:
    axis = call.axis(0)
    sizes = call.integers(1, "split") or [(shape or call.shape)[axis] for shape in call.shapes]
    ranges = [range(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]
    return [slice_of(builder, call.inputs[0], axis, taken) if taken else call.inputs[0] for taken in ranges]


def joined(builder: GraphBuilder, values: Sequence[GraphValue], axis: int) -> GraphValue:
    parts = [part for part in values if prod(part.shape)]
    return (parts or values)[0] if len(parts) < 2 else builder.concatenate(parts, axis)


def repeated(view: Layout, shape: Sequence[int], *, each: bool) -> Layout:
    """The view grown to `shape` by repeating each element, or the whole of each axis."""
    repeats = [(Digit(wanted // size, 0),) for wanted, size in zip(shape, view.shape, strict=True)]
    return views.with_axes(view, (a + b if each else b + a for a, b in zip(view.axes, repeats, strict=True)))


def padded(
    builder: GraphBuilder,
    x: GraphValue,
    before: Mapping[int, int],
    shape: Sequence[int],
    fill: GraphValue | int | float,
) -> Layout:
    """A copy of that shape, which starts so many elements `before` the value along some axes."""
    windows = [Window(1, 1, 1, before.get(axis, 0), size) for axis, size in enumerate(shape)]
    view = views.transposed(windows_of(builder, x, windows), range(len(shape)))
    if not isinstance(fill, GraphValue):
        return builder.copy(view, fill)
    if (known := known_number(fill)) is not None:
        return builder.copy(view, number_like(builder, known, x))

    def element(inner: Expr, outer: Expr, *places: Expr) -> Expr:
        for place, window, side in zip(places, windows, x.shape, strict=True):
            if window.pad > 0 or window.places > window.pad + side:
                inside = scalar("and", scalar("le", window.pad, place), scalar("lt", place, window.pad + side))
                inner = scalar(op_for(builder, "select", x), inside, inner, outer)
        return inner

    places = (builder.positions(shape, axis) for axis in range(len(shape)))
    return builder.map(element, builder.copy(view), fill, *places, precision=builder.precision(x))


def _pad(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    x, mode = call.inputs[0], call.attributes.get("mode", b"constant")
    pads, rank = call.integers(1, "pads") or [], len(call.shape)
    before = dict(zip((axis % rank for axis in call.integers(3, "axes") or range(rank)), pads, strict=False))
    if not any(pads):
        return x
    if mode == b"constant":
        return padded(
            builder, x, before, call.shape, call.optional(2) or number_like(builder, call.attributes.get("value", 0), x)
        )
    if mode not in (b"edge", b"reflect", b"wrap"):
        raise Unsupported("a mode other than constant, edge, reflect or wrap")
    for axis, pad in before.items():
        side, after = x.shape[axis], call.shape[axis] - x.shape[axis] - pad
        kept = range(max(-pad, 0), side + min(after, 0))
        if not kept:
            raise BadInput(f"its pads leave nothing of axis {axis}")
        x = slice_of(builder, x, axis, kept)
        if max(pad, after) > 0:
            sources = partial(_padded_range, len(kept), (max(pad, 0), max(after, 0)), mode.decode())
            x = builder.gather(x, derived(sources, (call.shape[axis],), precision=Precision.Int32), axis)
    return x


def _padded_range(size: int, pads: tuple[int, int], mode: Literal["edge", "reflect", "wrap"]) -> Array:
    return np.pad(np.arange(size), pads, mode)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(
        ("Reshape", "Flatten", "Squeeze", "Unsqueeze"),
        lambda builder, call: builder.reshape(call.inputs[0], call.shape),
    ),
    "Concat": lambda builder, call: joined(builder, call.inputs, call.axis(0)),
    "DepthToSpace": _depth_to_space,
    "Dropout": _dropout,
    "Expand": lambda builder, call: views.broadcast(builder.view(call.inputs[0]), call.shape),
    "Identity": lambda builder, call: call.inputs[0],
    "Pad": _pad,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Tile": lambda builder, call: repeated(builder.view(call.inputs[0]), call.shape, each=False),
    "Transpose": _transpose,
}
