"""A sweep's page: time against each cost, with the Pareto front marked."""

from collections.abc import Callable, Sequence

from meshloom.report.html.axes import brief, spanning, x_axis, y_axis
from meshloom.report.html.parts import BOUNDS, MAX_LINES, Chapter, Drawing, Fact, Figure, PageTable, line, shape
from meshloom.report.sweep import Point, Sweep
from meshloom.report.words import counted, duration, percent, prefixed, size

WIDTH, HEIGHT = 360, 270
MAX_NAMED_AT_A_SPOT = 12
NEAR = 1.1


def sweep_chapter(sweep: Sweep) -> Chapter:
    facts, figures, limit = [Fact("Points", f"{len(sweep.points):,}", sweep.tally)], [], ""
    if sweep.front:
        best = sweep.front[0]
        facts[:0] = [
            Fact("Best time, modelled", duration(_time(best)), best.label),
            Fact("Its share of peak, modelled", percent(best.pct_of_peak), best.schedule or best.target),
        ]
        facts.append(Fact("On the Pareto front", f"{len(sweep.front):,}", f"time against {sweep.against}"))
        figures += [_throughput(sweep)] if best.tokens_per_s else []
        figures += [_front(sweep), _all_points(sweep)]
        limit = best.limited_by or ""
    if reasons := sweep.reasons:
        table = PageTable(["reason", "points"], [[reason, f"{count:,}"] for reason, count in reasons[:MAX_LINES]])
        sentence = f"{counted(len(sweep.points) - len(sweep.mapped), 'point')} did not map."
        figures.append(Figure("wide reasons", "No design", "modelled", sentence, table=table))
    notes = [best.notes for best in sweep.front[:1] if best.notes]
    return Chapter(f"{sweep.name} over {', '.join(sweep.keys)}", facts, limit, figures, notes)


def _time(point: Point) -> float:
    return point.time_us or 0.0


def _front(sweep: Sweep) -> Figure:
    labels = (brief, lambda count: f"{brief(count)}B", brief, *(price.text for price in sweep.prices))
    costs = zip(*map(sweep.costs, sweep.mapped), strict=True)
    plots = [_plot(sweep, *each) for each in zip(costs, sweep.cost_names, labels, strict=True)]
    header, lines = sweep.front_table()
    table = PageTable(header, lines[:MAX_LINES], len(sweep.keys))
    legend = [(bound, f"on the front, {label}") for bound, label in BOUNDS] + [
        ("other", "off the front"),
        ("several", "several points"),
    ]
    note = "The line is the best time at each cost. A point above it may be on the front for another cost."
    if len(lines) > MAX_LINES:
        note += f" The {MAX_LINES} fastest are listed."
    return Figure("wide pareto", "Pareto front", "modelled", _sentence(sweep), plots, table, legend, note)


def _throughput(sweep: Sweep) -> Figure:
    """Of a language model, whose time is that between a user's tokens."""
    rates = [point.tokens_per_s or 0 for point in sweep.mapped]
    most = sweep.mapped[rates.index(max(rates))]
    plot = _plot(sweep, rates, "tokens a second", brief, is_cost=False)
    sentence = (
        f"The most tokens a second, {max(rates):,.0f}, come at {most.label}, {duration(_time(most))} apart for a user."
    )
    note = "The line is the least time between a user's tokens at each throughput."
    return Figure("wide pareto", "Throughput against latency", "modelled", sentence, [plot], note=note)


def _all_points(sweep: Sweep) -> Figure:
    front = set(sweep.front_numbers)
    lines = [
        [
            *map(str, point.settings.values()),
            str(point.point),
            duration(_time(point)),
            "yes" if point.point in front else "no",
        ]
        for point in sweep.mapped
    ]
    table = PageTable([*sweep.keys, "point", "time", "on the front"], lines, len(sweep.keys))
    return Figure(
        "wide points", "All points", "modelled", "Each point that has a design, the fastest first.", table=table
    )


def _sentence(sweep: Sweep) -> str:
    best = sweep.front[0]
    lean = min((point for point in sweep.front if _time(point) <= NEAR * _time(best)), key=sweep.costs)

    def needs(point: Point) -> str:
        units, sram, gbps, *_ = sweep.costs(point)
        return f"{counted(int(units), 'unit')}, {size(sram)} of SRAM and {gbps:,g} GB/s"

    text = f"The fastest point has {needs(best)}."
    return text if lean is best else f"{text} Within {NEAR - 1:.0%} of its time, {needs(lean)} will do."


def _plot(
    sweep: Sweep, values: Sequence[float], title: str, label: Callable[[float], str], is_cost: bool = True
) -> Drawing:
    """Time against a value of each mapped point: a cost, or else something to have more of."""
    x = spanning(values, 52, WIDTH - 14)
    y = spanning(map(_time, sweep.mapped), HEIGHT - 38, 24)
    front = set(sweep.front_numbers)
    # Points that fall on one spot share a mark, which names them all. The front's are drawn last, and so on top.
    spots: dict[tuple[int, int], list[Point]] = {}
    placed = zip(sweep.mapped, values, strict=True)
    for point, value in sorted(placed, key=lambda each: (each[0].point in front, -_time(each[0]))):
        spot = round(x(value)), round(y(_time(point)))
        spots[spot] = spots.pop(spot, [])
        spots[spot].insert(0, point)
    steps: list[tuple[float, float]] = []
    for across, down in sorted(spots, key=lambda spot: (spot[0] if is_cost else -spot[0], -spot[1])):
        if not steps or down > steps[-1][1]:
            steps += [(across, steps[-1][1] if steps else down), (across, down)]
    shapes = [
        *x_axis(x, y.end, y.start, title, label),
        *y_axis(y, x.start, x.end, "time", _round_time),
        shape("path", "frontier", d=line(*steps, (x.end if is_cost else x.start, steps[-1][1]))),
    ]
    for (across, down), (point, *others) in spots.items():
        tip = "; ".join(f"{each.label}: {duration(_time(each))}" for each in (point, *others)[:MAX_NAMED_AT_A_SPOT])
        if others:
            rest = "; All points lists the rest" if len(others) >= MAX_NAMED_AT_A_SPOT else ""
            tip = f"{len(others) + 1:,} points. {tip}{rest}"
        style, radius = (f"mark {point.bound or 'compute'}", 4.5) if point.point in front else ("other", 3)
        shapes.append(shape("circle", style + (" several" if others else ""), tip=tip, cx=across, cy=down, r=radius))
    return Drawing(WIDTH, HEIGHT, shapes)


def _round_time(microseconds: float) -> str:
    value, prefix = prefixed(microseconds)
    return f"{value:g} {prefix}s" if microseconds else "0"
