"""The cycles of a product, in closed form, for one schedule or for many at once.

The run is cut at eight tiles, whatever its length. Each is done at the latest of: the cut before it plus the compute
between them, and the arrival of its own operands plus its compute. The run ends when the stores that follow a cut
have drained. A "sweep" is one tile of the inner operand against every tile of a panel.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.ir.workload import Dataflow
from meshloom.timing.gemm.flows import Flow, choose, flows, largest, operand_runs, piece, shared_cycles, together
from meshloom.timing.gemm.problem import Many, Problem, Tiling, Units, ceil_div
from meshloom.timing.gemm.runs import Runs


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
    doubt: float = 0.0
    """A load that a store only just catches is held up for most of that store. Before placement, a load that would
    get clear by less than this share of its time is taken to be caught."""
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
    return Latencies(read + hops + 1 + token, product + token / 2, funnel, store, hops, product + 1, doubt=0.15)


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

    def room(self, oldest: Many) -> Many:
        """How much it can have brought while its buffer still holds everything from `oldest` on."""
        return np.minimum(self.total, oldest + self.depth * self.block)


class Cut(NamedTuple):
    """One tile of the run: its number and its panel's, how much of each operand it needs in all and how much of that
    is new, where its panel starts, and the results that come before it and before the tile before."""

    tile: Many
    panel: Many
    outer: Many
    inner: Many
    new_outer: Many
    new_inner: Many
    panel_start: Many
    stored: Many
    stored_earlier: Many


class Passed(NamedTuple):
    """A cut, when its tile is done, and the cycles that memory has stood `idle` by the time it has brought so much of
    the `outer` and the `inner` operand."""

    cut: Cut
    done: Many
    idle: Many
    outer: Many
    inner: Many


class Model:
    """`cycles` is the whole run, `computing` the multipliers' busy time, and `moving` that of the memory system."""

    def __init__(self, problem: Problem, s: GemmSchedule, latencies: Latencies | None = None) -> None:
        self.problem, self.s = problem, s
        self.latency = latency = latencies or unplaced(problem, s)
        self.tiling = tiling = Tiling(problem.gemm, s)
        self.units = Units(problem, s)
        runs = operand_runs(problem, s)
        self.flows = flows(
            problem, s, tiling, self.units, latency.bursts or {name: each.bursts for name, each in runs.items()}
        )
        self.dram_bytes = sum(flow.dram_bytes * tiling.copies.get(name, 1) for name, flow in self.flows.items())
        self.dram_cycles = largest(
            0, *shared_cycles(*((flow, tiling.copies.get(name, 1)) for name, flow in self.flows.items()))
        )
        self._time_steps()
        self._measure_operands(runs)
        self.moving = self._move(self.outer.total, self.inner.total, 1)
        self.tail = (
            latency.product
            + self.funnel
            + np.maximum(together((self.result, self.last_result)), self.last_piece)
            + latency.store
        )

    @cached_property
    def cycles(self) -> Many:
        return self.problem.target.timing.startup_cycles + largest(*self._paths())

    @property
    def least_cycles(self) -> Many:
        """The two plainest paths alone: far quicker to work out, and close for any schedule that is any good."""
        head = self._move(self.outer.first_tile * self.first_chunk, self.inner.first_tile * self.first_chunk, 0)
        first_tile = self._move(self.outer.first_tile, self.inner.first_tile, 0)
        computing = np.maximum(
            head + self._pace(self.tiling.tiles, started=True), first_tile + self.computing - self.tile
        )
        computing = computing + (self.tiling.panels / self.one - 1) * self._panel_stall()
        loading = self._move(self.outer.total, self.inner.total, 0) + self.last_step
        return np.maximum(
            np.maximum(computing, loading) + self.latency.load + self.tail, self.moving + self.latency.store
        )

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
            pieces = np.minimum(self.units.collectors, problem.fan_in**level) * (level < s.funnels)
            cycles = pieces * ceil_div(rows * columns, problem.funnel_lanes(s))
            self.funnel, self.slowest_funnel = self.funnel + cycles, np.maximum(self.slowest_funnel, cycles)

    def _measure_operands(self, runs: Mapping[str, Runs]) -> None:
        gemm, s, tiling = self.problem.gemm, self.s, self.tiling
        a, b, self.result = self.flows.values()
        self.one = 1 / gemm.batch
        first_a, first_b = runs["A"].first_tile(1, tiling.tile_m), runs["B"].first_tile(2, tiling.tile_n)
        chunk, steps = np.minimum(1, s.groups * s.chunk / gemm.k), tiling.tiles * tiling.chunks
        reuses, sweep = np.where(s.keeps, tiling.streamed, 1), s.panel * tiling.chunks
        self.outer = Feed(
            choose(s.outer_b, b, a), tiling.streamed / reuses, np.where(s.outer_b, s.b_depth, s.a_depth),
            np.where(s.outer_b, first_b, first_a) * self.one, chunk, steps // reuses, 1 + (reuses - 1) * sweep,
        )  # fmt: skip
        self.inner = Feed(
            choose(s.outer_b, a, b), tiling.panels, np.where(s.outer_b, s.a_depth, s.b_depth),
            np.where(s.outer_b, first_a, first_b) * self.one, chunk, steps // s.panel, 1 + sweep - tiling.chunks,
        )  # fmt: skip
        self.first_chunk = np.minimum(1, (s.groups * s.chunk - s.skip) / gemm.k)
        self.first_panel = np.minimum(self.one, s.panel * self.outer.first_tile)

        down, across = runs["C"].first_tile(1, tiling.tile_m), runs["C"].first_tile(2, tiling.tile_n)
        self._result_shares = np.where(s.outer_b, across, down), np.where(s.outer_b, down, across)
        padded = tiling.panels * s.panel > tiling.outer_tiles
        self.last_result = (
            (1 - (tiling.tiles_m - 1) * down) * (1 - (tiling.tiles_n - 1) * across) * self.one * (1 - padded)
        )
        rows, columns = piece(s)
        last = np.minimum(rows, (gemm.m - 1) % tiling.tile_m + 1) * np.minimum(
            columns, (gemm.n - 1) % tiling.tile_n + 1
        )
        self.last_piece = last * (1 - padded) / self.problem.move_lanes(self.problem.drained, s)

    def _move(self, outer: Many, inner: Many, result: Many) -> Many:
        return together((self.outer.flow, outer), (self.inner.flow, inner), (self.result, result))

    def _cut(self, tile: Many) -> Cut:
        s, tiling, one = self.s, self.tiling, self.one
        batch, within, sweep, place = self._counters(tile)
        panel = batch * tiling.panels + within
        panel_start = batch * one + within * self.first_panel
        size = np.minimum(self.first_panel, one - within * self.first_panel)
        outer_before, outer = (np.minimum(size, tiles * self.outer.first_tile) for tiles in (place, place + 1))
        inner_before, inner = (np.minimum(one, tiles * self.inner.first_tile) for tiles in (sweep, sweep + 1))
        fetches = s.keeps * sweep == 0
        return Cut(
            tile,
            panel,
            np.where(
                s.keeps,
                panel_start + np.where(fetches, outer, size),
                self.outer.total * panel_start + (sweep + 1) * size,
            ),
            panel * one + inner,
            (outer - outer_before) * fetches,
            (inner - inner_before) * (place == 0),
            panel_start,
            self._results_before(tile),
            self._results_before(np.maximum(0, tile - 1)),
        )

    def _counters(self, tile: Many) -> tuple[Many, Many, Many, Many]:
        """A tile's batch, its panel, its sweep and its place in the panel."""
        sweep, place = np.divmod(tile, self.s.panel)
        panel, sweep = np.divmod(sweep, self.tiling.streamed)
        return *np.divmod(panel, self.tiling.panels), sweep, place

    def _results_before(self, tile: Many) -> Many:
        batch, panel, sweep, place = self._counters(tile)
        first = panel * self.s.panel
        along_outer, along_inner = self._result_shares
        start, here, end = (np.minimum(1, (first + tiles) * along_outer) for tiles in (0, place, self.s.panel))
        swept, sweeping = (np.minimum(1, tiles * along_inner) for tiles in (sweep, sweep + 1))
        return (batch + start + (end - start) * swept + (here - start) * (sweeping - swept)) * self.one

    def _cuts(self) -> Iterator[Cut]:
        """The tiles at which what limits the run may change, in order."""
        panel, last = self.s.panel, self.tiling.tiles - 1
        last_panel = last + 1 - panel * self.tiling.streamed
        tiles = (0, 1, panel - 1, last_panel + panel - 1, last + 1 - 2 * panel, last + 1 - panel, last - 1, last)
        return map(self._cut, np.sort(np.clip(np.broadcast_arrays(*tiles), 0, last), axis=0))

    def _paths(self) -> Iterator[Many]:
        latency, stall = self.latency, self._panel_stall()
        past: list[Passed] = []
        for cut in self._cuts():
            previous = past[-1].done + self._pace(np.maximum(0, cut.tile - past[-1].cut.tile - 1)) if past else 0
            first_chunk, _ = self._ready(cut, 1 - self.first_chunk, previous, past)
            last_chunk, rooms = self._ready(cut, 0, previous, past)
            if not past:
                head = first_chunk
            done = largest(
                head + self._pace(cut.tile + 1, started=True),
                first_chunk + self._pace(1, started=True),
                last_chunk + self.last_step,
                self._slot_freed(cut, past) + self.last_step,
                *(
                    each.done + self._pace(cut.tile - each.cut.tile) + (cut.panel - each.cut.panel) * stall
                    for each in past
                ),
            )
            if past:
                done = np.where(cut.tile > past[-1].cut.tile, done, past[-1].done)
            # Until this tile is done, memory can only fill the empty slots and store the earlier results.
            idle = np.maximum(past[-1].idle if past else 0, done + latency.spill - self._move(*rooms, cut.stored))
            past.append(Passed(cut, done, idle, *rooms))
            yield done + latency.product + self.funnel + together((self.result, 1 - cut.stored)) + latency.store
        yield done + self.tail
        yield idle + self.moving + latency.store

    def _ready(self, cut: Cut, to_come: Many, previous: Many, past: list[Passed]) -> tuple[Many, tuple[Many, Many]]:
        """When all but the share `to_come` of a tile's new operands are in their buffers, and how much of each operand
        there is room for by then. `previous` is the earliest that the tile before is done."""
        s, latency, outer, inner = self.s, self.latency, self.outer, self.inner
        outer_now, inner_now = cut.outer - to_come * cut.new_outer, cut.inner - to_come * cut.new_inner
        outer_room = outer.room(np.where(s.keeps, cut.panel_start, outer_now - outer.block))
        inner_room = inner.room(np.where(s.panel > 1, cut.inner - inner.first_tile, inner_now - inner.block))
        waited = largest(
            0, *(each.idle * ((outer_now > each.outer + 1e-9) | (inner_now > each.inner + 1e-9)) for each in past)
        )
        # Streams share alike, so the operand that needs less runs ahead meanwhile.
        pace = inner.flow.own / outer.flow.own
        loads = (
            np.maximum(outer_now, np.minimum(outer_room, inner_now * pace)),
            np.maximum(inner_now, np.minimum(inner_room, outer_now / pace)),
        )
        if not past:
            return self._move(*loads, 0) + latency.load, (outer_room, inner_room)
        loaders = np.maximum(1, outer.flow.streams * (cut.new_outer > 0) + inner.flow.streams * (cut.new_inner > 0))

        def stored_beside(loaded: Many, done: Many) -> Many:
            """Results that are stored while loads go on until `loaded`, from a tile that is `done`."""
            overlap = loaded + latency.doubt * (loaded - waited) / (cut.tile + 1) - done - latency.product - self.funnel
            return np.maximum(0, overlap) * self._store_rate / loaders

        earlier = np.minimum(cut.stored_earlier, stored_beside(waited + self._move(*loads, 0), past[0].done))
        loaded = waited + self._move(*loads, earlier)
        a_tile_ago = loaded + latency.load + self.last_step - self.moving / self.tiling.tiles * (1 - to_come)
        previous = np.maximum(previous, a_tile_ago * (cut.tile - past[-1].cut.tile > 1))
        stored = earlier + np.minimum(cut.stored - cut.stored_earlier, stored_beside(loaded, previous))
        return waited + self._move(*loads, stored) + latency.load, (outer_room, inner_room)

    def _slot_freed(self, cut: Cut, past: list[Passed]) -> Many:
        """When the results that a tile's own will replace in the collectors have been stored."""
        latency, replaced = self.latency, cut.tile - self.s.c_depth * (1 + self.s.funnels)
        stored = self._results_before(np.maximum(0, replaced + 1))
        ends = (
            (each.done + together((self.result, np.maximum(0, stored - each.cut.stored)))) * (replaced >= each.cut.tile)
            for each in past[:3]
        )
        return (largest(0, *ends) + latency.product + self.funnel + latency.store + latency.credit) * (replaced >= 0)

    @cached_property
    def _store_rate(self) -> Many:
        """Results that are stored for each cycle of one stream's loading beside them."""
        return self.result.streams / together((self.result, 1))

    def _pace(self, tiles: Many, started: bool = False) -> Many:
        """Cycles for so many tiles: a buffer of depth d passes d blocks in a credit's round trip. They are counted from
        the end of the tile before, or if `started` from the arrival of the first block."""
        paces = [tiles * self.tile, (tiles - self.s.c_depth) * self.slowest_funnel]
        for blocks, depth, trip, step in self._credit_loops:
            rounds = np.floor(np.maximum(0, tiles * blocks - started) / depth + 1e-9)
            paces.append(rounds * trip + (tiles * blocks - rounds * depth) * step)
        return largest(*paces)

    @cached_property
    def _credit_loops(self) -> list[tuple[Many, Many, Many, Many]]:
        """For each buffer: its blocks for a tile, its depth, a credit's round trip, and the compute for a block."""
        s, tiling, latency = self.s, self.tiling, self.latency
        storing = together((self.result, 1 / tiling.tiles))
        loops = []
        for feed in (self.outer, self.inner):
            blocks = feed.blocks / tiling.tiles
            rest = latency.load + feed.held * self.step + latency.spill + latency.credit
            # Once a tile, a store's many streams crowd a load out.
            crowded = together((feed.flow, feed.total / feed.blocks), (self.result, 1 / tiling.tiles)) + rest
            usual = np.maximum(feed.block_cycles + rest, feed.depth * self.tile / blocks)
            trip = usual + np.maximum(0, crowded - usual) * np.minimum(1, feed.depth / blocks)
            unhindered = (s.keeps & (feed is self.outer)) | (feed.blocks <= feed.depth)
            loops.append((blocks, feed.depth, np.where(unhindered, 0, trip), self.tile / blocks))
        trip = (
            self.last_step
            + latency.product
            + latency.credit
            + np.where(s.funnels, self.slowest_funnel, storing + latency.store)
        )
        return [*loops, (1, s.c_depth, trip, self.tile)]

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
