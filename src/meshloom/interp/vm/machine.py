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


class Opcode(IntEnum):
    """In order: control and memory; integers; floats to integers; floats that are exact, and floats that round."""

    (STOP, JUMP, UNLESS, ENTER, NEXT, AGAIN, INDEX, MOVE, LOAD, STORE, FMOVE, FLOAD, FSTORE) = range(13)
    (ADD, SUB, MUL, AND, OR, XOR, MIN, MAX, EQ, NE, LT, LE, SHL, SHR, WADD, WSUB, WMUL, WSHL, USHR) = range(13, 32)
    (DIV, REM, FLOORDIV, MOD, POW, POPCOUNT, FEQ, FNE, FLT, FLE, FTOI) = range(32, 43)
    (FADD, FSUB, FMUL, FDIV, FNEG, FABS, FMIN, FMAX, PYMIN, PYMAX, FREM, FFLOOR, FRINT, ITOF) = range(43, 57)
    (ROUND_FP32, ROUND_FP16, ROUND_BF16, SQRT, EXP, EXPM1, FPOW, LOG, LOG1P, TANH, ERF, ERFC, SIN, COS) = range(57, 71)


WORDS = 5
"""An instruction is its code, its result's register, and three operands. A jump's target stands as its result."""
BLAMES = "loses them", "overflows", "underflows", "flips"
LOSES, OVERFLOWS, UNDERFLOWS, FLIPS = range(len(BLAMES))
"""What an instruction is blamed for. A culprit is four times its place in the code, plus this."""
_UNIT = 2.0**-24


