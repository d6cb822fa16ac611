"""Functions of one float. Each is written so that it neither overflows nor cancels where its value does not."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from meshloom.frontend.graph_builder import scalar
from meshloom.frontend.onnx.elements import clamped
from meshloom.ir.function import Const, Expr

Attributes = Mapping[str, Any]
ActivationFormula = Callable[[Attributes, Expr], Expr]


def _of_table(op: str) -> ActivationFormula:
    return lambda _, x: scalar(op, x)


def _one_plus_exp(x: Expr, factor: float) -> Expr:
    return scalar("fadd", scalar("exp", scalar("fmul", x, factor)), 1.0)


def _gelu(attributes: Attributes, x: Expr) -> Expr:
    if attributes.get("approximate") == b"tanh":
        scale = math.sqrt(2 / math.pi)
        slope = scalar("fmac", scalar("fmul", x, x), 0.044715 * scale, scale)
        curve = scalar("tanh", scalar("fmul", x, slope))
    else:
        curve = scalar("erf", scalar("fmul", x, math.sqrt(0.5)))
    return scalar("fmul", x, scalar("fmac", curve, 0.5, 0.5))


def _softplus(_: Attributes, x: Expr) -> Expr:
    tail = scalar("exp", scalar("fneg", scalar("fabs", x)))
    return scalar("fadd", scalar("fmax", x, 0.0), scalar("log1p", tail))


def _exponential(x: Expr, alpha: float, width: float = 1.0) -> Expr:
    """x above zero, and alpha * (exp(x / width) - 1) below."""
    below = scalar("fmin", x, 0.0)
    below = below if width == 1 else scalar("fdiv", below, width)
    return scalar("fmac", scalar("expm1", below), alpha, scalar("fmax", x, 0.0))


def _selu(attributes: Attributes, x: Expr) -> Expr:
    curve = _exponential(x, attributes.get("alpha", 1.67326319217681884765625))
    return scalar("fmul", curve, attributes.get("gamma", 1.05070102214813232421875))


def _hard_sigmoid(attributes: Attributes, x: Expr) -> Expr:
    return clamped(scalar("fmac", x, attributes.get("alpha", 0.2), attributes.get("beta", 0.5)), 0, 1)


def leaky_relu(x: Expr, slope: Expr | float) -> Expr:
    return scalar("fmac", scalar("fmin", x, 0.0), slope, scalar("fmax", x, 0.0))


def _cosh(_: Attributes, x: Expr) -> Expr:
    power = scalar("exp", scalar("fabs", x))
    return scalar("fmac", power, 0.5, scalar("fdiv", 0.5, power))


def _asinh(_: Attributes, x: Expr) -> Expr:
    """log1p(a + a / (1/a + sqrt(1 + 1/a²))) for a = |x|, which is a itself where 1/a² would overflow."""
    size = scalar("fabs", x)
    inverse = scalar("fdiv", 1.0, size)
    below = scalar("fadd", inverse, scalar("sqrt", scalar("fmac", inverse, inverse, 1.0)))
    result = scalar("log1p", scalar("fadd", size, scalar("fdiv", size, below)))
    return scalar("fselect", scalar("flt", x, 0.0), scalar("fneg", result), result)


def _acosh(_: Attributes, x: Expr) -> Expr:
    above = scalar("fsub", x, 1.0)
    return scalar("log1p", scalar("fmac", scalar("sqrt", above), scalar("sqrt", scalar("fadd", x, 1.0)), above))


def _angle(rise: Expr, run: Expr) -> Expr:
    """Of a point whose `run` is not negative. Each step takes off the tangent of the error, which cubes it: a first
    guess within 0.08 is then exact in fp32."""
    angle = scalar("fmul", scalar("fdiv", rise, scalar("fadd", scalar("fabs", rise), run)), math.pi / 2)
    for _ in range(2):
        sine, cosine = scalar("sin", angle), scalar("cos", angle)
        across = scalar("fsub", scalar("fmul", sine, run), scalar("fmul", cosine, rise))
        angle = scalar("fsub", angle, scalar("fdiv", across, scalar("fmac", cosine, run, scalar("fmul", sine, rise))))
    return angle


def _roots(x: Expr) -> tuple[Expr, Expr]:
    return scalar("sqrt", scalar("fsub", 1.0, x)), scalar("sqrt", scalar("fadd", 1.0, x))


def _odd_part(op: str, x: Expr) -> Expr:
    return scalar("fmul", scalar("fsub", scalar(op, x), scalar(op, scalar("fneg", x))), 0.5)


ACTIVATIONS: dict[str, ActivationFormula] = {
    **{name: _of_table(name.lower()) for name in ("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Tanh", "Erf", "Sin", "Cos")},
    "Acos": lambda _, x: scalar("fmul", _angle(*_roots(x)), 2.0),
    "Acosh": _acosh,
    "Asin": lambda _, x: _angle(x, scalar("fmul", *_roots(x))),
    "Asinh": _asinh,
    "Atan": lambda _, x: _angle(clamped(x, -1e30, 1e30), Const(1.0)),
    "Atanh": lambda _, x: _odd_part("log1p", x),
    "Ceil": lambda _, x: scalar("fneg", scalar("ffloor", scalar("fneg", x))),
    "Celu": lambda given, x: _exponential(x, given.get("alpha", 1.0), given.get("alpha", 1.0)),
    "Cosh": _cosh,
    "Elu": lambda given, x: _exponential(x, given.get("alpha", 1.0)),
    "Floor": _of_table("ffloor"),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda given, x: leaky_relu(x, given.get("alpha", 0.01)),
    "Reciprocal": lambda _, x: scalar("fdiv", 1.0, x),
    "Round": _of_table("frint"),
    "Selu": _selu,
    "Sigmoid": lambda _, x: scalar("fdiv", 1.0, _one_plus_exp(x, -1.0)),
    "Sinh": lambda _, x: _odd_part("expm1", x),
    "Softplus": _softplus,
    "Swish": lambda given, x: scalar("fdiv", x, _one_plus_exp(x, -given.get("alpha", 1.0))),
    "Tan": lambda _, x: scalar("fdiv", scalar("sin", x), scalar("cos", x)),
}
