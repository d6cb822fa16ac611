"""A compiled workload, and what can be done with it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from meshloom import progress
from meshloom.design.design import Design
from meshloom.errors import Refused, out_of_memory
from meshloom.ir.formats import Array, carrier
from meshloom.ir.function import Function
from meshloom.pipeline import families
from meshloom.pipeline.operands import inputs
from meshloom.pipeline.reported import Reported
from meshloom.report.document import Entry, Section
from meshloom.report.row import SimulationRow, StageCycles, WorkloadRow
from meshloom.sim.timeline import StageTime

if TYPE_CHECKING:
    from meshloom.design.kernel import Kernel
    from meshloom.sim.preloads import PreloadingCall
    from meshloom.sim.run import Run


@dataclass(frozen=True, repr=False)
class Simulation(Reported):
    """`outputs` has each array that the workload writes, and `result` what it returns, if that is a scalar."""

    design: Design
    row: WorkloadRow
    outputs: dict[str, Array]
    result: Any
    cycles: int
    matches_reference: bool | None
    max_error: float | None
    timeline: tuple[StageTime, ...]

    @property
    def section(self) -> Section:
        return Section(self.row.name, self.row.target, (Entry(self.row, self.design, self.timeline, self.outputs),))


@dataclass(frozen=True, repr=False)
class Result(Reported):
    """`args` are those that the design was compiled with. It was `searched` for here, or else loaded."""

    design: Design
    row: WorkloadRow
    args: dict[str, Any] = field(default_factory=dict)
    searched: bool = False

    @property
    def section(self) -> Section:
        return Section(self.row.name, self.row.target, (Entry(self.row, self.design),))

    @property
    def kernels(self) -> "tuple[Kernel, ...]":
        """A Tensix design's kernels, each with its launches. Other families have none."""
        if self.design.target.family != "tensix":
            return ()
        from meshloom.emit.metalium import kernels

        return kernels(self.design)

    def simulate(self, /, **args: Any) -> Simulation:
        """Runs the design with values and compares it with the reference. A product's missing operands are seeded."""
        return simulate_call(self, args)

    def emit(self, folder: str | Path, force: bool = False) -> list[Path]:
        """Writes the chip's code, and gives the files."""
        return self._write_code(self.code(), self.design, folder, force)

    def code(self) -> dict[str, str]:
        """The text of each file that `emit` writes, by its path."""
        if self.design.target.family == "cgra" and isinstance(self.design.workload, Function):
            self.simulate()  # a testbench can only say that a value did not fit; this names the line
        seeded = self.design.target.family != "tensix"  # whose host program makes its own data
        return families.family(self.design.target).emit(self.design, inputs(self.design, self.args, seeded))


def _in_a_safe_order(compiled: Result, args: Mapping[str, Any]) -> Simulation:
    """Large floats of both signs can overflow a lane's sum, or take its digits, and not the source's. Only the values
    show that, so the function is then mapped again with its sums in order."""
    from meshloom.interp.comparison import REORDERED
    from meshloom.pipeline.flow import compile_workload

    run, design = _simulate(compiled, args), compiled.design
    may_reorder = compiled.searched and isinstance(design.workload, Function) and not design.options.ordered_floats
    if may_reorder and run.row.simulation and REORDERED in (run.row.simulation.reason or ""):
        with suppress(Refused):
            options = replace(design.options, ordered_floats=True)
            ordered = compile_workload(design.workload, design.target, options, args)
            note = "float sums keep the source's order, as with --ordered-floats: another fails on these values"
            again = _simulate(Result(ordered.design, replace(ordered.row, assumed=(*ordered.row.assumed, note))), args)
            return again if again.matches_reference else run
    return run


def simulate_call(compiled: Result, args: Mapping[str, Any], preloading: "PreloadingCall | None" = None) -> Simulation:
    """A layer of a network may be `preloading`: it loads weights for later ones, or finds its own in place."""
    row, args = compiled.row, {**compiled.args, **args}
    with progress.step(f"simulating {row.name} on {row.target}"):
        try:
            done = _simulate(compiled, args, preloading) if preloading else _in_a_safe_order(compiled, args)
            return done.made_from(compiled.sources)
        except MemoryError:
            raise out_of_memory(f"simulating {row.name}") from None


def _simulate(compiled: Result, args: Mapping[str, Any], preloading: "PreloadingCall | None" = None) -> Simulation:
    from meshloom.pipeline import functions, verdict
    from meshloom.sim.counters import counted
    from meshloom.sim.run import check_size, run

    design, workload = compiled.design, compiled.design.workload
    check_size(design)
    _reserve(design)
    values = inputs(design, args)
    matches, error, reason, result, reported = None, None, "", None, None
    if isinstance(workload, Function):
        from meshloom.frontend.reference import run_function
        from meshloom.interp.function_reference import stored_arguments

        values = stored_arguments(workload, values)
        expected = run_function(workload, values)
        done = run(design, values, preloading)
        found = functions.outcome(workload, done)
        matches, error, reason = verdict.judge_function(design, values, found, expected)
        outputs, result = functions.named_outputs(workload, found), functions.returned_scalars(workload, found)
        reported = functions.reported_scalars(workload, found)
    else:
        done = run(design, values, preloading)
        outputs = done.outputs
        if outputs:
            matches, error, reason = verdict.judge_tensors(design, values, outputs)
    stages, events = _stage_cycles(compiled.row, done), counted(done)
    simulated = SimulationRow(done.cycles, matches, error, reported, stages, done.dram_bytes, reason or None, events)
    row = replace(compiled.row, provenance="simulated", simulation=simulated)
    return Simulation(design, row, outputs, result, done.cycles, matches, error, done.stages)


def _reserve(design: Design) -> None:
    """Asks for the tensors' memory without touching it, so that a lack of it shows before any work is done."""
    np.empty(sum(tensor.size * carrier(tensor.precision).itemsize for tensor in design.tensors), np.uint8)


def _stage_cycles(row: WorkloadRow, done: "Run") -> tuple[StageCycles, ...]:
    """For each stage of the row, the busiest of the processes that make it, unless one process ran them all."""
    busiest = {(each.phase, each.level): each for each in sorted(done.stages, key=lambda each: each.busy)}
    times = [(each.busy, each.end - each.start - each.busy) for _, each in sorted(busiest.items())]
    return tuple(
        StageCycles(stage.name, round(busy), max(0, round(stalled)))
        for stage, (busy, stalled) in zip(row.stages, done.notes.get("stage_cycles", times), strict=False)
    )
