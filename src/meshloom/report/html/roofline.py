"""The roofline: the rate of useful work against the work done on each byte from DRAM."""

from collections.abc import Sequence
from typing import NamedTuple

from meshloom.ir.precision import Precision
from meshloom.report.html.axes import Scale, brief, x_axis, y_axis
from meshloom.report.html.parts import BOUNDS, Drawing, Figure, line, shape
from meshloom.report.row import WorkloadRow
from meshloom.report.text import counted
from meshloom.target.base import Target

WIDTH, HEIGHT = 560, 250
MAX_MARKS = 500


class _Mark(NamedTuple):
    """Rates are multiply-adds a second. `intensity` is None where nothing crosses to or from DRAM."""

    row: WorkloadRow
    rate: float
    peak: float
    intensity: float | None


def roofline(rows: Sequence[WorkloadRow], target: Target, gbps: float) -> Figure | None:
    """None where no row does arithmetic that counts against a peak."""
    marks = sorted(filter(None, (_mark(row, target) for row in rows)), key=lambda mark: -mark.row.time_us)
    if not marks:
        return None
    peak, bandwidth = max(mark.peak for mark in marks), gbps * 1e9
    ridge = peak / bandwidth
    intensities = [ridge, *(mark.intensity for mark in marks if mark.intensity)]
    x = Scale(min(intensities) / 8, max(intensities) * 8, 46, WIDTH - 10, logarithmic=True)
    y = Scale(min(x.low * bandwidth, *(mark.rate / 2 for mark in marks)), 2.2 * peak, HEIGHT - 38, 24, logarithmic=True)
    roof = [(x.start, y(x.low * bandwidth)), (x(ridge), y(peak)), (x.end, y(peak))]
    shapes = [
        shape("path", "under", d=line(*roof, (x.end, y.start), (x.start, y.start))),
        *x_axis(x, y.end, y.start, "multiply-adds for each byte of DRAM traffic"),
        *y_axis(y, x.start, x.end, "multiply-adds a second"),
        shape("path", "roof", d=line(*roof)),
        shape("text", "end ink", f"peak {brief(peak)}/s", x=x.end - 4, y=y(peak) - 7),
        shape("text", "end ink", f"{gbps:,g} GB/s", x=(x.start + x(ridge)) / 2 - 8, y=(roof[0][1] + y(peak)) / 2 - 7),
    ]
    for row, rate, _, intensity in marks[:MAX_MARKS]:
        radius = 3 + 4 * (row.time_us / marks[0].row.time_us) ** 0.5
        tip = f"{row.name}: {brief(rate)} multiply-adds a second. {row.limited_by}"
        shapes.append(shape("circle", f"mark {row.bound}", tip=tip, cx=x(intensity or x.high), cy=y(rate), r=radius))
    notes = [
        "A larger mark takes longer." * (len(marks) > 1),
        f"The {MAX_MARKS} slowest are drawn." * (len(marks) > MAX_MARKS),
        f"Left out: {counted(len(rows) - len(marks), 'layer')} with no product." * (len(rows) > len(marks)),
        "What has no DRAM traffic is at the right edge." * any(mark.intensity is None for mark in marks),
    ]
    legend = [(bound, label) for bound, label in BOUNDS if any(mark.row.bound == bound for mark in marks)]
    sentence = _alone(marks[0], bandwidth) if len(rows) == 1 else _together(marks, ridge)
    drawings = [Drawing(WIDTH, HEIGHT, shapes)]
    return Figure("roofline", "Roofline", "modelled", sentence, drawings, legend=legend, note=" ".join(notes).strip())


def _mark(row: WorkloadRow, target: Target) -> _Mark | None:
    """Where a row counts no multiply-adds, two float operations count as one. Where it does, its share of peak gives
    the peak, which a design's own settings may decide."""
    seconds = row.time_us / 1e6
    work = row.macs or (row.gflops or 0) * 1e9 * seconds / 2
    if not (work and seconds and row.pct_of_peak and row.precision):
        return None
    rate, usual = work / seconds, target.peak_macs(Precision(row.precision)) * target.sustained_ghz * 1e9
    peak = 100 * rate / row.pct_of_peak if row.macs else usual
    return _Mark(row, rate, peak, work / row.dram_bytes if row.dram_bytes else None)


def _alone(mark: _Mark, bandwidth: float) -> str:
    if mark.intensity is None:
        return f"It has no DRAM traffic, so its roof is the peak; it reaches {mark.rate / mark.peak:.1%} of that."
    roof = min(mark.peak, mark.intensity * bandwidth)
    which = "DRAM bandwidth" if roof < mark.peak else "the peak"
    text = f"At {brief(mark.intensity)} multiply-adds a byte the roof is {which}."
    text += f" It reaches {mark.rate / roof:.1%} of that"
    if roof < mark.peak and mark.row.bound == "compute":
        return f"{text}, because its schedule binds first."
    return f"{text}; the ridge is at {brief(mark.peak / bandwidth)}."


def _together(marks: list[_Mark], ridge: float) -> str:
    low = [mark for mark in marks if mark.intensity and mark.intensity < ridge]
    share = sum(mark.row.time_us for mark in low) / sum(mark.row.time_us for mark in marks)
    return (
        f"Left of the ridge at {brief(ridge)} multiply-adds a byte, DRAM bandwidth is the roof: that holds for "
        f"{len(low):,} of {counted(len(marks), 'layer')}, with {share:.0%} of their time."
    )
