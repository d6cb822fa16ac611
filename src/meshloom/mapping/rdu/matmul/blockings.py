"""The second half of the search: for each grid, its blocks, chunks, panels, buffers and streams."""

from collections.abc import Collection, Iterable, Iterator
from math import ceil, inf, prod
from typing import NamedTuple

import numpy as np

from meshloom.cost.group_roofline import LONG
from meshloom.cost.matmul.flows import largest
from meshloom.cost.matmul.homes import crowded, most_streams
from meshloom.cost.matmul.latency import unplaced
from meshloom.cost.matmul.plan import step_cycles
from meshloom.cost.matmul.problem import Many, MatmulProblem, Tiling, Units
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.ir.addresses import inner_axis
from meshloom.ir.formats import Array
from meshloom.ir.rounding import ceil_div, even_cut
from meshloom.ir.workload import Dataflow
from meshloom.mapping.rdu.capacity import free_sites
from meshloom.mapping.rdu.matmul.table import CandidateTable

MAX_FUNNELS = 4
MAX_DEPTH = 8
"""The most slots that a streaming buffer is given to hide latency."""

SHORT_K = {3: inf, 2: 512}
"""Collectors that use so many thirds of their ports give more stores, which only pays up to this K."""

MAX_PRELOADED = 48
"""The most blocks that are loaded by earlier calls, each of which is a move of its own there."""

_LINE_COPIES = (1, 2, 3, 4, 6, 8, 16)
_PASSES = (1, 2, 4, 16, 64)
_CHUNKS = (1, 1.25, 2, 4, 8, 16, 64)
"""How many chunks K is cut into. A fraction makes the first one short."""


class Need(NamedTuple):
    resource: str
    needed: Many
    available: int


def all_met(needs: Iterable[Need]) -> Many:
    return np.logical_and.reduce([need.needed <= need.available for need in needs])


def _free(problem: MatmulProblem, kind: str) -> int:
    return free_sites(problem.target, problem.options, kind)


def schedules(dataflow: Dataflow, table: CandidateTable) -> GemmSchedule:
    """A table as one schedule of arrays. Columns that are not chosen yet read as 1."""
    flags = ("spills", "outer_b", "keeps", "holds", "lines")
    names = GemmSchedule.__struct_fields__[1:]
    columns: dict[str, Many] = {name: table.columns.get(name, np.int64(1)) for name in names}
    return GemmSchedule(dataflow, **{name: value > 0 if name in flags else value for name, value in columns.items()})


