"""Builds a graph from whole-array operations. The readers of networks share it."""

from meshloom.frontend.graph_builder.bodies import ElementFormula
from meshloom.frontend.graph_builder.builder import GraphBuilder, GraphValue
from meshloom.frontend.graph_builder.host import Host, constant, derived
from meshloom.ir.expressions import scalar

__all__ = ["ElementFormula", "GraphBuilder", "GraphValue", "Host", "constant", "derived", "scalar"]
