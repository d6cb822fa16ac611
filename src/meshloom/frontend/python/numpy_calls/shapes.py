"""Functions that measure an array, view it in another shape, or join several."""

from itertools import pairwise
from math import prod

import numpy as np

from meshloom.frontend.core.ndarrays import shown
from meshloom.frontend.core.terms import ONE, ZERO, fold
from meshloom.frontend.core.values import (
    NOTHING,
    ElementIndexes,
    NdArray,
    Number,
    Storage,
    Symbol,
    Value,
    literal,
    typed,
)
from meshloom.frontend.python.numpy_calls.site import FIRST_AXIS, NO, ROW_MAJOR, CallSite, function
from meshloom.ir.function import Const, Expr
from meshloom.ir.layout import row_major

_MAIN_DIAGONAL, _SECOND, _LAST = literal(0), literal(1), literal(-1)


@function()
def shape(at: CallSite, a: Value) -> Value:
    return tuple(Number(at.extents.length(extent), "int") for extent in at.of(a).shape)


@function()
def size(at: CallSite, a: Value, axis: Value = NOTHING) -> Value:
    extents = at.of(a).shape
    return Number(at.extents.product(tuple(extents[each] for each in at.axes(axis, len(extents)))), "int")


@function()
def ndim(at: CallSite, a: Value) -> Value:
    return literal(len(at.of(a).shape))


def attribute(at: CallSite, owner: Value, name: str) -> Value:
    match name:
        case "shape" | "size" | "ndim" | "T":
            return at.plain({"shape": shape, "size": size, "ndim": ndim}.get(name, transpose)(at, owner))
        case "mT":
            return at.plain(swapaxes(at, owner, _LAST, literal(-2)))
        case "dtype":
            return Symbol("dtype", at.of(owner).dtype)
        case "strides":
            width = np.dtype(at.of(owner).dtype).itemsize
            return tuple(literal(width * stride) for stride in _dense_strides(at, owner))
        case "itemsize":
            return literal(np.dtype(at.of(owner).dtype).itemsize)
        case "real":
            return owner
        case "imag":
            return at.map(lambda element: typed(literal(0.0 if element.is_float else 0), element.dtype), owner)
        case "flat":
            return at.plain(reshape(at, owner, _LAST))
    raise at.error(f"an array's .{name} is out of reach in a kernel")


def permuted(at: CallSite, array: NdArray, order: list[int]) -> NdArray:
    if order == sorted(order):
        return array
    extents = tuple(array.shape[axis] for axis in order)
    return at.view(array, extents, lambda index: tuple(index[order.index(axis)] for axis in range(len(order))))


@function("transpose", "permute_dims")
def transpose(at: CallSite, a: Value, *order: Value, axes: Value = NOTHING) -> Value:
    array, given = at.of(a), axes if not order else order[0] if len(order) == 1 else order
    chosen = at.axes(given, len(array.shape))
    if len(chosen) != len(array.shape):
        raise at.error(f"a transpose names each of the array's {len(array.shape)} axes")
    return permuted(at, array, chosen[::-1] if given == NOTHING else chosen)


@function()
def swapaxes(at: CallSite, a: Value, axis1: Value, axis2: Value) -> Value:
    array = at.of(a)
    order, (one, other) = list(range(len(array.shape))), (at.axis(each, len(array.shape)) for each in (axis1, axis2))
    order[one], order[other] = other, one
    return permuted(at, array, order)


