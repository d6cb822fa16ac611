"""A recurrence passes through memory units less often, or not at all, and no wrong step for that is proved."""

import random
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from support.affine_nests import affine_nest
from support.kernels import assert_sound, floats, integers, kernel
from support.programs import python
from support.rewrites import check, planted
from support.steps import CHIP, is_proved, verdicts

from meshloom.analysis.polyhedra import Polyhedra
from meshloom.design.storage import dumps, loads
from meshloom.errors import MALFORMED, BadInput, MeshloomError
from meshloom.frontend.functions import read_function
from meshloom.interp.evaluate import evaluate
from meshloom.ir import walk
from meshloom.ir.function import Const, Load
from meshloom.mapping.lowering import lower
from meshloom.mapping.rdu.cells import optimiser, search
from meshloom.transform.loops import batches, jamming, recent_values
from meshloom.transform.loops.batches import batched
from meshloom.transform.loops.commoning import carried_on
from meshloom.transform.loops.reschedule import reschedules
from meshloom.transform.loops.tables import in_registers
from meshloom.verify import certify
from meshloom.verify.findings import Refuted, Undecided

SLOW_MEMORY = "plasticine-sara"
SUBSTITUTION = """def f(a, x):
    for i in range(len(x)):
        for j in range(i):
            x[i] -= 0.01 * a[i, j] * x[j]
        x[i] /= 2.0 + a[i, i]"""
COLUMNS = """def f(a):
    for i in range(1, a.shape[0]):
        for j in range(a.shape[1]):
            a[i, j] += 0.5 * a[i - 1, j]"""
RANKS = """def f(keys, counts, ranks):
    for i in range(len(keys)):
        ranks[i] = counts[keys[i]]
        counts[keys[i]] += 1"""
MARKS = """def f(keys, counts, ranks):
    for row in range(3):
        for i in range(keys[row] + 40, keys[row + 1], -1):
            if counts[keys[i]] < 9:
                counts[keys[i]] = counts[row] + 1
                ranks[i] += 1"""
AUTOMATON = """def f(x, even, odd):
    state = seen = 0
    for i in range(len(x)):
        while state > 1 and x[i] == even[state]:
            state = min(odd[state], state - 1)
        state = even[odd[state] - 2] if x[i] > 1 else odd[even[state - 1]]
        seen += state
    return seen"""
TRACE = """def f(x, back, path):
    for t in range(len(x) - 2, -1, -1):
        best = 0
        for s in range(4):
            best = max(best, back[path[t + 1], s] - x[t])
        path[t] = best"""
EDITS = """def f(a, b, d):
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            d[i, j] = min(d[i - 1, j - 1] + (a[i - 1] != b[j - 1]), d[i - 1, j] + 1, d[i, j - 1] + 1)"""
MERGE = """def f(a, out):
    i, j = 0, len(a) // 2
    for k in range(len(a)):
        if i < len(a) // 2 and (j >= len(a) or a[i] <= a[j]):
            out[k] = a[i]
            i += 1
        else:
            out[k] = a[j]
            j += 1"""


def counting(length):
    return {"keys": integers(5, length), "counts": integers(4, 5), "ranks": np.zeros(length, np.int32)}


def automaton(length, states=4):
    return {
        "x": integers(4, length),
        "even": np.roll(np.arange(states, dtype=np.int32), 1),
        "odd": integers(states, states),
    }


def trace(length):
    return {"x": integers(5, length), "back": integers(30, 30, 4), "path": integers(30, length)}


def edits(rows, columns):
    return {"a": integers(4, rows), "b": integers(4, columns), "d": integers(9, rows + 1, columns + 1)}


KERNELS = {
    "share their inner loop": (SUBSTITUTION, {"a": floats(100, 100), "x": floats(100)}),
    "runs in batches": (RANKS, counting(301)),
    "odd is held in registers": (AUTOMATON, automaton(100)),
    "carries its last element of path": (TRACE, trace(100)),
    "the latest values of d are kept apart": (EDITS, edits(260, 270)),
}


@pytest.fixture(autouse=True)
def short_phases_count(monkeypatch):
    monkeypatch.setattr(search, "SHORT_PHASE", 1000)


def notes_of(design):
    return [note for step in design.rewrites for note in step.notes]


@pytest.mark.parametrize("note", KERNELS)
def test_a_step_is_logged_proved_and_faster(note):
    found, plain = (kernel(*KERNELS[note], SLOW_MEMORY, as_written=as_written) for as_written in (False, True))
    assert_sound(found)
    assert any(note in each for each in notes_of(found.design))
    assert found.run.cycles < plain.run.cycles / 1.1
    assert loads(dumps(found.design)) == found.design


def test_a_recurrence_through_a_load_keeps_to_one_compute_unit_where_that_has_the_ports():
    args = {"a": integers(99, 200), "out": np.zeros(200, np.int32)}
    found = kernel(MERGE, args, SLOW_MEMORY)
    assert_sound(found)
    target = found.design.target
    assert found.schedule.loops[0].recurrence_ii <= target.pmu.stages + target.pcu.stages + 4


