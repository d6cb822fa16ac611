"""How a Tensix chip stores the tensors of groups: in pages, which are tiles or runs of a flat tensor's elements."""

from collections.abc import Iterable, Iterator
from math import prod

from msgspec.structs import replace

from meshloom.ir.graph import Graph, Operation
from meshloom.ir.layout import Layout
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div
from meshloom.ir.tensor import Tensor
from meshloom.target.tensix import TILE, tile_bytes, tiles

PAGE_ELEMENTS = TILE * TILE


def held_as(tensor: Tensor) -> Precision:
    """A block format exists only in tiles, so a flat tensor of one is held in bf16. Integers are held in 32 bits."""
    if not tensor.precision.is_float:
        return Precision.Int32
    return Precision.Bf16 if tensor.precision.is_block and not tensor.paging else tensor.precision


def element_bytes(tensor: Tensor) -> int:
    """Of a flat tensor."""
    return held_as(tensor).bits // 8


def pages(tensor: Tensor) -> int:
    if not tensor.paging:
        return ceil_div(max(tensor.size, 1), PAGE_ELEMENTS)
    rows, columns = tensor.paging
    return tensor.size // (rows * columns) * tiles(rows) * tiles(columns)


def stored_bytes(tensor: Tensor) -> int:
    return pages(tensor) * tile_bytes(held_as(tensor))


def shard_bytes(tensor: Tensor) -> int:
    """A tensor in L1 is dealt out in equal runs of pages, to the cores row by row."""
    return tensor.shard * tile_bytes(held_as(tensor))


def offsets(graph: Graph, room: int = 2**62) -> dict[str, int]:
    """Where each tensor in L1 starts, in the part of a core's L1 that is set aside for them all. The largest goes
    first, each at the lowest place that is free all its life. One that would end past `room` is left out."""
    lives, found, taken = graph.spans_of_use(), {}, [list[range]() for _ in graph.nodes]
    for tensor in sorted((each for each in graph.tensors if each.shard), key=shard_bytes, reverse=True):
        size = shard_bytes(tensor)
        start = lowest_free({each for at in lives[tensor.name] for each in taken[at]}, size)
        if start + size <= room:
            found[tensor.name] = start
            for at in lives[tensor.name]:
                taken[at].append(range(start, start + size))
    return found


def lowest_free(taken: Iterable[range], size: int) -> int:
    start = 0
    for other in sorted(taken, key=lambda each: each.start):
        start = max(start, other.stop) if other.start < start + size else start
    return start


def zeroed(graph: Graph) -> set[str]:
    """The results that must start as zeros: those that are read, or left, before all of them is written."""
    missing = {each.name: each.size for each in graph.tensors if each.role in ("output", "temporary")}
    found, pieces = set[str](), dict[str, list[Layout]]()
    for op in _operations(graph, {each.name: each.name for each in graph.tensors}):
        found.update(name for name in op.sources if missing.get(name, 0) > 0)
        if missing.get(name := op.result.tensor, 0) > 0 and all(
            _apart(op.result, each) for each in pieces.get(name, ())
        ):
            missing[name] -= prod(digit.size for (digit,) in op.result.axes if digit.stride)
            pieces.setdefault(name, []).append(op.result)
    return found | {name for name in pieces if missing[name] > 0}


def _apart(first: Layout, second: Layout) -> bool:
    """Whether two results surely share no element, as the parts of a concatenation do not: they keep to different
    parts of the tensor, or of each period of a stride that both repeat at."""
    periods = {abs(digit.stride) for each in (first, second) for (digit,) in each.axes if digit.stride}

    def span(layout: Layout, period: int) -> tuple[int, int]:
        reaches = [(digit.size - 1) * digit.stride for (digit,) in layout.axes if digit.stride % period]
        start = layout.offset % period + sum(min(0, each) for each in reaches)
        return start, start + sum(map(abs, reaches))

    spans = ((period, sorted((span(first, period), span(second, period)))) for period in (*periods, 2**62))
    return any(low[0] >= 0 and low[1] < high[0] and high[1] < period for period, (low, high) in spans)


def _operations(graph: Graph, names: dict[str, str]) -> Iterator[Operation]:
    """Those of a graph of groups, on its own tensors. A group's temporaries have no name."""

    def renamed(layout: Layout) -> Layout:
        return replace(layout, tensor=names.get(layout.tensor, ""))

    for node in graph.nodes:
        if isinstance(node, Operation):
            yield node.with_layouts(renamed)
        elif isinstance(node.callee, Graph):
            yield from _operations(node.callee, node.bindings)


def slot_tiles(shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of tiles in a slot of a circular buffer that has this shape in elements."""
    rows, columns = shape
    return rows // TILE, columns // TILE
