"""Placement and routing obey the resource graph."""

from collections import Counter

from meshloom.design.design import Design, Phase
from meshloom.design.netlist import Net
from meshloom.target.graph import ResourceGraph
from meshloom.target.rdu import Rdu
from meshloom.verify.findings import Findings


def check(design: Design, findings: Findings) -> None:
    graph = design.target.graph
    links = set(graph.links)
    for phase in design.phases:
        _sites(phase, graph, set(design.options.reserved), findings)
        for net in phase.nets:
            if fault := _route_fault(net, phase, graph, links):
                findings.refute(f"net '{net.name}' {fault}")
            findings.steps += len(net.leaves) + len(net.route.links if net.route else ())
        if findings.failed:
            return
        _ports(phase, graph, findings)
        if isinstance(design.target, Rdu):
            _exclusive_links(phase, graph, findings)


def _sites(phase: Phase, graph: ResourceGraph, reserved: set[int], findings: Findings) -> None:
    holder: dict[int, str] = {}
    findings.steps += 2 * len(phase.units)
    for unit in phase.units:
        kind = graph.sites[unit.site].kind
        if unit.kind != kind:
            findings.refute(f"unit '{unit.name}' is a {unit.kind} on the site of a {kind}")
        if unit.site in reserved:
            findings.refute(f"unit '{unit.name}' is on site {unit.site}, which is reserved")
        if unit.site in holder:
            findings.refute(f"units '{holder[unit.site]}' and '{unit.name}' share site {unit.site}")
        holder[unit.site] = unit.name


def _route_fault(net: Net, phase: Phase, graph: ResourceGraph, links: set[tuple[int, int]]) -> str | None:
    route = net.route
    if route is None:
        return "has no route"
    if route.entry not in graph.sites[phase.units[net.root.unit].site].switches:
        return "enters at a switch that its root does not touch"
    reached = {route.entry}
    for start, end in route.links:
        if ((end, start) if net.join else (start, end)) not in links:
            return "takes a link that the target lacks"
        if start not in reached:
            return f"leaves switch {start} before it gets there"
        if end in reached:
            return f"is not a tree: it reaches switch {end} twice"
        reached.add(end)
    if len(route.exits) != len(net.leaves):
        return "has not one exit for each leaf"
    for leaf, switch in zip(net.leaves, route.exits, strict=True):
        unit = phase.units[leaf.unit]
        if switch not in reached or switch not in graph.sites[unit.site].switches:
            return f"does not reach unit '{unit.name}'"
    return None


def _ports(phase: Phase, graph: ResourceGraph, findings: Findings) -> None:
    """One net a port, so an input has one driver and data nets never merge."""
    holder: dict[tuple[str, bool, int, int], str] = {}
    for net in phase.nets:
        for pin, is_output in ((net.root, not net.join), *((leaf, net.join) for leaf in net.leaves)):
            unit = phase.units[pin.unit]
            budget = graph.ports.get(unit.kind, {}).get(net.network, (0, 0))[is_output]
            key = (net.network, is_output, pin.unit, pin.port)
            if pin.port >= budget or key in holder:
                port = f"{net.network} {'output' if is_output else 'input'}"
                findings.refute(
                    f"nets '{holder[key]}' and '{net.name}' share a {port} of unit '{unit.name}'"
                    if key in holder
                    else f"net '{net.name}' is past the {budget} {port}s of unit '{unit.name}'"
                )
            holder[key] = net.name
    findings.steps += len(holder)


def _exclusive_links(phase: Phase, graph: ResourceGraph, findings: Findings) -> None:
    loads: dict[str, Counter[tuple[int, int]]] = {network: Counter() for network in graph.capacity}
    for net in phase.nets:
        links = net.route.links if net.route else ()
        loads[net.network].update([(end, start) for start, end in links] if net.join else links)
    for network, load in loads.items():
        budget = graph.capacity[network]
        findings.steps += len(load)
        for (start, end), nets in load.items():
            if nets > budget:
                findings.refute(f"the link from switch {start} to {end} carries {nets} {network} nets, over {budget}")
