"""Chooses sites and routes for the units of a phase's recurrences, where every hop is paid on every trip."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from functools import partial
from math import exp
from random import Random

import numpy as np
from msgspec.structs import replace

from meshloom.design.design import Phase
from meshloom.design.netlist import Route, Unit
from meshloom.ir.formats import Array
from meshloom.ir.record import by_identity
from meshloom.target.graph import Link, ResourceGraph

MAX_UNITS = 40
_MOVES = 300
"""For each unit."""
_NEAR = 2
"""A unit moves to within so many hops of one that it talks to."""

HopCosts = Mapping[tuple[int, int], float]
"""For two units, about the cycles that each hop between them adds to the phase."""


def drawn_together(placed: Phase, costs: HopCosts, graph: ResourceGraph, seed: int) -> tuple[Unit, ...]:
    """The phase's units with sites for just those in `costs`, annealed from where they are. Distances are squared,
    since of two ways round a recurrence only the longer counts."""
    partners: dict[int, list[tuple[int, float]]] = defaultdict(list)
    for (first, second), cost in costs.items():
        partners[first].append((second, cost))
        partners[second].append((first, cost))
    (hops, near), random, units = _distances(graph), Random(seed), list(partners)
    site = {unit: placed.units[unit].site for unit in units}
    holder = {at: unit for unit, at in site.items()}

    def length(*moving: int) -> float:
        return sum(cost * hops[site[unit]][site[other]] ** 2 for unit in moving for other, cost in partners[unit])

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


def straightened(placed: Phase, costs: HopCosts, graph: ResourceGraph) -> Phase:
    """The router saves links, so its trees may wander. Each net in `costs` gets a tree of shortest paths instead, from
    the switch that suits its recurrences, over the links that have room."""
    nets = list(placed.nets)
    load = Counter((net.network, link) for net in nets for link in net.directed_links)
    onward = defaultdict(list)
    for start, end in graph.links:
        onward[start].append(end)
    for number, net in enumerate(nets):
        weights = [costs.get((net.root.unit, leaf.unit), 0) for leaf in net.leaves]
        if net.join or not net.route or not any(weights):
            continue
        load.subtract((net.network, link) for link in net.route.links)
        full = {
            link
            for (network, link), count in load.items()
            if network == net.network and count >= graph.capacity[network]
        }
        entries, *leaves = (graph.sites[placed.units[pin.unit].site].switches for pin in (net.root, *net.leaves))
        routes = [net.route, *filter(None, (_shortest(entry, leaves, onward, full) for entry in entries))]
        nets[number] = replace(net, route=(route := min(routes, key=partial(_lateness, weights))))
        load.update((net.network, link) for link in route.links)
    return replace(placed, nets=tuple(nets))


def _lateness(weights: list[float], route: Route) -> tuple[float, int]:
    hops = route.hops_to
    return sum(weight * hops[exit] ** 2 for weight, exit in zip(weights, route.exits, strict=True)), len(route.links)


def _shortest(
    entry: int, leaves: list[tuple[int, ...]], onward: Mapping[int, list[int]], full: Container[Link]
) -> Route | None:
    """Breadth first, to the nearest of each leaf's switches."""
    before, reached, exits = {entry: entry}, [entry], dict[int, int]()
    for switch in reached:
        exits |= {at: switch for at, own in enumerate(leaves) if switch in own and at not in exits}
        if len(exits) == len(leaves):
            needed = set(exits.values())
            for each in reversed(reached):
                needed |= {before[each]} if each in needed else set()
            links = tuple((before[each], each) for each in reached[1:] if each in needed)
            return Route(entry, links, tuple(exits[at] for at in range(len(leaves))))
        for end in onward[switch]:
            if end not in before and (switch, end) not in full:
                before[end] = switch
                reached.append(end)
    return None
