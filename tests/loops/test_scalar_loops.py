from statistics import geometric_mean

import pytest
from support.kernels import kernel, trial
from support.programs import PUBLISHED_CYCLES, SEVEN_LOOPS, random_loop, seven_loop

from meshloom.errors import BadInput, Refused
from meshloom.frontend.functions import read_function
from meshloom.sim.cells import anchor
from meshloom.sim.run import run
from meshloom.verify import certify


def loop(body, start="s = 1", returned="s", over="range(n)"):
    return f"def f(n, x):\n    {start}\n    for i in {over}:\n        {body}\n    return {returned}\n"


@pytest.mark.parametrize("name", SEVEN_LOOPS)
def test_seven_loops_three_ways(name):
    function, args, result = seven_loop(name)
    found = trial(function, args)
    ways, returned = anchor(found.design, args), function.results[0].name
    assert ways.fabric.scalars[returned] == ways.pipelined_at_ii.scalars[returned] == result
    assert ways.hazards_at_ii == 0
    if max(stage.ii for stage in found.model.stages) > 1:
        assert ways.hazards_below_ii > 0
    else:
        assert ways.hazards_below_ii is None
    assert found.model_is_within(0.05)


def test_seven_loops_beat_the_published_cycles():
    gains = [published / trial(*seven_loop(name)[:2]).run.cycles for name, published in PUBLISHED_CYCLES.items()]
    assert geometric_mean(gains) >= 3
    assert min(gains) >= 1 / 1.1


@pytest.mark.parametrize(("name", "ii"), [("sum", 7), ("affine", 7), ("mul_chain", 7), ("no_carry", 1)])
def test_a_loop_runs_as_written(name, ii):
    function, args, _ = seven_loop(name)
    found = trial(function, args, "plasticine-ddr4", as_written=True)
    assert found.run.cycles == (args["n"] - 1) * ii + 6 + found.design.target.timing.startup_cycles


