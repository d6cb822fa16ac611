"""The transformations that a graph takes before its operations are fused for a Tensix chip."""

from collections.abc import Callable
from functools import partial
from math import log, prod

from meshloom.ir.graph import Graph, Operation
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Options
from meshloom.target.tensix import L1_ALIGNMENT, TILE, Tensix, tiles
from meshloom.transform.channels_last import channels_last
from meshloom.transform.iterators import rank
from meshloom.transform.masked_scans import masked_scans
from meshloom.transform.online_softmax import online_softmax
from meshloom.transform.partial_folds import inner_iterators, partial_folds
from meshloom.transform.space_to_depth import channels_beside_rows, space_to_depth
from meshloom.transform.split_softmax import softmax_sums, split_softmax
from meshloom.transform.to_matmul import product_sizes
from meshloom.transform.unfolding import unfolding
from meshloom.transform.unrolled_windows import unrolled_windows

LONG_TILES = 64
"""A sum that gives one core this many tiles for each of its results takes longer than a second program's launch."""
LONG_VECTOR_TILES = 16
"""The same for whole tiles on the vector unit, which also does the element-wise work round the sum."""
PART_TILES, JOIN_TILES, RAGGED_KEYS = 4, 12, 1.5
"""In the time of so many tiles of scores, a core starts and ends a part of a softmax, and a program joins the parts.
Keys that are no whole tiles take so many times as long."""


def prepared(graph: Graph, target: Tensix, options: Options) -> list[Rewrite]:
    """A schedule that the user gives is for the reductions as they are written, and so is a list's."""
    steps: list[Callable[[Graph], Rewrite | None]] = [masked_scans, channels_last]
    if not graph.independent:
        steps += [partial(each, aligned=L1_ALIGNMENT, pitch=TILE) for each in (channels_beside_rows, space_to_depth)]
        steps.append(partial(unfolding, aligned=L1_ALIGNMENT // 2, pitch=TILE))
    steps.append(partial(unrolled_windows, aligned=L1_ALIGNMENT // 2))
    if not options.ordered_floats:
        steps.append(online_softmax)
        if not (graph.independent or options.tile or options.tile_k or options.par or options.subblock or options.acc):
            steps += [partial(split_softmax, parts_of=partial(_key_parts, target)), partial(_partial_folds, target)]
    found: list[Rewrite] = []
    for step in steps:
        if rewrite := step(graph):
            found.append(rewrite)
            graph = rewrite.graph
    return found


def _key_parts(target: Tensix, product: Operation) -> int:
    """The parts of attention's keys that leave the busiest core the fewest tiles of scores to make."""
    batch, *sides = product_sizes(product)
    busy, keys = batch * tiles(min(sides)), product.sizes[-1]

    def cost(parts: int) -> float:
        ragged = RAGGED_KEYS if keys // parts % TILE else 1
        return ceil_div(busy * parts, target.cores) * (tiles(keys // parts) * ragged + PART_TILES) + JOIN_TILES * (
            parts > 1
        )

    choices = (parts for parts in range(1, 4 * target.cores + 1) if not keys % parts and parts < keys)
    return min(choices, key=cost, default=1) if busy < 2 * target.cores and min(sides) <= TILE else 1


def _partial_folds(target: Tensix, graph: Graph) -> Rewrite | None:
    """Attention's folds stay whole, to be fused."""
    stored = {each.name for each in graph.tensors if each.role != "temporary"}
    whole = {each.result.tensor for found in softmax_sums(graph) for each in (found.largest, *found.sums)}
    return partial_folds(graph, lambda fold: 1 if fold.result.tensor in whole else _parts(stored, target, fold))


def _parts(stored: set[str], target: Tensix, fold: Operation) -> int:
    """Enough parts to give most cores one. Each of a product's is whole tiles, and a thin one needs only the cores
    that keep DRAM busy. A product of two temporaries may be attention's, which is better left whole to be fused."""
    depth = rank(fold)
    outer, inner = fold.sizes[depth], prod(fold.sizes[depth + 1 :])
    if fold.is_contraction and depth:
        batch, rows, columns = product_sizes(fold)
        busy, thin = batch * tiles(rows) * tiles(columns), min(rows, columns) <= TILE
        if batch > 1 or stored.isdisjoint(fold.sources) or fold.combiner != "fadd":
            return 1
        wanted = min(target.cores / (1 + thin) / busy, outer * inner / (LONG_TILES / 2 * TILE))
        choices = [
            parts for parts in range(1, target.cores + 1) if not outer % parts and not outer // parts * inner % TILE
        ]
    elif beside := inner_iterators(fold):
        busy = tiles(prod(fold.sizes[axis] for axis in (*range(depth), *beside)))
        wanted = min(target.cores / busy, outer / (LONG_TILES / 4 * TILE))
        choices = [parts for parts in range(1, target.cores + 1) if not outer % parts]
    else:
        busy = tiles(results := prod(fold.sizes[:depth]))
        wanted = min(target.cores * TILE / results, outer * inner / (2 * TILE))
        choices = [parts for parts in range(1, min(outer, 4 * target.cores * TILE) + 1) if not outer % parts]
    if 4 * busy > target.cores or outer * inner < _long(fold, prod(fold.sizes[:depth]), outer * inner):
        return 1
    return min(
        (parts for parts in choices if outer // parts * inner > 1),
        key=lambda parts: abs(log(parts / wanted)),
        default=1,
    )


def _long(fold: Operation, results: int, terms: int) -> int:
    """The terms for each result from which a fold is worth cutting. A lone row fills whole tiles, where each of
    several rows takes one row of a tile."""
    if not fold.macs and results == 1:
        return LONG_TILES * TILE * TILE
    return (LONG_TILES if fold.macs or terms % TILE else LONG_VECTOR_TILES) * TILE
