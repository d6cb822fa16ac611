"""Dense linear algebra."""

from typing import Any

import numpy as np

from meshloom.frontend.python.numpy_source.arranging import Array, _floats


def _eliminate(m: Any) -> Any:
    """Gaussian elimination with partial pivoting, in place. Gives the sign of the rows' permutation."""
    sign = np.array(1, m.dtype)
    for k in range(len(m)):
        pivot = k + np.argmax(np.abs(m[k:, k]))
        for j in range(m.shape[1]):
            m[k, j], m[pivot, j] = m[pivot, j], m[k, j]
        sign = sign if pivot == k else -sign
        m[k + 1 :, k + 1 :] -= np.outer(m[k + 1 :, k] / (m[k, k] if m[k, k] else 1), m[k, k + 1 :])
    return sign


def _is_square(a: Any) -> Any:
    return a.ndim == 2 and a.shape[0] == a.shape[-1]


def linalg_solve(a: Array, b: Array) -> Any:
    assert _is_square(a), "solve takes one square matrix in a kernel"
    m = np.concatenate((_floats(a), _floats(b).reshape(len(b), -1)), 1)
    _eliminate(m)
    return linalg_solve_triangular(m[:, : len(a)], m[:, len(a) :]).reshape(b.shape)


def linalg_solve_triangular(a: Array, b: Array, *, lower: bool = False) -> Any:
    x = np.array(b, np.result_type(a, b, 1.0))
    for step in range(len(a)):
        k = step if lower else len(a) - 1 - step
        assert a[k, k] != 0, "the matrix is singular"
        x[k] = (x[k] - (a[k, :k] @ x[:k] if lower else a[k, k + 1 :] @ x[k + 1 :])) / a[k, k]
    return x


def linalg_inv(a: Array) -> Any:
    return np.linalg.solve(a, np.eye(len(a), dtype=_floats(a).dtype))


def linalg_det(a: Array) -> Any:
    assert _is_square(a), "det takes one square matrix in a kernel"
    m = _floats(a).copy()
    return _eliminate(m) * np.prod(np.diagonal(m))


def linalg_cholesky(a: Array) -> Any:
    assert _is_square(a), "cholesky takes one square matrix in a kernel"
    lower = np.zeros_like(_floats(a))
    for j in range(len(a)):
        square = a[j, j] - lower[j, :j] @ lower[j, :j]
        assert square > 0, "the matrix is not positive definite"
        lower[j, j] = np.sqrt(square)
        lower[j + 1 :, j] = (a[j + 1 :, j] - lower[j + 1 :, :j] @ lower[j, :j]) / lower[j, j]
    return lower


def linalg_matrix_power(a: Array, n: int) -> Any:
    assert n >= 0, "matrix_power takes no negative power in a kernel"
    power = np.eye(len(a), dtype=a.dtype)
    for _ in range(n):
        power = power @ a
    return power


def linalg_multi_dot(arrays: Any) -> Any:
    product = arrays[0]
    for each in arrays[1:]:
        product = product @ each
    return product


def linalg_slogdet(a: Array) -> Any:
    m = _floats(a).copy()
    sign = _eliminate(m)
    return sign * np.prod(np.sign(np.diagonal(m))), np.sum(np.log(np.abs(np.diagonal(m))))


def linalg_qr(a: Array) -> Any:
    """By Householder reflections, with LAPACK's signs."""
    r = _floats(a).copy()
    q, count = np.eye(len(a), dtype=r.dtype), min(a.shape)
    for k in range(count):
        v = r[k:, k].copy()
        below = v[1:] @ v[1:]
        v[0] += np.copysign(np.sqrt(v[0] * v[0] + below), v[0])
        scale = 2 / (v @ v) if below else 0 * below
        r[k:] -= np.outer(scale * v, v @ r[k:])
        q[:, k:] -= np.outer(q[:, k:] @ v, scale * v)
    return q[:, :count], np.triu(r[:count])


def polyfit(x: Array, y: Array, deg: int) -> Any:
    q, r = np.linalg.qr(np.vander(_floats(x), deg + 1))
    return linalg_solve_triangular(r, q.T @ y)


def _least_squares(a: Any, b: Any) -> Any:
    """The shortest solution, for a matrix of full rank."""
    is_tall = a.shape[0] >= a.shape[1]
    q, r = np.linalg.qr(a if is_tall else a.T)
    sizes = np.abs(np.diagonal(r))
    assert sizes.min() > 1e-6 * sizes.max(), "the matrix must have full rank in a kernel"
    return linalg_solve_triangular(r, q.T @ b) if is_tall else q @ linalg_solve_triangular(r.T, b, lower=True)


def linalg_lstsq(a: Array, b: Array, rcond: Any = None) -> Any:
    """The singular values are out of reach, so None stands for them."""
    assert rcond is None or rcond <= 1e-6, "lstsq cuts off no singular values in a kernel"
    x = _least_squares(a, b)
    residuals = np.sum(np.square(b - a @ x).reshape(len(b), -1), 0)
    return x, residuals[: len(residuals) * (a.shape[0] > a.shape[1])], min(a.shape), None


def linalg_pinv(a: Array) -> Any:
    return _least_squares(a, np.eye(len(a), dtype=_floats(a).dtype))
