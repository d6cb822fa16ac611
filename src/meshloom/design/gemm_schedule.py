"""The mapper's choices for a product on an RDU."""

from meshloom.ir.record import Node


class GemmSchedule(Node, frozen=True):
    """The mapper's choices for a product on an RDU."""
