"""What a network's graph computes, with no design."""

import numpy as np
from support.models import runtime_outputs

from meshloom.frontend.onnx import read_onnx
from meshloom.interp.graph import GraphRun
from meshloom.ir.network import output_values


def graph_values(network, inputs):
    values = {name: make(inputs) for name, make in network.prepared.items()}
    values |= GraphRun().graph(network.graph, values)
    return output_values(network.outputs, values)


def assert_agrees(path, inputs, dims=None, atol=2e-5):
    """The graph and the reference both give what onnxruntime does."""
    network, expected = read_onnx(path, dims), runtime_outputs(path, inputs)
    for source, values in (("graph", graph_values(network, inputs)), ("reference", network.reference(inputs))):
        assert values.keys() == expected.keys()
        for name, value in values.items():
            assert value.shape == expected[name].shape, (source, name)
            np.testing.assert_allclose(1.0 * value, 1.0 * expected[name], 1e-4, atol, err_msg=f"{source}: {name}")
    return network


def uniform(*shape, seed=1):
    return np.random.default_rng(seed).uniform(-2, 2, shape).astype(np.float32)
