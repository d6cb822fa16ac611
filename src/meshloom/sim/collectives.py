"""Runs a collective's transfers over the links, with values."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from math import ceil

import numpy as np

from meshloom.design import events
from meshloom.design.design import Design
from meshloom.errors import CheckFailed
from meshloom.ir.collective import Collective
from meshloom.ir.formats import Array
from meshloom.sim.elementwise import MEANINGS
from meshloom.sim.formats import rounded

_COMBINERS = MEANINGS | {"pymax": np.fmax, "pymin": np.fmin}
"""Python's own pass over every NaN, whichever chip has it."""


def run_collective(design: Design, held: Sequence[Array]) -> tuple[list[Array], int, dict[str, int]]:
    """From each chip's "x" to each chip's "y", with the cycles that it took and the events of all chips."""
    collective, target = design.workload, design.target
    assert isinstance(collective, Collective) and target.interconnect
    links, chips, step = target.interconnect, range(collective.chips), collective.block_size
    read, written = (tensor.size * tensor.precision.bytes for tensor in design.tensors)
    gathers = any(each.whole for each in design.transfers)

    def combined(first: Array, second: Array) -> Array:
        with np.errstate(all="ignore"):
            return rounded(_COMBINERS[collective.combiner](first, second), collective.carried)

    if collective.kind == "all-reduce" and not gathers:
        blocks = {(chip, at): held[chip].reshape(-1)[at * step :][:step] for chip in chips for at in chips}
    else:
        blocks = {(chip, chip): held[chip].reshape(-1) for chip in chips}
    ready, free = dict.fromkeys(blocks, read / target.dram.gbps), defaultdict[tuple[int, int], float](float)
    sent = 0.0
    for each in design.transfers:
        start, end, link = (each.source, each.block), (each.destination, each.block), (each.source, each.destination)
        if start not in blocks:
            raise CheckFailed(f"deadlock: chip {each.source} waits for block {each.block}, which never comes")
        values = blocks[start]
        sent += (size := values.size * collective.carried.bytes)
        free[link] = max(free[link], ready[start]) + size / links.bytes_per_ns
        ready[end] = max(ready.get(end, 0), free[link] + links.latency_ns)
        blocks[end] = combined(blocks[end], values) if each.adds else values
    if collective.kind == "send":
        wholes = [blocks[chip + len(chips), chip] for chip in chips]
    elif collective.kind == "all-gather":
        wholes = [joined([blocks[chip, at] for at in chips], collective.run) for chip in chips]
    elif gathers:
        wholes = [reduce(combined, (blocks[chip, at] for at in chips)) for chip in chips]
    else:
        wholes = [np.concatenate([blocks[chip, at] for at in chips]) for chip in chips]
    nanoseconds = max(ready.values()) + written / target.dram.gbps
    cycles = ceil(nanoseconds * target.sustained_ghz - 1e-6)
    counts = {events.dram_bytes(target.tiers[0]): ceil(read + written) * len(chips), events.CHIP_LINKS: round(sent)}
    return [rounded(whole, collective.precision) for whole in wholes], cycles, counts


def joined(shards: Sequence[Array], run: int) -> Array:
    """The flat tensor that has `run` elements of each shard in turn."""
    return np.stack([shard.reshape(-1, run) for shard in shards], axis=1).reshape(-1)
