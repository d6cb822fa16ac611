"""Operators that are defined here by the standard's others: recurrent layers, quantised ones, and onnxruntime's."""

from collections.abc import Sequence

from onnx import FunctionProto, NodeProto

from meshloom.frontend.onnx.definitions import fused, quantised, recurrent, transformers
from meshloom.frontend.onnx.definitions.writer import FunctionWriter, OperatorDefinition
from meshloom.frontend.onnx.shapes import STANDARD_DOMAINS, TensorType

RUNTIME = "com.microsoft"
_STANDARD = recurrent.DEFINITIONS | quantised.STANDARD | fused.IN_STANDARD_DOMAIN
_OF_RUNTIME = fused.DEFINITIONS | quantised.DEFINITIONS | transformers.DEFINITIONS


def definition_of(node: NodeProto, opset: int) -> OperatorDefinition | None:
    """onnxruntime's optimiser writes LayerNormalization in operator sets that lack it."""
    if node.domain in STANDARD_DOMAINS:
        return None if node.op_type == "LayerNormalization" and opset >= 17 else _STANDARD.get(node.op_type)
    return _OF_RUNTIME.get(node.op_type) if node.domain == RUNTIME else None


def defined(
    definition: OperatorDefinition, node: NodeProto, types: Sequence[TensorType | None]
) -> tuple[FunctionProto, list[str]]:
    """The node as a function for inputs of those types, and the attributes that were not read."""
    writer = FunctionWriter(node, types)
    outputs = definition(writer)
    return writer.function([outputs] if isinstance(outputs, str) else outputs), writer.unread()
