"""Pools, softmax, normalisations and other operators that combine elements along axes."""

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, Host, Value, constant
from meshloom.frontend.onnx.call import NodeCall, Operator, unsupported
from meshloom.frontend.onnx.elementwise import typed
from meshloom.frontend.onnx.movement import windows_of
from meshloom.frontend.onnx.products import normalising, per_channel, sliding
from meshloom.ir import views
from meshloom.ir.layout import Layout
from meshloom.ir.views import Window

COMBINED = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min", "GlobalMaxPool": "max"}
EPSILON = 1e-5
MAX_TAPS = 2**25
PADDING: dict[str, int | float] = {"fadd": 0.0, "fmax": -3.3895313892515355e38, "max": -(2**31)}
"""What a pool reads outside its input. The float is the lowest finite number that both fp32 and bf16 hold."""


def _mean(builder: GraphBuilder, x: Value, axes: Sequence[int]) -> Layout:
    if builder.kind(x) != "float":
        raise unsupported("a mean of integers")
    return builder.apply("fmul", builder.reduce("fadd", x, axes), 1 / prod(x.shape[axis] for axis in axes))


def _reduction(builder: GraphBuilder, call: NodeCall) -> Value:
    x = call.inputs[0]
    rank = len(x.shape)
    chosen = range(2, rank) if call.op.startswith("Global") else call.integers(1, "axes")
    if not chosen and call.attributes.get("noop_with_empty_axes"):
        return x
    axes = sorted({axis % rank for axis in chosen or range(rank)})
    if call.op not in COMBINED:
        return builder.reshape(_mean(builder, x, axes), call.shape)
    result = builder.reduce(typed(builder, COMBINED[call.op], x), x, axes)
    return builder.reshape(result, call.shape)


def _pooled(builder: GraphBuilder, call: NodeCall, op: str, windows: Sequence[Window]) -> Layout:
    rank = len(call.shape)
    view = windows_of(builder, call.inputs[0], windows)
    return views.transposed(builder.reduce(op, view, range(rank, len(view.axes)), PADDING[op]), range(rank))


def _max_pool(builder: GraphBuilder, call: NodeCall) -> Value:
    return _pooled(builder, call, typed(builder, "max", call.inputs[0]), sliding(call, call.attributes["kernel_shape"]))


def _average_pool(builder: GraphBuilder, call: NodeCall) -> Value:
    """A window's divisor counts its taps on the input, or also those on the padding that was asked for."""
    windows = sliding(call, call.attributes["kernel_shape"])
    explicit = call.attributes.get("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
    ends = call.attributes.get("pads", [0] * 2 * len(windows))[len(windows) :]
    if max(prod(call.shape[2:]), *(window.places * window.size for window in windows)) > MAX_TAPS:
        raise BadInput(f"its windows are over the limit of {MAX_TAPS:,} places, or taps along one axis")
    counts = []
    for window, side, end in zip(windows, call.inputs[0].shape[2:], ends, strict=True):
        taps = (
            np.add.outer(np.arange(window.places) * window.stride, np.arange(window.size) * window.dilation)
            - window.pad
        )
        padded = taps < (side + end if explicit else np.inf)
        counts.append((padded if call.attributes.get("count_include_pad") else (taps >= 0) & (taps < side)).sum(axis=1))
    shares = (1 / reduce(np.multiply.outer, counts).clip(1)).astype(np.float32)
    share = float(shares.flat[0]) if np.all(shares == shares.flat[0]) else constant(shares)
    return builder.apply("fmul", _pooled(builder, call, "fadd", windows), share)


def _softmax(builder: GraphBuilder, call: NodeCall) -> Value:
    """Before operator set 13, it runs over its axis and all after it."""
    x = call.inputs[0]
    axes = range(call.axis(1), len(x.shape)) if call.opset < 13 else [call.axis(-1)]
    shifted = builder.apply("fsub", x, builder.reduce("fmax", x, axes))
    powers = builder.apply("exp", shifted)
    total = builder.reduce("fadd", powers, axes)
    if call.op == "LogSoftmax":
        return builder.apply("fsub", shifted, builder.apply("log", total))
    return builder.apply("fmul", powers, builder.apply("fdiv", 1.0, total))


def _standardised(builder: GraphBuilder, call: NodeCall, x: Value, axes: Sequence[int]) -> Layout:
    centred = builder.apply("fsub", x, _mean(builder, x, axes))
    variance = _mean(builder, builder.apply("fmul", centred, centred), axes)
    deviation = builder.apply("sqrt", builder.apply("fadd", variance, call.attributes.get("epsilon", EPSILON)))
    return builder.apply("fmul", centred, builder.apply("fdiv", 1.0, deviation))


def _layer_norm(builder: GraphBuilder, call: NodeCall) -> Value:
    x, scale, *bias = call.inputs
    normal = _standardised(builder, call, x, range(call.axis(-1), len(x.shape)))
    return builder.apply("fmac" if bias else "fmul", normal, scale, *bias)


def _instance_norm(builder: GraphBuilder, call: NodeCall) -> Value:
    x, *parameters = call.inputs
    normal = _standardised(builder, call, x, range(2, len(x.shape)))
    return builder.apply("fmac", normal, *(per_channel(builder, vector, len(x.shape)) for vector in parameters))


def _batch_norm(builder: GraphBuilder, call: NodeCall) -> Value:
    x, *parameters = call.inputs
    weights = [vector for vector in parameters if isinstance(vector, Host)]
    if call.attributes.get("training_mode") or weights != parameters:
        raise unsupported("training mode, or statistics that the network computes,")
    vectors = normalising(weights, call.attributes.get("epsilon", EPSILON))
    return builder.apply("fmac", x, *(per_channel(builder, vector, len(x.shape)) for vector in vectors))


def _local_response_norm(builder: GraphBuilder, call: NodeCall) -> Value:
    (x,), attributes = call.inputs, call.attributes
    size, rank = attributes["size"], len(x.shape)
    order = [0, *range(2, rank), 1]
    squares = views.transposed(builder.apply("fmul", x, x), order)
    near = windows_of(builder, squares, [Window(size, 1, 1, (size - 1) // 2, x.shape[1])])
    total = views.transposed(builder.reduce("fadd", near, [rank]), map(order.index, range(rank)))
    base = builder.apply("fmac", total, attributes.get("alpha", 1e-4) / size, attributes.get("bias", 1.0))
    return builder.apply("fmul", x, builder.apply("fpow", base, -attributes.get("beta", 0.75)))


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys((*COMBINED, "ReduceMean", "GlobalAveragePool"), _reduction),
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _softmax,
    "LRN": _local_response_norm,
    "MaxPool": _max_pool,
    "Softmax": _softmax,
}
