"""Arrays that span several memory units, or have more writers than one has inputs, still stay on the chip."""

import numpy as np
import pytest
from msgspec.structs import replace
from support.kernels import assert_sound, computes, floats, integers, kernel, target_named

from meshloom.design.cells import Read, Write, walk
from meshloom.errors import CheckFailed
from meshloom.sim.run import run
from meshloom.verify import certify

PLASTICINE = target_named("plasticine")
TINY_MEMORIES = replace(PLASTICINE, pmu=replace(PLASTICINE.pmu, kib=1))
CHASE = """def f(a, at):
    for i in range(len(at)):
        a[at[i]] += a[at[i] // 2]"""


def cells(design):
    (phase,) = design.phases
    return computes(phase)[0]


def on_chip(design, array):
    return all(view.buffer for view in cells(design).views if view.array == array)


def chased():
    return kernel(CHASE, {"a": floats(700), "at": integers(700, 300)}, TINY_MEMORIES, as_written=True)


def test_an_array_spans_a_chain_of_memory_units():
    found = chased()
    assert_sound(found)
    assert on_chip(found.design, "a")
    assert {len(buffer.units) for buffer in found.design.phases[0].buffers if ".a." in buffer.name} == {3}


def test_a_value_that_misses_a_unit_of_the_chain_is_caught():
    found = chased()
    (phase,) = found.design.phases
    store = next(step for step in walk(cells(found.design).body) if isinstance(step, Write))
    first = next(buffer.units[0] for buffer in phase.buffers if buffer.units[-1] == store.unit)
    (net,) = (
        net
        for net in phase.nets
        if net.network == "vector" and (store.unit, store.value.port) in [(pin.unit, pin.port) for pin in net.leaves]
    )
    kept = [place for place, pin in enumerate(net.leaves) if pin.unit != first]
    cut = replace(
        net,
        leaves=tuple(net.leaves[at] for at in kept),
        route=replace(net.route, exits=tuple(net.route.exits[at] for at in kept)),
    )
    wrong = replace(
        found.design, phases=(replace(phase, nets=tuple(cut if each is net else each for each in phase.nets)),)
    )
    assert certify(wrong).verdict == "refuted"
    with pytest.raises(CheckFailed):
        run(wrong, found.args)


@pytest.mark.parametrize("writers", [3, 5, 8])
def test_stores_of_many_loops_reach_one_buffer_through_relays(writers):
    loops = "".join(f"\n  for i in range({k}, 40):\n   a[i] = a[i] * 0.5 + a[0] + {k}" for k in range(1, writers + 1))
    found = kernel(f"def f(a):\n for t in range(9):{loops}", {"a": floats(40)}, as_written=True)
    assert_sound(found)
    assert on_chip(found.design, "a")


def test_lanes_along_a_diagonal_get_banks_of_their_own():
    inner = "for i in range(64):\n   s += a[i + t, 63 - i]"
    text = f"def f(a):\n s = 0.0\n for t in range(50):\n  {inner}\n  s *= 0.5\n return s"
    found = kernel(text, {"a": floats(114, 64)}, par=1, lanes=16)
    assert_sound(found)
    assert max(loop.memory_ii for loop in found.schedule.loops) == 1
    assert any(
        cells(found.design).views[step.view].skew for step in walk(cells(found.design).body) if isinstance(step, Read)
    )


def test_a_long_inner_loop_hides_the_wait_for_its_own_stores():
    text = "def f(x, s):\n for i in range(len(x)):\n  for j in range(len(s)):\n   s[j] = s[j] * 0.5 + x[i]"
    found = kernel(text, {"x": floats(100), "s": np.zeros(320, np.float32)}, par=1, as_written=True)
    assert_sound(found)
    assert found.run.cycles < 100 * 22 + 400


def test_a_gather_from_an_array_that_was_just_filled_needs_no_load():
    fill = "import numpy as np\ndef f(x, at):\n t = np.zeros(9)\n for i in range(9):\n  t[i] = x[i] * 2.0\n"
    gather = " for i in range(9):\n  x[i] = t[at[i] + 1]"
    assert_sound(kernel(fill + gather, {"x": floats(9), "at": integers(8, 9).astype(np.int64)}))
