"""A rough time for a fused group on an RDU, before it has a design: what decides which designs are worth making."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from math import ceil, log2, prod, sqrt

from meshloom.cost.graph_bound import distinct_elements, lower_bound
from meshloom.ir.graph import Graph, Operation
from meshloom.target.rdu import Rdu

BRIEF = 4
"""A stream that takes under so many DRAM latencies gains little from being cut up."""
PORTED_GAIN = 8
"""Streams that may share a unit's ports cost a schedule no freedom, so they are worth cutting so many times finer."""
LONG = 1000
"""That only shortens a group's start and end, which do not count in one that takes so many DRAM latencies."""
BUSY = 1.3
"""Units are seldom busy for more than one in so many cycles."""
PASSES = 4
"""A product's result takes so many memory units on its way out, counting those that would have to stand idle."""
PRELOADED = 4
"""On such a chip, a group may wait so many times less for its weights, since earlier calls load them."""
WINDOW_REUSE = 3
"""A product's windows may come straight from a home whose units have ports, with so many times the slack."""
SLACK = 2
"""Streams idle while a design fills and drains, so they should be so many times faster than the rest of it."""


def is_pipeline(group: Graph) -> bool:
    """Whether it has a product, and either another reduction or element-wise work on floats before it."""
    if not group.macs or sum(bool(node.combiner) for node in group.operations) > 1:
        return bool(group.macs)
    first, tensors = group.nodes[0], group.tensors_by_name
    return not first.macs and all(tensors[name].precision.is_float for name in first.sources)


def _is_product(operation: Operation) -> bool:
    """Whether it is a contraction with more than one column, as a depthwise convolution's channel has not."""
    return operation.is_contraction and _rows(operation) * operation.fold_size < operation.macs


def _vectors(operation: Operation) -> float:
    """The words that pass through memory units for it, over all the buffers on their way."""
    if _is_product(operation):
        return PASSES * (operation.result_size + _rows(operation) * operation.fold_size / 2)
    return len(operation.reads) * prod(operation.sizes) * bool(operation.combiner) + operation.result_size


def _rows(product: Operation) -> int:
    first, second = (read.layout.axes for read in product.reads[:2])
    axes = zip(product.iterators, first, second, strict=True)
    return prod(own.size for kind, (own,), (other,) in axes if kind != "reduce" and own.stride and not other.stride)


class GroupRoofline:
    """The group streams each element once: from DRAM, or through the ports of its home in memory units. No design
    with everything in DRAM takes fewer cycles than `least`."""

    def __init__(self, group: Graph, target: Rdu) -> None:
        tensors = {tensor.name: tensor for tensor in group.tensors if tensor.role != "temporary"}
        ways, self.dram_cycles = defaultdict[tuple[str, bool], float](float), dict.fromkeys(tensors, 0.0)
        operations = group.operations
        is_thick = target.has_ported_memories and any(map(_is_product, operations))
        streams = {(read.layout, False) for each in operations for read in each.reads}
        for layout, write in streams | {(each.result, True) for each in operations}:
            if (tensor := tensors.get(layout.tensor)) and (write or tensor.role != "output"):
                words = min(prod(layout.shape), tensor.size) if layout.borders else distinct_elements(layout)
                rate = target.bytes_per_cycle(target.dram.tier, write)
                gathered = prod(digit.size for digit in layout.digits if digit.stride) * is_thick / WINDOW_REUSE
                ways[tensor.name, write] += max(words, gathered) / target.bank_words(tensor.precision)
                self.dram_cycles[tensor.name] += words * tensor.precision.bytes / rate
        self._ports = {name: max(ways[name, False], ways[name, True]) for name in tensors}
        self._compute, self.least = lower_bound(group, target, on_chip=tensors), lower_bound(group, target)
        self.least += target.dram.read_latency + target.dram.write_latency
        self._latency, self.is_pipeline = target.dram.read_latency, is_pipeline(group)
        self.least_units = Counter(layout.tensor for layout, _ in streams if self.is_pipeline)
        """Each of a pipeline's streams needs a unit's output."""
        self._is_ported, self._is_short = target.has_ported_memories, self.least < LONG * target.dram.read_latency
        self.rows = next((_rows(each) for each in operations if each.is_contraction and len(each.reads) > 1), 0)
        """Those of its first product, which its streams share out; or 0."""
        self.weights = sum(cycles for name, cycles in self.dram_cycles.items() if tensors[name].weight)
        """The DRAM's cycles for those."""
        loading = self.weights * target.filling_streams() / target.ag.count
        streaming = sum(map(_vectors, operations)) / target.pcu.lanes / target.pmus
        self.work = max(1, BUSY * self._compute + streaming)
        """The cycles for which it keeps all of the mesh busy, if its activations are in homes."""
        self.crowding = max(self.work, BUSY * loading)
        """Those that grow as it is given fewer units, address generators too."""

    def streams(self, activations: Collection[str], own: Collection[str]) -> int:
        """How many streams the home of `own` operands would need, for none of the `activations` to hold the group up.
        Where a unit has one output, a band of rows takes one of each home, so they all need as many."""
        others = sum(cycles for name, cycles in self.dram_cycles.items() if name not in activations)
        busiest = max(map(self._ports.__getitem__, activations), default=0)
        if self._is_ported and self._is_short:
            others /= PRELOADED
            busiest = PORTED_GAIN * sqrt(busiest * max(map(self._ports.__getitem__, own), default=0))
        return ceil(busiest / max(self._compute / SLACK, others / SLACK, BRIEF * self._latency))

    def cycles(self, on_chip: Mapping[str, int] = {}) -> float:
        """`on_chip` has the streams of each home. Each stream from or to DRAM may have to be waited for, and a
        schedule loses freedom each time that the streams of a home double, unless they can share its units."""
        dram = [cycles for name, cycles in self.dram_cycles.items() if name not in on_chip]
        ports = (self._ports[name] / streams for name, streams in on_chip.items())
        sharing = sum(log2(streams) for streams in on_chip.values()) * (not self._is_ported)
        return max([self._compute, sum(dram), *ports]) + self._latency * (len(dram) / 2 + sharing)