def test_lanes_that_see_each_others_stores_are_not_forwarded():
    text = """def f(a, b):
    for t in range(60):
        for i in range(1, len(a)):
            if b[i] > -0.5:
                a[i] = 0.5 * b[i]
            b[i] = a[i] - a[i - 1]"""
    found = kernel(text, {"a": floats(17), "b": floats(17)}, SLOW_MEMORY, lanes=16)
    assert_sound(found)


def everywhere(function):
    return range(len(list(walk.statements(function.body))))


def whole(function):
    return Polyhedra(function, 0, len(function.body))


def kept_apart(function):
    steps = reschedules(function, 0, len(function.body), CHIP._replace(memory=160))
    return next(step for step in steps if "kept apart" in step.notes[-1])


STEPS = {
    "a triangular jam": (
        SUBSTITUTION,
        {"a": floats(8, 8), "x": floats(8)},
        lambda function: jamming.jammed(whole(function), everywhere(function), 3),
    ),
    "a jam": (COLUMNS, {"a": floats(8, 5)}, lambda function: jamming.jammed(whole(function), everywhere(function), 2)),
    "whole batches": (RANKS, counting(12), lambda function: batched(function, everywhere(function), 3)),
    "a last batch that is short": (RANKS, counting(11), lambda function: batched(function, everywhere(function), 3)),
    "batches between data": (MARKS, counting(50), lambda function: batched(function, everywhere(function), 2)),
    "tables of four": (AUTOMATON, automaton(60), lambda function: in_registers(function, len(function.body) - 1)),
    "tables of five": (AUTOMATON, automaton(60, 5), lambda function: in_registers(function, len(function.body) - 1)),
    "commoning": (TRACE, trace(9), lambda function: carried_on(whole(function), everywhere(function))),
    "recent values": (EDITS, edits(7, 6), kept_apart),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_planted_fault_is_never_proved(name):
    text, args, make = STEPS[name]
    function, chooser, refuted = python(text, **args), random.Random(0), 0
    step = make(function)
    check(function, step)
    assert verdicts(function, step, args)[0]
    for _ in range(30):
        with suppress(msgspec.ValidationError, BadInput):
            wrong = planted(step, chooser)
            try:
                check(function, wrong)
            except (Refuted, Undecided, *MALFORMED):
                refuted += 1
            else:
                assert verdicts(function, wrong, args)[0]
    assert refuted > 15


def test_a_jam_is_made_just_where_it_is_proved(monkeypatch):
    tally = {True: 0, False: 0}
    for seed in range(12):
        source, args = affine_nest(seed, 6)
        function = read_function(source, "f", args)
        function = function.sized_by(each.name for each in function.scalars if each.kind == "int")
        if step := jamming.jammed(whole(function), everywhere(function), 2):
            assert verdicts(function, step, args) == (True, True), seed
            tally[True] += 1
        with monkeypatch.context() as patch:
            patch.setattr(jamming._Jam, "_overtakes", lambda *_: False)
            if (forced := jamming.jammed(whole(function), everywhere(function), 2)) and forced != step:
                with suppress(MeshloomError):
                    same, proved = verdicts(function, forced, args)
                    assert same or not proved, seed
                    tally[False] += not same
    assert all(tally.values()), tally


def test_a_ring_without_its_margins_is_refuted(monkeypatch):
    function = python(EDITS, **edits(7, 6))
    monkeypatch.setattr(recent_values._Sweep, "_margins", lambda self: iter(()))
    assert not is_proved(function, kept_apart(function))


def test_a_loop_that_moves_its_own_end_gets_no_batches(monkeypatch):
    function = python(RANKS, **counting(12))
    (loop,) = function.body
    function = replace(function, body=(replace(loop, stop=Load("counts", (Const(0),), loop.span)),))
    assert batched(function, everywhere(function), 2) is None
    monkeypatch.setattr(batches, "_can_batch", lambda *_: True)
    with pytest.raises(Refuted, match="not its iterations"):
        check(function, batched(function, everywhere(function), 2))


def test_an_index_outside_a_table_in_registers_still_stops_the_run():
    args = automaton(60)
    function = python(AUTOMATON, **args)
    step = in_registers(function, len(function.body) - 1)
    with pytest.raises(MeshloomError, match="out of range"):
        evaluate(step.function, args | {"odd": args["odd"] + 7})


def test_a_load_that_goes_ahead_of_a_store_without_taking_its_value_is_not_proved(monkeypatch):
    monkeypatch.setattr(lower, "after_stores", lambda load, *_: load)
    monkeypatch.setattr(optimiser, "_GROUPS", (2,))
    found = kernel(RANKS, counting(300), SLOW_MEMORY)
    assert not found.is_right()
    assert certify(found.design).verdict != "proved"
