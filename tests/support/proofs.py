"""Designs of every shape that the equivalence checker has an argument for, and ways to spoil one."""

from functools import cache

import bitwuzla
import numpy as np
from msgspec.structs import replace
from support import faults, programs
from support.kernels import target_named

from meshloom.ir.workload import Options
from meshloom.mapping.rdu.cells import map_function
from meshloom.verify.equivalence import smtlib


def _integers(*shape, high=50):
    return np.random.default_rng(sum(shape)).integers(0, high, shape).astype(np.int32)


def _floats(*shape):
    return _integers(*shape).astype(np.float32)


# name: (parameters, body, arguments, options)
SHAPES = {
    "recurrence": ("n", "s = 1\nfor i in range(n):\n s = (3 * s + i) % 1009\nreturn s", {"n": 30}, {}),
    "sum": ("n", "s = 1\nfor i in range(n):\n s += i * i\nreturn s", {"n": 300}, {"par": 3, "lanes": 4}),
    "product": ("n", "s = 1\nfor i in range(n):\n s *= 1 - 2 * (i % 3 % 2)\nreturn s", {"n": 99}, {"par": 4}),
    "guarded maximum": (
        "x",
        "m = 0\nfor i in range(len(x)):\n if x[i] % 2 == 0:\n  if x[i] > m:\n   m = x[i]\nreturn m",
        {"x": _integers(90)},
        {"par": 2, "tile": (16,)},
    ),
    "last value": (
        "x",
        "k = -1\nfor i in range(len(x)):\n if x[i] < 9:\n  k = i + x[i]\nreturn k",
        {"x": _integers(90)},
        {"par": 3, "tile": (8,), "lanes": 4},
    ),
    "argmin": (
        "x",
        "best = 99.0\nk = 0\nfor i in range(len(x)):\n if x[i] < best:\n  best = x[i]\n  k = i\nreturn k",
        {"x": _floats(90)},
        {"par": 3, "tile": (8,), "lanes": 4},
    ),
    "guarded argmax": (
        "x",
        "best = k = -1\nfor i in range(len(x)):\n"
        " if i % 3 != 1 and x[i] // 4 > best:\n  best = x[i] // 4\n  k = i\nreturn k",
        {"x": _integers(90)},
        {"par": 2, "tile": (8,), "lanes": 4},
    ),
    "float sum": ("x", "s = 0.5\nfor v in x:\n s += v * v\nreturn s", {"x": _floats(90)}, {"par": 2, "tile": (16,)}),
    "sum in tiles": (
        "m",
        "s = 0\nfor i in range(7):\n for j in range(20):\n  s += m[i, j]\nreturn s",
        {"m": _integers(7, 20)},
        {"par": 2, "tile": (3, 8)},
    ),
    "while": (
        "n",
        "c = 0\nwhile n != 1:\n n = n // 2 if n % 2 == 0 else 3 * n + 1\n c += 1\nreturn c",
        {"n": 27},
        {},
    ),
    "in place": (
        "x, y",
        "for i in range(2, len(x) - 3):\n y[i] = 3 * x[i + 1] + y[i]",
        {"x": _integers(75), "y": _integers(76)},
        {"par": 2, "tile": (16,), "lanes": 4},
    ),
    "guarded store": (
        "x, y",
        "for i in range(len(x)):\n if x[i] > 20:\n  y[i] = x[i]",
        {"x": _integers(70), "y": _integers(71)},
        {"par": 2, "tile": (16,)},
    ),
    "transpose": (
        "m, t",
        "for i in range(9):\n for j in range(14):\n  t[j, i] = m[i, j]",
        {"m": _integers(9, 14), "t": _integers(14, 9)},
        {"par": 2, "tile": (4, 4)},
    ),
    "line buffer": (
        "m, t",
        "for i in range(1, 19):\n for j in range(8):\n  t[i, j] = m[i - 1, j] + m[i + 1, j]",
        {"m": _integers(20, 8), "t": _integers(20, 9)},
        {"par": 2, "tile": (3,)},
    ),
    "fused": (
        "x, y",
        "t = np.zeros(len(x))\nfor i in range(len(x)):\n t[i] = x[i] * 2.0\n"
        "for i in range(len(x)):\n y[i] = t[i] + 1.0",
        {"x": _floats(700), "y": _floats(701)},
        {"par": 1, "tile": (16,)},
    ),
    "through memory": (
        "x",
        "for i in range(1, len(x)):\n x[i] = (x[i * 7 // 8] + x[i]) % 97",
        {"x": _integers(40)},
        {},
    ),
    "histogram": (
        "x, h",
        "for i in range(len(x)):\n h[x[i]] += 1",
        {"x": _integers(60, high=3), "h": _integers(3)},
        {"tile": (16,)},
    ),
    "two phases": (
        "x",
        "s = 0\nfor i in range(len(x)):\n s += x[i]\nfor i in range(len(x)):\n x[i] = s - x[i]",
        {"x": _integers(64)},
        {"par": 2, "tile": (16,)},
    ),
}


def function_of(parameters, body, arguments):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    return programs.python(f"import numpy as np\ndef f({parameters}):\n{lines}", **arguments)


def mapped(function, arguments, target="plasticine", **options):
    return map_function(function, target_named(target), Options(**options), arguments)


@cache
def shape(name):
    """The design and its arguments."""
    parameters, body, arguments, options = SHAPES[name]
    return mapped(function_of(parameters, body, arguments), arguments, **options), arguments


def spoiled(design, kind, change, where=lambda record: True, everywhere=False):
    """The design with `change(record)`, a dict of fields, made to the first record of a kind, or to all."""
    paths = [path for path, each in faults.walk(design.phases, ("phases",)) if isinstance(each, kind) and where(each)]
    assert paths, f"the design has no such {kind.__name__}"
    for path in paths if everywhere else paths[:1]:
        record = faults.get(design, path)
        design = faults.put(design, path, replace(record, **change(record)))
    return design


def opinion(design, milliseconds=0):
    """Bitwuzla's answer to a design's exported obligations: sat, unsat, or unknown once a time limit is past."""
    options = bitwuzla.Options()
    options.set(bitwuzla.Option.TIME_LIMIT_PER, milliseconds)
    parser = bitwuzla.Parser(bitwuzla.TermManager(), options)
    parser.parse(smtlib(design), True, False)
    return str(parser.bitwuzla().check_sat())
