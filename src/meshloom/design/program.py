"""A stage's program: a nest of counters over waits, signals, moves and computes.

A stage issues its operations in order. An operation keeps the stage busy while it streams, and its results land
some latency later. A signal does not hold the stage up, and leaves once all that was issued before it has landed.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Literal

from meshloom.design.access import Affine, Range
from meshloom.design.blocks import Move, Product
from meshloom.design.cells import Compute
from meshloom.design.cgra import Modulo
from meshloom.design.tensix import TensixOp
from meshloom.design.tensix_groups import GroupOp
from meshloom.ir.record import Node

Side = Literal["token", "credit"]


class Wait(Node, frozen=True):
    """Takes `count` tokens (as a reader) or credits (as the writer) from the phase's channel number `channel`."""

    channel: int
    side: Side
    count: int = 1


class Signal(Node, frozen=True):
    """Gives `count` tokens (as the writer) or credits (as a reader)."""

    channel: int
    side: Side
    count: int = 1


class Loop(Node, frozen=True):
    """`counter` runs from 0 to count - 1. Counters whose bounds come from data are inside a `Compute`.

    A Tensix group leaves out each iteration in which one of the `guards` is negative. Those are forms of the counters
    and of the graph's scalars, whose names have a "$" in front.
    """

    counter: str
    count: int
    body: tuple["Op", ...]
    guards: tuple[Affine, ...] = ()

    def iterations(self, values: Mapping[str, int]) -> range:
        """Those that run, at these values of the outer counters and the scalars."""
        start, stop = 0, self.count
        for guard in self.guards:
            rest, step = guard.without([self.counter]).at(values), guard.coefficient(self.counter)
            if step > 0:
                start = max(start, -(rest // step))
            else:
                stop = min(stop, rest // -step + 1 if step else stop * (rest >= 0))
        return range(start, max(start, stop))

    def ranges(self, outer: Mapping[str, range]) -> Iterator[dict[str, range]]:
        """The values of the counters in its body, as boxes that do not overlap."""
        names = sorted({name for guard in self.guards for name in guard.unknowns} - {self.counter})
        for values in product(*(outer[name] for name in names)):
            fixed = dict(zip(names, values, strict=True))
            yield {
                **outer,
                **{name: range(at, at + 1) for name, at in fixed.items()},
                self.counter: self.iterations(fixed),
            }


def as_unknowns(scalars: Mapping[str, float]) -> dict[str, int]:
    """The integers among a graph's scalars, as guards and masks name them."""
    return {f"${name}": int(value) for name, value in scalars.items() if float(value).is_integer()}


class When(Node, frozen=True):
    range: Range
    body: tuple["Op", ...]


Op = Loop | When | Wait | Signal | Move | Product | Compute | TensixOp | GroupOp | Modulo


def counted(program: tuple[Op, ...], counts: dict[str, int]) -> Iterator[tuple[Op, dict[str, int]]]:
    """Each operation, with the counts of the loops around it, outermost first. A `When` is given whole."""
    for op in program:
        if isinstance(op, Loop):
            yield from counted(op.body, counts | {op.counter: op.count})
        else:
            yield op, counts


def leaves(program: tuple[Op, ...]) -> Iterator[Op]:
    """Every operation in a program's text, without the loops and conditions around it."""
    for op in program:
        if isinstance(op, Loop | When):
            yield from leaves(op.body)
        else:
            yield op
