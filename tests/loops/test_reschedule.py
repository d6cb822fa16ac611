"""Loops are interchanged, fused, split and skewed where that is faster, and no illegal step is proved."""

import pytest
from msgspec.structs import replace
from support.affine_nests import affine_nest
from support.kernels import assert_sound, floats, integers, kernel
from support.programs import python
from support.steps import CHIP, is_proved, verdicts

from meshloom.analysis.polyhedra import Polyhedra
from meshloom.design.storage import dumps, loads
from meshloom.frontend.functions import read_function
from meshloom.ir import walk
from meshloom.ir.function import Const, For, Store
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.cells import search
from meshloom.transform.loops import schedules, storage, time_steps, unrolling
from meshloom.transform.loops.reschedule import reschedules, streamed_once
from meshloom.verify import certify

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
    for step in range(8):
        for i in range(len(a)):
            t[i] = a[i] * b[i]
        for i in range(len(a)):
            a[i] = t[i] + 0.5
        b[step] = a[0]"""
ELIMINATION = """def f(a):
    for i in range(len(a)):
        for j in range(i, len(a)):
            for k in range(i):
                a[i, j] -= 0.01 * a[i, k] * a[k, j]"""
STENCIL = """def f(a, b):
    for step in range(12):
        for i in range(1, len(a) - 1):
            b[i] = 0.5 * (a[i - 1] + a[i + 1])
        for i in range(1, len(a) - 1):
            a[i] = 0.5 * (b[i - 1] + b[i + 1])"""
RANK_ONE = """import numpy as np
def f(a):
    for k in range(len(a)):
        a[k + 1 :, k + 1 :] -= 0.01 * np.outer(a[k + 1 :, k], a[k, k + 1 :])"""
BOTH_WAYS = """def f(a, x, y):
    y[:] = a.T @ (a @ x)"""
KERNELS = {
    "is split at the diagonal": (RANK_ONE, {"a": floats(128, 128)}),
    "moves out to depth 1": (BOTH_WAYS, {"a": floats(300, 400), "x": floats(400), "y": floats(400)}),
    "is unrolled": (ELIMINATION, {"a": floats(80, 80)}),
    "each with its own a and b": (STENCIL, {"a": floats(4000), "b": floats(4000)}),
    "run as a wavefront": (WAVEFRONT, {"a": floats(48, 48)}),
    "split round a pivot": (PIVOT, {"d": integers(99, 40, 40)}),
    "s gets a copy for each i": (SWEEPS, {"a": floats(64, 64), "steps": 3}),
    "the array t becomes a scalar": (TEMPORARY, {"a": floats(2000), "b": floats(2000)}),
}


@pytest.mark.parametrize("note", KERNELS)
def test_a_step_is_logged_proved_and_faster(note, monkeypatch):
    monkeypatch.setattr(search, "SHORT_PHASE", 1000)
    found, plain = (kernel(*KERNELS[note], as_written=as_written) for as_written in (False, True))
    assert_sound(found)
    assert any(note in each for step in found.design.rewrites for each in step.notes)
    assert not plain.design.rewrites
    assert found.run.cycles < plain.run.cycles / 1.5
    assert loads(dumps(found.design)) == found.design
    assert certify(replace(found.design, options=Options(as_written=True))).verdict == "refuted"


def steps_for(function):
    yield from reschedules(function, 0, len(function.body), CHIP)
    yield from filter(None, [streamed_once(function, 0, len(function.body), CHIP, "a")])
    whole, last = (Polyhedra(function, start, len(function.body)) for start in (0, len(function.body) - 1))
    if loops := unrolling.gathering_loops(whole):
        yield unrolling.unrolled(whole, dict.fromkeys(loops, 4))
    if last.pieces and last.pieces[0].loops and (unrolling.length(last.pieces[0].loops[0]) or 0) > 1:
        yield from filter(None, [time_steps.pipelined(last, 2)])


def outcomes(function, args):
    """For each step: whether it gives the same bits, and whether it is proved."""
    function = replace(function, as_numpy=None, sizes=tuple(each.name for each in function.scalars))
    return (verdicts(function, step, args) for step in steps_for(function))


def test_random_nests_keep_every_bit_and_are_proved():
    nests = map(affine_nest, range(8))
    assert {each for source, args in nests for each in outcomes(read_function(source, "f", args), args)} == {
        (True, True)
    }


IN_PLACE = """def f(a):
    for step in range(6):
        for i in range(2, len(a)):
            a[i] = 0.5 * (a[i - 2] + a[i])"""
SQUARE = {"a": floats(9, 9), "x": floats(9), "y": floats(9)}
FAULTS = {
    "a dependence is missed": (schedules, "dependences", None, STENCIL, {"a": floats(9), "b": floats(9)}),
    "one pass is too few": (schedules, "dependences", None, BOTH_WAYS.replace("a.T", "a"), SQUARE),
    "copies share a cell": (storage, "_clash", False, SWEEPS, {"a": floats(9, 9), "steps": 3}),
    "a sweep reads old values": (time_steps, "flows_within", False, IN_PLACE, {"a": floats(9)}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_illegal_step_is_never_proved(fault, monkeypatch):
    module, name, lie, text, args = FAULTS[fault]
    monkeypatch.setattr(module, name, lambda *_, **__: lie)
    found = set(outcomes(python(text, **args), args))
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


def test_the_model_knows_which_instance_has_the_long_rows_of_a_triangle_under_a_serial_loop():
    text = """def f(a, x):
    for i in range(len(a)):
        for j in range(len(a)):
            for k in range(j, len(a)):
                x[j] = 0.5 * x[j] + a[i, k]"""
    found = kernel(text, {"a": floats(32, 32), "x": floats(32)}, tile=(32, 16), par=2)
    assert found.is_right()
    assert found.model_is_within(0.02)


def test_loops_that_take_the_same_values_to_different_stops_share_their_tiles():
    loops = " for i in range(1, 62, 2):\n  y[i] = x[i] + 1\n for i in range(1, 63, 2):\n  z[i] = y[i] * 2\n"
    found = kernel(f"def f(x, y, z):\n{loops}", {name: floats(64) for name in "xyz"}, tile=(8,), as_written=True)
    assert_sound(found)
    assert len(found.design.phases) == 1
