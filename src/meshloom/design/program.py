"""A stage's program: a nest of counters over waits, signals, moves and computes.

A stage issues its operations in order. An operation keeps the stage busy while it streams, and its results land
some latency later. A signal does not hold the stage up, and leaves once all that was issued before it has landed.
"""

from collections.abc import Iterator
from typing import Literal

from meshloom.design.access import Range
from meshloom.design.blocks import Move, Product
from meshloom.design.cells import Compute
from meshloom.design.cgra import CgraOp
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
    """`counter` runs from 0 to count - 1. Counters whose bounds come from data are inside a `Compute`."""

    counter: str
    count: int
    body: tuple["Op", ...]


class When(Node, frozen=True):
    range: Range
    body: tuple["Op", ...]


Op = Loop | When | Wait | Signal | Move | Product | Compute | TensixOp | GroupOp | CgraOp


def leaves(program: tuple[Op, ...]) -> Iterator[Op]:
    """Every operation in a program's text, without the loops and conditions around it."""
    for op in program:
        if isinstance(op, Loop | When):
            yield from leaves(op.body)
        else:
            yield op
