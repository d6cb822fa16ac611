"""Reads a model's doubles, and the float format that it runs in, as float32.

The graph then has fp32 wherever the model has its own format, and `--dtype` says what that is on the chip.
"""

import copy
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper

from meshloom.frontend.onnx.file import array_of
from meshloom.ir.formats import Array

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "stash_type", "softmax_precision")


class Widening(NamedTuple):
    """The float types that are read as float32: double, and the format that the model runs in."""

    elements: Collection[int]

    def element(self, element: int) -> int:
        return TensorProto.FLOAT if element in self.elements else element

    def array(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            return (
                values.astype(np.float32) if helper.np_dtype_to_tensor_dtype(values.dtype) in self.elements else values
            )

    def array_of(self, tensor: TensorProto) -> Array:
        return self.array(array_of(tensor))

    def node(self, node: NodeProto) -> NodeProto:
        """With its own constants and the types that it names widened. A copy, if it has any."""
        if not any(each.type == AttributeProto.TENSOR or each.name in TYPE_ATTRIBUTES for each in node.attribute):
            return node
        node = copy.deepcopy(node)
        for attribute in node.attribute:
            if attribute.type == AttributeProto.TENSOR:
                if attribute.t.data_type in self.elements or attribute.t.data_location == TensorProto.EXTERNAL:
                    attribute.t.CopyFrom(numpy_helper.from_array(self.array_of(attribute.t)))
            elif attribute.name in TYPE_ATTRIBUTES and attribute.i in self.elements:
                attribute.i = TensorProto.FLOAT
        return node
