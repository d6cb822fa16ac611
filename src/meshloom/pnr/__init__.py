"""Placement and routing over one resource graph, for any family."""

from meshloom.pnr.bounds import Unroutable
from meshloom.pnr.flow import Placed, place_and_route
from meshloom.pnr.grid import grid_start

__all__ = ["Placed", "Unroutable", "grid_start", "place_and_route"]
