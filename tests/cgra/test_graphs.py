"""DOT files, and the scheduler on bare graphs."""

import pytest
from support.cgra import BOUNDS, GRAPHS, configuration, mapped, random_graph
from support.paths import CASES

from meshloom.cost.cgra import estimate
from meshloom.errors import BadInput, Refused
from meshloom.frontend.dot import read_dot
from meshloom.ir.dataflow_graph import DataflowGraph, Dependence
from meshloom.mapping.cgra import heuristic, scheduler
from meshloom.sim.run import run
from meshloom.verify import certify


def read(tmp_path, text):
    (tmp_path / "g.dot").write_text(text)
    return read_dot(tmp_path / "g.dot")


def details(graph, changes=None):
    design = mapped(graph, changes=changes)
    assert certify(design).verdict == "proved"
    return estimate(design).details


def case(name):
    return read_dot(CASES / f"{name}.dot")


def side(size):
    return {"mesh.rows": size, "mesh.cols": size}


def test_dot_in_its_usual_forms(tmp_path):
    graph = read(
        tmp_path,
        """// a comment with a {
        strict digraph G {
          rankdir=LR; node [opcode=mul]; "a b" [opcode=load]; p [opcode="PHI"]
          subgraph cluster_0 { s [opcode=store]; t -> s:n }
          "a b" -> p -> { m n }
          edge [distance=2]; n -> m; m -> "a b" [distance=3]
        }""",
    )
    assert dict(zip(graph.labels, graph.operations, strict=True)) == {
        "a b": "load",
        "p": "phi",
        "s": "store",
        "t": "mul",
        "m": "mul",
        "n": "mul",
    }
    edges = {(graph.label(e.producer), graph.label(e.consumer), e.distance) for e in graph.edges}
    assert edges == {("t", "s", 0), ("a b", "p", 1), ("p", "m", 0), ("p", "n", 0), ("n", "m", 2), ("m", "a b", 3)}
    assert details(graph)["ii"] == 1


@pytest.mark.parametrize(
    "node",
    [
        r'node [label="\N"]; load1',
        'a [label="%add5 = load i32, ptr %p"]',
        "a [label=<<b>load</b>>]",
        'a [label="{<f0> 1|load}"]',
        r'a [label="n1\nload"]',
        "Node0load",
        '"a:b" [opcode=load]; "a:b":port -> "a:b"',
    ],
)
def test_an_operation_is_found_as_other_tools_write_it(tmp_path, node):
    assert read(tmp_path, f"digraph {{ {node} }}").operations == ("load",)


def test_an_edge_from_a_node_to_itself_crosses_an_iteration(tmp_path):
    assert read(tmp_path, "digraph { add -> add [operand=1] }").edges == (Dependence(0, 0, 1),)


@pytest.mark.parametrize(("name", "ii"), [("merge_phi", 4), ("no_phi", 3), ("vector_phi", 2), ("mult", 4)])
def test_graphs_as_other_tools_write_them(name, ii):
    assert details(case(name), {"only.Mul.at": [[0, 0]]})["ii"] == ii


def test_an_edge_that_is_taken_as_carried_gets_a_note():
    assert estimate(mapped(case("no_phi"))).assumed[-1].endswith("so they cross one iteration: s3 -> s1")


@pytest.mark.parametrize(
    ("body", "carried"),
    [
        ("phi2; phi1 -> add -> phi2 -> mul -> phi1; phi1 -> sub -> phi2", {"mul phi1"}),
        ("phi1 -> add -> phi2 -> mul -> phi1; const -> {phi1 phi2}", {"mul phi1", "const phi1"}),
        ("phi2; phi1 -> cmp -> br1 -> br2; {br1 br2} -> phi2 -> phi1", {"phi2 phi1"}),
        ("phi1 -> phi2; {phi1 phi2} -> add -> phi1", {"phi1 phi2", "add phi1"}),
        ("phi1; phi2; phi1 -> add -> phi2 -> mul -> phi1", {"add phi2", "mul phi1"}),
        ("phi -> {add sub} -> phi", {"add phi", "sub phi"}),
        ("phiadd -> cmpbr -> phiadd", {"cmpbr phiadd"}),
    ],
    ids=["if/else", "a constant side", "two branches", "a delay", "two heads", "two latches", "fused"],
)
def test_only_a_phi_at_a_loops_head_crosses_an_iteration(tmp_path, body, carried):
    graph = read(tmp_path, f"digraph {{ {body} }}")
    assert {f"{graph.label(e.producer)} {graph.label(e.consumer)}" for e in graph.edges if e.distance} == carried


