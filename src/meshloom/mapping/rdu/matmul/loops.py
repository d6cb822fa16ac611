"""The loop nest that all of a product's stages follow, and the addresses that depend on it."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

from meshloom.cost.matmul.problem import Tiling
from meshloom.design.access import Affine, Box, Range, affine
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.program import Loop, Op, When
from meshloom.ir.gemm import Gemm


class TileLoops:
    """The counters are b (batch), p (panel), t (tile of the inner operand), s (tile of the panel) and q (chunk).
    One that counts to 1 is left out, unless spilled sums depend on it."""

    def __init__(self, gemm: Gemm, s: GemmSchedule) -> None:
        self._gemm, self._s, self._tiling = gemm, s, Tiling(gemm, s)
        tiling = self._tiling
        counts = {"b": gemm.batch, "p": tiling.panels, "t": tiling.streamed, "s": s.panel, "q": tiling.chunks}
        self.counts = {
            counter: int(count) for counter, count in counts.items() if count > 1 or (counter == "q" and s.spills)
        }
        self._slots = {operand: affine(0, **self.number(self.counters(operand))) for operand in "ABC"}

    def is_outer(self, operand: str) -> bool:
        return (operand == "B") == self._s.outer_b

    def reused_over(self, operand: str) -> str:
        """The counter over which a block of A or B stays in its buffer, if any."""
        return ("t" if self._s.keeps else "") if self.is_outer(operand) else "s"

    def counters(self, operand: str) -> list[str]:
        """The counters that bring a new block of A, B or C."""
        return [counter for counter in self.counts if counter != ("q" if operand == "C" else self.reused_over(operand))]

    def around(self, counters: Sequence[str], body: Sequence[Op]) -> tuple[Op, ...]:
        for counter in reversed(counters):
            body = [Loop(counter, self.counts[counter], tuple(body))]
        return tuple(body)

    def first(self, counter: str) -> Range | None:
        return Range(counter, 0, 1) if counter in self.counts else None

    def last(self, counter: str) -> Range | None:
        return Range(counter, self.counts[counter] - 1, self.counts[counter]) if counter in self.counts else None

    def in_buffer(self, name: str, operand: str, extent: tuple[int, int], origin: tuple[int, int] = (0, 0)) -> Box:
        """A box in the slot that holds the operand's present block."""
        return Box(name, (Affine(), Affine(origin[0]), Affine(origin[1])), (1, *extent), self._slots[operand])

    def count(self, counters: Sequence[str]) -> int:
        return prod(self.counts[counter] for counter in counters)

    def number(self, counters: Sequence[str]) -> dict[str, int]:
        """The weight of each counter in a count of their iterations."""
        return {counter: self.count(counters[at + 1 :]) for at, counter in enumerate(counters)}

    @cached_property
    def _row_tiles(self) -> int:
        return self.count(self.row_counters()[1])

    def row_counters(self) -> tuple[list[str], list[str], list[str]]:
        """A's counters: those that start on its rows afresh, those that move down them, and those that stay."""
        again, down = ("b", "ps") if self.is_outer("A") else ("bp", "t")
        own = self.counters("A")
        return [c for c in own if c in again], [c for c in own if c in down], [c for c in own if c not in again + down]

    def band(self, row: int) -> tuple[int, int]:
        """The first row of A in the band that has this row of a tile, and the band's rows in each tile."""
        s, tile = self._s, int(self._tiling.tile_m)
        height = (s.band_rows or s.rows) * s.a_streams * s.block_m
        top = row // height * height
        return top * self._row_tiles, min(height, tile - top)

    def in_window(self, name: str, extent: tuple[int, int], origin: tuple[int, int]) -> Box:
        """A box of an operand, at `origin` within the present tile and chunk."""
        axes = {"A": "mk", "B": "kn"}.get(name, "mn")
        starts = (self._start(axis, offset) for axis, offset in zip(axes, origin, strict=True))
        return Box(name, (self._affine(0, b=1), *starts), (1, *extent))

    def covered(self, name: str, row: int, height: int) -> list[range]:
        """The indexes of A, or of an operand like C, in all the boxes that have these rows of a tile."""
        first = self._start("m", row)
        last = first.at({counter: count - 1 for counter, count in self.counts.items()})
        gemm = self._gemm
        return [range(gemm.batch), range(first.const, last + height), range(gemm.k if name == "A" else gemm.n)]

    def _start(self, axis: str, offset: int) -> Affine:
        s = self._s
        if axis == "k":
            return self._affine(offset - s.skip, q=s.groups * s.chunk)
        tile = self._tiling.tile_n
        if axis == "m":
            start, tile = self.band(offset)
            offset += start - start // self._row_tiles
        if self.is_outer("A" if axis == "m" else "B"):
            return self._affine(offset, p=s.panel * tile, s=tile)
        return self._affine(offset, t=tile)

    def _affine(self, const: int, **terms: int) -> Affine:
        return affine(const, **{counter: step for counter, step in terms.items() if counter in self.counts})


def only(when: Range | None, ops: Sequence[Op]) -> Sequence[Op]:
    return [When(when, tuple(ops))] if when and ops else ops
