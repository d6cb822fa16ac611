"""Functions that make or convert arrays, and that describe their types."""

import ast
import math
from collections.abc import Callable

import numpy as np

from meshloom.frontend.core.ndarrays import dtype_of
from meshloom.frontend.core.terms import ZERO
from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    Complex,
    ElementIndexes,
    NdArray,
    Number,
    Symbol,
    Value,
    is_ndarray,
    literal,
    number,
    typed,
)
from meshloom.frontend.python.numbers import Numbers
from meshloom.frontend.python.numpy_calls.site import (
    NO,
    ROW_MAJOR,
    YES,
    CallSite,
    dtype_named,
    function,
)
from meshloom.ir.function import Const

_FIFTY = literal(50)


def _filled(at: CallSite, shape: ElementIndexes, value: Value, dtype: str) -> Value:
    if isinstance(value, Number) and shape and all(isinstance(extent, Const) for extent in shape):
        return at.arrays.filled(at.extents.constants(shape), value, at.span, dtype)
    made = at.allocate(shape, dtype)
    at.assign(made, at.of(value))
    return made


@function()
def full(at: CallSite, shape: Value, fill_value: Value, dtype: Value = NOTHING, order: Value = ROW_MAJOR) -> Value:
    return _filled(at, at.shape(shape), fill_value, at.dtype(dtype, at.of(fill_value).dtype))


@function("zeros", "empty", "ndarray")
def zeros(at: CallSite, shape: Value, dtype: Value = NOTHING, order: Value = ROW_MAJOR) -> Value:
    return full(at, shape, literal(0.0), dtype)


@function()
def ones(at: CallSite, shape: Value, dtype: Value = NOTHING, order: Value = ROW_MAJOR) -> Value:
    return full(at, shape, literal(1.0), dtype)


@function()
def full_like(at: CallSite, a: Value, fill_value: Value, dtype: Value = NOTHING, *, shape: Value = NOTHING) -> Value:
    like = at.of(a)
    return _filled(at, like.shape if shape == NOTHING else at.shape(shape), fill_value, at.dtype(dtype, like.dtype))


@function("zeros_like", "empty_like")
def zeros_like(at: CallSite, a: Value, dtype: Value = NOTHING, *, shape: Value = NOTHING) -> Value:
    return full_like(at, a, literal(0), dtype, shape=shape)


@function()
def ones_like(at: CallSite, a: Value, dtype: Value = NOTHING, *, shape: Value = NOTHING) -> Value:
    return full_like(at, a, literal(1), dtype, shape=shape)


@function("array", ".astype")
def array(at: CallSite, object: Value, dtype: Value = NOTHING, *, copy: Value = YES, order: Value = ROW_MAJOR) -> Value:
    source = at.of(object)
    wanted = at.dtype(dtype, source.dtype)
    if wanted == source.dtype and (isinstance(object, tuple) or (is_ndarray(object) and not at.flag(copy))):
        return source
    return at.copy(source, wanted)


@function("asarray", "asanyarray")
def asarray(at: CallSite, a: Value, dtype: Value = NOTHING, order: Value = ROW_MAJOR) -> Value:
    return array(at, a, dtype, copy=NO)


@function()
def ascontiguousarray(at: CallSite, a: Value, dtype: Value = NOTHING) -> Value:
    return array(at, a, dtype, copy=NO if isinstance(a, ArrayView) else YES)


@function()
def copy(at: CallSite, a: Value, order: Value = ROW_MAJOR) -> Value:
    return at.copy(at.of(a))


@function(".copy")
def copied(at: CallSite, a: Value, order: Value = ROW_MAJOR) -> Value:
    return at.arrays.copy(a, at.span) if isinstance(a, ArrayView) and not is_ndarray(a) else copy(at, a)


@function("copyto", ".fill")
def copyto(at: CallSite, dst: Value, src: Value) -> Value:
    at.assign(at.of(dst), at.of(src))
    return NOTHING


@function(".item")
def item(at: CallSite, a: Value) -> Value:
    array = at.of(a)
    at.same([at.extents.product(array.shape), Const(1)], "only an array of one element is a number")
    return typed(at.element(array, (ZERO,) * len(array.shape)), None)


def counting(
    at: CallSite, shape: ElementIndexes, axis: int, compute: Callable[[Number], Number], dtype: str
) -> NdArray:
    """An array whose elements follow from their position along one axis."""
    return at.formula(
        shape, dtype, lambda index: at.converted(compute(Number(index[axis], "int")), dtype), is_cheap=True
    )


