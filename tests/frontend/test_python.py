"""The Python front end means what CPython means."""

import math

import numpy as np
import pytest
from support import programs

from meshloom.errors import BadInput
from meshloom.frontend.functions import read_callable, read_function
from meshloom.frontend.reference import run_function
from meshloom.ir.function import Source

HEADER = "import math\nimport numpy as np\nfrom math import sqrt as root\nN, HALF = 4, 1 / 2\nTABLE = [3, 1, 4, 1]\n"
X = np.array([3, -1, 4, -1, 5, 9, -2, 6])
M = np.arange(12.0).reshape(3, 4) - 5


def assert_like_cpython(source, fn, args, tolerance=1e-12):
    function = read_function(source, fn, args)
    outcome = run_function(function, args)
    returned, after = programs.cpython(source, fn, args)
    for ours, theirs in zip(outcome.returned(function), returned, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        if np.asarray(theirs).dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            assert np.array_equal(ours, theirs)
    for name, value in after.items():
        np.testing.assert_allclose(outcome.arrays.get(name, args[name]), value, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", programs.EXAMPLES)
@pytest.mark.parametrize("size", [1, 301])
def test_examples(name, size):
    assert_like_cpython(programs.example_source(name), name, programs.example_arguments(name, size), 1e-4)


@pytest.mark.parametrize("batch", range(6))
def test_random_nests(batch):
    for seed in range(batch * 50, batch * 50 + 50):
        source, args = programs.random_nest(seed, exits=seed % 2, floats=seed % 3 == 0)
        assert_like_cpython(source, "f", args, 0)


BODIES = [
    "return n // -3, n % -3, -n // 2, ~n, n << 70, n >> 1, n ** 5, 2 ** -2, n / 2, divmod(-n, 4)[1]",
    "return 7.5 // -2, 7.5 % -2, round(2.5 + n), round(-0.5 - n), int(-2.7 * n), math.ceil(n / 3), math.floor(-n / 3)",
    "return n and 5, 0 or n, not n, 1 < n <= 7 != 8, n in (1, 7), n not in (1, 2), (n > 2) + (n > 3), bool(n) & True",
    "return root(n), math.log(n, 2), np.tanh(n), math.hypot(n, 2), np.clip(n, 0, 3), np.sign(-n), math.tan(n), math.pi",
    "return x[-1], x[-n], x[n - 8], m[-1, -2], m[1][2], len(m[0]), m.shape[-1], m.size, m.ndim, TABLE[n % N] * HALF",
    "return sum(x), max(x), x.min(), np.sum(m[1]), sum(v * v for v in x if v > 0), min(n, 3, x[0]), abs(x[1])",
    "a, b = 0, 1\nfor _ in range(n):\n    a, b = b, a + b\nreturn a",
    "x[0], x[1] = x[1], x[0]\nx[2] += x[3]\nx[4] = 2.9\nm[1, 1] //= 2",
    "s = 0\nfor row in m:\n    for v in row:\n        s += v\nreturn s",
    "s = 0\nfor i, (p, q) in enumerate(zip(x, reversed(range(2, 20, 3))), 1):\n    s += i * p * q\nreturn s",
    "for i in range(n):\n    last = x[i]\nreturn last, i",
    "s = 0\nfor i in range(8):\n    if i:\n        s += x[i] * before\n    before = x[i]\nreturn s",
    "if n > 3:\n    v = 1\nelse:\n    v = 2.5\nreturn v",
    "s = 0\nfor i in range(1, 5):\n    for j in range(20, i, -i):\n        s += j\nreturn s",
    "s = 0\nfor i in range(5):\n    s += i\n    i = 10\n    s += i\nreturn s, i",
    "i = 0\nwhile i + 1 < n:\n    i += 2\n    x[i] = i\nreturn i",
    "i = n\nwhile i >= 0:\n    x[i] += x[i - 1]\n    i -= 3\nreturn i",
    "steps = 0\nwhile n != 1:\n    n = n // 2 if n % 2 == 0 else 3 * n + 1\n    steps += 1\nreturn steps",
    "i = 0\nwhile True:\n    i += 1\n    if x[i] < 0:\n        continue\n    if x[i] > 5:\n        return i, x[i]",
    "for i in range(3):\n    for j in range(4):\n        if m[i, j] > 0:\n            return i * 4 + j\nreturn -1",
    "out = []\nfor v in x:\n    if v > 0:\n        out.append(v * 2)\nreturn out, len(out), out[-1]",
    "out = []\nwhile n:\n    out.append(n % 2)\n    n //= 2\nreturn out.pop(), out",
    "return [[i * j for j in range(3)] for i in range(n)]",
    "t = [0] * n\nfor i in range(n):\n    t[i] = x[i] / 2\nreturn t",
    "s = 0\nfor i in range(3):\n    t = np.zeros(2)\n    t[i % 2] += 1\n    s += t[0] - 2 * t[1]\nreturn s",
    "y = x\nz = x.copy()\ny[0] = 100\nreturn z, np.ones_like(m), np.full((2, n), 3), np.array([1, 2.5])",
    "row = m[1]\nrow[0] = 8\nreturn row",
    (
        "k = 0\nout = np.zeros(24, dtype=int)\nfor i in range(3):\n    for v in x:\n        out[k] = v + i\n"
        "        k += 1\nreturn out, k"
    ),
    "return x[0] + bump(x) + x[0], n < 0 and bump(x), bump(x, by=2) if n else 0",
    "i = 0\nwhile bump(x) < 9:\n    i += 1\nreturn i",
    "if n > 9:\n    return np.zeros(2)\nreturn np.ones(2)",
    "best = float('inf')\nfor v in x[1:]:\n    best = min(best, v)\nreturn best, -float('inf') < best",
    "return sum(x[::-1]), np.sum(x[-5:]), max(x[1:-n + 5:2]), len(x[5:2]), len(x[50:]), np.dot(x[:4], x[-1:-5:-1])",
    "return sum(p * q for p, q in zip(x[1:], x[:-1])), sum(x[n:-99:-3]), sum(x[-99:n]), x.dot(x), m.mean(), np.max(m)",
    "return max(v for v in x if v < 0), min(abs(v) + 2 for v in x), m.sum(), max(range(n)), np.asarray(x)[0]",
    "return any(x), all(x), all(v < 9 for v in x), any(x[i] > 8 for i in range(99)), any(v > 9 for v in x)",
    "return n in x, 9 in x, 6.0 in m, n not in range(9), 2 in [1, 2], m.shape == (3, 4), x.shape != m.shape",
    "s = 0\nfor di, dj in ((0, 1), (1, 0)):\n    s += m[1 + di, 2 * dj]\nreturn s",
    "import sys\nfrom math import tau\nreturn sys.maxsize, tau, np.iinfo(np.int8).min, np.finfo(np.float64).eps",
    "return np.logical_and(n, 0), np.logical_or(n, 0), np.logical_not(n), np.mod(-n, 3), np.divide(n, 2), np.add(n, 1)",
    "return [int(math.log10(10 ** i)) for i in range(18)], [int(np.log2(2.0 ** i)) for i in range(60)], math.log2(n)",
    "return math.log1p(n * 1e-20) * 1e20, math.expm1(n * 1e-20) * 1e20, math.sinh(n * 1e-20) * 1e20, math.log1p(n)",
    "n = n * 3 % 11\n" * 600 + "if n > 3:\n    return 1\nreturn 0",
    "return " + " + ".join(f"x[{k % 8}]" for k in range(400)),
]


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body[:40])
def test_constructs(body):
    helper = "def bump(a, by=1):\n    a[0] += by\n    return a[0]\n"
    text = HEADER + helper + "def f(x, m, n):\n" + "".join(f"    {line}\n" for line in body.split("\n"))
    assert_like_cpython(Source("python", "k.py", text), "f", {"x": X, "m": M, "n": 7})


def test_the_file_is_never_executed(tmp_path):
    mark = tmp_path / "ran"
    function = programs.python(f"open({str(mark)!r}, 'w')\ndef f(n):\n    return n + 1\n", n=1)
    assert run_function(function, {}).returned(function) == (2,)
    assert not mark.exists()


def _halved(value):
    return value / 2


def test_a_live_function_brings_its_constants_and_helpers():
    weights, offset = np.array([1, 2, 3]), np.float32(0.5)

    def kernel(x, scale=weights.size):
        """A docstring
        that is not indented."""
        total = offset
        for i in range(3):
            total += _halved(x[i]) * weights[i] + math.sqrt(scale)
        return total

    function = read_callable(kernel, {"x": X})
    assert run_function(function, {"x": X}).returned(function) == (pytest.approx(kernel(X)),)
    with pytest.raises(BadInput, match="index 2 is out of range") as error:
        run_function(read_callable(kernel, {"x": X[:2]}), {"x": X[:2]})
    assert error.value.details["line"] == kernel.__code__.co_firstlineno + 5
    with pytest.raises(BadInput, match="write it with def"):
        read_callable(lambda x: x, {"x": 1})
