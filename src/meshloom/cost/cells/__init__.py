"""The model of a function on an RDU."""

from meshloom.cost.cells.report import estimate

__all__ = ["estimate"]
