"""A Tensix design's parts agree on how each tensor is stored, and leave alone those that wait in L1."""

from meshloom.design.design import Design
from meshloom.design.engines import buffer_bytes
from meshloom.design.tensix_arena import preloaded_places
from meshloom.design.tensix_storage import offsets, shard_bytes, zeroed
from meshloom.ir.collective import Collective
from meshloom.ir.graph import Graph
from meshloom.ir.precision import Precision
from meshloom.target.tensix import Tensix, tile_bytes
from meshloom.verify.findings import require
from meshloom.verify.operations import uses_of
from meshloom.verify.tensix.preloads import check_preloaded


def check_pages(design: Design, target: Tensix) -> None:
    """The host keeps one arena for all tensors in L1 while calls use any, and frees it for a call that uses none."""
    graph = design.workload
    assert isinstance(graph, Graph)
    tensors, starts = graph.tensors_by_name, offsets(graph)
    places = {name: range(start, start + shard_bytes(tensors[name])) for name, start in starts.items()}
    page = tile_bytes(Precision.Bf16)
    early, taken = preloaded_places(design), list[list[range]]()
    ends = (each.stop for found in (places, *early) for each in found.values())
    arena = -(-max(ends, default=0) // page) * page
    waiting = uses_of(graph)
    users, live = waiting.copy(), set[str]()
    unset = zeroed(graph)
    require(
        all(tensors[name].role == "temporary" and name not in unset for name in places),
        "a tensor in L1 is never given a value",
    )
    for call, part in design.calls:
        bound = call.reads | call.writes
        if isinstance(call.callee, Collective):
            sent, received = (tensors[name] for name in (*call.sources, *call.destinations))
            alike = sent.paging == received.paging and (sent.size == received.size or not sent.paging)
            require(alike and not sent.shard and not received.shard, f"the ends of '{call.name}' are not stored alike")
        for own in () if isinstance(call.callee, Collective) else part.tensors:
            outer = tensors[bound[own.name]]
            alone = users[outer.name] == 1 and outer.paging is None and not own.shard
            require(
                alone or (own.paging, own.shard) == (outer.paging, outer.shard) != (None, 0),
                f"'{call.name}' takes '{outer.name}' for stored otherwise than it is",
            )
        touched = places.keys() & bound.values()
        require(touched or not live, f"'{call.name}' takes all of L1 while a tensor waits there")
        for name in touched - live:
            apart = (
                places[name].stop <= places[each].start or places[each].stop <= places[name].start for each in live
            )
            require(all(apart), f"'{name}' overwrites another tensor in L1")
            live.add(name)
        needed = sum(map(buffer_bytes, part.running_phases))
        require(
            not touched or needed + arena <= target.core.l1_bytes,
            f"the buffers of '{call.name}' reach the tensors in L1",
        )
        taken.append([places[name] for name in live])
        waiting.subtract({*bound.values()})
        live = {name for name in live if waiting[name]}
    check_preloaded(design, early, taken)
