"""What an element's units compute. Tests hold it to `ir.ops.OPS`, with which it shares no code."""

import math
import operator
from collections.abc import Callable
from ctypes import c_float, c_int64, c_uint64
from typing import Any

import numpy as np


def _bound(index: int, size: int) -> int:
    if not 0 <= index < size:
        raise IndexError
    return index


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _count(count: int) -> int:
    """Past 65, only the parity of a count can matter to a word, and the exact result would be slow to make."""
    if count < 0:
        raise ValueError
    return count if count < 66 else 66 + count % 2


def _ieee(function: Callable[..., Any]) -> Callable[..., float]:
    """The simulator runs with NumPy's floating-point warnings off."""
    return lambda *words: float(function(*words))


def _bfloat(a: float) -> float:
    import ml_dtypes

    return float(np.float32(a).astype(ml_dtypes.bfloat16))


INTEGER_UNITS: dict[str, Callable[..., Any]] = {
    "bound": _bound,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mac": lambda a, b, c: a * b + c,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": min,
    "max": max,
    "shl": lambda a, count: a << _count(count),
    "shr": operator.rshift,
    "wadd": lambda a, b: c_int64(a + b).value,
    "wsub": lambda a, b: c_int64(a - b).value,
    "wmul": lambda a, b: c_int64(a * b).value,
    "wshl": lambda a, count: c_int64(a << (count & 63)).value,
    "ushr": lambda a, count: c_int64(c_uint64(a).value >> (count & 63)).value,
    **dict.fromkeys(("eq", "feq"), lambda a, b: 1 if a == b else 0),
    **dict.fromkeys(("ne", "fne"), lambda a, b: 1 if a != b else 0),
    **dict.fromkeys(("lt", "flt"), lambda a, b: 1 if a < b else 0),
    **dict.fromkeys(("le", "fle"), lambda a, b: 1 if a <= b else 0),
    "div": _quotient,
    "rem": lambda a, b: a - b * _quotient(a, b),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": lambda a, count: a ** _count(count),
    "popcount": lambda a: c_uint64(a).value.bit_count(),
    "ftoi": int,
}
"""Each gives an integer, which may not fit a word, or raises where it has no value."""

FLOAT_UNITS: dict[str, Callable[..., Any]] = {
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fmac": lambda a, b, c: c_float(a * b).value + c,
    "fdiv": lambda a, b: a / b if b else float(np.divide(a, b)),
    "fneg": operator.neg,
    "fabs": abs,
    "fmin": lambda a, b: b if math.isnan(b) else min(a, b),
    "fmax": lambda a, b: b if math.isnan(b) else max(a, b),
    "pymin": min,
    "pymax": max,
    **{op: _ieee(getattr(np, op)) for op in ("sqrt", "exp", "log", "expm1", "log1p", "tanh", "sin", "cos")},
    "erf": math.erf,
    "erfc": math.erfc,
    "frem": _ieee(np.fmod),
    "fpow": _ieee(np.power),
    "frint": _ieee(np.rint),
    "ffloor": _ieee(np.floor),
    "round_fp32": float,
    "round_fp16": _ieee(np.float16),
    "round_bf16": _bfloat,
    "itof": lambda a: float(np.int64(a).astype(np.float32)),  # by way of a double it would round twice
}
"""Each gives a double, which the word then rounds."""
