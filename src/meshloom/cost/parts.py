"""The time of a design whose parts run one after another."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from meshloom.cost.estimate import Estimate, Limit
from meshloom.cost.graph_bound import lower_bound
from meshloom.cost.preloads import courier_estimates
from meshloom.design.design import Design
from meshloom.design.overlap import elapsed
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_graph import product_graph
from meshloom.ir.graph import Graph


def in_sequence(design: Design, parts: Sequence[Estimate]) -> Estimate:
    """`parts` has an estimate for each of the design's. What does not add up is that of the longest call."""
    couriers = courier_estimates(design, parts)
    calls = [(call.name, couriers.get(at) or parts[design.order[at]]) for at, (call, _) in enumerate(design.calls)]
    each = [estimate for _, estimate in calls]
    longest = max(each, key=lambda estimate: estimate.modeled_cycles)
    source = design.first_graph
    assert source
    on_chip = [tensor.name for tensor in design.tensors if tensor.tier == "sram"]
    added = ("fill_cycles", "compute_cycles", "operand_stall_cycles", "dram_bytes", "dram_cycles", "macs", "flops")
    cycles = elapsed(design, [estimate.modeled_cycles for estimate in each])
    limits = Counter[Limit]({"reconfigure": sum(design.reconfigurations)})
    for estimate in each:
        limits[estimate.limit or estimate.bound] += estimate.modeled_cycles
    ((limit, spent),) = limits.most_common(1)
    if limit == "reconfigure":
        cause = f"Reconfiguring between its {len(each)} calls takes {100 * spent / cycles:.0f}% of the time."
    else:
        bound = (call for call in calls if (call[1].limit or call[1].bound) == limit)
        name, worst = max(bound, key=lambda call: call[1].modeled_cycles)
        share = f"In {name}, {100 * worst.modeled_cycles / cycles:.0f}% of the time. " if len(each) > 1 else ""
        cause = share + worst.limited_by
    whole = replace(
        longest,
        stages=tuple(stage for estimate in each for stage in estimate.stages),
        token_cycles=tuple(phase for estimate in each for phase in estimate.token_cycles),
        modeled_cycles=cycles,
        lower_bound_cycles=lower_bound(source, design.target, on_chip) if len(each) > 1 else longest.lower_bound_cycles,
        limit=limit,
        limited_by=cause,
        assumed=tuple(dict.fromkeys(assumption for estimate in each for assumption in estimate.assumed)),
        **{field: sum(getattr(estimate, field) for estimate in each) for field in added},
    )
    return whole if design.options.chips == 1 else _of_all_chips(whole, design)


def _of_all_chips(one: Estimate, design: Design) -> Estimate:
    """Work and traffic are the system's, and units one chip's. Each stage's chips run that stage's calls."""
    source, chips = design.workload, design.options.chips
    assert isinstance(source, Gemm | Graph)
    peak = chips * (one.peak_macs or design.target.peak_macs(one.precision))
    bound = lower_bound(product_graph(source) if isinstance(source, Gemm) else source, design.target, ()) // chips
    return replace(
        one,
        macs=source.macs,
        flops=2 * source.macs if one.flops else 0,
        peak_macs=peak,
        dram_bytes=one.dram_bytes * design.options.stage_chips,
        lower_bound_cycles=bound,
        details=one.details | {"chips": chips},
    )
