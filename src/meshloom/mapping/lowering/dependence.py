"""Which accesses may touch the same element. What cannot be shown independent is dependent."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import gcd, inf
from typing import NamedTuple

from meshloom.errors import Span
from meshloom.ir.rounding import ceil_div
from meshloom.mapping.lowering.linear import Form, Forms
from meshloom.mapping.lowering.nest import Item, Loop, Put, Value, around, walk


@dataclass(frozen=True, eq=False)
class Access:
    item: Value | Put
    array: str
    index: tuple[Form, ...]

    @property
    def writes(self) -> bool:
        return isinstance(self.item, Put)


class Hindrance(NamedTuple):
    """What keeps a loop's iterations in order."""

    what: str
    span: Span

    def __str__(self) -> str:
        return f"{self.what} on line {self.span.line}" if self.span.line else self.what


def accesses(items: Iterable[Item], forms: Forms) -> Iterator[Access]:
    for item in items:
        if isinstance(item, Put):
            yield Access(item, item.array, tuple(map(forms.of, item.index)))
        elif isinstance(item, Value) and item.op == "load":
            yield Access(item, item.detail, tuple(map(forms.of, item.args)))


def may_alias(a: Access, b: Access, forms: Forms) -> bool:
    """Whether one of the two writes, and they may ever meet."""
    if a.array != b.array or not (a.writes or b.writes):
        return False
    for first, second in zip(a.index, b.index, strict=True):
        (a_low, a_high), (b_low, b_high) = forms.interval(first), forms.interval(second)
        divisor = gcd(*first.terms.values(), *second.terms.values())
        if a_high < b_low or b_high < a_low or (divisor and (first.const - second.const) % divisor):
            return False
    return True


def distance(a: Access, b: Access, loop: Loop, forms: Forms) -> int | None:
    """The fewest iterations of `loop`, either way, between two that may conflict; None if no two do."""
    if not may_alias(a, b, forms):
        return None
    shared = [each.index for each in around(loop) if each.bounds]
    least = 1
    for first, second in zip(a.index, b.index, strict=True):
        stride = abs(first.terms.get(loop.index, 0) * loop.step) if loop.bounds else 0
        if not stride or any(first.terms.get(index) != second.terms.get(index) for index in shared):
            continue
        (a_low, a_high), (b_low, b_high) = (forms.interval(form.without(shared)) for form in (first, second))
        low, high = a_low - b_high, a_high - b_low
        if inf in (-low, high):
            continue
        fewest, most = ceil_div(int(low), stride), int(high) // stride
        if fewest > most or fewest == most == 0:
            return None
        least = max(least, fewest, -most)
    return least


def memory_hindrance(loop: Loop, forms: Forms) -> Hindrance | None:
    """A store that another iteration may see or overwrite."""
    inside = list(accesses(walk(loop.body), forms))
    for a, b in combinations_with_replacement(inside, 2):
        if distance(a, b, loop, forms):
            return Hindrance(f"the store to {a.array}", (a if a.writes else b).item.span)
    return None


def carry_hindrance(loop: Loop) -> Hindrance | None:
    if not loop.bounds:
        return Hindrance("the condition of the loop", loop.span)
    serial = [carry for carry in loop.carries if not carry.spreads]
    serial.sort(key=lambda carry: carry not in carry.next.carries)
    return Hindrance(f"the recurrence of {serial[0].variable}", serial[0].value.span) if serial else None


def hindrance(loop: Loop, forms: Forms) -> Hindrance | None:
    """Why the loop's iterations cannot run side by side, if they cannot."""
    return carry_hindrance(loop) or memory_hindrance(loop, forms)
