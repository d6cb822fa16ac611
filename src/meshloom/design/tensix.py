"""What a Tensix design adds: the operations of a core's three engines, and the mapper's choices.

Sizes and places count 32x32 tiles. A `Buffer` is a circular buffer, of which each of its cores has a copy at one
address. On its channel the writer's wait and signal are a reserve and a push, and the reader's a wait and a pop. An
operation works on the slots that its engine has reserved or waited for, which it sees stacked one below the other.

A channel with no buffer is a multicast's handshake. A credit says that a receiver has reserved a slot, and the
token that the block is there.
"""

from typing import Annotated, Literal

from msgspec import Meta

from meshloom.design.access import Affine
from meshloom.ir.gemm import Gemm
from meshloom.ir.precision import Precision
from meshloom.ir.record import Node, Record
from meshloom.ir.workload import Fidelity

Pair = tuple[int, int]
Triple = tuple[int, int, int]
PositiveCount = Annotated[int, Meta(ge=1, le=2**32)]
Sides = tuple[PositiveCount, PositiveCount]

FP32_TERMS = 3
"""TF32 has 11 significant bits, so this many of them add up to any fp32 number."""


PRODUCT_BUFFERS = ("a", "b", "bias_row", "a_upright", "sums", "out")
"""A product's circular buffers. A, B and the bias are read into the first three."""
PRODUCT_COUNTERS = {
    "batch": ("batches", ""),
    "block_row": ("block_rows", "block_height"),
    "block_col": ("block_cols", "block_width"),
    "chunk": ("chunks", "chunk_depth"),
    "strip": ("strips", "subblock_height"),
    "subblock": ("subblocks", "subblock_width"),
    "k": ("chunk_depth", ""),
    "term": ("bias_terms", ""),
}
"""A product's counters, with what a kernel calls the trip count of each, and its step where that is not 1."""
PRODUCT_ARGUMENTS = ("first_batch", "first_row", "first_col")
"""Where a core's part of a product starts."""


def is_transposed(gemm: Gemm, tensor: str) -> bool:
    return {"A": gemm.transpose_a, "B": gemm.transpose_b}.get(tensor, False)


class Fanout(Record, frozen=True):
    """The rectangle that an engine multicasts to, as the NOC call takes it: (x, y) of the corner that the packet
    reaches first, of the one that it reaches last, and the number of cores in it besides the sender."""

    start: Pair
    end: Pair
    num_dests: int

    def sites(self, columns: int, noc: int) -> list[int]:
        """Those inside it, on a mesh of so many columns. It has none if its corners do not suit the NOC."""
        (x0, y0), (x1, y1) = (self.end, self.start) if noc else (self.start, self.end)
        return [y * columns + x for y in range(y0, y1 + 1) for x in range(x0, x1 + 1)]


class Movement(Node, frozen=True):
    """Opens a movement engine's program, with all that differs from core to core. Addresses may use the run-time
    `arguments` as they use counters."""

    processor: Literal[0, 1]
    noc: Literal[0, 1]
    arguments: dict[str, int] = {}
    fanout: Fanout | None = None


class TileRead(Node, tag="read", frozen=True):
    """Starts to fill a slot from the block of a tensor at `origin` (batch, row, column), short of `limit`.

    Of a `transposed` tensor, each tile lands in its logical place, but keeps its rows and columns exchanged.
    """

    tensor: str
    buffer: str
    origin: tuple[Affine, Affine, Affine]
    limit: Triple
    transposed: bool = False


class TileWrite(Node, tag="write", frozen=True):
    """Starts to copy a slot to the block of a tensor at `origin`, short of `limit`."""

    tensor: str
    buffer: str
    origin: tuple[Affine, Affine, Affine]
    limit: Triple


class TilePreload(Node, frozen=True):
    """Fills rows of the first slot of a `buffer` of the next call from that call's `tensor`, and then multicasts them
    if it has a `fanout`. No core uses that room meanwhile, so there is no handshake.

    The slot has the sides `slot`. Its tile (`top` + i, j), short of `shape`, is page `first` + i * `pitch` + j.
    """

    tensor: str
    buffer: str
    precision: Precision
    slot: Pair
    pitch: int
    top: int
    first: int
    shape: Pair
    fanout: Fanout | None


