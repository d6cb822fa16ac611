"""Kernels as users write them, through the whole pipeline."""

from itertools import combinations

import numpy as np
import pytest
from support.kernels import assert_sound, floats, integers, kernel, target_named
from support.programs import SEVEN_LOOPS, example, seven_loop

from meshloom.ir.workload import Options
from meshloom.mapping.rdu.cells import storage
from meshloom.pipeline import compile_workload
from meshloom.target.load import load_target
from meshloom.verify import certify


def roofline(found):
    arrays = {name: each for name, each in found.args.items() if isinstance(each, np.ndarray)}
    return sum(each.nbytes for each in arrays.values()) / found.design.target.dram.gbps


@pytest.mark.parametrize(
    ("update", "spreads"),
    [
        ("m = max(m, x[i])", True),
        ("m = max(m, x[i], x[i + 1])", True),
        ("m = x[i] if x[i] >= m else m", True),
        ("m = max(x[i], m)", False),
        ("m = m if m > x[i] else x[i]", False),
    ],
)
def test_a_maximum_treats_nans_as_python_does(update, spreads):
    x = floats(1001)
    x[[16, 500, 502, 990]], x[501] = np.nan, 9
    found = kernel(
        f"def f(x):\n m = -5.0\n for i in range(0, 1000, {1 + ('+' in update)}):\n  {update}\n return m\n", {"x": x}
    )
    assert_sound(found)
    assert (found.schedule.lanes > 1) == spreads


def test_a_larger_mesh_does_not_stretch_a_recurrence():
    cell = "t[i - 1, j - 1] + 1 if a[i] == a[j] else max(t[i - 1, j], t[i, j - 1])"
    text = f"def f(a, t):\n for i in range(1, 30):\n  for j in range(1, 30):\n   t[i, j] = {cell}\n"
    meshes = (load_target("plasticine", {"mesh.rows": rows, "mesh.cols": 8}) for rows in (6, 10, 16, 24))
    cycles = [kernel(text, {"a": integers(4, 30), "t": integers(4, 30, 30)}, mesh).run.cycles for mesh in meshes]
    assert all(larger <= 1.02 * smaller for smaller, larger in combinations(cycles, 2))


def test_stores_on_every_side_of_a_branch_need_no_load_of_the_result():
    sides = "  if x[i] > 0.5:\n   y[i] = 1.0\n  elif x[i] > 0:\n   y[i] = x[i]\n  else:\n   y[i] = x[i] / 2\n"
    found = kernel(f"def f(x, y):\n for i in range(len(x)):\n{sides}", {"x": floats(20_000), "y": floats(20_000)})
    assert_sound(found)
    assert found.run.cycles < 1.1 * roofline(found)


@pytest.mark.parametrize(
    ("then", "otherwise"),
    [
        ("y[i] = 1; x[i] = y[i] + 1", "y[i] = 2"),
        ("y[i] = 1", "y[i] = 2; x[i] = y[i] + 1"),
        ("y[i] = 1", "y[i + 1] = 2"),
        ("y[i] += 1", "if y[at] < x[3]:\n    at = i\n   y[i] += 2"),
        ("y[i + 1] = 3; y[i] += 1", "y[i] = 7; y[i] -= y[i + 1]"),
        ("y[i] = 1", "if x[i]:\n    y[i] = 2"),
        ("for j in range(x[i]):\n    y[i] = j", "y[i] = 2"),
    ],
)
def test_merged_stores_keep_their_meaning(then, otherwise):
    branch = f"  if x[at] > i % 4:\n   {then}\n  else:\n   {otherwise}\n"
    text = f"def f(x, y):\n at = 0\n for i in range(40):\n{branch} return at\n"
    assert_sound(kernel(text, {"x": 1 + integers(3, 40), "y": integers(5, 41)}))


