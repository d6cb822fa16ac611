"""Whatever is edited in a saved design, its cycles are its stages' and its promises are true."""

import json

import pytest
from support import edits
from support.array_programs import seeded
from support.paths import CASES, EXAMPLES_DIR

import meshloom
from meshloom.design import storage
from meshloom.design.seal import is_intact

NUMBERS = range(len(edits.SAVED))


def reopened(document, **args):
    return meshloom.compile(storage.loads(json.dumps(document)), args=args)


def places(holder, inside=False, key=None):
    """Where each number is: in the schedules, or with a `key` under that name anywhere."""
    for name, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, dict | list):
            yield from places(value, inside or name == "schedule", key)
        elif type(value) is int and (name == key and not inside if key else inside):
            yield holder, name


@pytest.mark.parametrize("number", NUMBERS)
def test_a_seal_survives_reformatting(number):
    assert is_intact(storage.loads(json.dumps(json.loads(edits.saved_designs()[number][0]), indent=2)))


@pytest.mark.parametrize("number", NUMBERS)
def test_an_edited_schedule_changes_nothing_or_is_refuted(number):
    text, _ = edits.saved_designs()[number]
    row, accepted = reopened(json.loads(text)).row, 0
    for chosen in (slice(None), slice(-1, None), slice(None, None, 3)):
        document = json.loads(text)
        for holder, name in list(places(document))[chosen]:
            holder[name] += 1000
        try:
            assert reopened(document).row == row
            accepted += 1
        except (meshloom.CheckFailed, meshloom.BadInput):
            assert row.target == "wormhole"
    assert accepted or row.target == "wormhole"


@pytest.mark.parametrize("sealed", [True, False])
def test_edited_stages_are_timed_by_a_run(sealed):
    document = json.loads(storage.dumps((before := meshloom.compile("gemm:64x64x64")).design))
    for stage in document["phases"][0]["stages"]:
        for holder, name in places(stage, key="lanes"):
            holder[name] = 1
    document["seal"] *= sealed
    result = reopened(document)
    assert result.row.modeled_cycles == result.simulate().cycles > 2 * before.row.modeled_cycles
    assert "cycles, simulated)" in str(result) and result.row.limited_by.startswith("Not known")
    assert result.row.lower_bound_cycles == before.row.lower_bound_cycles
    assert not is_intact(result.design)


def test_an_edited_cgra_design_claims_no_least_ii():
    document = json.loads(edits.saved_designs()[4][0])
    before = reopened(document).row
    for context in document["phases"][0]["stages"][0]["program"][0]["contexts"]:
        context["length"] += 9
    for holder, name in places(document):
        holder[name] *= 50
    result = reopened(document)
    assert result.row.modeled_cycles == result.simulate().cycles > before.modeled_cycles
    assert result.row.lower_bound_cycles == before.lower_bound_cycles
    assert "ii_proved_least" in before.details.keys() - result.row.details.keys()


def test_an_edited_graph_keeps_its_true_bounds():
    result = meshloom.compile(CASES / "no_phi.dot", "cgra-4x4")
    document = json.loads(storage.dumps(result.design))
    document["phases"][0]["stages"][0]["program"][0]["contexts"][0]["length"] += 2
    for holder, name in places(document):
        holder[name] += 7
    row = reopened(document).row
    assert (row.details, row.modeled_cycles) == (result.row.details, result.row.modeled_cycles + 2)


@meshloom.kernel
def halvings(x):
    steps = 0
    for value in x:
        while value > 1:
            value, steps = value // 2, steps + 1
    return steps


def test_a_design_whose_data_decide_its_time():
    result = halvings.compile([900, 70, 5000], target="cgra-4x4")
    document = json.loads(storage.dumps(result.design))
    assert reopened(document).row == result.row
    unsealed = reopened(document | {"seal": ""}).row
    assert unsealed.modeled_cycles == result.row.modeled_cycles and "not checked" in unsealed.assumed[-1]
    document["phases"][0]["stages"][0]["program"][0]["contexts"][1]["length"] += 9
    with pytest.raises(meshloom.BadInput, match="give its arrays"):
        reopened(document)
    timed = reopened(document, x=[900, 70, 5000])
    assert timed.row.modeled_cycles == timed.simulate().cycles


def first(holder, key):
    """The first object at any depth that has a value under `key`."""
    if isinstance(holder, dict) and holder.get(key):
        return holder
    inner = holder.values() if isinstance(holder, dict) else holder if isinstance(holder, list) else ()
    return next(filter(None, (first(each, key) for each in inner)), None)


@pytest.fixture(scope="module")
def attention():
    args = seeded({"q": (8, 16), "k": (12, 16), "v": (12, 16)})
    return storage.dumps(meshloom.compile(EXAMPLES_DIR / "attention.py", args=args).design), args


HALF = {"node": "const", "value": 0.5}


@pytest.mark.parametrize("in_twin", [False, True])
@pytest.mark.parametrize(
    ("key", "edit", "message"),
    [
        ("step", lambda step: 0, "a loop of the function has a step of 0"),
        ("stop", lambda stop: HALF, "a float for a loop's bound"),
        ("index", lambda index: [HALF, *index[1:]], "a float for an index of"),
        ("results", lambda results: results * 2, "results are not the function's"),
    ],
)
def test_a_source_function_that_cannot_run_is_refuted(attention, in_twin, key, edit, message):
    text, args = attention
    document = json.loads(text)
    holder = first(document["workload"]["as_numpy"] if in_twin else document["workload"], key)
    holder[key] = edit(holder[key])
    with pytest.raises(meshloom.CheckFailed, match=message):
        reopened(document, **args).simulate()
