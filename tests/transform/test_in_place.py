"""Results that replace an operand."""

import random

import numpy as np
import pytest
from msgspec.structs import replace
from support import models
from support.operations import A, B, call, layout, operation
from support.rewrites import agree, check, refuted_faults

import meshloom
from meshloom.ir.graph import Graph
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.transform.fusion import fuse
from meshloom.transform.in_place import in_place
from meshloom.verify.findings import Refuted

SIDE = 4


def matrix(name, strides=(SIDE, 1)):
    return layout(name, (SIDE, SIDE), strides)


def residual_chain(strides=(SIDE, 1), last="r1"):
    """`r0 = x w`, `r1 = x w + r0` and `r2 = x w + r1`; the output is `r2` times `last`, or `w`."""

    def product(left, right, result):
        reads = [layout(left, (SIDE,) * 3, (SIDE, 0, 1)), layout(right, (SIDE,) * 3, (0, 1, SIDE))]
        kinds = ["parallel", "parallel", "reduce"]
        return operation(call("fmul", A, B), reads, layout(result, (SIDE,) * 3, (SIDE, 1, 0)), kinds, "fadd")

    nodes = [product("x", "w", "r0")]
    for step in (1, 2):
        adding = operation(
            call("fadd", A, B), [matrix(f"t{step}"), matrix(f"r{step - 1}", strides)], matrix(f"r{step}")
        )
        nodes += [product("x", "w", f"t{step}"), adding]
    roles = {"x": "input", "w": "input", "y": "output"} | dict.fromkeys(["r0", "r1", "r2", "t1", "t2"], "temporary")
    tensors = tuple(Tensor(name, Precision.Fp32, (SIDE * SIDE,), role) for name, role in roles.items())
    return fuse(Graph("chain", tensors, (*nodes, product("r2", last, "y")))).rewrite.result


def test_a_chain_of_residual_sums_keeps_one_tensor_and_no_planted_fault_is_proved():
    fused = residual_chain(last="w")
    step = in_place(fused)
    inputs = dict(zip("xw", np.random.default_rng(0).normal(size=(2, SIDE * SIDE)).astype(np.float32), strict=True))
    check(fused, step)
    assert [each.name for each in step.result.tensors if each.role == "temporary"] == ["r0"]
    assert agree(fused, step.result, inputs)
    assert refuted_faults(fused, inputs, fused, step, random.Random(0), 150) > 110


def test_an_operand_that_is_read_later_or_in_another_order_is_kept():
    assert in_place(residual_chain((1, SIDE))) is None
    fused, eager = residual_chain(), in_place(residual_chain(last="w"))
    assert {"r0", "r2"} == {each.name for each in in_place(fused).result.tensors} - set("xwy")
    *calls, last = eager.result.nodes
    clobbered = replace(last, callee=fused.nodes[-1].callee, reads=dict.fromkeys(last.reads, "r0"))
    with pytest.raises(Refuted, match="does not hold r1"):
        check(fused, replace(eager, result=replace(eager.result, nodes=(*calls, clobbered))))


def test_residual_blocks_share_one_home_and_their_designs(tmp_path):
    graph = models.Graph()
    x = graph.input("x", [1, 16, 24, 24])

    def convolved(image):
        return graph.Conv(image, graph.weight(16, 16, 3, 3, terms=144), pads=[1] * 4)

    x = graph.Relu(convolved(x))
    for _ in range(3):
        x = graph.Relu(graph.Add(convolved(graph.Relu(convolved(x))), x))
    result = meshloom.compile(path := graph.save(tmp_path / "m.onnx", convolved(x)), "plasticine")
    assert "in_place" in [step.kind for step in result.design.rewrites] and result.certificate.rechecked
    assert len(set(result.design.order[1:-1])) == 2 and all("on_chip" in row.details for row in result.rows)
    run = result.simulate()
    ((output, expected),) = models.runtime_outputs(path, run.inputs).items()
    np.testing.assert_allclose(run.outputs[output], expected, atol=1e-4)
    assert run.cycles == pytest.approx(result.total.cycles, rel=0.05)
