"""A logical array laid over a flat tensor: a transpose, a broadcast, or a convolution's expanded input."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

from meshloom.ir.record import Record


class Digit(Record, frozen=True):
    """One digit of a mixed-radix index. A unit of it moves `stride` elements, and `step` along border `border`."""

    size: int
    stride: int
    border: int = -1
    step: int = 0

    def scaled(self, size: int, factor: int) -> "Digit":
        """A digit of that size, whose unit is `factor` of this one's."""
        return Digit(size, self.stride * factor, self.border, self.step * factor)


class Border(Record, frozen=True):
    """Padding: an element is real where 0 <= start + its digits' steps < limit, and reads as zero elsewhere."""

    start: int
    limit: int


class Layout(Record, frozen=True, dict=True):
    """Each axis is a tuple of digits, most significant first. An address is `offset` plus all the digits' strides."""

    tensor: str
    axes: tuple[tuple[Digit, ...], ...]
    offset: int = 0
    borders: tuple[Border, ...] = ()

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(prod(digit.size for digit in axis) for axis in self.axes)

    @property
    def digits(self) -> list[Digit]:
        """Those of all its axes."""
        return [digit for axis in self.axes for digit in axis]

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest address and the highest, padding included."""
        steps = [(digit.size - 1) * digit.stride for digit in self.digits]
        return self.offset + sum(min(0, each) for each in steps), self.offset + sum(max(0, each) for each in steps)


def strided(tensor: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    return Layout(tensor, tuple((Digit(size, stride),) for size, stride in zip(shape, strides, strict=True)))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The stride of each axis."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def dense(tensor: str, shape: tuple[int, ...]) -> Layout:
    """Row-major order."""
    return strided(tensor, shape, row_major(shape))
