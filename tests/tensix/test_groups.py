"""Fused groups on Tensix: each kind is proved, gives the exact result to within bf16, and takes the modelled time."""

import json
import random
import re

import numpy as np
import pytest
from msgspec.structs import replace
from support import models
from support.array_programs import SHAPES, random_array_program
from support.array_programs import seeded as seeded_arrays
from support.graphs import Graph as OnnxGraph
from support.operations import random_operations
from support.paths import EXAMPLES_DIR
from support.tensix_groups import (
    HALVED,
    KINDS,
    Arrays,
    error,
    first_layer,
    graph_of,
    interleaved_norm,
    layers,
    seeded,
    windowed_chunk,
)

import meshloom
from meshloom.cost.tensix import estimate
from meshloom.design import storage
from meshloom.design.engines import laid_over_shards
from meshloom.design.program import leaves
from meshloom.design.tensix_groups import Contract, DstSweep, Unpack, Vector
from meshloom.errors import BadInput, Refused
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.pipeline import compile_workload
from meshloom.pipeline.graphs import map_graph
from meshloom.sim.run import run as run_design
from meshloom.target.load import load_target
from meshloom.verify import certify


def compiled(graph, chip="wormhole", mesh=(2, 3), **options):
    target = load_target(chip, {"mesh.rows": mesh[0], "mesh.cols": mesh[1]})
    return compile_workload(graph, target, Options(**options))


def kernel(text, tmp_path, **args):
    (tmp_path / "k.py").write_text(text)
    return meshloom.compile(meshloom.load(tmp_path / "k.py", args=args), "wormhole")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("chip", "options"), [("wormhole", {}), ("blackhole", {"tile_k": 32, "tile": (32,)})])
def test_each_kind_is_proved_and_right(kind, chip, options):
    graph = graph_of(kind)
    result, arrays = compiled(graph, chip, **options), seeded(graph.tensors)
    run = result.simulate(**arrays)
    assert result.row.certificate.verdict == "proved" and run.matches_reference
    assert error(graph, arrays, run.outputs) < 3e-3
    single = "elements" in repr(result.design.running_phases[0].stages[:3])
    assert result.row.modeled_cycles == pytest.approx(run.cycles, rel=3 if single else 0.25)


@pytest.mark.parametrize("kind", ["linear", "convolution", "softmax"])
def test_padding_sets_no_exponent_of_a_block_format(kind):
    graph = graph_of(kind, Precision.Bfp8)
    arrays = seeded(graph.tensors)
    assert error(graph, arrays, compiled(graph).simulate(**arrays).outputs) < 2e-2


