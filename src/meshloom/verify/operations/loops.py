"""A function of loops computes what a graph of operations does.

The operations are cut into runs, and the function's statements into nests. Inside a run each written element is
touched at one point only, so its stores can be compared one by one, as symbolic values of the memory before the run.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import inf, prod
from typing import NamedTuple

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, Expr, For, Function, Load, Stmt, Store, Var
from meshloom.ir.graph import Graph, Operation, TensorRead, index
from meshloom.ir.layout import Layout
from meshloom.ir.ops import IDENTITIES, ORDER_DEPENDENT
from meshloom.ir.tensor import Tensor
from meshloom.verify.findings import Findings, Refuted, expect, require
from meshloom.verify.operations import REASSOCIATED, UNROUNDED, check_form, is_cast, reach, tensors_of
from meshloom.verify.operations.values import ONE, LinearValues

MAX_WRITTEN_OUT = 4096

Sizes = tuple[int, ...]


class _Stored(NamedTuple):
    """A store in loops of `sizes`."""

    sizes: Sizes
    address: int
    value: int


def check(graph: Graph, function: Function, ordered: bool, findings: Findings) -> None:
    tensors = tensors_of(graph)
    require(function.scalars == graph.scalars and not function.results, "the loops have other scalars than the graph")
    arrays = {array.name: array for array in function.arrays}
    require(len(arrays) == len(function.arrays), "two arrays have one name")
    require(arrays.keys() >= {each.name for each in graph.tensors if each.role != "temporary"}, "a tensor has no array")
    for name, array in arrays.items():
        tensor, role = tensors[name], "local" if tensors[name].role == "temporary" else "parameter"
        stated = array.precision, prod(array.shape), array.role, array.writes_through
        require(
            stated == (tensor.precision, tensor.size, role, tensor.goes_out),
            f"{name} is declared wrongly",
        )
    operations = graph.operations
    require(len(operations) == len(graph.nodes), "a call cannot become loops")
    for operation in operations:
        check_form(operation, tensors)
        kinds = list(operation.iterators)
        require(kinds == sorted(kinds, key=("parallel", "scan", "reduce").index), "parallel iterators must be first")
    statements = list(function.body)
    while operations:
        faults = []
        for count in range(_longest_run(operations, tensors), 0, -1):
            later = {name for operation in operations[count:] for name in operation.sources}
            kept = later | {name for name, tensor in tensors.items() if tensor.role != "temporary"}
            try:
                used = _compare(operations[:count], kept, statements, function, tensors, ordered, findings)
            except Refuted as fault:
                faults.append(fault)
            else:
                operations, statements = operations[count:], statements[used:]
                break
        else:
            raise faults[0] if faults else Refuted("an operation reads elements of its result at other points")
    require(not statements, "the loops do more than the graph")


def _compare(
    run: Sequence[Operation],
    kept: set[str],
    statements: Sequence[Stmt],
    function: Function,
    tensors: dict[str, Tensor],
    ordered: bool,
    findings: Findings,
) -> int:
    """The number of statements that do the run's work."""
    last = {each.result.tensor: number for number, each in enumerate(run) if each.result.tensor in kept}
    values = LinearValues(ordered)
    loops, used = _Loops(function, values), 0
    while len(loops.stores) < len(last) and used < len(statements):
        loops.run(statements[used], ())
        used += 1
    require(loops.stores.keys() == last.keys(), f"the loops store {sorted(loops.stores)} in place of {sorted(last)}")
    source = _Operations(run, tensors, values, loops.folds)
    for name, number in last.items():
        found, expected = loops.stores[name], source.stored(number)
        require(
            found.sizes == expected.sizes or prod(found.sizes) == prod(expected.sizes) == 1,
            f"the loops fill {name} in part",
        )
        require(found.address == expected.address, f"the loops store {name} at other addresses")
        require(found.value == expected.value, f"the loops store other values in {name}")
    if source.forwards_narrow:
        findings.assume(UNROUNDED)
    if not ordered and any(each.combiner in ORDER_DEPENDENT for each in run):
        findings.assume(REASSOCIATED)
    findings.steps += sum(len(each.reads) + len(each.body) for each in run)
    return used


