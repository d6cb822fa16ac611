"""Whole-array operations, each of which appends its own `Operation` to a graph. Nothing is fused here.

A value is a view of a flat tensor, so a transpose, a slice or a broadcast adds no operation. The builder decides only
the order in which a new tensor is stored: a result lies as its largest operand does, and a weight as it is read.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from math import prod

from msgspec.structs import replace

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import pruning, splitting
from meshloom.frontend.graph_builder.bodies import ElementFormula, three_address
from meshloom.frontend.graph_builder.host import USUAL, Host, packed, stored
from meshloom.ir import views
from meshloom.ir.expressions import scalar
from meshloom.ir.formats import Array
from meshloom.ir.function import Const, Expr, Function, Var
from meshloom.ir.graph import Call, Graph, IteratorKind, Lookup, Operation, TensorRead, index
from meshloom.ir.layout import Digit, Layout, dense
from meshloom.ir.network import NamedArrays
from meshloom.ir.ops import Kind, for_kind
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor

MAX_OPERATIONS = 200_000
POSITIONS = "#"
"""The tensor that holds its own addresses. It is never stored: a body works them out from its iterators."""

GraphValue = Host | Layout


class GraphBuilder:
    """`origin` is the name and the operator that new operations take. `hosts` gives the values of each input tensor."""

    def __init__(self) -> None:
        self.origin = ("", "")
        self.nodes: list[Operation | Call] = []
        self.tensors: dict[str, Tensor] = {}
        self.hosts: dict[str, Host] = {}
        self._host_names: dict[Host, str] = {}
        self._made_at: dict[str, int] = {}

    def finish(self, name: str, outputs: Collection[str]) -> tuple[Graph, dict[str, Callable[[NamedArrays], Array]]]:
        """The graph that makes the tensors `outputs`, and what makes each tensor that is in memory before it runs."""
        nodes, results = pruning.live(self.nodes, outputs)
        nodes = pruning.in_place(nodes, results, self.tensors, self.hosts)
        used = results.union(*(node.sources + node.destinations for node in nodes))
        tensors = tuple(
            replace(tensor, role="output") if tensor.name in results and tensor.role == "temporary" else tensor
            for tensor in self.tensors.values()
            if tensor.name in used
        )
        prepared = {tensor: partial(stored, host) for tensor, host in self.hosts.items() if tensor in used}
        return Graph(name, tensors, tuple(nodes)), dict(prepared)

    def precision(self, value: GraphValue) -> Precision:
        if isinstance(value, Host):
            return value.precision
        return Precision.Int32 if value.tensor == POSITIONS else self.tensors[value.tensor].precision

    def kind(self, value: GraphValue) -> Kind:
        return self.precision(value).kind

    def is_weight(self, view: Layout) -> bool:
        return self.tensors[view.tensor].weight and not view.borders

    def weight(self, value: GraphValue) -> Host | None:
        """The value as the host holds it, if it is the same in every run."""
        if isinstance(value, Host):
            return None if value.streamed else value
        return packed(self.hosts[value.tensor], value) if self.is_weight(value) else None

    def view(self, value: GraphValue) -> Layout:
        """A value of the host becomes an input tensor when it is first viewed."""
        if isinstance(value, Layout):
            return value
        if value not in self._host_names:
            name = self._host_names[value] = f"t{len(self.tensors)}"
            shape = value.shape or (1,)
            self.tensors[name] = Tensor(name, self.precision(value), shape, "input", weight=not value.streamed)
            self.hosts[name] = value
        return _dense(self._host_names[value], value.shape)

    def positions(self, shape: Sequence[int], axis: int) -> Layout:
        """Each element's index along an axis, as an operand of `map` that costs no memory."""
        axes = ([Digit(size, int(each == axis % len(shape)))] for each, size in enumerate(shape))
        return views.with_axes(Layout(POSITIONS, ()), axes)

    def dense(self, value: GraphValue) -> Layout:
        """The value as a whole tensor in row-major order: as it is, or as a copy."""
        view = self.view(value)
        if prod(view.shape) == self.tensors[view.tensor].size and view == _dense(view.tensor, view.shape):
            return view
        return self.copy(view, row_major=True)

    def reshape(self, value: GraphValue, shape: Sequence[int]) -> Layout:
        if prod(shape) != prod(value.shape):
            raise BadInput(f"{list(value.shape)} cannot be reshaped to {list(shape)}")
        return views.reshaped(self.view(value), shape) or _dense(self.dense(value).tensor, shape)

    def copy(self, view: Layout, fill: int | float = 0, *, row_major: bool = False) -> Layout:
        """A new tensor with the view's elements. Its borders read as `fill`."""
        reads = [TensorRead("x0", view, fill)]
        result = self._operation(_last, reads, model=None if row_major else 0, precision=self.precision(view))
        assert result, "one view always has iterators"
        return result

    def apply(self, op: str, *operands: GraphValue | int | float) -> Layout:
        """An operation of `ir.ops.OPS` on each element."""
        return self.map(partial(scalar, op), *operands)

    def map(
        self, formula: ElementFormula, *operands: GraphValue | int | float, precision: Precision | None = None
    ) -> Layout:
        """A formula on each element, with NumPy's broadcasting. Only its result is rounded to a tensor's format.
        What all the operands repeat, such as a head that several queries share, is worked out and stored once."""
        shape = _broadcast_shape([operand.shape for operand in operands if isinstance(operand, GraphValue)])
        terms = [self._term(operand) for operand in operands]
        if not any(isinstance(term, Layout) for term in terms):
            terms = [self.view(operand) if isinstance(operand, GraphValue) else Const(operand) for operand in operands]
        distinct = list(dict.fromkeys(term for term in terms if isinstance(term, Layout)))

        def bound(*variables: Var) -> Expr:
            return formula(*(variables[distinct.index(term)] if isinstance(term, Layout) else term for term in terms))

        def attempt(sources: Sequence[Layout]) -> Layout | None:
            reads = [TensorRead(f"x{number}", views.broadcast(view, shape)) for number, view in enumerate(sources)]
            model = sources.index(max(sources, key=self._bulk))
            return self._operation(bound, reads, model=model, precision=precision, once=True)

        result = attempt(distinct) or attempt([self._unsplit(view) for view in distinct])
        assert result, "views with one digit to an axis always share iterators"
        return result

    def reduce(self, op: str, value: GraphValue, axes: Sequence[int], fill: int | float = 0) -> Layout:
        """Combines the elements along `axes`, which stay with a size of 1. The view's borders read as `fill`."""
        view = self.view(value)
        if all(view.shape[axis] == 1 for axis in axes):
            return self.copy(view, fill) if view.borders else view
        result = self._operation(_last, [TensorRead("x0", view, fill)], model=0, combiner=op, reduced=axes)
        assert result, "one view always has iterators"
        return result

    def scan(self, op: str, value: GraphValue, axis: int) -> Layout:
        """The running total along an axis, each element's own included."""
        view = self.view(value)
        if view.shape[axis] == 1:
            return view
        view = view if len(view.axes[axis]) == 1 else self.dense(view)
        result = self._operation(_last, [TensorRead("x0", view)], model=0, combiner=op, scanned=axis)
        assert result, "one view always has iterators"
        return result

    def product(self, a: Layout, b: Layout) -> Layout:
        """[batch, M, K] times [batch, K, N], as a dense [batch, M, N]. Weights are stored in whatever order the other
        operand is best read."""
        a, b = views.summed_in_order(a, b, follow_a=not self.is_weight(a))
        depthwise = b.shape[2] == 1 and a.axes[0] and a.axes[0][-1].stride == 1
        order = (2, 1, 0) if depthwise else (0, 1, 2)
        a, b = self.as_read(a), views.transposed(self.as_read(views.transposed(b, order)), order)
        multiply, add = (for_kind(op, self.kind(a)) for op in ("mul", "add"))
        shape = (*a.shape[:2], b.shape[2], a.shape[2])

        def attempt(a: Layout, b: Layout) -> Layout | None:
            left, right = views.grouped(a, [0], [1], [], [2]), views.grouped(b, [0], [], [2], [1])
            reads = [TensorRead("a", views.broadcast(left, shape)), TensorRead("b", views.broadcast(right, shape))]
            return self._operation(partial(scalar, multiply), reads, combiner=add, reduced=[3])

        if prod(a.shape) < prod(b.shape):
            result = attempt(a, b) or attempt(self.dense(a), b)
        else:
            result = attempt(a, b) or attempt(a, self.dense(b))
        assert result, "a dense operand follows any other"
        return views.grouped(result, [0], [1], [2])

    def gather(self, table: GraphValue, indexes: GraphValue, axis: int) -> Layout:
        """NumPy's `take`: the axis of the table gives way to the axes of the indexes."""
        source, chosen = self._indexable(table, axis), self.view(indexes)
        before, after = source.axes[:axis], source.axes[axis + 1 :]
        rows = replace(source, axes=(*before, *(((),) * len(chosen.axes)), *after))
        shape = (*source.shape[:axis], *chosen.shape, *source.shape[axis + 1 :])
        chosen = replace(chosen, axes=chosen.axes + ((),) * len(after))
        return self._looked_up(views.broadcast(rows, shape), views.broadcast(chosen, shape), source, axis)

    def gather_elements(self, table: GraphValue, indexes: GraphValue, axis: int) -> Layout:
        """NumPy's `take_along_axis`, with indexes of the result's shape."""
        source = self._indexable(table, axis)
        rows = replace(source, axes=(*source.axes[:axis], (), *source.axes[axis + 1 :]))
        return self._looked_up(views.broadcast(rows, indexes.shape), self._unsplit(self.view(indexes)), source, axis)

    def concatenate(self, values: Sequence[GraphValue], axis: int) -> Layout:
        """A copy for each part. The result's axes lie in the same order as the largest part's."""
        parts = [self.view(value) for value in values]
        shape = list(parts[0].shape)
        if len({(len(part.axes), part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
            raise BadInput(f"the shapes {' and '.join(str(list(part.shape)) for part in parts)} cannot be joined")
        shape[axis] = sum(part.shape[axis] for part in parts)
        walks = max(parts, key=lambda part: part.shape[axis]).axes
        order = splitting.outermost_first({each: walk[-1].stride if walk else 0 for each, walk in enumerate(walks)})
        result = self.empty(shape, max(map(self.precision, parts), key=lambda each: each.bits), order)
        start = 0
        for part in parts:
            place = views.sliced(result, axis, range(start, start := start + part.shape[axis]))
            assert place, "each axis of the result is one digit"
            self.write(part, place)
        return result

    def empty(self, shape: Sequence[int], precision: Precision, order: Sequence[int] | None = None) -> Layout:
        """A new tensor for `write` or `call` to fill. `order` lists its axes as they are stored, outermost first."""
        order = range(len(shape)) if order is None else order
        result = _dense(self._temporary(prod(shape), precision), [shape[axis] for axis in order])
        return views.transposed(result, map(order.index, range(len(shape))))

    def write(self, view: Layout, place: Layout, fill: int | float = 0) -> None:
        """Copies a view to a part of a tensor, each of whose axes is one digit."""
        done = self._operation(_last, [TensorRead("x0", view, fill)], model=1, into=place)
        assert done, "a view with one digit to an axis follows any other"

    def call(self, function: Function, reads: Mapping[str, Layout], writes: Mapping[str, Layout]) -> None:
        """Runs a loop that fits no operation, on whole tensors in row-major order."""
        sources, results = ({name: view.tensor for name, view in side.items()} for side in (reads, writes))
        self.nodes.append(Call(self.origin[0], function, sources, results, self.origin[1:]))

    def _indexable(self, table: GraphValue, axis: int) -> Layout:
        view = self.view(table)
        simple = all(len(walk) < 2 for walk in view.axes) and all(digit.stride > 0 for digit in view.axes[axis])
        return view if simple else self.dense(view)

    def _looked_up(self, rows: Layout, chosen: Layout, source: Layout, axis: int) -> Layout:
        lookup = Lookup("x0", source.axes[axis][0].stride if source.axes[axis] else 1, source.shape[axis])
        reads = [TensorRead("x0", chosen), TensorRead("x1", rows, lookup=lookup)]
        result = self._operation(_last, reads, precision=self.precision(source))
        assert result, "views with one digit to an axis follow any other"
        return result

    def _operation(
        self,
        formula: ElementFormula,
        reads: Sequence[TensorRead],
        *,
        model: int | None = None,
        combiner: str = "",
        reduced: Collection[int] = (),
        scanned: int | None = None,
        precision: Precision | None = None,
        into: Layout | None = None,
        once: bool = False,
    ) -> Layout | None:
        """Appends an operation over reads of one shape, and gives a view of its result, or None if they share no
        iterators. The result is `into`, or a new tensor stored like read number `model`, or else in row-major order."""
        layouts = [read.layout for read in reads] + ([into] if into else [])
        iterators = splitting.split_axes(layouts)
        if iterators is None:
            return None
        if len(self.nodes) >= MAX_OPERATIONS:
            raise BadInput(f"the network is over the limit of {MAX_OPERATIONS:,} operations")
        kept = [number for number, each in enumerate(iterators) if each.axis not in reduced]
        if once:
            kept = [number for number in kept if any(digit.stride for digit in iterators[number].digits)]
        summed = [number for number, each in enumerate(iterators) if each.axis in reduced]
        if model is not None:
            kept, summed = (splitting.storage_order(iterators, model, among) for among in (kept, summed))
        order = kept + summed
        split = [
            replace(read, layout=replace(read.layout, axes=tuple((iterators[each].digits[place],) for each in order)))
            for place, read in enumerate(reads)
        ]
        body = three_address(formula(*map(self._element, split)))
        if into:
            digits = [each.digits[-1] for each in iterators]
        else:
            digits = splitting.packed_digits(iterators, kept)
            size = prod(iterators[number].size for number in kept)
            tensor = self._temporary(size, precision or USUAL[body[-1].target.kind])
            into = splitting.logical_view(tensor, iterators, digits, len(layouts[0].axes), reduced)
        kinds: list[IteratorKind] = ["scan" if iterators[number].axis == scanned else "parallel" for number in kept]
        kinds += ["reduce"] * len(summed)
        loads = tuple(read for read in split if read.layout.tensor != POSITIONS)
        result = replace(into, axes=tuple((digits[number],) for number in order))
        name, operator = self.origin
        self.nodes.append(Operation(name, tuple(kinds), loads, body, result, combiner, operator))
        return into

    def _element(self, read: TensorRead) -> Expr:
        if read.layout.tensor != POSITIONS:
            return Var(read.name, self.kind(read.layout))
        terms = [
            index(axis) if digit.stride == 1 else scalar("mul", index(axis), digit.stride)
            for axis, (digit,) in enumerate(read.layout.axes)
            if digit.stride
        ]
        return reduce(partial(scalar, "add"), terms) if terms else Const(0)

    def _term(self, operand: GraphValue | int | float) -> Layout | Const:
        """A known scalar is a literal."""
        if isinstance(operand, Host) and operand.known and prod(operand.shape) == 1:
            number = operand.value({}).item()
            return Const(float(number) if operand.kind == "float" else int(number))
        return self.view(operand) if isinstance(operand, GraphValue) else Const(operand)

    def _bulk(self, view: Layout) -> tuple[int, int]:
        """Ranks operands by their distinct elements, then by how lately they were made."""
        if view.tensor == POSITIONS:
            return 0, 0
        return prod(digit.size for digit in views.flat(view.axes) if digit.stride), self._made_at.get(view.tensor, -1)

    def _unsplit(self, view: Layout) -> Layout:
        return view if all(len(axis) < 2 for axis in view.axes) else self.dense(view)

    def as_read(self, view: Layout) -> Layout:
        """A weight, stored in the order of the view's axes. What the view repeats is kept once."""
        if not self.is_weight(view):
            return view
        digits = [[Digit(digit.size, 1) if digit.stride else digit for digit in axis] for axis in view.axes]
        once = views.with_axes(view, ([digit for digit in axis if digit.stride] for axis in view.axes))
        stride = prod(once.shape)
        for axis in digits:
            axis[:] = [Digit(digit.size, stride := stride // digit.size) if digit.stride else digit for digit in axis]
        return views.with_axes(self.view(packed(self.hosts[view.tensor], once)), digits)

    def _temporary(self, size: int, precision: Precision) -> str:
        name = f"t{len(self.tensors)}"
        self.tensors[name], self._made_at[name] = Tensor(name, precision, (size,), "temporary"), len(self.nodes)
        return name


def _last(*elements: Expr) -> Expr:
    return elements[-1]


def _dense(tensor: str, shape: Sequence[int]) -> Layout:
    view = dense(tensor, tuple(shape))
    return views.with_axes(view, view.axes)


def _broadcast_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    sizes = [set(axis) for axis in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)]
    if any(len(axis - {1}) > 1 or 0 in axis for axis in sizes):
        raise BadInput(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(map(max, sizes))
