"""The report row: one workload on one target. docs/report.md describes each field."""

from typing import Any, Literal

import msgspec

from meshloom.cost.energy import EnergyParts
from meshloom.cost.estimate import GemmRow, Limit, OperandRow, StageRow
from meshloom.design.certificate import Certificate
from meshloom.report.what_if import WhatIf


class BufferRow(msgspec.Struct, frozen=True):
    name: str
    writer: int
    reader: int
    depth: int
    words: int
    pmus: int


class ChannelRow(msgspec.Struct, frozen=True):
    name: str
    writer: int
    reader: int
    hops: int
    forward_latency: int
    backward_latency: int
    n_buffer_depth: int
    credit_depth: int
    depth: int
    binding: Literal["credits", "n_buffer"]


class ControlRow(msgspec.Struct, frozen=True):
    nets: int
    hops: int
    max_scalar_occupancy: int | None
    scalar_link_budget: int | None
    routed_statically: bool


class AnchorRow(msgspec.Struct, frozen=True):
    """`note` says so where `params` are those of a shorter run than the one that was compiled."""

    params: list[int | float]
    vm: Any
    fabric: Any
    pipelined_at_ii: Any
    hazards_at_ii: int
    hazards_below_ii: int | None
    note: str | None = None


class StageCycles(msgspec.Struct, frozen=True):
    name: str
    busy: int
    stalled: int


class SimulationRow(msgspec.Struct, frozen=True):
    """`matches_reference` is None where there are no values to compare. `reason` says why they do not match, or warns
    of a match in which some elements lost their digits."""

    cycles: int
    matches_reference: bool | None
    max_error: float | None
    result: Any
    stages: tuple[StageCycles, ...]
    dram_bytes: int
    reason: str | None = None
    activity: dict[str, int] | None = None


class WorkloadRow(msgspec.Struct, frozen=True, kw_only=True):
    """A field that has no meaning for the family is None."""

    name: str
    kind: Literal["counted_loop", "gemm", "kernel", "graph"]
    target: str
    provenance: Literal["modeled", "simulated"] = "modeled"
    par: int | None = None
    par_capacity: int | None = None
    router: str | None = None
    routed_statically: bool | None = None
    stages: tuple[StageRow, ...] = ()
    pipeline_ii: int | None = None
    critical_stage: str | None = None
    buffers: tuple[BufferRow, ...] = ()
    channels: tuple[ChannelRow, ...] = ()
    control: ControlRow | None = None
    pcu_used: int | None = None
    pcu_total: int | None = None
    pcu_utilization_pct: float | None = None
    pmu_used: int | None = None
    pmu_total: int | None = None
    pmu_utilization_pct: float | None = None
    fu_utilization_pct: float | None = None
    ag_stages: int | None = None
    total_hops: int | None = None
    max_hops: int | None = None
    max_link_occupancy: int | None = None
    vector_links: int | None = None
    iterations: int | None = None
    fill_cycles: int | None = None
    compute_cycles: int | None = None
    operand_stall_cycles: int | None = None
    dram_bytes: int
    dram_cycles: int | None = None
    modeled_cycles: int
    bound: Literal["compute", "dram"]
    throughput_iters_per_cycle: float | None = None
    gflops: float | None = None
    pct_of_peak_fp32: float | None = None
    operands: tuple[OperandRow, ...] | None = None
    certificate: Certificate | None = None
    certificate_omitted: str | None = None
    vm_anchor: AnchorRow | None = None
    gemm: GemmRow | None = None
    macs: int
    time_us: float
    pct_of_peak: float | None = None
    lower_bound_cycles: int | None = None
    limit: Limit | None = None
    limited_by: str
    what_if: tuple[WhatIf, ...] | None = None
    simulation: SimulationRow | None = None
    precision: str | None = None
    energy_uj: float | None = None
    energy: EnergyParts | None = None
    power_w: float | None = None
    area_mm2: float | None = None
    area: dict[str, float] | None = None
    activity: dict[str, int] | None = None
    assumed: tuple[str, ...] = ()
    details: dict[str, int | float | str | bool | None] = {}
