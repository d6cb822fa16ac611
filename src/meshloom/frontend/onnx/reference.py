"""ONNX's own reference evaluator, which folds constants and gives the outputs that a simulation must match."""

from collections.abc import Iterable, Mapping

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from meshloom.errors import BadInput
from meshloom.frontend.onnx.file import FLOATS, array_of
from meshloom.ir.formats import Array

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")


def evaluate(
    model: ModelProto | GraphProto, feeds: Mapping[str, Array], opsets: dict[str, int] | None = None
) -> list[Array]:
    from onnx.reference import ReferenceEvaluator

    from meshloom.frontend.onnx.reference_operators import CORRECTED

    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(model, opsets=opsets, new_ops=CORRECTED)
            results = evaluator.run(None, dict(feeds))
    except Exception as error:  # it raises whatever NumPy does
        raise BadInput(f"ONNX's reference evaluator fails on it: {str(error).splitlines()[0]}") from None
    return [np.asarray(result) for result in results]


def evaluate_node(node: NodeProto, feeds: Mapping[str, Array], opsets: dict[str, int]) -> list[Array]:
    """As a graph of one node: given a bare node, the evaluator takes it to be of the latest operator set."""
    return evaluate(GraphProto(node=[node], output=[ValueInfoProto(name=name) for name in node.output]), feeds, opsets)


def widen(nodes: Iterable[NodeProto]) -> None:
    """Makes every float in the nodes a float32, as the weights and the inputs are."""
    for node in nodes:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                widen(attribute.g.node)
            elif attribute.type == AttributeProto.TENSOR and not attribute.ref_attr_name:
                if attribute.t.data_type in FLOATS[1:] or attribute.t.data_location == TensorProto.EXTERNAL:
                    attribute.t.CopyFrom(numpy_helper.from_array(array_of(attribute.t)))
            elif (node.op_type, attribute.name) == ("Cast", "to") and attribute.i in FLOATS:
                attribute.i = TensorProto.FLOAT
