"""Element-wise operators, in the operations of the table."""

import math
from functools import reduce

import numpy as np
from onnx import TensorProto

from meshloom.frontend.graph_builder import GraphBuilder, Host, Value, derived
from meshloom.frontend.onnx.call import NodeCall, Operator, unsupported
from meshloom.frontend.onnx.file import FLOATS

ARITHMETIC = {"Add": "add", "Sum": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Min": "min", "Max": "max"}
ARITHMETIC |= {"And": "and", "Or": "or", "Xor": "xor"}
COMPARISONS = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "lt", "GreaterOrEqual": "le"}
FUNCTIONS = {"Sqrt": "sqrt", "Exp": "exp", "Log": "log", "Tanh": "tanh", "Erf": "erf", "Sin": "sin", "Cos": "cos"}
FUNCTIONS |= {"Floor": "ffloor"}
MAX_MULTIPLIED_POWER = 4


def typed(builder: GraphBuilder, op: str, value: Value) -> str:
    """The table's name for an operation on values like this one."""
    return f"f{op}" if builder.kind(value) == "float" else op


def number(builder: GraphBuilder, literal: float, like: Value) -> int | float:
    return float(literal) if builder.kind(like) == "float" else int(literal)


def _arithmetic(builder: GraphBuilder, call: NodeCall) -> Value:
    op = typed(builder, ARITHMETIC[call.op], call.inputs[0])
    return reduce(lambda a, b: builder.apply(op, a, b), call.inputs)


def _comparison(builder: GraphBuilder, call: NodeCall) -> Value:
    operands = call.inputs[:: -1 if call.op.startswith("Greater") else 1]
    return builder.apply(typed(builder, COMPARISONS[call.op], operands[0]), *operands)


def _function(builder: GraphBuilder, call: NodeCall) -> Value:
    return builder.apply(FUNCTIONS[call.op], call.inputs[0])


def _negative(builder: GraphBuilder, x: Value) -> Value:
    return builder.apply("fneg", x) if builder.kind(x) == "float" else builder.apply("sub", 0, x)


def _absolute(builder: GraphBuilder, call: NodeCall) -> Value:
    (x,) = call.inputs
    return builder.apply("fabs", x) if builder.kind(x) == "float" else builder.apply("max", x, _negative(builder, x))


def _sign(builder: GraphBuilder, call: NodeCall) -> Value:
    (x,) = call.inputs
    less, zero = typed(builder, "lt", x), number(builder, 0, x)
    sign = builder.apply("sub", builder.apply(less, zero, x), builder.apply(less, x, zero))
    return builder.apply("itof", sign) if builder.kind(x) == "float" else sign


def _mean(builder: GraphBuilder, call: NodeCall) -> Value:
    return builder.apply("fmul", reduce(lambda a, b: builder.apply("fadd", a, b), call.inputs), 1 / len(call.inputs))


def _modulo(builder: GraphBuilder, call: NodeCall) -> Value:
    if builder.kind(call.inputs[0]) == "float":
        raise unsupported("a remainder of floats")
    return builder.apply("rem" if call.attributes.get("fmod") else "mod", *call.inputs)


def _triangle(builder: GraphBuilder, call: NodeCall) -> Value:
    x, diagonal = call.inputs[0], int(call.scalar(1, "k"))
    keep = np.triu if call.attributes.get("upper", 1) else np.tril
    mask = derived(lambda: keep(np.ones(x.shape[-2:], bool), diagonal), x.shape[-2:], kind="int")
    return builder.apply(typed(builder, "select", x), mask, x, number(builder, 0, x))


def _power(builder: GraphBuilder, call: NodeCall) -> Value:
    """A small whole power is a chain of products, which is exact for a negative base and needs no function unit."""
    base, exponent = call.inputs
    if isinstance(exponent, Host) and exponent.known and math.prod(exponent.shape) == 1 and base.shape == call.shape:
        power = exponent.value({}).item()
        if power in range(1, MAX_MULTIPLIED_POWER + 1):
            return reduce(lambda a, b: builder.apply(typed(builder, "mul", base), a, b), [base] * int(power))
    if builder.kind(base) != builder.kind(exponent):
        if builder.kind(base) == "int":
            raise unsupported("a float power of an integer")
        exponent = builder.apply("itof", exponent)
    return builder.apply(typed(builder, "pow", base), base, exponent)


