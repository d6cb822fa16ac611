"""The Tensix family: a grid of cores and DRAM banks on a torus with two one-way networks."""

from functools import lru_cache
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from meshloom.ir.precision import Precision
from meshloom.ir.record import Record
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Fidelity as Fidelity
from meshloom.target.base import MAX_MESH_SIDE, Mesh, MeshSide, Proportion, Quantity, Rate, Target
from meshloom.target.graph import ResourceGraph, Site

TILE = 32
FACE = 16
"""The side of a quarter of a tile. In a block format, each row of a face shares an exponent."""
L1_ALIGNMENT = 16
NETWORKS = ("noc0", "noc1")

PASSES: dict[Fidelity, int] = {"lofi": 1, "hifi2": 2, "hifi3": 3, "hifi4": 4}

Delay = Annotated[float, Meta(ge=0, le=1e7)]
TorusPlace = Annotated[int, Meta(ge=0, lt=MAX_MESH_SIDE)]
TorusPlaces = Annotated[tuple[TorusPlace, ...], Meta(min_length=1)]

_TILE_BYTES = {precision: round(TILE * TILE * precision.bytes) for precision in Precision}


def tile_bytes(precision: Precision) -> int:
    return _TILE_BYTES[precision]


def tiles(elements: int) -> int:
    return ceil_div(elements, TILE)


def full_fidelity(a: Precision, b: Precision) -> Fidelity:
    """The fewest passes that use every bit. The first takes 7 bits of A and 5 of B, the second the rest of B, and the
    last two the rest of A."""
    short_a, short_b = a.is_block, b is Precision.Bfp4
    if short_a:
        return "lofi" if short_b else "hifi2"
    return "hifi3" if short_b else "hifi4"


class Core(Record, frozen=True):
    """A Tensix core's memory and rates.

    `dst_tiles` is the accumulator's size in 16-bit tiles. `hifi4_fp32_fault` marks a chip that gives rare wrong
    floats when HiFi4 meets a 32-bit accumulator, and `avoid_direct_unpack` one whose 32-bit path into the accumulator
    Tenstorrent's simulator cannot run.

    A tile product takes `pass_cycles` for each pass of its fidelity. The unpacker works beside it: it fetches each
    tile of a step once, and presents one tile for each product. `unpack_exposed` of the shorter of the two does not
    overlap.

    A movement engine that gathers takes `address_cycles` to find a run of elements, and `element_cycles` to copy one.
    """

    l1_bytes: Annotated[int, Meta(ge=1024, le=2**26)]
    circular_buffers: Quantity
    semaphores: Quantity
    runtime_args: Quantity
    dst_tiles: Annotated[int, Meta(ge=2, le=32)]
    hifi4_fp32_fault: bool
    avoid_direct_unpack: bool
    pass_cycles: Quantity
    unpack_bytes_per_cycle: Rate
    unpack_exposed: Annotated[float, Meta(ge=0, le=1)]
    pack_bytes_per_cycle: Rate
    subblock_cycles: Delay
    store_cycles: Delay
    address_cycles: Delay = 12.0
    element_cycles: Delay = 6.0


class VectorUnit(Record, frozen=True):
    """It works on `lanes` elements at once, at the intervals of the target's `funcs`. Each step of a sweep first takes
    `setup_cycles`, and folding a tile's rows or columns into one takes `reduce_cycles`."""

    lanes: Quantity = 32
    setup_cycles: Delay = 16.0
    reduce_cycles: Delay = 256.0


class Noc(Record, frozen=True):
    """Core (row, column) of the mesh is at (`core_columns[column]`, `core_rows[row]`) of the torus.

    An engine takes `issue_cycles` to ask for a tile. `multicast_cycles` is a block's handshake and path set-up, and
    `l1_latency` a read from another core. Where all cores trade with all others, each NOC carries `all_to_all` bytes a
    cycle.
    """

    width: MeshSide
    height: MeshSide
    core_columns: TorusPlaces
    core_rows: TorusPlaces
    bytes_per_cycle: Rate
    issue_cycles: Delay
    multicast_cycles: Delay
    l1_latency: Delay
    all_to_all: Rate = 208.0


