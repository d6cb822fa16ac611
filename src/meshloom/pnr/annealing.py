"""The placer's kernels: a greedy first placement, and simulated annealing."""

import math
from typing import NamedTuple

import numpy as np

from meshloom.native import Floats, Ints, kernel
from meshloom.pnr.arithmetic import RANDOM_RANGE, advance, below, larger, smaller
from meshloom.pnr.fabric import Lists, Sites

FREE = -1
RESERVED = -2
SHARING_PASSES = 20
LATENCY_WEIGHT = 0.25


class Bundles(NamedTuple):
    """A bundle stands for all the nets over one list of `units`, root first. `weight` is what a link of it costs.
    `cost` is its estimate in the current layout. `reach` has eight numbers for each: how far its units go to the
    right, bottom, left and top, each with the runner-up, so that a move is costed without a look at the other units."""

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


class Schedule(NamedTuple):
    """`steps` temperatures from `hot` to `cold`, in links, with `moves` tries at each."""

    hot: float
    cold: float
    steps: int
    moves: int
    seed: int


@kernel
def settle(
    sites: Sites, bundles: Bundles, layout: Occupancy, order: Ints, count: int, wished: int, wish: Floats
) -> int:
    """Give each unit of `order` a free site: the first `wished` near their `wish`, the rest near their neighbours."""
    for index in range(count):
        unit = order[index]
        if index >= wished:
            wish[2 * unit], wish[2 * unit + 1] = _among_neighbours(sites, bundles, layout, unit)
        best, least = -1, math.inf
        for at in range(sites.of_kind.start[layout.kind[unit]], sites.of_kind.start[layout.kind[unit] + 1]):
            site = sites.of_kind.items[at]
            if layout.holder[site] == FREE and _regret(sites, wish, unit, site) < least:
                best, least = site, _regret(sites, wish, unit, site)
        layout.site[unit] = best
        layout.holder[best] = unit
        if index == wished - 1:
            _share_out(sites, layout, order, wished, wish)
    return 0


def _regret(sites: Sites, wish: Floats, unit: int, site: int) -> float:
    return float(sites.x[site] - wish[2 * unit]) ** 2 + float(sites.y[site] - wish[2 * unit + 1]) ** 2


def _share_out(sites: Sites, layout: Occupancy, order: Ints, count: int, wish: Floats) -> None:
    """Late units got what was left, however far. Swaps that lower the squared distances spread that over all."""
    for _ in range(SHARING_PASSES):
        swaps = 0
        for index in range(count):
            unit = order[index]
            x, y = wish[2 * unit], wish[2 * unit + 1]
            reach = math.sqrt(_regret(sites, wish, unit, layout.site[unit])) + 1
            for row in range(max(int(y - reach), 0), min(int(y + reach) + 1, sites.height)):
                for column in range(max(int(x - reach), 0), min(int(x + reach) + 1, sites.width)):
                    here, there = layout.site[unit], _near(sites, layout.kind[unit], column, row)
                    other = layout.holder[there]
                    gain = _regret(sites, wish, unit, here) - _regret(sites, wish, unit, there)
                    if other >= 0:
                        gain += _regret(sites, wish, other, there) - _regret(sites, wish, other, here)
                    if gain > 1e-3 and may_move(layout, unit, there):
                        swap(layout, here, there)
                        swaps += 1
        if swaps == 0:
            break


def _near(sites: Sites, kind: int, x: int, y: int) -> int:
    return int(sites.near[(kind * sites.height + y) * sites.width + x])


def _among_neighbours(sites: Sites, bundles: Bundles, layout: Occupancy, unit: int) -> tuple[float, float]:
    """The mean position of the placed units that share a net with `unit`; the middle of the left edge if none."""
    x, y, total = 0.0, 0.0, 0.0
    for at in range(bundles.of_unit.start[unit], bundles.of_unit.start[unit + 1]):
        bundle = bundles.of_unit.items[at]
        for pin in range(bundles.units.start[bundle], bundles.units.start[bundle + 1]):
            site = layout.site[bundles.units.items[pin]]
            if site >= 0:
                x, y, total = x + sites.x[site], y + sites.y[site], total + 1
    return (x / total, y / total) if total else (0.0, sites.height / 2)


@kernel
def anneal(sites: Sites, bundles: Bundles, layout: Occupancy, movable: Ints, count: int, plan: Schedule) -> int:
    """Move and swap the `count` units of `movable`."""
    for bundle in range(bundles.total):
        _measure(sites, bundles, layout, bundle)
    random = plan.seed
    for step in range(plan.steps + 1):
        heat = plan.hot * (plan.cold / plan.hot) ** (step / plan.steps) if step < plan.steps else 0.0
        for _ in range(plan.moves):
            random = advance(random)
            unit = movable[below(random, count)]
            random = advance(random)
            here, there = layout.site[unit], propose(sites, bundles, layout, unit, random)
            other = layout.holder[there]
            if not may_move(layout, unit, there):
                continue
            swap(layout, here, there)
            change = cost_change(sites, bundles, layout, here, there)
            random = advance(random)
            if change <= 0 or (change < 12 * heat and random < RANDOM_RANGE * math.exp(-change / heat)):
                keep_costs(sites, bundles, layout, unit, other)
            else:
                swap(layout, here, there)
    return 0


