"""The order in which the host stores a weight for an RDU, where the usual one would waste bursts."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace as replace_fields
from functools import partial

from msgspec.structs import replace

from meshloom.ir.formats import Array
from meshloom.ir.graph import Operation
from meshloom.ir.layout import strided
from meshloom.ir.network import NamedArrays, Network
from meshloom.target.rdu import Rdu


def by_columns(network: Network, target: Rdu) -> Network:
    """A matrix that multiplies a single row, as a classifier's does, is stored column by column if its columns are
    whole bursts and its rows are not. A stream that takes only a few columns then fetches nothing else."""
    graph, prepared = network.graph, dict(network.prepared)
    tensors, nodes = graph.tensors_by_name, list(graph.nodes)
    readers = Counter(name for node in nodes for name in node.sources)
    for at, node in enumerate(nodes):
        if not isinstance(node, Operation) or not node.is_contraction or node.iterators != ("parallel", "reduce"):
            continue
        (columns, depth), tensor = node.sizes, tensors[node.reads[1].layout.tensor]
        words = target.dram.burst_bytes / tensor.precision.bytes
        is_usual = node.reads[1].layout == strided(tensor.name, node.sizes, (1, columns))
        is_own = tensor.weight and readers[tensor.name] == 1 and tensor.size == node.macs and tensor.name in prepared
        if is_usual and is_own and len(node.sources) == 2 and columns % words and not depth % words:
            turned = strided(tensor.name, node.sizes, (depth, 1))
            nodes[at] = replace(node, reads=(node.reads[0], replace(node.reads[1], layout=turned)))
            prepared[tensor.name] = partial(_transposed, prepared[tensor.name], depth)
    return replace_fields(network, graph=replace(graph, nodes=tuple(nodes)), prepared=prepared)


def _transposed(prepare: Callable[[NamedArrays], Array], rows: int, inputs: NamedArrays) -> Array:
    values = prepare(inputs)
    return values.reshape(rows, -1).T.reshape(values.shape)
