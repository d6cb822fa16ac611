"""Negotiated congestion: nets share links at a rising price until none is over its capacity."""

from collections.abc import Mapping, Sequence
from math import inf
from random import Random

import numpy as np

from meshloom.native import Ints
from meshloom.pnr import maze
from meshloom.pnr.annealing import Bundles, Occupancy
from meshloom.pnr.congestion_moves import MoveScratch, Placement, relieve
from meshloom.pnr.fabric import Fabric, SwitchLinks, lists, transposed
from meshloom.pnr.routing import Demand, Routing, Tree, occupied, overuse

ROUNDS = 200
STALL = 3, 0.85
"""Units are moved only once so many rounds have failed to bring the overuse under this share: new routes cost less."""
ROUNDS_BETWEEN_FRESH_TREES = 16
HISTORY_STEP = 0.6
MAX_PRESSURE = 12.0
NEARLY = 10  # An overuse this small is worth more patience, the exact router and another placement.
PATIENCE = ((NEARLY, 40, 1.0), (150, 20, 0.9), (inf, 7, 0.8))
"""An overuse up to the first number has the second, in rounds, to fall below the third, as a share of itself."""


class Disconnected(Exception):
    """No path joins the pins of the demand whose index is the argument."""


def negotiate(
    fabric: Fabric,
    demands: Sequence[Demand],
    capacity: int,
    occupancy: Occupancy,
    bundles: Bundles | None,
    known: Mapping[tuple[int, ...], Tree],
    random: Random,
    steps: float = inf,
    others: bytes = b"",
) -> Routing:
    """The least congested round on one network. A demand starts on the tree that is `known` for its units.

    Given `bundles`, it also moves the units of `occupancy` out of congestion, and ends once that has taken `steps`.
    Those of a routing that is nearly there count for a quarter. `others` has the nets that are on each link already.
    """
    wires, count = fabric.wires, len(demands)
    switches, links = len(wires.x), len(wires.source)
    members = lists([demand.units for demand in demands])
    nets = maze.Demands(count, members, np.array([demand.join for demand in demands], np.int32), occupancy.site)
    trees, load = _starting_trees(wires, demands, known)
    if others:
        load += np.frombuffer(others, np.uint8)
    history = np.zeros(links, np.float32)
    work = _scratch(switches, links, len(members.items))
    room = 8 * min(count, capacity) * links
    place = Placement(fabric.sites, bundles, occupancy, transposed(members, len(occupancy.site))) if bundles else None
    order = list(range(count))
    least, stalled = list[int](), False
    while steps > 0 and not _finished(least):
        index = len(least)
        if index % 4 == 0:
            random.shuffle(order)
        market = maze.Market(load, history, capacity, min(0.5 * 1.2**index, MAX_PRESSURE))
        current = maze.Round(np.array(order, np.int32), room, mend=index > 1 and index % ROUNDS_BETWEEN_FRESH_TREES > 0)
        entry, first, last = np.empty((3, count), np.int32)
        old, trees = trees, maze.Trees(entry, first, last, np.empty(room + switches, np.int32))
        status = maze.reroute(wires, nets, market, old, trees, work, current)
        if status >= 0:
            raise Disconnected(status)
        if status == maze.OUT_OF_ROOM:
            return Routing(occupancy.site.tolist(), [], load)
        stalled |= index > STALL[0] and least[-1] >= STALL[1] * least[-1 - STALL[0]]
        if place and stalled and overuse(load, capacity):
            crowded, touched, entry, first, last = np.empty((5, count + 1), np.int32)
            moves = MoveScratch(
                crowded, touched, entry, first, last, int(trees.last.max()), room, random.getrandbits(32)
            )
            relieve(wires, nets, market, trees, work, place, moves)
            steps -= int(work.clock[1]) * (0.25 if overuse(load, capacity) <= NEARLY else 1)
        excess = overuse(load, capacity)
        if not least or excess < least[-1]:
            best_trees, best_sites, best_load = trees, occupancy.site.tolist(), load.copy()
        least.append(min([excess, *least[-1:]]))
        history += HISTORY_STEP * np.maximum(load - capacity, 0)
    entries, firsts, lasts = (column.tolist() for column in best_trees[:3])
    found = [Tree(entries[net], best_trees.links[firsts[net] : lasts[net]].tolist()) for net in range(count)]
    return Routing(best_sites, found, best_load)


def _finished(least: list[int]) -> bool:
    """`least` is the lowest overuse up to each round. A large one must keep falling fast to be worth going on."""
    if not least:
        return False
    if least[-1] == 0 or len(least) == ROUNDS:
        return True
    patience, share = next((rounds, share) for most, rounds, share in PATIENCE if least[-1] <= most)
    return len(least) > patience and least[-1] >= share * least[-1 - patience]


def _starting_trees(
    wires: SwitchLinks, demands: Sequence[Demand], known: Mapping[tuple[int, ...], Tree]
) -> tuple[maze.Trees, Ints]:
    """A token on its data's tree and a credit on the reverse fit wherever a link has two of them to one of data."""
    unrouted = Tree(maze.UNROUTED, [])
    trees: list[Tree] = []
    taken: list[int] = []
    for demand in demands:
        tree = known.get(demand.units, unrouted)
        links = occupied(wires, demand, tree.links)
        if -1 in links:
            tree, links = unrouted, []
        trees.append(tree)
        taken += links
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
        waiting=np.empty(pins, np.int32),
        gap=np.empty(pins, np.float32),
        keys=np.empty(links + switches, np.float32),
        heap=np.empty(links + switches, np.int32),
        clock=np.zeros(2, np.int32),
    )
