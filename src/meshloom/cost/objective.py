"""What every search minimises: a design's time, its energy, or their product."""

from collections.abc import Mapping
from functools import cache
from math import sqrt

from meshloom.cost.activity import activity
from meshloom.cost.energy import Prices
from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.errors import BadInput
from meshloom.target.families import AnyTarget

_LEAST_STATIC_PJ = 1e-6
"""Stands in for a cycle's on a chip that does not leak."""


TRAFFIC_WEIGHT = 0.1
"""A schedule's cost is its cycles plus this share of its DRAM cycles: halving the traffic is worth a few percent."""


class Objective:
    """A cost is in cycles, and is never less than the run's own. Energy counts as the cycles in which the chip would
    leak as much, and the product with time as its square root, so that the costs of successive phases add up."""

    def __init__(self, target: AnyTarget, minimize: str) -> None:
        self.minimize, self.is_time = minimize, minimize == "time"
        if self.is_time:
            return
        if not target.energy:
            raise BadInput(f"{target.name} has no [energy] table, so only time can be minimised", field="minimize")
        prices = Prices(target)
        static = max(prices.cycle, _LEAST_STATIC_PJ)
        self._weight = cache(lambda event: prices.of(event)[1] / static)

    def cost(self, cycles: float, events: Mapping[str, float]) -> float:
        """A search gives those of one chip's `events` that it can count before there is a design."""
        if self.is_time:
            return cycles
        energy = cycles + sum(count * self._weight(event) for event, count in events.items())
        return energy if self.minimize == "energy" else sqrt(energy * cycles)

    def of(self, design: Design, estimate: Estimate) -> float:
        counted = {} if self.is_time else activity(design, estimate.dram_bytes)
        return self.cost(estimate.modeled_cycles, {event: count / design.chips for event, count in counted.items()})
