"""Reductions and scans along axes. Each is one nest with a variable for the running value."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from meshloom.frontend.core import dtypes
from meshloom.frontend.core.arrays import element_type
from meshloom.frontend.core.nests import nest
from meshloom.frontend.core.terms import ZERO
from meshloom.frontend.core.values import NOTHING, ElementIndexes, NdArray, Number, Value, literal, number, typed
from meshloom.frontend.python.numpy_calls.shapes import permuted, reshape
from meshloom.frontend.python.numpy_calls.site import FIRST_AXIS, FUNCTIONS, NO, CallSite, function
from meshloom.ir.function import Assign, Const, Var

COMBINERS = {
    "add": "add",
    "multiply": "mul",
    "maximum": "max",
    "minimum": "min",
    "logical_or": "or",
    "logical_and": "and",
}


class Running:
    """A variable that combines numbers of one type. NumPy adds pairwise, so a sum is rounded only when it is read."""

    def __init__(self, at: CallSite, op: str, dtype: str, start: Number | None = None) -> None:
        self.at, self.dtype = at, dtype
        self.op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op) if dtype == "bool" else op
        if start is None:
            start = literal({"max": -math.inf, "min": math.inf, "mul": 1, "and": 1}.get(self.op, 0))
        start = at.code.as_float(start, at.span) if "float" in dtype else start
        self.variable = at.code.variable(start, at.span, {"add": "total", "mul": "product"}.get(op, op))
        self.number = Number(self.variable, element_type(np.dtype(dtype)))

    def take(self, term: Number) -> None:
        at = self.at
        if self.op in ("and", "or"):
            made = at.numbers.op(self.op, self.number, at.code.truth(term, at.span))
        elif self.op in ("max", "min"):
            made = at.numbers.extreme(self.op, self.number, typed(term, None))
        else:
            made = at.code.arithmetic(self.op, self.number, term, at.span)
        at.code.emit(Assign(self.variable, made.expr, at.span))

    def result(self) -> Number:
        if self.op in ("add", "mul"):
            return dtypes.narrowed(self.at.code, self.number, frozenset({self.dtype}), self.at.span)
        return typed(self.number, self.dtype)


def _result_type(at: CallSite, op: str, array: NdArray, dtype: Value) -> str:
    if op in ("or", "and"):
        return "bool"
    widens = op in ("add", "mul") and "float" not in array.dtype
    return at.dtype(dtype, ("uint64" if array.dtype.startswith("u") else "int64") if widens else array.dtype)


def _term(at: CallSite, array: NdArray, index: ElementIndexes, dtype: str) -> Number:
    element = at.element(array, index)
    return element if np.can_cast(array.dtype, dtype) else at.converted(element, dtype)


def _along(
    at: CallSite, array: NdArray, axes: Sequence[int], keepdims: Value, dtype: str, work: Callable[[NdArray], Number]
) -> NdArray:
    """`work` gets the part of the array that each element of the result stands for."""
    kept = [axis for axis in range(len(array.shape)) if axis not in axes]
    ordered = permuted(at, array, [*kept, *sorted(axes)])

    def compute(outer: ElementIndexes) -> Number:
        return work(at.view(ordered, ordered.shape[len(kept) :], lambda inner: (*outer, *inner)))

    if not at.flag(keepdims):
        return at.computed(ordered.shape[: len(kept)], dtype, compute)
    shape = tuple(extent if axis in kept else Const(1) for axis, extent in enumerate(array.shape))
    if not kept:
        return at.copy(at.broadcast(at.computed((), dtype, compute), shape))
    return at.computed(shape, dtype, lambda index: compute(tuple(index[axis] for axis in kept)))


def _require_some(at: CallSite, array: NdArray, axes: Sequence[int], name: str) -> None:
    for axis in axes:
        at.extents.require("lt", ZERO, array.shape[axis], f"{name} of nothing has no value")


def reduce(
    op: str,
    at: CallSite,
    a: Value,
    axis: Value = NOTHING,
    dtype: Value = NOTHING,
    *,
    keepdims: Value = NO,
    initial: Value = NOTHING,
) -> Value:
    array = at.of(a)
    axes, wanted = at.axes(axis, len(array.shape)), _result_type(at, op, array, dtype)
    start = None if initial == NOTHING else at.code.settled(at.converted(number(initial, at.span), wanted), at.span)
    starts_with_first = op in ("max", "min") and start is None and "float" not in wanted
    if op in ("max", "min") and start is None:
        _require_some(at, array, axes, op)
    array = at.in_memory(array) if starts_with_first else array

    def work(part: NdArray) -> Number:
        running = Running(at, op, wanted, at.element(part, (ZERO,) * len(axes)) if starts_with_first else start)
        nest(at.code, part.shape, lambda index: running.take(_term(at, part, index, wanted)), at.span)
        return running.result()

    return _along(at, array, axes, keepdims, wanted, work)


def scan(op: str, at: CallSite, a: Value, axis: Value = NOTHING, dtype: Value = NOTHING) -> Value:
    array = at.of(reshape(at, a, literal(-1)) if axis == NOTHING else a)
    along = at.axis(FIRST_AXIS if axis == NOTHING else axis, len(array.shape))
    wanted = _result_type(at, op, array, dtype)
    starts_with_first = op in ("max", "min") and "float" not in wanted
    array = at.in_memory(array) if starts_with_first else array
    made = at.allocate(array.shape, wanted)

    def line(outer: ElementIndexes) -> None:
        def whole(inner: ElementIndexes) -> ElementIndexes:
            return *outer[:along], *inner, *outer[along:]

        def step(inner: ElementIndexes) -> None:
            running.take(_term(at, array, whole(inner), wanted))
            at.store(made, whole(inner), running.result())

        running = Running(at, op, wanted, at.element(array, whole((ZERO,))) if starts_with_first else None)
        nest(at.code, array.shape[along : along + 1], step, at.span)

    nest(at.code, (*array.shape[:along], *array.shape[along + 1 :]), line, at.span)
    return made


def position_of(symbol: str, at: CallSite, a: Value, axis: Value = NOTHING, *, keepdims: Value = NO) -> Value:
    """The first extreme, or the first NaN. The two are found apart, since lanes can share either search alone."""
    array, code, span, op = at.of(a), at.code, at.span, at.numbers.op
    axes = at.axes(NOTHING, len(array.shape)) if axis == NOTHING else [at.axis(axis, len(array.shape))]
    _require_some(at, array, axes, "the position of the extreme")
    is_float = "float" in array.dtype
    array = array if is_float else at.in_memory(array)

    def work(part: NdArray) -> Number:
        worst = literal(-math.inf if symbol == ">" else math.inf)
        start = worst if is_float else at.element(part, (ZERO,) * len(axes))
        best = Number(code.variable(start, span, "best"), start.type)
        found = Number(code.variable(literal(0), span, "found"), "int")
        count = functools.reduce(partial(op, "mul"), (Number(extent, "int") for extent in part.shape), literal(1))
        first_nan = Running(at, "min", "int64", count) if is_float else None

        def visit(index: ElementIndexes) -> None:
            item, flat = typed(code.reusable(at.element(part, index), span), None), literal(0)
            for position, extent in zip(index, part.shape, strict=True):
                flat = op("add", op("mul", flat, Number(extent, "int")), Number(position, "int"))
            if first_nan:
                first_nan.take(op("select", op("fne", item, item), flat, count))
            wins = code.temporary(code.compare(symbol, item, best, span), span)
            for variable, new in ((found, flat), (best, item)):
                assert isinstance(variable.expr, Var)
                code.emit(
                    Assign(variable.expr, op("fselect" if new.is_float else "select", wins, new, variable).expr, span)
                )

        nest(code, part.shape, visit, span)
        if first_nan:
            return typed(op("select", op("lt", first_nan.number, count), first_nan.number, found), "int64")
        return typed(found, "int64")

    return _along(at, array, axes, keepdims, "int64", work)


@function()
def count_nonzero(at: CallSite, a: Value, axis: Value = NOTHING, *, keepdims: Value = NO) -> Value:
    return reduce("add", at, at.copy(at.of(a), "bool"), axis, keepdims=keepdims)


_REDUCTIONS = {
    "sum": "add",
    "prod": "mul",
    "max": "max",
    "amax": "max",
    "min": "min",
    "amin": "min",
    "any": "or",
    "all": "and",
}
FUNCTIONS.update({f"numpy.{name}": partial(reduce, op) for name, op in _REDUCTIONS.items()})
FUNCTIONS.update({f"numpy.{name}": partial(scan, op) for name, op in (("cumsum", "add"), ("cumprod", "mul"))})
FUNCTIONS.update({f"numpy.arg{name}": partial(position_of, symbol) for name, symbol in (("max", ">"), ("min", "<"))})
