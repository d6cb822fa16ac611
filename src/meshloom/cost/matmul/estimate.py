"""The model's account of a placed product."""

from functools import cache
from math import ceil

import numpy as np
from msgspec.structs import replace

from meshloom.cost.estimate import (
    ONE_CONSUMER,
    Estimate,
    GemmRow,
    Limit,
    OperandRow,
    StageRow,
    stage_row,
    unshared_operand,
)
from meshloom.cost.matmul.bound import best_macs, lower_bound
from meshloom.cost.matmul.flows import together
from meshloom.cost.matmul.latency import routed
from meshloom.cost.matmul.lines import lines_of
from meshloom.cost.matmul.model import Model
from meshloom.cost.matmul.problem import Epilogue, MatmulProblem, Units
from meshloom.cost.regions import multiplier_stages
from meshloom.design.blocks import Move, Product
from meshloom.design.design import Design, Phase
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.preloading import preloaded_buffers
from meshloom.design.roles import LINES, STORE_PREFIX
from meshloom.design.wiring import Wiring, wiring_of
from meshloom.ir.formats import Array
from meshloom.ir.precision import AccPolicy
from meshloom.ir.workload import Dataflow
from meshloom.target.rdu import Rdu


def estimate(design: Design) -> Estimate:
    (phase,), target = design.phases, design.target
    s = phase.schedule
    assert isinstance(target, Rdu) and isinstance(s, GemmSchedule)
    problem, wiring = _problem(design, phase, target), wiring_of(phase, target.graph)
    gemm = problem.gemm
    model = Model(problem, s, routed(problem, phase, s, wiring))
    cycles, iterations, fill = ceil(model.cycles), int(model.computing), int(model.latency.spill)
    compute_cycles = fill + iterations - 1
    dram_cycles = ceil(model.dram_cycles)
    stages = _stages(model, phase)
    cells = stages[-2 - s.funnels].cells * model.units.multipliers + stages[-1].cells * model.units.stores
    preloaded = sum(each.rows * each.row_bytes for each in preloaded_buffers(design).values())
    limit, limited_by = _limit(model, phase, dram_cycles)
    return Estimate(
        precision=problem.widest,
        par=int(model.units.multipliers),
        par_capacity=_capacity(problem, s),
        stages=stages,
        token_cycles=(tuple(cycles / _tokens(model, channel.buffers[0]) for channel in phase.channels),),
        fu_share=float(cells / (model.units.pcus * target.pcu.stages)),
        iterations=iterations,
        fill_cycles=fill,
        compute_cycles=compute_cycles,
        operand_stall_cycles=max(0, ceil(model.cycles - model.tail) - iterations - target.timing.startup_cycles),
        dram_bytes=round(float(model.dram_bytes)),
        dram_cycles=dram_cycles,
        modeled_cycles=cycles,
        lower_bound_cycles=lower_bound(problem, preloaded),
        bound="dram" if dram_cycles > compute_cycles else "compute",
        limit=limit,
        limited_by=limited_by,
        macs=gemm.macs,
        flops=2 * gemm.macs * problem.accumulator.is_float,
        operands=tuple(_operand(model, name, phase, wiring) for name in "ABC"),
        gemm=_gemm_row(model),
        details={"preloaded_bytes": round(float(model.preloaded * model.flows["B"].dram_bytes))}
        if s.b_preloaded
        else {},
    )


