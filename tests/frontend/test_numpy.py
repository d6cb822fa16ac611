"""Whole-array NumPy means what NumPy means."""

import numpy as np
import pytest
from support import array_programs, programs, scientific
from support.like_numpy import assert_like_numpy
from support.paths import CASES, EXAMPLES_DIR

import meshloom
from meshloom.errors import BadInput
from meshloom.frontend.reference import run_function
from meshloom.ir import walk
from meshloom.ir.affine import linear
from meshloom.ir.function import Assign, Const, For, Load, Source, Store

RNG = np.random.default_rng(0)
ARGS = {
    "x": RNG.normal(size=6),
    "y": RNG.normal(size=6),
    "m": RNG.normal(size=(4, 6)),
    "s": RNG.normal(size=(4, 4)),
    "t": RNG.normal(size=(2, 3, 4)).astype(np.float32),
    "k": np.array([3, 0, -1, 2, 3, 1], np.int32),
    "n": 3,
}
HEADER = """\
import functools, itertools, math
import numpy as np
from numpy.lib.stride_tricks import as_strided
GRID = np.linspace(0, 1, 6) ** 2
def bump(a):
    a += 1
    return a
def unit(v):
    size = np.linalg.norm(v)
    if size == 0:
        return v
    return v / size
def halves(v):
    return v if len(v) == 1 else halves(v[::2]) - 2 * halves(v[1::2])
def parts(z):
    return z.real, z.imag
def radix_2(v):
    if len(v) == 1:
        return v.astype(complex)
    even, odd = radix_2(v[::2]), np.exp(-2j * np.pi * np.arange(len(v) // 2) / len(v)) * radix_2(v[1::2])
    return np.concatenate([even + odd, even - odd])
def f(x, y, m, s, t, k, n):
"""


def source(body):
    return Source("python", "k.py", HEADER + "".join(f"    {line}\n" for line in body.split("\n")))


