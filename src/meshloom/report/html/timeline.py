"""The stages of a design: when a simulation found each one busy, and what the model says of them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from meshloom.report.busy_intervals import recorded
from meshloom.report.html.axes import Scale, x_axis
from meshloom.report.html.parts import WIDTHS, Bar, Drawing, Figure, PageTable, Shape, TableCell, box, shape, shortened
from meshloom.report.row import SimulationRow, WorkloadRow
from meshloom.sim.timeline import StageTime

LEFT, RIGHT, LANE = 112, 44, 15
MAX_LANES, MAX_OF_A_LEVEL = 16, 4
SHADES = 4


def timeline(stages: Sequence[StageTime], cycles: int) -> Figure:
    worst = max(stages, key=_stalled)
    lanes, cycles = _chosen(stages, worst), max(cycles, 1)
    bottom, drawings = 18 + LANE * len(lanes), []
    for screens, width in WIDTHS.items():
        x = Scale(0, cycles, LEFT, width - RIGHT)
        shapes = [*x_axis(x, 14, bottom, "cycles"), shape("text", "end", "busy", x=width, y=10)]
        for index, stage in enumerate(lanes):
            shapes += _lane(stage, x, 17 + LANE * index, stage is worst)
        drawings.append(Drawing(width, bottom + 38, shapes, screens))
    legend, notes = [("busy4", "busy"), ("busy2", "partly busy"), ("stalled", "stalled")], []
    if worst.stall:
        legend.append(("worst", "the longest wait of the stage that stalls most"))
    if len(lanes) < len(stages):
        drawn = "the one that stalls most, and the busiest of each kind"
        notes.append(f"{len(lanes)} of {len(stages):,} stages are drawn: {drawn}; trace.json has all.")
    if kept := [len(stage.spans) for stage in lanes if recorded(stage)[1]]:
        legend.append(("unknown", "intervals not kept"))
        notes.append(f"A stage keeps its first {max(kept):,} busy intervals; its busy share counts the whole run.")
    busiest = max(stages, key=lambda stage: stage.busy)
    sentence = f"The busiest stage, {busiest.name}, works for {busiest.busy / cycles:.0%} of the run."
    if _stalled(worst) >= 1:
        sentence += (
            f" The one that stalls most, {worst.name}, does so for {_stalled(worst) / cycles:.0%}{_cause(worst)}."
        )
    return Figure("timeline", "Timeline", "simulated", sentence, drawings, legend=legend, note=" ".join(notes))


def _stalled(stage: StageTime) -> float:
    return max(0, stage.end - stage.start - stage.busy)


def _cause(stage: StageTime) -> str:
    if not (stall := stage.stall):
        return ""
    when = f"longest from cycle {stall.start:,.0f} to {stall.end:,.0f}"
    return f": it waits {stall.cycles:,.0f} cycles for {stall.what}, {when}"


def _chosen(stages: Sequence[StageTime], worst: StageTime) -> list[StageTime]:
    """The levels of the pipeline take turns to give their busiest stage that is left, and the `worst` joins them."""
    levels = defaultdict[tuple[int, int], list[int]](list)
    for index in sorted(range(len(stages)), key=lambda index: -stages[index].busy):
        levels[stages[index].phase, stages[index].level].append(index)
    ranked = sorted((rank, order, at) for order, level in enumerate(levels.values()) for rank, at in enumerate(level))
    kept = sorted(index for rank, _, index in ranked[:MAX_LANES] if rank < MAX_OF_A_LEVEL or len(stages) <= MAX_LANES)
    if stages.index(worst) not in kept:
        kept.append(stages.index(worst))
    return sorted((stages[index] for index in kept), key=lambda stage: (stage.phase, stage.level))


def _lane(stage: StageTime, x: Scale, y: float, is_worst: bool) -> Iterator[Shape]:
    spans, rest = recorded(stage)
    height = LANE - 3
    tip = f"{stage.name}: busy for {stage.busy:,.0f} cycles, stalled for {_stalled(stage):,.0f}{_cause(stage)}"
    yield shape(
        "text", "end alarm" if is_worst and stage.stall else "end ink", shortened(stage.name, 17), x=LEFT - 6, y=y + 10
    )
    yield shape("text", "end", f"{stage.busy / x.high:.0%}", x=x.end + RIGHT, y=y + 10)
    known = rest.start if rest else stage.end
    yield shape("path", "stalled", tip=tip, d=box(x(stage.start), y, x(known) - x(stage.start), height))
    boxes, column = defaultdict[int, list[str]](list), LEFT
    for shade, run in groupby(_shades(spans, x.high, int(x.end - x.start))):
        width = len(list(run))
        boxes[shade].append(box(column, y, width, height))
        column += width
    yield from (shape("path", f"busy{shade}", d="".join(each)) for shade, each in boxes.items() if shade)
    if is_worst and (stall := stage.stall):
        yield shape("path", "worst", d=box(x(stall.start), y, max(1.5, x(stall.end) - x(stall.start)), height))
    if rest:
        tip = f"{stage.name}: busy for {rest.share:.0%} of this time"
        yield shape("path", "unknown", tip=tip, d=box(x(rest.start), y, x(rest.end) - x(rest.start), height))


def _shades(spans: Sequence[tuple[float, float]], cycles: float, columns: int) -> list[int]:
    """How busy each column is, from 0 to SHADES. Any work at all shows."""
    if not spans:
        return []
    times = np.array(spans)
    worked = np.cumsum(times[:, 1] - times[:, 0])
    so_far = np.stack([np.concatenate([[0], worked[:-1]]), worked], axis=1)
    shares = np.diff(np.interp(np.linspace(0, cycles, columns + 1), times.ravel(), so_far.ravel())) * columns / cycles
    return list(map(int, np.where(shares > 1e-6, np.maximum(1, np.rint(SHADES * shares)), 0)))


def busy_and_stalled(run: SimulationRow) -> Figure:
    """For a chip that runs in lockstep, whose stages have totals and no intervals."""
    stages, cycles = sorted(run.stages, key=lambda stage: -stage.busy - stage.stalled), max(run.cycles, 1)
    lines: list[list[TableCell]] = [
        [each.name, Bar((each.busy + each.stalled) / cycles, "compute"), f"{each.busy:,}", f"{each.stalled:,}"]
        for each in stages
    ]
    stalled = sum(stage.stalled for stage in stages) / cycles
    sentence = f"The {stages[0].name} is busy for {stages[0].busy / cycles:.0%} of the run; stalls take {stalled:.0%}."
    table = PageTable(["stage", "", "busy cycles", "stalled"], lines)
    return Figure("timeline", "Busy and stalled", "simulated", sentence, table=table)


def initiation_intervals(row: WorkloadRow) -> Figure:
    critical = max(row.stages, key=lambda stage: stage.ii)
    causes = {"its units": critical.resource_ii, "a recurrence": critical.recurrence_ii, "memory": critical.memory_ii}
    cause = max(causes, key=causes.__getitem__)
    sentence = f"The slowest stage, {critical.name}, starts an iteration every {critical.ii:,} cycles, held by {cause}."
    lines: list[list[TableCell]] = [
        [
            stage.name,
            Bar(stage.ii / critical.ii, "compute" if stage is critical else "other"),
            *(f"{each:,}" for each in (stage.ii, stage.resource_ii, stage.recurrence_ii, stage.memory_ii)),
        ]
        for stage in row.stages
    ]
    table = PageTable(["stage", "", "II", "units", "recurrence", "memory"], lines)
    return Figure("stages", "Initiation intervals", "modelled", sentence, table=table)


def modelled_cycles(row: WorkloadRow) -> Figure:
    """For a design that was not simulated. Compute and DRAM overlap, so the bars do not add up."""
    parts = [
        ("the whole run", row.modeled_cycles, "other"),
        ("computing", row.compute_cycles, "compute"),
        ("DRAM traffic", row.dram_cycles, "dram"),
        ("waiting for operands", row.operand_stall_cycles, "dram"),
        ("lower bound", row.lower_bound_cycles, "other"),
    ]
    longest, whole = max(1, *(cycles or 0 for _, cycles, _ in parts)), max(1, row.modeled_cycles)
    lines: list[list[TableCell]] = [
        [name, Bar(cycles / longest, style), f"{cycles:,}"] for name, cycles, style in parts if cycles
    ]
    sentence = f"It computes for {(row.compute_cycles or 0) / whole:.0%} of the run"
    sentence += f", and DRAM is busy for {row.dram_cycles / whole:.0%}." if row.dram_cycles else "."
    if row.lower_bound_cycles:
        sentence += f" It takes {whole / row.lower_bound_cycles:,.2f} times the bound that no legal design beats."
    note = "" if row.kind == "graph" else "A simulation shows here when each stage is busy or stalled."
    return Figure("cycles", "Cycles", "modelled", sentence, table=PageTable(["", "", "cycles"], lines), note=note)
