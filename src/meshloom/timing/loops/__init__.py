"""The model of a function on an RDU."""

from meshloom.timing.loops.report import estimate

__all__ = ["estimate"]
