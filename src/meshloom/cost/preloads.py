"""What preloads add to their couriers."""

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.estimate import Estimate
from meshloom.cost.traffic import box_bursts
from meshloom.design.design import Design
from meshloom.design.preloading import PreloadedBuffer, destination
from meshloom.target.rdu import Rdu


class PreloadCost(NamedTuple):
    """A stream's bytes, the DRAM's cycles for those, and its own cycles."""

    bytes: int
    dram_cycles: float
    cycles: float


def preload_cost(to: PreloadedBuffer, first: int, stop: int, lanes: int, target: Rdu) -> PreloadCost:
    """Of these rows of a buffer."""
    dram, size, cycles = target.drams[to.tensor.tier], 0, 0.0
    for box, _ in to.boxes(first, stop):
        starts, words = [origin.const for origin in box.origin], target.burst_words(dram.tier, to.tensor.precision)
        moved = dram.burst_bytes * box_bursts(to.window, box, {}, words)
        sides = zip(starts, box.extent, to.window.shape, strict=True)
        inside = prod(max(0, min(start + length, end) - max(start, 0)) for start, length, end in sides)
        size, cycles = size + moved, cycles + max(1, ceil(inside / lanes), moved / target.ag.bytes_per_cycle)
    return PreloadCost(size, size / target.bytes_per_cycle(dram.tier, write=False), cycles + dram.read_latency)


def courier_estimates(design: Design, parts: Sequence[Estimate]) -> dict[int, Estimate]:
    """By the number of each call that has preloads, from the estimates of the design's `parts`. Their streams are slow
    enough to leave the courier its share of the DRAM, so it ends when it would have, or else when they do."""
    found = {}
    for courier, preloads in design.preloads_by_courier.items():
        own, target = parts[design.order[courier]], design.target
        assert isinstance(target, Rdu)
        costs = [preload_cost(destination(design, x), x.first, x.stop, x.lanes, target) for x in preloads]
        size, dram_cycles = sum(each.bytes for each in costs), own.dram_cycles + sum(x.dram_cycles for x in costs)
        ends = (preload.delay + cost.cycles for preload, cost in zip(preloads, costs, strict=True))
        found[courier] = replace(
            own,
            modeled_cycles=ceil(max(own.modeled_cycles, dram_cycles, *ends)),
            dram_bytes=own.dram_bytes + size,
            dram_cycles=ceil(dram_cycles),
            details=own.details | {"bytes_for_later_layers": size},
        )
    return found
