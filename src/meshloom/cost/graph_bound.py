"""What no design for a graph can do without, however it is fused."""

from math import ceil, prod

from meshloom.ir.graph import Graph, Operation
from meshloom.ir.layout import Layout
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu


def compulsory_bytes(graph: Graph) -> int:
    """The inputs that its operations read and the outputs that they write, once each. A call counts for nothing."""
    tensors = {tensor.name: tensor for tensor in graph.tensors if tensor.tier != "sram"}
    read, written, changed = dict[str, int](), dict[str, int](), set[str]()
    for node in graph.nodes:
        if isinstance(node, Operation):
            for layout in (each.layout for each in node.reads if each.layout.tensor not in changed):
                read[layout.tensor] = max(read.get(layout.tensor, 0), _distinct_elements(layout))
            written[node.result.tensor] = max(written.get(node.result.tensor, 0), _distinct_elements(node.result))
        changed.update(node.destinations)
    return int(
        sum(
            counts.get(name, 0) * tensor.precision.bytes
            for name, tensor in tensors.items()
            for counts, role in ((read, "input"), (written, "output"))
            if tensor.role in (role, "inout")
        )
    )


def lower_bound(graph: Graph, target: AnyTarget) -> int:
    """The longer of its contractions at the chip's peak, and of its compulsory bytes at the DRAM's."""
    peak = max(map(target.peak_macs, target.precisions))
    drams = target.drams.values() if isinstance(target, Rdu) else [target.dram]
    moving = compulsory_bytes(graph) * target.sustained_ghz / sum(dram.gbps for dram in drams)
    return ceil(max(graph.macs / peak, moving))


def _distinct_elements(layout: Layout) -> int:
    """At least so many. Along a border only the longest digit counts, and only where it stays inside."""
    digits = [digit for axis in layout.axes for digit in axis if digit.stride]
    walks = [(abs(digit.stride), digit.size) for digit in digits if digit.border < 0]
    for number, border in enumerate(layout.borders):
        along = [digit for digit in digits if digit.border == number]
        inside = [
            (abs(digit.stride), sum(0 <= border.start + digit.step * at < border.limit for at in range(digit.size)))
            for digit in along
        ]
        walks.append(max(inside, key=lambda walk: walk[1], default=(0, 0)))
    apart, reach = [], 0
    for stride, size in sorted(walks):
        if stride > reach or not size:
            apart.append(size)
            reach += stride * (size - 1)
    return prod(apart)
