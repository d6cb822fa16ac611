"""Whether a loop body changes a scalar by an affine map: a fixed linear map of its value, plus a term that other
data give. Such maps compose, so the effect of many iterations on the value is known in advance."""

from abc import ABC, abstractmethod
from contextlib import suppress
from functools import reduce
from itertools import count
from math import gcd
from operator import xor
from typing import Generic, NamedTuple, TypeVar

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, Expr, For, If, Var
from meshloom.ir.ops import OPS
from meshloom.ir.walk import Body

WORD = 64
_MAX_STEPS = 4000
_UNIT_COLUMNS = (*(1 << bit for bit in range(WORD - 1)), -(1 << WORD - 1))
"""What each bit of a signed word stands for."""

V = TypeVar("V")


class Multiple(NamedTuple):
    """The scalar times `factor`, plus a term, up to multiples of `modulus`. It `is_reduced` if it is the remainder
    itself, or for 2^64 the wrapped value."""

    factor: int
    modulus: int = 0
    is_reduced: bool = False


Columns = tuple[int, ...]
"""A linear map of bits: what each bit of the scalar, if it is set, puts into the result by exclusive or."""


def linear_part(body: Body, scalar: Var) -> Multiple | Columns | None:
    """Of a body that only assigns scalars. A float's map can only be a sum."""
    with suppress(_NotAffine):
        found = _SumDomain().after(body, scalar.name, Multiple(1))
        if isinstance(found, Multiple) and (found.is_reduced or (abs(found.factor), found.modulus) == (1, 0)):
            return found
    with suppress(_NotAffine):
        if scalar.kind == "int":
            bits = _XorDomain().after(body, scalar.name, _Xors(0, dict(enumerate(_UNIT_COLUMNS))))
            if all(-(2**63) <= each < 2**63 for each in (bits.const, *bits.columns.values())):
                return tuple(bits.columns.get(bit, 0) for bit in range(WORD))
    return None


def repeated(columns: Columns, times: int) -> Columns:
    def composed(outer: Columns, inner: Columns) -> Columns:
        return tuple(reduce(xor, (outer[bit] for bit in range(WORD) if each >> bit & 1), 0) for each in inner)

    result = _UNIT_COLUMNS
    for digit in f"{times:b}":
        result = composed(result, result)
        result = composed(columns, result) if digit == "1" else result
    return result


class _NotAffine(Exception):
    pass


class _AbstractDomain(ABC, Generic[V]):
    """Runs a body on values that say how they depend on the scalar."""

    def __init__(self) -> None:
        self._steps = 0

    @abstractmethod
    def constant(self, number: int) -> V: ...

    @abstractmethod
    def unrelated(self, *operands: V) -> V:
        """Any value that the scalar has no hand in, as it must have none in the operands."""

    @abstractmethod
    def apply(self, op: str, args: list[V]) -> V: ...

    def after(self, body: Body, name: str, start: V) -> V:
        return self._block(body, {name: start})[name]

    def _block(self, body: Body, values: dict[str, V]) -> dict[str, V]:
        for statement in body:
            self._steps += 1
            match statement:
                case _ if self._steps > _MAX_STEPS:
                    raise _NotAffine
                case Assign(target, value):
                    values[target.name] = self._value(value, values)
                case If(condition, then, otherwise):
                    test = self._value(condition, values)
                    sides = [self._block(side, dict(values)) for side in (then, otherwise)]
                    for name in sorted(walk.writes([statement])):
                        values[name] = self.apply("select", [test, *(self._read(name, side) for side in sides)])
                case For(var, Const(int(start)), Const(int(stop)), step, inner) if inner:
                    for index in range(start, stop, step):
                        values = self._block(inner, values | {var: self.constant(index)})
                case _:
                    raise _NotAffine
        return values

    def _read(self, name: str, values: dict[str, V]) -> V:
        return values[name] if name in values else values.setdefault(name, self.unrelated())

    def _value(self, expression: Expr, values: dict[str, V]) -> V:
        if isinstance(expression, Const):
            return self.constant(expression.value) if isinstance(expression.value, int) else self.unrelated()
        if isinstance(expression, Var):
            return self._read(expression.name, values)
        if isinstance(expression, Apply):
            return self.apply(
                expression.op.replace("fselect", "select"), [self._value(x, values) for x in expression.args]
            )
        return self.unrelated(*(self._value(each, values) for each in expression.index))


