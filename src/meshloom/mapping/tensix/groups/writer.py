"""Writes a group's sequential program: its loops, its circular buffers, and the waits and signals round their slots.

The program leaves sizes open: each loop says which dimension it is over, and each circular buffer which it holds.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.design.program import Loop, Op
from meshloom.design.tensix_groups import EXTREMES, DstSweep, Fill, FloatImmediate, Reduce, TileStep, Unpack, Vector
from meshloom.ir.precision import Precision
from meshloom.mapping.tensix.groups.windows import SlotFrame
from meshloom.mapping.tensix.wiring import pop, push, reserve, wait


class FramedBuffer(NamedTuple):
    """A circular buffer, whose channel has its place among the program's buffers for a number. A slot may hold
    only one of so many `pieces` of a block, which is `cut` along that dimension."""

    precision: Precision
    frame: SlotFrame
    depth: int
    cut: int | None = None
    pieces: int = 1

    def sides(self, blocks: Sequence[int]) -> tuple[int, int]:
        """The rows and columns of tiles that a slot holds, for these blocks along each dimension."""
        rows, columns = (1 if n is None else blocks[n] // (self.pieces if n == self.cut else 1) for n in self.frame)
        return rows, columns


@dataclass
class LoopBody:
    """The body of a loop. `blocks` names the buffer of each block that it holds."""

    counter: str = ""
    depth: int = 0
    ops: list[Op] = field(default_factory=list)
    blocks: dict[object, str] = field(default_factory=dict)
    held: list[str] = field(default_factory=list)


Open = Mapping[int, LoopBody]
"""The innermost open loop over each dimension."""


class ProgramWriter:
    """Only the `looped` dimensions get loops. `loops` has the dimension of each counter."""

    def __init__(self, looped: frozenset[int]) -> None:
        self.looped, self.root = looped, LoopBody()
        self.buffers: dict[str, FramedBuffer] = {}
        self.loops: dict[str, int] = {}

    def buffer(self, kind: str, precision: Precision, frame: SlotFrame, depth: int, *cut: int) -> str:
        self.buffers[name := f"{kind}{len(self.buffers)}"] = FramedBuffer(precision, frame, depth, *cut)
        return name

    def reserve(self, name: str) -> Op:
        return reserve(self._channel(name))

    def push(self, name: str) -> Op:
        return push(self._channel(name))

    def wait(self, name: str) -> Op:
        return wait(self._channel(name))

    def pop(self, name: str) -> Op:
        return pop(self._channel(name))

    def fill(self, scope: LoopBody, op: DstSweep) -> None:
        scope.ops += [self.reserve(op.buffer), op, self.push(op.buffer)]

    def fill_from(self, scope: LoopBody, source: str, op: DstSweep) -> None:
        """The operation uses up a slot of `source`."""
        scope.ops.append(self.wait(source))
        self.fill(scope, op)
        scope.ops.append(self.pop(source))

    def hold(self, scope: LoopBody, name: str) -> str:
        """Keeps a slot until the iteration ends."""
        scope.ops.append(self.wait(name))
        scope.held.append(name)
        return name

    def made(self, scope: LoopBody, precision: Precision, frame: SlotFrame, steps: list[TileStep]) -> str:
        """A new buffer, which holds what the steps make."""
        name = self.buffer("value", precision, frame, 1)
        self.fill(scope, sweep_of(name, steps))
        return self.hold(scope, name)

    def nest(self, over: Iterable[int], loops: Open, scope: LoopBody, body: Callable[[Open, LoopBody], None]) -> None:
        dimension, *rest = [each for each in over if each in self.looped] or [-1]
        if dimension < 0:
            return body(loops, scope)
        inner = LoopBody(f"i{len(self.loops)}", scope.depth + 1)
        self.loops[inner.counter] = dimension
        self.nest(rest, {**loops, dimension: inner}, inner, body)
        return scope.ops.append(Loop(inner.counter, 0, self.closed(inner)))

    def closed(self, scope: LoopBody) -> tuple[Op, ...]:
        return (*scope.ops, *map(self.pop, scope.held))

    def innermost(self, dimensions: Iterable[int], loops: Open) -> LoopBody:
        """Of the open loops over these dimensions."""
        around = (loops[each] for each in dimensions if each in loops)
        return max(around, key=lambda scope: scope.depth, default=self.root)

    def _channel(self, name: str) -> int:
        return list(self.buffers).index(name)


def sweep_of(buffer: str, steps: list[TileStep], accumulate: bool = False) -> DstSweep:
    """DST starts as zeros, so a register is cleared only if it has been used."""
    needed, used = [], -inf
    for step in steps:
        if step != Fill(step.register, FloatImmediate()) or step.register <= used:
            needed.append(step)
        used = max(used, step.register + isinstance(step, Reduce))
    return DstSweep(buffer, tuple(needed), accumulate)


def widened(sweep: DstSweep, registers: int) -> DstSweep:
    """A maximum or a minimum of several slots takes as many at once as DST has `registers`, and stores only once."""
    first, *rest = sweep.steps or [None]
    loads, ops = rest[::2], set(rest[1::2])
    if not (isinstance(first, Unpack) and loads[1:] and ops in [{Vector(op, 0, (0, 1))} for op in EXTREMES]):
        return sweep
    unpacks = [each for each in loads if isinstance(each, Unpack) and each.register == 1 and not each.add]
    if 2 * len(unpacks) != len(rest) or first.register:
        return sweep
    (fold,), steps = ops, list[TileStep]([first])
    assert isinstance(fold, Vector)
    for start in range(0, len(unpacks), registers - 1):
        some = [replace(each, register=n) for n, each in enumerate(unpacks[start : start + registers - 1], 1)]
        steps += [*some, replace(fold, operands=tuple(range(len(some) + 1)))]
    return replace(sweep, steps=tuple(steps))
