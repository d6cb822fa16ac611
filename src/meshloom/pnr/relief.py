"""Placement with the router in the loop: move a unit of a congested net, route its nets again, keep what is cheaper.

The annealer's estimate knows neither the direction of a link nor who else wants it. Real routes do. They find, for
example, that three streams fit down a line of two links each way only if they start from opposite ends.
"""

from typing import NamedTuple

from meshloom.native import Ints, kernel
from meshloom.pnr.annealing import Bundles, Layout, cost_change, keep_costs, may_move, propose, swap
from meshloom.pnr.arithmetic import RANDOM_RANGE, advance, below
from meshloom.pnr.fabric import Lists, Sites, Wires
from meshloom.pnr.maze import UNROUTED, Demands, Market, Scratch, Trees, charge, congested, grow

SLACK = 20.0  # A move that lengthens the estimate by more links than this is not worth routing.
HEAT = 2.0  # A move is kept if it costs less than a random part of this.


class Effort(NamedTuple):
    """`tries` moves, whose new trees go from `end` of the trees' links up to `room`."""

    tries: int
    seed: int
    end: int
    room: int


class Undo(NamedTuple):
    """The `nets` that a move touches, and the `entry`, `first` and `last` that each had."""

    nets: Ints
    entry: Ints
    first: Ints
    last: Ints


class Placement(NamedTuple):
    """`nets_of` lists each unit's nets on the network being routed."""

    sites: Sites
    bundles: Bundles
    layout: Layout
    nets_of: Lists


@kernel
def relieve(
    wires: Wires, nets: Demands, market: Market, trees: Trees, work: Scratch, place: Placement, undo: Undo, plan: Effort
) -> int:
    """Half of the moves are of a net's root. One net in 16 is tried though it has room, since it may be in the way."""
    layout, random, end = place.layout, plan.seed, plan.end
    for _ in range(plan.tries):
        random = advance(random)
        net = below(random, nets.total)
        random = advance(random)
        if below(random, 16) and not congested(wires, nets, market, trees, net):
            continue
        random = advance(random)
        first, count = nets.units.start[net], nets.units.start[net + 1] - nets.units.start[net]
        unit = nets.units.items[first + max(below(random, 2 * count - 2) - count + 2, 0)]
        random = advance(random)
        here, there = layout.site[unit], propose(place.sites, place.bundles, layout, unit, random)
        if not may_move(layout, unit, there):
            continue
        other = layout.holder[there]
        swap(layout, here, there)
        if cost_change(place.sites, place.bundles, layout, unit, other) < SLACK:
            random = advance(random)
            count = _touched(place.nets_of, undo, unit, other)
            allowance = HEAT * random / RANDOM_RANGE
            new_end = _route_again(
                wires, nets, market, trees, work, undo, count, unit, other, allowance, end, plan.room
            )
            if new_end >= 0:
                keep_costs(place.bundles, unit, other)
                end = new_end
                continue
        swap(layout, here, there)
    return 0


def _touched(nets_of: Lists, undo: Undo, unit: int, other: int) -> int:
    count = 0
    for moved in (unit, other):
        if moved < 0:
            continue
        for at in range(nets_of.start[moved], nets_of.start[moved + 1]):
            undo.nets[count] = nets_of.items[at]
            earlier = 0
            while undo.nets[earlier] != nets_of.items[at]:
                earlier += 1
            count += earlier == count
    return count


def _route_again(
    wires: Wires,
    nets: Demands,
    market: Market,
    trees: Trees,
    work: Scratch,
    undo: Undo,
    count: int,
    unit: int,
    other: int,
    allowance: float,
    end: int,
    room: int,
) -> int:
    """The new end of the trees' links; or -1, with the old trees restored, if the new ones cost too much."""
    for index in range(count):
        net = undo.nets[index]
        undo.entry[index], undo.first[index], undo.last[index] = trees.entry[net], trees.first[net], trees.last[net]
        allowance += charge(wires, nets, market, trees, net, -1)
    done = 0
    while done < count and allowance >= 0 and end <= room:
        net = undo.nets[done]
        root = nets.units.items[nets.units.start[net]]
        if root in (unit, other):
            trees.entry[net] = UNROUTED
        if not grow(wires, nets, market, trees, work, net, end, 1):
            allowance = -1.0
        allowance -= charge(wires, nets, market, trees, net, 1)
        end = trees.last[net]
        done += 1
    if done == count and allowance >= 0:
        return end
    for index in range(count):
        net = undo.nets[index]
        if index < done:
            charge(wires, nets, market, trees, net, -1)
        trees.entry[net], trees.first[net], trees.last[net] = undo.entry[index], undo.first[index], undo.last[index]
        charge(wires, nets, market, trees, net, 1)
    return -1
