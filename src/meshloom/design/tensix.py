"""What a Tensix design adds."""

from meshloom.ir.record import Node


class TensixSchedule(Node, frozen=True):
    """The mapper's choices for a product."""


class Barrier(Node, frozen=True):
    """Waits for an engine's transfers."""


TensixOp = Barrier
