"""Counts a phase's events as they happen. The model counts the same ones from the design's text."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from meshloom.design import events
from meshloom.design.access import Pin
from meshloom.design.design import Phase

if TYPE_CHECKING:
    from meshloom.sim.run import Run

EVENTS = "events"
"""The key of the counts in a run's notes."""


class EventCounters:
    """A handler adds to `counts` and `sent`, at once or in a function of `at_end`."""

    def __init__(self, phase: Phase, notes: dict[str, Any]) -> None:
        self.counts: dict[str, float] = notes.setdefault(EVENTS, defaultdict(float))
        self.sent: dict[tuple[str, Pin], float] = defaultdict(float)
        """The bytes that leave each output, by its network."""
        self.at_end: list[Callable[[], None]] = []
        self._phase = phase

    def worked(self, op: str, count: float, width: int = 32) -> None:
        for name in events.operations(op, "fp32", f"int{width}"):
            self.counts[name] += count

    def touched(self, size: float, writes: bool) -> None:
        self.counts[events.SRAM_WRITE if writes else events.SRAM_READ] += size

    def finish(self) -> None:
        for function in self.at_end:
            function()
        for net in self._phase.nets:
            if net.route and not net.join and (size := self.sent.get((net.network, net.root))):
                self.counts[events.HOPS] += size * len({net.route.entry, *(end for _, end in net.route.links)})


def counted(run: "Run") -> dict[str, int]:
    total: Counter[str] = Counter(run.notes.get(EVENTS, {}))
    for call in run.calls:
        total.update(counted(call))
    return {name: round(count) for name, count in sorted(total.items()) if round(count)}
