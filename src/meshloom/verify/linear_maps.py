"""Finds the linear map that some assignments apply to a scalar, and shows that all else is a term apart from it."""

from collections.abc import Callable
from itertools import count
from math import gcd
from typing import Any, NamedTuple

from meshloom.ir import walk
from meshloom.ir.function import Assign, Const, Expr, For, If, Load, Var
from meshloom.ir.ops import OPS, wrap64
from meshloom.ir.walk import Body
from meshloom.verify.findings import Refuted, Undecided, require

_FAULT = "the recurrence of a scan is not affine"
_MAX_STATEMENTS = 100_000

Interpretation = Callable[[str, list[Any]], Any]
"""Of an operation; of "const" on a number; and of "other", a load on its index or any value from outside."""


def _final(body: Body, scalar: Var, start: Any, meaning: Interpretation) -> Any:
    done = count()

    def value(part: Expr, state: dict[str, Any]) -> Any:
        if isinstance(part, Var):
            if part.name not in state:
                state[part.name] = meaning("other", [])
            return state[part.name]
        if isinstance(part, Const):
            return meaning("const", [part.value]) if isinstance(part.value, int) else meaning("other", [])
        op, args = ("other", part.index) if isinstance(part, Load) else (part.op, part.args)
        return meaning("select" if op == "fselect" else op, [value(arg, state) for arg in args])

    def run(block: Body, state: dict[str, Any]) -> dict[str, Any]:
        for statement in block:
            if next(done) > _MAX_STATEMENTS:
                raise Undecided("an iteration of a scan is too long to follow")
            if isinstance(statement, Assign):
                state[statement.target.name] = value(statement.value, state)
            elif isinstance(statement, If):
                test = value(statement.condition, state)
                ends = [run(side, state.copy()) for side in walk.blocks(statement)]
                for name in walk.writes([statement]):
                    state[name] = meaning("select", [test, *(value(Var(name, "int"), end) for end in ends)])
            elif (
                isinstance(statement, For) and isinstance(statement.start, Const) and isinstance(statement.stop, Const)
            ):
                for index in range(int(statement.start.value), int(statement.stop.value), statement.step):
                    state[statement.var] = meaning("const", [index])
                    run(statement.body, state)
            else:
                raise Refuted(_FAULT)
        return state

    return run(body, {scalar.name: start})[scalar.name]


class _Line(NamedTuple):
    """Congruent to the scalar times `slope`, plus a term, modulo `period`; the remainder itself if it `is_least`."""

    slope: int
    period: int
    is_least: bool = False


def factor(body: Body, scalar: Var) -> tuple[int, int]:
    """What the scalar is multiplied by, and the modulus of the result: 0 if it is exact, and 2^64 if it wraps."""
    found = _final(body, scalar, _Line(1, 0), _on_lines)
    require(isinstance(found, _Line) and (found.is_least or not found.period), _FAULT)
    return found.slope, found.period


def _on_lines(op: str, args: list[Any]) -> _Line | int | None:
    """An integer is a constant, and None any other value that the scalar has no hand in."""
    lines = [arg for arg in args if isinstance(arg, _Line)]
    if not lines:
        return args[0] if op == "const" else None
    line, slopes = lines[0], [arg.slope if isinstance(arg, _Line) else 0 for arg in args]
    number, period = next((arg for arg in args if isinstance(arg, int)), None), gcd(*(each.period for each in lines))
    if op == "select":
        require(not isinstance(args[0], _Line) and args[1] == args[2], _FAULT)
        return line
    if op in ("fadd", "fsub"):
        require(len(lines) == 1 and (op == "fadd" or args[0] is line), _FAULT)
        return line
    if op in ("add", "wadd", "sub", "wsub"):
        slope = OPS[op[-3:]].meaning(*slopes)
    elif number is not None and (op in ("mul", "wmul") or (op == "shl" and args[0] is line and 0 <= number < 64)):
        slope = OPS[op[-3:]].meaning(line.slope, number)
    elif number is not None and number > 0 and args[0] is line and op in ("mod", "and"):
        modulus = number + (op == "and")
        require(period % modulus == 0 and (op == "mod" or modulus.bit_count() == 1), _FAULT)
        return _Line(line.slope % modulus, modulus, is_least=True)
    else:
        raise Refuted(_FAULT)
    if op[0] == "w":
        require(period % 2**64 == 0, _FAULT)
        return _Line(slope % 2**64, 2**64, is_least=True)
    return _Line(slope, period)


Bits = dict[object, int]
"""The exclusive or of the numbers whose keys are 1. The key None always is, the keys 0 to 63 are the scalar's bits,
and any other is a bit of some other value. No number is 0."""


def columns(body: Body, scalar: Var, times: int) -> list[int]:
    """What each bit of an integer puts into its value after so many iterations, by exclusive or."""
    found: Bits = _final(body, scalar, {bit: wrap64(1 << bit) for bit in range(64)}, _on_bits)
    require(scalar.kind == "int" and all(wrap64(each) == each for each in found.values()), _FAULT)
    power, result = [found.get(bit, 0) for bit in range(64)], [wrap64(1 << bit) for bit in range(64)]
    while times:
        result = [_image(power, each) for each in result] if times & 1 else result
        power, times = [_image(power, each) for each in power], times >> 1
    return result


def _image(matrix: list[int], word: int) -> int:
    total = 0
    for bit, column in enumerate(matrix):
        total ^= column * (word >> bit & 1)
    return total


def _xor(*values: Bits) -> Bits:
    total: Bits = {}
    for value in values:
        for key, number in value.items():
            total[key] = total.get(key, 0) ^ number
    return {key: number for key, number in total.items() if number}


def _by_cases(value: Bits, function: Callable[[int], int]) -> Bits | None:
    """Any function of a value that has two cases at most is affine in it."""
    numbers = {key: number for key, number in value.items() if key is not None}
    if len(set(numbers.values())) > 1:
        return None
    even = value.get(None, 0)
    return _xor({None: function(even)}, {key: function(even ^ each) ^ function(even) for key, each in numbers.items()})


def _on_bits(op: str, args: list[Any]) -> Bits:
    if op in ("const", "xor"):
        return _xor(*args) if op == "xor" else _xor({None: args[0]})
    if op == "select":
        gap = _xor(args[1], args[2])
        taken = _by_cases(args[0], lambda test: gap.get(None, 0) * bool(test)) if gap.keys() <= {None} else None
        return _xor(args[2], _on_bits("other", [args[0], gap]) if taken is None else taken)
    moving = [place for place, arg in enumerate(args) if arg.keys() - {None}] or [0]
    if op != "other" and "f" not in OPS[op].takes and OPS[op].gives == "int" and len(moving) == 1:

        def applied(number: int) -> int:
            try:
                return int(
                    OPS[op].meaning(*(number if [at] == moving else x.get(None, 0) for at, x in enumerate(args)))
                )
            except (ArithmeticError, ValueError):
                raise Refuted(_FAULT) from None

        if op == "and" or (op in ("shl", "shr") and moving == [0]):
            return _xor({key: applied(number) for key, number in args[moving[0]].items()})
        if (found := _by_cases(args[moving[0]], applied)) is not None:
            return found
    require(not any(isinstance(key, int) for arg in args for key in arg), _FAULT)
    return {object(): wrap64(1 << bit) for bit in range(64)}
