"""Products and row reductions as the regions of one phase."""

from itertools import islice

import numpy as np
import pytest
from msgspec.structs import replace
from support.faults import faults, put, walk
from support.groups import Notation, attention, random_rows, seeded, simulated, softmax
from support.trials import outcome

from meshloom.cost.regions import RegionTime, makespan
from meshloom.cost.rowwise import estimate
from meshloom.design import storage
from meshloom.design.access import Access
from meshloom.design.blocks import RowFold
from meshloom.design.cells import Cell, Immediate
from meshloom.errors import Refused
from meshloom.ir.function import Apply, Const
from meshloom.ir.layout import strided
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.home_sites import central_memories
from meshloom.mapping.rdu.rowwise import map_rowwise, steps_of
from meshloom.pipeline.flow import reported
from meshloom.target.load import load_target
from meshloom.verify import certify

PLASTICINE = load_target("plasticine")


def perceptron():
    notation = Notation(i=300, k=32, j=100, l=32).product("t1:ij", "x:ik", "w1:kj")
    notation.let("t2:ij", ("fmax", ("fadd", "t1:ij", "b1:j"), 0.0)).product("t3:il", "t2:ij", "w2:jl", "j")
    return notation.let("y:il", ("fadd", "t3:il", "x:il")).graph()


def gated():
    notation = Notation(i=200, k=24, j=64, l=24).product("t1:ij", "x:ik", "w1:kj").product("t2:ij", "x:ik", "w2:kj")
    notation.let("t3:ij", ("fdiv", ("fmul", "t1:ij", "t2:ij"), ("fadd", ("exp", ("fneg", "t1:ij")), 1.0)))
    return notation.product("y:il", "t3:ij", "w3:jl", "j").graph()


def normalised():
    notation = Notation(i=150, k=48, j=40).product("tsum:i", "x:ik", "x:ik")
    notation.let("t1:ik", ("fdiv", "x:ik", ("sqrt", ("fadd", "tsum:i", "$eps")))).product("t2:ij", "t1:ik", "w:kj")
    return notation.let("y:ij", softmax(notation, "t2:ij", "ij")).graph()


def divided_last():
    notation = Notation(h=2, i=64, j=80, d=16).product("ts:hij", "q:hid", "k:hjd", "d")
    notation.let("tmax:hi", "ts:hij", "fmax", "j").let("te:hij", ("exp", ("fsub", "ts:hij", "tmax:hi")))
    notation.let("tsum:hi", "te:hij", "fadd", "j").product("to:hid", "te:hij", "v:hjd", "j")
    return notation.let("y:ihd", ("fdiv", "to:hid", "tsum:hi")).graph()


@pytest.mark.parametrize(
    ("graph", "target"),
    [
        (attention(100, 32, 3), "plasticine"),
        (attention(64, 16, 4, mask="given"), "plasticine"),
        (attention(130, 32, 1, 2, "causal"), "plasticine"),
        (perceptron(), "plasticine"),
        (gated(), "plasticine"),
        (normalised(), "plasticine"),
        (divided_last(), "plasticine"),
    ],
    ids=["attention", "masked", "causal", "perceptron", "gated", "normalised", "divided last"],
)
def test_it_is_proved_and_runs_as_modelled(graph, target):
    design = storage.loads(storage.dumps(map_rowwise(graph, load_target(target), Options())))
    assert certify(design).rechecked, certify(design).failures
    done, model = simulated(design), estimate(design)
    assert model.dram_bytes == done.dram_bytes and model.lower_bound_cycles <= done.cycles
    assert model.modeled_cycles == pytest.approx(done.cycles, rel=0.1)
    assert not any(tensor.role == "temporary" for tensor in design.tensors)


@pytest.mark.parametrize("seed", [1, 2, 4, 6, 9, 11, 13, 14])
def test_random_chains(seed):
    design = map_rowwise(random_rows(seed), PLASTICINE, Options())
    assert certify(design).rechecked, certify(design).failures
    assert estimate(design).modeled_cycles == pytest.approx(simulated(design, 1e-3).cycles, rel=0.15)


def test_a_fold_over_an_operand_that_all_batches_share():
    notation = (
        Notation(h=4, i=4, j=16, d=8).product("ts:hij", "q:hid", "k:hjd", "d").let("tm:hi", "mask:ij", "fmax", "j")
    )
    notation.let("tp:hij", ("fsub", "ts:hij", "tm:hi")).product("y:hid", "tp:hij", "v:hjd", "j")
    design = map_rowwise(notation.graph(), load_target("plasticine-sara"), Options())
    assert certify(design).rechecked, certify(design).failures
    simulated(design)


def test_rows_that_are_long_for_a_memory_unit_are_kept_narrow():
    target = load_target("sn40l", {"mesh.rows": 8, "mesh.cols": 8, "ag.count": 18, "pmu.kib": 8})
    design = map_rowwise(attention(256, 32, 1, dtype="bf16"), target, Options())
    assert {each.precision for each in design.phases[0].buffers if each.shape[2] >= 256} == {"bf16"}
    result = reported(design, certify(design), estimate(design), {})
    assert result.row.certificate and result.simulate().matches_reference


