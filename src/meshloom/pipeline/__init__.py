"""The whole flow for one workload on one target."""

from meshloom.pipeline.flow import compile_workload
from meshloom.pipeline.result import Result, Simulation
from meshloom.pipeline.saved import assess

__all__ = ["Result", "Simulation", "assess", "compile_workload"]
