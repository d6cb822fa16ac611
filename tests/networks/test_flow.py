"""Networks mapped, totalled and simulated."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec.structs import replace as edit
from onnx import AttributeProto, TensorProto, helper
from support import command, models
from support.graphs import random_graph
from support.models import Graph
from support.paths import EXAMPLES_DIR

import meshloom
from meshloom.errors import BadInput, CheckFailed, Refused
from meshloom.frontend.onnx import read_onnx
from meshloom.pipeline import pool
from meshloom.pipeline.families.rdu import RduFamily
from meshloom.pipeline.graphs import residency
from meshloom.pipeline.graphs.parts import PartMapper
from meshloom.transform.fusion import fuse
from meshloom.verify import certify
from meshloom.verify.handovers import home


@pytest.fixture
def apart(monkeypatch):
    """Each product keeps a phase of its own."""
    monkeypatch.setattr(RduFamily, "joins", lambda *_: "no")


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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RduFamily, "joins", lambda *_: "no")
        return path, meshloom.compile(path)


@pytest.mark.parametrize("build", [models.small_cnn, models.transformer_block])
def test_a_model_simulates_to_onnxruntimes_output(build, tmp_path):
    path = build(tmp_path / "m.onnx")
    result = meshloom.compile(path, "plasticine-sara")
    run = assert_matches_onnxruntime(result, path)
    assert all((row.pct_of_peak is None) == (row.macs == 0) for row in run.rows)
    assert all(row.certificate and row.provenance == "simulated" for row in run.rows)
    between = result.total.reconfigure_cycles
    assert 0 < between < result.target.timing.reconfigure_cycles * (len(run.rows) - 1) and result.design.shared
    assert result.total.cycles == sum(row.modeled_cycles for row in run.rows) + between
    assert run.cycles == sum(row.simulation.cycles for row in run.rows) + between
    assert run.cycles == pytest.approx(result.total.cycles, rel=0.05)


@pytest.mark.parametrize("pays", [False, True])
def test_a_product_takes_in_a_pipeline_only_if_that_beats_the_pipeline_alone(pays, tmp_path):
    """Here any joining beats groups that run one at a time."""
    graph = Graph()
    q, k, v = (graph.input(name, [16, 16]) for name in "qkv")
    mixed = graph.MatMul(graph.Softmax(graph.MatMul(q, k)), v)
    source = read_onnx(graph.save(tmp_path / "m.onnx", graph.MatMul(mixed, graph.weight(16, 16)))).graph

    def joins(_, apart):
        return "" if pays or all(group.macs <= 16**3 for group in apart) else "slower"

    fused = fuse(source, joins=joins)
    assert [call.macs // 16**3 for call in fused.rewrite.result.nodes] == ([3] if pays else [2, 1])
    assert pays or "slower" in fused.declined[0]


def test_a_language_model_takes_its_tokens(tmp_path):
    path = models.gpt2(tmp_path / "m.onnx", layers=2, width=16, heads=2, words=50, context=8)
    result = meshloom.compile(meshloom.load(path, dims={"batch": 1, "tokens": 8}))
    assert_matches_onnxruntime(result, path, input_ids=[[3, 1, 4, 1, 5, 9, 2, 49]])
    assert "".join("P" if row.macs else "k" for row in result.rows) == "kPPPPPPP"
    assert result.total.macs == result.network.macs
    assert len({id(each.design) for each in result.results}) < len(result.results)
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
    assert set(home(writer, "C")) <= dict(between.options.occupied).keys()
    alone = [meshloom.compile(each.design.workload).row for each in result.results]
    assert sum(row.modeled_cycles for row in result.rows) < sum(row.modeled_cycles for row in alone)
    assert result.total.dram_bytes <= sum(row.dram_bytes for row in alone) - 2 * 4 * 128 * 256
    assert_matches_onnxruntime(result, path)


def with_part(design, number, part):
    return edit(design, parts=(*design.parts[:number], part, *design.parts[number + 1 :]))


def test_a_layer_in_between_must_leave_an_idle_home_its_room(chain):
    design = chain[1].design
    between = design.parts[1]
    (phase,) = between.phases
    full = edit(between.options, occupied=((phase.units[phase.buffers[0].units[0]].site, design.target.pmu.bytes),))
    assert "over its 256 KiB" in " ".join(certify(edit(between, options=full)).failures)
    careless = edit(between.options, occupied=tuple((site, size // 2) for site, size in between.options.occupied))
    assert "does not hold it" in " ".join(certify(with_part(design, 1, edit(between, options=careless))).failures)


def test_a_network_is_one_design_that_is_saved_and_verified_whole(apart, chain, tmp_path):
    path, result = chain
    assert {"rewrites", "handovers"} < {claim.partition(":")[0] for claim in result.certificate.proves}
    assert command.meshloom(f"map {path} -o {tmp_path}").code == 0
    assert (
        command.meshloom(f"verify {tmp_path} --json").json["rows"][0]["certificate"]["steps"]
        == result.certificate.steps
    )
    again = command.meshloom(f"map {tmp_path}/design.json --json").json["rows"][0]
    assert again["modeled_cycles"] == result.total.cycles


def test_a_layer_that_overwrites_or_misses_an_activation_is_refuted(chain):
    design = chain[1].design
    first, second, third = design.parts
    kept, own = home(first, "C"), home(second, "C")
    placed = {"tier": {"C": "sram"}, "sites": {"C": kept[: len(own)]}} if own else {"reserved": _others(design, kept)}
    careless = meshloom.compile(second.workload, **placed).design
    assert "which does not hold it" in certify(with_part(design, 1, careless)).failures[0]
    elsewhere = meshloom.compile(third.workload).design
    assert "but it is in sram" in certify(with_part(design, 2, elsewhere)).failures[0]


def _others(design, sites):
    """All memory units but these and a few more."""
    memories = [number for number, site in enumerate(design.target.graph.sites) if site.kind == "pmu"]
    return [site for site in memories if site not in sites][4:]


def test_map_itself_checks_the_handovers(chain, monkeypatch):
    keeping = residency._keeping
    monkeypatch.setattr(
        residency, "_keeping", lambda plain, homes, **_: keeping(plain, [h._replace(span=range(1)) for h in homes])
    )
    monkeypatch.setattr(residency, "_losing", lambda *_: {})
    with pytest.raises(CheckFailed, match="looks for"):
        meshloom.compile(chain[0])


def test_an_activation_that_does_not_pay_goes_back_to_dram(chain, monkeypatch):
    """The roofline is made to promise a gain on a chip whose DRAM is far faster than a memory unit's port."""
    monkeypatch.setattr(residency.GroupRoofline, "cycles", lambda _, on_chip=(): -len(on_chip))
    result = meshloom.compile(chain[0], set={"dram.gbps": 2000})
    assert not any("on_chip" in row.details for row in result.rows)


