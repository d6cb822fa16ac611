"""The first half of the search: every grid of multipliers."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from operator import mod

import numpy as np

from meshloom.cost.matmul.problem import Many, MatmulProblem
from meshloom.cost.regions import multiplier_stages
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.ir.formats import Array
from meshloom.ir.rounding import ceil_div, divisors, even_cut
from meshloom.ir.workload import Dataflow
from meshloom.mapping.rdu.capacity import free_sites
from meshloom.mapping.rdu.matmul.table import CandidateTable

_MULTIPLIER = "lanes_m lanes_n lanes_k a_streams b_streams chains"
WIRING = ("rows", "cols", "groups", "a_streams", "b_streams")
"""The columns that decide a grid's units and nets."""
SIDE_STEP = 2 ** (1 / 6)
"""From one long side that is tried to the next."""


def _lane_shapes(problem: MatmulProblem, dataflow: Dataflow) -> list[tuple[int, int, int]]:
    """Where a memory unit has fewer banks than a compute unit has lanes, also shapes that use only that many."""
    gemm, target = problem.gemm, problem.target
    a_banks, b_banks = (target.bank_words(gemm.precision(name)) for name in "AB")
    counts = [problem.options.lanes] if problem.options.lanes else [problem.lanes, min(problem.lanes, a_banks, b_banks)]
    shapes = dict.fromkeys(shape for lanes in counts for shape in _shapes(problem, dataflow, lanes))
    weights = dataflow is Dataflow.WeightStationary
    return [(m, n, k) for m, n, k in shapes if m * k <= a_banks and n * (1 if weights else k) <= b_banks]


