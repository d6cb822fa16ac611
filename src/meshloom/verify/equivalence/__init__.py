"""Proves that a design computes its function. The cells' own checks are imported late, as a CGRA needs none of them."""

from meshloom.design.design import Design
from meshloom.errors import CheckFailed, Refused
from meshloom.ir.function import Function
from meshloom.target.rdu import Rdu
from meshloom.verify import certify
from meshloom.verify.equivalence.verdict import TOPIC, Claim, decide
from meshloom.verify.findings import Findings, Refuted, Undecided

__all__ = ["prove", "smtlib"]


def prove(design: Design, findings: Findings) -> None:
    """Checks an RDU design of a function, once its netlist and its channels are known to be sound."""
    claim = _claim(design, findings)
    findings.prove("legality: cells keep within their stages, registers, ports and banks, and read nothing early")
    findings.prove("coverage: every iteration runs once, and lanes, instances and overlapped trips break no dependence")
    if claim.function.arrays:
        findings.prove("coverage: moves and buffers give each load its element, and take each store to its array")
    decide(claim, findings)


def smtlib(design: Design) -> str:
    """A design's equivalence to its rewritten source as an SMT-LIB script, unsatisfiable if the proof is right."""
    from meshloom.verify.equivalence.smt import script

    family = design.target.family
    if family != "cgra" and not isinstance(design.program, Function):
        raise Refused("a matrix product is certified by counting its blocks, so it has no SMT-LIB form", ["cells"])
    faults = [fault for fault in certify(design).failures if not fault.removeprefix("unknown: ").startswith(TOPIC)]
    try:
        if faults:
            raise Refuted(faults[0])
        if family == "cgra":
            from meshloom.verify import cgra

            return cgra.smtlib(design.rewritten)
        return script(_claim(design.rewritten, Findings()))
    except (Refuted, Undecided) as fault:
        raise CheckFailed(f"there is no equivalence to export: {fault}") from None


def _claim(design: Design, findings: Findings) -> Claim:
    from meshloom.verify.equivalence.rdu.readback import Readback

    if not isinstance(design.workload, Function) or not isinstance(design.target, Rdu):
        raise Undecided("only a function on an RDU is read back from cells")
    return Readback(design, design.workload, design.target, findings).claim
