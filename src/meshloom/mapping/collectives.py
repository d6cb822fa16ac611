"""Schedules a collective over a line or a ring of chips.

Each block has a root. An all-reduce sums the block towards its root from both sides, and the root then sends it out to
both sides again, which is all that an all-gather does. Roots are spread over the chips, so every link is busy.
"""

from collections.abc import Iterator

from meshloom.design.design import FORMAT, Design
from meshloom.design.transfer import LinkTransfer
from meshloom.ir.collective import Collective
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.target.families import AnyTarget


def map_collective(collective: Collective, target: AnyTarget, options: Options) -> Design:
    assert target.interconnect
    chips, tier = collective.chips, target.tiers[0]
    if collective.kind == "send":
        transfers = [
            LinkTransfer(block + hop, block + hop + 1, block) for hop in range(chips) for block in range(chips)
        ]
    else:
        transfers = list(_outward(chips, chips >= target.interconnect.ring_chips))
    if collective.kind == "all-reduce":
        transfers[:0] = [LinkTransfer(each.destination, each.source, each.block, True) for each in transfers[::-1]]
    held = collective.size // chips if collective.kind == "all-gather" else collective.size
    tensors = (
        Tensor("x", collective.carried, (held,), "input", options.tier.get("x", tier)),
        Tensor("y", collective.precision, (collective.size,), "output", options.tier.get("y", tier)),
    )
    return Design(FORMAT, collective, target, options, tensors, (), transfers=tuple(transfers))


def _outward(chips: int, ring: bool) -> Iterator[LinkTransfer]:
    """Each block from its root to every other chip, a hop at a time."""
    for distance in range(1, chips):
        for root in range(chips):
            for way, reach in ((1, chips // 2), (-1, (chips - 1) // 2)):
                destination = root + way * distance
                if distance <= reach if ring else 0 <= destination < chips:
                    yield LinkTransfer((destination - way) % chips, destination % chips, root)
