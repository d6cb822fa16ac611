"""Expansion: a product as the graph of operations that it stands for, with its operands for tensors."""

from meshloom.ir.gemm import Gemm
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import graphs, matmul


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    if not isinstance(before, Gemm):
        raise Refuted("only a product is expanded")
    (graph,) = graphs(step.result)
    roles = {each.name: each.role for each in graph.tensors if each.role != "temporary"}
    require(roles == {name: "output" if name == "C" else "input" for name in before.storage}, "an operand is changed")
    matmul.check(graph, before, {name: name for name in before.storage}, findings)
