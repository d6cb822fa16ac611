"""A loop's source, with the lines that limit it marked."""

import re

from meshloom.design.design import Design
from meshloom.ir import walk
from meshloom.ir.function import Function
from meshloom.report.html.parts import Figure, SourceLine, shortened
from meshloom.report.row import WorkloadRow

MAX_SOURCE_LINES, MAX_LENGTH = 40, 400


def source(design: Design, row: WorkloadRow) -> Figure | None:
    """The marked lines are those that the row's limit names. A long file is cut to the part round the first."""
    function = design.workload
    if not (isinstance(function, Function) and function.source):
        return None
    lines = function.source.text.rstrip().expandtabs(4).split("\n")
    marked = list(dict.fromkeys(map(int, re.findall(r"\bline (\d{1,9})\b", row.limited_by))))
    centre = next(iter([*marked, *(loop.span.line for loop in walk.loops(function.body))]), 1)
    first = max(0, min(centre - MAX_SOURCE_LINES // 2, len(lines) - MAX_SOURCE_LINES))
    listing = [
        SourceLine(number, shortened(text, MAX_LENGTH), number in marked)
        for number, text in enumerate(lines[first : first + MAX_SOURCE_LINES], first + 1)
    ]
    places = " and ".join(f"line {number}" for number in marked)
    sentence = f"What limits it is marked: {places}." if marked else "No single line limits it."
    note = f"Lines {first + 1:,} to {listing[-1].number:,} of {len(lines):,}." if len(lines) > MAX_SOURCE_LINES else ""
    return Figure("wide source", "Source", "modelled", sentence, listing=listing, note=note)