def test_a_fused_operation_needs_all_of_its_units(tmp_path):
    graph = read(tmp_path, "digraph { node [opcode=muladd]; a b c }")
    assert details(graph, {"only.Mul.at": [[0, 0]]})["ii"] == details(graph, {"only.Add.at": [[0, 0]]})["ii"] == 3


def test_an_unknown_operation_is_an_error_where_elements_differ(tmp_path):
    with pytest.raises(BadInput, match="a: 'times' is no known operation"):
        mapped(read(tmp_path, "digraph { a [opcode=TIMES] }"), changes={"only.Mul.at": [[0, 0]]})


def test_edges_between_two_groups_count_towards_the_limit(tmp_path):
    tails, heads = (" ".join(f"{side}{n}" for n in range(90)) for side in "ab")
    with pytest.raises(BadInput, match="over the limit"):
        read(tmp_path, f"digraph {{ {{{tails}}} -> {{{heads}}} }}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid DOT"),
        ("digraph {\n a -> \n}", r"g\.dot:\d+:\d+: not valid DOT"),
        ("digraph { a } junk", "not valid DOT"),
        ("graph { a -- b }", "exactly one digraph"),
        ("digraph { a } digraph { b }", "exactly one digraph"),
        ("digraph { }", "no nodes"),
        ("digraph { a -> b -> a [distance=0] }", "a, b make a cycle within one iteration"),
        ('digraph { a [label="open] }', "g.dot:1:20: not valid DOT"),
        ("digraph { a [label=<<b>] }", "not valid DOT at '<'"),
        ("digraph {" + "".join(f"n{n} -> n{n + 1} -> n{n};" for n in range(80)) + "}", "cycles nest deeper"),
        ("digraph { a -> b [distance=-1] }", "a -> b: distance must be"),
        ("digraph " + "{" * 50 + "}" * 50, "nest deeper"),
        ("digraph {" + "a -> b;" * 9000 + "}", "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_dot(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, text)


@pytest.mark.skipif(not GRAPHS.exists(), reason="CGRA-Mapper's graphs are absent")
@pytest.mark.parametrize("name", BOUNDS)
def test_published_graphs_reach_their_bounds(name):
    graph = read_dot(GRAPHS / f"{name}.dot")
    found = details(graph)
    assert (found["ii"], found["ii_proved_least"], found["ii_proof"]) == (BOUNDS[name], True, "counting")
    assert details(graph, side(8))["ii"] <= BOUNDS[name]


@pytest.mark.parametrize("seed", range(2))
def test_a_larger_array_is_never_worse(seed):
    iis = [details(random_graph(30, seed), side(size))["ii"] for size in (3, 4, 5, 8, 40)]
    assert iis == sorted(iis, reverse=True)
    assert iis[0] > iis[-1]


def test_a_graph_of_200_nodes_maps_near_its_bound():
    found = details(random_graph(200, 0), side(8))
    assert found["ii"] <= found["ii_bound"] + 1


def fan(width):
    """A recurrence of three cycles whose middle one has `width` operations; an element reaches five in a cycle."""
    edges = [Dependence(*ends) for node in range(2, 2 + width) for ends in ((0, node), (node, 1))]
    return DataflowGraph("fan", ("phi", "select", *["add"] * width), (*edges, Dependence(1, 0, 1)))


def test_sat_proves_an_ii_above_the_counting_bound_least():
    assert (details(fan(5))["ii"], details(fan(5))["ii_proof"]) == (3, "counting")
    found = details(fan(6))
    assert (found["ii"], found["ii_bound"], found["ii_proved_least"], found["ii_proof"]) == (4, 4, True, "sat")


def test_sat_maps_what_the_heuristic_leaves(monkeypatch):
    monkeypatch.setattr(heuristic, "EFFORTS", ())
    design = mapped(fan(5))
    assert (design.phases[0].router, configuration(design).contexts[0].ii) == ("pnr-exact", 3)
    assert certify(design).verdict == "proved"


def test_an_ii_that_is_not_refuted_is_not_called_least(monkeypatch):
    monkeypatch.setattr("meshloom.mapping.cgra.exact.MAX_STATES", 0)
    found = details(fan(6))
    assert (found["ii"], found["ii_bound"], found["ii_proved_least"], found["ii_proof"]) == (4, 3, False, None)


def test_a_torus_uses_its_links_round_the_back():
    graph = DataflowGraph("ends", ("load", "mul"), (Dependence(0, 1), Dependence(1, 0, 1)))
    far = {"only.Mul.cols": [3]}
    assert (details(graph, far)["ii"], details(graph, far | {"topology": "torus"})["ii"]) == (6, 2)


def test_one_iteration_is_not_bound_by_the_way_back_round_a_recurrence():
    graph = DataflowGraph("ends", ("load", "mul"), (Dependence(0, 1), Dependence(1, 0, 1)))
    model = estimate(mapped(graph, changes={"only.Mul.cols": [3]}))
    assert model.lower_bound_cycles <= model.modeled_cycles < model.details["ii"]


def test_too_few_stages_are_named_and_are_a_count():
    chain = DataflowGraph("chain", ("add",) * 7, tuple(Dependence(n, n + 1) for n in range(6)))
    model = estimate(mapped(chain, changes={"stages": 2}))
    assert (model.details["ii"], model.details["ii_proof"]) == (4, "counting")
    assert "2 stages" in model.limited_by


def test_a_search_that_has_spent_its_budget_strides_to_the_last_ii_and_blames_the_registers(monkeypatch):
    tried, search = [], heuristic.search
    monkeypatch.setattr(scheduler, "BUDGET", 1000)
    monkeypatch.setattr(heuristic, "search", lambda *args: tried.append(args[2]) or search(*args))
    with pytest.raises(Refused, match="links and registers"):
        mapped(random_graph(12, 1), changes=side(1) | {"registers": 1, "config_words": 100})
    assert tried == [12, 14, 18, 26, 42, 74, 100]


def test_iis_that_sat_refutes_are_no_shortage_of_words():
    with pytest.raises(Refused, match="links and registers"):
        mapped(fan(3), changes=side(1) | {"registers": 1, "config_words": 6})


def test_the_seed_fixes_the_design():
    graph = random_graph(40, 1)
    assert mapped(graph, seed=3).phases == mapped(graph, seed=3).phases != mapped(graph, seed=4).phases


@pytest.mark.parametrize(
    ("changes", "missing"),
    [
        ({"alu": ["Add"]}, "Alu(Mul)"),
        ({"memory.cols": []}, "Memory"),
        ({"mesh.rows": 1, "mesh.cols": 1}, "configuration words: needs 40, has 32"),
        ({"mesh.cols": 40, "memory.cols": [39]}, "Memory"),
    ],
)
def test_refusals_say_what_is_missing(changes, missing):
    with pytest.raises(Refused) as refusal:
        mapped(random_graph(40, 1), changes=changes)
    assert refusal.value.missing == [missing]


def test_a_graph_has_no_values():
    design = mapped(DataflowGraph("g", ("frobnicate",), ()))
    assert "no values" in estimate(design).assumed[0]
    assert "frobnicate" in estimate(design).assumed[1]
    with pytest.raises(Refused, match="no values"):
        run(design, {})
