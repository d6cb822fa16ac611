"""Weights that are loaded during an earlier call than the one that multiplies by them."""

from meshloom.design.netlist import Route
from meshloom.ir.record import Record


class Preload(Record, frozen=True):
    """During call number `courier`, a stream does part of the work of a `preloaded` stage of the later call `user`.

    It fills `buffer` from row `first` up to `stop`, where rows are counted on through the slots. It starts `delay`
    cycles into the courier, and moves `lanes` elements a cycle from the address generator on site `generator`, along
    `route`, to input `port` of the buffer's own memory unit. There it shares the banks with the courier's moves.
    The rows stay in the unit's spare room until the user runs.
    """

    courier: int
    user: int
    buffer: str
    first: int
    stop: int
    delay: int
    lanes: int
    generator: int
    port: int
    route: Route
