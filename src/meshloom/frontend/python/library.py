"""The builtins and NumPy functions that make, measure, walk or reduce arrays."""

import ast
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from meshloom.errors import BadInput, Span, suggest
from meshloom.frontend.core import dtypes, terms
from meshloom.frontend.core.arrays import element_type
from meshloom.frontend.core.build import Builder
from meshloom.frontend.core.values import NOTHING, Number, Symbol, Value, View, describe, literal, typed
from meshloom.frontend.python.numbers import SCALAR_FUNCTIONS, Numbers, call_scalar
from meshloom.ir.function import Expr

_NUMPY_TYPES = "bool bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 int_ intp float16 float32 float64 double"
_DTYPES: dict[str, str] = {f"numpy.{name}": np.dtype(getattr(np, name)).name for name in _NUMPY_TYPES.split()}
_DTYPES |= {"int": "int64", "float": "float64", "bool": "bool"}

_MODULES = {"math": math, "numpy": np}

Turn = Callable[[Value], None]


@dataclass(frozen=True)
class Counted:
    """Something to loop over, whose item at each point of range(start, stop, step) is `at(point)`."""

    start: Expr
    stop: Expr
    step: int
    at: Callable[[Number], Value]


def number(value: Value, span: Span) -> Number:
    if isinstance(value, Number):
        return value
    advice = "; write a loop over its elements" if isinstance(value, View) or describe(value) == "'slice'" else ""
    raise BadInput(f"a number is needed here, not {describe(value)}{advice}", span)


def array(value: Value, span: Span) -> View:
    if not isinstance(value, View):
        raise BadInput(f"an array is needed here, not {describe(value)}", span)
    return value


