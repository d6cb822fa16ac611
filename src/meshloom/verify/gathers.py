"""A gather finds every element of its box in the slots that it holds."""

from collections.abc import Sequence
from math import prod

import numpy as np

from meshloom.design.access import Affine, LineGather
from meshloom.ir.formats import Array
from meshloom.ir.layout import Digit, Layout
from meshloom.verify.findings import Undecided, require
from meshloom.verify.iteration_domain import Domain, normal
from meshloom.verify.pieces import Patch, triple
from meshloom.verify.strides import extremes, offsets

MAX_POINTS = 2**24


def check(gather: LineGather, layout: Layout, source: Layout, slots: Sequence[Patch], domain: Domain) -> None:
    """`layout` is the gathered window's. `slots` are what each slot holds, of the window `source`."""
    _, planes, width = triple(slots[0].high)
    rest = _within_a_plane(layout, source, planes)
    for slot, piece in enumerate(slots):
        start = normal(Affine(gather.first.const + slot * width - source.offset, gather.first.terms), domain)
        where = (0, 0, start.const), ((), (), start.terms)
        require((piece.at, piece.terms) == where, "gathers from slots that hold other addresses than it takes them to")
    sides = zip(rest.axes[:2], gather.box.origin, gather.box.extent, strict=False)
    walks = [(digits, origin, length) for digits, origin, length in sides if any(digit.stride for digit in digits)]
    moving = {name for address in (gather.first, *(origin for _, origin, _ in walks)) for name, _ in address.terms}
    axes = [axis for axis in domain if axis.counter in moving]
    if prod(axis.size for axis in axes) > MAX_POINTS or max(layout.shape[:2]) > MAX_POINTS:
        raise Undecided("gathers in too many places to follow")
    grids = np.meshgrid(*(np.arange(axis.start, axis.stop) for axis in axes), indexing="ij", sparse=True)
    counters = {axis.counter: grid for axis, grid in zip(axes, grids, strict=True)}

    def values(address: Affine) -> Array:
        return np.asarray(address.const + sum(counters[name] * weight for name, weight in address.terms))

    low, high = (np.asarray(layout.offset + end) for end in _range(rest.axes[2]))
    for digits, origin, length in walks:
        least, most = _ranges(digits, values(origin), length)
        low, high = low + least, high + most
    real_low, real_high = _real_range(rest)
    low, high, first = np.maximum(low, real_low), np.minimum(high, real_high), values(gather.first)
    inside = (low >= np.maximum(first, source.offset)) & (high < first + gather.slots * width)
    inside &= high < source.offset + source.shape[2]
    require(np.all(inside | (low > high)), "gathers elements that its slots do not hold")


def _within_a_plane(layout: Layout, source: Layout, planes: int) -> Layout:
    """The layout without the digit that picks a row of the buffer, once `source` is shown to lie alike."""
    rows = [Digit(planes, layout.axes[2][0].stride)] if planes > 1 else []
    length = source.shape[2]
    columns = [Digit(length, 1)] if length != 1 else []
    alike = source.axes == ((), tuple(rows), tuple(columns)) and not source.borders
    require(alike and source.tensor == layout.tensor, "gathers from slots that hold another part of memory")
    require(planes == 1 or layout.axes[2][0] == rows[0], "gathers from slots that have other planes than its window")
    return Layout(layout.tensor, (*layout.axes[:2], layout.axes[2][len(rows) :]), layout.offset, layout.borders)


def _range(digits: Sequence[Digit]) -> tuple[int, int]:
    return extremes(0, ((digit.size, digit.stride) for digit in digits))


def _ranges(digits: Sequence[Digit], starts: Array, length: int) -> tuple[Array, Array]:
    """The least and the most that an axis adds to an address, over `length` indexes from each start. Where none of
    them exists, the least is far above the most."""
    table = offsets(digits)
    distinct, back = np.unique(starts, return_inverse=True)
    ends = np.stack([distinct, distinct + length], axis=1).clip(0, table.size)
    padded, real = np.append(table, 0), ends[:, 0] < ends[:, 1]
    least = np.where(real, np.minimum.reduceat(padded, ends.ravel())[::2], 2**60)
    most = np.where(real, np.maximum.reduceat(padded, ends.ravel())[::2], -(2**60))
    return least[back].reshape(starts.shape), most[back].reshape(starts.shape)


def _real_range(layout: Layout) -> tuple[int, int]:
    """The least and the greatest address of an element that is not padding. Where all the digits along a border move
    the address by the same amount for each step, the border bounds what they add."""
    digits = list(layout.digits)
    low = high = layout.offset
    for number, border in enumerate(layout.borders):
        along = [digit for digit in digits if digit.border == number and digit.step]
        pitch = along[0].stride // along[0].step if along else 0
        if pitch > 0 and all(digit.stride == digit.step * pitch for digit in along):
            least, most = _range(along)
            low += max(least, -border.start * pitch)
            high += min(most, (border.limit - 1 - border.start) * pitch)
            digits = [digit for digit in digits if digit not in along]
    least, most = _range(digits)
    return low + least, high + most
