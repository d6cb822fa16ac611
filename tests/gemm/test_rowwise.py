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
from meshloom.design.access import Access, Box
from meshloom.design.blocks import Move, RowFold
from meshloom.design.cells import Cell, Immediate
from meshloom.design.roles import LINES
from meshloom.errors import Refused
from meshloom.ir.function import Apply, Const
from meshloom.ir.layout import strided
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.home_sites import HomeSites, central_memories
from meshloom.mapping.rdu.rowwise import map_rowwise, steps_of
from meshloom.pipeline.flow import reported
from meshloom.target.load import load_target
from meshloom.verify import certify

PLASTICINE, SN40L = load_target("plasticine"), load_target("sn40l")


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


def layer_norm(rows=100, columns=200, dtype="fp32"):
    notation = Notation(dtype, i=rows, j=columns).let("tsum:i", "x:ij", "fadd", "j")
    notation.let("tgap:ij", ("fsub", "x:ij", ("fdiv", "tsum:i", float(columns))))
    notation.let("tsquare:ij", ("fmul", "tgap:ij", "tgap:ij")).let("tspread:i", "tsquare:ij", "fadd", "j")
    return notation.let("y:ij", ("fmac", ("fdiv", "tgap:ij", ("sqrt", "tspread:i")), "scale:j", "shift:j")).graph()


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
        (layer_norm(), "plasticine"),
    ],
    ids=["attention", "masked", "causal", "perceptron", "gated", "normalised", "divided last", "norm"],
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


def packed_attention(tokens=48, heads=2, width=16, dtype="fp32", masked=False):
    """Queries, keys and values are parts of one tensor, and the result is stored by tokens too."""
    notation, row = Notation(dtype, h=heads, i=tokens, j=tokens, d=width), 3 * heads * width
    notation.shapes["x"] = (tokens, row)

    def part(number, strides):
        sizes = (heads, tokens, tokens, width) if number < 2 else (tokens, heads, width, tokens)
        return replace(strided("x", sizes, strides), offset=heads * width * number)

    notation.product("ts:hij", part(0, (width, row, 0, 1)), part(1, (width, 0, row, 1)), "d")
    notation.let("tm:hij", ("fadd", "ts:hij", "mask:ij") if masked else "ts:hij")
    return notation.product("y:ihd", softmax(notation, "tm:hij", "hij"), part(2, (0, width, 1, row)), "j").graph()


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


def in_homes(graph, target, units):
    strips, sites = HomeSites(target, units), {}
    for name in "xy":
        sites[name] = strips.among(set(central_memories(target)).difference(*sites.values()), units)
    return map_rowwise(graph, target, Options(tier=dict.fromkeys(sites, "sram"), sites=sites))


@pytest.mark.parametrize(("tokens", "units"), [(256, 32), (197, 16)])
def test_many_streams_share_a_home(tokens, units):
    graph = packed_attention(tokens, 6, 64, "bf16", masked=True)
    design = in_homes(graph, SN40L, units)
    assert certify(design).rechecked, certify(design).failures
    done, model = simulated(design, 0.02), estimate(design)
    assert model.modeled_cycles == pytest.approx(done.cycles, rel=0.05)
    assert done.cycles < graph.tensors_by_name["x"].size / 32 / 3, "no faster than three vectors a cycle"
    assert model.dram_bytes == done.dram_bytes < 1.2 * 2 * tokens**2, "the mask is fetched more than once"


def test_a_norm_reads_its_rows_once_and_its_small_buffers_share_units():
    graph = layer_norm(64, 512, "bf16")
    assert estimate(map_rowwise(graph, SN40L, Options())).dram_bytes == 2 * (2 * 64 + 2) * 512
    design = in_homes(graph, SN40L, 16)
    assert certify(design).rechecked, certify(design).failures
    assert estimate(design).modeled_cycles == pytest.approx(simulated(design, 0.02).cycles, rel=0.05)
    assert len({each.units for each in design.phases[0].buffers}) < len(design.phases[0].buffers)
    for path, record in list(walk(design)):
        if isinstance(record, Move) and record.reads[0].box.memory.endswith(LINES):
            design = put(design, (*path, "lanes"), 32)
    assert "over its 16 banks" in " ".join(certify(design).failures)


def test_sweeps_hand_slivers_on_and_a_sliver_in_another_slot_is_refuted():
    design = map_rowwise(attention(256, 64, 6, dtype="bf16"), SN40L, Options())
    assert certify(design).rechecked, certify(design).failures
    assert estimate(design).modeled_cycles == pytest.approx(simulated(design, 0.02).cycles, rel=0.05)
    (phase,) = design.phases
    slivers = {each.name for each in phase.buffers if each.shape[1] < phase.schedule.block_m}
    (path, box), *_ = ((path, x) for path, x in walk(design) if isinstance(x, Box) and x.memory in slivers)
    assert not certify(put(design, (*path, "slot"), box.slot.shifted(1))).rechecked


@pytest.fixture(scope="module")
def homed():
    return in_homes(packed_attention(24, 3, 8, masked=True), load_target("plasticine-sara"), 4)


def test_streams_that_fill_one_feed_must_take_turns(homed):
    for path, record in list(walk(homed)):
        if isinstance(record, Access) and record.units and record.box.memory.startswith("factor4."):
            homed = put(homed, (*path, "units"), ())
    assert "over its 16 banks" in " ".join(certify(homed).failures)


def test_a_stream_must_reach_all_of_its_stretch(homed):
    long = [(path, x) for path, x in walk(homed) if isinstance(x, Access) and len(x.units) > 1]
    path, access = next((path, x) for path, x in long if x.box.memory == "factor0")
    assert "which holds some of its words" in " ".join(
        certify(put(homed, (*path, "units"), access.units[-1:])).failures
    )


def test_a_planted_fault_in_a_stream_of_a_home_that_is_proved_changes_nothing(homed):
    inputs = seeded(homed.workload)
    right, refuted = outcome(homed, inputs), 0
    for fault in faults(homed, 60, kinds=("operand", "address", "bound", "depth")):
        if certify(fault.design).rechecked:
            found = outcome(fault.design, inputs)
            assert np.allclose(*(np.frombuffer(x[0]["y"], "f") for x in (found, right)), atol=1e-5), fault.description
        else:
            refuted += 1
    assert refuted > 40


def test_teams_that_store_to_one_home_must_take_turns():
    design = map_rowwise(attention(100, 32, 3), PLASTICINE, Options(tier={"y": "sram"}))
    for path, record in list(walk(design)):
        if isinstance(record, Access) and record.units:
            design = put(design, (*path, "units"), ())
    assert "over its 16 banks" in " ".join(certify(design).failures)
