"""ONNX functions: the model's own, and those by which the standard defines its operators."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto

from meshloom.frontend.onnx.shapes import STANDARD_DOMAINS, TensorType


def has_function(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def standard_function(
    schema: Any, node: NodeProto, types: Sequence[TensorType | None], opset: int
) -> FunctionProto | None:
    """The definition for the model's operator set, or else the nearest one. None if it has none for these inputs."""
    in_context = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if in_context else schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    try:
        if in_context:
            protos = [each.proto.SerializeToString() if each else b"" for each in types]
            body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), protos)
        else:
            body = schema.get_function_with_opset_version(version)
    except (RuntimeError, ValueError):
        return None
    function = FunctionProto.FromString(body)
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.name
    )
    return function if function.node else None


def instance(function: FunctionProto, caller: NodeProto) -> list[NodeProto]:
    """A function's nodes with the caller's attributes put in, and without the inputs that the caller leaves out."""
    absent = set(function.input) - {inner for inner, outer in zip(function.input, caller.input, strict=False) if outer}
    values = {attribute.name: attribute for attribute in (*function.attribute_proto, *caller.attribute)}
    body = []
    for node in function.node:
        if absent.intersection(node.input) or any(attribute.ref_attr_name for attribute in node.attribute):
            given = ["" if name in absent else name for name in node.input]
            bound = NodeProto(name=node.name, op_type=node.op_type, domain=node.domain, input=given, output=node.output)
            for attribute in node.attribute:
                if value := values.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                    bound.attribute.append(value)
                    bound.attribute[-1].name = attribute.name
            node = bound
        body.append(node)
    return body


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto], default: int = 0) -> int:
    return next((entry.version for entry in imports if entry.domain in STANDARD_DOMAINS), default)


def subgraphs(node: NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def names_read(node: NodeProto) -> Iterator[str]:
    """Its inputs, and every name that the graphs inside it read."""
    yield from node.input
    for graph in subgraphs(node):
        yield from (name for inner in graph.node for name in names_read(inner))
        yield from (output.name for output in graph.output)


def readers(nodes: Iterable[NodeProto], results: Iterable[str]) -> Counter[str]:
    """How often each name is read, by a node or as one of the `results`."""
    return Counter([*(name for node in nodes for name in names_read(node)), *results])
