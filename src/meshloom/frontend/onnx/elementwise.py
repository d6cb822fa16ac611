"""Element-wise operators, in the operations of the table."""

import math
from functools import reduce

import numpy as np
from onnx import TensorProto

from meshloom.frontend.onnx.call import Call, Operator, unsupported
from meshloom.frontend.onnx.file import FLOATS
from meshloom.frontend.onnx.fusion import Fuser, Value
from meshloom.frontend.onnx.host import Host, derived

ARITHMETIC = {"Add": "add", "Sum": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Min": "min", "Max": "max"}
ARITHMETIC |= {"And": "and", "Or": "or", "Xor": "xor"}
COMPARISONS = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "lt", "GreaterOrEqual": "le"}
FUNCTIONS = {"Sqrt": "sqrt", "Exp": "exp", "Log": "log", "Tanh": "tanh", "Erf": "erf", "Sin": "sin", "Cos": "cos"}
FUNCTIONS |= {"Floor": "ffloor"}
MAX_MULTIPLIED_POWER = 4


def typed(fuser: Fuser, op: str, value: Value) -> str:
    """The table's name for an operation on values like this one."""
    return f"f{op}" if fuser.kind(value) == "float" else op


def number(fuser: Fuser, literal: float, like: Value) -> int | float:
    return float(literal) if fuser.kind(like) == "float" else int(literal)


def _arithmetic(fuser: Fuser, call: Call) -> Value:
    op = typed(fuser, ARITHMETIC[call.op], call.inputs[0])
    return reduce(lambda a, b: fuser.apply(op, a, b), call.inputs)


def _comparison(fuser: Fuser, call: Call) -> Value:
    operands = call.inputs[:: -1 if call.op.startswith("Greater") else 1]
    return fuser.apply(typed(fuser, COMPARISONS[call.op], operands[0]), *operands)


def _function(fuser: Fuser, call: Call) -> Value:
    return fuser.apply(FUNCTIONS[call.op], call.inputs[0])


def _negative(fuser: Fuser, x: Value) -> Value:
    return fuser.apply("fneg", x) if fuser.kind(x) == "float" else fuser.apply("sub", 0, x)


def _absolute(fuser: Fuser, call: Call) -> Value:
    (x,) = call.inputs
    return fuser.apply("fabs", x) if fuser.kind(x) == "float" else fuser.apply("max", x, _negative(fuser, x))


def _sign(fuser: Fuser, call: Call) -> Value:
    (x,) = call.inputs
    less, zero = typed(fuser, "lt", x), number(fuser, 0, x)
    sign = fuser.apply("sub", fuser.apply(less, zero, x), fuser.apply(less, x, zero))
    return fuser.apply("itof", sign) if fuser.kind(x) == "float" else sign


def _mean(fuser: Fuser, call: Call) -> Value:
    return fuser.apply("fmul", reduce(lambda a, b: fuser.apply("fadd", a, b), call.inputs), 1 / len(call.inputs))


def _modulo(fuser: Fuser, call: Call) -> Value:
    if fuser.kind(call.inputs[0]) == "float":
        raise unsupported("a remainder of floats")
    return fuser.apply("rem" if call.attributes.get("fmod") else "mod", *call.inputs)


def _triangle(fuser: Fuser, call: Call) -> Value:
    x, diagonal = call.inputs[0], int(call.scalar(1, "k"))
    keep = np.triu if call.attributes.get("upper", 1) else np.tril
    mask = derived(lambda: keep(np.ones(x.shape[-2:], bool), diagonal), x.shape[-2:], kind="int")
    return fuser.apply(typed(fuser, "select", x), mask, x, number(fuser, 0, x))


def _power(fuser: Fuser, call: Call) -> Value:
    """A small whole power is a chain of products, which is exact for a negative base and needs no function unit."""
    base, exponent = call.inputs
    if isinstance(exponent, Host) and exponent.known and math.prod(exponent.shape) == 1 and base.shape == call.shape:
        power = exponent.value({}).item()
        if power in range(1, MAX_MULTIPLIED_POWER + 1):
            return reduce(lambda a, b: fuser.apply(typed(fuser, "mul", base), a, b), [base] * int(power))
    if fuser.kind(base) != fuser.kind(exponent):
        if fuser.kind(base) == "int":
            raise unsupported("a float power of an integer")
        exponent = fuser.apply("itof", exponent)
    return fuser.apply(typed(fuser, "pow", base), base, exponent)


