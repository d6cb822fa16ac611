"""Reductions that are cut into chunks."""

import random

import numpy as np
import pytest
from msgspec.structs import replace
from support import models
from support.operations import A, B, call, layout, operation
from support.rewrites import agree, check, refuted_faults

import meshloom
from meshloom.analysis import variables
from meshloom.ir.function import Const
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


def standardising(sizes, strides, squares_apart):
    """Each row of `x`, doubled if the rows are long, less its mean, over the sum of those differences' squares."""
    x, twice, centred, square, y = (layout(name, sizes, strides) for name in ("x", "twice", "centred", "square", "y"))
    total, mean, spread = (layout(name, sizes, (1, 0, 0)) for name in ("total", "mean", "spread"))
    kinds, rows = ["parallel", "reduce", "reduce"], [layout(name, sizes[:1], (1,)) for name in ("total", "mean")]
    squaring = [operation(call("fmul", A, A), [centred], spread, kinds, "fadd")]
    if squares_apart:
        squaring = [operation(call("fmul", A, A), [centred], square), operation(A, [square], spread, kinds, "fadd")]
    doubling = [operation(call("fadd", A, A), [x], twice)] * (strides[0] == max(strides))
    twice = twice if doubling else x
    nodes = (
        *doubling,
        operation(A, [twice], total, kinds, "fadd"),
        operation(call("fmul", A, Const(sizes[0] / 960)), rows[:1], rows[1]),
        operation(call("fsub", A, B), [twice, mean], centred),
        *squaring,
        operation(call("fdiv", A, B), [centred, spread], y),
    )
    counts = dict.fromkeys(["x", "twice", "centred", "square", "y"], 960) | dict.fromkeys(
        ["total", "mean", "spread"], sizes[0]
    )
    roles = {"x": "input", "y": "output"}
    tensors = (Tensor(name, Precision.Fp32, (size,), roles.get(name, "temporary")) for name, size in counts.items())
    fused = fuse(Graph("norm", tuple(tensors), nodes)).rewrite.result
    (node,) = fused.nodes
    return fused, Rewrite("splitting", replace(fused, nodes=(replace(node, callee=split(node.callee, 100)),)))


@pytest.mark.parametrize(
    ("shape", "squares_apart"),
    [("long rows", True), ("one row", False), ("channels last", False), ("groups of channels", True)],
)
def test_a_variance_shares_the_pass_of_its_mean_and_no_planted_fault_is_proved(shape, squares_apart):
    fused, step = standardising(*SHAPES[shape], squares_apart)
    inputs = {"x": np.random.default_rng(0).normal(3, size=960).astype(np.float32)}
    check(fused, step)
    check(step.result, loops := lower(step.result, lambda _: "loops"))
    assert agree(fused, loops.result, inputs)
    assert ["x0" in variables.loaded([nest]) for nest in loops.result.nodes[0].callee.body].count(True) == 2
    assert refuted_faults(fused, inputs, fused, step, random.Random(0), 200) > 130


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
    image = np.random.default_rng(0).normal(100, size=(1, 2, 256, 128)).astype(np.float32)
    image[..., 0, 0] = 1000
    assert spread.simulate(x=image).matches_reference


def test_a_window_over_an_image_with_its_channels_last_runs_by_lines():
    sizes, kinds = (4, 40, 3), ["parallel", "parallel", "reduce"]
    pool = operation(A, [layout("x", sizes, (1, 4, 4))], layout("y", sizes, (40, 1, 0)), kinds, "fadd")
    tensors = Tensor("x", Precision.Fp32, (168,), "input"), Tensor("y", Precision.Fp32, (160,), "output")
    fused = fuse(Graph("pool", tensors, (pool,))).rewrite.result
    lines = by_lines(fused.nodes[0].callee)
    assert lines.nodes[0].sizes == (40, 4, 3) and by_lines(lines) is None
    check(fused, step := Rewrite("splitting", replace(fused, nodes=(replace(fused.nodes[0], callee=lines),))))
    assert agree(fused, step.result, {"x": np.arange(168, dtype=np.float32)})


@pytest.mark.parametrize(("side", "stride"), [(14, 1), (7, 1), (29, 2)])
def test_a_depthwise_layer_between_homes_holds_its_taps_for_many_places(tmp_path, side, stride):
    graph = models.Graph()
    x = graph.Conv(graph.input("x", [1, 8, side, side]), graph.weight(96, 8, 1, 1, terms=8))
    x = graph.Conv(graph.Relu(x), graph.weight(96, 1, 3, 3, terms=9), group=96, pads=[1] * 4, strides=[stride] * 2)
    path = graph.save(tmp_path / "m.onnx", graph.Conv(graph.Relu(x), graph.weight(8, 96, 1, 1, terms=96)))
    result = meshloom.compile(path, "plasticine", set={"timing.reconfigure_cycles": 20})
    (phase,) = result.results[1].design.phases
    filters = {buffer.units for buffer in phase.buffers if ".x1" in buffer.name}
    assert phase.schedule.par <= len(filters) <= 5 * phase.schedule.par and phase.schedule.tile[-1] > 3
    run = result.simulate()
    ((output, expected),) = models.runtime_outputs(path, run.inputs).items()
    np.testing.assert_allclose(run.outputs[output], expected, atol=1e-4)
    assert result.certificate.rechecked
    assert run.rows[1].simulation.cycles == pytest.approx(run.rows[1].modeled_cycles, rel=0.1)
