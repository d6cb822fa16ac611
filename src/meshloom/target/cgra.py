"""The CGRA family: a mesh of scalar elements, each stepping through its own configuration words."""

from functools import lru_cache
from math import ceil
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from meshloom.errors import BadInput, suggest
from meshloom.ir.precision import Precision
from meshloom.ir.record import Record
from meshloom.target.base import Mesh, Rate, Target
from meshloom.target.graph import ResourceGraph, Site

MEMORY = "Memory"
"""The unit that loads and stores."""

DIRECTIONS = ((-1, 0), (0, 1), (1, 0), (0, -1))
"""North, east, south and west, as steps in row and column."""

RowOrColumn = Annotated[int, Meta(ge=0)]


class ElementSet(Record, frozen=True):
    """The elements in any of `rows`, in any of `cols`, or `at` a (row, column)."""

    rows: tuple[RowOrColumn, ...] = ()
    cols: tuple[RowOrColumn, ...] = ()
    at: tuple[tuple[RowOrColumn, RowOrColumn], ...] = ()

    def holds(self, row: int, col: int) -> bool:
        return row in self.rows or col in self.cols or (row, col) in self.at


class Heap(Record, frozen=True):
    """The flat memory behind the ports. The array stalls while a cycle's accesses pass at `gbps`."""

    gbps: Rate
    mib: Annotated[int, Meta(ge=1, le=4096)] = 4096


