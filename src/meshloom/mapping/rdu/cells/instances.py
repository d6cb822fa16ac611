"""An instance of a phase's cells, and the waits and signals round a stage's tiles."""

from collections import defaultdict
from dataclasses import dataclass, field

from meshloom.design.program import Loop, Op, Signal, Wait
from meshloom.mapping.rdu.cells import tiling
from meshloom.mapping.rdu.cells.datapath import Datapath


class Handshakes:
    """What a stage does `before` and `after` the rest, inside so many of its tiles' counters."""

    def __init__(self) -> None:
        self.before, self.after = defaultdict[int, list[Op]](list), defaultdict[int, list[Op]](list)

    def add(self, channel: int, reads: bool, depth: int) -> None:
        self.before[depth].append(Wait(channel, "token" if reads else "credit"))
        self.after[depth].append(Signal(channel, "credit" if reads else "token"))

    def program(self, work: list[Op], counts: list[int]) -> list[Op]:
        body = [*self.before[len(counts)], *work, *self.after[len(counts)]]
        for level in reversed(range(len(counts))):
            body = [*self.before[level], Loop(tiling.counter(level), counts[level], tuple(body)), *self.after[level]]
        return body


@dataclass(eq=False)
class Instance:
    """`pools` are the memory units that its pooled buffers share."""

    stage: int
    path: Datapath
    tiles: tiling.InstanceTiles
    handshakes: Handshakes = field(default_factory=Handshakes)
    pools: dict[str, int] = field(default_factory=dict)
