"""The placer's kernels: a greedy first placement, and simulated annealing."""

import math
from typing import Any, NamedTuple

import numpy as np

from meshloom.native import Floats, Ints, kernel
from meshloom.pnr.arithmetic import RANDOM_RANGE, advance, below, larger, smaller
from meshloom.pnr.fabric import Lists, Sites

FREE = -1
RESERVED = -2
NEARBY = 3
SHARING_PASSES = 20
LATENCY_WEIGHT = 0.25

Directions = tuple[Any, Any, Any, Any]
"""Right, bottom, left and top, in single precision, so that one vector instruction takes all four."""


class Bundles(NamedTuple):
    """A bundle stands for all the nets over one list of `units`, root first. `weight` is what a link of it costs.
    `cost` is its estimate in the current layout. `reach` has eight numbers for each: how far its units go to the
    right, bottom, left and top, then the runners-up, so that a move is costed without a look at the other units."""

    total: int
    units: Lists
    of_unit: Lists
    weight: Floats
    cost: Floats
    reach: Floats


class Occupancy(NamedTuple):
    """Each unit's `kind` and `site`, and each site's `holder`: a unit, FREE or RESERVED."""

    kind: Ints
    site: Ints
    holder: Ints
    pinned: Ints


class Cooling(NamedTuple):
    """`steps` temperatures from `hot` to `cold`, in links, with `moves` tries at each."""

    hot: float
    cold: float
    steps: int
    moves: int
    seed: int


@kernel
def settle(
    sites: Sites, bundles: Bundles, occupancy: Occupancy, order: Ints, count: int, wished: int, wish: Floats
) -> int:
    """Give each unit of `order` a free site: the first `wished` near their `wish`, the rest near their neighbours."""
    for index in range(count):
        unit = order[index]
        if index >= wished:
            wish[2 * unit], wish[2 * unit + 1] = _among_neighbours(sites, bundles, occupancy, unit)
        best = occupancy.site[unit] = _nearest_free(sites, occupancy, wish, unit)
        occupancy.holder[best] = unit
        if index == wished - 1:
            _share_out(sites, occupancy, order, wished, wish)
    return 0


def _nearest_free(sites: Sites, occupancy: Occupancy, wish: Floats, unit: int) -> int:
    """All the sites are looked at only if none within `NEARBY` hops is free."""
    kind, x, y = occupancy.kind[unit], int(wish[2 * unit] + 0.5), int(wish[2 * unit + 1] + 0.5)
    best, least = -1, float(NEARBY**2)
    for row in range(max(y - NEARBY, 0), min(y + NEARBY + 1, sites.height)):
        for column in range(max(x - NEARBY, 0), min(x + NEARBY + 1, sites.width)):
            site = _near(sites, kind, column, row)
            regret = _regret(sites, wish, unit, site)
            if occupancy.holder[site] == FREE and (regret < least or (regret == least and site < best)):
                best, least = site, regret
    if best < 0:
        least = math.inf
        for at in range(sites.of_kind.start[kind], sites.of_kind.start[kind + 1]):
            site = sites.of_kind.items[at]
            if occupancy.holder[site] == FREE and _regret(sites, wish, unit, site) < least:
                best, least = site, _regret(sites, wish, unit, site)
    return best


def _regret(sites: Sites, wish: Floats, unit: int, site: int) -> float:
    return float(sites.x[site] - wish[2 * unit]) ** 2 + float(sites.y[site] - wish[2 * unit + 1]) ** 2


def _share_out(sites: Sites, occupancy: Occupancy, order: Ints, count: int, wish: Floats) -> None:
    """Late units got what was left, however far. Swaps that lower the squared distances spread that over all."""
    for _ in range(SHARING_PASSES):
        swaps = 0
        for index in range(count):
            unit = order[index]
            x, y = wish[2 * unit], wish[2 * unit + 1]
            reach = math.sqrt(_regret(sites, wish, unit, occupancy.site[unit])) + 1
            for row in range(max(int(y - reach), 0), min(int(y + reach) + 1, sites.height)):
                for column in range(max(int(x - reach), 0), min(int(x + reach) + 1, sites.width)):
                    here, there = occupancy.site[unit], _near(sites, occupancy.kind[unit], column, row)
                    other = occupancy.holder[there]
                    gain = _regret(sites, wish, unit, here) - _regret(sites, wish, unit, there)
                    if other >= 0:
                        gain += _regret(sites, wish, other, there) - _regret(sites, wish, other, here)
                    if gain > 1e-3 and may_move(occupancy, unit, there):
                        swap(occupancy, here, there)
                        swaps += 1
        if swaps == 0:
            break


