"""Certificates: small checkers that read a design and share no code with the search that made it."""

from collections.abc import Iterator
from importlib import import_module

from meshloom.design.certificate import Certificate
from meshloom.design.design import Design
from meshloom.ir.gemm import Gemm
from meshloom.verify.findings import Findings, Refuted, Undecided

__all__ = ["certify"]


def certify(design: Design) -> Certificate:
    """The verdict on a design. Each checker relies on those before it, so the first that fails is the last to run."""
    findings = Findings()
    for module, function in _checkers(design):
        try:
            getattr(import_module(f"{__name__}.{module}"), function)(design, findings)
        except Refuted as fault:
            findings.refute(str(fault))
        except Undecided as reason:
            findings.unknown(str(reason))
        if findings.failed:
            break
    return findings.certificate()


def _checkers(design: Design) -> Iterator[tuple[str, str]]:
    """The module and the function of each checker. They are imported late, so that one family never loads another."""
    yield from (("wellformed", "check"), ("netlist", "check"))
    if design.target.family == "rdu":
        yield "legality", "check"
    yield "liveness", "check"
    if design.target.family != "rdu":
        yield design.target.family, "check"
    elif isinstance(design.workload, Gemm):
        yield "coverage", "check"
    else:
        yield "equivalence", "prove"
