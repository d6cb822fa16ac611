"""Functions of complex values, and Fourier transforms, which are products with the transform's matrix."""

from typing import Any

import numpy as np

from meshloom.frontend.python.numpy_source.arranging import Array


def _complex_real(val: Any) -> Any:
    return val.real


def _complex_imag(val: Any) -> Any:
    return val.imag


def imag(val: Array) -> Any:
    return np.zeros_like(val)


def _complex_conj(x: Any) -> Any:
    return x.real - 1j * x.imag


def _complex_abs(x: Any) -> Any:
    return np.hypot(x.real, x.imag)


def angle(z: Array) -> Any:
    return np.arctan2(np.imag(z), np.real(z))


def _complex_exp(x: Any) -> Any:
    size = np.exp(x.real)
    return size * np.cos(x.imag) + 1j * (size * np.sin(x.imag))


def _complex_log(x: Any) -> Any:
    return np.log(np.abs(x)) + 1j * np.angle(x)


def _complex_sqrt(x: Any) -> Any:
    return np.sqrt(np.abs(x)) * np.exp(0.5j * np.angle(x))


def _complex_power(x1: Any, x2: Any) -> Any:
    size, angle = np.abs(x1), np.angle(x1)
    logarithm = np.log(size + (size == 0))
    return size ** np.real(x2) * np.exp(1j * angle * x2 + 1j * np.imag(x2) * logarithm)


def _complex_sin(x: Any) -> Any:
    return np.sin(x.real) * np.cosh(x.imag) + 1j * (np.cos(x.real) * np.sinh(x.imag))


def _complex_cos(x: Any) -> Any:
    return np.cos(x.real) * np.cosh(x.imag) - 1j * (np.sin(x.real) * np.sinh(x.imag))


def _complex_sinh(x: Any) -> Any:
    return -1j * np.sin(1j * x)


def _complex_cosh(x: Any) -> Any:
    return np.cos(1j * x)


def _complex_tanh(x: Any) -> Any:
    """By the sum formula, in which nothing overflows."""
    real, imag = np.tanh(x.real), np.tan(x.imag)
    return (real + 1j * imag) / (1 + 1j * (real * imag))


def _complex_tan(x: Any) -> Any:
    return -1j * np.tanh(1j * x)


def _complex_var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    real = np.var(a.real, axis, dtype, ddof=ddof, keepdims=keepdims)
    return real + np.var(a.imag, axis, dtype, ddof=ddof, keepdims=keepdims)


def _complex_linalg_solve(a: Any, b: Any) -> Any:
    """As a real system of twice the size."""
    real, imag = np.real(a), np.imag(a)
    x = np.linalg.solve(np.block([[real, -imag], [imag, real]]), np.concatenate((np.real(b), np.imag(b))))
    return x[: len(a)] + 1j * x[len(a) :]


def _complex_linalg_inv(a: Any) -> Any:
    return np.linalg.solve(a, np.eye(len(a), dtype=a.real.dtype))


def _complex_square(x: Any) -> Any:
    return x * x


def _complex_vdot(a: Any, b: Any) -> Any:
    return np.dot(np.conj(np.ravel(a)), np.ravel(b))


def _complex_linalg_norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return np.linalg.norm(np.abs(x), ord, axis, keepdims)


def _angles(rows: int, columns: int, n: int, like: Any) -> Any:
    """The angle of each element of the matrix, below 2 pi."""
    return (np.outer(np.arange(rows), np.arange(columns)) % n * (2 * np.pi / n)).astype(
        np.result_type(np.real(like), 1.0)
    )


def _transform(a: Any, n: Any, axis: int, sign: int, is_half: bool) -> Any:
    size = a.shape[axis] if n is None else n
    rows = np.moveaxis(a, axis, -1)[..., :size]
    angles = _angles(rows.shape[-1], size // 2 + 1 if is_half else size, size, a)
    return np.moveaxis(rows @ (np.cos(angles) + sign * 1j * np.sin(angles)), -1, axis)


def fft_fft(a: Array, n: Any = None, axis: int = -1) -> Any:
    return _transform(np.asarray(a), n, axis, -1, False)


def fft_ifft(a: Array, n: Any = None, axis: int = -1) -> Any:
    return _transform(a, n, axis, 1, False) / (a.shape[axis] if n is None else n)


def fft_rfft(a: Array, n: Any = None, axis: int = -1) -> Any:
    return _transform(np.asarray(a), n, axis, -1, True)


def fft_irfft(a: Array, n: Any = None, axis: int = -1) -> Any:
    size = 2 * (a.shape[axis] - 1) if n is None else n
    rows = np.moveaxis(a, axis, -1)[..., : size // 2 + 1]
    k, angles = np.arange(rows.shape[-1])[:, None], _angles(rows.shape[-1], size, size, a)
    weight = np.where((k == 0) | (2 * k == size), 1 / size, 2 / size).astype(angles.dtype)
    signal = np.real(rows) @ (weight * np.cos(angles)) - np.imag(rows) @ (weight * np.sin(angles))
    return np.moveaxis(signal, -1, axis)


def fft_fftn(a: Array, *, axes: Any = None) -> Any:
    for axis in tuple(range(a.ndim)) if axes is None else axes:
        a = np.fft.fft(a, None, axis)
    return a


def fft_ifftn(a: Array, *, axes: Any = None) -> Any:
    for axis in tuple(range(a.ndim)) if axes is None else axes:
        a = np.fft.ifft(a, None, axis)
    return a


def fft_fft2(a: Array, *, axes: Any = (-2, -1)) -> Any:
    return np.fft.fftn(a, axes=axes)


def fft_ifft2(a: Array, *, axes: Any = (-2, -1)) -> Any:
    return np.fft.ifftn(a, axes=axes)


def fft_fftfreq(n: int, d: float = 1.0) -> Any:
    k = np.arange(n)
    return np.where(2 * k < n, k, k - n) / (n * d)


def fft_rfftfreq(n: int, d: float = 1.0) -> Any:
    return np.arange(n // 2 + 1) / (n * d)


def fft_fftshift(x: Array) -> Any:
    return np.roll(x, tuple(n // 2 for n in x.shape), tuple(range(x.ndim)))


def fft_ifftshift(x: Array) -> Any:
    return np.roll(x, tuple(-(n // 2) for n in x.shape), tuple(range(x.ndim)))
