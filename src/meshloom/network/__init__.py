"""The flow for a whole network: a design for each layer, one after another on the same chip."""

from meshloom.network.flow import compile_network
from meshloom.network.result import NetworkResult, NetworkSimulation, Total

__all__ = ["NetworkResult", "NetworkSimulation", "Total", "compile_network"]
