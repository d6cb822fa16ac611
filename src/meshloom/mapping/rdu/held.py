"""Buffers that hold a stretch of a tensor as it is stored, so that its words leave their tier only once."""

from collections.abc import Sequence
from typing import NamedTuple

from meshloom.design.access import Access, Affine, Box, LineGather, Pin
from meshloom.design.blocks import Move
from meshloom.design.design import Buffer
from meshloom.design.program import Op, Signal, Wait
from meshloom.design.roles import LINES
from meshloom.ir.layout import Digit, Layout
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.rdu.homes import MemoryEnd


class CopyReader(NamedTuple):
    """A stage, and its own copy of the buffer."""

    stage: int
    buffer: Buffer


def whole_slot(buffer: Buffer, slot: Affine) -> Box:
    return Box(buffer.name, (Affine(),) * 3, buffer.shape, slot)


def fill(
    phase: PhaseBuilder,
    end: MemoryEnd,
    readers: Sequence[CopyReader],
    box: Box,
    slot: Affine,
    lanes: int,
    level: int,
) -> tuple[int, int, list[Op]]:
    """A stage that multicasts `box` from `end` to every copy. Gives it, their channel, and its body."""
    name, buffers, source = f"fill {box.memory}", [reader.buffer for reader in readers], end.units
    pmus = [unit for buffer in buffers for unit in buffer.units]
    root, pins = phase.fill(name, source[-1], buffers)
    writes = tuple(Access(whole_slot(buffer, slot), pin) for buffer, pin in zip(buffers, pins, strict=True))
    stage = phase.stage(name, phase.units[source[-1]].kind, level, [*source, *pmus])
    stages, names = [reader.stage for reader in readers], [buffer.name for buffer in buffers]
    channel = phase.channel(name, stage, stages, names, source[-1], [buffer.units[-1] for buffer in buffers])
    move = Move((end.access(box, root),), writes, lanes)
    return stage, channel, [Wait(channel, "credit"), move, Signal(channel, "token")]


class HeldOperand:
    """Copies of the `words` that a small operand lies in, one for each of its `readers`. They are filled once."""

    def __init__(self, phase: PhaseBuilder, window: str, layout: Layout, words: int) -> None:
        self.phase, self.window, self.layout, self.shape = phase, window, layout, (1, 1, words)
        self.readers: list[CopyReader] = []

    def read(self, copy: Buffer, box: Box, pin: Pin) -> Access:
        return Access(whole_slot(copy, Affine()), pin, gather=LineGather(box, Affine(self.layout.offset)))

    def finish(self, source: MemoryEnd, lanes: int, level: int) -> int:
        """Gives the channel whose one token the readers wait for."""
        name, axes = self.window + LINES, tuple((Digit(size, 1),) for size in self.shape)
        self.phase.windows[name] = Layout(self.layout.tensor, axes, self.layout.offset)
        box = Box(name, (Affine(),) * 3, self.shape)
        stage, channel, body = fill(self.phase, source, self.readers, box, Affine(), lanes, level)
        self.phase.program(stage, body)
        return channel
