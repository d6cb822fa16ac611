import csv
from math import prod
from statistics import mean

import numpy as np
import pytest
from support.kernels import assert_sound, computes, floats, integers, kernel, target_named, trial
from support.paths import MEASUREMENTS
from support.programs import EXAMPLES, example, python, random_nest

from meshloom.errors import BadInput, Refused
from meshloom.frontend.functions import read_function
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.cells import map_function
from meshloom.sim.run import run

TUNGSTEN = MEASUREMENTS / "tungsten.csv"


def views(design):
    return [view for phase in design.phases for op in computes(phase) for view in op.views]


@pytest.mark.parametrize("target", ["plasticine", "plasticine-sara"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name, target):
    assert_sound(trial(*example(name, 3001), target))


@pytest.mark.parametrize("name", ["dot", "saxpy", "tpchq6", "fir", "stencil"])
def test_streaming_examples_reach_the_roofline(name):
    found = trial(*example(name, 1_000_000))
    moved = sum(
        each.nbytes for each in (*found.args.values(), *found.run.outputs.values()) if isinstance(each, np.ndarray)
    )
    assert found.run.cycles <= 1.25 * moved / found.design.target.dram.gbps
    assert found.model.limited_by.startswith("DRAM bandwidth")


@pytest.mark.parametrize("seed", range(40))
def test_random_nests_match_cpython(seed):
    source, args = random_nest(seed, exits=seed % 4 == 3, floats=seed % 5 == 4)
    assert_sound(trial(read_function(source, "f", args), args))


@pytest.mark.parametrize("par", [1, 3])
def test_a_line_buffer_loads_each_row_once(par):
    found = trial(*example("stencil", 64 * 64), tile=(4,), par=par)
    assert_sound(found)
    assert {view.slots for view in views(found.design) if view.array == "grid"} == {2}
    assert found.model.operands[0].bytes_moved == (64 + 2 * (par - 1)) * 64 * 4


def test_a_producer_and_its_consumer_are_fused_on_chip():
    text = (
        "import numpy as np\n"
        "def f(x):\n"
        "    t = np.zeros(len(x))\n"
        "    for i in range(len(x)):\n"
        "        t[i] = x[i] * x[i]\n"
        "    s = 0.0\n"
        "    for i in range(len(x)):\n"
        "        s += t[i] + 1\n"
        "    return s\n"
    )
    found = kernel(text, {"x": floats(100_000)})
    assert_sound(found)
    assert len(found.design.phases) == 1
    assert found.run.dram_bytes == 400_000


def test_a_consumer_that_needs_a_whole_loop_takes_a_new_phase():
    found = trial(*example("softmax", 100_000))
    assert_sound(found)
    assert len(found.design.phases) == 3


@pytest.mark.parametrize(
    "statement",
    ["y[i] = x[k[i]]", "y[k[i]] = x[i]", "y[k[i]] += x[i]", "y[i + 1] = y[i] * 0.5 + x[i]", "y[2 * i + 1] = x[i]"],
)
@pytest.mark.parametrize("size", [900, 70_000])
def test_gather_scatter_and_dependences_through_memory(statement, size):
    """The larger arrays do not fit a memory unit."""
    text = f"def f(x, k, y):\n    for i in range(len(k)):\n        {statement}\n"
    assert_sound(kernel(text, {"x": floats(size), "k": integers(size, 400), "y": floats(size)}))


def test_a_ragged_tile_leaves_the_rest_of_the_array_alone():
    text = "def f(x, y):\n    for i in range(3, 40):\n        for j in range(1, 30):\n            y[i, j] = x[j, i]\n"
    found = kernel(text, {"x": floats(45, 45), "y": floats(45, 44)}, tile=(16, 8), par=6, lanes=4)
    assert_sound(found)
    assert (found.schedule.tile, found.schedule.par, found.schedule.lanes) == ((16, 8), 6, 4)


def test_data_dependent_timing_says_what_it_assumed():
    (sentence,) = trial(*example("spmv", 500)).model.assumed
    assert "line 9 iterates 500 times" in sentence


def test_an_early_exit_runs_serially():
    text = "def f(x):\n    for i in range(len(x)):\n        if x[i] == 77:\n            return i\n    return -1\n"
    found = kernel(text, {"x": np.arange(200, dtype=np.int32)})
    assert_sound(found)
    assert "line 2" in found.model.limited_by


@pytest.mark.parametrize("statement", ["y[i] = x[k[i] + 1]", "y[k[i] + 1] = x[i]"])
def test_an_index_out_of_range_names_its_line(statement):
    args = {"x": floats(50), "k": integers(49, 50), "y": floats(50)}
    design = kernel(f"def f(x, k, y):\n    for i in range(50):\n        {statement}\n", args).design
    with pytest.raises(BadInput, match=r"kernel.py:3.*out of range"):
        run(design, args | {"k": np.arange(50, dtype=np.int32)})


def test_an_index_that_is_sure_to_be_out_of_range_stops_the_mapping():
    function = python("def f(x):\n    for i in range(len(x)):\n        x[i] = x[i + 1]\n", x=floats(50))
    with pytest.raises(BadInput, match=r"kernel.py:3.*out of range for x"):
        map_function(function, target_named("plasticine"), Options(), {})


def test_a_load_hoisted_from_a_loop_that_never_turns_has_no_fault():
    text = "def f(x, k):\n    for i in range(k[0]):\n        k[1] = x[99] + i\n"
    assert kernel(text, {"x": integers(9, 5), "k": np.zeros(2, np.int32)}).is_right()


def test_a_store_that_does_not_fit_its_array_names_its_line():
    with pytest.raises(BadInput, match=r"kernel.py:3.*128 does not fit an element of y"):
        kernel("def f(y):\n    for i in range(200):\n        y[i] = i\n", {"y": np.zeros(200, np.int8)})


def test_an_argument_that_sized_the_tiles_cannot_change():
    args = {"x": floats(50), "n": 20, "a": 1.0}
    design = kernel("def f(x, n, a):\n    for i in range(n):\n        x[i] *= a\n", args).design
    assert np.array_equal(run(design, args | {"a": 2.0}).outputs["x"][:20], 2 * args["x"][:20])
    with pytest.raises(BadInput, match="sized for n = 20"):
        run(design, args | {"n": 21})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("histogram", {"par": 2}, "the store to counts on line 7"),
        ("prefix_sum", {"lanes": 4}, "the recurrence of total on line 8"),
        ("dot", {"tile": (50_000,)}, "PMU bytes: needs 400000, has 262144"),
        ("dot", {"tile": (4, 4)}, "two outer loops"),
        ("dot", {"tile": (30_000,), "par": 5}, "5 instances cannot share the 4 tiles"),
        ("dot", {"lanes": 17}, "lanes: needs 17, has 16"),
        ("dot", {"par": 20}, "ag sites: needs 40, has 34"),
        ("dot", {"dataflow": "reduction"}, "is for a matrix product"),
    ],
)
def test_a_schedule_that_cannot_be_obeyed_is_refused(name, options, message):
    with pytest.raises(Refused, match=message):
        trial(*example(name, 100_000), **options)


