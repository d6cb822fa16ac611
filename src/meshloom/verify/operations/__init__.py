"""What the checkers of graph transformations share: the meaning of an operation, in forms that can be compared."""

from collections import Counter

from meshloom.ir.function import Assign, Var
from meshloom.ir.graph import Graph, Operation, TensorRead
from meshloom.ir.layout import Layout
from meshloom.ir.ops import ORDER_DEPENDENT
from meshloom.ir.tensor import Tensor
from meshloom.verify.findings import Findings, require
from meshloom.verify.strides import extremes, is_one_to_one

UNROUNDED = "a value that stays inside a fused group is not rounded to its tensor's format"
REASSOCIATED = "float sums and products may be reassociated"


def uses_of(graph: Graph) -> Counter[str]:
    """How many nodes read or write each tensor."""
    return Counter(name for node in graph.nodes for name in {*node.sources, *node.destinations})


def writers(graph: Graph) -> Counter[str]:
    return Counter(name for node in graph.nodes for name in node.destinations)


def tensors_of(graph: Graph) -> dict[str, Tensor]:
    tensors = graph.tensors_by_name
    require(len(tensors) == len(graph.tensors), f"two tensors of {graph.name} have one name")
    return tensors


def may_reassociate(combiner: str, ordered: bool, findings: Findings) -> None:
    """A fold's terms are taken in another order."""
    if combiner in ORDER_DEPENDENT:
        require(not ordered, "a float sum is reordered, against the options")
        findings.assume(REASSOCIATED)


def reach(layout: Layout) -> range:
    """The addresses from its lowest to its highest, whatever its borders."""
    least, most = extremes(layout.offset, ((digit.size, digit.stride) for digit in layout.digits))
    return range(least, most + 1)


def copied(operation: Operation) -> TensorRead | None:
    """Its one read, if that has no lookup and is the value of each point."""
    match operation.reads, operation.body:
        case [read], [Assign(value=Var(name))] if name == read.name and not read.lookup:
            return read
    return None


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
    moving = ((d.size, d.stride) for kind, d in walks if kind != "reduce" and d.size > 1)
    require(is_one_to_one(moving), f"{what} may write an element twice")
    inside = reach(result).start >= 0 and reach(result).stop <= tensors[result.tensor].size
    require(inside and not result.borders, f"{what} writes outside it")


def is_cast(operation: Operation, tensors: dict[str, Tensor]) -> bool:
    """Whether its tensor is narrower than all that it reads, so that the store's rounding is the point of it."""
    own = tensors[operation.result.tensor].precision
    widths = [
        tensors[name].precision.bits for name in operation.sources if tensors[name].precision.is_float == own.is_float
    ]
    return bool(widths) and all(own.bits < width for width in widths)
