"""Stencils that feed one another pass their rows through line buffers, and one that is too short is never proved."""

import numpy as np
import pytest
from support.kernels import assert_sound, floats, kernel
from support.stencil_chains import stencil_chain
from support.steps import CHIP, verdicts

from meshloom.analysis.polyhedra import Polyhedra
from meshloom.frontend.functions import read_function
from meshloom.ir.function import Source
from meshloom.target.load import load_target
from meshloom.transform.loops import storage, time_steps
from meshloom.transform.loops.reschedule import fused_sweeps, reschedules

SMALL = CHIP._replace(instances=1, memory=256)
BLUR = """def f(a, b):
    across = a[:, :-2] + a[:, 1:-1] + a[:, 2:]
    b[1:-1, 1:-1] = across[:-2] + across[1:-1] + across[2:]"""
DIFFUSION = """def f(a, b):
    for step in range(12):
        b[0] = 0.1 * step
        b[1:-1] = 0.5 * (a[:-2] + a[2:])
        a[1:-1] = 0.5 * (b[:-2] + b[2:])"""
DISTANCES = """import numpy as np
def f(x, y, out):
    dx = x[:, None] - x
    dy = y[:, None] - y
    weight = 1 / (dx * dx + dy * dy + 1)
    out[0] = (dx * weight).sum(axis=1)
    out[1] = (dy * weight).sum(axis=1)"""


@pytest.mark.parametrize(
    ("text", "args", "note"),
    [
        (BLUR, {"a": floats(400, 256), "b": floats(400, 256)}, "across becomes a line buffer of 4 rows"),
        (DIFFUSION, {"a": floats(600, 64), "b": floats(600, 64)}, "becomes a line buffer"),
        (DISTANCES, {"x": floats(320), "y": floats(320), "out": floats(2, 320)}, "weight becomes a scalar"),
    ],
)
def test_temporaries_stay_off_the_dram(text, args, note):
    chip = load_target("plasticine", {"pmu.kib": 4})
    found, plain = (kernel(text, args, chip, as_written=as_written) for as_written in (False, True))
    assert_sound(found)
    assert any(note in each for step in found.design.rewrites for each in step.notes)
    assert found.run.cycles < plain.run.cycles / 1.5


def steps_for(function):
    """Each with the function before it."""
    if not (nest := Polyhedra(function, 0, 1)).carries(0):
        yield from ((function, step) for step in reschedules(function, 0, len(function.body), SMALL))
    elif first := time_steps.pipelined(nest, 2, streamed=True):
        yield function, first
        versions = [array.name for array in first.result.arrays]
        yield first.result, fused_sweeps(first.result, 0, SMALL, versions, "one nest")


def outcomes(text, args):
    steps = list(steps_for(read_function(Source("python", "kernel.py", text), None, args)))
    has_lines = any("line buffer" in note for _, step in steps for note in step.notes)
    return has_lines, {verdicts(before, step, args) for before, step in steps}


def test_random_stencils_keep_every_bit_and_are_proved():
    found = [outcomes(*stencil_chain(seed, 16, 8)) for seed in range(6)]
    assert sum(has_lines for has_lines, _ in found) >= 3
    assert set().union(*(each for _, each in found)) == {(True, True)}


def test_a_line_buffer_that_is_too_short_is_never_proved(monkeypatch):
    monkeypatch.setattr(storage, "_ring", lambda *_: 2)
    assert outcomes(BLUR, {"a": floats(16, 8), "b": floats(16, 8)}) == (True, {(False, False)})


@pytest.mark.parametrize("holes", [(), (700,), (900, 30)])
def test_lanes_share_an_argmax_and_find_the_first_nan(holes):
    x = floats(1000)
    x[[100, 500]], x[list(holes)] = np.inf, np.nan
    found = kernel("import numpy as np\ndef f(x):\n    return np.argmax(x)", {"x": x})
    assert_sound(found)
    assert found.returned == (np.argmax(x),)
    assert found.schedule.lanes > 1
