"""Reads a row off a placed design, the model's estimate of it, and the checker's verdict."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, Literal

from msgspec.structs import replace

from meshloom.cost.activity import activity
from meshloom.cost.energy import EnergyParts, energy
from meshloom.cost.estimate import Estimate
from meshloom.cost.links import credit_depth, net_latency
from meshloom.design.certificate import Certificate
from meshloom.design.design import Design, Phase
from meshloom.design.wiring import Wiring, wiring_of
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.precision import Precision
from meshloom.ir.record import by_identity
from meshloom.ir.workload import Workload
from meshloom.report.row import BufferRow, ChannelRow, ControlRow, WorkloadRow
from meshloom.target.families import AnyTarget
from meshloom.target.inventory import areas_mm2


def kind_of(workload: Workload) -> Literal["counted_loop", "gemm", "kernel", "graph"]:
    if isinstance(workload, Function):
        return "kernel" if workload.arrays else "counted_loop"
    return "gemm" if isinstance(workload, Gemm) else "graph"


def describe(design: Design, estimate: Estimate, certificate: Certificate) -> WorkloadRow:
    target = design.target
    ii = max((stage.ii for stage in estimate.stages), default=1)
    critical = next((index for index, stage in enumerate(estimate.stages) if stage.ii == ii), None)
    cycles = max(estimate.modeled_cycles, 1)
    peak = estimate.peak_macs or target.peak_macs(estimate.precision)
    has_fp32 = estimate.flops and Precision.Fp32 in target.precisions
    work = estimate.macs or estimate.flops / 2
    placed: dict[str, Any] = _units(design) | _fabric(design, estimate.token_cycles) | estimate.fabric
    return WorkloadRow(
        name=design.workload.name,
        kind=kind_of(design.workload),
        target=target.name,
        par=estimate.par,
        par_capacity=estimate.par_capacity,
        stages=tuple(replace(stage, critical=index == critical) for index, stage in enumerate(estimate.stages)),
        pipeline_ii=ii,
        critical_stage=None if critical is None else estimate.stages[critical].name,
        fu_utilization_pct=_percent(estimate.fu_share, 1),
        iterations=estimate.iterations,
        fill_cycles=estimate.fill_cycles,
        compute_cycles=estimate.compute_cycles,
        operand_stall_cycles=estimate.operand_stall_cycles,
        dram_bytes=estimate.dram_bytes,
        dram_cycles=estimate.dram_cycles,
        modeled_cycles=estimate.modeled_cycles,
        bound=estimate.bound,
        throughput_iters_per_cycle=1 / ii,
        gflops=estimate.flops / cycles * target.sustained_ghz if estimate.flops else None,
        pct_of_peak_fp32=_percent(estimate.flops / 2 / cycles, target.peak_macs(Precision.Fp32)) if has_fp32 else None,
        operands=estimate.operands,
        certificate=certificate if certificate.rechecked else None,
        certificate_omitted=None if certificate.rechecked else certificate.complaint,
        gemm=estimate.gemm,
        macs=estimate.macs,
        time_us=target.microseconds(estimate.modeled_cycles),
        pct_of_peak=_percent(work / cycles, peak) if work else None,
        lower_bound_cycles=estimate.lower_bound_cycles,
        limit=estimate.limit,
        limited_by=estimate.limited_by,
        precision=estimate.precision.value,
        assumed=estimate.assumed,
        details=estimate.details,
        activity=(counted := activity(design, estimate.dram_bytes)),
        **energy_fields(
            target, energy(target, counted, estimate.modeled_cycles, design.chips), estimate.modeled_cycles
        ),
        **placed,
    )


def energy_fields(target: AnyTarget, parts: EnergyParts | None, cycles: float) -> dict[str, Any]:
    """Those that a row and a network's total have alike."""
    areas = areas_mm2(target)
    return {
        "energy_uj": parts and parts.total,
        "energy": parts,
        "power_w": parts.total * target.sustained_ghz * 1e3 / cycles if parts and cycles else None,
        "area_mm2": areas and sum(areas.values()),
        "area": areas,
    }


def link_loads(phase: Phase) -> Counter[tuple[str, int, int]]:
    """The nets on each network's directed links."""
    return Counter((net.network, *link) for net in phase.nets for link in net.directed_links)


