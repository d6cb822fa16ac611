"""Stops a reference run that will not end, or not within its steps, long before it has used them up.

Work is counted in operations, weighted so that ten million take under a second. No clock is read, so the same
program always gets the same answer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from meshloom.errors import BadInput, Span
from meshloom.ir.limits import out_of_steps

FIRST_LOOK = 2**16
IDLE_WORK = 10_000_000
IDLE_WORK_PER_ELEMENT = 100

_SLACK = 4  # later iterations may be cheaper than those seen so far
_QUICKER = 1.2


def stuck(span: Span) -> BadInput:
    return BadInput("this loop never ends: nothing that it tests makes progress", span)


@dataclass
class _Gauge:
    """The gap between the two sides of one comparison."""

    least: float = math.inf
    last: float = math.inf
    best_pace: float = 0
    is_closing: bool = False

    def is_promising(self, gap: float, steps: int, left: int) -> bool:
        """Whether the gap keeps falling, either fast enough to close in time or faster than ever."""
        self.is_closing = gap < self.last == self.least < math.inf
        pace = (self.last - gap) / max(steps, 1) if self.is_closing else 0
        is_quicker = pace > _QUICKER * self.best_pace
        self.last, self.least, self.best_pace = gap, min(gap, self.least), max(pace, self.best_pace)
        return self.is_closing and (is_quicker or gap <= pace * left * _SLACK)


class Watchdog:
    """Looks at one run of one loop, less and less often.

    The loop may do only so much work that shows no progress, unless the watchdog is `patient`.
    """

    def __init__(self, span: Span, budget: int, began: int, elements: int, patient: bool) -> None:
        self.span, self.budget, self.began = span, budget, began
        self.allowance = max(IDLE_WORK, IDLE_WORK_PER_ELEMENT * elements)
        self.idle, self.patient = 0, patient
        self.gauges: dict[int, _Gauge] = {}
        self.last: tuple[int, int, object] | None = None

    def look(self, work: int, left: int, gaps: Sequence[float], state: object) -> int:
        """Returns the work at which to look again.

        `left` is the steps that remain, and `gaps` has the distance between the sides of each of the loop's
        comparisons. `state` is all that decides whether the loop goes on, or None if that is not known.
        """
        work_then, left_then, state_then = self.last or (work, left, None)
        self.last = work, left, state
        if state is not None and state == state_then:
            raise stuck(self.span)
        gauges = [self.gauges.setdefault(number, _Gauge()) for number in range(len(gaps))]
        promising = [gauge.is_promising(gap, left_then - left, left) for gauge, gap in zip(gauges, gaps, strict=True)]
        wait = max(FIRST_LOOK, (work - self.began) // 2)
        if any(promising) or self.patient:
            return work + wait
        self.idle += work - work_then
        if self.idle < self.allowance:
            return work + min(wait, self.allowance - self.idle)
        if any(gauge.is_closing for gauge in gauges):
            raise out_of_steps(self.budget, self.span)
        raise BadInput(
            f"this loop is no nearer its end after the limit of {self.allowance:,} operations; "
            "if it does end, give it a counter and a bound, or use `meshloom run --patient`",
            self.span,
        )


def gap(one: object, other: object) -> float:
    """How far apart two numbers are. Anything else is infinitely far."""
    if not isinstance(one, int | float) or not isinstance(other, int | float):
        return math.inf
    try:
        distance = abs(one - other)
    except OverflowError:
        return math.inf
    return distance if distance < 1e300 else math.inf
