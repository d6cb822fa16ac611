"""How often a loop runs whose guards leave iterations out."""

from collections.abc import Mapping
from statistics import fmean

from meshloom.design.program import Loop, as_unknowns
from meshloom.ir.graph import Graph


def mean_iterations(loop: Loop, counts: Mapping[str, int], graph: Graph) -> float:
    """Over the `counts` of the loops around it, at the graph's own values of its scalars."""
    scalars = as_unknowns({each.name: each.value for each in graph.scalars})
    outer = {name: range(count) for name, count in counts.items()} | {
        name: range(at, at + 1) for name, at in scalars.items()
    }
    return fmean(len(each[loop.counter]) for each in loop.ranges(outer)) if loop.guards else loop.count
