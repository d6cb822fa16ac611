"""Folds an operation's many iterators into the three axes of a matrix."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from meshloom.ir.layout import Digit, Layout, dense
from meshloom.ir.rounding import ceil_div


class AxisPart(NamedTuple):
    """One digit of an axis. A unit of it is `weight` steps of the iterator; with a weight of 0, none."""

    iterator: int
    weight: int
    size: int


FoldedAxis = tuple[AxisPart, ...]
Folding = tuple[FoldedAxis, ...]
"""For each axis, its parts, the most significant first."""


def whole(iterators: Iterable[int], sizes: Sequence[int]) -> FoldedAxis:
    return tuple(AxisPart(iterator, 1, sizes[iterator]) for iterator in iterators)


def folded(layout: Layout, folding: Folding) -> Layout:
    """One of the operation's layouts along the folding's axes, with as few digits as will do."""
    axes = []
    for parts in folding:
        digits: list[Digit] = []
        for iterator, weight, size in (part for part in parts if part.size > 1):
            own = layout.axes[iterator][0] if weight else Digit(1, 0)
            step = own.step * weight * (own.border >= 0)
            digit = Digit(size, own.stride * weight, own.border if step else -1, step)
            if digits and digits[-1] == Digit(digits[-1].size, digit.stride * size, digit.border, step * size):
                digit = Digit(digits.pop().size * size, digit.stride, digit.border, step)
            digits.append(digit)
        axes.append(tuple(digits) or (Digit(1, 0),))
    return Layout(layout.tensor, tuple(axes), layout.offset, layout.borders)


def folding_of(matrix: Layout, own: Layout) -> Folding | None:
    """The folding under which an operation's layout `own` is `matrix`, if there is one."""
    if matrix.borders or own.borders or matrix.offset != own.offset:
        return None
    moving = [(at, digit) for at, (digit,) in enumerate(own.axes) if digit.stride and digit.size > 1]
    axes, reach = [], [0] * len(own.axes)
    for digits in matrix.axes:
        parts: list[AxisPart] = []
        for digit in reversed(digits):
            size, stride = digit.size, digit.stride
            while stride and size > 1:
                part = next(filter(None, (_lowest(size, stride, *each) for each in moving)), None)
                if part is None:
                    return None
                parts.append(part)
                reach[part.iterator] += part.weight * (part.size - 1)
                size, stride = size // part.size, stride * part.size
            parts += [AxisPart(0, 0, size)] * (size > 1)
        axes.append(tuple(reversed(parts)))
    return tuple(axes) if all(far < size for far, size in zip(reach, own.shape, strict=True)) else None


def reordered(axis: FoldedAxis, order: tuple[Digit, ...]) -> FoldedAxis:
    """The same points in the order of digits that give their places along `axis`; as they are, if the digits do not
    fit its parts."""
    found = folding_of(Layout("", (order,)), dense("", tuple(part.size for part in axis)))
    return (
        tuple(AxisPart(axis[at].iterator, axis[at].weight * by, size) for at, by, size in found[0]) if found else axis
    )


def _lowest(size: int, stride: int, iterator: int, digit: Digit) -> AxisPart | None:
    """As much of the low end of a digit as lies within one iterator."""
    weight, rest = divmod(stride, digit.stride)
    if rest or not 0 < weight < digit.size:
        return None
    taken = min(size, ceil_div(digit.size, weight))
    return None if size % taken else AxisPart(iterator, weight, taken)
