"""Operators that ONNX's reference evaluator gets wrong, by the standard's text and by onnxruntime.

Its MaxPool misplaces uneven padding. Before operator set 14 its BatchNormalization mixes in the batch's statistics,
and before 13 its Softmax runs over one axis.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx.reference.op_run import OpRun

from meshloom.ir.formats import Array


class MaxPool(OpRun):
    op_domain = ""

    def _run(self, x: Array, **attributes: Any) -> tuple[Array]:
        """A maximum over a box is one along each axis in turn."""
        rank, mode = x.ndim - 2, attributes["auto_pad"]
        strides, dilations = (attributes[name] or [1] * rank for name in ("strides", "dilations"))
        pads = attributes["pads"] or [0] * 2 * rank
        for index, taps in enumerate(attributes["kernel_shape"]):
            x = np.moveaxis(x, 2 + index, -1)
            side, stride, reach = x.shape[-1], strides[index], (taps - 1) * dilations[index] + 1
            if mode in ("SAME_UPPER", "SAME_LOWER"):
                count = -(-side // stride)
                before = (max(0, (count - 1) * stride + reach - side) + (mode == "SAME_LOWER")) // 2
            else:
                before = pads[index]
                count, spare = divmod(side + before + pads[rank + index] - reach + stride, stride)
                count += bool(attributes["ceil_mode"] and spare and count * stride < side + before)
            padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, reach + count * stride)], constant_values=x.min())
            windows = sliding_window_view(padded, reach, axis=-1)[..., : count * stride : stride, :: dilations[index]]
            x = np.moveaxis(windows.max(axis=-1), -1, 2 + index)
        return (x,)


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


CORRECTED: list[type[OpRun]] = [MaxPool, BatchNormalization, LogSoftmax, Softmax]
