"""The router's kernel: one round of negotiation, in which each congested net grows a new tree by A* searches."""

import math
from typing import NamedTuple

from meshloom.native import Floats, Ints, kernel
from meshloom.pnr.arithmetic import larger, smaller
from meshloom.pnr.fabric import Lists, SwitchLinks

UNROUTED = -1
OUT_OF_ROOM = -2
DONE = -1
GREED = 1.15
DEPTH_WEIGHT = 0.15
EMPTY_SWITCH_COST = 0.25

BoundingBox = tuple[float, float, float, float]
EMPTY_BOX = (math.inf, math.inf, -math.inf, -math.inf)


class Demands(NamedTuple):
    """The nets of one network: the `units` of each, root first, and whether it is a join; and each unit's `site`."""

    total: int
    units: Lists
    join: Ints
    site: Ints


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
    nets), the `search` that last reached it, at what `cost` and `via` which link. `waiting` has the sites of the
    leaves that are still to join, and `gap` how far each is from the tree. `keys` and `heap` are a priority queue.
    `clock` counts the searches, and the steps of those in one kernel call."""

    depth: Ints
    wanted: Ints
    search: Ints
    cost: Floats
    via: Ints
    waiting: Ints
    gap: Floats
    keys: Floats
    heap: Ints
    clock: Ints


class Round(NamedTuple):
    """Nets are visited in `order`, and their `new` trees may take `room` links, and one tree more. A congested net
    keeps its sound branches if `mend` is set."""

    order: Ints
    room: int
    mend: int


@kernel
def reroute(
    wires: SwitchLinks, nets: Demands, market: Market, old: Trees, new: Trees, work: Scratch, current: Round
) -> int:
    """Write every net's tree to `new`. Returns DONE, OUT_OF_ROOM, or a net whose pins no path connects."""
    end = work.clock[1] = 0
    for index in range(nets.total):
        net = current.order[index]
        new.entry[net], new.first[net] = old.entry[net], end
        for at in range(old.first[net], old.last[net]):
            new.links[end] = old.links[at]
            end += 1
        new.last[net] = end
        if new.entry[net] == UNROUTED or congested(wires, nets, market, new, net):
            charge(wires, nets, market, new, net, -1)
            if not current.mend:
                new.entry[net] = UNROUTED
            if not grow(wires, nets, market, new, work, net, new.first[net], math.inf):
                return int(net)
            charge(wires, nets, market, new, net, 1)
            end = new.last[net]
        if end > current.room:
            return OUT_OF_ROOM
    return DONE


def congested(wires: SwitchLinks, nets: Demands, market: Market, trees: Trees, net: int) -> bool:
    found = False
    for at in range(trees.first[net], trees.last[net]):
        found |= market.load[_used(wires, trees.links[at], nets.join[net])] > market.capacity
    return found


def charge(wires: SwitchLinks, nets: Demands, market: Market, trees: Trees, net: int, change: int) -> float:
    """Put the tree of `net` on its links (+1) or take it off them (-1). Returns its price."""
    total = 0.0
    for at in range(trees.first[net], trees.last[net]):
        used = _used(wires, trees.links[at], nets.join[net])
        market.load[used] += min(change, 0)
        total += _price(market, used)
        market.load[used] += max(change, 0)
    return total


def _used(wires: SwitchLinks, link: int, join: int) -> int:
    return int(wires.reverse[link]) if join else link


def _price(market: Market, link: int) -> float:
    """What one more net would pay."""
    excess = max(market.load[link] + 1 - market.capacity, 0)
    return float((1 + market.history[link]) * (1 + market.pressure * excess))


