"""The RDU family: a checkerboard of compute and memory units, with address generators down two edges."""

from functools import lru_cache
from math import ceil, inf
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from meshloom.ir.precision import Precision
from meshloom.ir.record import Record
from meshloom.target.base import Cycles, Mesh, Proportion, Quantity, Rate, Target
from meshloom.target.graph import ResourceGraph, Site


class Ports(Record, frozen=True):
    vector_in: Quantity
    vector_out: Quantity
    scalar_in: Quantity
    scalar_out: Quantity

    @property
    def budgets(self) -> dict[str, tuple[int, int]]:
        return {"vector": (self.vector_in, self.vector_out), "scalar": (self.scalar_in, self.scalar_out)}


class Pcu(Ports, frozen=True):
    """`lanes` are 32 bits wide. In a `systolic` unit one stream feeds every stage a different word."""

    lanes: Quantity
    stages: Quantity
    registers: Quantity
    counters: Quantity
    systolic: bool = False


class Pmu(Ports, frozen=True):
    """A bank is one 32-bit word wide."""

    kib: Annotated[int, Meta(ge=1, le=2**20)]
    banks: Quantity
    stages: Quantity

    @property
    def bytes(self) -> int:
        return self.kib * 1024


class Ag(Record, frozen=True):
    """Each address generator is one stream, in or out. `count` is at most two a switch row, unless they share."""

    count: Quantity
    bytes_per_cycle: Quantity
    scalar_in: Quantity
    scalar_out: Quantity


class Links(Record, frozen=True):
    vector: Quantity
    scalar: Quantity


class Dram(Record, frozen=True):
    """A stream sustains its efficiency's share of `gbps`. Latencies are in cycles."""

    tier: Literal["hbm", "ddr"]
    gbps: Rate
    read_latency: Cycles
    write_latency: Cycles
    read_efficiency: Proportion = 1.0
    write_efficiency: Proportion = 1.0
    burst_bytes: Literal[16, 32, 64, 128, 256] = 64
    gib: Rate | None = None

    @property
    def bytes(self) -> int | None:
        """Its capacity, if the target gives one."""
        return None if self.gib is None else int(self.gib * 2**30)


class Timing(Record, frozen=True):
    """Cycles to start a phase's units, to hand a buffer over after its token, and to load the next configuration."""

    startup_cycles: Cycles
    handover_cycles: Cycles
    reconfigure_cycles: Cycles


class Rdu(Target, tag="rdu", frozen=True, kw_only=True):
    """`capacity_dram` is a second, slower tier behind `dram`."""

    family: ClassVar[str] = "rdu"
    compute_kind: ClassVar[str] = "pcu"
    memory_kind: ClassVar[str] = "pmu"

    pcu: Pcu
    pmu: Pmu
    ag: Ag
    links: Links
    dram: Dram
    capacity_dram: Dram | None = None
    timing: Timing

    @property
    def graph(self) -> ResourceGraph:
        return _checkerboard(self.mesh, self.pcu, self.pmu, self.ag, self.links)

    @property
    def pcus(self) -> int:
        return (self.mesh.size + 1) // 2

    @property
    def pmus(self) -> int:
        return self.mesh.size // 2

    @property
    def drams(self) -> dict[str, Dram]:
        return {dram.tier: dram for dram in (self.dram, self.capacity_dram) if dram}

    @property
    def tiers(self) -> tuple[str, ...]:
        return (*self.drams, "sram")

    @property
    def limits(self) -> dict[str, int]:
        return {"Fusion": 2, "Metapipeline": self.pcu.stages, "Banks": self.pmu.banks, "CounterNest": self.pcu.counters}

    @property
    def reconfigure_cycles(self) -> int:
        return self.timing.reconfigure_cycles

    @property
    def sram_bytes(self) -> int:
        return self.pmus * self.pmu.bytes

    @property
    def has_ported_memories(self) -> bool:
        """Whether several streams can leave one memory unit."""
        return self.pmu.vector_out > 1

    @property
    def chain_stride(self) -> int:
        """A read passes from a unit of a home to one so many further on. Each step of that takes an input from both
        sides, and two more inputs are left for the streams that write."""
        return 2 if self.pmu.vector_in >= 6 else 1

    def pmus_for(self, size: float) -> int:
        """The memory units that hold so many bytes."""
        return max(1, ceil(size / self.pmu.bytes))

    def lanes(self, precision: Precision) -> int:
        """Elements in a vector: 64-bit ones pair lanes, and narrow ones pack."""
        return max(1, self.pcu.lanes * 32 // precision.bits)

    def bank_words(self, precision: Precision) -> int:
        """Elements that a PMU's banks serve in a cycle."""
        return max(1, self.pmu.banks * 32 // precision.bits)

    def move_lanes(self, precision: Precision) -> int:
        """Elements that move between a PMU and a vector link in a cycle."""
        return min(self.lanes(precision), self.bank_words(precision))

    def burst_words(self, tier: str, precision: Precision) -> int:
        """Elements that leave a tier at once: a burst of DRAM, or what a PMU's banks serve in a cycle."""
        return int(dram.burst_bytes / precision.bytes) if (dram := self.drams.get(tier)) else self.bank_words(precision)

    def peak_macs(self, precision: Precision) -> float:
        return self.pcus * self.pcu.stages * self.lanes(precision)

    def bytes_per_cycle(self, tier: str, write: bool) -> float:
        """What all streams of one direction sustain together."""
        dram = self.drams[tier]
        return dram.gbps / self.clock_ghz * (dram.write_efficiency if write else dram.read_efficiency)

    @property
    def read_rate(self) -> float:
        """The bytes a cycle that all loads from `dram` sustain."""
        return self.bytes_per_cycle(self.dram.tier, write=False)

    def filling_streams(self, each: float = inf) -> float:
        """How many loads keep `dram` busy, if `each` takes so many bytes a cycle, or all that its AG gives."""
        return self.read_rate / min(each, self.ag.bytes_per_cycle)


@lru_cache(maxsize=16)
def _checkerboard(mesh: Mesh, pcu: Pcu, pmu: Pmu, ag: Ag, links: Links) -> ResourceGraph:
    """Site row * cols + col is a PCU where row + col is even. Address generators follow, left and right in turn."""
    width = mesh.cols + 1
    sites = [
        Site(
            "pmu" if (x + y) % 2 else "pcu",
            x + 0.5,
            y + 0.5,
            tuple(y * width + x + d for d in (0, 1, width, width + 1)),
        )
        for y in range(mesh.rows)
        for x in range(mesh.cols)
    ]
    for index in range(ag.count):
        y, right = (index // 2) * (mesh.rows + 1) // ((ag.count + 1) // 2), index % 2
        sites.append(Site("ag", mesh.cols + 0.5 if right else -0.5, y, (y * width + right * mesh.cols,)))
    switches = [(x, y) for y in range(mesh.rows + 1) for x in range(width)]
    wires = [
        (y * width + x, (y + dy) * width + x + dx)
        for x, y in switches
        for dx, dy in ((1, 0), (-1, 0), (0, 1), (0, -1))
        if 0 <= x + dx < width and 0 <= y + dy <= mesh.rows
    ]
    ports = {"pcu": pcu.budgets, "pmu": pmu.budgets, "ag": {"vector": (1, 1), "scalar": (ag.scalar_in, ag.scalar_out)}}
    capacity = {"vector": links.vector, "scalar": links.scalar}
    return ResourceGraph(tuple(sites), tuple(switches), tuple(wires), capacity, ports)
