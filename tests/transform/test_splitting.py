"""Reductions that are cut into chunks."""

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
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.transform.fusion import fuse
from meshloom.transform.lowering import lower
from meshloom.transform.splitting import by_lines, split
from meshloom.verify.findings import Refuted

SHAPES = {
    "long rows": ((3, 5, 64), (320, 64, 1)),
    "one row": ((1, 1, 960), (0, 0, 1)),
    "channels last": ((6, 1, 160), (1, 0, 6)),
    "groups of channels": ((3, 80, 4), (4, 12, 1)),
}


def normalising(sizes, strides, precision=Precision.Fp32):
    """Each row less its largest element, over the sum of those differences' squares."""
    x, centred, y = (layout(name, sizes, strides) for name in ("x", "centred", "y"))
    most, total = (layout(name, sizes, (1, 0, 0)) for name in ("most", "total"))
    kinds = ["parallel", "reduce", "reduce"]
    nodes = (
        operation(A, [x], most, kinds, "fmax"),
        operation(call("fsub", A, B), [x, most], centred),
        operation(call("fmul", A, A), [centred], total, kinds, "fadd"),
        operation(call("fdiv", A, B), [centred, total], y),
    )
    roles = {"x": "input", "y": "output", "centred": "temporary", "most": "temporary", "total": "temporary"}
    tensors = (Tensor(n, precision, (sizes[0] if n in ("most", "total") else 960,), role) for n, role in roles.items())
    fused = fuse(Graph("norm", tuple(tensors), nodes)).rewrite.result
    (node,) = fused.nodes
    return fused, Rewrite("splitting", replace(fused, nodes=(replace(node, callee=split(node.callee, 100)),)))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_split_keeps_the_values_and_no_planted_fault_is_proved(shape):
    fused, step = normalising(*SHAPES[shape])
    inputs = {"x": np.random.default_rng(0).normal(size=960).astype(np.float32)}
    check(fused, step)
    check(step.result, loops := lower(step.result, lambda _: "loops"))
    assert agree(fused, loops.result, inputs)
    assert all(np.prod(array.shape) < 200 for array in loops.result.nodes[0].callee.arrays if array.role == "local")
    assert refuted_faults(fused, inputs, fused, step, random.Random(0), 150) > 100
    with pytest.raises(Refuted):
        check(fused, step, ordered=True)


def test_partial_results_keep_their_digits_in_a_narrow_format():
    fused, step = normalising(*SHAPES["long rows"], Precision.Bf16)
    check(fused, step)
    (node,) = step.result.nodes
    narrow = replace(node.callee, tensors=tuple(replace(t, precision=Precision.Bf16) for t in node.callee.tensors))
    with pytest.raises(Refuted, match="loses digits"):
        check(fused, Rewrite("splitting", replace(fused, nodes=(replace(node, callee=narrow),))))


def test_a_norm_with_few_rows_spreads_over_the_mesh(tmp_path):
    graph = models.Graph()
    x = graph.input("x", [1, 2, 256, 128])
    path = graph.save(tmp_path / "m.onnx", graph.InstanceNormalization(x, graph.weight(2), graph.weight(2)))
    chip = {"timing.reconfigure_cycles": 100}
    spread = meshloom.compile(path, "plasticine-sara", set=chip)
    assert "splitting" in [step.kind for step in spread.design.rewrites] and spread.certificate.rechecked
    assert spread.total.cycles < meshloom.compile(path, "plasticine-sara", set=chip, par=2).total.cycles / 1.5
    run = spread.simulate()
    assert run.matches_reference and run.cycles == pytest.approx(spread.total.cycles, rel=0.05)


def test_a_window_over_an_image_with_its_channels_last_runs_by_lines():
    sizes, kinds = (4, 40, 3), ["parallel", "parallel", "reduce"]
    pool = operation(A, [layout("x", sizes, (1, 4, 4))], layout("y", sizes, (40, 1, 0)), kinds, "fadd")
    tensors = Tensor("x", Precision.Fp32, (168,), "input"), Tensor("y", Precision.Fp32, (160,), "output")
    fused = fuse(Graph("pool", tensors, (pool,))).rewrite.result
    lines = by_lines(fused.nodes[0].callee)
    assert lines.nodes[0].sizes == (40, 4, 3) and by_lines(lines) is None
    check(fused, step := Rewrite("splitting", replace(fused, nodes=(replace(fused.nodes[0], callee=lines),))))
    assert agree(fused, step.result, {"x": np.arange(168, dtype=np.float32)})
