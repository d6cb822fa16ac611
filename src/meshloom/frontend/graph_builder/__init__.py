"""Builds a graph from whole-array operations. The readers of networks share it."""

from meshloom.frontend.graph_builder.bodies import Formula, scalar
from meshloom.frontend.graph_builder.builder import GraphBuilder, Value
from meshloom.frontend.graph_builder.host import Host, constant, derived

__all__ = ["Formula", "GraphBuilder", "Host", "Value", "constant", "derived", "scalar"]
