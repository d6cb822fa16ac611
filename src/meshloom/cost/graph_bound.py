"""What no design for a graph can do without, however it is fused."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from math import ceil, prod

import numpy as np

from meshloom.analysis.masks import visible_shares
from meshloom.ir.graph import Graph, Operation
from meshloom.ir.layout import Border, Digit, Layout
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Dataflow
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu

MAX_LISTED = 2**22
"""The most points along a border that are counted one by one."""
SHORT_SUM = 49
"""A sum this short may be written out in cells, which can multiply in every stage."""


def compulsory_bytes(graph: Graph, on_chip: Collection[str] = ()) -> int:
    """The inputs that its operations read and the outputs that they write, once each, but for those that start or end
    `on_chip`. A call counts for nothing."""
    tensors = {each.name: each for each in graph.tensors if each.tier != "sram" and each.name not in on_chip}
    read, written, changed = dict[str, int](), dict[str, int](), set[str]()
    for node in graph.nodes:
        if isinstance(node, Operation):
            layouts = [(each.layout, read) for each in node.reads if each.layout.tensor not in changed]
            for layout, counts in (*layouts, (node.result, written)):
                if layout.tensor in tensors and tensors[layout.tensor].role != "temporary":
                    counts[layout.tensor] = max(counts.get(layout.tensor, 0), distinct_elements(layout))
        changed.update(node.destinations)
    return int(
        sum(
            counts.get(name, 0) * tensor.precision.bytes
            for name, tensor in tensors.items()
            for counts, role in ((read, "input"), (written, "output"))
            if tensor.role in (role, "inout")
        )
    )


def distinct_elements(layout: Layout) -> int:
    return _distinct(layout.axes, layout.borders)


def useful_macs(graph: Graph) -> int:
    """Its contractions' multiply-adds, without those on padding and on masked scores."""
    return sum(_useful_by_node(graph))


def lower_bound(graph: Graph, target: AnyTarget, on_chip: Collection[str] = ()) -> int:
    """The longer of its useful multiply-adds at the chip's best rate, and of its compulsory bytes at the DRAM's."""
    formats, work = {tensor.name: tensor.precision for tensor in graph.tensors}, Counter[float]()
    for node, useful in zip(graph.nodes, _useful_by_node(graph), strict=True):
        if isinstance(node, Operation) and node.macs:
            terms = node.fold_size
            work[_best_rate(target, [formats[name] for name in node.sources], terms)] += useful
    moving = compulsory_bytes(graph, on_chip) * target.sustained_ghz / sum(dram.gbps for dram in target.drams.values())
    return ceil(max(sum(macs / rate for rate, macs in work.items()), moving))


def _best_rate(target: AnyTarget, operands: Sequence[Precision], terms: int) -> float:
    if not isinstance(target, Rdu):
        return max(map(target.peak_macs, target.precisions))
    lanes = min(map(target.lanes, operands))
    return target.pcus * lanes * (target.pcu.stages if terms <= SHORT_SUM else multiplying_stages(target))


def multiplying_stages(target: Rdu) -> int:
    """The most stages of a compute unit that its ports can feed with operands of a product."""
    pcu, dataflows = target.pcu, target.dataflows
    if Dataflow.WeightStationary in dataflows or (Dataflow.OutputStationary in dataflows and pcu.systolic):
        return pcu.stages
    return min(pcu.stages, max(1, pcu.vector_in**2 // 4)) if Dataflow.OutputStationary in dataflows else 1


def _useful_by_node(graph: Graph) -> Iterator[int]:
    shares = visible_shares(graph)
    for number, node in enumerate(graph.nodes):
        yield int(_useful(node) * shares.get(number, 1)) if isinstance(node, Operation) else node.macs


def _useful(operation: Operation) -> int:
    """Borders that share an iterator are rare, and then none of its terms is sure to count."""
    if not (count := operation.macs):
        return 0
    taken: set[int] = set()
    for layout in (read.layout for read in operation.reads):
        for number, border in enumerate(layout.borders):
            along = {axis: digit for axis, (digit,) in enumerate(layout.axes) if digit.border == number}
            if not taken.isdisjoint(along):
                return 0
            taken.update(along)
            count = count // prod(each.size for each in along.values()) * _inside(border, tuple(along.values()))[0]
    return count


@lru_cache(maxsize=1024)
def _inside(border: Border, digits: tuple[Digit, ...]) -> tuple[int, int]:
    """How many of the digits' points are inside the border, and on how many elements those lie; or fewer."""
    *short, longest = sorted(digits, key=lambda digit: digit.size) or [Digit(1, 0)]
    if prod(digit.size for digit in digits) > MAX_LISTED:
        short, longest = [], Digit(min(longest.size, MAX_LISTED), 0, 0, longest.step)
    places = np.array(border.start)
    for digit in (*short, longest):
        places = np.add.outer(places, np.arange(digit.size) * digit.step)
    real = places[(places >= 0) & (places < border.limit)]
    return real.size, np.unique(real).size


@lru_cache(maxsize=1024)
def _distinct(axes: tuple[tuple[Digit, ...], ...], borders: tuple[Border, ...]) -> int:
    """The elements that a layout touches, or fewer. A digit that overlaps a gapless run, as a window's places do its
    taps, makes the run longer; one that overlaps in any other way counts for nothing."""
    digits = [digit for axis in axes for digit in axis if digit.stride]
    walks = [(abs(digit.stride), digit.size, digit.size) for digit in digits if digit.border < 0]
    for number, border in enumerate(borders):
        along = tuple(digit for digit in digits if digit.border == number)
        unit = abs(along[0].stride // along[0].step) if along else 0
        walks.append((unit, _inside(border, along)[1], border.limit if along else 1))
    count, reach, run, length = 1, 0, 0, 1
    for stride, size, extent in sorted(walks):
        if stride > reach or not size:
            count, run, length = count * size, stride * (size == extent), size
        elif run and size == extent and stride % run == 0 and stride // run <= length:
            longer = length + stride // run * (size - 1)
            count, length = count // length * longer, longer
        else:
            continue
        reach += stride * (extent - 1)
    return count
