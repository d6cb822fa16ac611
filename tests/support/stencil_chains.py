"""Seeded random NumPy kernels that pass images through stencils: in a chain, or round a time loop."""

import random

import numpy as np


def stencil_chain(seed, rows=40, columns=32):
    """The source of a function `f`, and its arguments."""
    rng = random.Random(seed)
    lines = _time_loop(rng, rows, columns) if seed % 2 else _chain(rng, rows, columns)
    values = np.random.default_rng(seed).uniform(-1, 1, (2, rows, columns)).astype(np.float32)
    return "def f(a, b):\n" + "".join(f"    {line}\n" for line in lines), {"a": values[0], "b": values[1]}


def _window(rng, name, shape, size):
    corner = [rng.randint(0, whole - part) for whole, part in zip(shape, size, strict=True)]
    return f"{name}[{', '.join(f'{low}:{low + part}' for low, part in zip(corner, size, strict=True))}]"


def _mixed(rng, shapes, size):
    names = [*list(shapes)[-1:], *rng.choices(list(shapes), k=rng.randint(1, 2))]
    return " + ".join(f"{rng.choice((0.25, 0.3, -0.3))} * {_window(rng, name, shapes[name], size)}" for name in names)


def _chain(rng, rows, columns):
    shapes, size = {"a": (rows, columns)}, (rows, columns)
    for stage in range(rng.randint(1, 3)):
        size = size[0] - rng.randint(0, 2), size[1] - rng.randint(0, 2)
        yield f"t{stage} = {_mixed(rng, shapes, size)}"
        shapes[f"t{stage}"] = size
    size = size[0] - rng.randint(1, 2), size[1] - 1
    yield f"{_window(rng, 'b', (rows, columns), size)} = {_mixed(rng, shapes, size)}"


def _time_loop(rng, rows, columns):
    yield f"for step in range({rng.randint(4, 7)}):"
    for written, read in ("ba", "ab"):
        size = rows - rng.randint(1, 2), columns - rng.randint(0, 2)
        if rng.random() < 0.25:
            yield f"    {written}[{rng.choice((0, rows - 1))}] = 0.1 * step"
        own = _window(rng, written, (rows, columns), size)
        yield f"    {own} {rng.choice(('=', '=', '-='))} {_mixed(rng, {read: (rows, columns)}, size)}"
