"""Carries the rows that calls load for later ones. That they have room in between is left to the checker."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from meshloom.design.design import Design
from meshloom.design.preloading import destination, name_in_courier, preloaded_buffers, with_preloads
from meshloom.ir.formats import Array
from meshloom.sim.machine import Machine
from meshloom.sim.memory import BufferState

if TYPE_CHECKING:
    from meshloom.sim.tensix.preloads import LoadedSlots


class PreloadingCall(Protocol):
    """The `design` that a call runs within its network, any further `arguments`, and what it finds and leaves."""

    design: Design
    arguments: dict[str, Array]

    def start(self, machine: Machine) -> None: ...

    def finish(self, machine: Machine) -> None: ...


class Preloading:
    """For a design whose calls run in order. `weights` gives the values of one of its tensors."""

    def __init__(self, design: Design, weights: Callable[[str], Array]) -> None:
        self.design, self.weights = design, weights
        self.left: dict[tuple[int, str], Array] = {}
        """The slots so far, by each buffer's user and its name."""
        self.preloads_by_courier = design.preloads_by_courier
        self._slots = defaultdict[int, "LoadedSlots"](dict)

    def during(self, call: int) -> "PreloadingCall | None":
        if self.design.target.family == "tensix":
            from meshloom.sim.tensix.preloads import SlotHandover

            part = self.design.part_of(call)
            return SlotHandover(part, self._slots[call], self._slots[call + 1]) if part.phases else None
        takes_part = call in self.preloads_by_courier or preloaded_buffers(self.design.part_of(call))
        return CallPreloading(self, call) if takes_part else None


class CallPreloading:
    """One call's part in that. `design` is its part with any further streams, which read the tensors `arguments`."""

    def __init__(self, whole: Preloading, call: int) -> None:
        design = whole.design
        self._left, self._call, self._preloads = whole.left, call, whole.preloads_by_courier.get(call, [])
        self.design = with_preloads(design, call, self._preloads) if self._preloads else design.part_of(call)
        self._own = preloaded_buffers(design.part_of(call))
        names = ((each, destination(design, each).tensor.name) for each in self._preloads)
        self.arguments = {
            name_in_courier(x, name): whole.weights(design.calls[x.user][0].reads[name]) for x, name in names
        }

    def start(self, machine: Machine) -> None:
        """What was never loaded stays rubbish."""
        machine.has_preloads = True
        for name in self._own:
            if (slots := self._left.pop((self._call, name), None)) is not None:
                _state(machine, name).data[: len(slots)] = slots
        for preload, process in zip(self._preloads[::-1], machine.processes[::-1], strict=False):
            state, process.delay = _state(machine, name_in_courier(preload, preload.buffer)), preload.delay
            state.data[:] = self._left.get((preload.user, preload.buffer), state.data)
            machine.contended.update(state.buffer.units)

    def finish(self, machine: Machine) -> None:
        for preload in self._preloads:
            self._left[preload.user, preload.buffer] = _state(machine, name_in_courier(preload, preload.buffer)).data


def _state(machine: Machine, buffer: str) -> BufferState:
    state = machine.memories[buffer]
    assert isinstance(state, BufferState)
    return state
