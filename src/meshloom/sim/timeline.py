"""When each stage of a run was busy."""

from typing import NamedTuple


class StageTime(NamedTuple):
    """`spans` are the first intervals in which the stage was busy. It is stalled for the rest of [start, end]."""

    name: str
    phase: int
    level: int
    start: float
    end: float
    busy: float
    spans: tuple[tuple[float, float], ...]
