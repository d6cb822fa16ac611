"""Place, then route; and if links stay congested, place again."""

from collections.abc import Collection, Sequence
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from meshloom import progress
from meshloom.design.netlist import Net, Route, Unit
from meshloom.pnr.bounds import Unroutable, check_ports, check_sites
from meshloom.pnr.fabric import fabric_of
from meshloom.pnr.negotiation import Demand, Tree, negotiate
from meshloom.pnr.placer import Start, bundle, first_layout, refine, terminals
from meshloom.target.graph import ResourceGraph


class Placed(NamedTuple):
    """Every unit with its site and every net with its route, in the order given."""

    units: tuple[Unit, ...]
    nets: tuple[Net, ...]
    router: str


def place_and_route(
    units: Sequence[Unit],
    nets: Sequence[Net],
    graph: ResourceGraph,
    *,
    seed: int,
    start: Start | None = None,
    reserved: Collection[int] = (),
) -> Placed:
    """Raises `Unroutable`."""
    check_sites(units, graph, reserved)
    check_ports(units, nets, graph)
    random = Random(seed)
    fabric = fabric_of(graph)
    with progress.step(f"placing and routing {len(units)} units"):
        bundles = bundle(len(units), nets, graph.capacity)
        layout = first_layout(units, bundles, fabric, start or {}, reserved)
        for _ in range(3):
            refine(layout, bundles, fabric, 0.5 if start else 2.0, 400, random.getrandbits(32))
            sites = layout.site.tolist()
            known = {}
            routed = list(nets)
            for network in sorted({net.network for net in nets}, key=lambda name: (graph.capacity[name], name)):
                members = [index for index, net in enumerate(nets) if net.network == network]
                demands = [Demand(tuple(sites[u] for u in terminals(nets[i])), nets[i].join) for i in members]
                routing = negotiate(fabric.wires, demands, graph.capacity[network], known, random.getrandbits(32), 100)
                if routing.overuse:
                    failure = Unroutable(
                        f"{network} links", int(routing.load.max()), graph.capacity[network], routing.overuse
                    )
                    break
                for index, demand, tree in zip(members, demands, routing.trees, strict=True):
                    known[demand.sites] = tree
                    leaves = [sites[leaf.unit] for leaf in nets[index].leaves]
                    routed[index] = replace(nets[index], route=_route(graph, tree, leaves))
            else:
                placed = tuple(replace(unit, site=site) for unit, site in zip(units, sites, strict=True))
                return Placed(placed, tuple(routed), "pnr-negotiated")
    raise failure


def _route(graph: ResourceGraph, tree: Tree, leaves: list[int]) -> Route:
    """Each leaf leaves the tree at its earliest switch, and links that then lead to no leaf are dropped."""
    links = [graph.links[link] for link in tree.links]
    depth = {tree.entry: 0}
    for start, end in links:
        depth[end] = depth[start] + 1
    exits = [min((s for s in graph.sites[site].switches if s in depth), key=depth.__getitem__) for site in leaves]
    needed = set(exits)
    for start, end in reversed(links):
        if end in needed:
            needed.add(start)
    return Route(tree.entry, tuple(link for link in links if link[1] in needed), tuple(exits))
