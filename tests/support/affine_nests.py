"""Seeded loop nests with triangular bounds, updates in place, scratch arrays and scalars that pass between loops."""

from random import Random

import numpy as np

from meshloom.ir.function import Source

_NEAR = ("", "", " - 1", " + 1")


def affine_nest(seed, n=6):
    """A function `f` and its arguments. Its floats stay small, so that a reordered sum barely changes them."""
    writer, rng = _Writer(Random(seed), n), np.random.default_rng(seed)
    lines = ["import numpy as np", "def f(a, b, x):", f" t = np.zeros({n + 2}, dtype=np.float32)", " s = 0.0"]
    for _ in range(writer.random.choice((1, 1, 2, 3))):
        lines += writer.loop([], " ") if seed % 4 else writer.sweeps(" ")
    lines += [" return s"] * (seed % 5 == 0)
    shapes = {"a": (n + 2, n + 2), "b": (n + 2, n + 2), "x": (n + 2,)}
    args = {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    return Source("python", "nest.py", "\n".join(lines) + "\n"), args


class _Writer:
    def __init__(self, random, n):
        self.random, self.n = random, n

    def loop(self, around, indent):
        random, n, var = self.random, self.n, "ijk"[len(around)]
        ranges = [f"1, {n + 1}"] * 4 + [f"{n}, 0, -1", f"1, {n + 1}, 2"]
        ranges += [each for outer in around for each in (f"1, {outer}", f"{outer}, {n + 1}", f"{outer} + 1, {n + 1}")]
        lines, inside = [f"{indent}for {var} in range({random.choice(ranges)}):"], [*around, var]
        for _ in range(random.choice((1, 1, 2))):
            lines += self.part(inside, indent + " ")
        return lines

    def sweeps(self, indent):
        """A time loop round stencils, which may or may not be in place."""
        random, lines = self.random, [f"{indent}for step in range({self.random.choice((4, 5, 6))}):"]
        for _ in range(random.choice((1, 2, 2, 3))):
            target, source = random.choice(("ab", "ba", "ab", "ba", "aa"))
            near = (f"{source}[i{random.choice(_NEAR)}, j{random.choice(_NEAR)}]" for _ in range(2))
            value = f"0.25 * ({' + '.join(near)}) + 0.5 * {random.choice((f'{target}[i, j]', 'x[j]'))}"
            lines += [f"{indent} for i in range(1, {self.n + 1}):", f"{indent}  for j in range(1, {self.n + 1}):"]
            lines += [f"{indent}   {target}[i, j] = {value}"]
        return lines

    def part(self, around, indent):
        random, kind, deeper = self.random, self.random.random(), len(around) < 3
        if deeper and kind < 0.45:
            return self.loop(around, indent)
        if deeper and kind < 0.6:
            var = "ijk"[len(around)]
            term, stop = self.value([*around, var]), random.choice((self.n + 1, around[-1]))
            start, end = random.choice(("0.0", self.element(around))), f"{self.element(around)} = s * 0.125"
            return [indent + each for each in (f"s = {start}", f"for {var} in range(1, {stop}):", f" s += {term}", end)]
        if deeper and kind < 0.7:
            var = "ijk"[len(around)]
            loop, inside = f"for {var} in range(1, {self.n + 1}):", [*around, var]
            read = random.choice((var, var, f"{self.n + 1} - {var}", f"{var} - 1"))
            fill, use = f" t[{var}] = {self.value(inside)}", f" {self.element(inside)} = t[{read}] * 0.5"
            return [indent + each for each in (loop, fill, loop, use)]
        target = self.element(around)
        if kind > 0.93:
            return [f"{indent}if {self.element(around)} > 0.25:", f"{indent} {target} = {self.value(around)}"]
        if kind > 0.86:
            return [f"{indent}w = {self.value(around)}", f"{indent}{target} = w * w - 0.5 * w"]
        return [f"{indent}{target} = 0.5 * {random.choice((target, self.element(around)))} + {self.value(around)}"]

    def value(self, around):
        return f"0.25 * ({self.element(around)} {self.random.choice('+-*')} {self.element(around)})"

    def element(self, around):
        random, array = self.random, self.random.choice("aaabbx")
        names = random.sample(around, 2) if len(around) > 1 else [around[0], random.choice((around[0], "1"))]
        index = [name + random.choice(("", "", *_NEAR)) for name in names]
        return f"{array}[{', '.join(index[: 1 + (array != 'x')])}]"
