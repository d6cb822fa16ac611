"""The rules of a legal RDU design, read from the target alone."""

from meshloom.design.design import Design
from meshloom.target.capability import lacking
from meshloom.target.rdu import Rdu
from meshloom.verify.findings import Findings
from meshloom.verify.iteration_domain import programs_of
from meshloom.verify.legality import compute, control, memory, options


def check(design: Design, findings: Findings) -> None:
    target = design.target
    assert isinstance(target, Rdu)
    for capability in lacking(design.workload, design.options, target):
        findings.refute(f"the target lacks {capability}")
    memory.check_tensors(design, target, findings)
    if findings.failed:
        return
    for phase in design.phases:
        programs = programs_of(phase)
        memories = memory.homes(design, phase)
        memory.check_buffers(design, phase, target, findings)
        memory.check_accesses(design, phase, programs, memories, target, findings)
        compute.check(phase, programs, memories, target, findings)
        control.check(phase, programs, findings)
        options.check(design, phase, programs, target, findings)
    if not findings.failed:
        findings.prove("legality: every site, route, port, link, bank and stage is within the target's budget")
