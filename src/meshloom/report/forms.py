"""`--show`: one form of a compiled program, with the transformations that were applied and declined."""

from collections.abc import Iterator
from typing import Literal

from meshloom.design.design import Design, Phase
from meshloom.design.program import Loop, Op, Signal, Wait, When
from meshloom.errors import BadInput, printable, suggest
from meshloom.report.listing import indented, listing

ShownForm = Literal["graph", "loops", "design"]


def shown(design: Design, form: ShownForm) -> str:
    forms = {"graph": _graph, "loops": _loops, "design": _design}
    if form not in forms:
        raise BadInput(f"unknown form '{form}'; {suggest(form, forms)}", field="show")
    lines = forms[form](design)
    return "\n".join(map(printable, (*lines, *dict.fromkeys(_log(design)))))


def _log(design: Design) -> Iterator[str]:
    for step in design.rewrites:
        yield from [f"applied {step.kind}: {note}" for note in step.notes] or [f"applied {step.kind}"]
    yield from (f"declined {reason}" for reason in design.declined)
    for part in design.parts:
        yield from _log(part)


def _graph(design: Design) -> Iterator[str]:
    """The operations before any are fused, or the source if none were raised from it."""
    return listing(design.first_graph or design.workload)


def _loops(design: Design) -> Iterator[str]:
    """What each mapper was left with, after every transformation."""
    return _each_part(design, "loops") if design.parts else listing(design.program)


def _design(design: Design) -> Iterator[str]:
    yield from _each_part(design, "design")
    for phase in design.phases:
        yield f"phase {phase.name}: {len(phase.units)} units, {len(phase.nets)} nets"
        yield from indented(_phase(phase))


def _each_part(design: Design, form: ShownForm) -> Iterator[str]:
    calls = design.calls
    for part in design.parts:
        yield f"part for {', '.join(call.name for call, each in calls if each is part)}"
        yield from indented(_loops(part) if form == "loops" else _design(part))


def _phase(phase: Phase) -> Iterator[str]:
    for region in phase.regions:
        schedule = region.schedule
        fields = ((name, getattr(schedule, name)) for name in schedule.__struct_fields__)
        choices = ", ".join(f"{name}={value}" for name, value in fields if isinstance(value, int | str) and value != "")
        yield f"region {type(schedule).__name__}({choices})"
    for buffer in phase.buffers:
        units = ", ".join(phase.units[unit].name for unit in buffer.units)
        yield f"buffer {buffer.name}: {buffer.depth} x {buffer.precision}{list(buffer.shape)} in {units}"
    for stage in phase.stages:
        yield f"stage {stage.name} on {len(stage.units)} units"
        yield from indented(_program(stage.program, phase))


def _program(program: tuple[Op, ...], phase: Phase) -> Iterator[str]:
    for op in program:
        if isinstance(op, Loop):
            yield f"for {op.counter} in range({op.count})" + (", unless the mask hides all of it" if op.guards else "")
        elif isinstance(op, When):
            yield f"if {op.range.start} <= {op.range.counter} < {op.range.stop}"
        elif isinstance(op, Wait | Signal):
            yield f"{type(op).__name__.lower()} {op.side} of {phase.channels[op.channel].name}"
        else:
            ends = ({access.box.memory: None for access in getattr(op, side, ())} for side in ("reads", "writes"))
            yield f"{type(op).__name__.lower()} {' -> '.join(', '.join(names) for names in ends if names)}".strip()
        if isinstance(op, Loop | When):
            yield from indented(_program(op.body, phase))