def _problem(design: Design, phase: Phase, target: Rdu) -> MatmulProblem:
    """The product and its epilogue, as the phase has them. Every store is like the first."""
    ops = list(phase.ops)
    product = next(op for op in ops if isinstance(op, Product))
    store = next(op for op in ops if isinstance(op, Move) and op.writes[0].box.memory == "C")
    epilogue = Epilogue(tuple(write.box.memory for write in store.writes))
    if through := store.through:
        senders = {leaf: net.root.unit for net in phase.nets if net.network == "vector" for leaf in net.leaves}
        depths: dict[int, int] = {}
        for unit in through.units:
            depths[unit] = 1 + max(
                (depths.get(sender, 0) for pin, sender in senders.items() if pin.unit == unit), default=0
            )
        interval = target.longest_interval(cell.op for cell in through.cells)
        shape = len(through.cells), len(depths), max(depths.values())
        epilogue = Epilogue(epilogue.results, *shape, interval, through.width)
    windows = {name: layout for name, layout in phase.windows.items() if LINES not in name}
    problem = MatmulProblem(
        design.workload.name, windows, design.tensors, product.accumulator, epilogue, target, design.options
    )
    lined = isinstance(phase.schedule, GemmSchedule) and phase.schedule.lines
    return problem.with_lines() if lined else problem


def _capacity(problem: MatmulProblem, s: GemmSchedule) -> int:
    """The multipliers of the largest grid like this one for which the mesh has the compute and memory units."""
    target, most = problem.target, problem.target.pcus // s.groups
    rows, cols = _rectangles(most)
    units = Units(problem, replace(s, rows=rows, cols=cols))
    fits = (units.pcus <= target.pcus) & (units.pmus <= target.pmus)
    return int(np.max(units.multipliers, where=fits, initial=s.rows * s.cols * s.groups))


