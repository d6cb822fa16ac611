"""Weights, symbolic sizes, skipped operators and wrong files."""

import random
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support import models
from support.graph_values import graph_values
from support.models import Graph

from meshloom.errors import BadInput
from meshloom.frontend.onnx import read_onnx
from meshloom.ir.network import Skipped

X = np.random.default_rng(0).normal(size=(3, 40)).astype(np.float32)


def saved(path, build, shape=(3, 40), **settings):
    graph = Graph(**settings)
    return graph.save(path, build(graph, graph.input("x", shape)))


def dense_layer(graph, x):
    return graph.MatMul(x, graph.weight(40, 50))


def with_external_weights(folder, location="weights.bin"):
    model = onnx.load(saved(folder / "whole.onnx", dense_layer))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_external_weights_are_read_and_absent_ones_become_inputs(tmp_path):
    path = with_external_weights(tmp_path)
    (value,) = graph_values(read_onnx(path), {"x": X}).values()
    (expected,) = models.runtime_outputs(tmp_path / "whole.onnx", {"x": X}).values()
    assert np.allclose(value, expected, atol=1e-4)
    (tmp_path / "weights.bin").unlink()
    network = read_onnx(path)
    assert network.inputs["w0"].shape == (40, 50)
    assert "not in the file" in network.notes[0]


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_weights_stay_inside_the_folder(tmp_path, way):
    (tmp_path / "model").mkdir()
    (tmp_path / "other.bin").write_bytes(bytes(8000))
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "other.bin")
    location = {"relative": "../other.bin", "absolute": str(tmp_path / "other.bin"), "link": "link.bin"}[way]
    with pytest.raises(BadInput, match="stored outside the model's folder"):
        read_onnx(with_external_weights(tmp_path / "model", location))


def test_a_short_weights_file_is_named_once_it_is_needed(tmp_path):
    path = with_external_weights(tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(10))
    network = read_onnx(path)
    with pytest.raises(BadInput, match=r"weights\.bin: the file ends before the weight 'w0' does"):
        graph_values(network, {"x": X})


def test_symbolic_sizes(tmp_path):
    path = saved(tmp_path / "m.onnx", dense_layer, [None, "past + new", 40])
    assert read_onnx(path, {"x_0": 2, "past": 3, "new": 4}).macs == 2 * 7 * 40 * 50
    with pytest.raises(
        BadInput, match=r"m\.onnx: no value for the symbolic size x_0, new; give --dim x_0=N --dim new=N"
    ):
        read_onnx(path, {"past": 3})


def test_a_skipped_operator_passes_its_input_on(tmp_path):
    path = saved(tmp_path / "m.onnx", lambda g, x: g.Relu(g.Mystery(g.Mystery(x, domain="local"), domain="local")))
    with pytest.raises(BadInput, match=r"node 'Mystery_0' and 1 more \(Mystery\): .* --skip Mystery leaves it out"):
        read_onnx(path)
    network = read_onnx(path, skip=["Mystery"])
    assert network.skipped == (Skipped("Mystery", 2),)
    for values in (graph_values(network, {"x": X}), network.reference({"x": X})):
        assert np.array_equal(*values.values(), np.maximum(X, 0))
    with pytest.raises(BadInput, match="no operator 'mystery' to skip; did you mean 'Mystery'"):
        read_onnx(path, skip=["mystery"])


def test_a_skipped_operator_of_another_shape_becomes_an_input_and_its_producer_still_runs(tmp_path):
    path = saved(tmp_path / "m.onnx", lambda g, x: g.Neg(g.TopK(g.Tanh(x), [5], outputs=2)[0]))
    network = read_onnx(path, skip=["TopK"])
    assert [node.operator for node in network.graph.nodes] == ["Tanh", "Neg"]
    inputs = {"x": X, "TopK1_0": X[:, :5], "TopK1_1": np.ones((3, 5), int)}
    assert network.inputs.keys() == inputs.keys()
    for values in (graph_values(network, inputs), network.reference(inputs)):
        assert np.array_equal(*values.values(), -X[:, :5])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.MatMul(x, g.weight(7, 2)), "node 'MatMul_0' (MatMul): Incompatible dimensions"),
        (lambda g, x: g.Relu("nothing"), "'nothing' is not made by an earlier node"),
        (lambda g, x: g.Relu(x, x), "node 'Relu_0' (Relu): "),
        (lambda g, x: g.Reshape(x, g.input("s", [2], TensorProto.INT64)), "depends on values that are not constants"),
        (lambda g, x: g.Gather(x, [3]), "an index is outside the 3 elements of axis 0"),
        (lambda g, x: g.Cast(x, to=TensorProto.STRING), "tensors of type string are not supported"),
        (lambda g, x: g.Expand(x, [2**30, 2**30, 1, 1]), "over the limit"),
        (lambda g, x: g.Expand(x, [0, 2**62, 1, 1]), "node 'Expand_0' (Expand): the shape [0, 4611686018427387904, "),
        (lambda g, x: g.Add(x, g.input("s", [0, 2**62, 1, 1])), "1, 1] of 's' is negative, or over the limit"),
        (lambda g, x: g.GlobalLpPool(g.input("s", [1, 2, 4]), p=0), "(GlobalLpPool): its p is 0"),
        (lambda g, x: g.LpNormalization(x, p=3), "(LpNormalization): its p is 3, and must be 1 or 2"),
        (lambda g, x: g.ScatterND(x, g.input("s", [], TensorProto.INT64), x), "indexes of shape [] do not fit"),
        (lambda g, x: g.Add(x, g.ReduceSum(g.ConstantOfShape([2**18, 2**18]))), "too large to fold"),
        (lambda g, x: g.Add(x, g.SplitToSequence([1.0, 2, 3], [1, 2])), "gives a sequence of tensors"),
        (
            lambda g, x: g.ConvTranspose(g.input("s", [1, 1, 2]), g.weight(1, 1, 2), strides=[10**7]),
            "a stride over 4,096 is not supported",
        ),
    ],
)
def test_a_wrong_graph_names_its_node(tmp_path, build, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read_onnx(saved(tmp_path / "m.onnx", build))


@pytest.mark.parametrize(
    "data", [b"", b"Layer,M,N,K\n", b"version https://git-lfs.github.com/spec/v1\n", b"\x3a\xff\x7f"]
)
def test_other_files_are_not_models(tmp_path, data):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(BadInput, match="this is not an ONNX model"):
        read_onnx(tmp_path / "m.onnx")


def test_a_damaged_file_is_read_or_refused(tmp_path):
    whole = models.resnet18(tmp_path / "m.onnx", side=32, width=2, weights=False).read_bytes()
    choose, refused = random.Random(0), 0
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[choose.randrange(len(whole))] = choose.choice([0, 1, 2, 3, 127, 255])
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            read_onnx(tmp_path / "m.onnx")
        except BadInput:
            refused += 1
    assert refused > 50
