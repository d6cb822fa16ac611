"""What the terminal's forms share: labelled facts under a headline, and aligned tables."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from meshloom.errors import printable
from meshloom.report.what_if import listed
from meshloom.report.words import (
    agreement,
    area,
    energy_shares,
    joules,
    shares,
    watts,
)


def labelled(facts: Iterable[tuple[str, str]]) -> Iterator[str]:
    return (f"  {label:12}{text}" for label, text in facts)


def leading_facts(whole: Any, limited_by: str) -> Iterator[tuple[str, str]]:
    """What limits a row or a network's total, and how any simulation went."""
    yield "limited by", limited_by
    yield "what if", listed(whole.what_if)
    if run := whole.simulation:
        result = "" if getattr(run, "result", None) is None else f"; result {run.result}"
        yield "simulated", f"{run.cycles:,} cycles; {agreement(run.matches_reference, run.max_error)}{result}"
        if run.reason and run.matches_reference:
            yield "warning", run.reason


def energy_facts(priced: Any) -> Iterator[tuple[str, str]]:
    """Of a row or a network's total."""
    if priced.energy:
        spent = f"{joules(priced.energy_uj)} at {watts(priced.power_w or 0)}"
        yield "energy", f"{spent}, modelled: {energy_shares(priced.energy)}"
    if priced.area:
        yield "chip area", f"{area(priced.area_mm2)}, modelled: {shares(priced.area)}"


def table(header: Sequence[str], lines: Sequence[Sequence[str]], left: int = 1) -> Iterator[str]:
    """The first `left` columns are aligned left, and the others right."""
    cells = [[printable(cell) for cell in line] for line in (header, *lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        padded = (
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        yield "  ".join(padded).rstrip()
