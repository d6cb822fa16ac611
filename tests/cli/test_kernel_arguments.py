"""Arrays that are given by their shape alone, and the formats of a kernel's arrays."""

import tracemalloc

import numpy as np
import pytest
from support.command import meshloom as command
from support.paths import EXAMPLES_DIR

import meshloom
from meshloom.errors import BadInput
from meshloom.ir.array_shapes import ArrayShape, seeded

NORM = {"x": "float32[16,64]", "gain": "float32[64]"}


def test_mapping_a_shape_allocates_nothing():
    meshloom.compile(EXAMPLES_DIR / "saxpy.py", args={"a": 2.0, "x": "float32[64]", "y": "float32[64]"})
    tracemalloc.start()
    try:
        row = meshloom.compile(
            EXAMPLES_DIR / "saxpy.py", args={"a": 2.0, "x": "float64[400000000]", "y": "fp32[400000000]"}
        ).row
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
    assert row.dram_bytes == 3 * 4 * 400_000_000


def test_a_shape_maps_like_its_values_and_is_seeded_by_name():
    by_shape = meshloom.compile(EXAMPLES_DIR / "rms_norm.py", args=NORM, seed=3)
    values = seeded(by_shape.args, 3)
    assert meshloom.compile(EXAMPLES_DIR / "rms_norm.py", args=values, seed=3).row == by_shape.row
    x, gain = values["x"], values["gain"]
    assert x.std() > 0.5
    assert not np.array_equal(x[0], gain)
    assert not np.array_equal(x, seeded(by_shape.args, 4)["x"])
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * gain
    np.testing.assert_allclose(by_shape.simulate().outputs["result"], expected, rtol=1e-5)


def test_seeded_integers_can_be_indexes():
    values = seeded({"k": ArrayShape("int32", (500,)), "table": ArrayShape("float32", (7, 1))}, 0)
    assert set(values["k"].tolist()) == set(range(7))


def test_a_loop_on_values_that_are_not_given_is_a_guess():
    args = {"starts": "int32[9]", "columns": "int32[64]", "values": "float32[64]", "x": "float32[8]"}
    assert any("guess" in note for note in meshloom.compile(EXAMPLES_DIR / "spmv.py", args=args).row.assumed)


def test_shapes_in_commands_suites_and_sweeps(tmp_path):
    dot = EXAMPLES_DIR / "dot.py"
    (tmp_path / "suite.toml").write_text(
        f"[[workloads]]\nsource = '{dot}'\nargs = {{ x = 'float32[96]', y = 'float32[96]' }}\ndtype = 'fp32'"
    )
    assert "matches" in command(f"simulate {tmp_path}/suite.toml").out
    assert abs(float(command(f"run {dot} --arg x=float32[96] --arg y=float32[96]").out)) > 0
    softmax = EXAMPLES_DIR / "row_softmax.py"
    swept = command(f"sweep {softmax} --vary arg.x=float32[8,16],float32[8,32] --json")
    assert [row["dram_bytes"] for row in swept.json["rows"]] == [1024, 2048]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flaot32[4]", "float32"),
        ("bf16[4]", "--dtype bf16"),
        ("float32[]", "1 to 8 whole numbers"),
        ("float32[4,-1]", "1 to 8 whole numbers"),
        ("int8[1000000,1000000]", "passes the limit"),
    ],
)
def test_a_bad_shape_is_named(text, message):
    with pytest.raises(BadInput, match=f"argument 'x'.*{message}"):
        meshloom.load(EXAMPLES_DIR / "softmax.py", args={"x": text})


def test_a_list_whose_length_needs_values_says_so(tmp_path):
    (tmp_path / "k.py").write_text("def f(x):\n out = []\n while x[len(out)] > 0:\n  out.append(1)\n return out")
    with pytest.raises(BadInput, match="depends on data; give values for 'x'"):
        meshloom.load(tmp_path / "k.py", args={"x": "float32[9]"})


def test_dtype_is_the_format_on_the_chip():
    def compiled(**formats):
        return meshloom.compile(EXAMPLES_DIR / "rms_norm.py", "sn40l", args=NORM, **formats)

    narrow, wide = compiled(dtype="bf16"), compiled()
    assert 2 * narrow.row.dram_bytes == wide.row.dram_bytes
    run = narrow.simulate()
    assert run.matches_reference
    assert 1e-4 < np.abs(run.outputs["result"] - wide.simulate().outputs["result"]).max() < 0.05
    function = compiled(dtype={"x": "bf16"}, out_dtype="bf16").design.workload
    assert {a.name for a in function.arrays if a.precision == "bf16"} == {"x", function.results[0].name}


def test_fp32_that_is_asked_for_is_kept_on_a_chip_with_a_narrower_default():
    args = {"a": 2.0, "x": "float32[2048]", "y": "float32[2048]"}
    usual, asked = (
        meshloom.compile(EXAMPLES_DIR / "saxpy.py", "wormhole", args=args, dtype=each) for each in (None, "fp32")
    )
    assert asked.row.dram_bytes == 2 * usual.row.dram_bytes


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        ({"dtype": "int8"}, "cannot be held as int8"),
        ({"dtype": {"z": "bf16"}}, "no float array"),
        ({"out_dtype": "bf16"}, "returns none"),
    ],
)
def test_a_format_that_does_not_apply_is_an_error(formats, message):
    with pytest.raises(BadInput, match=message):
        meshloom.load(EXAMPLES_DIR / "dot.py", args={"x": "float32[8]", "y": "float32[8]"}, **formats)
