"""What the description of every family has in common."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.ir.record import Record
from meshloom.ir.workload import Dataflow
from meshloom.target.graph import ResourceGraph
from meshloom.target.system import Interconnect, VendorRuntime

MAX_MESH_SIDE = 128

Quantity = Annotated[int, Meta(ge=1, le=4096)]
Cycles = Annotated[int, Meta(ge=0, le=10**7)]
Rate = Annotated[float, Meta(ge=1e-3, le=1e7)]
Proportion = Annotated[float, Meta(ge=0.01, le=1)]
Price = Annotated[float, Meta(ge=0, le=1e12)]
MeshSide = Annotated[int, Meta(ge=1, le=MAX_MESH_SIDE)]


class Mesh(Record, frozen=True):
    rows: MeshSide
    cols: MeshSide

    @property
    def size(self) -> int:
        return self.rows * self.cols


class FuncUnit(Record, frozen=True):
    """A multi-cycle unit: cycles until its result, and between two operations."""

    latency: Quantity
    interval: Quantity = 1


class Energy(Record, frozen=True):
    """What each event takes on a chip that runs at `nominal_ghz`. Its voltage moves by `voltage_slope` of any change
    of clock, and these figures as its square.

    An operation also passes a stage's registers. An access is to a memory of `sram_kib`, and grows as the root of the
    size. A hop passes one switch, whose crossbar grows with its links. `idle_w` is static power that is not the die's.
    """

    nominal_ghz: Rate
    add_pj: Annotated[dict[Precision, Price], Meta(min_length=1)]
    multiply_pj: Annotated[dict[Precision, Price], Meta(min_length=1)]
    sram_kib: Rate
    sram_pj_per_byte: Price
    hop_pj_per_byte: Price
    dram_pj_per_byte: Annotated[dict[Literal["hbm", "ddr", "sram"], Price], Meta(min_length=1)]
    hop_pj_per_byte_per_link: Price = 0.0
    chip_link_pj_per_byte: Price = 0.0
    register_pj: Price = 0.0
    configure_pj: Price = 0.0
    leakage_w_per_mm2: Price = 0.0
    idle_w: Price = 0.0
    voltage_slope: Annotated[float, Meta(ge=0, le=1)] = 0.0


class Provenance(Record, frozen=True):
    """Where the figures under `keys` come from. A key that names a table covers all of it."""

    keys: tuple[str, ...]
    kind: Literal["published", "derived", "fitted", "assumed"]
    source: str


class Target(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="family"):
    """A chip. Each family subclasses this with its tag, and has a `dram` table with `gbps`.

    `area` has the square microns of each item of `inventory`.
    """

    family: ClassVar[str]
    compute_kind: ClassVar[str]
    """The kind of site that the report counts as a PCU."""
    memory_kind: ClassVar[str]
    """The kind of site that the report counts as a PMU."""

    name: str
    description: str = ""
    clock_ghz: Rate
    mesh: Mesh
    precisions: tuple[Precision, ...]
    dataflows: tuple[Dataflow, ...] = ()
    alu: tuple[str, ...] = ()
    funcs: dict[str, FuncUnit] = {}
    energy: Energy | None = None
    area: dict[str, Price] = {}
    interconnect: Interconnect | None = None
    runtime: VendorRuntime | None = None
    provenance: tuple[Provenance, ...] = ()

    @property
    def graph(self) -> ResourceGraph:
        raise NotImplementedError

    @property
    def tiers(self) -> tuple[str, ...]:
        """The memory tiers, the default for operands first."""
        raise NotImplementedError

    @property
    def limits(self) -> dict[str, int]:
        """The largest Fusion, Metapipeline, Banks and CounterNest."""
        raise NotImplementedError

    @property
    def simd(self) -> tuple[str, ...]:
        return ()

    @property
    def sustained_ghz(self) -> float:
        return self.clock_ghz

    @property
    def usual_precision(self) -> Precision:
        """fp32 where it multiplies that, else bf16, else the first format that it has."""
        preferred = (Precision.Fp32, Precision.Bf16, *self.precisions)
        return next((each for each in preferred if each in self.precisions), Precision.Bf16)

    @property
    def reconfigure_cycles(self) -> int:
        """Between one configuration and the next, beyond what each takes to start."""
        return 0

    @property
    def sram_bytes(self) -> int:
        raise NotImplementedError

    @property
    def memory_unit_bytes(self) -> int:
        """The SRAM of each site of `memory_kind`, or 0 if there is none."""
        units = self.graph.count(self.memory_kind)
        return self.sram_bytes // units if units else 0

    def peak_macs(self, precision: Precision) -> float:
        """Multiply-adds a cycle over the whole chip."""
        raise NotImplementedError

    def latency(self, op: str) -> int:
        """Cycles until an operation's result."""
        func = OPS[op].func
        return self.funcs[func].latency if func else 1

    def interval(self, op: str) -> int:
        """Cycles between two operations on one unit."""
        func = OPS[op].func
        return self.funcs[func].interval if func else 1

    def longest_interval(self, ops: Iterable[str]) -> int:
        """Cycles between two vectors through cells in a row. What is not in the operation table takes one."""
        return max((self.interval(op) for op in ops if op in OPS), default=1)

    def microseconds(self, cycles: float) -> float:
        return cycles / self.sustained_ghz / 1e3

    def cycles_in(self, microseconds: float) -> int:
        return round(microseconds * 1e3 * self.sustained_ghz)
