"""Placement and routing over one resource graph, for any family."""

from meshloom.pnr.bounds import Unroutable
from meshloom.pnr.flow import Placed, place_and_route

__all__ = ["Placed", "Unroutable", "place_and_route"]
