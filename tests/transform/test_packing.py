"""Sibling products that become one, and tensors that are stored by rows."""

import random

import numpy as np
import pytest
from msgspec.structs import replace
from support.models import Graph, conv_norm, linear
from support.rewrites import check, planted

import meshloom
from meshloom.errors import MALFORMED, BadInput
from meshloom.frontend.onnx import read_onnx
from meshloom.interp.graph import GraphRun
from meshloom.ir.packing import PLACE, packed_input
from meshloom.transform.packing import merged_siblings, rows_first
from meshloom.verify.findings import Refuted


def attention(path, tokens=12, heads=4, shared=2, width=16):
    """Each head of keys and values serves `shared` of queries, so the three products differ in their columns."""
    graph, model = Graph(), heads * width
    x = graph.input("x", [tokens, model])

    def by_heads(count):
        rows = graph.Reshape(linear(graph, x, model, count * width), [tokens, heads // shared, -1, width])
        return graph.Transpose(rows, perm=[1, 2, 0, 3])

    queries, keys, values = map(by_heads, (heads, heads // shared, heads // shared))
    scores = graph.MatMul(graph.Mul(queries, 0.25), graph.Transpose(keys, perm=[0, 1, 3, 2]))
    mixed = graph.Transpose(graph.MatMul(graph.Softmax(scores), values), perm=[2, 0, 1, 3])
    return graph.save(path, linear(graph, graph.Reshape(mixed, [tokens, model]), model, model))


def branches(path):
    graph = Graph()
    x = graph.input("image", [1, 8, 6, 6])
    first, second = (graph.Relu(conv_norm(graph, x, 8, filters, 1)) for filters in (4, 12))
    return graph.save(path, conv_norm(graph, first, 4, 8, 1), conv_norm(graph, second, 12, 8, 1))


def gated(path):
    graph = Graph()
    x = graph.input("x", [6, 16])
    gate, up = (graph.MatMul(x, graph.weight(16, 32, terms=16)) for _ in range(2))
    return graph.save(path, graph.Mul(graph.Mul(gate, graph.Sigmoid(gate)), up))


def keeps_values(graph, step):
    random = np.random.default_rng(0)
    given = {x.name: random.normal(size=x.shape).astype(np.float32) for x in graph.tensors if x.comes_in}
    inputs = (each for each in step.graph.tensors if each.comes_in)
    stored = {each.name: packed_input(each.name, [step], given.__getitem__).reshape(each.shape) for each in inputs}
    wanted, found = GraphRun().graph(graph, given), GraphRun().graph(step.graph, stored)
    return wanted.keys() == found.keys() and all(np.allclose(found[x], wanted[x], 1e-4, 1e-4) for x in wanted)


@pytest.mark.parametrize(
    ("model", "pack", "fewer"),
    [
        (attention, lambda graph: merged_siblings(graph, lambda *_: True), 2),
        (branches, lambda graph: merged_siblings(graph, lambda *_: True), 1),
        (attention, lambda graph: rows_first(graph, 64), 0),
    ],
    ids=["projections", "convolutions", "heads"],
)
def test_it_keeps_the_values_and_no_planted_fault_is_proved(tmp_path, model, pack, fewer):
    graph = read_onnx(model(tmp_path / "m.onnx")).graph
    step = pack(graph)
    products = [sum(bool(node.macs) for node in each.nodes) for each in (graph, step.graph)]
    assert products[0] - products[1] == fewer
    check(graph, step)
    assert keeps_values(graph, step)
    chooser, refuted = random.Random(0), 0
    for _ in range(250):
        try:
            check(graph, wrong := planted(step, chooser))
        except (Refuted, BadInput, *MALFORMED):
            refuted += 1
        else:
            assert keeps_values(graph, wrong)
    assert refuted > 150


def test_parts_that_overlap_are_refuted(tmp_path):
    graph = read_onnx(attention(tmp_path / "m.onnx")).graph
    step = merged_siblings(graph, lambda *_: True)
    for key, (tensor, offset, *digits) in ((key, x) for key, x in step.witness.items() if key.startswith(PLACE)):
        with pytest.raises(Refuted, match="do not abut"):
            check(graph, replace(step, witness=step.witness | {key: (tensor, offset + 1, *digits)}))


def test_siblings_stay_apart_if_that_is_faster_or_keeps_an_epilogue(tmp_path):
    assert not merged_siblings(read_onnx(attention(tmp_path / "m.onnx")).graph, lambda *_: False)
    assert not merged_siblings(read_onnx(gated(tmp_path / "m.onnx")).graph, lambda *_: True)


def test_a_network_runs_on_its_packed_weights(tmp_path):
    result = meshloom.compile(attention(tmp_path / "m.onnx"), "plasticine-sara")
    assert [step.kind for step in result.design.rewrites].count("packing") == 2 and len(result.rows) <= 3
    assert result.certificate.rechecked and any("side by side" in each for each in result.certificate.assumes)
    assert result.simulate().matches_reference
