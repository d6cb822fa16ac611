"""What is left of a graph once its outputs are known: no dead work, and no copy of a cache that is only added to."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
from msgspec.structs import replace

from meshloom.frontend.graph_builder.host import Host, derived
from meshloom.ir import views
from meshloom.ir.addresses import plain_view
from meshloom.ir.formats import Array
from meshloom.ir.function import Var
from meshloom.ir.graph import Call, Operation
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.tensor import Tensor

Nodes = list[Operation | Call]


def live(nodes: Nodes, outputs: Collection[str]) -> tuple[Nodes, set[str]]:
    """The nodes that make the outputs, and the outputs. A product is the model's work, so one that nothing reads
    stays, as a further output."""
    results, needed, kept = set(outputs), set(outputs), []
    for node in reversed(nodes):
        if needed.isdisjoint(node.destinations):
            if not node.macs:
                continue
            results.update(node.destinations)
        needed.update(node.sources, node.destinations)
        kept.append(node)
    return kept[::-1], results


def in_place(nodes: Nodes, outputs: Collection[str], tensors: dict[str, Tensor], hosts: dict[str, Host]) -> Nodes:
    """An output that starts as a copy of a whole input, and is then appended to or updated, is a cache. The input
    lies in the output's own memory, so the copy goes, and the tensor becomes an inout."""
    writers = Counter(tensor for node in nodes for tensor in node.destinations)
    caches = {tensor for tensor in outputs if writers[tensor] > 1}
    kept = []
    for node in nodes:
        if isinstance(node, Operation) and node.result.tensor in caches and _copies_an_input(node, tensors):
            source, cache = node.reads[0].layout, tensors[node.result.tensor]
            hosts[cache.name] = _laid_out(hosts[source.tensor], source, node.result, cache)
            tensors[cache.name] = replace(cache, role="inout")
        else:
            kept.append(node)
        caches.difference_update(node.destinations)
    return kept


def _copies_an_input(operation: Operation, tensors: Mapping[str, Tensor]) -> bool:
    if len(operation.reads) != 1 or operation.combiner or not isinstance(operation.body[-1].value, Var):
        return False
    view = operation.reads[0].layout
    source, result = tensors[view.tensor], tensors[operation.result.tensor]
    whole = views.merged(views.flat(view.axes)) == views.merged([Digit(source.size, 1)]) and not view.borders
    return whole and source.role == "input" and not source.weight and source.precision == result.precision


def _laid_out(source: Host, view: Layout, place: Layout, cache: Tensor) -> Host:
    def lay_out(values: Array) -> Array:
        memory = np.zeros(cache.size, values.dtype)
        plain_view(place, memory)[...] = values.reshape(view.shape)
        return memory

    return derived(lay_out, cache.shape, source, precision=cache.precision)
