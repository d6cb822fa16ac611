"""On each family and in each format a right result matches, and one wrong element of ordinary size does not."""

import numpy as np
import pytest
from support.models import Graph

import meshloom
from meshloom.sim import run as simulator

TENSIX = [{"dtype": each} for each in ("bf16", "bfp8", "bfp4", "int8")]
TENSIX += [{"out_dtype": "fp32"}, {"acc": "native"}, {"fidelity": "hifi2"}, {"dtype": "bfp4", "acc": "native"}]
RDU = [("plasticine", "fp32"), ("plasticine", "int32"), ("sn40l", "bf16"), ("sn40l", "fp32")]
NARROW = {"precisions": ["fp32", "fp16", "fp8"]}


def ordinary(values):
    """The index of the first of the least elements that are larger than two thirds of the others."""
    sizes = np.abs(values.ravel().astype(float))
    return np.where(sizes > np.sort(sizes)[sizes.size * 2 // 3 - 1], sizes, np.inf).argmin()


def fails_when_spoilt(result, monkeypatch, where=ordinary, factor=0, **args):
    assert result.simulate(**args).matches_reference
    honest = simulator.run

    def spoilt(*given, **options):
        done = honest(*given, **options)
        values = list(done.outputs.values())[-1].reshape(-1)
        values[where(values)] *= factor
        return done

    monkeypatch.setattr(simulator, "run", spoilt)
    run = result.simulate(**args)
    assert not run.matches_reference
    return run


@pytest.mark.parametrize(
    ("target", "options"),
    [
        *(("wormhole", each) for each in TENSIX),
        *((target, {"dtype": each}) for target, each in RDU),
        *(("plasticine", {"dtype": each, "set": NARROW}) for each in ("fp16", "fp8")),
    ],
)
def test_a_product(target, options, monkeypatch):
    run = fails_when_spoilt(meshloom.compile("gemm:64x64x128", target, **options), monkeypatch)
    assert "differs by more than rounding: element [" in run.row.simulation.reason


@pytest.mark.parametrize(("target", "chips"), [("wormhole", 2), ("blackhole", 4), ("sn40l", 8)])
def test_a_product_whose_sum_chips_share(target, chips, monkeypatch):
    fails_when_spoilt(meshloom.compile("gemm:33x35x2048", target, chips=chips, dtype="bf16"), monkeypatch)


@pytest.mark.parametrize("target", ["plasticine", "wormhole"])
def test_a_product_whose_other_rows_are_far_larger(target, monkeypatch):
    a = np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)
    a[1:] *= 1e12
    fails_when_spoilt(meshloom.compile("gemm:32x32x64", target), monkeypatch, lambda c: ordinary(c[:32]), A=a)


@meshloom.kernel
def weighted(a, x, y):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            y[i] += abs(a[i, j]) * x[j]


@pytest.mark.parametrize("target", ["plasticine", "cgra-4x4"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int32", "uint8"])
def test_a_kernel_whose_first_result_is_far_larger(target, dtype, monkeypatch):
    random = np.random.default_rng(0)
    a, x, y = (random.uniform(1, 9, shape).astype(dtype) for shape in ((12, 40), 40, 12))
    y[0] = 1e30 if dtype in ("float64", "float32") else y[0]
    result = meshloom.compile(weighted, target, args={"a": a, "x": x, "y": y})
    fails_when_spoilt(result, monkeypatch, factor=1.001 if y[0] > 9 else 0)


@meshloom.kernel
def wave(u, v):
    for _ in range(200):
        for i in range(1, len(u) - 1):
            v[i] += 0.4 * (u[i - 1] - 2 * u[i] + u[i + 1])
        for i in range(len(u)):
            u[i] += v[i]


def test_many_steps_do_not_widen_the_allowance(monkeypatch):
    """An interval round each value would more than double at every step."""
    args = {"u": np.random.default_rng(0).normal(size=16), "v": np.zeros(16)}
    fails_when_spoilt(meshloom.compile(wave, "cgra-4x4", args=args), monkeypatch, factor=1.01)


@pytest.mark.parametrize(("target", "dtype"), [("plasticine", "fp32"), ("sn40l", "bf16")])
def test_a_network(target, dtype, monkeypatch, tmp_path):
    graph = Graph()
    hidden = graph.Tanh(graph.MatMul(graph.input("x", [8, 32]), graph.weight(32, 32, terms=32)))
    path = graph.save(tmp_path / "m.onnx", graph.Softmax(graph.MatMul(hidden, graph.weight(32, 16, terms=32))))
    fails_when_spoilt(meshloom.compile(path, target, dtype=dtype), monkeypatch)


@pytest.mark.parametrize("dtype", ["bf16", "bfp8", "bfp4"])
def test_a_fused_group_on_tensix(dtype, monkeypatch, tmp_path):
    graph = Graph()
    scores = graph.Tanh(graph.MatMul(graph.input("x", [32, 64]), graph.weight(64, 32, terms=4)))
    path = graph.save(tmp_path / "m.onnx", graph.MatMul(graph.Softmax(scores), graph.weight(32, 32)))
    result = meshloom.compile(path, "wormhole", dtype=dtype)
    assert len(result.rows) == 1
    fails_when_spoilt(result, monkeypatch)


def test_a_fault_in_the_simulators_arithmetic_shows(monkeypatch):
    from meshloom.sim.cgra.alu import FLOAT_UNITS
    from meshloom.sim.elementwise import MEANINGS

    product = meshloom.compile(meshloom.Gemm(32, 32, 32, relu=True))
    kernel = meshloom.compile(weighted, "cgra-4x4", args={"a": -np.ones((2, 2)), "x": np.ones(2), "y": np.zeros(2)})
    monkeypatch.setitem(MEANINGS, "fmax", np.minimum)
    monkeypatch.setitem(FLOAT_UNITS, "fabs", float)
    assert not product.simulate().matches_reference
    assert not kernel.simulate().matches_reference
