"""A hint in the source is obeyed on an RDU, or refused with what forbids it."""

import pytest
from support.kernels import computes, floats, integers, target_named
from support.programs import python

from meshloom.design.cells import Count, walk
from meshloom.errors import Refused
from meshloom.ir.workload import Options
from meshloom.pipeline.flow import compile_workload

ARGS = {"a": floats(48, 64), "b": floats(64, 64), "x": floats(64), "at": integers(64, 48)}


def compiled(body):
    function = python(f"from meshloom import par, place\ndef f(a, b, x, at):\n {body}", **ARGS)
    result = compile_workload(function, target_named("plasticine"), Options(), ARGS)
    assert result.row.certificate
    assert result.simulate().matches_reference
    return result.design


def lanes(phase):
    return [step.lanes for step in walk(computes(phase)[0].body) if isinstance(step, Count)]


def test_each_loop_gets_what_it_asks_for():
    first, second = compiled(
        "for i in par(range(48), 5):\n  for j in par(range(64), lanes=4):\n   a[i, j] *= x[j]\n"
        " for i in par(range(64), 2, lanes=8):\n  for j in range(64):\n   b[i, j] += 1.0"
    ).phases
    assert (len(computes(first)), lanes(first)) == (5, [1, 4])
    assert (len(computes(second)), lanes(second)) == (2, [8, 1])


def test_instances_may_share_the_loop_inside_a_serial_one():
    (phase,) = compiled("for i in range(1, 48):\n  for j in par(range(64), 4):\n   a[i, j] += a[i - 1, j]").phases
    shares = [[step.share for step in walk(op.body) if isinstance(step, Count)] for op in computes(phase)]
    assert len({inner.chunk.const for _, inner in shares}) == len(shares) == 4


def test_a_hinted_product_keeps_its_loops():
    body = (
        "for i in par(range(48), 3):\n  for k in range(64):\n   for j in range(64):\n    a[i, j] += b[i, k] * b[k, j]"
    )
    design = compiled(body)
    assert not design.rewrites
    assert len(computes(design.phases[0])) == 3


@pytest.mark.parametrize("memory", ["sram", "dram"])
def test_an_array_lives_where_it_is_placed(memory):
    (phase,) = compiled(f"place(x, '{memory}')\n for i in range(48):\n  a[i, 0] = x[at[i]]").phases
    assert {bool(view.buffer) for op in computes(phase) for view in op.views if view.array == "x"} == {memory == "sram"}


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("for i in par(range(48), 4):\n  x[at[i]] += 1.0", "the store to x on line 4"),
        ("for i in par(range(2, 64), lanes=4):\n  x[i] = x[i - 2] * 2.0", "the store to x on line 4"),
        ("for i in par(range(48), lanes=4):\n  for j in range(i):\n   a[i, j] = 0.0", "line 4 would run differently"),
        ("for i in par(range(48), lanes=32):\n  x[i] = 0.0", "lanes"),
        ("for i in par(range(48), lanes=2):\n  for j in par(range(9), lanes=2):\n   a[i, j] = 0.0", "inside a loop"),
        ("for i in par(range(3), 5):\n  x[i] = 0.0", "5 instances cannot share"),
    ],
)
def test_a_hint_that_cannot_be_obeyed_is_refused(body, why):
    with pytest.raises(Refused, match=why):
        compiled(body)
