"""What a stage does for each operation, on 64-bit integers and fp32. Tests hold it to `ir.ops.OPS`."""

import math
from enum import IntEnum

import numpy as np

TOO_WIDE, ZERO_DIVISOR, NO_VALUE, OUTSIDE_ARRAY = 1, 2, 3, 4
_WRAPPED = 1e18
"""A result that differs from its floating-point estimate by more than this has wrapped."""
_LEAST = -(2**63)


class CellOp(IntEnum):
    """Those up to POPCOUNT take and give integers, and those from FEQ to FTOI take floats and give integers."""

    (ADD, SUB, MUL, MAC, AND, OR, XOR, MIN, MAX, SHL, SHR, WADD, WSUB, WMUL, WSHL, USHR) = range(16)
    (EQ, NE, LT, LE, DIV, REM, FLOORDIV, MOD, POW, POPCOUNT) = range(16, 26)
    (FEQ, FNE, FLT, FLE, FTOI) = range(26, 31)
    (FADD, FSUB, FMUL, FMAC, FDIV, FNEG, FABS, FMIN, FMAX) = range(31, 40)
    (SQRT, EXP, LOG, TANH, ERF, SIN, COS, FPOW, FFLOOR, ITOF, SELECT) = range(40, 51)
    (PYMIN, PYMAX, FREM, EXPM1, LOG1P, ERFC, FRINT, ROUND_FP32, ROUND_FP16, ROUND_BF16) = range(51, 61)


def _wrapped(a: int, b: int, c: int) -> int:
    """a * b + c, modulo 2^64."""
    return np.int64(np.uint64(a) * np.uint64(b) + np.uint64(c))  # type: ignore[return-value]


def _exact(a: int, b: int, c: int) -> tuple[int, int]:
    result = _wrapped(a, b, c)
    return result, TOO_WIDE if abs(float(a) * float(b) + float(c) - float(result)) > _WRAPPED else 0


def _power(base: int, exponent: int, factor: int) -> tuple[int, int]:
    if exponent < 0:
        return 0, NO_VALUE
    if -1 <= base <= 1 and exponent > 2:
        exponent = 2 - exponent % 2
    fault = 0
    while exponent > 0 and factor != 0 and fault == 0:
        factor, fault = _exact(factor, base, 0)
        exponent -= 1
    return factor, fault


def _divided(op: int, a: int, b: int) -> tuple[int, int]:
    remainder = op == CellOp.REM or op == CellOp.MOD
    if b == 0:
        return 0, ZERO_DIVISOR
    if b == -1:
        return (0, 0) if remainder else _exact(a, -1, 0)
    quotient, left = a // b, a % b
    if left != 0 and (a < 0) != (b < 0) and (op == CellOp.DIV or op == CellOp.REM):
        quotient, left = quotient + 1, left - b
    return left if remainder else quotient, 0


def integer(op: int, a: int, b: int, c: int) -> tuple[int, int]:
    """The result, and the fault or 0."""
    if op == CellOp.ADD:
        return _exact(a, 1, b)
    if op == CellOp.SUB:
        return _exact(b, -1, a)
    if op == CellOp.MUL or op == CellOp.MAC:
        return _exact(a, b, c if op == CellOp.MAC else 0)
    if op == CellOp.SHL or op == CellOp.POW:
        return _power(2 if op == CellOp.SHL else a, b, a if op == CellOp.SHL else 1)
    if op == CellOp.SHR:
        return a >> min(max(b, 0), 63), NO_VALUE if b < 0 else 0
    if CellOp.DIV <= op <= CellOp.MOD:
        return _divided(op, a, b)
    return _total(op, a, b), 0


