"""The estimate of a plain product's design."""

from math import ceil, prod

from meshloom.cost.estimate import Estimate, GemmRow, Limit, OperandRow, StageRow, stage_row
from meshloom.cost.tensix.limits import idle_cores, slow_start
from meshloom.cost.tensix.model import Cost, product_cost
from meshloom.cost.tensix.problem import TensixProblem
from meshloom.design.design import Design
from meshloom.design.engines import buffer_bytes
from meshloom.design.tensix import TensixSchedule
from meshloom.design.tensix_config import program_config
from meshloom.ir.gemm import Gemm
from meshloom.ir.rounding import ceil_div
from meshloom.target.tensix import TILE, Tensix


def estimate_product(design: Design) -> Estimate:
    """An iteration is one K chunk of one block, on one core."""
    gemm, target, (phase,) = design.workload, design.target, design.phases
    schedule = phase.schedule
    assert isinstance(gemm, Gemm) and isinstance(target, Tensix) and isinstance(schedule, TensixSchedule)
    problem = TensixProblem.of(gemm, design.options.tier)
    costs = product_cost(problem, target, schedule)
    iterations = prod(problem.trip_counts(schedule))
    operands = _operands(problem, target, schedule)
    dram_bytes = problem.dram_bytes(schedule)
    compulsory = sum(problem.bytes(name) for name in problem.extents if name not in problem.sharded)
    assumed: tuple[str, ...] = ()
    cycles = ceil(costs.cycles)
    peak = target.peak_at(schedule.fidelity)
    feeding = max(costs.a, costs.b)
    computing = ceil(target.timing.launch_cycles + costs.busy)
    compute_bound = costs.compute >= feeding and costs.busy >= costs.cycles / 2
    if schedule.fidelity == "hifi4" and target.core.hifi4_fp32_fault and schedule.accumulator == "fp32":
        assumed += ("HiFi4 with an fp32 accumulator gives rare wrong floats on this chip; hifi3 does not",)
    limit, limited_by = _limit(problem, target, schedule, costs, design.options.par is not None)
    return Estimate(
        precision=problem.a,
        par=schedule.cores,
        par_capacity=target.cores,
        stages=_stages(problem, schedule, costs),
        token_cycles=((max(costs.compute, feeding),) * len(phase.channels),),
        fu_share=None,
        iterations=iterations,
        fill_cycles=ceil(target.timing.launch_cycles + costs.compute),
        compute_cycles=min(computing, cycles),
        operand_stall_cycles=max(0, cycles - computing - ceil(costs.draining)),
        dram_bytes=dram_bytes,
        dram_cycles=ceil(dram_bytes / target.dram_bytes_per_cycle),
        modeled_cycles=cycles,
        lower_bound_cycles=ceil(max(gemm.macs / peak, target.pin_cycles(compulsory))),
        bound="compute" if compute_bound else "dram",
        limit=limit,
        limited_by=limited_by,
        macs=gemm.macs,
        flops=2 * gemm.macs if problem.a.is_float else 0,
        peak_macs=peak,
        operands=operands,
        gemm=_gemm_row(gemm, problem, schedule, costs),
        assumed=assumed,
        details={
            "multicast": "none" if schedule.split == (1, 1) else "1-D" if min(schedule.split) == 1 else "2-D",
            "grid": "{}x{}".format(*schedule.team),
            "teams": schedule.teams,
            "subblock": "{}x{}".format(*schedule.subblock),
            "fidelity": schedule.fidelity,
            "partial_sums": schedule.carry,
            "ttnn_config": program_config(gemm, schedule),
            "a_noc": schedule.a_noc,
            "b_noc": 1 - schedule.a_noc,
            "c_noc": schedule.c_noc,
            "l1_bytes": buffer_bytes(phase),
        },
    )


