"""The headline figures of a section, whether it is one design or a network."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from meshloom.report.document import Section
from meshloom.report.row import WorkloadRow
from meshloom.report.what_if import conclusion

LIMITS = {"dram": "DRAM", "sram": "SRAM", "launch": "launching", "reconfigure": "reconfiguring"}
"""The words for those of a row's limits that are not their own."""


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
    source: str = "modelled"


def limit_of(row: WorkloadRow) -> str:
    limit = row.limit or row.bound
    return LIMITS.get(limit, limit)


def cycles_by_limit(rows: Iterable[WorkloadRow]) -> Counter[str]:
    cycles = Counter[str]()
    for row in rows:
        cycles[limit_of(row)] += row.modeled_cycles
    return cycles


def headline(row: WorkloadRow) -> Overview:
    """The model's figures, unless it had to guess a trip count and a simulation has shown the real one."""
    figures = Overview(
        row.time_us, row.modeled_cycles, row.pct_of_peak, row.macs, row.dram_bytes, row.bound, row.limited_by
    )
    if not row.simulation or row.details.get("trip_counts") != "guessed":
        return figures if row.simulation or row.provenance == "modeled" else figures._replace(source="simulated")
    cycles, moved = row.simulation.cycles, row.simulation.dram_bytes
    time_us = row.time_us * cycles / max(row.modeled_cycles, 1)
    return figures._replace(time_us=time_us, cycles=cycles, pct_of_peak=None, dram_bytes=moved, source="simulated")


def overview(section: Section) -> Overview:
    rows, total = section.rows, section.total
    if not total:
        return headline(rows[0])
    cycles, limit = max(total.cycles, 1), "Nothing: it has no layer."
    starved, busy = (sum(row.modeled_cycles for row in rows if row.bound == bound) for bound in ("dram", "compute"))
    if slowest := max(rows, key=lambda row: row.modeled_cycles, default=None):
        causes = Counter({LIMITS["reconfigure"]: total.reconfigure_cycles}) + cycles_by_limit(rows)
        split = ", ".join(f"{cause} {part / cycles:.0%}" for cause, part in causes.most_common() if part > cycles / 200)
        limit = f"Of the time: {split}. The slowest layer, {slowest.name}, takes {slowest.modeled_cycles / cycles:.0%}."
        limit += f" {slowest.limited_by}"
    if total.what_if is not None:
        limit = f"{limit.removesuffix('.')}. For the whole network: {conclusion(total.what_if)}"
    share = sum((row.pct_of_peak or 0) * row.modeled_cycles for row in rows if row.macs) / cycles
    bound = "dram" if starved > busy else "compute"
    return Overview(total.time_us, total.cycles, share or None, total.macs, total.dram_bytes, bound, limit)


def notes(section: Section) -> list[str]:
    """What the figures leave out or assume, as sentences."""
    if not (total := section.total):
        return [f"Assumed: {each}." for each in section.entries[0].row.assumed]
    return [*(f"Left out: {each.operator} x{each.count}." for each in total.skipped), *total.notes]
