"""A language model's page: its figures, its throughput against its latency, and its blocks."""

from collections.abc import Sequence

from meshloom.report.document import Entry
from meshloom.report.html.axes import Scale, x_axis, y_axis
from meshloom.report.html.parts import BOUNDS, WIDTHS, Bar, Drawing, Fact, Figure, PageTable, TableCell, line, shape
from meshloom.report.html.ranking import opener
from meshloom.report.language_model import LanguageModelRow
from meshloom.report.overview import limit_of
from meshloom.report.words import counted, duration, joules, size

HEIGHT = 250
BATCHES = tuple(2**power for power in range(11))


def serving_facts(row: LanguageModelRow) -> list[Fact]:
    formats = ", ".join(dict.fromkeys(row.formats.values()))
    facts = [
        Fact("A user's rate, modelled", f"{row.tokens_per_s_per_user:,.1f}", "tokens a second"),
        Fact("Throughput, modelled", f"{row.tokens_per_s:,.1f}", f"tokens a second, for {counted(row.batch, 'user')}"),
        Fact("First token, modelled", duration(row.ttft_ms * 1e3), f"after a prompt of {row.prompt:,}"),
        Fact("Weights", size(row.weight_bytes), f"{formats}; {size(row.kv_bytes)} of cache"),
    ]
    if row.joules_per_token is not None:
        facts.append(Fact("Energy, modelled", joules(row.joules_per_token * 1e6), "a token"))
    return facts


def throughput(row: LanguageModelRow, gbps: float) -> Figure:
    """A step reads the weights once and each user's cache, which gives DRAM's limit at any batch size."""
    latency = 1e3 / row.tokens_per_s_per_user
    filled = (row.prompt + (row.generate + 1) / 2) / (row.prompt + row.generate)
    least = latency * row.pct_of_roofline / 100
    cache = min(least, row.kv_bytes * filled / (row.chips * gbps * 1e6))
    limits = {users: least + cache * (users / row.batch - 1) for users in sorted({*BATCHES, row.batch})}
    rates, drawings = {users: users * 1e3 / time for users, time in limits.items()}, []
    for screens, width in WIDTHS.items():
        x = Scale(min(latency, limits[1]) / 1.5, 1.5 * max(latency, *limits.values()), 46, width - 10, logarithmic=True)
        y = Scale(
            min(row.tokens_per_s, rates[1]) / 2,
            2 * max(row.tokens_per_s, *rates.values()),
            HEIGHT - 38,
            24,
            logarithmic=True,
        )
        shapes = [
            *x_axis(x, y.end, y.start, "milliseconds between a user's tokens"),
            *y_axis(y, x.start, x.end, "tokens a second"),
            shape("path", "ceiling", d=line(*((x(limits[users]), y(rates[users])) for users in limits))),
        ]
        for users, time in limits.items():
            tip = f"DRAM's limit for {counted(users, 'user')}: {duration(time * 1e3)}, {rates[users]:,.0f} a second"
            shapes.append(shape("circle", "edge", tip=tip, cx=x(time), cy=y(rates[users]), r=3))
        tip = f"This run: {duration(latency * 1e3)} a token, {row.tokens_per_s:,.1f} a second"
        shapes.append(shape("circle", "mark compute", tip=tip, cx=x(latency), cy=y(row.tokens_per_s), r=6))
        drawings.append(Drawing(width, HEIGHT, shapes, screens))
    sentence = (
        f"More users share each read of the weights, and each waits longer. With {counted(row.batch, 'user')}, this "
        f"run reaches {row.pct_of_roofline:.0f}% of what DRAM bandwidth allows."
    )
    legend = [("compute", "this run"), ("ceiling", f"DRAM's limit, from 1 to {max(limits):,} users")]
    note = "The line takes every step to read the weights that this run's do, and the caches to fit."
    return Figure(
        "wide roofline", "Throughput against latency", "modelled", sentence, drawings, legend=legend, note=note
    )


def blocks(entries: Sequence[Entry], panels: dict[int, int]) -> Figure:
    longest = max(entry.row.time_us for entry in entries) or 1
    lines: list[list[TableCell]] = [
        [
            opener(row.name, design, panels),
            Bar(row.time_us / longest, row.bound),
            *(duration(row.time_us), f"{row.details['runs']:,.4g}", size(row.dram_bytes), limit_of(row)),
        ]
        for row, design, *_ in entries
    ]
    sentence = "Each distinct block, with how often it runs for the prompt, or for one token."
    table = PageTable(["block", "", "time", "runs", "DRAM", "limit"], lines)
    return Figure("wide layers", "Blocks", "modelled", sentence, table=table, legend=BOUNDS)