class VmState(NamedTuple):
    """A register or an array's element is an entry of `ints`, or of the next three. `shadows` has a sum's mass, which
    is the sizes of its terms together, or in a traced run the double. `scratch` and `bits` are one word."""

    code: NDArray[np.int64]
    ints: NDArray[np.int64]
    reals: NDArray[np.float64]
    shadows: NDArray[np.float64]
    culprits: NDArray[np.int32]
    written: NDArray[np.uint8]
    flipped: NDArray[np.int64]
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
def run_reference(state: VmState, how: Roundings, steps: int) -> int:
    """The steps that are left, or a negative number after a fault."""
    code, ints, reals, shadows = state.code, state.ints, state.reals, state.shadows
    pc = 0
    while steps >= 0:
        op, to, a, b, c = code[pc], code[pc + 1], code[pc + 2], code[pc + 3], code[pc + 4]
        pc += WORDS
        if op >= Opcode.FADD:
            x, y = float(ints[a]) if op == Opcode.ITOF else reals[a], reals[b]
            if how.mode == Mode.DISTURBED:
                _disturb(state, how, op, to, a, b, c)
            elif how.mode == Mode.TRACED:
                _trace(state, op, to, a, b, 4 * pc)
            else:
                value = _real(state, op, x, y)
                reals[to] = value if how.mode == Mode.EXACT else np.float32(value)
        elif op == Opcode.INDEX:
            if not 0 <= ints[b] < c:
                return -1
            ints[to] = ints[a] * c + ints[b]
        elif Opcode.FMOVE <= op <= Opcode.FSTORE:
            source = a if op != Opcode.FLOAD else ints[a] + b
            to = to if op != Opcode.FSTORE else ints[to] + b
            value = reals[source]
            if how.mode >= Mode.DISTURBED:
                shadows[to], state.culprits[to] = shadows[source], state.culprits[source]
            if op == Opcode.FSTORE:
                state.written[2 * to] = 1
                if c < 24 and (how.mode == Mode.NEAREST or how.mode == Mode.TRACED):
                    value = _narrowed(state, value, c, 0.0)
            reals[to] = value
        elif op == Opcode.NEXT:
            ints[a] += c
            ints[b] -= 1
            pc = to if ints[b] > 0 else pc
        elif op >= Opcode.FEQ:
            if op == Opcode.FTOI and not abs(reals[a]) < 2.0**63:
                return -1
            whole = _whole(op, reals[a], reals[b])
            if how.mode == Mode.DISTURBED and how.bits < 24:
                whole = _whole(op, _dithered(state, how, reals[a], how.bits), _dithered(state, how, reals[b], how.bits))
            elif how.mode == Mode.TRACED and whole != _whole(op, shadows[a], shadows[b]):
                state.flipped[0] = state.flipped[0] or state.culprits[a] or state.culprits[b] or 4 * pc + FLIPS
            ints[to] = whole
        elif op >= Opcode.ADD:
            whole, fits = _integer(op, ints[a], ints[b])
            if not fits:
                return -1
            ints[to] = whole
        elif op == Opcode.MOVE or op == Opcode.LOAD:
            ints[to] = ints[a if op == Opcode.MOVE else ints[a] + b]
        elif op == Opcode.STORE:
            if not -c - 1 <= ints[a] <= c:
                return -1
            ints[ints[to] + b], state.written[2 * (ints[to] + b) + 1] = ints[a], 1
        elif op == Opcode.ENTER:  # `b` goes from the stop to the trip count
            if abs(float(ints[a]) - float(ints[b])) > 2.0**62:
                return -1
            ints[b] = max(0, -((ints[a] - ints[b]) // c))
            steps -= ints[b]
            pc = pc if ints[b] else to
        elif op == Opcode.STOP:
            return -1 if a else steps
        elif op != Opcode.UNLESS or ints[a] == 0:
            steps -= op == Opcode.AGAIN
            pc = to
    return -1


def _wrapping(op: int, a: int, b: int) -> int:
    x, y = np.uint64(a), np.uint64(b)
    return np.int64(x + y if op == Opcode.WADD else x - y if op == Opcode.WSUB else x * y)  # type: ignore[return-value]


def _product(a: int, b: int) -> tuple[int, bool]:
    return _wrapping(Opcode.WMUL, a, b), abs(float(a) * float(b)) < 9e18


def _integer(op: int, a: int, b: int) -> tuple[int, bool]:
    """The result, and whether it has one that fits 64 bits."""
    if op == Opcode.ADD or op == Opcode.SUB:
        total = _wrapping(Opcode.WADD if op == Opcode.ADD else Opcode.WSUB, a, b)
        return total, (a ^ total) & (b ^ total if op == Opcode.ADD else a ^ b) >= 0
    if op == Opcode.MUL:
        return _product(a, b)
    if op <= Opcode.XOR:
        return a & b if op == Opcode.AND else a | b if op == Opcode.OR else a ^ b, True
    if op <= Opcode.MAX:
        return min(a, b) if op == Opcode.MIN else max(a, b), True
    if op <= Opcode.NE:
        return int((a == b) == (op == Opcode.EQ)), True
    if op <= Opcode.LE:
        return int(a < b if op == Opcode.LT else a <= b), True
    if op == Opcode.SHL:
        return _product(a, 1 << b) if 0 <= b < 63 else (0, False)
    if op == Opcode.SHR:
        return a >> min(max(b, 0), 63), b >= 0
    if op <= Opcode.WSHL:
        return _wrapping(op, a, b if op != Opcode.WSHL else 1 << (b & 63)), True
    if op == Opcode.USHR:
        return np.int64(np.uint64(a) >> np.uint64(b & 63)), True  # type: ignore[return-value]
    if op <= Opcode.MOD:
        if b == 0 or a == -(2**63):
            return 0, False
        back = int(op <= Opcode.REM and a % b != 0 and (a < 0) != (b < 0))
        return a // b + back if op == Opcode.DIV or op == Opcode.FLOORDIV else a % b - back * b, True
    result, fits = int(op == Opcode.POW), op != Opcode.POW or 0 <= b < 64
    for place in range(64):
        if op == Opcode.POPCOUNT:
            result += a >> place & 1
        elif fits and place < b:
            result, fits = _product(result, a)
    return result, fits


def _whole(op: int, x: float, y: float) -> int:
    if op == Opcode.FTOI:
        return int(x) if abs(x) < 2.0**63 else 0
    return int(x < y if op == Opcode.FLT else x <= y if op == Opcode.FLE else (x == y) == (op == Opcode.FEQ))


def _real(state: VmState, op: int, x: float, y: float) -> float:
    if op <= Opcode.FDIV:
        return x + y if op == Opcode.FADD else x * y if op == Opcode.FMUL else x - y if op == Opcode.FSUB else x / y
    if op == Opcode.ROUND_FP32:
        return np.float64(np.float32(x))
    if op <= Opcode.FABS:
        return -x if op == Opcode.FNEG else abs(x)
    if op <= Opcode.PYMAX:
        beats = y < x if op == Opcode.FMIN or op == Opcode.PYMIN else y > x
        return y if beats or (op <= Opcode.FMAX and math.isnan(y)) else x
    if op == Opcode.FREM:
        return float(np.fmod(x, y))
    if op <= Opcode.ITOF:
        return np.floor(x) if op == Opcode.FFLOOR else np.rint(x) if op == Opcode.FRINT else x
    if op <= Opcode.ROUND_BF16:
        return _narrowed(state, x, 11 if op == Opcode.ROUND_FP16 else 8, 0.0)
    return _function(op, x, y)


def _function(op: int, x: float, y: float) -> float:
    if op <= Opcode.EXPM1:
        return math.sqrt(x) if op == Opcode.SQRT else math.exp(x) if op == Opcode.EXP else math.expm1(x)
    if op <= Opcode.LOG1P:
        return math.pow(x, y) if op == Opcode.FPOW else math.log(x) if op == Opcode.LOG else math.log1p(x)
    if op <= Opcode.ERFC:
        return math.tanh(x) if op == Opcode.TANH else math.erf(x) if op == Opcode.ERF else math.erfc(x)
    return math.sin(x) if op == Opcode.SIN else math.cos(x)


def _place(state: VmState, value: float, bits: int) -> float:
    """The gap between the numbers of `bits` bits round a value. Those of 11 are fp16's, and those of 4 fp8's."""
    state.scratch[0] = value
    state.bits[0] = max((state.bits[0] >> 52 & 0x7FF) + 1 - bits, 0) << 52
    return max(float(state.scratch[0]), 2.0**-24 if bits == 11 else 2.0**-9 if bits == 4 else 2.0**-149)


def _narrowed(state: VmState, value: float, bits: int, dither: float) -> float:
    place = _place(state, value, bits)
    result = float(np.rint(value / place + dither)) * place
    return result * math.inf if abs(result) > (65504 if bits == 11 else 3.4028235e38) else result


def _noise(state: VmState, how: Roundings, value: float) -> float:
    """From -1 to 1, and the same for equal values, which a chip also rounds alike."""
    state.scratch[0] = value
    mixed = np.uint64(state.bits[0]) ^ np.uint64(how.seed) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0x94D049BB133111EB)
    return float(np.int64(mixed)) * 2.0**-63


def _dithered(state: VmState, how: Roundings, value: float, bits: int) -> float:
    if not math.isfinite(value) or _narrowed(state, value, bits, 0.0) == value:
        return value
    return _narrowed(state, value, bits, _noise(state, how, value))


def _disturb(state: VmState, how: Roundings, op: int, to: int, a: int, b: int, running: int) -> None:
    """A narrow format rounds a value where it is used, unless that is as the `running` total of a sum: 1 for `a`, 2
    for `b`. The chip may add in any order, so a sum may round as its mass does."""
    x, y = float(state.ints[a]) if op == Opcode.ITOF else state.reals[a], state.reals[b]
    if how.bits < 24:
        x = x if running == 1 else _dithered(state, how, x, how.bits)
        y = y if running == 2 else _dithered(state, how, y, how.bits)
    value, mass = _real(state, op, x, y), 0.0
    if math.isfinite(value) and op <= Opcode.FSUB:
        mass = max(max(state.shadows[a], abs(x)) + abs(y), max(state.shadows[b], abs(y)) + abs(x))
        place, drift = _place(state, mass, 24), _UNIT * (0.25 if how.bits < 24 else 0.0625) * value
        if np.rint(value / place) * place != value or how.sum_error:
            reach = place + (how.sum_error * abs(value) + how.product_error * min(abs(x), abs(y))) * (running > 0)
            value += reach * _noise(state, how, value) + (drift if how.seed & 1 else -drift)
    elif math.isfinite(value) and how.function_error and (op >= Opcode.SQRT or op == Opcode.FDIV):
        value += how.function_error * (abs(value) + (op >= Opcode.LOG)) * _noise(state, how, value)
    state.reals[to], state.shadows[to] = _dithered(state, how, value, 24), mass


def _trace(state: VmState, op: int, to: int, a: int, b: int, here: int) -> None:
    """A value that is over 1% from its double inherits its culprit from an operand, or else is its own."""
    reals, shadows, whole = state.reals, state.shadows, float(state.ints[a] if op == Opcode.ITOF else 0)
    value = np.float64(np.float32(_real(state, op, whole if op == Opcode.ITOF else reals[a], reals[b])))
    double = _real(state, op, whole if op == Opcode.ITOF else shadows[a], shadows[b])
    culprit = 0
    agrees = value == double or abs(value - double) <= 0.01 * abs(double) or (value != value and double != double)
    if not agrees:
        what = OVERFLOWS if math.isinf(value) else UNDERFLOWS if 0 < abs(double) < 1e-38 else LOSES
        what = FLIPS if op == Opcode.FFLOOR or op == Opcode.FRINT else what
        culprit = (0 if op == Opcode.ITOF else state.culprits[a] or state.culprits[b]) or here + what
    reals[to], shadows[to], state.culprits[to] = value, double, culprit
