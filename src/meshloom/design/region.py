"""A region: the part of a phase that one builder makes, and the ports through which it trades tiles with others."""

from meshloom.design.cells import LoopSchedule
from meshloom.design.cgra import CgraSchedule
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.tensix import TensixSchedule
from meshloom.design.tensix_groups import GroupSchedule
from meshloom.ir.precision import Precision
from meshloom.ir.record import Node, Record


class StreamSchedule(Node, frozen=True):
    """Cells that work on tiles as they stream by: so many `instances`, each on `pcus` compute units."""

    instances: int
    pcus: int


Schedule = GemmSchedule | LoopSchedule | StreamSchedule | TensixSchedule | GroupSchedule | CgraSchedule


class TileType(Record, frozen=True):
    """What one slot of `buffer` holds."""

    buffer: str
    precision: Precision
    shape: tuple[int, ...]


class TilePort(Record, frozen=True):
    """A region's end of the phase's channel number `channel`, whose other end is in another region.

    Each token stands for one of each of `tiles`. They come in the `order` of a nest of counters, each with its
    count, outermost first; or of several nests, one after another.
    """

    channel: int
    tiles: tuple[TileType, ...]
    order: tuple[tuple[str, int], ...]


class Region(Record, frozen=True):
    """Its stages are those that name it. `schedule` tells the model and the report what the mapper chose; the
    simulator runs the stages alone. `budget` is the most units of each kind that it may use; a kind that is left out
    has no limit but the chip's."""

    schedule: Schedule
    budget: dict[str, int] = {}
    inputs: tuple[TilePort, ...] = ()
    outputs: tuple[TilePort, ...] = ()
