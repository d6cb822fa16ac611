"""Each loop's expected iterations, for the model and for choosing which contexts stay resident."""

from collections.abc import Mapping

from meshloom.analysis.trip_counts import TripCounter
from meshloom.design.cgra import LoopCounts
from meshloom.ir.arguments import Argument
from meshloom.ir.function import Function
from meshloom.mapping.lowering.nest import Nest, NestLoop, loops

TOP = LoopCounts(1, 1, 1)

_HOW = {"run": "as often as with these arguments", "guess": "a guessed number of times: no run counted them"}


def count_turns(
    function: Function, nest: Nest, args: Mapping[str, Argument]
) -> tuple[dict[NestLoop | None, LoopCounts], list[str]]:
    """The counts of each loop, and what they assume."""
    counter = TripCounter(function, args)
    turns: dict[NestLoop | None, LoopCounts] = {None: TOP}
    lines: dict[str, dict[str, None]] = {}
    for loop in loops(nest.body):
        counts = counter.of(loop.number)
        turns[loop] = LoopCounts(turns[loop.scope].total, counts.entries, counts.total(), counts.counted == "guess")
        lines.setdefault(counts.counted, {})[str(loop.span.line)] = None
    return turns, [f"the loops at line {', '.join(lines[how])} turn {_HOW[how]}" for how in _HOW if how in lines]
