"""The exact router: SAT over a window of links round those that negotiation left congested.

A net with a link in the window may take any link of it, and any of its old ones. Its chosen links enter no switch
twice, and the entry never, so a walk along them from the entry cannot loop. Each leaf then only needs a walk that
must go on until it meets that leaf. The window widens until it is solved, too large, or the whole graph.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pysat.solvers import Cadical195

from meshloom.pnr.fabric import Fabric
from meshloom.pnr.routing import Demand, Routing, Tree, occupied
from meshloom.pnr.sat import Cnf, interruptible
from meshloom.target.graph import ResourceGraph

CONFLICTS = 2_000
MAX_STEP_VARIABLES = 10_000


@interruptible
def route_exactly(fabric: Fabric, demands: Sequence[Demand], capacity: int, routing: Routing) -> list[Tree] | None:
    """Trees within `capacity` on the same placement, or None if the budgets find none."""
    wires = fabric.wires
    window = routing.load > capacity
    conflicts = CONFLICTS
    while conflicts > 0:
        inside = np.zeros(len(wires.x), np.bool_)
        inside[wires.source[window]] = inside[wires.sink[window]] = True
        wider = inside[wires.source] | inside[wires.sink]
        links = set(np.flatnonzero(wider).tolist())
        freed = [net for net, demand in enumerate(demands) if _touches(fabric, demand, routing, net, links)]
        if len(links) * sum(len(demands[net].units) - 1 for net in freed) > MAX_STEP_VARIABLES:
            break
        trees, spent = _solve(fabric, demands, capacity, routing, freed, links, conflicts)
        if trees or (wider == window).all():
            return trees
        window, conflicts = wider, conflicts - spent
    return None


def _touches(fabric: Fabric, demand: Demand, routing: Routing, net: int, window: set[int]) -> bool:
    return not window.isdisjoint(occupied(fabric.wires, demand, routing.trees[net].links))


def _solve(
    fabric: Fabric,
    demands: Sequence[Demand],
    capacity: int,
    routing: Routing,
    freed: list[int],
    window: set[int],
    conflicts: int,
) -> tuple[list[Tree] | None, int]:
    """The trees, if it finds them, and the conflicts that it spent. Outside the window no load can rise."""
    formula, room = Cnf(), capacity - routing.load
    takers: dict[int, list[int]] = defaultdict(list)
    variables, phases = {}, []
    for net in freed:
        demand, old = demands[net], routing.trees[net]
        open_links = [link for link in occupied(fabric.wires, demand, sorted(window)) if link >= 0]
        sites = [routing.sites[unit] for unit in demand.units]
        entries, chosen = variables[net] = _encode_net(formula, fabric.graph, sites, old, open_links)
        for link, variable in zip(occupied(fabric.wires, demand, list(chosen)), chosen.values(), strict=True):
            takers[link].append(variable)
        room[occupied(fabric.wires, demand, old.links)] += 1
        phases += [entries[old.entry], *(chosen[link] for link in old.links)]
    for link in sorted(window):
        formula.at_most(int(room[link]), takers[link])

    with Cadical195(bootstrap_with=formula.clauses) as solver:
        solver.configure({"phase": 0})
        solver.set_phases(phases)
        solver.conf_budget(conflicts)
        if not solver.solve_limited():
            return None, solver.accum_stats()["conflicts"]
        true = set(solver.get_model())
    trees = list(routing.trees)
    for net, (entries, chosen) in variables.items():
        entry = next(switch for switch, variable in entries.items() if variable in true)
        trees[net] = _tree(fabric.graph, entry, [link for link, variable in chosen.items() if variable in true])
    return trees, 0


def _encode_net(
    formula: Cnf, graph: ResourceGraph, sites: list[int], old: Tree, open_links: list[int]
) -> tuple[dict[int, int], dict[int, int]]:
    """The variables of the net's entry, by switch, and of its links, by number."""
    entries = {switch: formula.variable() for switch in graph.sites[sites[0]].switches}
    chosen = {link: formula.variable() for link in dict.fromkeys([*old.links, *open_links])}
    formula.clauses.append(list(entries.values()))
    formula.at_most(1, list(entries.values()))
    ways_in = defaultdict(list, {switch: [variable] for switch, variable in entries.items()})
    for link, variable in chosen.items():
        ways_in[graph.links[link][1]].append(variable)
    for ways in ways_in.values():
        formula.at_most(1, ways)

    for site in sites[1:]:
        visits: dict[int, int] = defaultdict(formula.variable)
        ways_out = defaultdict(list)
        formula.clauses += [[-variable, visits[switch]] for switch, variable in entries.items()]
        for link, variable in chosen.items():
            start, end = graph.links[link]
            step = formula.variable()
            ways_out[start].append(step)
            formula.clauses += [[-step, variable], [-step, visits[end]]]
        goals = graph.sites[site].switches
        formula.clauses += [[-visit, *ways_out[switch]] for switch, visit in visits.items() if switch not in goals]
        formula.clauses.append([visits[switch] for switch in goals if switch in visits])
    return entries, chosen


def _tree(graph: ResourceGraph, entry: int, links: list[int]) -> Tree:
    """Those of `links` that the entry reaches, in order."""
    leaving = defaultdict(list)
    for link in links:
        leaving[graph.links[link][0]].append(link)
    ordered = list(leaving[entry])
    for link in ordered:
        ordered += leaving[graph.links[link][1]]
    return Tree(entry, ordered)
