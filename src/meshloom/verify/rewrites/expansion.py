"""Expansion: a product as the graph of operations that it stands for, with its operands for tensors."""

from meshloom.ir.gemm import Gemm
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import matmul
from meshloom.verify.steps import graphs


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    if not isinstance(before, Gemm):
        raise Refuted("only a product is expanded")
    (graph,) = graphs(step.result)
    found = {each.name: (each.role, each.shape) for each in graph.tensors if each.role != "temporary"}
    wanted = {name: ("output" if name == "C" else "input", each.shape) for name, each in before.storage.items()}
    require(found == wanted, "an operand is changed")
    matmul.check(graph, before, {name: name for name in before.storage}, findings)
