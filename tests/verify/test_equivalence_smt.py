"""Bitwuzla's second opinion on the exported obligations."""

from unittest.mock import patch

import pytest
from support import programs, trials
from support.faults import walk
from support.proofs import SHAPES, mapped, opinion, shape, spoiled

from meshloom.design.cells import Cell, Count, Immediate
from meshloom.errors import CheckFailed, Refused
from meshloom.frontend.functions import read_function
from meshloom.verify import certify
from meshloom.verify.equivalence import smtlib
from meshloom.verify.equivalence.algebra import Terms

OTHER_OP = {"add": "sub", "mod": "rem", "lt": "le", "mac": "select", "fmul": "fdiv", "fadd": "fsub"}


@pytest.mark.parametrize("name", [*SHAPES, *trials.LOOPS])
def test_a_proved_design_is_unsatisfiable(name):
    assert opinion((shape(name) if name in SHAPES else trials.loop(name))[0]) == "unsat"


def test_so_are_random_nests():
    for seed in range(5):
        source, arguments = programs.random_nest(seed)
        assert opinion(mapped(read_function(source, "f", arguments), arguments)) == "unsat", seed


def mutants(design):
    """The design with one constant, or one integer operation, changed on every instance."""
    records = [record for _, record in walk(design.phases)]
    for value in {each.value for each in records if isinstance(each, Immediate)}:
        yield spoiled(
            design, Immediate, lambda each: {"value": each.value + 1}, lambda each, old=value: each.value == old, True
        )
    for op in {each.op for each in records if isinstance(each, Cell)} & OTHER_OP.keys():
        yield spoiled(design, Cell, lambda each: {"op": OTHER_OP[each.op]}, lambda each, old=op: each.op == old, True)


@pytest.mark.parametrize("name", ["recurrence", "through memory", "guarded store", "in place", "histogram", "fused"])
def test_a_design_refuted_by_an_input_is_satisfiable(name):
    opinions = [opinion(mutant) for mutant in mutants(shape(name)[0]) if certify(mutant).counterexample]
    assert set(opinions) == {"sat"}


def test_a_wrong_rewrite_fools_the_checker_but_not_the_solver():
    design, _ = shape("guarded store")
    with patch.object(Terms, "less", lambda terms, a, b: terms.one):
        assert certify(design).rechecked
        assert opinion(design) == "sat"


def test_a_design_with_no_obligation_says_why():
    with pytest.raises(Refused, match="counting its blocks"):
        smtlib(trials.product("plain"))
    with pytest.raises(CheckFailed, match=r"no equivalence to export: .* is due"):
        smtlib(spoiled(shape("recurrence")[0], Count, lambda loop: {"ii": loop.ii - 1}))


def test_a_design_with_rewrites_is_exported():
    design = mapped(programs.example("histogram", 1000)[0], {})
    assert design.rewrites and smtlib(design) == smtlib(design.rewritten)
