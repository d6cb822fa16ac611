"""Networks mapped, totalled and simulated."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper
from support import command, models
from support.graphs import random_graph
from support.models import Graph

import meshloom
from meshloom.errors import BadInput, CheckFailed, Refused
from meshloom.network import mapper, pool, residency
from meshloom.network.comparison import compare
from meshloom.network.residency import check_handovers, home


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
    assert all((row.pct_of_peak is None) == (row.macs == 0) for row in run.rows)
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
        check_handovers([first, second._replace(result=careless), third])
    with pytest.raises(CheckFailed, match="reads A from DRAM, but that was left on chip"):
        check_handovers([first, second, third._replace(result=meshloom.compile(third.layer.workload))])


def test_map_itself_checks_the_handovers(chain, monkeypatch):
    monkeypatch.setattr(residency.Kept, "span", range(1))
    monkeypatch.setattr(residency, "paying", lambda steps, activations, *_: activations)
    with pytest.raises(CheckFailed, match="left on chip"):
        meshloom.compile(chain[0])


def test_an_activation_that_does_not_pay_goes_back_to_dram(chain, monkeypatch):
    """The roofline is made to promise a gain on a chip whose DRAM is far faster than a memory unit's port."""
    monkeypatch.setattr(residency, "_roofline", lambda gemm, target, on_chip: -len(on_chip))
    result = meshloom.compile(chain[0], set={"dram.gbps": 2000})
    assert not any("on_chip" in row.details for row in result.rows)


def test_a_clear_gain_maps_each_layer_once(tmp_path, monkeypatch):
    graph, attempts, attempt = Graph(weights=False), [], mapper._attempt
    x = graph.input("x", [1024, 32])
    for _ in range(3):
        x = graph.Relu(graph.MatMul(x, graph.weight(32, 32)))
    monkeypatch.setattr(pool, "WORTH_SECONDS", np.inf)
    monkeypatch.setattr(mapper, "_attempt", lambda *given: attempts.append(given) or attempt(*given))
    result = meshloom.compile(graph.save(tmp_path / "m.onnx", x))
    assert [row.details["on_chip"] for row in result.rows] == ["C", "A, C", "A"]
    assert len(attempts) == 3


@pytest.mark.parametrize(("side", "stride", "filters"), [(3, 1, 1), (3, 2, 2), (5, 1, 1)])
def test_a_depthwise_layer_runs_as_a_kernel_where_that_is_faster(side, stride, filters, tmp_path):
    graph = Graph()
    x = graph.input("x", [2, 8, 30, 32])
    y = graph.Clip(models.conv_norm(graph, x, 8, 8 * filters, side, stride, groups=8), 0.0, 1.0)
    path = graph.save(tmp_path / "m.onnx", graph.Add(y, x) if stride == 1 else y)
    free, forced = meshloom.compile(path), meshloom.compile(path, dataflow="reduction")
    assert [row.kind for row in (*free.rows, *forced.rows[:1])] == ["kernel", "gemm"]
    assert free.total.macs == forced.total.macs == models.counted_macs(path)
    assert free.total.dram_bytes < forced.total.dram_bytes / 1.5 and free.total.cycles < forced.total.cycles
    assert free.rows[0].pct_of_peak == pytest.approx(100 * free.total.macs / free.total.cycles / (64 * 6 * 16))
    assert_matches_onnxruntime(free, path)


@pytest.mark.parametrize("dtype", ["fp32", "int32"])
def test_a_lists_depthwise_kernel_is_held_to_the_products_reference(dtype, tmp_path):
    (tmp_path / "list.csv").write_text("DP,34,34,3,3,8,1,1\n")
    result = meshloom.compile(tmp_path / "list.csv", dtype=dtype)
    run = result.simulate(A1=np.ones((8, 1, 3, 3), int), B1=np.full((1, 8, 34, 34), 2))
    assert result.rows[0].kind == "kernel" and run.matches_reference
    assert np.array_equal(run.outputs["C1"], np.full((8, 1, 32 * 32), 18))
    with pytest.raises(Refused, match="Bf16"):
        meshloom.compile(tmp_path / "list.csv", dtype="bf16")
    (step,) = result.mapped
    clamped = replace(step.layer.product, workload=msgspec.structs.replace(step.layer.product.workload, relu=True))
    assert result.simulate().matches_reference
    wrong = replace(result, mapped=(step._replace(layer=replace(step.layer, product=clamped)),)).simulate()
    assert not wrong.matches_reference and not wrong.rows[0].simulation.matches_reference


