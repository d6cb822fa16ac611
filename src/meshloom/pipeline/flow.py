"""Check the request, map it, then prove, model and report the design."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from meshloom import progress
from meshloom.design.design import Design
from meshloom.errors import MALFORMED, BadInput, CheckFailed
from meshloom.ir import walk
from meshloom.ir.function import Function, While
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline import families
from meshloom.pipeline.request import checked
from meshloom.pipeline.result import Result, inputs
from meshloom.report.describe import describe
from meshloom.target.families import AnyTarget
from meshloom.verify import certify


def compile_workload(
    workload: Workload, target: AnyTarget, options: Options, args: Mapping[str, Any] | None = None
) -> Result:
    """`args` are what the design is sized for, and what a simulation runs on unless it is given others."""
    workload = checked(workload, target, options)
    if isinstance(workload, Function) and not workload.arrays:
        _check_end(workload, args or {})
    with progress.step(f"mapping {workload.name} onto {target.name}"):
        design = families.family(target).map(workload, options, args or {})
    return replace(_assessed(design, args), searched=True)


def _check_end(function: Function, args: Mapping[str, Any]) -> None:
    """Only a whole run shows whether an open loop ends, and one that does not is not worth mapping."""
    if any(isinstance(loop, While) for loop in walk.loops(function.body)):
        from meshloom.frontend.reference import run_function

        run_function(function, args)


def assess(design: Design, args: Mapping[str, Any] | None = None) -> Result:
    """The result for a saved design. The proof reads its stages and nets, but the model also trusts its schedule."""
    try:
        with np.errstate(divide="raise", over="raise", invalid="raise"):
            return _assessed(design, args)
    except MALFORMED as error:
        message = f"the design's schedule does not describe its stages, and the model stops at {error!r}"
        raise BadInput(message, field="schedule") from error


def _assessed(design: Design, args: Mapping[str, Any] | None) -> Result:
    if args:
        inputs(design, args, seeded=False)
    with progress.step(f"checking {design.workload.name}"):
        certificate = certify(design)
        if certificate.verdict == "refuted":
            raise CheckFailed(f"the design is refuted: {'; '.join(certificate.failures)}", certificate=certificate)
        row = describe(design, families.estimate(design), certificate)
        if isinstance(design.workload, Function) and not design.workload.arrays:
            from meshloom.pipeline.cosimulation import anchored

            row = anchored(row, design, design.workload, args or {})
    return Result(design, row, dict(args or {}))