class Call:
    """One call of a library function. Each public method is the function of that name."""

    def __init__(self, builder: Builder, span: Span) -> None:
        self._code, self._arrays, self._names = builder.code, builder.arrays, builder.names
        self._span = span
        self._at = Numbers(builder.code, span)

    def __call__(self, name: str, args: list[Value], keywords: dict[str, Value]) -> Value:
        span = self._span
        if name == "float" and len(args) == 1 and isinstance(args[0], Symbol) and args[0].name == "str":
            return self._spelled_float(str(args[0].target))
        if name in SCALAR_FUNCTIONS and not keywords:
            return call_scalar(self._code, name, [number(arg, span) for arg in args], span)
        if name in _DTYPES and len(args) == 1 and not keywords:
            return self._arrays.cast(number(args[0], span), np.dtype(_DTYPES[name]), span)
        if name not in _FUNCTIONS:
            module, _, last = name.rpartition(".")
            if module in _MODULES and last not in vars(_MODULES[module]):
                raise BadInput(f"there is no {name}; {suggest(name, [*_FUNCTIONS, *SCALAR_FUNCTIONS])}", span)
            raise BadInput(f"this call of {name} is out of reach in a kernel; write it with loops and arithmetic", span)
        function: Callable[..., Value] = getattr(self, _FUNCTIONS[name])
        try:
            _signature(_FUNCTIONS[name]).bind(self, *args, **keywords)
        except TypeError as error:
            raise BadInput(f"{name} in a kernel: {error}", span) from None
        return function(*args, **keywords)

    def _spelled_float(self, text: str) -> Number:
        try:
            return literal(float(text))
        except ValueError:
            raise BadInput(f"'{text[:40]}' is not a float", self._span) from None

    def integer(self, value: Value) -> Number:
        if (given := number(value, self._span)).is_float:
            raise BadInput("an integer is needed here, and this can be a float", self._span)
        return Number(given.expr, "int", given.depth)

    # Things to loop over.

    def counted(self, value: Value) -> Counted:
        if isinstance(value, Symbol) and isinstance(value.target, Counted):
            return value.target
        if isinstance(value, tuple):
            rows = [self._arrays.listed(row, self._span) if isinstance(row, tuple) else row for row in value]
            value = self._arrays.listed(rows, self._span)
        if not isinstance(value, View):
            raise BadInput(f"a loop runs over a range or an array, not {describe(value)}", self._span)
        view = array(self._code.pinned(value, self._span), self._span)
        stop = self._arrays.length(view, self._span).expr
        return Counted(terms.ZERO, stop, 1, lambda point: self._arrays.at(view, point.expr, self._span))

    def loop(self, value: Value, hint: str, turn: Turn) -> None:
        if isinstance(value, Symbol) and value.name == "generator":
            assert callable(value.target)
            value.target(turn)
            return
        over = self.counted(value)
        self._code.count(hint, over.start, over.stop, over.step, lambda point: turn(over.at(point)), self._span)

    def _from_zero(self, value: Value) -> Counted:
        over, span = self.counted(value), self._span
        if over.start == terms.ZERO and over.step == 1:
            return over
        start = Number(over.start, "int")
        stop = terms.trips(over.start, over.stop, over.step, span)
        return Counted(
            terms.ZERO, stop, 1, lambda k: over.at(self._at.op("add", start, self._at.op("mul", k, over.step)))
        )

    def range(self, first: Value, second: Value | None = None, third: Value | None = None, /) -> Value:
        code, span, op = self._code, self._span, self._at.op
        given = (literal(0), first, literal(1)) if second is None else (first, second, third or literal(1))
        start, stop, step = (number(code.pinned(self.integer(value), span), span) for value in given)
        if fixed_step := code.known(step):
            return Symbol("range", Counted(start.expr, stop.expr, fixed_step, lambda point: point))
        code.check(op("ne", step, 0).expr, "the step of a range must not be zero", span)
        turns = op("sub", 0, op("floordiv", op("sub", start, stop), step))
        return Symbol("range", Counted(terms.ZERO, turns.expr, 1, lambda k: op("add", start, op("mul", k, step))))

    def window(self, view: View, low: Value, high: Value, stride: Value) -> Value:
        """A slice of an array, which can be looped over or reduced."""
        code, span, op = self._code, self._span, self._at.op
        step = 1 if stride == NOTHING else code.known(self.integer(stride))
        if not view.storage.dtype or not step:
            raise BadInput(
                "a slice of a list, or with a step that varies, is out of reach; loop over its indexes", span
            )
        view, size = array(code.pinned(view, span), span), view.shape[0]
        least, most = (0, size) if step > 0 else (-1, size - 1)

        def end(given: Value, default: int) -> Expr:
            if given == NOTHING:
                return literal(default).expr
            at = code.reusable(self.integer(given), span)
            at = code.temporary(op("select", op("lt", at, 0), op("add", at, size), at), span)
            inside = op("select", op("lt", at, least), least, op("select", op("lt", most, at), most, at))
            return code.temporary(inside, span).expr

        first, last = (least, most) if step > 0 else (most, least)
        over = Counted(end(low, first), end(high, last), step, lambda k: self._arrays.at(view, k.expr, span))
        return Symbol("slice", over)

    def enumerate(self, iterable: Value, start: Value | None = None) -> Value:
        over, first = self._from_zero(iterable), self._code.temporary(self.integer(start or literal(0)), self._span)
        return Symbol(
            "enumerate", Counted(terms.ZERO, over.stop, 1, lambda k: (self._at.op("add", k, first), over.at(k)))
        )

    def zip(self, first: Value, /, *others: Value, strict: Value | None = None) -> Value:
        parts = [self._from_zero(value) for value in (first, *others)]
        stop = parts[0].stop
        for part in parts[1:]:
            if strict and number(strict, self._span).constant != 0:
                self._code.check(terms.fold("eq", self._span, stop, part.stop), "the lengths differ", self._span)
            stop = terms.fold("min", self._span, stop, part.stop)
        return Symbol("zip", Counted(terms.ZERO, stop, 1, lambda k: tuple(part.at(k) for part in parts)))

    def reversed(self, sequence: Value, /) -> Value:
        over = self._from_zero(sequence)
        return Symbol(
            "reversed", Counted(terms.fold("sub", self._span, over.stop, terms.ONE), literal(-1).expr, -1, over.at)
        )

    # Reductions.

    def _elements(self, items: Value, turn: Turn) -> None:
        """Every number of an array, whatever its rank."""
        self.loop(items, "k", lambda item: self._elements(item, turn) if isinstance(item, View) else turn(item))

    def _reduced(self, op: str, walk: Callable[[Turn], None], start: Number, by_numpy: bool = False) -> Number:
        at = Numbers(self._code, self._span, by_numpy)
        names, span = self._names, self._span
        total = names.binding(op, start, span)

        def turn(item: Value) -> None:
            both = number(total.value, span), number(item, span)
            names.assign(op, total, at.binary(ast.Add(), *both) if op == "add" else at.extreme(op, *both), span)

        walk(turn)
        return number(total.value, span)

    def sum(self, iterable: Value, /, start: Value | None = None) -> Value:
        return self._reduced("add", partial(self.loop, iterable, "k"), number(start or literal(0), self._span))

    def _extreme(self, op: str, values: tuple[Value, ...]) -> Value:
        if len(values) == 1 and isinstance(values[0], tuple):
            values = values[0]
        elif len(values) == 1:
            return self._extreme_of(op, values[0], partial(self.loop, values[0], "k"))
        if not values:
            raise BadInput(f"{op} takes an array or several numbers", self._span)
        return self._at.extreme(op, *(number(value, self._span) for value in values))

    def _extreme_of(self, op: str, items: Value, walk: Callable[[Turn], None], by_numpy: bool = False) -> Number:
        code, names, span = self._code, self._names, self._span
        if isinstance(items, View):
            while isinstance(items, View):
                items = self._arrays.item(items, literal(0), span)
            return self._reduced(op, walk, number(items, span), by_numpy)
        best, found = names.binding(op, literal(0), span), names.binding("found", literal(False), span)

        def turn(value: Value) -> None:
            item = code.reusable(number(value, span), span)
            better = Numbers(code, span, by_numpy).extreme(op, number(best.value, span), item)
            names.assign(op, best, code.select(number(found.value, span), better, item, span), span)
            names.assign("found", found, literal(True), span)

        walk(turn)
        code.check(number(found.value, span).expr, f"{op} of nothing has no value", span)
        return number(best.value, span)

    def min(self, *values: Value) -> Value:
        return self._extreme("min", values)

    def max(self, *values: Value) -> Value:
        return self._extreme("max", values)

    def whole_sum(self, a: Value) -> Number:
        return self._summed(partial(self._elements, a))

    def _summed(self, walk: Callable[[Turn], None], widens: bool = True) -> Number:
        """NumPy adds floats pairwise, which is nearly exact. Its sum `widens` integers to 64 bits."""
        seen: list[Number] = []

        def plain(turn: Turn) -> None:
            def each(item: Value) -> None:
                seen.append(number(item, self._span))
                turn(typed(seen[-1], None))

            walk(each)

        total = self._reduced("add", plain, literal(0))
        common = dtypes.promoted(tuple(seen[:1]) or (literal(0.0),), by_numpy=True)
        if widens and not total.is_float:
            common = frozenset("uint64" if name.startswith("u") else "int64" for name in common)
        if common == {"bool"}:
            return typed(self._code.truth(total, self._span), "bool")
        return dtypes.narrowed(self._code, total, common, self._span)

    def whole_min(self, a: Value) -> Value:
        return self._extreme_of("min", a, partial(self._elements, a), by_numpy=True)

    def whole_max(self, a: Value) -> Value:
        return self._extreme_of("max", a, partial(self._elements, a), by_numpy=True)

    def mean(self, a: Value) -> Value:
        size = self.attribute(array(a, self._span), "size")
        return self._at.binary(ast.Div(), self.whole_sum(a), number(size, self._span))

    def dot(self, a: Value, b: Value) -> Value:
        if any(isinstance(side, View) and len(side.shape) > 1 for side in (a, b)):
            raise BadInput("dot takes two vectors here; write a matrix product as loops", self._span)
        pairs = self.counted(self.zip(a, b, strict=literal(True)))

        def product(k: Number) -> Value:
            pair = pairs.at(k)
            assert isinstance(pair, tuple)
            return self._at.binary(ast.Mult(), number(pair[0], self._span), number(pair[1], self._span))

        return self._summed(partial(self.loop, Symbol("zip", replace(pairs, at=product)), "k"), widens=False)

    def contains(self, items: Value, sought: Number) -> Number:
        code, span = self._code, self._span
        sought = code.temporary(sought, span)

        def matches(turn: Turn) -> None:
            self._elements(items, lambda item: turn(code.compare("==", number(item, span), sought, span)))

        return code.truth(self._reduced("max", matches, literal(0)), span)

    def divmod(self, left: Value, right: Value, /) -> Value:
        a, b = (self._code.reusable(number(value, self._span), self._span) for value in (left, right))
        return self._code.temporary(self._at.binary(ast.FloorDiv(), a, b), self._span), self._at.binary(ast.Mod(), a, b)

    # Arrays.

    def len(self, value: Value, /) -> Value:
        if isinstance(value, Symbol) and value.name in ("range", "slice"):
            return Number(terms.fold("max", self._span, self._from_zero(value).stop, terms.ZERO), "int")
        return (
            literal(len(value))
            if isinstance(value, tuple)
            else self._arrays.length(array(value, self._span), self._span)
        )

    def attribute(self, view: View, name: str) -> Value:
        rows, rest = self._arrays.length(view, self._span), view.shape[1:]
        match name:
            case "shape":
                return rows, *map(literal, rest)
            case "size":
                return self._at.op("mul", rows, math.prod(rest))
            case "ndim":
                return literal(len(view.shape))
            case "dtype":
                return Symbol("str", self._dtype(NOTHING, view))
        raise BadInput(f"an array's .{name} is out of reach; use .shape, .size and loops over the elements", self._span)

    def _dtype(self, given: Value, like: View | Number | None = None) -> str:
        if given == NOTHING:
            if isinstance(like, View) and like.storage.dtype:
                return like.storage.dtype
            if isinstance(like, Number) and like.dtype:
                return like.dtype
            element = like.storage.element if isinstance(like, View) else like.type if like else "float"
            return _DTYPES.get(element, "float64")
        name = "" if not isinstance(given, Symbol) else str(given.target) if given.name == "str" else given.name
        if dtype := _DTYPES.get(name) or _DTYPES.get(f"numpy.{name}"):
            return dtype
        raise BadInput("a dtype must be a boolean, integer or float type, such as np.int32", self._span)

    def full(self, shape: Value, fill_value: Value, dtype: Value = NOTHING) -> Value:
        sizes = tuple(
            self._arrays.size(self.integer(n), self._span) for n in (shape if isinstance(shape, tuple) else [shape])
        )
        if not sizes or min(sizes) < 0 or len(sizes) > 8:
            raise BadInput(f"an array needs 1 to 8 sizes, none negative, not {sizes}", self._span)
        item = number(fill_value, self._span)
        return self._arrays.filled(sizes, item, self._span, self._dtype(dtype, item))

    def zeros(self, shape: Value, dtype: Value = NOTHING) -> Value:
        return self.full(shape, literal(0.0), dtype)

    def ones(self, shape: Value, dtype: Value = NOTHING) -> Value:
        return self.full(shape, literal(1.0), dtype)

    def full_like(self, a: Value, fill_value: Value, dtype: Value = NOTHING) -> Value:
        view = array(a, self._span)
        return self.full(self.attribute(view, "shape"), fill_value, Symbol("str", self._dtype(dtype, view)))

    def zeros_like(self, a: Value, dtype: Value = NOTHING) -> Value:
        return self.full_like(a, literal(0), dtype)

    def ones_like(self, a: Value, dtype: Value = NOTHING) -> Value:
        return self.full_like(a, literal(1), dtype)

    def copy(self, a: Value) -> Value:
        return self._arrays.copy(array(a, self._span), self._span)

    def array(self, object: Value, dtype: Value = NOTHING) -> Value:
        source = self._arrays.listed(object, self._span) if isinstance(object, tuple) else array(object, self._span)
        if source.grows:
            if dtype != NOTHING:
                raise BadInput("a list that grows keeps its type; leave out the dtype", self._span)
            return self.copy(source)
        name = self._dtype(dtype, source)
        made = self._arrays.allocate(source.shape, element_type(np.dtype(name)), self._span, "array", name)
        self._arrays.overwrite(made, source, self._span)
        return made

    def asarray(self, a: Value) -> Value:
        return a if isinstance(a, View) and a.storage.dtype else self.array(a)

    def limits(self, dtype: Value, /) -> Value:
        """`np.iinfo` and `np.finfo`."""
        name = self._dtype(dtype)
        if name == "bool":
            raise BadInput("a truth value has no limits", self._span)
        if "float" not in name:
            return Symbol("limits", {"min": np.iinfo(name).min, "max": np.iinfo(name).max})
        return Symbol("limits", {key: float(getattr(np.finfo(name), key)) for key in ("min", "max", "eps", "tiny")})

    def append(self, items: Value, item: Value, /) -> Value:
        self._arrays.push(array(items, self._span), item, self._span)
        return NOTHING

    def pop(self, items: Value, /) -> Value:
        return self._arrays.pop(array(items, self._span), self._span)


@cache
def _signature(method: str) -> inspect.Signature:
    return inspect.signature(getattr(Call, method))


_FUNCTIONS = {name: name for name in ("range", "enumerate", "zip", "reversed", "sum", "min", "max", "divmod", "len")}
_FUNCTIONS |= {
    f"numpy.{name}": name for name in ("zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "copy", "array")
}
_FUNCTIONS |= {"numpy.empty": "zeros", "numpy.empty_like": "zeros_like", "numba.prange": "range"}
_FUNCTIONS |= {f".{name}": name for name in ("copy", "append", "pop")}
_FUNCTIONS |= {f"{owner}.{name}": f"whole_{name}" for owner in ("", "numpy") for name in ("sum", "min", "max")}
_FUNCTIONS |= {f"{owner}.{name}": name for owner in ("", "numpy") for name in ("mean", "dot")}
_FUNCTIONS |= {"numpy.asarray": "asarray", "numpy.iinfo": "limits", "numpy.finfo": "limits"}
