"""Operators that ONNX's reference evaluator gets wrong, by the standard's text and by onnxruntime.

Its pools misplace uneven padding and count what overhangs it, and its ConvTranspose mixes up groups. Its Attention
takes a mask for all queries to mean one query. Before operator set 14 its BatchNormalization mixes in the batch's
statistics, before 13 its Softmax runs over one axis, and before 11 it only resizes by whole factors.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_attention

from meshloom.ir.formats import Array

FIRST_EVALUATED = {"DequantizeLinear": 19, "GreaterOrEqual": 16, "LessOrEqual": 16}
"""The evaluator has these operators only from a later set, in which they mean the same."""


def restated(op: str, opset: int) -> tuple[str, int]:
    """The name and the operator set under which the evaluator knows an operator."""
    if op == "Scatter":
        return "ScatterElements", 11
    if op in ("Resize", "Upsample") and opset < 11:
        return "Upsample", 9
    return op, max(opset, FIRST_EVALUATED.get(op, 0))


def _pooled(
    x: Array, attributes: Mapping[str, Any], combine: Callable[..., Array], fill: Any, edges: bool = False
) -> Array:
    """Combining a box is combining along each axis in turn. With `edges`, the padding that was asked for repeats
    the edge, and only what a last window overhangs is `fill`."""
    rank, mode = x.ndim - 2, attributes["auto_pad"]
    strides, dilations = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = attributes["pads"] or [0] * 2 * rank
    for index, taps in enumerate(attributes["kernel_shape"]):
        x = np.moveaxis(x, 2 + index, -1)
        side, stride, reach = x.shape[-1], strides[index], (taps - 1) * dilations[index] + 1
        if mode in ("SAME_UPPER", "SAME_LOWER"):
            count = -(-side // stride)
            both = max(0, (count - 1) * stride + reach - side)
            before = (both + (mode == "SAME_LOWER")) // 2
            after = both - before
        else:
            before, after = pads[index], pads[rank + index]
            count, spare = divmod(side + before + after - reach + stride, stride)
            count += bool(attributes.get("ceil_mode") and spare and count * stride < side + before)
        others = [(0, 0)] * (x.ndim - 1)
        asked = [*others, (before, after)]
        x = np.pad(x, asked, "edge") if edges else np.pad(x, asked, constant_values=fill)
        x = np.pad(x, [*others, (0, reach + stride)], constant_values=fill)
        windows = sliding_window_view(x, reach, axis=-1)[..., : count * stride : stride, :: dilations[index]]
        x = np.moveaxis(combine(windows, axis=-1), -1, 2 + index)
    return x


class MaxPool(OpRun):
    op_domain = ""

    def _run(self, x: Array, **attributes: Any) -> tuple[Array, ...]:
        """The places of the maxima are not worked out, and the reader refuses a model that reads them."""
        lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
        return (_pooled(x, attributes, np.max, lowest),) * len(self.onnx_node.output)


class AveragePool(OpRun):
    op_domain = ""

    def _run(self, x: Array, **attributes: Any) -> tuple[Array]:
        counts = _pooled(np.ones((1, 1, *x.shape[2:])), attributes, np.sum, 0, bool(attributes["count_include_pad"]))
        return ((_pooled(x.astype(float), attributes, np.sum, 0) / counts.clip(1)).astype(x.dtype),)


class ConvTranspose(OpRun):
    op_domain = ""

    def _run(self, x: Array, filters: Array, bias: Array | None = None, **attributes: Any) -> tuple[Array]:
        """Each tap paints a copy of the input on a canvas, from which the padding is then cut."""
        (images, _, *sides), (_, count, *taps), groups = x.shape, filters.shape, attributes["group"]
        strides, dilations = (np.array(attributes[name] or [1] * len(taps)) for name in ("strides", "dilations"))
        spans = np.subtract(sides, 1) * strides + 1
        whole = spans + np.subtract(taps, 1) * dilations + (attributes["output_padding"] or 0)
        before, after = np.reshape(attributes["pads"] or [0] * 2 * len(taps), (2, -1))
        wanted, mode = whole - before - after, attributes["auto_pad"]
        if attributes["output_shape"] or mode in ("SAME_UPPER", "SAME_LOWER"):
            wanted = np.array(attributes["output_shape"] or sides * strides)[-len(taps) :]
            before = (np.maximum(whole - wanted, 0) + (mode != "SAME_UPPER")) // 2
        canvas = np.zeros((images, groups * count, *np.maximum(whole, wanted)), x.dtype)
        by_tap = filters.reshape(*filters.shape[:2], -1)
        by_group = x.reshape(images, groups, x.shape[1] // groups, -1)
        for number, tap in enumerate(itertools.product(*map(range, taps))):
            weights = by_tap[:, :, number].reshape(groups, -1, count).transpose(0, 2, 1)
            places = map(slice, tap * dilations, tap * dilations + spans, strides)
            canvas[:, :, *places] += (weights @ by_group).reshape(images, -1, *sides)
        result = canvas[:, :, *map(slice, before, before + wanted)]
        return (result if bias is None else result + bias.reshape(-1, *[1] * len(taps)),)


class Upsample(OpRun):
    op_domain = ""

    def _run(self, x: Array, factors: Array | None = None, **attributes: Any) -> tuple[Array]:
        for axis, scale in enumerate(attributes["scales"] if factors is None else factors):
            side = x.shape[axis]
            places = np.minimum(np.arange(int(side * scale)) / float(scale), side - 1).round(9)
            low, high = (x.take(end(places).astype(int), axis) for end in (np.floor, np.ceil))
            share = (places % 1).reshape(-1, *[1] * (x.ndim - 1 - axis))
            nearest = low if scale >= 1 else high
            x = nearest if attributes["mode"] == "nearest" else (low + (high - low) * share).astype(x.dtype)
        return (x,)


class Attention(op_attention.Attention):
    op_domain = ""

    def _run(self, q: Array, k: Array, v: Array, mask: Array | None = None, *rest: Any, **attributes: Any) -> Any:  # type: ignore[override]
        if mask is not None:
            mask = np.broadcast_to(mask, (*mask.shape[:-2], q.shape[-2], mask.shape[-1]))
        return super()._run(q, k, v, mask, *rest, **attributes)


class BatchNormalization(OpRun):
    op_domain = ""

    def _run(self, x: Array, *vectors: Array, **attributes: Any) -> tuple[Array]:
        scale, bias, mean, variance = (vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors)
        return ((x - mean) / np.sqrt(variance + attributes["epsilon"]) * scale + bias,)


class LogSoftmax(OpRun):
    op_domain = ""

    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        early = self.run_params["opsets"][""] < 13
        first = next((attribute.i for attribute in self.onnx_node.attribute), 1 if early else -1) % x.ndim
        axes = tuple(range(first, x.ndim)) if early else first
        shifted = x - x.max(axes, keepdims=True)
        return (shifted - np.log(np.exp(shifted).sum(axes, keepdims=True)),)


class Softmax(LogSoftmax):
    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        return (np.exp(*super()._run(x)),)


CORRECTED: list[type[OpRun]] = [
    MaxPool,
    AveragePool,
    ConvTranspose,
    Upsample,
    Attention,
    BatchNormalization,
    LogSoftmax,
    Softmax,
]
