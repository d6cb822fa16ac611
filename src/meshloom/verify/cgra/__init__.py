"""The certificate of a CGRA design: its words are legal, and they compute the workload."""

from meshloom.design.cgra import Modulo
from meshloom.design.cgra_wiring import trace
from meshloom.design.design import Design
from meshloom.errors import CheckFailed, Refused
from meshloom.ir.collective import Collective
from meshloom.ir.dataflow_graph import DataflowGraph
from meshloom.ir.gemm_nest import as_function
from meshloom.ir.graph import Graph
from meshloom.target.cgra import Cgra
from meshloom.verify.cgra import legality
from meshloom.verify.findings import Findings, Refuted, require


def check(design: Design, findings: Findings) -> None:
    target, workload = design.target, design.workload
    program = [op for phase in design.phases for stage in phase.stages for op in stage.program]
    require(len(design.phases) == len(program) == 1, "a CGRA design is one phase with one operation")
    op = program[0]
    if not (isinstance(target, Cgra) and isinstance(op, Modulo)):
        raise Refuted("a CGRA runs nothing but its configuration")
    legality.check(design, op, target, findings)
    try:
        traces = [trace(context, target) for context in op.contexts]
    except CheckFailed as broken:
        raise Refuted(broken.message) from None
    findings.steps += sum(len(issue.origins) for issues in traces for issue in issues)
    findings.prove("legality: every element, slot, link, register and port is used within the target's rules")
    findings.width = target.word_bits
    if isinstance(workload, DataflowGraph):
        from meshloom.verify.cgra.graph import check_graph

        check_graph(workload, traces, findings)
    else:
        from meshloom.verify.cgra.function import check_function

        assert not isinstance(workload, Graph | Collective)
        check_function(design, target, workload, op, traces, findings)


def smtlib(design: Design) -> str:
    """A certified design's equivalence to its source as an SMT-LIB script, unsatisfiable if the proof is right."""
    from meshloom.verify.cgra.function import claim
    from meshloom.verify.equivalence.smt import script

    target, workload, op = design.target, design.workload, design.phases[0].configuration
    assert isinstance(target, Cgra) and not isinstance(workload, Graph | Collective)
    if isinstance(workload, DataflowGraph):
        raise Refused("a dataflow graph has no values, so there is no equivalence to export", ["values"])
    function = as_function(workload, design.options)
    return script(claim(function, op, [trace(each, target) for each in op.contexts], target.word_bits))
