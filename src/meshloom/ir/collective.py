"""What the chips of a system do together."""

from typing import Literal

from meshloom.ir.precision import Precision
from meshloom.ir.record import Node
from meshloom.ir.rounding import ceil_div


class Collective(Node, frozen=True):
    """Makes the tensor "y" of `size` elements on each of `chips` chips, from the tensor "x" that each holds.

    - An all-reduce combines the chips' partial results, element by element, with `combiner`.
    - An all-gather joins their shards: the whole has `run` elements of each chip's in turn.
    - A send passes each chip's tensor to its counterpart in the next stage of a pipeline.

    "x" and the links have the format `carried`, and "y" has `precision`.
    """

    kind: Literal["all-reduce", "all-gather", "send"]
    chips: int
    size: int
    carried: Precision
    precision: Precision
    combiner: str = ""
    run: int = 0

    @property
    def name(self) -> str:
        return self.kind

    @property
    def macs(self) -> int:
        return 0

    @property
    def block_size(self) -> int:
        """The most elements that cross a link as one block."""
        return self.size if self.kind == "send" else ceil_div(self.size, self.chips)
