"""ONNX's element types, and how the chip holds each.

A type that the chip lacks is held in a wider format, and each result is rounded or wrapped to what the type can hold.
"""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import scalar
from meshloom.ir.function import Const, Expr
from meshloom.ir.ops import Kind, for_kind, signed_range
from meshloom.ir.precision import Precision


class IntegerType(NamedTuple):
    bits: int
    signed: bool
    held_as: Precision

    @property
    def limits(self) -> tuple[int, int]:
        return signed_range(self.bits) if self.signed else (0, 2**self.bits - 1)


_INTEGERS = {
    "BOOL": IntegerType(1, False, Precision.Int32),
    "INT2": IntegerType(2, True, Precision.Int4),
    "UINT2": IntegerType(2, False, Precision.Int4),
    "INT4": IntegerType(4, True, Precision.Int4),
    "UINT4": IntegerType(4, False, Precision.Int8),
    "INT8": IntegerType(8, True, Precision.Int8),
    "UINT8": IntegerType(8, False, Precision.Int16),
    "INT16": IntegerType(16, True, Precision.Int16),
    "UINT16": IntegerType(16, False, Precision.Int32),
    "INT32": IntegerType(32, True, Precision.Int32),
    "UINT32": IntegerType(32, False, Precision.Int64),
    # Models count tokens and indexes in 64 bits, which few chips have. A value that does not fit stops a simulation.
    "INT64": IntegerType(64, True, Precision.Int32),
    "UINT64": IntegerType(64, False, Precision.Int32),
}
INTEGERS = {number: _INTEGERS[name] for name, number in TensorProto.DataType.items() if name in _INTEGERS}
FLOAT_ELEMENTS: dict[int, Precision] = {
    TensorProto.FLOAT: Precision.Fp32,
    TensorProto.DOUBLE: Precision.Fp32,
    TensorProto.FLOAT16: Precision.Fp16,
    TensorProto.BFLOAT16: Precision.Bf16,
}
"""The float types that a whole model can be in."""
SMALL_FLOATS = (
    TensorProto.FLOAT8E4M3FN,
    TensorProto.FLOAT8E4M3FNUZ,
    TensorProto.FLOAT8E5M2,
    TensorProto.FLOAT8E5M2FNUZ,
    TensorProto.FLOAT4E2M1,
)


def name_of(element: int) -> str:
    return TensorProto.DataType.Name(element).lower() if element in TensorProto.DataType.values() else str(element)


def dtype_of(element: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(element))


def bits_of(element: int) -> int:
    """In a file, where types under a byte are packed."""
    if element == TensorProto.FLOAT4E2M1:
        return 4
    if element in INTEGERS and element != TensorProto.BOOL:
        return INTEGERS[element].bits
    return 8 * dtype_of(element).itemsize


def precision_of(element: int) -> Precision:
    """Fp32 stands for the float format of the run."""
    if element in INTEGERS:
        return INTEGERS[element].held_as
    if element in FLOAT_ELEMENTS or element in SMALL_FLOATS:
        return Precision.Fp32
    raise BadInput(f"tensors of type {name_of(element)} are not supported")


def is_narrow(element: int) -> bool:
    """Whether arithmetic in the chip's own formats can give a value that the type does not hold."""
    wide = (TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64, TensorProto.UINT64)
    return element not in wide


def narrowed(element: int, value: Expr, saturate: bool = True) -> Expr:
    """An integer wrapped, or a float rounded, to the type. Only floats of 8 bits or fewer can `saturate`."""
    if element in INTEGERS:
        bits, signed, _ = INTEGERS[element]
        if bits == 64:
            return value
        low = scalar("and", value, 2**bits - 1)
        return scalar("sub", scalar("xor", low, 2 ** (bits - 1)), 2 ** (bits - 1)) if signed else low
    if element in SMALL_FLOATS:
        return _small_float(element, value, saturate)
    return value if FLOAT_ELEMENTS[element] is Precision.Fp32 else scalar(f"round_{FLOAT_ELEMENTS[element]}", value)


def decoded(kind: Kind, code: Expr, scale: Expr, zero: Expr) -> Expr:
    """The float that a quantised code of that kind stands for."""
    code = code if zero == Const(0) else scalar(for_kind("sub", kind), code, zero)
    return scalar("fmul", scalar("itof", code) if kind == "int" else code, scale)


def clamped(value: Expr, low: float, high: float) -> Expr:
    return scalar("fmin", scalar("fmax", value, float(low)), float(high))


def _small_float(element: int, value: Expr, saturate: bool) -> Expr:
    """The logarithm may miss the exponent only next to a power of two, where either spacing rounds alike."""
    info = ml_dtypes.finfo(dtype_of(element))  # type: ignore[no-untyped-call]
    most = float(info.max)
    exponent = scalar("ffloor", scalar("fmul", scalar("log", scalar("fabs", value)), math.log2(math.e)))
    spacing = scalar("fpow", 2.0, scalar("fsub", clamped(exponent, info.minexp, info.maxexp), float(info.nmant)))
    near = scalar("fmul", scalar("frint", scalar("fdiv", value, spacing)), spacing)
    if element == TensorProto.FLOAT4E2M1:
        return scalar("fselect", scalar("fne", value, value), 0.0, clamped(near, -most, most))
    if saturate:
        return clamped(near, -most, most)
    beyond = scalar("fmul", near, math.inf if element == TensorProto.FLOAT8E5M2 else math.nan)
    return scalar("fselect", scalar("flt", most, scalar("fabs", near)), beyond, near)
