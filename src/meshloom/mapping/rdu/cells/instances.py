"""An instance of a phase's cells, and the waits and signals round a stage's tiles."""

from dataclasses import dataclass, field

from meshloom.design.program import Loop, Op, Signal, Wait
from meshloom.mapping.rdu.cells import tiling
from meshloom.mapping.rdu.cells.datapath import Datapath


@dataclass
class Handshakes:
    """What a stage does before and after all its tiles, and round each of them."""

    first: list[Op] = field(default_factory=list)
    before: list[Op] = field(default_factory=list)
    after: list[Op] = field(default_factory=list)
    last: list[Op] = field(default_factory=list)

    def add(self, channel: int, reads: bool, per_tile: bool) -> None:
        wait, signal = (
            (Wait(channel, "token"), Signal(channel, "credit"))
            if reads
            else (Wait(channel, "credit"), Signal(channel, "token"))
        )
        (self.before if per_tile else self.first).append(wait)
        (self.after if per_tile else self.last).append(signal)

    def program(self, work: Op, counts: list[int]) -> list[Op]:
        body = [*self.before, work, *self.after]
        for level in reversed(range(len(counts))):
            body = [Loop(tiling.counter(level), counts[level], tuple(body))]
        return [*self.first, *body, *self.last]


@dataclass
class Instance:
    stage: int
    path: Datapath
    tiles: tiling.InstanceTiles
    handshakes: Handshakes = field(default_factory=Handshakes)
