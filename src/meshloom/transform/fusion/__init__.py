"""Operator fusion: a graph's operations in groups, each of which is one call and stores only what others read.

`grouping` gathers the operations that can share a nest of loops. `pipelines` then joins such groups where the target
can stream from one to the next. A callee's tensors are named by position, so equal layers are equal callees.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.ir.graph import Graph
from meshloom.ir.rewrites import Rewrite
from meshloom.transform.fusion.calls import Callees, FusedGroup
from meshloom.transform.fusion.grouping import Apart, Grouping
from meshloom.transform.fusion.pipelines import pipelines, siblings


class Fused(NamedTuple):
    """`declined` says which groups were not fused with the one that feeds them, and why."""

    rewrite: Rewrite
    declined: tuple[str, ...]


def fuse(
    graph: Graph,
    declines: Callable[[Graph], str] = lambda _: "",
    joins: Callable[[Graph, Sequence[Graph]], str] | None = None,
    ordered: bool = False,
    by_operator: bool = False,
    is_short: Callable[[Graph], bool] = lambda _: False,
    apart: Apart | None = None,
) -> Fused:
    """`declines` gives the reason why the target cannot take a group of several operations, and `joins` why it does
    not take several groups as one; each gives nothing if it does. With `ordered`, no sum is reordered. With
    `by_operator`, a group is one operator and its element-wise epilogue. Independent groups share a call if
    that `is_short`."""
    callees = Callees(graph)
    groups = Grouping(graph, callees, declines, ordered, by_operator, apart or Apart()).groups()
    if joins and not by_operator and not graph.independent:
        groups = siblings(pipelines(groups, callees, joins), callees, is_short)
    calls = tuple(group.call for group in groups)
    witness: dict[str, tuple[int | str, ...]] = {"order": tuple(number for each in groups for number in each.members)}
    notes = (f"the operations went from {len(graph.nodes)} to {len(calls)}",)
    return Fused(Rewrite("fusion", replace(graph, nodes=calls).pruned(), notes, witness), _folded(groups, callees))


def _folded(groups: Sequence[FusedGroup], callees: Callees) -> tuple[str, ...]:
    """Each reason once, first those that leave the most elements to be stored."""
    places, stored = defaultdict[str, list[str]](list), Counter[str]()
    for group in groups:
        if group.apart:
            places[group.apart].append(group.call.name)
            sources = (callees.tensors[name] for name in group.call.sources)
            stored[group.apart] += sum(tensor.size for tensor in sources if tensor.role != "input")
    return tuple(
        f"{why} ({f'{len(places[why])} times, first ' * (len(places[why]) > 1)}at '{places[why][0]}')"
        for why, _ in stored.most_common()
    )
