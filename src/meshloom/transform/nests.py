"""Which operations can share one nest of loops, and the iterators on which they do."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from math import prod

from meshloom.ir.graph import Operation, TensorRead
from meshloom.ir.layout import Layout
from meshloom.ir.tensor import Tensor
from meshloom.transform.iterators import IteratorPiece, rank, reindexed


def shares_nest(nest: Sequence[Operation], operation: Operation, tensors: Mapping[str, Tensor]) -> bool:
    """Whether the operation can follow the others inside their loops. Each element that any of them writes must then
    be touched at one point only, and the results' loops must nest."""
    if any("scan" in each.iterators for each in (*nest, operation)):
        return False
    for other in nest:
        shared = min(rank(other), rank(operation))
        if other.sizes[:shared] != operation.sizes[:shared]:
            return False
        folds_again = "reduce" in other.iterators and rank(other) > rank(operation)
        if other.result.tensor in operation.sources and (folds_again or narrows(other, tensors)):
            return False
        rewritten = operation.result.tensor == other.result.tensor
        if rewritten and not (rank(other) == rank(operation) and _same_point(other, operation.result)):
            return False
        if not (reads_in_step(operation, other) and reads_in_step(other, operation)):
            return False
    return True


def reads_in_step(reader: Operation, writer: Operation) -> bool:
    """Whether the reader takes from the writer's tensor only the element that is written at the same point."""
    own = (read for read in reader.reads if read.layout.tensor == writer.result.tensor)
    return all(not read.lookup and _same_point(writer, read.layout) for read in own)


def narrows(operation: Operation, tensors: Mapping[str, Tensor]) -> bool:
    """Whether it is a cast: its result has fewer bits than any operand, so storing it is part of its meaning."""
    result = tensors[operation.result.tensor].precision
    operands = (tensors[name].precision for name in operation.sources)
    return result.bits < min((each.bits for each in operands if each.is_float == result.is_float), default=0)


def _same_point(writer: Operation, layout: Layout) -> bool:
    depth, result = rank(writer), writer.result
    still = not any(digit.stride for (digit,) in layout.axes[depth:])
    return (
        still and layout.axes[:depth] == result.axes[:depth] and (layout.offset, layout.borders) == (result.offset, ())
    )


def aligned(
    nest: Sequence[Operation], operation: Operation, ordered: bool, may_permute: bool = False
) -> list[Operation] | None:
    """The nest and then the operation, on common iterators, so that it reads their value at the point where that is
    made. None if there are no such iterators. All have been normalised. An element-wise nest that `may_permute` takes
    the order that a reduction needs, as for the windows of a pool."""
    makers = {each.result.tensor: each for each in nest}
    links = [(makers[read.layout.tensor], read) for read in operation.reads if read.layout.tensor in makers]
    if not links:
        return None
    maker, read = max(links, key=lambda link: rank(link[0]))
    if (pairs := _matched(maker, read)) is None:
        return None
    pairs.sort(key=lambda pair: (pair[0].axis, -pair[0].weight))
    permutes = may_permute and not any(each.combiner or each.sizes != maker.sizes for each in nest)
    if permutes:
        pairs.sort(key=lambda pair: operation.iterators[pair[1].axis] != "parallel")
    still = [IteratorPiece(digit.size, axis) for axis, (digit,) in enumerate(read.layout.axes) if not digit.stride]
    pieces = [*(own for _, own in pairs), *still]
    summed = [(piece.axis, -piece.weight) for piece in pieces if operation.iterators[piece.axis] != "parallel"]
    if any(operation.iterators[piece.axis] != "parallel" for piece in pieces[: len(pieces) - len(summed)]):
        return None
    if ordered and summed != sorted(summed):
        return None
    finer = [theirs for theirs, _ in pairs]
    if len(finer) > rank(maker) or permutes:
        nest = [reindexed(each, list(_refined(each, maker, finer))) for each in nest]
    return [*nest, reindexed(operation, pieces)]


def side_by_side(nest: Sequence[Operation], operation: Operation) -> list[Operation] | None:
    """Element-wise operations of one size, none of which reads the last or is read by it, cut into common iterators."""
    every = [*nest, operation]
    if any(each.combiner for each in every) or any(each.result.tensor in operation.sources for each in nest):
        return None
    cuts = sorted({prod(each.sizes[axis:]) for each in every for axis in range(len(each.sizes) + 1)}, reverse=True)
    if any(prod(each.sizes) != cuts[0] for each in every) or any(outer % inner for outer, inner in pairwise(cuts)):
        return None

    def pieces(sizes: Sequence[int]) -> Iterator[IteratorPiece]:
        for outer, inner in pairwise(cuts):
            axis = next(axis for axis in range(len(sizes)) if prod(sizes[axis + 1 :]) <= inner)
            yield IteratorPiece(outer // inner, axis, inner // prod(sizes[axis + 1 :]))

    return [reindexed(each, list(pieces(each.sizes))) for each in every]


def _matched(maker: Operation, read: TensorRead) -> list[tuple[IteratorPiece, IteratorPiece]] | None:
    """Pieces of the maker's iterators, each with the piece of the reader's that walks the same addresses."""
    if read.lookup or read.layout.borders or read.layout.offset != maker.result.offset:
        return None
    theirs, own = (
        sorted(
            ((d.stride, IteratorPiece(d.size, axis)) for axis, (d,) in enumerate(each.axes) if d.stride), reverse=True
        )
        for each in (maker.result, read.layout)
    )
    pairs = []
    while theirs and own:
        (stride, first), (other, second) = theirs.pop(), own.pop()
        size = min(first.size, second.size)
        if stride != other or first.size % size or second.size % size:
            return None
        pairs.append((first._replace(size=size), second._replace(size=size)))
        for waiting, piece in ((theirs, first), (own, second)):
            if piece.size > size:
                waiting.append((stride * size, IteratorPiece(piece.size // size, piece.axis, piece.weight * size)))
    return None if theirs or own else pairs


def _refined(operation: Operation, maker: Operation, finer: Sequence[IteratorPiece]) -> Iterator[IteratorPiece]:
    """The operation's iterators, with those that it shares with the maker split as the maker's are."""
    pairs = zip(operation.sizes, maker.sizes[: rank(maker)], strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    yield from (piece for piece in finer if piece.axis < shared)
    yield from (IteratorPiece(size, axis) for axis, size in enumerate(operation.sizes) if axis >= shared)


def needed(wanted: Iterable[str], makers: Mapping[str, Operation]) -> dict[str, Operation]:
    """Those of the `makers`, which are in order and by their results, that the `wanted` tensors come from."""
    found = set(wanted)
    for name, operation in reversed(list(makers.items())):
        if name in found:
            found.update(operation.sources)
    return {name: operation for name, operation in makers.items() if name in found}
