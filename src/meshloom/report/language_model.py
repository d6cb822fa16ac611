"""A language model's figures, and their form in the terminal."""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from meshloom.report.row import WorkloadRow
from meshloom.report.terminal import labelled
from meshloom.report.words import counted, duration, size


class LanguageModelRow(msgspec.Struct, frozen=True):
    """docs/language-models.md describes each field."""

    shown: Literal["design", "vendor"]
    chips: int
    pipeline: int
    batch: int
    prompt: int
    generate: int
    formats: dict[str, str]
    ttft_ms: float
    tokens_per_s_per_user: float
    tokens_per_s: float
    weight_bytes: int
    kv_bytes: int
    dram_bytes_per_step: int
    pct_of_roofline: float
    prefill_limited_by: str
    decode_limited_by: str
    joules_per_token: float | None
    generated: list[int] | None
    simulated_cycles: int | None
    notes: tuple[str, ...]


SHOWN = {
    "design": "meshloom's own design, which no measurement has checked",
    "vendor": "as the vendor's runtime runs it, by constants fitted to published measurements",
}


def language_model(name: str, target: str, row: LanguageModelRow, blocks: Sequence[WorkloadRow]) -> Iterator[str]:
    system = f"{row.chips} x {target}" if row.chips > 1 else target
    rate = f"{row.tokens_per_s_per_user:,.1f} tokens a second a user"
    yield f"{name} on {system}: {rate}, the first after {duration(row.ttft_ms * 1e3)} (modelled)"
    yield from labelled(_facts(row, blocks))


def _facts(row: LanguageModelRow, blocks: Sequence[WorkloadRow]) -> Iterator[tuple[str, str]]:
    yield "shown", SHOWN[row.shown]
    stages = f"; {row.pipeline} pipeline stages" if row.pipeline > 1 else ""
    yield "asked", f"{counted(row.batch, 'user')}, each with {row.prompt:,} tokens in and {row.generate:,} out{stages}"
    formats = {*row.formats.values()}
    yield "formats", formats.pop() if len(formats) == 1 else ", ".join(map("=".join, row.formats.items()))
    yield "memory", f"{size(row.weight_bytes)} of weights, {size(row.kv_bytes)} of cache"
    yield "prefill", row.prefill_limited_by
    yield "decode", row.decode_limited_by
    traffic = f"{size(row.dram_bytes_per_step)} of DRAM traffic a step"
    yield (
        "throughput",
        f"{row.tokens_per_s:,.1f} tokens a second; {traffic}, {row.pct_of_roofline:.0f}% of the roofline",
    )
    if row.joules_per_token is not None:
        yield "energy", f"{row.joules_per_token:.3g} J a token"
    if row.generated is not None:
        yield "generated", f"{','.join(map(str, row.generated))} (simulated, in {row.simulated_cycles:,} cycles)"
    unproved = [f"{block.name} ({block.certificate_omitted})" for block in blocks if not block.certificate]
    yield "certificate", f"none for {', '.join(unproved)}" if unproved else f"proved: all {len(blocks)} blocks"
    yield from (("note", note) for note in row.notes)
