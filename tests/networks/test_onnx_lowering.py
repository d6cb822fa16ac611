"""The graph that a model becomes computes what onnxruntime does."""

from random import Random

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import models
from support.graph_values import assert_agrees, uniform
from support.graphs import random_graph
from support.models import Graph
from support.paths import SHARED

from meshloom.errors import MeshloomError
from meshloom.frontend.onnx import read_onnx

ONNX_FILES = SHARED / "onnx"
IMAGE = (2, 4, 5, 6)


def branch(graph, x):
    sides = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(op, [x], [side])], side, [], [helper.make_empty_tensor_value_info(side)]
        )
        for side, op in (("then", "Relu"), ("else", "Neg"))
    }
    return graph.If(graph.Equal(graph.Size(x), 7), **sides)


def local_function(graph, x):
    node = helper.make_node("LeakyRelu", ["a"], ["b"])
    node.attribute.append(helper.make_attribute_ref("alpha", 1))
    body = [node, helper.make_node("Mul", ["a", "b"], ["c"])]
    opsets = [helper.make_opsetid("", graph.opset)]
    graph.functions.append(helper.make_function("local", "Gate", ["a"], ["c"], body, opsets, ["alpha"]))
    return graph.Gate(graph.Gate(x, alpha=0.3, domain="local"), alpha=2.0, domain="local")


OPERATORS = {
    "conv same": lambda g, x: g.Conv(x, g.weight(3, 4, 2, 3), auto_pad="SAME_LOWER", strides=[2, 1]),
    "conv groups": lambda g, x: g.Conv(x, g.weight(6, 2, 3, 3), g.weight(6), group=2, dilations=[1, 2], pads=[1] * 4),
    "conv transposed": lambda g, x: g.ConvTranspose(x, g.weight(4, 3, 2, 2), g.weight(3), strides=[2, 2]),
    "folded norm": lambda g, x: models.conv_norm(g, x, 4, 4, 3, groups=4),
    "lone norm": lambda g, x: g.BatchNormalization(x, *(g.weight(4, terms=9, around=1) for _ in range(4))),
    "gemm": lambda g, x: g.Gemm(
        g.Flatten(x, axis=2), g.weight(3, 8), g.weight(3), transA=1, transB=1, alpha=0.5, beta=2.0
    ),
    "vectors": lambda g, x: g.MatMul(g.weight(4), g.MatMul(x, g.weight(6))),
    "einsum": lambda g, x: g.Einsum(x, g.Tanh(x), equation="bhtd,bhsd->bths"),
    "max pool": lambda g, x: g.MaxPool(x, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, dilations=[2, 1]),
    "wide pool": lambda g, x: g.MaxPool(x, kernel_shape=[5, 5], auto_pad="SAME_UPPER"),
    "average pool": lambda g, x: g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "global pools": lambda g, x: g.Mul(g.Sigmoid(g.GlobalAveragePool(x)), g.Sub(x, g.GlobalMaxPool(x))),
    "instance norm": lambda g, x: g.InstanceNormalization(x, g.weight(4), g.weight(4)),
    "group norm": lambda g, x: g.GroupNormalization(x, g.weight(4), g.weight(4), num_groups=2),
    "response norm": lambda g, x: g.LogSoftmax(g.LRN(g.Reshape(x, [4, 4, 5, 3]), size=3, alpha=0.5), axis=1),
    "gelu": lambda g, x: g.Add(g.Gelu(x), g.Gelu(x, approximate="tanh")),
    "activations": lambda g, x: g.Sum(g.HardSwish(x), g.Elu(x), g.Mish(x), g.PRelu(x, g.weight(6)), g.Clip(x, "", 0.5)),
    "functions": lambda g, x: g.Mean(g.Ceil(x), g.Sign(x), g.Pow(g.Abs(x), 1.5), g.Reciprocal(g.Exp(x)), g.Trilu(x, 1)),
    "integers": lambda g, x: g.Mod(g.Div(g.Cast(g.Mul(x, 9.0), to=TensorProto.INT64), 2), 3),
    "truths": lambda g, x: g.Cast(g.And(g.Not(g.Greater(x, 1.0)), g.GreaterOrEqual(x, 0.0)), to=TensorProto.FLOAT),
    "infinite mask": lambda g, x: g.Softmax(g.Where(np.tri(5, 6, dtype=bool), x, -np.inf)),
    "resize": lambda g, x: g.Conv(g.Resize(x, "", [1.0, 1.0, 2.0, 3.0]), g.weight(2, 4, 3, 3)),
    "depth to space": lambda g, x: g.DepthToSpace(x, blocksize=2),
    "gather points": lambda g, x: g.GatherND(x, [[[0, 3], [1, -1], [0, 0]]]),
    "expand": lambda g, x: g.Expand(g.Unsqueeze(x, [2]), [1, 1, 2, 1, 1]),
    "gated split": lambda g, x: g.Mul(*g.Split(g.MatMul(x, g.weight(6, 8)), axis=-1, num_outputs=2, outputs=2)),
    "branch": branch,
    "local function": local_function,
}


