"""The time of a collective: a block's longest way over the links, between a read and a write of memory."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.design.overlap import memory_bytes, memory_cycles
from meshloom.design.transfer import LinkTransfer
from meshloom.ir.collective import Collective


class LinkLoad(NamedTuple):
    """The `hops` of the block that goes furthest, and the bytes of one block."""

    hops: int
    block_bytes: int


def link_load(collective: Collective, transfers: Sequence[LinkTransfer]) -> LinkLoad:
    hops: dict[tuple[int, int], int] = {}
    for each in transfers:
        arrival = hops.get((each.source, each.block), 0) + 1
        hops[each.destination, each.block] = max(arrival, hops.get((each.destination, each.block), 0))
    size = collective.size if any(each.whole for each in transfers) else collective.block_size
    return LinkLoad(max(hops.values(), default=0), ceil(size * collective.carried.bytes))


def estimate(design: Design) -> Estimate:
    collective, target = design.workload, design.target
    assert isinstance(collective, Collective) and target.interconnect
    (hops, block_bytes), links, ghz = link_load(collective, design.transfers), target.interconnect, target.sustained_ghz
    dram_bytes = memory_bytes(design)
    waiting, sending = hops * links.latency_ns * ghz, hops * block_bytes / links.bytes_per_ns * ghz
    moving = memory_cycles(design)
    cycles = ceil(waiting + sending + moving)
    causes = {
        f"Latency: {hops} hops between chips, of {links.latency_ns:g} ns each.": waiting,
        f"Links: {hops} hops between chips, each of {block_bytes:,} bytes at {links.bytes_per_ns:g} GB/s.": sending,
        "DRAM: reading each chip's share, and writing the whole.": moving,
    }
    return Estimate(
        precision=collective.precision,
        par=collective.chips,
        par_capacity=collective.chips,
        stages=(),
        token_cycles=(),
        fu_share=None,
        iterations=hops,
        fill_cycles=ceil(waiting),
        compute_cycles=0,
        operand_stall_cycles=cycles,
        dram_bytes=dram_bytes,
        dram_cycles=ceil(moving),
        modeled_cycles=cycles,
        lower_bound_cycles=int(links.latency_ns * ghz),
        bound="dram",
        limit="latency" if waiting > sending + moving else "links",
        limited_by=max(causes, key=causes.__getitem__),
        macs=0,
        flops=0,
        details={"link_bytes": len(design.transfers) * block_bytes},
    )
