"""Maps a fused group of operations onto a Tensix chip, as one program."""

from msgspec.structs import replace

from meshloom.design.design import FORMAT, Design
from meshloom.errors import Refused
from meshloom.ir.graph import Graph
from meshloom.ir.workload import Options
from meshloom.mapping.tensix.groups.assemble import assemble, first_blocks
from meshloom.mapping.tensix.groups.couriers import Courier, FirstBlock
from meshloom.mapping.tensix.groups.dimensions import chosen
from meshloom.mapping.tensix.groups.placement import activation_bytes, wishes
from meshloom.mapping.tensix.groups.registers import RegisterAllocator
from meshloom.mapping.tensix.groups.search import search
from meshloom.mapping.tensix.groups.terms import TileTerms
from meshloom.mapping.tensix.request import check_unused
from meshloom.target.tensix import Tensix


def map_group(graph: Graph, target: Tensix, options: Options) -> Design:
    return map_after(None, graph, target, options, 0)[0]


def map_after(
    courier: Courier | None, graph: Graph, target: Tensix, options: Options, reserved: int
) -> tuple[Design, list[FirstBlock]]:
    """The design, and the blocks that the courier must load for it. The arena takes at least the bytes that are
    `reserved`. A tensor that has not been placed is put in DRAM, and paged to suit this group."""
    _check_options(graph, target, options)
    placed = graph
    if any(each.paging is None and each.role != "temporary" for each in graph.tensors):
        found, tier = wishes(graph, target), target.dram.tier
        tensors = (
            replace(each, paging=found[each.name].paging, tier=tier) if each.name in found else each
            for each in graph.tensors
        )
        placed = replace(graph, tensors=tuple(tensors))
    terms = TileTerms(placed, target)
    dimensions = chosen(terms, {name: tensor.paging for name, tensor in terms.tensors.items()}, fixed=True)
    stored = tuple(tensor for tensor in terms.tensors.values() if tensor.role != "temporary")
    arena = max((each.arena or activation_bytes(target) for each in stored if each.shard), default=0)
    plan = search(RegisterAllocator(terms, dimensions), options, target.core.l1_bytes - max(arena, reserved), courier)
    return Design(FORMAT, graph, target, options, stored, (assemble(plan),)), list(first_blocks(plan))


def _check_options(graph: Graph, target: Tensix, options: Options) -> None:
    check_unused(options, floats=True)
    moved = any(options.tier.get(each.name, tier := each.tier or target.dram.tier) != tier for each in graph.tensors)
    for given, option in ((options.subblock, "--subblock"), (options.acc, "--acc native"), (moved, "--tier")):
        if given:
            raise Refused(f"on Tensix, {option} is only for a plain product of matrices", [option])
