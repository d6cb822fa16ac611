"""The router's kernel: one round of negotiation, in which each congested net grows a new tree by A* searches."""

import math
from typing import NamedTuple

from meshloom.native import Floats, Ints, kernel
from meshloom.pnr.fabric import Lists, Wires

UNROUTED = -1
OUT_OF_ROOM = -2
DONE = -1
DEPTH_WEIGHT = 0.15
EMPTY_SWITCH_COST = 0.25


class Demands(NamedTuple):
    """The nets of one network: the `sites` of each, root first, and whether it is a join."""

    total: int
    sites: Lists
    join: Ints


class Trees(NamedTuple):
    """Net `n` enters at `entry[n]`, or is UNROUTED, and takes `links[first[n]:last[n]]`."""

    entry: Ints
    first: Ints
    last: Ints
    links: Ints


class Market(NamedTuple):
    """A link costs more for its `history` of congestion, and `pressure` times more for each net over `capacity`."""

    load: Ints
    history: Floats
    capacity: int
    pressure: float


class Scratch(NamedTuple):
    """By switch: `depth` in the growing tree (-1 outside it), how many waiting leaves it is `wanted` by (0 between
    nets), the `search` that last reached it, at what `cost` and `via` which link. `gap` is by leaf: how far it is
    from the tree, or -1 once joined. `keys` and `heap` are a priority queue. `clock[0]` counts searches."""

    depth: Ints
    wanted: Ints
    search: Ints
    cost: Floats
    via: Ints
    gap: Floats
    keys: Floats
    heap: Ints
    clock: Ints


class Round(NamedTuple):
    """Nets are visited in `order`. A net is routed afresh if it is congested or marked in `redo`. `new` trees may
    take `room` links, and one tree more. Leaves join a tree farthest first, or else nearest first."""

    order: Ints
    redo: Ints
    room: int
    farthest_first: int


@kernel
def reroute(wires: Wires, nets: Demands, market: Market, old: Trees, new: Trees, work: Scratch, turn: Round) -> int:
    """Write every net's tree to `new`. Returns DONE, OUT_OF_ROOM, or a net whose pins no path connects."""
    end = 0
    for index in range(nets.total):
        net = turn.order[index]
        join = nets.join[net]
        new.first[net] = end
        stale = old.entry[net] == UNROUTED or turn.redo[net] != 0
        for at in range(old.first[net], old.last[net]):
            stale |= market.load[_used(wires, old.links[at], join)] > market.capacity
        if stale:
            for at in range(old.first[net], old.last[net]):
                market.load[_used(wires, old.links[at], join)] -= 1
            end = _grow(wires, nets, market, new, work, net, turn.farthest_first)
            if end < 0:
                return int(net)
        else:
            new.entry[net] = old.entry[net]
            for at in range(old.first[net], old.last[net]):
                new.links[end] = old.links[at]
                end += 1
        new.last[net] = end
        if end > turn.room:
            return OUT_OF_ROOM
    return DONE


def _used(wires: Wires, link: int, join: int) -> int:
    return int(wires.reverse[link]) if join else link


def _grow(wires: Wires, nets: Demands, market: Market, new: Trees, work: Scratch, net: int, farthest: int) -> int:
    """Build the tree of `net` from `new.first[net]` on. Returns where it ends, or -1 if a leaf is out of reach."""
    first, last = nets.sites.start[net], nets.sites.start[net + 1]
    root, end = nets.sites.items[first], int(new.first[net])
    own_first, own_last = wires.of_site.start[root], wires.of_site.start[root + 1]
    for pin in range(first + 1, last):
        work.gap[pin] = math.inf
        _want(wires, work, nets.sites.items[pin], 1)

    # Until the first path fixes the entry, every switch of the root stands in for the tree.
    box = (math.inf, math.inf, -math.inf, -math.inf)
    for at in range(own_first, own_last):
        work.depth[wires.of_site.items[at]] = 0
        box = _widened(wires, box, wires.of_site.items[at])
        _approach(wires, nets, work, net, wires.of_site.items[at], 0.5)
    new.entry[net] = wires.of_site.items[own_first]
    entered = False
    while True:
        pin = _next_leaf(work, first + 1, last, farthest != 0 or not entered)
        if pin < 0:
            break
        switch = _search(wires, market, work, nets.sites.items[pin], nets.join[net], box, last - first > 2)
        if switch < 0:
            return -1
        if not entered:
            entered = True
            new.entry[net] = switch
            for at in range(own_first, own_last):
                work.depth[wires.of_site.items[at]] = -1
            work.depth[switch] = 0
            box = _widened(wires, (math.inf, math.inf, -math.inf, -math.inf), switch)
        while True:
            _approach(wires, nets, work, net, switch, 0.0)
            link = work.via[switch]
            if link < 0:
                break
            new.links[end] = link
            end += 1
            market.load[_used(wires, link, nets.join[net])] += 1
            work.depth[wires.sink[link]] = work.depth[switch] + 1
            switch = wires.sink[link]
            box = _widened(wires, box, switch)

    for at in range(own_first, own_last):
        work.depth[wires.of_site.items[at]] = -1
    for at in range(new.first[net], end):
        work.depth[wires.sink[new.links[at]]] = -1
    return end


