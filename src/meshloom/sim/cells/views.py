"""The memories that a stage's cells reach, as the compiled loop addresses them."""

from collections.abc import Mapping
from math import prod

import numpy as np

from meshloom.design.cells import Compute, Read, View, Write, walk
from meshloom.errors import CheckFailed
from meshloom.ir.formats import Array
from meshloom.ir.precision import Precision
from meshloom.sim.cells.datapath import tables as t
from meshloom.sim.formats import rounded
from meshloom.sim.machine import Machine
from meshloom.sim.memory import BufferState
from meshloom.target.rdu import Rdu

_ORIGIN = np.zeros(1, np.int64)
"""The compiled loop reaches every array by its distance from this one, which `FROM_ORIGIN` views as each type."""
FROM_ORIGIN = t.Memory(*(_ORIGIN.view(kind) for kind in (np.int8, np.int16, np.int32, np.int64, np.float32)))


class Views:
    """`table` and `axes` are those of `tables.Tables`, and `stamped` counts the words that may have a hazard."""

    def __init__(self, op: Compute, machine: Machine) -> None:
        assert isinstance(machine.target, Rdu)
        self.views, self.machine, self.target = op.views, machine, machine.target
        self.tensors = machine.design.tensors_by_name
        steps = list(walk(op.body))
        self.read, self.written = ({step.view for step in steps if isinstance(step, kind)} for kind in (Read, Write))
        self.buffers: dict[int, BufferState] = {}
        self.stamped = 0
        self._data: list[Array] = []
        self._rows: list[int] = []
        self._axes: list[int] = []
        for number, view in enumerate(op.views):
            self._describe(number, view)
        self.table, self.axes = np.array([*self._rows, 0], np.int64), np.array([*self._axes, 0], np.int64)

    def _describe(self, number: int, view: View) -> None:
        if view.array not in self.tensors:
            raise CheckFailed(f"cells use an array '{view.array}' that the design does not have")
        tensor, burst = self.tensors[view.array], 0
        if view.buffer is None:
            if number in self.written and tensor.role == "input":
                raise CheckFailed(f"a cell stores to the input {tensor.name}")
            data, extents = np.require(self.machine.state.tensors[tensor.name], requirements=["C", "A"]), tensor.shape
            shape, burst = tensor.shape, self.target.burst_words(tensor.tier, tensor.precision)
        else:
            state = self.machine.memories.get(view.buffer)
            fits = isinstance(state, BufferState) and len(state.buffer.shape) == len(view.origin) == len(tensor.shape)
            if not fits or not isinstance(state, BufferState) or not 1 <= view.slots <= state.buffer.depth:
                raise CheckFailed(f"buffer {view.buffer} cannot hold the cells' view of {tensor.name}")
            self.buffers[number], data, shape = state, state.data, state.buffer.shape
            extents = tuple(size * (view.slots if axis == 0 else 1) for axis, size in enumerate(shape))
        self._data.append(data)
        bits = 0 if data.dtype.kind == "f" else 8 * data.itemsize
        base = (data.ctypes.data - _ORIGIN.ctypes.data) // data.itemsize
        stamps = self.stamped if number in self.read & self.written else -1
        self.stamped += data.size * (stamps >= 0)
        self._rows += [bits, base, data.size, 0, len(self._axes) // t.AXIS, len(shape), stamps, burst]
        for axis, (length, extent) in enumerate(zip(tensor.shape, extents, strict=True)):
            self._axes += [length, 0, extent, prod(shape[axis + 1 :])]

    def latency(self, step: Read | Write) -> int:
        """Until a load's value leaves, or a store can be seen. The step's unit must reach the memory."""
        if not 0 <= step.view < len(self.views):
            raise CheckFailed("a cell uses a view that its stage does not have")
        unit, tensor = self.machine.phase.units[step.unit], self.tensors[self.views[step.view].array]
        state = self.buffers.get(step.view)
        if len(step.index) != len(tensor.shape) or not (
            step.unit == state.buffer.units[-1] if state else unit.kind == "ag"
        ):
            raise CheckFailed(f"{unit.name} cannot reach {tensor.name}")
        if state:
            if (hops := self.machine.wiring.along(state.buffer.units)) is None:
                raise CheckFailed(f"deadlock: no route chains the units of buffer {state.buffer.name}")
            return 1 if isinstance(step, Write) else self.target.pmu.stages * len(state.buffer.units) + hops
        dram = self.target.drams[tensor.tier]
        return max(1, dram.write_latency if isinstance(step, Write) else dram.read_latency)

    def aim(self, counters: Mapping[str, int]) -> list[tuple[BufferState, int, bool]]:
        """Points the views at this run's tile. Gives each slot that it uses, and whether it writes there."""
        used = []
        for number, state in self.buffers.items():
            view, row, depth = self.views[number], number * t.MEMORY, state.buffer.depth
            slot = view.slot.at(counters) % depth
            self.table[row + t.SLOT] = slot * state.buffer.words
            for axis, origin in enumerate(view.origin, self.table[row + t.FIRST_AXIS]):
                self.axes[axis * t.AXIS + t.CORNER] = origin.at(counters)
            used += [(state, (slot + more) % depth, number in self.written) for more in range(view.slots)]
        return used

    def round_stores(self) -> None:
        """Registers are fp32, and a narrower array in DRAM keeps less. A move rounds what leaves a buffer."""
        for number in self.written - set(self.buffers):
            precision = self.tensors[self.views[number].array].precision
            if precision.is_float and precision is not Precision.Fp32:
                self._data[number][:] = rounded(self._data[number], precision)
