"""Networks mapped, totalled and simulated."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto
from support import command, models
from support.graphs import random_graph
from support.models import Graph

import meshloom
from meshloom.errors import BadInput, CheckFailed, Refused
from meshloom.network.residency import home


def assert_matches_onnxruntime(result, path, **inputs):
    run = result.simulate(**inputs)
    assert run.matches_reference
    for name, expected in models.runtime_outputs(path, run.inputs).items():
        assert np.abs(run.outputs[name] - expected).max() <= 1e-5 * max(1, np.abs(expected).max())
    return run


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Three products. The first's result is also read by the last, so it must outlive the one between."""
    graph = Graph()
    x = graph.input("x", [128, 16])
    first = graph.Relu(graph.MatMul(x, graph.weight(16, 256, terms=16)))
    second = graph.MatMul(graph.weight(256, 128, terms=128), x)
    path = graph.save(tmp_path_factory.mktemp("chain") / "chain.onnx", graph.MatMul(first, second))
    return path, meshloom.compile(path)


@pytest.mark.parametrize("build", [models.small_cnn, models.transformer_block])
def test_a_model_simulates_to_onnxruntimes_output(build, tmp_path):
    path = build(tmp_path / "m.onnx")
    result = meshloom.compile(path, "plasticine-sara")
    run = assert_matches_onnxruntime(result, path)
    assert all(row.certificate and row.provenance == "simulated" for row in run.rows)
    between = result.target.timing.reconfigure_cycles * (len(run.rows) - 1)
    assert result.total.cycles == sum(row.modeled_cycles for row in run.rows) + between
    assert run.cycles == sum(row.simulation.cycles for row in run.rows) + between
    assert run.cycles == pytest.approx(result.total.cycles, rel=0.05)


def test_a_language_model_takes_its_tokens_and_parts_an_epilogue_that_does_not_fit(tmp_path):
    path = models.gpt2(tmp_path / "m.onnx", layers=2, width=16, heads=2, words=50, context=8)
    result = meshloom.compile(meshloom.load(path, dims={"batch": 1, "tokens": 8}))
    assert_matches_onnxruntime(result, path, input_ids=[[3, 1, 4, 1, 5, 9, 2, 49]])
    parted = [row for row in result.rows if row.name.endswith("(epilogue)")]
    assert [row.kind for row in parted] == ["kernel"] * 2
    assert result.total.macs == result.network.macs
    assert len({id(each.design) for each in result.results}) <= 14 < len(result.results)
    with pytest.raises(BadInput, match="layer 'Gather_3'"):
        result.simulate(input_ids=[[50] * 8])
    with pytest.raises(BadInput, match=r"must have the shape \(1, 8\)"):
        result.simulate(input_ids=[1])
    with pytest.raises(BadInput, match="did you mean 'input_ids'"):
        result.simulate(input_id=[[1] * 8])


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_simulate(seed, tmp_path):
    inputs = random_graph(tmp_path / "m.onnx", seed)
    assert_matches_onnxruntime(meshloom.compile(tmp_path / "m.onnx"), tmp_path / "m.onnx", **inputs)


def test_absent_weights_are_seeded_or_given(tmp_path):
    graph = Graph(weights=False)
    path = graph.save(tmp_path / "m.onnx", graph.Conv(graph.input("x", [1, 2, 4, 4]), graph.weight(3, 2, 1, 1)))
    result = meshloom.compile(path)
    assert result.simulate().matches_reference
    assert np.array_equal(result.simulate().inputs["w0"], result.simulate().inputs["w0"])
    (output,) = result.simulate(x=np.ones((1, 2, 4, 4)), w0=np.full((3, 2, 1, 1), 2.0)).outputs.values()
    assert np.array_equal(output, np.full((1, 3, 4, 4), 4))


def test_an_activation_stays_on_chip_where_that_is_faster(chain):
    path, result = chain
    writer, between, reader = (each.design for each in result.results)
    assert home(writer, "C") == home(reader, "A") != ()
    assert set(home(writer, "C")) <= set(between.options.reserved)
    alone = [meshloom.compile(each.design.workload).row for each in result.results]
    assert sum(row.modeled_cycles for row in result.rows) < sum(row.modeled_cycles for row in alone)
    assert result.total.dram_bytes <= sum(row.dram_bytes for row in alone) - 2 * 4 * 128 * 256
    assert_matches_onnxruntime(result, path)


def test_a_layer_that_overwrites_an_activation_is_caught(chain):
    _, result = chain
    first, second, third = result.mapped
    careless = meshloom.compile(second.layer.workload, tier={"C": "sram"}, sites={"C": home(first.result.design, "C")})
    with pytest.raises(CheckFailed, match=r"reads A from site .*, which does not hold it"):
        replace(result, mapped=(first, second._replace(result=careless), third)).simulate()


