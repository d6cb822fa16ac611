"""Runs a CGRA's configuration cycle by cycle, from its words alone."""

from meshloom.sim.cgra.anchoring import anchor
from meshloom.sim.cgra.sequencer import run_op

__all__ = ["anchor", "run_op"]
