"""A product as a Tensix chip sees it: sizes in tiles, formats, and where each tensor lives."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from meshloom.design.tensix import PartialSums, TensixSchedule, Triple
from meshloom.ir.gemm import Gemm
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div
from meshloom.target.tensix import TILE, tile_bytes, tiles


class TensixProblem(NamedTuple):
    """`sharded` names the tensors that live in L1. With `padded_k`, K ends inside a tile."""

    batch: int
    m: int
    n: int
    k: int
    a: Precision
    b: Precision
    c: Precision
    sharded: frozenset[str]
    padded_k: bool
    transpose_a: bool
    bias: bool
    relu: bool

    @classmethod
    def of(cls, gemm: Gemm, tiers: Mapping[str, str]) -> "TensixProblem":
        return cls(
            gemm.batch,
            tiles(gemm.m),
            tiles(gemm.n),
            tiles(gemm.k),
            gemm.precision("A"),
            gemm.precision("B"),
            gemm.precision("C"),
            frozenset(name for name, tier in tiers.items() if tier == "sram"),
            gemm.k % TILE != 0,
            gemm.transpose_a,
            gemm.bias,
            gemm.relu,
        )

    @property
    def extents(self) -> dict[str, Triple]:
        """Each tensor's logical batch, rows and columns."""
        batch, m, n, k = self[:4]
        return {"A": (batch, m, k), "B": (batch, k, n), "C": (batch, m, n)} | ({"bias": (1, 1, n)} if self.bias else {})

    def precision(self, tensor: str) -> Precision:
        return self.a if tensor == "A" else self.b if tensor == "B" else self.c

    def bytes(self, tensor: str) -> int:
        return prod(self.extents[tensor]) * tile_bytes(self.precision(tensor))

    @property
    def multiplied_a(self) -> Precision:
        """The format in which A reaches the multiplier. Transposing a block format would regroup its exponents, so it
        is widened to bf16, which holds it exactly."""
        return Precision.Bf16 if self.transpose_a and self.a.is_float else self.a

    def finishes(self, carry: PartialSums, accumulator: Precision) -> bool:
        """Whether the packer's sums need a last pass through DST, to change their format or to be clamped."""
        return carry == "packer" and (self.c is not accumulator or self.relu)

    def loads_directly(self, accumulator: Precision) -> bool:
        """Whether C is so wide that it would show a value's being cut to TF32 on its way into DST."""
        return self.c is accumulator and accumulator.bits == 32

    def copies(self, schedule: TensixSchedule) -> dict[str, int]:
        """How many times the whole of each tensor is moved."""
        rounds, down, across, _ = self.trip_counts(schedule)
        return {"A": across, "B": down, "C": 1, "bias": down * rounds * schedule.teams}

    def dram_bytes(self, schedule: TensixSchedule) -> int:
        copies = self.copies(schedule)
        return sum(self.bytes(name) * copies[name] for name in self.extents if name not in self.sharded)

    def trip_counts(self, schedule: TensixSchedule) -> tuple[int, int, int, int]:
        """The products of the batch, blocks down, blocks across and K chunks that each core runs."""
        (rows, columns), (height, width) = schedule.split, schedule.block
        return (
            ceil_div(self.batch, schedule.teams),
            ceil_div(self.m, rows * height),
            ceil_div(self.n, columns * width),
            ceil_div(self.k, schedule.chunk),
        )
