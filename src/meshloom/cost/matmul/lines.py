"""The part of its tensor that a stretch of an operand's rows needs: what a line buffer must hold for it."""

from math import prod
from typing import NamedTuple

import numpy as np

from meshloom.ir.addresses import addresses
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.tensor import Tensor

MAX_ROWS = 2**22
LEAST_REUSE = 1.4
"""Windows that overlap less than this are not worth a line buffer."""


class Lines(NamedTuple):
    """A convolution's image, as `planes` that are walked side by side: its channels, if those lie far apart.

    In the first batch and plane, rows `i` to `j` of the operand need no address outside the `j - i` times `slope` and
    `halo` more from `first + i * slope`. Nothing outside `low` to `high` is in the tensor.
    """

    planes: Digit
    first: float
    slope: float
    halo: float
    low: int
    high: int

    def words(self, rows: int) -> float:
        """Of one plane, for so many rows."""
        return min(self.high - self.low, self.slope * (rows - 1) + self.halo)


def lines_of(layout: Layout, tensor: Tensor) -> Lines | None:
    """None unless the layout's windows overlap, and its rows move on through the tensor."""
    batch, rows, (outer, *inner) = layout.axes
    _, m, k = layout.shape
    if (
        len(batch) > 1
        or batch[0].border >= 0
        or not 1 < m <= MAX_ROWS
        or min(each.stride for each in layout.digits) < 0
    ):
        return None
    planes = Digit(1, 0)
    if inner and outer.border < 0 and outer.stride > reach(rows):
        planes = Digit(outer.size, outer.stride)
    else:
        inner = [outer, *inner]
    slope, taps = reach(rows) / (m - 1), reach(inner) + 1
    if not slope or m * k < LEAST_REUSE * planes.size * (reach(rows) + taps):
        return None
    starts = addresses(Layout("", (tuple(Digit(each.size, each.stride) for each in rows),)), [range(m)])[0]
    strays = starts - slope * np.arange(m)
    least, most = float(strays.min()), float(strays.max())
    high = min(layout.offset + reach((*batch, *rows)) + taps, tensor.size - reach([planes]))
    return Lines(planes, layout.offset + least, slope, most - least + taps, max(0, layout.offset), high)


def reach(digits: tuple[Digit, ...] | list[Digit]) -> int:
    return sum(digit.stride * (digit.size - 1) for digit in digits)


def held_words(layout: Layout) -> int:
    """The stretch of its tensor that an operand of the epilogue lies in, if each word of it is used over and over;
    and else 0."""
    digits = layout.digits
    words = reach(digits) + 1
    return words * (not layout.borders and min(each.stride for each in digits) >= 0 and 4 * words <= prod(layout.shape))
