"""Runs a function's instructions as machine code, in one of several arithmetics."""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshloom import native


class Mode(IntEnum):
    """Floats are doubles; or rounded to the nearest fp32, and to an array's format when stored; or rounded after a
    random nudge; or rounded to the nearest beside a double, to find where the two part."""

    EXACT, NEAREST, DISTURBED, TRACED = range(4)


class Code(IntEnum):
    """In order: control and memory; integers; floats to integers; floats that are exact, and floats that round."""

    (STOP, JUMP, UNLESS, ENTER, NEXT, AGAIN, INDEX, MOVE, LOAD, STORE, FMOVE, FLOAD, FSTORE) = range(13)
    (ADD, SUB, MUL, AND, OR, XOR, MIN, MAX, EQ, NE, LT, LE, SHL, SHR, WADD, WSUB, WMUL, WSHL, USHR) = range(13, 32)
    (DIV, REM, FLOORDIV, MOD, POW, POPCOUNT, FEQ, FNE, FLT, FLE, FTOI) = range(32, 43)
    (FADD, FSUB, FMUL, FDIV, FNEG, FABS, FMIN, FMAX, PYMIN, PYMAX, FREM, FFLOOR, FRINT, ITOF) = range(43, 57)
    (ROUND_FP32, ROUND_FP16, ROUND_BF16, SQRT, EXP, EXPM1, FPOW, LOG, LOG1P, TANH, ERF, ERFC, SIN, COS) = range(57, 71)


WORDS = 5
"""An instruction is its code, its result's register, and three operands. A jump's target stands as its result."""
LOSES, OVERFLOWS, UNDERFLOWS, TURNS = range(4)
"""What an instruction is blamed for. A culprit is four times its place in the code, plus this."""
_UNIT = 2.0**-24


class State(NamedTuple):
    """A register or an array's element is an entry of `ints`, or of the next three. `shadows` has a sum's mass, which
    is the sizes of its terms together, or in a traced run the double. `scratch` and `bits` are one word."""

    code: NDArray[np.int64]
    ints: NDArray[np.int64]
    reals: NDArray[np.float64]
    shadows: NDArray[np.float64]
    culprits: NDArray[np.int32]
    written: NDArray[np.uint8]
    turned: NDArray[np.int64]
    scratch: NDArray[np.float64]
    bits: NDArray[np.int64]


class Roundings(NamedTuple):
    """`bits` are those of the narrowest format. The errors are `Arithmetic`'s, and `sum_error` is for each term."""

    mode: int
    seed: int
    bits: int
    function_error: float
    product_error: float
    sum_error: float