def _sigmoid(fuser: Fuser, call: Call) -> Value:
    """Through tanh, which cannot overflow as exp can."""
    return fuser.apply("fmac", fuser.apply("tanh", fuser.apply("fmul", call.inputs[0], 0.5)), 0.5, 0.5)


def _gelu(fuser: Fuser, call: Call) -> Value:
    (x,) = call.inputs
    if call.attributes.get("approximate") == b"tanh":
        scale = math.sqrt(2 / math.pi)
        slope = fuser.apply("fmac", fuser.apply("fmul", x, x), 0.044715 * scale, scale)
        curve = fuser.apply("tanh", fuser.apply("fmul", x, slope))
    else:
        curve = fuser.apply("erf", fuser.apply("fmul", x, math.sqrt(0.5)))
    return fuser.apply("fmul", x, fuser.apply("fmac", curve, 0.5, 0.5))


def _softplus(fuser: Fuser, call: Call) -> Value:
    (x,) = call.inputs
    tail = fuser.apply("exp", fuser.apply("fneg", fuser.apply("fabs", x)))
    return fuser.apply("fadd", fuser.apply("fmax", x, 0.0), fuser.apply("log", fuser.apply("fadd", tail, 1.0)))


def _relu(fuser: Fuser, call: Call) -> Value:
    (x,) = call.inputs
    return fuser.apply(typed(fuser, "max", x), x, number(fuser, 0, x))


def _leaky_relu(fuser: Fuser, call: Call) -> Value:
    x = call.inputs[0]
    slope = call.optional(1) or call.attributes.get("alpha", 0.01)
    return fuser.apply("fmac", fuser.apply("fmin", x, 0.0), slope, fuser.apply("fmax", x, 0.0))


def _hard_sigmoid(fuser: Fuser, call: Call) -> Value:
    line = fuser.apply("fmac", call.inputs[0], call.attributes.get("alpha", 0.2), call.attributes.get("beta", 0.5))
    return fuser.apply("fmax", fuser.apply("fmin", line, 1.0), 0.0)


def _clip(fuser: Fuser, call: Call) -> Value:
    x = call.inputs[0]
    for index, name, op in ((1, "min", "max"), (2, "max", "min")):
        limit = call.optional(index) or call.attributes.get(name)
        if limit is not None and limit not in (math.inf, -math.inf):
            x = fuser.apply(typed(fuser, op, x), x, limit)
    return x


def _cast(fuser: Fuser, call: Call) -> Value:
    """A network runs in one float format and holds its integers as int32, so a cast between widths is nothing."""
    x, to = call.inputs[0], call.attributes["to"]
    if to == TensorProto.BOOL:
        return fuser.apply(typed(fuser, "ne", x), x, number(fuser, 0, x))
    if to not in (*FLOATS, TensorProto.INT32, TensorProto.INT64):
        raise unsupported(f"a cast to {TensorProto.DataType.Name(to).lower()}")
    if (to in FLOATS) == (fuser.kind(x) == "float"):
        return x
    return fuser.apply("itof" if to in FLOATS else "ftoi", x)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    **dict.fromkeys(COMPARISONS, _comparison),
    **dict.fromkeys(FUNCTIONS, _function),
    "Abs": _absolute,
    "Cast": _cast,
    "Ceil": lambda fuser, call: _negative(fuser, fuser.apply("ffloor", _negative(fuser, call.inputs[0]))),
    "Clip": _clip,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "IsNaN": lambda fuser, call: fuser.apply("fne", call.inputs[0], call.inputs[0]),
    "LeakyRelu": _leaky_relu,
    "Mean": _mean,
    "Mod": _modulo,
    "Neg": lambda fuser, call: _negative(fuser, call.inputs[0]),
    "Not": lambda fuser, call: fuser.apply("eq", call.inputs[0], 0),
    "Pow": _power,
    "PRelu": _leaky_relu,
    "Reciprocal": lambda fuser, call: fuser.apply("fdiv", 1.0, call.inputs[0]),
    "Relu": _relu,
    "Sigmoid": _sigmoid,
    "Sign": _sign,
    "Softplus": _softplus,
    "Trilu": _triangle,
    "Where": lambda fuser, call: fuser.apply(typed(fuser, "select", call.inputs[1]), *call.inputs),
}
