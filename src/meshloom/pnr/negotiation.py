"""Negotiated congestion: nets share links at a rising price until none is over its capacity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshloom.native import Floats, Ints
from meshloom.pnr import maze
from meshloom.pnr.fabric import Wires, lists


class Demand(NamedTuple):
    """A net as the routers see it: its sites, root first."""

    sites: tuple[int, ...]
    join: bool


class Tree(NamedTuple):
    """Links by number, as they lead away from `entry`. A join occupies their reverses."""

    entry: int
    links: list[int]


@dataclass(frozen=True)
class Routing:
    """The least congested round: a tree for each demand, the `load` of each link, and their excess in all."""

    trees: list[Tree]
    load: Ints
    overuse: int
    history: Floats


class Disconnected(Exception):
    """No path joins the pins of the demand whose index is the argument."""


def occupied(wires: Wires, demand: Demand, tree: Tree) -> list[int]:
    return wires.reverse[tree.links].tolist() if demand.join else tree.links


def negotiate(
    wires: Wires,
    demands: Sequence[Demand],
    capacity: int,
    known: Mapping[tuple[int, ...], Tree],
    seed: int,
    rounds: int,
) -> Routing:
    """Route one network. A demand starts on the tree that is `known` for its sites, if there is one."""
    count, switches, links = len(demands), len(wires.x), len(wires.source)
    nets = maze.Demands(count, lists([d.sites for d in demands]), np.array([d.join for d in demands], np.int32))
    trees, load = _starting_trees(wires, demands, known)
    history = np.zeros(links, np.float32)
    work = _scratch(switches, links, len(nets.sites.items))
    room = min(count, 2 * capacity) * links
    redo = np.zeros(count, np.int32)
    best, least, best_load, improved = trees, -1, load, 0
    for index in range(rounds):
        order = np.argsort(_scrambled(count, seed + index)).astype(np.int32)
        market = maze.Market(load, history, capacity, min(0.5 * 1.2**index, 4.0))
        new = maze.Trees(*np.empty((3, count), np.int32), np.empty(room + switches, np.int32))
        status = maze.reroute(wires, nets, market, trees, new, work, maze.Round(order, redo, room, index % 2 == 0))
        if status >= 0:
            raise Disconnected(status)
        if status == maze.OUT_OF_ROOM:
            return Routing([], load, int(np.maximum(load - capacity, 0).sum()), history)
        trees = new
        excess = np.maximum(load - capacity, 0)
        overuse = int(excess.sum())
        if least < 0 or overuse < least:
            best, least, best_load, improved = trees, overuse, load.copy(), index
        if overuse == 0 or index - improved > 4 + rounds // (1 + least):
            break
        history += 0.3 * excess
    entry, first, last = (column.tolist() for column in best[:3])
    found = [Tree(entry[net], best.links[first[net] : last[net]].tolist()) for net in range(count)]
    return Routing(found, best_load, least, history)


def _scrambled(count: int, seed: int) -> np.ndarray:
    """Keys in a seeded order, without the cost of importing numpy.random."""
    keys = (np.arange(count, dtype=np.uint32) + np.uint32(seed * 40503 % 2**32)) * np.uint32(2654435761)
    return (keys ^ (keys >> 15)) * np.uint32(2246822519)


def _starting_trees(
    wires: Wires, demands: Sequence[Demand], known: Mapping[tuple[int, ...], Tree]
) -> tuple[maze.Trees, Ints]:
    unrouted = Tree(maze.UNROUTED, [])
    trees, taken = [], []
    for demand in demands:
        tree = known.get(demand.sites, unrouted)
        links = occupied(wires, demand, tree)
        trees.append(unrouted if -1 in links else tree)
        taken += [] if -1 in links else links
    start, items = lists([tree.links for tree in trees])
    load = np.bincount(np.array(taken, np.int32), minlength=len(wires.source)).astype(np.int32)
    return maze.Trees(np.array([tree.entry for tree in trees], np.int32), start[:-1], start[1:], items), load


def _scratch(switches: int, links: int, pins: int) -> maze.Scratch:
    return maze.Scratch(
        depth=np.full(switches, -1, np.int32),
        wanted=np.zeros(switches, np.int32),
        search=np.zeros(switches, np.int32),
        cost=np.empty(switches, np.float32),
        via=np.empty(switches, np.int32),
        gap=np.empty(pins, np.float32),
        keys=np.empty(links + switches, np.float32),
        heap=np.empty(links + switches, np.int32),
        clock=np.zeros(1, np.int32),
    )
