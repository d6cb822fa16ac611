"""The meaning of a graph, on whole NumPy arrays: 64-bit integers and double floats."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from meshloom.errors import BadInput
from meshloom.interp.elementwise import ARRAY_MEANINGS
from meshloom.interp.evaluate import evaluate
from meshloom.ir.addresses import is_plain, plain_view
from meshloom.ir.formats import Array, carrier
from meshloom.ir.function import Apply, Const, Expr, Function, Var
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_graph import product_graph
from meshloom.ir.graph import Call, Graph, Operation, TensorRead, index
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.ops import IDENTITIES
from meshloom.ir.tensor import Tensor

_BLOCK_POINTS = 2**22
"""An operation is worked out in blocks of about this size, to keep its memory small."""

PointBox = Sequence[range]
"""A box of an operation's points: a range of each iterator."""


class GraphRun:
    """One run, which rounds nothing. A subclass does so by overriding `worked`, `folded`, `stored` and `function`,
    and can watch each result in `finished`. `depth` counts the graphs in progress."""

    depth = 0

    def worked(self, op: str, values: Array, at: Operation) -> Array:
        """The floats that one scalar operation gives."""
        return values

    def folded(self, totals: Array, terms: Sequence[Array], axes: tuple[int, ...], at: Operation) -> Array:
        """Float totals along `axes`, of one array of terms or of the products of two."""
        return totals

    def stored(self, values: Array, tensor: Tensor) -> Array:
        """A float tensor as its readers find it."""
        return values

    def function(self, function: Function, args: Mapping[str, Any]) -> Mapping[str, Array]:
        return evaluate(function, args).arrays

    def finished(self, at: Operation, tensor: Tensor, flat: Array) -> None:
        """An operation has written `flat`."""

    def graph(self, graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The output and inout tensors, from the input and inout ones and any scalars. A tensor is in memory only from
        its first use to its last."""
        tensors = graph.tensors_by_name
        scalars = {scalar.name: inputs.get(scalar.name, scalar.value) for scalar in graph.scalars}
        results = [tensor for tensor in graph.tensors if tensor.goes_out]
        uses = graph.user_counts()
        uses.update(tensor.name for tensor in results)
        memory: dict[str, Array] = {}

        def held(name: str) -> Array:
            if name not in memory:
                memory[name] = _initial(tensors[name], inputs)
            return memory[name]

        def seen(name: str) -> Array:
            return self.stored(held(name), tensors[name]) if tensors[name].precision.is_float else held(name)

        self.depth += 1
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                sources = {name: seen(name) for name in node.sources}
                memory |= {name: held(name).copy() if name in sources else held(name) for name in node.destinations}
                if isinstance(node, Call):
                    for name, values in self._call(node, sources, scalars).items():
                        memory[name][:] = values.reshape(-1)
                else:
                    self._operation(node, sources, scalars, memory[node.result.tensor], tensors[node.result.tensor])
                for name in {*node.sources, *node.destinations}:
                    uses[name] -= 1
                    if not uses[name]:
                        del memory[name]
        self.depth -= 1
        return {tensor.name: held(tensor.name).reshape(tensor.shape) for tensor in results}

    def _call(self, call: Call, sources: Mapping[str, Array], scalars: Mapping[str, Any]) -> dict[str, Array]:
        callee = product_graph(call.callee) if isinstance(call.callee, Gemm) else call.callee
        assert isinstance(callee, Graph | Function), "a source has no collectives"
        args: dict[str, Any] = {inner: sources[outer] for inner, outer in call.reads.items()}
        args |= {scalar.name: scalars[scalar.name] for scalar in callee.scalars if scalar.name in scalars}
        if isinstance(callee, Graph):
            results: Mapping[str, Array] = self.graph(callee, args)
        else:
            for array in callee.arrays:
                if array.role == "parameter":
                    given = args.get(array.name, np.zeros(array.shape, carrier(array.precision)))
                    args[array.name] = given.reshape(array.shape)
            results = self.function(callee, args)
        return {outer: results[inner] for inner, outer in call.writes.items()}

    def _operation(
        self, at: Operation, sources: Mapping[str, Array], scalars: Mapping[str, Any], flat: Array, tensor: Tensor
    ) -> None:
        axes = tuple(axis for axis, kind in enumerate(at.iterators) if kind != "parallel")
        for box in _blocks(at):
            values = {name: np.asarray(value) for name, value in scalars.items()}
            values |= {index(axis).name: _along(box, axis) for axis in range(len(box))}
            for read in at.reads:
                values[read.name] = _gathered(read, sources[read.layout.tensor], box, values, at)
            if at.is_contraction:
                terms = [_spread(values[read.name], box, axes) for read in at.reads]
                result = _exact_product(terms[0], terms[1], axes)
            else:
                for step in at.body:
                    result = values[step.target.name] = self._expression(step.value, values, at)
                terms = [_spread(result, box, axes)]
                result = _combined(at, terms[0], axes)
            if axes and result.dtype.kind == "f":
                result = self.folded(result, terms, axes, at)
            _check_fit(result, tensor, at)
            kept = [range(1) if kind == "reduce" else span for span, kind in zip(box, at.iterators, strict=True)]
            if is_plain(at.result):
                _window(at.result, flat, kept)[...] = result
            else:
                address = _addresses(at.result, kept)[0]
                flat[address.reshape(-1)] = np.broadcast_to(result, address.shape).reshape(-1)
        self.finished(at, tensor, flat)

    def _expression(self, node: Expr, values: Mapping[str, Array], at: Operation) -> Array:
        if isinstance(node, Var):
            return values[node.name]
        if isinstance(node, Const):
            return np.asarray(node.value)
        assert isinstance(node, Apply)
        result = np.asarray(ARRAY_MEANINGS[node.op](*(self._expression(arg, values, at) for arg in node.args)))
        return self.worked(node.op, result, at) if result.dtype.kind == "f" else result


def product(a: Array, b: Array, axes: tuple[int, ...]) -> Array:
    """The sum along `axes` of a * b, which broadcast, as a stack of matrix products. The rank stays."""
    free = [axis for axis in range(a.ndim) if axis not in axes]
    rows = [axis for axis in free if b.shape[axis] == 1]
    columns = [axis for axis in free if a.shape[axis] == 1 and axis not in rows]
    stack = [axis for axis in free if axis not in rows and axis not in columns]

    def matrices(values: Array, first: Sequence[int], second: Sequence[int], absent: Sequence[int]) -> Array:
        shape = [prod(values.shape[axis] for axis in group) for group in (stack, first, second)]
        return values.transpose(*stack, *first, *second, *absent).reshape(shape)

    totals = matrices(a, rows, axes, columns) @ matrices(b, axes, columns, rows)
    order = [*stack, *rows, *columns, *axes]
    sizes = [1 if axis in axes else max(a.shape[axis], b.shape[axis]) for axis in order]
    result: Array = totals.reshape(sizes).transpose(np.argsort(order))
    return result


def _exact_product(a: Array, b: Array, axes: tuple[int, ...]) -> Array:
    """Integers go at the speed of floats where that is exact."""
    if a.dtype.kind == "f" or b.dtype.kind == "f":
        return product(a, b, axes)
    most = prod(max(int(each.max(initial=0)), -int(each.min(initial=0))) for each in (a, b))
    most *= prod(a.shape[axis] for axis in axes)
    if most < 2**53:
        return product(a.astype(float), b.astype(float), axes).astype(np.int64)
    return product(a, b, axes) if most < 2**63 else product(a.astype(object), b.astype(object), axes)


def _combined(at: Operation, terms: Array, axes: tuple[int, ...]) -> Array:
    if not axes:
        return terms
    # From its identity, Python's maximum passes over every NaN.
    combiner: Any = {"pymax": np.fmax, "pymin": np.fmin}.get(at.combiner) or ARRAY_MEANINGS[at.combiner]
    if reduced := tuple(axis for axis in axes if at.iterators[axis] == "reduce"):
        terms = combiner.reduce(terms, reduced, keepdims=True, initial=IDENTITIES[at.combiner])
    for axis in set(axes) - set(reduced):
        terms = combiner.accumulate(terms, axis)
    return terms


def _initial(tensor: Tensor, inputs: Mapping[str, Any]) -> Array:
    dtype = np.float64 if tensor.precision.is_float else np.int64
    if not tensor.comes_in:
        return np.zeros(tensor.size, dtype)
    if tensor.name not in inputs or np.size(inputs[tensor.name]) != tensor.size:
        raise BadInput(f"the graph needs an array {tensor.name} of shape {tensor.shape}", field=tensor.name)
    return np.array(inputs[tensor.name], dtype, order="C").reshape(-1)


def _check_fit(values: Array, tensor: Tensor, at: Operation) -> None:
    if not tensor.precision.is_float and values.size:
        limits = np.iinfo(carrier(tensor.precision))
        if values.min() < limits.min or values.max() > limits.max:
            raise BadInput(f"a result of {at.name} does not fit {tensor.precision}", at.span)


def _blocks(at: Operation) -> Iterator[PointBox]:
    """Boxes that cover the operation, cut across its longest parallel iterator."""
    box = [range(size) for size in at.sizes]
    parallel = [axis for axis, kind in enumerate(at.iterators) if kind == "parallel"]
    if any(not box[axis] for axis in parallel):
        return
    if not parallel:
        yield box
        return
    cut = max(parallel, key=at.sizes.__getitem__)
    points = prod(at.sizes)
    if at.is_contraction:
        moving = [[axis for axis in each.axes if _moves(axis)] for each in at.layouts if _moves(each.axes[cut])]
        points = max((prod(digit.size for axis in axes for digit in axis) for axes in moving), default=1)
    step = max(1, at.sizes[cut] * _BLOCK_POINTS // max(points, 1))
    for first in range(0, at.sizes[cut], step):
        yield [*box[:cut], box[cut][first : first + step], *box[cut + 1 :]]


def _moves(axis: tuple[Digit, ...]) -> bool:
    return any(digit.stride or digit.border >= 0 for digit in axis)


def _along(box: PointBox, axis: int) -> Array:
    return np.arange(box[axis].start, box[axis].stop).reshape([-1 if at == axis else 1 for at in range(len(box))])


def _spread(values: Array, box: PointBox, axes: tuple[int, ...]) -> Array:
    """With the box's rank, and its full length along `axes`."""
    shape = values.shape or (1,) * len(box)
    return np.broadcast_to(values, [len(box[axis]) if axis in axes else size for axis, size in enumerate(shape)])


def _addresses(layout: Layout, box: PointBox) -> tuple[Array, Any]:
    """Each point's address, and whether it is inside the borders. An axis that moves neither has length 1."""
    address = np.full([1] * len(box), layout.offset)
    places: list[Any] = [border.start for border in layout.borders]
    for axis, digits in enumerate(layout.axes):
        if _moves(digits):
            rest, moved = _along(box, axis), 0
            for digit in reversed(digits):
                rest, value = np.divmod(rest, max(digit.size, 1))
                moved += value * digit.stride
                if digit.border >= 0:
                    places[digit.border] = places[digit.border] + value * digit.step
            address = address + moved
    real: Any = True
    for place, border in zip(places, layout.borders, strict=True):
        real = real & (place >= 0) & (place < border.limit)
    return address, real


def _window(layout: Layout, flat: Array, box: PointBox) -> Array:
    """A plain layout's part in the box, sharing memory. An axis that does not move has length 1."""
    cuts = (
        slice(span.start, span.stop) if _moves(axis) else slice(1) for span, axis in zip(box, layout.axes, strict=True)
    )
    return plain_view(layout, flat)[(*cuts, ...)]


def _gathered(read: TensorRead, flat: Array, box: PointBox, values: Mapping[str, Array], at: Operation) -> Array:
    if is_plain(read.layout) and not read.lookup:
        return _window(read.layout, flat, box)
    address, real = _addresses(read.layout, box)
    if lookup := read.lookup:
        chosen = values[lookup.index]
        if np.any(real & ((chosen < -lookup.limit) | (chosen >= lookup.limit))):
            raise BadInput(f"an index of {at.name} is out of range: its axis has {lookup.limit} elements", at.span)
        address = address + chosen % lookup.limit * lookup.stride
    if not read.layout.borders:
        return np.asarray(flat[address])
    return np.where(real, flat.take(address, mode="clip") if flat.size else read.fill, read.fill).astype(flat.dtype)