@function()
def moveaxis(at: CallSite, a: Value, source: Value, destination: Value) -> Value:
    array = at.of(a)
    moved, places = at.axes(source, len(array.shape)), at.axes(destination, len(array.shape))
    if len(moved) != len(places):
        raise at.error("moveaxis takes as many destinations as sources")
    order = [axis for axis in range(len(array.shape)) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return permuted(at, array, order)


@function()
def expand_dims(at: CallSite, a: Value, axis: Value) -> Value:
    array = at.of(a)
    return at.with_axes(array, at.axes(axis, len(array.shape) + len(at.items(axis))))


@function()
def squeeze(at: CallSite, a: Value, axis: Value = NOTHING) -> Value:
    array = at.of(a)
    named = at.axes(axis, len(array.shape))
    if axis != NOTHING and any(array.shape[each] != ONE for each in named):
        raise at.error("only an axis of one element can be squeezed out")
    return reshaped(at, array, tuple(extent for k, extent in enumerate(array.shape) if extent != ONE or k not in named))


@function()
def flip(at: CallSite, m: Value, axis: Value = NOTHING) -> Value:
    array = at.of(m)
    for each in at.axes(axis, len(array.shape)):
        array = at.narrowed(array, each, at.extents.apply("sub", array.shape[each], 1), array.shape[each], -1)
    return array


@function()
def broadcast_to(at: CallSite, array: Value, shape: Value) -> Value:
    return at.broadcast(at.of(array), at.shape(shape))


@function()
def diagonal(
    at: CallSite, a: Value, offset: Value = _MAIN_DIAGONAL, axis1: Value = FIRST_AXIS, axis2: Value = _SECOND
) -> Value:
    array, extents = at.of(moveaxis(at, a, (axis1, axis2), (literal(-2), _LAST))), at.extents
    row, column = (extents.apply("max", extents.apply("mul", at.extent(offset), sign), 0) for sign in (-1, 1))
    length = extents.apply(
        "min", extents.apply("sub", array.shape[-2], row), extents.apply("sub", array.shape[-1], column)
    )

    def locate(index: ElementIndexes) -> ElementIndexes:
        return *index[:-1], at.code.offset(row, index[-1], 1, at.span), at.code.offset(column, index[-1], 1, at.span)

    return at.view(array, (*array.shape[:-2], extents.length(length)), locate)


@function("lib.stride_tricks.sliding_window_view")
def sliding_window_view(at: CallSite, x: Value, window_shape: Value, axis: Value = NOTHING) -> Value:
    array, windows = at.of(x), at.shape(window_shape)
    axes, extents = at.axes(axis, len(array.shape)), list(array.shape)
    if len(axes) != len(windows):
        raise at.error("a window needs one size for each axis that it slides along")
    for each, window in zip(axes, windows, strict=True):
        at.extents.require("le", window, extents[each], "the window is larger than the array")
        extents[each] = at.extents.length(at.extents.apply("add", at.extents.apply("sub", extents[each], window), 1))

    def locate(index: ElementIndexes) -> ElementIndexes:
        inside = dict(zip(axes, index[len(extents) :], strict=True))
        return tuple(at.code.offset(index[k], inside.get(k, ZERO), 1, at.span) for k in range(len(extents)))

    return at.view(array, (*extents, *windows), locate)


def _dense_strides(at: CallSite, value: Value) -> list[int]:
    """In elements."""
    sizes = at.extents.constants(at.shape_of(value))
    strides = list(row_major(sizes))
    if _strides(at, at.in_memory(at.of(value))) != strides:
        raise at.error("strides are read only for an array whose elements lie in row-major order with no gaps")
    return strides


@function("lib.stride_tricks.as_strided")
def as_strided(at: CallSite, x: Value, shape: Value, strides: Value, *, writeable: Value = NO) -> Value:
    """Each of the view's axes moves along the source's axis of the largest stride that divides its own."""
    array, own, extents = at.of(x), _dense_strides(at, x), at.shape(shape)
    steps = [divmod(at.constant(each, "a stride"), np.dtype(array.dtype).itemsize) for each in at.items(strides)]
    if len(steps) != len(extents) or any(step < 0 or rest for step, rest in steps):
        raise at.error("as_strided takes a stride of whole elements for each axis, and none negative")
    axes = [next(k for k, stride in enumerate(own) if not step % stride) for step, _ in steps]

    def moved(index: ElementIndexes, axis: int | None) -> Expr:
        total: Expr = ZERO
        for position, along, (step, _) in zip(index, axes, steps, strict=True):
            if step and axis in (None, along):
                total = at.code.offset(total, position, step if axis is None else step // own[axis], at.span)
        return total

    last = tuple(at.extents.apply("sub", extent, 1) for extent in extents)
    if all(at.extents.at_most(moved(last, axis), size, 1) for axis, size in enumerate(array.shape)):
        return at.view(array, extents, lambda index: tuple(moved(index, axis) for axis in range(len(own))))
    return at.view(at.of(reshape(at, array, _LAST)), extents, lambda index: (moved(index, None),))


@function()
def reshape(at: CallSite, a: Value, *sizes: Value, shape: Value = (), order: Value = ROW_MAJOR) -> Value:
    array = at.of(a)
    wanted = [*map(at.extent, at.items(shape if not sizes else sizes[0] if len(sizes) == 1 else sizes))]
    wanted = [Const(-1) if isinstance(extent, Const) and extent.value < 0 else extent for extent in wanted]
    if wanted.count(Const(-1)) == 1:
        rest = tuple(extent for extent in wanted if extent != Const(-1))
        whole, part = at.extents.product(array.shape), at.extents.product(rest)
        wanted[wanted.index(Const(-1))] = ZERO if part == ZERO else at.extents.apply("floordiv", whole, part)
    if at.word(order, "C", "F") == "F":
        return transpose(at, reshaped(at, at.of(transpose(at, array)), tuple(wanted[::-1])))
    return reshaped(at, array, tuple(wanted))


@function()
def ravel(at: CallSite, a: Value, order: Value = ROW_MAJOR) -> Value:
    flat = at.of(reshape(at, a, _LAST, order=order))
    return flat if _strides(at, flat) in (None, [1]) else at.copy(flat)


@function(".flatten")
def flatten(at: CallSite, a: Value, order: Value = ROW_MAJOR) -> Value:
    return at.copy(at.of(reshape(at, a, _LAST, order=order)))


def reshaped(at: CallSite, array: NdArray, wanted: ElementIndexes) -> NdArray:
    """A view where NumPy gives one, and otherwise a copy."""
    if wanted == array.shape:
        return array
    message = f"an array of the shape {shown(array.shape)} cannot take the shape {shown(wanted)}"
    if any(isinstance(extent, Const) and extent.value < 0 for extent in wanted):
        raise at.error(message)
    at.same([at.extents.product(array.shape), at.extents.product(wanted)], message)
    groups = _groups(at, array.shape, wanted)

    def locate(index: ElementIndexes) -> ElementIndexes:
        found: list[Expr] = [ZERO] * len(array.shape)
        for old, new in groups:
            flat: Expr = ZERO
            for axis in new:
                flat = fold(
                    "add", at.span, ZERO if flat == ZERO else fold("mul", at.span, flat, wanted[axis]), index[axis]
                )
            for axis in old[:0:-1]:
                flat, found[axis] = at.extents.divided(flat, array.shape[axis])
            found[old[0]] = flat
        return tuple(found)

    view, strides = at.view(array, wanted, locate), _strides(at, array)
    merged = [pair for old, _ in groups for pair in pairwise(old)]
    if strides and any(Const(strides[a]) != fold("mul", at.span, Const(strides[b]), array.shape[b]) for a, b in merged):
        return at.copy(view)
    return view


def _groups(at: CallSite, old: ElementIndexes, new: ElementIndexes) -> list[tuple[list[int], list[int]]]:
    """Runs of old and new axes that hold the same elements. Axes of one element are in none."""
    ours, theirs = ([axis for axis, extent in enumerate(each) if extent != ONE] for each in (old, new))
    groups = []
    while ours and theirs:
        runs = (
            (a, b)
            for a in range(1, len(ours) + 1)
            for b in range(1, len(theirs) + 1)
            if at.extents.product(tuple(old[k] for k in ours[:a]))
            == at.extents.product(tuple(new[k] for k in theirs[:b]))
        )
        a, b = next(runs, (len(ours), len(theirs)))
        groups.append((ours[:a], theirs[:b]))
        ours, theirs = ours[a:], theirs[b:]
    return groups


def _strides(at: CallSite, array: NdArray) -> list[int] | None:
    """In elements. None for what has no addresses, or none that step evenly."""
    if not isinstance(storage := array.source, Storage):
        return None
    rank = len(array.shape)

    def address(axis: int) -> Expr:
        index: ElementIndexes = tuple(Const(int(k == axis)) for k in range(rank))
        total: Expr = ZERO
        for k, position in enumerate(array.locate(index) if array.locate else index):
            total = at.code.offset(total, position, prod(storage.shape[k + 1 :]), at.span)
        return total

    steps = [at.extents.simplest(fold("sub", at.span, address(axis), address(-1))) for axis in range(rank)]
    constants = [int(step.value) for step in steps if isinstance(step, Const)]
    return constants if len(constants) == rank else None


def _parts(at: CallSite, arrays: Value) -> list[NdArray]:
    if not (parts := [at.of(item) for item in at.items(arrays)]):
        raise at.error("there must be at least one array to join")
    return parts


@function("concatenate", "concat")
def concatenate(at: CallSite, arrays: Value, axis: Value = FIRST_AXIS) -> Value:
    parts = _parts(at, arrays)
    if axis == NOTHING:
        return at.concatenated([at.of(reshape(at, part, _LAST)) for part in parts], 0)
    return at.concatenated(parts, at.axis(axis, len(parts[0].shape)))


@function()
def stack(at: CallSite, arrays: Value, axis: Value = FIRST_AXIS) -> Value:
    if not isinstance(arrays, tuple):
        return at.copy(at.of(moveaxis(at, arrays, FIRST_AXIS, axis)))
    parts = _parts(at, arrays)
    return at.stacked(parts, at.axis(axis, len(parts[0].shape) + 1))


@function()
def isscalar(at: CallSite, element: Value) -> Value:
    return literal(isinstance(element, Number))
