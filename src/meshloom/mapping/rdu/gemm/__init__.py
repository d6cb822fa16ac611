"""Maps a product onto an RDU: ranks schedules with the model, then places and routes the best that will go."""

from msgspec.structs import replace

from meshloom.design.design import FORMAT, Design
from meshloom.errors import Refused, exhausted
from meshloom.ir.gemm import Gemm, Tensor
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.gemm.build import GemmBuilder
from meshloom.mapping.rdu.gemm.search import Search
from meshloom.mapping.rdu.layout import lay_out
from meshloom.pnr import Unroutable, grid_start
from meshloom.target.rdu import Rdu
from meshloom.timing.gemm.problem import Problem

MAX_MACS = 2**54
"""The search counts cycles in 64-bit integers."""

NARROWER = 0.93
"""After a grid fails to route, the next has at most this share of its operand streams; less after a wide miss."""


def map_gemm(gemm: Gemm, target: Rdu, options: Options) -> Design:
    problem = Problem(gemm, target, options)
    _check(problem)
    search = Search(problem)
    best, narrowed = search.best(), ""
    while True:
        builder = GemmBuilder(problem, best.schedule)
        try:
            phase = builder.build()
            start = grid_start(phase.units, phase.nets, target.graph, builder.grid, options.reserved)
            phase = lay_out(phase, target, options, start)
            break
        except Unroutable as failure:
            s = best.schedule
            narrowed = f"a grid of {s.rows * s.cols * s.groups} PCUs did not route ({'; '.join(failure.missing)})"
            try:
                best = search.best(best.streams_in * NARROWER ** (1 + min(2, failure.overuse // 50)))
            except Refused:
                raise failure from None
    tensors = tuple(
        Tensor(name, gemm.precision(name), operand.shape, "output" if name == "C" else "input", problem.tiers[name])
        for name, operand in problem.storage.items()
    )
    return Design(FORMAT, gemm, target, options, tensors, (replace(phase, narrowed=narrowed),))


def _check(problem: Problem) -> None:
    """Refuses what no schedule could mend."""
    gemm, target, options = problem.gemm, problem.target, problem.options
    if gemm.macs > MAX_MACS:
        raise exhausted(gemm.name, "multiply-adds that the model can count", gemm.macs, MAX_MACS)
    if options.lanes and options.lanes > problem.lanes:
        raise exhausted(f"--lanes {options.lanes}", f"{problem.widest} lanes", options.lanes, problem.lanes)
    if options.par and options.par > target.pcus:
        raise exhausted(f"--par {options.par}", "PCUs", options.par, target.pcus)
    for resource, needed, available in (
        ("PCU stages", sum(target.latency(step.op) for step in gemm.epilogue), target.pcu.stages),
        ("PCU vector inputs", 1 + len(problem.extras), target.pcu.vector_in),
    ):
        if needed > available:
            raise exhausted(f"the element-wise work after {gemm.name}", resource, needed, available)
    if on_chip := [name for name in problem.extras if problem.tiers[name] == "sram"]:
        raise Refused(
            f"{on_chip[0]} streams in through an address generator, so it cannot start in SRAM", ["MemTier(Sram)"]
        )
    for tier, dram in target.drams.items():
        size = sum(problem.stored_bytes(name) for name in problem.storage if problem.tiers[name] == tier)
        if dram.gib and size > dram.gib * 2**30:
            raise exhausted(gemm.name, f"{tier.upper()} bytes", size, int(dram.gib * 2**30))
