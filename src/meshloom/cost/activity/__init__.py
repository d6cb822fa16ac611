"""One count of what a design does, read off its stages and nets, for every family."""

from collections import Counter
from importlib import import_module

from meshloom.design import events
from meshloom.design.design import Design
from meshloom.design.events import Events
from meshloom.design.overlap import memory_bytes
from meshloom.ir.collective import Collective

DRAM_HOPS = "dram_hops"
"""Hops of bytes that are asked of DRAM, where the links carry all that it gives."""


def activity(design: Design, dram_bytes: int) -> dict[str, int]:
    """`dram_bytes` is the timing model's count of whole bursts. The tiers share it as they do the bytes asked for."""
    counts = _events(design)
    tiers = [name for name in map(events.dram_bytes, ("hbm", "ddr", "sram")) if counts[name]]
    asked = sum(counts[name] for name in tiers)
    scaled = {name: counts[name] * dram_bytes / asked for name in tiers}
    scaled[events.HOPS] = counts[events.HOPS] + counts.pop(DRAM_HOPS, 0) * dram_bytes / (asked or 1)
    return {name: round(count) for name, count in sorted({**counts, **scaled}.items()) if round(count)}


def _events(design: Design) -> Events:
    total: Events = Counter()
    for number, times in Counter(design.order).items():
        total.update({name: count * times for name, count in _events(design.parts[number]).items()})
    for phase in design.phases:
        total.update(import_module(f"{__name__}.{design.target.family}").phase_events(design, phase))
    if isinstance(collective := design.workload, Collective):  # one chip's share
        total[events.dram_bytes(design.target.tiers[0])] += memory_bytes(design)
        whole = collective.kind == "send" or any(each.whole for each in design.transfers)
        mean_block = collective.size * collective.carried.bytes / (1 if whole else collective.chips)
        total[events.CHIP_LINKS] += round(len(design.transfers) * mean_block / collective.chips)
    chips = design.options.stage_chips if design.parts else 1
    return Counter({name: count * chips for name, count in total.items()})