def _near(sites: Sites, kind: int, x: int, y: int) -> int:
    return int(sites.near[(kind * sites.height + y) * sites.width + x])


def _among_neighbours(sites: Sites, bundles: Bundles, occupancy: Occupancy, unit: int) -> tuple[float, float]:
    """The mean position of the placed units that share a net with `unit`; the middle of the left edge if none."""
    x, y, total = 0.0, 0.0, 0.0
    for at in range(bundles.of_unit.start[unit], bundles.of_unit.start[unit + 1]):
        bundle = bundles.of_unit.items[at]
        for pin in range(bundles.units.start[bundle], bundles.units.start[bundle + 1]):
            site = occupancy.site[bundles.units.items[pin]]
            if site >= 0:
                x, y, total = x + sites.x[site], y + sites.y[site], total + 1
    return (x / total, y / total) if total else (0.0, sites.height / 2)


@kernel
def anneal(sites: Sites, bundles: Bundles, occupancy: Occupancy, movable: Ints, count: int, plan: Cooling) -> int:
    """Move and swap the `count` units of `movable`."""
    for bundle in range(bundles.total):
        _measure(sites, bundles, occupancy, bundle)
    random = plan.seed
    for step in range(plan.steps + 1):
        heat = plan.hot * (plan.cold / plan.hot) ** (step / plan.steps) if step < plan.steps else 0.0
        for _ in range(plan.moves):
            random = advance(random)
            unit = movable[below(random, count)]
            random = advance(random)
            here, there = occupancy.site[unit], propose(sites, bundles, occupancy, unit, random)
            other = occupancy.holder[there]
            if not may_move(occupancy, unit, there):
                continue
            swap(occupancy, here, there)
            change = cost_change(sites, bundles, occupancy, here, there)
            random = advance(random)
            if change <= 0 or (change < 12 * heat and random < RANDOM_RANGE * math.exp(-change / heat)):
                keep_costs(sites, bundles, occupancy, unit, other)
            else:
                swap(occupancy, here, there)
    return 0


def propose(sites: Sites, bundles: Bundles, occupancy: Occupancy, unit: int, random: int) -> int:
    """A site near the unit's own, near a unit that it talks to, or, seldom, anywhere."""
    kind, centre = occupancy.kind[unit], occupancy.site[unit]
    choice = below(random, 16)
    random = advance(random ^ (random >> 15))
    if choice == 0:
        first = sites.of_kind.start[kind]
        return int(sites.of_kind.items[first + below(random, sites.of_kind.start[kind + 1] - first)])
    first, last = bundles.of_unit.start[unit], bundles.of_unit.start[unit + 1]
    if choice < 6 and first < last:
        bundle = bundles.of_unit.items[first + below(random, last - first)]
        random = advance(random)
        first, last = bundles.units.start[bundle], bundles.units.start[bundle + 1]
        centre = occupancy.site[bundles.units.items[first + below(random, last - first)]]
    random = advance(random)
    x = min(max(int(sites.x[centre] + 0.5) + below(random, 5) - 2, 0), sites.width - 1)
    y = min(max(int(sites.y[centre] + 0.5) + below(advance(random), 5) - 2, 0), sites.height - 1)
    return _near(sites, kind, x, y)


def may_move(occupancy: Occupancy, unit: int, site: int) -> bool:
    other = occupancy.holder[site]
    return not occupancy.pinned[unit] and (
        other == FREE or (other >= 0 and other != unit and not occupancy.pinned[other])
    )


def swap(occupancy: Occupancy, here: int, there: int) -> None:
    first, second = occupancy.holder[here], occupancy.holder[there]
    occupancy.holder[here], occupancy.holder[there] = second, first
    if first >= 0:
        occupancy.site[first] = there
    if second >= 0:
        occupancy.site[second] = here


