"""Lays a graph's calls out on an RDU: which of them share a phase, and where the tensors between them live."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from meshloom.cost.group_roofline import GroupRoofline
from meshloom.design.shared_phase import SharedPhase
from meshloom.ir.function import Function
from meshloom.ir.graph import Call, Graph
from meshloom.pipeline.graphs.parts import MappedPart, PartMapper, PartRequest, with_share
from meshloom.pipeline.graphs.residency import resident
from meshloom.pipeline.graphs.shares import PlannedPhase, planned
from meshloom.pipeline.graphs.sharing import Sharing
from meshloom.target.rdu import Rdu


class Arrangement(NamedTuple):
    """Each call's request, with its homes; the `parts` of those that share a phase, by their numbers; those phases."""

    requests: list[PartRequest]
    parts: dict[int, MappedPart]
    phases: tuple[SharedPhase, ...]


def arranged(
    graph: Graph,
    groups: Sequence[Call],
    plain: Sequence[PartRequest],
    target: Rdu,
    mapper: PartMapper,
    homeless: Set[int],
    may_share: bool,
) -> Arrangement:
    """A call that finds no room in its planned phase gets the whole chip. If even that is refused, its homes go."""
    phases = _planned(groups, plain, target) if may_share else []
    shares = {at: share for phase in phases for at, share in zip(*phase, strict=True)}
    narrow = [with_share(request, shares.get(at, 1)) for at, request in enumerate(plain)]
    while True:
        requests = resident(graph, groups, narrow, target, mapper, homeless, [each.calls for each in phases])
        sharing = Sharing(requests, target, mapper)
        for phase in phases:
            sharing.share(phase.calls)
        left = {at: with_share(requests[at], 1) for at in shares if at not in sharing.parts}
        if not (refused := {at for at, each in left.items() if mapper.refusal(each)} - homeless):
            requests = [left.get(at, each) for at, each in enumerate(requests)]
            return Arrangement(requests, sharing.parts, tuple(sharing.phases))
        homeless = homeless | refused


def _planned(groups: Sequence[Call], plain: Sequence[PartRequest], target: Rdu) -> list[PlannedPhase]:
    """A call that returns a value, or that has an operand pinned on the chip, keeps its own phase."""
    kinds, rooflines = [request.key for request in plain], dict[bytes, GroupRoofline]()
    for kind, (call, options), group in zip(kinds, plain, groups, strict=True):
        returns = isinstance(call.callee, Function) and call.callee.results
        is_free = not returns and "sram" not in options.tier.values()
        if kind not in rooflines and is_free and isinstance(group.callee, Graph):
            rooflines[kind] = GroupRoofline(group.callee, target)
    return planned(kinds, [rooflines.get(kind) for kind in kinds], target)
