"""A product that is the last to read a tensor, element for element, writes its result over that.

So a chain of residual sums keeps one home on the chip, where each would need two, and equal layers find it in the same
place.
"""

from msgspec.structs import replace

from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.rewrites import Rewrite


def in_place(graph: Graph) -> Rewrite | None:
    """For a graph of fused groups."""
    tensors, spans = graph.tensors_by_name, graph.spans_of_use()
    names, callees, calls = dict[str, str](), dict[tuple[int, str], Graph](), []
    for number, call in enumerate(graph.nodes):
        assert isinstance(call, Call)
        for operand in _read_in_step(call.callee) if isinstance(call.callee, Graph) else ():
            ((own, result),), old = call.writes.items(), call.reads[operand]
            alike = replace(tensors[old], name="", shape=()) == replace(tensors[result], name="", shape=())
            meet = spans[old][-1] == number == spans[result].start and [*call.reads.values()].count(old) == 1
            if alike and meet and tensors[old].role == "temporary":
                assert isinstance(call.callee, Graph)
                callee = callees.setdefault((id(call.callee), operand), _over(call.callee, operand, own))
                reads = {own if name == operand else name: tensor for name, tensor in call.reads.items()}
                call, names[result] = replace(call, callee=callee, reads=reads), names.get(old, old)
                break
        reads, writes = (
            {own: names.get(name, name) for own, name in side.items()} for side in (call.reads, call.writes)
        )
        calls.append(replace(call, reads=reads, writes=writes))
    notes = (f"{len(names)} results replace an operand",)
    return Rewrite("in_place", replace(graph, nodes=tuple(calls)).pruned(), notes) if names else None


def _read_in_step(group: Graph) -> list[str]:
    """The inputs of which a product's epilogue reads just the element that it then stores."""
    (first, *epilogue), stored = group.nodes, [each for each in group.tensors if each.goes_out]
    operations = [each for each in epilogue if isinstance(each, Operation) and not each.combiner]
    if not first.macs or not operations or len(operations) < len(epilogue) or len(stored) != 1:
        return []
    last, reads = operations[-1], [read for each in operations for read in each.reads]
    if (stored[0].role, stored[0].name, stored[0].size) != ("output", last.result.tensor, last.result_size):
        return []
    return [
        each.name
        for each in group.tensors
        if (each.role, each.size) == ("input", stored[0].size) and each.name not in first.sources
        if {(read.layout, read.lookup) for read in reads if read.layout.tensor == each.name}
        == {(replace(last.result, tensor=each.name), None)}
    ]


def _over(group: Graph, operand: str, result: str) -> Graph:
    tensors = (replace(each, role="inout") if each.name == result else each for each in group.tensors)
    nodes = (node.on_tensors({operand: result}) for node in group.operations)
    return replace(group, tensors=tuple(each for each in tensors if each.name != operand), nodes=tuple(nodes))