def _shapes(problem: MatmulProblem, dataflow: Dataflow, lanes: int) -> list[tuple[int, int, int]]:
    """A systolic unit multiplies in half of its stages, in all, or in all but one that adds another group's sums."""
    target = problem.target
    if dataflow is Dataflow.Reduction:
        return [(1, 1, lanes)]
    if dataflow is Dataflow.WeightStationary:
        return [(1, min(lanes, target.lanes(problem.accumulator)), min(lanes, target.pcu.stages))]
    shapes = [(m, n, lanes // m // n) for m in divisors(lanes) for n in divisors(lanes // m) if m * n > 1 or lanes == 1]
    if target.pcu.systolic:
        for stages in sorted({target.pcu.stages, max(1, target.pcu.stages - 1), max(1, target.pcu.stages // 2)}):
            shapes += [(m, lanes * stages // m, 1) for m in divisors(lanes * stages) if stages <= m <= lanes]
    return shapes


def multipliers(problem: MatmulProblem, dataflow: Dataflow) -> Iterator[tuple[int, ...]]:
    """Each way to use one compute unit, and whether that leaves it a port and a stage for an addend."""
    pcu, gemm, options = problem.target.pcu, problem.gemm, problem.options
    ports = min(pcu.vector_in, pcu.registers - 1)  # one register holds the accumulator
    most = min(ports - 1, pcu.stages) if dataflow is Dataflow.OutputStationary else 1
    streams = [(a, b) for a in range(1, most + 1) for b in range(1, min(most, pcu.stages // a) + 1)]
    for (m, n, k), (a, b) in product(_lane_shapes(problem, dataflow), streams):
        stages = multiplier_stages((m, n, k), a * b, problem.lanes)
        if dataflow is Dataflow.WeightStationary:
            stages = pcu.stages - 1  # the addend enters with the first multiply-add
        idle = (a > 1 and (a - 1) * m >= gemm.m) or (b > 1 and (b - 1) * n >= gemm.n)
        if stages > pcu.stages or a + b > ports or idle or (options.ordered_floats and k > 1):
            continue
        if options.tile and any(map(mod, gemm.clipped(options.tile), (a, b))):
            continue
        yield m, n, k, a, b, stages < pcu.stages and a + b < ports


def _arrangements(problem: MatmulProblem, pcus: int) -> Array:
    """Rows, columns and groups along K, as three rows."""
    gemm, options = problem.gemm, problem.options
    if par := options.par:
        found = np.array([(r, c, par // r // c) for r in divisors(par) for c in divisors(par // r)]).T
    else:
        few_results = gemm.m * gemm.n < 4 * pcus * problem.lanes * problem.target.pcu.stages
        rows, cols, groups = found = _all_arrangements(pcus, few_results)
        found = found[:, (rows <= gemm.m) & (cols <= gemm.n) & (groups <= gemm.k)]
    return np.ascontiguousarray(found[:, found[2] == 1] if options.ordered_floats else found)


@cache
def _all_arrangements(pcus: int, splits_k: bool) -> Array:
    sides, found = sorted({*range(1, 17), *(round(SIDE_STEP**step) for step in range(24, 80))}), []
    for groups in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if splits_k else (1,):
        room = pcus // groups
        fitting = [side for side in sides if side <= room]
        pairs = {(r, c) for r in fitting for c in fitting if r * c <= room}
        pairs |= {pair for side in fitting for pair in ((side, room // side), (room // side, side))}
        found += [(r, c, groups) for r, c in sorted(pairs)]
    return np.array(found).T


def all_grids(problem: MatmulProblem, dataflow: Dataflow, least_lanes: float = 0) -> CandidateTable | None:
    """Every multiplier in every arrangement, without groups that would have nothing to do, and with the fewest rows
    and columns that take as few tiles. Those that multiply on fewer than `least_lanes` are left out."""
    gemm, options = problem.gemm, problem.options
    kinds, arrangements = (
        list(multipliers(problem, dataflow)),
        _arrangements(problem, free_sites(problem.target, options, "pcu")),
    )
    if not kinds or not arrangements.size:
        return None
    m, n, k, a, b, chains = np.array(kinds).T[:, :, None]
    rows, cols, groups = arrangements[:, None, :]
    useful = (groups == 1) | ((chains > 0) & (dataflow is not Dataflow.WeightStationary))
    useful &= rows * cols * groups >= least_lanes / (m * n * k * a * b)
    if not options.par:
        tile_m, tile_n = (options.tile[0], options.tile[-1]) if options.tile else (a * m, b * n)
        passes = ceil_div(gemm.m, tile_m + 0 * a), ceil_div(gemm.n, tile_n + 0 * b)
        useful &= (rows < SIDE_STEP * passes[0] + 1) & (cols < SIDE_STEP * passes[1] + 1)
        useful &= (groups - 1) * (options.tile_k or 4 * problem.lanes) < gemm.k
    kind, arrangement = np.nonzero(useful)
    shapes = arrangements.take(arrangement, axis=1)
    if not options.par and kind.size:
        for side, count in zip(shapes, passes, strict=False):
            side[:] = even_cut(count.take(kind), side)
        keys = np.ravel_multi_index((kind, *shapes[::-1]), (len(kinds), *shapes.max(axis=1)[::-1] + 1))
        firsts = np.unique(keys, return_index=True)[1]
        kind, shapes = kind[firsts], shapes[:, firsts]
    columns = [*np.array(kinds).T.take(kind, axis=1), *shapes]
    return (
        CandidateTable(**dict(zip([*_MULTIPLIER.split(), "rows", "cols", "groups"], columns, strict=True)))
        if kind.size
        else None
    )


def wiring_numbers(grids: CandidateTable) -> Many:
    """Equal for grids that are wired alike."""
    columns = [grids.columns[name] for name in WIRING]
    return np.ravel_multi_index(columns, [column.max() + 1 for column in columns])


def strain(grid: CandidateTable | GemmSchedule) -> Many:
    """How hard a grid is to route. Streams that run side by side cost more than ones that cross."""
    return grid.rows * grid.cols * grid.groups * (grid.a_streams**2 + grid.b_streams**2)


def streams_in(grid: CandidateTable) -> Many:
    """A grid's size: the operand streams that end at multipliers."""
    return grid.rows * grid.cols * grid.groups * (grid.a_streams + grid.b_streams)
