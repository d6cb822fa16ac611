"""A kernel's addresses as indexes, one for each axis of an array.

A tensor is flat. It is given the most axes that all its accesses respect, so that a tile of the loops is a box of it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from meshloom.analysis.intervals import of_form
from meshloom.ir.affine import Affine, single
from meshloom.ir.expressions import scalar
from meshloom.ir.function import Const, Expr, Var
from meshloom.ir.layout import Border, Digit


class Coordinate(NamedTuple):
    """An index below `extent`, a unit of which moves `stride` elements. A `guarded` one may stray outside."""

    place: Affine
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
            index = Affine[str](rest // stride)
            rest %= stride
            for part in waiting:
                if part.stride % stride == 0:
                    index = index.plus(part.place, part.stride // stride)
            waiting = [part for part in waiting if part.stride % stride]
            indexes.append(expression(index, bound))
        return tuple(indexes)

    def guard(self, extents: Mapping[str, int], bound: Mapping[str, int]) -> Expr | bool:
        """The condition for the element to be real, with only the tests that can fail."""
        tests: list[Expr] = []
        for part in self.coordinates:
            if part.guarded:
                low, high = of_form(_at(part.place, bound), lambda name: (0, extents[name] - 1))
                if high < 0 or low >= part.extent:
                    return False
                index = expression(part.place, bound)
                tests += [scalar("le", 0, index)] if low < 0 else []
                tests += [scalar("lt", index, part.extent)] if high >= part.extent else []
        return reduce(lambda a, b: scalar("and", a, b), tests) if tests else True


def access(tensor: str, offset: int, digits: Mapping[str, Digit], borders: Sequence[Border] = ()) -> TensorAccess:
    """The access whose loop variables are the keys of `digits`."""
    coordinates = []
    for name, digit in digits.items():
        if digit.border < 0 and digit.stride > 0:
            coordinates.append(Coordinate(single(name), digit.size, digit.stride))
        elif digit.border < 0 and digit.stride < 0:
            coordinates.append(Coordinate(Affine(digit.size - 1, ((name, -1),)), digit.size, -digit.stride))
            offset += (digit.size - 1) * digit.stride
    for number, border in enumerate(borders):
        along = {name: digit for name, digit in digits.items() if digit.border == number}
        stride = next((digit.stride // digit.step for digit in along.values()), 0)
        index = Affine(border.start, tuple((name, digit.step) for name, digit in along.items()))
        if stride < 0:
            index = index.times(-1).shifted(border.limit - 1)
        coordinates.append(Coordinate(index, border.limit, abs(stride), guarded=True))
        offset -= index.const * abs(stride)
    return TensorAccess(tensor, offset, tuple(coordinates))


def array_strides(size: int, accesses: Sequence[TensorAccess]) -> list[int]:
    """The strides of a tensor's axes, the largest first."""
    strides = [1]
    for stride in sorted({part.stride for access in accesses for part in access.coordinates}):
        whole = 1 < stride < size and size % stride == 0 and stride % strides[-1] == 0
        if whole and all(access.splits_at(stride) for access in accesses):
            strides.append(stride)
    return strides[::-1]


def expression(form: Affine, bound: Mapping[str, int]) -> Expr:
    """A sum of the terms in their own order, with the variables `bound` put in as numbers."""
    form = _at(form, bound)
    terms: list[Expr] = [
        Var(name, "int") if by == 1 else scalar("mul", Var(name, "int"), by) for name, by in form.terms
    ]
    if form.const or not terms:
        terms.append(Const(form.const))
    return reduce(lambda a, b: scalar("add", a, b), terms)


def _at(form: Affine, bound: Mapping[str, int]) -> Affine:
    return form.without(bound).shifted(sum(by * bound.get(name, 0) for name, by in form.terms))
