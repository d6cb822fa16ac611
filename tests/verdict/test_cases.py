"""Results that are wrong do not match, and right ones do."""

import numpy as np
import onnx.parser
import pytest
from support.command import meshloom as command
from support.models import Graph
from support.paths import CASES

import meshloom


@pytest.fixture(autouse=True)
def _in_cases(monkeypatch):
    monkeypatch.chdir(CASES)


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("simulate remainder.py --arg a=1e9 --arg b=7", "6.0"),
        ("simulate np_max.py --arg x=nan.npy", "nan"),
        ("simulate half.py --arg a=2049", "2048.0"),
        ("simulate int_max.py --arg x=[1700000001,1700000063]", "1700000063"),
        ("simulate threshold.py --arg x=tenths.npy", "2"),
    ],
)
def test_a_right_result_matches(line, result):
    ran = command(line)
    assert ran.code == 0 and f"matches the reference; result {result}\n" in ran.out


def test_a_remainder_is_exact():
    assert command("run remainder.py --arg a=1e17 --arg b=3").out == "1.0\n"


def test_a_floor_division_is_exact(tmp_path):
    (tmp_path / "k.py").write_text("def f(a: float, b: float):\n    return a // b\n")
    run = meshloom.compile(tmp_path / "k.py", args={"a": 1.0, "b": 0.1}).simulate()
    assert run.result == 9 and run.matches_reference


def test_the_bound_of_a_nest_with_moving_ends_is_below_its_run():
    row = meshloom.compile("wedge.py", "cgra-4x4", args={"x": "wedge_x.npy"}).row
    iterations = sum(i * (300 - i) for i in range(300))
    assert row.lower_bound_cycles <= iterations <= row.modeled_cycles


@pytest.mark.parametrize("target", ["plasticine", "cgra-4x4"])
@pytest.mark.parametrize(("file", "more"), [("span.py", ""), ("delta.py", "--arg o=timestamps.npy")])
def test_lost_digits_fail_with_the_operation_the_line_and_the_way_out(file, more, target):
    ran = command(f"simulate {file} --arg t=timestamps.npy {more} -t {target}")
    assert ran.code == 1 and "lost its digits" in ran.err
    assert f"The difference at {file}:" in ran.err and "subtract a common offset" in ran.err


def test_a_16_bit_sum_that_drifts_fails():
    ones = {"A": np.ones((32, 6144), np.float32), "B": np.ones((6144, 32), np.float32)}
    native, default = (
        meshloom.compile("gemm:32x32x6144", "wormhole", acc=acc).simulate(**ones) for acc in ("native", None)
    )
    assert (native.outputs["C"] == 8192).all() and not native.matches_reference
    assert "leave out --acc native" in native.row.simulation.reason
    assert default.matches_reference


def test_a_product_of_doubles_that_fp32_cannot_tell_apart_fails():
    a, b = 1.7e9 + np.arange(16.0).reshape(8, 2), np.array([[1.0], [-1.0]])
    result = meshloom.compile("gemm:8x1x2")
    assert "lost its digits" in result.simulate(A=a, B=b).row.simulation.reason
    assert result.simulate(A=a.astype(np.float32), B=b).matches_reference


@meshloom.kernel
def variance(x):
    total, squares = 0.0, 0.0
    for value in x:
        total += value
        squares += value * value
    return squares / len(x) - (total / len(x)) ** 2


@meshloom.kernel
def differences(x, y):
    for i in range(1, len(x)):
        y[i] = (x[i] + 1e8) - (x[i - 1] + 1e8)


@meshloom.kernel
def powers(x, y):
    for i in range(len(x)):
        y[i] = np.exp(x[i])


@meshloom.kernel
def below(x):
    return sum(1 for value in x if value < 0.3)


def run(kernel, **args):
    return meshloom.compile(kernel, args=args).simulate()


def test_doubles_match_while_their_digits_survive():
    x = np.random.default_rng(0).normal(size=500)
    assert run(variance, x=x + 10).matches_reference
    assert "lost its digits" in run(variance, x=x + 1e5).row.simulation.reason


def test_digits_that_numpy_loses_too_are_no_mismatch():
    x = np.random.default_rng(0).normal(size=64)
    assert run(differences, x=x.astype(np.float32), y=np.zeros(64, np.float32)).matches_reference
    assert not run(differences, x=x, y=np.zeros(64)).matches_reference


def test_elements_that_are_never_written_do_not_dilute_the_median():
    assert not run(differences, x=np.arange(8.0) / 4, y=np.zeros(64)).matches_reference


@meshloom.kernel
def total(x):
    return sum(x)


