"""From a layout's logical indexes to a tensor's addresses, and the bursts that those touch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import as_strided

from meshloom.ir.formats import Array
from meshloom.ir.layout import Digit, Layout

Segments = tuple[Array, Array]
"""The starts and stops of some intervals along one axis."""

USUAL_BURST = 16


def is_plain(layout: Layout) -> bool:
    """Whether each axis has one stride, with no padding."""
    return not layout.borders and all(len(axis) == 1 for axis in layout.axes)


def plain_view(layout: Layout, flat: Array) -> Array:
    """A plain layout's logical array, sharing the tensor's memory."""
    if 0 in layout.shape:
        return flat[:0].reshape(layout.shape)
    lowest, highest = layout.reach
    if lowest < 0 or highest >= flat.size:
        raise IndexError(f"a window reaches outside {layout.tensor}")
    return as_strided(flat[layout.offset :], layout.shape, [axis[0].stride * flat.itemsize for axis in layout.axes])


def addresses(layout: Layout, ranges: Sequence[range]) -> tuple[Array, Array]:
    """The address of each element of a box, and whether it is real and not padding."""
    address: Any = layout.offset
    places: list[Any] = [border.start for border in layout.borders]
    for axis, indexes in zip(layout.axes, np.ix_(*(np.arange(r.start, r.stop) for r in ranges)), strict=True):
        table = _table(axis, indexes, len(places))
        address = address + table[0]
        places = [place + steps if steps.any() else place for place, steps in zip(places, table[1:], strict=True)]
    real = np.ones(address.shape, bool)
    for place, border in zip(places, layout.borders, strict=True):
        real &= (place >= 0) & (place < border.limit)
    return address, real


def stretch_of(layout: Layout, size: int, indexes: Sequence[range]) -> range:
    """The addresses from the least to the greatest that these indexes give, in a tensor of `size` elements."""
    low = high = layout.offset
    for axis, length, own in zip(layout.axes, layout.shape, indexes, strict=True):
        if not (inside := range(max(own.start, 0), min(own.stop, length))):
            return range(0)
        if len(axis) == 1:
            steps = [inside[0] * axis[0].stride, inside[-1] * axis[0].stride]
        else:
            table = addresses(Layout("", (tuple(replace(digit, border=-1) for digit in axis),)), [inside])[0]
            steps = [int(table.min()), int(table.max())]
        low, high = low + min(steps), high + max(steps)
    return range(max(low, 0), min(high + 1, size))


def gather(layout: Layout, flat: Array, ranges: Sequence[range]) -> Array:
    """A box of the logical array, with zeros for padding."""
    address, real = addresses(layout, ranges)
    return np.where(real, flat[np.where(real, address, 0)], 0)


def stretch(axis: tuple[Digit, ...]) -> tuple[int, int]:
    """The distance between an axis's neighbouring elements, and how many in a row keep that distance."""
    digits = [digit for digit in reversed(axis) if digit.size > 1]
    stride, length = digits[0].stride if digits else 0, 1
    for digit in digits:
        if digit.stride != stride * length:
            break
        length *= digit.size
    return abs(stride), length


def inner_axis(layout: Layout, extent: Sequence[int]) -> int:
    """The axis that a box is walked along: of those it spans, the one whose elements lie closest. Where an axis
    jumps, as a convolution's taps do, each jump counts as the gap of a usual burst."""
    gaps = {}
    for index, (axis, size, length) in enumerate(zip(layout.axes, layout.shape, extent, strict=True)):
        stride, steady = stretch(axis)
        if min(size, length) > 1 and stride:
            gaps[index] = stride + (USUAL_BURST / steady if steady < size else 0)
    return min(gaps, key=gaps.__getitem__, default=len(extent) - 1)


def matrix_inner_axis(layout: Layout) -> int:
    """The same for one matrix of a layout [batch, rows, columns]: 1 or 2."""
    return inner_axis(layout, (1, *layout.shape[1:]))


def bursts(layout: Layout, origins: Sequence[Array], extent: Sequence[int], words: int) -> int:
    """The aligned bursts of `words` elements that fetch a box at every combination of the axes' origins.

    A box is walked in runs along its inner axis, and a run costs each burst that it enters. Rows that follow one
    another in memory make one run, and an axis that only repeats its elements is fetched once.
    """
    segments = [
        (np.minimum(np.maximum(origin, 0), size), np.minimum(np.maximum(origin + length, 0), size))
        for origin, length, size in zip(origins, extent, layout.shape, strict=True)
    ]
    outer = list(zip(layout.axes, segments, strict=True))
    axis, run = outer.pop(inner_axis(layout, extent))
    while is_plain(layout) and run[0].size == 1 and run[1][0] - run[0][0] == axis[0].size:
        size, stride = axis[0].size, axis[0].stride
        following = [index for index, (other, _) in enumerate(outer) if other[0].stride == size * stride != 0]
        if not following:
            break
        (digit,), (starts, stops) = outer.pop(following[0])
        axis, run = (Digit(digit.size * size, stride),), (starts * size, stops * size)
    rows = Counter({(layout.offset % words, *(border.start for border in layout.borders)): 1})
    for other, spans in outer:
        rows = _combine(rows, _alignments(other, spans, len(layout.borders), words), words)
    return _run_bursts(layout, axis, run, rows, words)


