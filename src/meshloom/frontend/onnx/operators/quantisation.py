"""Quantised tensors: integer codes with a scale and a zero point. Products take the codes themselves.

The chips have no unsigned formats, so an unsigned code is held less half its range, and its zero point with it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue, Host, constant, derived, scalar
from meshloom.frontend.onnx.call import NodeCall, Operator, Quantised, Typed, known_number
from meshloom.frontend.onnx.elements import INTEGERS, clamped, decoded, narrowed, precision_of
from meshloom.frontend.onnx.operators.movement import repeated, slice_of
from meshloom.ir.function import Const, Expr
from meshloom.ir.layout import Layout
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div

SHIFTED: dict[int, Precision] = {TensorProto.UINT8: Precision.Int8, TensorProto.UINT4: Precision.Int4}
DECODED = (
    "Quantised operands are stored as codes and scales, but a product runs in floats unless both of its operands are "
    "bytes with one scale to a sum. The chip decodes them first."
)


def _shift(element: int) -> int:
    return 1 << (SHIFTED[element].bits - 1) if element in SHIFTED else 0


def signed(builder: GraphBuilder, call: NodeCall, typed: Typed) -> GraphValue:
    """Codes as they are stored for a product."""
    codes, shift = typed.value, _shift(typed.element)
    if not shift:
        return codes
    precision = SHIFTED[typed.element]
    if isinstance(codes, Host):
        return derived(lambda each: each.astype(np.int16) - shift, codes.shape, codes, precision=precision)
    if codes.tensor in call.model.signed:
        return replace(codes, tensor=call.model.signed[codes.tensor])
    return builder.map(lambda code: scalar("sub", code, shift), codes, precision=precision)


def zero_point(builder: GraphBuilder, call: NodeCall, index: int, element: int) -> GraphValue:
    """For the codes that `signed` gives. It is 0 if it is left out."""
    given = call.typed[index] if index < len(call.typed) else None
    zero = np.zeros((), int if element in INTEGERS else np.float32)
    value = signed(builder, call, given or Typed(constant(zero), element))
    number = known_number(value)
    return value if number is None else constant(np.array(number, zero.dtype))


def shaped(builder: GraphBuilder, value: GraphValue, shape: Sequence[int]) -> GraphValue:
    """A scale or a zero point, to be broadcast. One for the whole tensor has no axes."""
    shape = () if prod(value.shape) == 1 else shape
    if prod(value.shape) != prod(shape):
        raise BadInput(f"a scale or zero point of shape {list(value.shape)} does not fit {list(shape)}")
    if isinstance(value, Host):
        return derived(lambda each: each, shape, value, precision=value.precision)
    return builder.reshape(value, shape)


def _spread(builder: GraphBuilder, call: NodeCall, value: GraphValue) -> GraphValue:
    """Over the whole tensor, along an axis, or in blocks along it."""
    shape, block = call.inputs[0].shape, call.attributes.get("block_size", 0)
    if prod(value.shape) == 1:
        return shaped(builder, value, ())
    axis = call.axis(1)
    if not block:
        return shaped(builder, value, [size if each == axis else 1 for each, size in enumerate(shape)])
    blocks = (*shape[:axis], ceil_div(shape[axis], block), *shape[axis + 1 :])
    if value.shape != blocks:
        raise BadInput(f"its scales and zero points must have the shape {list(blocks)}")
    view = repeated(builder.view(value), (*shape[:axis], blocks[axis] * block, *shape[axis + 1 :]), each=True)
    return slice_of(builder, view, axis, range(shape[axis]))


def _parameters(builder: GraphBuilder, call: NodeCall, element: int) -> tuple[GraphValue, GraphValue]:
    return _spread(builder, call, call.inputs[1]), _spread(builder, call, zero_point(builder, call, 2, element))


def _quantise(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    x, element = call.inputs[0], call.element
    shift = _shift(element)

    def code(value: Expr, scale: Expr, zero: Expr) -> Expr:
        value = value if builder.kind(x) == "float" else scalar("itof", value)
        value = value if scale == Const(1.0) else scalar("fdiv", value, scale)
        if element not in INTEGERS:
            return narrowed(element, scalar("fadd", value, zero), bool(call.attributes.get("saturate", 1)))
        value = scalar("frint", value)
        if zero != Const(0):
            value = scalar("fadd", value, float(zero.value) if isinstance(zero, Const) else scalar("itof", zero))
        return scalar("ftoi", clamped(value, *(limit - shift for limit in INTEGERS[element].limits)))

    precision = SHIFTED.get(element) or precision_of(element)
    codes = builder.map(code, x, *_parameters(builder, call, element), precision=precision)
    if not shift:
        return codes
    unsigned = builder.map(lambda each: scalar("add", each, shift), codes, precision=precision_of(element))
    if replace(unsigned, tensor=codes.tensor) == codes:
        call.model.signed[unsigned.tensor] = codes.tensor
    return unsigned


def quantised_input(builder: GraphBuilder, call: NodeCall) -> Quantised:
    """What a DequantizeLinear reads."""
    typed = call.required(0)
    return Quantised(signed(builder, call, typed), *_parameters(builder, call, typed.element))


def dequantised(builder: GraphBuilder, quantised: Quantised) -> Layout:
    return builder.map(partial(decoded, builder.kind(quantised.codes)), *quantised)


def total(builder: GraphBuilder, codes: GraphValue, axes: Sequence[int]) -> GraphValue:
    """Along axes, which stay with a size of 1. A weight's is worked out ahead of the run."""
    if weight := builder.weight(codes):
        shape = [1 if axis in axes else size for axis, size in enumerate(codes.shape)]
        return derived(lambda each: each.astype(np.int64).sum(tuple(axes)), shape, weight, precision=Precision.Int32)
    return builder.reduce("add", codes, axes)