class BankedDram(Record, frozen=True):
    """Tiles are interleaved over `banks`, which are (x, y) on the torus. The links around the banks limit each NOC
    to its entry of `read_bytes_per_cycle` and `write_bytes_per_cycle`. Cores that each read only the bank beside them
    share no link, and reach `beside_gbps` together. A read keeps its address modulo `read_alignment` bytes."""

    tier: Literal["hbm", "ddr"]
    gbps: Rate
    gib: Rate
    efficiency: Proportion
    latency: Delay
    banks: Annotated[tuple[tuple[TorusPlace, TorusPlace], ...], Meta(min_length=1, max_length=64)]
    read_bytes_per_cycle: tuple[Rate, Rate]
    write_bytes_per_cycle: tuple[Rate, Rate]
    beside_gbps: Rate | None = None
    read_alignment: Literal[16, 32, 64] = 64

    @property
    def bytes(self) -> int:
        return int(self.gib * 2**30)


class TensixTiming(Record, frozen=True):
    """The share of the nominal clock that a loaded card keeps, and the cycles that a program takes to start and end."""

    sustained_clock: Proportion
    launch_cycles: Delay


class Tensix(Target, tag="tensix", frozen=True, kw_only=True):
    family: ClassVar[str] = "tensix"
    compute_kind: ClassVar[str] = "core"
    memory_kind: ClassVar[str] = "core"

    core: Core
    noc: Noc
    dram: BankedDram
    timing: TensixTiming
    vector: VectorUnit = VectorUnit()

    def __post_init__(self) -> None:
        noc = self.noc
        for side, used, field, places, size in (
            ("cols", self.mesh.cols, "core_columns", noc.core_columns, noc.width),
            ("rows", self.mesh.rows, "core_rows", noc.core_rows, noc.height),
        ):
            if used > len(places):
                raise ValueError(f"mesh.{side} is {used}, but the chip has {len(places)} (see noc.{field})")
            if list(places) != sorted(set(places)) or places[-1] >= size:
                raise ValueError(f"noc.{field} must rise and stay below {size}")
        for x, y in self.dram.banks:
            if x >= noc.width or y >= noc.height or (x in noc.core_columns and y in noc.core_rows):
                raise ValueError(f"dram.banks has ({x}, {y}), which is not a free place on the torus")

    @property
    def graph(self) -> ResourceGraph:
        return _torus(self.mesh, self.noc, self.dram.banks)

    def safe_fidelity(self, wanted: Fidelity, accumulator: Precision) -> Fidelity:
        """hifi3 stands in for hifi4 where that gives wrong floats."""
        faulty = self.core.hifi4_fp32_fault and accumulator is Precision.Fp32
        return "hifi3" if wanted == "hifi4" and faulty else wanted

    @property
    def cores(self) -> int:
        return self.mesh.size

    @property
    def drams(self) -> dict[str, BankedDram]:
        return {self.dram.tier: self.dram}

    @property
    def tiers(self) -> tuple[str, ...]:
        return (self.dram.tier, "sram")

    @property
    def limits(self) -> dict[str, int]:
        """A core has three engines, and they run C++, so a nest may be as deep as a design can say."""
        return {"Fusion": 3, "Metapipeline": 3, "Banks": 16, "CounterNest": 32}

    @property
    def sustained_ghz(self) -> float:
        return self.clock_ghz * self.timing.sustained_clock

    @property
    def sram_bytes(self) -> int:
        return self.cores * self.core.l1_bytes

    @property
    def dram_bytes_per_cycle(self) -> float:
        return self.dram.gbps * self.dram.efficiency / self.sustained_ghz

    @property
    def bank_bytes_per_cycle(self) -> float:
        """Of one bank, to the cores beside it."""
        return min((self.dram.beside_gbps or 0) / self.sustained_ghz, self.dram_bytes_per_cycle) / len(self.dram.banks)

    @property
    def beside_banks(self) -> tuple[tuple[int, ...], ...]:
        """For each bank, the sites of the cores that NOC 0 takes its data to over links of their own."""
        return _beside(self.mesh, self.noc, self.dram.banks)

    def alignment(self, tier: str, writing: bool) -> int:
        """The two ends of a transfer have the same address modulo so many bytes."""
        return L1_ALIGNMENT if writing or tier == "sram" else self.dram.read_alignment

    def peak_macs(self, precision: Precision) -> float:
        return self.peak_at(full_fidelity(precision, precision))

    def peak_at(self, fidelity: Fidelity) -> float:
        return self.cores * TILE**3 / (self.core.pass_cycles * PASSES[fidelity])

    def dst_tiles(self, accumulator: Precision) -> int:
        return self.core.dst_tiles * 16 // accumulator.bits

    def step_cycles(self, shape: tuple[int, int], fidelity: Fidelity, a: Precision, b: Precision) -> float:
        """One K step of a subblock: a column of A tiles times a row of B tiles."""
        core, (height, width) = self.core, shape
        multiply = height * width * core.pass_cycles * PASSES[fidelity]
        fetched = height * tile_bytes(a) + width * tile_bytes(b)
        presented = height * width * (tile_bytes(a) + tile_bytes(b)) / 2
        unpack = (fetched + presented) / core.unpack_bytes_per_cycle
        return max(multiply, unpack) + core.unpack_exposed * min(multiply, unpack)

    def load_cycles(self, precision: Precision) -> float:
        """Copying one tile from L1 into the accumulator."""
        return max(self.core.pass_cycles, 2 * tile_bytes(precision) / self.core.unpack_bytes_per_cycle)

    def pack_cycles(self, precision: Precision, accumulate: bool = False) -> float:
        """Packing one tile from the accumulator into L1. To add to a tile, the packer first reads it."""
        return max(self.core.pass_cycles, tile_bytes(precision) * (1 + accumulate) / self.core.pack_bytes_per_cycle)

    def pin_cycles(self, size: float) -> float:
        """The least that so many bytes can take, at the rate of the DRAM's pins."""
        return size * self.sustained_ghz / self.dram.gbps

    def multicast_cycles(self, size: float) -> float:
        """Sending a block of so many bytes, with its handshake."""
        return self.noc.multicast_cycles + size / self.noc.bytes_per_cycle

    def miss_cycles(self, latency: float) -> float:
        """What an engine waits for a line that is not in its cache."""
        return self.noc.issue_cycles + latency

    def edit_cycles(self, precision: Precision) -> float:
        """A movement engine rewriting one tile in L1, a word at a time."""
        return tile_bytes(precision) / 4 * self.core.store_cycles

    def transfer_cycles(self, precision: Precision) -> float:
        """What one tile costs the engine that reads or writes it."""
        return max(self.noc.issue_cycles, tile_bytes(precision) / self.noc.bytes_per_cycle)

    def route(self, noc: int, start: int, end: int) -> list[int]:
        """The switches of a packet's fixed path: right then down on NOC 0, up then left on NOC 1. Each NOC's path
        is the other's way back."""
        if noc:
            return self.route(0, end, start)[::-1]
        width, height = self.noc.width, self.noc.height
        (y, x), (last_y, last_x) = divmod(start, width), divmod(end, width)
        across = [y * width + (x + step) % width for step in range((last_x - x) % width)]
        return across + [(y + step) % height * width + last_x for step in range((last_y - y) % height + 1)]


