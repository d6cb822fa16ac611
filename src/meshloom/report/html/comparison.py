"""Workloads on several targets, side by side."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from meshloom.errors import abridged
from meshloom.ir.reading import dotted
from meshloom.report.document import Section
from meshloom.report.html.parts import BOUNDS, MAX_LINES, Bar, Figure, PageTable, TableCell, shortened
from meshloom.report.overview import overview
from meshloom.report.words import duration, joules, percent, size
from meshloom.target.families import AnyTarget
from meshloom.target.load import SET_BY_USER, load_target, preset_names

MAX_SETTINGS = 8


def chip_of(section: Section) -> AnyTarget | None:
    return next((entry.design.target for entry in section.entries if entry.design), None)


def distinct(sections: Sequence[Section]) -> list[Section]:
    """The same, with a number after the name of each target that shares it with a different one."""
    chips = defaultdict[str, list[AnyTarget | None]](list)
    for section in sections:
        if chip_of(section) not in chips[section.target]:
            chips[section.target].append(chip_of(section))
    return [
        each._replace(target=f"{each.target} #{alike.index(chip_of(each)) + 1}") if len(alike) > 1 else each
        for each, alike in ((each, chips[each.target]) for each in sections)
    ]


def comparisons(sections: Sequence[Section]) -> Iterator[Figure]:
    groups = defaultdict[str, list[Section]](list)
    for section in sections:
        groups[section.name].append(section)
    ranked = [sorted(group, key=lambda section: overview(section).time_us) for group in groups.values()]
    yield _side_by_side(ranked)
    for group in ranked:
        names = {tuple(entry.row.name for entry in section.entries) for section in group}
        if len(group) > 1 and all(section.total for section in group) and len(names) == 1 and group[0].entries:
            yield _layers(group)


def _side_by_side(groups: list[list[Section]]) -> Figure:
    """Each group is one workload, its fastest target first. Where targets are compared, each has its own scale."""
    sections = [section for group in groups for section in group]
    slowest = max(sections, key=lambda section: overview(section).time_us)
    chips = {section.target: chip_of(section) for section in sections}
    settings = {name: _settings(chip, list(filter(None, chips.values()))) for name, chip in chips.items() if chip}
    lines: list[list[TableCell]] = []
    limits, winners = [], []
    for group in groups:
        best, worst = overview(group[0]).time_us, overview(group[-1]).time_us
        if len(group) > 1 and best:
            first, last = (f"{each.target} in {_precision(each)}" for each in (group[0], group[-1]))
            winners.append(f"{group[0].name} is fastest on {first}, {worst / best:,.2f}x as fast as on {last}.")
        longest = worst if len(sections) > len(groups) else overview(slowest).time_us
        for section in group:
            whole, energy = overview(section), section.whole.energy_uj
            lines.append(
                [
                    *(section.name, section.target, _precision(section), settings.get(section.target) or "none"),
                    Bar(whole.time_us / (longest or 1), whole.bound),
                    *(duration(whole.time_us), _ratio(whole.time_us, best), percent(whole.pct_of_peak)),
                    *(size(whole.dram_bytes), "-" if energy is None else joules(energy)),
                ]
            )
            limits.append(whole.limited_by)
    sentence = " ".join(winners[:3]) or f"The slowest is {slowest.name} on {slowest.target}."
    header = ["workload", "target", "precision", "changed", "", "time", "of the fastest", "of peak", "DRAM", "energy"]
    table = PageTable(header, lines, 4, limits)
    return Figure("wide comparison", "Side by side", "modelled", sentence, table=table, legend=BOUNDS)


def _layers(group: list[Section]) -> Figure:
    """One network's layers on each target, against the target that is fastest over all."""
    layers = zip(*(section.rows for section in group), strict=True)
    lines: list[list[TableCell]] = [
        [first.name, duration(first.time_us)]
        + [f"{duration(row.time_us)} ({_ratio(row.time_us, first.time_us)})" for row in others]
        for first, *others in sorted(layers, key=lambda rows: -max(row.time_us for row in rows))[:MAX_LINES]
    ]
    sentence = f"Each layer's time, and its ratio to that on {group[0].target}."
    table = PageTable(["layer", *(section.target for section in group)], lines)
    return Figure("wide comparison", f"Layers of {group[0].name}", "modelled", sentence, table=table)


def _ratio(time: float, base: float) -> str:
    return f"{time / base:,.2f}x" if base else "-"


def _precision(section: Section) -> str:
    """Those of its products, or else of its other work, the one that takes longest first."""
    rows, times = section.rows, Counter[str]()
    for row in [row for row in rows if row.macs] or rows:
        times[row.precision or "-"] += row.modeled_cycles
    return ", ".join(precision for precision, _ in times.most_common()) or "-"


def _settings(chip: AnyTarget, chips: Sequence[AnyTarget]) -> str:
    """What the user set, and where it differs from the preset or from another target of its name."""
    namesakes = [each for each in chips if each.name == chip.name]
    namesakes += [load_target(chip.name)] if chip.name in preset_names() else []
    own, others = _fields(chip), list(map(_fields, namesakes))
    given = tuple(f"{key}." for each in chip.provenance if each.source == SET_BY_USER for key in each.keys)
    changed = [
        f"{key}={shortened(msgspec.json.encode(value).decode(), 30)}"
        for key, value in own.items()
        if key not in ("name", "description", "provenance")
        and (f"{key}.".startswith(given) or any(other.get(key) != value for other in others))
    ]
    return abridged(changed, MAX_SETTINGS)


def _fields(chip: AnyTarget) -> dict[str, Any]:
    """By dotted key, the outermost first."""
    return dict(sorted(dotted(msgspec.to_builtins(chip)).items(), key=lambda field: field[0].count(".")))