@cache
def _rectangles(most: int) -> Array:
    return np.array([(rows, cols) for rows in range(1, most + 1) for cols in range(1, most // rows + 1)]).T.copy()


def _tokens(model: Model, buffer: str) -> int:
    """How many blocks pass through a buffer."""
    if buffer.endswith(LINES):
        return int(model.tiling.tiles_m)
    if buffer.startswith(STORE_PREFIX):
        return 1
    feed = model.outer if (buffer[0] == "B") == model.s.outer_b else model.inner
    return int(model.tiling.tiles if buffer[0] == "C" else feed.blocks)


def _stages(model: Model, phase: Phase) -> tuple[StageRow, ...]:
    """An iteration is one vector through a stage. The buffers are banked so that none of them conflicts."""
    s, problem, latency = model.s, model.problem, model.latency
    cells = multiplier_stages((s.lanes_m, s.lanes_n, s.lanes_k), s.a_streams * s.b_streams, problem.lanes)
    cells += s.groups > 1 or s.spills
    if s.dataflow is Dataflow.WeightStationary:
        cells = s.lanes_k
    hosts = {stage.level: stage.host for stage in phase.stages}
    host, after = hosts[2 + s.funnels], problem.epilogue
    return (
        *[stage_row("fill", hosts.get(-1, ""), resource=1, memory=1, latency=latency.load)] * (-1 in hosts),
        stage_row("load", hosts[0], resource=1, memory=1, latency=latency.load),
        stage_row("multiply", "pcu", resource=1, recurrence=1, memory=1, latency=latency.spill, cells=cells, pcus=1),
        *(
            stage_row(f"funnel {level + 1}", "pmu", resource=1, memory=1, latency=latency.funnel // s.funnels)
            for level in range(s.funnels)
        ),
        stage_row(
            "store", host, resource=after.interval, memory=1, latency=latency.store, cells=after.cells, pcus=after.pcus
        ),
    )


def _operand(model: Model, name: str, phase: Phase, wiring: Wiring) -> OperandRow:
    s, flow = model.s, model.flows[name]
    copies, size = int(model.tiling.copies.get(name, 1)), round(float(flow.dram_bytes))
    if name == "C":
        why = "Each result belongs to one place in the grid, and is stored once."
        return unshared_operand(name, size, 1, why)
    consumers, line = (s.cols, "row") if name == "A" else (s.rows, "column")
    saved = round(sum(flow.shared.values()) * copies * (consumers - 1))
    streams = [hops or 0 for net, hops in zip(phase.nets, wiring.hops, strict=True) if net.name[0] == name]
    added = (max(streams) - 1) * (consumers > 1)
    why = ONE_CONSUMER
    if consumers > 1:
        why = (
            f"The {consumers} PCUs of a {line} share each fetch: that adds {added} cycles and saves {saved:,} of DRAM."
        )
    problem, layout = model.problem, model.problem.windows[name]
    if name == "A" and problem.lines:
        bands = int(model.units.streams["A"])
        why += f" Its windows are read from line buffers, in {bands} band{'s' * (bands > 1)} of rows."
        size, copies = (size, copies) if s.outer_b else (size * copies, 1)
    elif name == "A" and lines_of(layout, problem.tensors[layout.tensor]):
        why += " Each word is fetched for every window that has it, because line buffers were no faster or did not fit."
    if copies == 1:
        why += " It is fetched once." * (name != "A" or "every window" not in why)
    elif (name == "B") == s.outer_b:
        why += f" It is fetched {copies} times, because a whole K of it does not fit its PMUs."
    else:
        why += f" It is fetched again for each of the {copies} panels of the other operand that take turns on the chip."
    if name == "B" and s.b_preloaded:
        why += f" Earlier layers load the first {100 * float(model.preloaded):.0f}% of it."
    if consumers > 1:
        return OperandRow(name, "broadcast", consumers, size, copies, size * copies, saved, added, why)
    return unshared_operand(name, size * copies, copies, why)


def _gemm_row(model: Model) -> GemmRow:
    s, gemm, chunks = model.s, model.problem.gemm, int(model.tiling.chunks)
    tile_m, tile_n = s.a_streams * s.block_m, s.b_streams * s.block_n
    chunk_load = together(*((feed.flow, feed.block) for feed in (model.outer, model.inner)))
    return GemmRow(
        m=gemm.m,
        n=gemm.n,
        k=gemm.k,
        tile_m=tile_m,
        tile_n=tile_n,
        row_tiles=ceil(gemm.m / tile_m),
        col_tiles=ceil(gemm.n / tile_n),
        k_tile=s.chunk,
        k_chunks=ceil(gemm.k / s.chunk),
        kk=s.groups,
        lanes=min(s.lanes_m * s.lanes_n * s.lanes_k, model.problem.options.lanes or model.problem.lanes),
        iters_per_tile=int(model.tile),
        chunk_load_cycles=ceil(chunk_load),
        chunk_compute_cycles=int(model.last_step),
        chunks_in_sequence=chunks,
        dataflow=s.dataflow.value,
        accumulator=AccPolicy(model.problem.accumulator).name,
    )


def _limit(model: Model, phase: Phase, dram_cycles: int) -> tuple[Limit, str]:
    problem, s, target = model.problem, model.s, model.problem.target
    used, cycles = int(model.units.multipliers), float(model.cycles)
    each = s.a_streams * s.b_streams * s.lanes_m * s.lanes_n * s.lanes_k
    if max(model.computing, model.moving) < cycles / 2:
        return "latency", "Latency: the first load and the last store take most of so short a run."
    if model.moving > model.computing:
        if dram_cycles < 0.9 * model.moving:
            return "ports", "The streams to and from memory, each one vector a cycle."
        again = ", and an operand is fetched again" * any(copies > 1 for copies in model.tiling.copies.values())
        return "dram", f"DRAM bandwidth: {used} PCUs keep up with it{again}."
    rate = f"Compute: {used} of {target.pcus} PCUs at {each} multiply-adds a cycle each"
    if problem.options.par:
        return "compute", f"{rate}, as --par asks."
    if phase.narrowed:
        return "links", f"{rate}, because {phase.narrowed}."
    if used < 0.9 * target.pcus:
        return "compute", f"{rate}; with this shape, the PMUs and the DRAM, a larger grid is no faster."
    ports = each == best_macs(problem) < problem.lanes * target.pcu.stages
    return "compute", f"{rate}{', which is all that their vector inputs can feed' * ports}."