def _percent(part: float | None, whole: float) -> float | None:
    return None if part is None or not whole else 100 * part / whole


def _units(design: Design) -> dict[str, Any]:
    """Of several phases, the one that uses the most counts."""
    target, fields = design.target, dict[str, Any]()

    def used(kind: str) -> int:
        return max((sum(unit.kind == kind for unit in phase.units) for phase in design.running_phases), default=0)

    for prefix, kind in (("pcu", target.compute_kind), ("pmu", target.memory_kind)):
        if total := target.graph.count(kind):
            fields |= {f"{prefix}_used": used(kind), f"{prefix}_total": total}
            fields[f"{prefix}_utilization_pct"] = _percent(used(kind), total)
    return fields | {"ag_stages": used("ag") if target.graph.count("ag") else None}


@by_identity(64)
def _fabric(design: Design, token_cycles: Sequence[tuple[float, ...]]) -> dict[str, Any]:
    graph, phases = design.target.graph, design.running_phases
    wirings = [wiring_of(phase, graph) for phase in phases]
    loads = [item for phase in phases for item in link_loads(phase).items()]
    data = [count for (network, *_), count in loads if network != "scalar"]
    scalar = [count for (network, *_), count in loads if network == "scalar"]
    control = [
        phase.nets[net]
        for phase in phases
        for each in phase.channels
        for net in (each.token, each.credit)
        if net is not None
    ]
    exclusive = "vector" in graph.capacity
    firsts = [0, *accumulate(len({stage.level for stage in phase.stages}) for phase in phases)]
    return {
        "router": max((phase.router for phase in phases), key=lambda router: router == "pnr-exact", default=None),
        "routed_statically": exclusive,
        "total_hops": sum(data) + sum(scalar),
        "max_hops": max((hops or 0 for wiring in wirings for hops in wiring.hops), default=0),
        "max_link_occupancy": max(data, default=0),
        "vector_links": graph.capacity.get("vector"),
        "control": ControlRow(
            len(control),
            sum(len(net.route.links) for net in control if net.route),
            max(scalar, default=0) if exclusive else None,
            graph.capacity.get("scalar"),
            exclusive,
        ),
        "buffers": tuple(row for phase, first in zip(phases, firsts, strict=False) for row in _buffers(phase, first)),
        "channels": tuple(
            row for each in zip(phases, firsts, wirings, token_cycles, strict=False) for row in _channels(*each)
        ),
    }


def _numbers(phase: Phase, first: int) -> list[int]:
    """The report's number for each stage of the design: those of one level share it."""
    levels = sorted({stage.level for stage in phase.stages})
    return [first + levels.index(stage.level) for stage in phase.stages]


def _buffers(phase: Phase, first: int) -> Iterator[BufferRow]:
    numbers = _numbers(phase, first)
    ends = {name: (each.writer, each.readers[-1]) for each in phase.channels for name in each.buffers}
    user = {unit: index for index, stage in enumerate(phase.stages) for unit in stage.units}
    for buffer in phase.buffers:
        writer, reader = ends.get(buffer.name) or (user.get(buffer.units[0], 0),) * 2
        yield BufferRow(buffer.name, numbers[writer], numbers[reader], buffer.depth, buffer.words, len(buffer.units))


def _channels(phase: Phase, first: int, wiring: Wiring, token_cycles: tuple[float, ...]) -> Iterator[ChannelRow]:
    """A mapper that gives a channel more credits than the wires call for does so because the round trip also takes
    in a load's latency, or the time that the reader holds a block."""
    numbers = _numbers(phase, first)
    for channel, cycles in zip(phase.channels, token_cycles, strict=True):
        writer, reader = numbers[channel.writer], max(numbers[each] for each in channel.readers)
        forward, backward = net_latency(wiring, channel.token), net_latency(wiring, channel.credit)
        n_buffer = max(1, reader - writer + 1)
        credits = channel.credits if channel.credits > n_buffer else credit_depth(wiring, channel, cycles)
        binding: Literal["credits", "n_buffer"] = "credits" if credits > n_buffer else "n_buffer"
        yield ChannelRow(
            channel.name,
            writer,
            reader,
            hops=forward,
            forward_latency=forward,
            backward_latency=backward,
            n_buffer_depth=n_buffer,
            credit_depth=credits,
            depth=max(1, channel.credits),
            binding=binding,
        )
