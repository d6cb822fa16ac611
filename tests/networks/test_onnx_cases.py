"""Models as users bring them, through `compile` and the simulator, beside onnxruntime."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from support.graph_values import assert_agrees, graph_values, uniform
from support.models import Graph, runtime_outputs
from support.paths import CASES

import meshloom
from meshloom.cost.graph_bound import useful_macs
from meshloom.errors import BadInput
from meshloom.frontend.onnx import read_onnx


def simulated(source, target=None, **args):
    run = meshloom.compile(source, target).simulate(**args)
    assert run.matches_reference, run.total.simulation.reason
    return run


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("cast_half", "cast_half_x"),
        ("selu", "selu_x"),
        ("avgpool_ceil", None),
        ("elu_22", None),
        ("greater_equal_15", None),
        ("maxpool_ceil", None),
        ("skip_layer_norm", None),
        ("conv_transpose", None),
        ("qlinear_conv", None),
        ("tiny_lstm", None),
    ],
)
def test_a_case_simulates_to_onnxruntimes_output(name, given):
    path = CASES / f"{name}.onnx"
    run = simulated(path, **({"x": np.load(CASES / f"{given}.npy")} if given else {}))
    types = {info.name: info.type.tensor_type.elem_type for info in onnx.load(path).graph.input}
    inputs = {name: run.inputs[name].astype(onnx.helper.tensor_dtype_to_np_dtype(each)) for name, each in types.items()}
    for output, expected in runtime_outputs(path, inputs).items():
        np.testing.assert_allclose(run.outputs[output], expected, 1e-4, 1e-5)


def test_a_unet_is_read_as_onnxruntime_runs_it():
    (name, spec), *_ = read_onnx(CASES / "tiny_unet.onnx").inputs.items()
    assert_agrees(CASES / "tiny_unet.onnx", {name: uniform(*spec.shape)})


def test_a_narrow_cast_rounds_and_overflows():
    (y,) = simulated(CASES / "cast_half.onnx", x=np.load(CASES / "cast_half_x.npy")).outputs.values()
    assert y.tolist() == [2048, float(np.float16(0.1)), np.inf]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_every_narrow_float_rounds_as_ml_dtypes_does(dtype, tmp_path):
    graph, to = Graph(21), onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    y = graph.Cast(graph.Cast(graph.input("x", [512]), to=to, saturate=0), to=TensorProto.FLOAT)
    x = (np.arange(-256, 256) / 32 * 2.0 ** np.arange(-16, 16).repeat(16)).astype(np.float32)
    (found,) = simulated(graph.save(tmp_path / "m.onnx", y), x=x).outputs.values()
    np.testing.assert_array_equal(found, x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(("to", "expected"), [("INT4", [7, -8, 0, 7, -8, -1]), ("UINT4", [7, 8, 0, 7, 8, 15])])
def test_a_float_outside_a_small_integer_wraps(to, expected, tmp_path):
    graph = Graph(21)
    y = graph.Cast(graph.Cast(graph.input("x", [6]), to=getattr(TensorProto, to)), to=TensorProto.FLOAT)
    run = simulated(graph.save(tmp_path / "m.onnx", y), x=np.float32([-9, -8, 0.5, 7.5, 8, 15]))
    assert run.matches_reference and [each.tolist() for each in run.outputs.values()] == [expected]


def test_unsigned_bytes_wrap_and_must_fit(tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Add(*(graph.input(name, [2], TensorProto.UINT8) for name in "ab")))
    (total,) = simulated(path, a=[200, 1], b=[100, 2]).outputs.values()
    assert total.tolist() == [44, 3]
    with pytest.raises(BadInput, match="argument 'a' holds a value that does not fit uint8"):
        simulated(path, a=[300, 1])


def test_a_sigmoid_keeps_its_digits_far_below_zero():
    x = np.load(CASES / "far_negative.npy")
    (y,) = simulated(CASES / "log_sigmoid.onnx", x=x).outputs.values()
    np.testing.assert_allclose(y, -np.logaddexp(0, -x.astype(float)), 1e-5)


def test_doubles_that_fp32_cannot_tell_apart_do_not_match(tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Sub(*(graph.input(name, [1], TensorProto.DOUBLE) for name in "ab")))
    result = meshloom.compile(path)
    assert result.simulate(a=[0.75], b=[0.1]).matches_reference
    assert not result.simulate(a=[1.7e9 + 49], b=[1.7e9]).matches_reference


def test_a_bf16_initialiser_has_its_values(tmp_path):
    graph, weights = Graph(), np.linspace(-3, 3, 4096).astype(ml_dtypes.bfloat16)
    graph.initializers.append(numpy_helper.from_array(weights, "w"))
    path = graph.save(tmp_path / "m.onnx", graph.Add(graph.input("x", [4096], TensorProto.BFLOAT16), "w"))
    (y,) = graph_values(read_onnx(path), {"x": np.zeros(4096)}).values()
    assert np.array_equal(y, weights.astype(float))


def test_a_ceiling_pool_has_no_window_that_starts_in_its_padding():
    assert read_onnx(CASES / "maxpool_ceil.onnx").macs == 144


def test_attributes_that_were_not_read_are_noted():
    result = meshloom.compile(CASES / "annotated.onnx")
    assert result.total.macs == 245_760
    assert "act_size of Gemm, weight_size of Gemm" in result.total.notes[0]
    assert result.simulate().matches_reference


def test_a_transposed_convolution_multiplies_no_inserted_zero():
    assert read_onnx(CASES / "conv_transpose.onnx").macs == 16 * 16 * 8 * 4 * 4 * 4


def test_shared_heads_are_read_once(tmp_path):
    assert meshloom.compile(CASES / "shared_heads.onnx").total.dram_bytes < 650_000
    graph = Graph()
    k = graph.Reshape(graph.Expand(graph.input("k", [2, 1, 8, 64]), [2, 4, 8, 64]), [8, 8, 64])
    path = graph.save(tmp_path / "m.onnx", graph.MatMul(graph.input("q", [8, 1, 8]), graph.Mul(k, 0.5)))
    network = assert_agrees(path, {"k": uniform(2, 1, 8, 64), "q": uniform(8, 1, 8)})
    assert max(tensor.size for tensor in network.graph.tensors) == 2 * 8 * 64


def test_an_einsum_that_only_scales_is_element_wise():
    assert meshloom.compile(CASES / "einsum_scale.onnx").total.time_us < 1.5 * 576


@pytest.mark.parametrize("scattered", [False, True])
def test_a_cache_is_appended_to_in_place(scattered, tmp_path):
    graph = Graph(24)
    past, new = graph.input("past", [1, 2, 200, 16]), graph.Tanh(graph.input("new", [1, 2, 1, 16]))
    at = graph.input("at", [1], TensorProto.INT64)
    present = graph.TensorScatter(past, new, at) if scattered else graph.Concat(past, new, axis=2)
    path = graph.save(tmp_path / "m.onnx", present, graph.ReduceSum(present, [2]))
    run = simulated(path)
    assert [tensor.size for tensor in read_onnx(path).graph.tensors if tensor.size > 99] == [run.outputs[present].size]
    assert scattered or run.total.dram_bytes < 1.2 * 4 * 2 * 200 * 16
    assert np.allclose(run.outputs[present], runtime_outputs(path, run.inputs)[present])


def test_a_model_in_memory_compiles_and_is_not_changed():
    model = onnx.load(CASES / "annotated.onnx")
    before = model.SerializeToString()
    assert simulated(model).total.macs == meshloom.compile(model, "sn40l", dtype="bf16").total.macs == 245_760
    assert model.SerializeToString() == before


def refusal(graph, folder, *outputs):
    with pytest.raises(BadInput) as caught:
        read_onnx(graph.save(folder / "m.onnx", *outputs))
    return caught.value


def test_one_error_names_every_unsupported_operator(tmp_path):
    graph = Graph()
    x = graph.input("x", [1, 2, 4, 4])
    places = graph.Reshape(graph.Cast(graph.NonZero(x), to=TensorProto.FLOAT), [-1])
    sampled = graph.GridSample(graph.GridSample(x, graph.input("grid", [1, 4, 4, 2])), "grid")
    error = refusal(graph, tmp_path, graph.Unique(places), graph.MaxPool(sampled, kernel_shape=[2, 2], outputs=2)[1])
    assert error.details["operators"] == ["NonZero", "GridSample", "Unique", "MaxPool"]
    assert "node 'GridSample_3' and 1 more (GridSample)" in error.message
    assert "--skip" not in error.message


def test_a_skip_is_advised_only_where_it_works_and_keeps_the_products(tmp_path):
    def message(middle):
        graph = Graph()
        y = graph.MatMul(middle(graph, graph.input("x", [3, 8])), graph.weight(8, 2))
        return refusal(graph, tmp_path, y).message

    advice = message(lambda g, x: g.Odd(g.Even(x, domain="local"), domain="local"))
    assert read_onnx(tmp_path / "m.onnx", skip=re.findall(r"--skip (\w+)", advice)).macs == 48
    assert "--skip" not in message(lambda g, x: g.Project(x, g.weight(8, 8), domain="local"))
    assert "--skip" not in message(lambda g, x: g.Widen(g.Slice(x, [0], [4], [1]), domain="local"))


def test_taps_on_padding_are_not_useful():
    total = meshloom.compile(CASES / "dilated.onnx").total
    assert (total.macs, total.useful_macs) == (230_400, 25_600)


BAND = np.tri(6, 9, 3, bool) & ~np.tri(6, 9, -2, bool)
MASKINGS = {
    "kept": lambda g, scores, band: g.Where(band, scores, np.finfo(np.float32).min),
    "hidden": lambda g, scores, band: g.Where(~band, -np.inf, scores),
    "added": lambda g, scores, band: g.Add(np.where(band, 0.0, -np.inf)[None, None], scores),
}


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("band", [BAND, np.tri(6, 9, 0, bool), BAND ^ np.eye(6, 9, 1, dtype=bool)])
def test_scores_outside_a_constant_band_are_not_useful(masking, band, tmp_path):
    graph, shapes = Graph(), {"q": (1, 2, 6, 4), "k": (1, 2, 4, 9), "v": (1, 2, 9, 4)}
    q, k, v = (graph.input(*each) for each in shapes.items())
    weights = graph.Softmax(MASKINGS[masking](graph, graph.Mul(graph.MatMul(q, k), 0.5), band))
    path = graph.save(tmp_path / "m.onnx", graph.MatMul(graph.Where(graph.IsNaN(weights), 0.0, weights), v))
    network = assert_agrees(path, {name: uniform(*shape) for name, shape in shapes.items()})
    assert useful_macs(network.graph) == 2 * 2 * 4 * (band.sum() if band[0, 1] == band[0, 2] else band.size)


def test_causal_attention_has_half_the_useful_work(tmp_path):
    graph = Graph(23)
    q, k, v = (graph.input(name, [1, heads, 32768, 128]) for name, heads in zip("qkv", (32, 8, 8), strict=True))
    network = read_onnx(graph.save(tmp_path / "m.onnx", graph.Attention(q, k, v, is_causal=1)))
    assert useful_macs(network.graph) == 32 * 128 * 32768 * 32769


def test_attention_refuses_a_mask_of_one_number(tmp_path):
    graph = Graph(23)
    q, k, v = (graph.input(name, [1, 2, 4, 8]) for name in "qkv")
    with pytest.raises(meshloom.BadInput, match="its mask has no axis for the keys"):
        meshloom.load(graph.save(tmp_path / "m.onnx", graph.Attention(q, k, v, graph.input("mask", []))))


def test_a_step_of_an_lstm_is_a_product_and_one_kernel():
    rows = meshloom.compile(CASES / "tiny_lstm.onnx").rows
    assert sum(not row.macs for row in rows) <= sum(bool(row.macs) for row in rows)


def test_a_cache_is_judged_with_its_rounding():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        step (float[7, 16] past, float[1, 16] new) => (float[8, 16] present, float[8, 8] y) {
            present = Concat<axis = 0>(past, new)
            across = Transpose(present)
            y = MatMul(present, across)
        }""")
    assert meshloom.compile(model, "sn40l", dtype="bf16").simulate().matches_reference