RESULTS = [
    "x + y, 2 * m - x, m / (1 + x * x), -x ** 2, k // 2, k % 3 * 0.5, ~k, abs(m), t * 2, t + s[0], GRID * x",
    "x > 0, (x > 0) & (y < 0), ~(m > x), (x > 0) * y, (x > 0) + (y > 0), x[:, None] == x, [1, 2, 3] * x[:3]",
    "m @ x, s @ m, x @ y, s[0] @ m, t @ s, t @ s[0], t.mT @ t, k @ k, (m + 1) @ (m.T * 2), m.dot(x), np.dot(t, s)",
    "np.outer(x, k), np.inner(m, m), np.vdot(m, m), np.tensordot(t, t, ((0, 1), (0, 1))), np.tensordot(s, m, 1)",
    "np.einsum('ij,kj', m, m), np.einsum('ii', s), np.einsum('ii->i', s), np.einsum('...k,kl->l...', t, s)",
    "np.einsum('i,ij,j->', s[0], m, x), np.einsum('ijk->kj', t), np.einsum('ij,ij->ij', m, m), np.einsum('ji', m)",
    "m.T, t.transpose(1, 0, 2), np.transpose(t, (2, 0, 1)), np.swapaxes(t, 0, -1), np.moveaxis(t, 0, 2), x.T",
    "m.reshape(3, 8), m.reshape(-1), m.T.ravel(), t.reshape(6, 4) @ s, t.reshape(-1, 2), m.reshape(8, 3, order='F')",
    "m.flatten(), x.reshape(1, 6, 1).squeeze(), np.expand_dims(m, (0, 2)), m[:, 1:].reshape(10, 2).reshape(4, 5)",
    "x[1:], x[:-2], x[::-1], x[4:1:-2], x[-50:50], x[5:2], x[n:], x[:-n], m[1:, ::2], m[..., -1], t[1, ..., None]",
    "m[1:][1], m[:, 2][-1], m[::-1][1:3, 2], x[1:][::2][1], m[np.newaxis, :, 0], (x + y)[2:4], (m * 2)[1, 2]",
    "x[k], m[k], m[:, k], m[k, k], m[k[:, None], k], t[1, :, k], t[:, [0, 2], [1, 3]], x[[1, 1, 4]], x[np.arange(n)]",
    "x[x > 0], m[m > 0].sum(), m[s[0] > 0], len(x[y > 9]), x[x > 0].mean(), np.where(x > 0)[0], np.argwhere(m > 1)",
    "m.sum(), m.sum(0), t.sum(axis=(0, 2)), np.max(t, -1, keepdims=True), k.min(), np.prod(k[2:]), (m > 0).sum(1)",
    "m.mean(1), np.std(m), m.var(0, ddof=1), t.mean(keepdims=True), k.mean(), np.ptp(m, 1), np.average(m, 1, x * x)",
    "np.any(m > 1, 0), (x > -9).all(), np.count_nonzero(k), np.max(x[:0], initial=2), np.add.reduce(m), sum(m)",
    "x.argmax(), m.argmin(0), np.argmax(m), k.argmax(), np.argmax(np.log(x)), t.argmax(-1, keepdims=True)",
    "np.cumsum(x), m.cumsum(0), np.cumsum(m), np.cumprod(m, 1), np.maximum.accumulate(k), np.cumsum(x > 0)",
    "np.where(m > 0, m, 0), np.where(x > 0, 1, -1), np.clip(m, -1, x), x.clip(min=0), np.maximum(m, 0), np.sign(m)",
    "np.exp(t), np.log(x), np.tanh(k), np.round(m, 1), np.floor(m), np.trunc(x), np.hypot(x, y), np.power(2, x)",
    "np.arctan2(m, x), np.arctan(9 * x), np.arcsin(x / 2), np.arccos(np.sign(x)), math.atan2(0, -n), np.copysign(x, y)",
    "np.logaddexp(x, y), np.sinc(k), np.cbrt(x), np.fmax(np.log(x), y), np.nan_to_num(np.log(x)), np.arctanh(x / 3)",
    "np.heaviside(k, 0.5), np.isclose(x, y, 1), np.allclose(x, x), np.array_equal(x, y)",
    "np.less(x, y), np.reciprocal(x)",
    "np.select([x > 0.5, x > 0], [x, y], -1), np.nansum(np.log(x)), np.nanmean(np.log(m)), np.bitwise_xor(k, 5)",
    "np.add.outer(x, s[0]), np.subtract.outer(k, k), np.minimum.outer(x, y), np.multiply(x, y, dtype=np.float32)",
    "np.eye(3), np.eye(2, 4, 1, dtype=int), np.identity(n), np.tri(3), np.triu(m, 1), np.tril(t), np.diag(x, -1)",
    "np.diag(m), m.diagonal(2), np.trace(s), s[np.triu_indices(4, 1)], s[np.diag_indices(4)], m[np.ix_(k, [0, 2])]",
    "np.arange(5), np.arange(n, 9, 2), np.arange(5, 0, -2), np.arange(0, 1, 0.3), np.arange(4, dtype=x.dtype)",
    "np.linspace(0, x[0], 5), np.linspace(-1, 1, n, endpoint=False), np.linspace(0, 1, 4, retstep=True)[1]",
    "np.logspace(0, 2, 3), np.full((2, n), x[0]), np.full_like(m, x), np.ones([2, 3], 'f4'), np.zeros_like(k > 0)",
    "np.array([x, y]), np.array([[1, 2], [3, n]]), np.array([x[0], 2])",
    "np.array(range(n)), x.astype(int), np.float32(x)",
    "*np.meshgrid(x, s[0]), *np.meshgrid(k, x, indexing='ij'), np.mgrid[0:2, 1:4], *np.ogrid[:2, :3], np.mgrid[0:1:3j]",
    "np.indices((2, 3)), np.fromfunction(lambda i, j: i * n + j, (2, 3)), np.r_[0, x, 1:3], np.c_[x, y]",
    "np.concatenate([x, k]), np.concatenate((m, s), axis=1), np.stack([x, y], -1)",
    "np.vstack((m, x)), np.hstack([x, 1])",
    "np.column_stack((x, y)), np.dstack((m, m)), np.append(m, 1), *np.split(m, 3, axis=1), *np.array_split(x, 4)",
    "np.flip(m), np.flip(t, 1), np.fliplr(m), np.flipud(m), np.rot90(m), np.rot90(s, 3), np.broadcast_to(x, (2, 6))",
    "np.roll(x, 2), np.roll(m, -1, axis=0), np.roll(m, (1, n), (0, 1)), np.roll(m, 7), np.roll(x, k[0]), np.roll(x, 6)",
    "np.pad(x, 2), np.pad(m, ((0, 1), (2, 0)), constant_values=9), np.pad(m, 1, 'edge')",
    "np.pad(m, (2, 1), mode='wrap')",
    "np.pad(m, 2, 'reflect'), np.pad(x, (3, 1), 'symmetric'), np.pad(m, 1, constant_values=(7, 8))",
    "np.repeat(x, 2), m.repeat(n, 1), np.tile(x, 2), np.tile(m, (2, 1, 2)), np.kron(s, m), np.take(m, k, axis=1)",
    "np.diff(x), np.diff(m, 2, 0), np.gradient(x, 0.5), *np.gradient(m), np.trapezoid(y, x), np.cross(m[:, :3], x[3:])",
    "np.convolve(x, s[0]), np.convolve(x[:2], y, 'same'), np.convolve(x, s[1], 'same'), np.correlate(x, y[:3])",
    "np.correlate(s[0], x, 'same'), np.cov(m), np.cov(x), np.corrcoef(x, y), np.polyval([1, 2, 3], x), np.hanning(5)",
    "np.sort(m), np.argsort(k, kind='stable'), np.sort(np.log(x)), np.median(x), np.median(t, 1), np.sort(m, None)",
    "np.searchsorted(GRID, x), np.digitize(x, GRID), np.interp(x, GRID, y), np.interp(0.5, GRID, y)",
    "*np.histogram(m, 4), np.histogram(x, 3, (-1, 1), weights=y)[0], np.bincount(k + 1, x, minlength=5)",
    "np.linalg.norm(m), np.linalg.norm(m, axis=1), np.linalg.norm(x, 1), np.linalg.norm(s, np.inf)",
    "np.linalg.norm(k, 3)",
    "np.linalg.solve(s, m), np.linalg.solve(s, x[:4]), np.linalg.inv(s), np.linalg.det(s), np.linalg.cholesky(m @ m.T)",
    "np.linalg.matrix_power(s, n), np.linalg.multi_dot([s, m, x]), np.lib.stride_tricks.sliding_window_view(m, (2, 3))",
    "np.array([r @ x for r in m]), np.array([m[i] * i for i in range(n)]), sum(w * r for w, r in zip((1, 2), (x, y)))",
    "sum(m[i] for i in range(4)), np.stack([x * i for i in range(2)], 1), max(x[1:] - y[:-1]), 3 in k[1:], unit(x)",
    "np.percentile(x, 30), np.quantile(m, [0, 0.4, 1], axis=1), np.unique(k), np.isin(k, [1, 3]), np.vander(x, 3)",
    "*np.linalg.slogdet(s), *np.linalg.qr(m), *np.linalg.qr(m.T), np.polyfit(x, y, 2), np.diagflat(s[:2, :2])",
    "np.insert(x, 0, 7), np.insert(m, -1, s[0], axis=1), np.insert(x, n, y)",
    "np.delete(x, k[0]), np.delete(m, [0, 2], 1)",
    "np.block([[s, m], [m.T, np.eye(6)]]), *np.hsplit(m, [1, 4]), *np.vsplit(m, 2), *np.broadcast_arrays(x, m, 1)",
    "*np.unravel_index(t.argmax(), t.shape), np.apply_along_axis(unit, 0, m), np.apply_along_axis(np.sum, 1, t)",
    "np.arcsinh(m), np.arccosh(x + 2), np.float_power(k, 2), np.nanmax(np.log(m), 0), np.nanmin(np.log(x))",
    "math.prod(t.shape), math.factorial(n), math.isclose(x[0], y[0]), functools.reduce(np.dot, [s, m, x])",
    "*map(np.abs, (x, y)), np.array(list(map(max, x, y))), ([1, 2, n] + [4] * n)[::-2], halves(np.arange(8.0))",
    "*parts((x + 1j * y) ** 3 / (2 - 1j * k) - n), *parts(np.sqrt(x - 1j) * np.log(1j * y)), abs(complex(n, 4))",
    "*parts((x + 1j * y) ** y), *parts(np.power(1j * k, 2.5)), *parts(2 ** (x - 1j)), *parts((1j * k + 1) ** -n)",
    "*parts(np.sin(x + 1j * y) + np.cos(1j * x - y)), *parts(np.sinh(x - 1j) / np.cosh(y + 2j)), np.std(m + 1j * x, 0)",
    "*parts(np.tanh(900 * x + 1j * y) * np.tan(x + 1j)), *parts(np.linalg.solve(s, x[:4] + 1j))",
    "*parts(np.linalg.inv(s + 1j * s.T)), *np.linalg.lstsq(m.T, x, rcond=None)[:3], np.linalg.lstsq(m, s)[0]",
    "*parts((m * 1j + 1).T.conj() @ (s - 1j)), *parts(np.vdot(x + 1j, y * 1j)), *parts(np.where(x > 0, 1j, y).sum())",
    "*parts(np.fft.fft(m, axis=0)), *parts(np.fft.rfft(x, 5)), np.fft.irfft(np.fft.rfft(t)), np.fft.irfft(x + 1j, 7)",
    "*parts(np.fft.fftshift(np.fft.ifftn(t))), np.fft.ifftshift(x[1:]), np.fft.rfftfreq(5, 2), *parts(radix_2(s[0]))",
    "np.heaviside([0, 1], 0.5), np.diff(m, axis=0, prepend=0), np.diff(x, append=y), np.ediff1d(m), x[x > 0][5:3]",
    "np.linalg.pinv(m), np.linalg.pinv(m.T), sorted(x, reverse=True), np.vectorize(lambda a, b: max(a, b))(m, x)",
    "as_strided(m, (3, 2, 2, 3), (m.strides[0], 24, *m.strides)), as_strided(m, (4, 9), (32, 8)), m.reshape(-2, 3)",
    "x + bump(x), x * 2 + bump(x), x if y[0] > 0 else y, unit(0 * x), x.dtype == np.float64, t.shape[:-1][-1]",
]
BODIES = [
    "x[1:] = x[:-1]\ny[:-1] += y[1:]\nm[::-1] = m\ns += s.T",
    "for i in range(4):\n    s[:] = np.minimum(s, s[:, i, None] + s[i])\nm[:] = m[::-1] - m[0]",
    "x[:] = 2\nm[1] = y\nm[:, 0] *= s[0]\nt[..., 1:3] = 0\nk[::2] = y[:3] * 3\ns /= s[0]\ny -= y[0]",
    "x[x > 0] = 0\ny[x < 0] += 1\nm[m < 0] = np.exp(m[m < 0]) * n\nmask = k != 0\nk[mask] = 7 // k[mask]",
    "m[s[0] > 0] = x\ny[x > 0] = np.arange(6)[x > 0] * 2\nm[:, k > 1] *= 2",
    "x[k] = y\ny[k] += 1\nm[[0, 1]] = m[[1, 0]]\nnp.add.at(s, (k, k), x)\nk[k] = 0",
    "np.add(x, 1, out=x)\nnp.multiply(x, y, y)\nnp.matmul(s, s, out=s)\nnp.sqrt(m, where=m > 0, out=m)\nt.fill(2)",
    "np.fill_diagonal(s, x[:4])\nnp.copyto(m, y)\nnp.clip(x, 0, 1, out=x)\ny.sort()\nnp.sum(s, 0, out=t[0, 0])",
    "v = m[1:3, ::2]\nv *= 2\nv[0, 1] = 9\nflat = s.ravel()\nflat[5] = 0",
    "m.T.ravel()[0] = 7\nm[:, 0].reshape(2, 2)[1] = 3",
    "d = x - y\nx[0] = 5\ne = d * 2\ne[1] = 0\nold = y.copy()\ny += 1\nreturn d, e, old",
    "for row in m:\n    row -= row.mean()\nfor i, column in enumerate(m.T):\n    x[i] = column @ column",
    "for i in range(4):\n    for j in range(i):\n        s[i, j] -= s[i, :j] @ s[:j, j]\n    s[i, i + 2:] /= 2",
    "for i in range(1, 6):\n    x[:i] += x[:i][::-1] * y[i]\n    z = np.zeros(i)\n    z[-1] = 1\n    y[:i] += z",
    "for i in range(0, 6, 4):\n    y[i:i + 4] = np.cumsum(x[i:i + 4])\nreturn x[k[1]:k[0]].sum(), x[k[2]:], m[:k[3]]",
    "for _ in range(n):\n    x = x + y\nx[0] = 0\nreturn x",
    "for _ in range(n):\n    x[0] += 1\n    x = x * 2\nreturn x",
    "for _ in range(n - 3):\n    x = x * 2\nx[0] = 7\nreturn x",
    "for _ in range(n):\n    y[1:] = x[:-1] + 1\n    x, y = y, x\nreturn x",
    "while x[0] < 9:\n    y[:] = x + 2\n    spare = x\n    x = y\n    y = spare\nreturn x",
    "for i in range(9):\n    y[:] = x + 1\n    if y[0] > 4:\n        break\n    x, y = y, x\nreturn x - y, i",
    "z = 0 * x\nfor i in range(2, 16, 2):\n    z[:] = 2 * y - x + i\n    x, y, z = y, z, x\nreturn y",
    "for _ in range(70):\n    x, y = y * 0.5, x\nreturn x, y",
    "for _ in range(70):\n    old = x\n    x = np.tanh(x)\n    change = x - old\nreturn change",
    "total = 0\nbest = np.inf\nfor row in m:\n    total += row\n    best = np.minimum(best, row)\nreturn total, best",
    "v = k\nfor _ in range(70):\n    v = v / 2\nreturn v * 2.0 ** 70",
    "last = None\nfor row in m:\n    if last is not None:\n        x += row - last\n    last = row.copy()",
    "if x[0] > 0:\n    v = x + 1\nelse:\n    v = y\nif n > 2:\n    m = m.T\nreturn v, m",
    "v = x\nwhile len(v) > 1:\n    v = v[1:] - v[:-1]\nreturn v",
    "while x.sum() < 3 and len(x) > 1:\n    x = x[x > x.min()] + 0.1\n    x[0] += 0.1\nreturn x",
    "if y[0] < 9:\n    m = m[1:]\nreturn m * 2",
    "width = 1\nwhile width < 6:\n    x[:] = x.reshape(-1, width)[:, ::-1].ravel()\n    width *= 3 if width > 1 else 2",
    "width = 1\nwhile width < 4:\n    s = s.reshape(-1, 2 * width) + width\n    width *= 2\nreturn s",
    "v = x\nfor w, b in [(m, 1), (s, 2), (m.T, y)]:\n    v = np.maximum(w @ v + b, 0)\nreturn v",
    "steps = [x]\nfor _ in range(n):\n    steps.append(steps[-1] * 2 + y)\nreturn np.array(steps)",
    "def slope(v, h=n):\n    return m.T @ (m @ v) * h\nscaled = lambda v: v * n\nreturn slope(scaled(x))",
    "a, b, *rest = m\nreturn a + b, rest[1], np.zeros((*s.shape, 2)), np.ones(t.shape[1:] + (1,))",
    "for i, j in itertools.product(range(4), range(1, n)):\n    x[i] += m[i, j]",
    "for at in np.ndindex(s.shape):\n    s[at] += 1",
    "for i, j in itertools.product(range(4), repeat=2):\n    if s[i, j] > 1:\n        break\nreturn i, j",
    "for v in x:\n    if v > n:\n        break\nelse:\n    y += 1\nwhile n:\n    break\nelse:\n    y += 2",
    "global GRID\nif n > 5:\n    print(x)\nwith np.errstate(all='ignore'):\n    x /= GRID",
    "z = 0\nwhile abs(z) < 9:\n    z = z * z + complex(x[0], 2)\n    z += 1j\nreturn parts(z)",
    "z, w = x, np.zeros(6, complex)\nfor i in range(70):\n    w[1:] += z[:-1]\n    z = z * 1j\nreturn parts(w + z)",
    "z, w = x + 1j, y * 1j\nfor v in (z * 2)[:n]:\n    z, w = w * v, z\n    w[0] = 2\nreturn *parts(w), *parts(z)",
    "state = x, y, 0\nfor _ in range(70):\n    state = state[1], state[0] * 0.9, state[2] + 1\nreturn state",
    "p = [x, m]\nfor _ in range(70):\n    p = [q - 0.01 * q for q in p]\nreturn p[0], p[1]",
    "p = {'w': m, 'b': 2}\nfor _ in range(70):\n    p['b'] += 1\n    p['w'] = p['w'] * 0.99\nreturn p['w'] + p['b']",
    "p = dict(a=x, b=y)\ng = {key: v * 2 for key, v in p.items()}\nfor key in p:\n    p[key] -= g.get(key, 0)",
    "p = {}\nfor i in range(n):\n    p[i] = x * i\nreturn p[2], 1 in p, 'a' in p",
    "for di, dj in ((0, 1), (1, 0)):\n    s[:3, :3] += m[di:3 + di, dj:3 + dj]",
]


