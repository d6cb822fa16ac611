"""ONNX's own reference evaluator, which folds constants and gives the outputs that a simulation must match."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from meshloom.errors import BadInput
from meshloom.frontend.onnx import functions
from meshloom.frontend.onnx.definitions import defined, definition_of
from meshloom.frontend.onnx.definitions.writer import OperatorDefinition
from meshloom.frontend.onnx.shapes import TensorType, attributes_of
from meshloom.frontend.onnx.widening import Widening
from meshloom.ir.formats import Array


def evaluate_node(node: NodeProto, feeds: Mapping[str, Array], opset: int) -> list[Array]:
    """As a graph of one node: given a bare node, the evaluator takes it to be of the latest operator set."""
    from onnx.reference import ReferenceEvaluator

    from meshloom.frontend.onnx.reference_operators import CORRECTED, restated

    names = [name for name in node.output if name]
    graph = GraphProto(node=[node], output=[ValueInfoProto(name=name) for name in names])
    graph.node[0].domain = ""
    graph.node[0].op_type, opset = restated(node.op_type, opset)
    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(graph, opsets={"": opset}, new_ops=CORRECTED)
            results = dict(zip(names, evaluator.run(None, dict(feeds)), strict=True))
    except Exception as error:  # it raises whatever NumPy does
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise BadInput(f"ONNX's reference evaluator fails on {node.op_type}: {cause}") from None
    if any(isinstance(each, list) for each in results.values()):
        raise BadInput(f"{node.op_type} gives a sequence of tensors, which is not supported")
    return [np.asarray(results.get(name, 0)) for name in node.output]


def evaluate(
    nodes: Sequence[NodeProto], scope: dict[str, Array], results: Sequence[str], opset: int, widening: Widening
) -> list[Array]:
    """A node at a time, dropping each value after its last reader."""
    readers = functions.readers(nodes, results)
    for node in nodes:
        feeds = {name: scope[name] for name in functions.names_read(node) if name in scope}
        if definition := definition_of(node, opset):
            outputs = _by_definition(definition, node, feeds, widening)
        elif node.op_type == "If":
            graph = attributes_of(node)["then_branch" if feeds[node.input[0]].all() else "else_branch"]
            feeds |= {tensor.name: widening.array_of(tensor) for tensor in graph.initializer}
            outputs = evaluate(graph.node, feeds, [output.name for output in graph.output], opset, widening)
        else:
            outputs = evaluate_node(widening.node(node), feeds, opset)
        scope.update(zip(node.output, outputs, strict=False))
        for name in functions.names_read(node):
            readers[name] -= 1
            if not readers[name]:
                scope.pop(name, None)
    return [scope[name] for name in results]


def _by_definition(
    definition: OperatorDefinition, node: NodeProto, feeds: Mapping[str, Array], widening: Widening
) -> list[Array]:
    """A definition's constants are float32, so doubles pass through it as that."""
    single = Widening([TensorProto.DOUBLE])
    given = [single.array(feeds[name]) if name else None for name in node.input]
    function, _ = defined(definition, node, [None if each is None else _type(each) for each in given])
    scope = {name: each for name, each in zip(function.input, given, strict=True) if each is not None}
    outputs = evaluate(function.node, scope, function.output, functions.standard_opset(function.opset_import), widening)
    doubles = any(each.dtype == np.float64 for each in feeds.values())
    return [each.astype(np.float64) if doubles and each.dtype == np.float32 else each for each in outputs]


def _type(values: Array) -> TensorType:
    return TensorType(helper.np_dtype_to_tensor_dtype(values.dtype), values.shape)
