"""A configuration computes its function: overlapped iterations act as serial ones, and those are the source."""

from itertools import pairwise
from math import prod

from meshloom.design.cgra import Modulo
from meshloom.design.cgra_wiring import Issue
from meshloom.design.design import Design
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_nest import as_function, block_of
from meshloom.target.cgra import Cgra
from meshloom.verify.cgra.overlap import check_overlap
from meshloom.verify.cgra.readback import CgraReadback
from meshloom.verify.equivalence.verdict import Claim, claim_of, decide
from meshloom.verify.findings import Findings, blaming, require


def check_function(
    design: Design, target: Cgra, workload: Function | Gemm, op: Modulo, traces: list[list[Issue]], findings: Findings
) -> None:
    if isinstance(workload, Gemm):
        rows, columns = block_of(workload, design.options)
        require(rows * columns <= target.scalars, "the tile has more sums than the target has scalars")
        findings.assume(f"the product is its loop nest over batch, {rows}x{columns} blocks of C, and K")
    function = as_function(workload, design.options)
    _check_heap(design, function, op)
    for context, issues in zip(op.contexts, traces, strict=True):
        with blaming(f"in the {context.name},"):
            findings.steps += check_overlap(context, issues, op)
    findings.prove("order: overlapped iterations and lanes reach memory and scalars as they would one at a time")
    findings.prove("liveness: the schedule is static, so nothing waits and no buffer can overrun")
    decide(claim(function, op, traces, findings.width), findings)
    if any(context.lanes > 1 for context in op.contexts):
        findings.assume("a packed value that does not fit its lane stops the run")


def claim(function: Function, op: Modulo, traces: list[list[Issue]], width: int) -> Claim:
    readback = CgraReadback(function, op, traces)
    return claim_of(function, readback.function, width, fixed=function.size_values, numbers=readback.numbers, flat=True)


def _check_heap(design: Design, function: Function, op: Modulo) -> None:
    """Each array has its own bytes, and is the design's tensor of that name."""
    wanted = {array.name: (array.precision, prod(array.shape)) for array in function.arrays}
    laid = {name: (array.precision, array.size) for name, array in op.heap.items()}
    require(laid == wanted, "the heap does not hold the workload's arrays, in their formats and sizes")
    require(laid == {t.name: (t.precision, prod(t.shape)) for t in design.tensors}, "the tensors are not the arrays")
    roles, returned = {t.name: t.role for t in design.tensors}, {result.name for result in function.results}
    for array in function.arrays:
        given = array.role == "parameter" and not (isinstance(design.workload, Gemm) and array.name == "C")
        require(given == (roles[array.name] in ("input", "inout")), f"'{array.name}' does not start as it should")
        shown = array.writes_through or array.name in returned
        require(shown == (roles[array.name] in ("output", "inout")), f"'{array.name}' is not given back as it should")
        floating = array.precision.is_float
        require(not floating or array.precision in design.target.precisions, f"the target lacks {array.precision}")
    ends = [(0, 0), *sorted((array.base, array.end) for array in op.heap.values()), (design.target.sram_bytes, 0)]
    require(all(end <= base for (_, end), (base, _) in pairwise(ends)), "arrays overlap, or lie outside the heap")