@pytest.mark.parametrize("case", OPERATORS)
def test_operators(case, tmp_path):
    graph = Graph(21)
    path = graph.save(tmp_path / "m.onnx", OPERATORS[case](graph, graph.input("x", IMAGE)))
    assert_agrees(path, {"x": uniform(*IMAGE)})


def test_an_old_operator_set_keeps_its_meanings(tmp_path):
    graph = Graph(9)
    x = graph.Softmax(graph.Dropout(models.conv_norm(graph, graph.input("x", IMAGE), 4, 4, 1), outputs=2)[0], axis=2)
    first = graph.Unsqueeze(graph.Gather(graph.Shape(x), 0), axes=[0])
    x = graph.Slice(graph.Reshape(x, graph.Concat(first, [-1], axis=0)), starts=[3], ends=[9], axes=[1])
    assert_agrees(graph.save(tmp_path / "m.onnx", graph.Clip(x, max=0.03)), {"x": uniform(*IMAGE)})


def test_random_graphs(tmp_path):
    for seed in range(150):
        assert_agrees(tmp_path / "m.onnx", random_graph(tmp_path / "m.onnx", seed, 6 + seed % 12))


def test_a_cnn_copies_nothing(tmp_path):
    path = models.small_cnn(tmp_path / "m.onnx")
    network = assert_agrees(path, {"image": uniform(2, 3, 12, 12)})
    assert not {"Flatten", "Transpose", "BatchNormalization"} & {node.operator for node in network.graph.nodes}
    assert network.macs == models.counted_macs(path)


@pytest.mark.parametrize("opset", [13, 17])
def test_a_language_model(opset, tmp_path):
    path = models.gpt2(tmp_path / "m.onnx", layers=2, width=16, heads=2, words=50, context=32, opset=opset)
    network = assert_agrees(path, {"input_ids": np.arange(-4, 12).reshape(2, 8)}, {"batch": 2, "tokens": 8})
    assert sum(node.is_contraction for node in network.graph.nodes) == 2 * 6 + 1


def test_published_architectures_have_their_multiply_adds(tmp_path):
    path = models.resnet18(tmp_path / "resnet.onnx", weights=False)
    assert read_onnx(path).macs == models.counted_macs(path) == 1_814_073_344
    tokens, width = 1024, 768
    network = read_onnx(models.gpt2(tmp_path / "gpt2.onnx", weights=False), {"batch": 1, "tokens": tokens})
    assert network.macs == 12 * (12 * tokens * width**2 + 2 * tokens**2 * width) + tokens * width * 50257


@pytest.mark.skipif(not ONNX_FILES.is_dir(), reason="the shared data is absent")
def test_real_models_have_the_multiply_adds_of_an_independent_count():
    files = sorted(ONNX_FILES.glob("*.onnx"))
    assert files
    for path in files:
        assert read_onnx(path).macs == models.counted_macs(path), path.name


def test_random_convolutions(tmp_path):
    for seed in range(40):
        random, graph = Random(seed), Graph(seed=seed)
        rank, groups, depth, filters = (random.randint(1, most) for most in (2, 3, 2, 2))
        shape = [random.randint(1, 2), groups * depth, *(random.randint(5, 7) for _ in range(rank))]
        taps, strides, dilations = ([random.randint(1, most) for _ in range(rank)] for most in (3, 2, 2))
        window = {"strides": strides, "dilations": dilations, "pads": [random.randint(0, 2) for _ in range(2 * rank)]}
        weights = graph.weight(groups * filters, depth, *taps), graph.weight(groups * filters)
        y = graph.Conv(graph.input("x", shape), *weights, group=groups, **window)
        path = graph.save(tmp_path / "m.onnx", random.choice([graph.Relu, graph.Transpose, graph.HardSwish])(y))
        assert_agrees(path, {"x": uniform(*shape)})


def test_attention_over_no_keys_is_refused():
    shapes = {"q": [1, 2, 8], "k": [1, 0, 8], "v": [1, 0, 8]}
    queries = helper.make_tensor_value_info("q", TensorProto.FLOAT, shapes["q"])
    node = helper.make_node("Attention", list(shapes), ["y"], q_num_heads=2, kv_num_heads=2)
    graph = helper.make_graph([node], "empty", [queries], [helper.make_empty_tensor_value_info("y")])
    graph.initializer.extend(helper.make_tensor(name, TensorProto.FLOAT, shapes[name], []) for name in "kv")
    with pytest.raises(MeshloomError, match="no elements"):
        read_onnx(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), None, ())