def test_a_clear_gain_maps_each_layer_once(apart, tmp_path, monkeypatch):
    graph, attempts, attempt = Graph(weights=False), [], PartMapper._attempt
    x = graph.input("x", [1024, 32])
    for _ in range(3):
        x = graph.Relu(graph.MatMul(x, graph.weight(32, 32)))
    monkeypatch.setattr(pool, "WORTH_SECONDS", np.inf)
    monkeypatch.setattr(PartMapper, "_attempt", lambda *given: attempts.append(given) or attempt(*given))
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
def test_a_lists_depthwise_layer_runs_as_a_kernel_in_the_products_formats(dtype, tmp_path):
    (tmp_path / "list.csv").write_text("DP,34,34,3,3,8,1,1\n")
    result = meshloom.compile(tmp_path / "list.csv", dtype=dtype)
    run = result.simulate(A1=np.ones((8, 1, 3, 3), int), B1=np.full((1, 8, 34, 34), 2))
    assert result.rows[0].kind == "kernel" and run.matches_reference
    assert np.array_equal(run.outputs["C1"], np.full((8, 1, 32 * 32), 18))
    with pytest.raises(Refused, match="Bf16"):
        meshloom.compile(tmp_path / "list.csv", dtype="bf16")
    assert result.simulate().matches_reference


def test_a_wrong_binding_passes_each_layers_check_but_not_the_networks(apart, tmp_path):
    graph = Graph()
    x = graph.MatMul(graph.MatMul(graph.input("x", [4, 4]), graph.weight(4, 4)), graph.weight(4, 4))
    result = meshloom.compile(graph.save(tmp_path / "m.onnx", x))
    first, second = result.layers
    wrong = edit(second.call, reads=second.call.reads | {"B": first.call.reads["B"]})
    run = replace(result, layers=(first, second._replace(call=wrong))).simulate()
    assert all(row.simulation.matches_reference for row in run.rows)
    assert not run.matches_reference


