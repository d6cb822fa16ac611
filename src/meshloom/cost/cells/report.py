"""The model's account of a placed function."""

from collections import defaultdict
from math import ceil

from meshloom.cost.cells.phase import DatapathCost, PhaseModel
from meshloom.cost.estimate import ONE_CONSUMER, Estimate, Limit, OperandRow, StageRow, stage_row, unshared_operand
from meshloom.design.cells import Cell, Count, Fold, LoopFacts, Repeat, Require, loops_in, walk
from meshloom.design.design import Design
from meshloom.design.wiring import Wiring
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import tree_levels
from meshloom.target.rdu import Rdu


def estimate(design: Design) -> Estimate:
    """The phase that takes longest gives `par` and `limited_by`."""
    target, tensors = design.target, design.tensors_by_name
    assert isinstance(target, Rdu)
    models = [PhaseModel(phase, target, tensors, Wiring(phase, target.graph)) for phase in design.phases]
    main = max(models, key=lambda model: model.cycles)
    paths = [path for model in models for path in model.paths]
    slowest = [model.slowest for model in models]
    between = sum(design.by_phases.reconfigurations)
    cycles = ceil(sum(model.cycles for model in models) + between - 1e-6)
    stages = tuple(row for model in models for row in _stages(model))
    ii, trips = max(stage.ii for stage in stages), sum(map(_trips, slowest))
    busy, fill = round(sum(path.work.busy for path in slowest)), 1 + sum(path.op.latency - 1 for path in slowest)
    # Where loops differ in their pace, an iteration is `ii` cycles of them, and what is left over joins the fill.
    gaps, left = divmod(busy - 1, ii)
    iterations, fill = (gaps + 1, fill + left) if trips or not main.schedule.loops else (0, fill)
    computing = fill + gaps * ii if iterations else 0
    dram_cycles = ceil(sum(model.dram_cycles for model in models))
    flops = round(sum(path.work.flops for path in paths))
    guessed = any(loop.counted == "guess" for model in models for loop in model.schedule.loops)
    pcus = sum(unit.kind == "pcu" for phase in design.phases for unit in phase.units)
    limit, limited_by = _limit(main, design)
    if 2 * between > cycles:
        limit, limited_by = "reconfigure", f"Reconfiguring between its {len(models)} phases takes most of the time."
    return Estimate(
        precision=Precision.Fp32 if flops else Precision(f"int{main.slowest.op.width}"),
        par=main.schedule.par,
        par_capacity=_capacity(main),
        stages=stages,
        token_cycles=tuple(model.token_cycles for model in models),
        fu_share=sum(_used_stages(path, target) for path in paths) / (pcus * target.pcu.stages) if pcus else None,
        iterations=iterations,
        fill_cycles=fill,
        compute_cycles=computing,
        operand_stall_cycles=round(sum(model.stalled for model in models)),
        dram_bytes=sum(model.dram_bytes for model in models),
        dram_cycles=dram_cycles,
        modeled_cycles=cycles,
        lower_bound_cycles=_lower_bound(models, target),
        bound="dram" if dram_cycles > computing else "compute",
        limit=limit,
        limited_by=limited_by,
        macs=round(sum(path.work.macs for path in paths)),
        flops=flops,
        operands=_operands(models) or None,
        assumed=tuple(sentence for model in models for sentence in _assumed(model)),
        details={
            "lanes": main.schedule.lanes,
            "tile": "x".join(map(str, main.schedule.tile)) or None,
            "width": main.slowest.op.width,
            "trips": trips,
            **({"trip_counts": "guessed"} if guessed else {}),
        },
    )


def _trips(path: DatapathCost) -> int:
    """The trips of the innermost loops."""
    innermost = [
        loop for loop in loops_in(path.op.body) if not any(isinstance(step, Count | Repeat) for step in loop.body)
    ]
    return sum(path.work.trips[loop.loop] for loop in innermost)


def _heaviest(model: PhaseModel) -> tuple[Count | Repeat, LoopFacts] | None:
    """The loop whose II costs the most cycles."""
    path = model.slowest
    pairs = zip(loops_in(path.op.body), model.schedule.loops, strict=True)
    return max(pairs, key=lambda pair: (path.work.cycles[pair[0].loop], pair[0].loop), default=None)


def _used_stages(path: DatapathCost, target: Rdu) -> int:
    used = 0
    for step in walk(path.op.body):
        if isinstance(step, Cell | Fold):
            levels = tree_levels(step.lanes) if isinstance(step, Fold) else 1
            used += levels * (target.latency(step.op) if step.op in OPS else 1)
        used += isinstance(step, Require)
    return used


