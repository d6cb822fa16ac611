"""Pools, running totals and other operators that combine elements along axes."""

import math
from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np
from onnx import TensorProto

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue, constant, scalar
from meshloom.frontend.onnx.call import NodeCall, Operator, Unsupported, checked_axis
from meshloom.frontend.onnx.elements import clamped, precision_of
from meshloom.frontend.onnx.operators.convolutions import sliding
from meshloom.frontend.onnx.operators.elementwise import number_like, op_for
from meshloom.frontend.onnx.operators.movement import padded, slice_of, windows_of
from meshloom.frontend.onnx.operators.quantisation import signed
from meshloom.ir import views
from meshloom.ir.layout import Layout
from meshloom.ir.views import Window

COMBINED = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min", "GlobalMaxPool": "max"}
MAX_TAPS = 2**25


def mean(builder: GraphBuilder, x: GraphValue, axes: Sequence[int]) -> Layout:
    total, count = builder.reduce(op_for(builder, "add", x), x, axes), prod(x.shape[axis] for axis in axes)
    return builder.apply("fmul", total, 1 / count) if builder.kind(x) == "float" else builder.apply("div", total, count)


def _log_sum_exp(builder: GraphBuilder, x: GraphValue, axes: Sequence[int]) -> Layout:
    """Less the largest element, so that nothing overflows. An infinite one is not taken off."""
    if builder.kind(x) != "float":
        raise Unsupported("an input of integers")
    most = builder.map(lambda each: clamped(each, -3e38, 3e38), builder.reduce("fmax", x, axes))
    total = builder.reduce("fadd", builder.apply("exp", builder.apply("fsub", x, most)), axes)
    return builder.apply("fadd", builder.apply("log", total), most)


def _reduction(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    x = call.inputs[0]
    rank = len(x.shape)
    chosen = range(2, rank) if call.op.startswith("Global") else call.integers(1, "axes")
    if not chosen and (call.attributes.get("noop_with_empty_axes") or call.op.startswith("Global")):
        return x
    axes = sorted({axis % rank for axis in chosen or range(rank)})
    if call.op in COMBINED:
        result = builder.reduce(op_for(builder, COMBINED[call.op], x), x, axes)
    else:
        result = (_log_sum_exp if call.op == "ReduceLogSumExp" else mean)(builder, x, axes)
    return builder.reshape(result, call.shape)


def _running(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """CumSum and CumProd."""
    x, summing = call.inputs[0], call.op == "CumSum"
    axis = checked_axis(int(call.scalar(1, "axis")), len(x.shape))
    along = range(x.shape[axis])[:: -1 if call.attributes.get("reverse") else 1]
    x = slice_of(builder, x, axis, along)
    if call.attributes.get("exclusive"):
        x = padded(builder, x, {axis: 1}, x.shape, number_like(builder, 0 if summing else 1, x))
    return slice_of(builder, builder.scan(op_for(builder, "add" if summing else "mul", x), x, axis), axis, along)


def _pooled(builder: GraphBuilder, x: GraphValue, op: str, windows: Sequence[Window], fill: float = 0.0) -> Layout:
    rank, view = len(x.shape), windows_of(builder, x, windows)
    return views.transposed(builder.reduce(op, view, range(rank, len(view.axes)), fill), range(rank))


def _max_pool(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """Bytes are compared as they are stored for a product."""
    x, windows = signed(builder, call, call.required(0)), sliding(call, call.attributes["kernel_shape"])
    if builder.kind(x) == "float":
        return _pooled(builder, x, "fmax", windows, -math.inf)
    most, shift = _pooled(builder, x, "max", windows, -128), 128 * (call.element == TensorProto.UINT8)
    return builder.map(lambda each: scalar("add", each, shift), most, precision=precision_of(call.element))


def _power_pool(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """LpPool and GlobalLpPool."""
    x, power = call.inputs[0], float(call.attributes.get("p", 2))
    if not power:
        raise BadInput("its p is 0, and a sum has no 0th root")
    powers = builder.map(lambda each: scalar("fpow", scalar("fabs", each), power), x)
    total = _pooled(builder, powers, "fadd", sliding(call, call.attributes.get("kernel_shape", x.shape[2:])))
    return builder.apply("fpow", total, 1 / power)


def _average_pool(builder: GraphBuilder, call: NodeCall) -> GraphValue:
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
        asked = taps < (side + end if explicit else np.inf)
        counts.append((asked if call.attributes.get("count_include_pad") else (taps >= 0) & (taps < side)).sum(axis=1))
        if window.dilation > 1 and call.attributes.get("count_include_pad") and not asked.all():
            raise Unsupported("counting a dilated window that overhangs its padding, where runtimes disagree,")
    shares = (1 / reduce(np.multiply.outer, counts).clip(1)).astype(np.float32)
    share = float(shares.flat[0]) if np.all(shares == shares.flat[0]) else constant(shares)
    return builder.apply("fmul", _pooled(builder, call.inputs[0], "fadd", windows), share)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys((*COMBINED, "ReduceMean", "ReduceLogSumExp", "GlobalAveragePool"), _reduction),
    **dict.fromkeys(("CumSum", "CumProd"), _running),
    **dict.fromkeys(("LpPool", "GlobalLpPool"), _power_pool),
    "AveragePool": _average_pool,
    "MaxPool": _max_pool,
}
SELECTING = ("ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool")