REDUCTIONS = {
    "sum": loop("s += i * x"),
    "difference": loop("s = s - i + 2"),
    "product": loop("s *= 1 + (i % 37 == 0)"),
    "product with a zero": loop("s *= i"),
    "min": loop("s = min(s, (i * x) % 31 - 40)"),
    "max": loop("if (i * x) % 31 > s: s = (i * x) % 31"),
    "and": loop("s &= ~(1 << i % 7)", "s = -1"),
    "or": loop("s |= i * x"),
    "xor": loop("s ^= i * x"),
    "guarded": loop("if i % 3 == 1: s += i"),
    "float sum": loop("s += i * 0.5", "s = 1.0"),
    "last": loop("s = i * x + 1"),
    "guarded last": loop("if i % 29 == 3: s = i * x"),
    "never assigned": loop("if i * x < 0: s = i"),
    "first argmax": loop("if (i * x) % 23 > b: b, s = (i * x) % 23, i", "s, b = -1, -1", "s, b"),
    "first argmin": loop("if (i * x + 5) % 23 < b: b, s = (i * x + 5) % 23, i", "s, b = -1, 99", "s, b"),
    "last of two branches": loop(
        "if i % 3 == 0:\n            if i % 7 == x % 7: s = i\n        elif i % 50 == 1: s = -i"
    ),
    "guarded argmax": loop("if i % 2 and (i * x) % 23 > b: b, s = (i * x) % 23, i", "s, b = -1, -1", "s, b"),
    "nested argmin": loop(
        "if i > x:\n            if (i * x) % 23 < b: b, s = (i * x) % 23, i", "s, b = -1, 99", "s, b"
    ),
    "downwards": loop("s += i", over="range(n, -5, -3)"),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_spread_over_lanes_and_instances(name):
    found = kernel(REDUCTIONS[name], {"n": 500, "x": 7}, lanes=5, par=3)
    assert (found.schedule.par, found.schedule.lanes) == (3, 5)
    assert certify(found.design).verdict == "proved"
    for n in (0, 1, 7, 499, 500):
        args = {"n": n, "x": 11}
        assert found._replace(run=run(found.design, args), args=args).is_right()


def test_a_true_recurrence_stays_serial_and_is_named():
    text = loop("t = i * x\n        s = (3 * s + t) % 1000")
    found = kernel(text, {"n": 200, "x": 7})
    assert (found.schedule.par, found.schedule.lanes) == (1, 1)
    assert "the recurrence of s on line 5" in found.model.limited_by
    for option in ("lanes", "par"):
        with pytest.raises(Refused, match="the recurrence of s on line 5"):
            kernel(text, {"n": 200, "x": 7}, **{option: 2})


def test_wide_integers_pair_the_lanes():
    assert kernel(loop("s += i * i"), {"n": 1000, "x": 0}, lanes=16).model.details["width"] == 32
    with pytest.raises(Refused, match="64-bit lanes: needs 16, has 8"):
        kernel(loop("s += i * i"), {"n": 10_000, "x": 0}, lanes=16)


def test_a_schedule_needs_a_loop():
    with pytest.raises(Refused, match="f has none"):
        kernel("def f(x):\n    return x + 1\n", {"x": 1}, par=2)


def test_a_long_body_is_cut_over_units():
    steps = "\n        ".join(f"s = (s ^ (i + {step})) % 8191 + x" for step in range(12))
    found = kernel(loop(steps), {"n": 20, "x": 7})
    assert found.is_right()
    assert found.model.stages[0].pcus > 12
    assert certify(found.design).verdict == "proved"


@pytest.mark.parametrize(
    ("body", "args", "message"),
    [
        ("s += 10 // (i - x)", {"x": 5}, "kernel.py:4.*division by zero"),
        ("s = 10 % (i - x)", {"x": 5}, "kernel.py:4.*division by zero"),
        ("s = s * 3 + i", {"n": 50}, "kernel.py:4.*does not fit the design's 64 bits"),
        ("s += i", {"n": 70_000}, "kernel.py:4.*does not fit the design's 32 bits"),
        ("s += i * x", {"x": 2**70}, "kernel.py:4.*does not fit"),
        ("s ^= i", {"n": 2**31 - 1}, "kernel.py:3.*past the limit"),
    ],
)
def test_a_fault_names_its_line(body, args, message):
    design = kernel(loop(body), {"n": 9, "x": 100}).design
    with pytest.raises(BadInput, match=message):
        run(design, args)


@pytest.mark.parametrize("body", ["if i != x: s += 10 // (i - x)", "s = s * 2**40 * 2**40 if i > n else s + 1"])
def test_a_branch_that_is_not_taken_has_no_fault(body):
    assert kernel(loop(body), {"n": 40, "x": 5}).is_right()


def test_a_loop_that_never_ends_is_stopped():
    design = kernel("def f(n):\n    while n != 0:\n        n -= 2\n    return n\n", {"n": 8}).design
    with pytest.raises(BadInput, match=r"kernel.py:2.*has not ended"):
        run(design, {"n": 7})


@pytest.mark.parametrize("seed", range(24))
def test_random_loops_match_the_interpreter(seed):
    source, args = random_loop(seed, exits=seed % 3 == 0)
    found = trial(read_function(source, "f", args), args)
    assert found.is_right()
    assert found.model_is_within(0.05)
    assert certify(found.design).verdict == "proved"


def test_many_open_loops_in_one_nest_get_several_sequencers():
    halvings = (f"t = i + {start}\n        while t > 1:\n            t //= 2\n            s += t" for start in range(6))
    found = kernel(loop("\n        ".join(halvings)), {"n": 20, "x": 0})
    assert found.is_right()
    assert sum("sequencer" in unit.name for unit in found.design.phases[0].units) > 1
    assert certify(found.design).verdict == "proved"
