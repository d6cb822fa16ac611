"""Placement with the router in the loop: move a unit of a congested net, route its nets again, keep what is cheaper.

The annealer's estimate knows neither the direction of a link nor who else wants it. Real routes do. They find, for
example, that three streams fit down a line of two links each way only if they start from opposite ends.
"""

from typing import NamedTuple

from meshloom.native import Ints, kernel
from meshloom.pnr.annealing import Bundles, Occupancy, cost_change, keep_costs, may_move, propose, swap
from meshloom.pnr.arithmetic import RANDOM_RANGE, advance, below
from meshloom.pnr.fabric import Lists, Sites, SwitchLinks
from meshloom.pnr.maze import UNROUTED, Demands, Market, Scratch, Trees, charge, congested, grow

SLACK = 20.0  # A move that lengthens the estimate by more links than this is not worth routing.
HEAT = 2.0  # A move is kept if it costs less than a random part of this.
TRIES_A_NET = 8
STEPS_A_ROUND = 200_000


class Placement(NamedTuple):
    """`nets_of` lists each unit's nets on the network being routed."""

    sites: Sites
    bundles: Bundles
    occupancy: Occupancy
    nets_of: Lists


class MoveScratch(NamedTuple):
    """Scratch for the `crowded` nets, and for the nets that a move has `touched` with the `entry`, `first` and `last`
    that each had. New trees go from `end` of the trees' links up to `room`."""

    crowded: Ints
    touched: Ints
    entry: Ints
    first: Ints
    last: Ints
    end: int
    room: int
    seed: int


@kernel
def relieve(
    wires: SwitchLinks, nets: Demands, market: Market, trees: Trees, work: Scratch, place: Placement, moves: MoveScratch
) -> int:
    """Half of the moves are of a net's root. One in four is of any net, since one with room may be in the way."""
    occupancy, random, end = place.occupancy, moves.seed, moves.end
    crowded = work.clock[1] = 0
    for net in range(nets.total):
        moves.crowded[crowded] = net
        crowded += congested(wires, nets, market, trees, net)
    for attempt in range(TRIES_A_NET * (crowded + 8)):
        if work.clock[1] > STEPS_A_ROUND:
            break
        random = advance(random)
        net = moves.crowded[below(random, crowded)] if attempt % 4 else below(random, nets.total)
        if attempt % 4 and not congested(wires, nets, market, trees, net):
            continue
        random = advance(random)
        first, pins = nets.units.start[net], nets.units.start[net + 1] - nets.units.start[net]
        unit = nets.units.items[first + max(below(random, 2 * pins - 2) - pins + 2, 0) % pins]
        random = advance(random)
        here, there = occupancy.site[unit], propose(place.sites, place.bundles, occupancy, unit, random)
        if not may_move(occupancy, unit, there):
            continue
        other = occupancy.holder[there]
        swap(occupancy, here, there)
        if cost_change(place.sites, place.bundles, occupancy, here, there) < SLACK:
            random = advance(random)
            count = _touch(nets, trees, place.nets_of, moves, unit, other)
            if _route_again(wires, nets, market, trees, work, moves, count, HEAT * random / RANDOM_RANGE, end):
                keep_costs(place.sites, place.bundles, occupancy, unit, other)
                end = trees.last[moves.touched[count - 1]]
                continue
        swap(occupancy, here, there)
    return 0


def _touch(nets: Demands, trees: Trees, nets_of: Lists, moves: MoveScratch, unit: int, other: int) -> int:
    """Note the nets of both units, each once, and count them. A net whose root has moved starts afresh."""
    count = 0
    for moved in (unit, other):
        if moved < 0:
            continue
        for at in range(nets_of.start[moved], nets_of.start[moved + 1]):
            net = moves.touched[count] = nets_of.items[at]
            index = 0
            while moves.touched[index] != net:
                index += 1
            if index == count:
                moves.entry[index], moves.first[index] = trees.entry[net], trees.first[net]
                moves.last[index] = trees.last[net]
                count += 1
            if nets.units.items[nets.units.start[net]] == moved:
                trees.entry[net] = UNROUTED
    return count


def _route_again(
    wires: SwitchLinks,
    nets: Demands,
    market: Market,
    trees: Trees,
    work: Scratch,
    moves: MoveScratch,
    count: int,
    allowance: float,
    end: int,
) -> bool:
    """Route the touched nets; or restore them, if they cost over `allowance` more than they did."""
    for index in range(count):
        allowance += charge(wires, nets, market, trees, moves.touched[index], -1)
    done = 0
    while done < count and allowance >= 0 and end <= moves.room:
        net = moves.touched[done]
        if not grow(wires, nets, market, trees, work, net, end, 1.25 * allowance + 1):
            allowance = -1.0
        allowance -= charge(wires, nets, market, trees, net, 1)
        end = trees.last[net]
        done += 1
    if done == count and allowance >= 0:
        return True
    for index in range(count):
        net = moves.touched[index]
        if index < done:
            charge(wires, nets, market, trees, net, -1)
        trees.entry[net], trees.first[net], trees.last[net] = moves.entry[index], moves.first[index], moves.last[index]
        charge(wires, nets, market, trees, net, 1)
    return False
