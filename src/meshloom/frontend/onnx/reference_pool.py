"""MaxPool for ONNX's reference evaluator, whose own misplaces uneven padding and takes a Python step for each tap."""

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
