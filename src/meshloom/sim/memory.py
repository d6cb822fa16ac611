"""What a run's memories hold: buffers on the chip, and tensors seen through windows."""

from collections.abc import Mapping
from operator import mul
from typing import NamedTuple

import numpy as np

from meshloom.design.access import Box
from meshloom.design.design import Buffer
from meshloom.errors import CheckFailed
from meshloom.ir.addresses import addresses, bursts, gather, is_plain, plain_view
from meshloom.ir.formats import Array, carrier
from meshloom.ir.layout import Layout
from meshloom.ir.tensor import Tensor
from meshloom.sim.formats import rounded


def rubbish(values: Array) -> float | int:
    """What memory holds where nothing was put, so that using it shows."""
    return np.nan if values.dtype.kind == "f" else 0x5B


class BufferState:
    """`data[slot]` starts as rubbish, so that reading what was never written shows. `writes[slot]` counts changes."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.precision = buffer, buffer.precision
        self.data = np.empty((buffer.depth, *buffer.shape), carrier(buffer.precision))
        self.data[...] = rubbish(self.data)
        self.writes = [0] * buffer.depth
        self._users: list[list[tuple[str, bool]]] = [[] for _ in range(buffer.depth)]

    def slot(self, box: Box, counters: Mapping[str, int]) -> int:
        return box.slot.at(counters) % self.buffer.depth

    def part(self, box: Box, counters: Mapping[str, int]) -> Array:
        """The box in every slot, sharing the buffer's memory."""
        starts = [origin.at(counters) for origin in box.origin]
        part = self.data[:, *(slice(max(start, 0), start + n) for start, n in zip(starts, box.extent, strict=True))]
        if part.shape[1:] != box.extent:
            raise CheckFailed(f"an access runs outside buffer {self.buffer.name}")
        return part

    def enter(self, slot: int, stage: str, writing: bool) -> None:
        """Marks a slot as in use until `leave`. One stage may not write it while another reads it."""
        for other, other_writing in self._users[slot]:
            if other_writing != writing and other != stage:
                writer, reader = (stage, other) if writing else (other, stage)
                raise CheckFailed(f"overrun: {writer} writes slot {slot} of {self.buffer.name} while {reader} reads it")
        self._users[slot].append((stage, writing))

    def leave(self, slot: int, stage: str, writing: bool) -> None:
        self._users[slot].remove((stage, writing))


class Overlap(NamedTuple):
    """The part of a box that does not overhang, as slices of the window and of the box, and its extent."""

    window: tuple[slice, ...]
    box: tuple[slice, ...]
    extent: tuple[int, ...]

    @property
    def ranges(self) -> list[range]:
        return [range(span.start, span.stop) for span in self.window]


class TensorWindow:
    """A tensor's flat `data`, seen through a layout."""

    def __init__(self, tensor: Tensor, data: Array, layout: Layout) -> None:
        self.tensor, self.data, self.layout, self.precision = tensor, data, layout, tensor.precision
        self._shape, self._strides = layout.shape, [axis[0].stride for axis in layout.axes]
        self._view = plain_view(layout, data) if is_plain(layout) else None
        self._bursts: dict[tuple[object, ...], int] = {}

    def inside(self, box: Box, counters: Mapping[str, int]) -> Overlap:
        window, part, extent = [], [], []
        for origin, length, size in zip(box.origin, box.extent, self._shape, strict=True):
            low = start = origin.at(counters)
            high = start + length
            if low < 0 or high > size:
                low = max(start, 0)
                high = max(min(high, size), low)
            window.append(slice(low, high))
            part.append(slice(low - start, high - start))
            extent.append(high - low)
        return Overlap(tuple(window), tuple(part), tuple(extent))

    def read(self, box: Box, inside: Overlap) -> Array:
        """A copy of the box."""
        block, view = np.zeros(box.extent, self.data.dtype), self._view
        if all(inside.extent):
            block[inside.box] = gather(self.layout, self.data, inside.ranges) if view is None else view[inside.window]
        return block

    def write(self, inside: Overlap, block: Array) -> None:
        if not all(inside.extent):
            return
        values = rounded(block[inside.box], self.precision)
        if self._view is None:
            address, real = addresses(self.layout, inside.ranges)
            self.data[address[real]] = values[real]
        else:
            self._view[inside.window] = values

    def bursts(self, box: Box, inside: Overlap, words: int) -> int:
        """The aligned runs of `words` elements that moving this box touches. Alike boxes are counted once."""
        starts = [span.start for span in inside.window]
        alignment = starts if self._view is None else [sum(map(mul, starts, self._strides)) % words]
        key = box.extent, inside.extent, words, *alignment
        if key not in self._bursts:
            origins = [np.array([start - part.start]) for start, part in zip(starts, inside.box, strict=True)]
            self._bursts[key] = bursts(self.layout, origins, box.extent, words)
        return self._bursts[key]
