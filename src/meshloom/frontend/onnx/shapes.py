"""Types and shapes of values, by ONNX's own inference. It runs a node at a time, so it sees each folded constant."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import onnx
from onnx import NodeProto, TensorProto, TypeProto, helper, numpy_helper

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import Host, Value, constant
from meshloom.frontend.onnx.file import FLOATS
from meshloom.ir.formats import Array
from meshloom.ir.ops import Kind

MAX_ELEMENTS = 2**40
MAX_RANK = 16
SHAPE_ELEMENTS = 256
"""A constant up to this size may decide a shape."""
INTEGERS = (
    TensorProto.BOOL,
    TensorProto.INT8,
    TensorProto.UINT8,
    TensorProto.INT16,
    TensorProto.INT32,
    TensorProto.INT64,
)


class Signature(NamedTuple):
    """`element` is one of ONNX's data types. Every float's is FLOAT."""

    element: int
    shape: tuple[int, ...]


class Typed(NamedTuple):
    value: Value
    element: int


def signature(element: int, shape: Sequence[int]) -> Signature:
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or prod(shape) > MAX_ELEMENTS:
        raise BadInput(
            f"the shape {list(shape[:MAX_RANK])} is negative, or over the limit of {MAX_RANK} axes or 2^40 elements"
        )
    return Signature(TensorProto.FLOAT if element in FLOATS else element, tuple(shape))


def kind_of(element: int) -> Kind:
    if element not in (*FLOATS, *INTEGERS):
        name = TensorProto.DataType.Name(element).lower() if element in TensorProto.DataType.values() else element
        raise BadInput(f"tensors of type {name} are not supported")
    return "float" if element in FLOATS else "int"


def typed_constant(values: Array) -> Typed:
    return Typed(constant(values), helper.np_dtype_to_tensor_dtype(values.dtype))


def type_of(typed: Typed) -> TypeProto:
    return helper.make_tensor_type_proto(typed.element, typed.value.shape)


def fold_now(output: Signature | None) -> bool:
    """Whether a constant is needed while the graph is read: its own shape is unknown, or it may decide another's."""
    return output is None or prod(output.shape) <= (1 if output.element in FLOATS else SHAPE_ELEMENTS)


def schema_of(node: NodeProto, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    if node.domain not in ("", "ai.onnx"):
        return None
    return onnx.defs.get_schema(node.op_type, opsets[""]) if onnx.defs.has(node.op_type, opsets[""]) else None


def infer(
    schema: onnx.defs.OpSchema, node: NodeProto, inputs: Sequence[Typed | None], opsets: Mapping[str, int]
) -> list[Signature | None]:
    """Each output's signature, or None where the inputs do not settle it. Also checks the node against its schema."""
    types, data = {}, {}
    for name, typed in zip(node.input, inputs, strict=True):
        if typed:
            types[name], value = type_of(typed), typed.value
            sizes = typed.element != TensorProto.FLOAT or node.op_type in ("Resize", "Upsample", "Range")
            if sizes and isinstance(value, Host) and value.known and prod(value.shape) <= SHAPE_ELEMENTS:
                data[name] = numpy_helper.from_array(value.value({}))
    imports = [helper.make_opsetid("", opsets[""])]
    try:
        outputs = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        RuntimeError,
        ValueError,
        IndexError,
    ) as error:
        raise BadInput(str(error).splitlines()[0].rpartition("Error] ")[2]) from None
    return [_settled(outputs.get(name, TypeProto()).tensor_type) if name else Signature(0, ()) for name in node.output]


def _settled(tensor: TypeProto.Tensor) -> Signature | None:
    if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        return None
    return signature(tensor.elem_type, [dim.dim_value for dim in tensor.shape.dim])
