"""The roofline: the rate of useful work against the work done on each byte from DRAM."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from meshloom.ir.precision import Precision
from meshloom.report.html.axes import Scale, brief, x_axis, y_axis
from meshloom.report.html.parts import BOUNDS, WIDTHS, Drawing, Figure, line, shape
from meshloom.report.overview import limit_of
from meshloom.report.row import WorkloadRow
from meshloom.report.words import counted
from meshloom.target.base import Target
from meshloom.target.tensix import Tensix

HEIGHT = 250
MAX_MARKS = 500


class _Mark(NamedTuple):
    """Rates are multiply-adds a second. `intensity` is None where nothing crosses to or from DRAM."""

    row: WorkloadRow
    rate: float
    peak: float
    intensity: float | None


class _Ceiling(NamedTuple):
    """A roof below the nominal one: multiply-adds and bytes a second."""

    rate: float
    bandwidth: float


def roofline(rows: Sequence[WorkloadRow], target: Target, gbps: float) -> Figure | None:
    """None where no row does arithmetic that counts against a peak."""
    marks = sorted(filter(None, (_mark(row, target) for row in rows)), key=lambda mark: -mark.row.time_us)
    if not marks:
        return None
    bandwidth = gbps * 1e9
    ridge = max(mark.peak for mark in marks) / bandwidth
    ceiling = _ceiling(marks, target, bandwidth)
    drawings = [_drawing(marks, bandwidth, ceiling, screens) for screens in WIDTHS]
    notes = [
        "A larger mark takes longer." if len(marks) > 1 else "",
        f"The {MAX_MARKS} slowest are drawn." if len(marks) > MAX_MARKS else "",
        f"Left out: {counted(len(rows) - len(marks), 'layer')} with no product." if len(rows) > len(marks) else "",
        "What has no DRAM traffic is at the right edge." if any(mark.intensity is None for mark in marks) else "",
    ]
    legend = [(bound, label) for bound, label in BOUNDS if any(mark.row.bound == bound for mark in marks)]
    if ceiling:
        legend.append(("ceiling", "what the ports and links allow"))
    sentence = _alone(marks[0], bandwidth, ceiling) if len(rows) == 1 else _together(marks, ridge)
    return Figure("roofline", "Roofline", "modelled", sentence, drawings, legend=legend, note=" ".join(notes).strip())


def _ceiling(marks: list[_Mark], target: Target, bandwidth: float) -> _Ceiling | None:
    """The rate of a lone design's units while their ports feed them, and what the links round the banks pass."""
    peak = rate = max(mark.peak for mark in marks)
    if len(marks) == 1 and (row := marks[0].row).compute_cycles:
        rate = min(peak, marks[0].rate * row.modeled_cycles / row.compute_cycles)
    links = sum(target.dram.read_bytes_per_cycle) * target.sustained_ghz * 1e9 if isinstance(target, Tensix) else inf
    return _Ceiling(rate, min(links, bandwidth)) if rate < 0.95 * peak or links < bandwidth else None


def _drawing(marks: list[_Mark], bandwidth: float, ceiling: _Ceiling | None, screens: str) -> Drawing:
    peak, width, lowest = max(mark.peak for mark in marks), WIDTHS[screens], ceiling.bandwidth if ceiling else bandwidth
    ridge = peak / bandwidth
    intensities = [ridge, *(mark.intensity for mark in marks if mark.intensity)]
    x = Scale(min(intensities) / 8, max(intensities) * 8, 46, width - 10, logarithmic=True)
    y = Scale(min(x.low * lowest, *(mark.rate / 2 for mark in marks)), 2.2 * peak, HEIGHT - 38, 24, logarithmic=True)

    def outline(rate: float, bandwidth: float) -> list[tuple[float, float]]:
        corner = min(max(rate / bandwidth, x.low), x.high)
        return [(x(at), y(min(rate, at * bandwidth))) for at in (x.low, corner, x.high)]

    roof = outline(peak, bandwidth)
    slope = (x.start + x(ridge)) / 2, (roof[0][1] + y(peak)) / 2
    shapes = [
        shape("path", "under", d=line(*(outline(*ceiling) if ceiling else roof), (x.end, y.start), (x.start, y.start))),
        *x_axis(x, y.end, y.start, "multiply-adds for each byte of DRAM traffic"),
        *y_axis(y, x.start, x.end, "multiply-adds a second"),
        shape("path", "roof", d=line(*roof)),
        shape("text", "end ink", f"peak {brief(peak)}/s", x=x.end - 4, y=y(peak) - 7),
        shape("text", "end ink", f"{bandwidth / 1e9:,g} GB/s", x=max(slope[0] - 8, x.start + 62), y=slope[1] - 9),
    ]
    if ceiling:
        tip = f"The ports and links allow {brief(ceiling.rate)} multiply-adds and {brief(ceiling.bandwidth)}B a second."
        shapes.append(shape("path", "ceiling", tip=tip, d=line(*outline(*ceiling))))
    for row, rate, _, intensity in marks[:MAX_MARKS]:
        radius = 3 + 4 * (row.time_us / marks[0].row.time_us) ** 0.5
        tip = f"{row.name}: {brief(rate)} multiply-adds a second; its limit is {limit_of(row)}."
        shapes.append(shape("circle", f"mark {row.bound}", tip=tip, cx=x(intensity or x.high), cy=y(rate), r=radius))
    return Drawing(width, HEIGHT, shapes, screens)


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


def _alone(mark: _Mark, bandwidth: float, ceiling: _Ceiling | None) -> str:
    intensity = mark.intensity or inf
    roofs = [(mark.peak, "the peak"), (intensity * bandwidth, "DRAM bandwidth")]
    if ceiling:
        roofs.append((ceiling.rate, f"the {brief(ceiling.rate)} a second that its units make as their ports feed them"))
        roofs.append((intensity * ceiling.bandwidth, "what the links round the DRAM banks pass"))
    roof, which = min(roofs, key=lambda each: each[0])
    where = f"At {brief(intensity)} multiply-adds a byte" if mark.intensity else "With no DRAM traffic"
    text = f"{where} the roof is {which}. It reaches {mark.rate / roof:.1%} of that"
    if which == "DRAM bandwidth" and mark.row.limit not in ("dram", None):
        return f"{text}, since another limit comes first: {limit_of(mark.row)}."
    return f"{text}; the ridge is at {brief(mark.peak / bandwidth)}."


def _together(marks: list[_Mark], ridge: float) -> str:
    low = [mark for mark in marks if mark.intensity and mark.intensity < ridge]
    share = sum(mark.row.time_us for mark in low) / sum(mark.row.time_us for mark in marks)
    return (
        f"Left of the ridge at {brief(ridge)} multiply-adds a byte, moving data sets the roof: that holds for "
        f"{len(low):,} of {counted(len(marks), 'layer')}, with {share:.0%} of their time."
    )
