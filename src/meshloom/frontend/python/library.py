"""Calls of what is built into Python, and the choice of a function for any library name."""

import ast
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from meshloom.errors import suggest
from meshloom.frontend.core import terms
from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    Complex,
    Counted,
    NdArray,
    NeedsConstant,
    Number,
    Symbol,
    Value,
    counted_in,
    describe,
    is_ndarray,
    literal,
    not_an_array,
    number,
    storages,
    string_in,
)
from meshloom.frontend.python import numpy_source, operators
from meshloom.frontend.python.numbers import SCALAR_FUNCTIONS, Numbers, call_scalar
from meshloom.frontend.python.numpy_calls import creation, reductions
from meshloom.frontend.python.numpy_calls.site import DTYPES, FUNCTIONS, CallSite, signature

_MODULES = {"math": math, "numpy": np}
_ZERO, _ONE = literal(0), literal(1)

ItemVisitor = Callable[[Value], None]


def holds_only_numbers(value: Value) -> bool:
    return all(map(holds_only_numbers, value)) if isinstance(value, tuple) else isinstance(value, Number)


def method_name(name: str) -> str:
    """Most methods of an array are NumPy's functions of the same name."""
    is_own = f".{name}" in FUNCTIONS or f".{name}" in (*_BUILT_IN, ".sort") or not hasattr(np.ndarray, name)
    return f".{name}" if is_own else f"numpy.{name}"