def cost_change(sites: Sites, bundles: Bundles, occupancy: Occupancy, here: int, there: int) -> float:
    """What it added to the cost that a unit went from `here` to `there`, in exchange for any that was there. Both
    lists of bundles are sorted, so a merge counts a shared one once."""
    of_unit, unit, other = bundles.of_unit, occupancy.holder[there], occupancy.holder[here]
    mine, my_end = of_unit.start[unit], of_unit.start[unit + 1]
    theirs, their_end = (of_unit.start[other], of_unit.start[other + 1]) if other >= 0 else (my_end, my_end)
    change = 0.0
    while mine < my_end or theirs < their_end:
        my_bundle = of_unit.items[mine] if mine < my_end else bundles.total
        their_bundle = of_unit.items[theirs] if theirs < their_end else bundles.total
        bundle = min(my_bundle, their_bundle)
        mine += my_bundle == bundle
        theirs += their_bundle == bundle
        left = here if my_bundle == bundle else there
        reached = there if their_bundle != bundle else here
        change += _cost(sites, bundles, occupancy, bundle, left, reached) - bundles.cost[bundle]
    return change


def keep_costs(sites: Sites, bundles: Bundles, occupancy: Occupancy, unit: int, other: int) -> None:
    for moved in (unit, other):
        if moved >= 0:
            for at in range(bundles.of_unit.start[moved], bundles.of_unit.start[moved + 1]):
                _measure(sites, bundles, occupancy, bundles.of_unit.items[at])


def _measure(sites: Sites, bundles: Bundles, occupancy: Occupancy, bundle: int) -> None:
    first, last = bundles.units.start[bundle], bundles.units.start[bundle + 1]
    root, lowest = occupancy.site[bundles.units.items[first]], np.float32(-math.inf)
    best, second = _four(sites.far, root), (lowest, lowest, lowest, lowest)
    for pin in range(first + 1, last):
        far = _four(sites.far, occupancy.site[bundles.units.items[pin]])
        best, second = _larger(best, far), _larger(second, _smaller(best, far))
    at, reach = 8 * bundle, bundles.reach
    reach[at], reach[at + 1], reach[at + 2], reach[at + 3] = best
    reach[at + 4], reach[at + 5], reach[at + 6], reach[at + 7] = second
    bundles.cost[bundle] = _cost(sites, bundles, occupancy, bundle, root, root)


def _four(numbers: Floats, row: int) -> Directions:
    return numbers[4 * row], numbers[4 * row + 1], numbers[4 * row + 2], numbers[4 * row + 3]


def _larger(a: Directions, b: Directions) -> Directions:
    return larger(a[0], b[0]), larger(a[1], b[1]), larger(a[2], b[2]), larger(a[3], b[3])


def _smaller(a: Directions, b: Directions) -> Directions:
    return smaller(a[0], b[0]), smaller(a[1], b[1]), smaller(a[2], b[2]), smaller(a[3], b[3])


def _without(best: Directions, second: Directions, left: Directions) -> Directions:
    """The runner-up counts on each side where the unit that `left` was the farthest."""
    return (
        second[0] if left[0] == best[0] else best[0],
        second[1] if left[1] == best[1] else best[1],
        second[2] if left[2] == best[2] else best[2],
        second[3] if left[3] == best[3] else best[3],
    )


def _cost(sites: Sites, bundles: Bundles, occupancy: Occupancy, bundle: int, left: int, reached: int) -> float:
    """Once one of its units has `left` a site and `reached` another: the links of a Steiner tree, estimated from the
    box that it must span, and the hops to its far corner.

    Half the perimeter is exact up to three pins. Further pins add the root of pins times area, which is nothing for
    pins in a line: that is what keeps the rows and columns of a grid straight.
    """
    first, last = bundles.units.start[bundle], bundles.units.start[bundle + 1]
    others = _without(_four(bundles.reach, 2 * bundle), _four(bundles.reach, 2 * bundle + 1), _four(sites.far, left))
    east, south, west, north = _larger(others, _four(sites.far, reached))
    zero: Any = np.float32(0)
    width, height = larger(east + west, zero), larger(south + north, zero)
    links = width + height + np.float32(0.35) * math.sqrt(np.float32(max(last - first - 3, 0)) * width * height)
    root = _four(sites.far, occupancy.site[bundles.units.items[first]])
    across = larger(larger(east + root[2], root[0] + west), zero)
    down = larger(larger(south + root[3], root[1] + north), zero)
    return float(bundles.weight[bundle] * (links + np.float32(LATENCY_WEIGHT) * (across + down)))
