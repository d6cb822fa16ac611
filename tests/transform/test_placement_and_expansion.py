"""Neither placing a graph's tensors nor writing a product out as a graph may change a value."""

import random

import numpy as np
import pytest
from support.models import Graph
from support.rewrites import check, refuted_faults

import meshloom
from meshloom.transform.expansion import expanded


def inputs(graph):
    rng = np.random.default_rng(0)
    return {each.name: rng.normal(size=each.shape).astype(np.float32) for each in graph.tensors if each.role == "input"}


@pytest.mark.parametrize("options", [{}, {"bias": True, "relu": True, "transpose_b": True}])
def test_a_fault_in_an_expansion_is_never_proved(options):
    gemm = meshloom.Gemm(3, 4, 5, dtype="fp32", **options)
    step = expanded(gemm)
    check(gemm, step)
    assert refuted_faults(step.result, inputs(step.result), gemm, step, random.Random(0), 200) > 100


def test_a_fault_in_a_placement_is_never_proved(tmp_path):
    model = Graph()
    x = model.input("x", [8, 8])
    path = model.save(tmp_path / "m.onnx", model.MatMul(model.Softmax(model.Relu(x), axis=0), x))
    steps = meshloom.compile(path, "wormhole", no_fuse=True).design.rewrites
    (at,) = (number for number, step in enumerate(steps) if step.kind == "placement")
    graph = steps[at - 1].result
    check(graph, steps[at])
    assert refuted_faults(graph, inputs(graph), graph, steps[at], random.Random(0), 100) > 50