def test_an_output_that_magnifies_roundings_is_no_mismatch(apart, tmp_path):
    """Each column sums the same terms in another order, so the logits are huge and differ only by their roundings."""
    graph = Graph()
    terms = graph.random.random(512) * 1e6
    logits = graph.MatMul(graph.input("x", [1, 512]), np.stack([graph.random.permutation(terms) for _ in range(64)], 1))
    run = meshloom.compile(graph.save(tmp_path / "m.onnx", graph.Softmax(logits))).simulate(x=np.ones((1, 512)))
    assert run.max_error > 0.01 and run.matches_reference
    assert "rounding leaves" in run.total.simulation.reason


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
    for wrong in ({"dtype": "int32"}, {"out_dtype": "bf16"}):
        with pytest.raises(BadInput):
            meshloom.compile(meshloom.load(path, **wrong))


@pytest.mark.parametrize("groups", [1, 2])
def test_weights_take_their_own_format_on_either_side_of_a_product(groups, tmp_path):
    graph = Graph()
    path = graph.save(
        tmp_path / "m.onnx", models.conv_norm(graph, graph.input("x", [1, 4, 4, 4]), 4, 4, 1, groups=groups)
    )
    layer, *_ = meshloom.compile(meshloom.load(path, dtype={"A": "bf16", "B": "bfp8"}), "wormhole").results
    assert [each.precision for each in layer.design.tensors if each.weight] == ["bfp8", "bf16"]
    assert {each.precision for each in layer.design.tensors if not each.weight} == {"bf16"}


def test_a_model_of_views_alone_has_no_layers(tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Flatten(graph.input("x", [2, 3, 4])))
    assert assert_matches_onnxruntime(meshloom.compile(path), path).cycles == 0


def test_on_tensix_every_layer_has_a_design(tmp_path):
    result = meshloom.compile(models.small_cnn(tmp_path / "m.onnx"), "wormhole")
    assert result.certificate.verdict == "proved" and all(row.certificate for row in result.rows)
    assert any(tensor.tier == "sram" for tensor in result.design.tensors)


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
    path = graph.save(
        tmp_path / "m.onnx", graph.MatMul(graph.Mystery(graph.input("x", ["n", 4]), domain="local"), graph.weight(4, 5))
    )
    stopped = command.meshloom(f"simulate {path} --dim n=3 --json")
    assert (stopped.code, stopped.json["error"]["operator"]) == (2, "Mystery")
    total = command.meshloom(f"simulate {path} --dim n=3 --json --skip Mystery").json["total"]
    assert (total["macs"], total["skipped"]) == (60, [{"operator": "Mystery", "count": 1}])
    assert total["simulation"]["matches_reference"]


def test_the_example_suite_has_a_row_for_each_pair():
    report = command.meshloom(f"map {EXAMPLES_DIR}/suite.toml --json").json
    assert len(report["rows"]) == 2 * (1 + 1 + 6)
    slow, fast = report["totals"]
    assert (fast["target"], fast["macs"]) == ("twice the bandwidth", slow["macs"])
    assert sum(row["macs"] for row in report["rows"][fast["first_row"] :][: fast["layers"]]) == fast["macs"]
    assert fast["cycles"] < slow["cycles"]


def test_a_cnn_fuses_its_followers_and_copies_nothing(tmp_path):
    graph = read_onnx(models.small_cnn(tmp_path / "m.onnx")).graph
    assert [" ".join(call.operators) for call in fuse(graph).rewrite.result.nodes] == [
        "Conv+BatchNormalization Relu",
        "MaxPool",
        "Conv+BatchNormalization Add Relu",
        "Conv+BatchNormalization Relu",
        "Gemm",
        "Softmax",
    ]


def test_a_product_and_a_tanh_on_tensix_are_one_proved_program(tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Tanh(graph.MatMul(graph.input("x", [32, 32]), graph.weight(32, 32))))
    result = meshloom.compile(path, "wormhole")
    assert [(row.details["operators"], bool(row.certificate)) for row in result.rows] == [("MatMul, Tanh", True)]
