"""What no legal design for a product can beat."""

from math import ceil

from meshloom.cost.graph_bound import distinct_elements, multiplying_stages
from meshloom.cost.matmul.problem import MatmulProblem


def best_macs(problem: MatmulProblem) -> int:
    """The most multiply-adds a cycle that a compute unit's stages and ports allow."""
    return problem.lanes * multiplying_stages(problem.target)


def lower_bound(problem: MatmulProblem, preloaded: float = 0) -> int:
    """The longer of multiplying on every compute unit, and of moving each element once, but for so many
    bytes of B that were `preloaded`."""
    target, gemm = problem.target, problem.gemm
    cycles: dict[tuple[str, str, bool], float] = {}
    for name, layout in problem.windows.items():
        if (tier := problem.tiers[name]) != "sram":
            size = distinct_elements(layout) * problem.precision(name).bytes
            size = max(0, size - preloaded) if name == "B" else size
            key = tier, layout.tensor, name in problem.results
            cycles[key] = max(cycles.get(key, 0), size / target.bytes_per_cycle(tier, write=key[2]))
    moving = (sum(each for key, each in cycles.items() if key[0] == tier) for tier in target.drams)
    return ceil(max([gemm.macs / (target.pcus * best_macs(problem)), *moving]))