def test_more_stores_than_a_memory_unit_has_inputs_share_nets():
    stores = "".join(
        f"  y[i, {at}] = math.{name}(x[i])\n" for at, name in enumerate(["exp", "sin", "cos", "tanh", "erf"])
    )
    found = kernel(
        f"import math\ndef f(x, y):\n for i in range(len(x)):\n{stores}", {"x": floats(4000), "y": floats(4000, 5)}
    )
    assert_sound(found)
    assert found.run.cycles < 1.3 * roofline(found)


@pytest.mark.parametrize(
    ("offsets", "loaded"), [((0, 1, 2), False), ((2, 1, 0, 1), False), ((0, 2), True), ((0, 1), True)]
)
def test_stores_that_cover_a_tile_between_them_need_no_load_of_it(offsets, loaded, monkeypatch):
    stores = "".join(f"  y[3 * i + {at}] = x[i] + {at}\n" for at in offsets)
    case = f"def f(x, y):\n for i in range(len(x)):\n{stores}", {"x": floats(101), "y": floats(303)}
    found = kernel(*case, tile=(16,))
    assert_sound(found)
    assert ("y" in [operand.name for operand in found.model.operands]) == loaded
    if loaded:
        monkeypatch.setattr(storage, "_blocks", lambda stores: [(stores, [3])])
        planted = kernel(*case, tile=(16,))
        assert not planted.is_right()
        assert certify(planted.design).verdict != "proved"


@pytest.mark.parametrize("statement", ["y[i] += a[i, j]", "y[j] += a[i, j]"])
def test_par_is_obeyed_on_a_short_loop_or_an_inner_one(statement):
    text = f"def f(a, y):\n for i in range(19):\n  for j in range(19):\n   {statement}\n"
    found = kernel(text, {"a": floats(19, 19), "y": floats(19)}, par=3)
    assert_sound(found)
    assert found.model.par == 3


def test_a_stencil_in_a_time_loop_reads_its_neighbours_from_copies():
    sweep = "  for i in range(1, 3999):\n   {}[i] = ({}[i - 1] + {}[i] + {}[i + 1]) / 3\n"
    text = f"def f(a, b):\n for t in range(20):\n{sweep.format(*'baaa')}{sweep.format(*'abbb')}"
    found = kernel(text, {"a": floats(4000), "b": floats(4000)})
    assert_sound(found)
    assert max(stage.ii for stage in found.model.stages) == 1
    assert "keeps it to one instance" in found.model.limited_by


def test_the_model_slows_a_load_while_stores_share_the_dram():
    text = "def f(x, y):\n for i in range(len(y)):\n  y[i] = x[2 * i] + x[2 * i + 1]\n"
    found = kernel(text, {"x": floats(200_000), "y": floats(100_000)}, "plasticine-sara")
    assert found.model_is_within(0.03)
    assert found.model.lower_bound_cycles > roofline(found)


@pytest.mark.parametrize("name", ["dot", "kmeans", "softmax", "spmv", "stencil", "histogram"])
def test_a_row_keeps_its_own_identities(name):
    function, args = example(name, 3001)
    row = compile_workload(function, target_named("plasticine"), Options(), args).row
    assert row.compute_cycles == row.fill_cycles + (row.iterations - 1) * row.pipeline_ii <= row.modeled_cycles
    assert all(each.depth == max(each.n_buffer_depth, each.credit_depth) for each in row.channels)


@pytest.mark.parametrize("name", SEVEN_LOOPS)
def test_the_lower_bound_counts_a_chain_and_not_the_options(name):
    function, args, _ = seven_loop(name)
    free, pinned = (
        compile_workload(function, target_named("plasticine"), options, args).row
        for options in (Options(), Options(as_written=True))
    )
    assert free.lower_bound_cycles == pinned.lower_bound_cycles <= free.modeled_cycles
    assert (free.lower_bound_cycles > pinned.iterations) == (name in ("affine", "affine_deep", "mul_chain", "select"))
