"""What a fused group of operations adds to a Tensix core's engines.

A group's iterators are gathered into dimensions. A *tiled* dimension runs along the rows or the columns of tiles, a
block of tiles at a time. Any other is taken one index at a time. A slot holds a block of at most two tiled dimensions;
along an axis that has none, only its first row or column of elements means anything.

The movement engines gather blocks and scatter them. The compute engine makes each block in one sweep through DST.
"""

import struct
from collections.abc import Mapping
from functools import cache
from typing import Literal, NamedTuple

from meshloom.design.access import Affine
from meshloom.ir.layout import Layout
from meshloom.ir.record import Node, Record
from meshloom.target.tensix import TILE

Grain = Literal["tiles", "runs", "elements"]
"""What a transfer moves: whole tiles of a tiled tensor; aligned runs of a flat one, to or from a slot in row-major
order; or a flat tensor's elements, which the engine's processor copies one by one."""

CACHE_LINES, LINE_BYTES, CACHE_TILES = 113, 256, 16
"""An engine reads single elements through a direct-mapped cache, which takes so many bf16 tiles of L1."""

ZERO_BYTES = 512
"""The firmware keeps so many zeros in L1, which a gather copies over a run outside its borders, if that is long."""


def cache_of(processor: int) -> str:
    """The buffer that a movement engine keeps its cache in."""
    return f"cache{processor}"


class FloatImmediate(Record, frozen=True):
    """An fp32 number by its bits, or else the graph's scalar of that name."""

    bits: int = 0
    scalar: str = ""

    @classmethod
    def of(cls, value: float) -> "FloatImmediate":
        finite = abs(value) < 2.0**128 - 2.0**103
        return cls(int.from_bytes(struct.pack(">f", value if finite else value * float("inf"))))

    @property
    def value(self) -> float:
        return float(struct.unpack(">f", self.bits.to_bytes(4))[0])

    @property
    def has_reciprocal(self) -> bool:
        """Whether it is a constant, and one over it is a normal number."""
        return not self.scalar and 2.0**-126 <= abs(self.value) <= 2.0**126


class WindowLookup(Record, frozen=True):
    """Moves an address by `stride` for each unit of the integer that `window` addresses, as a graph's `Lookup` does."""

    window: Layout
    stride: int
    limit: int