def with_drains(problem: MatmulProblem, dataflow: Dataflow, grids: CandidateTable) -> CandidateTable:
    """Adds the collectors, and as few levels of funnels as leave enough units for the stores."""
    target = problem.target
    ports = target.pmu.vector_in
    if tile := problem.options.tile:
        # A collector holds two slots of each of its multipliers' tiles.
        size = prod(problem.gemm.clipped(tile)) * problem.drained.bytes
        ports = max(1, min(ports, int(problem.pmu_bytes // (2 * size))))
    grids = grids.having(
        move_lanes=problem.options.lanes or target.pcu.lanes * 4,
        a_share=grids.rows * grids.a_streams,
        b_share=grids.cols * grids.b_streams,
        spills=0,
        fan_in=problem.widest_funnel,
        band_rows=grids.rows * bool(problem.lines),
        holds=0,
        b_preloaded=0,
        lines=bool(problem.lines),
    )
    if not _has_ported_home(problem):
        return _gathered(problem, dataflow, _with_fewest_collectors(grids, ports))
    best, most = grids, np.full(len(grids), -1)
    for area in dict.fromkeys(ceil_div(thirds * ports, 3) for thirds, k in SHORT_K.items() if problem.gemm.k <= k):
        columns = even_cut(grids.cols, area)
        table = grids.having(gather_rows=np.minimum(grids.rows, area // columns), gather_cols=columns)
        s = schedules(dataflow, table := _gathered(problem, dataflow, table))
        stores = Units(problem, s).stores * all_met(unit_needs(problem, s, _stored_on_chip(problem)))
        best, most = table.where(stores > most, best), np.maximum(stores, most)
    return best


def _has_ported_home(problem: MatmulProblem) -> bool:
    """Whether several streams can end at each unit of a wide home. Collectors then lie along the grid's rows, so that
    each row can have streams of its own, and small ones may give more stores. A long product needs neither, and square
    collectors have shorter nets."""
    target = problem.target
    is_short = problem.gemm.macs < LONG * target.dram.read_latency * target.peak_macs(problem.widest)
    return target.has_ported_memories and is_short and _has_wide_home(problem)


def _with_fewest_collectors(grids: CandidateTable, ports: int) -> CandidateTable:
    gather_rows, gather_cols = np.ones_like(grids.rows), np.minimum(grids.cols, ports)
    for rows in range(2, ports + 1):
        other_rows, other_cols = np.minimum(grids.rows, rows), np.minimum(grids.cols, ports // rows)
        count = ceil_div(grids.rows, gather_rows) * ceil_div(grids.cols, gather_cols)
        fewer = ceil_div(grids.rows, other_rows) * ceil_div(grids.cols, other_cols) < count
        gather_rows, gather_cols = np.where(fewer, other_rows, gather_rows), np.where(fewer, other_cols, gather_cols)
    return grids.having(gather_rows=gather_rows, gather_cols=gather_cols)


def _gathered(problem: MatmulProblem, dataflow: Dataflow, grids: CandidateTable) -> CandidateTable:
    """Adds the way from the collectors to the stores."""
    fetching = _funnelled(problem, dataflow, grids)
    if problem.held:
        holding = _funnelled(problem, dataflow, grids.having(holds=1))
        holds = Units(problem, schedules(dataflow, holding)).pmus <= _free(problem, "pmu")
        fetching = grids.having(holds=holds, funnels=np.where(holds, holding.funnels, fetching.funnels))
    return _with_most_stores(problem, dataflow, fetching) if _stored_on_chip(problem) else fetching


def _with_most_stores(problem: MatmulProblem, dataflow: Dataflow, table: CandidateTable) -> CandidateTable:
    """With the narrowest funnels that have the units."""
    best = table.fan_in
    for fan_in in reversed(range(2, problem.widest_funnel)):
        s = schedules(dataflow, table.having(fan_in=fan_in))
        needs = unit_needs(problem, s, _stored_on_chip(problem))
        best = np.where(all_met(needs), fan_in, best)
    return table.having(fan_in=np.where(table.funnels, best, table.fan_in))


def _funnelled(problem: MatmulProblem, dataflow: Dataflow, grids: CandidateTable) -> CandidateTable:
    grids, (ags, pcus) = grids.having(funnels=0), (_free(problem, kind) for kind in ("ag", "pcu"))
    for _ in range(MAX_FUNNELS):
        units = Units(problem, s := schedules(dataflow, grids))
        on_chip = largest(False, *(crowded(problem, s, units, name) for name in _stored_on_chip(problem)))
        deeper = ((units.ags > ags) | (units.pcus > pcus) | on_chip) & (units.stores > 1)
        if not deeper.any():
            break
        grids = grids.having(funnels=grids.funnels + deeper)
    return grids


def _stored_on_chip(problem: MatmulProblem) -> list[str]:
    """The operands whose homes the stores reach."""
    return [name for name in ("C", *problem.extras) if problem.tiers[name] == "sram"]


def unit_needs(problem: MatmulProblem, s: GemmSchedule, homes: Collection[str] | None = None) -> Iterator[Need]:
    """Of the operands on the chip, only `homes` count if they are given."""
    units = Units(problem, s)
    yield Need("PCUs", units.pcus, _free(problem, "pcu"))
    yield Need("PMUs", units.pmus, _free(problem, "pmu"))
    yield Need("AGs", units.ags, _free(problem, "ag"))
    if room := problem.options.feed_room:
        yield Need("PMUs with room for B", s.groups * s.cols * s.b_streams, len(room.sites))
    for name, streams in units.streams.items():
        if problem.tiers[name] == "sram" and (homes is None or name in homes):
            needed = np.where(crowded(problem, s, units, name), streams, 1)
            yield Need(f"streams of {problem.windows[name].tensor} in SRAM", needed, 1)


def memory_needs(problem: MatmulProblem, s: GemmSchedule) -> Iterator[Need]:
    gemm = problem.gemm
    block = 1.0 * s.a_streams * s.block_m * s.b_streams * s.block_n
    pieces = Units(problem, s).pieces
    sizes = {
        "A": s.a_depth * gemm.precision("A").bytes * s.block_m * s.chunk,
        "B": s.b_depth * gemm.precision("B").bytes * s.block_n * s.chunk,
        "C": s.c_depth * problem.drained.bytes * block * s.gather_rows * s.gather_cols * pieces,
        "partial sums": s.spills * problem.accumulator.bytes * block,
    }
    return (Need(f"PMU bytes for {name}", size, problem.pmu_bytes) for name, size in sizes.items())


def with_blocks(problem: MatmulProblem, grids: CandidateTable) -> CandidateTable:
    """Adds the block that each stream brings a multiplier."""
    gemm, tile = problem.gemm, problem.options.tile
    if tile:
        rows, columns = gemm.clipped(tile)
        return grids.having(block_m=rows // grids.a_streams, block_n=columns // grids.b_streams)
    table = grids.times("block_m", _blocks(gemm.m, grids.rows * grids.a_streams, grids.lanes_m))
    return table.times("block_n", _blocks(gemm.n, table.cols * table.b_streams, table.lanes_n))


def may_fit(problem: MatmulProblem, dataflow: Dataflow, table: CandidateTable) -> CandidateTable:
    """The blocks that have room for two of their shortest chunk and of their results, and a port for any spill."""
    options, depth = problem.options, ceil_div(problem.gemm.k, table.groups)
    chunk = np.minimum(options.tile_k or np.where(_may_cut(problem, dataflow, table), 1, depth), depth)
    least = schedules(dataflow, table.having(chunk=chunk, a_depth=2, b_depth=2, c_depth=2))
    fits = all_met(memory_needs(problem, least))
    return table[fits & ~(_several_passes(table) & (chunk < depth) & (table.chains == 0))]


def _several_passes(table: CandidateTable) -> Many:
    return (table.block_m > table.lanes_m) | (table.block_n > table.lanes_n)


def _may_cut(problem: MatmulProblem, dataflow: Dataflow, table: CandidateTable) -> Many:
    """Whether K may come in chunks. A block of several passes takes it whole, unless the options or a long K make it
    spill."""
    spills = dataflow is Dataflow.WeightStationary or bool(problem.options.tile or problem.is_long) & (table.chains > 0)
    return ~_several_passes(table) | spills


def _chunk_step(problem: MatmulProblem, table: CandidateTable) -> Array:
    """A chunk is whole vectors and whole bursts."""
    return np.asarray(np.lcm(table.lanes_k, problem.burst_words("A")))


def with_chunks(problem: MatmulProblem, dataflow: Dataflow, table: CandidateTable) -> CandidateTable:
    """Adds the chunk, and whether sums spill between chunks."""
    gemm, options = problem.gemm, problem.options
    weights = dataflow is Dataflow.WeightStationary
    if options.tile_k:
        table = table.having(chunk=min(options.tile_k, gemm.k))
    else:
        align = _chunk_step(problem, table)
        depth = ceil_div(gemm.k, table.groups)
        widest = np.maximum(table.block_m * gemm.precision("A").bytes, table.block_n * gemm.precision("B").bytes)
        fitting = np.maximum(1, (problem.pmu_bytes / 2 // widest).astype(np.int64))
        fitting = np.where(fitting >= align, fitting // align * align, fitting)
        may_cut = _may_cut(problem, dataflow, table)
        lengths = [
            np.minimum(depth, ceil_div(np.ceil(depth / parts).astype(np.int64), align) * align) for parts in _CHUNKS
        ]
        lengths += [np.minimum(depth, np.maximum(align, fitting // 8 // align * align))]
        table = table.times("chunk", [[np.where(may_cut, np.minimum(each, fitting), depth)] for each in lengths])
    align = _chunk_step(problem, table)
    chunks = ceil_div(gemm.k, table.groups * table.chunk)
    skip = np.where((table.groups == 1) & (chunks > 1), (chunks * table.chunk - gemm.k) // align * align, 0)
    table = table.having(skip=skip, spills=weights | (_several_passes(table) & (chunks > 1)))
    return table[(table.spills == 0) | ((table.chains > 0) & (not options.ordered_floats))]


def _blocks(size: int, streams: Many, lanes: Many) -> list[list[Many]]:
    """Blocks of about so many passes, evened out over the tiles."""
    passes = ceil_div(size, streams * lanes)
    return [[np.minimum(lanes * even_cut(passes, wanted), ceil_div(size, streams))] for wanted in _PASSES]


def with_panels(problem: MatmulProblem, dataflow: Dataflow, table: CandidateTable) -> CandidateTable:
    """Adds the loop order, what is kept on the chip, and the least depth of each buffer."""
    gemm = problem.gemm
    tiling = Tiling(gemm, schedules(dataflow, table))
    table = table.having(
        a_room=(problem.pmu_bytes // (gemm.precision("A").bytes * table.block_m * table.chunk)).astype(np.int64),
        b_room=(problem.pmu_bytes // (gemm.precision("B").bytes * table.block_n * table.chunk)).astype(np.int64),
    )
    table = table.times(
        "outer_b",
        [[np.where(tiling.tiles_m == 1, 0, 1)], [np.where((tiling.tiles_n == 1) & (tiling.tiles_m > 1), 1, 0)]],
    )
    tiling = Tiling(gemm, schedules(dataflow, table))
    chunks, tiles = tiling.chunks, tiling.outer_tiles
    outer_room = np.where(table.outer_b, table.b_room, table.a_room)
    inner_room = np.where(table.outer_b, table.a_room, table.b_room)
    keeps = (outer_room >= chunks) & (tiling.streamed > 1)
    choices = []
    for copies, limit in ((1, tiles), (2, tiles), (2, 1)):
        most = np.clip(outer_room // (copies * chunks), 1, np.where(keeps & (inner_room >= 2 * chunks), limit, 1))
        panel = even_cut(tiles, most)
        twice = (outer_room >= 2 * panel * chunks) & (gemm.batch * tiles > panel)
        choices.append(
            [
                keeps,
                panel,
                np.where(keeps, np.maximum(2, (1 + twice) * panel * chunks), 2),
                np.where(panel > 1, 2 * chunks, 2),
            ]
        )
    table = table.times("keeps panel outer_depth inner_depth", choices)
    return table.having(
        a_depth=np.where(table.outer_b, table.inner_depth, table.outer_depth),
        b_depth=np.where(table.outer_b, table.outer_depth, table.inner_depth),
        c_depth=2,
    )


def with_funnels(problem: MatmulProblem, dataflow: Dataflow, table: CandidateTable) -> CandidateTable:
    """An epilogue takes compute units for each store, so a full chip has to funnel to few stores. Those also crowd
    the loads out less, so a chip with room gets the choice of a single store too."""
    if not problem.epilogue.cells and not _stored_on_chip(problem):
        return table
    collectors = Units(problem, schedules(dataflow, table)).collectors
    widest = problem.widest_funnel
    levels = sum(collectors > widest**level for level in range(MAX_FUNNELS))
    choices = [[table.funnels, table.fan_in], [table.funnels, widest], [np.maximum(table.funnels, levels), widest]]
    return table.times("funnels fan_in", choices)


def with_streams(problem: MatmulProblem, dataflow: Dataflow, table: CandidateTable) -> CandidateTable:
    """Adds choices of how many streams reach each operand, but for those of line buffers."""
    table = _with_dram_streams(problem, dataflow, table)
    if problem.lines or not _has_wide_home(problem):
        return table
    table = table.times("band_rows", [[rows] for rows in _band_rows(problem, table)])
    streams = table.band_rows * table.a_streams
    share = even_cut(streams, table.a_share)
    share = np.where(table.band_rows == table.rows, table.a_share, np.where(streams % share, streams, share))
    return table.having(a_share=share)


def _with_dram_streams(problem: MatmulProblem, dataflow: Dataflow, table: CandidateTable) -> CandidateTable:
    """Where one stream cannot fill the DRAM, adds choices with more loaders and more stores."""
    gemm = problem.gemm
    if (filling := _filling_streams(problem)) == 1:
        return table
    alone = (table.rows * table.cols <= 2 * filling) & (table.funnels == 0)
    gathers = [
        [table.gather_rows, table.gather_cols],
        [np.where(alone, 1, table.gather_rows), np.where(alone, 1, table.gather_cols)],
    ]
    table = table.times("gather_rows gather_cols", gathers)
    units = Units(problem, schedules(dataflow, table))
    short = (_free(problem, "ag") - units.ags < filling) & (units.stores > 1)
    table = table.times("funnels", [[table.funnels], [table.funnels + short]])

    s = schedules(dataflow, table)
    units, copies = Units(problem, s), Tiling(gemm, s).copies
    spare = np.maximum(0, _free(problem, "ag") - units.ags) // table.groups + 2
    a_part = gemm.m * copies["A"] / (1.0 * gemm.m * copies["A"] + gemm.n * copies["B"])
    a_part = a_part * (problem.tiers["A"] != "sram")
    choices = [[table.a_share, table.b_share]]
    for wanted, part in ((ceil(filling / 2), a_part), (filling + 2, a_part), (2 * filling, 0.5)):
        total = np.clip(ceil_div(wanted, table.groups), 2, spare)
        a_count = np.clip(np.rint(total * part).astype(np.int64), np.maximum(1, total - table.b_share), total - 1)
        a_count = np.minimum(a_count, table.a_share)
        choices.append(_shares(problem, table, a_count, total - a_count))
    return table.times("a_share b_share", choices)


def with_many_streams(problem: MatmulProblem, table: CandidateTable) -> CandidateTable:
    """One generous choice of what `with_streams` adds."""
    if (filling := _filling_streams(problem)) > 1:
        count = ceil_div(filling + 2, table.groups)
        a_share, b_share = _shares(problem, table, count, count)
        table = table.having(a_share=a_share, b_share=b_share)
    if problem.lines:
        return with_many_bands(problem, table)
    if not _has_wide_home(problem):
        return table
    rows = _band_rows(problem, table)[-1]
    return table.having(band_rows=rows, a_share=np.minimum(table.a_share, rows * table.a_streams))


def _has_wide_home(problem: MatmulProblem) -> bool:
    """Whether any operand's home serves several streams at once."""
    return any(most_streams(problem, name) != 1 for name in problem.windows)


def _filling_streams(problem: MatmulProblem) -> int:
    """So many loaders keep the DRAM busy."""
    return ceil(problem.target.filling_streams((problem.options.lanes or problem.lanes) * problem.widest.bytes))


def _shares(problem: MatmulProblem, table: CandidateTable, a_loaders: Many, b_loaders: Many) -> list[Many]:
    """The streams of each loader of A and of B, where a group has so many loaders for an operand in DRAM."""
    counts = {"A": a_loaders, "B": b_loaders}
    counts |= {name: 1 for name in counts if problem.tiers[name] == "sram" or (name == "A" and problem.lines)}
    return [ceil_div(table.a_share, counts["A"]), ceil_div(table.b_share, counts["B"])]


def with_bands(problem: MatmulProblem, table: CandidateTable) -> CandidateTable:
    """Adds choices of how many bands fetch a convolution's image, and of how many line buffers each has. A band is
    whole collectors and whole loaders."""
    table = table.times("band_rows", [[rows] for rows in _band_rows(problem, table)])
    streams, choices = table.band_rows * table.a_streams, []
    for copies in _LINE_COPIES:
        share = ceil_div(streams, copies)
        choices.append([np.where((table.band_rows == table.rows) | (streams % share == 0), share, streams)])
    return table.times("a_share", choices)


def with_many_bands(problem: MatmulProblem, table: CandidateTable) -> CandidateTable:
    """One generous choice of those."""
    rows = _band_rows(problem, table)[-1]
    return table.having(band_rows=rows, a_share=ceil_div(rows * table.a_streams, _LINE_COPIES[-1]))


def _band_rows(problem: MatmulProblem, table: CandidateTable) -> list[Many]:
    """From one band to as many as fill the DRAM, or as A's home serves. Stores that share a home need a band each."""
    filling = ceil(problem.target.filling_streams())
    counts, most = {1, ceil(filling / 3), filling} if problem.lines else {1}, table.rows
    if problem.tiers["A"] == "sram":
        counts = {ceil_div(most_streams(problem, "A"), part) for part in (1, 2, 4, 8)} | {1}
    if stored := _stored_on_chip(problem):
        units = Units(problem, s := schedules(Dataflow.Reduction, table))
        shares = (largest(*(units.streams[name] for name in stored)) > 1) & (Tiling(problem.gemm, s).tiles_m > 1)
        own = table.gather_rows * np.maximum(1, units.pieces // ceil_div(table.cols, table.gather_cols))
        most = np.where(shares, np.minimum(own, most), most)
    return [np.minimum(most, ceil_div(table.rows, n * table.gather_rows) * table.gather_rows) for n in sorted(counts)]


def with_room(problem: MatmulProblem, dataflow: Dataflow, table: CandidateTable) -> CandidateTable:
    """Gives up the copies of the epilogue's operands where the memory units have run out."""
    fits = Units(problem, schedules(dataflow, table)).pmus <= _free(problem, "pmu")
    return table.having(holds=table.holds * fits)


def with_depths(problem: MatmulProblem, dataflow: Dataflow, table: CandidateTable) -> CandidateTable:
    """Gives streaming buffers the further slots that hide their round trips, as far as there is room."""
    s = schedules(dataflow, table)
    latency, tiling = unplaced(problem, s), Tiling(problem.gemm, s)
    chunks = tiling.chunks
    step = largest(*step_cycles(problem, s, s.chunk, chunks == 1, latency.spill))
    loading = s.chunk * np.maximum(s.a_share * s.block_m, s.b_share * s.block_n) / problem.move_lanes(problem.widest, s)
    round_trip = latency.load + latency.spill + latency.credit
    streaming = np.minimum(
        np.minimum(MAX_DEPTH, tiling.tiles * chunks), 3 + round_trip // np.maximum(step, loading * ~s.keeps)
    ).astype(np.int64)
    result = np.minimum(
        np.minimum(MAX_DEPTH, tiling.tiles), 3 + (latency.product + latency.store + latency.credit) // (step * chunks)
    ).astype(np.int64)
    c_bytes = next(need.needed for need in memory_needs(problem, s) if need.resource.endswith("C")) / s.c_depth

    # A panel that is used up sooner than its successor can arrive needs a third set of slots. Any other takes as much
    # of a second set as fits.
    brief = (tiling.streamed * s.panel * chunks * step < 4 * round_trip) & (problem.gemm.batch * tiling.panels > 2)
    kept = np.where(brief, 3, 2 * (problem.gemm.batch * tiling.panels > 1)) * s.panel * chunks

    sweeps = np.minimum(np.minimum(MAX_DEPTH, tiling.tiles // s.panel), 3 + 2 * round_trip // (s.panel * chunks * step))
    inner = np.where(s.panel == 1, streaming, sweeps.astype(np.int64) * chunks)

    def deeper(depth: Many, room: Many, outer: Many) -> Many:
        return np.maximum(depth, np.minimum(room, np.where(outer, np.where(s.keeps, kept, streaming), inner)))

    preloaded = _preloaded_blocks(problem, s, tiling) if problem.options.feed_room else 0
    return table.having(
        b_preloaded=preloaded,
        a_depth=deeper(s.a_depth, table.a_room, ~s.outer_b),
        b_depth=np.maximum(preloaded, deeper(s.b_depth, table.b_room, s.outer_b)),
        c_depth=np.maximum(2, np.minimum(result, (problem.pmu_bytes // c_bytes).astype(np.int64))),
    )


def _preloaded_blocks(problem: MatmulProblem, s: GemmSchedule, tiling: Tiling) -> Many:
    """Those of B's first pass that earlier calls have room for. Each buffer is then filled by a stream of its own, so
    none is if that would waste bursts, or if the first blocks are fetched again before the next."""
    size = problem.precision("B").bytes * s.chunk * s.block_n
    fitting = (problem.preload_room(s.groups * s.cols * s.b_streams) // size).astype(np.int64)
    blocks = np.minimum(MAX_PRELOADED, tiling.tiles_n * tiling.chunks)
    in_order = ~s.outer_b | s.keeps | (tiling.streamed == 1)
    return np.minimum(fitting, blocks) * is_whole_bursts(problem, s.chunk, s.block_n) * in_order


def is_whole_bursts(problem: MatmulProblem, depth: Many, columns: Many) -> Many:
    """Whether such a block of B is whole bursts wide, along the axis that it is stored by."""
    layout = problem.windows["B"]
    return (depth if inner_axis(layout, layout.shape) == 1 else columns) % problem.source_words("B") == 0
