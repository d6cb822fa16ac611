"""Quantised operators, by the integer products, QuantizeLinear and DequantizeLinear."""

import numpy as np
from onnx import TensorProto

from meshloom.frontend.onnx.call import Unsupported
from meshloom.frontend.onnx.definitions.fused import WINDOW
from meshloom.frontend.onnx.definitions.writer import FunctionWriter, OperatorDefinition
from meshloom.frontend.onnx.elements import INTEGERS
from meshloom.ir.rounding import ceil_div


def _float(f: FunctionWriter, x: str) -> str:
    return f.Cast(x, to=TensorProto.FLOAT)


def _codes(f: FunctionWriter, x: str, scale: str | float, zero: str, like: str) -> str:
    """With no zero point, they have the type of the input `like`."""
    return f.QuantizeLinear(x, scale, zero) if zero else f.QuantizeLinear(x, scale, output_dtype=f.element(like))


def _requantised(f: FunctionWriter, sums: str, scale: str, to: str, zero: str, like: str) -> str:
    """By one factor, as runtimes do, so that ties round as theirs."""
    return _codes(f, f.Mul(_float(f, sums), f.Div(scale, _float(f, to))), 1.0, zero, like)


def _in_layout(f: FunctionWriter, x: str) -> tuple[str, list[int] | None]:
    """An image with its channels first, and the order that puts a result back if they were last."""
    rank = len(f.shape(x))
    if not f.attribute("channels_last", 0):
        return x, None
    return f.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)]), [0, *range(2, rank), 1]


def _conv(f: FunctionWriter) -> str:
    x, x_scale, x_zero, filters, scales, zeros, scale, zero, bias = f.inputs(8, 9)
    (image, back), channel = _in_layout(f, x), [-1, *[1] * (len(f.shape(x)) - 2)]
    sums = f.ConvInteger(image, filters, x_zero, zeros, **f.attributes("group", *WINDOW))
    both = f.Mul(_float(f, x_scale), f.Reshape(_float(f, scales), channel))
    result = _requantised(f, f.plus(sums, bias and f.Reshape(bias, channel)), both, scale, zero, x)
    return f.Transpose(result, perm=back) if back else result


def _by_row(f: FunctionWriter, name: str) -> str:
    return f.Unsqueeze(name, [1]) if len(f.shape(name)) == 1 and f.shape(name) != (1,) else name


def _matmul(f: FunctionWriter) -> str:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = f.inputs(8, 8)
    if f.element(a) not in INTEGERS:
        raise Unsupported("an operand of 8-bit floats")
    both = f.Mul(_float(f, _by_row(f, a_scale)), _float(f, b_scale))
    return _requantised(f, f.MatMulInteger(a, b, a_zero, b_zero), both, scale, zero, a)


def _gemm(f: FunctionWriter) -> str:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = f.inputs(6, 9)
    left, right = (
        f.Transpose(x) if f.attribute(f"trans{letter}", 0) else x for letter, x in zip("AB", (a, b), strict=True)
    )
    sums = f.plus(f.MatMulInteger(left, right, a_zero, b_zero), bias)
    both = f.Mul(f.Mul(a_scale, f.attribute("alpha", 1.0)), b_scale)
    return _requantised(f, sums, both, scale, zero, a) if scale else f.Mul(_float(f, sums), both)


def _matmul_to_float(f: FunctionWriter) -> str:
    if f.op == "DynamicQuantizeMatMul":
        x, b, b_scale, b_zero, bias = f.inputs(3, 5)
        a, a_scale, a_zero = f.several("DynamicQuantizeLinear", 3, x)
    else:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = f.inputs(4, 7)
    return f.plus(f.Mul(_float(f, f.MatMulInteger(a, b, a_zero, b_zero)), f.Mul(a_scale, b_scale)), bias)


def _binary(f: FunctionWriter) -> str:
    *operands, scale, zero = f.inputs(2, 8)
    a, b = (f.DequantizeLinear(*each) for each in (operands[:3], operands[3:]))
    return _codes(f, f.node(f.op.removeprefix("QLinear"), a, b), scale, zero, operands[0])