def _depth(operation: Operation) -> int:
    return sum(kind != "reduce" for kind in operation.iterators)


def _longest_run(operations: Sequence[Operation], tensors: dict[str, Tensor]) -> int:
    for count, new in enumerate(operations):
        own = (read for read in new.reads if read.layout.tensor == new.result.tensor)
        if not all(_at_its_point(new, read) or (not count and _apart(new, read)) for read in own):
            return count
        for old in operations[:count]:
            pairs = [(a, read) for a, b in ((old, new), (new, old)) for read in (*b.reads, TensorRead("", b.result))]
            if not all(_at_its_point(a, read) for a, read in pairs if read.layout.tensor == a.result.tensor):
                return count
            if old.result.tensor in new.sources and (is_cast(old, tensors) or "scan" in old.iterators):
                return count
    return len(operations)


def _at_its_point(writer: Operation, read: TensorRead) -> bool:
    depth, layout = _depth(writer), read.layout
    rest = all(digit.stride == 0 for (digit,) in layout.axes[depth:])
    same = layout.offset == writer.result.offset and layout.axes[:depth] == writer.result.axes[:depth]
    return rest and same and not layout.borders and not read.lookup


def _apart(writer: Operation, read: TensorRead) -> bool:
    ours, theirs = reach(writer.result), reach(read.layout)
    return not read.lookup and (ours.stop <= theirs.start or theirs.stop <= ours.start)


class _Operations:
    """The values of a run's operations. A reduction is a fold if the loops have one of its shape, else written out.
    A fold may leave its last iterator to be written out."""

    def __init__(
        self, run: Sequence[Operation], tensors: dict[str, Tensor], values: LinearValues, folds: set[tuple[int, Sizes]]
    ) -> None:
        self.run, self.tensors, self.values, self.folds = run, tensors, values, folds
        self.forwards_narrow = False
        self._known: dict[tuple[int, Sizes], int] = {}

    def stored(self, number: int) -> _Stored:
        operation = self.run[number]
        sizes = operation.sizes[: _depth(operation)]
        point = tuple(map(self.values.counter, range(len(sizes)), sizes))
        return _Stored(sizes, self._address(operation.result, point), self._value(number, point))

    def _value(self, number: int, point: Sizes) -> int:
        if (number, point) not in self._known:
            self._known[number, point] = self._folded(number, point)
        return self._known[number, point]

    def _folded(self, number: int, point: Sizes) -> int:
        operation, values = self.run[number], self.values
        rows, sizes = operation.iterators.count("parallel"), operation.sizes
        if rows == len(sizes):
            return self._body(number, point)
        shapes = [sizes, sizes[:-1]] if len(sizes) - rows > 1 and not values.ordered else [sizes]
        looped = sizes if "scan" in operation.iterators else next((x for x in shapes if (rows, x) in self.folds), None)
        if looped:
            counters = (values.counter(at, sizes[at]) for at in range(rows, len(looped)))
            term = self._written_out(number, (*point[:rows], *counters))
            bits = max(32, self.tensors[operation.result.tensor].precision.bits)
            start = {**IDENTITIES, "max": -(2 ** (bits - 1)), "min": 2 ** (bits - 1) - 1}[operation.combiner]
            return values.make("fold", operation.combiner, values.constant(start), rows, len(point), looped, term)
        return self._written_out(number, point)

    def _written_out(self, number: int, point: Sizes) -> int:
        operation, values = self.run[number], self.values
        rows, sizes = len(point), operation.sizes
        require(prod(sizes[rows:]) <= MAX_WRITTEN_OUT, f"no loop reduces into {operation.result.tensor}")
        columns = product(*([values.constant(each) for each in range(size)] for size in sizes[rows:]))
        terms = (self._body(number, (*point, *column)) for column in columns)
        return reduce(lambda a, b: values.apply(operation.combiner, (a, b)), terms)

    def _body(self, number: int, point: Sizes) -> int:
        operation = self.run[number]
        known = {index(axis).name: value for axis, value in enumerate(point)}
        for read in operation.reads:
            makers = [at for at in range(number) if self.run[at].result.tensor == read.layout.tensor]
            if makers:
                precision = self.tensors[read.layout.tensor].precision
                self.forwards_narrow |= precision.is_float and precision.bits < 32
                known[read.name] = self._value(makers[-1], point[: _depth(self.run[makers[-1]])])
            else:
                known[read.name] = self._element(read, point, known)
        for step in operation.body:
            known[step.target.name] = self._expression(step.value, known)
        return known[operation.body[-1].target.name]

    def _expression(self, value: Expr, known: dict[str, int]) -> int:
        if isinstance(value, Apply):
            return self.values.apply(value.op, [self._expression(arg, known) for arg in value.args])
        if isinstance(value, Var):
            return known[value.name] if value.name in known else self.values.make("scalar", value.name)
        constant = expect(value, Const, "an operation's body loads from an array")
        return self.values.constant(constant.value)

    def _address(self, layout: Layout, point: Sizes) -> int:
        return self.values.weighted(zip(point, (digit.stride for (digit,) in layout.axes), strict=False), layout.offset)

    def _element(self, read: TensorRead, point: Sizes, known: dict[str, int]) -> int:
        values, layout = self.values, read.layout
        address = self._address(layout, point)
        if lookup := read.lookup:
            place = known[lookup.index]
            negative = values.apply("lt", (place, values.constant(0)))
            place = values.apply("select", (negative, values.weighted([(place, 1)], lookup.limit), place))
            address = values.weighted([(address, 1), (place, lookup.stride)])
        tests = []
        for number, border in enumerate(layout.borders):
            steps = (digit.step * (digit.border == number) for (digit,) in layout.axes)
            along = values.weighted(zip(point, steps, strict=True), border.start)
            tests += [
                values.at_least_zero(along),
                values.at_least_zero(values.weighted([(along, -1)], border.limit - 1)),
            ]
        is_float = self.tensors[layout.tensor].precision.is_float
        fill = values.constant(float(read.fill) if is_float else int(read.fill))
        element = values.make("element", layout.tensor, address)
        return values.apply("fselect" if is_float else "select", (values.all_of(tests), element, fill))