@pytest.mark.parametrize("body", [f"return {each}" for each in RESULTS] + BODIES, ids=lambda body: body[:50])
def test_like_numpy(body):
    assert_like_numpy(source(body), "f", ARGS)


ERRORS = {
    "return x + s": r"do not broadcast together: \(6,\) and \(4, 4\)",
    "return m @ m": "do not fit this product",
    "x[1:] = y": "does not fit the shape",
    "return m.reshape(5, 5)": "cannot take the shape",
    "return np.diff(m, axis=2)": "no such axis",
    "return np.stack([x, 1.0], -1)": "cannot be stacked",
    "p = q = {'a': 1}; p['a'] = 2": "has other names",
    "return {'a': x}['b']": "no key 'b'",
    "return m.sum(2)": "there is no axis 2",
    "return x[1:][5]": "out of range",
    "return x[:3][k]": "out of range",
    "return x[s[0] > 0]": "this mask does not have the shape",
    "return x[:k[0]] + y[:k[3]]": "do not broadcast together",
    "return x[:k[1]].max()": "max of nothing",
    "k += x": "does not put a result of float64 into an array of int32",
    "return np.linalg.solve(0 * s, x[:4])": "singular",
    "return np.pad(x, 1, 'median')": "out of reach",
    "return 1 if x > 0 else 2": r"write .any\(\) or .all\(\)",
    "x[:] = x * 1j": "not a complex value",
    "GRID[1:] = 0": "made outside the function",
    "while x[0] < 9: x = np.append(x + 1, 0)": "changes its shape",
    "z = x * 1\nwhile x[0] < 9: z[:] = x + 1; x = z; y += z - x": "may be the same array",
    "first = x\nwhile y[0] < 9: x += 1; x = first; y += 1": "may be the same array",
    "kept = []\nfor _ in range(n): kept.append(x); x += 1\nreturn np.array(kept)": "may be the same array",
}


