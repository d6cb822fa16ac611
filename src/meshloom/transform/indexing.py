"""A kernel's addresses as indexes, one for each axis of an array.

A tensor is flat. It is given the most axes that all its accesses respect, so that a tile of the loops is a box of it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from meshloom.errors import Span
from meshloom.ir.function import Apply, Const, Expr, Var
from meshloom.ir.layout import Border, Digit

Linear = dict[str, int]
"""Each variable's coefficient. The constant's key is the empty string."""


class Coordinate(NamedTuple):
    """An index below `extent`, a unit of which moves `stride` elements. A `guarded` one may stray outside."""

    place: Linear
    extent: int
    stride: int
    guarded: bool = False


@dataclass(frozen=True)
class TensorAccess:
    tensor: str
    offset: int
    coordinates: tuple[Coordinate, ...]

    def splits_at(self, stride: int) -> bool:
        """Whether nothing below `stride` ever carries into what is above it."""
        reach = sum((part.extent - 1) * part.stride for part in self.coordinates if part.stride % stride)
        return self.offset % stride + reach < stride

    def indexes(self, strides: Sequence[int], bound: Mapping[str, int]) -> tuple[Expr, ...]:
        """An index for each of the array's `strides`, with the variables `bound` put in as numbers."""
        indexes, rest, waiting = [], self.offset, [part for part in self.coordinates if part.stride]
        for stride in strides:
            index = {"": rest // stride}
            rest %= stride
            for part in waiting:
                if part.stride % stride == 0:
                    for name, coefficient in part.place.items():
                        index[name] = index.get(name, 0) + coefficient * (part.stride // stride)
            waiting = [part for part in waiting if part.stride % stride]
            indexes.append(expression(index, bound))
        return tuple(indexes)

    def guard(self, extents: Mapping[str, int], bound: Mapping[str, int]) -> Expr | bool:
        """The condition for the element to be real, with only the tests that can fail."""
        tests: list[Expr] = []
        for part in self.coordinates:
            if part.guarded:
                low = high = _constant(part.place, bound)
                for name, coefficient in part.place.items():
                    if name and name not in bound:
                        low += min(0, coefficient) * (extents[name] - 1)
                        high += max(0, coefficient) * (extents[name] - 1)
                if high < 0 or low >= part.extent:
                    return False
                index = expression(part.place, bound)
                tests += [apply("le", Const(0), index)] if low < 0 else []
                tests += [apply("lt", index, Const(part.extent))] if high >= part.extent else []
        return reduce(lambda a, b: apply("and", a, b), tests) if tests else True


def access(tensor: str, offset: int, digits: Mapping[str, Digit], borders: Sequence[Border] = ()) -> TensorAccess:
    """The access whose loop variables are the keys of `digits`."""
    coordinates = []
    for name, digit in digits.items():
        if digit.border < 0 and digit.stride > 0:
            coordinates.append(Coordinate({name: 1}, digit.size, digit.stride))
        elif digit.border < 0 and digit.stride < 0:
            coordinates.append(Coordinate({"": digit.size - 1, name: -1}, digit.size, -digit.stride))
            offset += (digit.size - 1) * digit.stride
    for number, border in enumerate(borders):
        along = {name: digit for name, digit in digits.items() if digit.border == number}
        stride = next((digit.stride // digit.step for digit in along.values()), 0)
        index = {"": border.start} | {name: digit.step for name, digit in along.items()}
        if stride < 0:
            index = {name: -step for name, step in index.items()} | {"": border.limit - 1 - border.start}
        coordinates.append(Coordinate(index, border.limit, abs(stride), guarded=True))
        offset -= index[""] * abs(stride)
    return TensorAccess(tensor, offset, tuple(coordinates))


def array_strides(size: int, accesses: Sequence[TensorAccess]) -> list[int]:
    """The strides of a tensor's axes, the largest first."""
    strides = [1]
    for stride in sorted({part.stride for access in accesses for part in access.coordinates}):
        whole = 1 < stride < size and size % stride == 0 and stride % strides[-1] == 0
        if whole and all(access.splits_at(stride) for access in accesses):
            strides.append(stride)
    return strides[::-1]


def apply(op: str, *args: Expr) -> Expr:
    return Apply(op, args, Span())


def expression(linear: Linear, bound: Mapping[str, int]) -> Expr:
    terms: list[Expr] = [
        Var(name, "int") if coefficient == 1 else apply("mul", Var(name, "int"), Const(coefficient))
        for name, coefficient in linear.items()
        if name and name not in bound
    ]
    if (constant := _constant(linear, bound)) or not terms:
        terms.append(Const(constant))
    return reduce(lambda a, b: apply("add", a, b), terms)


def _constant(linear: Linear, bound: Mapping[str, int]) -> int:
    return linear.get("", 0) + sum(linear.get(name, 0) * value for name, value in bound.items())
