"""How a block of a tensor can be moved: as whole tiles, as aligned runs, or element by element."""

from collections.abc import Iterator
from math import gcd, prod
from typing import NamedTuple

from meshloom.design.tensix_groups import Gather, Grain, Scatter, WindowLookup
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.tensor import Tensor
from meshloom.ir.views import merged
from meshloom.target.tensix import FACE, TILE, Tensix, tiles

Paging = tuple[int, ...]
SlotFrame = tuple[int | None, int | None]
"""The dimensions along a slot's rows and along its columns."""

FLAT: Paging = ()
MAX_PADDING = 4
"""A tensor of small matrices, or one long and narrow, stays flat where tiles would make it so many times as large."""
MAX_GAP = 512
"""So many elements take about as long to fetch as a transfer takes to start."""


class AlignedWindow(NamedTuple):
    """A window with an axis for each dimension, in elements."""

    window: Layout
    writes: bool = False
    lookup: WindowLookup | None = None


class TransferPlan(NamedTuple):
    """One way to move an access's blocks, with the tensor in `paging`. The `window` counts in the `grain`."""

    frame: SlotFrame
    grain: Grain
    window: Layout
    paging: Paging


def by_dimension(layout: Layout, dimensions: tuple[tuple[int, ...], ...]) -> Layout:
    axes = tuple(merged(layout.axes[variable][0] for variable in each) for each in dimensions)
    return Layout(layout.tensor, axes, layout.offset, layout.borders)


def frames(access: AlignedWindow, tiled: list[int]) -> list[SlotFrame]:
    """Both orientations of a block of these dimensions, first the one with the shorter steps along its rows."""
    steps = {dimension: abs(access.window.axes[dimension][-1].stride) or 2**62 for dimension in tiled}
    rows, columns = (None, None, *sorted(tiled, key=lambda dimension: -steps[dimension]))[-2:]
    return [(rows, columns), (columns, rows)]


def tiled_transfer(
    access: AlignedWindow, tiled: list[int], tensor: Tensor, paging: Paging | None
) -> TransferPlan | None:
    """With no `paging`, the tensor is paged to suit, in its own shape if that will do."""
    if access.lookup or access.window.borders or not tensor.precision.is_float or paging == FLAT:
        return None
    for frame in frames(access, tiled):
        for each in [paging] if paging else _pagings(access.window, frame, tensor):
            # A block format's padding would set the exponents that it shares with real elements.
            spoiled = access.writes and tensor.precision.is_block and each[1] % FACE
            padded = prod(map(tiles, each)) * TILE * TILE > MAX_PADDING * prod(each) and (
                prod(each) < tensor.size or each[0] > TILE * TILE
            )
            if not spoiled and (paging or not padded) and (window := _in_pages(access, frame, each)):
                return TransferPlan(frame, "tiles", window, each)
    return None


def flat_transfer(access: AlignedWindow, tiled: list[int], tensor: Tensor | None, target: Tensix) -> TransferPlan:
    frame, window = frames(access, tiled)[0], access.window
    if tensor and tensor.precision.is_float and tensor.precision.bits <= 16 and frame[1] is not None:
        *outer, run = window.axes[frame[1]]
        unit = target.alignment(tensor.tier, access.writes) // 2
        steps = [digit.stride for digit in window.digits if digit is not run]
        steps += [window.offset, run.size if outer else 0, access.lookup.stride if access.lookup else 0]
        looks_up = access.lookup and any(digit.stride for digit in access.lookup.window.axes[frame[1]])
        if run.stride == 1 and run.border < 0 and not looks_up and not any(step % unit for step in steps):
            return TransferPlan(frame, "runs", window, FLAT)
    return TransferPlan(frame, "elements", window, FLAT)


def plane_of(op: Gather | Scatter, width: int, gaps: bool) -> int:
    """The columns of the planes in which a block so wide can move by stretches of rows, or 0. With `gaps`, a gather may
    also fetch whole tiles of elements that it does not need, as it must to stride over them."""
    if not op.pitch or op.columns is None:
        return 0
    plane = width if len(op.window.axes[op.columns]) == 1 else gcd(width, op.run)
    if isinstance(op, Scatter):
        return plane * (op.pitch == plane == op.run)
    return plane * (not plane % TILE and plane <= op.pitch <= (min(plane + MAX_GAP, 4 * plane) if gaps else plane))


def _pagings(window: Layout, frame: SlotFrame, tensor: Tensor) -> Iterator[Paging]:
    """A matrix's rows are not stood on end, since each would have to be transposed back."""
    rows, columns = (None if axis is None else window.axes[axis][-1] for axis in frame)
    width = rows.stride if rows else columns.size if columns else 1
    own = (1, 1, *tensor.shape)[-2:]
    others = (tensor.size // max(width, 1), width), (rows.size if rows else 1, width)
    for height, length in (own, *others) if columns or own[0] == 1 else (own,):
        if min(height, length) > 0 and not tensor.size % (height * length):
            yield (tensor.size // length, length) if not height % TILE else (height, length)


def _in_pages(access: AlignedWindow, frame: SlotFrame, paging: Paging) -> Layout | None:
    """The window in pages, if its blocks are whole tiles. A write must own the padding of those that it touches."""
    window, (height, width) = access.window, paging
    sides, units, pages = paging, (width, 1), (tiles(width), 1)

    def page(elements: int) -> tuple[int, int, int]:
        matrix, rest = divmod(elements, height * width)
        row, column = divmod(rest, width)
        return (matrix * tiles(height) + row // TILE) * pages[0] + column // TILE, row, column

    offset, *last = page(window.offset)
    aligned = window.offset >= 0 and not last[0] % TILE and not last[1] % TILE
    axes, ragged = [], [side for side in (0, 1) if frame[side] is None]
    for number, axis in enumerate(window.axes):
        digits = []
        for position, digit in enumerate(axis, 1):
            if number in frame and position == len(axis):
                side = frame.index(number)
                aligned &= digit.stride == units[side] and (len(axis) == 1 or not digit.size % TILE)
                last[side] += digit.size - 1
                ragged += [side] * bool(digit.size % TILE)
                digits.append(Digit(tiles(digit.size), pages[side]))
            else:
                stride, *steps = page(digit.stride)
                aligned &= digit.stride >= 0 and not steps[0] % TILE and not steps[1] % TILE
                last = [at + step * (digit.size - 1) for at, step in zip(last, steps, strict=True)]
                digits.append(Digit(digit.size, stride))
        axes.append(tuple(digits))
    if not aligned or last[0] >= height or last[1] >= width:
        return None
    for side in ragged if access.writes else ():
        length = 1 if (dimension := frame[side]) is None else window.shape[dimension]
        if page(window.offset)[1 + side] + length != sides[side]:
            return None
    return Layout(window.tensor, tuple(axes), offset)
