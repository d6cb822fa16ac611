"""Several calls in one configuration of the chip."""

from collections.abc import Sequence

from meshloom.design.netlist import Net, Unit
from meshloom.ir.record import Record


class Barrier(Record, frozen=True):
    """Hands the turn from one part to the next. The join `arrive` gathers a signal from each address generator of the
    one, and each unit of its results' homes, once its streams have landed. Its root then sends `release` to the other's
    address generators and to each of its stages that reach a home, which wait for that."""

    arrive: Net
    release: Net

    @property
    def hops(self) -> int:
        """The switches on its longest way in, and on its longest way out."""
        return sum(max(net.route.hops_to.values()) for net in (self.arrive, self.release) if net.route)


class SharedPhase(Record, frozen=True):
    """So many `calls` from number `first` on, whose parts lie side by side on the chip and take turns.

    `barriers[i]` follows the part that is the i-th to run, and its pins are on `units`. Where the calls go round the
    parts again, as those of equal layers do, the last leads back to the first, and counters step the addresses.
    Parts have no unit in common but those of homes, where each part's ports follow those of the parts before it.
    """

    first: int
    calls: int
    units: tuple[Unit, ...]
    barriers: tuple[Barrier, ...]

    def turns(self, order: Sequence[int]) -> dict[int, Barrier]:
        """The barrier before each call whose part is not that of the call before. `order` has every call's part."""
        places = list(dict.fromkeys(order[self.first : self.first + self.calls]))
        later = range(self.first + 1, self.first + self.calls)
        return {at: self.barriers[places.index(order[at - 1])] for at in later if order[at] != order[at - 1]}
