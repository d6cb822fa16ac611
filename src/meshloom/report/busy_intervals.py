"""What is known of a stage's time, for the timeline and the trace."""

from typing import NamedTuple

from meshloom.sim.timeline import StageTime


class Rest(NamedTuple):
    """The part of a stage's run that has no intervals. Only the `share` of it that was busy is known."""

    start: float
    end: float
    share: float


def recorded(stage: StageTime, limit: int | None = None) -> tuple[tuple[tuple[float, float], ...], Rest | None]:
    """At most `limit` busy intervals, and the rest of the run unless the stage did nothing but stall in it."""
    spans = stage.spans[:limit]
    left = stage.busy - sum(end - start for start, end in spans)
    since = spans[-1][1] if spans else stage.start
    if left <= 1e-9 * stage.end or since >= stage.end:
        return spans, None
    return spans, Rest(since, stage.end, min(1.0, left / (stage.end - since)))
