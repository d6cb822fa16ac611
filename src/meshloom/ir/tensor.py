"""An array in one of the chip's memory tiers."""

from math import prod
from typing import Literal

from meshloom.ir.precision import Precision
from meshloom.ir.record import Record


class Tensor(Record, frozen=True):
    """An array that outlives a phase, in row-major order. An output or a temporary starts as zeros.

    `tier` is where it lives: sram, hbm or ddr. A `weight` is an input that stays the same from run to run.
    """

    name: str
    precision: Precision
    shape: tuple[int, ...]
    role: Literal["input", "output", "inout", "temporary"]
    tier: str = ""
    weight: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)
