"""Types and shapes of values, by ONNX's own inference. It runs a node at a time, so it sees each folded constant."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import onnx
from onnx import NodeProto, TensorProto, TypeProto, helper, numpy_helper

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import constant
from meshloom.frontend.onnx.call import Typed, is_known
from meshloom.frontend.onnx.elements import INTEGERS, precision_of
from meshloom.ir.formats import Array

MAX_ELEMENTS = 2**40
MAX_RANK = 16
STANDARD_DOMAINS = ("", "ai.onnx")
SHAPE_ELEMENTS = 256
"""A constant up to this size may decide a shape."""
SIZED_BY_FLOATS = ("Resize", "Upsample", "Range", "OneHot")


class TensorType(NamedTuple):
    """`element` is one of ONNX's data types."""

    element: int
    shape: tuple[int, ...]

    @property
    def proto(self) -> TypeProto:
        return helper.make_tensor_type_proto(self.element, self.shape)


def tensor_type(element: int, shape: Sequence[int], name: str = "") -> TensorType:
    """The limit holds for an empty tensor's other axes too, since NumPy refuses those that it could not address."""
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or prod(filter(None, shape)) > MAX_ELEMENTS:
        what = f"the shape {list(shape[:MAX_RANK])}" + (f" of '{name}'" if name else "")
        raise BadInput(f"{what} is negative, or over the limit of {MAX_RANK} axes or 2^40 elements")
    return TensorType(element, tuple(shape))


def type_of(typed: Typed) -> TensorType:
    return TensorType(typed.element, typed.value.shape)


def typed_constant(values: Array) -> Typed:
    element = helper.np_dtype_to_tensor_dtype(values.dtype)
    return Typed(constant(values, precision_of(element)), element)


def fold_now(output: TensorType | None) -> bool:
    """Whether a constant is needed while the graph is read: its own shape is unknown, or it may decide another's."""
    return output is None or prod(output.shape) <= (SHAPE_ELEMENTS if output.element in INTEGERS else 1)


def schema_of(node: NodeProto, opset: int) -> onnx.defs.OpSchema | None:
    """Two comparisons have no inference before operator set 16."""
    opset = 16 if node.op_type in ("GreaterOrEqual", "LessOrEqual") and 12 <= opset < 16 else opset
    standard = node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type, opset)
    return onnx.defs.get_schema(node.op_type, opset) if standard else None


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class Inference:
    """Infers each distinct question once, since a model's layers repeat."""

    def __init__(self) -> None:
        self._answers: dict[tuple[Any, ...], list[TensorType | None]] = {}

    def __call__(
        self, schema: onnx.defs.OpSchema, node: NodeProto, inputs: Sequence[Typed | None], opset: int
    ) -> list[TensorType | None]:
        """Each output's type, or None where the inputs do not settle it. Also checks the node against its schema."""
        sizes = [_sizing_values(node, typed) if typed else None for typed in inputs]
        given = (
            (typed and type_of(typed), None if each is None else each.tobytes())
            for typed, each in zip(inputs, sizes, strict=True)
        )
        key = (opset, *settings_of(node), *given)
        if key not in self._answers:
            self._answers[key] = _infer(schema, node, inputs, sizes, opset)
        return self._answers[key]


def settings_of(node: NodeProto) -> tuple[Any, ...]:
    """All of a node but its names."""
    return node.op_type, tuple(each.SerializeToString() for each in node.attribute), tuple(map(bool, node.output))


def _sizing_values(node: NodeProto, typed: Typed) -> Array | None:
    """An input's values, if they may decide a shape. Runtimes take Range's limits as vectors of one element too."""
    value = typed.value
    sizes = typed.element in (TensorProto.INT32, TensorProto.INT64) or node.op_type in SIZED_BY_FLOATS
    if not (sizes and is_known(value) and prod(value.shape) <= SHAPE_ELEMENTS):
        return None
    return value.value({}).reshape(() if node.op_type == "Range" and prod(value.shape) == 1 else value.shape)


def _infer(
    schema: onnx.defs.OpSchema,
    node: NodeProto,
    inputs: Sequence[Typed | None],
    sizes: Sequence[Array | None],
    opset: int,
) -> list[TensorType | None]:
    types, data = {}, {}
    for name, typed, values in zip(node.input, inputs, sizes, strict=True):
        if typed:
            types[name] = (type_of(typed) if values is None else TensorType(typed.element, values.shape)).proto
        if values is not None:
            data[name] = numpy_helper.from_array(values)
    try:
        outputs = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=[helper.make_opsetid("", opset)]
        )
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        RuntimeError,
        ValueError,
        IndexError,
    ) as error:
        raise BadInput(str(error).splitlines()[0].rpartition("Error] ")[2]) from None
    found = [
        _settled(outputs.get(name, TypeProto()).tensor_type) if name else TensorType(0, ()) for name in node.output
    ]
    if node.op_type.endswith("Pool") and inputs[0] and (attributes := attributes_of(node)).get("ceil_mode"):
        return [
            (each and each.shape and _without_empty_windows(each, inputs[0].value.shape, attributes)) or each
            for each in found
        ]
    return found


def _settled(tensor: TypeProto.Tensor) -> TensorType | None:
    if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        return None
    return tensor_type(tensor.elem_type, [dim.dim_value for dim in tensor.shape.dim])


def _without_empty_windows(pooled: TensorType, shape: Sequence[int], attributes: Mapping[str, Any]) -> TensorType:
    """A pool has no window that starts in the padding after its input. Inference knows that only from operator set 22,
    but runtimes have always done so."""
    rank = len(shape) - 2
    strides, pads = attributes.get("strides") or [1] * rank, attributes.get("pads") or [0] * rank
    along = zip(pooled.shape[2:], shape[2:], strides, pads, strict=False)
    sides = (count - ((count - 1) * stride >= side + pad) for count, side, stride, pad in along)
    return TensorType(pooled.element, (*pooled.shape[:2], *sides))
