"""The time between two calls. In a shared phase it is that of a barrier's signals, along their own routes."""

from meshloom.design.design import Design, Phase
from meshloom.design.netlist import Net
from meshloom.design.shared_phase import SharedPhase
from meshloom.design.wiring import leaf_hops
from meshloom.errors import CheckFailed
from meshloom.target.rdu import Rdu


def pauses(design: Design) -> list[int]:
    """The cycles before each call."""
    cycles = design.reconfigurations
    for shared in design.shared:
        assert isinstance(design.target, Rdu)
        phases = {part: design.parts[part].phases[0] for part in design.order[shared.first :][: shared.calls]}
        sites = [unit.site for phase in phases.values() for unit in phase.units]
        if len(set(sites)) < len(sites):
            raise CheckFailed(f"two parts of the phase that call {shared.first} starts are on the same unit")
        for at, barrier in shared.turns(design.order).items():
            arrived = _hops(barrier.arrive, phases[design.order[at - 1]], shared, design.target)
            released = _hops(barrier.release, phases[design.order[at]], shared, design.target)
            if None in arrived or barrier.arrive.root.unit != barrier.release.root.unit:
                raise CheckFailed(f"overrun: '{barrier.release.name}' does not wait for every stream of call {at - 1}")
            if None in released:
                raise CheckFailed(f"deadlock: '{barrier.release.name}' does not reach every stream of call {at}")
            ways = (max(filter(None, hops), default=0) for hops in (arrived, released))
            cycles[at] = sum(ways) + design.target.timing.handover_cycles
    return cycles


def _hops(net: Net, phase: Phase, shared: SharedPhase, target: Rdu) -> list[int | None]:
    """Between the net's root and each of the phase's address generators."""
    reached = zip(net.leaves, leaf_hops(net, shared.units, target.graph), strict=True)
    hops = {shared.units[leaf.unit].site: each for leaf, each in reached}
    return [hops.get(unit.site) for unit in phase.units if unit.kind == "ag"]
