"""One way to run a group, as the search holds it."""

from collections.abc import Set
from math import prod
from typing import NamedTuple

from meshloom.cost.tensix.groups import BlockTransfer, Pricing
from meshloom.cost.tensix.overlap import Feed
from meshloom.design.access import Affine
from meshloom.design.tensix import Pair
from meshloom.design.tensix_groups import (
    Gather,
    Scatter,
)
from meshloom.mapping.tensix.groups.couriers import PreloadChoice
from meshloom.mapping.tensix.groups.lowering import GroupLowering
from meshloom.mapping.tensix.groups.sharing import CoreSharing
from meshloom.target.tensix import tile_bytes

Blocks = tuple[int, ...]


class PricedLowering(NamedTuple):
    """A lowering, with what pricing it needs."""

    lowering: GroupLowering
    pricing: Pricing
    transfers: dict[str, Gather | Scatter]
    depths: dict[str, int]


class GroupPlan(NamedTuple):
    """`counts` are a core's blocks along each dimension. It is too large for the chip by `excess`, as a ratio.
    `guards` are those of the loops, by counter, and `planes` those of the transfers, by buffer. `in_place` has the
    slots of each buffer that is laid over a shard. It would take `floor` cycles if it never waited for a block.
    `early` is what it leaves to its courier, and `moves` has the slots of the buffers that are moved."""

    excess: float
    cycles: float
    sharing: CoreSharing
    blocks: Blocks
    counts: Blocks
    priced: PricedLowering
    shapes: dict[str, Pair]
    feeds: dict[str, Feed] = {}
    reader_noc: int = 0
    banked: dict[str, Pair] = {}
    swapped: frozenset[int] = frozenset()
    guards: dict[str, tuple[Affine, ...]] = {}
    planes: dict[str, int] = {}
    in_place: dict[str, int] = {}
    floor: float = 0.0
    early: PreloadChoice = PreloadChoice()
    moves: list[BlockTransfer] = []

    @property
    def preloaded(self) -> Set[str]:
        return self.early.rows.keys()

    def bytes_of(self, name: str) -> int:
        buffer = self.priced.lowering.writer.buffers[name]
        return prod(self.shapes[name]) * buffer.depth * tile_bytes(buffer.precision)


def rank(plan: GroupPlan) -> tuple[float, int, int]:
    return plan.excess, round(plan.cycles), plan.sharing.grid.cores
