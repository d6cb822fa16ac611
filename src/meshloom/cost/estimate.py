"""What the model says about a design. The names are those of the report row."""

from typing import Literal

import msgspec

from meshloom.ir.precision import Precision

Limit = Literal["compute", "dram", "links", "ports", "sram", "recurrence", "latency", "launch", "reconfigure"]


class StageRow(msgspec.Struct, frozen=True):
    name: str
    host: str
    resource_ii: int
    recurrence_ii: int
    memory_ii: int
    ii: int
    latency: int
    cells: int
    pcus: int
    critical: bool


def stage_row(
    name: str,
    host: str,
    *,
    resource: int,
    recurrence: int = 0,
    memory: int = 0,
    latency: int,
    cells: int = 0,
    pcus: int = 0,
) -> StageRow:
    """A stage whose II is the largest of its three bounds. The report marks the critical one."""
    return StageRow(
        name,
        host,
        resource,
        recurrence,
        memory,
        max(1, resource, recurrence, memory),
        latency,
        cells,
        pcus,
        critical=False,
    )


class OperandRow(msgspec.Struct, frozen=True):
    name: str
    sharing: Literal["broadcast", "replicated", "partitioned"]
    consumers: int
    bytes_per_copy: int
    copies: int
    bytes_moved: int
    dram_cycles_saved: int
    fabric_cycles_added: int
    why: str


ONE_CONSUMER = "Each block has one consumer, so there is nothing to broadcast."


def unshared_operand(name: str, moved: int, copies: int, why: str) -> OperandRow:
    """One that is not broadcast, of which so many `copies` take so many bytes in all."""
    return OperandRow(name, "replicated" if copies > 1 else "partitioned", 1, moved // copies, copies, moved, 0, 0, why)


class GemmRow(msgspec.Struct, frozen=True):
    m: int
    n: int
    k: int
    tile_m: int
    tile_n: int
    row_tiles: int
    col_tiles: int
    k_tile: int
    k_chunks: int
    kk: int
    lanes: int
    iters_per_tile: int
    chunk_load_cycles: int
    chunk_compute_cycles: int
    chunks_in_sequence: int
    dataflow: str
    accumulator: str


class Estimate(msgspec.Struct, frozen=True, kw_only=True):
    """`stages` has a row for each level of each phase, in order.

    `token_cycles[phase][channel]` is the time between a channel's tokens. `fu_share` is the share of the used
    compute units' stages that hold a cell, and `flops` the useful float operations. `peak_macs` replaces the
    target's peak for `precision` where the design's own settings decide it. `details` holds a family's further
    fields, and `assumed` what the timing takes for granted about the data. `fabric` gives the row's unit and link
    counts where a phase's units and nets do not show them.

    `limit` is what binds, and `limited_by` says how. It gives no advice, which only an experiment may.
    """

    precision: Precision
    par: int
    par_capacity: int
    stages: tuple[StageRow, ...]
    token_cycles: tuple[tuple[float, ...], ...]
    fu_share: float | None
    iterations: int
    fill_cycles: int
    compute_cycles: int
    operand_stall_cycles: int
    dram_bytes: int
    dram_cycles: int
    modeled_cycles: int
    lower_bound_cycles: int
    bound: Literal["compute", "dram"]
    limited_by: str
    limit: Limit | None = None
    macs: int
    flops: int
    peak_macs: float | None = None
    operands: tuple[OperandRow, ...] | None = None
    gemm: GemmRow | None = None
    fabric: dict[str, int | bool | None] = {}
    assumed: tuple[str, ...] = ()
    details: dict[str, int | float | str | bool | None] = {}
