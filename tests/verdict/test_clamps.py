"""A ReLU hides a rounding until its operand is near zero, so a few of many results need stronger trials."""

import numpy as np
import pytest
from support.models import Graph

import meshloom
from meshloom.interp import comparison
from meshloom.ir.workload import Options
from meshloom.pipeline.verdict import judge_network


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """A verdict on outputs that are right, but for one which the ReLU makes 0 and which is raised to a value."""
    graph = Graph()
    sums = graph.MatMul(graph.input("x", [32, 64]), graph.weight(64, 64, terms=64))
    path = graph.save(tmp_path_factory.mktemp("clamps") / "m.onnx", graph.Relu(sums), sums)
    compiled = meshloom.compile(path, "wormhole", dtype="bfp8")
    done = compiled.simulate()
    clamped, unclamped = done.outputs

    def matches(at, value):
        outputs = done.outputs | {clamped: done.outputs[clamped].copy()}
        outputs[clamped].flat[at] = value
        return judge_network(compiled.network, compiled.target, Options(), done.inputs, outputs, None).matches

    assert done.matches_reference
    return matches, done.outputs[unclamped].ravel()


def test_a_sum_just_under_zero_may_come_out_just_over(judged, monkeypatch):
    matches, sums = judged
    at = np.abs(sums + 0.016).argmin()
    assert matches(at, 0.015)
    monkeypatch.setattr(comparison, "STRONG_TRIALS", 0)
    assert not matches(at, 0.015)


def test_one_that_is_far_under_may_not(judged):
    matches, sums = judged
    assert not matches(np.abs(sums + 0.05).argmin(), 0.015)
    assert not matches(np.abs(sums + 0.016).argmin(), 0.04)
