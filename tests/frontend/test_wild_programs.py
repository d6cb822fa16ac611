"""Random programs that may fail, share sequences and leave early. A fault must be a fault on both sides."""

import random

import numpy as np
import pytest
from support import programs

from meshloom.errors import BadInput
from meshloom.frontend.reference import run_function, run_source
from meshloom.interp.evaluate import evaluate
from meshloom.ir.function import Source

LOGOS_HELPERS = """
## To poke (zs: Seq of Int) -> Int:
    Set zs[-1] to zs[1] + 1.
    Return zs[-1].
## To bump (zs: mutable Seq of Int) -> Int:
    Set zs[1] to zs[1] + 1.
    Return zs[1].
## To pick (zs: Seq of Int) and (ws: Seq of Int) and (v: Int) -> Seq of Int:
    Return zs if v is even.
    Return ws.
## To same (zs: Seq of Int) -> Seq of Int:
    Return zs.
"""
PYTHON_HELPERS = """
def bump(zs):
    zs[0] += 1
    return zs[0]
def find(zs, v):
    for k in range(len(zs)):
        if zs[k] > v:
            return k
    return -1
"""


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def fill(self, template, depth=2):
        """E is an expression, V a variable, Q a sequence, K a small number and C a condition."""
        choices = {
            "V": "pqn",
            "Q": self.sequences,
            "K": ["1", "2", "3", "-1"],
            "C": ["E < E", "E == K", "E > K and E < 9"],
        }
        choices["E"] = ["V", "V", "K", *(self.expressions if depth > 0 else [])]
        return "".join(self.fill(self.rng.choice(choices[c]), depth - 1) if c in choices else c for c in template)

    def block(self, depth, in_loop=False):
        lines = []
        for _ in range(self.rng.randint(1, 4 if depth == 2 else 2)):
            if depth and self.rng.random() < 0.5:
                opening, closing = self.rng.choice(self.blocks)
                inner = self.block(depth - 1, in_loop or not opening.lower().startswith("if"))
                lines += self.fill(opening).replace("w", f"w{depth}").replace(f"w{depth}hile", "while").split("\n")
                lines += ["  " + line for line in inner + [line.replace("w", f"w{depth}") for line in closing]]
            else:
                lines.append(self.fill(self.rng.choice(self.statements + self.exits * in_loop)))
        return lines


class Logos(Writer):
    sequences = ("xs", "ys", "zs")
    expressions = (
        "(E + E)",
        "(E - K)",
        "(E % 3)",
        "Q[K]",
        "Q[E % 2 + 2]",
        "length of Q",
        "poke(Q)",
        "bump(Q)",
        "(E / 2)",
    )
    statements = (
        *("V = E.", "V += E.", "let V be E.", "Q[K] = E.", "Q[V] = E.", "push E to Q.", "pop from Q into V.", "Q = Q."),
        *("let Q be Q.", "let Q be same(Q).", "Q = pick(Q, Q, E).", "swap Q and Q.", "Q = [E, E].", "return Q if C."),
    )
    exits = ("if C: break.",)
    blocks = (
        *(("if C:", []), ("for V from K to E % 4:", []), ("for V in Q:", [])),
        *(("let w be K.\nwhile w <= 3:", ["w += 1."]), ("let w be 3.\nwhile w > V % 2:", ["w -= 2."])),
    )


class Python(Writer):
    sequences = ("xs", "ys")
    expressions = (
        "(E + E)",
        "(E - K)",
        "(E % 3)",
        "Q[K]",
        "Q[E % 5 - 2]",
        "bump(Q)",
        "find(Q, E)",
        "(E or E)",
        "(E // V)",
    )
    statements = ("V = E", "V += E", "V, V = E, E", "Q[K] = E", "Q[V] += E", "t = E", "V = t", "if C: return E, V")
    exits = ("if C: break", "if C: continue")
    blocks = (
        *(("if C:", []), ("if C:\n  t = E\nelse:", []), ("for V in range(K, E % 4):", []), ("for t in Q:", [])),
        *(("for V in range(3, V % 3, -1):", []), ("w = K\nwhile w < 3:\n  w += 1", [])),
    )


def attempt(action, errors=BadInput):
    try:
        return action()
    except errors:
        return "fault"


def plain(returned, arrays):
    return [np.asarray(value).tolist() for value in (*returned, *arrays)]


def logos_agrees(seed):
    body = ["let ys be [4, 5, 6]. let zs be xs. let p be 1. let q be 2.", *Logos(seed).block(2)]
    body.append("return xs + ys + zs + [p, q, n].")
    text = "## To f (xs: Seq of Int, n: Int):\n" + "".join(f"  {line}\n" for line in body) + LOGOS_HELPERS
    args = {"xs": [2, -1, 3, 1], "n": seed % 4}
    function = attempt(lambda: programs.logos(text, "f", **args))
    if function == "fault":  # sizing a sequence may take a run
        assert attempt(lambda: run_source(Source("logos", "k", text), "f", args, print)) == "fault", text
        return False
    lowered, interpreted = (
        attempt(lambda run=run: plain(run(function, args).returned(function), ())) for run in (evaluate, run_function)
    )
    assert lowered == interpreted, text
    return lowered != "fault"


def python_agrees(seed):
    body = ["p, q = 1, 2", *Python(seed).block(2), "t = 0", "return p + n, q"]
    text = "def f(xs, ys, n):\n" + "".join(f"  {line}\n" for line in body) + PYTHON_HELPERS
    args = {"xs": [2, -1, 3, 1], "ys": [1, 0, -2, 2], "n": seed % 4}
    function = programs.python(text, "f", **args)

    def ours():
        outcome = run_function(function, args)
        return plain(outcome.returned(function), (outcome.arrays.get(name, args[name]) for name in ("xs", "ys")))

    def theirs():
        returned, after = programs.cpython(function.source, "f", args)
        return plain(returned, (after["xs"], after["ys"]))

    expected = attempt(theirs, (IndexError, ZeroDivisionError, UnboundLocalError))
    assert attempt(ours) == expected, text
    return expected != "fault"


@pytest.mark.parametrize("agrees", [logos_agrees, python_agrees])
def test_wild_programs(agrees):
    assert sum(agrees(seed) for seed in range(60, 140)) > 40