def _sigmoid(builder: GraphBuilder, call: NodeCall) -> Value:
    """Through tanh, which cannot overflow as exp can."""
    return builder.apply("fmac", builder.apply("tanh", builder.apply("fmul", call.inputs[0], 0.5)), 0.5, 0.5)


def _gelu(builder: GraphBuilder, call: NodeCall) -> Value:
    (x,) = call.inputs
    if call.attributes.get("approximate") == b"tanh":
        scale = math.sqrt(2 / math.pi)
        slope = builder.apply("fmac", builder.apply("fmul", x, x), 0.044715 * scale, scale)
        curve = builder.apply("tanh", builder.apply("fmul", x, slope))
    else:
        curve = builder.apply("erf", builder.apply("fmul", x, math.sqrt(0.5)))
    return builder.apply("fmul", x, builder.apply("fmac", curve, 0.5, 0.5))


def _softplus(builder: GraphBuilder, call: NodeCall) -> Value:
    (x,) = call.inputs
    tail = builder.apply("exp", builder.apply("fneg", builder.apply("fabs", x)))
    return builder.apply("fadd", builder.apply("fmax", x, 0.0), builder.apply("log", builder.apply("fadd", tail, 1.0)))


def _relu(builder: GraphBuilder, call: NodeCall) -> Value:
    (x,) = call.inputs
    return builder.apply(typed(builder, "max", x), x, number(builder, 0, x))


def _leaky_relu(builder: GraphBuilder, call: NodeCall) -> Value:
    x = call.inputs[0]
    slope = call.optional(1) or call.attributes.get("alpha", 0.01)
    return builder.apply("fmac", builder.apply("fmin", x, 0.0), slope, builder.apply("fmax", x, 0.0))


def _hard_sigmoid(builder: GraphBuilder, call: NodeCall) -> Value:
    line = builder.apply("fmac", call.inputs[0], call.attributes.get("alpha", 0.2), call.attributes.get("beta", 0.5))
    return builder.apply("fmax", builder.apply("fmin", line, 1.0), 0.0)


def _clip(builder: GraphBuilder, call: NodeCall) -> Value:
    x = call.inputs[0]
    for index, name, op in ((1, "min", "max"), (2, "max", "min")):
        limit = call.optional(index) or call.attributes.get(name)
        if limit is not None and limit not in (math.inf, -math.inf):
            x = builder.apply(typed(builder, op, x), x, limit)
    return x


def _cast(builder: GraphBuilder, call: NodeCall) -> Value:
    """A network runs in one float format and holds its integers as int32, so a cast between widths is nothing."""
    x, to = call.inputs[0], call.attributes["to"]
    if to == TensorProto.BOOL:
        return builder.apply(typed(builder, "ne", x), x, number(builder, 0, x))
    if to not in (*FLOATS, TensorProto.INT32, TensorProto.INT64):
        raise unsupported(f"a cast to {TensorProto.DataType.Name(to).lower()}")
    if (to in FLOATS) == (builder.kind(x) == "float"):
        return x
    return builder.apply("itof" if to in FLOATS else "ftoi", x)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    **dict.fromkeys(COMPARISONS, _comparison),
    **dict.fromkeys(FUNCTIONS, _function),
    "Abs": _absolute,
    "Cast": _cast,
    "Ceil": lambda builder, call: _negative(builder, builder.apply("ffloor", _negative(builder, call.inputs[0]))),
    "Clip": _clip,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "IsNaN": lambda builder, call: builder.apply("fne", call.inputs[0], call.inputs[0]),
    "LeakyRelu": _leaky_relu,
    "Mean": _mean,
    "Mod": _modulo,
    "Neg": lambda builder, call: _negative(builder, call.inputs[0]),
    "Not": lambda builder, call: builder.apply("eq", call.inputs[0], 0),
    "Pow": _power,
    "PRelu": _leaky_relu,
    "Reciprocal": lambda builder, call: builder.apply("fdiv", 1.0, call.inputs[0]),
    "Relu": _relu,
    "Sigmoid": _sigmoid,
    "Sign": _sign,
    "Softplus": _softplus,
    "Trilu": _triangle,
    "Where": lambda builder, call: builder.apply(typed(builder, "select", call.inputs[1]), *call.inputs),
}
