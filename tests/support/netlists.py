"""Synthetic netlists for the placer and routers, and a route check that shares no code with them."""

from collections import Counter

from meshloom.design.access import Pin
from meshloom.design.netlist import Net, Unit


class Netlist:
    def __init__(self):
        self.units, self.nets, self.ports = [], [], Counter()

    def unit(self, kind, site=-1):
        self.units.append(Unit(f"{kind}{len(self.units)}", kind, site))
        return len(self.units) - 1

    def pin(self, unit, network, output):
        self.ports[unit, network, output] += 1
        return Pin(unit, self.ports[unit, network, output] - 1)

    def net(self, root, leaves, network="vector", join=False):
        pins = tuple(self.pin(leaf, network, join) for leaf in leaves)
        self.nets.append(Net(f"net{len(self.nets)}", network, self.pin(root, network, not join), pins, join))

    def channel(self, root, leaves):
        """Data, with a token and a joined credit beside it."""
        self.net(root, leaves)
        self.net(root, leaves, "scalar")
        self.net(root, leaves, "scalar", join=True)


def chunks(items, size):
    return [items[at : at + size] for at in range(0, len(items), size)]


def gemm_grid(target, rows, cols, a_streams=1, b_streams=1, loaders=1):
    """A grid of PCUs fed by row and column multicasts and drained through collectors. Returns it and its PCUs."""
    design = Netlist()
    grid = [[design.unit("pcu") for _ in range(cols)] for _ in range(rows)]
    for lines, streams in ((grid, a_streams), (list(zip(*grid, strict=True)), b_streams)):
        feeders = []
        for line in lines:
            for _ in range(streams):
                feeders.append(design.unit("pmu"))
                design.net(feeders[-1], line)
        for group in chunks(feeders, -(-len(feeders) // loaders)):
            design.channel(design.unit("ag"), group)

    def gather(groups, connect):
        collectors = [design.unit("pmu") for _ in groups]
        for collector, group in zip(collectors, groups, strict=True):
            for unit in group:
                connect(unit, [collector])
        return collectors

    collectors = gather([group for row in grid for group in chunks(row, target.pmu.vector_in)], design.net)
    while len(collectors) > target.ag.count - 2 * loaders:
        collectors = gather(chunks(collectors, min(5, target.pmu.vector_in)), design.net)
    for collector in collectors:
        design.channel(collector, [design.unit("ag")])
    return design, {(row, col): unit for row, line in enumerate(grid) for col, unit in enumerate(line)}


def faults(placed, graph):
    """Every way in which `placed` breaks the rules of the graph and of `Route`."""
    found = []
    sites = [unit.site for unit in placed.units]
    if len(set(sites)) < len(sites):
        found.append("shared site")
    if any(unit.site < 0 or graph.sites[unit.site].kind != unit.kind for unit in placed.units):
        found.append("wrong kind of site")
    wires, load = set(graph.links), Counter()
    for net in placed.nets:
        route, reached = net.route, {net.route.entry}
        if route.entry not in graph.sites[sites[net.root.unit]].switches:
            found.append("entry off the root")
        for start, end in route.links:
            wire = (end, start) if net.join else (start, end)
            if wire not in wires or start not in reached or end in reached:
                found.append("not a tree")
            reached.add(end)
            load[net.network, wire] += 1
        for leaf, switch in zip(net.leaves, route.exits, strict=True):
            if switch not in reached or switch not in graph.sites[sites[leaf.unit]].switches:
                found.append("leaf not reached")
        if reached - {route.entry, *route.exits, *(start for start, _ in route.links)}:
            found.append("dangling link")
    if any(count > graph.capacity[network] for (network, _), count in load.items()):
        found.append("link over capacity")
    return found


def latency(net):
    """Switches on the way to the farthest leaf."""
    depth = {net.route.entry: 1}
    for start, end in net.route.links:
        depth[end] = depth[start] + 1
    return max(depth[switch] for switch in net.route.exits)
