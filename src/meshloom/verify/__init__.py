"""Certificates: small checkers that read a design and share no code with the search that made it."""

from collections.abc import Iterator, Sequence
from importlib import import_module

from meshloom.design.certificate import Certificate
from meshloom.design.design import UNDESIGNED, Design
from meshloom.errors import MALFORMED
from meshloom.ir.collective import Collective
from meshloom.ir.function import Function
from meshloom.verify.findings import Findings, Refuted, Undecided

__all__ = ["certify"]


def certify(design: Design, parts: Sequence[Certificate] = ()) -> Certificate:
    """The verdict on a design. Each checker relies on those before it, so the first that fails is the last to run.

    A caller that has certified each of the design's `parts` may give the results, which saves checking them again.
    """
    findings = Findings()
    if design.undesigned:
        findings.assume(UNDESIGNED)
    known = len(parts) == len(design.parts) and all(each.rechecked for each in parts)
    for module, subject in _checkers(design, with_parts=not known):
        checker = import_module(f"{__name__}.{module}")
        try:
            (checker.prove if module == "equivalence" else checker.check)(subject, findings)
        except Refuted as fault:
            findings.refute(str(fault))
        except Undecided as reason:
            findings.unknown(str(reason))
        except MALFORMED as error:
            findings.refute(f"the design's parts contradict each other, and its {module} check stops at {error!r}")
        if findings.failed:
            break
    for part in parts if known and not findings.failed else ():
        findings.proves += part.proves
        findings.assumes += part.assumes
        findings.steps, findings.vars = findings.steps + part.steps, findings.vars + part.vars
        findings.width = max(findings.width, part.width)
    return findings.certificate()


def _checkers(design: Design, with_parts: bool = True) -> Iterator[tuple[str, Design]]:
    """Each checker's module, and the design that it checks. They are imported late, so that one family never loads
    another."""
    family = design.target.family
    if isinstance(design.workload, Function) and design.workload.source:
        yield "source", design
    if design.rewrites:
        yield "rewrites", design
        design = design.rewritten
    if design.parts:
        yield "parts", design
        yield "handovers", design
        for part in design.parts if with_parts else ():
            yield from _checkers(part)
    if design.shared and design.parts:
        yield "shared_phases", design
    if design.parts and (design.preloads or any(map(_is_preloaded, design.parts))):
        yield "preloads", design
    if design.parts:
        return
    if design.transfers or isinstance(design.workload, Collective):
        yield "collectives", design
        return
    yield "wellformed", design
    yield "netlist", design
    if family == "rdu":
        yield "legality", design
        yield "ports", design
    if design.shared:
        yield "shared_phases", design.by_phases
    yield "liveness", design
    if family == "rdu":
        yield ("equivalence" if isinstance(design.workload, Function) else "coverage"), design
    else:
        yield family, design
    if design.preloads or _is_preloaded(design):
        yield "preloads", design


def _is_preloaded(design: Design) -> bool:
    return any(stage.preloaded for phase in design.phases for stage in phase.stages)
