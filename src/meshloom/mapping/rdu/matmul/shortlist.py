"""Rough times, far cheaper than the model's, that choose which grids and which blocks are worth scheduling."""

from typing import NamedTuple

import numpy as np

from meshloom.cost.matmul.flows import fill_bursts, largest, piece
from meshloom.cost.matmul.homes import most_streams
from meshloom.cost.matmul.plan import step_cycles
from meshloom.cost.matmul.problem import Many, MatmulProblem, Units
from meshloom.cost.matmul.runs import Runs
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Dataflow
from meshloom.mapping.rdu.capacity import free_sites
from meshloom.mapping.rdu.matmul.blockings import is_whole_bursts, schedules
from meshloom.mapping.rdu.matmul.grids import streams_in, wiring_numbers
from meshloom.mapping.rdu.matmul.table import CandidateTable


class Quota(NamedTuple):
    """Of the rows within `margin` times the best, how many are kept of each size, and how many whatever their size."""

    margin: float
    of_each_size: int
    overall: int

    def limit(self, best: float) -> float:
        return self.margin * best + 60


GRIDS = Quota(1.5, 200, 600)
BLOCKS = Quota(1.35, 10, 300)

SPILLED = 64
"""The side that a block of spilled sums is taken to have."""

SOFT = 0.05
"""The share of every path that counts beside the longest, for the stalls that a rough time cannot see."""


def promising_grids(grids: dict[Dataflow, CandidateTable]) -> dict[Dataflow, CandidateTable]:
    """Each table has the `grid_cycles` of its rows as the column `rough`."""
    return _best(grids, {dataflow: table.rough for dataflow, table in grids.items()}, GRIDS)


def promising_blocks(problem: MatmulProblem, blocks: dict[Dataflow, CandidateTable]) -> dict[Dataflow, CandidateTable]:
    rough = {dataflow: _block_cycles(problem, schedules(dataflow, table)) for dataflow, table in blocks.items()}
    return _best(blocks, {dataflow: _best_lanes(blocks[dataflow], rough[dataflow]) for dataflow in blocks}, BLOCKS)


def _best_lanes(table: CandidateTable, rough: Many) -> Many:
    """Of rows that differ only in how the lanes cover a block, all but the best take for ever, or they would crowd
    the others out."""
    keys: tuple[Many, Many] = wiring_numbers(table), table.block_m * (table.block_n.max() + 1) + table.block_n
    order = np.lexsort((rough, *keys))
    repeats = np.logical_and(*(np.diff(key[order]) == 0 for key in keys))
    rough = rough.copy()
    rough[order[1:][repeats]] = np.inf
    return rough


def _best(
    tables: dict[Dataflow, CandidateTable], roughs: dict[Dataflow, Many], cut: Quota
) -> dict[Dataflow, CandidateTable]:
    """Smaller grids stay in as long as they could be the fastest, since they win a tie. `rough` becomes a column."""
    limit, kept = cut.limit(min((rough.min() for rough in roughs.values()), default=0)), {}
    for dataflow, rough in roughs.items():
        close = np.flatnonzero(rough < limit)
        close = close[np.argsort(rough[close], kind="stable")]
        size = np.rint(3 * np.log2(streams_in(tables[dataflow])[close])).astype(np.int16)
        order = np.argsort(size, kind="stable")
        rank = np.arange(order.size) - np.searchsorted(size[order], size[order])
        if close.size:
            rows = close[np.sort(order[(rank < cut.of_each_size) | (order < cut.overall)])]
            kept[dataflow] = tables[dataflow][rows].having(rough=rough[rows])
    return kept


def least_grid_cycles(problem: MatmulProblem, grid: CandidateTable) -> Many:
    """With every lane always busy. It is never over `grid_cycles`."""
    lanes = grid.lanes_m * grid.lanes_n * grid.lanes_k * grid.a_streams * grid.b_streams
    return float(problem.gemm.macs) / (lanes * grid.rows * grid.cols * grid.groups)


