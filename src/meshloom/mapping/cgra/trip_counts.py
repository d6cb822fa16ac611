"""Each loop's expected iterations, for the model and for choosing which contexts stay resident."""

from collections.abc import Mapping

from meshloom.analysis.trip_counts import TripCounter
from meshloom.design.cgra import LoopCounts
from meshloom.ir.arguments import ArgumentValue
from meshloom.ir.function import Function
from meshloom.mapping.lowering.nest import Nest, NestLoop, loops

RUN_ONCE = LoopCounts(1, 1, 1)
"""Of the code outside every loop."""

_HOW = {"run": "as often as with these arguments", "guess": "a guessed number of times: no run counted them"}


def trip_counts_of(
    function: Function, nest: Nest, args: Mapping[str, ArgumentValue]
) -> tuple[dict[NestLoop | None, LoopCounts], list[str]]:
    """The counts of each loop, and what they assume."""
    counter = TripCounter(function, args)
    trip_counts: dict[NestLoop | None, LoopCounts] = {None: RUN_ONCE}
    lines: dict[str, dict[str, None]] = {}
    for loop in loops(nest.body):
        counts = counter.of(loop.number)
        trip_counts[loop] = LoopCounts(
            trip_counts[loop.scope].total, counts.entries, counts.total(), counts.counted == "guess"
        )
        lines.setdefault(counts.counted, {})[str(loop.span.line)] = None
    return trip_counts, [
        f"the loops at line {', '.join(lines[how])} iterate {_HOW[how]}" for how in _HOW if how in lines
    ]
