"""Each fused group in the form that a mapper takes: a matrix product, a function of loops, or the group as it is."""

from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from meshloom.ir.graph import Call, Graph
from meshloom.ir.rewrites import Rewrite
from meshloom.transform.to_loops import to_loops
from meshloom.transform.to_matmul import to_matmul

CalleeForm = Literal["matmul", "loops", "group"]


def lower(graph: Graph, form: Callable[[Graph], CalleeForm], ordered: bool = False) -> Rewrite:
    """`graph` is the result of fusion, in which equal groups are one object, and `form` is asked once for each."""
    done: dict[int, Call] = {}
    nodes = []
    for call in graph.nodes:
        assert isinstance(call, Call)
        if isinstance(group := call.callee, Graph):
            inner = done.get(id(group)) or done.setdefault(id(group), lowered(group, form(group), ordered))
            reads = {name: call.reads[tensor] for name, tensor in inner.reads.items()}
            writes = {name: call.writes[tensor] for name, tensor in inner.writes.items()}
            call = replace(call, callee=inner.callee, reads=reads, writes=writes)
        nodes.append(call)
    return Rewrite("lowering", replace(graph, nodes=tuple(nodes)))


def lowered(group: Graph, form: CalleeForm, ordered: bool = False) -> Call:
    """A call on the group's own tensors. What is no matrix product becomes loops."""
    if form == "matmul" and (product := to_matmul(group)):
        return product
    reads = {each.name: each.name for each in group.tensors if each.comes_in}
    writes = {each.name: each.name for each in group.tensors if each.goes_out}
    return Call(group.name, group if form == "group" else to_loops(group, ordered), reads, writes)
