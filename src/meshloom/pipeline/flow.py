"""Check the request, map it, then prove, model and report the design."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from meshloom import progress
from meshloom.cost.estimate import Estimate
from meshloom.design.certificate import Certificate
from meshloom.design.design import Design
from meshloom.design.seal import sealed
from meshloom.ir import walk
from meshloom.ir.function import Function, While
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline import families
from meshloom.pipeline.advice import advised
from meshloom.pipeline.objective import preferred
from meshloom.pipeline.operands import inputs, known_values
from meshloom.pipeline.request import checked
from meshloom.pipeline.result import Result
from meshloom.pipeline.routes import designed
from meshloom.report.describe import describe
from meshloom.target.families import AnyTarget
from meshloom.verify import certify


def compile_workload(
    workload: Workload, target: AnyTarget, options: Options, args: Mapping[str, Any] | None = None
) -> Result:
    """`args` are what the design is sized for, and what a simulation runs on unless it is given others."""
    workload, args = checked(workload, target, options), args or {}
    if isinstance(workload, Function) and not workload.arrays:
        _check_end(workload, args)
    with progress.step(f"mapping {workload.name} onto {target.name}"):
        design = sealed(preferred(partial(designed, workload, target, args=known_values(workload, args)), options))
    return replace(
        reported(design, proved(design, args), advised(design, families.estimate(design)), args), searched=True
    )


def _check_end(function: Function, args: Mapping[str, Any]) -> None:
    """Only a whole run shows whether an open loop ends, and one that does not is not worth mapping."""
    if any(isinstance(loop, While) for loop in walk.loops(function.body)):
        from meshloom.frontend.reference import run_function

        run_function(function, args)


def proved(design: Design, args: Mapping[str, Any]) -> Certificate:
    """Checks the arguments, then the design. One that is refuted is an error."""
    if args:
        inputs(design, args, seeded=False)
    with progress.step(f"checking {design.workload.name}"):
        return certify(design).unless_refuted()


def reported(design: Design, certificate: Certificate, estimate: Estimate, args: Mapping[str, Any]) -> Result:
    row = describe(design, estimate, certificate)
    if isinstance(design.workload, Function) and not design.workload.arrays:
        from meshloom.pipeline.cosimulation import anchored

        row = anchored(row, design, design.workload, args)
    return Result(design, row, dict(args))