class _Transfer(Node, frozen=True):
    """Moves a block of `window`, short of its edges. That has an axis for each dimension, and counts in `grain`s'
    pages or elements. `origin` counts blocks along the axes `rows` and `columns`, and indexes along the others.

    With a `plane`, the slot holds the block in planes of so many columns, one after another, whose rows lie as far
    apart as they do in the tensor. So a stretch of rows needs one address and one transfer, gaps and all.

    One that is `in_place` moves nothing. Its circular buffer is laid over the start of each core's shard of the tensor,
    where the blocks already lie in the order that they are taken.
    """

    window: Layout
    buffer: str
    origin: tuple[Affine, ...]
    rows: int | None
    columns: int | None
    grain: Grain
    plane: int = 0
    in_place: bool = False

    @property
    def run(self) -> int:
        """How many elements along a row lie side by side, and need only one address."""
        if self.columns is None or (self.lookup and any(d.stride for d in self.lookup.window.axes[self.columns])):
            return 1
        last = self.window.axes[self.columns][-1]
        return last.size if last.stride == 1 and (last.border < 0 or last.step == 1) else 1

    @property
    def pitch(self) -> int:
        """The step from one row of the window to the next, if a slot's rows could lie so far apart too; or else 0."""
        if self.grain != "runs" or self.lookup or self.rows is None:
            return 0
        last = self.window.axes[self.rows][-1]
        return last.stride if last.stride > 0 and not last.stride % TILE and last.step >= 0 else 0

    def block(self, slot: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns that a slot of that many holds, in elements or in tiles."""
        return (slot[0], slot[1] * self.plane // self.pitch) if self.plane else slot

    def is_narrow(self, slot: tuple[int, int]) -> bool:
        """Whether the slot holds only a part of each of a flat tensor's rows."""
        return self.pitch == self.run > slot[1] * TILE

    def spacing(self, slot: tuple[int, int]) -> tuple[int, int]:
        """In place, the tiles from one row of a slot to the next, and from one slot to the next. Blocks that are
        narrower than the tensor lie side by side, and in a flat one a step of a tile is then `TILE` elements."""
        rows, columns = slot
        if self.is_narrow(slot):
            return self.pitch // TILE, columns
        tall = self.grain == "tiles" and self.rows is not None and rows > 1
        pitch = self.window.axes[self.rows or 0][-1].stride if tall else columns
        return pitch, rows * columns if pitch == columns else columns

    @property
    def lookup(self) -> WindowLookup | None:
        return None

    @property
    def cached(self) -> bool:
        """Whether it needs its engine's cache."""
        return bool(self.lookup or (self.grain == "elements" and self.window.tensor))


class Gather(_Transfer, frozen=True):
    """Starts to fill a slot. Outside the window's borders an element is `fill`.

    Of an integer only byte number `byte` of its magnitude is taken, with its sign and its weight, which bf16 holds
    exactly. A window on no tensor gives its own addresses.

    The first block of one that is `preloaded` is neither read nor multicast: the call before has put it in the buffer,
    which lies in the arena.
    """

    fill: FloatImmediate = FloatImmediate()
    byte: int | None = None
    lookup: WindowLookup | None = None
    preloaded: bool = False


class Scatter(_Transfer, frozen=True):
    """Starts to copy a slot out. An integer tensor is given from fp32."""


class Unpack(Node, frozen=True):
    """Brings a slot's tile into a register: as it is, from the mirrored place and transposed, or with its first
    column or element repeated. With `add` the matrix unit adds it to the register, which it first cuts to TF32. With
    `minus` it subtracts from each column of the tile the first column of that slot, which has the same format.

    A slot with one row of tiles serves for every row. One in row-major order is read by "tilize", and may be in planes
    of `plane` columns. On Blackhole that leaves DST in an order which only element-wise work can keep to.
    """

    register: int
    buffer: str
    mode: Literal["copy", "transpose", "column", "element", "tilize"] = "copy"
    add: bool = False
    minus: str = ""
    plane: int = 0


class Fill(Node, frozen=True):
    register: int
    value: FloatImmediate


class Vector(Node, frozen=True):
    """One of `VECTOR_OPS`, on registers and at most one immediate. With one register it works in place. One of the
    `EXTREMES` may take further registers, from left to right."""

    op: str
    register: int
    operands: tuple[int | FloatImmediate, ...]

    @property
    def operations(self) -> int:
        """On each element."""
        return len(self.operands) - 1 if self.op in EXTREMES else 1

    @property
    def is_extreme(self) -> bool:
        """Whether it is the maximum or the minimum of registers."""
        return self.op in EXTREMES and all(isinstance(each, int) for each in self.operands)


class Mask(Node, frozen=True):
    """Sets to `value` a register's rows (axis 0) or columns from `length` on, in the block number `block`."""

    register: int
    axis: Literal[0, 1]
    block: Affine
    length: int
    value: FloatImmediate


class Hide(Node, frozen=True):
    """Sets to `value` a register's elements at which any of the `tests` is negative, as a causal mask does.

    A test is a form of the element's place along dimension n, named "#n", and of scalars, as a loop's guards are. Along
    the `rows` and the `columns` its coefficient is -1, 0 or 1. `origin` is as a transfer's.
    """

    register: int
    tests: tuple[Affine, ...]
    origin: tuple[Affine, ...]
    rows: int | None
    columns: int | None
    value: FloatImmediate

    def planes(self, height: int, width: int) -> list[tuple[Affine, int, int]]:
        """Each test at the first element of a slot with these sides, and its steps down and across."""
        sides = {self.rows: height, self.columns: width}
        firsts = {f"#{n}": origin.times(sides.get(n, 1)) for n, origin in enumerate(self.origin)}
        return [
            (test.substituted(firsts), test.coefficient(f"#{self.rows}"), test.coefficient(f"#{self.columns}"))
            for test in self.tests
        ]


class Contract(Node, frozen=True):
    """The matrix unit adds to a register the product of the slots of `a` and `b`.

    One of them may hold only the first half of its block along the sum, and the buffer `rest` the second. So each
    movement engine can bring a half. A half's origin counts halves.
    """

    register: int
    a: str
    b: str
    rest: str = ""

    def pairs(self, shapes: Mapping[str, tuple[int, int]]) -> list[tuple[str, str]]:
        """The buffers that are multiplied in turn, each over the length that both have."""
        second = (self.rest, self.b) if shapes[self.a][1] < shapes[self.b][0] else (self.a, self.rest)
        return [(self.a, self.b), *[second] * bool(self.rest)]

    def depth(self, shapes: Mapping[str, tuple[int, int]]) -> int:
        """The tiles along the sum."""
        return max(shapes[self.a][1], shapes[self.b][0])


class ByRow(Node, frozen=True):
    """The matrix unit combines each row of the slot of `a` with the first row of that of `b`. Sums replace the
    register, and products are added to it. An `a` of one tile serves for all: with zeros, that repeats b's row."""

    op: Literal["fadd", "fmul"]
    register: int
    a: str
    b: str


class Reduce(Node, frozen=True):
    """Folds the rows (axis 0) or the columns of a slot into the first of a register, after the `mask` of that axis. It
    overwrites the next register."""

    op: Literal["fadd", "fmax", "fmin"]
    register: int
    buffer: str
    axis: Literal[0, 1]
    mask: Mask | None = None


TileStep = Unpack | Fill | Vector | Mask | Hide | Contract | ByRow | Reduce


class DstSweep(Node, tag="sweep", frozen=True):
    """Makes the reserved slot of `buffer`, a subblock at a time: clears DST, runs `steps`, and packs register 0. A
    register is one subblock of DST. The packer may add to what the slot holds, or clamp at zero and then also at a
    `ceiling`, which is a bf16 number. With `flatten` it stores the block in row-major order, which may be in
    planes of `plane` columns. It may make only number `piece` of so many equal `pieces`, side by side."""

    buffer: str
    steps: tuple[TileStep, ...]
    accumulate: bool = False
    relu: bool = False
    ceiling: FloatImmediate | None = None
    flatten: bool = False
    plane: int = 0
    piece: int = 0
    pieces: int = 1

    def swept(self, slot: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns that it makes of a slot with so many."""
        return slot[0], slot[1] // self.pieces

    @property
    def tilizes(self) -> bool:
        return any(isinstance(step, Unpack) and step.mode == "tilize" for step in self.steps)

    def prepares_once(self, shapes: Mapping[str, tuple[int, int]]) -> bool:
        """Whether its units are set up before its first subblock alone, and not again for each step. So they are for
        a lone step, and for an extreme of slots that are all tilized alike."""
        if len(self.steps) == 1:
            return isinstance(self.steps[0], Unpack | Contract | ByRow)
        loads = [step for step in self.steps if not (isinstance(step, Vector) and step.is_extreme)]
        ways = {isinstance(s, Unpack) and s.mode == "tilize" and (s.plane, shapes[s.buffer]) for s in loads}
        return len(ways) == 1 and all(ways)


GroupOp = Gather | Scatter | DstSweep

VECTOR_OPS = {
    **dict.fromkeys(("fadd", "fsub", "fmul", "fdiv", "fmin", "fmax", "feq", "fne", "flt", "fle", "fpow"), 2),
    **dict.fromkeys(("fneg", "fabs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos"), 1),
    **dict.fromkeys(("ffloor", "frint", "ftoi", "round_bf16", "round_tf32"), 1),
    **dict.fromkeys(("and", "or", "xor"), 2),
    "fselect": 3,
}
"""What the vector unit does, and to how many operands. All but "round_tf32" are those of `ir.ops.OPS`. The
bitwise ones take integers up to `STORED_EXACT`."""

EXTREMES = ("fmax", "fmin")

IMMEDIATES: dict[str, tuple[int, ...]] = dict.fromkeys(("fadd", "fmul", "fdiv", "fmin", "fmax", "feq", "fne"), (1,))
IMMEDIATES |= dict.fromkeys(("fsub", "flt", "fle"), (0, 1))
"""The operands that may be an immediate. A division by one is a product with its reciprocal."""

FloatFormula = int | float | tuple[object, ...]
_QUOTIENT = ("ffloor", ("fdiv", ("fadd", 0, 0.5), 1))
IN_FLOATS: dict[str, FloatFormula] = {
    **{op: (f"f{op}", 0, 1) for op in ("add", "sub", "mul", "min", "max", "eq", "ne", "lt", "le")},
    **{f"w{op}": (f"f{op}", 0, 1) for op in ("add", "sub", "mul")},
    **dict.fromkeys(("mac", "fmac"), ("fadd", ("fmul", 0, 1), 2)),
    "select": ("fselect", 0, 1, 2),
    "pymax": ("fmax", 0, 1),
    "pymin": ("fmin", 0, 1),
    "itof": ("fmul", 0, 1.0),
    "round_fp32": 0,
    "floordiv": _QUOTIENT,
    "mod": ("fsub", 0, ("fmul", _QUOTIENT, 1)),
}
"""Other operations as formulas of those, in which an integer is an operand's number and a float is itself. They hold
for integers up to `EXACT`, and the divisions only of one up to `STORED_EXACT` by a positive constant."""

EXACT, UNPACKED_EXACT, BF16_EXACT, STORED_EXACT = 2**24, 2**11, 2**8, 2**22 - 1
"""Up to these, integers are exact in DST, through the unpacker and in bf16, and may be in a tensor."""


class GroupSchedule(Node, frozen=True):
    """The mapper's choices for a group.

    Each of the `dimensions` lists index variables, the most significant first, and `blocks` has the tiles of its
    block, or 0 if it is not tiled. `variables` are their sizes, and `iterators` spells each iterator of each operation
    in them. The checker takes these as hints. `banked` tensors are sharded over the DRAM banks, in so many rows and
    columns of tiles, and each shard is read only by cores beside its bank.
    """

    variables: tuple[int, ...]
    iterators: tuple[tuple[tuple[int, ...], ...], ...]
    dimensions: tuple[tuple[int, ...], ...]
    blocks: tuple[int, ...]
    banked: dict[str, tuple[int, int]] = {}


def factor_buffers(sweep: DstSweep) -> list[tuple[str, str]]:
    """The operands of each of its products on the matrix unit, first the one of which a pass takes more bits."""
    products = [(step.a, step.b) for step in sweep.steps if isinstance(step, Contract)]
    return products + [(step.b, step.a) for step in sweep.steps if isinstance(step, ByRow) and step.op == "fmul"]


class Subblocks(NamedTuple):
    """Those of one shape in a slot, by the rows and the columns of tiles that they start at."""

    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.step, self.columns.step

    @property
    def number(self) -> int:
        return len(self.rows) * len(self.columns)


def subblocks(sweep: DstSweep, slot: tuple[int, int], dst_tiles: int) -> tuple[Subblocks, ...]:
    """Smaller ones may finish the slot's edges. Each shape has its own code, so that is not done with the vector unit's
    long routines, and the packer flattens rows only in equal pieces."""
    folds = any(isinstance(step, Reduce) for step in sweep.steps)
    area = 1 if folds else max(1, dst_tiles // (1 + max((step.register for step in sweep.steps), default=0)))
    ragged = not any(isinstance(step, Vector) for step in sweep.steps)
    slot = sweep.swept(slot)
    return _fewest(
        slot, area, (0 if ragged else slot[0], sweep.plane // TILE or (0 if ragged and not sweep.flatten else slot[1]))
    )


@cache
def _fewest(slot: tuple[int, int], area: int, divided: tuple[int, int]) -> tuple[Subblocks, ...]:
    """Of the cuts with the fewest subblocks, that with the fewest shapes, and then the squarest. Each side
    must divide its entry of `divided`, as any divides 0."""

    def starts(length: int, side: int) -> list[range]:
        whole = length - length % side
        return [range(0, whole, side), *[range(whole, length, length - whole or 1)] * (whole < length)]

    heights, widths = (
        [side for side in range(1, min(area, length) + 1) if not whole % side]
        for length, whole in zip(slot, divided, strict=True)
    )
    cuts = (
        tuple(Subblocks(rows, columns) for rows in starts(slot[0], height) for columns in starts(slot[1], width))
        for height in heights
        for width in widths
        if height * width <= area
    )
    return min(cuts, key=lambda cut: (sum(each.number for each in cut), len(cut), -min(cut[0].shape)))
