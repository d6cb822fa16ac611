"""A scalar loop's anchor: its result from the reference, from its cells an iteration at a time, and from its cells as
pipelined. The three must agree, and the row reports them as `vm_anchor`."""

from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from meshloom.design.design import Design
from meshloom.errors import BadInput, CheckFailed
from meshloom.frontend.reference import run_function
from meshloom.interp.outcome import Outcome
from meshloom.ir.arguments import bind
from meshloom.ir.function import Function
from meshloom.ir.limits import OutOfSteps
from meshloom.pipeline.functions import outcome, reported_scalars
from meshloom.pipeline.verdict import judge_function
from meshloom.report.row import AnchorRow, WorkloadRow

ANCHOR_STEPS = 200_000
"""The longest run to anchor on, in iterations of a loop. The cells run it three times."""


def anchored(row: WorkloadRow, design: Design, function: Function, args: Mapping[str, Any]) -> WorkloadRow:
    full = bind(function, args)
    if not (found := _short_run(function, full)):
        note = f"There is no anchor: the run takes over {ANCHOR_STEPS:,} iterations, and no argument shortens it."
        return replace(row, assumed=(*row.assumed, note))
    short, expected = found
    cells = import_module("meshloom.sim.cgra" if design.target.family == "cgra" else "meshloom.sim.cells")
    runs = cells.anchor(design, short)
    outcomes = expected, outcome(function, runs.fabric), outcome(function, runs.pipelined_at_ii)
    vm, fabric, pipelined = (reported_scalars(function, each) for each in outcomes)
    verdicts = [judge_function(design, short, each, expected) for each in outcomes[1:]]
    if runs.hazards_at_ii or not all(verdict.matches for verdict in verdicts):
        values = f"reference {vm}, cells {fabric}, pipelined {pipelined}, {runs.hazards_at_ii} hazards"
        why = next((f"; {verdict.reason}" for verdict in verdicts if not verdict.matches), "")
        raise CheckFailed(f"the anchor of {function.name} does not hold: {values}{why}")
    changed = ", ".join(f"{name} = {value}" for name, value in short.items() if value is not full[name])
    shorter = f"a shorter run, with {changed}" if changed else None
    anchor = AnchorRow(list(short.values()), vm, fabric, pipelined, runs.hazards_at_ii, runs.hazards_below_ii, shorter)
    return replace(row, vm_anchor=anchor)


def _short_run(function: Function, args: dict[str, Any]) -> tuple[dict[str, Any], Outcome] | None:
    """Arguments for a run within the budget, found by dividing the largest integer by ten, and its outcome."""
    with suppress(OutOfSteps):
        return args, run_function(function, args, steps=ANCHOR_STEPS)
    free = [scalar.name for scalar in function.scalars if scalar.kind == "int" and scalar.name not in function.sizes]
    while (name := max(free, key=lambda name: abs(args[name]), default=None)) and abs(args[name]) >= 10:
        args = args | {name: int(args[name] / 10)}
        try:
            return args, run_function(function, args, steps=ANCHOR_STEPS)
        except BadInput:
            continue
    return None
