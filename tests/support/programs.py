"""The examples with seeded arguments, the seven loops, and CPython as a reference."""

import copy
import math

import numpy as np
from support.paths import EXAMPLES_DIR
from support.random_programs import random_loop as random_loop
from support.random_programs import random_nest as random_nest

from meshloom.frontend.functions import read_function
from meshloom.ir.function import Source

# name: (arguments, result)
SEVEN_LOOPS = {
    "sum": ({"n": 1000}, 500501),
    "affine": ({"n": 30}, 360309481165620),
    "affine_deep": ({"n": 20}, 5411114491293196),
    "mul_chain": ({"n": 12}, 550398467300832342),
    "no_carry": ({"n": 1000}, 7001),
    "select": ({"n": 1000}, -987),
    "argmax": ({"x": 3}, 83),
}


def _floats(rng, *shape, low=-1.0, high=1.0):
    return rng.uniform(low, high, shape).astype(np.float32)


def _integers(rng, size, low, high):
    return rng.integers(low, high, size, dtype=np.int32)


def _sparse(rng, n):
    rows = max(n // 8, 1)
    starts = np.concatenate([[0], np.sort(rng.integers(0, n + 1, rows - 1)), [n]]).astype(np.int32)
    return {"starts": starts, "columns": _integers(rng, n, 0, rows), "values": _floats(rng, n), "x": _floats(rng, rows)}


# Each takes a generator and about how many elements the largest array should have.
_ARGUMENTS = {
    "dot": lambda rng, n: {"x": _floats(rng, n), "y": _floats(rng, n)},
    "saxpy": lambda rng, n: {"a": 2.5, "x": _floats(rng, n), "y": _floats(rng, n)},
    "outer": lambda rng, n: {"a": _floats(rng, math.isqrt(n)), "b": _floats(rng, n // math.isqrt(n))},
    "tpchq6": lambda rng, n: {
        "date": _integers(rng, n, 8400, 9500),
        "quantity": _integers(rng, n, 1, 51),
        "discount": _integers(rng, n, 0, 11),
        "price": _integers(rng, n, 90, 1000),
    },
    "black_scholes": lambda rng, n: {
        "spot": _floats(rng, n, low=80, high=120),
        "strike": _floats(rng, n, low=80, high=120),
        "years": _floats(rng, n, low=0.5, high=2),
        "rate": 0.03,
        "volatility": 0.25,
    },
    "gda": lambda rng, n: {
        "x": _floats(rng, max(n // 16, 1), 16),
        "label": _integers(rng, max(n // 16, 1), 0, 2),
        "mean0": _floats(rng, 16),
        "mean1": _floats(rng, 16),
    },
    "kmeans": lambda rng, n: {"points": _floats(rng, max(n // 8, 1), 8), "centres": _floats(rng, 4, 8)},
    "fir": lambda rng, n: {"x": _floats(rng, max(n, 8)), "taps": _floats(rng, 8)},
    "stencil": lambda rng, n: {"grid": _floats(rng, max(math.isqrt(n), 3), max(n // math.isqrt(n), 3))},
    "histogram": lambda rng, n: {"values": _integers(rng, n, 0, 64), "bins": 64},
    "spmv": _sparse,
    "prefix_sum": lambda rng, n: {"x": _integers(rng, n, -100, 100)},
    "softmax": lambda rng, n: {"x": _floats(rng, n, low=-4, high=4)},
    "layer_norm": lambda rng, n: {
        "x": _floats(rng, max(n // 64, 1), 64),
        "gain": _floats(rng, 64),
        "bias": _floats(rng, 64),
    },
}
EXAMPLES = list(_ARGUMENTS)
INTEGER_EXAMPLES = ["tpchq6", "histogram", "prefix_sum"]


def source_of(path):
    return Source("python" if path.suffix == ".py" else "logos", path.name, path.read_text(encoding="utf-8"))


def example_source(name):
    return source_of(EXAMPLES_DIR / f"{name}.py")


def example_arguments(name, size=256, seed=0):
    return _ARGUMENTS[name](np.random.default_rng(seed), size)


def example(name, size=256, seed=0):
    """The function and its arguments."""
    args = example_arguments(name, size, seed)
    return read_function(example_source(name), None, args), args


PUBLISHED_CYCLES = dict(zip(SEVEN_LOOPS, (6999, 209, 139, 83, 1005, 6999, 895), strict=True))
"""The seven loops' modelled cycles in the LOGOS project's Plasticine report."""


def seven_loop(name):
    """The function, its arguments and its result."""
    args, result = SEVEN_LOOPS[name]
    return read_function(source_of(EXAMPLES_DIR / "loops.lg"), name, args), args, result


def python(text, fn=None, **args):
    return read_function(Source("python", "kernel.py", text), fn, args)


def logos(text, fn=None, **args):
    return read_function(Source("logos", "kernel.lg", text), fn, args)


def cpython(source, fn, args):
    """Really executes the source. Gives the returned values as a tuple, and the arguments as the call left them."""
    scope, args = {}, copy.deepcopy(args)
    exec(source.text, scope)
    returned = scope[fn](**args)
    return () if returned is None else returned if isinstance(returned, tuple) else (returned,), args
