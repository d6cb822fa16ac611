"""What a unit does to a whole block, in the block's own type.

As in hardware, integers wrap and floats follow IEEE: a caller that must not wrap checks its own ranges.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from meshloom.ir.formats import Array
from meshloom.ir.precision import Precision
from meshloom.sim.formats import rounded


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda a: np.fromiter(map(function, np.ravel(a).tolist()), np.result_type(a)).reshape(np.shape(a))


def _truth(compare: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    return lambda a, b: compare(a, b).astype(np.int64)


def _pattern(a: Array) -> Array:
    return np.asarray(a, np.int64).astype(np.uint64)


_SHARED: dict[tuple[str, ...], Callable[..., Any]] = {
    ("add", "wadd", "fadd"): np.add,
    ("sub", "wsub", "fsub"): np.subtract,
    ("mul", "wmul", "fmul"): np.multiply,
    ("mac", "fmac"): lambda a, b, c: a * b + c,
    ("min", "fmin"): np.minimum,
    ("max", "fmax"): np.maximum,
    ("eq", "feq"): _truth(np.equal),
    ("ne", "fne"): _truth(np.not_equal),
    ("lt", "flt"): _truth(np.less),
    ("le", "fle"): _truth(np.less_equal),
    ("select", "fselect"): np.where,
    ("pow", "fpow"): np.power,
}

MEANINGS: dict[str, Callable[..., Any]] = {
    **{op: meaning for ops, meaning in _SHARED.items() for op in ops},
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "wshl": lambda a, n: np.left_shift(a, n % 64),
    "ushr": lambda a, n: (_pattern(a) >> _pattern(n % 64)).astype(np.int64),
    "div": _divide,
    "rem": np.fmod,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "popcount": lambda a: np.bitwise_count(_pattern(a)).astype(np.int64),
    "fdiv": np.divide,
    "fneg": np.negative,
    "fabs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": _each(math.erf),
    "sin": np.sin,
    "cos": np.cos,
    "pymin": lambda a, b: np.where(b < a, b, a),
    "pymax": lambda a, b: np.where(b > a, b, a),
    "frem": np.fmod,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "erfc": _each(math.erfc),
    "round_fp32": lambda a: rounded(a, Precision.Fp32),
    "round_fp16": lambda a: rounded(a, Precision.Fp16),
    "round_bf16": lambda a: rounded(a, Precision.Bf16),
    "frint": np.rint,
    "ffloor": np.floor,
    "itof": lambda a: np.asarray(a, np.float32),
    "ftoi": lambda a: np.asarray(a).astype(np.int64),
}
