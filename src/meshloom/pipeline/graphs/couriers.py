"""Deals the rows of a product's feed buffers out to the earlier calls that can load them."""

from bisect import bisect_left
from collections.abc import Mapping
from copy import copy
from math import ceil

from meshloom.cost.preloads import preload_cost
from meshloom.design.netlist import Route
from meshloom.design.preload import Preload
from meshloom.design.preloading import PreloadedBuffer
from meshloom.ir.formats import Array
from meshloom.mapping.rdu.preloads import SpareWires, credited_bytes
from meshloom.pipeline.graphs.parts import MappedPart
from meshloom.target.rdu import Rdu

USABLE, UNEVEN = 0.95, 1.2
"""A courier gives away that share of the DRAM's rate, less so many times its own mean, as its loads come in bursts."""
PORTIONS = 48
"""The most that a courier's bytes are dealt out in."""


class Courier:
    """A call that can carry preloads, one after another at `rate` bytes a cycle. The next would `start` at that cycle:
    the first waits until the courier has filled its own buffers."""

    def __init__(self, part: MappedPart, target: Rdu) -> None:
        (design, estimate), dram = part, target.dram
        own = max(1, estimate.modeled_cycles)
        rate = target.read_rate
        first = min(estimate.dram_cycles, max(estimate.operand_stall_cycles, credited_bytes(design) / rate))
        self.start = first + dram.read_latency
        idle = max(0, USABLE - UNEVEN * (estimate.dram_cycles - first) / max(1, own - first)) * rate
        self.rate, self._end = min(idle, target.ag.bytes_per_cycle), own - 2 * dram.read_latency
        self.wires = SpareWires(design, target, own)

    @property
    def bytes(self) -> float:
        """Those that it can still bring."""
        return self.rate * max(0, self._end - self.start)

    def copy(self) -> "Courier":
        twin = copy(self)
        twin.wires = self.wires.copy()
        return twin


def dealt(
    user: int, buffers: Mapping[str, PreloadedBuffer], couriers: Mapping[int, Courier], rooms: Array, target: Rdu
) -> list[Preload]:
    """Streams that fill buffers of one shape, from the latest courier back, or none if they cannot. `rooms` has what
    each site has free from each call on, and what is `left` of a buffer for earlier couriers must fit that."""
    like = next(iter(buffers.values()))
    (_, height, width), precision = like.buffer.shape, like.buffer.precision
    fetched = max(like.row_bytes, preload_cost(like, 0, like.rows, 1, target).bytes / like.rows)
    grain = min(height, target.burst_words(target.dram.tier, precision))
    fitting = {name: (rooms[:, to.site] / like.row_bytes).tolist() for name, to in buffers.items()}

    def urgency(name: str, rows: int) -> tuple[int, int, str]:
        """Led by the first call during which so many rows fit."""
        return bisect_left(fitting[name], rows), rows, name

    left, preloads = dict.fromkeys(buffers, like.rows), list[Preload]()
    for number, courier in sorted(couriers.items(), reverse=True):
        waiting = {name: urgency(name, rows) for name, rows in left.items()}
        if max(waiting.values())[0] > number:
            return []
        stops, ways, spare = dict(left), dict[str, tuple[int, int, Route]](), courier.bytes / fetched
        portion = grain * ceil(spare / PORTIONS / grain)
        while waiting and 0 < (rows := min(portion, left[name := max(waiting.values())[-1]])) <= spare:
            if way := ways.get(name) or courier.wires.stream_to(buffers[name].site):
                ways[name], left[name], spare = way, left[name] - rows, spare - rows
            waiting[name] = urgency(name, left[name])
            if not way or not left[name]:
                del waiting[name]
        lanes = min(ceil(courier.rate / fetched * width), target.move_lanes(precision))
        for name, way in ways.items():
            preloads.append(Preload(number, user, name, left[name], stops[name], ceil(courier.start), lanes, *way))
            courier.start += (stops[name] - left[name]) * fetched / courier.rate
        if not (left := {name: rows for name, rows in left.items() if rows}):
            return preloads
    return []
