"""Long reductions over few rows, cut into chunks that many units can take at once.

Each reduction becomes a pass that makes a partial result for each chunk, and a short one that combines those. A pass
computes afresh the values of a point that it needs, so only partial results and the rows' own values are stored.
"""

from collections.abc import Sequence
from itertools import takewhile
from math import log, prod

from msgspec.structs import replace

from meshloom.ir.function import Assign, Var
from meshloom.ir.graph import Graph, Operation, TensorRead
from meshloom.ir.layout import Layout, dense, row_major
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import divisors
from meshloom.ir.tensor import Tensor
from meshloom.transform import variance
from meshloom.transform.iterators import IteratorPiece, counted_axes, finishing, in_two_steps, rank, reindexed, uncut
from meshloom.transform.nests import needed
from meshloom.transform.to_loops import MAX_UNROLLED

SHORT_RUN = 16
"""Iterators of fewer points go outside the others of a partial sum, which leaves the lanes a long one."""
LEAST_TERMS, MANY_LINES = 8, 32


def split(group: Graph, chunk: int, abreast: int = 1) -> Graph | None:
    """A fused group of rows and columns, in chunks of about `chunk` points. None if it has no such cut. A partial sum
    takes up to so many terms `abreast`, and then the last pass goes by channels."""
    operations = group.operations
    reductions = [each for each in operations if "reduce" in each.iterators]
    written = [each.result.tensor for each in operations]
    once = len(set(written)) == len(written) and not any(
        set(op.sources) & set(written[at:]) for at, op in enumerate(operations)
    )
    if not reductions or not once or any("scan" in each.iterators for each in operations):
        return None
    sizes, rows = reductions[0].sizes, rank(reductions[0])
    if any(each.sizes not in (sizes, sizes[:rows]) for each in operations) or any(
        rank(each) != rows for each in reductions
    ):
        return None
    widest = max(
        (read.layout for each in operations if each.sizes == sizes for read in each.reads), key=_moving, default=None
    )
    cut = widest and _cut(widest, rows, chunk)
    if not cut:
        return None
    spread = _Splitter(group, operations, rows, cut[0], cut[1], abreast).graph()
    return _last_pass_by_channels(spread) if abreast > 1 else spread


