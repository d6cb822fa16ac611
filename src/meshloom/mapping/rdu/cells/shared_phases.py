"""Lays consecutive phases of a fused group side by side, where a barrier costs less than a configuration."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.design.access import Pin
from meshloom.design.design import Design, Phase
from meshloom.design.netlist import Unit
from meshloom.design.shared_phase import SharedPhase
from meshloom.errors import Refused
from meshloom.mapping.rdu.barriers import ports_taken, shared_phase
from meshloom.mapping.rdu.cells.search import ROOM, Candidate, PlanSearch
from meshloom.pnr import place_and_route

MOST_PHASES, ATTEMPTS = 4, 2
FEW_INSTANCES = 8
"""A phase with no more keeps them all."""
BARRIER = 1.5
"""Its cycles, in ways across the mesh."""


class SideBySide(NamedTuple):
    """Placed phases, and their barriers."""

    phases: list[Phase]
    shared: SharedPhase


def side_by_side(searches: list[PlanSearch], design: Design) -> SideBySide | None:
    """The run of phases that gains most by it, if one does and routes. `design` has all but its phases."""
    if not all(each.candidates and not each.nest.outputs for each in searches):
        return None
    spans = (range(*ends) for ends in combinations(range(len(searches) + 1), 2) if 1 < ends[1] - ends[0] <= MOST_PHASES)
    promises = sorted((each for span in spans for each in _promise(searches, span)), key=lambda each: -each[0])
    for _, span, share in promises[:ATTEMPTS]:
        own = searches[span.start : span.stop]
        chosen = [each.narrowed(share) if _is_large(each.best) else each.best for each in own]
        loss = sum(x.model.cycles - each.best.model.cycles for x, each in zip(chosen, own, strict=True))
        if loss < _saved(searches[0], span):
            try:
                phases = [each.finished(phase) for each, phase in zip(own, _placed(chosen), strict=True)]
                parts = [replace(design, phases=(phase,)) for phase in phases]
                return SideBySide(phases, shared_phase(span.start, len(span), parts, False, design.options.reserved))
            except Refused:
                continue
    return None


def _is_large(candidate: Candidate) -> bool:
    choice = candidate.netlist.plan.choice
    return bool(choice.pools) and choice.par > FEW_INSTANCES


def _saved(search: PlanSearch, span: range) -> float:
    target = search.problem.target
    return (len(span) - 1) * (target.reconfigure_cycles - BARRIER * (target.mesh.rows + target.mesh.cols))


def _promise(searches: list[PlanSearch], span: range) -> Iterator[tuple[float, range, float]]:
    """The cycles that those phases would gain, if any, and the share of their instances that the large ones keep."""
    bests, used = [searches[at].best for at in span], (Counter[str](), Counter[str]())
    for each in bests:
        used[_is_large(each)].update(unit.kind for unit in each.model.phase.units if unit.site < 0)
    room = {
        kind: count * (1 if kind == "ag" else ROOM) - used[False][kind]
        for kind, count in searches[0].free_sites().items()
    }
    share = min(1, *(room[kind] / max(used[True][kind], 1) for kind in room))
    if share > 0:
        loss = sum(each.model.busiest for each in bests if _is_large(each)) * (1 / share - 1)
        if (gain := _saved(searches[0], span) - loss) > 0:
            yield gain, span, share


def _placed(candidates: Sequence[Candidate]) -> list[Phase]:
    """All at once. They have the units of their homes in common."""
    problem, phases = candidates[0].netlist.problem, [each.model.phase for each in candidates]
    units, homes, numbers, nets = list[Unit](), dict[int, int](), list[list[int]](), []
    for phase in phases:
        numbers.append(own := [])
        for unit in phase.units:
            own.append(homes.setdefault(unit.site, len(units)) if unit.site >= 0 else len(units))
            units += [unit] * (own[-1] == len(units))
        for net in phase.nets:
            root, *leaves = (Pin(own[pin.unit], pin.port) for pin in (net.root, *net.leaves))
            nets.append(replace(net, root=root, leaves=tuple(leaves)))
    graph, options = problem.target.graph, problem.options
    taken = sum(map(ports_taken, phases), Counter())
    if any(count > graph.ports["pmu"][net][side] for (site, net, side), count in taken.items() if site >= 0):
        raise Refused("the phases need more ports than their homes have", ["Fusion(phase)"])
    placed = place_and_route(units, nets, graph, seed=options.seed, reserved=options.reserved, patient=False)
    routes, found = (net.route for net in placed.nets), []
    for each, phase, own in zip(candidates, phases, numbers, strict=True):
        sited = tuple(replace(unit, site=placed.units[at].site) for unit, at in zip(phase.units, own, strict=True))
        routed = tuple(replace(net, route=next(routes)) for net in phase.nets)
        found.append(each.netlist.retimed(replace(phase, units=sited, nets=routed, router=placed.router), each.model))
    return found