@pytest.mark.parametrize("seed", range(8))
def test_a_convolution_along_the_rows_of_its_image_reads_an_unfolded_copy(seed, tmp_path):
    rng, graph = random.Random(seed), OnnxGraph()
    channels, taps = rng.choice([1, 3, 8, 32]), [rng.choice([3, 5]), rng.choice([3, 4])]
    sides = [rng.choice([48, 53]) // (1 + channels // 8 % 3) for _ in taps]
    if channels < 8 and rng.random() < 0.5:
        image = graph.Transpose(graph.input("x", [2, *sides, channels]), perm=[0, 3, 1, 2])
    else:
        image = graph.input("x", [2, channels, *sides])
    strides, dilations, pads = ([rng.choice(among) for _ in taps] for among in ((1, 2), (1, 1, 3), (0, 1, 2)))
    weights = graph.weight(20, channels, *taps, terms=channels * taps[0] * taps[1])
    convolved = graph.Conv(image, weights, strides=strides, dilations=dilations, pads=2 * pads)
    result = meshloom.compile(graph.save(tmp_path / "m.onnx", convolved), load_target("wormhole", {"mesh.rows": 1}))
    assert "unfolding" in [step.kind for step in result.design.rewrites]
    assert certify(result.design).verdict == "proved" and result.simulate().matches_reference


@pytest.mark.parametrize(("channels", "taps", "stride"), [(3, 7, 2), (1, 3, 1), (5, 3, 2)])
def test_a_large_first_layer_pads_its_taps_to_whole_runs(channels, taps, stride, tmp_path):
    result = meshloom.compile(first_layer(tmp_path / "m.onnx", channels, taps, stride), "wormhole")
    assert len(result.design.rewrites[0].witness) == 2 and "elements" not in repr(result.design.parts)
    assert certify(result.design).verdict == "proved" and result.simulate().matches_reference


@pytest.mark.parametrize(("channels", "taps", "stride"), [(3, 7, 2), (1, 5, 1)])
def test_a_larger_first_layer_makes_several_rows_from_a_window(channels, taps, stride, tmp_path):
    result = meshloom.compile(first_layer(tmp_path / "m.onnx", channels, taps, stride, 128), "wormhole")
    assert "space_to_depth" in [step.kind for step in result.design.rewrites]
    assert certify(result.design).verdict == "proved" and result.simulate().matches_reference


def test_a_copy_whose_parts_drift_from_their_shards_takes_the_modelled_time(tmp_path):
    graph = OnnxGraph()
    image, filters = graph.input("x", [16, 3, 224, 224]), graph.weight(64, 3, 7, 7, terms=49)
    path = graph.save(tmp_path / "m.onnx", graph.Conv(image, filters, strides=[2, 2], pads=[3] * 4))
    calls = meshloom.compile(meshloom.load(path, dtype="bfp8"), "wormhole").design.calls
    (copy,) = (part for _, part in calls if all(each.shard for each in part.tensors))
    simulated = run_design(copy, {each.name: np.zeros(each.shape) for each in copy.tensors}).cycles
    assert estimate(copy.rewritten).modeled_cycles == pytest.approx(simulated, rel=0.05)


def steps_of(design):
    sweeps = (op for op in leaves(design.running_phases[0].stages[1].program) if isinstance(op, DstSweep))
    return [sweep.steps for sweep in sweeps]


@pytest.mark.parametrize("shared", HALVED)
def test_each_engine_multicasts_half_of_an_operand(shared):
    graph = graph_of("biased", **HALVED[shared])
    result, arrays = compiled(graph, mesh=(1, 4)), seeded(graph.tensors)
    assert any(getattr(step, "rest", "") for steps in steps_of(result.design) for step in steps)
    run = result.simulate(**arrays)
    assert result.row.certificate.verdict == "proved" and error(graph, arrays, run.outputs) < 3e-3
    assert result.row.modeled_cycles == pytest.approx(run.cycles, rel=0.15)


def test_products_that_are_added_share_a_register():
    (*_, last) = steps_of(design := compiled(graph_of("summed")).design)
    assert len(design.running_phases) == 1
    assert [(type(step), step.register) for step in last] == [(Unpack, 0)] + [(Contract, 0)] * 2


@pytest.mark.parametrize("seed", range(6))
def test_updates_in_place_partial_writes_and_scalars(seed):
    graph, arrays = random_operations(seed)
    tensors = (replace(each, precision=Precision.Bf16) if each.precision.is_float else each for each in graph.tensors)
    result = compiled(replace(graph, tensors=tuple(tensors)))
    assert result.row.certificate and result.simulate(**arrays).matches_reference


@pytest.mark.parametrize("seed", range(8))
def test_random_numpy_kernels(seed, tmp_path):
    source, arrays = random_array_program(seed, (1, 3, 33, 40), views=False)
    result = kernel(source.text, tmp_path, **arrays)
    assert result.row.certificate and result.simulate().matches_reference


def test_attention_streams_its_keys_once_and_rescales(tmp_path):
    arrays = {name: np.zeros((8, 2048, 128), np.float32) for name in "qkv"}
    result = kernel((EXAMPLES_DIR / "attention.py").read_text(), tmp_path, **arrays)
    assert "online_softmax" in [step.kind for step in result.design.rewrites]
    assert result.row.dram_bytes <= 1.5 * 4 * 2 * arrays["q"].size
    (phase,) = result.design.running_phases
    sweeps = [op for op in leaves(phase.stages[1].program) if isinstance(op, DstSweep)]
    assert any(Vector("round_tf32", 0, (0,)) in sweep.steps for sweep in sweeps)


def test_a_late_large_score_and_a_masked_first_chunk_do_no_harm():
    graph = graph_of("attention", heads=1, queries=32, keys=256, depth=32)
    arrays = seeded(graph.tensors)
    queries, keys, _ = arrays.values()
    queries[...], keys[0, :64], keys[0, -1] = np.abs(queries), -1e30, 8
    run = compiled(graph, tile_k=32).simulate(**arrays)
    assert error(graph, arrays, run.outputs) < 3e-3


def test_blocks_that_a_causal_mask_hides_are_left_out():
    graph, whole = (graph_of(kind, heads=1, queries=750, keys=750) for kind in ("causal_attention", "attention"))
    result, arrays = compiled(graph, tile=(32,), tile_k=64), seeded(graph.tensors)
    run = result.simulate(**arrays)
    assert result.row.certificate.verdict == "proved" and error(graph, arrays, run.outputs) < 3e-3
    assert run.cycles < 0.8 * compiled(whole, tile=(32,), tile_k=64).row.modeled_cycles
    assert result.row.modeled_cycles == pytest.approx(run.cycles, rel=0.15)


def test_a_mask_follows_a_scalar_that_is_given_at_run_time():
    graph = windowed_chunk(Arrays())
    design, cycles = map_graph(graph, (), load_target("wormhole"), Options(tile_k=32), {}), []
    assert certify(design).verdict == "proved"
    for start in (0, 45, 192):
        arrays = seeded(graph.tensors) | {"start": start}
        run = run_design(design, arrays)
        assert error(graph, arrays, run.outputs) < 8e-3
        cycles.append(run.cycles)
    assert cycles == sorted({*cycles})


def test_the_keys_of_a_few_queries_are_split_among_cores():
    graph = graph_of("attention", heads=1, queries=4, keys=2048, depth=32)
    design, arrays = map_graph(graph, (), load_target("wormhole"), Options(), {}), seeded(graph.tensors)
    assert "split_softmax" in [step.kind for step in design.rewrites] and certify(design).verdict == "proved"
    assert error(graph, arrays, run_design(design, arrays).outputs) < 5e-3


def test_a_running_total_and_a_long_sum(tmp_path):
    builder = Arrays()
    running = builder.scan("fadd", builder.given(5, 70), 1)
    total = builder.reduce("fadd", builder.apply("fabs", builder.given(2**17)), [0])
    graph = builder.graph(running, total)
    result, arrays = compiled(graph), seeded(graph.tensors)
    assert {"masked_scans", "partial_folds"} <= {step.kind for step in result.design.rewrites}
    assert result.row.certificate and error(graph, arrays, result.simulate(**arrays).outputs) < 3e-3


def test_a_group_norm_of_channels_that_lie_last_sums_whole_rows_first():
    builder = Arrays()
    graph = builder.graph(interleaved_norm(builder))
    design = map_graph(graph, (), load_target("wormhole"), Options(), {})
    arrays = seeded(graph.tensors)
    assert design.rewrites[0].kind == "partial_folds" and certify(design).verdict == "proved"
    assert error(graph, arrays, run_design(design, arrays).outputs) < 4e-3


def test_thin_weights_are_read_beside_their_banks():
    result = meshloom.compile(meshloom.Gemm(32, 14336, 4096, dtype="bf16", dtype_b="bfp8"), "wormhole")
    assert 235 <= 14336 * 4096 * Precision.Bfp8.bytes / result.row.time_us / 1e3 <= 261
    assert json.loads(result.code()["program.json"])["tensors"]["B"]["memory"] == "banks"


def test_a_long_sum_of_few_tiles_is_split_over_cores():
    result = meshloom.compile(meshloom.Gemm(32, 256, 14336), "wormhole")
    assert result.row.modeled_cycles <= 1.5 * result.row.lower_bound_cycles
    small = meshloom.compile(meshloom.Gemm(20, 40, 8192, bias=True, relu=True), "wormhole")
    assert len(small.design.parts) > 1 and small.row.certificate and small.simulate().matches_reference


def test_a_depthwise_layer_moves_little_more_than_its_image(tmp_path):
    (tmp_path / "list.csv").write_text("name,H,W,R,S,C,filters,stride\nDP_a,18,18,3,3,256,1,1\n")
    total = meshloom.compile(tmp_path / "list.csv", "wormhole").total
    assert total.dram_bytes <= 2 * total.compulsory_bytes


@pytest.mark.parametrize("tile", [(64, 128), (256, 64)])
def test_blocks_in_a_cores_own_shard_are_not_copied(tile):
    builder = Arrays()
    graph = builder.graph(layers(builder))
    result, arrays = compiled(graph, mesh=(1, 4), tile=tile), seeded(graph.tensors)
    for part in result.design.parts:
        in_place = {op.window.tensor for op in laid_over_shards(part.phases[0]).values()}
        assert in_place == {tensor.name for tensor in part.tensors if tensor.shard} != set()
    run = result.simulate(**arrays)
    assert result.row.certificate.verdict == "proved" and error(graph, arrays, run.outputs) < 4e-3
    assert result.row.modeled_cycles == pytest.approx(run.cycles, rel=0.1)


def test_a_small_maximum_reads_its_taps_at_once_and_is_exact():
    graph = graph_of("max_pool", side=21, channels=32)
    design, arrays = map_graph(graph, (), load_target("wormhole"), Options(), {}), seeded(graph.tensors)
    assert "unrolled_windows" in [step.kind for step in design.rewrites] and certify(design).verdict == "proved"
    assert error(graph, arrays, run_design(design, arrays).outputs) == 0


def test_teams_split_a_product_that_no_one_grid_suits():
    graph = graph_of("convolution", side=12, channels=64, filters=128)
    result, arrays = compiled(graph, mesh=(4, 4)), seeded(graph.tensors)
    fanouts = {getattr(stage.program[0], "fanout", None) for stage in result.design.running_phases[0].stages}
    assert [each.num_dests for each in fanouts if each] == [7, 7]
    assert result.row.certificate.verdict == "proved" and error(graph, arrays, result.simulate(**arrays).outputs) < 3e-3


def test_a_group_with_many_flat_results_keeps_within_the_circular_buffers():
    builder = Arrays()
    hidden = builder.apply("tanh", builder.given(5, 48))
    graph = builder.graph(*(builder.apply("fmul", hidden, float(scale)) for scale in range(2, 30)))
    flat = (replace(each, paging=()) if each.role != "temporary" else each for each in graph.tensors)
    result, arrays = compiled(replace(graph, tensors=tuple(flat))), seeded(graph.tensors)
    assert len(result.design.parts) > 1 and error(graph, arrays, result.simulate(**arrays).outputs) < 5e-3


def test_a_network_is_one_host_with_its_weights(tmp_path):
    result = meshloom.compile(models.small_cnn(tmp_path / "m.onnx"), "wormhole")
    assert result.simulate().matches_reference
    result.emit(tmp_path / "out")
    program = json.loads((tmp_path / "out/program.json").read_text())
    assert list(program["inputs"]) == ["image"] and len(program["calls"]) == len(result.rows)
    assert len(np.load(tmp_path / "out/weights.npz")) == len(program["weights"])
    assert any(tensor["memory"] == "l1" for tensor in program["tensors"].values())
    called = set(re.findall(r"ttnn\.([a-z_]+)\(", (tmp_path / "out/host.py").read_text()))
    assert {name for name in called if "device" not in name and "descriptor" not in name} == {"generic_op", "to_dtype"}


def test_a_saved_design_is_proved_again(tmp_path):
    result = kernel((EXAMPLES_DIR / "swiglu.py").read_text(), tmp_path, **seeded_arrays(SHAPES["swiglu"]))
    (tmp_path / "design.json").write_bytes(storage.dumps(result.design))
    assert certify(storage.read_design(tmp_path / "design.json")).verdict == "proved"
    assert list(json.loads(result.code()["program.json"])["outputs"]) == ["result"]


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("s = 0.0\n    for i in range(8):\n        s = 0.5 * s + x[i]\n    return s", 4),
        ("while x[0] < 9:\n        x[0] += x[1]", 2),
    ],
)
def test_what_the_chip_cannot_run_is_refused_with_its_line(body, line, tmp_path):
    with pytest.raises(Refused, match=rf"k\.py:[{line - 1}-{line}]"):
        kernel(f"def f(x):\n    {body}\n", tmp_path, x=np.ones(8, np.float32))


