"""Views of a stored tensor: the algebra of layouts that makes transposes, reshapes, slices and windows free.

A function returns None where no layout can express the view, and the caller makes a copy first.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.ir.layout import Border, Digit, Layout

Axis = tuple[Digit, ...]


class Window(NamedTuple):
    """How a convolution or a pool slides along one axis: so many `places`, the first `pad` before the start."""

    size: int
    stride: int
    dilation: int
    pad: int
    places: int

    @property
    def extent(self) -> int:
        """From the first tap of the first place to the last tap of the last, padding included."""
        return (self.places - 1) * self.stride + (self.size - 1) * self.dilation + 1


def merged(digits: Iterable[Digit]) -> Axis:
    """The same walk in the fewest digits. An axis of one element has none."""
    result: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        if result and result[-1] == digit.scaled(result[-1].size, digit.size):
            digit = replace(digit, size=digit.size * result.pop().size)
        result.append(digit)
    return tuple(result)


def with_axes(view: Layout, axes: Iterable[Iterable[Digit]]) -> Layout:
    return replace(view, axes=tuple(merged(axis) for axis in axes))


def flat(axes: Iterable[Axis]) -> Axis:
    return tuple(digit for axis in axes for digit in axis)


def grouped(view: Layout, *groups: Iterable[int]) -> Layout:
    """An axis for each group of the view's axes."""
    return with_axes(view, (flat(view.axes[axis] for axis in group) for group in groups))


def transposed(view: Layout, order: Iterable[int]) -> Layout:
    return grouped(view, *([axis] for axis in order))


def split(digits: Axis, sizes: Sequence[int]) -> list[Axis] | None:
    """One walk as several axes of `sizes`."""
    left = list(merged(digits))
    axes = []
    for size in reversed(sizes):
        axis: list[Digit] = []
        while size > 1:
            digit = left.pop()
            if digit.size > size and digit.size % size == 0:
                left.append(digit.scaled(digit.size // size, size))
                digit = replace(digit, size=size)
            if size % digit.size:
                return None
            axis.insert(0, digit)
            size //= digit.size
        axes.append(tuple(axis))
    return axes[::-1]


def reshaped(view: Layout, shape: Sequence[int]) -> Layout | None:
    axes = split(flat(view.axes), shape)
    return None if axes is None else with_axes(view, axes)


def broadcast(view: Layout, shape: Sequence[int]) -> Layout:
    axes = ((),) * (len(shape) - len(view.axes)) + view.axes
    return with_axes(view, (merged(axis) or (Digit(size, 0),) for axis, size in zip(axes, shape, strict=True)))


def sliced(view: Layout, axis: int, taken: range) -> Layout | None:
    """The elements `taken` along an axis. Where it has several digits, that must be whole units of the first."""
    if taken == range(view.shape[axis]):
        return view
    if len(taken) == 1:
        return _with_axis(view, axis, (), _address(view.axes[axis], taken.start))
    first, *rest = view.axes[axis]
    unit = prod(digit.size for digit in rest)
    if taken.start % unit or len(taken) % unit or (rest and taken.step != 1):
        return None
    digits = (first.scaled(len(taken) // unit, taken.step), *rest)
    return _with_axis(view, axis, digits, taken.start // unit * first.stride)


def _address(digits: Axis, index: int) -> int:
    address = 0
    for digit in reversed(digits):
        index, place = divmod(index, digit.size)
        address += place * digit.stride
    return address


def _with_axis(view: Layout, axis: int, digits: Axis, shift: int) -> Layout:
    axes = (*view.axes[:axis], merged(digits), *view.axes[axis + 1 :])
    return replace(view, axes=axes, offset=view.offset + shift)


def windowed(view: Layout, windows: Sequence[Window]) -> Layout | None:
    """The last axes, one for each window, become the windows' places, and new axes after them their taps."""
    kept = len(view.axes) - len(windows)
    places, taps, offset = [], [], view.offset
    borders: list[Border] = []
    for window, axis, limit in zip(windows, view.axes[kept:], view.shape[kept:], strict=True):
        if len(axis) > 1:
            return None
        unit = Digit(1, axis[0].stride if axis else 0)
        if window.pad > 0 or window.extent - window.pad > limit:
            unit = replace(unit, border=len(borders), step=1)
            borders.append(Border(-window.pad, limit))
        offset -= window.pad * unit.stride
        places.append([unit.scaled(window.places, window.stride)])
        taps.append([unit.scaled(window.size, window.dilation)])
    return with_axes(replace(view, offset=offset, borders=tuple(borders)), (*view.axes[:kept], *places, *taps))


@lru_cache(maxsize=4096)
def aligned(*walks: Axis) -> tuple[tuple[Digit, ...], ...] | None:
    """Walks of one length, cut into digits of the same sizes: for each place, every walk's digit there."""
    cuts = {1}
    for walk in map(merged, walks):
        cuts.update(prod(digit.size for digit in walk[place:]) for place in range(len(walk)))
    ordered = sorted(cuts, reverse=True)
    steps = list(pairwise(ordered))
    if any(outer % inner for outer, inner in steps):
        return None
    sizes = [outer // inner for outer, inner in steps]
    return tuple(zip(*(flat(split(walk, sizes) or ()) for walk in walks), strict=True))


def in_storage_order(leader: Axis, follower: Axis) -> tuple[Axis, Axis] | None:
    """Two walks reordered together, so that the leader's addresses rise."""
    pairs = aligned(leader, follower)
    if pairs is None:
        return None
    rising = sorted(pairs, key=lambda pair: -abs(pair[0].stride))
    return merged(pair[0] for pair in rising), merged(pair[1] for pair in rising)


def as_operand(view: Layout, name: str) -> Layout:
    """The layout that a GEMM takes: named as its operand, with at least one digit on every axis."""
    return replace(view, tensor=name, axes=tuple(axis or (Digit(1, 0),) for axis in view.axes))


def summed_in_order(a: Layout, b: Layout, *, follow_a: bool) -> tuple[Layout, Layout]:
    """A product's operands, with the sum over K in the order that one of them is stored in: the longest bursts."""
    order = 1 if follow_a else -1
    ordered = in_storage_order(*(a.axes[2], b.axes[1])[::order])
    if ordered is None:
        return a, b
    across, down = ordered[::order]
    return _with_axis(a, 2, across, 0), _with_axis(b, 1, down, 0)