def _operands(problem: TensixProblem, target: Tensix, schedule: TensixSchedule) -> tuple[OperandRow, ...]:
    rows, columns = schedule.split
    sharing = {"A": (columns, "row"), "B": (rows, "column"), "bias": (rows, "column")}
    found = []
    for name in problem.extents:
        if name == "C":
            continue
        (consumers, line), copies = sharing[name], problem.copies(schedule)[name]
        size = problem.bytes(name)
        saved = 0 if name in problem.sharded else size * copies * (consumers - 1) / target.dram_bytes_per_cycle
        senders = schedule.teams * rows * columns // consumers
        why = f"one core reads it and multicasts it to the {consumers - 1} others that make the same {line}s of C"
        found.append(
            OperandRow(
                name,
                "broadcast" if consumers > 1 else "partitioned",
                consumers,
                size,
                copies,
                size * copies,
                round(saved),
                round(size * copies / senders / target.noc.bytes_per_cycle) if consumers > 1 else 0,
                why if consumers > 1 else "no two cores need the same part of it",
            )
        )
    return tuple(found)


def _stages(problem: TensixProblem, schedule: TensixSchedule, costs: Cost) -> tuple[StageRow, ...]:
    writer, reader = (costs.a, costs.b) if schedule.a_noc == schedule.c_noc else (costs.b, costs.a)
    writer += costs.write / problem.trip_counts(schedule)[3]
    return (
        stage_row("reader", "movement", resource=ceil(reader), latency=ceil(reader)),
        stage_row("compute", "compute", resource=ceil(costs.compute), latency=ceil(costs.compute), pcus=1),
        stage_row("writer", "movement", resource=ceil(writer), latency=ceil(costs.write)),
    )


def _gemm_row(gemm: Gemm, problem: TensixProblem, schedule: TensixSchedule, costs: Cost) -> GemmRow:
    (height, width), chunks = schedule.block, problem.trip_counts(schedule)[3]
    return GemmRow(
        m=gemm.m,
        n=gemm.n,
        k=gemm.k,
        tile_m=min(height * TILE, gemm.m),
        tile_n=min(width * TILE, gemm.n),
        row_tiles=ceil_div(problem.m, height),
        col_tiles=ceil_div(problem.n, width),
        k_tile=min(schedule.chunk * TILE, gemm.k),
        k_chunks=chunks,
        kk=1,
        lanes=TILE,
        iters_per_tile=chunks,
        chunk_load_cycles=ceil(max(costs.a, costs.b)),
        chunk_compute_cycles=ceil(costs.compute),
        chunks_in_sequence=chunks,
        dataflow="output-stationary",
        accumulator=schedule.accumulator.name,
    )


def _limit(
    problem: TensixProblem, target: Tensix, schedule: TensixSchedule, costs: Cost, pinned: bool
) -> tuple[Limit, str]:
    """Names the largest share of the time."""
    starting = target.timing.launch_cycles + costs.fill
    streaming = costs.cycles - starting - costs.draining
    limit: Limit = "links"
    if starting >= max(streaming, costs.draining):
        limit, text = slow_start(starting, "chunk")
    elif costs.draining >= streaming:
        text = f"Writing C takes {costs.draining:,.0f} cycles."
    elif max(costs.a, costs.b) > costs.compute or streaming > 2 * costs.busy:
        name, noc = ("A", schedule.a_noc) if costs.a > costs.b else ("B", 1 - schedule.a_noc)
        text = f"{name} arrives on NOC {noc} more slowly than the cores can use it."
    else:
        busy = costs.busy / costs.cycles
        limit, text = "compute", f"The matrix units are busy {busy:.0%} of the time at {schedule.fidelity}."
    exact_reload = problem.loads_directly(schedule.accumulator) and (problem.relu or not problem.a.is_float)
    held = schedule.carry == "dst" and problem.k > schedule.chunk and max(costs.a, costs.b) > costs.compute
    if target.core.avoid_direct_unpack and exact_reload and held:
        text += " Sums stay in DST so that ttsim can run it; --set core.avoid_direct_unpack=false allows larger blocks."
    reason = "as --par asks" if pinned else "since the model finds more no faster"
    return limit, text + idle_cores(schedule.cores, target, reason)
