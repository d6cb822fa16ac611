"""The accesses of a nest, and what keeps a loop's iterations in order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

from meshloom.analysis import dependence
from meshloom.errors import Span
from meshloom.mapping.lowering.linear import Form, Forms
from meshloom.mapping.lowering.nest import Item, NestCarry, NestLoop, NestValue, Put, around, depth, walk


@dataclass(frozen=True, eq=False)
class NestAccess:
    item: NestValue | Put
    array: str
    index: tuple[Form, ...]
    forms: Forms

    @property
    def writes(self) -> bool:
        return isinstance(self.item, Put)

    @cached_property
    def reference(self) -> dependence.Subscripts[NestValue]:
        return dependence.Subscripts(self.index, tuple(loop.index for loop in around(self.item.scope)))

    @cached_property
    def pattern(self) -> str:
        """All that a dependence test looks at."""
        return " ".join([*map(self.forms.text, self.index), "in", *map(self.forms.name, self.reference.loops)])


class Hindrance(NamedTuple):
    """What keeps a loop's iterations in order."""

    what: str
    span: Span

    @classmethod
    def of_store(cls, store: NestAccess) -> "Hindrance":
        return cls(f"the store to {store.array}", store.item.span)

    @classmethod
    def of_carry(cls, carry: NestCarry) -> "Hindrance":
        return cls(f"the recurrence of {carry.variable}", carry.value.span)

    @classmethod
    def of_condition(cls, loop: NestLoop) -> "Hindrance":
        return cls("the condition of the loop", loop.span)

    def __str__(self) -> str:
        return f"{self.what} on line {self.span.line}" if self.span.line else self.what


def accesses(items: Iterable[Item], forms: Forms) -> Iterator[NestAccess]:
    for item in items:
        if isinstance(item, Put):
            yield NestAccess(item, item.array, tuple(map(forms.of, item.index)), forms)
        elif isinstance(item, NestValue) and item.op == "load":
            yield NestAccess(item, item.detail, tuple(map(forms.of, item.args)), forms)


def _conflict(a: NestAccess, b: NestAccess) -> bool:
    return a.array == b.array and (a.writes or b.writes)


def may_alias(a: NestAccess, b: NestAccess, forms: Forms) -> bool:
    """Whether one of the two writes, and they may meet within one iteration of all the loops around both."""
    if not _conflict(a, b):
        return False
    shared = sum(first is second for first, second in zip(a.reference.loops, b.reference.loops, strict=False))
    if (key := (a.pattern, b.pattern, shared, False)) not in forms.answers:
        forms.answers[key] = dependence.meet(a.reference, b.reference, forms, shared)
    return bool(forms.answers[key])


def distance(a: NestAccess, b: NestAccess, loop: NestLoop, forms: Forms) -> int | None:
    """The fewest iterations of `loop` after which `b` may meet `a`, if one of them writes; None if it never does."""
    if not _conflict(a, b):
        return None
    if (key := (a.pattern, b.pattern, depth(loop) - 1, True)) not in forms.answers:
        forms.answers[key] = dependence.distance(a.reference, b.reference, forms, depth(loop) - 1)
    return forms.answers[key]


def memory_hindrance(loop: NestLoop, forms: Forms, in_step: bool = False) -> Hindrance | None:
    """A store that another iteration may see or overwrite. Iterations that run `in_step`, as lanes do, keep a
    dependence from one statement of an innermost loop to a later one."""
    in_step = in_step and not any(isinstance(item, NestLoop) for item in loop.body)
    if (loop, in_step) not in forms.hindered:
        pairs = combinations_with_replacement(accesses(walk(loop.body), forms), 2)
        meeting = (
            Hindrance.of_store(a if a.writes else b)
            for a, b in pairs
            if a.array == b.array and (distance(b, a, loop, forms) or (not in_step and distance(a, b, loop, forms)))
        )
        forms.hindered[loop, in_step] = next(meeting, None)
    found: Hindrance | None = forms.hindered[loop, in_step]
    return found


def carry_hindrance(loop: NestLoop) -> Hindrance | None:
    if not loop.bounds:
        return Hindrance.of_condition(loop)
    serial = [carry for carry in loop.carries if not carry.spreads]
    serial.sort(key=lambda carry: carry not in carry.next.carries)
    return Hindrance.of_carry(serial[0]) if serial else None


def hindrance(loop: NestLoop, forms: Forms, in_step: bool = True) -> Hindrance | None:
    """Why the loop's iterations cannot run side by side, if they cannot."""
    return carry_hindrance(loop) or memory_hindrance(loop, forms, in_step)
