"""The time between two calls. In a shared phase it is that of a barrier's signals, along their own routes."""

from collections.abc import Iterator

from meshloom.design.blocks import Move
from meshloom.design.design import Design
from meshloom.design.netlist import Net, Unit
from meshloom.design.program import leaves
from meshloom.design.shared_phase import SharedPhase
from meshloom.design.wiring import leaf_hops
from meshloom.errors import CheckFailed
from meshloom.target.rdu import Rdu

_ARGUMENTS = "input", "inout", "output"


def pauses(design: Design) -> list[int]:
    """The cycles before each call."""
    cycles = design.reconfigurations
    for shared in design.shared:
        assert isinstance(design.target, Rdu)
        parts = {number: design.parts[number] for number in design.order[shared.first :][: shared.calls]}
        own = [unit.site for part in parts.values() for unit in _others(part)]
        if len(set(own).difference(*(_home_sites(part, _ARGUMENTS) for part in parts.values()))) < len(own):
            raise CheckFailed(f"two parts of the phase that call {shared.first} starts are on the same unit")
        for at, barrier in shared.turns(design.order).items():
            before, after = parts[design.order[at - 1]], parts[design.order[at]]
            arrived, released = (_hops(net, shared, design.target) for net in (barrier.arrive, barrier.release))
            awaited = _generators(before) | _home_sites(before, ("inout", "output"))
            if not awaited <= arrived.keys() or barrier.arrive.root.unit != barrier.release.root.unit:
                raise CheckFailed(f"overrun: '{barrier.release.name}' does not wait for every stream of call {at - 1}")
            if not _generators(after) <= released.keys() or any(map(released.keys().isdisjoint, _streams(after))):
                raise CheckFailed(f"deadlock: '{barrier.release.name}' does not reach every stream of call {at}")
            ways = (max(hops.values(), default=0) for hops in (arrived, released))
            cycles[at] = sum(ways) + design.target.timing.handover_cycles
    return cycles


def _generators(part: Design) -> set[int]:
    return {unit.site for unit in part.phases[0].units if unit.kind == "ag"}


def _homes(part: Design, roles: tuple[str, ...]) -> set[int]:
    names = {tensor.name for tensor in part.tensors if tensor.role in roles}
    return {unit for buffer in part.phases[0].buffers if buffer.name in names for unit in buffer.units}


def _home_sites(part: Design, roles: tuple[str, ...]) -> set[int]:
    return {part.phases[0].units[unit].site for unit in _homes(part, roles)}


def _others(part: Design) -> list[Unit]:
    """Its units that are no argument's home."""
    homes = _homes(part, _ARGUMENTS)
    return [unit for number, unit in enumerate(part.phases[0].units) if number not in homes]


def _streams(part: Design) -> Iterator[list[int]]:
    """The sites of each stage that moves an argument to or from its home."""
    (phase,), homes = part.phases, {x.name for x in part.tensors if x.tier == "sram" and x.role != "temporary"}
    homes |= {name for name, window in phase.windows.items() if window.tensor in homes}
    for stage in phase.stages:
        moves = (op for op in leaves(stage.program) if isinstance(op, Move))
        if any(access.box.memory in homes for move in moves for access in (*move.reads, *move.writes)):
            yield [phase.units[unit].site for unit in stage.units]


def _hops(net: Net, shared: SharedPhase, target: Rdu) -> dict[int, int]:
    """Between the net's root and each site that its route reaches."""
    reached = zip(net.leaves, leaf_hops(net, shared.units, target.graph), strict=True)
    return {shared.units[leaf.unit].site: hops for leaf, hops in reached if hops is not None}
