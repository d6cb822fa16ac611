"""Simulates nests of cells."""

from meshloom.sim.cells.retiming import Anchor, anchor
from meshloom.sim.cells.stage import run_compute

__all__ = ["Anchor", "anchor", "run_compute"]
