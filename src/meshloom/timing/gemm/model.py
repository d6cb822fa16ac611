"""The cycles of a product, in closed form, for one schedule or for many at once.

The run is as long as its longest path. Each path here waits for the loads up to some step, computes from there,
and ends with a store. A panel's "sweep" is one tile of the inner operand against every tile of the panel.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.ir.workload import Dataflow
from meshloom.timing.gemm.flows import Flow, choose, flows, largest, shared_cycles, together
from meshloom.timing.gemm.problem import Many, Problem, Tiling, Units, ceil_div


@dataclass(frozen=True)
class Latencies:
    """Cycles from the end of a load, a product or a store until the next stage may start, and of a credit's way
    back. `bursts` are those of one pass over each operand, where a built design has been counted."""

    load: Many
    product: Many
    funnel: Many
    store: Many
    credit: Many
    spill: Many
    bursts: Mapping[str, float] = field(default_factory=dict)


def unplaced(problem: Problem, s: GemmSchedule) -> Latencies:
    """Latencies before placement: a net is taken to cross the patch of mesh that the grid fills."""
    target = problem.target
    hops = 1 + np.sqrt(2 * s.rows * s.cols * s.groups)
    token = hops + target.timing.handover_cycles
    drams = [target.drams.get(problem.tiers[name]) for name in "ABC"]
    read = max(dram.read_latency if dram else target.pmu.stages for dram in drams[:2])
    write = drams[2].write_latency if drams[2] else 1
    product = target.pmu.stages + hops + s.groups * (target.pcu.stages + 2) + 1
    funnel = s.funnels * (target.pmu.stages + 7 + target.timing.handover_cycles)
    store = target.pmu.stages + hops / 2 + write + (target.pcu.stages + read) * bool(problem.gemm.epilogue)
    return Latencies(read + hops + 1 + token, product + token / 2, funnel, store, hops, product + 1)


def step_cycles(problem: Problem, s: GemmSchedule, depth: Many, drains: Many, spill: Many) -> tuple[Many, Many]:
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


class Feed:
    """The outer or the inner operand's way in. Amounts are in passes over the whole operand.

    `first_tile` and `chunk` are the amounts of a full tile and of one block, and a block is held for `held` steps.
    """

    def __init__(
        self, flow: Flow, total: Many, depth: Many, first_tile: Many, chunk: Many, blocks: Many, held: Many
    ) -> None:
        self.flow, self.total, self.depth, self.first_tile = flow, total, depth, first_tile
        self.block, self.blocks, self.held = first_tile * chunk, blocks, held
        self.block_cycles = together((flow, total / blocks))

    def ahead(self, needed: Many, oldest: Many, other: "Feed", others_needed: Many) -> Many:
        """How far it gets, stream for stream, while the other operand brings what it must. Its buffer still holds
        everything from `oldest` on."""
        limit = np.minimum(self.total, oldest + self.depth * self.block)
        return np.maximum(needed, np.minimum(limit, others_needed * other.flow.own / self.flow.own))


class Model:
    """`cycles` is the whole run, `computing` the multipliers' busy time, and `moving` that of the memory system."""

    def __init__(self, problem: Problem, s: GemmSchedule, latencies: Latencies | None = None) -> None:
        self.problem, self.s = problem, s
        self.latency = latency = latencies or unplaced(problem, s)
        self.tiling = tiling = Tiling(problem.gemm, s)
        self.units = Units(problem, s)
        self.flows = flows(problem, s, tiling, self.units, latency.bursts)
        self.dram_bytes = sum(flow.dram_bytes * tiling.copies.get(name, 1) for name, flow in self.flows.items())
        self.dram_cycles = largest(
            0, *shared_cycles(*((flow, tiling.copies.get(name, 1)) for name, flow in self.flows.items()))
        )
        self._time_steps()
        self._measure_operands()
        self.moving = self._move(self.outer.total, self.inner.total, 1)
        self.tail = latency.product + self.funnel + together((self.result, self.last_result)) + latency.store
        self.cycles = problem.target.timing.startup_cycles + largest(*self._paths())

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
        piece = s.gather_rows * s.a_streams * s.block_m * s.gather_cols * s.b_streams * s.block_n
        self.funnel, self.slowest_funnel = self.latency.funnel, 0
        for level in range(int(np.max(s.funnels, initial=0))):
            pieces = np.minimum(self.units.collectors, problem.fan_in**level) * (level < s.funnels)
            cycles = pieces * ceil_div(piece, problem.funnel_lanes(s))
            self.funnel, self.slowest_funnel = self.funnel + cycles, np.maximum(self.slowest_funnel, cycles)

    def _measure_operands(self) -> None:
        gemm, s, tiling = self.problem.gemm, self.s, self.tiling
        a, b, self.result = self.flows.values()
        self.one = 1 / gemm.batch
        first_m, first_n = np.minimum(1, tiling.tile_m / gemm.m), np.minimum(1, tiling.tile_n / gemm.n)
        last_m, last_n = 1 - (tiling.tiles_m - 1) * first_m, 1 - (tiling.tiles_n - 1) * first_n
        chunk, steps = np.minimum(1, s.groups * s.chunk / gemm.k), tiling.tiles * tiling.chunks
        reuses, sweep = np.where(s.keeps, tiling.streamed, 1), s.panel * tiling.chunks
        self.outer = Feed(
            choose(s.outer_b, b, a), tiling.streamed / reuses, np.where(s.outer_b, s.b_depth, s.a_depth),
            np.where(s.outer_b, first_n, first_m) * self.one, chunk, steps // reuses, 1 + (reuses - 1) * sweep,
        )  # fmt: skip
        self.inner = Feed(
            choose(s.outer_b, a, b), tiling.panels, np.where(s.outer_b, s.a_depth, s.b_depth),
            np.where(s.outer_b, first_m, first_n) * self.one, chunk, steps // s.panel, 1 + sweep - tiling.chunks,
        )  # fmt: skip
        self.first_chunk = np.minimum(1, (s.groups * s.chunk - s.skip) / gemm.k)
        self.last_inner = np.where(s.outer_b, last_m, last_n) * self.one
        self.first_result = first_m * first_n * self.one
        self.last_result = last_m * last_n * self.one * (tiling.panels * s.panel == tiling.outer_tiles)
        self.first_panel = np.minimum(self.one, s.panel * self.outer.first_tile)
        self.last_panel = self.one - (tiling.panels - 1) * self.first_panel

    def _move(self, outer: Many, inner: Many, result: Many) -> Many:
        return together((self.outer.flow, outer), (self.inner.flow, inner), (self.result, result))

    def _arrival(self, outer: Many, inner: Many, stored: Many, outer_oldest: Many, inner_oldest: Many) -> Many:
        """When so much of each operand has arrived, with the other one running ahead as far as its buffer lets it."""
        outer_moved = self.outer.ahead(outer, outer_oldest, self.inner, inner)
        inner_moved = self.inner.ahead(inner, inner_oldest, self.outer, outer)
        return self._move(outer_moved, inner_moved, stored) + self.latency.load

    def _paths(self) -> Iterator[Many]:
        s, tiling, outer, inner, one = self.s, self.tiling, self.outer, self.inner, self.one
        panels, stall = tiling.panels / one, self._panel_stall()
        head = self._arrival(outer.first_tile * self.first_chunk, inner.first_tile * self.first_chunk, 0, 0, 0)
        yield head + self.computing + (panels - 1) * stall + self.tail
        yield self._after(outer.first_tile, inner.first_tile, 0, 0, tiling.tiles - 1, (panels - 1) * stall)
        but_one = inner.first_tile / one * (1 - 1 / s.panel)
        yield self._after(
            self.first_panel,
            inner.first_tile,
            self.first_panel * but_one,
            0,
            tiling.tiles - s.panel,
            (panels - 1) * stall,
        )
        earlier = 1 - self.last_panel
        yield self._after(
            outer.total * earlier + self.last_panel, inner.total - one + inner.first_tile,
            earlier + self.last_panel * but_one, earlier, (tiling.streamed - 1) * s.panel, 0,
        )  # fmt: skip
        last_sweep = self._after(
            outer.total, inner.total, 1 - self.last_panel * self.last_inner / one, earlier, s.panel - 1, 0
        )
        yield last_sweep * ((tiling.streamed > 1) | (s.panel == 1))
        yield self.moving + np.minimum(self.latency.load, self.latency.store)
        yield from self._credit_paths(head)

    def _after(self, outer: Many, inner: Many, stored: Many, panel_start: Many, tiles_left: Many, stalls: Many) -> Many:
        """The path through the last chunk of a tile that needs so much loaded, and has `stored` results before it."""
        s, latency = self.s, self.latency
        outer_oldest = np.where(s.keeps, panel_start, outer - self.outer.block)
        inner_oldest = inner - np.where(s.panel > 1, self.inner.first_tile, self.inner.block)
        stored_by_then = np.maximum(0, stored - self.first_result * self._unstored)
        start = self._arrival(outer, inner, stored_by_then, outer_oldest, inner_oldest) + self.last_step
        storing = latency.product + self.funnel + together((self.result, 1 - stored)) + latency.store
        return start + np.maximum(tiles_left * self.tile + stalls + self.tail, storing)

    @cached_property
    def _unstored(self) -> Many:
        """The share of the previous tile's store that is still to do when a tile's operands have arrived."""
        loading = self._move(self.outer.total, self.inner.total, 0) / self.tiling.tiles
        overlap = np.maximum(0, loading - self.latency.load - self.last_step - self.latency.product - self.funnel)
        share = self.result.streams / (self.outer.flow.streams + self.inner.flow.streams)
        return np.maximum(0, 1 - overlap * share / together((self.result, self.first_result)))

    def _credit_paths(self, head: Many) -> Iterator[Many]:
        """A buffer of depth d passes d blocks in each round trip of a credit."""
        s, tiling, latency = self.s, self.tiling, self.latency
        for feed in (self.outer, self.inner):
            trip = feed.block_cycles + latency.load + feed.held * self.step + latency.spill + latency.credit
            rounds, rest = np.divmod(feed.blocks - 1, feed.depth)
            yield (
                head
                + rounds * trip
                + rest * np.maximum(feed.block_cycles, self.step)
                + feed.held * self.step
                + self.tail
            )
        storing = together((self.result, 1 / tiling.tiles))
        trip = (
            self.last_step
            + latency.product
            + latency.credit
            + np.where(s.funnels, self.slowest_funnel, storing + latency.store)
        )
        rounds, rest = np.divmod(tiling.tiles - 1, s.c_depth)
        pace = largest(self.tile, storing, self.slowest_funnel)
        yield head + self.tile + rounds * np.maximum(trip, s.c_depth * pace) + rest * pace + self.tail

    def _panel_stall(self) -> Many:
        """What the multipliers lose at each change of a kept panel."""
        s, tiling, latency, outer, inner = self.s, self.tiling, self.latency, self.outer, self.inner
        slots, back = s.panel * tiling.chunks, latency.load + latency.spill + latency.credit
        panel = self.one / tiling.panels
        sweep_inner, sweep_result = self.one / tiling.streamed, panel / tiling.streamed
        sweep = s.panel * self.tile
        # With one set of slots, the next panel comes in as the last sweep frees them and the first one needs them.
        sweeps = 2 * (1 - 1 / slots)
        refill = self._move(panel, sweep_inner * sweeps, sweep_result * sweeps) + back - sweeps * sweep
        refill = np.maximum(refill, outer.block_cycles + back - (slots - 1) * self.step)
        # With two sets it comes in early, and takes its share of the bandwidth from the sweeps meanwhile.
        beside = np.minimum(panel, sweep_inner * inner.flow.own / outer.flow.own)
        crowded = self._move(beside, sweep_inner, sweep_result) - sweep
        prefetch = np.minimum(panel / beside, tiling.streamed) * crowded
        return s.keeps * np.maximum(0, np.where(outer.depth < 2 * slots, refill, prefetch))
