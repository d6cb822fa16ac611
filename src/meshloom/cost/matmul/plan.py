"""What a schedule costs piece by piece: a step of the multipliers, a block of each operand, the last store."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshloom.cost.matmul.flows import (
    Flow,
    behind,
    choose,
    fill_bursts,
    fill_flow,
    flows,
    largest,
    operand_runs,
    piece,
    shared_cycles,
    together,
)
from meshloom.cost.matmul.homes import band_share, contention
from meshloom.cost.matmul.latency import Latencies, unplaced
from meshloom.cost.matmul.problem import Many, MatmulProblem, Tiling, Units
from meshloom.cost.matmul.runs import Runs
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Dataflow


def step_cycles(problem: MatmulProblem, s: GemmSchedule, depth: Many, drains: Many, spill: Many) -> tuple[Many, Many]:
    """A multiplier's cycles for a block `depth` deep, and those of the memory unit that takes the results."""
    target = problem.target
    row_passes, column_passes = ceil_div(s.block_m, s.lanes_m), ceil_div(s.block_n, s.lanes_n)
    steps = ceil_div(depth, s.lanes_k)
    vectors = s.a_streams * s.b_streams * ceil_div(s.lanes_m * s.lanes_n, target.lanes(problem.accumulator))
    busy = np.maximum(row_passes * column_passes * (steps + (vectors - 1) * (drains | s.spills)), spill * s.spills)
    if s.dataflow is Dataflow.WeightStationary:
        busy = steps * np.maximum(column_passes * (s.lanes_k + row_passes), spill)
    block = s.a_streams * s.block_m * s.b_streams * s.block_n
    collected = s.gather_rows * s.gather_cols * ceil_div(block, target.bank_words(problem.drained))
    return busy, np.where(drains, collected, s.spills * ceil_div(block, target.bank_words(problem.accumulator)))


@dataclass(frozen=True)
class OperandFeed:
    """The outer or the inner operand's way in. Amounts are in passes over the whole operand.

    `first_tile` and `block` are the amounts of a full tile and of one block. The run brings `blocks` of those, and
    each is held for `held` steps.
    """

    flow: Flow
    latency: Many
    total: Many
    depth: Many
    first_tile: Many
    block: Many
    blocks: Many
    held: Many

    @cached_property
    def block_cycles(self) -> Many:
        return together((self.flow, self.total / self.blocks))

    def room(self, oldest: Many) -> Many:
        """How much it can have brought while its buffer still holds everything from `oldest` on."""
        return np.minimum(self.total, oldest + self.depth * self.block)


