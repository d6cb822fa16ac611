"""Which facts and figures a report gets, and in what order."""

from collections.abc import Iterator, Sequence
from typing import Any

from meshloom.report.document import Entry, Report, Section
from meshloom.report.html import ranking, timeline
from meshloom.report.html.floor_plan import floor_plan
from meshloom.report.html.parts import Chapter, Fact, Figure
from meshloom.report.html.roofline import roofline
from meshloom.report.overview import notes, overview
from meshloom.report.text import agreement, area, counted, duration, energy_shares, joules, percent, shares, size, watts
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu

MAX_CHAPTERS = 12


def chapters(report: Report) -> list[Chapter]:
    sections = report.sections
    found = [_chapter(section) for section in sections[:MAX_CHAPTERS]]
    if len(sections) == 1:
        return found
    names, targets = {section.name for section in sections}, {section.target for section in sections}
    title = f"{min(names) if len(names) == 1 else counted(len(names), 'workload')} on {counted(len(targets), 'target')}"
    notes = [f"The first {MAX_CHAPTERS} have their pictures below."] * (len(sections) > MAX_CHAPTERS)
    return [Chapter(title, (), "", [ranking.side_by_side(sections)], notes), *found]


def _chapter(section: Section) -> Chapter:
    """A network's floor plan and stages are those of its slowest layer that has a design."""
    rows, figures = [entry.row for entry in section.entries], list[Figure]()
    if section.total and rows:
        figures.append(ranking.layers(section))
    slowest = max(section.entries, key=lambda entry: (bool(entry.design), entry.row.modeled_cycles), default=None)
    if slowest and slowest.design and slowest.design.running_phases:
        own = [floor_plan(slowest.design), *_stages(slowest)]
        if section.total:
            own = [figure._replace(title=f"{figure.title} of {slowest.row.name}") for figure in own]
        target = slowest.design.target
        figures += filter(None, [own[0], roofline(rows, target, _bandwidth(section.entries, target)), *own[1:]])
    title = f"{section.name} on {section.target}"
    return Chapter(title, list(_facts(section)), overview(section).limited_by, figures, notes(section))


def _stages(entry: Entry) -> Iterator[Figure]:
    row, run = entry.row, entry.row.simulation
    if run and run.stages and entry.design and entry.design.target.family == "cgra":
        yield timeline.shares(run)
    elif run and entry.timeline:
        yield timeline.timeline(entry.timeline, run.cycles)
    else:
        yield timeline.budget(row)
    if not row.gemm and (row.pipeline_ii or 1) > 1:
        yield timeline.intervals(row)


def _bandwidth(entries: Sequence[Entry], target: AnyTarget) -> float:
    """Of a chip with two tiers of DRAM, those that hold a tensor count."""
    drams = target.drams if isinstance(target, Rdu) else {}
    tiers = {tensor.tier for entry in entries if entry.design for tensor in entry.design.tensors}
    return sum(dram.gbps for tier, dram in drams.items() if tier in tiers) or target.dram.gbps


def _facts(section: Section) -> Iterator[Fact]:
    whole, rows = overview(section), [entry.row for entry in section.entries]
    yield Fact(f"Time, {whole.source}", duration(whole.time_us), counted(whole.cycles, "cycle"))
    if whole.pct_of_peak is not None:
        work = counted(whole.macs, "multiply-add") if whole.macs else "of float operations"
        yield Fact("Share of peak, modelled", percent(whole.pct_of_peak), work)
    if run := (section.total or rows[0]).simulation:
        verdict = agreement(run.matches_reference, run.max_error)
        yield Fact("Cycles, simulated", f"{run.cycles:,}", verdict, alarming=run.matches_reference is False)
    if whole.dram_bytes:
        rate = f"{whole.dram_bytes / (whole.time_us or 1) / 1e3:,.1f} GB/s on average"
        yield Fact("DRAM traffic, modelled", size(whole.dram_bytes), rate)
    priced: Any = section.total or rows[0]
    if priced.energy:
        yield Fact(
            "Energy, modelled", joules(priced.energy_uj), f"{watts(priced.power_w)}: {energy_shares(priced.energy)}"
        )
    if priced.area:
        yield Fact("Chip area, modelled", area(priced.area_mm2), shares(priced.area))
    if section.total:
        yield Fact("Layers proved", f"{sum(bool(row.certificate) for row in rows):,}", f"of {len(rows):,}")
    elif certificate := rows[0].certificate:
        yield Fact("Certificate", "proved", f"in {counted(certificate.steps, 'step')}")
    else:
        yield Fact("Certificate", "none", rows[0].certificate_omitted or "", alarming=True)
