"""Placement: nothing changes but where tensors are and how they are paged. The handovers are checked apart."""

from msgspec.structs import replace

from meshloom.ir.graph import Call, Graph
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, require
from meshloom.verify.steps import graphs, identical


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, placed = graphs(before, step.result)
    require(identical(_unplaced(source), _unplaced(placed)), "placement changes the program")
    findings.steps += len(placed.nodes)


def _unplaced(graph: Graph) -> Graph:
    tensors = tuple(replace(each, tier="", paging=None, shard=0, arena=0) for each in graph.tensors)
    nodes = (
        replace(node, callee=_unplaced(node.callee))
        if isinstance(node, Call) and isinstance(node.callee, Graph)
        else node
        for node in graph.nodes
    )
    return replace(graph, tensors=tensors, nodes=tuple(nodes))
