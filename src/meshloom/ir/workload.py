"""What one design computes, and the user's choices about how."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from meshloom.ir.collective import Collective
from meshloom.ir.dataflow_graph import DataflowGraph
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.record import Record

Workload = Gemm | Function | Graph | DataflowGraph | Collective
Positive = Annotated[int, Meta(ge=1)]
Fidelity = Literal["lofi", "hifi2", "hifi3", "hifi4"]


class Dataflow(StrEnum):
    Reduction = "reduction"
    OutputStationary = "output-stationary"
    WeightStationary = "weight-stationary"


class FeedRoom(Record, frozen=True):
    """Where earlier calls can leave the start of a product's B: if it has n feed buffers, on the first n of `sites`,
    and up to `sizes[n - 1]` bytes in each. A site of -1 is any."""

    sites: tuple[int, ...]
    sizes: tuple[int, ...]


class Options(Record, frozen=True):
    """What is None the compiler chooses. What is given is obeyed or refused.

    `tile` has one number or two. `sites` pins the memory units of an operand whose tier is sram, and `reserved`
    are sites that hold other data, which the design leaves alone. `as_written` forbids reordering or reassociating any
    loop, and so includes `ordered_floats`. There are `chips` chips in all, in `pipeline` stages. "edp" is the
    product of energy and time. `tentative` sites are the compiler's own idea, and are refused unless they route soon.
    `occupied` has memory units that the design may use, each with the bytes of other data that it must leave there.
    Beside other calls in one phase, it takes no more than a `share` of the units, and `link_loads` has for each network
    the nets that are on each link already.
    """

    tile: tuple[Positive, ...] | None = None
    tile_k: Positive | None = None
    par: Positive | None = None
    lanes: Positive | None = None
    dataflow: Dataflow | None = None
    tier: dict[str, Literal["sram", "hbm", "ddr"]] = {}
    subblock: tuple[Positive, Positive] | None = None
    fidelity: Fidelity | None = None
    acc: Literal["native"] | None = None
    ordered_floats: bool = False
    no_fuse: bool = False
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    sites: dict[str, tuple[int, ...]] = {}
    reserved: tuple[int, ...] = ()
    as_written: bool = False
    chips: Positive = 1
    pipeline: Positive = 1
    minimize: Literal["time", "energy", "edp"] = "time"
    tentative: bool = False
    occupied: tuple[tuple[int, int], ...] = ()
    feed_room: FeedRoom | None = None
    share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    link_loads: dict[str, bytes] = {}

    def __post_init__(self) -> None:
        if self.as_written:
            force_setattr(self, "ordered_floats", True)

    @property
    def pins_loops(self) -> bool:
        """Whether they give a tile, instances or lanes."""
        return bool(self.tile or self.tile_k or self.par or self.lanes)

    @property
    def stage_chips(self) -> int:
        """The chips of each stage of the pipeline."""
        return self.chips // self.pipeline
