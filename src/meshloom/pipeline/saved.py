"""The result for a saved design, whose schedules may not describe its stages any more.

No field of a schedule is named here, so this holds for every family and every model. A design with an intact seal is
modelled. Any other is compared with a new design for its source, and failing that its stages are run and timed.
"""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from meshloom import progress
from meshloom.cost.estimate import Estimate
from meshloom.design.design import UNDESIGNED, Design
from meshloom.design.seal import is_intact, same_stages
from meshloom.errors import MALFORMED, BadInput, CheckFailed, Refused
from meshloom.ir import walk
from meshloom.ir.dataflow_graph import DataflowGraph
from meshloom.ir.function import Function
from meshloom.pipeline import families
from meshloom.pipeline.advice import advised
from meshloom.pipeline.flow import compile_workload, proved, reported
from meshloom.pipeline.operands import known_values
from meshloom.pipeline.result import Result
from meshloom.report.row import WorkloadRow

AGREEMENT = 0.03
"""The model's figures stand where its cycles are within this share of the run's."""
LONG_RUN_CYCLES = 2_000_000
"""A design with no seal, as release 0.1.0 saved them, is not run past this only to check it."""

_CHANGED = "this design is not the one that meshloom makes of its source"


def assess(design: Design, args: Mapping[str, Any]) -> Result:
    if design.undesigned:
        plain = assess(replace(design, undesigned=""), args)
        row = replace(plain.row, certificate=proved(design, args), assumed=(*plain.row.assumed, UNDESIGNED))
        return dataclasses.replace(plain, design=replace(plain.design, undesigned=design.undesigned), row=row)
    try:
        return _assess(design, args)
    except MALFORMED as error:
        message = f"the design's schedule does not describe its stages, and the model stops at {error!r}"
        raise BadInput(message, field="schedule") from error


def _assess(design: Design, args: Mapping[str, Any]) -> Result:
    certificate = proved(design, args)
    if is_intact(design):
        return reported(design, certificate, advised(design, families.estimate(design)), args)
    values = known_values(design.workload, args)
    fresh, needs_data = None, _needs_data(design, values)
    with suppress(Refused):
        fresh = compile_workload(design.workload, design.target, design.options, args)
    if fresh and same_stages(design, fresh.design) and (design.seal or not needs_data):
        return dataclasses.replace(fresh, searched=False)
    if isinstance(design.workload, DataflowGraph):
        if not fresh:
            raise CheckFailed(f"{_CHANGED}, and its schedule cannot be checked; map the graph's own file")
        phase = design.phases[0].rescheduled(fresh.design.phases[0].schedule)  # it describes the graph alone
        return reported(design, certificate, families.estimate(replace(design, phases=(phase,))), args)
    with np.errstate(divide="raise", over="raise", invalid="raise"):
        estimate = _unclaimed(families.estimate(design), fresh.row if fresh else None, design)
    long = not design.seal and (fresh.row if fresh else estimate).modeled_cycles > LONG_RUN_CYCLES
    if not design.seal and (needs_data or long):
        note = "its cycles come from a schedule that is not checked against its stages; `simulate` runs them"
        return reported(design, certificate, replace(estimate, assumed=(*estimate.assumed, note)), args)
    if needs_data:
        raise BadInput(f"{_CHANGED}, and only a run can time it; give its arrays with --arg", field="args")
    timed = _timed(estimate, design, values)
    result = reported(design, certificate, timed, args)
    provenance = "modeled" if timed.modeled_cycles == estimate.modeled_cycles else "simulated"
    return dataclasses.replace(result, row=replace(result.row, provenance=provenance))


def _unclaimed(estimate: Estimate, fresh: WorkloadRow | None, design: Design) -> Estimate:
    """Without the promises that rest on the schedule. A lower bound belongs to the source, so it is the new one's."""
    claims = families.family(design.target).claims
    return replace(
        estimate,
        lower_bound_cycles=fresh.lower_bound_cycles if fresh else 0,
        limit=None,
        limited_by=f"Not known: {_CHANGED}. Map the source to see what limits it.",
        details={name: value for name, value in estimate.details.items() if name not in claims},
    )


def _needs_data(design: Design, args: Mapping[str, Any]) -> bool:
    """Whether arrays that are not given decide how long it runs."""
    from meshloom.analysis.trip_counts import TripCounter

    function = design.workload
    if not isinstance(function, Function) or all(a.name in args for a in function.parameter_arrays):
        return False
    counter = TripCounter(function, {})
    return any(counter.of(number).counted == "guess" for number in range(len(walk.loops(function.body))))


def _timed(estimate: Estimate, design: Design, args: Mapping[str, Any]) -> Estimate:
    """Scalars keep the values that the design was sized for, and arrays that are not given hold ones."""
    from meshloom.sim.run import run

    inputs = [tensor for tensor in design.tensors if tensor.comes_in]
    with progress.step(f"timing the stages of {design.workload.name}"):
        done = run(design, {each.name: args.get(each.name, np.broadcast_to(np.int8(1), each.shape)) for each in inputs})
    note = "its units' work is described from its schedule, which may be out of date"
    if abs(estimate.modeled_cycles - done.cycles) <= AGREEMENT * done.cycles:
        return replace(estimate, assumed=(*estimate.assumed, note))
    compute = min(estimate.compute_cycles, done.cycles)
    disagrees = f"a run of its stages gave the cycles, since its schedule says {estimate.modeled_cycles:,}"
    return replace(
        estimate,
        modeled_cycles=done.cycles,
        compute_cycles=compute,
        operand_stall_cycles=done.cycles - compute,
        dram_bytes=done.dram_bytes,
        dram_cycles=round(estimate.dram_cycles * done.dram_bytes / max(1, estimate.dram_bytes)),
        assumed=(*estimate.assumed, disagrees, note),
    )