def propose(sites: Sites, bundles: Bundles, layout: Occupancy, unit: int, random: int) -> int:
    """A site near the unit's own, near a unit that it talks to, or, seldom, anywhere."""
    kind, centre = layout.kind[unit], layout.site[unit]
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
        centre = layout.site[bundles.units.items[first + below(random, last - first)]]
    random = advance(random)
    x = min(max(int(sites.x[centre] + 0.5) + below(random, 5) - 2, 0), sites.width - 1)
    y = min(max(int(sites.y[centre] + 0.5) + below(advance(random), 5) - 2, 0), sites.height - 1)
    return _near(sites, kind, x, y)


def may_move(layout: Occupancy, unit: int, site: int) -> bool:
    other = layout.holder[site]
    return not layout.pinned[unit] and (other == FREE or (other >= 0 and other != unit and not layout.pinned[other]))


def swap(layout: Occupancy, here: int, there: int) -> None:
    first, second = layout.holder[here], layout.holder[there]
    layout.holder[here], layout.holder[there] = second, first
    if first >= 0:
        layout.site[first] = there
    if second >= 0:
        layout.site[second] = here


def cost_change(sites: Sites, bundles: Bundles, layout: Occupancy, here: int, there: int) -> float:
    """What it added to the cost that a unit went from `here` to `there`, in exchange for any that was there. Both
    lists of bundles are sorted, so a merge counts a shared one once."""
    of_unit, unit, other = bundles.of_unit, layout.holder[there], layout.holder[here]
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
        change += _cost(sites, bundles, layout, bundle, left, reached) - bundles.cost[bundle]
    return change


def keep_costs(sites: Sites, bundles: Bundles, layout: Occupancy, unit: int, other: int) -> None:
    for moved in (unit, other):
        if moved >= 0:
            for at in range(bundles.of_unit.start[moved], bundles.of_unit.start[moved + 1]):
                _measure(sites, bundles, layout, bundles.of_unit.items[at])


def _measure(sites: Sites, bundles: Bundles, layout: Occupancy, bundle: int) -> None:
    first, last = bundles.units.start[bundle], bundles.units.start[bundle + 1]
    east = south = west = north = (-math.inf, -math.inf)
    for pin in range(first, last):
        site = layout.site[bundles.units.items[pin]]
        east, south = _top_two(east, _far(sites, site, 0)), _top_two(south, _far(sites, site, 1))
        west, north = _top_two(west, _far(sites, site, 2)), _top_two(north, _far(sites, site, 3))
    at, reach = 8 * bundle, bundles.reach
    (reach[at], reach[at + 1]), (reach[at + 2], reach[at + 3]) = east, south
    (reach[at + 4], reach[at + 5]), (reach[at + 6], reach[at + 7]) = west, north
    root = layout.site[bundles.units.items[first]]
    bundles.cost[bundle] = _cost(sites, bundles, layout, bundle, root, root)


def _top_two(two: tuple[float, float], far: float) -> tuple[float, float]:
    return larger(two[0], far), larger(two[1], smaller(two[0], far))


def _far(sites: Sites, site: int, side: int) -> float:
    """How far a tree must go to the right, bottom, left or top, to meet one of the site's switches."""
    return float(sites.box[4 * site + side] if side < 2 else -sites.box[4 * site + side])


def _reach(sites: Sites, bundles: Bundles, bundle: int, side: int, left: int, reached: int) -> float:
    best, second = bundles.reach[8 * bundle + 2 * side], bundles.reach[8 * bundle + 2 * side + 1]
    return larger(second if _far(sites, left, side) == best else best, _far(sites, reached, side))


def _cost(sites: Sites, bundles: Bundles, layout: Occupancy, bundle: int, left: int, reached: int) -> float:
    """Once one of its units has `left` a site and `reached` another: the links of a Steiner tree, estimated from the
    box that it must span, and the hops to its far corner.

    Half the perimeter is exact up to three pins. Further pins add the root of pins times area, which is nothing for
    pins in a line: that is what keeps the rows and columns of a grid straight.
    """
    first, last = bundles.units.start[bundle], bundles.units.start[bundle + 1]
    east, south = _reach(sites, bundles, bundle, 0, left, reached), _reach(sites, bundles, bundle, 1, left, reached)
    west, north = _reach(sites, bundles, bundle, 2, left, reached), _reach(sites, bundles, bundle, 3, left, reached)
    width, height = larger(east + west, 0.0), larger(south + north, 0.0)
    links = width + height
    if last - first > 3:
        links += 0.35 * math.sqrt((last - first - 3) * width * height)
    box, root = sites.box, 4 * layout.site[bundles.units.items[first]]
    across = larger(larger(east - box[root + 2], box[root] + west), 0.0)
    down = larger(larger(south - box[root + 3], box[root + 1] + north), 0.0)
    return float(np.float32(bundles.weight[bundle] * (links + LATENCY_WEIGHT * (across + down))))
