"""Chooses how each tensor between groups is paged, and which stay in L1."""

from collections import Counter
from collections.abc import Callable, Mapping
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.design.tensix_storage import PAGE_ELEMENTS, offsets, pages, shard_bytes, zeroed
from meshloom.errors import Refused
from meshloom.ir.collective import Collective
from meshloom.ir.graph import Call, Graph
from meshloom.ir.layout import Digit
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.rounding import ceil_div
from meshloom.ir.tensor import Tensor
from meshloom.mapping.tensix.groups.dimensions import accesses, chosen, planned_transfer
from meshloom.mapping.tensix.groups.terms import TileTerms
from meshloom.mapping.tensix.groups.windows import FLAT, Paging
from meshloom.target.tensix import TILE, Tensix, tiles

ARENA_STEPS = 5


class Wish(NamedTuple):
    """The `paging` that suits a group, and the length of the rows that it writes, if it does. If its windows go over
    the tensor several times, `reader_rows` is how many rows they cut it into."""

    paging: Paging
    row: int = 0
    reader_rows: int = 0


def activation_bytes(target: Tensix) -> int:
    """The most of a core's L1 that is set aside for tensors, while any is there."""
    return target.core.l1_bytes * 5 // 8 // 2048 * 2048


def wishes(group: Graph, target: Tensix) -> dict[str, Wish]:
    """For each tensor that the group stores. One that already has a paging keeps it, or becomes flat."""
    terms = TileTerms(group, target)
    found = {each.name: Wish(each.paging) for each in group.tensors if each.paging is not None}
    dimensions = chosen(terms, {name: each.paging for name, each in found.items()}, fixed=False)
    fetched = Counter[str]()
    for layout, term in (each for each in accesses(terms) if each[0].tensor):
        transfer = planned_transfer(
            terms, dimensions, layout, term, (known := found.get(layout.tensor)) and known.paging
        )
        row = 0 if term or transfer.frame[1] is None else dimensions.sizes[transfer.frame[1]]
        size, rows = terms.tensors[layout.tensor].size, 0
        fetched[layout.tensor] += prod(dimensions.sizes[each] for each in dimensions.of(term.variables)) if term else 0
        if term and fetched[layout.tensor] >= 2 * size:
            outermost = (
                dimension
                for dimension in transfer.frame
                if dimension is not None and _spans(transfer.window.axes[dimension], size)
            )
            rows = next((dimensions.sizes[dimension] for dimension in outermost), size)
        found[layout.tensor] = Wish(transfer.paging, row, rows)
    found |= {term.lookup.window.tensor: Wish(FLAT) for term in terms.every if term.lookup}
    return {each.name: found.get(each.name, Wish(FLAT)) for each in group.tensors if each.role != "temporary"}


def _spans(axis: tuple[Digit, ...], size: int) -> bool:
    return axis[0].size * axis[0].stride == size


