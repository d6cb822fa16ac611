"""The whole flow for one workload on one target."""

from meshloom.pipeline.flow import assess, compile_workload
from meshloom.pipeline.result import Result, Simulation

__all__ = ["Result", "Simulation", "assess", "compile_workload"]
