"""The terminal's form of a report: time, share of peak and what limits it, then the detail."""

from collections.abc import Iterator, Sequence
from typing import Any

from meshloom.design.certificate import Certificate
from meshloom.errors import printable
from meshloom.report.document import Report
from meshloom.report.network_text import network
from meshloom.report.overview import headline
from meshloom.report.row import WorkloadRow
from meshloom.report.terminal import energy_facts, labelled, leading_facts, table
from meshloom.report.words import (
    duration,
    percent,
    size,
)


def summary(report: Report) -> str:
    blocks = [network(section) if section.total else _row(section.entries[0].row) for section in report.sections]
    if len(blocks) > 1:
        plain = [section.entries[0].row for section in report.sections if not section.total]
        blocks = [
            block for block, section in zip(blocks, report.sections, strict=True) if section.total or len(plain) <= 4
        ]
        if len(plain) > 1:
            blocks.append(_rows(plain))
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def verdict(certificate: Certificate) -> str:
    lines = [f"{certificate.verdict} in {certificate.steps:,} steps"]
    for label, items in (
        ("proves", certificate.proves),
        ("assumes", certificate.assumes),
        ("fails", certificate.failures),
    ):
        lines += [f"  {label:8}{item}" for item in items]
    return "\n".join(map(printable, lines))


def _row(row: WorkloadRow) -> Iterator[str]:
    first = headline(row)
    peak = "" if first.pct_of_peak is None else f", {percent(first.pct_of_peak)} of the {row.precision} peak"
    yield f"{row.name} on {row.target}: {duration(first.time_us)}{peak} ({first.cycles:,} cycles, {first.source})"
    yield from labelled(_facts(row))


def _facts(row: WorkloadRow) -> Iterator[tuple[str, str]]:
    yield from leading_facts(row, row.limited_by)
    yield "lower bound", f"no legal design beats {row.lower_bound_cycles:,} cycles"
    if gemm := row.gemm:
        split = f", K split {gemm.kk} ways" if gemm.kk > 1 else ""
        yield (
            "schedule",
            f"{gemm.dataflow}, {row.par} x ({gemm.tile_m}x{gemm.tile_n} tile), K chunk {gemm.k_tile}{split}",
        )
    else:
        yield "schedule", f"{row.par} side by side, {row.iterations:,} iterations each at II {row.pipeline_ii}"
    if config := row.details.get("ttnn_config"):
        yield "for ttnn", str(config)
    units = [f"{row.pcu_used}/{row.pcu_total} compute"]
    if row.pmu_total:
        units.append(f"{row.pmu_used}/{row.pmu_total} memory")
    if row.ag_stages:
        units.append(f"{row.ag_stages} address generators")
    yield "units", f"{', '.join(units)}; {row.total_hops:,} links routed ({row.router})"
    if row.dram_bytes:
        again = [
            f"{operand.name} fetched {operand.copies} times" for operand in row.operands or () if operand.copies > 1
        ]
        yield "DRAM", "; ".join([f"{size(row.dram_bytes)} in {row.dram_cycles:,} cycles", *again])
    yield from energy_facts(row)
    if anchor := row.vm_anchor:
        values = f"reference {anchor.vm}, cells {anchor.fabric}, pipelined {anchor.pipelined_at_ii}"
        yield "anchor", f"{values}; {anchor.hazards_at_ii} hazards" + (f" ({anchor.note})" if anchor.note else "")
    yield from (("assumed", each) for each in row.assumed)
    proof = row.certificate
    yield "certificate", f"proved: {', '.join(proof.claims)}" if proof else f"none; {row.certificate_omitted}"


def _rows(rows: Sequence[WorkloadRow]) -> Iterator[str]:
    columns: dict[str, Any] = {
        "name": lambda row: row.name,
        "target": lambda row: row.target,
        "time": lambda row: duration(row.time_us),
        "of peak": lambda row: percent(row.pct_of_peak),
        "bound": lambda row: row.bound,
        "modelled": lambda row: f"{row.modeled_cycles:,}",
        "simulated": lambda row: f"{row.simulation.cycles:,}" if row.simulation else "-",
        "DRAM": lambda row: size(row.dram_bytes),
        "proved": lambda row: "yes" if row.certificate else "no",
    }
    if not any(row.simulation for row in rows):
        del columns["simulated"]
    return table(list(columns), [[cell(row) for cell in columns.values()] for row in rows], left=2)