def place(graph: Graph, target: Tensix, in_l1: bool, left_alone: Callable[[Call], bool]) -> Rewrite:
    """`graph` is a graph of groups, whose first to touch a tensor chooses its paging. The tensors of a call that is
    `left_alone` get none."""
    tensors, rows = graph.tensors_by_name, dict[str, int]()
    calls = graph.calls
    known: dict[object, dict[str, Wish]] = {}
    for call in calls:
        if isinstance(group := call.callee, Graph) and not left_alone(call):
            bound = call.bindings
            key = id(group), *((tensors[name].shape, tensors[name].paging) for name in bound.values())
            if key not in known:
                known[key] = _wishes_or_flat(_bound(group, bound, tensors, hinted=True), target)
            for own, wish in known[key].items():
                name = bound[own]
                tensors[name] = replace(tensors[name], paging=wish.paging, tier=target.dram.tier)
                rows[name] = wish.row or rows.get(name, TILE)
                # Cores share out a product's columns too if it has few rows, and then no shard is theirs.
                writer, reader = (
                    2 * tiles(n) > target.cores for n in (tensors[name].size // rows[name], wish.reader_rows)
                )
                if wish.reader_rows and (reader or not writer):
                    rows[name] = ceil_div(tensors[name].size, wish.reader_rows)
        elif isinstance(call.callee, Collective):
            tensors |= _exchanged(call, tensors, target)
    for call in (call for call in (*calls[::-1], *calls) if isinstance(call.callee, Collective)):
        tensors |= _exchanged(call, tensors, target)
        rows = {name: row for name, row in rows.items() if name not in (*call.sources, *call.destinations)}
    if in_l1:
        tensors |= _resident(replace(graph, tensors=tuple(tensors.values())), rows, target)
    callees: dict[object, Graph] = {}
    for number, call in enumerate(calls):
        if isinstance(group := call.callee, Graph):
            placed = _bound(group, call.bindings, tensors, hinted=False)
            calls[number] = replace(call, callee=callees.setdefault((id(group), placed.tensors), placed))
    kept = sum(bool(each.shard) for each in tensors.values())
    notes = (f"{kept} tensors stay in L1 between their groups",) * bool(kept)
    return Rewrite("placement", replace(graph, tensors=tuple(tensors.values()), nodes=tuple(calls)), notes)


def _exchanged(call: Call, tensors: Mapping[str, Tensor], target: Tensix) -> dict[str, Tensor]:
    """Chips trade pages as they lie in DRAM, so both ends of a collective are paged alike, and a gather's are flat."""
    sent, received = (tensors[name] for name in (*call.sources, *call.destinations))
    alike = sent.size == received.size and received.paging in (None, sent.paging)
    paging = (sent.paging or FLAT) if alike else FLAT
    return {each.name: replace(each, paging=paging, tier=target.dram.tier) for each in (sent, received)}


def _wishes_or_flat(group: Graph, target: Tensix) -> dict[str, Wish]:
    """A group that is refused will be again when it is mapped, which says so or cuts it back."""
    try:
        return wishes(group, target)
    except Refused:
        return {each.name: Wish(FLAT) for each in group.tensors if each.role != "temporary"}


def _bound(group: Graph, bound: Mapping[str, str], tensors: Mapping[str, Tensor], hinted: bool) -> Graph:
    """The group with its tensors stored as the graph's are. Their shapes are only a hint."""

    def stored(own: Tensor) -> Tensor:
        if (outer := tensors.get(bound.get(own.name, ""))) is None:
            return own
        shape = outer.shape if hinted else own.shape
        return replace(own, shape=shape, tier=outer.tier, paging=outer.paging, shard=outer.shard, arena=outer.arena)

    return replace(group, tensors=tuple(map(stored, group.tensors)))


def _resident(graph: Graph, rows: Mapping[str, int], target: Tensix) -> dict[str, Tensor]:
    """The temporaries that fit in L1. A group that has none there takes all of L1, so none may wait through it."""
    cleared, lives, room = zeroed(graph), graph.spans_of_use(), activation_bytes(target)
    kept = {
        each.name: sharded
        for each in graph.tensors
        if each.role == "temporary" and each.name in rows and each.name not in cleared
        if shard_bytes(sharded := replace(each, tier="sram", shard=_shard(each, rows[each.name], target))) <= room
    }
    while True:
        starts = offsets(replace(graph, tensors=tuple(kept.values())), room)
        sharing = [not starts.keys().isdisjoint((*node.sources, *node.destinations)) for node in graph.nodes]
        staying = {name: kept[name] for name in kept if name in starts and all(sharing[at] for at in lives[name])}
        if len(staying) == len(kept):
            break
        kept = staying
    # The arena grows in steps, so that graphs which differ a little still have equal groups.
    end = max((starts[name] + shard_bytes(each) for name, each in kept.items()), default=0)
    step = ceil_div(room, ARENA_STEPS * 2048) * 2048
    arena = min(room, ceil_div(end, step) * step)
    return {name: replace(each, arena=arena) for name, each in kept.items()}


def _shard(tensor: Tensor, row: int, target: Tensix) -> int:
    """Whole rows of tiles, as the cores share out work, unless that leaves most cores with none."""
    even, strip = ceil_div(pages(tensor), target.cores), TILE * row
    if tensor.paging:
        strip = tiles(tensor.paging[1]) * PAGE_ELEMENTS
    strips = ceil_div(pages(tensor) * PAGE_ELEMENTS if tensor.paging else tensor.size, strip)
    whole = ceil_div(ceil_div(strips, target.cores) * strip, PAGE_ELEMENTS)
    return whole if even <= whole <= 3 * even else even
