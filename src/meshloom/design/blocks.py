"""Operations on whole blocks: moves and block products.

No operation names the other end of a net. An input gets whatever the route into it carries.
"""

from meshloom.design.access import Access, Affine, Range
from meshloom.design.cells import Cell, Operand, Send
from meshloom.ir.layout import Layout
from meshloom.ir.precision import Precision
from meshloom.ir.record import Node, Record
from meshloom.ir.workload import Dataflow


class ElementIndex(Record, frozen=True):
    """Counters that follow a block: for each element, the address that `layout` gives it in a box at `origin`."""

    layout: Layout
    origin: tuple[Affine, ...]


class RowFold(Node, frozen=True):
    """Combines its one argument along each row of the block by `op`, in an accumulator on each lane. The lanes are
    combined once a row, at the operation's latency for each level of a tree. Its value, a single column, is only
    sent."""

    id: int
    op: str
    args: tuple[Operand, ...]
    unit: int
    stage: int


class StreamCells(Record, frozen=True):
    """Cells on a move's path, which work on one element of each of its reads at a time. A read of a single
    column, beside wider ones, is held for its whole row.

    A unit's cells are listed together, and after those of the units that feed it. An element enters a unit when all
    its inputs have come, so a cell's `time` is its `stage`. Each of `sends` is one value on the vector network.
    `Index(n)` is number n of `positions`. Integers wrap at `width` bits, and floats are fp32.
    """

    cells: tuple[Cell | RowFold, ...]
    sends: tuple[Send, ...]
    width: int = 32
    positions: tuple[ElementIndex, ...] = ()

    @property
    def units(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(cell.unit for cell in self.cells))


class Move(Node, frozen=True):
    """Streams blocks from `reads` to `writes`, `lanes` elements a cycle at most."""

    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    lanes: int
    through: StreamCells | None = None


class Multiplier(Record, frozen=True):
    """One compute unit of a block product, and its input ports.

    It has an accumulator for each pair of an `a` and a `b` stream. Its block is the `a` blocks stacked, times the
    `b` blocks side by side. As it drains through output 0, it adds the block on port `addend`.
    """

    unit: int
    a: tuple[int, ...]
    b: tuple[int, ...]
    addend: int | None = None


class Product(Node, frozen=True):
    """Memory units stream `reads` to a grid of multipliers in lockstep, and keep what drains as `writes`.

    Boxes are [1, rows, columns]. Each cycle an accumulator takes `lanes` = (m, n, k) multiply-adds, so a block is
    covered in passes of m x n results. Outside `drain` the accumulators hold their sums, which takes a block of one
    pass; with no `drain` they always drain. Within `short`, the first `skip` steps of the reduction are left out.
    A multiplier comes after the one that feeds its addend.

    Weight-stationary lanes are (1, n, k): each of k stages holds n weights, the rows stream by, and their partial sums
    enter on the addend and go round through the buffer that the product both reads and writes.
    """

    reads: tuple[Access, ...]
    multipliers: tuple[Multiplier, ...]
    writes: tuple[Access, ...]
    dataflow: Dataflow
    lanes: tuple[int, int, int]
    accumulator: Precision
    drain: Range | None = None
    short: Range | None = None
    skip: int = 0
