"""Each logged transformation keeps the program's meaning.

The module of a step's kind has `check(before, step, options, findings)`, and shares no code with `transform`.
"""

from importlib import import_module
from pkgutil import iter_modules

from meshloom.design.design import Design
from meshloom.verify.findings import Findings, require


def check(design: Design, findings: Findings) -> None:
    kinds = {module.name for module in iter_modules(__path__)}
    before = design.workload
    for step in design.rewrites:
        require(step.kind in kinds, f"no transformation is called '{step.kind}'")
        import_module(f"{__name__}.{step.kind}").check(before, step, design.options, findings)
        before = step.result
    applied = ", ".join(dict.fromkeys(step.kind for step in design.rewrites))
    findings.prove(f"rewrites: each step keeps the source's meaning ({applied})")
