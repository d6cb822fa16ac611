"""Common subexpressions: a value that an exporter spells once for each layer, such as a mask, is made only once."""

from math import prod

from msgspec import msgpack
from msgspec.structs import replace

from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.rewrites import Rewrite


def common_values(graph: Graph) -> Rewrite | None:
    """Only for values that are read many times over, and so would be stored anyway. Any other costs least where it is
    fused with its reader."""
    tensors, writes = graph.tensors_by_name, graph.writer_counts()
    fixed = {name for name, tensor in tensors.items() if writes[name] + tensor.comes_in == 1}
    layouts = (read.layout for operation in graph.operations for read in operation.reads)
    reused = {each.tensor for each in layouts if prod(each.shape) > tensors[each.tensor].size}
    reused -= {name for call in graph.calls for name in call.sources}
    firsts, names, nodes = dict[bytes, str](), dict[str, str](), list[Operation | Call]()

    for node in graph.nodes:
        if isinstance(node, Operation):
            node, tensor = node.on_tensors(names) if names else node, tensors[node.result.tensor]
            if tensor.role == "temporary" and tensor.name in reused and fixed >= {tensor.name, *node.sources}:
                nameless = replace(node, name="", operator="", result=replace(node.result, tensor=""))
                first = firsts.setdefault(msgpack.encode((nameless, tensor.size, tensor.precision)), tensor.name)
                if first != tensor.name:
                    names[tensor.name] = first
                    continue
        nodes.append(node)
    notes = (f"{len(names)} operations repeat an earlier one",)
    return Rewrite("common_values", replace(graph, nodes=tuple(nodes)).pruned(), notes) if names else None
