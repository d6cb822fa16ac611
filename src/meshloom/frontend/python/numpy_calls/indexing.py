"""Subscripts of whole arrays: slices, new axes, arrays of indexes and masks."""

from collections.abc import Sequence

from meshloom.frontend.core.ndarrays import shown
from meshloom.frontend.core.nests import nest
from meshloom.frontend.core.terms import ONE, WRAP, ZERO, fold
from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    ElementIndexes,
    NdArray,
    Number,
    Symbol,
    Value,
    describe,
    is_ndarray,
    literal,
)
from meshloom.frontend.python.numpy_calls.site import CallSite, function
from meshloom.ir.function import Apply, Assign, Const, Expr

ELLIPSIS = Symbol("...")
EVERYTHING = Symbol("slice", (NOTHING, NOTHING, NOTHING))


def is_slice(value: Value) -> bool:
    return isinstance(value, Symbol) and value.name == "slice" and isinstance(value.target, tuple)


def subscript(at: CallSite, array: NdArray, index: Value) -> Value:
    """A view, or a copy where there are arrays among the indexes."""
    part, gathers = _located(at, array, index)
    return at.value(at.formula(part.shape, part.dtype, lambda i: at.element(part, i), gathers) if gathers else part)


def assign(at: CallSite, array: NdArray, index: Value, value: Value) -> None:
    if (mask := whole_mask(at, array, index)) and isinstance(value, Number):
        assign_where(at, array, mask, at.of(value))
    else:
        at.assign(place(at, array, index), at.of(value))


def place(at: CallSite, array: NdArray, index: Value) -> NdArray:
    """The elements themselves, to be written."""
    array = at.in_memory(array)
    parts = index if isinstance(index, tuple) else (index,)
    return _located(at, array, tuple(at.apart(at.of(part), array) if is_ndarray(part) else part for part in parts))[0]


def whole_mask(at: CallSite, array: NdArray, index: Value) -> NdArray | None:
    """The index, if it is one truth value for each element."""
    if isinstance(index, ArrayView | NdArray) and (mask := at.of(index)).dtype == "bool" and mask.shape == array.shape:
        return mask
    return None


def assign_where(at: CallSite, target: NdArray, mask: NdArray, value: NdArray) -> None:
    target = at.in_memory(target)
    mask, value = at.broadcast(mask, target.shape), at.broadcast(value, target.shape)

    def compute(index: ElementIndexes) -> Number:
        return at.code.choose(
            at.code.truth(at.element(mask, index), at.span),
            lambda: at.converted(at.element(value, index), target.dtype),
            lambda: at.element(target, index),
            at.span,
        )

    at.assign(target, at.formula(target.shape, target.dtype, compute))


@function()
def nonzero(at: CallSite, a: Value) -> tuple[NdArray, ...]:
    mask, code, span = at.of(a), at.code, at.span
    if not mask.shape:
        raise at.error("a mask needs at least one axis")
    room = at.extents.most(at.extents.product(tuple(Const(at.extents.most(extent)) for extent in mask.shape)))
    found = [at.allocate((Const(room),), "int64") for _ in mask.shape]
    count = code.variable(literal(0), span, "count")

    def visit(index: ElementIndexes) -> None:
        def keep() -> None:
            for array, position in zip(found, index, strict=True):
                at.store(array, (count,), Number(position, "int"))
            code.emit(Assign(count, fold("add", span, count, ONE), span))

        code.branch(code.truth(at.element(mask, index), span), keep, lambda: None, span)

    nest(code, mask.shape, visit, span)
    length = at.extents.apply("min", at.extents.apply("max", at.extents.settled(count), 0), room)
    return tuple(at.narrowed(array, 0, ZERO, length) for array in found)


def window(at: CallSite, size: Expr, part: Value) -> tuple[Expr, Expr, int]:
    """The start, the extent and the step of a slice. Only the ends that could leave the array are clamped."""
    assert isinstance(part, Symbol) and isinstance(part.target, tuple)
    low, high, stride = part.target
    extents, step = at.extents, 1 if stride == NOTHING else at.constant(stride, "the step of a slice")
    if not step:
        raise at.error("the step of a slice must not be zero")
    last = extents.apply("sub", size, 1)

    def end(given: Value, default: Expr, op: str, limit: Expr) -> Expr:
        if given == NOTHING:
            return default
        return extents.apply(op, extents.settled(Apply(WRAP, (at.extent(given), size, ZERO), at.span)), limit)

    if step > 0:
        start = end(low, ZERO, "max", ZERO)
        distance = extents.apply("sub", end(high, size, "min", size), start)
    else:
        start = end(low, last, "min", last)
        distance = extents.apply("sub", start, end(high, Const(-1), "max", Const(-1)))
    extent = extents.apply("floordiv", extents.apply("add", distance, abs(step) - 1), abs(step))
    return start, extents.length(extent) if isinstance(extent, Const) else extent, step


