"""Counts a LOGOS run's steps and work, and lets a `Watchdog` look at a loop that goes on for long."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from meshloom.errors import BadInput, Span
from meshloom.frontend.logos.values import Seq, WrappingWord
from meshloom.interp.watchdog import Watchdog, gap
from meshloom.ir.limits import MAX_ELEMENTS, out_of_steps

CallFrame = list[Any]
Closure = Callable[[CallFrame], Any]


class Meter:
    """`main` is the frame of Main."""

    def __init__(self, steps: int, patient: bool) -> None:
        self.patient = patient
        self.steps = self.left = steps
        self.work = 0
        self.main: CallFrame = []

    def spend(self, steps: int, work: int, span: Span) -> None:
        self.work += steps * work
        self.left -= steps
        if self.left < 0:
            raise out_of_steps(self.steps, span)

    def foresee(self, steps: int, span: Span) -> None:
        if steps > self.left:
            raise out_of_steps(self.steps, span)

    def weighed(self, meaning: Callable[..., Any]) -> Callable[..., Any]:
        """An operation whose work grows with its operands and its result."""

        def apply(*values: Any) -> Any:
            result = meaning(*values)
            self.work += 8 + _bulk(result) + (_bulk(values[0]) if values else 0)
            return result

        return apply


def _bulk(value: Any) -> int:
    kind = type(value)
    if kind is int:
        return int(value.bit_length() >> 8)
    if kind is Seq:
        return len(value) >> (0 if value.rank > 1 else 3)
    return len(value) >> 8 if kind is str else 8 * (kind is WrappingWord)


@dataclass(frozen=True)
class Lookout:
    """What there is to see of one loop: the sides of its comparisons, and the state that decides whether it goes on."""

    meter: Meter
    span: Span
    comparisons: list[tuple[Closure, Closure]]
    state: Closure = lambda _: None

    def watch(self, frame: CallFrame, began: int) -> Watchdog:
        held = frame if frame is self.meter.main else [*frame, *self.meter.main]
        return Watchdog(self.span, self.meter.steps, began, _elements(held), self.meter.patient)

    def look(self, watch: Watchdog, frame: CallFrame, iterations_left: float = math.inf) -> int:
        gaps = [iterations_left, *(_gap(frame, *sides) for sides in self.comparisons)]
        return watch.look(self.meter.work, self.meter.left, gaps, self.state(frame))


def _gap(frame: CallFrame, *sides: Closure) -> float:
    """Between two iterations, a comparison may have no value."""
    try:
        return gap(*(value.value if type(value := side(frame)) is WrappingWord else value for side in sides))
    except BadInput:
        return math.inf


def _elements(values: Iterable[Any]) -> int:
    """About how many items the variables hold, taking each row to be like the first."""
    total = 0
    for value in values:
        size = int(type(value) is Seq)
        while type(value) is Seq and value:
            size, value = size * len(value), value[0]
        total += size
    return min(total, MAX_ELEMENTS)
