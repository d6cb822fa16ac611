"""A graph of operations as a function of plain affine loops.

Consecutive operations that can share a nest do, and a value that only its own nest reads is a scalar. Names come from
position alone, so that equal graphs give equal functions.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from meshloom.errors import Span
from meshloom.ir import walk
from meshloom.ir.affine import single
from meshloom.ir.expressions import scalar
from meshloom.ir.function import Apply, ArrayVar, Assign, Const, Expr, Function, Load, Stmt, Store, Var
from meshloom.ir.graph import Graph, Operation, TensorRead, index
from meshloom.ir.layout import Layout
from meshloom.ir.ops import Kind, identity
from meshloom.ir.tensor import Tensor
from meshloom.transform.indexing import Coordinate, TensorAccess, access, array_strides
from meshloom.transform.iterators import rank
from meshloom.transform.nests import shares_nest

MAX_UNROLLED = 9
"""A reduction as short as a 3x3 window is written out, which leaves the lanes to the loop around it. So is
the last iterator of a longer one."""

HeldValues = dict[object, Expr]
"""What is already in a variable: an operation's value by its number, and an element by its access."""


def to_loops(graph: Graph, ordered: bool = False) -> Function:
    """An array for each tensor that is loaded or stored, under the tensor's name. The operations have their parallel
    iterators first, and none overlaps its own result (see `staging`). With `ordered`, every sum keeps its order."""
    tensors = graph.tensors_by_name
    runs: list[list[Operation]] = []
    for operation in graph.nodes:
        assert isinstance(operation, Operation)
        if not runs or not shares_nest(runs[-1], operation, tensors):
            runs.append([])
        runs[-1].append(operation)
    wanted = {name for name, tensor in tensors.items() if tensor.role != "temporary"}
    nests: list[_OperationNest] = []
    for run in reversed(runs):
        nests.insert(0, _OperationNest(run, wanted, tensors, ordered))
        wanted |= {name for operation in run for name in operation.sources}
    uses = [each for nest in nests for each in nest.accesses]
    strides = {name: array_strides(tensors[name].size, [u for u in uses if u.tensor == name]) for name in tensors}
    variables = itertools.count()
    body = tuple(statement for nest in nests for statement in nest.statements(strides, variables))
    used = {each.tensor for each in uses}
    arrays = tuple(_array(t, strides[t.name]) for t in graph.tensors if t.name in used or t.role != "temporary")
    return Function(graph.name, graph.scalars, arrays, body, (), is_fused=True)


