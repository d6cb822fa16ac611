"""One step of a collective."""

from meshloom.ir.record import Record


class LinkTransfer(Record, frozen=True, array_like=True):
    """Sends a block from a chip to its neighbour, which combines it with its own if it `adds`, or else takes it.

    It leaves once every earlier transfer has brought that block to `source`, and a link takes its transfers in order.
    An all-reduce's blocks are equal parts of the tensor, and an all-gather's are the chips' shards. A send has one
    block for each chip, and the next stage's chips are numbered on from this one's.

    A short all-reduce takes half the hops if each block is one chip's `whole` tensor. Every chip then gets them all,
    and combines them in the order of the chips, so that all have the same result.
    """

    source: int
    destination: int
    block: int
    adds: bool = False
    whole: bool = False
