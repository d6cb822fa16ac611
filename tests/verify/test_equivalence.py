"""Right designs are proved, and no wrong one is. The simulator says which are wrong."""

from unittest.mock import patch

import numpy as np
import pytest
from msgspec.structs import replace
from support import programs, trials
from support.faults import faults
from support.proofs import SHAPES, function_of, mapped, shape, spoiled

from meshloom.design.cells import Immediate
from meshloom.design.storage import dumps, loads
from meshloom.errors import MeshloomError
from meshloom.frontend.functions import read_function
from meshloom.interp.evaluate import evaluate
from meshloom.mapping.lowering import dependence
from meshloom.mapping.rdu.cells import modulo_schedule, storage
from meshloom.sim.run import run
from meshloom.verify import certify


def results(design, arguments):
    """What a run gives back, or None if it stops or reads a value too early."""
    try:
        found = run(design, arguments)
    except MeshloomError:
        return None
    return None if found.notes.get("hazards") else {**found.outputs, **found.scalars}


def is_right(design, arguments):
    wanted, got = evaluate(design.workload, arguments), results(design, arguments)
    return got is not None and all(
        np.allclose(got[name], value, rtol=1e-5) for name, value in {**wanted.scalars, **wanted.arrays}.items()
    )


@pytest.mark.parametrize("name", [*SHAPES, *trials.LOOPS])
def test_a_right_design_is_proved(name):
    design, _ = shape(name) if name in SHAPES else trials.loop(name)
    certificate = certify(design)
    assert (certificate.verdict, certificate.failures) == ("proved", ())
    assert certificate.width in (32, 64) and certificate.vars > 0
    assert any(claim.startswith("equivalence:") for claim in certificate.proves)


@pytest.mark.parametrize("generate", [programs.random_loop, programs.random_nest])
def test_random_programs_are_proved(generate):
    for seed in range(10):
        source, arguments = generate(seed, exits=seed % 3 == 2)
        certificate = certify(mapped(read_function(source, "f", arguments), arguments))
        assert certificate.failures == (), seed


@pytest.mark.parametrize("update", ["s += x[i] * {}.5", "s = max(s, x[i] * {}.5)"])
def test_many_guarded_updates_of_one_reduction_are_proved(update):
    lines = "".join(f" if x[i] > {k}.0:\n  {update.format(k)}\n" for k in range(16))
    arguments = SHAPES["float sum"][2]
    function = function_of("x", f"s = 0.0\nfor i in range(len(x)):\n{lines}return s", arguments)
    assert certify(mapped(function, arguments, par=1)).failures == ()


def test_the_work_does_not_grow_with_the_trip_count():
    def steps(size):
        arguments = {"x": np.zeros(size, np.int32), "y": np.zeros(size, np.int32)}
        function = function_of(*SHAPES["in place"][:2], arguments)
        return certify(mapped(function, arguments, **SHAPES["in place"][3])).steps

    assert steps(2**22) < 2 * steps(2**10)


def test_a_certificate_lists_what_it_takes_for_granted():
    assumed = {name: "\n".join(certify(shape(name)[0]).assumes) for name in ("float sum", "argmin", "sum")}
    assert "the float sum 's' may be taken in any order" in assumed["float sum"]
    assert "NaN" in assumed["argmin"] and "any order" not in assumed["argmin"]
    assert "float" not in assumed["sum"] and "integers fit" in assumed["sum"]


def test_ordered_floats_are_not_reordered():
    design, arguments = shape("float sum")
    assert "reordered" in certify(replace(design, options=replace(design.options, ordered_floats=True))).failures[0]
    ordered = certify(mapped(design.workload, arguments, ordered_floats=True))
    assert ordered.rechecked and not any("any order" in each for each in ordered.assumes)


@pytest.mark.parametrize(("name", "constant"), [("recurrence", 3), ("in place", 3), ("while", 0), ("last value", 9)])
def test_a_refutation_replays_in_the_simulator(name, constant):
    design = spoiled(shape(name)[0], Immediate, lambda _: {"value": 5}, lambda each: each.value == constant, True)
    certificate = certify(design)
    assert certificate.verdict == "refuted" and not certificate.rechecked
    assert is_right(shape(name)[0], certificate.counterexample)
    assert not is_right(design, certificate.counterexample)


def test_a_reduction_is_checked_even_if_its_result_cancels():
    product, total = (function_of("n", f"s = 0\nfor i in range(n):\n s {op}= i\nreturn s", {"n": 99}) for op in "*+")
    design = mapped(product, {"n": 99}, lanes=4)
    assert certify(design).rechecked
    assert certify(replace(design, workload=total)).verdict == "refuted"


def test_a_difference_that_no_trial_meets_is_unknown():
    body = "s = 0\nfor i in range(n):\n s += 7 if i == 123456 else 1\nreturn s"
    design = mapped(function_of("n", body, {"n": 20}), {"n": 20}, par=1)
    certificate = certify(spoiled(design, Immediate, lambda _: {"value": 8}, lambda each: each.value == 7))
    assert (certificate.verdict, certificate.rechecked, certificate.counterexample) == ("unknown", False, None)
    assert not any(claim.startswith("equivalence:") for claim in certificate.proves)


@pytest.mark.parametrize("name", SHAPES)
def test_no_fault_that_changes_the_run_is_proved(name):
    design, arguments = shape(name)
    assert is_right(design, arguments)
    rejected = 0
    for fault in faults(design, 40, kinds=("operand", "opcode", "depth", "address", "bound")):
        saved = loads(dumps(fault.design))
        if certify(saved).rechecked:
            assert is_right(saved, arguments), fault.description
        else:
            rejected += 1
    assert rejected > 20


@pytest.mark.parametrize(
    ("name", "module", "function", "lie", "options"),
    [
        ("through memory", dependence, "memory_hindrance", None, {"lanes": 4, "par": 1}),
        ("through memory", modulo_schedule, "distance", None, {}),
        ("histogram", modulo_schedule, "distance", None, {}),
        ("through memory", storage, "_may_see", False, {}),
        ("in place", storage, "_only_sees", True, {}),
    ],
)
def test_a_mapper_that_misjudges_a_dependence_is_caught(name, module, function, lie, options):
    design, arguments = shape(name)
    with patch.object(module, function, return_value=lie):
        wrong = mapped(design.workload, arguments, **options)
    assert not is_right(wrong, arguments)
    assert not certify(wrong).rechecked
