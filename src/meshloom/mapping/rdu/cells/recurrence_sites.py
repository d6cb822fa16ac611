"""Chooses sites for the units of a phase's recurrences, where every hop is paid on every trip."""

from collections import defaultdict
from collections.abc import Mapping
from math import exp
from random import Random

import numpy as np
from msgspec.structs import replace

from meshloom.design.design import Phase
from meshloom.design.netlist import Unit
from meshloom.ir.formats import Array
from meshloom.ir.record import by_identity
from meshloom.target.graph import ResourceGraph

MAX_UNITS = 40
_MOVES = 300
"""For each unit."""
_NEAR = 2
"""A unit moves to within so many hops of one that it talks to."""

HopCosts = Mapping[tuple[int, int], float]
"""For two units, about the cycles that each hop between them adds to the phase."""


def drawn_together(placed: Phase, costs: HopCosts, graph: ResourceGraph, seed: int) -> tuple[Unit, ...]:
    """The phase's units with sites for just those in `costs`, annealed from where they are."""
    partners: dict[int, list[tuple[int, float]]] = defaultdict(list)
    for (first, second), cost in costs.items():
        partners[first].append((second, cost))
        partners[second].append((first, cost))
    (hops, near), random, units = _distances(graph), Random(seed), list(partners)
    site = {unit: placed.units[unit].site for unit in units}
    holder = {at: unit for unit, at in site.items()}

    def length(*moving: int) -> float:
        return sum(cost * hops[site[unit]][site[other]] for unit in moving for other, cost in partners[unit])

    moves, hottest = _MOVES * len(units), max(costs.values()) / 2
    for move in range(moves):
        unit = random.choice(units)
        sites = near[site[random.choice(partners[unit])[0]], placed.units[unit].kind]
        old, new = site[unit], random.choice(sites or [site[unit]])
        swap = {unit: new} | ({holder[new]: old} if new in holder else {})
        back, before = {each: site[each] for each in swap}, length(*swap)
        site |= swap
        if random.random() < exp(min(0.0, before - length(*swap)) / (hottest * 0.01 ** (move / moves))):
            del holder[old]
            holder |= {at: each for each, at in swap.items()}
        else:
            site |= back
    return tuple(replace(unit, site=site.get(number, -1)) for number, unit in enumerate(placed.units))


@by_identity(4)
def _distances(graph: ResourceGraph) -> tuple[list[list[int]], dict[tuple[int, str], list[int]]]:
    """The links between each two sites; and for each site and kind, the sites of that kind that are near it."""
    places = np.array(graph.switches)
    link = np.abs(places[graph.links[0][0]] - places[graph.links[0][1]]).sum()
    corners = [places[list(site.switches)] for site in graph.sites]
    low, high = (np.array([end(each, axis=0) for each in corners]) for end in (np.min, np.max))
    gaps: Array = np.maximum(0, np.maximum(low[:, None] - high, low - high[:, None])).sum(axis=2)
    hops, near = np.rint(gaps / link).astype(int), defaultdict(list)
    for first, second in np.argwhere(hops < _NEAR).tolist():
        near[first, graph.sites[second].kind].append(second)
    return hops.tolist(), near
