"""Seeded random whole-array programs, and the examples that are written in plain NumPy."""

import random

import numpy as np

from meshloom.ir.function import Source

SHAPES = {
    "row_softmax": {"x": (24, 40)},
    "rms_norm": {"x": (24, 40), "gain": (40,)},
    "attention": {"q": (2, 8, 16), "k": (2, 12, 16), "v": (2, 12, 16)},
    "swiglu": {"x": (8, 16), "gate": (16, 24), "up": (16, 24), "down": (24, 16)},
    "jacobi": {"grid": (18, 20)},
}


def seeded(shapes, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return {name: rng.uniform(-1, 1, shape).astype(dtype) for name, shape in shapes.items()}


class _Writer:
    """Writes expressions of a wanted shape. Their values stay near 1, and none is steep, so errors do not grow."""

    def __init__(self, seed, sizes, views):
        self.rng, self.sizes, self.views = random.Random(seed), sizes, views
        self.parameters, self.named, self.lines = {}, {}, []

    def shape(self, rank=None):
        return tuple(self.rng.choice(self.sizes) for _ in range(rank or self.rng.choice((1, 2, 2, 2, 3))))

    def name(self, shape):
        known = [name for name, own in (self.parameters | self.named).items() if own == shape]
        if known and self.rng.random() < 0.8:
            return self.rng.choice(known)
        self.parameters[name := f"a{len(self.parameters)}"] = shape
        return name

    def slices(self, shape):
        """A larger shape, and a subscript of it that has the wanted one."""
        whole, parts = [], []
        for size in shape:
            larger = self.rng.choice([each for each in self.sizes if each >= size] or [size])
            step = self.rng.choice([step for step in (1, 1, 1, -1, 2, -2) if (size - 1) * abs(step) < larger])
            low = self.rng.randint(0, larger - 1 - (size - 1) * abs(step))
            first = low if step > 0 else low + (size - 1) * -step
            stop = first + size * step
            start = first - larger * (self.rng.random() < 0.3)
            whole.append(larger)
            parts.append(f"{start}:{stop if stop >= 0 else ''}:{step}")
        return tuple(whole), f"[{', '.join(parts)}]"

    def expression(self, shape, depth):
        if depth <= 0:
            return self.name(shape)
        rng, inner = self.rng, lambda shape: self.expression(shape, depth - self.rng.choice((1, 1, 2)))
        axis, size = rng.randrange(len(shape)), rng.choice(self.sizes)
        kinds = ["unary", "binary", "binary", "broadcast", "where", "reduce", "centre", "product", "transpose"]
        match rng.choice(kinds + ["slice", "slice", "reshape", "join", "scan", "move"] * self.views):
            case "unary":
                forms = ["np.tanh({})", "np.abs({})", "(-{})", "np.exp(-np.abs({}))", "np.sqrt({} ** 2 + 1)"]
                return rng.choice([*forms, "(0.5 * {} + 0.25)", "np.maximum({}, 0)"]).format(inner(shape))
            case "binary":
                forms = ["({} + {})", "({} - {})", "(np.tanh({}) * {})", "({} / (1 + {} ** 2))", "np.minimum({}, {})"]
                return rng.choice(forms).format(inner(shape), inner(shape))
            case "broadcast":
                return f"({inner(shape)} {rng.choice('+-*')} {self.name(shape[axis:])})"
            case "where":
                self.parameters[test := f"c{len(self.parameters)}"] = shape
                return f"np.where({test} > 0, {inner(shape)}, {inner(shape)})"
            case "reduce" if len(shape) < 3:
                larger = (*shape[: axis + 1], size, *shape[axis + 1 :])
                return f"{inner(larger)}.{rng.choice(['mean', 'max', 'min'])}(axis={axis + 1})"
            case "centre":
                return f"({inner(shape)} - {inner(shape)}.{rng.choice(['mean', 'max'])}({axis}, keepdims=True))"
            case "product":
                right = (size, shape[-1])
                return f"({inner((*shape[:-1], size))} @ {inner(right)} / {size})"
            case "transpose":
                return f"{inner(shape[::-1])}.T"
            case "slice":
                whole, subscript = self.slices(shape)
                return inner(whole) + subscript
            case "reshape":
                return f"{inner(tuple(rng.sample(shape, len(shape))))}.reshape({shape})"
            case "join" if shape[axis] > 1:
                cut = rng.randrange(1, shape[axis])
                parts = (inner((*shape[:axis], n, *shape[axis + 1 :])) for n in (cut, shape[axis] - cut))
                return f"np.concatenate([{', '.join(parts)}], {axis})"
            case "scan":
                return f"(np.cumsum({inner(shape)}, {axis}) / {shape[axis]})"
            case "move":
                return rng.choice(["np.flip({}, {})", "np.roll({}, 1, {})"]).format(inner(shape), axis)
        return inner(shape)

    def statement(self, indent, may_nest):
        rng, shape = self.rng, self.shape()
        kind = rng.choice(["name", "name", *["write", "write", "mask", "rebind", "swap", "loop"] * self.views])
        if kind == "name" and not indent:
            self.lines.append(f"{(name := f't{len(self.named)}')} = {self.expression(shape, 2)}")
            self.named[name] = shape
        elif kind == "mask":
            self.parameters[test := f"c{len(self.parameters)}"] = shape
            self.lines.append(f"{indent}{self.name(shape)}[{test} > 0] {rng.choice(['=', '*='])} 0.5")
        elif kind == "rebind":
            self.lines.append(f"{indent}{self.name(shape)} = 0.5 * {self.expression(shape, 2)}")
        elif kind == "swap":
            one, other = self.name(shape), self.name(shape)
            self.lines.append(f"{indent}{one}, {other} = {other}, {one}" if one != other else f"{indent}pass")
        elif kind == "loop" and may_nest:
            self.lines.append(f"for _ in range({rng.randrange(4)}):")
            for _ in range(rng.randint(1, 3)):
                self.statement("    ", may_nest=False)
        else:
            whole, subscript = self.slices(shape)
            operator = rng.choice(["=", "=", "+=", "-="])
            self.lines.append(f"{indent}{self.name(whole)}{subscript} {operator} {self.expression(shape, 2)}")


def random_array_program(seed, sizes=(1, 2, 3, 5), views=True, dtype=np.float32):
    """The source of a function `f`, and its arguments. Each axis has one of the `sizes`.

    Without `views` it has only maps, broadcasts, transposes, reductions and products, and writes no argument. With
    them it also slices, reshapes, joins, scans, writes in place and loops.
    """
    writer = _Writer(seed, sizes, views)
    for _ in range(writer.rng.randint(0, 5 if views else 2)):
        writer.statement("", may_nest=True)
    result = writer.expression(writer.rng.choice([writer.shape(), *writer.named.values()]), 3)
    body = "".join(f"    {line}\n" for line in [*writer.lines, f"return {result}"])
    text = f"import numpy as np\ndef f({', '.join(writer.parameters)}):\n{body}"
    return Source("python", f"random_{seed}.py", text), seeded(writer.parameters, seed, dtype)
