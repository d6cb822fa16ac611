"""How chips are joined."""

from typing import Annotated

from msgspec import Meta

from meshloom.ir.record import Record

MAX_CHIPS = 256

Amount = Annotated[float, Meta(ge=0, le=1e9)]
Share = Annotated[float, Meta(ge=0.001, le=1)]


class Interconnect(Record, frozen=True):
    """Chips stand in a line, which closes into a ring once `ring_chips` of them work on one tensor.

    Neighbours are joined by `links` links of `gbps` each way, of which framing leaves the share `efficiency`.
    """

    gbps: Annotated[float, Meta(ge=0.001, le=1e9)]
    latency_ns: Amount
    links: Annotated[int, Meta(ge=1, le=1024)] = 1
    efficiency: Share = 1.0
    ring_chips: Annotated[int, Meta(ge=3)] = 3

    @property
    def bytes_per_ns(self) -> float:
        return self.gbps * self.links * self.efficiency
