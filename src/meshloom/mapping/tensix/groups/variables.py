"""Gives a group's operations common index variables, so that a value is read where it is made."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from meshloom.errors import Refused
from meshloom.ir.graph import Operation
from meshloom.ir.layout import Digit, Layout
from meshloom.target.tensix import TILE, tiles

IteratorOf = tuple[int, int]
"""An operation's number, and one of its iterators'."""
SharedWalk = tuple[list[tuple[IteratorOf, int]], ...]
"""The iterators and the strides with which two operations walk one tensor."""


class Variables(NamedTuple):
    """Their `sizes`, and each iterator of each operation in them, the most significant first."""

    sizes: tuple[int, ...]
    iterators: tuple[tuple[tuple[int, ...], ...], ...]

    def spelled(self, number: int, layout: Layout) -> Layout:
        """A layout of that operation, with an axis for each variable."""
        digits = [Digit(size, 0) for size in self.sizes]
        for (digit,), variables in zip(layout.axes, self.iterators[number], strict=True):
            weight = 1
            for variable in reversed(variables):
                size = self.sizes[variable]
                digits[variable] = Digit(size, digit.stride * weight, digit.border, digit.step * weight)
                weight *= size
        return Layout(layout.tensor, tuple((digit,) for digit in digits), layout.offset, layout.borders)


def unfusable(why: str) -> Refused:
    return Refused(f"one Tensix program cannot hold the group: {why}", ["Fusion"])


def unified(operations: list[Operation], matrices: Mapping[str, tuple[int, ...]]) -> Variables:
    """An iterator is cut wherever one that walks the same elements ends, and the pieces that match become one. Where
    that allows it, it is also cut at the edges of the `matrices` that its tensors are stored as, or declared as."""
    cuts = {(number, axis): {1, size} for number, op in enumerate(operations) for axis, size in enumerate(op.sizes)}
    edges = list(_edges(operations))
    if not _settled(cuts, edges):
        raise unfusable("a value is read in another shape than it is made")
    for place, cut in _wishes(operations, matrices, cuts):
        if cut not in cuts[place]:
            trial = {at: each | ({cut} if at == place else set()) for at, each in cuts.items()}
            cuts |= trial if _settled(trial, edges) else {}
    parent: dict[tuple[IteratorOf, int], tuple[IteratorOf, int]] = {}

    def root(piece: tuple[IteratorOf, int]) -> tuple[IteratorOf, int]:
        while piece in parent:
            piece = parent[piece]
        return piece

    def pairs(ends: SharedWalk) -> list[tuple[tuple[IteratorOf, int], ...]] | None:
        made, read = (
            sorted((stride * low, high // low, (at, low)) for at, stride in end for low, high in _pieces(cuts[at]))
            for end in ends
        )
        alike = [each[:2] for each in made] == [each[:2] for each in read]
        return [(first, second) for (*_, first), (*_, second) in zip(made, read, strict=True)] if alike else None

    def joined(ends: SharedWalk) -> bool:
        """Whether the two ends match, and joining them leaves each operation's variables distinct."""
        for first, second in (found := pairs(ends)) or ():
            if root(first) != root(second):
                parent[root(second)] = root(first)
        pieces = [(at[0], root((at, low))) for at, each in cuts.items() for low, _ in _pieces(each)]
        return found is not None and len(set(pieces)) == len(pieces)

    if not all(map(joined, edges)):
        raise unfusable("a value is read at other places than it is made")
    for ends in _shared_reads(operations):
        before = dict(parent)
        if not joined(ends):
            parent.clear()
            parent.update(before)
    numbers: dict[tuple[IteratorOf, int], tuple[int, int]] = {}
    spelled = {
        at: tuple(numbers.setdefault(root((at, low)), (len(numbers), high // low))[0] for low, high in _pieces(each))
        for at, each in cuts.items()
    }
    iterators = tuple(tuple(spelled[n, axis] for axis in range(len(op.sizes))) for n, op in enumerate(operations))
    return Variables(tuple(size for _, size in numbers.values()), iterators)


def _settled(cuts: dict[IteratorOf, set[int]], edges: list[SharedWalk]) -> bool:
    """Spreads the cuts along the edges, and says whether each iterator's still divide one another."""
    while sum(_refine(ends, cuts) for ends in edges):
        pass
    return not any(after % before for each in cuts.values() for before, after in pairwise(sorted(each)))


def _wishes(
    operations: list[Operation], matrices: Mapping[str, tuple[int, ...]], cuts: dict[IteratorOf, set[int]]
) -> Iterator[tuple[IteratorOf, int]]:
    """A long vector is last of all folded into rows, since it would fill only one row of each tile."""
    for number, op in enumerate(operations):
        for layout in (*(read.layout for read in op.reads), op.result):
            rows, columns = (1, 1, *matrices.get(layout.tensor, ()))[-2:]
            for axis, (digit,) in enumerate(layout.axes):
                for edge in (columns, rows * columns) if digit.stride > 0 else ():
                    if not edge % digit.stride and edge and not digit.size % (edge // digit.stride):
                        yield (number, axis), edge // digit.stride
    if all(len(op.sizes) < 2 for op in operations):
        rows_of = {max(each): sorted(each)[1] for each in cuts.values() if len(each) > 2}
        uncut = [(place, max(each)) for place, each in cuts.items() if len(each) < 3]
        yield from ((place, rows_of.get(size) or _row_length(size)) for place, size in uncut)


def _pieces(cuts: set[int]) -> list[tuple[int, int]]:
    return list(pairwise(sorted(cuts)))[::-1]


def _row_length(size: int) -> int:
    fitting = [length for length in range(TILE // 2, TILE * TILE + 1) if not size % length and size >= 4 * length]
    return min(fitting, key=lambda n: (tiles(n) * tiles(size // n), n % TILE, n), default=1)


def _edges(operations: list[Operation]) -> Iterator[SharedWalk]:
    """For each value that is made and read in the group, the iterators and strides of its two ends."""
    makers: dict[str, int] = {}
    for number, op in enumerate(operations):
        for read in op.reads:
            if (maker := makers.get(read.layout.tensor)) is not None:
                made = operations[maker].result
                if read.lookup or read.layout.borders or read.layout.offset != made.offset:
                    raise unfusable("a value is read at other places than it is made")
                yield _walk(maker, made), _walk(number, read.layout)
        if makers.setdefault(op.result.tensor, number) != number:
            raise unfusable(f"{op.result.tensor} is written twice")


def _shared_reads(operations: list[Operation]) -> Iterator[SharedWalk]:
    """Operations that read the same elements of a stored tensor. If they share variables, that is fetched once."""
    made, firsts = {op.result.tensor for op in operations}, dict[object, tuple[int, Layout]]()
    for number, op in enumerate(operations):
        for layout in (read.layout for read in op.reads if not read.lookup and not read.layout.borders):
            first = firsts.setdefault((layout.tensor, layout.offset), (number, layout))
            if layout.tensor not in made and first[0] != number:
                yield _walk(*first), _walk(number, layout)


def _walk(number: int, layout: Layout) -> list[tuple[IteratorOf, int]]:
    return [((number, axis), digit.stride) for axis, (digit,) in enumerate(layout.axes) if digit.stride]


def _refine(ends: SharedWalk, cuts: dict[IteratorOf, set[int]]) -> int:
    """Gives the number of new cuts."""
    digits = [(cuts[at], abs(stride)) for end in ends for at, stride in end]
    bounds = {stride * cut for own, stride in digits for cut in own}
    added = 0
    for own, stride in digits:
        size = max(own)
        new = {bound // stride for bound in bounds if not bound % stride and not size % (bound // stride)} - own
        own |= new
        added += len(new)
    return added
