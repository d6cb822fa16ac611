"""A structured start for a grid of units. Annealing alone does not find straight rows among hundreds of them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import permutations
from math import prod, sqrt

import numpy as np

from meshloom.design.netlist import Net, Unit
from meshloom.native import Floats, Ints
from meshloom.pnr.bounds import Unroutable, check_sites
from meshloom.pnr.fabric import Fabric, fabric_of
from meshloom.pnr.placer import MANY_UNITS, Settler, Start, bundle, refine
from meshloom.target.graph import ResourceGraph

SMALLEST = 12  # Fewer units than this need no start.
DENSEST = 0.5  # A part of the chip is too small if the nets would take more of its links than this.
HOPELESS = 0.66
"""A design of many units is not worth routing if its nets would take this share of all the links."""
TRIAL_HEAT = 0.5
TRIAL_MOVES, LARGE_TRIAL_MOVES = 40, 25
WORTH_A_TRIAL = 1.25  # A way whose nets start so much longer than another's does not catch up.


def grid_start(
    units: Sequence[Unit],
    nets: Sequence[Net],
    graph: ResourceGraph,
    grid: Mapping[tuple[int, ...], int],
    reserved: Collection[int] = (),
    folds: int = 1,
    upright: bool = False,
) -> Start:
    """The `start` for `grid`, which maps indexes to unit numbers: of the ways to lay its axes on the chip, the one
    with the shortest nets after a brief anneal. Raises `Unroutable` if even those are far too long. If pinned units lie
    on a ribbon of several `folds`, one way has the grid's first axis follow that. A small grid lies at the left
    edge, or stands `upright` among the pinned units."""
    if len(grid) < SMALLEST:
        return {}
    check_sites(units, graph, reserved)
    fabric = fabric_of(graph)
    bundles = bundle(len(units), nets, graph.capacity)
    settler = Settler(units, bundles, fabric, list(grid.values()), reserved)
    best, least = np.empty((0, 2)), np.inf
    kind = units[next(iter(grid.values()))].kind
    chip, share = _chip(fabric, kind), sum(unit.kind == kind for unit in units) / graph.count(kind)
    links = len(graph.links) * min(graph.capacity.values())
    flats = list(_flattenings(indexes := np.array(list(grid), np.int32)))
    moves = TRIAL_MOVES if len(units) < MANY_UNITS else LARGE_TRIAL_MOVES
    for part in [1.0, *(room * share for room in (1.1, 2.2) if room * share < 0.75 and folds == 1)]:
        ways, trials = [], []
        for flat in flats:
            columns, rows = (flat.max(axis=0) + 1).tolist()
            corner, size = _left_part(*chip, part, columns / rows)
            if upright and part < 1 and any(unit.site >= 0 for unit in units):
                pinned = [graph.sites[unit.site].x for unit in units if unit.site >= 0]
                corner, size = _upright_part(*chip, part, sum(pinned) / len(pinned))
            long = int(np.argmax(density := (columns, rows) / size))
            ways.append(corner + size * _folded(flat, long, max(int(sqrt(density[long] / density[1 - long]) + 0.3), 1)))
            if folds > 1 and part == 1 and np.array_equal(flat[:, 1], indexes[:, 0]):
                ways.append(corner + size * _folded(flat, 1, folds))
        for positions in ways:
            occupancy = settler.occupancy(positions)
            trials.append((refine(occupancy, bundles, fabric, TRIAL_HEAT, 0, 0), positions, occupancy))
        worth = WORTH_A_TRIAL * min(unrefined for unrefined, _, _ in trials)
        for unrefined, positions, occupancy in trials:
            cost = refine(occupancy, bundles, fabric, TRIAL_HEAT, moves, 0) if unrefined <= worth else np.inf
            if cost < least and (part == 1 or cost < DENSEST * part * links):
                best, least = positions, cost
    if len(units) >= MANY_UNITS and least > HOPELESS * links:
        network = min(graph.capacity, key=graph.capacity.__getitem__)
        raise Unroutable("links", round(least), round(HOPELESS * links), network, round(least - links / 2))
    return {unit: (x, y) for unit, (x, y) in zip(grid.values(), best.tolist(), strict=True)}


def _chip(fabric: Fabric, kind: str) -> tuple[Floats, Floats]:
    """The corner and the size of what the sites of `kind` cover."""
    sites, first = fabric.sites, fabric.sites.of_kind.start
    own = sites.of_kind.items[first[fabric.kinds[kind]] : first[fabric.kinds[kind] + 1]]
    centres = np.stack([sites.x[own], sites.y[own]], axis=1)
    return fabric.corner + fabric.hop * (centres.min(axis=0) - 0.5), fabric.hop * (np.ptp(centres, axis=0) + 1)


def _left_part(corner: Floats, size: Floats, part: float, aspect: float) -> tuple[Floats, Floats]:
    """That `part` of the area, at the middle of the left edge, and as near `aspect` times wider than high as fits."""
    area = part * size.prod()
    width = min(max(sqrt(area * aspect), area / size[1]), size[0])
    small = np.array([width, area / width], np.float32)
    return corner + (size - small) * np.array([0, 0.5], np.float32), small


def _upright_part(corner: Floats, size: Floats, part: float, middle: float) -> tuple[Floats, Floats]:
    small = size * np.array([part, 1], np.float32)
    left = np.clip(middle - corner[0] - small[0] / 2, 0, size[0] - small[0])
    return corner + np.array([left, 0], np.float32), small


def _flattenings(indexes: Ints) -> Iterator[Ints]:
    """Each way to share the axes out between x and y, as an (x, y) for each unit."""
    extents = (indexes.max(axis=0) + 1).tolist()
    axes = [axis for axis, extent in enumerate(extents) if extent > 1]
    cuts = range(1, len(axes)) if len(axes) > 1 else (0, 1)
    for order in permutations(axes):
        for cut in cuts:
            flat = np.zeros((len(indexes), 2), np.int32)
            for side, nested in enumerate((order[:cut], order[cut:])):
                for level, axis in enumerate(nested):
                    flat[:, side] += indexes[:, axis] * prod(extents[inner] for inner in nested[level + 1 :])
            yield flat


def _folded(flat: Ints, long: int, folds: int) -> Floats:
    """Positions in the unit square. A grid far longer than the region is folded to and fro, like a ribbon."""
    extent = flat.max(axis=0) + 1
    strip, along = np.divmod((flat[:, long] + 0.5) / extent[long] * folds, 1)
    across = (flat[:, 1 - long] + 0.5) / extent[1 - long]
    back = strip % 2 == 1
    square = np.empty(flat.shape, np.float32)
    square[:, long] = np.where(back, 1 - along, along)
    square[:, 1 - long] = (strip + np.where(back, 1 - across, across)) / folds
    return square
