"""The checker on planted faults."""

import random
import re
from functools import cache

import numpy as np
import pytest
from msgspec.structs import replace
from support.cgra import mapped, random_graph
from support.faults import get, put, walk

from meshloom.design.cgra import CgraCell, Context, Fixed, HeapArray, Instruction, LoopRange, OuterLoop, Place, Word
from meshloom.errors import MeshloomError
from meshloom.ir.ops import OPS
from meshloom.mapping.cgra import contexts, dfg
from meshloom.sim.cgra import sequencer
from meshloom.sim.run import run
from meshloom.target.load import load_target
from meshloom.verify import certify
from meshloom.verify.cgra import smtlib

NEST = """def f(a, m, n):
    s = 0
    for i in range(n):
        for j in range(1, 4):
            m[i, j] = m[i, j - 1] + a[j] // 2
            s = s - j if s > 9 else s + m[i, j]
    return s
"""
OPEN = "def f(a, m, n):\n    while a[n] * a[n] < 50:\n        m[0, 0] = n\n        n += 1\n    return n\n"
PACKED = """def f(a, m, n):
    s = 0
    for i in range(n + 6):
        s += a[i] * a[i + 1] + 2
    return s
"""
ARGS = {"a": np.arange(12, dtype=np.int16), "m": np.arange(12).reshape(3, 4) * 3 % 7, "n": 3}
PROGRAMS = {"nest": (NEST, {}), "open": (OPEN, {}), "packed": (PACKED, {"packed": "I16x4", "fusion": 2})}
FIELDS = {
    Place: ("number", "kind"),
    Fixed: ("value", "kind"),
    CgraCell: ("op", "operands", "offset", "array"),
    Instruction: ("stage", "capture", "stops", "packed", "cells"),
    Word: ("site", "slot", "moves", "instruction"),
    LoopRange: ("start", "stop", "step"),
    Context: ("ii", "length", "lanes", "base", "words", "counter"),
    OuterLoop: ("scalar", "body", "guard"),
    HeapArray: ("base", "size"),
}


@cache
def design_of(name):
    text, changes = PROGRAMS[name]
    return mapped(text, ARGS, changes)


def mutants(design, count):
    """Designs with one field nudged, cut short, or borrowed from another record of its kind."""
    rng = random.Random(0)
    places = [(type(node), (*path, field)) for path, node in walk(design) for field in FIELDS.get(type(node), ())]
    while count:
        kind, path = rng.choice(places)
        old = get(design, path)
        new = get(design, rng.choice([other for of, other in places if of is kind and other[-1] == path[-1]]))
        if type(old) is int and rng.random() < 0.7:
            new = old + rng.choice([-1, 1])
        elif isinstance(old, tuple) and rng.random() < 0.7:
            new = rng.choice([old[1:], old[:-1], old[::-1]])
        elif old in list(OPS):
            new = rng.choice([name for name, op in OPS.items() if op.takes == OPS[old].takes])
        if new != old:
            count -= 1
            yield path, put(design, path, new)


def outcome(design):
    try:
        found = run(design, ARGS)
    except MeshloomError as error:
        return error.message
    return found.scalars, {name: values.tolist() for name, values in found.outputs.items()}


def failures(design):
    certificate = certify(design)
    assert certificate.verdict == "refuted"
    return "; ".join(certificate.failures)


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_mutant_that_is_proved_gives_the_same_result(name, monkeypatch):
    monkeypatch.setattr(sequencer, "MAX_CYCLES", 10_000)
    design, rejected = design_of(name), 0
    assert certify(design).verdict == "proved"
    for path, mutant in mutants(design, 120):
        if certify(mutant).verdict == "proved":
            assert outcome(mutant) == outcome(design), path
        else:
            rejected += 1
    assert rejected > 90


def test_no_mutant_of_a_graphs_routes_or_places_is_proved():
    design = mapped(random_graph(20, 0))
    telling = [mutant for path, mutant in mutants(design, 200) if path[-1] in ("number", "site", "slot", "stage", "op")]
    assert len(telling) > 50
    assert {certify(mutant).verdict for mutant in telling} == {"refuted"}


def test_a_wrong_operation_is_refuted_with_arguments():
    design = design_of("nest")
    path = next(path for path, node in walk(design) if isinstance(node, CgraCell) and node.op == "sub")
    mutant = put(design, (*path, "op"), "add")
    assert certify(mutant).verdict == "refuted"
    assert certify(mutant).counterexample


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"memory.cols": [3]}, "it has no Memory"),
        ({"only.Div.at": [[3, 3]]}, "it has no Div"),
        ({"config_words": 2}, "do not fit an element's 2"),
        ({"scalars": 2}, "scalars"),
        ({"funcs.Div.interval": 9}, "still busy"),
        ({"funcs.Div.latency": 5}, "no unit has a latency|no route brings|outside the length"),
    ],
)
def test_a_design_breaks_the_rules_of_a_poorer_target(changes, fault):
    assert re.search(fault, failures(replace(design_of("nest"), target=load_target("cgra-4x4", changes))))


def test_fused_and_packed_words_need_a_target_that_has_them():
    design = design_of("packed")
    assert "cannot be fused" in failures(replace(design, target=load_target("cgra-4x4", {"packed": "I16x4"})))
    assert "4 lanes" in failures(replace(design, target=load_target("cgra-4x4", {"fusion": 2})))


def test_a_mapper_that_ignores_memory_order_is_caught(monkeypatch):
    monkeypatch.setattr(contexts, "conflicts", lambda *_: ())
    design = mapped("def f(a, m, n):\n    for i in range(n):\n        a[m[0, i]] += 1\n", ARGS)
    assert "may overtake a store" in failures(design)


def test_a_mapper_that_speculates_a_store_is_caught(monkeypatch):
    right = outcome(design_of("open"))
    monkeypatch.setattr(
        contexts, "Precedence", lambda early, late, distance, *rest: dfg.Precedence(early, late, 9, *rest)
    )
    design = mapped(OPEN, ARGS)
    assert "before the iteration ahead of it has decided" in failures(design)
    assert outcome(design) != right


def test_bitwuzla_agrees_with_the_proof_and_with_a_refutation():
    bitwuzla = pytest.importorskip("bitwuzla")

    def satisfiable(design):
        parser = bitwuzla.Parser(bitwuzla.TermManager(), bitwuzla.Options())
        parser.parse(smtlib(design), True, False)
        return parser.bitwuzla().check_sat() == bitwuzla.Result.SAT

    design = design_of("nest")
    path = next(path for path, node in walk(design) if isinstance(node, CgraCell) and node.op == "sub")
    assert (satisfiable(design), satisfiable(put(design, (*path, "op"), "add"))) == (False, True)