def test_a_wrong_binding_passes_each_layers_check_but_not_the_networks(tmp_path):
    graph = Graph()
    x = graph.MatMul(graph.MatMul(graph.input("x", [4, 4]), graph.weight(4, 4)), graph.weight(4, 4))
    result = meshloom.compile(graph.save(tmp_path / "m.onnx", x))
    first, second = result.mapped
    wrong = replace(second.layer, reads=second.layer.reads | {"B": first.layer.reads["B"]})
    run = replace(result, mapped=(first, second._replace(layer=wrong))).simulate()
    assert all(row.simulation.matches_reference for row in run.rows)
    assert not run.matches_reference


def test_a_model_runs_in_its_own_format_where_the_target_has_it(tmp_path):
    graph = Graph()
    x, w = (graph.input(name, [8, 8], TensorProto.BFLOAT16) for name in "xw")
    path = graph.save(tmp_path / "m.onnx", graph.Softmax(graph.MatMul(x, w)))
    widened, native = meshloom.compile(path), meshloom.compile(path, "sn40l")
    assert (widened.rows[0].precision, native.rows[0].precision) == ("fp32", "bf16")
    assert widened.total.notes == ("The file is in bf16, which plasticine does not multiply; it runs in fp32.",)
    assert widened.simulate().max_error < 1e-5 < native.simulate().max_error < 0.03
    with pytest.raises(Refused, match="layer 'MatMul_0'") as refusal:
        meshloom.compile(meshloom.load(path, dtype="bf16"))
    assert refusal.value.missing == ["Precision(Bf16)"]
    for wrong in ({"dtype": "int8"}, {"out_dtype": "bf16"}):
        with pytest.raises(BadInput):
            meshloom.compile(meshloom.load(path, **wrong))


@pytest.mark.parametrize(("groups", "formats"), [(1, ["bf16", "bfp8", "bf16"]), (2, ["bfp8", "bf16", "bf16"])])
def test_weights_take_their_own_format_on_either_side_of_a_product(groups, formats, tmp_path):
    graph = Graph()
    path = graph.save(
        tmp_path / "m.onnx", models.conv_norm(graph, graph.input("x", [1, 4, 4, 4]), 4, 4, 1, groups=groups)
    )
    (layer,) = meshloom.compile(meshloom.load(path, dtype={"A": "bf16", "B": "bfp8"}), "wormhole").results
    assert [layer.design.workload.precision(operand) for operand in "ABC"] == formats


def test_a_model_of_views_alone_has_no_layers(tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Flatten(graph.input("x", [2, 3, 4])))
    assert assert_matches_onnxruntime(meshloom.compile(path), path).cycles == 0


def test_on_tensix_other_layers_are_costed(tmp_path):
    result = meshloom.compile(models.small_cnn(tmp_path / "m.onnx"), "wormhole")
    costed = [row for row, each in zip(result.rows, result.results, strict=True) if each is None]
    assert [row.name for row in costed] == ["MaxPool_3", "Softmax_13"]
    assert all("not emitted" in row.certificate_omitted for row in costed)
    assert costed[0].dram_bytes == 2 * 2 * 16 * (12 * 12 + 6 * 6)
    assert result.total.cycles == sum(row.modeled_cycles for row in result.rows)
    with pytest.raises(Refused, match="MaxPool_3"):
        result.simulate()


def test_a_list_maps_equal_layers_once_and_obeys_the_options(tmp_path):
    (tmp_path / "list.csv").write_text("Layer,M,N,K\na,8,16,32\n=1+1,4,4,4\na,8,16,32\n")
    result = meshloom.compile(meshloom.load(tmp_path / "list.csv", dtype="int32"), dataflow="reduction")
    assert [(row.name, row.gemm.dataflow) for row in result.rows] == [
        (name, "reduction") for name in ("a", "=1+1", "a")
    ]
    assert result.results[0].design is result.results[2].design
    a = np.arange(16).reshape(4, 4)
    run = result.simulate(A2=a, B2=a)
    assert run.matches_reference
    assert np.array_equal(run.outputs["C2"], a @ a)


def test_the_command_line_lists_what_it_left_out(tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.MatMul(graph.Hardmax(graph.input("x", ["n", 4])), graph.weight(4, 5)))
    stopped = command.meshloom(f"simulate {path} --dim n=3 --json")
    assert (stopped.code, stopped.json["error"]["operator"]) == (2, "Hardmax")
    total = command.meshloom(f"simulate {path} --dim n=3 --json --skip Hardmax").json["total"]
    assert (total["macs"], total["skipped"]) == (60, [{"operator": "Hardmax", "count": 1}])
    assert total["simulation"]["matches_reference"]


def test_the_example_suite_has_a_row_for_each_pair():
    report = command.meshloom(f"map {command.ROOT}/examples/suite.toml --json").json
    assert len(report["rows"]) == 2 * (1 + 1 + 6)
    slow, fast = report["totals"]
    assert (fast["target"], fast["macs"]) == ("twice the bandwidth", slow["macs"])
    assert fast["cycles"] < slow["cycles"]
