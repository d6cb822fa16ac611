"""The anchor of a loop: its cells run one trip at a time, at their IIs, and a cycle faster."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from meshloom.design.cells import Compute, Count, Repeat, Step, walk
from meshloom.design.design import Design
from meshloom.design.program import Loop, Op
from meshloom.errors import CheckFailed
from meshloom.sim.cells.stage import HAZARDS
from meshloom.sim.machine import RunArguments
from meshloom.sim.run import Run, run

IntervalOf = Callable[[Compute, Count | Repeat], int]


@dataclass(frozen=True)
class Anchor:
    """`hazards_below_ii` is None where every loop already has an II of 1."""

    fabric: Run
    pipelined_at_ii: Run
    hazards_at_ii: int
    hazards_below_ii: int | None


def anchor(design: Design, arguments: RunArguments) -> Anchor:
    pipelined = run(design, arguments)
    fabric = run(retimed(design, lambda op, loop: max(loop.ii, 2 * op.latency)), arguments)
    ops = [op for phase in design.phases for op in phase.ops]
    steps = [step for op in ops if isinstance(op, Compute) for step in walk(op.body)]
    below = None
    if any(isinstance(step, Count | Repeat) and step.ii > 1 for step in steps):
        try:
            below = run(retimed(design, lambda op, loop: max(1, loop.ii - 1)), arguments).notes[HAZARDS]
        except CheckFailed as failure:
            below = failure.details[HAZARDS]
    return Anchor(fabric, pipelined, pipelined.notes.get(HAZARDS, 0), below)


def retimed(design: Design, interval: IntervalOf) -> Design:
    """The design with another II for each loop."""

    def steps(op: Compute, body: tuple[Step, ...]) -> tuple[Step, ...]:
        return tuple(
            replace(step, ii=interval(op, step), body=steps(op, step.body))
            if isinstance(step, Count | Repeat)
            else step
            for step in body
        )

    def changed(op: Op) -> Op:
        if isinstance(op, Loop):
            return replace(op, body=tuple(map(changed, op.body)))
        return replace(op, body=steps(op, op.body)) if isinstance(op, Compute) else op

    phases = (
        replace(
            phase, stages=tuple(replace(stage, program=tuple(map(changed, stage.program))) for stage in phase.stages)
        )
        for phase in design.phases
    )
    return replace(design, phases=tuple(phases))
