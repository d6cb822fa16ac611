"""Element-wise functions and reductions that are short formulas of others."""

from typing import Any

import numpy as np

from meshloom.frontend.python.numpy_source.arranging import Array, _along, _floats


def clip(a: Array, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    raised = a if low is None else np.maximum(a, low)
    return np.copy(raised) if high is None else np.minimum(raised, high)


def round(a: Array, decimals: int = 0) -> Any:
    if not np.issubdtype(np.result_type(a), np.floating):
        assert decimals >= 0, "rounding integers to tens is out of reach; divide first"
        return np.copy(a)
    return np.rint(np.multiply(a, 10.0**decimals)) / 10.0**decimals


def trunc(x: Array) -> Any:
    return np.where(x < 0, np.ceil(x), np.floor(x))


def conj(x: Array) -> Any:
    return np.copy(x)


def real(val: Array) -> Any:
    return val


def reciprocal(x: Array) -> Any:
    return np.divide(1, x).astype(np.result_type(x))


def cbrt(x: Array) -> Any:
    return np.sign(x) * np.abs(x) ** (1 / 3)


def arctanh(x: Array) -> Any:
    return 0.5 * (np.log1p(x) - np.log1p(-x))


def arcsinh(x: Array) -> Any:
    size = np.abs(x)
    return np.copysign(np.log1p(size + size * (size / (1 + np.hypot(1, size)))), x)


def arccosh(x: Array) -> Any:
    return np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1))


def float_power(x1: Array, x2: Array) -> Any:
    return np.power(np.asarray(x1, np.float64), x2)


def sinc(x: Array) -> Any:
    angle = np.pi * np.where(x == 0, 1e-20, x)
    return np.sin(angle) / angle


def logaddexp(x1: Array, x2: Array) -> Any:
    return np.maximum(x1, x2) + np.log1p(np.exp(np.where(x1 == x2, 0, -np.abs(x1 - x2))))


def heaviside(x1: Array, x2: Array) -> Any:
    return np.where(x1 == 0, x2, np.maximum(np.sign(x1), 0.0))


def fmax(x1: Array, x2: Array) -> Any:
    return np.where(np.logical_or(x1 >= x2, x2 != x2), x1, x2)


def fmin(x1: Array, x2: Array) -> Any:
    return np.where(np.logical_or(x1 <= x2, x2 != x2), x1, x2)


def nan_to_num(x: Array, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not np.issubdtype(np.result_type(x), np.floating):
        return np.copy(x)
    most = float(np.finfo(np.result_type(x)).max)
    high, low = most if posinf is None else posinf, -most if neginf is None else neginf
    return np.where(np.isnan(x), nan, np.where(x == np.inf, high, np.where(x == -np.inf, low, x)))


def bitwise_and(x1: Array, x2: Array) -> Any:
    return np.asarray(x1) & x2


def bitwise_or(x1: Array, x2: Array) -> Any:
    return np.asarray(x1) | x2


def bitwise_xor(x1: Array, x2: Array) -> Any:
    return np.asarray(x1) ^ x2


def invert(x: Array) -> Any:
    return ~np.asarray(x)


def left_shift(x1: Array, x2: Array) -> Any:
    return np.asarray(x1) << x2


def right_shift(x1: Array, x2: Array) -> Any:
    return np.asarray(x1) >> x2


def isclose(a: Array, b: Array, rtol: float = 1e-05, atol: float = 1e-08) -> Any:
    return ((np.abs(np.subtract(a, b)) <= atol + rtol * np.abs(b)) & np.isfinite(b)) | np.equal(a, b)


def allclose(a: Array, b: Array, rtol: float = 1e-05, atol: float = 1e-08) -> Any:
    return bool(np.all(np.isclose(a, b, rtol, atol)))


def array_equal(a1: Array, a2: Array) -> Any:
    return np.shape(a1) == np.shape(a2) and bool(np.all(np.equal(a1, a2)))


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    chosen = default
    for k in range(len(condlist)):
        chosen = np.where(condlist[-1 - k], choicelist[-1 - k], chosen)
    return chosen


def mean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    values = np.asarray(a, dtype)
    if values.dtype == np.float16:
        return (np.sum(values, axis, np.float32, keepdims=keepdims) / np.size(values, axis)).astype(np.float16)
    return np.sum(values, axis, keepdims=keepdims) / np.size(values, axis)


def var(a: Array, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    deviation = a - np.mean(a, axis, dtype, keepdims=axis is not None or keepdims)
    return np.sum(deviation * deviation, axis, keepdims=keepdims) / max(np.size(a, axis) - ddof, 0)


def std(a: Array, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return np.sqrt(np.var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


def average(a: Array, axis: Any = None, weights: Array = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    if np.ndim(weights) != np.ndim(a):
        weights = _along(weights, a, axis)
    total = np.sum(np.broadcast_to(weights, np.shape(a)), axis, keepdims=keepdims)
    return np.sum(np.multiply(a, weights), axis, keepdims=keepdims) / total


def ptp(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def nansum(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(np.where(np.isnan(a), 0, a), axis, keepdims=keepdims)


def nanmean(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = np.nansum(a, axis, keepdims=keepdims)
    return total / np.sum(~np.isnan(a), axis, total.dtype, keepdims=keepdims)


def nanmax(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    if not np.issubdtype(np.result_type(a), np.floating):
        return np.max(a, axis, keepdims=keepdims)
    most = np.max(np.where(np.isnan(a), -np.inf, a), axis, keepdims=keepdims)
    return np.where(np.all(np.isnan(a), axis, keepdims=keepdims), np.nan, most)


def nanmin(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    if not np.issubdtype(np.result_type(a), np.floating):
        return np.min(a, axis, keepdims=keepdims)
    return -np.nanmax(-a, axis, keepdims=keepdims)


def linalg_norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    a = _floats(x)
    is_vector = a.ndim == 1 or np.isscalar(axis)
    if ord is None or ord == "fro" or (is_vector and ord == 2):
        return np.sqrt(np.sum(a * a, axis, keepdims=keepdims))
    if not is_vector:
        is_plain = a.ndim == 2 and axis is None and not keepdims and (ord == 1 or ord == np.inf)
        assert is_plain, "a matrix has the norms 'fro', 1 and inf in a kernel"
        return np.max(np.sum(np.abs(a), 0 if ord == 1 else 1))
    if abs(ord) == np.inf:
        return (np.max if ord > 0 else np.min)(np.abs(a), axis, keepdims=keepdims)
    if ord == 0:
        return np.sum(a != 0, axis, a.dtype, keepdims=keepdims)
    if ord == 1:
        return np.sum(np.abs(a), axis, keepdims=keepdims)
    return np.sum(np.abs(a) ** ord, axis, keepdims=keepdims) ** (1 / ord)


def special_expit(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def special_softmax(x: Array, axis: Any = None) -> Any:
    weights = np.exp(x - np.max(x, axis, keepdims=True))
    return weights / np.sum(weights, axis, keepdims=True)


def special_logsumexp(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    most = np.max(a, axis, keepdims=True)
    shift = np.where(np.isfinite(most), most, 0)
    total = np.log(np.sum(np.exp(a - shift), axis, keepdims=True)) + shift
    return total if keepdims else np.squeeze(total, axis)
