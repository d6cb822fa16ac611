"""Which facts and figures a report gets, and in what order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from meshloom.report.document import Entry, Report, Section
from meshloom.report.html import ranking, serving, timeline
from meshloom.report.html.comparison import chip_of, comparisons, distinct
from meshloom.report.html.floor_plan import floor_plan
from meshloom.report.html.parts import Chapter, Fact, Figure, Panel
from meshloom.report.html.roofline import roofline
from meshloom.report.html.source import source
from meshloom.report.language_model import SHOWN, LanguageModelRow
from meshloom.report.overview import notes, overview
from meshloom.report.words import (
    agreement,
    area,
    counted,
    duration,
    energy_shares,
    joules,
    percent,
    shares,
    size,
    watts,
)
from meshloom.target.families import AnyTarget

MAX_CHAPTERS = 12
MAX_DRAWN_UNITS, LEAST_UNITS = 24_000, 100
"""A page's floor plans may draw so many units together, and each plan counts for at least `LEAST_UNITS`."""


def chapters(report: Report) -> list[Chapter]:
    if report.llm:
        return [_language_model(report.llm, report.entries)]
    sections = distinct(report.sections)
    drawn = sections[:MAX_CHAPTERS]
    found = [_chapter(section, MAX_DRAWN_UNITS // len(drawn)) for section in drawn]
    if len(sections) == 1:
        return found
    names, targets = {section.name for section in sections}, {section.target for section in sections}
    title = f"{min(names) if len(names) == 1 else counted(len(names), 'workload')} on {counted(len(targets), 'target')}"
    notes = [f"The first {MAX_CHAPTERS} have their pictures below."] if len(sections) > MAX_CHAPTERS else []
    return [Chapter(title, (), "", list(comparisons(sections)), notes), *found]


def _chapter(section: Section, room: int) -> Chapter:
    rows, chip, remarks = section.rows, chip_of(section), notes(section)
    roof = roofline(rows, chip, _bandwidth(section.entries, chip)) if chip else None
    tried = section.whole.what_if
    figures, panels = list[Figure | None](), dict[int, Panel]()
    if section.total:
        panels, left_out = _panels(section.entries, room)
        remarks += left_out
        figures += [ranking.layers(section, _numbers(panels)) if rows else None]
        figures += [roof and roof._replace(kind="wide roofline")]
    elif own := _own_figures(entry := section.entries[0]):
        figures += [own[0], roof, *own[1:], source(entry.design, entry.row) if entry.design else None]
    figures.append(ranking.what_if(tried) if tried else None)
    title, limit = f"{section.name} on {section.target}", overview(section).limited_by
    return Chapter(title, list(_facts(section)), limit, list(filter(None, figures)), remarks, [*panels.values()])


def _language_model(row: LanguageModelRow, entries: Sequence[Entry]) -> Chapter:
    chip = next(entry.design.target for entry in entries if entry.design)
    panels, left_out = _panels(entries, MAX_DRAWN_UNITS)
    figures = [serving.throughput(row, chip.dram.gbps), serving.blocks(entries, _numbers(panels))]
    title = f"A language model on {f'{row.chips} x ' if row.chips > 1 else ''}{chip.name}"
    limit = f"Decoding. {row.decode_limited_by} The prompt. {row.prefill_limited_by}"
    remarks = [f"Shown: {SHOWN[row.shown]}.", *row.notes, *left_out]
    return Chapter(title, serving.serving_facts(row), limit, figures, remarks, [*panels.values()])


def _panels(entries: Sequence[Entry], room: int) -> tuple[dict[int, Panel], list[str]]:
    """One for each design by its identity, the slowest first, while there is `room` for its units; and a note of any
    that are left out."""
    sharing, panels = defaultdict[int, list[Entry]](list), dict[int, Panel]()
    for entry in sorted(entries, key=lambda entry: -entry.row.modeled_cycles):
        sharing[id(entry.design)].append(entry)
    for key, (first, *equal) in sharing.items():
        if room <= 0:
            return panels, [f"The {len(panels)} slowest distinct layers are drawn; its design.json draws any other."]
        if first.design and (own := _own_figures(first)):
            more = f", and {counted(len(equal), 'equal layer')}" if equal else ""
            panels[key] = Panel(first.row.name, duration(first.row.time_us) + more, first.row.limited_by, own)
            room -= max(LEAST_UNITS, *(len(phase.units) for phase in first.design.running_phases))
    return panels, []


def _numbers(panels: dict[int, Panel]) -> dict[int, int]:
    return {key: number for number, key in enumerate(panels)}


def _own_figures(entry: Entry) -> list[Figure]:
    return [floor_plan(entry.design), *_stages(entry)] if entry.design and entry.design.running_phases else []


def _stages(entry: Entry) -> Iterator[Figure]:
    row, run = entry.row, entry.row.simulation
    if run and run.stages and entry.design and entry.design.target.family == "cgra":
        yield timeline.busy_and_stalled(run)
    elif run and entry.timeline:
        yield timeline.timeline(entry.timeline, run.cycles)
    else:
        yield timeline.modelled_cycles(row)
    if not row.gemm and (row.pipeline_ii or 1) > 1:
        yield timeline.initiation_intervals(row)


def _bandwidth(entries: Sequence[Entry], target: AnyTarget) -> float:
    """Of a chip with two tiers of DRAM, those that hold a tensor count."""
    tiers = {tensor.tier for entry in entries if entry.design for tensor in entry.design.tensors}
    return sum(dram.gbps for tier, dram in target.drams.items() if tier in tiers) or target.dram.gbps


def _facts(section: Section) -> Iterator[Fact]:
    whole, rows = overview(section), section.rows
    yield Fact(f"Time, {whole.source}", duration(whole.time_us), counted(whole.cycles, "cycle"))
    if whole.pct_of_peak is not None:
        work = counted(whole.macs, "multiply-add") if whole.macs else "of float operations"
        yield Fact("Share of peak, modelled", percent(whole.pct_of_peak), work)
    if run := section.whole.simulation:
        verdict = agreement(run.matches_reference, run.max_error)
        yield Fact("Cycles, simulated", f"{run.cycles:,}", verdict, alarming=run.matches_reference is False)
    if whole.dram_bytes:
        rate = f"{whole.dram_bytes / (whole.time_us or 1) / 1e3:,.1f} GB/s on average"
        yield Fact("DRAM traffic, modelled", size(whole.dram_bytes), rate)
    priced = section.whole
    if priced.energy:
        yield Fact(
            "Energy, modelled",
            joules(priced.energy_uj),
            f"{watts(priced.power_w or 0)}: {energy_shares(priced.energy)}",
        )
    if priced.area:
        yield Fact("Chip area, modelled", area(priced.area_mm2), shares(priced.area))
    if section.total:
        yield Fact("Layers proved", f"{sum(bool(row.certificate) for row in rows):,}", f"of {len(rows):,}")
    elif certificate := rows[0].certificate:
        yield Fact("Certificate", "proved", f"in {counted(certificate.steps, 'step')}")
    else:
        yield Fact("Certificate", "none", rows[0].certificate_omitted or "", alarming=True)