@function()
def arange(
    at: CallSite, start: Value = NOTHING, stop: Value = NOTHING, step: Value = NOTHING, dtype: Value = NOTHING
) -> Value:
    ends = (literal(0), start) if stop == NOTHING else (literal(0) if start == NOTHING else start, stop)
    if isinstance(step, Complex):  # as in np.mgrid[0:1:5j]
        return linspace(at, *ends, literal(abs(at.constant(at.numbers.whole(number(step.imag, at.span))))))
    given = (*ends, literal(1) if step == NOTHING else step)
    first, last, stride = (at.code.settled(typed(number(each, at.span), None), at.span) for each in given)
    op, floats = at.numbers.op, first.is_float or last.is_float or stride.is_float
    if floats:
        count = op("ftoi", at.numbers.ceiling(op("fdiv", op("fsub", last, first), stride)))
    else:
        stride = Number(at.extent(stride), "int")
        count = op("sub", 0, op("floordiv", op("sub", first, last), stride))
    extent = at.extents.settled(
        count.expr if abs(stride.constant or 0) != 1 or floats else op("mul", op("sub", last, first), stride).expr
    )

    def compute(k: Number) -> Number:
        return at.code.arithmetic("add", first, at.code.arithmetic("mul", k, stride, at.span), at.span)

    shape = (at.extents.length(extent) if isinstance(extent, Const) else extent,)
    return counting(at, shape, 0, compute, at.dtype(dtype, "float64" if floats else "int64"))


@function()
def linspace(
    at: CallSite,
    start: Value,
    stop: Value,
    num: Value = _FIFTY,
    endpoint: Value = YES,
    retstep: Value = NO,
    dtype: Value = NOTHING,
) -> Value:
    code, op, count = at.code, at.numbers.op, at.constant(num, "the number of points")
    first, last = (code.settled(code.as_float(number(each, at.span), at.span), at.span) for each in (start, stop))
    intervals = count - at.flag(endpoint)
    step = code.settled(op("fdiv", op("fsub", last, first), max(intervals, 1)), at.span)
    wanted = at.dtype(dtype, dtype_of(Numbers(code, at.span).binary(ast.Add(), first, last)))

    def compute(k: Number) -> Number:
        point = op("fadd", op("fmul", k, step), first)
        point = op("fselect", op("eq", k, intervals), last, point) if 0 < intervals < count else point
        return point if "float" in wanted else at.numbers.floor(point)

    points = counting(at, at.shape(literal(count)), 0, compute, wanted)
    return (points, typed(step if intervals > 0 else literal(math.nan), "float64")) if at.flag(retstep) else points


@function()
def indices(at: CallSite, dimensions: Value, dtype: Value = NOTHING, sparse: Value = NO) -> Value:
    grids = index_grids(at, at.shape(dimensions), at.dtype(dtype, "int64"), at.flag(sparse))
    return grids if at.flag(sparse) else at.of(grids)


def index_grids(at: CallSite, shape: ElementIndexes, dtype: str, is_sparse: bool) -> tuple[NdArray, ...]:
    def grid(axis: int) -> NdArray:
        own = tuple(Const(1) if is_sparse and k != axis else extent for k, extent in enumerate(shape))
        return counting(at, own, axis, lambda k: k, dtype)

    return tuple(map(grid, range(len(shape))))


@function()
def dtype(at: CallSite, dtype: Value) -> Value:
    return Symbol("dtype", at.dtype(dtype, "float64"))


@function("result_type", "promote_types")
def result_type(at: CallSite, first: Value, *others: Value) -> Value:
    def operand(value: Value) -> np.dtype[np.generic] | float:
        if isinstance(value, Number) and not value.dtype:
            return 0.0 if value.is_float else 0
        return np.dtype(dtype_named(value) or at.of(value).dtype)

    return Symbol("dtype", np.result_type(*map(operand, (first, *others))).name)


@function()
def issubdtype(at: CallSite, arg1: Value, arg2: Value) -> Value:
    kinds = {"floating": "f", "inexact": "f", "integer": "iu", "signedinteger": "i", "unsignedinteger": "u"}
    name, kind = at.dtype(arg1, "float64"), kinds.get(getattr(arg2, "name", "").removeprefix("numpy."))
    return literal(np.dtype(name).kind in kind if kind else name == at.dtype(arg2, "float64"))


@function("iinfo", "finfo")
def limits(at: CallSite, dtype: Value, /) -> Value:
    name = at.dtype(dtype, "float64")
    if name == "bool":
        raise at.error("a truth value has no limits")
    if "float" not in name:
        return Symbol("limits", {"min": np.iinfo(name).min, "max": np.iinfo(name).max})
    return Symbol("limits", {key: float(getattr(np.finfo(name), key)) for key in ("min", "max", "eps", "tiny")})
