"""What loading the next call's first blocks adds to a program."""

from collections.abc import Iterable
from typing import NamedTuple

from meshloom.ir.precision import Precision
from meshloom.target.tensix import Tensix, tile_bytes


class SlotLoad(NamedTuple):
    """Each of so many `senders` reads `rows` x `columns` tiles of a slot, and multicasts them if they are `shared`."""

    rows: int
    columns: int
    precision: Precision
    senders: int
    shared: bool

    @property
    def dram_bytes(self) -> int:
        return self.rows * self.columns * tile_bytes(self.precision) * self.senders

    def cycles(self, noc: int, target: Tensix) -> float:
        size, own = self.dram_bytes, self.rows * self.columns * target.transfer_cycles(self.precision)
        reading = max(own, size / target.dram.read_bytes_per_cycle[noc]) + target.dram.latency
        return reading + target.multicast_cycles(size / self.senders) * self.shared if size else 0.0


class SpareTime(NamedTuple):
    """The `cycles` that a program's writer and reader have after their gathers, and their `nocs`."""

    cycles: tuple[float, float]
    nocs: tuple[int, int]

    def overrun(self, loads: Iterable[tuple[int, SlotLoad]], target: Tensix) -> float:
        """How much later the program ends. Each load comes with its engine."""
        left = list(self.cycles)
        for engine, load in loads:
            left[engine] -= load.cycles(self.nocs[engine], target)
        return max(0.0, -min(left))
