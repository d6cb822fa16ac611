"""When each of a design's calls starts. The links between chips work beside a chip's own units."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil

from meshloom.design.design import Design


def call_starts(design: Design, cycles: Sequence[int], pauses: Sequence[int] = ()) -> list[int]:
    """For calls that take so many `cycles`, after the design's reconfigurations or the `pauses` of a run. Collectives
    keep their order, and so do the other calls. Each waits for the earlier calls that write what it uses, or use what
    it writes.

    So during a collective the chip loads its next configuration, and runs the calls that do not need the result. Those
    lose the time that the collective takes of the DRAM.
    """
    written, used, starts = defaultdict[str, int](int), defaultdict[str, int](int), []
    units = links = 0
    for (call, part), wait, taken in zip(design.calls, pauses or design.reconfigurations, cycles, strict=True):
        ready = max([0, *(written[name] for name in call.sources), *(used[name] for name in call.destinations)])
        start = max(ready, links if part.transfers else units + wait)
        if part.transfers:
            links, units = start + taken, max(units, start) + min(taken, round(memory_cycles(part)))
        else:
            units = start + taken
        starts.append(start)
        written.update(dict.fromkeys(call.destinations, start + taken))
        used.update({name: max(used[name], start + taken) for name in (*call.sources, *call.destinations)})
    return starts


def elapsed(design: Design, cycles: Sequence[int], pauses: Sequence[int] = ()) -> int:
    """From the first call's start until all have ended."""
    return max(map(sum, zip(call_starts(design, cycles, pauses), cycles, strict=True)), default=0)


def memory_bytes(collective: Design) -> int:
    """It reads a chip's share, and writes the whole."""
    return ceil(sum(tensor.size * tensor.precision.bytes for tensor in collective.tensors))


def memory_cycles(collective: Design) -> float:
    return memory_bytes(collective) / collective.target.dram.gbps * collective.target.sustained_ghz