def _position(at: CallSite, index: Expr, size: Expr, is_checked_later: bool) -> Expr:
    """An index as one that counts from 0. A load or a store checks it against the whole array, but not a slice."""
    position: Expr = Apply(WRAP, (index, size, ZERO), at.span)
    if not is_checked_later:
        position = at.code.temporary(Number(position, "int"), at.span).expr
        message = f"an index is out of range: the axis has {shown((size,))[1:-2]} elements"
        at.code.check(fold("le", at.span, ZERO, position), message, at.span)
        at.code.check(fold("lt", at.span, position, size), message, at.span)
    return position


def _spelled_out(at: CallSite, array: NdArray, index: Value) -> list[Value]:
    """One part for each axis, and None for each new one. A mask becomes the indexes of its true elements."""
    parts: list[Value] = []
    masks: list[tuple[Value, Expr]] = []
    for part in index if isinstance(index, tuple) else [index]:
        is_range = isinstance(part, Symbol) and part.name == "range"
        if is_range or isinstance(part, ArrayView | NdArray | tuple):
            part = at.of(part)
            if part.dtype == "bool":
                found = nonzero(at, part)
                masks += zip(found, part.shape, strict=True)
                parts += found
                continue
            if "int" not in part.dtype:
                raise at.error("an array of indexes must hold integers or truth values")
        elif isinstance(part, Number) and part.type != "int":
            raise at.error(f"an index must be an integer, but this one can be {describe(part)}")
        elif not (isinstance(part, Number) or is_slice(part) or part in (NOTHING, ELLIPSIS)):
            raise at.error(f"{describe(part)} cannot be an index")
        parts.append(part)
    given = [part for part in parts if part not in (NOTHING, ELLIPSIS)]
    if len(given) > len(array.shape) or parts.count(ELLIPSIS) > 1:
        raise at.too_many_indexes(len(given), len(array.shape))
    gap = parts.index(ELLIPSIS) if ELLIPSIS in parts else len(parts)
    parts[gap:gap] = [EVERYTHING] * (len(array.shape) - len(given))
    for part, size in zip((part for part in parts if part not in (NOTHING, ELLIPSIS)), array.shape, strict=True):
        for extent in (extent for found, extent in masks if found is part):
            at.same([size, extent], f"this mask does not have the shape of the array, {shown(array.shape)}")
    return parts


def _located(at: CallSite, array: NdArray, index: Value) -> tuple[NdArray, Sequence[NdArray]]:
    """The elements as a view, and, if it gathers them, all the arrays that it reads."""
    parts = _spelled_out(at, array, index)
    tables = [part for part in parts if isinstance(part, NdArray)]
    advanced = [k for k, part in enumerate(parts) if tables and isinstance(part, NdArray | Number)]
    together = at.common_shape(*(table.shape for table in tables))
    is_whole = isinstance(at.value(array), ArrayView) if array.shape else False
    shape: list[Expr] = []
    first: int | None = None  # where the axes of the index arrays go
    if advanced and advanced != list(range(advanced[0], advanced[-1] + 1)):
        first, shape = 0, [*together]
    steps: list[tuple[Expr | NdArray, int | None, int]] = []  # for each axis: its start, the view's axis, the step
    for k, part in enumerate(parts):
        if advanced and first is None and k == advanced[0]:
            first = len(shape)
            shape += together
        if part == NOTHING:
            shape.append(ONE)
        elif isinstance(part, NdArray):
            steps.append((at.broadcast(part, together), None, 0))
        elif isinstance(part, Number):
            steps.append((_fixed(at, part, array.shape[len(steps)], is_whole), None, 0))
        elif part != ELLIPSIS:
            start, extent, step = window(at, array.shape[len(steps)], part)
            steps.append((start, len(shape), step))
            shape.append(extent)

    def locate(index: ElementIndexes) -> ElementIndexes:
        found = []
        for (start, axis, step), size in zip(steps, array.shape, strict=True):
            if isinstance(start, NdArray):
                given = at.element(start, index[first:][: len(together)])
                found.append(_position(at, at.code.reusable(given, at.span).expr, size, is_whole))
            else:
                found.append(start if axis is None else at.code.offset(start, index[axis], step, at.span))
        return tuple(found)

    if not tables and tuple(shape) == array.shape and all(each == (ZERO, k, 1) for k, each in enumerate(steps)):
        return array, ()
    return at.view(array, tuple(shape), locate), [array, *tables] if tables else ()


def _fixed(at: CallSite, index: Number, size: Expr, is_whole: bool) -> Expr:
    """An integer index. It leaves a scalar argument free to change."""
    position = Number(_position(at, index.expr, size, is_whole), "int")
    if at.code.constant(index) is not None:
        return at.extents.settled(position.expr)
    return at.code.settled(position, at.span).expr
