"""A norm whose rows are too long to keep on the chip reads them twice: for its statistics, and to apply those.

The second pass gets its own copy of the values that both need. It is then plain element-wise work, which can be fused
with whatever reads its result instead of storing that.
"""

from collections.abc import Callable, Container

from msgspec.structs import replace

from meshloom.ir.graph import Graph, Operation
from meshloom.ir.rewrites import Rewrite
from meshloom.transform.fusion.calls import Callees, FusedGroup
from meshloom.transform.fusion.grouping import Apart, Grouping
from meshloom.transform.nests import needed


def deferred_biases(graph: Graph, is_long: Callable[[Operation], bool]) -> set[str]:
    """The results of operations that only combine a product with weights, and need not be stored if they join a
    reduction that `is_long`. That waits for memory, so it has compute units to spare, which the product has not."""
    tensors, products = graph.tensors_by_name, {each.result.tensor for each in graph.operations if each.is_contraction}
    reduced = {name for each in graph.operations if is_long(each) for name in each.sources}
    found = {
        each.result.tensor
        for each in graph.operations
        if each.result.tensor in reduced and not each.combiner and tensors[each.result.tensor].role == "temporary"
        if [name in products for name in each.sources if not tensors[name].weight] == [True]
    }
    if not found:
        return found
    callees = Callees(graph)
    groups = Grouping(graph, callees, lambda _: "", False, False, Apart(deferred=found)).groups()
    return found.difference(*(callees.escaping(group.members) for group in groups))


def second_passes(graph: Graph, is_long: Callable[[Operation], bool], deferred: Container[str] = ()) -> Rewrite | None:
    """For the groups with a reduction that `is_long`. The witness numbers the nodes of the `second` passes. The
    operations that write `deferred` are in those groups."""
    if not any(map(is_long, graph.operations)):
        return None
    callees, tensors = Callees(graph), graph.tensors_by_name
    nodes, second = {number: [node] for number, node in enumerate(graph.nodes)}, set[int]()
    for group in Grouping(graph, callees, lambda _: "", False, False, Apart(deferred=deferred)).groups():
        if not any(map(is_long, group.operations)) or not (passes := _passes(group, callees)):
            continue
        both, later = passes
        names = {each.result.tensor: f"{each.result.tensor} again" for each in both}
        tensors |= {new: replace(tensors[old], name=new) for old, new in names.items()}
        for number, operation in later.items():
            again = [*both, operation] if number == min(later) else [operation]
            nodes[number] = [each.on_tensors(names) for each in again]
        second.update(later)
    numbered = [(number, node) for number, own in nodes.items() for node in own]
    result = replace(graph, tensors=tuple(tensors.values()), nodes=tuple(node for _, node in numbered))
    witness: tuple[int | str, ...] = tuple(at for at, (number, _) in enumerate(numbered) if number in second)
    notes = ("reductions whose rows do not fit the chip are applied in a pass of their own",)
    return Rewrite("recomputing", result, notes, {"second": witness}) if second else None


def _passes(group: FusedGroup, callees: Callees) -> tuple[list[Operation], dict[int, Operation]] | None:
    """The operations on points that both passes need, and by their numbers those of the second alone. None unless the
    second follows every reduction, and what the first used is still there."""
    graph, stored = callees.graph, set(callees.escaping(group.members))
    members = {number: node for number in group.members if isinstance(node := graph.nodes[number], Operation)}
    reductions = {number: each for number, each in members.items() if each.combiner}
    size = max(each.result_size * each.fold_size for each in reductions.values())
    points = {each.result.tensor: each for each in members.values() if each.result_size == size}
    first = needed((name for each in reductions.values() for name in each.sources), points).keys()
    later = {at: each for at, each in members.items() if each.result.tensor in points.keys() - first}
    if not later or min(later) < max(reductions):
        return None
    unstored = {name: points[name] for name in points if name in first - stored}
    both = needed((name for each in later.values() for name in each.sources), unstored)
    read = set[str]()
    for node in graph.nodes[min(members) : max(later) + 1]:
        if read.intersection(node.destinations):
            return None
        read.update(node.sources, node.destinations if any(node is each for each in members.values()) else ())
    return list(both.values()), later
