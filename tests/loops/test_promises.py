"""The compiler's own order never overflows, and neither a lower bound nor a headline rests on a guess."""

import numpy as np
import pytest
from support.kernels import kernel, target_named
from support.programs import python

from meshloom.analysis import trip_counts
from meshloom.analysis.trip_counts import TripCounter
from meshloom.errors import BadInput
from meshloom.interp.evaluate import evaluate
from meshloom.ir.workload import Options
from meshloom.pipeline.flow import compile_workload


def simulated(text, target="plasticine", options=None, **args):
    return compile_workload(python(text, **args), target_named(target), Options(**options or {}), args).simulate()


def folded(start, update):
    return f"def f(x):\n s = {start}\n for i in range(len(x)):\n  {update}\n return s"


BIG = np.tile(np.array([2**62, -(2**62)]), 2048)
PAIRS = "def f(x):\n s = -2 ** 62\n for i in range(len(x)):\n  s = s + x[i] + x[i] - x[i] - x[i]\n return s"
ORDERS = {
    "float product": (folded(1.0, "s *= x[i]"), np.tile(np.float32([8, 0.125]), 2048), 1.0),
    "float sum": (folded(0.0, "s += x[i]"), np.tile(np.float32([1e38, -1e38]), 2048), 0.0),
    "integer sum": (folded(0, "s += x[i]"), BIG, 0),
    "integer difference": (folded(5, "s -= x[i]"), BIG, 5),
    "guarded sum of products": (folded(0, "s += x[i] * 2 if x[i] else 1"), BIG // 2, 0),
    "regrouped terms": (PAIRS, np.full(64, 2**62), -(2**62)),
}


@pytest.mark.parametrize("target", ["plasticine", "cgra-4x4"])
@pytest.mark.parametrize("name", ORDERS)
def test_the_chosen_order_does_not_overflow(name, target):
    text, x, result = ORDERS[name]
    run = simulated(text, target, x=x)
    assert (run.result, run.matches_reference) == (result, True)


def test_instances_may_wrap_in_opposite_directions():
    x = np.repeat(np.tile([2**60, -(2**60)], 8), 4)
    found = kernel(folded(3, "s += x[i]"), {"x": x}, par=2, tile=(4,), lanes=2)
    assert found.schedule.par == 2
    assert found.returned == (3,)


def test_a_sum_that_really_overflows_still_stops_the_run():
    with pytest.raises(BadInput, match="does not fit"):
        kernel("def f(n):\n s = 0\n for i in range(n):\n  s += 2 ** 62 - i\n return s", {"n": 64})


WEDGE = """def f(x):
    s = 0
    for i in range(len(x)):
        for j in range(i):
            for k in range(i, len(x)):
                s += x[j] * x[k]
    return s"""
DOUBLING = """def f(x):
    width, s = 1, 0
    while width < len(x):
        for low in range(0, len(x), 2 * width):
            if low > 3:
                for k in range(low, min(low + width, len(x))):
                    s += x[k]
        width *= 2
    return s"""


@pytest.mark.parametrize("text", [WEDGE, DOUBLING])
def test_bounds_give_the_counts_that_a_run_does(text):
    x = np.arange(37)
    function = python(text, x=x)
    counter, seen = TripCounter(function, {}), evaluate(function, {"x": x}, observe=True).observed
    for number, lengths in enumerate(seen.trip_counts):
        counts = counter.of(number)
        assert (counts.counted, counts.total(), counts.longest) == ("bounds", sum(lengths), max(lengths))


@pytest.mark.parametrize("target", ["plasticine", "cgra-4x4"])
@pytest.mark.parametrize("text", [WEDGE, folded(0, "while s * s < x[i]: s += 1")])
def test_a_guess_is_in_no_bound_and_no_headline_after_a_run(text, target, monkeypatch):
    monkeypatch.setattr(trip_counts, "COUNTING_STEPS", 10)
    monkeypatch.setattr(trip_counts, "MAX_ENTRIES", 10)
    run = simulated(text, target, x=np.arange(40, dtype=np.int32))
    assert run.row.details["trip_counts"] == "guessed"
    assert run.row.lower_bound_cycles <= run.cycles
    assert f"({run.cycles:,} cycles, simulated)" in str(run).splitlines()[0]
