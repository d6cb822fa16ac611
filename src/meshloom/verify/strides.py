"""The addresses that some digits reach. A digit is given whole, or as its size and its stride."""

from collections.abc import Iterable

import numpy as np

from meshloom.ir.formats import Array
from meshloom.ir.layout import Digit


def extremes(offset: int, digits: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """The least address and the greatest."""
    reaches = [(size - 1) * stride for size, stride in digits]
    return offset + sum(min(0, each) for each in reaches), offset + sum(max(0, each) for each in reaches)


def is_one_to_one(digits: Iterable[tuple[int, int]]) -> bool:
    """Whether each stride passes all that the smaller ones reach, so that no two points have one address."""
    reach = 0
    for stride, size in sorted((abs(stride), size) for size, stride in digits if size != 1):
        if stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


def merged_digits(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """The same walk, in which no digit has one value, and none carries on where the next leaves off."""
    kept: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        whole = digit.stride * digit.size, digit.border, digit.step * digit.size
        if kept and (kept[-1].stride, kept[-1].border, kept[-1].step) == whole:
            digit = Digit(kept.pop().size * digit.size, digit.stride, digit.border, digit.step)
        kept.append(digit)
    return tuple(kept)


def merged_walks(walks: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Each walk is a size, and then a stride in each of some layouts. They come back by their first stride, and one
    that carries on in every layout where the last leaves off is joined to it."""
    lines: list[tuple[int, ...]] = []
    for size, *strides in sorted(walks, key=lambda walk: walk[1]):
        if lines and strides == [lines[-1][0] * each for each in lines[-1][1:]]:
            lines[-1] = (lines[-1][0] * size, *lines[-1][1:])
        else:
            lines.append((size, *strides))
    return lines


def offsets(digits: Iterable[Digit]) -> Array:
    """What each index of an axis adds to an address."""
    table = np.zeros(1, np.int64)
    for digit in digits:
        table = np.add.outer(table, digit.stride * np.arange(digit.size)).ravel()
    return table
