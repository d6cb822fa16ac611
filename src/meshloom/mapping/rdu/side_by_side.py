"""Places and routes the parts of a shared phase together."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from meshloom.design.access import Pin
from meshloom.design.design import Design
from meshloom.design.netlist import Net, Unit
from meshloom.pnr import place_and_route
from meshloom.pnr.routing import link_loads


def together(parts: Sequence[Design], fixed: Sequence[Design], reserved: Collection[int]) -> list[Design]:
    """The `parts` again, from where they lie now, on the sites and the links that the `fixed` ones leave. Their homes
    stay. Raises `Unroutable`."""
    graph, units, nets = parts[0].target.graph, list[Unit](), list[Net]()
    homes, start, numbers = dict[int, int](), dict[int, tuple[float, float]](), list[list[int]]()
    for part in parts:
        (phase,), pinned = part.phases, {site for sites in part.options.sites.values() for site in sites}
        numbers.append(own := [])
        for unit in phase.units:
            own.append(homes.setdefault(unit.site, len(units)) if unit.site in pinned else len(units))
            if unit.site not in pinned:
                start[len(units)] = graph.sites[unit.site].x, graph.sites[unit.site].y
            if own[-1] == len(units):
                units.append(unit if unit.site in pinned else Unit(unit.name, unit.kind))
        for net in phase.nets:
            root, *leaves = (Pin(own[pin.unit], pin.port) for pin in (net.root, *net.leaves))
            nets.append(Net(net.name, net.network, root, tuple(leaves), net.join))
    others = [phase for part in fixed for phase in part.phases]
    placed = place_and_route(
        units,
        nets,
        graph,
        seed=parts[0].options.seed,
        start=start,
        reserved={unit.site for phase in others for unit in phase.units}.union(reserved),
        loads=link_loads(graph, (net for phase in others for net in phase.nets)),
        patient=False,
    )
    routes, found = (net.route for net in placed.nets), []
    for part, own in zip(parts, numbers, strict=True):
        (phase,) = part.phases
        sited = (Unit(unit.name, unit.kind, placed.units[at].site) for unit, at in zip(phase.units, own, strict=True))
        routed = tuple(replace(net, route=next(routes)) for net in phase.nets)
        found.append(replace(part, phases=(replace(phase, units=tuple(sited), nets=routed, router=placed.router),)))
    return found