@lru_cache(maxsize=16)
def _beside(mesh: Mesh, noc: Noc, banks: tuple[tuple[int, int], ...]) -> tuple[tuple[int, ...], ...]:
    """A bank has the cores to its right, short of the next banks: in its own row, or else in a row that none has."""
    rows, found = noc.core_rows[: mesh.rows], dict[tuple[int, int], tuple[int, ...]]()
    free = {x: list(rows) for x, _ in banks}
    for x, y in sorted(banks, key=lambda bank: bank[1] not in rows):
        end = min((other for other in free if other > x), default=noc.width)
        columns = [column for column, at in enumerate(noc.core_columns[: mesh.cols]) if x < at < end]
        for row in sorted(free[x], key=lambda row: (row - y) % noc.height)[:1]:
            free[x].remove(row)
            found[x, y] = tuple(rows.index(row) * mesh.cols + column for column in columns)
    return tuple(found.get(bank, ()) for bank in banks)


@lru_cache(maxsize=16)
def _torus(mesh: Mesh, noc: Noc, banks: tuple[tuple[int, int], ...]) -> ResourceGraph:
    """Site row * cols + col is a core, and the banks follow. Links are shared, so their budgets bind nothing."""
    width, height = noc.width, noc.height
    places = [("core", x, y) for y in noc.core_rows[: mesh.rows] for x in noc.core_columns[: mesh.cols]]
    places += [("bank", x, y) for x, y in banks]
    switches = [(x, y) for y in range(height) for x in range(width)]
    links = {
        (y * width + x, (y + dy) % height * width + (x + dx) % width): None
        for x, y in switches
        for dx, dy in ((1, 0), (0, 1), (-1, 0), (0, -1))
    }
    unlimited = 8 * len(places)
    ports = dict.fromkeys(NETWORKS, (unlimited, unlimited))
    return ResourceGraph(
        tuple(Site(kind, x, y, (y * width + x,)) for kind, x, y in places),
        tuple(switches),
        tuple(links),
        dict.fromkeys(NETWORKS, unlimited),
        {"core": ports, "bank": ports},
    )