def grow(
    wires: SwitchLinks, nets: Demands, market: Market, trees: Trees, work: Scratch, net: int, end: int, limit: float
) -> bool:
    """Write a tree for `net`, which is off its links, at `end` of `trees.links`. False if a leaf costs over `limit`.

    Unless the net is UNROUTED, it keeps the branches of its last tree that have room and still lead to a leaf. The
    farthest leaf joins first: its path is a short trunk that passes many of the others.
    """
    first, last = nets.units.start[net], nets.units.start[net + 1]
    root = _site(nets, first)
    _salvage(wires, nets, market, trees, work, net, end)
    entered = trees.last[net] > trees.first[net]
    if entered:
        work.depth[trees.entry[net]] = 0
        for at in range(trees.first[net], trees.last[net]):
            work.depth[wires.sink[trees.links[at]]] = work.depth[wires.source[trees.links[at]]] + 1
    for pin in range(first + 1, last):
        work.waiting[pin - first - 1], work.gap[pin - first - 1] = _site(nets, pin), math.inf
        _want(wires, work, _site(nets, pin), 1)
    count, box, connected = _join(wires, work, last - first - 1), EMPTY_BOX, True
    if entered:
        box = _reach(wires, work, count, box, trees.entry[net], 0.0)
        for at in range(trees.first[net], trees.last[net]):
            box = _reach(wires, work, count, box, wires.sink[trees.links[at]], 0.0)
    else:  # Until the first path fixes the entry, every switch of the root stands in for the tree.
        for at in range(wires.of_site.start[root], wires.of_site.start[root + 1]):
            trees.entry[net] = wires.of_site.items[at]
            work.depth[trees.entry[net]] = 0
            box = _reach(wires, work, count, box, trees.entry[net], 0.5)

    while count:
        switch = _search(wires, market, work, _farthest(work, count), nets.join[net], box, last - first > 2, limit)
        if switch < 0:
            connected = False
            break
        grown, fresh = trees.last[net], not entered
        if fresh:
            entered, box, trees.entry[net] = True, EMPTY_BOX, switch
            _forget_site(wires, work, root)
            work.depth[switch] = 0
        while work.via[switch] >= 0:
            link = work.via[switch]
            trees.links[trees.last[net]] = link
            trees.last[net] += 1
            work.depth[wires.sink[link]] = work.depth[switch] + 1
            switch = wires.sink[link]
        count = _join(wires, work, count)
        if fresh:
            box = _reach(wires, work, count, box, trees.entry[net], 0.0)
        for at in range(grown, trees.last[net]):
            box = _reach(wires, work, count, box, wires.sink[trees.links[at]], 0.0)
    for leaf in range(count):
        _want(wires, work, work.waiting[leaf], -1)
    _trim(wires, nets, trees, work, net)
    _forget_site(wires, work, root)
    return connected


def _site(nets: Demands, pin: int) -> int:
    return int(nets.site[nets.units.items[pin]])


def _forget_site(wires: SwitchLinks, work: Scratch, site: int) -> None:
    for at in range(wires.of_site.start[site], wires.of_site.start[site + 1]):
        work.depth[wires.of_site.items[at]] = -1


def _salvage(
    wires: SwitchLinks, nets: Demands, market: Market, trees: Trees, work: Scratch, net: int, end: int
) -> None:
    """Copy to `end` what the entry still reaches over links with room."""
    first, last = trees.first[net], trees.last[net]
    trees.first[net], trees.last[net] = end, end
    if trees.entry[net] == UNROUTED:
        return
    work.depth[trees.entry[net]] = 0
    for at in range(first, last):
        link = trees.links[at]
        depth = work.depth[wires.source[link]]
        if depth >= 0 and market.load[_used(wires, link, nets.join[net])] < market.capacity:
            work.depth[wires.sink[link]] = depth + 1
            trees.links[trees.last[net]] = link
            trees.last[net] += 1
    _trim(wires, nets, trees, work, net)