def grid_cycles(problem: MatmulProblem, grid: CandidateTable) -> Many:
    """Computing or moving, whichever is longer, and a little of the other. Blocks are taken to waste few bursts."""
    gemm, options = problem.gemm, problem.options
    block_m, block_n = grid.lanes_m, grid.lanes_n
    if options.tile:
        rows, columns = gemm.clipped(options.tile)
        block_m, block_n = rows // grid.a_streams, columns // grid.b_streams
    elif problem.is_long:
        spills = (grid.chains > 0) & (grid.groups == 1)
        most = ceil_div(gemm.m, grid.rows * grid.a_streams), ceil_div(gemm.n, grid.cols * grid.b_streams)
        block_m, block_n = (
            np.where(spills, np.minimum(a, SPILLED), b) for a, b in zip(most, (block_m, block_n), strict=True)
        )
    a_streams, b_streams = grid.rows * grid.a_streams, grid.cols * grid.b_streams
    tiles = ceil_div(gemm.m, a_streams * block_m), ceil_div(gemm.n, b_streams * block_n)
    depth = ceil_div(gemm.k, grid.groups)
    passes = gemm.batch * 1.0 * tiles[0] * tiles[1] * ceil_div(block_m, grid.lanes_m) * ceil_div(block_n, grid.lanes_n)
    computing = passes * (ceil_div(depth, grid.lanes_k) + grid.a_streams * grid.b_streams - 1)

    a_room, b_room = _rooms(problem, depth, block_m, block_n)
    a_pass = _pass_cycles(problem, "A", a_streams * block_m * np.where(a_room >= 8, 4, 1), depth)
    b_pass = _pass_cycles(problem, "B", depth, b_streams * block_n * np.where(b_room >= 8, 4, 1))
    if problem.options.feed_room:
        b_pass = np.minimum(b_pass, _pass_after_preloads(problem, grid.groups * b_streams))
    a_pass = _spread(problem, "A", a_pass, grid.rows * grid.groups)
    stores = _spread(problem, "C", _pass_cycles(problem, "C", gemm.m, gemm.n), grid.rows)
    moving = _loading(problem, (a_pass, b_pass), tiles, (a_room, b_room)) + stores
    feeding = gemm.batch * depth / (options.lanes or problem.lanes) * np.maximum(gemm.m / a_streams, gemm.n / b_streams)
    if problem.target.has_ported_memories and most_streams(problem, "C") > 1:
        feeding = np.maximum(feeding, _epilogue_cycles(problem, grid))
    return largest(computing, moving, feeding) + 0.02 * computing + 0.1 * moving + 10 * grid.groups


