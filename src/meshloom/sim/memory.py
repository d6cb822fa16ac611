"""What a run's memories hold: buffers on the chip, and tensors seen through windows."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from meshloom.design.access import Box
from meshloom.design.design import Buffer
from meshloom.errors import CheckFailed
from meshloom.ir.addresses import addresses, bursts, gather, is_plain, plain_view
from meshloom.ir.formats import Array, carrier, rounded
from meshloom.ir.gemm import Tensor
from meshloom.ir.layout import Layout


class BufferState:
    """`data[slot]` starts as rubbish, so that reading what was never written shows. `writes[slot]` counts changes."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.precision = buffer, buffer.precision
        rubbish = np.nan if buffer.precision.is_float else 0x5B
        self.data = np.full((buffer.depth, *buffer.shape), rubbish, carrier(buffer.precision))
        self.writes = [0] * buffer.depth
        self._users: Counter[tuple[int, str, bool]] = Counter()

    def slot(self, box: Box, counters: Mapping[str, int]) -> int:
        return box.slot.at(counters) % self.buffer.depth

    def read(self, box: Box, counters: Mapping[str, int]) -> Array:
        """The box, sharing the buffer's memory."""
        block = self.data[self.slot(box, counters)]
        if box.extent != block.shape or any(origin.const or origin.terms for origin in box.origin):
            starts = [origin.at(counters) for origin in box.origin]
            block = block[tuple(slice(max(start, 0), start + n) for start, n in zip(starts, box.extent, strict=True))]
        if block.shape != box.extent:
            raise CheckFailed(f"an access runs outside buffer {self.buffer.name}")
        return np.asarray(block)

    def write(self, box: Box, counters: Mapping[str, int], block: Array) -> None:
        self.read(box, counters)[...] = rounded(block, self.precision)
        self.writes[self.slot(box, counters)] += 1

    def enter(self, slot: int, stage: str, writing: bool) -> None:
        """Marks a slot as in use until `leave`. One stage may not write it while another reads it."""
        for other_slot, other, other_writing in self._users:
            if other_slot == slot and other != stage and other_writing != writing:
                writer, reader = (stage, other) if writing else (other, stage)
                raise CheckFailed(f"overrun: {writer} writes slot {slot} of {self.buffer.name} while {reader} reads it")
        self._users[slot, stage, writing] += 1

    def leave(self, slot: int, stage: str, writing: bool) -> None:
        self._users[slot, stage, writing] -= 1
        if not self._users[slot, stage, writing]:
            del self._users[slot, stage, writing]


class Window:
    """A tensor's flat `data`, seen through a layout."""

    def __init__(self, tensor: Tensor, data: Array, layout: Layout) -> None:
        self.tensor, self.data, self.layout, self.precision = tensor, data, layout, tensor.precision
        self._shape = layout.shape
        self._view = plain_view(layout, data) if is_plain(layout) else None
        self._bursts: dict[tuple[object, ...], int] = {}

    def inside(self, box: Box, counters: Mapping[str, int]) -> tuple[list[range], tuple[slice, ...]]:
        """The part of a box that does not overhang, as ranges of the window and as slices of the box."""
        ranges, slices = [], []
        for origin, length, size in zip(box.origin, box.extent, self._shape, strict=True):
            start = origin.at(counters)
            low = max(start, 0)
            high = max(min(start + length, size), low)
            ranges.append(range(low, high))
            slices.append(slice(low - start, high - start))
        return ranges, tuple(slices)

    def read(self, box: Box, counters: Mapping[str, int]) -> Array:
        ranges, part = self.inside(box, counters)
        block = np.zeros(box.extent, self.data.dtype)
        if all(ranges):
            block[part] = gather(self.layout, self.data, ranges) if self._view is None else self._view[_slices(ranges)]
        return block

    def write(self, box: Box, counters: Mapping[str, int], block: Array) -> None:
        ranges, part = self.inside(box, counters)
        if not all(ranges):
            return
        values = rounded(block[part], self.precision)
        if self._view is None:
            address, real = addresses(self.layout, ranges)
            self.data[address[real]] = values[real]
        else:
            self._view[_slices(ranges)] = values

    def bursts(self, box: Box, counters: Mapping[str, int], words: int) -> int:
        """The aligned runs of `words` elements that moving this box touches."""
        origins = [origin.at(counters) for origin in box.origin]
        key: tuple[object, ...] = (box.extent, words, *origins)
        if self._view is not None:
            ranges, _ = self.inside(box, counters)
            first = sum(span.start * axis[0].stride for span, axis in zip(ranges, self.layout.axes, strict=True))
            key = (box.extent, words, first % words, *map(len, ranges))
        if key not in self._bursts:
            self._bursts[key] = bursts(self.layout, [np.array([origin]) for origin in origins], box.extent, words)
        return self._bursts[key]


def _slices(ranges: list[range]) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in ranges)
