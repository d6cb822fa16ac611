"""A rough time for a fused group on an RDU, before it has a design: what decides which designs are worth making."""

from collections.abc import Collection
from math import prod

from meshloom.cost.graph_bound import distinct_elements, lower_bound
from meshloom.ir.graph import Graph, Operation
from meshloom.target.rdu import Rdu


class GroupRoofline:
    """The group streams each element once: from DRAM, or through the one port of its home in memory units. No design
    with everything in DRAM takes fewer cycles than `least`."""

    def __init__(self, group: Graph, target: Rdu) -> None:
        tensors = {tensor.name: tensor for tensor in group.tensors if tensor.role != "temporary"}
        self._ports, self._drams = dict.fromkeys(tensors, 0.0), dict.fromkeys(tensors, 0.0)
        operations = [node for node in group.nodes if isinstance(node, Operation)]
        streams = {(read.layout, False) for each in operations for read in each.reads}
        for layout, write in streams | {(each.result, True) for each in operations}:
            if (tensor := tensors.get(layout.tensor)) and (write or tensor.role != "output"):
                words = min(prod(layout.shape), tensor.size) if layout.borders else distinct_elements(layout)
                rate = target.bytes_per_cycle(target.dram.tier, write)
                self._ports[tensor.name] += words / target.bank_words(tensor.precision)
                self._drams[tensor.name] += words * tensor.precision.bytes / rate
        self._compute, self.least = lower_bound(group, target, on_chip=tensors), lower_bound(group, target)
        self._latency = target.dram.read_latency

    def cycles(self, on_chip: Collection[str] = ()) -> float:
        """Each stream from or to DRAM may have to be waited for."""
        dram = [cycles for name, cycles in self._drams.items() if name not in on_chip]
        return max([self._compute, sum(dram), *map(self._ports.__getitem__, on_chip)]) + self._latency * len(dram) / 2
