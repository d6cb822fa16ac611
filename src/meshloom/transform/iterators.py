"""An operation over other iterators: the same points, split, merged or in another order."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.affine import Affine
from meshloom.ir.function import Assign, Var
from meshloom.ir.graph import IteratorKind, Operation, TensorRead, index
from meshloom.ir.layout import Digit, Layout, dense
from meshloom.transform.indexing import expression


class IteratorPiece(NamedTuple):
    """A new iterator of `size`, a unit of which is `weight` units of the old iterator number `axis`."""

    size: int
    axis: int
    weight: int = 1


def rank(operation: Operation) -> int:
    """The number of iterators along which its result moves."""
    return len(operation.iterators) - operation.iterators.count("reduce")


def uncut(operation: Operation) -> list[IteratorPiece]:
    """Its own iterators, each as one piece."""
    return [IteratorPiece(size, axis) for axis, size in enumerate(operation.sizes)]


def reindexed(operation: Operation, pieces: Sequence[IteratorPiece]) -> Operation:
    """The operation with an iterator for each piece."""

    def moved(layout: Layout) -> Layout:
        return replace(layout, axes=tuple((layout.axes[axis][0].scaled(*rest),) for axis, *rest in steps))

    if list(pieces) == uncut(operation):
        return operation
    steps, body = [(axis, size, weight) for size, axis, weight in pieces], operation.body
    if counted := counted_axes(operation):
        values = {
            index(old).name: expression(
                Affine(0, tuple((index(new).name, p.weight) for new, p in enumerate(pieces) if p.axis == old)), {}
            )
            for old in counted
        }
        body = tuple(Assign(step.target, walk.substitute(step.value, values), step.span) for step in body)
    iterators = tuple(operation.iterators[piece.axis] for piece in pieces)
    return replace(operation.with_layouts(moved), iterators=iterators, body=body)


def counted_axes(operation: Operation) -> list[int]:
    """The iterators whose values its body uses."""
    names = walk.reads(*(step.value for step in operation.body))
    return [axis for axis in range(len(operation.iterators)) if index(axis).name in names]


def normalised(operation: Operation, ordered: bool) -> Operation:
    """The fewest iterators, in the order that gives the longest bursts: the parallel ones as the result is stored, and
    then the others as the first operand is. A contraction's terms, and any with `ordered`, keep their order."""
    layouts, fixed, counted = operation.layouts, ordered or operation.is_contraction, counted_axes(operation)

    def place(axis: int) -> tuple[int, int]:
        kind = operation.iterators[axis]
        moving = (abs(layout.axes[axis][0].stride) for layout in layouts)
        sortable = kind == "parallel" or (kind == "reduce" and not fixed)
        return ("parallel", "scan", "reduce").index(kind), -next(filter(None, moving), 0) if sortable else 0

    pieces: list[IteratorPiece] = []
    for axis in sorted((axis for axis, size in enumerate(operation.sizes) if size > 1), key=place):
        size = operation.sizes[axis]
        if pieces and (outer := pieces[-1].axis) not in counted and axis not in counted:
            inner = (each.axes[axis][0].scaled(operation.sizes[outer], size) for each in layouts)
            alike = operation.iterators[outer] == operation.iterators[axis]
            if alike and all(each.axes[outer][0] == digit for each, digit in zip(layouts, inner, strict=True)):
                size *= pieces.pop().size
        pieces.append(IteratorPiece(size, axis))
    return reindexed(operation, pieces)


def finishing(operation: Operation, reads: Sequence[TensorRead], body: Sequence[Assign]) -> Operation:
    """An element-wise operation that writes the same elements, from `reads` with an axis for each of theirs."""
    result = operation.written
    return replace(
        operation,
        iterators=("parallel",) * len(result.axes),
        reads=tuple(reads),
        body=tuple(body),
        result=result,
        combiner="",
    )


def in_two_steps(fold: Operation, order: Sequence[int], parts: str) -> tuple[Operation, Operation]:
    """A reduction that keeps its first iterators in the dense tensor `parts`, and one that folds that tensor into its
    result. `order` has each of those iterators once, as the second step runs over them."""
    kept, kind = len(order), fold.body[-1].target.kind
    stored = dense(parts, fold.sizes[:kept])
    kinds: list[IteratorKind] = ["parallel"] * kept
    partial = replace(
        fold,
        iterators=(*kinds, *fold.iterators[kept:]),
        result=replace(stored, axes=stored.axes + fold.result.axes[kept:]),
    )
    final = replace(
        fold,
        iterators=fold.iterators[:kept],
        reads=(TensorRead("part", stored),),
        body=(Assign(Var("term", kind), Var("part", kind), fold.span),),
        result=replace(fold.result, axes=fold.result.axes[:kept]),
    )
    return partial, reindexed(final, [uncut(final)[at] for at in order])


def through(view: Layout, made: Layout, read: TensorRead) -> Layout | None:
    """What an operation, whose result is `made`, read at each element of a view of that result."""
    digits = [(own, other) for (own,), (other,) in zip(made.axes, read.layout.axes, strict=True)]
    if view.borders or read.layout.borders or read.lookup or view.offset != made.offset:
        return None
    axes, reached = [], [0] * len(digits)
    for (digit,) in view.axes:
        inside = (n for n, (own, _) in enumerate(digits) if 0 < own.stride <= digit.stride < own.stride * own.size)
        if (number := next(inside, None)) is None and digit.stride and digit.size > 1:
            return None
        steps, rest = (0, 0) if number is None else divmod(digit.stride, digits[number][0].stride)
        if number is not None:
            reached[number] += steps * (digit.size - 1)
            if rest or reached[number] >= digits[number][0].size:
                return None
        axes.append((Digit(digit.size, 0 if number is None else steps * digits[number][1].stride),))
    return replace(read.layout, axes=tuple(axes))
