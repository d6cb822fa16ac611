"""The induction on its own: one function stands in for a design of another."""

import numpy as np
import pytest
from support.proofs import function_of

from meshloom.verify.equivalence.verdict import claim_of, decide
from meshloom.verify.findings import Findings

ARGUMENTS = {"n": 9, "k": 2, "x": np.arange(12, dtype=np.int64)}


def verdict(source, design):
    findings = Findings()
    decide(claim_of(*(function_of("n, k, x", body, ARGUMENTS) for body in (source, design)), 64), findings)
    return findings.certificate().verdict


def loop(body, first="s = 1", turns="range(n)"):
    return f"{first}\nfor i in {turns}:\n" + "".join(f" {line}\n" for line in body.split("; ")) + "return s"


@pytest.mark.parametrize(
    ("source", "design"),
    [
        (loop("s = 2 * (3 * s + i)"), loop("s = i + 6 * s + i")),
        (loop("s = (s + k) * (s - k)"), loop("s = s * s - t", "s = 1\nt = k * k")),
        (loop("if i > k:;  s += i"), loop("s += i if k < i else 0")),
        (loop("if i % 2 == 0 and i * k > s:;  s = i * k"), loop("s = max(s, i * k) if i % 2 == 0 else s")),
        (loop("s += t; t = k", "s = 1\nt = k"), loop("s += k")),
        (loop("s += i; t *= s", "s = t = 1"), loop("s += i")),
        (loop("x[i] = s; x[i + 2] = k", turns="range(9)"), loop("x[i + 2] = k; x[i] = s", turns="range(9)")),
        (loop("x[i] = k; s += x[i]", turns="range(9)"), loop("x[i] = k; s += k", turns="range(9)")),
    ],
)
def test_a_rewritten_loop_is_proved(source, design):
    assert verdict(source, design) == "proved"


@pytest.mark.parametrize(
    ("source", "design"),
    [
        (loop("s = 3 * s + i"), loop("s = 3 * s + i", "s = 2")),
        (loop("s += i"), loop("s += i", turns="range(n + 1)")),
        (loop("s += i"), loop("s += i", turns="range(0, n, 2)")),
        (loop("s = i"), loop("s = i", "s = 2")),
        (loop("s += t; t = i", "s = t = 1"), loop("t = i; s += t", "s = t = 1")),
        (loop("s += t; t = k", "s = t = 1"), loop("s += k")),
        (loop("if i >= k:;  s += 1"), loop("if i > k:;  s += 1")),
        (loop("x[i] = 1; x[k] = 2", turns="range(3)"), loop("x[k] = 2; x[i] = 1", turns="range(3)")),
        (loop("s += i"), "s = 1\nreturn s"),
        ("s = 1\nreturn s", loop("s += i")),
    ],
)
def test_a_changed_loop_is_refuted(source, design):
    assert verdict(source, design) == "refuted"
