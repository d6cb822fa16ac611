"""The passes of a nest whose strides change are written out and made affine, and no wrong step is proved."""

import random
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from support.kernels import assert_sound, floats, integers, kernel
from support.programs import python
from support.rewrites import check, planted

from meshloom.errors import MALFORMED, BadInput
from meshloom.interp.evaluate import evaluate
from meshloom.ir import walk
from meshloom.transform.loops.propagation import propagated
from meshloom.transform.unrolling import unroll
from meshloom.verify.findings import Refuted, Undecided

BUTTERFLIES = """def f(a):
    h = 1
    while h < len(a):
        for i in range(0, len(a), h * 2):
            for j in range(i, i + h):
                x, y = a[j], a[j + h]
                a[j], a[j + h] = x + y, x - y
        h *= 2"""
RAGGED_RUNS = """def f(a, b):
    n = len(a)
    for level in range(1, 4):
        width = 3 << level
        for low in range(0, n, width):
            high = min(low + width, n)
            best = 0
            for k in range(low, high):
                best = (best * 3 + a[k - width]) % 101
                b[k] = best
        for k in range(n):
            a[k] = b[k]"""
BACKWARDS = """def f(a, b):
    for i in range(2, 9):
        top = 3 * i
        for k in range(top, top - 5, -2):
            b[k] = a[max(k, 1)] + (k if top > 5 else -k)"""
SMALL = {
    "butterflies": (BUTTERFLIES, {"a": floats(8)}),
    "ragged runs": (RAGGED_RUNS, {"a": integers(50, 29), "b": integers(50, 29)}),
    "backwards": (BACKWARDS, {"a": integers(50, 29), "b": integers(9, 29)}),
}


def steps_of(function):
    """Each with the function before it."""
    first = unroll(function, function.body, 64) if walk.loops(function.body)[0].span.line == 3 else None
    middle = first.result if first else function
    return [*[(function, first)] * bool(first), (middle, propagated(middle, 0, len(middle.body)))]


def agree(one, other, args):
    expected, found = (evaluate(each, args).arrays for each in (one, other))
    return all(np.array_equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    ("text", "args"),
    [(BUTTERFLIES, {"a": floats(512)}), (RAGGED_RUNS, {"a": integers(50, 5003), "b": integers(50, 5003)})],
)
def test_passes_get_lanes_once_they_are_written_out(text, args):
    found = kernel(text, args)
    assert_sound(found)
    assert [step.kind for step in found.design.rewrites] == ["unrolling", "propagation"]
    assert found.run.cycles < kernel(text, args, as_written=True).run.cycles / 2


@pytest.mark.parametrize("name", SMALL)
def test_a_planted_fault_is_refuted_or_harmless(name):
    text, args = SMALL[name]
    chooser, refuted = random.Random(0), 0
    for before, step in steps_of(replace(python(text, **args), source=None, as_numpy=None)):
        check(before, step)
        assert agree(before, step.result, args)
        for _ in range(60):
            with suppress(msgspec.ValidationError, BadInput):
                wrong = planted(step, chooser)
                try:
                    check(before, wrong)
                except (Refuted, Undecided, *MALFORMED):
                    refuted += 1
                    continue
                assert agree(before, wrong.result, args)
    assert refuted > 40


def test_a_loop_that_data_end_is_not_written_out():
    function = python(BUTTERFLIES.replace("h < len(a)", "h < len(a) and a[0] > 0"), a=floats(8))
    assert unroll(function, function.body, 64) is None
    claimed = steps_of(python(BUTTERFLIES, a=floats(8)))[0][1]
    with pytest.raises(Refuted):
        check(function, replace(claimed, result=replace(function, body=claimed.result.body)))