def test_integers_stay_exact_or_are_refused():
    graph = graph_of("integers")
    result, arrays = compiled(graph), seeded(graph.tensors)
    counts = next(name for name, each in arrays.items() if each.dtype.kind == "i")
    arrays[counts] *= 20_001
    assert error(graph, arrays, result.simulate(**arrays).outputs) == 0
    with pytest.raises(BadInput, match="cannot keep exact"):
        result.simulate(**arrays | {counts: arrays[counts] * 100})
    builder = Arrays()
    whole = builder.given(40, precision=Precision.Int32)
    with pytest.raises(Refused, match="keep an integer exact"):
        compiled(builder.graph(builder.apply("mul", whole, whole)))


def test_options_are_obeyed_or_refused():
    graph = graph_of("linear", m=128, n=128, k=128)
    result = compiled(graph, par=4, tile=(32, 64), tile_k=64, fidelity="hifi2")
    assert (result.row.par, result.row.details["fidelity"]) == (4, "hifi2")
    assert result.design.running_phases[0].schedule.blocks == (1, 2, 2)
    with pytest.raises(Refused, match="only for a plain product"):
        compiled(graph, acc="native")


def test_a_product_prints_its_blocking_for_ttnn():
    result = meshloom.compile(meshloom.Gemm(2048, 2048, 2048), "wormhole", tile=(128, 256), tile_k=96, subblock=(1, 4))
    config = result.row.details["ttnn_config"]
    assert config in str(result) and config.startswith("ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(")
    assert "in0_block_w=2, out_subblock_h=1, out_subblock_w=4, out_block_h=4, out_block_w=8, per_core_M=8" in config


def test_an_index_past_what_fp32_counts_to_matters_only_where_it_is_a_value(tmp_path):
    loop, args = "def f(x, y):\n    for i in range(len(x)):\n        y[i] += {} * x[i]\n", "float32[20000000]"
    assert kernel(loop.format(2), tmp_path, x=args, y=args).row.certificate.verdict == "proved"
    with pytest.raises(Refused, match=r"k\.py:\d+.*keep an integer exact"):
        kernel(loop.format("i"), tmp_path, x=args, y=args)
