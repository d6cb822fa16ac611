"""Constant scales that move from a product's operands to its result."""

import random

import numpy as np
import pytest
from support.models import Graph
from support.rewrites import agree, check, refuted_faults

import meshloom
from meshloom.frontend.onnx import read_onnx
from meshloom.transform.scaling import move_scales
from meshloom.verify.findings import Refuted


def scores(path, scale=0.5):
    """Queries and keys are slices of one tensor, seen by heads, and each is scaled."""
    graph = Graph()
    both = graph.input("x", [6, 16])
    queries, keys = (graph.Reshape(graph.Slice(both, [at], [at + 8], [1]), [6, 2, 4]) for at in (0, 8))
    queries, keys = graph.Transpose(queries, perm=[1, 0, 2]), graph.Transpose(keys, perm=[1, 2, 0])
    return graph.save(path, graph.MatMul(graph.Mul(queries, scale), graph.Mul(keys, scale)))


def test_the_scales_follow_the_product_and_no_planted_fault_is_proved(tmp_path):
    graph = read_onnx(scores(tmp_path / "m.onnx")).graph
    step, (source,) = move_scales(graph), (each for each in graph.tensors if each.role == "input")
    inputs = {source.name: np.random.default_rng(0).normal(size=source.shape).astype(np.float32)}
    assert [bool(node.macs) for node in step.result.nodes] == [True, False]
    check(graph, step)
    assert agree(graph, step.result, inputs)
    assert refuted_faults(graph, inputs, graph, step, random.Random(0), 200) > 130
    with pytest.raises(Refuted, match="against the options"):
        check(graph, step, ordered=True)


def test_scaled_scores_are_one_layer(tmp_path):
    result = meshloom.compile(scores(tmp_path / "m.onnx"))
    assert len(result.rows) == 1 and result.simulate().matches_reference


def test_a_scale_that_keeps_the_sum_in_range_stays(tmp_path):
    result = meshloom.compile(scores(tmp_path / "m.onnx", 1e-20))
    assert [bool(row.macs) for row in result.rows] == [False, True]
    assert result.simulate(x=np.full((6, 16), 1e30)).matches_reference
