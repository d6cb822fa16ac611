"""Schedules a collective over a line or a ring of chips.

Each block has a root. An all-reduce sums the block towards its root from both sides, and the root then sends it out to
both sides again, which is all that an all-gather does. Roots are spread over the chips, so every link is busy.
Where the hops' latency matters more than the bytes, each chip instead sends out all that it has.
"""

from collections.abc import Iterator
from functools import cache

from msgspec.structs import replace

from meshloom.cost.collectives import estimate
from meshloom.design.design import FORMAT, Design
from meshloom.design.transfer import LinkTransfer
from meshloom.ir.collective import Collective
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.target.families import AnyTarget
from meshloom.target.system import Interconnect


def map_collective(collective: Collective, target: AnyTarget, options: Options) -> Design:
    assert target.interconnect
    chips, tier = collective.chips, target.tiers[0]
    schedules = [by_blocks(collective, target.interconnect)]
    if collective.kind == "all-reduce":
        schedules.append(tuple(replace(each, whole=True) for each in schedules[0] if not each.adds))
    held = collective.size // chips if collective.kind == "all-gather" else collective.size
    tensors = (
        Tensor("x", collective.carried, (held,), "input", options.tier.get("x", tier)),
        Tensor("y", collective.precision, (collective.size,), "output", options.tier.get("y", tier)),
    )
    designs = (Design(FORMAT, collective, target, options, tensors, (), transfers=each) for each in schedules)
    return min(designs, key=lambda design: estimate(design).modeled_cycles)


@cache
def by_blocks(collective: Collective, links: Interconnect) -> tuple[LinkTransfer, ...]:
    """The schedule that sends the fewest bytes."""
    chips = range(collective.chips)
    if collective.kind == "send":
        return tuple(LinkTransfer(block + hop, block + hop + 1, block) for hop in chips for block in chips)
    outward = tuple(_outward(collective.chips, collective.chips >= links.ring_chips))
    inward = (LinkTransfer(each.destination, each.source, each.block, adds=True) for each in outward[::-1])
    return (*inward, *outward) if collective.kind == "all-reduce" else outward


def _outward(chips: int, ring: bool) -> Iterator[LinkTransfer]:
    """Each block from its root to every other chip, a hop at a time."""
    for distance in range(1, chips):
        for root in range(chips):
            for way, reach in ((1, chips // 2), (-1, (chips - 1) // 2)):
                destination = root + way * distance
                if distance <= reach if ring else 0 <= destination < chips:
                    yield LinkTransfer((destination - way) % chips, destination % chips, root)