def _total(op: int, a: int, b: int) -> int:
    """The operations that always have a value."""
    if op == CellOp.LT or op == CellOp.LE:
        return int(a < b or (op == CellOp.LE and a == b))
    if op == CellOp.EQ or op == CellOp.NE:
        return int((a == b) == (op == CellOp.EQ))
    if op == CellOp.MIN or op == CellOp.MAX:
        return min(a, b) if op == CellOp.MIN else max(a, b)
    if op == CellOp.AND or op == CellOp.OR:
        return a & b if op == CellOp.AND else a | b
    if op == CellOp.XOR:
        return a ^ b
    if op == CellOp.WADD or op == CellOp.WSUB:
        return _wrapped(b, 1 if op == CellOp.WADD else -1, a)
    if op == CellOp.WMUL or op == CellOp.WSHL:
        return _wrapped(a, b if op == CellOp.WMUL else 1 << (b & 63), 0)
    if op == CellOp.USHR:
        return np.int64(np.uint64(a) >> np.uint64(b & 63))  # type: ignore[return-value]
    ones = 0
    for bit in range(64):
        ones += a >> bit & 1
    return ones


def from_floats(op: int, a: float, b: float) -> tuple[int, int]:
    if op == CellOp.FTOI:
        if _LEAST <= a < -float(_LEAST):
            return int(a), 0
        return 0, TOO_WIDE if math.isfinite(a) else NO_VALUE
    if op == CellOp.FEQ or op == CellOp.FNE:
        return int((a == b) == (op == CellOp.FEQ)), 0
    return int(a < b or (op == CellOp.FLE and a == b)), 0


def real(op: int, a: float, b: float, c: float) -> float:
    """In double precision, which the register then rounds. For the four basic operations that is fp32's own result."""
    if op == CellOp.FMAC:
        return np.float32(a * b) + c  # type: ignore[return-value]
    if op == CellOp.FADD or op == CellOp.FSUB:
        return a + b if op == CellOp.FADD else a - b
    if op == CellOp.FMUL or op == CellOp.FDIV:
        return a * b if op == CellOp.FMUL else a / b
    if op == CellOp.FMIN or op == CellOp.FMAX:
        return b if (b < a if op == CellOp.FMIN else b > a) or b != b else a
    if op == CellOp.PYMIN or op == CellOp.PYMAX:
        return b if (b < a if op == CellOp.PYMIN else b > a) else a
    if op == CellOp.FNEG or op == CellOp.FABS:
        return -a if op == CellOp.FNEG else abs(a)
    if op == CellOp.FPOW or op == CellOp.FREM:
        return math.pow(a, b) if op == CellOp.FPOW else float(np.fmod(a, b))
    return _narrowed(op, a) if op >= CellOp.ROUND_FP32 else _function(op, a)


def _function(op: int, a: float) -> float:
    if op == CellOp.SQRT or op == CellOp.LOG:
        return math.sqrt(a) if op == CellOp.SQRT else math.log(a)
    if op == CellOp.EXP or op == CellOp.TANH:
        return math.exp(a) if op == CellOp.EXP else math.tanh(a)
    if op == CellOp.SIN or op == CellOp.COS:
        return math.sin(a) if op == CellOp.SIN else math.cos(a)
    if op == CellOp.EXPM1 or op == CellOp.LOG1P:
        return math.expm1(a) if op == CellOp.EXPM1 else math.log1p(a)
    if op == CellOp.ERF or op == CellOp.ERFC:
        return math.erf(a) if op == CellOp.ERF else math.erfc(a)
    return float(np.floor(a) if op == CellOp.FFLOOR else np.rint(a))


def _narrowed(op: int, a: float) -> float:
    """Adding a large enough power of two pushes out the bits that the format lacks."""
    if op == CellOp.ROUND_FP32 or not 0 < abs(a) < math.inf:
        return a
    half = op == CellOp.ROUND_FP16
    exponent = max(np.floor(math.log2(abs(a))), -14.0 if half else -126.0)
    large = math.pow(2.0, exponent + (42 if half else 45))
    size = abs(a) + large - large
    return math.copysign(math.inf if half and size > 65504 else size, a)
