"""A nest of cells: the datapath of a loop, placed on units."""

from meshloom.ir.record import Node


class Compute(Node, frozen=True):
    """Runs a nest of cells once."""


class LoopSchedule(Node, frozen=True):
    """The mapper's choices for a loop nest."""