class _Loops:
    """Runs statements on symbolic values. An array is stored by one statement, and not loaded after it."""

    def __init__(self, function: Function, values: LinearValues) -> None:
        self.values = values
        self.shapes = {array.name: array.shape for array in function.arrays}
        self.scalars = {scalar.name for scalar in function.scalars}
        self.known = {name: values.make("scalar", name) for name in self.scalars}
        self.stores: dict[str, _Stored] = {}
        self.folds: set[tuple[int, Sizes]] = set()
        """The loops round each fold, and the sizes of those and its own."""

    def run(self, statement: Stmt, sizes: Sizes) -> None:
        match statement:
            case Assign(Var(name), value):
                require(name not in self.scalars, f"the loops assign the scalar {name}")
                self.known[name] = self._value(value)
            case Store(array, index, value):
                self._store(array, _Stored(sizes, self._address(array, index, ()), self._value(value)))
            case For():
                self._loop(statement, sizes)
            case _:
                raise Refuted("the loops hold a statement that no operation needs")

    def _store(self, array: str, stored: _Stored) -> None:
        require(array not in self.stores, f"{array} is stored twice in one nest")
        self.stores[array] = stored

    def _loop(self, loop: For, sizes: Sizes) -> None:
        """A loop carries nothing from one iteration to the next, or else one total."""
        outside = dict(self.known)
        carried = [step for step in _assignments(loop) if step.target.name in outside]
        if carried:
            require(len(carried) == 1, "a loop carries more than one value")
            name = carried[0].target.name
            require(name not in self.scalars, f"the loops assign the scalar {name}")
            start = self.known.pop(name)
            outside[name] = self._fold(loop, sizes, carried[0], start, len(sizes), len(sizes))
        else:
            inner = self._enter(loop, sizes)
            for statement in loop.body:
                self.run(statement, inner)
        self.known = outside

    def _enter(self, loop: For, sizes: Sizes) -> Sizes:
        match loop:
            case For(var, Const(0), Const(int(size)), 1) if size > 0 and var not in self.known:
                require(all(step.target.name != var for step in _assignments(loop)), f"{var} is assigned in its loop")
                self.known[var] = self.values.counter(len(sizes), size)
                return (*sizes, size)
        raise Refuted(f"the loop over {loop.var} is not a plain count")

    def _fold(self, loop: For, sizes: Sizes, step: Assign, start: int, rows: int, seen: int) -> int:
        """The total after the loop. One that is stored after each iteration is a scan, seen at the depth `seen`."""
        sizes, body, name = self._enter(loop, sizes), list(loop.body), step.target.name
        scanned = body.pop() if isinstance(body[-1], Store) else None
        require(not scanned or seen == rows, "a running total is stored twice")
        seen = len(sizes) if scanned else seen
        *others, last = body
        if isinstance(last, For) and not others:
            total = self._fold(last, sizes, step, start, rows, seen)
        else:
            for statement in others:
                require(not any(isinstance(each, Store) for each in walk.statements([statement])), "a reduction stores")
                self.run(statement, sizes)
            match last:
                case Assign(value=Apply(op, (Var(first), term))) if last is step and first == name:
                    total = self.values.make("fold", op, start, rows, seen, sizes, self._value(term))
                    self.folds.add((rows, sizes))
                case _:
                    raise Refuted(f"the loop over {loop.var} does more to {name} than to combine it")
        if isinstance(scanned, Store):
            require(scanned.value == step.target, "a scan stores something other than its total")
            self._store(scanned.array, _Stored(sizes, self._address(scanned.array, scanned.index, ()), total))
        return total

    def _value(self, value: Expr, guards: Sequence[int] = ()) -> int:
        """`guards` are integers that are at least zero wherever it is evaluated."""
        match value:
            case Const(number):
                return self.values.constant(number)
            case Var(name):
                require(name in self.known, f"{name} is read where it has no value")
                return self.known[name]
            case Load(array, index):
                require(array not in self.stores, f"{array} is loaded after the nest has stored it")
                return self.values.make("element", array, self._address(array, index, guards))
            case Apply("select" | "fselect" as op, (test, Load() as element, fill)):
                inside = self._value(element, list(self._guards(test)))
                return self.values.apply(op, (self._value(test), inside, self._value(fill)))
        return self.values.apply(value.op, [self._value(arg) for arg in value.args])

    def _guards(self, test: Expr) -> Iterator[int]:
        match test:
            case Apply("and", args):
                yield from (guard for arg in args for guard in self._guards(arg))
            case Apply("lt" | "le" as op, (low, high)):
                yield self.values.weighted([(self._value(high), 1), (self._value(low), -1)], -(op == "lt"))

    def _address(self, array: str, index: Sequence[Expr], guards: Sequence[int]) -> int:
        """An index from data is checked as it is used. Any other must be inside its axis."""
        values, shape = self.values, self.shapes[array]
        places = [self._value(each) for each in index]
        for place, size in zip(places, shape, strict=True):
            if values.ends(place)[0] > -inf:
                inside = self._never_negative(place, guards) and self._never_negative(
                    values.weighted([(place, -1)], size - 1), guards
                )
                require(inside, f"an index of {array} leaves its axis")
        return values.weighted((place, prod(shape[axis + 1 :])) for axis, place in enumerate(places))

    def _never_negative(self, value: int, guards: Sequence[int]) -> bool:
        """Whether it is a sum of multiples of some guards, and of a rest that is never negative."""
        if self.values.ends(value)[0] >= 0:
            return True
        terms = self.values.sum(value)
        for place, guard in enumerate(guards):
            key, factor = next((each for each in self.values.sum(guard).items() if each[0] != ONE), (ONE, 0))
            times = terms.get(key, 0) // factor if factor else 0
            if times > 0 and self._never_negative(
                self.values.weighted([(value, 1), (guard, -times)]), guards[place + 1 :]
            ):
                return True
        return False


def _assignments(loop: For) -> Iterator[Assign]:
    return (each for each in walk.statements([loop]) if isinstance(each, Assign))
