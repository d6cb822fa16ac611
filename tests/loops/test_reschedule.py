"""Loops are interchanged, fused, split and skewed where that is faster, and no illegal step is proved."""

from itertools import cycle

import numpy as np
import pytest
from msgspec.structs import replace
from support.affine_nests import affine_nest
from support.kernels import assert_sound, floats, integers, kernel
from support.programs import python

from meshloom.design.storage import dumps, loads
from meshloom.frontend.functions import read_function
from meshloom.interp.evaluate import evaluate
from meshloom.ir import walk
from meshloom.ir.function import Const, For, Store
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.transform.loops import schedules, storage
from meshloom.transform.loops.reschedule import reschedules
from meshloom.verify import certify
from meshloom.verify.findings import Findings, Refuted, Undecided
from meshloom.verify.rewrites import reschedule

CHIP = schedules.Outline(4, 30, 4, Precision.Int32)
WAVEFRONT = """def f(a):
    for i in range(1, len(a)):
        for j in range(1, len(a)):
            a[i, j] = 0.25 * (a[i - 1, j] + a[i, j - 1] + a[i - 1, j - 1])"""
PIVOT = """def f(d):
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                d[i, j] = max(d[i, j], min(d[i, k], d[k, j]))"""
SWEEPS = """def f(a, steps):
    for t in range(steps):
        for i in range(len(a)):
            a[i, 0] = a[0, i]
        for i in range(len(a)):
            s = 1.0
            for j in range(len(a)):
                s = a[i, j] / (3.0 + s * s)
                a[i, j] = s"""
TEMPORARY = """import numpy as np
def f(a, b):
    t = np.zeros(len(a), dtype=np.float32)
    for step in range(12):
        for i in range(len(a)):
            t[i] = a[i] * b[i]
        for i in range(len(a)):
            a[i] = t[i] + 0.5"""
KERNELS = {
    "run as a wavefront": (WAVEFRONT, {"a": floats(48, 48)}),
    "split round a pivot": (PIVOT, {"d": integers(99, 20, 20)}),
    "s gets a copy for each i": (SWEEPS, {"a": floats(64, 64), "steps": 3}),
    "the array t becomes a scalar": (TEMPORARY, {"a": floats(2000), "b": floats(2000)}),
}


@pytest.mark.parametrize("note", KERNELS)
def test_a_step_is_logged_proved_and_faster(note):
    found, plain = (kernel(*KERNELS[note], as_written=as_written) for as_written in (False, True))
    assert_sound(found)
    assert any(note in each for step in found.design.rewrites for each in step.notes)
    assert not plain.design.rewrites
    assert found.run.cycles < plain.run.cycles / 1.5
    assert loads(dumps(found.design)) == found.design
    assert certify(replace(found.design, options=Options(as_written=True))).verdict == "refuted"


def is_proved(function, step):
    try:
        reschedule.check(function, step, Options(), Findings())
    except (Refuted, Undecided):
        return False
    return True


def outcomes(seeds):
    """For each step on a random nest: whether it gives the same bits, and whether it is proved."""
    for seed in seeds:
        source, args = affine_nest(seed)
        function = replace(read_function(source, "f", args), as_numpy=None)
        for step in reschedules(function, 0, len(function.body), CHIP):
            ours, theirs = (evaluate(each, args) for each in (step.result, function))
            same = all(np.array_equal(ours.arrays[name], array) for name, array in theirs.arrays.items())
            yield same and ours.scalars == theirs.scalars, is_proved(function, step)


def test_random_nests_keep_every_bit_and_are_proved():
    assert set(outcomes(range(12))) == {(True, True)}


@pytest.mark.parametrize("fault", ["a dependence is missed", "copies share a cell"])
def test_an_illegal_step_is_never_proved(fault, monkeypatch):
    real, forgets = schedules.dependences, cycle((True, False, False))
    if fault == "copies share a cell":
        monkeypatch.setattr(storage, "_clash", lambda *_, **__: False)
    else:
        monkeypatch.setattr(schedules, "dependences", lambda a, b: None if next(forgets) else real(a, b))
    found = set(outcomes(range(10)))
    assert (False, False) in found
    assert (False, True) not in found


def edited(body, change):
    return tuple(change(walk.with_blocks(each, lambda block: edited(block, change))) for each in body)


EDITS = {
    "a loop starts late": lambda each: replace(each, start=Const(5)) if isinstance(each, For) else each,
    "a loop skips": lambda each: replace(each, step=2) if isinstance(each, For) else each,
    "another value": lambda each: replace(each, value=Const(0.0)) if isinstance(each, Store) else each,
    "another element": lambda each: replace(each, index=each.index[::-1]) if isinstance(each, Store) else each,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_step_is_not_proved(edit):
    function = python(WAVEFRONT, a=floats(40, 40))
    step = next(reschedules(function, 0, 1, CHIP))
    wrong = replace(step.result, body=edited(step.result.body, EDITS[edit]))
    assert is_proved(function, step)
    assert not is_proved(function, replace(step, result=wrong))
