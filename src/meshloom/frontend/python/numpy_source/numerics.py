"""Small algorithms: products, differences, filters, sorting and counting."""

from typing import Any

import numpy as np

from meshloom.frontend.python.numpy_source.arranging import (
    Array,
    _along,
    _each,
    _floats,
    _is_one,
    _math_prod,
    _or_flat,
    _part,
)


def outer(a: Array, b: Array) -> Any:
    return np.reshape(a, (-1, 1)) * np.reshape(b, (1, -1))


def vdot(a: Array, b: Array) -> Any:
    return np.dot(np.reshape(a, -1), np.reshape(b, -1))


def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1)


def kron(a: Array, b: Array) -> Any:
    assert a.ndim == b.ndim <= 2, "kron takes two vectors or two matrices in a kernel"
    if a.ndim == 1:
        return np.outer(a, b).reshape(-1)
    return (a[:, None, :, None] * b[None, :, None, :]).reshape(len(a) * len(b), -1)


def cross(a: Array, b: Array) -> Any:
    u, v = np.asarray(a), np.asarray(b)
    assert u.shape[-1] == v.shape[-1] == 3, "cross takes vectors of three elements in a kernel"
    return np.stack(tuple(u[..., k - 2] * v[..., k - 1] - u[..., k - 1] * v[..., k - 2] for k in range(3)), -1)


