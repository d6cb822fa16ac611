"""The time of a design whose parts run one after another."""

from collections.abc import Sequence

from msgspec.structs import replace

from meshloom.cost.estimate import Estimate
from meshloom.cost.graph_bound import lower_bound
from meshloom.design.design import Design
from meshloom.ir.graph import Graph


def in_sequence(design: Design, parts: Sequence[Estimate]) -> Estimate:
    """`parts` has an estimate for each of the design's. What does not add up is that of the longest call."""
    calls = [(call.name, parts[number]) for (call, _), number in zip(design.calls, design.order, strict=True)]
    each = [estimate for _, estimate in calls]
    name, longest = max(calls, key=lambda call: call[1].modeled_cycles)
    programs = (design.workload, *(step.result for step in design.rewrites))
    source = next(program for program in programs if isinstance(program, Graph))
    on_chip = [tensor.name for tensor in design.tensors if tensor.tier == "sram"]
    added = ("fill_cycles", "compute_cycles", "operand_stall_cycles", "dram_bytes", "dram_cycles", "macs", "flops")
    cycles = sum(estimate.modeled_cycles for estimate in each) + sum(design.reconfigurations)
    share = f"In {name}, {100 * longest.modeled_cycles / cycles:.0f}% of the time. " * (len(each) > 1)
    return replace(
        longest,
        stages=tuple(stage for estimate in each for stage in estimate.stages),
        token_cycles=tuple(phase for estimate in each for phase in estimate.token_cycles),
        modeled_cycles=cycles,
        lower_bound_cycles=lower_bound(source, design.target, on_chip) if len(each) > 1 else longest.lower_bound_cycles,
        limited_by=share + longest.limited_by,
        assumed=tuple(dict.fromkeys(assumption for estimate in each for assumption in estimate.assumed)),
        **{field: sum(getattr(estimate, field) for estimate in each) for field in added},
    )