def _capacity(model: PhaseModel) -> int:
    """How many instances the mesh's units could hold."""
    units, graph = model.phase.units, model.target.graph
    own = [units[unit].kind for unit in model.phase.stages[model.slowest.stage].units]
    own += ["ag"] * (sum(stream.blocks > 1 for stream in model.streams) // model.schedule.par)
    return max(model.schedule.par, min((graph.count(kind) // own.count(kind) for kind in own), default=1))


def _stages(model: PhaseModel) -> list[StageRow]:
    """A row for each level. Its `iterations` are trips."""
    rows: dict[int, StageRow] = {}
    for stream in sorted(model.streams, key=lambda stream: stream.latency):
        name = "store" if stream.writes else "load"
        rows[model.phase.stages[stream.stage].level] = stage_row(
            name, model.phase.stages[stream.stage].host, resource=1, memory=1, latency=stream.latency
        )
    for path in (model.slowest, *model.joins):
        stage, heaviest = model.phase.stages[path.stage], _heaviest(model) if path is model.slowest else None
        resource, recurrence, memory = (
            (heaviest[1].resource_ii, heaviest[1].recurrence_ii, heaviest[1].memory_ii) if heaviest else (1, 0, 0)
        )
        rows[stage.level] = stage_row(
            stage.name.rstrip("0123456789"),
            "pcu",
            resource=resource,
            recurrence=recurrence,
            memory=memory,
            latency=path.op.latency,
            cells=sum(not isinstance(step, Count | Repeat) for step in walk(path.op.body)),
            pcus=sum(model.phase.units[unit].kind == "pcu" for unit in stage.units),
        )
    return [rows[level] for level in sorted(rows)]


def _lower_bound(models: list[PhaseModel], target: Rdu) -> int:
    """Each element that must cross the DRAM's pins does so once, at their full rate, and the last one has
    its latency still to come. Or else the loops take longer."""
    elements: dict[tuple[str, bool], int] = defaultdict(int)
    for model in models:
        for writes, side in enumerate((model.schedule.must_read, model.schedule.must_write)):
            for array, count in side.items():
                elements[array, bool(writes)] = max(count, elements[array, bool(writes)])
    cycles: dict[str, float] = defaultdict(float)
    for (array, _), count in elements.items():
        tensor = models[0].tensors[array]
        if count:
            cycles[tensor.tier] += count * tensor.precision.bytes * target.clock_ghz / target.drams[tensor.tier].gbps
    latencies = {tier: min(dram.read_latency, dram.write_latency) for tier, dram in target.drams.items()}
    moving = (int(each) + latencies[tier] for tier, each in cycles.items())
    return target.timing.startup_cycles + max([1, *moving, *(model.schedule.must_take for model in models)])


def _operands(models: list[PhaseModel]) -> tuple[OperandRow, ...]:
    rows = (_operand(models, name, tensor.size) for name, tensor in models[0].tensors.items())
    return tuple(row for row in rows if row.bytes_moved)


def _operand(models: list[PhaseModel], name: str, elements: int) -> OperandRow:
    loads = [
        (each, model.consumers(each))
        for model in models
        for each in model.streams
        if each.array == name and not each.writes
    ]
    direct = sum(path.work.bytes.get((name, False), 0.0) for model in models for path in model.paths)
    moved = round(direct) + sum(stream.bytes for stream, _ in loads)
    copies = max(1, round(sum(stream.words for stream, _ in loads) / max(elements, 1)))
    consumers = max((count for _, count in loads), default=1)
    if consumers > 1:
        saved = round(sum(stream.dram * (count - 1) for stream, count in loads))
        why = f"All {consumers} instances read the same words, so one fetch fills all their buffers."
        return OperandRow(name, "broadcast", consumers, moved // copies, copies, moved, saved, 0, why)
    why = ONE_CONSUMER
    if direct:
        why = "It has no buffer: each load goes to DRAM through an address generator of its own."
    return unshared_operand(name, moved, copies, why)


def _assumed(model: PhaseModel) -> list[str]:
    sentences = []
    for loop, facts in zip(loops_in(model.slowest.op.body), model.schedule.loops, strict=True):
        if facts.counted != "bounds":
            source = "as it does with these arguments" if facts.counted == "run" else "which is a guess"
            sentences.append(
                f"the loop on line {loop.span.line} iterates {facts.iterations:,} times in all, {source}, and evenly"
            )
    if any(path.work.bytes for path in model.instances):
        sentences.append("a store to DRAM that data guard is enabled, and an address from data costs a burst")
    return sentences


def _limit(model: PhaseModel, design: Design) -> tuple[Limit, str]:
    heaviest, schedule, options, busy = _heaviest(model), model.schedule, design.options, model.slowest.work.busy
    place = f"the loop on line {heaviest[0].span.line}" if heaviest and heaviest[0].span.line else "its loop"
    if model.dram_cycles >= max(0.9 * model.busiest, model.cycles / 2):
        return "dram", f"DRAM bandwidth: the cells of {place} keep up with it."
    if model.busiest > 1.05 * busy and model.busiest >= model.cycles / 2:
        return "ports", f"The streams between memory and {place}, each one vector a cycle."
    if heaviest is None:
        return "latency", "Latency: there is no loop, and the run is one pass through the cells."
    loop, facts = heaviest
    every = f"every {loop.ii} cycles" if loop.ii > 1 else "a cycle"
    if options.as_written and not design.tensors:
        cause = f", as {facts.carried} goes round its unit" if facts.carried else ""
        text = f"--as-written: {place} runs as it is written, one iteration {every}{cause}."
        return "recurrence" if facts.carried else "compute", text
    alone = schedule.par == 1 and (schedule.lanes == 1 or busy >= model.cycles / 2)
    if facts.carried and alone and not (isinstance(loop, Count) and loop.lanes > 1):
        return "recurrence", f"As it is mapped, {facts.carried} holds {place} to one iteration {every}."
    if busy < model.cycles / 2:
        return "latency", f"Latency: filling and draining the pipeline of {place} take most of so short a run."
    pace = f"{schedule.par} x {schedule.lanes} iterations {every} in {place}"
    limit: Limit = "compute"
    if loop.ii > 1:
        causes: dict[int, tuple[Limit, str]] = {
            facts.resource_ii: ("ports", "its ports"),
            facts.memory_ii: ("ports", "the banks"),
            facts.recurrence_ii: ("recurrence", facts.carried),
        }
        limit, cause = causes.get(loop.ii, ("recurrence", ""))
        pace += f", set by {cause or 'its accumulators'}"
    if options.par:
        return limit, f"Compute: {pace}, as --par asks."
    if schedule.serial:
        return "recurrence", f"Compute: {pace}; {schedule.serial} keeps it to one instance."
    if model.phase.narrowed:
        return "links", f"Compute: {pace}, because {model.phase.narrowed}."
    return limit, f"Compute: {pace}."
