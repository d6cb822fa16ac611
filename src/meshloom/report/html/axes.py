"""Scales and axes for the plots."""

from collections.abc import Callable, Iterable, Iterator
from math import ceil, floor, log10
from typing import NamedTuple

from meshloom.report.html.parts import Shape, line, shape

MAX_TICKS = 6


class Scale(NamedTuple):
    """Takes values from `low` to `high` to places from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        low, high, at = (log10(each) if self.logarithmic else each for each in (self.low, self.high, value))
        return self.start + (self.end - self.start) * (at - low) / (high - low)

    def ticks(self) -> list[float]:
        """Round values: 1, 2 and 5 times a power of ten, or their multiples."""
        if not self.logarithmic:
            least = (self.high - self.low) / MAX_TICKS
            step = next(step for each in (1, 2, 5, 10) if (step := each * 10.0 ** floor(log10(least))) >= least)
            return [step * count for count in range(ceil(self.low / step), floor(self.high / step) + 1)]
        powers = range(floor(log10(self.low)), ceil(log10(self.high)) + 1)
        for digits in ((1, 2, 5), (1, 3), (1,)):
            ticks = [tick for p in powers for digit in digits if self.low <= (tick := digit * 10.0**p) <= self.high]
            if len(ticks) <= MAX_TICKS:
                break
        return ticks[:: ceil(len(ticks) / MAX_TICKS) or 1]


def spanning(values: Iterable[float], start: float, end: float) -> Scale:
    """A scale with room round `values`: from zero, or logarithmic where they differ more than tenfold."""
    ordered = sorted(values)
    low, high = ordered[0], ordered[-1]
    if 0 < low < high / 10:
        return Scale(low / 1.5, high * 1.5, start, end, logarithmic=True)
    return Scale(0, 1.1 * high or 1, start, end)


def brief(value: float) -> str:
    """Three digits and an SI prefix."""
    for prefix, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * scale:
            return f"{value / scale:.3g}{prefix}"
    return f"{value:.3g}"


def x_axis(x: Scale, top: float, bottom: float, title: str, label: Callable[[float], str] = brief) -> Iterator[Shape]:
    yield shape("path", "grid", d="".join(line((x(tick), top), (x(tick), bottom)) for tick in x.ticks()))
    yield shape("path", "axis", d=line((x.start, bottom), (x.end, bottom)))
    yield from (shape("text", "middle", label(tick), x=x(tick), y=bottom + 15) for tick in x.ticks())
    yield shape("text", "middle", title, x=(x.start + x.end) / 2, y=bottom + 32)


def y_axis(y: Scale, left: float, right: float, title: str, label: Callable[[float], str] = brief) -> Iterator[Shape]:
    yield shape("path", "grid", d="".join(line((left, y(tick)), (right, y(tick))) for tick in y.ticks()))
    yield from (shape("text", "end", label(tick), x=left - 6, y=y(tick) + 4) for tick in y.ticks())
    yield shape("text", "start", title, x=0, y=y.end - 10)
