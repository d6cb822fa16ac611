"""A design's parts are the calls of its graph, on the tensors that the calls name."""

from meshloom.design.design import FORMAT, Design
from meshloom.ir.function import Function
from meshloom.ir.graph import Call, Graph
from meshloom.ir.tensor import Tensor
from meshloom.verify.findings import Findings, Refuted, blaming, expect, require


def check(design: Design, findings: Findings) -> None:
    graph = design.workload
    require(design.format == FORMAT, f"the design's format is not {FORMAT}")
    if design.phases or not isinstance(graph, Graph):
        raise Refuted("only a graph of calls has parts, and then no phases of its own")
    require(len(design.order) == len(graph.nodes), "the design has not one part for each call")
    require(set(design.order) == set(range(len(design.parts))), "a call has no part, or a part no call")
    tensors = design.tensors_by_name
    declared = [(each.name, each.precision, each.shape, each.role) for each in graph.tensors]
    placed = [(each.name, each.precision, each.shape, each.role) for each in tensors.values()]
    require(declared == placed, "the design's tensors are not the graph's")
    for part in design.parts:
        require(part.target == design.target, f"the part for {part.workload.name} is for another chip")
        require(part.options.ordered_floats >= design.options.ordered_floats, "a part ignores --ordered-floats")
    for node, number in zip(graph.nodes, design.order, strict=True):
        with blaming(f"'{node.name}'"):
            call = expect(node, Call, "is an operation that no part runs")
            _bindings(call, design.parts[number], tensors)
            _scalars(call, graph)
        findings.steps += 1 + len(call.reads) + len(call.writes)


def _bindings(call: Call, part: Design, tensors: dict[str, Tensor]) -> None:
    require(part.workload == call.callee, "has the design of other work")
    own = part.tensors_by_name
    for bound, role in ((call.reads, "input"), (call.writes, "output")):
        crossing = {name for name, tensor in own.items() if tensor.role in (role, "inout")}
        # A function's parameter comes in even where every element of it is overwritten.
        require(crossing >= bound.keys(), f"binds an {role} that its part does not have")
        require(crossing <= bound.keys() | call.writes.keys(), f"leaves an {role} of its part unbound")
    for name, tensor in (*call.reads.items(), *call.writes.items()):
        ours, theirs = own[name], tensors[tensor]
        require((ours.size, ours.precision) == (theirs.size, theirs.precision), f"misreads the tensor '{tensor}'")
        require(ours.tier == theirs.tier, f"looks for '{tensor}' in {ours.tier}, but it is in {theirs.tier}")
    for name, tensor in call.writes.items():
        require(tensors[tensor].role != "input", f"overwrites the input '{tensor}'")
        names = {other for other, same in (*call.reads.items(), *call.writes.items()) if same == tensor}
        require(names == {name} and call.reads.get(name, tensor) == tensor, f"has two names for '{tensor}'")


def _scalars(call: Call, graph: Graph) -> None:
    taken = call.callee.scalars if isinstance(call.callee, Function | Graph) else ()
    require(set(taken) <= set(graph.scalars), "takes a scalar that the graph does not have")
