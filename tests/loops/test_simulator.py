"""The simulator follows the design: each planted fault changes what it finds."""

import math
from itertools import product

import numpy as np
import pytest
from msgspec.structs import replace
from support.kernels import computes, kernel, trial
from support.programs import example

from meshloom.design.cells import Cell, walk
from meshloom.errors import BadInput, CheckFailed, Span
from meshloom.ir.function import Apply, Assign, Function, Returned, Scalar, Var
from meshloom.ir.ops import OPS
from meshloom.sim.cells.retiming import retimed
from meshloom.sim.run import run

SAMPLES = {
    "i": [0, 1, -1, 2, -7, 63, 64, 3**20, -(2**63), 2**63 - 1],
    "f": [0.0, 1.0, -1.0, 2.5, -3.75, 2049.0, 65520.0, 2.0**-25 * 3, 2.0**70, math.inf, -math.inf, math.nan],
}


@pytest.mark.parametrize("op", OPS)
def test_each_operation_means_what_the_table_says(op):
    operation, names = OPS[op], "abc"[: len(OPS[op].takes)]
    kinds = ["int" if letter == "i" else "float" for letter in operation.takes]
    value = Apply(op, tuple(map(Var, names, kinds)), Span("ops", 1))
    scalars = [Scalar(name, kind, 2**40 if kind == "int" else 1.0) for name, kind in zip(names, kinds, strict=True)]
    # A float result has no integer to size the design, so a wide constant does.
    body = Assign(Var("wide", "int"), Var("w", "int"), Span()), Assign(Var("r", operation.gives), value, Span())
    function = Function(op, (*scalars, Scalar("w", "int", 2**40)), (), body, (Returned("r"),))
    design = trial(function, dict.fromkeys(names, 1)).design
    pools = [SAMPLES[letter][:: 1 + 2 * (len(names) == 3)] for letter in operation.takes]
    for numbers in product(*pools):
        try:
            expected = operation.meaning(*numbers)
        except OverflowError:
            if op == "shl" and numbers[0] == 0:
                continue
            expected = None
        except (ArithmeticError, ValueError):
            expected = None
        if expected is None or (operation.gives == "int" and not -(2**63) <= expected < 2**63):
            with pytest.raises(BadInput, match="ops:1"):
                run(design, dict(zip(names, numbers, strict=True)))
            continue
        found = run(design, dict(zip(names, numbers, strict=True))).scalars["r"]
        with np.errstate(over="ignore"):
            exact = expected if operation.gives == "int" else pytest.approx(float(np.float32(expected)), nan_ok=True)
        assert found == exact, numbers


def with_phase(design, **changes):
    return replace(design, phases=(replace(design.phases[0], **changes),))


def subtraction():
    text = "def f(x, y, z):\n    for i in range(len(x)):\n        z[i] = x[i] - y[i]\n"
    return kernel(
        text, {name: np.arange(640, dtype=np.int32) * (at + 1) for at, name in enumerate("xyz")}, tile=(64,), par=1
    )


def test_operands_come_along_the_routes():
    found = subtraction()
    nets = list(found.design.phases[0].nets)
    a, b = (at for at, net in enumerate(nets) if ".copy0.vector" in net.name)
    nets[a], nets[b] = replace(nets[a], leaves=nets[b].leaves), replace(nets[b], leaves=nets[a].leaves)
    swapped = run(with_phase(found.design, nets=tuple(nets)), found.args)
    assert np.array_equal(swapped.outputs["z"], -found.run.outputs["z"])


def test_a_cut_route_starves_the_cell():
    found = subtraction()
    nets = tuple(
        replace(net, route=None) if ".copy0.vector" in net.name else net for net in found.design.phases[0].nets
    )
    with pytest.raises(CheckFailed, match="deadlock"):
        run(with_phase(found.design, nets=nets), found.args)


def test_a_slower_memory_makes_operands_late():
    found = subtraction()
    target = replace(found.design.target, pmu=replace(found.design.target.pmu, stages=9))
    with pytest.raises(CheckFailed, match="reads an operand at cycle"):
        run(replace(found.design, target=target), found.args)


def test_fewer_credits_slow_the_run_and_fewer_slots_overrun():
    found = subtraction()
    phase = found.design.phases[0]
    channels = tuple(replace(channel, credits=1) for channel in phase.channels)
    assert run(with_phase(found.design, channels=channels), found.args).cycles > 2 * found.run.cycles
    with pytest.raises(CheckFailed, match="overrun"):
        run(with_phase(found.design, buffers=tuple(replace(each, depth=1) for each in phase.buffers)), found.args)


def test_a_load_that_overtakes_a_store_reads_the_old_word():
    function, args = example("histogram", 300)
    args["values"][:] = 5
    found = trial(function, args)
    hurried = run(retimed(found.design, lambda op, loop: loop.ii - 1), args)
    name = function.results[0].name
    assert found.run.outputs[name][5] == 300
    assert hurried.notes["hazards"] > 0
    assert hurried.outputs[name][5] < 300


def test_a_carry_that_is_read_early_is_a_trip_older():
    found = kernel("def f(n):\n    s = 1\n    for i in range(n):\n        s = 2 * s + 1\n    return s\n", {"n": 10})
    hurried = run(retimed(found.design, lambda op, loop: loop.ii - 1), found.args)
    name = found.design.workload.results[0].name
    assert (found.run.scalars[name], hurried.scalars[name], hurried.notes["hazards"]) == (2**11 - 1, 2**6 - 1, 9)


def test_every_cell_carries_its_line():
    phase = trial(*example("black_scholes")).design.phases[0]
    ops = computes(phase)
    lines = {step.span.line for op in ops for step in walk(op.body) if isinstance(step, Cell)}
    assert len(lines) > 3
    assert 0 not in lines