def _trim(wires: SwitchLinks, nets: Demands, trees: Trees, work: Scratch, net: int) -> None:
    """Keep only the links that lead to some leaf's earliest switch, and clear `work.depth`."""
    work.clock[0] += 1
    needed = work.clock[0]
    for pin in range(nets.units.start[net] + 1, nets.units.start[net + 1]):
        site, earliest = _site(nets, pin), -1
        for at in range(wires.of_site.start[site], wires.of_site.start[site + 1]):
            switch = wires.of_site.items[at]
            if work.depth[switch] >= 0 and (earliest < 0 or work.depth[switch] < work.depth[earliest]):
                earliest = switch
        if earliest >= 0:
            work.search[earliest] = needed
    first, last = trees.first[net], trees.last[net]
    for at in range(last - 1, first - 1, -1):
        if work.search[wires.sink[trees.links[at]]] == needed:
            work.search[wires.source[trees.links[at]]] = needed
    work.depth[trees.entry[net]] = -1
    trees.last[net] = first
    for at in range(first, last):
        link = trees.links[at]
        work.depth[wires.sink[link]] = -1
        if work.search[wires.sink[link]] == needed:
            trees.links[trees.last[net]] = link
            trees.last[net] += 1


def _want(wires: SwitchLinks, work: Scratch, site: int, change: int) -> None:
    for at in range(wires.of_site.start[site], wires.of_site.start[site + 1]):
        work.wanted[wires.of_site.items[at]] += change


def _join(wires: SwitchLinks, work: Scratch, count: int) -> int:
    """Of the `count` waiting leaves, drop those that touch the tree, and count the others."""
    left = 0
    for leaf in range(count):
        site, touches = work.waiting[leaf], False
        for at in range(wires.of_site.start[site], wires.of_site.start[site + 1]):
            touches |= work.depth[wires.of_site.items[at]] >= 0
        if touches:
            _want(wires, work, site, -1)
        else:
            work.waiting[left], work.gap[left] = site, work.gap[leaf]
            left += 1
    return left


def _reach(wires: SwitchLinks, work: Scratch, count: int, box: BoundingBox, switch: int, extra: float) -> BoundingBox:
    """Shorten the waiting leaves' gaps for a new `switch` of the tree, and widen its `box`."""
    x, y = float(wires.x[switch]), float(wires.y[switch])
    for leaf in range(count):
        at = 4 * work.waiting[leaf]
        own = wires.box[at], wires.box[at + 1], wires.box[at + 2], wires.box[at + 3]
        work.gap[leaf] = smaller(work.gap[leaf], _distance(wires, own, switch) + extra)
    return smaller(box[0], x), smaller(box[1], y), larger(box[2], x), larger(box[3], y)


def _farthest(work: Scratch, count: int) -> int:
    """The site of the waiting leaf with the widest gap."""
    best = 0
    for leaf in range(count):
        if work.gap[leaf] > work.gap[best]:
            best = leaf
    return int(work.waiting[best])


def _distance(wires: SwitchLinks, box: BoundingBox, switch: int) -> float:
    x, y = float(wires.x[switch]), float(wires.y[switch])
    return larger(larger(box[0] - x, x - box[2]), 0.0) + larger(larger(box[1] - y, y - box[3]), 0.0)


def _search(
    wires: SwitchLinks,
    market: Market,
    work: Scratch,
    site: int,
    join: int,
    box: BoundingBox,
    multicast: bool,
    limit: float,
) -> int:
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
    while size and work.keys[0] <= limit:
        work.clock[1] += 1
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
            cost = work.cost[switch] + _price(market, used) + toll / (1 + 2 * work.wanted[before])
            if work.search[before] != now or cost < work.cost[before]:
                work.search[before], work.cost[before], work.via[before] = now, cost, link
                size = _push(wires, work, size, before, box)
    return -1


def _push(wires: SwitchLinks, work: Scratch, size: int, switch: int, box: BoundingBox) -> int:
    """The estimate is a little too high, so that of many equal paths the search follows one to its end."""
    key = work.cost[switch] + GREED * _distance(wires, box, switch) + DEPTH_WEIGHT * max(work.depth[switch], 0)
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
