"""Bars of time: a network's layers, and what would make a design faster."""

from collections.abc import Mapping, Sequence

from meshloom.design.design import Design
from meshloom.report.document import Section
from meshloom.report.html.parts import BOUNDS, MAX_LINES, Bar, Figure, Opener, PageTable, TableCell
from meshloom.report.overview import cycles_by_limit, limit_of
from meshloom.report.what_if import WORTHWHILE, WhatIf, concluding_sentence, doubled
from meshloom.report.words import counted, duration, percent, size

EXPLAINED_LAYERS = 3


def opener(name: str, design: Design | None, panels: Mapping[int, int]) -> TableCell:
    """A layer's name, which opens its design's panel if it has one. `panels` numbers them by the design's identity."""
    return Opener(name, panels[id(design)]) if id(design) in panels else name


def layers(section: Section, panels: Mapping[int, int]) -> Figure:
    entries = sorted(section.entries, key=lambda entry: -entry.row.modeled_cycles)
    rows = [entry.row for entry in entries]
    cycles, longest = max(section.total.cycles, 1), max(rows[0].modeled_cycles, 1)
    lines: list[list[TableCell]] = [
        [
            opener(row.name, design, panels),
            Bar(row.modeled_cycles / longest, row.bound),
            duration(row.time_us),
            percent(100 * row.modeled_cycles / cycles),
            percent(row.pct_of_peak),
            size(row.dram_bytes),
            limit_of(row),
        ]
        for row, design, *_ in entries[:MAX_LINES]
    ]
    ((limit, spent),) = cycles_by_limit(rows).most_common(1)
    bound = sum(limit_of(row) == limit for row in rows)
    sentence = (
        f"The limit of {bound:,} of {counted(len(rows), 'layer')}, with {spent / cycles:.0%} of the time, is {limit}."
    )
    sentence += " Choose a layer to see its floor plan and its stages."
    if between := section.total.reconfigure_cycles:
        sentence += f" Reconfiguring between layers takes {percent(100 * between / cycles)}."
    header = ["layer", "", "time", "of total", "of peak", "DRAM", "limit"]
    table = PageTable(header, lines, sentences=[row.limited_by for row in rows[:EXPLAINED_LAYERS]])
    note = f"The {MAX_LINES} slowest are listed; report.json has them all." if len(rows) > MAX_LINES else ""
    return Figure("wide layers", "Layers by time", "modelled", sentence, table=table, legend=BOUNDS, note=note)


def what_if(ranked: Sequence[WhatIf]) -> Figure:
    best = max((each.speedup for each in ranked), default=1)
    lines: list[list[TableCell]] = [
        [
            doubled(each),
            Bar(each.speedup / best, "compute" if each.speedup >= WORTHWHILE else "other"),
            f"{each.speedup:.2f}x",
        ]
        for each in ranked
    ]
    table = PageTable(["doubled", "", "as fast"], lines)
    return Figure("wide what-if", "What if", "modelled", concluding_sentence(ranked), table=table)
