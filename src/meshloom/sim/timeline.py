"""When each stage of a run was busy."""

from typing import NamedTuple


class Stall(NamedTuple):
    """A stage waited so many `cycles` in all for `what`, and longest from `start` to `end`."""

    what: str
    cycles: float
    start: float
    end: float


class StageTime(NamedTuple):
    """`spans` are the first intervals in which the stage was busy. It is stalled for the rest of [start, end], and
    `stall` is what it waited for most."""

    name: str
    phase: int
    level: int
    start: float
    end: float
    busy: float
    spans: tuple[tuple[float, float], ...]
    stall: Stall | None = None

    def later(self, cycles: float, phases: int) -> "StageTime":
        """The same, after so many cycles and phases of other work."""
        spans = tuple((start + cycles, end + cycles) for start, end in self.spans)
        stall = self.stall and self.stall._replace(start=self.stall.start + cycles, end=self.stall.end + cycles)
        start, end = self.start + cycles, self.end + cycles
        return self._replace(phase=self.phase + phases, start=start, end=end, spans=spans, stall=stall)