class ProductPlan:
    """`computing` is the multipliers' busy time, `moving` that of the memory system, and `tail` the time from the last
    multiply to the end. A "sweep" is one tile of the inner operand against every tile of a panel."""

    def __init__(self, problem: MatmulProblem, s: GemmSchedule, latencies: Latencies | None = None) -> None:
        self.problem, self.s = problem, s
        self.latency = latency = latencies or unplaced(problem, s)
        self.tiling = tiling = Tiling(problem.gemm, s)
        self.units = Units(problem, s)
        runs = operand_runs(problem, s, tiling)
        bursts = {name: each.bursts for name, each in runs.items()}
        for name, words in problem.held.items():
            bursts[name] = np.where(s.holds, ceil_div(words, problem.source_words(name)), bursts[name])
        self.flows = flows(problem, s, tiling, self.units, bursts | latency.bursts)
        if problem.lines:
            self._fill_lines()
        self._preloads = bool(np.any(s.b_preloaded))
        self.preloaded = self._preloaded_share(runs["B"]) if self._preloads else 0
        """The share of a pass over B that earlier calls have loaded."""
        passes = tiling.copies | {"B": tiling.copies["B"] - self.preloaded, "C": 1}
        self.dram_bytes = sum(flow.dram_bytes * passes[name] for name, flow in self.flows.items())
        self.dram_cycles = largest(0, *shared_cycles(*((flow, passes[name]) for name, flow in self.flows.items())))
        self._time_steps()
        self._measure_operands(runs)
        self.moving = self.time_to(self.outer.total, self.inner.total, 1)
        self.tail = (
            latency.product
            + self.funnel
            + np.maximum(together((self.result, self.last_result)), self.last_piece)
            + latency.store
        )

    def _preloaded_share(self, runs: Runs) -> Many:
        s, tile = self.s, runs.first_tile(2, self.tiling.tile_n)
        tiles, chunks = np.divmod(s.b_preloaded, self.tiling.chunks)
        depth = np.maximum(0, chunks * s.groups * s.chunk - s.skip) / self.problem.gemm.k
        whole = np.minimum(1, tiles * tile)
        return self.latency.bursts.get("preloaded") or whole + depth * np.minimum(tile, 1 - whole)

    def _fill_lines(self) -> None:
        """`_lead` is the share of a pass that the line buffers are ahead of the tile that is being loaded."""
        problem, tiling, bands = self.problem, self.tiling, self.units.streams["A"]
        assert problem.lines
        bursts = self.latency.bursts.get("lines") or fill_bursts(problem, bands, tiling.tiles_m)
        share = band_share(problem, self.s, tiling) * contention(problem, self.s, tiling, self.units, "A")
        share = counted / bursts if (counted := self.latency.bursts.get("busiest")) else share
        self._loaders, self._fill = self.flows["A"], fill_flow(problem, bands, share, bursts)
        self._fills = np.where(self.s.outer_b, 1, 1 / tiling.copies["A"])
        self.flows["A"] = behind(self._loaders, self._fill, self._fills)
        step = problem.lines.slope * self.s.band_height
        lead = np.ceil(problem.lines.halo / step) * step
        self._lead = np.minimum(1 - 1 / tiling.tiles_m, lead / (step * tiling.tiles_m + problem.lines.halo))

    def _time_steps(self) -> None:
        problem, s, chunks = self.problem, self.s, self.tiling.chunks
        first, middle, last = (
            largest(*step_cycles(problem, s, depth, drains, self.latency.spill))
            for depth, drains in ((s.chunk - s.skip, chunks == 1), (s.chunk, np.False_), (s.chunk, np.True_))
        )
        self.last_step = np.where(chunks == 1, first, last)
        self.tile = self.last_step + (chunks > 1) * (first + (chunks - 2) * middle)
        self.step = self.tile / chunks
        self.computing = self.tiling.tiles * self.tile
        rows, columns = piece(s)
        self.funnel, self.slowest_funnel = self.latency.funnel, 0
        for level in range(int(np.max(s.funnels, initial=0))):
            pieces = np.minimum(self.units.collectors, problem.fan_in(s) ** level) * (level < s.funnels)
            cycles = pieces * ceil_div(rows * columns, problem.funnel_lanes(s))
            self.funnel, self.slowest_funnel = self.funnel + cycles, np.maximum(self.slowest_funnel, cycles)

    def _feed(self, is_b: Many, runs: Mapping[str, Runs], total: Many, reuses: Many, held: Many) -> OperandFeed:
        s, tiling, leads = self.s, self.tiling, self.latency.leads
        first_a, first_b = runs["A"].first_tile(1, tiling.tile_m), runs["B"].first_tile(2, tiling.tile_n)
        in_one_product: Many = np.where(is_b, first_b, first_a)
        first_tile = in_one_product * self.one
        return OperandFeed(
            flow=choose(is_b, self.flows["B"], self.flows["A"]),
            latency=self.latency.load - np.where(is_b, leads["B"], leads["A"]),
            total=total,
            depth=np.where(is_b, s.b_depth, s.a_depth),
            first_tile=first_tile,
            block=first_tile * np.minimum(1, s.groups * s.chunk / self.problem.gemm.k),
            blocks=tiling.tiles * tiling.chunks // reuses,
            held=held,
        )

    def _measure_operands(self, runs: Mapping[str, Runs]) -> None:
        gemm, s, tiling = self.problem.gemm, self.s, self.tiling
        self.result, self.one = self.flows["C"], 1 / gemm.batch
        reuses, sweep = np.where(s.keeps, tiling.streamed, 1), s.panel * tiling.chunks
        self.outer = self._feed(s.outer_b, runs, tiling.streamed / reuses, reuses, 1 + (reuses - 1) * sweep)
        self.inner = self._feed(np.logical_not(s.outer_b), runs, tiling.panels, s.panel, 1 + sweep - tiling.chunks)
        self.first_chunk = np.minimum(1, (s.groups * s.chunk - s.skip) / gemm.k)
        self.first_panel = np.minimum(self.one, s.panel * self.outer.first_tile)

        down, across = runs["C"].first_tile(1, tiling.tile_m), runs["C"].first_tile(2, tiling.tile_n)
        self.result_shares = np.where(s.outer_b, across, down), np.where(s.outer_b, down, across)
        padded = tiling.panels * s.panel > tiling.outer_tiles
        self.last_result = (
            (1 - (tiling.tiles_m - 1) * down) * (1 - (tiling.tiles_n - 1) * across) * self.one * (1 - padded)
        )
        rows, columns = piece(s)
        last = np.minimum(rows, (gemm.m - 1) % tiling.tile_m + 1) * np.minimum(
            columns, (gemm.n - 1) % tiling.tile_n + 1
        )
        self.last_piece = last * (1 - padded) / self.problem.store_lanes(s)

    def arrival(self, outer: Many, inner: Many, result: Many) -> Many:
        """Cycles until so much of the operands can be used, while so much of the result is stored."""
        outer, inner = self._to_load(outer, inner)
        if self.problem.lines:
            return np.maximum(self.move(outer, inner, result) + self.latency.load, self._lined(outer, inner))
        if self.problem.tiers["A"] == self.problem.tiers["B"]:
            return self.move(outer, inner, result) + self.latency.load
        ways = self.move(outer, 0, result) + self.outer.latency, self.move(0, inner, result) + self.inner.latency
        return np.maximum(ways[0] * (outer > 0), ways[1] * (inner > 0)) if self._preloads else np.maximum(*ways)

    def _lined(self, outer: Many, inner: Many) -> Many:
        """When so much of A is loaded, if its loaders wait for the line buffers' first blocks, or for their last."""
        s, other, tile = self.s, self.flows["B"], self.one / self.tiling.tiles_m
        a, b = np.where(s.outer_b, inner, outer), np.where(s.outer_b, outer, inner)
        room = np.where(s.outer_b, self.outer.room(0), self.inner.room(0))
        first = np.minimum(self.one, tile + self._lead * self.one)
        beside = np.minimum(room, first * self._fill.own / other.own)
        primed = together((self._fill, first), (other, beside)) + a * self._loaders.alone
        total = np.where(s.outer_b, self.tiling.panels, 1)
        fetched = np.minimum(total, np.maximum(a * self._fills, tile) + self._lead * self.one)
        last = together((self._fill, fetched), (other, np.minimum(b, fetched * self._fill.own / other.own)))
        return np.maximum(primed, last + np.minimum(a, tile) * self._loaders.alone) + self.latency.lines

    def _to_load(self, outer: Many, inner: Many) -> tuple[Many, Many]:
        if not self._preloads:
            return outer, inner
        preloaded = self.preloaded * self.s.outer_b
        return np.maximum(0, outer - preloaded), np.maximum(0, inner - (self.preloaded - preloaded))

    def time_to(self, outer: Many, inner: Many, result: Many) -> Many:
        """Cycles from the start until each operand has come so many passes far."""
        return self.move(*self._to_load(outer, inner), result)

    def move(self, outer: Many, inner: Many, result: Many) -> Many:
        """Cycles to move so many passes of each operand at the same time."""
        return together((self.outer.flow, outer), (self.inner.flow, inner), (self.result, result))
