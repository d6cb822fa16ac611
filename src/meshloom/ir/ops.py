"""The operation table: each cell operation's meaning, the capability it needs, and its algebra.

Integers are exact and truth values are the integers 0 and 1. A meaning that gives an integer raises
`ArithmeticError` or `ValueError` where it has no value. One that gives a float follows IEEE 754, and always has one.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshloom.ir.limits import MAX_INTEGER_BITS
from meshloom.ir.precision import Kind as Kind


@dataclass(frozen=True, slots=True)
class ScalarOp:
    """`takes` has a letter for each operand, i or f. A target lists `alu` among its one-cycle operations, or
    `func` among its function units; with neither, the operation is a select."""

    takes: str
    gives: Kind
    meaning: Callable[..., Any]
    alu: str | None = None
    func: str | None = None
    commutes: bool = False
    associates: bool = False

    @property
    def unit(self) -> str | None:
        """The hardware that it needs, of either kind."""
        return self.alu or self.func


def for_kind(op: str, kind: Kind) -> str:
    """An integer operation's name, or that of its twin on floats: "add" or "fadd"."""
    return f"f{op}" if kind == "float" else op


def signed_range(bits: int) -> tuple[int, int]:
    """The least integer of that width, and the greatest."""
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def wrap64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _divide(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError("negative exponent")
    if (abs(base).bit_length() - 1) * exponent > MAX_INTEGER_BITS:
        raise OverflowError("the power is too large")
    return int(base**exponent)


def _total(quick: Callable[..., float], name: str) -> Callable[..., float]:
    """Where Python's function raises, NumPy's of that name gives the infinity or the NaN."""

    def meaning(*args: float) -> float:
        try:
            return quick(*args)
        except (ArithmeticError, ValueError):
            import numpy as np

            with np.errstate(all="ignore"):
                return float(getattr(np, name)(*map(float, args)))

    return meaning


def _rounding(bits: int, exponents: int) -> Callable[[float], float]:
    """To the nearest float of `bits` significant bits that is below 2 ** `exponents`. A tie goes to the even one."""

    def meaning(value: float) -> float:
        if not math.isfinite(value):
            return value
        place = 2.0 ** (max(math.frexp(value)[1], 3 - exponents) - bits)
        size = round(abs(value) / place) * place
        return math.copysign(size if size < 2.0**exponents else math.inf, value)

    return meaning


def _int(meaning: Callable[..., Any], alu: str, algebra: bool = False, takes: str = "ii") -> ScalarOp:
    return ScalarOp(takes, "int", meaning, alu=alu, commutes=algebra, associates=algebra)


def _unit(takes: str, gives: Kind, meaning: Callable[..., Any], func: str, algebra: bool = False) -> ScalarOp:
    return ScalarOp(takes, gives, meaning, func=func, commutes=algebra, associates=algebra)


COMPARISONS = frozenset({"eq", "ne", "lt", "le", "feq", "fne", "flt", "fle"})

ORDER_DEPENDENT = frozenset({"fadd", "fmul"})
"""The operations that associate only up to rounding, which `--ordered-floats` keeps in order."""

IDENTITIES: dict[str, int | float] = {
    **dict.fromkeys(("add", "wadd", "or", "xor"), 0),
    **dict.fromkeys(("mul", "wmul"), 1),
    "and": -1,
    "min": 2**63 - 1,
    "max": -(2**63),
    "fadd": 0.0,
    "fmul": 1.0,
    **dict.fromkeys(("fmin", "pymin"), math.inf),
    **dict.fromkeys(("fmax", "pymax"), -math.inf),
}
"""For each operation that associates, the value that leaves any other unchanged."""

OPS: dict[str, ScalarOp] = {
    "add": _int(operator.add, "Add", algebra=True),
    "sub": _int(operator.sub, "Sub"),
    "mul": _int(operator.mul, "Mul", algebra=True),
    "mac": _int(lambda a, b, c: a * b + c, "Mul", takes="iii"),
    "and": _int(operator.and_, "And", algebra=True),
    "or": _int(operator.or_, "Or", algebra=True),
    "xor": _int(operator.xor, "Xor", algebra=True),
    "min": _int(min, "Min", algebra=True),
    "max": _int(max, "Max", algebra=True),
    # Exact shifts; a negative count has no value.
    "shl": _int(lambda a, n: a * _power(2, n), "Shl"),
    "shr": _int(operator.rshift, "Shr"),
    # On 64-bit patterns, read as signed. A shift count is taken modulo 64.
    "wadd": _int(lambda a, b: wrap64(a + b), "Add", algebra=True),
    "wsub": _int(lambda a, b: wrap64(a - b), "Sub"),
    "wmul": _int(lambda a, b: wrap64(a * b), "Mul", algebra=True),
    "wshl": _int(lambda a, n: wrap64(a << n % 64), "Shl"),
    "ushr": _int(lambda a, n: wrap64(a % 2**64 >> n % 64), "UShr"),
    "eq": ScalarOp("ii", "int", lambda a, b: int(a == b), alu="Cmp", commutes=True),
    "ne": ScalarOp("ii", "int", lambda a, b: int(a != b), alu="Cmp", commutes=True),
    "lt": _int(lambda a, b: int(a < b), "Cmp"),
    "le": _int(lambda a, b: int(a <= b), "Cmp"),
    "select": ScalarOp("iii", "int", lambda c, a, b: a if c else b),
    "fselect": ScalarOp("iff", "float", lambda c, a, b: a if c else b),
    # div and rem truncate; floordiv and mod floor.
    "div": _unit("ii", "int", _divide, "Div"),
    "rem": _unit("ii", "int", lambda a, b: a - b * _divide(a, b), "Rem"),
    "floordiv": _unit("ii", "int", operator.floordiv, "Div"),
    "mod": _unit("ii", "int", operator.mod, "Rem"),
    "pow": _unit("ii", "int", _power, "Pow"),
    "popcount": _unit("i", "int", lambda a: (a % 2**64).bit_count(), "Popcount"),
    # Float sums and products associate only up to rounding: a certificate lists each reordering.
    "fadd": _unit("ff", "float", operator.add, "FAdd", algebra=True),
    "fsub": _unit("ff", "float", operator.sub, "FAdd"),
    "fmul": _unit("ff", "float", operator.mul, "FMul", algebra=True),
    "fmac": _unit("fff", "float", lambda a, b, c: a * b + c, "FMul"),
    "fdiv": _unit("ff", "float", _total(operator.truediv, "divide"), "FDiv"),
    # Exact, with the sign of the dividend.
    "frem": _unit("ff", "float", _total(math.fmod, "fmod"), "FDiv"),
    "fneg": _unit("f", "float", operator.neg, "FAdd"),
    "fabs": _unit("f", "float", abs, "FAdd"),
    # Where either operand is a NaN, fmin and fmax give one, as NumPy does. pymin and pymax give the first operand, as
    # Python does, so they commute and associate only on other values.
    "fmin": _unit("ff", "float", lambda a, b: b if b < a or b != b else a, "FCmp", algebra=True),
    "fmax": _unit("ff", "float", lambda a, b: b if b > a or b != b else a, "FCmp", algebra=True),
    "pymin": _unit("ff", "float", min, "FCmp", algebra=True),
    "pymax": _unit("ff", "float", max, "FCmp", algebra=True),
    "feq": ScalarOp("ff", "int", lambda a, b: int(a == b), func="FCmp", commutes=True),
    "fne": ScalarOp("ff", "int", lambda a, b: int(a != b), func="FCmp", commutes=True),
    "flt": _unit("ff", "int", lambda a, b: int(a < b), "FCmp"),
    "fle": _unit("ff", "int", lambda a, b: int(a <= b), "FCmp"),
    "sqrt": _unit("f", "float", _total(math.sqrt, "sqrt"), "Sqrt"),
    "exp": _unit("f", "float", _total(math.exp, "exp"), "Exp"),
    "log": _unit("f", "float", _total(math.log, "log"), "Log"),
    "expm1": _unit("f", "float", _total(math.expm1, "expm1"), "Exp"),
    "log1p": _unit("f", "float", _total(math.log1p, "log1p"), "Log"),
    "tanh": _unit("f", "float", math.tanh, "Tanh"),
    "erf": _unit("f", "float", math.erf, "Erf"),
    "erfc": _unit("f", "float", math.erfc, "Erf"),
    "sin": _unit("f", "float", _total(math.sin, "sin"), "Trig"),
    "cos": _unit("f", "float", _total(math.cos, "cos"), "Trig"),
    "fpow": _unit("ff", "float", _total(math.pow, "power"), "Pow"),
    "ffloor": _unit("f", "float", lambda a: float(math.floor(a)) if math.isfinite(a) else a, "Convert"),
    "frint": _unit("f", "float", lambda a: math.copysign(round(a), a) if math.isfinite(a) else a, "Convert"),
    "round_fp32": _unit("f", "float", _rounding(24, 128), "Convert"),
    "round_fp16": _unit("f", "float", _rounding(11, 16), "Convert"),
    "round_bf16": _unit("f", "float", _rounding(8, 128), "Convert"),
    "itof": _unit("i", "float", float, "Convert"),
    "ftoi": _unit("f", "int", math.trunc, "Convert"),
}


def identity(op: str, bits: int) -> int | float:
    """As `IDENTITIES` has it, but among the integers of so many bits."""
    least, most = signed_range(bits)
    return {"min": most, "max": least}.get(op, IDENTITIES[op])