def test_a_wrong_binding_passes_each_layers_check_but_not_the_networks(tmp_path):
    graph = Graph()
    x = graph.MatMul(graph.MatMul(graph.input("x", [4, 4]), graph.weight(4, 4)), graph.weight(4, 4))
    result = meshloom.compile(graph.save(tmp_path / "m.onnx", x))
    first, second = result.mapped
    wrong = replace(second.layer, reads=second.layer.reads | {"B": first.layer.reads["B"]})
    run = replace(result, mapped=(first, second._replace(layer=wrong))).simulate()
    assert all(row.simulation.matches_reference for row in run.rows)
    assert not run.matches_reference


def test_the_comparison_can_fail_in_any_format():
    expected = {"y": np.linspace(1, 2, 50)}
    assert not compare({"y": np.zeros(50)}, lambda *_: expected, {}, meshloom.Precision.Bfp4).close
    counts = {"y": np.arange(10**5)}
    assert not compare({"y": counts["y"].clip(1)}, lambda *_: counts, {}, meshloom.Precision.Bf16).close
    zeros = {"y": np.zeros(3)}
    assert "shows little" in compare(zeros, lambda *_: zeros, {}, meshloom.Precision.Fp32).notes[0]


def test_an_output_that_magnifies_roundings_is_no_mismatch(tmp_path):
    """Each column sums the same terms in another order, so the logits are huge and differ only by their roundings."""
    graph = Graph()
    terms = graph.random.random(512) * 1e6
    logits = graph.MatMul(graph.input("x", [1, 512]), np.stack([graph.random.permutation(terms) for _ in range(64)], 1))
    run = meshloom.compile(graph.save(tmp_path / "m.onnx", graph.Softmax(logits))).simulate(x=np.ones((1, 512)))
    assert run.max_error > 0.01 and run.matches_reference
    assert "compared only that closely" in run.total.notes[-1]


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
    with pytest.raises(Refused, match="layer 'Conv_0': on wormhole only a plain product"):
        result.simulate()
    assert any("gathering them from their layouts is not counted" in note for note in result.total.notes)


def test_an_option_that_no_layer_takes_is_refused(tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Softmax(graph.input("x", [4, 4])))
    with pytest.raises(BadInput, match="--tile-k does not apply"):
        meshloom.compile(path, "wormhole", tile_k=32)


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


def test_arguments_reach_the_simulation_however_they_are_given(tmp_path):
    (tmp_path / "list.csv").write_text("a,2,2,2\n")
    ones = {"A1": np.ones((2, 2)), "B1": np.ones((2, 2))}
    for result in (
        meshloom.compile(meshloom.load(tmp_path / "list.csv", args=ones)),
        meshloom.compile(tmp_path / "list.csv", args=ones),
    ):
        assert result.simulate().outputs["C1"].tolist() == [[2, 2], [2, 2]]
    line = f"simulate {tmp_path}/list.csv -o {tmp_path} --arg A1=[[1,0],[0,1]] --arg B1=[[1,2],[3,4]]"
    assert command.meshloom(line).code == 0
    assert np.load(tmp_path / "C1.npy").tolist() == [[1, 2], [3, 4]]
    assert "no parameter 'A2'" in command.meshloom(f"map {tmp_path}/list.csv --arg A2=1").err


def test_a_suites_tables_and_the_command_lines_are_merged(tmp_path):
    (tmp_path / "list.csv").write_text("a,T,D,2\n")
    (tmp_path / "suite.toml").write_text('workloads = [{ source = "list.csv", dims = { T = 3 } }]')
    assert command.meshloom(f"map {tmp_path}/suite.toml --dim T=7,D=5 --json").json["total"]["macs"] == 3 * 5 * 2


@pytest.mark.parametrize(("entry", "code"), [('source = "gemm:1x1"', 2), ('source = "gemm:1x1x1", par = 999', 3)])
def test_a_suites_error_names_its_entry(entry, code, tmp_path):
    (tmp_path / "suite.toml").write_text(f'workloads = ["gemm:2x2x2", {{ {entry} }}]')
    ran = command.meshloom(f"map {tmp_path}/suite.toml")
    assert ran.code == code and "suite.toml: workloads[1]: " in ran.err


def test_a_skipped_operator_in_a_function_is_skipped_by_the_reference_too(tmp_path):
    graph = Graph()
    leaky = helper.make_node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(AttributeProto(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT))
    body = [leaky, helper.make_node("Neg", ["b"], ["c"])]
    graph.functions.append(
        helper.make_function("local", "F", ["a"], ["c"], body, [helper.make_opsetid("", 17)], ["slope"])
    )
    y = graph.Custom(graph.F(graph.input("x", [4, 4]), slope=0.1, domain="local"), domain="local")
    run = meshloom.compile(graph.save(tmp_path / "m.onnx", y), skip=["LeakyRelu", "Custom"]).simulate()
    assert run.matches_reference
    assert "does not give the shape that Custom makes" in run.total.notes[0]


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
    assert sum(row["macs"] for row in report["rows"][fast["first_row"] :][: fast["layers"]]) == fast["macs"]
    assert fast["cycles"] < slow["cycles"]
