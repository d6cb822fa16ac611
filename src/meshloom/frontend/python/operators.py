"""Python's operators and subscripts on any value: numbers, arrays, lists and tuples."""

import ast
from collections.abc import Callable
from functools import partial

from meshloom.frontend.core.terms import ZERO
from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    Complex,
    Dictionary,
    NdArray,
    NeedsConstant,
    Number,
    Symbol,
    Value,
    is_ndarray,
    literal,
    not_an_array,
    number,
)
from meshloom.frontend.python import complex_numbers, dictionaries
from meshloom.frontend.python.numbers import Numbers
from meshloom.frontend.python.numpy_calls import indexing, products
from meshloom.frontend.python.numpy_calls.site import MAX_ITEMS, CallSite, dtype_named
from meshloom.ir.function import Const

SYMBOLS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}


def _is_elementwise(*values: Value) -> bool:
    """An operator on a list or a tuple is NumPy's only if the other side is."""
    return any(is_ndarray(value) or (isinstance(value, Number) and value.dtype) for value in values)


def binary(at: CallSite, op: ast.operator, left: Value, right: Value) -> Value:
    if isinstance(left, Complex) or isinstance(right, Complex):
        return complex_numbers.binary(at, partial(binary, at), op, left, right)
    if isinstance(op, ast.MatMult):
        return at.plain(products.matmul(at, left, right))
    if isinstance(op, ast.Add) and isinstance(left, tuple) and isinstance(right, tuple):
        return left + right
    if (
        isinstance(op, ast.Add)
        and isinstance(left, ArrayView)
        and isinstance(right, ArrayView)
        and not _is_elementwise(left, right)
    ):
        with at.code.instance(at.code.numbered_key(at.span, "list")):
            return _joined(at, left, right)
    for items, times in ((left, right), (right, left)):
        if isinstance(op, ast.Mult) and isinstance(items, tuple) and isinstance(times, Number):
            return items * len(at.few(range(at.constant(times, "a count of repeats"))))
    return _applied(at, partial(Numbers(at.code, at.span).binary, op), left, right)


def _applied(at: CallSite, work: Callable[[Number, Number], Number], left: Value, right: Value) -> Value:
    """To two numbers, or element by element."""
    return at.map(work, left, right) if _is_elementwise(left, right) else work(*_numbers(at, left, right))


def _joined(at: CallSite, left: ArrayView, right: ArrayView) -> ArrayView:
    if left.grows or right.grows or not left.shape[0]:
        return at.arrays.joined([left, right], at.span)
    made = at.arrays.allocate(
        (left.shape[0] + right.shape[0], *left.shape[1:]), left.storage.element, at.span, "joined"
    )

    def copy(part: ArrayView, start: int, k: Number) -> None:
        at.arrays.put(
            made, at.code.offset(Const(start), k.expr, 1, at.span), at.arrays.at(part, k.expr, at.span), at.span
        )

    for part, start in ((left, 0), (right, left.shape[0])):
        at.code.count("k", ZERO, Const(part.shape[0]), 1, partial(copy, part, start), at.span)
    return made


def _numbers(at: CallSite, *values: Value) -> list[Number]:
    if any(isinstance(value, ArrayView) for value in values):
        raise at.error("this operator does not work on a list in a kernel; make it an array with np.array")
    return [number(value, at.span) for value in values]


def unary(at: CallSite, op: ast.unaryop, operand: Value) -> Value:
    if isinstance(operand, Complex):
        return Complex(unary(at, op, operand.real), unary(at, op, operand.imag))
    work = partial(Numbers(at.code, at.span).unary, op)
    return at.map(work, operand) if is_ndarray(operand) else work(*_numbers(at, operand))


def compare(at: CallSite, symbol: str, left: Value, right: Value) -> Value:
    are_numbers = isinstance(left, Number) and isinstance(right, Number)
    if symbol in ("==", "!=") and not (are_numbers or is_ndarray(left) or is_ndarray(right)):
        test = equal(at, left, right)
        return test if symbol == "==" else at.code.negation(test, at.span)
    return _applied(at, partial(at.code.compare, symbol, span=at.span), left, right)


def equal(at: CallSite, left: Value, right: Value) -> Number:
    if isinstance(left, tuple) and isinstance(right, tuple):
        test = literal(len(left) == len(right))
        for a, b in zip(left, right, strict=False):
            test = at.code.both(test, partial(equal, at, a, b), at.span)
        return test
    if isinstance(left, Symbol) or isinstance(right, Symbol):
        is_typed = any(isinstance(side, Symbol) and side.name == "dtype" for side in (left, right))
        return literal(dtype_named(left) == dtype_named(right) if is_typed else left == right)
    a, b = _numbers(at, left, right)
    return at.code.compare("==", a, b, at.span)


