"""trace.json: a simulation in the Trace Event format, which Perfetto reads."""

from collections.abc import Iterator
from typing import Any

import msgspec

from meshloom.errors import printable
from meshloom.report.busy_intervals import recorded
from meshloom.report.document import Report, Section

MAX_SLICES = 200_000
"""Busy intervals in one trace. The stages that have the most give up their later ones."""

TraceEvent = dict[str, Any]


def trace(report: Report) -> bytes:
    """A process for each workload on each target, with a track for its layers and one for each stage."""
    limit = _fair_share([len(stage.spans) for entry in report.entries for stage in entry.timeline])
    events = [event for pid, section in enumerate(report.sections, 1) for event in _process(pid, section, limit)]
    return msgspec.json.encode({"displayTimeUnit": "ns", "traceEvents": events}) + b"\n"


def _fair_share(counts: list[int]) -> int | None:
    left = MAX_SLICES
    for done, count in enumerate(sorted(counts)):
        if count > (share := left // (len(counts) - done)):
            return share
        left -= count
    return None


def _process(pid: int, section: Section, limit: int | None) -> Iterator[TraceEvent]:
    name = printable(f"{section.name} on {section.target} (simulated)")
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
    tracks: dict[tuple[str, int], int] = {}
    for track, event in _slices(section, limit):
        if track not in tracks:
            tracks[track] = len(tracks) + 1
            label = {"name": printable(track[0])}
            yield {"ph": "M", "pid": pid, "tid": tracks[track], "name": "thread_name", "args": label}
        yield event | {"pid": pid, "tid": tracks[track]}


def _slices(section: Section, limit: int | None) -> Iterator[tuple[tuple[str, int], TraceEvent]]:
    """A track is a name, and a number that tells apart the stages of one phase that share the name."""
    waits = iter(section.design.reconfigurations[1:] if section.design else ())
    origin = 0.0
    for row, design, timeline, _ in section.entries:
        if not (design and row.simulation):
            continue
        clock = origin, design.target.sustained_ghz
        facts = {"cycles": row.simulation.cycles, "limited_by": printable(row.limited_by)}
        yield ("run", -1), _slice(printable(row.name), 0, row.simulation.cycles, *clock) | {"args": facts}
        seen: dict[tuple[int, str], int] = {}
        for stage in timeline:
            seen[stage.phase, stage.name] = number = seen.get((stage.phase, stage.name), -1) + 1
            spans, rest = recorded(stage, limit)
            yield from (((stage.name, number), _slice("busy", *span, *clock)) for span in spans)
            if rest:
                event = _slice("intervals not kept", rest.start, rest.end, *clock)
                yield (stage.name, number), event | {"args": {"busy_share": round(rest.share, 4)}}
        origin += row.simulation.cycles + next(waits, 0)


def _slice(name: str, start: float, end: float, origin: float, ghz: float) -> TraceEvent:
    """Times are in microseconds. Both ends are rounded to a viewer's nanosecond, so neighbours never overlap."""
    first, last = round((origin + start) / ghz), round((origin + end) / ghz)
    return {"ph": "X", "name": name, "ts": first / 1e3, "dur": (last - first) / 1e3}
