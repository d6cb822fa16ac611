"""Random faults: whatever the checker accepts simulates as the design did, and no design makes it raise."""

import random

import msgspec
import pytest
from msgspec.structs import replace
from support.faults import faults, get, put, walk
from support.trials import PRODUCTS, broken_rules, loop, outcome, product, small_integers

from meshloom.design.design import Design
from meshloom.errors import BadInput
from meshloom.ir.function import Apply, For, Function, Load, Returned
from meshloom.ir.gemm import Gemm
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.matmul import map_gemm
from meshloom.target.load import load_target
from meshloom.verify import certify


@pytest.mark.parametrize("name", [*PRODUCTS, "sum", "argmax", "saxpy", "stencil", "histogram"])
def test_an_accepted_fault_changes_nothing(name):
    design, arguments = (product(name), small_integers(product(name))) if name in PRODUCTS else loop(name)
    expected, rejected = outcome(design, arguments), 0
    assert not isinstance(expected, str)
    for fault in faults(design, 56, seed=1):
        if certify(fault.design).verdict == "proved":
            assert outcome(fault.design, arguments) == expected, fault.description
            assert not broken_rules(fault.design), fault.description
        else:
            rejected += 1
    assert rejected > 40


def absurd(value, rng):
    if isinstance(value, bool | str):
        return type(value)(rng.choice(["", "q", "A", "C", "product", "sram"]))
    if isinstance(value, int):
        return rng.choice([-1, 0, -(2**62), 2**31, 2**62, 10**40])
    if isinstance(value, tuple) and value and rng.random() < 0.6:
        at = rng.randrange(len(value))
        return put(value, (at,), absurd(value[at], rng))
    return rng.choice([(), value * 2, value[1:]]) if isinstance(value, tuple) else None


def absurd_designs(design, count, seed):
    """Designs that decode, with nonsense in one field of the phases, the tensors, the options or the workload."""
    rng, places = random.Random(seed), {}
    for path, record in walk(design):
        for field in record.__struct_fields__:
            places.setdefault((type(record), field), []).append((*path, field))
    while count:
        path = rng.choice(rng.choice(list(places.values())))
        try:
            changed = put(design, path, absurd(get(design, path), rng))
            yield msgspec.convert(msgspec.to_builtins(changed), Design)
            count -= 1
        except (msgspec.ValidationError, BadInput, ValueError, AttributeError, TypeError):
            continue


@pytest.mark.parametrize("name", ["panels", "spilled", "epilogue", "on chip"])
def test_an_absurd_design_gets_a_verdict(name):
    verdicts = [certify(design).verdict for design in absurd_designs(product(name), 150, seed=2)]
    assert verdicts.count("refuted") > 45


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        (Apply, {"op": "magic"}, "applies 'magic'"),
        (Load, {"array": "nowhere"}, "no array 'nowhere'"),
        (For, {"step": 0}, "step of 0"),
        (Function, {"results": (Returned("nothing"),)}, "returns 'nothing'"),
    ],
)
def test_a_function_that_means_nothing_is_refuted(kind, changes, words):
    design, _ = loop("saxpy")
    path, record = next(found for found in walk(design) if isinstance(found[1], kind))
    assert words in certify(put(design, path, replace(record, **changes))).failures[0]


def test_the_schedule_is_not_believed():
    design = product("plain")
    lying = replace(design.phases[0].schedule, rows=99, chunk=1, skip=5)
    assert certify(put(design, ("phases", 0, "regions", 0, "schedule"), lying)) == certify(design)


def test_the_steps_do_not_grow_with_the_trip_counts():
    options = Options(tile=(4, 8), tile_k=16, par=4)
    target = load_target("plasticine", {"pmu.kib": 64})
    small, large = (
        certify(map_gemm(Gemm(n, n, 256, batch=b), target, options)) for n, b in ((2**10, 8), (2**20, 2**20))
    )
    assert small.verdict == large.verdict == "proved"
    assert large.steps < 1.2 * small.steps
