"""Placement: from a netlist to the annealer's arrays and back."""

from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from meshloom.design.netlist import Net, Unit
from meshloom.native import Ints
from meshloom.pnr.annealing import FREE, RESERVED, Bundles, Cooling, Occupancy, anneal, settle
from meshloom.pnr.fabric import Fabric, lists, transposed

Start = Mapping[int, tuple[float, float]]

COLD = 0.1
STEPS = 20
MANY_UNITS = 500


def terminals(net: Net) -> tuple[int, ...]:
    """The root's unit, then the other units in order. Nets with equal terminals can share one tree."""
    root = net.root.unit
    if len(net.leaves) == 1 and (only := net.leaves[0].unit) != root:
        return root, only
    return root, *sorted({leaf.unit for leaf in net.leaves} - {root})


def bundle(units: int, nets: Sequence[Net], capacity: Mapping[str, int]) -> Bundles:
    """A net weighs the share of a link that it takes, and one of the narrowest network weighs 1."""
    narrowest = min((capacity[net.network] for net in nets), default=1)
    weights: dict[tuple[int, ...], float] = {}
    for (own, network), count in Counter([(terminals(net), net.network) for net in nets]).items():
        weights[own] = max(weights.get(own, 0), count * narrowest / capacity[network])
    members, weight = lists(list(weights)), np.fromiter(weights.values(), np.float32)
    cost, reach = np.zeros(len(weights), np.float32), np.zeros(8 * len(weights), np.float32)
    return Bundles(len(weights), members, transposed(members, units), weight, cost, reach)


class Settler:
    """Makes first layouts: pinned units, then the `wished` ones, then each other one beside the units it talks to."""

    def __init__(
        self, units: Sequence[Unit], bundles: Bundles, fabric: Fabric, wished: list[int], reserved: Collection[int]
    ) -> None:
        self._bundles, self._fabric, self._wished = bundles, fabric, np.array(wished, np.int32)
        kind = np.array([fabric.kinds[unit.kind] for unit in units], np.int32)
        site = np.array([unit.site for unit in units], np.int32)
        pinned = np.flatnonzero(site >= 0)
        holder = np.full(len(fabric.graph.sites), FREE, np.int32)
        holder[list(reserved)] = RESERVED
        holder[site[pinned]] = pinned
        self._empty = Occupancy(kind, site, holder, (site >= 0).astype(np.int32))
        scarcest_first = np.argsort(np.diff(fabric.sites.of_kind.start)[kind], kind="stable").tolist()
        order = np.array(_outwards([*pinned.tolist(), *wished], scarcest_first, bundles), np.int32)
        self._order = order[site[order] < 0]

    def occupancy(self, positions: ArrayLike) -> Occupancy:
        """`positions` has an (x, y) for each of the wished units."""
        fabric, occupancy = self._fabric, Occupancy._make(each.copy() for each in self._empty)
        wish = np.zeros((len(occupancy.site), 2), np.float32)
        wish[self._wished] = (np.array(positions, float).reshape(-1, 2) - fabric.corner) / fabric.hop
        if not np.isfinite(wish).all():
            raise ValueError("a start position is not finite")
        wish[:] = wish.clip(0, (fabric.sites.width, fabric.sites.height))
        free = int(np.count_nonzero(occupancy.site[self._wished] < 0))
        settle(fabric.sites, self._bundles, occupancy, self._order, len(self._order), free, wish.ravel())
        return occupancy


def _outwards(first: list[int], others: list[int], bundles: Bundles) -> list[int]:
    """All units, breadth first from `first`, and from the next of `others` whenever that runs out."""
    unit_start, unit_bundles = (array.tolist() for array in bundles.of_unit)
    bundle_start, bundle_units = (array.tolist() for array in bundles.units)
    order: dict[int, None] = {}
    followed: set[int] = set()
    for origins in chain([first], ([unit] for unit in others if unit not in order)):
        queue = deque(origins)
        while queue:
            unit = queue.popleft()
            if unit in order:
                continue
            order[unit] = None
            for index in unit_bundles[unit_start[unit] : unit_start[unit + 1]]:
                if index not in followed:
                    followed.add(index)
                    queue.extend(bundle_units[bundle_start[index] : bundle_start[index + 1]])
    return list(order)


def refine(occupancy: Occupancy, bundles: Bundles, fabric: Fabric, hot: float, moves_a_unit: int, seed: int) -> float:
    """Anneal `occupancy` in place from the temperature `hot`, and give its cost in links."""
    movable: Ints = np.flatnonzero(occupancy.pinned == 0).astype(np.int32)
    plan = Cooling(hot, COLD, STEPS, len(movable) * moves_a_unit // STEPS, seed)
    anneal(fabric.sites, bundles, occupancy, movable, len(movable), plan)
    return float(bundles.cost.sum())