def test_a_tail_that_is_only_noise_in_numpy_too_is_no_mismatch():
    @meshloom.kernel
    def durbin(r, y):
        y[0] = alpha = -r[0]
        beta = 1.0
        for k in range(1, len(r)):
            beta *= 1.0 - alpha * alpha
            alpha = -(r[k] + r[:k][::-1] @ y[:k]) / beta
            y[:k] += alpha * y[:k][::-1]
            y[k] = alpha

    lag = np.arange(1, 1501)
    r = (0.3 * 0.99**lag + 0.3 * 0.98**lag * np.cos(lag)).astype(np.float32)
    found = meshloom.compile(durbin, args={"r": r, "y": np.zeros_like(r)}).simulate().row.simulation
    assert found.matches_reference
    assert "over 1% off" in found.reason


def test_digits_that_only_the_compilers_order_loses_are_kept():
    x = (1e5 + np.random.default_rng(0).random(20000)) * (-1) ** np.arange(20000)
    ran = run(total, x=x.astype(np.float32))
    assert ran.matches_reference and "--ordered-floats" in ran.row.assumed[-1]


def test_one_overflow_fails_and_an_underflow_does_not():
    assert "The exp at" in run(powers, x=np.array([0.0, 1.0, 100.0]), y=np.zeros(3)).row.simulation.reason
    assert run(powers, x=np.array([0.0, -200.0, -300.0]), y=np.zeros(3)).matches_reference


def test_a_count_that_rounding_changes_fails():
    assert "The comparison at" in run(below, x=np.array([0.1, 0.3 - 1e-12])).row.simulation.reason


@pytest.mark.parametrize("chip", ["", "-t sn40l --dtype bf16"])
def test_the_lowest_float_as_a_mask_matches(chip, tmp_path):
    assert command(f"simulate mask_min.onnx {chip}").code == 0
    graph = Graph()
    mask = np.triu(np.full((8, 8), np.finfo(np.float32).min), 1)
    scores = graph.Add(graph.MatMul(graph.input("x", [8, 16]), graph.weight(16, 8, terms=16)), mask)
    path = graph.save(tmp_path / "m.onnx", graph.MatMul(graph.Softmax(scores), graph.weight(8, 16)))
    assert command(f"simulate {path} {chip}").code == 0


@pytest.mark.parametrize("line", ["tiny_llama.onnx -t sn40l --dtype bf16", "tiny_bert.onnx --arg mask=mask_padded.npy"])
def test_a_language_model_with_its_masks_matches(line):
    ran = command(f"simulate {line}")
    assert ran.code == 0 and "warning" not in ran.out


def _model(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 13]> {text}')


def test_a_model_of_doubles_says_where_its_digits_go():
    model = _model("g(double[8] x, double[8] z) => (double[8] y) { y = Sub(x, z) }")
    run = meshloom.compile(model).simulate(x=1.7e9 + np.arange(8.0), z=np.full(8, 1.7e9))
    assert not run.matches_reference
    assert "lost its digits" in run.total.simulation.reason and "doubles of x, z" in run.total.simulation.reason


@pytest.mark.parametrize("pair", [(10, 0.1), (1e10, 1e-10)])
def test_a_long_running_product_matches_on_tensix(pair):
    model = _model("g(float[2, 256] x) => (float[2, 1] y) { y = ReduceProd<axes=[1]>(x) }")
    assert meshloom.compile(model, "wormhole").simulate(x=np.tile(np.float32(pair), (2, 128))).matches_reference


def test_a_sum_that_overflows_on_tensix_names_no_option_that_it_refuses():
    a = np.tile(np.float32([3e38, -3e38]), (4, 32))
    run = meshloom.compile("gemm:4x4x64", "wormhole").simulate(A=a, B=np.ones((64, 4), np.float32))
    assert not run.matches_reference and "another order; scale its terms down" in run.row.simulation.reason


@pytest.mark.parametrize("dtype", ["bfp8", "bfp4"])
@pytest.mark.parametrize("lowest", ["-3.4028234e38", "-3.3895314e38"])
def test_a_mask_of_the_lowest_float_survives_a_block_format(dtype, lowest):
    model = _model(f"""g(float[32, 32] x, float[32, 32] s) => (float[32, 32] y, float[32, 32] mask) {{
        zero = Constant<value = float {{0}}>()  lowest = Constant<value = float {{{lowest}}}>()
        seen = Greater(s, zero)  mask = Where(seen, zero, lowest)  masked = Add(x, mask)  weights = Softmax(masked)
        y = MatMul(weights, x) }}""")
    run = meshloom.compile(model, "wormhole", dtype=dtype, no_fuse=True).simulate(s=np.tri(32, dtype=np.float32))
    assert np.array_equal(run.outputs["mask"] < -3e38, np.tri(32) == 0)
    assert all(row.simulation.matches_reference for row in run.rows)
