"""The cost of a layer that is not a product. No design is made for it."""

from math import ceil
from typing import Literal, NamedTuple

from meshloom.target.tensix import TILE, Tensix

VECTOR_LANES = TILE


class LayerCost(NamedTuple):
    cycles: int
    bound: Literal["compute", "dram"]
    limited_by: str


def layer_cost(target: Tensix, dram_bytes: int, element_ops: int) -> LayerCost:
    """A program on all cores that streams `dram_bytes` through their vector units.

    Half the bytes are taken to be read and half written, each on its better NOC.
    """
    dram = target.dram
    moving = max(
        dram_bytes / target.dram_bytes_per_cycle,
        dram_bytes / 2 / max(dram.read_bytes_per_cycle),
        dram_bytes / 2 / max(dram.write_bytes_per_cycle),
        dram_bytes / 2 / (target.cores * target.noc.bytes_per_cycle),
    )
    computing = element_ops / (target.cores * VECTOR_LANES)
    fixed = target.timing.launch_cycles + 2 * dram.latency
    if moving >= computing:
        return LayerCost(ceil(fixed + moving), "dram", "the NOC links to DRAM; fusing it into a product would lift it")
    return LayerCost(ceil(fixed + computing), "compute", "the cores' vector units; more cores would lift it")