def test_long_attention_is_near_the_limit_of_the_chip():
    design = map_rowwise(attention(4096, 128, 8, 4, dtype="bf16"), load_target("sn40l"), Options())
    model = estimate(design)
    assert model.modeled_cycles < 1.4 * model.lower_bound_cycles
    assert model.dram_bytes == sum(tensor.size * 2 for tensor in design.tensors)


@pytest.fixture(scope="module")
def causal():
    return map_rowwise(attention(256, 16, 1, mask="causal"), PLASTICINE, Options())


def test_masked_columns_are_skipped(causal):
    assert estimate(causal).details["issued_macs"] < 0.8 * causal.workload.macs
    assert any("masked columns" in each for each in certify(causal).assumes)
    simulated(causal)


def test_columns_that_the_mask_does_not_hide_may_not_be_skipped(causal):
    """The graph and the cells are changed alike, so only the skipping is wrong."""

    def changed(design, kind, where, change):
        for path, record in list(walk(design)):
            if type(record) is kind and where(record):
                design = put(design, path, change(record))
        return design

    visible, other_half = causal, causal
    for kind, literal in ((Apply, Const), (Cell, Immediate)):
        visible = changed(visible, kind, lambda x: x.op == "fselect", lambda x, c=literal: put(x, ("args", 2), c(-9.0)))
        other_half = changed(other_half, kind, lambda x: x.op == "le", lambda x: replace(x, args=x.args[::-1]))
    for design in (visible, other_half):
        assert "other columns than those of a whole row" in " ".join(certify(design).failures)


def test_a_fold_by_another_operation_is_refuted(causal):
    design = causal
    for path, record in walk(causal):
        if isinstance(record, RowFold) and record.op == "fmax":
            design = put(design, (*path, "op"), "fmin")
    assert "folds rows of another value" in " ".join(certify(design).failures)


def test_a_planted_fault_that_is_proved_changes_nothing():
    design = map_rowwise(attention(12, 8, 2, mask="causal"), PLASTICINE, Options())
    inputs = seeded(design.workload)
    right = outcome(design, inputs)
    for fault in faults(design, 80, kinds=("operand", "address", "bound", "depth")):
        if certify(fault.design).rechecked:
            found = outcome(fault.design, inputs)
            assert np.allclose(*(np.frombuffer(x[0]["y"], "f") for x in (found, right)), atol=1e-5), fault.description


@pytest.mark.parametrize(
    ("notation", "words"),
    [
        (
            Notation(i=8, j=8, k=8).product("t:ij", "a:ik", "b:kj").let("y:j", "t:ij", "fadd", "i"),
            "one element for each",
        ),
        (
            Notation(i=8, j=8, k=8).product("t:ij", "a:ik", "b:kj").product("y:ij", "t:ik", "t:kj"),
            "does not run along|second",
        ),
    ],
)
def test_what_is_refused(notation, words):
    with pytest.raises(Refused, match=words):
        steps_of(notation.graph(), PLASTICINE)


def test_the_slowest_region_sets_the_pace():
    regions = [RegionTime(level, tile, 10 * tile, tile, 5) for level, tile in enumerate((3, 8, 2))]
    assert makespan(regions) == 3 + 80 + 2 + 15
    assert makespan([*regions[:2], regions[2]._replace(ready=200)]) == 225


def packed_attention():
    """Queries, keys and values are parts of one tensor."""
    notation = Notation(h=2, i=48, j=48, d=16)
    notation.shapes["x"] = (48, 96)

    def part(number, strides):
        return replace(strided("x", (2, 48, 48, 16) if number < 2 else (2, 48, 16, 48), strides), offset=32 * number)

    notation.product("ts:hij", part(0, (16, 96, 0, 1)), part(1, (16, 0, 96, 1)), "d")
    return notation.product("y:hid", softmax(notation, "ts:hij", "hij"), part(2, (16, 0, 1, 96)), "j").graph()


@pytest.mark.parametrize(
    ("graph", "homes"),
    [
        (attention(100, 32, 3), {"q": 1, "k": 1, "v": 2, "y": 1}),
        (attention(64, 16, 4, mask="given"), {"mask": 2, "y": 3}),
        (packed_attention(), {"x": 4, "y": 2}),
        (perceptron(), {"x": 2, "b1": 1}),
    ],
    ids=["attention", "masked", "packed", "perceptron"],
)
def test_its_tensors_may_be_in_homes(graph, homes):
    free = iter(central_memories(PLASTICINE))
    sites = {name: tuple(islice(free, units)) for name, units in homes.items()}
    design = map_rowwise(graph, PLASTICINE, Options(tier=dict.fromkeys(homes, "sram"), sites=sites))
    assert certify(design).rechecked, certify(design).failures
    done, model = simulated(design), estimate(design)
    assert model.dram_bytes == done.dram_bytes < estimate(map_rowwise(graph, PLASTICINE, Options())).dram_bytes
    assert model.lower_bound_cycles <= done.cycles == pytest.approx(model.modeled_cycles, rel=0.1)


def test_teams_that_store_to_one_home_must_take_turns():
    design = map_rowwise(attention(100, 32, 3), PLASTICINE, Options(tier={"y": "sram"}))
    for path, record in list(walk(design)):
        if isinstance(record, Access) and record.units:
            design = put(design, (*path, "units"), ())
    assert "over its 16 banks" in " ".join(certify(design).failures)
