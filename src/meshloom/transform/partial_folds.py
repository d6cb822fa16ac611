"""A long reduction with few results becomes partial results that many cores make, and a short one over those."""

from collections.abc import Callable
from math import prod

from msgspec.structs import replace

from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.transform.iterators import IteratorPiece, in_two_steps, normalised, rank, reindexed, uncut


def partial_folds(graph: Graph, parts_of: Callable[[Operation], int], in_runs: bool = True) -> Rewrite | None:
    """`parts_of` says into how many parts a reduction's outermost summed iterator is cut, which it must divide.

    Summed iterators that lie inside a kept one in memory, as a group's channels do, are left for the second step.
    The first then reads whole runs. With `in_runs`, that alone is a reason for two steps."""
    tensors, notes = list(graph.tensors), []
    nodes: list[Operation | Call] = []
    for node in graph.nodes:
        if (
            not isinstance(node, Operation)
            or "reduce" not in normalised(node, ordered=False).iterators
            or "scan" in node.iterators
            or (
                (parts := parts_of(whole := normalised(node, ordered=False))) < 2
                and not (in_runs and inner_iterators(whole))
            )
        ):
            nodes.append(node)
        else:
            name, is_float = f"parts of {node.result.tensor} ({len(tensors)})", node.body[-1].target.kind == "float"
            size = parts * prod(whole.sizes[axis] for axis in (*range(rank(whole)), *inner_iterators(whole)))
            tensors.append(Tensor(name, Precision.Fp32 if is_float else Precision.Int32, (size,), "temporary"))
            nodes += _in_parts(whole, parts, name)
            notes.append(f"'{node.name}' is reduced in {parts} parts")
    result = replace(graph, tensors=tuple(tensors), nodes=tuple(nodes))
    return Rewrite("partial_folds", result, tuple(notes)) if notes else None


def inner_iterators(fold: Operation) -> list[int]:
    """The summed iterators of a plain reduction that move less than a kept one, where the outermost moves more."""
    depth = rank(fold)
    if len(fold.reads) != 1 or fold.reads[0].layout.borders or not depth or len(fold.sizes) < depth + 2:
        return []
    strides = [digit.stride for (digit,) in fold.reads[0].layout.axes]
    inner = [axis for axis in range(depth, len(strides)) if 0 < strides[axis] < strides[depth - 1]]
    dense = len(inner) == 1 and strides[inner[0]] * fold.sizes[inner[0]] == strides[depth - 1]
    return inner if dense and strides[depth] >= strides[depth - 1] * fold.sizes[depth - 1] else []


def _in_parts(whole: Operation, parts: int, name: str) -> tuple[Operation, Operation]:
    depth, pieces = rank(whole), uncut(whole)
    length, inner = whole.sizes[depth] // parts, inner_iterators(whole)
    kept = [
        *([IteratorPiece(parts, depth, length)] if parts > 1 else []),
        *pieces[:depth],
        *(pieces[axis] for axis in inner),
    ]
    summed = [
        *([IteratorPiece(length, depth)] if length > 1 else []),
        *(each for each in pieces[depth + 1 :] if each not in kept),
    ]
    order = sorted(range(len(kept)), key=lambda at: kept[at].axis)
    return in_two_steps(reindexed(whole, [*kept, *summed]), order, name)