def centred(
    builder: GraphBuilder,
    sums: GraphValue,
    terms: int,
    zeros: Sequence[GraphValue],
    totals: Sequence[Callable[[], GraphValue]],
) -> GraphValue:
    """The sums of (a - its zero) * (b - its zero), from those of a * b and the `totals` of a and of b."""
    zero_a, zero_b = zeros

    def less(each: Expr, a: Expr, b: Expr) -> Expr:
        return scalar("sub", each, scalar("mul", a, b))

    if known_number(zero_a) != 0:
        zero, ahead = builder.weight(zero_a), builder.weight(of_b := totals[1]())
        if zero and ahead:
            shape = np.broadcast_shapes(zero.shape, ahead.shape)
            sums = builder.apply("sub", sums, derived(np.multiply, shape, ahead, zero, precision=Precision.Int32))
        else:
            sums = builder.map(less, sums, zero_a, of_b)
    if known_number(zero_b) != 0:
        sums = builder.map(less, sums, zero_b, builder.map(less, totals[0](), zero_a, terms))
    return sums


def rescaled(builder: GraphBuilder, sums: GraphValue, first: GraphValue, second: GraphValue) -> GraphValue:
    """Sums of products of codes, times both operands' scales."""
    a, b = builder.weight(first), builder.weight(second)
    if a and b:
        scale: GraphValue = derived(np.multiply, np.broadcast_shapes(a.shape, b.shape), a, b)
    else:
        scale = builder.apply("fmul", first, second)
    return builder.map(lambda each, by: scalar("fmul", scalar("itof", each), by), sums, scale)


def byte_operands(builder: GraphBuilder, call: NodeCall, constant_along: Sequence[Sequence[int]]) -> list[Quantised]:
    """A product's two operands, if both are bytes whose scales do not change along those axes. Otherwise none."""
    operands = [call.required(index).quantised for index in range(2)]
    usable = [
        each
        for each, axes in zip(operands, constant_along, strict=True)
        if each
        and builder.precision(each.codes) is Precision.Int8
        and all(not part.shape or part.shape[axis] == 1 for part in each[1:] for axis in axes)
    ]
    if any(operands) and len(usable) < 2:
        call.model.notes[DECODED] = None
    return usable if len(usable) == 2 else []


OPERATORS: dict[str, Operator] = {
    "DequantizeLinear": lambda builder, call: dequantised(builder, quantised_input(builder, call)),
    "QuantizeLinear": _quantise,
}
