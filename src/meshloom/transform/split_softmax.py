"""Split softmax, or flash decoding: attention over many keys for few queries is cut along the keys, for more cores.

Each part has its own peak c, and its sums are of exp(s - c). With m the largest peak, the whole sums are those of the
parts, each times exp(c - m).
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, Expr, Var
from meshloom.ir.graph import Call, Graph, Operation, TensorRead
from meshloom.ir.layout import Digit, Layout, dense
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.transform.iterators import IteratorPiece, normalised, rank, reindexed, through, uncut

LOWEST = -(2.0**128 - 2.0**117)
"""The peak of a part whose keys are all hidden."""


class SoftmaxSums(NamedTuple):
    """The operations that take the `largest` score, perhaps `raise` that to a floor, `shift` the scores by it and take
    their `power`, which may be one; and the `sums` of those, of which the last is a product."""

    largest: Operation
    raising: Operation | None
    shift: Operation
    power: Operation
    sums: tuple[Operation, ...]

    @property
    def peak(self) -> str:
        return (self.raising or self.largest).result.tensor


def softmax_sums(graph: Graph) -> Iterator[SoftmaxSums]:
    """Each softmax whose powers are only summed, with one pass over the keys as `online_softmax` leaves it."""
    finder = _SoftmaxFinder(graph)
    for name in finder.sizes:
        if not (power := finder.maker(name)) or not (shifted := finder.shift(power)):
            continue
        shift, scores, peak = shifted
        if (peaks := finder.peak(peak, scores)) and (sums := finder.sums(power)):
            yield SoftmaxSums(*peaks, shift, power, sums)


class _SoftmaxFinder:
    """Finds the operations of a softmax, starting from the one that takes its powers."""

    def __init__(self, graph: Graph) -> None:
        self.readers = defaultdict[str, list[Operation | Call]](list)
        self.writers = defaultdict[str, list[Operation | Call]](list)
        for node in graph.nodes:
            for names, users in ((node.sources, self.readers), (node.destinations, self.writers)):
                for name in names:
                    users[name].append(node)
        self.sizes = {each.name: each.size for each in graph.tensors if each.role == "temporary"}

    def maker(self, name: str) -> Operation | None:
        """The one operation that writes a temporary, if it fills it."""
        match self.writers[name]:
            case [Operation() as only] if only.result_size == self.sizes.get(name) and not only.result.offset:
                return only
        return None

    def shift(self, power: Operation) -> tuple[Operation, str, str] | None:
        """If `power` is exp(s - m): the operation that subtracts for it alone, and the tensors of s and of m."""
        if power.combiner:
            return None
        shift, value = power, _value(power)
        in_step = len(power.reads) == 1 and power.reads[0].layout == replace(power.result, tensor=power.sources[0])
        if _is("exp", value) and in_step:
            shift = self.maker(power.sources[0]) or power
            value = walk.substitute(value, {power.reads[0].name: _value(shift)})
        private = shift is power or len(self.readers[shift.result.tensor]) == 1
        reads = {read.name: read.layout.tensor for read in shift.reads if not read.lookup and not read.layout.borders}
        match value:
            case Apply("exp", (Apply("fsub", (Var(first), Var(second))),)) if reads.keys() == {first, second}:
                return (shift, reads[first], reads[second]) if private and not shift.combiner else None
        return None

    def peak(self, name: str, scores: str) -> tuple[Operation, Operation | None] | None:
        """If `name` holds the peaks of `scores`: the operation that takes the largest, and any that raises that."""
        if not (peak := self.maker(name)) or not self.maker(scores):
            return None
        raising = peak if _is("fmax", _value(peak)) and len(peak.reads) == 1 and not peak.combiner else None
        largest = self.maker(peak.sources[0]) if raising else peak
        if largest and largest.combiner == "fmax" and largest.sources == (scores,) and isinstance(_value(largest), Var):
            return largest, raising
        return None

    def sums(self, power: Operation) -> tuple[Operation, ...]:
        """The readers of the powers, with the products last. Empty unless all are plain sums and one is a product."""
        readers = self.readers[power.result.tensor]
        sums = [
            each
            for each in readers
            if isinstance(each, Operation) and each.combiner == "fadd" and self.maker(each.result.tensor)
        ]
        sums.sort(key=lambda each: each.is_contraction)
        plain = all(isinstance(_value(each), Var) or (each.is_contraction and len(each.sources) == 2) for each in sums)
        settled = all(len(self.writers[name]) <= (name in self.sizes) for each in sums for name in each.sources)
        return tuple(sums) if plain and settled and 0 < len(sums) == len(readers) and sums[-1].is_contraction else ()


def _value(operation: Operation) -> Expr:
    values: dict[str, Expr] = {}
    for step in operation.body:
        values[step.target.name] = value = walk.substitute(step.value, values)
    return value


def _is(op: str, value: Expr) -> bool:
    return isinstance(value, Apply) and value.op == op


def split_softmax(graph: Graph, parts_of: Callable[[Operation], int]) -> Rewrite | None:
    """`parts_of` says into how many parts a product's sum is cut, which it must divide. The witness has, for each
    tensor of peaks, those of the parts' largest scores, the whole's, the shifted scores, the powers and the weights."""
    tensors, nodes, witness, notes = graph.tensors_by_name, list(graph.nodes), {}, []
    for found in softmax_sums(graph):
        folds = [normalised(each, ordered=False) for each in (found.largest, *found.sums)]
        if any(each.sizes[rank(each) :] != folds[0].sizes[-1:] for each in folds) or (parts := parts_of(folds[-1])) < 2:
            continue
        splitter = _SoftmaxSplitter(found, parts, tensors)
        old = [each for each in (found.largest, found.raising, found.shift, found.power, *found.sums) if each]
        places = [at for at, node in enumerate(nodes) if any(node is each for each in old)]
        made = {each.result.tensor for each in old}
        # What reads a sum before the last one is made, such as its reciprocal, waits until the parts are joined.
        between, waiting = list[Operation | Call](), list[Operation | Call]()
        for node in (nodes[at] for at in range(places[0], places[-1]) if at not in places):
            waits = not made.isdisjoint(node.sources)
            (waiting if waits else between).append(node)
            made.update(node.destinations if waits else ())
        movable = all(tensors[name].role == "temporary" for node in (*between, *waiting) for name in node.destinations)
        if movable and (new := splitter.operations(folds)):
            nodes[places[0] : places[-1] + 1] = [*between, *new, *waiting]
            tensors |= splitter.added
            names = (found.largest, found.shift, found.power)
            witness[splitter.peaks] = (splitter.tops, *(each.result.tensor for each in names), splitter.weights)
            notes.append(f"the keys of '{found.sums[-1].name}' are taken in {parts} parts")
    result = replace(graph, tensors=tuple(tensors.values()), nodes=tuple(nodes))
    return Rewrite("split_softmax", result, tuple(notes), dict(witness)) if notes else None


class _SoftmaxSplitter:
    """The peaks of a row's parts lie side by side, and so do their weights and plain sums."""

    def __init__(self, found: SoftmaxSums, parts: int, tensors: dict[str, Tensor]) -> None:
        self.found, self.parts, self.tensors, self.added = found, parts, tensors, dict[str, Tensor]()
        self.tops, self.peaks, self.weights = (
            self._tensor(kind, found.largest.result.tensor, Precision.Fp32) for kind in ("parts", "peaks", "weights")
        )

    def operations(self, folds: list[Operation]) -> list[Operation]:
        """Empty unless each fold goes along the keys."""
        found, parts, shift = self.found, self.parts, normalised(self.found.shift, ordered=False)
        (peak,) = (read for read in shift.reads if read.layout.tensor == found.peak)
        keys = [axis for axis, (digit,) in enumerate(peak.layout.axes) if not digit.stride]
        rows, largest, sums = self.tensors[found.peak].size, folds[0], folds[1:]
        if [shift.sizes[axis] for axis in keys] != [largest.sizes[-1]]:
            return []
        shift = self._cut(shift, keys[0])
        reads = (
            replace(each, layout=self._beside(each.layout, self.peaks)) if each.name == peak.name else each
            for each in shift.reads
        )
        shift = replace(shift, reads=tuple(reads))
        local, top = next(read for read in shift.reads if read.name == peak.name), self._partial(largest, self.tops)
        scores = next(read.layout for read in shift.reads if read.name != peak.name)
        if through(top.reads[0].layout, scores, local) != replace(top.result, tensor=self.peaks):
            return []
        span = largest.span
        own, whole = dense(self.peaks, (rows, parts)), Layout(found.peak, ((Digit(rows, 1),), (Digit(parts, 0),)))
        guard = self._elementwise(
            self.peaks, Apply("fmax", (Var("a", "float"), Const(LOWEST)), span), replace(own, tensor=self.tops)
        )
        fall = Apply("exp", (Apply("fsub", (Var("a", "float"), Var("b", "float")), span),), span)
        first = [top, guard, shift, *([found.power] if found.power is not found.shift else [])]
        last = [self._final(largest, replace(top.result, tensor=self.peaks)), *filter(None, [found.raising])]
        last.append(self._elementwise(self.weights, fall, own, whole))
        for each in sums:
            name = each.result.tensor
            precision = self.tensors[name].precision if each.is_contraction else Precision.Fp32
            partial = self._partial(each, self._tensor("parts", name, precision))
            view = next(read.layout for read in partial.reads if read.layout.tensor == found.power.result.tensor)
            if not (weights := through(view, shift.result, local)) or weights.axes[-1][0].stride:
                return []
            first.append(partial)
            last.append(self._final(each, partial.result, replace(weights, tensor=self.weights)))
        return first + last

    def _cut(self, operation: Operation, axis: int) -> Operation:
        """The parts come first."""
        length, pieces = operation.sizes[axis] // self.parts, uncut(operation)
        pieces[axis] = IteratorPiece(length, axis)
        return reindexed(operation, [IteratorPiece(self.parts, axis, length), *pieces])

    def _beside(self, layout: Layout, name: str) -> Layout:
        rest = ((Digit(digit.size, digit.stride * self.parts),) for (digit,) in layout.axes[1:])
        return Layout(name, ((Digit(self.parts, 1),), *rest))

    def _partial(self, fold: Operation, name: str) -> Operation:
        """A product's parts are whole copies of its result."""
        cut, size = self._cut(fold, rank(fold)), self.tensors[fold.result.tensor].size
        stacked = Layout(name, ((Digit(self.parts, size),), *cut.result.axes[1:]))
        result = stacked if fold.is_contraction else self._beside(cut.result, name)
        return replace(cut, iterators=("parallel", *cut.iterators[1:]), result=result)

    def _final(self, fold: Operation, *layouts: Layout) -> Operation:
        names = "ab"[: len(layouts)]
        reads = (
            TensorRead(name, replace(each, axes=(*each.axes[1:-1], each.axes[0])))
            for name, each in zip(names, layouts, strict=True)
        )
        factors = tuple(Var(name, "float") for name in names)
        value = Apply("fmul", factors, fold.span) if len(factors) > 1 else factors[0]
        result = replace(fold.result, axes=(*fold.result.axes[:-1], (Digit(self.parts, 0),)))
        return replace(fold, reads=tuple(reads), body=(Assign(Var("term", "float"), value, fold.span),), result=result)

    def _elementwise(self, name: str, value: Expr, *layouts: Layout) -> Operation:
        model, reads = self.found.largest, tuple(map(TensorRead, "ab", layouts))
        body = (Assign(Var("term", "float"), value, model.span),)
        return replace(
            model,
            iterators=("parallel",) * 2,
            reads=reads,
            body=body,
            result=replace(layouts[0], tensor=name),
            combiner="",
        )

    def _tensor(self, kind: str, whole: str, precision: Precision) -> str:
        name = f"{kind} of {whole}"
        self.added[name] = Tensor(name, precision, (self.parts * self.tensors[whole].size,), "temporary")
        return name