class ZeroPadding(Node, frozen=True):
    """Clears a slot's elements along `axis` from `length` to the end of that tile."""

    buffer: str
    axis: Literal[0, 1]
    length: int
    transposed: bool = False


class SpreadRow(Node, frozen=True):
    """Copies the first row of elements of each tile of a slot to its other rows.

    With `split`, the slot is `FP32_TERMS` tiles high, and each row of tiles first gets half of one TF32 term of the
    values at its top. Added to DST, these give all of an fp32 value without the direct path.
    """

    buffer: str
    split: bool = False


class Multicast(Node, frozen=True):
    """Starts to copy a slot to the same address on the cores of the engine's fanout."""

    buffer: str


class NocBarrier(Node, tag="barrier", frozen=True):
    """Waits until reads have landed, until writes have left L1 (a flush), or until everything sent has arrived."""

    kind: Literal["read", "flush", "all"]


class Math(Node, frozen=True):
    """Opens a compute engine's program. `accumulator` is the format of its DST registers. A mask by place may use the
    run-time `arguments`."""

    fidelity: Fidelity
    accumulator: Precision
    arguments: tuple[tuple[str, int], ...] = ()


class Acquire(Node, frozen=True):
    """Takes a cleared half of DST."""


class Unpacker(Node, frozen=True):
    """Sets the unpacker and the matrix unit to multiply, as they do at first, or to load from `buffer`. To "add"
    is to add a tile to DST twice, since the matrix unit's addition takes two."""

    mode: Literal["multiply", "copy", "transpose", "add"]
    buffer: str = ""


class TileLoad(Node, tag="load", frozen=True):
    """Brings `shape` tiles into DST, in the way that the unpacker is set to. With `repeat`, every row of them comes
    from the buffer's one row.

    On its usual path the unpacker cuts fp32 to TF32 and cannot take int32. `direct` goes round it.
    """

    buffer: str
    row: Affine
    column: Affine
    shape: Pair
    direct: bool = False
    repeat: bool = False


class Multiply(Node, frozen=True):
    """Adds to DST the product of rows of `a` and columns of `b`, over their first `steps` tiles of K."""

    a: str
    b: str
    row: Affine
    column: Affine
    shape: Pair
    steps: int
    transpose_b: bool = False


class Packer(Node, frozen=True):
    """Sets the packer to a buffer's format. It may add to what L1 holds, and clamp at zero before it does."""

    buffer: str
    accumulate: bool = False
    relu: bool = False


class Pack(Node, frozen=True):
    """Hands DST to the packer, which stores `shape` tiles and frees it."""

    buffer: str
    row: Affine
    column: Affine
    shape: Pair


MovementOp = Movement | TileRead | TileWrite | TilePreload | ZeroPadding | SpreadRow | Multicast | NocBarrier
ComputeOp = Math | Acquire | Unpacker | TileLoad | Multiply | Packer | Pack
TensixOp = MovementOp | ComputeOp

PartialSums = Literal["dst", "packer", "reload"]
"""How a partial sum outlives a chunk: it stays in DST, the packer adds to it in L1, or it is spilled and reloaded."""


class TensixSchedule(Node, frozen=True):
    """The mapper's choices for a product.

    A team is a rectangle of `team` (rows, columns) cores that shares one product of the batch; `teams` of them
    fill the mesh row by row. A team cuts C into `split` (rows, columns) parts. Where that is not its own shape, it is
    one line folded into a rectangle: a 1-D multicast. Each core makes its part a `block` at a time, from K chunks of
    `chunk`.

    A travels on `a_noc` and B on the other. C leaves on `c_noc`, from the engine that feeds that NOC's operand. Cores
    that load neither operand exchange their NOCs from column `swap_from` of their team on, which spreads the writes.

    The bias reaches DST as `bias_terms` terms. Up to `out_strips` strips of C wait in L1 to be written.
    """

    team: Sides
    teams: PositiveCount
    split: Sides
    block: Sides
    chunk: PositiveCount
    subblock: Sides
    a_noc: Literal[0, 1]
    c_noc: Literal[0, 1]
    swap_from: PositiveCount
    fidelity: Fidelity
    accumulator: Precision
    carry: PartialSums
    bias_terms: PositiveCount = 1
    out_strips: PositiveCount = 2

    @property
    def cores(self) -> int:
        return self.teams * self.team[0] * self.team[1]
