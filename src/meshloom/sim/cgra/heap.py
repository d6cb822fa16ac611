"""The flat heap behind the memory ports."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from meshloom.design.cgra import CgraCell, HeapArray
from meshloom.errors import BadInput
from meshloom.ir.formats import Array, carrier
from meshloom.sim.cgra.element import Fault, Meaning, spread, too_wide, value_of

_CODES = {"int8": "<b", "int16": "<h", "int32": "<i", "int64": "<q", "fp32": "<f"}


class HeapMemory:
    """`moved` counts the bytes that have passed the ports."""

    def __init__(self, arrays: Mapping[str, HeapArray], tensors: Mapping[str, Array], word_bits: int) -> None:
        self.moved = 0
        self._arrays, self._bits = arrays, word_bits
        self._bytes = bytearray(max((array.end for array in arrays.values()), default=0))
        for name in arrays:
            self.view(name)[:] = tensors[name]

    def view(self, name: str) -> Array:
        array = self._arrays[name]
        return np.frombuffer(self._bytes, carrier(array.precision).newbyteorder("<"), array.size, array.base)

    def port(self, cell: CgraCell) -> Meaning:
        """A load's or a store's work on one element."""
        array, offset, data = self._arrays[cell.array], cell.offset, self._bytes
        layout, base, size = struct.Struct(_CODES[array.precision]), array.base, array.size
        width, half = layout.size, 2 ** (self._bits - 1)
        narrows = not array.precision.is_float and array.precision.bits > self._bits

        def outside(at: int) -> Fault:
            return Fault(f"index {at} is out of range for the {size} elements of '{cell.array}'", cell.span)

        def load(a: Any, b: Any) -> Any:
            if type(a) is Fault or type(b) is Fault:
                return a if type(a) is Fault else b
            if not 0 <= (at := a + b + offset) < size:
                return outside(at)
            self.moved += width
            (word,) = layout.unpack_from(data, base + at * width)
            return too_wide(cell, self._bits) if narrows and not -half <= word < half else word

        def store(a: Any, b: Any, word: Any, guard: Any) -> int:
            if not value_of(guard):
                return 0
            if not 0 <= (at := value_of(a) + value_of(b) + offset) < size:
                value_of(outside(at))
            self.moved += width
            try:
                layout.pack_into(data, base + at * width, value_of(word))
            except struct.error:
                message = f"integer overflow: {word} does not fit '{cell.array}', which is {array.precision}"
                raise BadInput(message, cell.span) from None
            return 0

        return load if cell.op == "load" else store

    def packed_port(self, cell: CgraCell, lanes: int, live: Callable[[], int]) -> Meaning:
        """The same for consecutive elements, one in each live lane."""
        one, bits = self.port(cell), self._bits // lanes

        def run(a: Any, b: Any, *data: Any) -> tuple[Any, ...]:
            words, count = [spread(word, cell, bits, lanes) for word in data], live()
            done = [
                one(a, b if type(b) is Fault else b + lane, *(word[lane] for word in words)) for lane in range(count)
            ]
            return (*done, *[0] * (lanes - count))

        return run