def _epilogue_cycles(problem: MatmulProblem, grid: CandidateTable) -> Many:
    """Where the memory takes all that the stores can bring, on the compute units that the grid leaves them."""
    spare = free_sites(problem.target, problem.options, "pcu") - grid.rows * grid.cols * grid.groups
    stores = np.maximum(1, spare // problem.epilogue.pcus) if problem.epilogue.pcus else np.inf
    return problem.gemm.m * problem.gemm.n / problem.target.lanes(problem.stored) / stores


def _block_cycles(problem: MatmulProblem, s: GemmSchedule) -> Many:
    """As for a grid, with the bursts that the blocks waste, the first tile's loads and the last one's work."""
    gemm, lanes = problem.gemm, problem.options.lanes or problem.lanes
    tile_m, tile_n = s.height, s.width
    tiles, depth = (ceil_div(gemm.m, tile_m), ceil_div(gemm.n, tile_n)), ceil_div(gemm.k, s.groups)
    tile = largest(*step_cycles(problem, s, depth, np.True_, 0))
    computing = gemm.batch * 1.0 * tiles[0] * tiles[1] * tile

    a_pass, b_pass = _pass_cycles(problem, "A", tile_m, depth), _pass_cycles(problem, "B", depth, tile_n)
    if problem.options.feed_room:
        preloaded = _pass_after_preloads(problem, s.groups * s.cols * s.b_streams)
        b_pass = np.where(is_whole_bursts(problem, depth, s.block_n), preloaded, b_pass)
    a_pass = _spread(problem, "A", a_pass, ceil_div(s.rows, s.gather_rows) * s.groups)
    loads = _loading(problem, (a_pass, b_pass), tiles, _rooms(problem, depth, s.block_m, s.block_n))
    stores = _spread(problem, "C", _pass_cycles(problem, "C", *piece(s)), Units(problem, s).stores)
    for name in problem.held if most_streams(problem, "C") > 1 else ():  # with no copy, each store fetches its own
        stores = np.maximum(stores, np.where(s.holds, 0, _pass_cycles(problem, name, *piece(s))))
    a_feed, b_feed = depth * s.block_m / lanes, depth * s.block_n / lanes
    loading = largest(loads, gemm.batch * tiles[0] * a_feed, gemm.batch * tiles[1] * b_feed)
    loading, storing = _on_streams(problem, s, loads, loading, stores)

    first = (a_pass * np.minimum(1, tile_m / gemm.m) + b_pass * np.minimum(1, tile_n / gemm.n)) / gemm.batch
    first = largest(first, a_feed, b_feed)
    last = storing / gemm.batch * (1 - (tiles[0] - 1) * tile_m / gemm.m) * (1 - (tiles[1] - 1) * tile_n / gemm.n)
    one_pass = (s.block_m <= s.lanes_m) & (s.block_n <= s.lanes_n)
    chunk = np.where(one_pass, np.clip(2 * problem.burst_words("A") / depth, 0.1, 1), 1)
    paths = (
        np.maximum(first * chunk, first - tile) + computing + last,
        loading + tile * chunk + last,
        first + tile * chunk + storing,
        loads + stores,
    )
    latency = (problem.target.pcu.stages + 2) * s.groups + (problem.target.pmu.stages + 8) * s.funnels
    return largest(*paths) + SOFT * sum(paths) + 0.1 * (loads + stores) + latency


def _on_streams(problem: MatmulProblem, s: GemmSchedule, loads: Many, loading: Many, stores: Many) -> tuple[Many, Many]:
    """The cycles of loading and of storing, once they have shared out the address generators, with one more level
    of funnels if that is quicker. `loads` and `stores` are their cycles on the DRAM."""
    gemm, target = problem.gemm, problem.target
    ags = free_sites(target, problem.options, "ag")
    one_loader = loads * target.filling_streams()
    one_store = gemm.batch * gemm.m * gemm.n / (problem.options.lanes or problem.lanes)
    in_dram = "sram" not in (problem.tiers["A"], problem.tiers["B"])

    def times(count: Many) -> Many:
        loaders = np.maximum(1, ags - count * (1 + len(problem.extras) - s.holds * len(problem.held)) - 1)
        return np.array([np.maximum(loading, in_dram * one_loader / loaders), np.maximum(stores, one_store / count)])

    count = Units(problem, s).stores
    direct, funnelled = times(count), times(ceil_div(count, problem.widest_funnel))
    quicker = np.where(funnelled.max(axis=0) < direct.max(axis=0), funnelled, direct)
    return quicker[0], quicker[1]


def _pass_cycles(problem: MatmulProblem, name: str, rows: Many, columns: Many) -> Many:
    """To move an operand once, in such boxes. On the chip, a burst takes a cycle."""
    tier, target = problem.tiers[name], problem.target
    burst = 1 if tier == "sram" else target.drams[tier].burst_bytes / target.bytes_per_cycle(tier, write=name == "C")
    if name == "A" and problem.lines:
        return burst * fill_bursts(problem, np.ones_like(rows), 0)
    return burst * Runs(problem, name, rows, columns).bursts


def _pass_after_preloads(problem: MatmulProblem, feeds: Many) -> Many:
    """To move what earlier calls cannot leave in so many feed buffers of B."""
    size = problem.gemm.k * problem.gemm.n * problem.precision("B").bytes
    rate = problem.target.bytes_per_cycle(problem.tiers["B"], write=False)
    return np.maximum(0, size - feeds * problem.preload_room(feeds)) / rate


def _spread(problem: MatmulProblem, name: str, cycles: Many, streams: Many) -> Many:
    """The cycles of an operand's pass, if its home serves up to so many streams at once."""
    return cycles if (most := most_streams(problem, name)) == 1 else cycles / np.minimum(most, streams)


def _rooms(problem: MatmulProblem, depth: Many, block_m: Many, block_n: Many) -> tuple[Many, Many]:
    """How many whole blocks of A, and of B, fit a memory unit."""
    a_bytes, b_bytes = (depth * problem.precision(name).bytes for name in "AB")
    return np.floor(problem.pmu_bytes / (a_bytes * block_m)), np.floor(problem.pmu_bytes / (b_bytes * block_n))


def _loading(
    problem: MatmulProblem, passes: tuple[Many, Many], tiles: tuple[Many, Many], rooms: tuple[Many, Many]
) -> Many:
    """Cycles to load A and B, with the largest panel that fits of whichever is better kept."""
    combine = np.add if problem.tiers["A"] == problem.tiers["B"] != "sram" else np.maximum

    def keeping(outer: int, inner: int) -> Many:
        panel = np.where(rooms[inner] >= 2, np.maximum(rooms[outer], 1), 1)
        return combine(
            passes[outer] * np.where(rooms[outer] >= 1, 1, tiles[inner]), passes[inner] * np.ceil(tiles[outer] / panel)
        )

    return np.minimum(keeping(0, 1), keeping(1, 0))
