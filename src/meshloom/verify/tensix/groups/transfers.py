"""Which elements a gather or a scatter moves, and that the chip can move them so."""

from meshloom.design.design import Buffer
from meshloom.design.tensix_groups import Gather, Scatter
from meshloom.ir.layout import Layout
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.target.tensix import TILE, Tensix, tiles
from meshloom.verify.findings import require
from meshloom.verify.tensix.groups.symbols import PointAddress, walk_of

MAX_ELEMENTS = 2**31
"""An engine works out addresses in 32 bits."""


def flat_address(window: Layout, sizes: list[int]) -> PointAddress:
    walks = tuple(walk_of((d.size, d.stride, d.border, d.step) for d in axis) for axis in window.axes)
    lengths = zip(window.shape, sizes, walks, strict=True)
    require(all(own == size for own, size, walk in lengths if walk), f"has a window of '{window.tensor}' cut short")
    return PointAddress(window.tensor, window.offset, walks, window.borders)


def address_of(
    op: Gather | Scatter, tensor: Tensor | None, buffer: Buffer, sizes: list[int], target: Tensix
) -> PointAddress:
    """A gather from no `tensor` gives its own addresses."""
    reads, name = isinstance(op, Gather), op.window.tensor
    require(not tensor or tensor.size < MAX_ELEMENTS, f"addresses '{name}' past 32 bits")
    require(reads or not op.window.borders, f"writes '{name}' through borders")
    known = all(digit.border < len(op.window.borders) for digit in op.window.digits)
    require(known, f"walks '{name}' along a border that it lacks")
    floats = tensor is not None and tensor.precision.is_float
    require(not isinstance(op, Gather) or (op.byte is None) == floats, f"takes '{name}' for another kind of number")
    if op.grain == "tiles":
        require(tensor and tensor.paging and floats, f"takes '{name}' for tiles of floats, which it is not")
        assert tensor
        require(buffer.precision is tensor.precision, f"keeps '{name}' in a buffer of another format")
        require(not op.lookup and not op.window.borders, f"bends the tiles of '{name}'")
        return _from_pages(op, tensor, sizes)
    require(not tensor or tensor.paging == (), f"takes '{name}' for flat, which it is not")
    wide = tensor is not None and (tensor.precision is Precision.Fp32 or not (floats or reads))
    known = not tensor or not floats or tensor.precision in (Precision.Fp32, *target.precisions)
    require(
        known and buffer.precision is (Precision.Fp32 if wide else Precision.Bf16), f"misreads the format of '{name}'"
    )
    if op.grain == "runs":
        require(floats and not wide and op.columns is not None and op.run > 1, f"has no runs of '{name}' to move")
        assert tensor and op.columns is not None
        *outer, run = op.window.axes[op.columns]
        steps = [
            digit.stride for n, axis in enumerate(op.window.axes) for digit in (outer if n == op.columns else axis)
        ]
        steps += [op.window.offset, run.size * bool(outer), op.lookup.stride if op.lookup else 0]
        require(run.border < 0, f"moves runs of '{name}' that a border may cut")
        unit = target.alignment(tensor.tier, not reads)
        require(
            not any(2 * step % unit for step in steps), f"moves runs of '{name}' that are not aligned to {unit} bytes"
        )
    return flat_address(op.window, sizes)


def checked_pitch(op: Gather | Scatter, width: int) -> int:
    """How far apart the rows of a plane lie, in a block so wide. Each plane must lie within one run, and a write must
    own all that is between its rows."""
    name = op.window.tensor
    require(op.grain == "runs" and not op.lookup and op.rows is not None, f"has no rows of '{name}' to move at once")
    assert op.rows is not None and op.columns is not None
    (*outer, run), row = op.window.axes[op.columns], op.window.axes[op.rows][-1]
    whole = op.plane > 0 and not (op.plane % TILE or row.stride % TILE or width % op.plane)
    within = whole and op.plane <= row.stride and row.step >= 0 and not (outer and run.size % op.plane)
    require(within, f"has planes that do not lie as '{name}' does")
    owned = op.plane == row.stride and not run.size % op.plane
    require(isinstance(op, Gather) or owned, f"writes the gaps between its rows over '{name}'")
    return row.stride


def _from_pages(op: Gather | Scatter, tensor: Tensor, sizes: list[int]) -> PointAddress:
    """Follows each digit in matrices, rows and columns, none of which may carry into the next."""
    assert tensor.paging
    height, width = tensor.paging
    require(min(height, width) > 0 and not tensor.size % (height * width), f"'{tensor.name}' is not whole matrices")

    def place(page: int) -> tuple[int, int, int]:
        require(page >= 0, f"walks backwards over the tiles of '{tensor.name}'")
        rest, column = divmod(page, tiles(width))
        matrix, row = divmod(rest, tiles(height))
        return (matrix * height + row * TILE) * width + column * TILE, row * TILE, column * TILE

    offset, *first = place(op.window.offset)
    last, lengths, walks = list(first), [1, 1], []
    for number, axis in enumerate(op.window.axes):
        steps = [(digit.size, *place(digit.stride)) for digit in axis]
        if number in (op.rows, op.columns):
            side = int(number == op.columns)
            size, *_ = steps.pop()
            require(axis[-1].stride == (tiles(width), 1)[side], f"skips tiles of '{tensor.name}'")
            require(op.window.shape[number] == tiles(sizes[number]), f"has a window of '{tensor.name}' cut short")
            require(not steps or not sizes[number] % TILE, f"takes padding of '{tensor.name}' for elements")
            lengths[side] = size * TILE if steps else sizes[number]
            steps.append((lengths[side], (width, 1)[side], 1 - side, side))
        else:
            require(
                op.window.shape[number] == sizes[number] or not any(d.stride for d in axis), "has a window cut short"
            )
        for size, _, rows, columns in steps:
            last = [last[0] + (size - 1) * rows, last[1] + (size - 1) * columns]
        walks.append(walk_of((size, stride, -1, 0) for size, stride, _, _ in steps))
    require(last[0] < height and last[1] < width, f"takes padding of '{tensor.name}' for elements")
    for start, length, edge in zip(first, lengths, tensor.paging, strict=True) if isinstance(op, Scatter) else ():
        require(not length % TILE or start + length == edge, f"writes its padding over elements of '{tensor.name}'")
    return PointAddress(tensor.name, offset, tuple(walks), ())
