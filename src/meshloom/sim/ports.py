"""An RDU memory's end of a stream: what an access reaches, and how long its data takes to get in or out."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise

from meshloom.design.access import Access
from meshloom.errors import CheckFailed
from meshloom.ir.formats import Array
from meshloom.sim.engine import Process
from meshloom.sim.machine import Machine
from meshloom.sim.memory import BufferState, Window
from meshloom.target.rdu import Rdu


class Port:
    """`tier` is sram for a buffer or a tensor on the chip."""

    def __init__(self, access: Access, machine: Machine, writing: bool) -> None:
        target = machine.target
        assert isinstance(target, Rdu)
        self.access, self.writing = access, writing
        self.memory = machine.memories[access.box.memory]
        home = self.memory.tensor.name if isinstance(self.memory, Window) else access.box.memory
        unit = machine.phase.units[access.pin.unit]
        if buffer := machine.buffers.get(home):
            self.tier, reaches = "sram", access.pin.unit in buffer.units
            self.latency = 1 if writing else target.pmu.stages * len(buffer.units) + _chain_hops(machine, buffer.units)
        else:
            assert isinstance(self.memory, Window)
            self.tier, reaches = self.memory.tensor.tier, unit.kind == "ag"
            dram = target.drams[self.tier]
            self.latency = dram.write_latency if writing else dram.read_latency
        if not reaches:
            raise CheckFailed(f"{unit.name} cannot reach {home}")

    def active(self, counters: Mapping[str, int]) -> bool:
        return self.access.when is None or self.access.when.holds(counters)

    def hold(self, process: Process) -> Callable[[], None]:
        """Marks the buffer's slot as in use, and gives the call that frees it."""
        if not isinstance(self.memory, BufferState):
            return lambda: None
        use = self.memory.slot(self.access.box, process.counters), process.stage.name, self.writing
        self.memory.enter(*use)
        return partial(self.memory.leave, *use)

    def keep(self, block: Array, counters: Mapping[str, int]) -> None:
        """Writes this port's share of an arriving block."""
        box, offset = self.access.box, self.access.offset
        if offset:
            block = block[tuple(slice(start, start + n) for start, n in zip(offset, box.extent, strict=True))]
        if block.shape != box.extent:
            raise CheckFailed(f"{box.memory} expects a block of {box.extent} and gets one of {block.shape}")
        self.memory.write(box, counters, block)


def _chain_hops(machine: Machine, units: tuple[int, ...]) -> int:
    if len(units) == 1:
        return 0
    links = {(driver.pin.unit, pin.unit): driver.hops for pin, driver in machine.wiring.drivers["vector"].items()}
    for link in pairwise(units):
        if link not in links:
            raise CheckFailed(
                f"deadlock: no route chains {machine.phase.units[link[0]].name} to the next of its buffer"
            )
    return sum(links[link] for link in pairwise(units))