def diff(a: Array, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    values = a
    if prepend is not None:
        values = np.concatenate((_edge(a, prepend, axis), values), axis)
    if append is not None:
        values = np.concatenate((values, _edge(a, append, axis)), axis)
    for _ in range(n):
        later, earlier = _part(values, axis, 1, None), _part(values, axis, 0, -1)
        values = later != earlier if values.dtype == np.bool_ else later - earlier
    return values


def _edge(a: Any, given: Any, axis: int) -> Any:
    return np.broadcast_to(given, _part(a, axis, 0, 1).shape) if _is_one(given) else given


def ediff1d(ary: Array) -> Any:
    return np.diff(np.ravel(ary))


def gradient(f: Array, *varargs: Any, axis: Any = None) -> Any:
    axes = tuple(range(f.ndim)) if axis is None else _each(axis, 1)
    steps = varargs if len(varargs) == len(axes) else (varargs[0] if len(varargs) else 1.0,) * len(axes)
    slopes = tuple(_slope(_floats(f), steps[k], axes[k]) for k in range(len(axes)))
    return slopes[0] if len(axes) == 1 else slopes


def _slope(f: Any, step: Any, axis: int) -> Any:
    assert _is_one(step), "gradient takes even spacings in a kernel"
    slope = np.empty_like(f)
    _part(slope, axis, 1, -1)[...] = (_part(f, axis, 2, None) - _part(f, axis, 0, -2)) / (2.0 * step)
    _part(slope, axis, 0, 1)[...] = (_part(f, axis, 1, 2) - _part(f, axis, 0, 1)) / step
    _part(slope, axis, -1, None)[...] = (_part(f, axis, -1, None) - _part(f, axis, -2, -1)) / step
    return slope


def trapezoid(y: Array, x: Array = None, dx: Any = 1.0, axis: int = -1) -> Any:
    if x is not None and x.ndim == 1:
        dx = _along(np.diff(x), y, axis)
    elif x is not None:
        dx = np.diff(x, 1, axis)
    return np.sum(dx * (_part(y, axis, 1, None) + _part(y, axis, 0, -1)) / 2.0, axis)


def convolve(a: Array, v: Array, mode: str = "full") -> Any:
    long, short = (np.asarray(a), np.asarray(v)) if len(a) >= len(v) else (np.asarray(v), np.asarray(a))
    return _filtered(long, short[::-1], mode)


def correlate(a: Array, v: Array, mode: str = "valid") -> Any:
    if len(a) < len(v):
        return _filtered(np.asarray(v), np.asarray(a), mode)[::-1]
    return _filtered(np.asarray(a), np.asarray(v), mode)


def _filtered(signal: Any, taps: Any, mode: str) -> Any:
    assert signal.ndim == taps.ndim == 1, "this takes two vectors"
    assert mode in ("full", "same", "valid"), "the mode is 'full', 'same' or 'valid'"
    reach = len(taps) - 1
    if mode != "valid":
        signal = np.pad(signal, reach if mode == "full" else (reach - reach // 2, reach // 2))
    return np.lib.stride_tricks.sliding_window_view(signal, len(taps)) @ taps


def hanning(M: int) -> Any:
    return 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(M) / (M - 1)) if M > 1 else np.ones(M)


def hamming(M: int) -> Any:
    return 0.54 - 0.46 * np.cos(2 * np.pi * np.arange(M) / (M - 1)) if M > 1 else np.ones(M)


def cov(m: Array, y: Array = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    rows = np.atleast_2d(m) if rowvar or m.ndim == 1 else m.T
    if y is not None:
        rows = np.vstack((rows, y if rowvar else y.T))
    centred = rows - np.mean(rows, 1, np.float64, keepdims=True)
    return np.squeeze(centred @ centred.T / (rows.shape[1] - ((0 if bias else 1) if ddof is None else ddof)))


def corrcoef(x: Array, y: Array = None, rowvar: bool = True) -> Any:
    covariance = np.cov(x, y, rowvar)
    spread = np.sqrt(np.diagonal(covariance))
    return np.clip(covariance / spread[:, None] / spread, -1, 1)


def polyval(p: Array, x: Array) -> Any:
    value = np.zeros_like(x)
    for coefficient in np.asarray(p):
        value = value * x + coefficient
    return value


def searchsorted(a: Array, v: Array, side: str = "left") -> Any:
    table, sought = np.asarray(a), np.ravel(v)
    found = np.empty(len(sought), np.int64)
    for k in range(len(sought)):
        value, low = sought[k], 0
        for bit in range(len(table).bit_length() - 1, -1, -1):
            probe = low + (1 << bit)
            item = table[min(probe, len(table)) - 1]
            is_before = _in_order(item, value) if side == "right" else not _in_order(value, item)
            low = probe if is_before and probe <= len(table) else low
        found[k] = low
    return found.reshape(np.shape(v))


def _in_order(first: Any, second: Any) -> Any:
    """NaNs come last."""
    return (first <= second) | (second != second)


def digitize(x: Array, bins: Any, right: bool = False) -> Any:
    assert bins[0] <= bins[-1], "digitize takes rising bins in a kernel"
    return np.searchsorted(bins, x, "left" if right else "right")


def interp(x: Array, xp: Array, fp: Array, left: Any = None, right: Any = None) -> Any:
    knots, values = np.asarray(xp, np.float64), np.asarray(fp, np.float64)
    k = np.clip(np.searchsorted(knots, x, "right") - 1, 0, len(knots) - 2)
    inside = (values[k + 1] - values[k]) / (knots[k + 1] - knots[k]) * (x - knots[k]) + values[k]
    inside = np.where(x == knots[-1], values[-1], inside)
    below, above = values[0] if left is None else left, values[-1] if right is None else right
    return np.where(x < knots[0], below, np.where(x > knots[-1], above, inside))


def bincount(x: Array, weights: Array = None, minlength: Any = None) -> Any:
    assert minlength is not None, "bincount needs minlength, since a size cannot come from data"
    assert np.all((x >= 0) & (x < minlength)), "bincount takes values from 0 to minlength - 1 in a kernel"
    counts = np.zeros(minlength, np.int64 if weights is None else np.float64)
    np.add.at(counts, x, 1 if weights is None else weights)
    return counts


def histogram(a: Array, bins: Any = 10, range: Any = None, density: bool = False, weights: Array = None) -> Any:
    values = np.ravel(a)
    if _is_one(bins):
        low, high = (values.min(), values.max()) if range is None else range
        margin = 0.5 * (low == high)
        kind = np.result_type(low, high, values, 1.0)
        edges = np.linspace(low - margin.astype(kind), high + margin.astype(kind), bins + 1, dtype=kind)
    else:
        edges = np.array(bins)
    where = np.clip(np.searchsorted(edges, values, "right") - 1, 0, len(edges) - 2)
    is_inside = (values >= edges[0]) & (values <= edges[-1])
    counts = np.zeros(len(edges) - 1, np.int64 if weights is None else weights.dtype)
    np.add.at(counts, where, np.where(is_inside, 1 if weights is None else np.ravel(weights), 0))
    return counts / np.diff(edges) / counts.sum() if density else counts, edges


def argsort(a: Array, axis: int = -1, kind: Any = None) -> Any:
    """Stable: an element's place is the number of those that come before it."""
    moved = np.moveaxis(a, axis, -1)
    size = moved.shape[-1]
    rows = moved.reshape(-1, size)
    order = np.empty(rows.shape, np.int64)
    for row in range(len(rows)):
        for i in range(size):
            place = 0
            for j in range(size):
                mine, other = rows[row, i], rows[row, j]
                place += int(_in_order(other, mine) if j < i else not _in_order(mine, other))
            order[row, place] = i
    return np.moveaxis(order.reshape(moved.shape), -1, axis)


def sort(a: Array, axis: Any = -1, kind: Any = None) -> Any:
    values, along = _or_flat(a, axis)
    return np.take_along_axis(values, np.argsort(values, along), along)


def _sorted_rows(a: Any, axis: Any) -> Any:
    return np.moveaxis(np.sort(a, axis), 0 if axis is None else axis, 0)


def median(a: Array, axis: Any = None) -> Any:
    ordered = _sorted_rows(a, axis)
    middle = np.mean(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1], 0)
    return np.where(np.isnan(ordered[-1]), np.nan, middle)


def quantile(a: Array, q: Array, axis: Any = None) -> Any:
    assert np.all((q >= 0) & (q <= 1)), "a quantile lies between 0 and 1, and a percentile between 0 and 100"
    ordered = _sorted_rows(a, axis)
    place = np.asarray(q, np.float64) * (len(ordered) - 1)
    low = np.floor(place).astype(int)
    share = np.reshape(place - low, np.shape(q) + (1,) * (ordered.ndim - 1))
    value = ordered[low] + share * (ordered[np.minimum(low + 1, len(ordered) - 1)] - ordered[low])
    return np.where(np.isnan(ordered[-1]), np.nan, value)


def percentile(a: Array, q: Array, axis: Any = None) -> Any:
    return np.quantile(a, np.divide(q, 100), axis)


def unique(ar: Array) -> Any:
    ordered = np.sort(ar, None)
    return ordered[np.append(True, (ordered[1:] != ordered[:-1]) & ~np.isnan(ordered[:-1]))]


def isin(element: Array, test_elements: Any) -> Any:
    return np.any(np.asarray(element)[..., None] == np.ravel(test_elements), -1)


def vander(x: Array, N: Any = None, increasing: bool = False) -> Any:
    powers = np.arange(len(x) if N is None else N)
    return np.asarray(x)[:, None] ** (powers if increasing else powers[::-1])


def _math_factorial(n: int) -> Any:
    assert n >= 0, "factorial takes no negative number"
    return _math_prod(range(2, n + 1))


def _math_isclose(a: float, b: float, *, rel_tol: float = 1e-09, abs_tol: float = 0.0) -> bool:
    return a == b or (abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol) and abs(a - b) < np.inf)


def _functools_reduce(function: Any, iterable: Any, *initial: Any) -> Any:
    total = initial[0] if initial else iterable[0]
    for item in iterable if initial else iterable[1:]:
        total = function(total, item)
    return total


def _builtin_sorted(iterable: Any, *, reverse: bool = False) -> Any:
    assert np.ndim(iterable) == 1, "sorted takes numbers in a kernel"
    return np.sort(iterable)[:: -1 if reverse else 1].tolist()


def vectorize(pyfunc: Any) -> Any:
    def on_arrays(*args: Any) -> Any:
        arrays = np.broadcast_arrays(*args)
        flat = tuple(np.ravel(each) for each in arrays)
        return np.array([pyfunc(*items) for items in zip(*flat, strict=True)]).reshape(np.shape(arrays[0]))

    return on_arrays


def _builtin_map(function: Any, *iterables: Any) -> Any:
    return [function(*items) for items in zip(*iterables, strict=False)]
