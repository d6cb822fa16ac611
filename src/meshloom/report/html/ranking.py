"""Bars of time: a network's layers, and workloads on several targets."""

from collections import defaultdict
from collections.abc import Sequence

from meshloom.report.document import Section
from meshloom.report.html.parts import BOUNDS, MAX_LINES, Bar, Figure, Table
from meshloom.report.overview import overview
from meshloom.report.text import counted, duration, percent, size

EXPLAINED_LAYERS = 3


def layers(section: Section) -> Figure:
    rows = sorted((entry.row for entry in section.entries), key=lambda row: -row.modeled_cycles)
    cycles, longest = max(section.total.cycles, 1), max(rows[0].modeled_cycles, 1)
    lines: list[list[str | Bar]] = [
        [
            row.name,
            Bar(row.modeled_cycles / longest, row.bound),
            duration(row.time_us),
            percent(100 * row.modeled_cycles / cycles),
            percent(row.pct_of_peak),
            size(row.dram_bytes),
        ]
        for row in rows[:MAX_LINES]
    ]
    starved = [row.modeled_cycles for row in rows if row.bound == "dram"]
    sentence = (
        f"DRAM binds {len(starved):,} of {counted(len(rows), 'layer')}, with {sum(starved) / cycles:.0%} of the time."
    )
    if between := section.total.reconfigure_cycles:
        sentence += f" Reconfiguring between layers takes {percent(100 * between / cycles)}."
    header = ["layer", "", "time", "of total", "of peak", "DRAM"]
    table = Table(header, lines, sentences=[row.limited_by for row in rows[:EXPLAINED_LAYERS]])
    note = f"The {MAX_LINES} slowest are listed; report.json has them all." if len(rows) > MAX_LINES else ""
    return Figure("wide layers", "Layers by time", "modelled", sentence, table=table, legend=BOUNDS, note=note)


def side_by_side(sections: Sequence[Section]) -> Figure:
    """A workload's fastest target comes first. Where targets are compared, each workload has a scale of its own."""
    groups = defaultdict[str, list[Section]](list)
    for section in sections:
        groups[section.name].append(section)
    slowest = max(sections, key=lambda section: overview(section).time_us)
    lines: list[list[str | Bar]] = []
    limits, winners = [], []
    for name, group in groups.items():
        ranked = sorted(((overview(section), section.target) for section in group), key=lambda each: each[0].time_us)
        (best, winner), (worst, loser) = ranked[0], ranked[-1]
        if len(group) > 1 and best.time_us:
            winners.append(
                f"{name} is fastest on {winner}, {worst.time_us / best.time_us:,.2f}x as fast as on {loser}."
            )
        longest = worst.time_us if len(sections) > len(groups) else overview(slowest).time_us
        for each, target in ranked:
            bar = Bar(each.time_us / (longest or 1), each.bound)
            lines.append([name, target, bar, duration(each.time_us), percent(each.pct_of_peak), size(each.dram_bytes)])
            limits.append(each.limited_by)
    sentence = " ".join(winners[:3]) or f"The slowest is {slowest.name} on {slowest.target}."
    table = Table(["workload", "target", "", "time", "of peak", "DRAM"], lines, 2, limits)
    return Figure("wide comparison", "Side by side", "modelled", sentence, table=table, legend=BOUNDS)