def _want(wires: Wires, work: Scratch, site: int, change: int) -> None:
    for at in range(wires.of_site.start[site], wires.of_site.start[site + 1]):
        work.wanted[wires.of_site.items[at]] += change


def _approach(wires: Wires, nets: Demands, work: Scratch, net: int, switch: int, extra: float) -> None:
    """The tree has reached `switch`: shorten the gaps, and, if `extra` is 0, join the leaves that touch it."""
    for pin in range(nets.sites.start[net] + 1, nets.sites.start[net + 1]):
        if work.gap[pin] < 0:
            continue
        site = nets.sites.items[pin]
        for at in range(wires.of_site.start[site], wires.of_site.start[site + 1]):
            own = wires.of_site.items[at]
            gap = abs(wires.x[own] - wires.x[switch]) + abs(wires.y[own] - wires.y[switch]) + extra
            if own == switch and extra == 0:
                gap = -1.0
                _want(wires, work, site, -1)
            if gap < work.gap[pin]:
                work.gap[pin] = gap


def _next_leaf(work: Scratch, first: int, last: int, farthest: bool) -> int:
    best = -1
    for pin in range(first, last):
        if work.gap[pin] >= 0 and (best < 0 or (work.gap[pin] > work.gap[best]) == farthest):
            best = pin
    return best


Box = tuple[float, float, float, float]


def _widened(wires: Wires, box: Box, switch: int) -> Box:
    x, y = float(wires.x[switch]), float(wires.y[switch])
    return min(box[0], x), min(box[1], y), max(box[2], x), max(box[3], y)


def _distance(wires: Wires, box: Box, switch: int) -> float:
    x, y = float(wires.x[switch]), float(wires.y[switch])
    return max(box[0] - x, x - box[2], 0.0) + max(box[1] - y, y - box[3], 0.0)


def _search(wires: Wires, market: Market, work: Scratch, site: int, join: int, box: Box, multicast: bool) -> int:
    """The switch of the tree, which lies in `box`, from which `work.via` leads most cheaply to `site`; or -1.

    A multicast pays for each switch that no waiting leaf touches, so that one path serves many leaves.
    """
    work.clock[0] += 1
    now = work.clock[0]
    toll = EMPTY_SWITCH_COST if multicast else 0.0
    size = 0
    for at in range(wires.of_site.start[site], wires.of_site.start[site + 1]):
        switch = wires.of_site.items[at]
        work.search[switch], work.cost[switch], work.via[switch] = now, toll / work.wanted[switch], -1
        size = _push(wires, work, size, switch, box)
    while size:
        switch = work.heap[0]
        size = _pop(work, size)
        if work.depth[switch] >= 0:
            return int(switch)
        if work.search[switch] != now:
            continue
        work.search[switch] = -now
        for at in range(wires.into.start[switch], wires.into.start[switch + 1]):
            link = wires.into.items[at]
            before, used = wires.source[link], _used(wires, link, join)
            if used < 0 or work.search[before] == -now:
                continue
            excess = max(market.load[used] + 1 - market.capacity, 0)
            price = (1 + market.history[used]) * (1 + market.pressure * excess)
            cost = work.cost[switch] + price + toll / (1 + 2 * work.wanted[before])
            if work.search[before] != now or cost < work.cost[before]:
                work.search[before], work.cost[before], work.via[before] = now, cost, link
                size = _push(wires, work, size, before, box)
    return -1


def _push(wires: Wires, work: Scratch, size: int, switch: int, box: Box) -> int:
    """The estimate is a hair too high, so that of many equal paths the search follows one to its end."""
    key = work.cost[switch] + 1.001 * _distance(wires, box, switch) + DEPTH_WEIGHT * max(work.depth[switch], 0)
    at = size
    while at and work.keys[(at - 1) >> 1] > key:
        parent = (at - 1) >> 1
        work.keys[at], work.heap[at] = work.keys[parent], work.heap[parent]
        at = parent
    work.keys[at], work.heap[at] = key, switch
    return size + 1


def _pop(work: Scratch, size: int) -> int:
    size -= 1
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += child + 1 < size and work.keys[child + 1] < work.keys[child]
        if work.keys[child] >= work.keys[size]:
            break
        work.keys[at], work.heap[at] = work.keys[child], work.heap[child]
        at = child
    work.keys[at], work.heap[at] = work.keys[size], work.heap[size]
    return size