def _array(tensor: Tensor, strides: Sequence[int]) -> ArrayVar:
    shape = tuple(outer // inner for outer, inner in itertools.pairwise([tensor.size, *strides]))
    if tensor.role == "temporary":
        return ArrayVar(tensor.name, tensor.precision, shape, "local")
    return ArrayVar(tensor.name, tensor.precision, shape, "parameter", writes_through=tensor.role != "input")


class _OperationNest:
    """Each operation's value is made inside the loops of its parallel iterators, which are named by their depth.

    Each pass over a row computes afresh the values of a point that it needs, so only a row's scalars are carried.
    """

    def __init__(
        self, operations: Sequence[Operation], wanted: Collection[str], tensors: Mapping[str, Tensor], ordered: bool
    ) -> None:
        self.operations, self.tensors, self.ordered = operations, tensors, ordered
        self.makers: list[dict[str, int]] = []
        last: dict[str, int] = {}
        for number, operation in enumerate(operations):
            self.makers.append({name: last[name] for name in operation.sources if name in last})
            last[operation.result.tensor] = number
        self.stored = sorted(number for name, number in last.items() if name in wanted)
        self.accesses = [_access(operations[number].result) for number in self.stored]
        for number in self._needed(self.stored):
            reads = (read for read in operations[number].reads if read.layout.tensor not in self.makers[number])
            self.accesses += map(_read_access, reads)

    def statements(self, strides: Mapping[str, Sequence[int]], variables: Iterator[int]) -> list[Stmt]:
        self.strides, self.variables = strides, variables
        if not self.stored:
            return []
        first = self.operations[self.stored[0]]
        if "scan" in first.iterators:
            return self._scan(first)
        outer = min(rank(self.operations[number]) for number in self._needed(self.stored))
        body = self._stores(outer, {})
        if outer > 2 and self.operations[0].is_contraction and (taps := self._taps(body, outer)):
            inner = _loops(first.sizes, outer - 1, outer, [each for each in body if each not in taps])
            return _loops(first.sizes, 0, outer - 1, [*taps, *inner])
        body = _loops(first.sizes, 0, outer, body)
        return body if walk.loops(body) else _loops([1], 0, 1, body)

    def _taps(self, body: Sequence[Stmt], depth: int) -> list[Stmt]:
        """The loads that only the last loop but one moves, as the channels do a filter's. They leave the last."""
        written = {each.result.tensor for each in self.operations}
        loads = ((each, each.value) for each in body if isinstance(each, Assign) and isinstance(each.value, Load))
        return [each for each, x in loads if x.array not in written and set(walk.reads(x)) == {_name(depth - 2)}]

    def _needed(self, wanted: Sequence[int], known: Collection[object] = ()) -> list[int]:
        found = set(wanted)
        for number in reversed(range(len(self.operations))):
            if number in found and number not in known:
                found.update(self.makers[number].values())
        return sorted(found)

    def _stores(self, depth: int, known: HeldValues) -> list[Stmt]:
        """The body of the loop at `depth`. Stores come last, after every load of the elements that they replace."""
        body: list[Stmt] = []
        inside = [number for number in self.stored if rank(self.operations[number]) >= depth]
        needed = self._needed(inside, known)
        for number in needed:
            if rank(self.operations[number]) == depth:
                self._value(number, known, body, {})
        if deeper := [self.operations[number] for number in inside if rank(self.operations[number]) > depth]:
            stop = min(each for number in needed if (each := rank(self.operations[number])) > depth)
            body += _loops(deeper[0].sizes, depth, stop, self._stores(stop, dict(known)))
        here = (number for number in inside if rank(self.operations[number]) == depth)
        return [*body, *(self._store(self.operations[number], known[number]) for number in here)]

    def _value(self, number: int, known: HeldValues, body: list[Stmt], bound: dict[str, int]) -> Expr:
        if number not in known:
            folds = "reduce" in self.operations[number].iterators
            known[number] = (self._reduction if folds else self._point)(number, known, body, bound)
        return known[number]

    def _reduction(self, number: int, known: HeldValues, body: list[Stmt], bound: dict[str, int]) -> Expr:
        operation = self.operations[number]
        depth, sizes = rank(operation), operation.sizes
        if prod(sizes[depth:]) <= MAX_UNROLLED and not self.ordered:
            return self._written_out(number, depth, known, body, bound)
        total, looped = self._start(operation, body), len(sizes) - (sizes[-1] <= MAX_UNROLLED and not self.ordered)
        body += _loops(sizes, depth, looped, self._step(number, total, looped, known, bound))
        return total

    def _written_out(self, number: int, depth: int, known: HeldValues, body: list[Stmt], bound: dict[str, int]) -> Expr:
        """The terms of the iterators from `depth` on, combined."""
        operation, sizes = self.operations[number], self.operations[number].sizes
        names = [_name(axis) for axis in range(depth, len(sizes))]
        terms = [
            self._point(number, dict(known), body, bound | dict(zip(names, column, strict=True)))
            for column in itertools.product(*map(range, sizes[depth:]))
        ]
        while len(terms) > 1:  # products make a chain of multiply-adds, and other terms a tree
            both = Apply(operation.combiner, (terms[0], terms[1]), operation.span)
            terms = [both, *terms[2:]] if operation.is_contraction else [*terms[2:], both]
        return self._assign(terms[0], self._kind(operation), body, operation.span) if names else terms[0]

    def _scan(self, operation: Operation) -> list[Stmt]:
        row: list[Stmt] = []
        total, sizes, rows = self._start(operation, row), operation.sizes, operation.iterators.count("parallel")
        point = _loops(sizes, rank(operation), len(sizes), self._step(0, total, len(sizes), {}, {}))
        row += _loops(sizes, rows, rank(operation), [*point, self._store(operation, total)])
        return _loops(sizes, 0, rows, row)

    def _start(self, operation: Operation, body: list[Stmt]) -> Var:
        """The least or greatest integer is that of the result's format, which keeps the lanes narrow."""
        bits = max(32, self.tensors[operation.result.tensor].precision.bits)
        return self._assign(Const(identity(operation.combiner, bits)), self._kind(operation), body, operation.span)

    def _step(self, number: int, total: Var, depth: int, known: HeldValues, bound: dict[str, int]) -> list[Stmt]:
        operation, body = self.operations[number], list[Stmt]()
        term = self._written_out(number, depth, known, body, bound)
        return [*body, Assign(total, Apply(operation.combiner, (total, term), operation.span), operation.span)]

    def _point(self, number: int, known: HeldValues, body: list[Stmt], bound: dict[str, int]) -> Expr:
        """The value of the operation's body."""
        operation, makers = self.operations[number], self.makers[number]
        extents = {_name(axis): size for axis, size in enumerate(operation.sizes)}
        values: dict[str, Expr] = {
            index(axis).name: Const(bound[name]) if name in bound else Var(name, "int")
            for axis, name in enumerate(extents)
        }
        for read in operation.reads:
            if (tensor := read.layout.tensor) in makers:
                values[read.name] = self._value(makers[tensor], known, body, bound)
                continue
            source = _read_access(read)
            key = repr((source, read.fill, read.lookup and values[read.lookup.index]))
            if key not in known:
                element = self._load(read, source, extents, bound, operation.span)
                if read.lookup:
                    found = self._assign(_counted_from_end(read, values), "int", body, operation.span)
                    element = walk.substitute(element, {"found": found})
                known[key] = self._assign(element, self.tensors[tensor].precision.kind, body, operation.span)
            values[read.name] = known[key]
        for step in operation.body:
            value = walk.substitute(step.value, values)
            made = self._assign(value, step.target.kind, body, step.span) if isinstance(value, Apply) else value
            values[step.target.name] = made
        return values[operation.body[-1].target.name]

    def _load(
        self, read: TensorRead, source: TensorAccess, extents: Mapping[str, int], bound: Mapping[str, int], span: Span
    ) -> Expr:
        element = Load(source.tensor, source.indexes(self.strides[source.tensor], bound), span)
        is_float = self.tensors[source.tensor].precision.is_float
        guard, fill = source.guard(extents, bound), Const(float(read.fill) if is_float else int(read.fill))
        if isinstance(guard, bool):
            return element if guard else fill
        return scalar("fselect" if is_float else "select", guard, element, fill)

    def _store(self, operation: Operation, value: Expr) -> Stmt:
        name = operation.result.tensor
        return Store(name, _access(operation.result).indexes(self.strides[name], {}), value, operation.span)

    def _kind(self, operation: Operation) -> Kind:
        return operation.body[-1].target.kind

    def _assign(self, value: Expr, kind: Kind, body: list[Stmt], span: Span) -> Var:
        variable = Var(f"v.{next(self.variables)}", kind)
        body.append(Assign(variable, value, span))
        return variable


def _name(depth: int) -> str:
    """No source can spell it, so it is not one of the graph's scalars."""
    return f"i.{depth}"


def _loops(sizes: Sequence[int], start: int, stop: int, body: list[Stmt]) -> list[Stmt]:
    return list(walk.in_loops([_name(depth) for depth in range(start, stop)], sizes[start:stop], tuple(body), Span()))


def _counted_from_end(read: TensorRead, values: Mapping[str, Expr]) -> Expr:
    assert read.lookup
    place = values[read.lookup.index]
    return scalar("select", scalar("lt", place, 0), scalar("add", place, read.lookup.limit), place)


def _access(layout: Layout) -> TensorAccess:
    digits = {_name(axis): digit for axis, (digit,) in enumerate(layout.axes)}
    return access(layout.tensor, layout.offset, digits, layout.borders)


def _read_access(read: TensorRead) -> TensorAccess:
    plain = _access(read.layout)
    if not read.lookup:
        return plain
    found = Coordinate(single("found"), read.lookup.limit, read.lookup.stride)
    return replace(plain, coordinates=(found, *plain.coordinates))
