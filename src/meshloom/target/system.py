"""How chips are joined, and how their vendor's software runs them."""

from typing import Annotated, Literal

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


class VendorRuntime(Record, frozen=True):
    """The limits of the chip's own software, which `--as-vendor` puts on a language model.

    It `fuses` an operator with its epilogue into one launch, which adds `dispatch_us`, or a whole layer into one
    configuration. Its kernels reach a share of our speed: `streaming` where memory limits them, and `multiplying` where
    compute does. The host spends `host_us` after a step, `first_token_us` after a prompt, and `logit_ns` on each logit.
    A collective starts in `collective_us`, adds `step_us` for each other chip and `copy_ns` for each byte of a chip's
    own block, and reaches the share `link_share` of the links' rate.
    """

    fuses: Literal["operator", "layer"]
    streaming: Share
    multiplying: Share
    dispatch_us: Amount
    host_us: Amount
    logit_ns: Amount
    first_token_us: Amount
    collective_us: Amount
    step_us: Amount
    copy_ns: Amount
    link_share: Share
