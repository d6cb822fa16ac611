"""How a stage names data: affine addresses, boxes of memory, and the ports that they pass through."""

from collections.abc import Mapping

from meshloom.ir.affine import Affine as Affine
from meshloom.ir.record import Record


def affine(const: int = 0, **terms: int) -> Affine:
    return Affine(const, tuple(term for term in terms.items() if term[1]))


class Range(Record, frozen=True):
    """Holds while start <= counter < stop."""

    counter: str
    start: int
    stop: int

    def holds(self, counters: Mapping[str, int]) -> bool:
        return self.start <= counters[self.counter] < self.stop


class Pin(Record, frozen=True, array_like=True):
    """A port of the phase's unit number `unit`. Inputs and outputs of each network are numbered apart, from 0."""

    unit: int
    port: int


class Box(Record, frozen=True):
    """A block of a buffer, a window or a tensor, with an origin and an extent on each axis.

    A buffer's `slot` is taken modulo its depth, and the box must lie inside the slot. A box may overhang a window
    or a tensor on either side: there it reads zeros, writes nothing and moves no bytes.
    """

    memory: str
    origin: tuple[Affine, ...]
    extent: tuple[int, ...]
    slot: Affine = Affine()


class LineGather(Record, frozen=True):
    """Makes a read of a line buffer send `box`, of a window, from a copy of part of that window's tensor.

    The read's own box is the first of so many whole `slots`, which run on along their last axis and hold the words
    from address `first` on. Where a slot has several rows, the leading digit of the window's last axis picks one, and
    does not count towards the address.
    """

    box: Box
    first: Affine
    slots: int = 1


class Access(Record, frozen=True):
    """A read that drives output `pin` with a box, or a write that fills one from input `pin`, on the vector network.

    The pin is on the unit that reaches the memory: an address generator for DRAM, or one that holds the buffer. A
    write keeps the share of the arriving block that starts at `offset`. Outside `when`, nothing is written or read.

    Where several streams share a tensor's home, each lists the `units` of it that it reaches, with its pin on the last.
    A write's net goes to them all. For a read, each has a net to a later one. Streams that meet in a unit take turns
    at its banks and its output. So do writes to another buffer that list its units.
    """

    box: Box
    pin: Pin
    offset: tuple[int, ...] = ()
    when: Range | None = None
    gather: LineGather | None = None
    units: tuple[int, ...] = ()

    @property
    def sent(self) -> Box:
        """The box that passes the pin."""
        return self.gather.box if self.gather else self.box