def _table(axis: tuple[Digit, ...], indexes: Array, borders: int) -> Array:
    """What each index adds to the address, then to each border's coordinate."""
    table = np.zeros((1 + borders, *indexes.shape), np.int64)
    for digit in reversed(axis):
        indexes, value = np.divmod(indexes, digit.size)
        table[0] += value * digit.stride
        if digit.border >= 0:
            table[1 + digit.border] += value * digit.step
    return table


def _indexes(segments: Segments) -> Array:
    starts, stops = segments
    lengths = stops - starts
    indexes: Array = np.arange(lengths.sum()) + np.repeat(stops - lengths.cumsum(), lengths)
    return indexes


def _alignments(axis: tuple[Digit, ...], segments: Segments, borders: int, words: int) -> Counter[tuple[int, ...]]:
    """How many of an outer axis's indexes have each address modulo a burst, and each step along the borders."""
    starts, stops = segments
    found: Counter[tuple[int, ...]] = Counter()
    if len(axis) == 1 and axis[0].border < 0:
        if axis[0].stride == 0:
            return Counter({(0,) * (1 + borders): int((stops > starts).sum())})
        residue = np.arange(words)[:, None]
        counts = ((stops - 1 - residue) // words - (starts - 1 - residue) // words).sum(axis=1)
        for index, count in enumerate(counts.tolist()):
            found[index * axis[0].stride % words, *(0,) * borders] += count
        return +found
    table = _table(axis, _indexes(segments), borders)
    table[0] %= words
    found.update(map(tuple, table.T.tolist()))
    return found


def _combine(first: Counter[tuple[int, ...]], second: Counter[tuple[int, ...]], words: int) -> Counter[tuple[int, ...]]:
    both: Counter[tuple[int, ...]] = Counter()
    for (a, *a_steps), a_count in first.items():
        for (b, *b_steps), b_count in second.items():
            both[(a + b) % words, *map(sum, zip(a_steps, b_steps, strict=True))] += a_count * b_count
    return both


def _run_bursts(
    layout: Layout, axis: tuple[Digit, ...], run: Segments, rows: Counter[tuple[int, ...]], words: int
) -> int:
    starts, stops = (ends[run[1] > run[0]] for ends in run)
    total = 0
    if len(axis) == 1 and not layout.borders:
        for (shift,), count in rows.items():
            first, last = ((shift + index * axis[0].stride) // words for index in (starts, stops - 1))
            total += count * int(np.minimum(abs(last - first) + 1, stops - starts).sum())
        return total
    table = _table(axis, _indexes((starts, stops)), len(layout.borders))
    which = np.repeat(np.arange(starts.size), stops - starts)
    for limits, shifts in _by_padding(layout, table[1:], rows, words).items():
        real = np.ones(which.size, bool)
        for (low, high), steps in zip(limits, table[1:], strict=True):
            real &= (steps >= low) & (steps < high)
        total += int(shifts @ _entries(table[0][real], which[real], words))
    return total


def _by_padding(
    layout: Layout, steps: Array, rows: Counter[tuple[int, ...]], words: int
) -> dict[tuple[tuple[int, int], ...], Array]:
    """Rows that meet the padding alike, by the steps along each border that stay real: how many have each shift."""
    reach = list(zip(steps.min(axis=1, initial=0).tolist(), steps.max(axis=1, initial=0).tolist(), strict=True))
    found: dict[tuple[tuple[int, int], ...], Array] = defaultdict(lambda: np.zeros(words, np.int64))
    for (shift, *places), count in rows.items():
        limits = tuple(
            (max(-place, least), min(border.limit - place, most + 1))
            for place, border, (least, most) in zip(places, layout.borders, reach, strict=True)
        )
        found[limits][shift] += count
    return found


def _entries(address: Array, box: Array, words: int) -> Array:
    """For each shift of all the addresses, how often a walk through them starts a box or enters another burst."""
    gaps = abs(np.diff(address))
    near = (gaps < words) & (box[1:] == box[:-1])
    # Two near addresses are parted by the `gap` shifts that bring the higher one just past the start of a burst.
    first = -np.maximum(address[1:], address[:-1])[near] % words
    edges = np.bincount(first, minlength=2 * words) - np.bincount(first + gaps[near], minlength=2 * words)
    parted: Array = edges.cumsum().reshape(2, words).sum(axis=0)
    parted += address.size - first.size
    return parted