_SumValue = Multiple | int | None
"""An integer is a constant, and None any other value that the scalar has no hand in."""


class _SumDomain(_AbstractDomain[_SumValue]):
    def constant(self, number: int) -> _SumValue:
        return number

    def unrelated(self, *operands: _SumValue) -> _SumValue:
        if any(isinstance(each, Multiple) for each in operands):
            raise _NotAffine
        return None

    def apply(self, op: str, args: list[_SumValue]) -> _SumValue:
        wraps = op in ("wadd", "wsub", "wmul")
        match op[wraps:], *args:
            case "select", int() | None, Multiple() as one, other if one == other:
                return one
            case ("fadd", Multiple(), None) | ("fadd", None, Multiple()) | ("fsub", Multiple(), None):
                return Multiple(1)
            case ("add" | "sub" as plain, first, second) if Multiple in (type(first), type(second)):
                a, b = (each if isinstance(each, Multiple) else Multiple(0) for each in (first, second))
                found = Multiple(a.factor + (b.factor if plain == "add" else -b.factor), gcd(a.modulus, b.modulus))
            case ("mul", Multiple(factor, modulus), int(by)) | ("mul", int(by), Multiple(factor, modulus)):
                found = Multiple(factor * by, modulus)
            case "shl", Multiple(factor, modulus), int(by) if 0 <= by < WORD:
                found = Multiple(factor << by, modulus)
            case "mod", Multiple() as whole, int(modulus) if modulus > 0:
                return _reduced(whole, modulus)
            case "and", Multiple() as whole, int(mask) if mask > 0 and not mask & (mask + 1):
                return _reduced(whole, mask + 1)
            case _:
                return self.unrelated(*args)
        return _reduced(found, 2**WORD) if wraps else found


def _reduced(whole: Multiple, modulus: int) -> Multiple:
    if whole.modulus % modulus:
        raise _NotAffine
    return Multiple(whole.factor % modulus, modulus, is_reduced=True)


class _Xors(NamedTuple):
    """`const`, with the column of each bit that is set put in by exclusive or. Bits from 64 up are other data's."""

    const: int
    columns: dict[int, int]

    def mixed(self, other: "_Xors") -> "_Xors":
        both = {bit: self.columns.get(bit, 0) ^ other.columns.get(bit, 0) for bit in self.columns | other.columns}
        return _Xors(self.const ^ other.const, {bit: each for bit, each in both.items() if each})

    @property
    def outcomes(self) -> tuple[int, int] | None:
        """Its two values, if it has no more: where an even number of its bits are set, and an odd."""
        gaps = set(self.columns.values()) or {0}
        return (self.const, self.const ^ gaps.pop()) if len(gaps) == 1 else None

    def choosing(self, even: int, odd: int) -> "_Xors":
        return _Xors(even, dict.fromkeys(self.columns if even != odd else (), even ^ odd))


class _XorDomain(_AbstractDomain[_Xors]):
    def __init__(self) -> None:
        super().__init__()
        self._bits = count(WORD)

    def constant(self, number: int) -> _Xors:
        return _Xors(number, {})

    def unrelated(self, *operands: _Xors) -> _Xors:
        if any(bit < WORD for each in operands for bit in each.columns):
            raise _NotAffine
        return _Xors(0, {next(self._bits): column for column in _UNIT_COLUMNS})

    def apply(self, op: str, args: list[_Xors]) -> _Xors:
        if op == "xor":
            return args[0].mixed(args[1])
        if op == "select":
            test, gap = args[0], args[1].mixed(args[2])
            if test.outcomes and not gap.columns:
                return args[2].mixed(test.choosing(*(gap.const if each else 0 for each in test.outcomes)))
            return args[2].mixed(self.unrelated(test, gap))
        value, *rest = sorted(args, key=lambda each: not each.columns)
        if OPS[op].takes.strip("i") or OPS[op].gives != "int" or any(each.columns for each in rest):
            return self.unrelated(*args)

        def result(number: int) -> int:
            try:
                return int(OPS[op].meaning(*(number if each is value else each.const for each in args)))
            except (ArithmeticError, ValueError):
                raise _NotAffine from None

        if op == "and" or (op in ("shl", "shr") and value is args[0]):
            return _Xors(result(value.const), {bit: new for bit, old in value.columns.items() if (new := result(old))})
        return value.choosing(*map(result, value.outcomes)) if value.outcomes else self.unrelated(*args)
