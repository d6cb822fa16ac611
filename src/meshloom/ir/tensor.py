"""An array in one of the chip's memory tiers."""

from math import ceil, prod
from typing import Literal

from meshloom.ir.precision import Precision
from meshloom.ir.record import Record


class Tensor(Record, frozen=True):
    """An array that outlives a phase, in row-major order. An output or a temporary starts as zeros.

    `tier` is where it lives: sram, hbm or ddr. A `weight` is an input that stays the same from run to run.

    On a chip that stores tensors in pages, `paging` is the rows and columns of the matrices that are cut into tiles, or
    empty for a flat tensor, and None until that is chosen. One in sram has a `shard` of so many pages on each core,
    within an `arena` of so many bytes that all such tensors take turns in.
    """

    name: str
    precision: Precision
    shape: tuple[int, ...]
    role: Literal["input", "output", "inout", "temporary"]
    tier: str = ""
    weight: bool = False
    paging: tuple[int, ...] | None = None
    shard: int = 0
    arena: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return ceil(self.size * self.precision.bytes)

    @property
    def comes_in(self) -> bool:
        return self.role in ("input", "inout")

    @property
    def goes_out(self) -> bool:
        return self.role in ("output", "inout")
