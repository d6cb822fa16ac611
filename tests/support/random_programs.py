"""Seeded random programs. Each generator gives a source with one function, `f`, and its arguments.

None divides by zero, indexes out of range or passes 63 bits.
"""

import random

import numpy as np

from meshloom.ir.function import Source


def random_loop(seed, exits=False):
    """A LOGOS loop over scalars: Repeat or a hand-stepped While, carried values, branches and a call.

    With `exits` it may also Break or Return early.
    """
    return _Loop(random.Random(seed), exits).program()


def random_nest(seed, exits=False, floats=False):
    """Python loops over arrays: strides, offsets, triangles, dependences through memory, guards and awkward sizes.

    With `exits` it may also break, continue or return early. With `floats` some arrays hold floats, all whole
    numbers small enough for fp32 to be exact.
    """
    return _Nest(random.Random(seed), exits, floats).program()


def _indented(lines):
    return ["    " + line for line in lines]


class _Loop:
    def __init__(self, rng, exits):
        self.rng, self.exits = rng, exits
        self.carried = ["s", "t", "u"][: rng.randint(1, 3)]

    def expression(self, names, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.2:
            return rng.choice(names) if rng.random() < 0.75 else str(rng.randint(0, 9))
        a, b = self.expression(names, depth - 1), self.expression(names, depth - 1)
        small = rng.randint(2, 7)
        forms = [f"({a} + {b})", f"({a} - {b})", f"({a} * {small})"] * 3
        forms += [f"({a} {op} {b})" for op in ("&", "|", "xor")] + [f"({a} {op} {small})" for op in ("/", "//", "%")]
        forms += [f"min({a}, {b})", f"max({a}, {b})", f"abs({a})", f"mix({a}, {b})", f"(({a} % 97) * ({b} % 89))"]
        return rng.choice([*forms, f"({a} shifted right by {small})", f"({a} shifted left by {small % 3})"])

    def condition(self, names):
        words = ["is less than", "is at least", "equals", "is not", ">", "<="]
        test = f"{self.expression(names, 1)} {self.rng.choice(words)} {self.expression(names, 1)}"
        if self.rng.random() < 0.25:
            return f"{test} {self.rng.choice(['and', 'or', 'and not'])} {self.rng.choice(names)} is even"
        return test

    def update(self, names):
        rng, target = self.rng, self.rng.choice(self.carried)
        free = self.expression(["i", "k"])
        reductions = [
            f"{target} + {free}",
            f"{target} - {free}",
            f"{target} xor {free}",
            f"max({target}, {free})",
            free,
        ]
        value = rng.choice(reductions) if rng.random() < 0.5 else f"{self.expression(names)} % 10007"
        return f"Set {target} to {value}."

    def block(self, names, depth):
        rng, lines = self.rng, []
        for _ in range(rng.randint(1, 3 if depth == 2 else 2)):
            roll = rng.random()
            if roll < 0.3 and depth:
                lines += [f"If {self.condition(names)}:", *_indented(self.block(names, depth - 1))]
                if rng.random() < 0.5:
                    lines += ["Otherwise:", *_indented(self.block(names, depth - 1))]
            elif roll < 0.45:
                lines.append(f"Let v be {self.expression(names)} % 1009.")
                names = [*names, "v"]
            elif roll < 0.6 and self.exits:
                leave = rng.choice(["Break.", f"Return {self.expression(names, 1)}."])
                lines += [f"If {self.condition(names)}:", f"    {leave}"]
            else:
                lines.append(self.update(names))
        return lines

    def program(self):
        rng = self.rng
        names = [*self.carried, "i", "k"]
        lines = [f"Let mutable {name} be {self.expression(['k', 'n'], 1)}." for name in self.carried]
        body, first, step = [*self.block(names, 2), self.update(names)], rng.randint(-2, 3), rng.choice([1, 1, 2, 3])
        style = rng.randrange(4)
        if style == 0:
            test = rng.choice(["is at most", "is less than"])
            lines += [f"Let mutable i be {first}.", f"While i {test} n:", *_indented([*body, f"Set i to i + {step}."])]
        elif style == 1:
            lines += ["Let mutable i be n.", f"While i > {first}:", *_indented([f"i -= {step}.", *body])]
        else:
            lines += [f"Repeat for i from {first} to n:", *_indented(body)]
        lines.append(f"Return {' + '.join(self.carried)}{' + i' * (style < 2)}.")
        helper = [
            "## To mix (p: Int) and (q: Int) -> Int:",
            "    If p > q:",
            "        Return p - q.",
            "    Return q + 1.",
        ]
        text = "\n".join(
            [
                *helper * any("mix" in line for line in lines),
                "",
                "## To f (n: Int, k: Int) -> Int:",
                *_indented(lines),
                "",
            ]
        )
        return Source("logos", "random.lg", text), {"n": rng.choice([0, 1, 7, 16, 37, 100]), "k": rng.randint(-20, 20)}


class _Nest:
    """`scope` maps each loop variable to the least and the greatest value that it can take."""

    def __init__(self, rng, exits, floats):
        self.rng, self.exits = rng, exits
        self.sizes = {"a": [1], "b": [1], "c": [1], "m": [1, 1]}
        self.floats = {name for name in self.sizes if floats and rng.random() < 0.5}

    def index(self, array, axis, scope):
        rng, sizes = self.rng, self.sizes[array]
        chosen = rng.sample(sorted(scope), min(len(scope), rng.choice([1, 1, 1, 1, 2])))
        terms = {name: rng.choice([1, 1, 1, 1, 2, 3, -1]) for name in chosen}
        low = sum(min(c * end for end in scope[name]) for name, c in terms.items())
        high = sum(max(c * end for end in scope[name]) for name, c in terms.items())
        offset = max(-low, rng.choice([0, 0, 0, 1, 2, -1]))
        if rng.random() < 0.05:
            offset -= 2  # may count from the end
        sizes[axis] = max(sizes[axis], high + offset + 1, -(low + offset))
        parts = [name if c == 1 else f"{c} * {name}" for name, c in terms.items()]
        return " + ".join([*parts, str(offset)] if offset or not parts else parts)

    def element(self, scope, arrays="aabbcm"):
        array = self.rng.choice(arrays)
        if array == "c" and "a" not in self.floats and self.rng.random() < 0.2:
            self.sizes["c"][0] = max(self.sizes["c"][0], 5)
            return f"c[{self.element(scope, 'a')} % 5]"
        return f"{array}[{', '.join(self.index(array, axis, scope) for axis in range(len(self.sizes[array])))}]"

    def expression(self, scope, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.25:
            return self.element(scope) if rng.random() < 0.7 else rng.choice([*sorted(scope), "k", "3"])
        a, b = self.expression(scope, depth - 1), self.expression(scope, depth - 1)
        forms = [f"({a} + {b})", f"({a} - {b})", f"({a} * {rng.randint(2, 3)})"] * 2 + [
            f"min({a}, {b})",
            f"max({a}, {b})",
        ]
        return rng.choice([*forms, f"abs({a})", f"({a} // 4)", f"({a} if {self.condition(scope)} else {b})"])

    def condition(self, scope):
        rng = self.rng
        if scope and rng.random() < 0.4:
            return f"{rng.choice(sorted(scope))} {rng.choice(['% 3 == 0', '> 2', '% 2', '!= 5'])}"
        return f"{self.element(scope)} {rng.choice(['<', '>', '>=', '!='])} {rng.choice(['0', '2', 'k'])}"

    def statement(self, scope):
        rng, roll = self.rng, self.rng.random()
        if roll < 0.15:
            return [f"if {self.condition(scope)}:", *_indented(self.statement(scope))]
        if roll < 0.25 and self.exits and scope:
            return [f"if {self.condition(scope)}:", f"    {rng.choice(['break', 'continue', 'return s'])}"]
        value = self.expression(scope)
        if roll < 0.5:
            return [rng.choice([f"s += {value} % 8", f"s = max(s, {value})", f"s = (2 * s + {value}) % 101"])]
        target = self.element(scope, "bbcm")
        if roll < 0.65:
            return [f"{target} = ({target} + {value}) % 64"]
        return [f"{target} = ({value}{' + s' * (roll > 0.92)}) % 64"]

    def loop(self, scope, depth):
        rng, name = self.rng, "ijl"[len(scope)]
        low, step = rng.choice([0, 0, 0, 1, 2]), rng.choice([1, 1, 1, 1, 2, 3, -1])
        stop = low + rng.choice([1, 5, 13, 17, 33, 47] if len(scope) + depth < 3 else [2, 5, 7, 11])
        bounds, high = f"{low}, {stop}, {step}" if step > 0 else f"{stop - 1}, {low - 1}, -1", stop - 1
        if scope and rng.random() < 0.25:
            outer = rng.choice(sorted(scope))
            bounds, low, high = rng.choice([(f"{outer} + 1", 0, scope[outer][1]), (f"{outer}, {stop}", 0, high)])
        inner = scope | {name: (low, high)}
        body = self.statement(inner) if depth > 1 and rng.random() < 0.3 else []
        body += self.loop(inner, depth - 1) if depth > 1 else self.statement(inner)
        body += self.statement(inner) if rng.random() < 0.35 else []
        return [f"for {name} in range({bounds}):", *_indented(body)]

    def program(self):
        rng, lines = self.rng, ["s = 0"]
        for _ in range(rng.choice([1, 1, 2])):
            lines += self.loop({}, rng.choice([1, 1, 2, 2, 3]))
        text = "\n".join(["def f(a, b, c, m, k):", *_indented([*lines, "return s"]), ""])
        data = np.random.default_rng(rng.getrandbits(32))
        args = {
            name: data.integers(-9, 10, shape).astype(np.float32 if name in self.floats else np.int32)
            for name, shape in self.sizes.items()
        }
        return Source("python", "random.py", text), args | {"k": rng.randint(-4, 4)}
