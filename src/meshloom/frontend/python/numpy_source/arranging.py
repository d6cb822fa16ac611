"""Functions that move, repeat or pick an array's elements, and that make patterned arrays."""

from typing import Any

import numpy as np

Array = Any
"""A parameter that is made an array if it is given a list or a tuple."""


def _axis(a: Any, axis: int) -> int:
    assert -np.ndim(a) <= axis < np.ndim(a), "the array has no such axis"
    return axis % np.ndim(a)


def _or_flat(a: Any, axis: Any) -> Any:
    """An array and the axis to work along. With none, the array is flattened."""
    return (np.ravel(a), 0) if axis is None else (np.asarray(a), _axis(a, axis))


def _along(vector: Any, a: Any, axis: int) -> Any:
    """A vector that broadcasts along an axis of an array."""
    return _as_axis(vector, _axis(a, axis), a.ndim)


def _part(a: Any, axis: int, start: Any, stop: Any, step: Any = None) -> Any:
    return a[(slice(None),) * _axis(a, axis) + (slice(start, stop, step),)]


def _is_one(value: Any) -> bool:
    return bool(np.isscalar(value))


def _each(value: Any, count: int) -> Any:
    """One value, or one for each of `count` axes."""
    return (value,) * count if _is_one(value) else tuple(value)


