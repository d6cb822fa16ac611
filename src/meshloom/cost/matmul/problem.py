"""A product on an RDU, and the counts that follow from a schedule for it."""

from collections.abc import Iterable, Mapping
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from meshloom.cost.matmul.lines import Lines, held_words, lines_of
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.ir.gemm import Gemm
from meshloom.ir.layout import Layout
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.target.rdu import Rdu

Many = Any
"""A number, or an array with one for each of many schedules."""


FEW_ROWS = 4


class Epilogue(NamedTuple):
    """The work between the sums and the windows `results`. Each store has its own `cells`, on `pcus` compute units,
    `depth` of them in a row. They take a vector every `interval` cycles, and their integers have `width` bits."""

    results: tuple[str, ...] = ("C",)
    cells: int = 0
    pcus: int = 0
    depth: int = 0
    interval: int = 1
    width: int = 32


class MatmulProblem:
    """What no schedule changes. Operands go by the names of their `windows`: the factors "A" and "B", the result "C",
    and then the `extras` that the epilogue reads or writes, which have C's shape. `gemm` gives the sizes."""

    def __init__(
        self,
        name: str,
        windows: Mapping[str, Layout],
        tensors: Iterable[Tensor],
        accumulator: Precision,
        epilogue: Epilogue,
        target: Rdu,
        options: Options,
    ) -> None:
        self.windows, self.tensors = dict(windows), {tensor.name: tensor for tensor in tensors}
        self.accumulator, self.epilogue, self.target, self.options = accumulator, epilogue, target, options
        (batch, m, k), n = windows["A"].shape, windows["B"].shape[2]
        self.gemm = Gemm(m, n, k, batch, self.precision("A"), self.precision("B"), label=name)
        self.results, self.extras = epilogue.results, [each for each in windows if each not in ("A", "B", "C")]
        self.tiers = {each: self.tensors[layout.tensor].tier for each, layout in windows.items()}
        self.drained = accumulator if epilogue.cells or self.extras else self.precision("C")
        self.stored = _widest(self.drained, *map(self.precision, ["C", *self.extras]))
        """The widest format on the way from a collector to memory."""
        if epilogue.width == 64:
            self.stored = Precision.Int64
        self.widest = accumulator if accumulator.bits == 64 else _widest(self.precision("A"), self.precision("B"))
        self.lanes = target.lanes(self.widest)
        self.pmu_bytes = target.pmu.bytes
        self.widest_funnel = max(1, min(target.pmu.vector_in, target.pmu.scalar_in - 1, target.pmu.scalar_out - 1))

        self.is_long = FEW_ROWS * k * self.widest.bytes > self.pmu_bytes and not options.ordered_floats
        """Whether panels of a whole K are too thin to reuse the operands much, so that sums had better spill."""
        self.lines: Lines | None = None
        """How A is kept in line buffers, in a problem that `with_lines` has made."""
        written = {windows[each].tensor for each in self.results}
        small = {each: held_words(windows[each]) for each in self.extras if windows[each].tensor not in written}
        self.held = {each: n for each, n in small.items() if 0 < n * self.precision(each).bytes <= self.pmu_bytes}
        """The words of each operand of the epilogue that a schedule may hold on the chip."""
        self.lodger = self._lodger()
        """One of those whose copies fit the spare room of C's home, where no stream needs the units' outputs."""

    def _lodger(self) -> str:
        home = self.tensors[self.windows["C"].tensor]
        units = self.home_pmus(home.name)
        is_read = sum(each.tensor == home.name for each in self.windows.values()) > 1
        if not units or is_read or self.target.pmu.vector_in < 3 or self.options.share < 1:
            return ""
        room = self.pmu_bytes - home.bytes / units
        return next((name for name, words in self.held.items() if words * self.precision(name).bytes <= room), "")

    def with_lines(self) -> "MatmulProblem":
        """The same product with A in line buffers if it is a convolution, or else itself."""
        lined = copy(self)
        lined.lines = lines_of(self.windows["A"], self.tensors[self.windows["A"].tensor])
        return lined if lined.lines else self

    def precision(self, name: str) -> Precision:
        return self.tensors[self.windows[name].tensor].precision

    def home_pmus(self, tensor: str) -> int:
        """The memory units that hold a tensor whose tier is sram."""
        if self.tensors[tensor].tier != "sram":
            return 0
        return len(self.options.sites.get(tensor, ())) or self.target.pmus_for(self.tensors[tensor].bytes)

    def preload_room(self, feeds: Many) -> Many:
        """The bytes that earlier calls can leave in each of so many feed buffers of B."""
        sizes = self.options.feed_room.sizes if self.options.feed_room else ()
        return np.array([0, *sizes, 0])[np.minimum(feeds, len(sizes) + 1)]

    def burst_words(self, name: str) -> int:
        """What a loader or a store moves at once."""
        return self.target.bank_words(self.precision(name)) if name == "A" and self.lines else self.source_words(name)

    def source_words(self, name: str) -> int:
        """What leaves an operand's tier at once."""
        return self.target.burst_words(self.tiers[name], self.precision(name))

    def move_lanes(self, precision: Precision, schedule: GemmSchedule) -> Many:
        return np.minimum(schedule.move_lanes, self.target.move_lanes(precision))

    def store_lanes(self, schedule: GemmSchedule) -> Many:
        """The results that one store takes in a cycle."""
        return self.move_lanes(self.stored, schedule) / self.epilogue.interval

    def fan_in(self, schedule: GemmSchedule) -> Many:
        return np.where(schedule.fan_in, schedule.fan_in, self.widest_funnel)

    def funnel_lanes(self, schedule: GemmSchedule) -> Many:
        """Funnels into one memory unit divide its banks between them."""
        share = np.maximum(1, self.target.bank_words(self.drained) // self.fan_in(schedule))
        return np.minimum(self.move_lanes(self.drained, schedule), share)


def _widest(*precisions: Precision) -> Precision:
    return max(precisions, key=lambda precision: precision.bits)


def line_pmus(problem: MatmulProblem, s: GemmSchedule) -> Many:
    """The memory units of one line buffer: room for what a tile needs and for the next block, and one block more
    because a tile need not start where a block does."""
    assert problem.lines
    lines, height = problem.lines, s.band_height
    whole = (problem.gemm.m <= s.height) & (problem.gemm.batch == 1)
    block = lines.slope * height + problem.source_words("A")
    words = np.where(whole, np.minimum(block + lines.halo, lines.high - lines.low), 3 * block + lines.halo)
    return np.ceil(words * lines.planes.size * problem.precision("A").bytes / problem.pmu_bytes).astype(np.int64)


class Tiling:
    """`streamed` is the number of tiles of the inner operand, and `panels` that of the outer one's panels. `tiles`
    counts the whole run's as a float, because their cycles may be too many for 64 bits."""

    def __init__(self, gemm: Gemm, s: GemmSchedule) -> None:
        self.tile_m, self.tile_n = s.height, s.width
        self.tiles_m, self.tiles_n = ceil_div(gemm.m, self.tile_m), ceil_div(gemm.n, self.tile_n)
        self.chunks: Many = ceil_div(gemm.k + s.skip, s.groups * s.chunk)
        self.outer_tiles: Many = np.where(s.outer_b, self.tiles_n, self.tiles_m)
        self.streamed: Many = np.where(s.outer_b, self.tiles_m, self.tiles_n)
        self.panels = ceil_div(self.outer_tiles, s.panel)
        self.tiles = float(gemm.batch) * self.panels * s.panel * self.streamed
        outer_copies = np.where(s.keeps, 1, self.streamed)
        self.copies = {
            "A": np.where(s.outer_b, self.panels, outer_copies),
            "B": np.where(s.outer_b, outer_copies, self.panels),
        }


class Units:
    """The hardware that a schedule takes."""

    def __init__(self, problem: MatmulProblem, s: GemmSchedule) -> None:
        self._problem, self._s = problem, s
        self.multipliers = s.rows * s.cols * s.groups
        self.collectors = ceil_div(s.rows, s.gather_rows) * ceil_div(s.cols, s.gather_cols)
        fans = np.arange(1 + problem.widest_funnel)[:, None] ** np.arange(1 + np.max(s.funnels, initial=0))
        self.pieces = np.minimum(self.collectors, fans[problem.fan_in(s), s.funnels])
        """The collectors whose results pass through the busiest store."""
        self.stores = ceil_div(self.collectors, self.pieces)
        self.pcus = self.multipliers + self.stores * problem.epilogue.pcus

    @cached_property
    def loaders(self) -> dict[str, Many]:
        s = self._s
        return {
            "A": s.groups * ceil_div(s.rows * s.a_streams, s.a_share),
            "B": s.groups * ceil_div(s.cols * s.b_streams, s.b_share),
        }

    @property
    def lodges(self) -> Many:
        """Whether the problem's lodger is in C's home. Each store then needs a unit of its own, and rows too."""
        problem, alone = self._problem, ceil_div(self._s.cols, self._s.gather_cols) <= self.pieces
        return bool(problem.lodger) & alone & (self.stores <= problem.home_pmus(problem.windows["C"].tensor))

    @cached_property
    def pmus(self) -> Many:
        problem, s = self._problem, self._s
        levels = range(1, 1 + int(np.max(s.funnels, initial=0)))
        funnels = sum(ceil_div(self.collectors, problem.fan_in(s) ** level) * (level <= s.funnels) for level in levels)
        feeds = s.groups * (s.rows * s.a_streams + s.cols * s.b_streams)
        homes = sum(map(problem.home_pmus, problem.tensors))
        copies = s.holds * self.stores * (len(problem.held) - self.lodges)
        if problem.lines:
            copies = copies + self.loaders["A"] * line_pmus(problem, s)
        return feeds + self.collectors + funnels + s.spills * s.rows * s.cols + homes + copies

    @cached_property
    def streams(self) -> dict[str, Many]:
        """Those that reach each operand in its tier."""
        problem, s = self._problem, self._s
        streams = self.loaders | dict.fromkeys(["C", *problem.extras], self.stores)
        streams |= {name: np.where(s.holds, 1, self.stores) for name in problem.held}
        return streams | ({"A": ceil_div(s.rows, s.band_rows)} if problem.lines else {})

    @cached_property
    def ags(self) -> Many:
        return sum(count * (self._problem.tiers[name] != "sram") for name, count in self.streams.items())