class Cgra(Target, tag="cgra", frozen=True, kw_only=True):
    """Every element has all of `alu` and `funcs`, but for those that `only` confines to a region.

    An element chains up to `fusion` one-cycle operations in a cycle. The sequencer holds `scalars` words that pass
    between loops, and keeps up to `stages` iterations in flight.
    """

    family: ClassVar[str] = "cgra"
    compute_kind: ClassVar[str] = "element"
    memory_kind: ClassVar[str] = "heap"

    topology: Literal["mesh", "torus"] = "mesh"
    word_bits: Literal[16, 32, 64] = 64
    registers: Annotated[int, Meta(ge=1, le=64)] = 8
    config_words: Annotated[int, Meta(ge=1, le=256)] = 32
    scalars: Annotated[int, Meta(ge=1, le=1024)] = 64
    stages: Annotated[int, Meta(ge=2, le=256)] = 64
    fusion: Annotated[int, Meta(ge=1, le=4)] = 1
    packed: Literal["none", "I8x8", "I16x4", "I32x2"] = "none"
    memory: ElementSet = ElementSet(cols=(0,))
    only: dict[str, ElementSet] = {}
    dram: Heap

    def __post_init__(self) -> None:
        if self.packed != "none" and self.word_bits != 64:
            raise BadInput(f"packed: {self.packed} needs words of 64 bits, not {self.word_bits}", field="packed")
        for precision in self.precisions:
            if precision.is_float and (precision is not Precision.Fp32 or self.word_bits < 32):
                message = f"precisions: elements of {self.word_bits} bits cannot have {precision}"
                advice = """floats are fp32, in 32 bits or more; list the rest, as in --set 'precisions=["int16"]'"""
                raise BadInput(f"{message}: {advice}", field="precisions")
        listed = (*self.alu, *self.funcs)
        for unit in self.only:
            if unit not in listed:
                raise BadInput(f"only.{unit} is in neither alu nor funcs; {suggest(unit, listed)}", field="only")
        for field, region in {"memory": self.memory, **{f"only.{unit}": at for unit, at in self.only.items()}}.items():
            places = (*region.at, *((row, 0) for row in region.rows), *((0, col) for col in region.cols))
            if any(row >= self.mesh.rows or col >= self.mesh.cols for row, col in places):
                size = f"{self.mesh.rows}x{self.mesh.cols}"
                raise BadInput(f"{field} lies outside the {size} mesh; rows and columns count from 0", field=field)

    @property
    def graph(self) -> ResourceGraph:
        return _array(self.mesh, self.topology == "torus")

    @property
    def elements(self) -> int:
        return self.mesh.size

    @property
    def drams(self) -> dict[str, Heap]:
        """The heap stands where other chips have DRAM."""
        return {"sram": self.dram}

    @property
    def tiers(self) -> tuple[str, ...]:
        return ("sram",) if self.sites_with(MEMORY) else ()

    @property
    def limits(self) -> dict[str, int]:
        """An outer loop counts in one of the sequencer's scalars."""
        return {"Fusion": self.fusion, "Metapipeline": 1, "Banks": 1, "CounterNest": 1 + self.scalars}

    @property
    def simd(self) -> tuple[str, ...]:
        return () if self.packed == "none" else (self.packed,)

    @property
    def lanes(self) -> int:
        return int(self.packed[-1]) if self.simd else 1

    @property
    def sram_bytes(self) -> int:
        return self.dram.mib * 2**20

    def peak_macs(self, precision: Precision) -> float:
        """A multiply and an add take an element each, unless they are integers and fuse."""
        pairs = self.elements if self.fusion > 1 and not precision.is_float else self.elements / 2
        return min(self.multiplies(precision), self._lanes_of(precision) * pairs)

    def multiplies(self, precision: Precision) -> int:
        """The most in a cycle, if the elements did nothing else."""
        return self._lanes_of(precision) * len(self.sites_with("FMul" if precision.is_float else "Mul"))

    def _lanes_of(self, precision: Precision) -> int:
        return self.lanes if not precision.is_float and precision.bits * self.lanes <= self.word_bits else 1

    def has(self, site: int, unit: str | None) -> bool:
        """Whether an element has an operation of `alu`, a unit of `funcs`, or `MEMORY`. All of them have None."""
        place = divmod(site, self.mesh.cols)
        if unit == MEMORY:
            return self.memory.holds(*place)
        if unit in self.only:
            return self.only[unit].holds(*place)
        return unit is None or unit in self.alu or unit in self.funcs

    def holds(self, number: int) -> bool:
        """Whether an integer fits a word."""
        return (number if number >= 0 else ~number).bit_length() < self.word_bits

    def check_argument(self, name: str, number: int) -> None:
        if not self.holds(number):
            raise BadInput(f"argument '{name}' does not fit the {self.word_bits} bits of a word", field=name)

    def sites_with(self, unit: str | None) -> tuple[int, ...]:
        return tuple(site for site in range(self.elements) if self.has(site, unit))

    def neighbours(self, site: int) -> list[int | None]:
        """The element in each of `DIRECTIONS`."""
        return _neighbours(self.mesh, self.topology == "torus", site)

    def access_cycles(self, size: int) -> int:
        """How long a cycle lasts when its loads and stores move `size` bytes."""
        return max(1, ceil(size * 2**20 / self.bytes_per_mebicycle))

    @property
    def bytes_per_mebicycle(self) -> int:
        """The heap's rate as an integer, so that a testbench stalls exactly as the simulator does."""
        return max(1, round(self.dram.gbps / self.clock_ghz * 2**20))


def _neighbours(mesh: Mesh, torus: bool, site: int) -> list[int | None]:
    """A side of two has no link round the back: its ends are neighbours already."""
    found: list[int | None] = []
    for down, right in DIRECTIONS:
        row, col = site // mesh.cols + down, site % mesh.cols + right
        row = row % mesh.rows if torus and mesh.rows > 2 else row
        col = col % mesh.cols if torus and mesh.cols > 2 else col
        found.append(row * mesh.cols + col if 0 <= row < mesh.rows and 0 <= col < mesh.cols else None)
    return found


@lru_cache(maxsize=16)
def _array(mesh: Mesh, torus: bool) -> ResourceGraph:
    """Element row * cols + col has the switch of the same number, its crossbar. A link takes one word in each slot."""
    places = [(site % mesh.cols + 0.5, site // mesh.cols + 0.5) for site in range(mesh.size)]
    sites = tuple(Site("element", x, y, (site,)) for site, (x, y) in enumerate(places))
    links = [(site, to) for site in range(len(sites)) for to in _neighbours(mesh, torus, site) if to is not None]
    return ResourceGraph(sites, tuple(places), tuple(links), {"word": 1}, {"element": {"word": (4, 4)}})
