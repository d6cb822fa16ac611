"""How chips are joined, and how their vendor's software runs them."""

from typing import Annotated, Literal

from msgspec import Meta

from meshloom.ir.record import Record

MAX_CHIPS = 256

Amount = Annotated[float, Meta(ge=0, le=1e9)]
Efficiency = Annotated[float, Meta(ge=0.001, le=1)]


class Interconnect(Record, frozen=True):
    """Chips stand in a line, which closes into a ring once `ring_chips` of them work on one tensor.

    Neighbours are joined by `links` links of `gbps` each way, of which framing leaves the share `efficiency`.
    """

    gbps: Annotated[float, Meta(ge=0.001, le=1e9)]
    latency_ns: Amount
    links: Annotated[int, Meta(ge=1, le=1024)] = 1
    efficiency: Efficiency = 1.0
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

    It works on whole tiles of `tile_rows` rows. A product with weights reads at most `product_gbps`, and does at most
    `product_tmacs` trillion multiply-adds a second; 0 is no limit. Its attention to a prompt takes `score_ps` for
    each score of a query and a key, or with 0 as long as ours. In decode it takes at least `position_ns` for each
    position, since few cores share one head. Reading a tile's logits back takes `readback_ns` for each.
    """

    fuses: Literal["operator", "layer"]
    streaming: Efficiency
    multiplying: Efficiency
    dispatch_us: Amount
    host_us: Amount
    logit_ns: Amount
    first_token_us: Amount
    collective_us: Amount
    step_us: Amount
    copy_ns: Amount
    link_share: Efficiency
    tile_rows: Annotated[int, Meta(ge=1, le=1024)] = 1
    product_gbps: Amount = 0.0
    product_tmacs: Amount = 0.0
    score_ps: Amount = 0.0
    position_ns: Amount = 0.0
    readback_ns: Amount = 0.0