@pytest.mark.parametrize("body", ERRORS)
def test_errors_name_the_line(body):
    with pytest.raises(BadInput, match=ERRORS[body]) as error:
        run_function(programs.python(source(body).text, "f", **ARGS), ARGS)
    assert error.value.details["line"] == HEADER.count("\n") + min(body.count("\n"), 1) + 1


def local_arrays(function):
    return [array for array in function.arrays if array.role == "local"]


@pytest.mark.parametrize(
    ("body", "temporaries"),
    [
        ("d = x - y\ne = d * d\ny[:] = np.exp(e) + 1", 0),
        ("d = x - y\nreturn d.sum() + d.max()", 1),
        ("for i in range(4):\n    s[i + 1:, i + 1:] -= np.outer(s[i + 1:, i], s[i, i + 1:])", 0),
        ("for i in range(1, 4):\n    m[i] += m[i - 1]\nx[1::2] = x[::2]", 0),
        ("x[1:] = x[:-1]", 1),
        ("for _ in range(n):\n    y[1:] = x[:-1]\n    x, y = y, x", 0),
        ("return t.reshape(6, 4) @ s + m.ravel()[:, None].sum()", 2),
    ],
)
def test_nests_are_affine_and_temporaries_few(body, temporaries):
    function = programs.python(source(body).text, "f", **ARGS)
    assert len(local_arrays(function)) == temporaries
    for statement in walk.statements(function.body):
        assert isinstance(statement, For | Assign | Store)
        parts = [statement, *walk.parts(*walk.operands(statement))]
        indexes = [at for part in parts if isinstance(part, Load | Store) for at in part.index]
        assert all(linear(at) for at in (walk.operands(statement) if isinstance(statement, For) else indexes))


