"""The terminal's form of a network, which fits a screen however many layers it has."""

from collections.abc import Iterator, Sequence
from typing import Any

from meshloom.report.document import Section
from meshloom.report.overview import limit_of, overview
from meshloom.report.row import WorkloadRow
from meshloom.report.terminal import energy_facts, labelled, leading_facts, table
from meshloom.report.words import counted, duration, percent, size

MAX_LAYER_LINES = 20
"""Of layers. A network with more has its equal layers folded, and then its quickest left to the JSON."""
MAX_DECLINED, MAX_KINDS, MAX_NAME = 6, 6, 40


def network(section: Section) -> Iterator[str]:
    total, rows, whole = section.total, section.rows, overview(section)
    peak = "" if whole.pct_of_peak is None else f", {percent(whole.pct_of_peak)} of peak"
    yield f"{section.name} on {section.target}: {duration(total.time_us)}{peak} ({total.cycles:,} cycles, modelled)"
    yield from labelled(_facts(total, rows, whole.limited_by))
    yield ""
    yield from _layers(rows, total.cycles)


def _facts(total: Any, rows: Sequence[WorkloadRow], limited_by: str) -> Iterator[tuple[str, str]]:
    yield from leading_facts(total, limited_by)
    if least := total.lower_bound_cycles:
        ratio = total.cycles / least
        yield "lower bound", f"no legal design beats {least:,} cycles; this one takes {ratio:.2f} times that"
    useful = f" ({total.useful_macs:,} useful)" if total.useful_macs != total.macs else ""
    traffic = f"{size(total.dram_bytes)} of DRAM traffic ({size(total.compulsory_bytes)} compulsory)"
    yield "work", f"{counted(len(rows), 'layer')}, {counted(total.macs, 'multiply-add')}{useful}, {traffic}"
    yield from energy_facts(total)
    if len(kinds := list(total.cycles_by_operator.items())) > 1:
        shares = [f"{kind} {percent(100 * cycles / total.cycles)}" for kind, cycles in kinds[:MAX_KINDS]]
        yield "by operator", ", ".join(shares + ([f"{len(kinds) - MAX_KINDS} more"] if len(kinds) > MAX_KINDS else []))
    if total.certificate:
        yield "certificate", f"proved: {', '.join(total.certificate.claims)}"
    yield from (("not fused", each) for each in total.declined[:MAX_DECLINED])
    if len(total.declined) > MAX_DECLINED:
        yield "not fused", f"{len(total.declined) - MAX_DECLINED} more kinds, which --json lists"
    yield from (("left out", f"{each.operator} x{each.count}") for each in total.skipped)
    yield from (("note", note) for note in total.notes)


def _layers(rows: Sequence[WorkloadRow], cycles: int) -> Iterator[str]:
    """A line's figures are those of all its layers together."""
    folded: dict[object, list[WorkloadRow]] = {}
    for number, row in enumerate(rows):
        folded.setdefault(row.details["equal_to"] if len(rows) > MAX_LAYER_LINES else number, []).append(row)
    lines = list(folded.values())
    slowest = set(map(id, sorted(lines, key=_cycles, reverse=True)[:MAX_LAYER_LINES]))
    rest = [row for line in lines if id(line) not in slowest for row in line]
    columns: dict[str, Any] = {
        "name": lambda line: _short(line[0].name) if len(rows) > MAX_LAYER_LINES else line[0].name,
        "count": lambda line: f"{len(line):,}",
        "time": lambda line: duration(sum(row.time_us for row in line)),
        "share": lambda line: percent(100 * _cycles(line) / cycles),
        "of peak": lambda line: percent(
            line[0].pct_of_peak and line[0].pct_of_peak * line[0].modeled_cycles * len(line) / _cycles(line)
        ),
        "limit": lambda line: limit_of(line[0]),
        "modelled": lambda line: f"{_cycles(line):,}",
        "simulated": lambda line: f"{sum(row.simulation.cycles for row in line):,}",
        "DRAM": lambda line: size(sum(row.dram_bytes for row in line)),
        "on chip": lambda line: line[0].details.get("on_chip", "-"),
        "proved": lambda line: "yes" if all(row.certificate for row in line) else "no",
    }
    shown = {
        "count": len(lines) < len(rows),
        "simulated": any(row.simulation for row in rows),
        "on chip": any("on_chip" in row.details for row in rows),
    }
    columns = {name: cell for name, cell in columns.items() if shown.get(name, True)}
    yield from table(
        list(columns), [[cell(line) for cell in columns.values()] for line in lines if id(line) in slowest]
    )
    if rest:
        share = percent(100 * _cycles(rest) / cycles)
        yield f"and {counted(len(rest), 'quicker layer')}, {share} of the time; --json has a row for each layer"


def _cycles(rows: Sequence[WorkloadRow]) -> int:
    return sum(row.modeled_cycles for row in rows)


def _short(name: str) -> str:
    """An exporter's names differ most at their ends."""
    return name if len(name) <= MAX_NAME else f"...{name[3 - MAX_NAME :]}"