@native.kernel
def run_reference(state: State, how: Roundings, steps: int) -> int:
    """The steps that are left, or a negative number after a fault."""
    code, ints, reals, shadows = state.code, state.ints, state.reals, state.shadows
    pc = 0
    while steps >= 0:
        op, to, a, b, c = code[pc], code[pc + 1], code[pc + 2], code[pc + 3], code[pc + 4]
        pc += WORDS
        if op >= Code.FADD:
            x, y = float(ints[a]) if op == Code.ITOF else reals[a], reals[b]
            if how.mode == Mode.DISTURBED:
                _disturb(state, how, op, to, a, b, c)
            elif how.mode == Mode.TRACED:
                _trace(state, op, to, a, b, 4 * pc)
            else:
                value = _real(state, op, x, y)
                reals[to] = value if how.mode == Mode.EXACT else np.float32(value)
        elif op == Code.INDEX:
            if not 0 <= ints[b] < c:
                return -1
            ints[to] = ints[a] * c + ints[b]
        elif Code.FMOVE <= op <= Code.FSTORE:
            source = a if op != Code.FLOAD else ints[a] + b
            to = to if op != Code.FSTORE else ints[to] + b
            value = reals[source]
            if how.mode >= Mode.DISTURBED:
                shadows[to], state.culprits[to] = shadows[source], state.culprits[source]
            if op == Code.FSTORE:
                state.written[2 * to] = 1
                if c < 24 and (how.mode == Mode.NEAREST or how.mode == Mode.TRACED):
                    value = _narrowed(state, value, c, 0.0)
            reals[to] = value
        elif op == Code.NEXT:
            ints[a] += c
            ints[b] -= 1
            pc = to if ints[b] > 0 else pc
        elif op >= Code.FEQ:
            if op == Code.FTOI and not abs(reals[a]) < 2.0**63:
                return -1
            whole = _whole(op, reals[a], reals[b])
            if how.mode == Mode.DISTURBED and how.bits < 24:
                whole = _whole(op, _dithered(state, how, reals[a], how.bits), _dithered(state, how, reals[b], how.bits))
            elif how.mode == Mode.TRACED and whole != _whole(op, shadows[a], shadows[b]):
                state.turned[0] = state.turned[0] or state.culprits[a] or state.culprits[b] or 4 * pc + TURNS
            ints[to] = whole
        elif op >= Code.ADD:
            whole, fits = _integer(op, ints[a], ints[b])
            if not fits:
                return -1
            ints[to] = whole
        elif op == Code.MOVE or op == Code.LOAD:
            ints[to] = ints[a if op == Code.MOVE else ints[a] + b]
        elif op == Code.STORE:
            if not -c - 1 <= ints[a] <= c:
                return -1
            ints[ints[to] + b], state.written[2 * (ints[to] + b) + 1] = ints[a], 1
        elif op == Code.ENTER:  # `b` goes from the stop to the trip count
            if abs(float(ints[a]) - float(ints[b])) > 2.0**62:
                return -1
            ints[b] = max(0, -((ints[a] - ints[b]) // c))
            steps -= ints[b]
            pc = pc if ints[b] else to
        elif op == Code.STOP:
            return -1 if a else steps
        elif op != Code.UNLESS or ints[a] == 0:
            steps -= op == Code.AGAIN
            pc = to
    return -1


def _wrapping(op: int, a: int, b: int) -> int:
    x, y = np.uint64(a), np.uint64(b)
    return np.int64(x + y if op == Code.WADD else x - y if op == Code.WSUB else x * y)  # type: ignore[return-value]


def _product(a: int, b: int) -> tuple[int, bool]:
    return _wrapping(Code.WMUL, a, b), abs(float(a) * float(b)) < 9e18


def _integer(op: int, a: int, b: int) -> tuple[int, bool]:
    """The result, and whether it has one that fits 64 bits."""
    if op == Code.ADD or op == Code.SUB:
        total = _wrapping(Code.WADD if op == Code.ADD else Code.WSUB, a, b)
        return total, (a ^ total) & (b ^ total if op == Code.ADD else a ^ b) >= 0
    if op == Code.MUL:
        return _product(a, b)
    if op <= Code.XOR:
        return a & b if op == Code.AND else a | b if op == Code.OR else a ^ b, True
    if op <= Code.MAX:
        return min(a, b) if op == Code.MIN else max(a, b), True
    if op <= Code.LE:
        return int(a == b if op == Code.EQ else a != b if op == Code.NE else a < b if op == Code.LT else a <= b), True
    if op == Code.SHL:
        return _product(a, 1 << b) if 0 <= b < 63 else (0, False)
    if op == Code.SHR:
        return a >> min(max(b, 0), 63), b >= 0
    if op <= Code.WSHL:
        return _wrapping(op, a, b if op != Code.WSHL else 1 << (b & 63)), True
    if op == Code.USHR:
        return np.int64(np.uint64(a) >> np.uint64(b & 63)), True  # type: ignore[return-value]
    if op <= Code.MOD:
        if b == 0 or a == -(2**63):
            return 0, False
        back = int(op <= Code.REM and a % b != 0 and (a < 0) != (b < 0))
        return a // b + back if op == Code.DIV or op == Code.FLOORDIV else a % b - back * b, True
    result, fits = int(op == Code.POW), op != Code.POW or 0 <= b < 64
    for place in range(64):
        if op == Code.POPCOUNT:
            result += a >> place & 1
        elif fits and place < b:
            result, fits = _product(result, a)
    return result, fits


def _whole(op: int, x: float, y: float) -> int:
    if op == Code.FTOI:
        return int(x) if abs(x) < 2.0**63 else 0
    return int(x < y if op == Code.FLT else x <= y if op == Code.FLE else (x == y) == (op == Code.FEQ))


def _real(state: State, op: int, x: float, y: float) -> float:
    if op <= Code.FDIV:
        return x + y if op == Code.FADD else x * y if op == Code.FMUL else x - y if op == Code.FSUB else x / y
    if op == Code.ROUND_FP32:
        return np.float64(np.float32(x))
    if op <= Code.FABS:
        return -x if op == Code.FNEG else abs(x)
    if op <= Code.PYMAX:
        beats = y < x if op == Code.FMIN or op == Code.PYMIN else y > x
        return y if beats or (op <= Code.FMAX and math.isnan(y)) else x
    if op <= Code.ITOF:
        return (
            np.fmod(x, y)
            if op == Code.FREM
            else np.floor(x)
            if op == Code.FFLOOR
            else np.rint(x)
            if op == Code.FRINT
            else x
        )
    if op <= Code.ROUND_BF16:
        return _narrowed(state, x, 11 if op == Code.ROUND_FP16 else 8, 0.0)
    return _function(op, x, y)


def _function(op: int, x: float, y: float) -> float:
    if op <= Code.EXPM1:
        return math.sqrt(x) if op == Code.SQRT else math.exp(x) if op == Code.EXP else math.expm1(x)
    if op <= Code.LOG1P:
        return math.pow(x, y) if op == Code.FPOW else math.log(x) if op == Code.LOG else math.log1p(x)
    if op <= Code.ERFC:
        return math.tanh(x) if op == Code.TANH else math.erf(x) if op == Code.ERF else math.erfc(x)
    return math.sin(x) if op == Code.SIN else math.cos(x)


def _place(state: State, value: float, bits: int) -> float:
    """The gap between the numbers of `bits` bits round a value. Those of 11 are fp16's, and those of 4 fp8's."""
    state.scratch[0] = value
    state.bits[0] = max((state.bits[0] >> 52 & 0x7FF) + 1 - bits, 0) << 52
    return max(float(state.scratch[0]), 2.0**-24 if bits == 11 else 2.0**-9 if bits == 4 else 2.0**-149)


def _narrowed(state: State, value: float, bits: int, dither: float) -> float:
    place = _place(state, value, bits)
    result = float(np.rint(value / place + dither)) * place
    return result * math.inf if abs(result) > (65504 if bits == 11 else 3.4028235e38) else result


def _noise(state: State, how: Roundings, value: float) -> float:
    """From -1 to 1, and the same for equal values, which a chip also rounds alike."""
    state.scratch[0] = value
    mixed = np.uint64(state.bits[0]) ^ np.uint64(how.seed) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0x94D049BB133111EB)
    return float(np.int64(mixed)) * 2.0**-63


def _dithered(state: State, how: Roundings, value: float, bits: int) -> float:
    if not math.isfinite(value) or _narrowed(state, value, bits, 0.0) == value:
        return value
    return _narrowed(state, value, bits, _noise(state, how, value))


def _disturb(state: State, how: Roundings, op: int, to: int, a: int, b: int, running: int) -> None:
    """A narrow format rounds a value where it is used, unless that is as the `running` total of a sum: 1 for `a`, 2
    for `b`. The chip may add in any order, so a sum may round as its mass does."""
    x, y = float(state.ints[a]) if op == Code.ITOF else state.reals[a], state.reals[b]
    if how.bits < 24:
        x = x if running == 1 else _dithered(state, how, x, how.bits)
        y = y if running == 2 else _dithered(state, how, y, how.bits)
    value, mass = _real(state, op, x, y), 0.0
    if math.isfinite(value) and op <= Code.FSUB:
        mass = max(max(state.shadows[a], abs(x)) + abs(y), max(state.shadows[b], abs(y)) + abs(x))
        place, drift = _place(state, mass, 24), _UNIT * (0.25 if how.bits < 24 else 0.0625) * value
        if np.rint(value / place) * place != value or how.sum_error:
            reach = place + (how.sum_error * abs(value) + how.product_error * min(abs(x), abs(y))) * (running > 0)
            value += reach * _noise(state, how, value) + (drift if how.seed & 1 else -drift)
    elif math.isfinite(value) and how.function_error and (op >= Code.SQRT or op == Code.FDIV):
        value += how.function_error * (abs(value) + (op >= Code.LOG)) * _noise(state, how, value)
    state.reals[to], state.shadows[to] = _dithered(state, how, value, 24), mass


def _trace(state: State, op: int, to: int, a: int, b: int, here: int) -> None:
    """A value that is over 1% from its double inherits its culprit from an operand, or else is its own."""
    reals, shadows, whole = state.reals, state.shadows, float(state.ints[a] if op == Code.ITOF else 0)
    value = np.float64(np.float32(_real(state, op, whole if op == Code.ITOF else reals[a], reals[b])))
    double = _real(state, op, whole if op == Code.ITOF else shadows[a], shadows[b])
    culprit = 0
    agrees = value == double or abs(value - double) <= 0.01 * abs(double) or (value != value and double != double)
    if not agrees:
        what = OVERFLOWS if math.isinf(value) else UNDERFLOWS if 0 < abs(double) < 1e-38 else LOSES
        what = TURNS if op == Code.FFLOOR or op == Code.FRINT else what
        culprit = (0 if op == Code.ITOF else state.culprits[a] or state.culprits[b]) or here + what
    reals[to], shadows[to], state.culprits[to] = value, double, culprit
