"""Deals the rows of a product's feed buffers out to the earlier calls that can load them."""

from bisect import bisect_left
from collections.abc import Mapping
from copy import copy
from math import ceil

from meshloom.cost.preloads import preload_cost
from meshloom.design.preload import Preload
from meshloom.design.preloading import PreloadedBuffer
from meshloom.ir.formats import Array
from meshloom.mapping.rdu.preloads import SpareWires, Way, credited_bytes
from meshloom.pipeline.graphs.parts import MappedPart
from meshloom.target.rdu import Rdu

USABLE, UNEVEN = 0.95, 1.2
"""A courier gives away that share of the DRAM's rate, less so many times its own mean, as its loads come in bursts."""
TRACK_SHARE = 0.65
"""Of several tracks, each takes that share of a stream's rate, so that it keeps up beside the writes of a courier."""
PORTIONS = 48
"""The most that the bytes of a courier with one track are dealt out in."""


class Courier:
    """A call that can carry preloads, on as many tracks as fill the DRAM. Those of a track run one after another at
    `rate` bytes a cycle. `starts` has the cycle of each track's next: the first waits until the courier has filled its
    own buffers."""

    def __init__(self, part: MappedPart, target: Rdu) -> None:
        (design, estimate), dram = part, target.dram
        own = max(1, estimate.modeled_cycles)
        rate = target.read_rate
        first = min(estimate.dram_cycles, max(estimate.operand_stall_cycles, credited_bytes(design) / rate))
        idle = max(0, USABLE - UNEVEN * (estimate.dram_cycles - first) / max(1, own - first)) * rate
        tracks = ceil(idle / (TRACK_SHARE * target.ag.bytes_per_cycle)) if idle > target.ag.bytes_per_cycle else 1
        self.starts = [first + dram.read_latency] * tracks
        self.rate, self._end = idle / tracks, own - 2 * dram.read_latency
        self.wires = SpareWires(design, target, own)

    def bytes_on(self, track: int) -> float:
        return 0 if self.wires.is_spent else self.rate * max(0, self._end - self.starts[track])

    @property
    def bytes(self) -> float:
        """Those that it can still bring."""
        return sum(map(self.bytes_on, range(len(self.starts))))

    def copy(self) -> "Courier":
        twin = copy(self)
        twin.wires, twin.starts = self.wires.copy(), list(self.starts)
        return twin


def dealt(
    user: int, buffers: Mapping[str, PreloadedBuffer], couriers: dict[int, Courier], rooms: Array, target: Rdu
) -> list[Preload]:
    """Streams that fill buffers of one shape, from the latest courier back, or none if they cannot. `rooms` has what
    each site has free from each call on, and what is `left` of a buffer for earlier couriers must fit that. Each of
    the `couriers` that it draws on is replaced by a copy."""
    like = next(iter(buffers.values()))
    (_, height, width), precision = like.buffer.shape, like.buffer.precision
    fetched = max(like.row_bytes, preload_cost(like, 0, like.rows, 1, target).bytes / like.rows)
    grain = min(height, target.burst_words(target.dram.tier, precision))
    fitting = {name: (rooms[:, to.site] / like.row_bytes).tolist() for name, to in buffers.items()}

    def urgency(name: str, rows: int) -> tuple[int, int, str]:
        """Led by the first call during which so many rows fit."""
        return bisect_left(fitting[name], rows), rows, name

    left, preloads = dict.fromkeys(buffers, like.rows), list[Preload]()
    for number in sorted(couriers, reverse=True):
        waiting = {name: urgency(name, rows) for name, rows in left.items()}
        if max(waiting.values())[0] > number:
            return []
        tracks = [at for at in range(len(couriers[number].starts)) if couriers[number].bytes_on(at) >= grain * fetched]
        courier = couriers[number] = couriers[number].copy() if tracks else couriers[number]
        for track in tracks:
            stops, ways, spare = dict(left), dict[str, Way](), courier.bytes_on(track) / fetched
            portion = grain * (ceil(spare / PORTIONS / grain) if len(courier.starts) == 1 else int(spare / grain))
            while waiting and 0 < (rows := min(portion, left[name := max(waiting.values())[-1]])) <= spare:
                if way := ways.get(name) or courier.wires.stream_to(buffers[name].site, len(courier.starts) > 1):
                    ways[name], left[name], spare = way, left[name] - rows, spare - rows
                waiting[name] = urgency(name, left[name])
                if not way or not left[name]:
                    del waiting[name]
            lanes = min(ceil(courier.rate / fetched * width), target.move_lanes(precision))
            for name, way in ways.items():
                delay = ceil(courier.starts[track])
                preloads.append(Preload(number, user, name, left[name], stops[name], delay, lanes, *way))
                courier.starts[track] += (stops[name] - left[name]) * fetched / courier.rate
                waiting.pop(name, None)
        if not (left := {name: rows for name, rows in left.items() if rows}):
            return preloads
    return []
