"""A long reduction with few results becomes partial results that many cores make, and a short one over those."""

from collections.abc import Callable
from math import prod

from msgspec.structs import replace

from meshloom.ir.function import Assign, Var
from meshloom.ir.graph import Call, Graph, IteratorKind, Operation, TensorRead
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.transform.iterators import Piece, normalised, rank, reindexed


def partial_folds(graph: Graph, parts_of: Callable[[Operation], int]) -> Rewrite | None:
    """`parts_of` says into how many parts a reduction's outermost summed iterator is cut, which it must divide."""
    tensors, notes = list(graph.tensors), []
    nodes: list[Operation | Call] = []
    for node in graph.nodes:
        if (
            not isinstance(node, Operation)
            or "reduce" not in node.iterators
            or "scan" in node.iterators
            or (parts := parts_of(whole := normalised(node, False))) < 2
        ):
            nodes.append(node)
        else:
            name, is_float = f"parts of {node.result.tensor} ({len(tensors)})", node.body[-1].target.kind == "float"
            size = parts * prod(whole.sizes[: rank(whole)])
            tensors.append(Tensor(name, Precision.Fp32 if is_float else Precision.Int32, (size,), "temporary"))
            nodes += _in_parts(whole, parts, name)
            notes.append(f"'{node.name}' is reduced in {parts} parts")
    result = replace(graph, tensors=tuple(tensors), nodes=tuple(nodes))
    return Rewrite("partial_folds", result, tuple(notes)) if notes else None


def _in_parts(whole: Operation, parts: int, name: str) -> list[Operation]:
    depth, pieces = rank(whole), [Piece(size, axis) for axis, size in enumerate(whole.sizes)]
    length = whole.sizes[depth] // parts
    summed = [*[Piece(length, depth)] * (length > 1), *pieces[depth + 1 :]]
    cut = reindexed(whole, [Piece(parts, depth, length), *pieces[:depth], *summed])
    sizes = cut.sizes[: depth + 1]
    first, *kept = ((Digit(size, prod(sizes[axis + 1 :])),) for axis, size in enumerate(sizes))
    kinds: tuple[IteratorKind, ...] = ("parallel", *cut.iterators[1:])
    kind = whole.body[-1].target.kind
    return [
        replace(cut, iterators=kinds, result=Layout(name, (first, *kept, *cut.result.axes[depth + 1 :]))),
        replace(
            whole,
            iterators=whole.iterators[: depth + 1],
            reads=(TensorRead("part", Layout(name, (*kept, first))),),
            body=(Assign(Var("term", kind), Var("part", kind), whole.span),),
            result=replace(whole.result, axes=(*whole.result.axes[:depth], (Digit(parts, 0),))),
        ),
    ]