def test_ordered_floats_add_in_the_order_of_the_source():
    function, args = example("dot", 2000)
    expected = np.add.accumulate(args["x"] * args["y"])[-1]
    assert trial(function, args, ordered_floats=True).returned == (expected,)


def test_pinned_schedules_come_close_to_tungsten():
    errors = []
    for row in csv.DictReader(TUNGSTEN.read_text().splitlines()):
        if row["kernel"] in ("outer", "tpchq6"):
            size, tile = (tuple(map(int, row[column].split("x"))) for column in ("size", "tile"))
            pins = {"tile": tile, "lanes": int(row["lanes"]), "par": int(row["par"])}
            cycles = trial(*example(row["kernel"], prod(size)), "plasticine-ddr4", **pins).run.cycles
            errors.append(abs(cycles / int(row["cycles"]) - 1))
    assert mean(errors) < 0.02
    assert max(errors) < 0.07


def test_rows_that_are_read_from_dram_in_reverse_each_start_a_burst():
    text = """import meshloom
def f(a, b):
    meshloom.place(a, "dram")
    for i in range(len(a)):
        for j in range(20):
            b[i, j] = a[len(a) - 1 - i, j]"""
    found = kernel(text, {"a": floats(400, 20), "b": floats(400, 20)})
    assert found.is_right()
    assert found.model_is_within(0.1)
