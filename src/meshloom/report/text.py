"""The terminal's form of a report: time, share of peak and what limits it, then the detail."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

from meshloom.cost.energy import EnergyParts
from meshloom.design.certificate import Certificate
from meshloom.errors import printable
from meshloom.report.document import Report, Section
from meshloom.report.overview import headline
from meshloom.report.row import WorkloadRow
from meshloom.report.what_if import listed


def summary(report: Report) -> str:
    blocks = [_network(section) if section.total else _row(section.entries[0].row) for section in report.sections]
    if len(blocks) > 1:
        plain = [section.entries[0].row for section in report.sections if not section.total]
        blocks = [
            block for block, section in zip(blocks, report.sections, strict=True) if section.total or len(plain) <= 4
        ]
        if len(plain) > 1:
            blocks.append(_rows(plain))
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def duration(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3), ("us", 1.0)):
        if microseconds >= size:
            return f"{microseconds / size:,.{3 if microseconds < 10 * size else 1}f} {unit}"
    return f"{microseconds * 1e3:.0f} ns"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"


def joules(microjoules: float) -> str:
    unit, scale = next((each for each in (("J", 1e6), ("mJ", 1e3), ("uJ", 1)) if microjoules >= each[1]), ("nJ", 1e-3))
    return f"{_three_digits(microjoules / scale)} {unit}"


def watts(power: float) -> str:
    return f"{_three_digits(power)} W" if power >= 1 else f"{_three_digits(power * 1e3)} mW"


def area(mm2: float) -> str:
    return f"{_three_digits(mm2)} mm2"


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def shares(parts: Mapping[str, float]) -> str:
    """The largest first."""
    whole, names = sum(parts.values()), {"sram": "SRAM", "dram": "DRAM"}
    ranked = sorted(parts.items(), key=lambda part: -part[1])
    return ", ".join(f"{names.get(name, name)} {part / whole:.0%}" for name, part in ranked if part > whole / 200)


def energy_shares(parts: EnergyParts) -> str:
    return shares(asdict(parts))


def energy_facts(priced: Any) -> Iterator[tuple[str, str]]:
    """Of a row or a network's total."""
    if priced.energy:
        yield (
            "energy",
            f"{joules(priced.energy_uj)} at {watts(priced.power_w or 0)}, modelled: {energy_shares(priced.energy)}",
        )
    if priced.area:
        yield "chip area", f"{area(priced.area_mm2)}, modelled: {shares(priced.area)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def table(header: Sequence[str], lines: Sequence[Sequence[str]], left: int = 1) -> Iterator[str]:
    """The first `left` columns are aligned left, and the others right."""
    cells = [[printable(cell) for cell in line] for line in (header, *lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        padded = (
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        yield "  ".join(padded).rstrip()


def verdict(certificate: Certificate) -> str:
    lines = [f"{certificate.verdict} in {certificate.steps:,} steps"]
    for label, items in (
        ("proves", certificate.proves),
        ("assumes", certificate.assumes),
        ("fails", certificate.failures),
    ):
        lines += [f"  {label:8}{item}" for item in items]
    return "\n".join(map(printable, lines))


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}%" if value >= 0.1 else "<0.1%"


def _row(row: WorkloadRow) -> Iterator[str]:
    first = headline(row)
    peak = "" if first.pct_of_peak is None else f", {percent(first.pct_of_peak)} of the {row.precision} peak"
    yield f"{row.name} on {row.target}: {duration(first.time_us)}{peak} ({first.cycles:,} cycles, {first.source})"
    yield from (f"  {label:12}{text}" for label, text in _facts(row))


def _facts(row: WorkloadRow) -> Iterator[tuple[str, str]]:
    yield "limited by", row.limited_by
    yield "what if", listed(row.what_if)
    if run := row.simulation:
        result = "" if run.result is None else f"; result {run.result}"
        yield "simulated", f"{run.cycles:,} cycles; {agreement(run.matches_reference, run.max_error)}{result}"
        if run.reason and run.matches_reference:
            yield "warning", run.reason
    yield "bound", f"no legal design beats {row.lower_bound_cycles:,} cycles"
    if gemm := row.gemm:
        split = f", K split {gemm.kk} ways" * (gemm.kk > 1)
        yield (
            "schedule",
            f"{gemm.dataflow}, {row.par} x ({gemm.tile_m}x{gemm.tile_n} tile), K chunk {gemm.k_tile}{split}",
        )
    else:
        yield "schedule", f"{row.par} side by side, {row.iterations:,} iterations each at II {row.pipeline_ii}"
    if config := row.details.get("ttnn_config"):
        yield "for ttnn", str(config)
    units = [f"{row.pcu_used}/{row.pcu_total} compute"]
    units += [f"{row.pmu_used}/{row.pmu_total} memory"] * bool(row.pmu_total) + [
        f"{row.ag_stages} address generators"
    ] * bool(row.ag_stages)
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
    claims = dict.fromkeys(claim.partition(":")[0] for claim in row.certificate.proves) if row.certificate else ()
    yield "certificate", f"proved: {', '.join(claims)}" if row.certificate else f"none; {row.certificate_omitted}"


def agreement(matches: bool | None, error: float | None) -> str:
    if matches is None:
        return "no values to compare"
    return ("matches the reference" if matches else "DIFFERS from the reference") + (
        f" (error {error:.1e})" if error else ""
    )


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


def _network(section: Section) -> Iterator[str]:
    from meshloom.report.network_text import network

    return network(section)
