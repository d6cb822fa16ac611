"""The headline figures of a section, whether it is one design or a network."""

from typing import NamedTuple

from meshloom.report.document import Section


class Overview(NamedTuple):
    """A network's share of peak is its products' share over the whole time, and its `bound` is what binds the larger
    part of that time."""

    time_us: float
    cycles: int
    pct_of_peak: float | None
    macs: int
    dram_bytes: int
    bound: str
    limited_by: str


def overview(section: Section) -> Overview:
    rows, total = [entry.row for entry in section.entries], section.total
    if not total:
        (row,) = rows
        figures = row.time_us, row.modeled_cycles, row.pct_of_peak, row.macs, row.dram_bytes
        return Overview(*figures, row.bound, row.limited_by)
    cycles, limit = max(total.cycles, 1), "Nothing: it has no layer."
    if slowest := max(rows, key=lambda row: row.modeled_cycles, default=None):
        limit = f"{slowest.name} takes {slowest.modeled_cycles / cycles:.0%}. {slowest.limited_by}"
        if total.reconfigure_cycles > max(slowest.modeled_cycles, cycles / 4):
            limit = f"Reconfiguring between layers takes {total.reconfigure_cycles / cycles:.0%}. Then {limit}"
    share = sum((row.pct_of_peak or 0) * row.modeled_cycles for row in rows if row.macs) / cycles
    starved = sum(row.modeled_cycles if row.bound == "dram" else -row.modeled_cycles for row in rows) > 0
    bound = "dram" if starved else "compute"
    return Overview(total.time_us, total.cycles, share or None, total.macs, total.dram_bytes, bound, limit)
