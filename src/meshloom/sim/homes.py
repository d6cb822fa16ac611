"""A stream's way through a home that it shares with other streams."""

from functools import partial

import numpy as np

from meshloom.design.access import Access
from meshloom.design.design import Buffer
from meshloom.errors import CheckFailed
from meshloom.ir.addresses import addresses
from meshloom.sim.engine import Bandwidth
from meshloom.sim.machine import Machine
from meshloom.sim.memory import Overlap, TensorWindow
from meshloom.target.rdu import Rdu


class SharedHome:
    """Each unit takes a vector a cycle and sends one, over all its streams. What a read passes on counts as sent."""

    def __init__(self, access: Access, machine: Machine, writing: bool, home: Buffer) -> None:
        assert isinstance(machine.target, Rdu)
        self._home, self._name, end = home, machine.phase.units[access.pin.unit].name, access.pin.unit
        drivers, stages = machine.wiring.drivers["vector"], machine.target.pmu.stages
        self._ways: dict[int, list[int]] = {end: [end]}
        """For each unit that the stream reaches, those whose bandwidth its words take."""
        latencies = {end: 1 if writing else stages}
        if writing:
            source = machine.driver(access.pin).pin
            self._ways |= {pin.unit: [pin.unit] for pin, driver in drivers.items() if driver.pin == source}
        else:
            hops = machine.hops()
            for unit in access.units[-2::-1]:
                if (following := next((each for each in self._ways if (unit, each) in hops), None)) is not None:
                    self._ways[unit] = [unit, *self._ways[following]]
                    latencies[unit] = stages + hops[unit, following] + latencies[following]
        self.latency = max(latencies.values())
        bandwidth = partial(Bandwidth, machine.clock, 1.0)
        self._bandwidths = {unit: machine.shared(("banks", unit, writing), bandwidth) for unit in self._ways}

    def transfers(self, window: TensorWindow, place: Overlap, bursts: int) -> list[tuple[Bandwidth, float]]:
        """The share of a box's bursts that passes each unit."""
        if not bursts:
            return []
        address, real = addresses(window.layout, place.ranges)
        held = np.bincount(address[real] * len(self._home.units) // window.tensor.size)
        amounts = dict.fromkeys(self._ways, 0.0)
        for number in np.flatnonzero(held):
            if (unit := self._home.units[number]) not in self._ways:
                raise CheckFailed(f"the stream at {self._name} has no way to part {number} of {self._home.name}")
            for each in self._ways[unit]:
                amounts[each] += bursts * float(held[number] / held.sum())
        return [(self._bandwidths[unit], amount) for unit, amount in amounts.items()]
