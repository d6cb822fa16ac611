"""Hints in a kernel's source reach the function, and change nothing when Python runs it."""

import numpy as np
import pytest
from support import programs
from support.like_numpy import assert_like_numpy

import meshloom
from meshloom.errors import BadInput, Refused
from meshloom.ir import walk
from meshloom.ir.function import Source

ARGS = {"m": np.arange(64.0).reshape(4, 16), "n": 2}


@meshloom.kernel
def doubled(m, n):
    spare = meshloom.place(m * 2, "dram")
    for i in meshloom.par(range(len(m)), n):
        for j in meshloom.par(range(16), lanes=4):
            m[i, j] += spare[i, j]


def test_hints_are_recorded_by_their_loops():
    text = "import meshloom\nfrom meshloom import par\ndef f(m, n):\n t = meshloom.place(m * 2, 'sram')\n"
    text += " for i in par(range(4), n):\n  for v in par(t[i], lanes=4):\n   m[i] += v"
    function = assert_like_numpy(Source("python", "k.py", text), "f", ARGS)
    assert [(hint.span.line, hint.instances, hint.lanes) for hint in function.hints] == [(5, 2, 0), (6, 0, 4)]
    assert [loop.span for loop in walk.loops(function.body)].count(function.hints[0].span) == 1
    assert {array.name: array.place for array in function.arrays} == {"m": "", "t": "sram"}
    assert function.sizes == ("n",)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for i in par(range(4)): m[i] = 0", "a number of instances, of lanes or of both"),
        ("for i in par(range(4), 0, lanes=2): m[i] = 0", "each at least 1"),
        ("for i in par(range(4), m[0, 0] > 0): m[i] = 0", "a hint must follow from constants"),
        ("for i, row in enumerate(par(m, 2)): row[0] = i", "directly after the 'in'"),
        ("for i in par(range(4), 2):\n  if m[i, 0]: break", "must run all its iterations as one loop"),
        ("for v in par((m, m.T), 2): v[0] = 0", "must run all its iterations as one loop"),
        ("place(m, 'cache')", "must be 'sram' or 'dram'"),
        ("place(n, 'sram')", "takes one of NumPy's arrays"),
        ("place(place(m, 'sram'), 'dram')", "already placed"),
    ],
)
def test_a_hint_that_means_nothing_is_an_error(body, message):
    with pytest.raises(BadInput, match=message) as error:
        programs.python(f"from meshloom import par, place\ndef f(m, n):\n {body}", **ARGS)
    assert error.value.details["line"] == 3


@pytest.mark.parametrize("target", ["cgra-4x4", "wormhole"])
def test_a_chip_that_cannot_obey_refuses(target):
    with pytest.raises(Refused, match=r"Hint\(par\), Hint\(place\)"):
        doubled.compile(**ARGS, target=target)