def _pairs(value: Any, count: int) -> Any:
    """What goes before and after each of `count` axes."""
    if _is_one(value):
        return ((value, value),) * count
    if _is_one(value[0]):
        return ((value[0], value[-1]),) * count
    return tuple((pair[0], pair[-1]) for pair in value) * (count // len(value))


def atleast_1d(a: Array) -> Any:
    return np.reshape(a, (1,)) if np.ndim(a) == 0 else np.asarray(a)


def atleast_2d(a: Array) -> Any:
    return np.reshape(a, (1, -1)) if np.ndim(a) < 2 else np.asarray(a)


def hstack(tup: Any) -> Any:
    parts = tuple(np.atleast_1d(a) for a in tup)
    return np.concatenate(parts, 0 if parts[0].ndim == 1 else 1)


def vstack(tup: Any) -> Any:
    return np.concatenate(tuple(np.atleast_2d(a) for a in tup), 0)


def dstack(tup: Any) -> Any:
    return np.concatenate(tuple(np.atleast_2d(a)[..., None] if a.ndim < 3 else a for a in tup), 2)


def column_stack(tup: Any) -> Any:
    return np.concatenate(tuple(np.reshape(a, (-1, 1)) if np.ndim(a) < 2 else a for a in tup), 1)


def append(arr: Array, values: Array, axis: Any = None) -> Any:
    return np.concatenate((arr, values), axis)


def _uneven_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if _is_one(indices_or_sections):
        size, spare = divmod(ary.shape[axis], indices_or_sections)
        ends = tuple(k * size + min(k, spare) for k in range(indices_or_sections + 1))
    else:
        ends = (0, *indices_or_sections, None)
    return tuple(_part(ary, axis, ends[k], ends[k + 1]) for k in range(len(ends) - 1))


def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> Any:
    if _is_one(indices_or_sections):
        assert ary.shape[axis] % indices_or_sections == 0, "this array does not split into equal parts"
    return _uneven_split(ary, indices_or_sections, axis)


def hsplit(ary: Array, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, min(ary.ndim - 1, 1))


def vsplit(ary: Array, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, 0)


def block(arrays: Any) -> Any:
    return np.vstack(tuple(np.hstack(row) for row in arrays)) if isinstance(arrays[0], tuple) else np.hstack(arrays)


def insert(arr: Array, obj: Any, values: Array, axis: Any = None) -> Any:
    assert _is_one(obj), "insert takes one position in a kernel"
    a, k = _or_flat(arr, axis)
    rows = np.moveaxis(a, k, 0)
    count = np.shape(values)[0] if np.ndim(values) == a.ndim else 1
    new = np.moveaxis(np.broadcast_to(np.asarray(values, a.dtype), (count, *rows.shape[1:])), 0, k)
    return np.concatenate((_part(a, k, None, obj), new, _part(a, k, obj, None)), k)


def delete(arr: Array, obj: Any, axis: Any = None) -> Any:
    a, k = _or_flat(arr, axis)
    if _is_one(obj):
        assert -a.shape[k] <= obj < a.shape[k], "this index is out of range"
        places = np.arange(a.shape[k] - 1)
        return np.take(a, places + (places >= obj % a.shape[k]), k)
    kept, gone = np.ones(a.shape[k], bool), np.arange(a.shape[k])[obj if isinstance(obj, slice) else np.asarray(obj)]
    kept[gone] = False
    places = np.empty(a.shape[k] - len(gone), int)
    assert kept.sum() == len(places), "delete takes each index once in a kernel"
    places[:] = np.flatnonzero(kept)
    return np.take(a, places, k)


def broadcast_arrays(*args: Any) -> Any:
    shape = np.shape(sum(np.asarray(a, np.float64) for a in args))
    return tuple(np.broadcast_to(a, shape) for a in args)


def unravel_index(indices: Any, shape: Any) -> Any:
    assert np.all((indices >= 0) & (indices < _math_prod(shape))), "this index is out of range"
    return tuple(indices // _math_prod(shape[k + 1 :]) % shape[k] for k in range(len(shape)))


def _math_prod(iterable: Any) -> Any:
    product = 1
    for item in iterable:
        product = product * item
    return product


def apply_along_axis(func1d: Any, axis: int, arr: Array, *args: Any) -> Any:
    moved = np.moveaxis(arr, axis, -1)
    results = np.array([func1d(row, *args) for row in moved.reshape(-1, moved.shape[-1])])
    assert results.ndim <= 2, "apply_along_axis takes a function that gives a number or a vector in a kernel"
    whole = results.reshape(moved.shape[:-1] + results.shape[1:])
    return whole if results.ndim == 1 else np.moveaxis(whole, -1, axis)


def flipud(m: Array) -> Any:
    return np.flip(m, 0)


def fliplr(m: Array) -> Any:
    return np.flip(m, 1)


def rot90(m: Array, k: int = 1) -> Any:
    for _ in range(k % 4):
        m = np.swapaxes(np.flip(m, 1), 0, 1)
    return m


def roll(a: Array, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _rolled(np.ravel(a), shift, 0).reshape(np.shape(a))
    axes = _each(axis, 1 if _is_one(shift) else len(shift))
    for by, along in zip(_each(shift, len(axes)), axes, strict=True):
        a = _rolled(a, by, along)
    return a


def _rolled(a: Any, shift: int, axis: int) -> Any:
    size = a.shape[axis]
    by = shift % max(size, 1)
    rolled = np.empty_like(a)
    _part(rolled, axis, by, None)[...] = _part(a, axis, 0, size - by)
    _part(rolled, axis, 0, by)[...] = _part(a, axis, size - by, None)
    return rolled


def pad(array: Array, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    assert mode in ("constant", "edge", "wrap", "reflect", "symmetric"), "this mode of padding is out of reach"
    a = np.asarray(array)
    widths = _pairs(pad_width, a.ndim)
    shape = tuple(widths[k][0] + a.shape[k] + widths[k][1] for k in range(a.ndim))
    is_plain = _is_one(constant_values)
    padded = np.full(shape, constant_values if is_plain else 0, a.dtype)
    padded[tuple(slice(widths[k][0], widths[k][0] + a.shape[k]) for k in range(a.ndim))] = a
    if mode != "constant" or not is_plain:
        for axis, (before, after) in enumerate(widths):
            _border(padded, axis, before, after, mode, _pairs(constant_values, a.ndim)[axis])
    return padded


def _border(padded: Any, axis: int, before: int, after: int, mode: str, values: Any) -> None:
    end = padded.shape[axis] - after
    inside = _part(padded, axis, before, end)
    size, skip = end - before, int(mode == "reflect")
    assert mode in ("constant", "edge") or max(before, after) + skip <= size, "the padding is wider than the array"
    if mode == "constant":
        first, last = values
    elif mode == "edge":
        first, last = _part(inside, axis, 0, 1), _part(inside, axis, size - 1, size)
    elif mode == "wrap":
        first, last = _part(inside, axis, size - before, size), _part(inside, axis, 0, after)
    else:
        first = np.flip(_part(inside, axis, skip, skip + before), axis)
        last = np.flip(_part(inside, axis, size - skip - after, size - skip), axis)
    _part(padded, axis, 0, before)[...] = first
    _part(padded, axis, end, None)[...] = last


def repeat(a: Array, repeats: Any, axis: Any = None) -> Any:
    assert _is_one(repeats), "repeat takes one count for all elements in a kernel"
    a, k = _or_flat(a, axis)
    before, after = a.shape[:k], a.shape[k + 1 :]
    spread = np.broadcast_to(np.expand_dims(a, k + 1), (*before, a.shape[k], repeats, *after))
    return spread.copy().reshape((*before, a.shape[k] * repeats, *after))


def tile(A: Array, reps: Any) -> Any:
    counts = _each(reps, 1)
    a = np.reshape(A, (1,) * (len(counts) - np.ndim(A)) + np.shape(A))
    times = (1,) * (a.ndim - len(counts)) + counts
    spread = np.expand_dims(a, tuple(2 * k for k in range(a.ndim)))
    shape = tuple(a.shape[k // 2] if k % 2 else times[k // 2] for k in range(2 * a.ndim))
    return np.broadcast_to(spread, shape).copy().reshape(tuple(times[k] * a.shape[k] for k in range(a.ndim)))


def take(a: Array, indices: Array, axis: Any = None) -> Any:
    return np.ravel(a)[indices] if axis is None else a[(slice(None),) * _axis(a, axis) + (indices,)]


def _along_axis(indices: Any, shape: Any, axis: int) -> Any:
    grids = np.indices(shape, sparse=True)
    return tuple(indices if k == axis % len(shape) else grids[k] for k in range(len(shape)))


def take_along_axis(arr: Array, indices: Array, axis: int = -1) -> Any:
    return arr[_along_axis(indices, arr.shape, axis)]


def put_along_axis(arr: Array, indices: Array, values: Array, axis: int) -> None:
    arr[_along_axis(indices, arr.shape, axis)] = values


def _as_axis(vector: Any, axis: int, rank: int) -> Any:
    return np.reshape(vector, (1,) * axis + (-1,) + (1,) * (rank - axis - 1))


def ix_(*args: Any) -> Any:
    picks = tuple(np.flatnonzero(a) if np.asarray(a).dtype == np.bool_ else a for a in args)
    return tuple(_as_axis(picks[k], k, len(args)) for k in range(len(args)))


def flatnonzero(a: Array) -> Any:
    return np.nonzero(np.ravel(a))[0]


def argwhere(a: Array) -> Any:
    return np.stack(np.nonzero(a), 1)


def meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> Any:
    rank = len(xi)
    order = (1, 0, *range(2, rank)) if indexing == "xy" and rank > 1 else tuple(range(rank))
    shape = tuple(np.size(xi[order[k]]) for k in range(rank))
    lines = tuple(_as_axis(xi[k], order[k], rank) for k in range(rank))
    return tuple(line.copy() if sparse else np.broadcast_to(line, shape).copy() for line in lines)


def _grid(slices: Any, sparse: bool) -> Any:
    """`np.mgrid[...]`, or if `sparse`, `np.ogrid[...]`."""
    if not isinstance(slices, tuple):
        return np.arange(slices.start, slices.stop, slices.step)
    lines = tuple(np.arange(each.start, each.stop, each.step) for each in slices)
    kind = np.result_type(*lines)
    grids = np.meshgrid(*(line.astype(kind) for line in lines), indexing="ij", sparse=sparse)
    return grids if sparse else np.stack(grids)


def _joined(parts: Any) -> Any:
    """`np.r_[...]`."""
    return np.concatenate(tuple(_grid(a, False) if isinstance(a, slice) else np.atleast_1d(a) for a in parts))


def fromfunction(function: Any, shape: Any, dtype: Any = float) -> Any:
    return function(*(np.broadcast_to(grid, shape) for grid in np.indices(shape, dtype, sparse=True)))


def logspace(start: float, stop: float, num: int = 50, endpoint: bool = True, base: float = 10.0) -> Any:
    return np.power(base, np.linspace(start, stop, num, endpoint))


def eye(N: int, M: Any = None, k: int = 0, dtype: Any = float) -> Any:
    assert min(N, 0 if M is None else M) >= 0, "the size of an array cannot be negative"
    return (np.arange(N)[:, None] + k == np.arange(N if M is None else M)).astype(dtype)


def identity(n: int, dtype: Any = float) -> Any:
    return np.eye(n, dtype=dtype)


def tri(N: int, M: Any = None, k: int = 0, dtype: Any = float) -> Any:
    return (np.arange(N)[:, None] + k >= np.arange(N if M is None else M)).astype(dtype)


def tril(m: Array, k: int = 0) -> Any:
    return np.where(np.tri(m.shape[-2], m.shape[-1], k, bool), m, np.array(0, m.dtype))


def triu(m: Array, k: int = 0) -> Any:
    return np.where(np.tri(m.shape[-2], m.shape[-1], k - 1, bool), np.array(0, m.dtype), m)


def tril_indices(n: int, k: int = 0, m: Array = None) -> Any:
    return np.nonzero(np.tri(n, m, k, bool))


def triu_indices(n: int, k: int = 0, m: Array = None) -> Any:
    return np.nonzero(~np.tri(n, m, k - 1, bool))


def diag_indices(n: int) -> Any:
    return np.arange(n), np.arange(n)


def diag_indices_from(arr: Array) -> Any:
    return np.diag_indices(len(arr))


def diag(v: Array, k: int = 0) -> Any:
    a = np.asarray(v)
    assert a.ndim in (1, 2), "diag takes a vector or a matrix"
    if a.ndim == 2:
        return np.diagonal(a, k)
    square = np.zeros((len(a) + abs(k), len(a) + abs(k)), a.dtype)
    np.diagonal(square, k)[:] = a
    return square


def diagflat(v: Array, k: int = 0) -> Any:
    return np.diag(np.ravel(v), k)


def fill_diagonal(a: Array, val: Array) -> None:
    assert a.ndim == 2, "fill_diagonal takes a matrix in a kernel"
    np.diagonal(a)[:] = val


def _floats(a: Any) -> Any:
    return np.asarray(a, np.result_type(np.asarray(a), 1.0))
