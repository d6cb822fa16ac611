"""What the checkers of graph transformations share: the meaning of an operation, in forms that can be compared."""

from collections import Counter
from math import prod

from meshloom.ir.graph import Graph, Operation
from meshloom.ir.layout import Layout
from meshloom.ir.tensor import Tensor
from meshloom.verify.findings import require

UNROUNDED = "a value that stays inside a fused group is not rounded to its tensor's format"


def uses_of(graph: Graph) -> Counter[str]:
    """How many nodes read or write each tensor."""
    return Counter(name for node in graph.nodes for name in {*node.sources, *node.destinations})


def writers(graph: Graph) -> Counter[str]:
    return Counter(name for node in graph.nodes for name in node.destinations)


def tensors_of(graph: Graph) -> dict[str, Tensor]:
    tensors = {tensor.name: tensor for tensor in graph.tensors}
    require(len(tensors) == len(graph.tensors), f"two tensors of {graph.name} have one name")
    return tensors


def results(operation: Operation) -> int:
    """The number of elements that it writes."""
    return prod(size for size, kind in zip(operation.sizes, operation.iterators, strict=True) if kind != "reduce")


def reach(layout: Layout) -> range:
    """The addresses from its lowest to its highest, whatever its borders."""
    steps = [(digit.size - 1) * digit.stride for axis in layout.axes for digit in axis]
    return range(
        layout.offset + sum(each for each in steps if each < 0),
        layout.offset + 1 + sum(each for each in steps if each > 0),
    )


def check_form(operation: Operation, tensors: dict[str, Tensor]) -> None:
    """Its layouts agree on its iterators, and it writes each element once, inside the tensor."""
    result, what = operation.result, f"the operation that writes {operation.result.tensor}"
    for layout in (result, *(read.layout for read in operation.reads)):
        digits = all(len(axis) == 1 for axis in layout.axes)
        require(digits and layout.shape == result.shape, f"{what} has layouts of different iterators")
        require(all(-1 <= d.border < len(layout.borders) for (d,) in layout.axes), f"{what} names no border")
    require(min(result.shape, default=1) > 0, f"{what} has no points")
    walks = list(zip(operation.iterators, (digit for (digit,) in result.axes), strict=True))
    require(not any(d.stride for kind, d in walks if kind == "reduce" and d.size > 1), f"{what} moves as it reduces")
    span = 0
    for stride, size in sorted((abs(d.stride), d.size) for kind, d in walks if kind != "reduce" and d.size > 1):
        require(stride > span, f"{what} may write an element twice")
        span += stride * (size - 1)
    inside = reach(result).start >= 0 and reach(result).stop <= tensors[result.tensor].size
    require(inside and not result.borders, f"{what} writes outside it")


def is_cast(operation: Operation, tensors: dict[str, Tensor]) -> bool:
    """Whether its tensor is narrower than all that it reads, so that the store's rounding is the point of it."""
    own = tensors[operation.result.tensor].precision
    widths = [
        tensors[name].precision.bits for name in operation.sources if tensors[name].precision.is_float == own.is_float
    ]
    return bool(widths) and all(own.bits < width for width in widths)
