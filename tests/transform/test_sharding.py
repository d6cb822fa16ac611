"""Several chips compute what one does, and no wrong split or schedule is proved."""

import random

import numpy as np
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper
from support.faults import put, walk
from support.kernels import floats
from support.operations import random_operations

import meshloom
from meshloom.cost.collectives import estimate
from meshloom.design.storage import dumps, loads
from meshloom.errors import BadInput, Refused
from meshloom.interp.graph import GraphRun
from meshloom.ir.collective import Collective
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.mapping.collectives import map_collective
from meshloom.pipeline import compile_workload
from meshloom.sim.collectives import run_collective
from meshloom.sim.run import run
from meshloom.verify import certify

PLASTICINE = meshloom.load_target("plasticine")


def collective(kind, chips, ring_chips=3, size=600):
    target = meshloom.load_target("plasticine", {"interconnect.ring_chips": ring_chips})
    work = Collective(kind, chips, size * chips, Precision.Int32, Precision.Int32, "add" * (kind == "all-reduce"), 3)
    return map_collective(work, target, Options())


@pytest.mark.parametrize("kind", ["all-reduce", "all-gather", "send"])
@pytest.mark.parametrize(("chips", "ring_chips"), [(2, 3), (3, 3), (4, 8), (8, 8)])
@pytest.mark.parametrize("size", [6, 60_000])
def test_a_collective_moves_its_values_in_the_modelled_time(kind, chips, ring_chips, size):
    design = collective(kind, chips, ring_chips, size)
    assert design.transfers[0].whole == (kind == "all-reduce" and (size == 6 or chips == 2))
    held = list(np.random.default_rng(0).integers(99, size=(chips, design.tensors[0].size), dtype=np.int32))
    gathered = np.concatenate([each.reshape(-1, 3) for each in held], 1).ravel()
    results, cycles, _ = run_collective(design, held)
    for chip, result in enumerate(results):
        assert np.array_equal(result, {"all-reduce": sum(held), "all-gather": gathered, "send": held[chip]}[kind])
    assert certify(design).rechecked and cycles == pytest.approx(estimate(design).modeled_cycles, rel=0.02)


@pytest.mark.parametrize("size", [6, 60_000])
def test_a_sum_that_is_lost_doubled_or_sent_over_no_link_is_refuted(size):
    design = collective("all-reduce", 4, ring_chips=8, size=size)
    steps = design.transfers
    for at, step in enumerate(steps):
        changes = [(), (replace(step, adds=not step.adds),), (replace(step, source=(step.source + 2) % 4),)]
        changes.append((replace(step, whole=not step.whole),))
        for change in changes + [(step, step)] * step.adds:
            assert certify(replace(design, transfers=(*steps[:at], *change, *steps[at + 1 :]))).verdict == "refuted"
    assert "no link" in certify(replace(collective("all-reduce", 4), target=design.target)).failures[0]


@pytest.mark.parametrize(("shape", "reduces"), [("64x96x50", False), ("7x5x512", True)])
def test_a_product_is_split(shape, reduces):
    result = meshloom.compile(f"gemm:{shape}", chips=4, bias=True, relu=True)
    done = result.simulate()
    assert done.matches_reference and done.cycles == pytest.approx(result.row.modeled_cycles, rel=0.05)
    assert any(claim.startswith("collectives") for claim in result.row.certificate.proves) == reduces
    assert done.row.simulation.activity == pytest.approx(result.row.activity, rel=0.02)
    assert result.row.macs == np.prod([int(size) for size in shape.split("x")])
    assert certify(loads(dumps(result.design))).rechecked


def test_four_chips_are_nearly_four_times_as_fast():
    one, four = (meshloom.compile("gemm:1024x1024x1024", chips=chips).row for chips in (1, 4))
    assert four.lower_bound_cycles < four.modeled_cycles < one.modeled_cycles / 3.5


def test_what_cannot_be_split_is_refused():
    with pytest.raises(Refused, match="divides by 3"):
        meshloom.compile("gemm:64x64x64", chips=3)
    with pytest.raises(Refused, match="interconnect"):
        meshloom.compile("gemm:4x4x4", "cgra-4x4", chips=2)
    with pytest.raises(BadInput, match="equal stages"):
        meshloom.compile("gemm:64x64x64", chips=4, pipeline=3)


def sharded(seed):
    graph, inputs = random_operations(seed)
    stages = 1 + (seed % 2 and sum(bool(node.macs) for node in graph.nodes) > 1)
    try:
        return compile_workload(graph, PLASTICINE, Options(chips=2 * stages, pipeline=stages)).design, inputs
    except Refused:
        return None, inputs


def agrees(design, inputs):
    found, expected = run(design, inputs).outputs, GraphRun().graph(design.workload, inputs)
    return all(np.allclose(found[name], values, rtol=1e-3, atol=1e-4) for name, values in expected.items())


def test_random_graphs_keep_their_values_and_planted_faults_are_not_proved():
    from meshloom.verify.findings import Findings, Refuted
    from meshloom.verify.rewrites import sharding

    split = 0
    for design, inputs in filter(lambda each: each[0], map(sharded, range(8))):
        assert certify(design).rechecked and agrees(design, inputs)
        step = design.rewrites[0]
        split += bool(step.witness)
        digits = [
            (path, node)
            for path, node in walk(step.result)
            if getattr(node, "size", 0) > 1 and getattr(node, "stride", 0)
        ]
        faults = [put(step, ("result", *path, "stride"), node.stride + 1) for path, node in digits]
        faults = random.Random(0).sample(faults, min(20, len(faults)))
        faults += [
            put(step, ("witness", name), (source, 2 * run))
            for name, (source, run) in step.witness.items()
            if "/" in name
        ]
        for fault in faults:
            with pytest.raises(Refuted):
                sharding.check(design.workload, fault, design.options, Findings())
    assert split > 2


def test_a_network_on_a_pipeline_of_pairs_does_its_work_once(tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w0"], ["a"]), helper.make_node("Relu", ["a"], ["b"])]
    nodes += [helper.make_node("MatMul", ["b", "w1"], ["c"]), helper.make_node("Softmax", ["c"], ["d"])]
    nodes += [helper.make_node("MatMul", ["d", "w2"], ["y"])]
    shapes = enumerate([(9, 32), (32, 15), (15, 48)])
    weights = [numpy_helper.from_array(floats(*shape), f"w{number}") for number, shape in shapes]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [5, size]) for name, size in (("x", 9), ("y", 48)))
    result = meshloom.compile(
        helper.make_model(helper.make_graph(nodes, "mlp", [x], [y], weights)), chips=4, pipeline=2
    )
    done, total = result.simulate(), result.total
    assert done.matches_reference and total.certificate and done.cycles == pytest.approx(total.cycles, rel=0.05)
    assert total.macs == 5 * (9 * 32 + 32 * 15 + 15 * 48) and total.lower_bound_cycles < done.cycles
    assert {"(all-reduce)", "(send)"} <= {row.name.split()[-1] for row in result.rows}


def test_a_network_of_one_layer_is_saved_with_all_its_chips(tmp_path):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [5, 32]) for name in "xy")
    nodes, weights = [helper.make_node("MatMul", ["x", "w"], ["y"])], [numpy_helper.from_array(floats(32, 32), "w")]
    meshloom.compile(helper.make_model(helper.make_graph(nodes, "one", [x], [y], weights)), chips=2).save(tmp_path)
    saved = meshloom.compile(tmp_path / "design.json")
    assert saved.design.workload.macs == 5 * 32 * 32 and saved.design.options.chips == 2
    assert saved.simulate().matches_reference