def by_blocks(group: Graph) -> Graph | None:
    """A group with one short reduction across lines of channels, such as a global pool, that takes a term from each of
    a few blocks of lines at once. Each block can then have a stream of its own."""
    first, *others = group.operations
    if rank(first) != 1 or len(first.sizes) != 2 or not _may_reorder(group, 1) or any(x.combiner for x in others):
        return None
    lines, blocks = first.sizes[1], max(each for each in divisors(first.sizes[1]) if each <= MAX_UNROLLED)
    if not 1 < blocks < lines or not any(
        [d.stride for (d,) in x.layout.axes] == [1, first.sizes[0]] for x in first.reads
    ):
        return None
    pieces = [uncut(first)[0], IteratorPiece(lines // blocks, 1), IteratorPiece(blocks, 1, lines // blocks)]
    return replace(group, nodes=(reindexed(first, pieces), *others))


def by_lines(group: Graph) -> Graph | None:
    """A group of windows, with the lines of its image outermost, so that a tile of its loops is whole bursts of the
    image. None if they are outermost already, or too few to share out."""
    operations = group.operations
    depth = rank(operations[0])
    image = max((read.layout for read in operations[0].reads), key=_moving)
    lines = max(range(depth), key=lambda axis: abs(image.axes[axis][0].stride), default=0)
    if not lines or image.shape[lines] < MANY_LINES or not _may_reorder(group, depth):
        return None
    nodes = (
        reindexed(
            each, [IteratorPiece(each.sizes[axis], axis) for axis in sorted(range(len(each.sizes)), key=lines.__ne__)]
        )
        for each in operations
    )
    return replace(group, nodes=tuple(nodes))


def by_channels(group: Graph) -> Graph | None:
    """A group of windows over lines, places and channels, with the channels outermost, so that a filter's taps are
    loaded once for all places. The lines of a large window come last, where they are written out, and so each can have
    a stream of its own."""
    first, *others = group.operations
    if not _may_reorder(group, 3):
        return None
    if not any([digit.stride for (digit,) in read.layout.axes[:3]] == [0, 0, 1] for read in first.reads):
        return None
    own, image = uncut(first), max((read.layout for read in first.reads), key=_moving)
    taps = sorted(own[3:], key=lambda each: abs(image.axes[each.axis][0].stride) * (first.fold_size > MAX_UNROLLED))
    nodes = (
        reindexed(each, [own[2], *own[:2], *(taps if each is first else uncut(each)[3:])]) for each in (first, *others)
    )
    return replace(group, nodes=tuple(nodes))


def _last_pass_by_channels(group: Graph) -> Graph:
    """The last pass of a split norm, over channels and then places, if its rows are groups of channels that are stored
    last. A value of a group is first copied for each of its channels, so that a vector of them is one load."""
    operations, tensors = group.operations, group.tensors_by_name
    sizes = operations[-1].sizes
    last = list(takewhile(lambda each: each.sizes == sizes and not each.combiner, reversed(operations)))[::-1]
    layouts = [layout for each in last for layout in each.layouts]
    if (
        len(sizes) < 3
        or any(x.borders for x in layouts)
        or any(counted_axes(x) or any(y.lookup for y in x.reads) for x in last)
    ):
        return group
    strides = {layout: [digit.stride for (digit,) in layout.axes] for layout in layouts}
    still = [layout for layout, own in strides.items() if not any(own[:-2])]
    inner = 1 if any(strides[each][-1] for each in still) and not any(strides[each][-2] for each in still) else 2
    places, channels = len(sizes) - inner, prod(sizes[-inner:])
    still, copies = [layout for layout, own in strides.items() if not any(own[:places])], dict[Layout, Operation]()
    for layout, own in strides.items():
        runs = (own[at] == own[at + 1] * sizes[at + 1] for at in range(len(sizes) - 1) if at != places - 1)
        if layout in still and own[places:] != list(row_major(sizes[places:])):
            name = f"{layout.tensor} by channel {len(copies)}"
            tensors[name] = Tensor(name, tensors[layout.tensor].precision, (channels,), "temporary")
            copies[layout] = _copy(
                replace(layout, axes=layout.axes[places:]), dense(name, sizes[places:]), tensors[name], last[0]
            )
        elif not all(runs) or own[-1] != 1:
            return group

    def widened(layout: Layout) -> Layout:
        if layout not in copies:
            return layout
        return replace(made := copies[layout].result, axes=layout.axes[:places] + made.axes)

    pieces = [IteratorPiece(channels, len(sizes) - 1), IteratorPiece(prod(sizes[:places]), places - 1)]
    if operations[-len(last) - 1].sizes[:1] == (channels,):
        pieces.insert(0, IteratorPiece(1, 0, 0))  # which keeps it out of the loop that makes the statistics
    nodes = *operations[: -len(last)], *copies.values(), *(reindexed(x.with_layouts(widened), pieces) for x in last)
    return replace(group, tensors=tuple(tensors.values()), nodes=nodes) if still else group


def _copy(source: Layout, result: Layout, tensor: Tensor, like: Operation) -> Operation:
    kind = tensor.precision.kind
    body = [Assign(Var("copy", kind), Var("value", kind), like.span)]
    return finishing(
        replace(like, iterators=("parallel",) * len(result.axes), result=result), [TensorRead("value", source)], body
    )


def _may_reorder(group: Graph, depth: int) -> bool:
    """Whether its operations all have so many parallel iterators, and none overwrites anything."""
    operations = group.operations
    once = len({each.result.tensor for each in operations}) == len(operations)
    return once and all(each.role != "inout" for each in group.tensors) and all(rank(x) == depth for x in operations)


def _moving(layout: Layout) -> int:
    return prod(digit.size for (digit,) in layout.axes if digit.stride)


def _cut(layout: Layout, rows: int, chunk: int) -> tuple[list[IteratorPiece], list[IteratorPiece]] | None:
    """All the iterators, the chunks first and then as they are stored; and those that a partial result sums."""
    order = sorted(range(len(layout.axes)), key=lambda axis: -abs(layout.axes[axis][0].stride))
    pieces = [IteratorPiece(layout.shape[axis], axis) for axis in order]
    beside, last_row = 1, max((place for place, each in enumerate(pieces) if each.axis < rows), default=-1)
    first_column = min(place for place, each in enumerate(pieces) if each.axis >= rows)
    summed = [each for each in pieces if each.axis >= rows]
    if first_column < last_row:
        beside = prod(each.size for each in pieces[first_column:] if each not in summed)
    terms, chunks = max(LEAST_TERMS, chunk // beside), []
    while len(summed) > 1 and prod(each.size for each in summed[1:]) >= terms:
        chunks.append(summed.pop(0))
    first, inner = summed[0], prod(each.size for each in summed[1:])
    size = min(divisors(first.size), key=lambda size: abs(log(size * inner / terms)))
    if size < first.size:
        chunks.append(IteratorPiece(first.size // size, first.axis, size))
        summed[0] = first._replace(size=size)
    if not chunks or size * inner < LEAST_TERMS:
        return None
    rest = [summed[0] if each == first else each for each in pieces if each not in chunks]
    summed = sorted((each for each in summed if each.size > 1), key=lambda each: each.size >= SHORT_RUN)
    return [*chunks, *(each for each in rest if each.size > 1)], summed


class _Splitter:
    def __init__(
        self,
        group: Graph,
        operations: Sequence[Operation],
        rows: int,
        pieces: list[IteratorPiece],
        summed: list[IteratorPiece],
        abreast: int,
    ) -> None:
        self.group, self.operations, self.rows = group, operations, rows
        self.pieces, self.kept, self.summed = pieces, [each for each in pieces if each not in summed], summed
        if at := next((at for at, each in enumerate(summed, 1) if abreast > 1 and each.size % abreast == 0), 0):
            size, axis, weight = summed[at - 1]
            rest = [IteratorPiece(size // abreast, axis, weight * abreast)] * (size > abreast)
            self.summed = [*summed[: at - 1], *rest, *summed[at:], IteratorPiece(abreast, axis, weight)]
        self.tensors = group.tensors_by_name
        self.points = {each.result.tensor: each for each in operations if rank(each) > rows}
        self.nodes: list[Operation] = []
        self.order = sorted(range(len(self.kept)), key=lambda at: min(self.kept[at].axis, rows))
        """The kept iterators as a final reduction runs over them."""
        self.sums: dict[TensorRead, Operation] = {}
        """The partial reductions that only add a value up."""

    def graph(self) -> Graph:
        for operation in self.operations:
            name = operation.result.tensor
            if name not in self.points:
                self.tensors[name] = _widened(self.tensors[name])
                if "reduce" not in operation.iterators:
                    self.nodes.append(operation)
                elif not self._add_variance(operation):
                    self._add_reduction(operation)
        stored = [name for name in self.points if self.tensors[name].role != "temporary"]
        self.nodes += [reindexed(each, self.pieces) for each in needed(stored, self.points).values()]
        return replace(self.group, tensors=tuple(self.tensors.values()), nodes=tuple(self.nodes)).pruned()

    def _add_reduction(self, operation: Operation) -> None:
        self.nodes += self._steps(operation, [*needed(operation.sources, self.points).values()])
        if term := variance.summed(operation):
            self.sums[replace(term, name="")] = self.nodes[-2]

    def _add_variance(self, operation: Operation) -> bool:
        """Adds it to the pass that sums the same values, if it is one and there is such a pass."""
        found = variance.deviations(operation, self.points)
        if not found or not (sums := self.sums.get(replace(found.value, name=""))):
            return False
        subtraction, *rest, final = self._steps(operation, [found.subtraction, *found.squaring])
        value, centre = subtraction.reads
        subtraction = replace(subtraction, reads=(replace(value, layout=sums.reads[0].layout), centre))
        after = self.nodes.index(sums) + 1
        self.nodes[after:after] = [variance.about_own_mean(subtraction, sums), *rest]
        centres = replace(centre.layout, axes=tuple(centre.layout.axes[at] for at in self.order))
        self.nodes.append(variance.about_centre(final, sums, centres))
        return True

    def _steps(self, operation: Operation, feeding: Sequence[Operation]) -> list[Operation]:
        """Copies of the `feeding` operations, the partial reduction and the final one."""
        name = operation.result.tensor
        names = {each.result.tensor: f"{each.result.tensor} for {name}" for each in feeding}
        for old, new in names.items():
            self.tensors[new] = replace(self.tensors[old], name=new, role="temporary")
        *again, whole = (
            reindexed(each, [*self.kept, *self.summed]).on_tensors(names) for each in (*feeding, operation)
        )
        size, parts = prod(each.size for each in self.kept), f"parts of {name}"
        self.tensors[parts] = _widened(Tensor(parts, self.tensors[name].precision, (size,), "temporary"))
        return [*again, *in_two_steps(whole, self.order, parts)]


def _widened(tensor: Tensor) -> Tensor:
    """What was a register's value keeps a register's digits in memory."""
    if tensor.role != "temporary" or tensor.precision.bits >= 32:
        return tensor
    return replace(tensor, precision=Precision.Fp32 if tensor.precision.is_float else Precision.Int32)
