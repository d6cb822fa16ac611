"""What a CGRA design adds."""

from meshloom.ir.record import Node


class CgraSchedule(Node, frozen=True):
    """The mapper's choices for a loop."""


class Modulo(Node, frozen=True):
    """Runs a modulo-scheduled configuration."""


CgraOp = Modulo
