"""A loop nest in single-assignment form, before placement.

It means what `design.cells` means: both sides of a condition are computed, and a fault counts only once it reaches a
carry, an enabled store or loop, a check or an output.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, TypeGuard

from meshloom.errors import Span
from meshloom.ir.ops import Kind

_serials = count()


@dataclass(eq=False, repr=False, slots=True)
class NestValue:
    """An operation of `ir.ops.OPS` on `args`, or one of these, with its `detail`:

    "const" (the number), "argument" (its name), "index" (the `NestLoop`), "carry" and "final" (the `NestCarry`),
    "load" (the array; `args` is the index), "fold" (the operation and the lanes), "instance" (which one `args[0]` is
    taken from).

    `scope` is the innermost loop in which it changes, and `carries` are those that it depends on there. A load
    with a `fill` gives that outside its array.
    """

    op: str
    args: tuple["NestValue", ...]
    kind: Kind
    span: Span
    scope: "NestLoop | None"
    detail: Any = None
    carries: frozenset["NestCarry"] = frozenset()
    serial: int = field(default_factory=lambda: next(_serials))
    fill: int | float | None = None

    @property
    def constant(self) -> int | float | None:
        return self.detail if self.op == "const" else None


@dataclass(eq=False, repr=False, slots=True)
class Put:
    """A store, unless `guard` is 0."""

    array: str
    index: tuple[NestValue, ...]
    value: NestValue
    guard: NestValue
    span: Span
    scope: "NestLoop | None"


@dataclass(eq=False, repr=False, slots=True)
class Assertion:
    """Stops the run with `message` when `condition` is 0."""

    condition: NestValue
    message: str
    span: Span


@dataclass(eq=False, repr=False)
class NestCarry:
    """`value` is `init` in a loop's first iteration and then the last `next`; `final` is what it is after the loop.

    One that `spreads` may be kept apart for each lane and instance, and merged afterwards.
    """

    variable: str
    loop: "NestLoop"
    init: NestValue
    role: Literal["variable", "partial", "stamp"] = "variable"
    spreads: bool = False
    value: NestValue = field(init=False)
    next: NestValue = field(init=False)
    final: NestValue = field(init=False)


@dataclass(eq=False, repr=False)
class NestLoop:
    """Source loop `number`, skipped where `guard` is 0. A For has `bounds` and a `step`. A While goes on until
    `again` is 0, and its `index` only stands for its iterations in the dependence analysis."""

    number: int
    scope: "NestLoop | None"
    guard: NestValue
    span: Span
    bounds: tuple[NestValue, ...] = ()
    step: int = 1
    again: NestValue | None = None
    carries: list[NestCarry] = field(default_factory=list)
    body: list["Item"] = field(default_factory=list)
    index: NestValue = field(init=False)

    @property
    def recurring(self) -> list[NestValue]:
        """What starts its carries, moves them on, and decides whether it goes on."""
        return [*(value for each in self.carries for value in (each.init, each.next)), *filter(None, [self.again])]


Item = NestValue | Put | Assertion | NestLoop


@dataclass(frozen=True)
class Nest:
    """`body` holds the effects in the source's order: stores, checks, loops, and loads of arrays that are written.
    `order.ordered` adds the cells. `fixed` are the arguments that bounds and indexes take as constants."""

    body: list[Item]
    outputs: dict[str, NestValue]
    fixed: dict[str, int]

    @property
    def tops(self) -> list[NestLoop]:
        """The outermost loops."""
        return [item for item in self.body if isinstance(item, NestLoop)]


def is_access(item: Item) -> TypeGuard[NestValue | Put]:
    return isinstance(item, Put) or (isinstance(item, NestValue) and item.op == "load")


def around(scope: NestLoop | None) -> list[NestLoop]:
    """`scope` and the loops outside it, outermost first."""
    return [*around(scope.scope), scope] if scope else []


def depth(scope: NestLoop | None) -> int:
    return depth(scope.scope) + 1 if scope else 0


def walk(body: Iterable[Item]) -> Iterator[Item]:
    """Every item in the order of the text, a loop before its body."""
    for item in body:
        yield item
        if isinstance(item, NestLoop):
            yield from walk(item.body)


def loops(body: Iterable[Item]) -> list[NestLoop]:
    return [item for item in walk(body) if isinstance(item, NestLoop)]


def inputs(item: Item) -> tuple[NestValue, ...]:
    """What an item reads. For a loop that is what starts it, without its carries and body."""
    match item:
        case NestValue():
            return item.args
        case Put():
            return (*item.index, item.value, item.guard)
        case Assertion():
            return (item.condition,)
    return (*item.bounds, item.guard)


def upstream(roots: Iterable[NestValue], keep: Callable[[NestValue], bool] = lambda value: True) -> list[NestValue]:
    """The roots and their operands, as far as `keep` holds, each after those that it reads."""
    found: set[NestValue] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        if value not in found and keep(value):
            found.add(value)
            pending += value.args
    return sorted(found, key=lambda value: value.serial)
