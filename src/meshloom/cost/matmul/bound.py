"""What no legal design for a product can beat."""

from math import ceil

from meshloom.cost.graph_bound import multiplying_stages
from meshloom.cost.matmul.problem import MatmulProblem
from meshloom.ir.layout import Layout


def best_macs(problem: MatmulProblem) -> int:
    """The most multiply-adds a cycle that a compute unit's stages and ports allow."""
    return problem.lanes * multiplying_stages(problem.target)


def lower_bound(problem: MatmulProblem) -> int:
    """The longer of multiplying on every compute unit, and of moving each element once."""
    target, gemm = problem.target, problem.gemm
    cycles: dict[tuple[str, str, bool], float] = {}
    for name, layout in problem.windows.items():
        if (tier := problem.tiers[name]) != "sram":
            size = _distinct(layout) * problem.precision(name).bytes
            key = tier, layout.tensor, name in problem.results
            cycles[key] = max(cycles.get(key, 0), size / target.bytes_per_cycle(tier, write=key[2]))
    moving = (sum(each for key, each in cycles.items() if key[0] == tier) for tier in target.drams)
    return ceil(max([gemm.macs / (target.pcus * best_macs(problem)), *moving]))


def _distinct(layout: Layout) -> int:
    """Elements that a layout is sure to touch: those of a set of its digits that cannot overlap."""
    digits = [digit for axis in layout.axes for digit in axis]
    steps = [(abs(digit.stride), digit.size) for digit in digits if digit.border < 0]
    for index, border in enumerate(layout.borders):
        if along := [digit for digit in digits if digit.border == index]:
            longest = max(along, key=lambda digit: digit.size)
            real = sum(0 <= border.start + at * longest.step < border.limit for at in range(longest.size))
            steps.append((abs(longest.stride), real))
    count, reach = 1, 0
    for stride, size in sorted(steps):
        if stride > reach:
            count, reach = count * size, reach + stride * (size - 1)
    return count
