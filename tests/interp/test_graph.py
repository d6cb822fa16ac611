"""The graph evaluator against NumPy."""

import numpy as np
import pytest

from meshloom.errors import BadInput, Span
from meshloom.interp import graph as evaluator
from meshloom.interp.graph import GraphRun
from meshloom.ir.function import Assign, Var
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_graph import product_graph
from meshloom.ir.graph import Graph, Lookup, Operation, TensorRead
from meshloom.ir.layout import Border, Digit, Layout, dense, strided
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor

RANDOM = np.random.default_rng(0)


def copied(iterators, reads, result, combiner="", **inputs):
    """One operation whose value is its last read."""
    body = (Assign(Var("v", "float"), Var(reads[-1].name, "float"), Span()),)
    shape = tuple(size for size, kind in zip(result.shape, iterators, strict=True) if kind != "reduce")
    tensors = [
        Tensor(name, Precision.Fp32 if each.dtype.kind == "f" else Precision.Int32, each.shape, "input")
        for name, each in inputs.items()
    ]
    node = Operation("op", iterators, reads, body, result, combiner)
    return GraphRun().graph(Graph("g", (*tensors, Tensor("y", Precision.Fp32, shape, "output")), (node,)), inputs)["y"]


@pytest.mark.parametrize("points", [2**22, 7])
def test_a_batched_product_with_its_epilogue(points, monkeypatch):
    monkeypatch.setattr(evaluator, "_BLOCK_POINTS", points)
    a, b, bias = RANDOM.normal(size=(2, 5, 3)), RANDOM.normal(size=(2, 5, 4)), RANDOM.normal(size=4)
    graph = product_graph(Gemm(3, 4, 5, batch=2, transpose_a=True, bias=True, relu=True))
    found = GraphRun().graph(graph, {"A": a, "B": b, "bias": bias})["C"]
    np.testing.assert_allclose(found, np.maximum(a.transpose(0, 2, 1) @ b + bias, 0))


def test_a_padded_window_reads_its_fill():
    x = -1 - RANDOM.random(5)
    window = Layout("x", ((Digit(5, 1, 0, 1),), (Digit(3, 1, 0, 1),)), -1, (Border(-1, 5),))
    found = copied(("parallel", "reduce"), (TensorRead("x", window, -9),), strided("y", (5, 3), (1, 0)), "fmax", x=x)
    assert found.tolist() == [x[max(0, at - 1) : at + 2].max() for at in range(5)]


def test_a_scan_gives_running_totals():
    x = RANDOM.normal(size=(3, 4))
    found = copied(("scan", "parallel"), (TensorRead("x", dense("x", (3, 4))),), dense("y", (3, 4)), "fadd", x=x)
    np.testing.assert_allclose(found, x.cumsum(0))


def test_a_lookup_counts_from_the_end_and_stays_in_range():
    x = RANDOM.normal(size=(4, 3))
    reads = (
        TensorRead("i", strided("i", (2, 3), (1, 0))),
        TensorRead("x", strided("x", (2, 3), (0, 1)), lookup=Lookup("i", 3, 4)),
    )
    assert (copied(("parallel",) * 2, reads, dense("y", (2, 3)), x=x, i=np.array([2, -1])) == x[[2, -1]]).all()
    with pytest.raises(BadInput, match="out of range"):
        copied(("parallel",) * 2, reads, dense("y", (2, 3)), x=x, i=np.array([4, 0]))
