"""Count, place, negotiate, solve exactly; and if a little congestion still stays, place again."""

from collections.abc import Collection, Mapping, Sequence
from math import inf
from random import Random
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from meshloom import progress
from meshloom.design.netlist import Net, Unit
from meshloom.errors import BadInput
from meshloom.pnr.annealing import Bundles, Occupancy
from meshloom.pnr.bounds import Unroutable, check_links, check_ports, check_sites
from meshloom.pnr.fabric import Fabric, fabric_of
from meshloom.pnr.pathfinder import NEARLY, Disconnected, negotiate
from meshloom.pnr.placer import MANY_UNITS, Settler, Start, bundle, refine, terminals
from meshloom.pnr.routing import Demand, Tree, overuse, to_route
from meshloom.target.graph import ResourceGraph

# The starting temperature, in links, and the moves a unit of each attempt.
ATTEMPTS_FROM_A_START = ((0.8, 600), (3.0, 2000))
ATTEMPTS_FROM_NOTHING = ((5.0, 1000), (5.0, 3000))

GLANCE = 0.25
"""Many units get this share of the first attempt's moves, and then all of them, which shorten paths by about 2%."""

BRIEF_STEPS = 1_200_000  # The steps of search that a brief attempt may spend on moving units.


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
    loads: Mapping[str, bytes] = {},
    patient: bool = True,
) -> Placed:
    """A unit that has a site keeps it, and no other takes a `reserved` one. `start` gives the wished (x, y) of some
    units by number, and `loads` the `link_loads` of other nets. Raises `Unroutable`, with the closest attempt. Unless
    `patient`, there is one brief attempt and no exact router, for a caller that has other designs to try."""
    fabric = fabric_of(graph)
    check_sites(units, graph, reserved)
    if any(len(each) != len(graph.links) for each in loads.values()):
        raise BadInput(f"link_loads needs a byte for each of the {len(graph.links)} links", field="link_loads")
    check_ports(units, nets, graph)
    check_links(nets, graph, crowd=int(np.bincount(fabric.wires.of_site.items).max()))
    random = Random(seed)
    networks = sorted({net.network for net in nets}, key=lambda name: (graph.capacity[name], name))
    bundles = bundle(len(units), nets, graph.capacity)
    settler = Settler(units, bundles, fabric, list(start or ()), reserved)
    attempts: tuple[tuple[float, int], ...] = ATTEMPTS_FROM_A_START if start else ATTEMPTS_FROM_NOTHING
    if len(units) >= MANY_UNITS:
        attempts = (attempts[0][0], int(GLANCE * attempts[0][1])), attempts[0]
    failures: list[Unroutable] = []
    with progress.step(f"placing and routing {len(units)} units"):
        for hot, moves in attempts:
            occupancy = settler.occupancy(list((start or {}).values()))
            refine(occupancy, bundles, fabric, hot, moves, random.getrandbits(32))
            try:
                return _route(units, nets, fabric, occupancy, bundles, networks, loads, random, patient)
            except Unroutable as failure:
                failures.append(failure)
            stuck = failures[-1].network
            if not patient or (stuck == networks[0] and failures[-1].overuse > 2 * NEARLY):
                break
            networks = [stuck, *(name for name in networks if name != stuck)]
    raise min(failures, key=lambda failure: failure.overuse)


def _route(
    units: Sequence[Unit],
    nets: Sequence[Net],
    fabric: Fabric,
    occupancy: Occupancy,
    bundles: Bundles,
    networks: list[str],
    loads: Mapping[str, bytes],
    random: Random,
    patient: bool,
) -> Placed:
    """Route each network in turn. Only the first may move units, since the later ones would undo its routes."""
    routed, router = list(nets), "pnr-negotiated"
    known: dict[tuple[int, ...], Tree] = {}
    for network in networks:
        members = [index for index, net in enumerate(nets) if net.network == network]
        demands = [Demand(terminals(nets[index]), nets[index].join) for index in members]
        capacity = fabric.graph.capacity[network]
        movable = bundles if network == networks[0] and not occupancy.pinned.all() else None
        try:
            routing = negotiate(
                fabric,
                demands,
                capacity,
                occupancy,
                movable,
                known,
                random,
                inf if patient else BRIEF_STEPS,
                loads.get(network, b""),
            )
        except Disconnected as error:
            raise Unroutable(f"paths for {nets[members[error.args[0]]].name}", 1, 0, network) from None
        occupancy.site[:] = routing.sites
        excess = overuse(routing.load, capacity)
        trees = None if excess else routing.trees
        if patient and 0 < excess <= NEARLY and routing.trees:
            from meshloom.pnr.exact import route_exactly

            trees, router = route_exactly(fabric, demands, capacity, routing), "pnr-exact"
        if trees is None:
            raise Unroutable("nets on the busiest link", int(routing.load.max()), capacity, network, excess)
        for index, demand, tree in zip(members, demands, trees, strict=True):
            known[demand.units] = tree
            leaf_sites = [routing.sites[leaf.unit] for leaf in nets[index].leaves]
            routed[index] = replace(nets[index], route=to_route(fabric.graph, tree, leaf_sites))
    placed = [replace(unit, site=site) for unit, site in zip(units, occupancy.site.tolist(), strict=True)]
    return Placed(tuple(placed), tuple(routed), router)
