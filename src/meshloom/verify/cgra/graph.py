"""A configuration is its dataflow graph: the same operations, joined by the same edges."""

from meshloom.design.cgra_wiring import Issue
from meshloom.ir.dataflow_graph import DataflowGraph, Dependence
from meshloom.verify.findings import Findings, require


def check_graph(graph: DataflowGraph, traces: list[list[Issue]], findings: Findings) -> None:
    require(len(traces) == 1, "a graph is one context")
    ends = [end for edge in graph.edges for end in (edge.producer, edge.consumer)]
    require(all(0 <= end < len(graph.operations) for end in ends), "an edge of the graph ends on no node")
    issues = traces[0]
    nodes = [issue.instruction.node or 0 for issue in issues]
    require(
        sorted(nodes) == list(range(len(graph.operations))), "the instructions are not the graph's nodes, each once"
    )
    routed = set()
    for node, issue in zip(nodes, issues, strict=True):
        ops = [cell.op for cell in issue.instruction.cells]
        findings.check(ops == [graph.operations[node]], f"{graph.label(node)} is configured as {' and '.join(ops)}")
        routed |= {Dependence(nodes[origin.producer], node, origin.distance) for origin in issue.origins.values()}
    edges = set(graph.edges)
    for edge in (*graph.edges, *sorted(routed - edges, key=repr)):
        arrow = f"{graph.label(edge.producer)} -> {graph.label(edge.consumer)} over {edge.distance} iterations"
        findings.check(edge in routed, f"no route carries {arrow}")
        findings.check(edge in edges, f"a route carries {arrow}, which the graph does not have")
    if not findings.failed:
        findings.prove("structure: each node runs once an iteration, and each edge's value arrives in its cycle")
        findings.assume("a graph has no values, so nothing is claimed about results; every operation takes one cycle")