def _unary(f: FunctionWriter) -> str:
    x, x_scale, x_zero, scale, zero = f.inputs(2, 5)
    (image, back), op = _in_layout(f, x), f.op.removeprefix("QLinear")
    attributes = f.attributes("alpha", "axis", "ceil_mode", "count_include_pad", *WINDOW)
    if f.attribute("opset", 13) < 13 and attributes.get("axis", -1) not in (-1, len(f.shape(x)) - 1):
        raise Unsupported("a softmax over several axes")
    result = _codes(f, f.node(op, f.DequantizeLinear(image, x_scale, x_zero), **attributes), scale, zero, x)
    return f.Transpose(result, perm=back) if back else result


def _concat(f: FunctionWriter) -> str:
    scale, zero, *rest = f.inputs(5)
    parts = [f.DequantizeLinear(*rest[first : first + 3]) for first in range(0, len(rest), 3)]
    return f.Concat(*(f.QuantizeLinear(part, scale, zero) for part in parts), axis=f.attribute("axis"))


def _unpacked(f: FunctionWriter, packed: str, bits: int, rows: int, count: int) -> str:
    """[rows, count] unsigned codes from bytes, each of which holds its first code in its lowest bits."""
    shifts, mask = np.arange(0, 8, bits, dtype=np.uint8), np.uint8(2**bits - 1)
    codes = f.BitwiseAnd(f.BitShift(f.Reshape(packed, [rows, -1, 1]), shifts, direction="RIGHT"), mask)
    codes = f.Slice(f.Reshape(codes, [rows, -1]), [0], [count], [1])
    return codes if bits == 8 else f.Cast(codes, to=TensorProto.UINT4)


def _blocks(
    f: FunctionWriter, packed: str, scales: str, zeros: str, shape: tuple[int, int], bits: int, block: int
) -> list[str]:
    """The codes, scales and zero points of a matrix whose rows are quantised in blocks. One zero point is a scalar."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"a width of {bits} bits")
    if zeros and f.element(zeros) != TensorProto.UINT8:
        raise Unsupported("a zero point that is a float")
    (rows, count), middle = shape, np.uint8(2 ** (bits - 1))
    blocks = ceil_div(count, block)
    if zeros:
        zeros = _unpacked(f, zeros, bits, rows, blocks)
    else:
        zeros = f.Identity(middle) if bits == 8 else f.Cast(middle, to=TensorProto.UINT4)
    return [_unpacked(f, packed, bits, rows, count), f.Reshape(scales, [rows, blocks]), zeros]


def _matmul_in_blocks(f: FunctionWriter) -> str:
    a, packed, scales, zeros, groups, bias = f.inputs(3, 6)
    f.refuse_inputs(g_idx=groups)
    f.refuse(weight_prepacked=0)
    f.ignore("accuracy_level")
    block = f.count("block_size")
    parts = _blocks(f, packed, scales, zeros, (f.count("N"), f.count("K")), f.attribute("bits", 4), block)
    weights = f.DequantizeLinear(*map(f.Transpose, parts), axis=0, block_size=block)
    return f.plus(f.MatMul(a, weights), bias)


def _gather_in_blocks(f: FunctionWriter) -> str:
    """Of rows that are quantised along their length, as an embedding table's are."""
    table, indexes, scales, zeros = f.inputs(3, 4)
    rows, width = f.shape(table, 2)
    if f.attribute("gather_axis", 0) not in (0, -2) or f.attribute("quantize_axis", 1) not in (1, -1):
        raise Unsupported("gathering along the quantised axis")
    bits, block = max(1, f.attribute("bits", 4)), max(1, f.attribute("block_size", 128))
    if f.element(table) == TensorProto.UINT8:
        table, scales, zeros = _blocks(f, table, scales, zeros, (rows, width * 8 // bits), bits, block)
    return f.Gather(f.DequantizeLinear(table, scales, zeros, axis=1, block_size=block), indexes)


def _as_standard(f: FunctionWriter) -> str:
    return f.node(f.op, *f.inputs(2, 3), **f.attributes("axis"))


STANDARD: dict[str, OperatorDefinition] = {"QLinearConv": _conv, "QLinearMatMul": _matmul}
DEFINITIONS: dict[str, OperatorDefinition] = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _as_standard),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), _binary),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _matmul_to_float),
    **{f"QLinear{op}": _unary for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")},
    "GatherBlockQuantized": _gather_in_blocks,
    "MatMulNBits": _matmul_in_blocks,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearConv": _conv,
}
