"""A function's design as a product is proved only against a source that is that product."""

from textwrap import indent

import numpy as np
import pytest
from msgspec.structs import replace
from support.faults import put
from support.programs import python

from meshloom.design.loop_product import is_loop_product
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.cells import map_function
from meshloom.target.load import load_target
from meshloom.verify import certify

ARGS = {name: np.ones((12, 12), np.float32) for name in "abc"} | {"n": 12}

ADDS = """
for i in range(n):
    for k in range(n):
        for j in range(n):
            c[i, j] += a[i, k] * b[k, j]
"""
OVERWRITES = """
for i in range(12):
    for j in range(12):
        s = 0.0
        for k in range(12):
            s += a[i, k] * b[k, j]
        c[i, j] = s
"""
CLEARS = """
for i in range(12):
    for j in range(12):
        c[i, j] = 0.0
    for k in range(12):
        for j in range(12):
            c[i, j] += a[i, k] * b[k, j]
"""


def function(body):
    return python(f"def f(a, b, c, n):{indent(body, '    ')}", **ARGS)


def mapped(body):
    design = map_function(function(body), load_target("plasticine"), Options(par=2), ARGS)
    assert is_loop_product(design)
    return design


@pytest.mark.parametrize(
    "body",
    [
        ADDS,
        OVERWRITES,
        CLEARS,
        ADDS.replace("a[i, k] * b[k, j]", "b[j, k] * a[k, i]"),
        ADDS.replace("for k in range(n)", "for k in range(1, n, 2)"),
        OVERWRITES.replace("c[i, j] = s", "c[i, j] += s"),
    ],
)
def test_each_form_is_proved(body):
    certificate = certify(mapped(body))
    assert certificate.verdict == "proved", certificate.failures
    assert "equivalence: the source's loops are the product that the design computes" in certificate.proves


@pytest.mark.parametrize(
    ("body", "old", "new", "verdict"),
    [
        (ADDS, "b[k, j]", "b[j, k]", "refuted"),
        (ADDS, "b[k, j]", "a[k, j]", "refuted"),
        (ADDS, "for k in range(n)", "for k in range(n - 1)", "refuted"),
        (ADDS, "+=", "-=", "unknown"),
        (ADDS, "for j in range(n)", "for j in range(i)", "unknown"),
        (ADDS, "c[i, j] +=", "c[j, i] +=", "refuted"),
        (ADDS, ADDS, OVERWRITES, "refuted"),
        (OVERWRITES, "c[i, j] = s", "c[i, j] += s", "refuted"),
        (OVERWRITES, "s = 0.0", "s = 1.0", "unknown"),
        (OVERWRITES, "    for j in range(12):\n        s = 0.0", "    s = 0.0\n    for j in range(12):", "unknown"),
        (CLEARS, "c[i, j] = 0.0", "c[j, i] = 0.0", "refuted"),
        (CLEARS, "c[i, j] = 0.0", "c[i, j] = 2.0", "refuted"),
        (CLEARS, "c[i, j] = 0.0", "a[i, j] = 0.0", "refuted"),
    ],
)
def test_another_source_is_not_proved(body, old, new, verdict):
    assert certify(replace(mapped(body), workload=function(body.replace(old, new)))).verdict == verdict


def test_a_fixed_bound_is_listed():
    assert "'n' is 12, which the design's sizes have built in" in certify(mapped(ADDS)).assumes


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("phases", 0, "windows", "A", "tensor"), "c", "overwrites an operand"),
        (("phases", 0, "windows", "C", "axes", 1, 0, "stride"), 1, "share an address"),
        (("tensors", 0, "role"), "temporary", "wrong role"),
        (("tensors", 0, "shape"), (144,), "no array of the function"),
    ],
)
def test_a_wrong_window_or_tensor_is_refuted(path, value, words):
    assert words in certify(put(mapped(ADDS), path, value)).failures[0]
