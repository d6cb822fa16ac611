"""A result that cannot be written where it belongs goes to a new tensor first, and is copied from there."""

from collections.abc import Iterator
from math import prod

from msgspec.structs import replace

from meshloom.ir.function import Assign, Var
from meshloom.ir.graph import Call, Graph, Operation, TensorRead
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.transform.iterators import finishing


def stage(graph: Graph) -> Rewrite | None:
    """None if no operation needs it. One does if it reads elements of its result's tensor that it may write at other
    points, since loops would then read new values; or if it is a contraction that fills only a part of its tensor."""
    tensors = graph.tensors_by_name
    nodes: list[Operation | Call] = []
    notes = []
    for node in graph.nodes:
        if isinstance(node, Operation) and (reason := _obstacle(node, tensors[node.result.tensor])):
            name = f"{node.result.tensor} (staged {len(tensors)})"
            tensors[name] = Tensor(name, tensors[node.result.tensor].precision, (node.result_size,), "temporary")
            nodes += _through(node, name)
            notes.append(f"'{node.name}' {reason}, so its result is copied into place")
        else:
            nodes.append(node)
    result = replace(graph, tensors=tuple(tensors.values()), nodes=tuple(nodes))
    return Rewrite("staging", result, tuple(notes)) if notes else None


def _obstacle(operation: Operation, tensor: Tensor) -> str:
    result = operation.result
    for read in operation.reads:
        if read.layout.tensor == result.tensor and (read.lookup or read.layout != result):
            (low, high), (first, last) = read.layout.reach, result.reach
            if read.lookup or (low <= last and first <= high):
                return f"reads other elements of {tensor.name} than it writes"
    return f"fills a part of {tensor.name}" if operation.is_contraction and operation.result_size < tensor.size else ""


def _through(operation: Operation, name: str) -> Iterator[Operation]:
    kept = [axis for axis, kind in enumerate(operation.iterators) if kind != "reduce"]
    sizes = operation.sizes
    axes = tuple(
        (Digit(size, prod(sizes[inner] for inner in kept if inner > axis) if axis in kept else 0),)
        for axis, size in enumerate(sizes)
    )
    yield (staged := replace(operation, result=Layout(name, axes)))
    kind = operation.body[-1].target.kind
    copy = Assign(Var("v", kind), Var("a", kind), operation.span)
    yield finishing(operation, [TensorRead("a", staged.written)], [copy])
