"""What the two routers take and give."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshloom.design.netlist import Net, Route
from meshloom.native import Ints
from meshloom.pnr.fabric import SwitchLinks
from meshloom.target.graph import Link, ResourceGraph


class Demand(NamedTuple):
    """A net as the routers see it: its units, root first."""

    units: tuple[int, ...]
    join: bool


class Tree(NamedTuple):
    """Links by number, each after the one that reaches its start. A join occupies their reverses."""

    entry: int
    links: list[int]


@dataclass(frozen=True)
class Routing:
    """One network: a tree for each demand, with the units on `sites`, and the `load` of each link."""

    sites: list[int]
    trees: list[Tree]
    load: Ints


def overuse(load: Ints, capacity: int) -> int:
    return int(np.maximum(load - capacity, 0).sum())


def link_loads(graph: ResourceGraph, nets: Iterable[Net]) -> dict[str, bytes]:
    """For each network, how many of the routed nets are on each link."""
    loads = {network: Counter[Link]() for network in graph.capacity}
    for net in nets:
        loads[net.network].update(net.directed_links)
    return {network: bytes([min(load.get(link, 0), 255) for link in graph.links]) for network, load in loads.items()}


def occupied(wires: SwitchLinks, demand: Demand, links: list[int]) -> list[int]:
    """The links whose capacity `demand` takes. -1 stands for a reverse link that the graph lacks."""
    return wires.reverse[links].tolist() if demand.join else links


def to_route(graph: ResourceGraph, tree: Tree, leaf_sites: list[int]) -> Route:
    """Each leaf leaves the tree at its earliest switch, and links that then lead to no leaf are dropped."""
    if not tree.links:
        return Route(tree.entry, (), (tree.entry,) * len(leaf_sites))
    links = [graph.links[link] for link in tree.links]
    depth = {tree.entry: 0}
    for start, end in links:
        depth[end] = depth[start] + 1
    exits = [min(filter(depth.__contains__, graph.sites[site].switches), key=depth.__getitem__) for site in leaf_sites]
    needed = set(exits)
    for start, end in reversed(links):
        if end in needed:
            needed.add(start)
    return Route(tree.entry, tuple([link for link in links if link[1] in needed]), tuple(exits))
