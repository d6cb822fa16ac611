"""Quantised models run in their own formats, or say that they do not."""

import numpy as np
import pytest
from support import models
from support.graph_values import assert_agrees, uniform
from support.models import Graph
from support.paths import CASES

import meshloom
from meshloom.errors import BadInput, Refused
from meshloom.frontend.onnx import read_onnx
from meshloom.interp.graph import GraphRun
from meshloom.ir.precision import Precision
from meshloom.network.quantising import SCALE, in_int8


def operand_formats(graph):
    tensors = {tensor.name: tensor.precision for tensor in graph.tensors}
    return {tensors[name] for node in graph.nodes if node.macs for name in node.sources}


def residual_block(path, zero):
    """In the form that quantisers write: a QuantizeLinear and a DequantizeLinear around each float operator."""
    graph = Graph(21)

    def through_codes(x, scale):
        return graph.DequantizeLinear(graph.QuantizeLinear(x, scale, zero), scale, zero)

    def weights(*shape):
        codes = graph.random.integers(-127, 128, shape).astype(np.int8)
        return graph.DequantizeLinear(codes, uniform(shape[0]) / 9999 + 0.001, axis=0)

    x = through_codes(graph.input("x", [1, 4, 6, 6]), 0.0173)
    y = through_codes(graph.Conv(x, weights(4, 4, 3, 3), graph.weight(4), pads=[1] * 4), 0.0291)
    y = graph.Flatten(through_codes(graph.Add(x, y), 0.0413))
    return graph.save(path, graph.MatMul(y, graph.Transpose(weights(5, 144))))


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-9), np.uint8(101)])
def test_products_between_quantisers_multiply_the_codes(zero, tmp_path):
    path = residual_block(tmp_path / "m.onnx", zero)
    assert operand_formats(assert_agrees(path, {"x": uniform(1, 4, 6, 6)}).graph) == {Precision.Int8}
    assert zero != 101 or meshloom.compile(path).simulate().matches_reference


def test_integer_products_are_in_int8_where_the_target_multiplies_it_and_say_so_elsewhere():
    result = meshloom.compile(CASES / "qlinear_conv.onnx", "wormhole")
    assert [(row.macs, row.precision) for row in result.rows if row.macs] == [(225_792, "int8")]
    notes = meshloom.compile(CASES / "qlinear_conv.onnx").total.notes
    assert any("does not multiply int8" in note for note in notes)


def test_a_float_model_is_costed_in_int8_and_not_simulated(tmp_path):
    graph = Graph()
    hidden = graph.Relu(models.linear(graph, graph.input("x", [4, 64]), 64, 64))
    path = graph.save(tmp_path / "m.onnx", models.linear(graph, hidden, 64, 16))
    formats = {"precisions": ["fp32", "int32", "int8"]}
    floats, integers = (meshloom.compile(path, set=formats, dtype=dtype, no_fuse=True) for dtype in (None, "int8"))
    assert {row.precision for row in integers.rows if row.macs} == {"int8"}
    assert integers.total.macs == floats.total.macs and len(integers.rows) == len(floats.rows)
    assert integers.total.dram_bytes < 0.4 * floats.total.dram_bytes
    with pytest.raises(BadInput, match="only costs a float model"):
        integers.simulate()
    with pytest.raises(Refused, match="does not multiply int8"):
        meshloom.compile(path, dtype="int8")


def test_the_graph_in_int8_does_the_same_work_on_values_that_its_scale_holds(tmp_path):
    graph = Graph()
    x = graph.input("x", [3, 4])
    y = graph.MatMul(graph.ReduceMax(graph.Add(graph.MatMul(x, np.eye(4)[::-1]), x), axes=[0]), np.tri(4))
    network = read_onnx(graph.save(tmp_path / "m.onnx", y))
    floats = {name: make({"x": uniform(3, 4).round()}) for name, make in network.prepared.items()}
    codes = {name: values / SCALE for name, values in floats.items()}
    (expected,), (found,) = (
        GraphRun().graph(network.graph, floats).values(),
        GraphRun().graph(in_int8(network.graph), codes).values(),
    )
    assert np.array_equal(found, expected) and expected.any()


@pytest.mark.parametrize(("rows", "target"), [(1, "plasticine"), (3, "plasticine"), (1, "cgra-4x4")])
def test_weights_of_4_bits_are_stored_so_and_one_row_decodes_them_as_it_goes(rows, target, tmp_path):
    graph, settings = Graph(), {"K": 64, "N": 32, "bits": 4, "block_size": 32, "domain": models.RUNTIME}
    codes = graph.random.integers(0, 256, (32, 2, 16)).astype(np.uint8)
    y = graph.MatMulNBits(graph.input("x", [rows, 64]), codes, uniform(64) / 16, **settings)
    run = meshloom.compile(graph.save(tmp_path / "m.onnx", graph.Relu(y)), target).simulate()
    assert run.matches_reference and run.total.macs == rows * 64 * 32
    if target == "plasticine":
        assert run.total.compulsory_bytes == codes.size + 4 * (64 + rows * (64 + 32))
        assert rows > 1 or run.total.dram_bytes == run.total.compulsory_bytes


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float32])
def test_weights_that_a_cast_decodes_are_not_silently_costed_as_floats(dtype, tmp_path):
    graph = Graph()
    weights = graph.Mul(graph.Cast(np.ones((32, 16), dtype), to=1), 0.25)
    notes = read_onnx(graph.save(tmp_path / "m.onnx", graph.MatMul(graph.input("x", [2, 32]), weights))).notes
    assert any(f"Cast widens {np.dtype(dtype)} weights" in note for note in notes) == (dtype is not np.float32)
