"""Staging, fusion and lowering keep a graph's values, and their checkers prove that and nothing false."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace
from support.operations import A, B, call, layout, operation, random_operations
from support.rewrites import agree, check, refuted_faults

from meshloom.ir import walk
from meshloom.ir.function import Function, Store
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.transform.fusion import fuse
from meshloom.transform.lowering import lower
from meshloom.transform.staging import stage
from meshloom.verify.findings import Refuted


def steps(graph, ordered=False, form="matmul", **fusing):
    """Each rewrite with the graph before it."""
    staged = stage(graph)
    start = staged.result if staged else graph
    fused = fuse(start, ordered=ordered, **fusing).rewrite
    return [(graph, staged)] * bool(staged) + [
        (start, fused),
        (fused.result, lower(fused.result, lambda _: form, ordered)),
    ]


@pytest.mark.parametrize("ordered", [False, True])
def test_random_graphs_keep_their_values_and_are_proved(ordered):
    forms = Counter()
    for seed in range(60):
        graph, inputs = random_operations(seed)
        for before, step in steps(graph, ordered, "matmul" if seed % 3 else "loops"):
            check(before, step, ordered)
            assert agree(graph, step.result, inputs), (seed, step.kind)
        forms.update(type(node.callee) for node in step.result.nodes)
    assert forms[Gemm] > 10 and forms.total() < 0.8 * 60 * 7


def test_a_planted_fault_is_never_proved():
    refuted = Counter()
    for seed in range(25):
        (graph, inputs), chooser = random_operations(seed), random.Random(seed)
        for before, step in steps(graph):
            refuted[step.kind] += refuted_faults(graph, inputs, before, step, chooser, 25)
    assert min(refuted[kind] for kind in ("staging", "fusion", "lowering")) > 100


def tensors(**sizes):
    roles = {"x": "input", "w": "input", "y": "output", "t": "temporary"}
    return tuple(Tensor(name, Precision.Fp32, (size,), roles[name[0]]) for name, size in sizes.items())


def softmax(x, y, scratch):
    whole, most, total = layout(x, (4, 16)), *(layout(f"{scratch}{n}", (4, 16), (1, 0)) for n in "mt")
    powers, kinds = layout(f"{scratch}e", (4, 16)), ["parallel", "reduce"]
    return (
        operation(A, [whole], most, kinds, "fmax", y),
        operation(call("exp", call("fsub", A, B)), [whole, most], powers, name=y),
        operation(A, [powers], total, kinds, "fadd", y),
        operation(call("fdiv", A, B), [powers, total], layout(y, (4, 16)), name=y),
    )


def layer(*tail):
    a, b = layout("x", (4, 16, 8), (8, 0, 1)), layout("w", (4, 16, 8), (0, 1, 16))
    kinds = ["parallel", "parallel", "reduce"]
    product = operation(call("fmul", A, B), [a, b], layout("t", (4, 16, 8), (16, 1, 0)), kinds, "fadd", "dense")
    biased = operation(
        call("fadd", A, B), [layout("t", (4, 16)), layout("wb", (4, 16), (0, 1))], layout("tb", (4, 16)), name="bias"
    )
    return Graph("layer", tensors(x=32, w=128, wb=16, t=64, tb=64, tm=4, tt=4, te=64, y=64), (product, biased, *tail))


def test_a_product_takes_its_bias_and_a_softmax_is_one_nest_with_no_scratch():
    first, second = steps(layer(*softmax("tb", "y", "t")))[-1][1].result.nodes
    assert first.callee == Gemm(4, 16, 8, 1, *[Precision.Fp32] * 3, bias=True)
    assert (first.reads, first.operators) == ({"A": "x", "B": "w", "bias": "wb"}, ("dense", "bias"))
    assert isinstance(second.callee, Function) and len(second.callee.body) == 1
    assert [array.name for array in second.callee.arrays] == ["x0", "y0"]
    assert sum(isinstance(each, Store) for each in walk.statements(second.callee.body)) == 1


def test_equal_layers_are_one_callee():
    sizes = tensors(x=64, t=64, y=64, tam=4, tat=4, tae=64, tbm=4, tbt=4, tbe=64)
    nodes = [replace(each, operator="Softmax") for each in (*softmax("x", "t", "ta"), *softmax("t", "y", "tb"))]
    first, second = fuse(Graph("twice", sizes, tuple(nodes)), by_operator=True).rewrite.result.nodes
    assert first.callee is second.callee
    assert len(fuse(Graph("twice", sizes, tuple(nodes))).rewrite.result.nodes) == 1


def test_what_the_target_declines_runs_after_the_product_and_is_recorded():
    graph = layer(operation(call("tanh", A), [layout("tb", (64,))], layout("y", (64,)), name="Tanh"))
    fused = fuse(graph, lambda group: "no tanh here" * (len(group.nodes) > 2))
    assert [node.name for node in fused.rewrite.result.nodes] == ["dense", "dense (epilogue)"]
    assert fused.declined == ("Tanh into dense: no tanh here (at 'dense (epilogue)')",)


def test_a_cast_is_stored_and_fusing_across_it_is_refuted():
    nodes = operation(A, [layout("x", (8,))], layout("t", (8,))), operation(A, [layout("t", (8,))], layout("y", (8,)))
    plain = Graph("cast", tensors(x=8, t=8, y=8), nodes)
    cast = replace(
        plain, tensors=tuple(replace(t, precision=Precision.Fp16) if t.name == "t" else t for t in plain.tensors)
    )
    assert len(steps(cast)[-1][1].result.nodes) == 2
    before, step = steps(plain)[-1]
    (node,) = before.nodes
    narrow = tuple(replace(t, precision=Precision.Fp16) if t.role == "temporary" else t for t in node.callee.tensors)
    with pytest.raises(Refuted):
        check(replace(before, nodes=(replace(node, callee=replace(node.callee, tensors=narrow)),)), step)


def test_a_sum_written_out_as_a_tree_is_refuted_under_ordered_floats():
    summed = operation(A, [layout("x", (2, 4))], layout("y", (2, 4), (1, 0)), ["parallel", "reduce"], "fadd")
    before, step = steps(Graph("sum", tensors(x=8, y=2), (summed,)))[-1]
    check(before, step)
    with pytest.raises(Refuted, match="other values"):
        check(before, step, ordered=True)
