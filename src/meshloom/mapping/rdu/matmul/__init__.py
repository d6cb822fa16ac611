"""Maps a product onto an RDU: ranks schedules with the model, then places and routes the best that will go."""

from meshloom.cost.matmul.problem import MatmulProblem
from meshloom.design.design import FORMAT, Design
from meshloom.errors import Refused, exhausted
from meshloom.ir.gemm import Gemm
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.matmul.route_fallback import best_routed
from meshloom.target.rdu import Rdu


def map_gemm(gemm: Gemm, target: Rdu, options: Options) -> Design:
    problem = MatmulProblem(gemm, target, options)
    _check(problem)
    phase = best_routed(problem)
    tensors = tuple(
        Tensor(name, gemm.precision(name), operand.shape, "output" if name == "C" else "input", problem.tiers[name])
        for name, operand in problem.storage.items()
    )
    return Design(FORMAT, gemm, target, options, tensors, (phase,))


def _live_values(gemm: Gemm, extras: list[str]) -> int:
    """The most values of the epilogue that a stage must hand to the next."""
    steps, made, most = gemm.epilogue, {"product", *extras}, 0
    for index, step in enumerate(steps):
        most = max(most, len(made & {arg for later in steps[index:] for arg in later.args}))
        made.add(step.name)
    return most


def _check(problem: MatmulProblem) -> None:
    """Refuses what no schedule could mend."""
    gemm, target, options = problem.gemm, problem.target, problem.options
    if options.lanes and options.lanes > problem.lanes:
        raise exhausted(f"--lanes {options.lanes}", f"{problem.widest} lanes", options.lanes, problem.lanes)
    if options.par and options.par > target.pcus:
        raise exhausted(f"--par {options.par}", "PCUs", options.par, target.pcus)
    for resource, needed, available in (
        ("PCU vector inputs", 2, target.pcu.vector_in),
        ("PCU registers", 3, target.pcu.registers),
    ):
        if needed > available:
            raise exhausted(f"a multiplier of {gemm.name}", resource, needed, available)
    for resource, needed, available in (
        ("PCU stages", sum(target.latency(step.op) for step in gemm.epilogue), target.pcu.stages),
        ("PCU vector inputs", 1 + len(problem.extras), target.pcu.vector_in),
        ("PCU registers", _live_values(gemm, problem.extras), target.pcu.registers),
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