def _plain_indexes(base: Value, index: Value) -> list[Number]:
    """The indexes, if they are all numbers and `base` is an array by itself or a row of one."""
    parts = index if isinstance(index, tuple) else (index,)
    numbers = [part for part in parts if isinstance(part, Number)]
    return numbers if isinstance(base, ArrayView) and len(numbers) == len(parts) else []


def is_element(base: ArrayView, index: Value) -> bool:
    return len(_plain_indexes(base, index)) >= len(base.shape)


def _innermost(at: CallSite, base: Value, indexes: list[Number]) -> ArrayView:
    assert isinstance(base, ArrayView)
    if len(indexes) > len(base.shape):
        raise at.too_many_indexes(len(indexes), len(base.shape))
    for index in indexes[:-1]:
        base = at.arrays.item(base, index, at.span)
        assert isinstance(base, ArrayView)
    return base


def _indexed(at: CallSite, base: Value) -> NdArray:
    if isinstance(base, ArrayView) and not is_ndarray(base):
        raise at.error("this subscript of a list is out of reach in a kernel; make it an array with np.array")
    if not is_ndarray(base) and not (isinstance(base, Number) and base.dtype):
        raise not_an_array(base, at.span)
    return at.of(base)


def item(at: CallSite, base: Value, index: Value) -> Value:
    if isinstance(base, Complex):
        return Complex(item(at, base.real, index), item(at, base.imag, index))
    if isinstance(base, Dictionary):
        return dictionaries.item(at, base, index)
    if isinstance(base, tuple):
        return _tuple_item(at, base, index)
    if indexes := _plain_indexes(base, index):
        return at.arrays.item(_innermost(at, base, indexes), indexes[-1], at.span)
    if isinstance(base, ArrayView) and not is_ndarray(base) and indexing.is_slice(index) and len(base.shape) == 1:
        return _list_slice(at, base, index)
    return indexing.subscript(at, _indexed(at, base), index)


def _list_slice(at: CallSite, items: ArrayView, index: Value) -> ArrayView:
    start, extent, step = indexing.window(at, at.of(items).shape[0], index)
    with at.code.instance(at.code.numbered_key(at.span, "list")):
        made = at.arrays.listed([], at.span, items.storage.element)

    def take(k: Number) -> None:
        at.arrays.push(made, at.arrays.at(items, at.code.offset(start, k.expr, step, at.span), at.span), at.span)

    at.code.count("k", ZERO, extent, 1, take, at.span)
    return made


def store(at: CallSite, base: Value, index: Value, value: Value) -> None:
    indexes = _plain_indexes(base, index)
    if isinstance(base, Complex):
        index = at.code.pinned(index, at.span)
        complex_numbers.store(at, base, value, lambda array, part: store(at, array, index, part))
    elif (
        isinstance(base, ArrayView)
        and indexes
        and (not is_ndarray(base) or (is_element(base, index) and isinstance(value, Number)))
    ):
        view = _innermost(at, base, indexes)
        at.keep(view, value, partial(at.arrays.store, view, indexes[-1], span=at.span))
    elif isinstance(base, tuple):
        raise at.error("the items of a tuple, or of a list of arrays, cannot be replaced; write into one with [:]")
    else:
        indexing.assign(at, _indexed(at, base), index, value)


def _tuple_item(at: CallSite, items: tuple[Value, ...], index: Value) -> Value:
    if indexing.is_slice(index):
        assert isinstance(index, Symbol) and isinstance(index.target, tuple)
        return items[slice(*(None if end == NOTHING else at.constant(end) for end in index.target))]
    given = at.integer(index)
    numbers = all(isinstance(each, Number) for each in items)
    position = at.code.constant(given) if numbers else at.code.known(given)
    if position is None and numbers:
        return at.arrays.item(at.arrays.listed(items, at.span), given, at.span)
    if position is None and items and all(isinstance(row, tuple) and len(row) <= MAX_ITEMS for row in items):
        columns = zip(*(row for row in items if isinstance(row, tuple)), strict=False)
        if len({len(row) for row in items if isinstance(row, tuple)}) == 1:
            return tuple(_tuple_item(at, column, given) for column in columns)
    if position is None:
        raise NeedsConstant("the choice among these must be known before the run; stack them into one array", at.span)
    if not -len(items) <= position < len(items):
        raise at.error(f"index {position} is out of range: the tuple has {len(items)} items")
    return items[int(position)]
