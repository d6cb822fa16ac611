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

    def later(self, cycles: float, phases: int) -> "StageTime":
        """The same, after so many cycles and phases of other work."""
        spans = tuple((start + cycles, end + cycles) for start, end in self.spans)
        return self._replace(phase=self.phase + phases, start=self.start + cycles, end=self.end + cycles, spans=spans)
