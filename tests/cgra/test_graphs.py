"""DOT files, and the scheduler on bare graphs."""

import pytest
from support.cgra import BOUNDS, GRAPHS, configuration, mapped, random_graph

from meshloom.errors import BadInput, Refused
from meshloom.frontend.dot import read_dot
from meshloom.ir.dataflow_graph import DataflowGraph, Dependence
from meshloom.mapping.cgra import heuristic
from meshloom.sim.run import run
from meshloom.timing.cgra import estimate
from meshloom.verify import certify


def read(tmp_path, text):
    (tmp_path / "g.dot").write_text(text)
    return read_dot(tmp_path / "g.dot")


def details(graph, changes=None):
    design = mapped(graph, changes=changes)
    assert certify(design).verdict == "proved"
    return estimate(design).details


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
    ("text", "message"),
    [
        ("", "not valid DOT"),
        ("digraph {\n a -> \n}", r"g\.dot:\d+:\d+: not valid DOT"),
        ("digraph { a } junk", "not valid DOT"),
        ("graph { a -- b }", "exactly one digraph"),
        ("digraph { a } digraph { b }", "exactly one digraph"),
        ("digraph { }", "no nodes"),
        ("digraph { a -> b -> a }", "b -> a -> b is a cycle within one iteration"),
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


def test_the_seed_fixes_the_design():
    graph = random_graph(40, 1)
    assert mapped(graph, seed=3).phases == mapped(graph, seed=3).phases != mapped(graph, seed=4).phases


@pytest.mark.parametrize(
    ("changes", "missing"),
    [
        ({"alu": ["Add"]}, "Alu(Mul)"),
        ({"memory.cols": []}, "Memory"),
        ({"mesh.rows": 1, "mesh.cols": 1}, "configuration words: needs 40, has 32"),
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