class LibraryCall(CallSite):
    """One call of a library function. A method that `_BUILT_IN` lists is the function of that name."""

    def __call__(self, name: str, args: list[Value], keywords: dict[str, Value]) -> Value:
        if name == "float" and len(args) == 1 and (text := string_in(args[0])) is not None:
            return self._spelled_float(text)
        if name in SCALAR_FUNCTIONS and not keywords and name not in FUNCTIONS:
            return call_scalar(self.code, name, [self._one_number(arg) for arg in args], self.span)
        if name in DTYPES and len(args) == 1 and not keywords:
            return self.plain(creation.asarray(self, args[0], Symbol(name)))
        if name not in FUNCTIONS and name not in _BUILT_IN:
            module, _, last = name.rpartition(".")
            if module in _MODULES and last not in vars(_MODULES[module]):
                known = [*FUNCTIONS, *SCALAR_FUNCTIONS, *numpy_source.names()]
                raise self.error(f"there is no {name}; {suggest(name, known)}")
            raise self.error(f"this call of {name} is out of reach in a kernel; write it with loops and arithmetic")
        return self.bound(name, FUNCTIONS.get(name) or getattr(LibraryCall, _BUILT_IN[name]), args, keywords)

    def bound(self, name: str, function: Callable[..., Value], args: list[Value], keywords: dict[str, Value]) -> Value:
        """Calls the function, if it takes these arguments."""
        out = keywords.pop("out", NOTHING) if "out" not in signature(function).parameters else NOTHING
        try:
            signature(function).bind(self, *args, **keywords)
        except TypeError as error:
            raise self.error(f"{name} in a kernel: {error}") from None
        result = self.plain(function(self, *args, **keywords))
        return result if out == NOTHING else self.write(out, result)

    def _spelled_float(self, text: str) -> Number:
        try:
            return literal(float(text))
        except ValueError:
            raise self.error(f"'{text[:40]}' is not a float") from None

    def _one_number(self, value: Value) -> Number:
        return number(creation.item(self, value) if is_ndarray(value) else value, self.span)

    # Things to loop over.

    def counted(self, value: Value) -> Counted:
        if counted := counted_in(value):
            return counted
        if isinstance(value, Complex):
            real, imag = self.counted(value.real), self.counted(value.imag)
            return replace(real, at=lambda k: Complex(real.at(k), imag.at(k)), walked=storages(value))
        if isinstance(value, NdArray):
            array = value
            return Counted(terms.ZERO, array.shape[0], 1, lambda k: self.item(array, array, k.expr), storages(array))
        if isinstance(value, tuple):
            if not holds_only_numbers(value):
                raise NeedsConstant("a loop over these cannot break or continue; stack them in one array", self.span)
            items = value
            return Counted(terms.ZERO, literal(len(items)).expr, 1, self._lookup(items), items=items)
        if not isinstance(value, ArrayView):
            raise self.error(f"a loop runs over a range or an array, not {describe(value)}")
        view = self.code.pinned(value, self.span)
        assert isinstance(view, ArrayView)
        stop = self.arrays.length(view, self.span).expr
        return Counted(terms.ZERO, stop, 1, lambda k: self.arrays.at(view, k.expr, self.span), storages(view))

    def _lookup(self, items: tuple[Value, ...]) -> Callable[[Number], Value]:
        """Tuples of one length become a list for each of their places."""
        if (rows := [row for row in items if isinstance(row, tuple)]) and {len(row) for row in rows} == {len(rows[0])}:
            columns = [self._lookup(column) for column in zip(*rows, strict=True)] if len(rows) == len(items) else []
            if columns:
                return lambda k: tuple(column(k) for column in columns)
        table = self.arrays.listed(items, self.span)
        return lambda k: self.arrays.at(table, k.expr, self.span)

    def loop(self, value: Value, hint: str, iteration: ItemVisitor) -> None:
        if isinstance(value, Symbol) and value.name == "generator":
            assert callable(value.target)
            value.target(iteration)
        elif isinstance(value, tuple) and not holds_only_numbers(value):
            for k, item in enumerate(value):
                with self.code.instance(k):
                    iteration(item)
        else:
            over = self.counted(value)
            self.code.count(hint, over.start, over.stop, over.step, lambda point: iteration(over.at(point)), self.span)

    def from_zero(self, value: Value) -> Counted:
        over, op = self.counted(value), self.numbers.op
        if over.start == terms.ZERO and over.step == 1:
            return over
        start, stop = Number(over.start, "int"), terms.trip_count(over.start, over.stop, over.step, self.span)
        return replace(
            over, start=terms.ZERO, stop=stop, step=1, at=lambda k: over.at(op("add", start, op("mul", k, over.step)))
        )

    def range(self, first: Value, second: Value | None = None, third: Value | None = None, /) -> Value:
        code, span, op = self.code, self.span, self.numbers.op
        given = (_ZERO, first, _ONE) if second is None else (first, second, third or _ONE)
        start, stop, step = (number(code.pinned(self.integer(value), span), span) for value in given)
        for end in (start, stop):
            if (found := code.fixed.of(end.expr)) and found.is_rounded:
                code.known(end)
        if fixed_step := code.known(step):
            return Symbol("range", Counted(start.expr, stop.expr, fixed_step, lambda point: point))
        code.check(op("ne", step, 0).expr, "the step of a range must not be zero", span)
        count = op("sub", 0, op("floordiv", op("sub", start, stop), step))
        return Symbol("range", Counted(terms.ZERO, count.expr, 1, lambda k: op("add", start, op("mul", k, step))))

    def _are_static(self, *values: Value) -> bool:
        """Whether the values are better taken apart now than looped over."""
        tuples = [value for value in values if isinstance(value, tuple)]
        return len(tuples) == len(values) or not holds_only_numbers(tuple(tuples))

    def enumerate(self, iterable: Value, start: Value = _ZERO) -> Value:
        first, op = self.code.settled(self.integer(start), self.span), self.numbers.op
        if self._are_static(iterable):
            return tuple((op("add", first, k), item) for k, item in enumerate(self.items(iterable)))
        over = self.from_zero(iterable)
        return Symbol("enumerate", replace(over, at=lambda k: (op("add", k, first), over.at(k)), items=None))

    def zip(self, first: Value, /, *others: Value, strict: Value = NOTHING) -> Value:
        if self._are_static(first, *others):
            columns = [self.items(value) for value in (first, *others)]
            if self.flag(strict) and len({len(column) for column in columns}) > 1:
                raise self.error("the lengths differ")
            return tuple(zip(*columns, strict=False))
        parts = [self.from_zero(value) for value in (first, *others)]
        stop, walked = parts[0].stop, frozenset().union(*(part.walked for part in parts))
        for part in parts[1:]:
            if self.flag(strict):
                lengths = (terms.fold("max", self.span, each, terms.ZERO) for each in (stop, part.stop))
                self.code.check(terms.fold("eq", self.span, *lengths), "the lengths differ", self.span)
            stop = terms.fold("min", self.span, stop, part.stop)
        return Symbol("zip", Counted(terms.ZERO, stop, 1, lambda k: tuple(part.at(k) for part in parts), walked))

    def reversed(self, sequence: Value, /) -> Value:
        if isinstance(sequence, tuple):
            return sequence[::-1]
        over = self.from_zero(sequence)
        last = terms.fold("sub", self.span, over.stop, terms.ONE)
        return Symbol("reversed", Counted(last, literal(-1).expr, -1, over.at, over.walked))

    def product(self, *iterables: Value, repeat: Value = _ONE) -> Value:
        """A loop over it is a nest, unless it can be left early: then it is one loop, whose counter is taken apart."""
        factors = iterables * len(self.few(range(self.constant(repeat))))
        if any(isinstance(each, ArrayView | NdArray) for each in factors):  # Python takes all their items first
            factors = tuple(self._listed(each) if isinstance(each, ArrayView | NdArray) else each for each in factors)
        parts, op = [self.from_zero(each) for each in factors], self.numbers.op
        sizes = [op("max", Number(part.stop, "int"), 0) for part in parts]

        def item(k: Number) -> Value:
            found = []
            for part, size in zip(parts[::-1], sizes[::-1], strict=True):
                found.append(part.at(op("mod", k, size)))
                k = op("floordiv", k, size)
            return tuple(found[::-1])

        count = reduce(partial(op, "mul"), sizes, _ONE)
        return Symbol("itertools.product", Counted(terms.ZERO, count.expr, 1, item, factors=factors))

    def _listed(self, value: Value) -> Value:
        array = self.of(value)
        return value if len(array.shape) > 1 else self.value(self.apart(array, array))

    def ndindex(self, *shape: Value) -> Value:
        return self.product(*map(self.range, self.items(shape[0] if len(shape) == 1 else shape)))

    # Reductions.

    def _reduced(self, op: str, walk: Callable[[ItemVisitor], None], start: Number) -> Number:
        at, span = Numbers(self.code, self.span), self.span
        total = self.names.binding(op, start, span)

        def iteration(item: Value) -> None:
            if is_ndarray(item) or isinstance(item, Complex):
                raise NeedsConstant("Python's own reductions take few arrays; stack them and use NumPy's", span)
            both = number(total.value, span), number(item, span)
            self.names.assign(op, total, at.binary(ast.Add(), *both) if op == "add" else at.extreme(op, *both), span)

        walk(iteration)
        return number(total.value, span)

    def sum(self, iterable: Value, /, start: Value = _ZERO) -> Value:
        if isinstance(iterable, tuple):
            return reduce(partial(operators.binary, self, ast.Add()), iterable, start)
        if isinstance(iterable, Complex):
            parts = Complex(self.sum(iterable.real), self.sum(iterable.imag))
            return operators.binary(self, ast.Add(), start, parts)
        if is_ndarray(iterable) and len(self.shape_of(iterable)) > 1:
            return operators.binary(self, ast.Add(), start, self.plain(reductions.reduce("add", self, iterable, _ZERO)))
        return self._reduced("add", partial(self.loop, iterable, "k"), number(start, self.span))

    def _extreme(self, op: str, values: tuple[Value, ...]) -> Value:
        if len(values) == 1 and not isinstance(values[0], tuple):
            return self._extreme_of(op, values[0])
        if not (values := self.items(values[0]) if len(values) == 1 else values):
            raise self.error(f"{op} takes an array or several numbers")
        return Numbers(self.code, self.span).extreme(op, *(number(value, self.span) for value in values))

    def _extreme_of(self, op: str, items: Value) -> Number:
        code, names, span, walk = self.code, self.names, self.span, partial(self.loop, items, "k")
        if isinstance(items, ArrayView | NdArray):
            return self._reduced(op, walk, number(operators.item(self, items, _ZERO), span))
        best, found = names.binding(op, _ZERO, span), names.binding("found", literal(False), span)

        def iteration(value: Value) -> None:
            item = code.reusable(number(value, span), span)
            better = Numbers(code, span).extreme(op, number(best.value, span), item)
            names.assign(op, best, code.select(number(found.value, span), better, item, span), span)
            names.assign("found", found, literal(True), span)

        walk(iteration)
        code.check(number(found.value, span).expr, f"{op} of nothing has no value", span)
        return number(best.value, span)

    def min(self, *values: Value) -> Value:
        return self._extreme("min", values)

    def max(self, *values: Value) -> Value:
        return self._extreme("max", values)

    def contains(self, items: Value, sought: Value) -> Number:
        if isinstance(items, tuple):
            found, sought = literal(False), self.code.pinned(sought, self.span)
            for item in items:
                found = self.code.either(found, partial(operators.equal, self, sought, item), self.span)
            return found
        matches = operators.compare(self, "==", self.of(items), number(sought, self.span))
        return self.code.truth(number(self.plain(reductions.reduce("or", self, matches)), self.span), self.span)

    def divmod(self, left: Value, right: Value, /) -> Value:
        a, b = self.code.pinned(left, self.span), self.code.pinned(right, self.span)
        return tuple(
            self.code.pinned(operators.binary(self, op, a, b), self.span) for op in (ast.FloorDiv(), ast.Mod())
        )

    # Lists, tuples and types.

    def len(self, value: Value, /) -> Value:
        if isinstance(value, tuple):
            return literal(len(value))
        if isinstance(value, ArrayView):
            return self.arrays.length(value, self.span)
        if not isinstance(value, NdArray) and not (isinstance(value, Symbol) and value.name == "range"):
            raise not_an_array(value, self.span)
        return Number(terms.fold("max", self.span, self.from_zero(value).stop, terms.ZERO), "int")

    def as_tuple(self, value: Value = (), /) -> Value:
        if isinstance(value, Number):
            raise self.error("a tuple is made of a sequence, not of a number")
        return self.code.pinned(self.items(value), self.span)

    def as_list(self, value: Value = (), /) -> Value:
        if isinstance(value, tuple) and not all(isinstance(item, Number) for item in value):
            return value
        made = self.arrays.listed(value if isinstance(value, tuple) else [], self.span)
        if not isinstance(value, tuple):
            self.extend(made, value)
        return made

    def slice(self, first: Value, /, *others: Value) -> Value:
        ends = (first, *others, NOTHING)[:3] if others else (NOTHING, first, NOTHING)
        return Symbol("slice", self.code.pinned(ends, self.span))

    def is_instance(self, value: Value, kinds: Value, /) -> Value:
        if isinstance(value, Number):
            own = {"": "float" if value.is_float else "int", "float64": "float"}.get(value.dtype or "", "")
            actual = {own, "bool" if value.type == "bool" and not value.dtype else ""}
        else:
            is_list = isinstance(value, ArrayView)
            actual = {"numpy.ndarray" if is_ndarray(value) else "list" if is_list else getattr(value, "name", "tuple")}
        names = {getattr(kind, "name", "?") for kind in self.items(kinds)}
        if not names <= {"int", "float", "bool", "tuple", "list", "slice", "numpy.ndarray"}:
            raise self.error("isinstance knows int, float, bool, tuple, list and np.ndarray in a kernel")
        return literal(bool(actual & names))

    def bit_length(self, value: Value, /) -> Value:
        return literal(self.constant(value, "this integer").bit_length())

    def _list(self, value: Value) -> ArrayView:
        if not isinstance(value, ArrayView):
            raise self.error(f"a list is needed here, not {describe(value)}")
        return value

    def append(self, items: Value, item: Value, /) -> Value:
        self.keep(self._list(items), item, partial(self.arrays.push, self._list(items), span=self.span))
        return NOTHING

    def extend(self, items: Value, more: Value, /) -> Value:
        if storages(items) & storages(more):
            more = self.arrays.copy(self._list(more), self.span)
        push = partial(self.arrays.push, self._list(items), span=self.span)
        self.loop(more, "k", lambda item: self.keep(self._list(items), item, push))
        return NOTHING

    def pop(self, items: Value, /) -> Value:
        return self.arrays.pop(self._list(items), self.span)


_NAMED = "range enumerate zip reversed sum min max divmod len slice .append .extend .pop .bit_length"
_BUILT_IN = {name: name.removeprefix(".") for name in _NAMED.split()}
_BUILT_IN |= {"numba.prange": "range", "itertools.product": "product", "numpy.ndindex": "ndindex"}
_BUILT_IN |= {"tuple": "as_tuple", "list": "as_list", ".tolist": "as_list", "isinstance": "is_instance"}