def test_reading_does_not_grow_with_the_sizes():
    def statements(size):
        a = np.broadcast_to(np.float32(1), (size, size))
        function = programs.python("import numpy as np\ndef f(a): return np.tril(a @ a.T).std(0)[::2]", a=a)
        assert all(loop.start == Const(0) for loop in walk.loops(function.body))
        return len(list(walk.statements(function.body)))

    assert statements(8) == statements(4096)


def test_product_loop():
    args = {"x": np.array([[1, 2, 3], [4, 5, 6]]), "y": np.zeros(2, int)}
    case = programs.source_of(CASES / "product_loop.py")
    assert run_function(assert_like_numpy(case, "row_sums", args), args).arrays["y"].tolist() == [6, 15]


@pytest.mark.parametrize("batch", range(2))
def test_random_programs(batch):
    for seed in range(batch * 30, batch * 30 + 30):
        source, args = array_programs.random_array_program(seed, (1, 2, 3, 5) if seed % 2 else (3,), dtype=np.float64)
        assert_like_numpy(source, "f", args)


@pytest.mark.parametrize("name", array_programs.SHAPES)
def test_examples_are_proved_and_match_numpy(name):
    args = array_programs.seeded(array_programs.SHAPES[name])
    result = meshloom.compile(EXAMPLES_DIR / f"{name}.py", args=args)
    assert meshloom.certify(result.design).verdict == "proved"
    (expected,), _ = programs.cpython(programs.example_source(name), name, args)
    np.testing.assert_allclose(result.simulate().outputs["result"], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", scientific.PROGRAMS)
def test_scientific_programs(name):
    source, args = scientific.program(name)
    assert_like_numpy(source, name, args, 1e-5 if name == "transformer_block" else 1e-9)


def test_a_count_of_steps_is_rounded_as_python_rounds_it():
    @meshloom.kernel
    def advance(x, end, dt):
        for _ in range(int(end / dt)):
            x += 1

    assert advance.compile(np.zeros(4), 0.3, 0.1).simulate().outputs["x"].tolist() == [2] * 4
