"""A network's layers that run as loops: pairs of units, padded loads, shared streams and pooled buffers."""

import random
from functools import cache

import numpy as np
import pytest
from msgspec.structs import replace
from support import faults, models
from support.image_layers import arguments_of, global_pool, group_norm, mapped, window
from support.proofs import spoiled
from support.rewrites import agree, check, refuted_faults

import meshloom
from meshloom.cost.cells.phase import PhaseModel
from meshloom.design.access import Affine
from meshloom.design.cells import Compute, Immediate, Read, View, loops_in, walk
from meshloom.design.netlist import Net
from meshloom.errors import MeshloomError
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.sim.run import run
from meshloom.transform.lowering import lower
from meshloom.transform.splitting import by_blocks, by_channels, split
from meshloom.verify import certify

QUICK = {"timing.reconfigure_cycles": 20}


def holds(result, within=0.05):
    simulated = result.simulate()
    assert result.row.certificate and simulated.matches_reference
    assert result.row.modeled_cycles == pytest.approx(simulated.cycles, rel=within)
    return simulated.cycles


def test_a_copy_has_no_units_to_pair(tmp_path):
    graph = models.Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Transpose(graph.input("x", [64, 4, 32]), perm=[1, 0, 2]))
    result = meshloom.compile(path, "sn40l", dtype="bf16")
    assert result.certificate.rechecked and result.simulate().matches_reference


def test_each_line_of_an_image_leaves_its_home_once():
    result = mapped(window(14, 384), (14, 14))
    (phase,) = result.design.phases
    model = PhaseModel(phase, result.design.target, result.design.tensors_by_name, None)
    assert sum(each.words for each in model.streams if each.array == "x0") == 14 * 14 * 384
    assert phase.schedule.par >= 14 and phase.schedule.lanes == 32
    assert holds(result) < 500


@pytest.mark.parametrize(
    ("layer", "units"),
    [
        (window(7, 96), (2, 3)),
        (window(9, 48, stride=2), (5, 1)),
        (window(10, 40, taps=5), (7, 7)),
        (window(12, 64, stride=2, pools=True), (16, 4)),
        (window(7, 160), None),
        (global_pool(49, 256), (7, 2)),
    ],
)
def test_a_layer_between_homes_of_any_width(layer, units):
    holds(mapped(layer, units))


@pytest.mark.parametrize(("groups", "each", "units"), [(4, 8, (8, 8)), (32, 1, (5, 6)), (2, 20, None)])
def test_a_norm_sums_on_many_instances_and_is_applied_by_pairs(groups, each, units):
    result = mapped(group_norm(512, groups, each), units, **QUICK)
    first, *_, last = (phase.schedule for phase in result.design.phases)
    assert first.par >= 4 and last.lanes == 32
    holds(result)


@pytest.mark.parametrize(
    ("graph", "turn"),
    [
        (window(4, 3, taps=5, precision=Precision.Fp32), by_channels),
        (global_pool(12, 5, Precision.Fp32), by_blocks),
        (group_norm(32, 3, 4, Precision.Fp32), lambda group: split(group, 96, abreast=4)),
        (group_norm(64, 3, 1, Precision.Fp32), lambda group: split(group, 48, abreast=4)),
    ],
)
def test_other_iterators_keep_the_values_and_no_planted_fault_is_proved(graph, turn):
    (node,), normal = graph.nodes, np.random.default_rng(0).normal
    step = Rewrite("splitting", replace(graph, nodes=(replace(node, callee=turn(node.callee)),)))
    inputs = {each.name: normal(size=each.size).astype(np.float32) for each in graph.tensors if each.role == "input"}
    check(graph, step)
    check(step.result, loops := lower(step.result, lambda _: "loops"))
    assert agree(graph, loops.result, inputs)
    assert refuted_faults(graph, inputs, graph, step, random.Random(0), 80) > 40
    assert refuted_faults(graph, inputs, step.result, loops, random.Random(0), 40) > 20


@cache
def small():
    design = mapped(window(4, 64), (4, 4)).design
    return design, arguments_of(design.program)


def test_the_certificate_lists_what_a_window_assumes_of_the_chip():
    windowed, plain = (" ".join(certify(each).assumes) for each in (small()[0], mapped(global_pool(9, 32)).design))
    for assumption in ("an input's queue has brought", "a constant for an index outside its array"):
        assert assumption in windowed and assumption not in plain


def is_upper(net):
    return net.name.endswith(".upper")


def without_a_leaf(net):
    return {"leaves": net.leaves[:-1], "route": replace(net.route, exits=net.route.exits[:-1])}


@pytest.mark.parametrize(
    ("kind", "change", "where", "message"),
    [
        (Compute, lambda op: {"pairs": op.pairs[1:]}, lambda op: op.pairs, "its pair|no partner"),
        (Compute, lambda _: {"pairs": ()}, lambda op: op.pairs, "has 32 lanes"),
        (Net, without_a_leaf, lambda net: ".copy" in net.name and len(net.leaves) == 2, "its pair"),
        (Net, lambda net: {"root": replace(net.root, port=net.root.port + 1)}, is_upper, "its pair"),
        (Read, lambda _: {"fill": Immediate(1.0)}, lambda load: load.fill, ""),
        (Read, lambda _: {"fill": None}, lambda load: load.fill, ""),
    ],
)
def test_a_broken_pair_or_padding_is_neither_proved_nor_simulated_right(kind, change, where, message):
    design, inputs = small()
    broken = spoiled(design, kind, change, where, everywhere=kind is Read)
    certificate = certify(broken)
    assert not certificate.rechecked and any(each in str(certificate) for each in message.split("|"))
    assert not gives_the_same(broken, design, inputs)


def test_a_partner_that_has_other_work_is_refuted():
    design, _ = small()
    for pairs in (lambda op: (*op.pairs, op.pairs[0][::-1]), lambda op: (*op.pairs, (op.pairs[0][1], op.pairs[1][1]))):
        broken = spoiled(design, Compute, lambda op, pairs=pairs: {"pairs": pairs(op)}, lambda op: op.pairs)
        assert "is a partner, and has other work" in str(certify(broken))


def test_buffers_that_are_pooled_in_a_unit_must_be_one_stages():
    design, _ = small()
    (phase,) = design.phases
    pooled = next(x for x in phase.buffers if sum(x.units == other.units for other in phase.buffers) > 1)
    crowded = faults.put(design, ("phases", 0, "buffers"), (*phase.buffers, replace(pooled, name="another")))
    assert "shares its banks between cells and another buffer" in str(certify(crowded))


def gives_the_same(changed, design, inputs):
    try:
        return np.array_equal(run(changed, inputs).outputs["y0"], run(design, inputs).outputs["y0"])
    except MeshloomError:
        return False


def test_no_planted_fault_that_changes_a_result_is_proved():
    design, inputs = small()
    proved = [fault for fault in faults.faults(design, 105) if certify(fault.design).rechecked]
    assert len(proved) < 35
    assert [fault.description for fault in proved if not gives_the_same(fault.design, design, inputs)] == []


def test_partial_results_that_two_instances_write_back_are_not_proved():
    design = mapped(group_norm(512, 4, 8), **QUICK).design
    (view, *_) = (each for _, each in faults.walk(design.phases[0]) if isinstance(each, View) and ".out" in each.buffer)
    assert not view.slot.terms and view.origin[0] == Affine()
    taller = spoiled(
        design,
        type(design.phases[0].buffers[0]),
        lambda buffer: {"shape": (buffer.shape[0] + 1, *buffer.shape[1:])},
        lambda buffer: buffer.name == view.buffer,
    )
    for path, move in faults.walk(taller.phases[:1], ("phases",)):
        if any(read.box.memory == view.buffer for read in getattr(move, "reads", ())):
            for side in ("reads", "writes"):
                lines, *rest = move.reads[0].box.extent
                taller = faults.put(taller, (*path, side, 0, "box", "extent"), (lines + 1, *rest))
    assert "two tiles may write back the same element" in str(certify(taller))


def test_the_passes_of_a_norm_share_a_configuration():
    result = mapped(group_norm(1024, 16, 16), (16, 16))
    design, (shared,) = result.design, result.design.shared
    assert (len(design.phases), shared.first, shared.calls) == (3, 0, 3)
    assert holds(result) < 3 * design.target.reconfigure_cycles and max(design.by_phases.reconfigurations) < 150
    inputs, (first, second) = arguments_of(design.program), shared.barriers
    early = replace(first, arrive=replace(first.arrive, **without_a_leaf(first.arrive)))
    for barriers in ((early, second), (second, first)):
        broken = replace(design, shared=(replace(shared, barriers=barriers),))
        assert "barrier" in str(certify(broken).failures) and not gives_the_same(broken, design, inputs)
    site = next(unit.site for unit in design.phases[0].units if unit.kind == "pcu")
    own = next(at for at, unit in enumerate(design.phases[1].units) if unit.kind == "pcu")
    assert not certify(faults.put(design, ("phases", 1, "units", own, "site"), site)).rechecked


def test_only_a_window_that_slides_shares_its_reads():
    design, inputs = small()
    op = next(each for each in design.phases[0].ops if isinstance(each, Compute))
    loads = {each.id: each for each in walk(op.body) if isinstance(each, Read)}
    windows = [send for send in op.sends if op.views[getattr(loads.get(send.values[0]), "view", -1)].array == "x0"]
    assert [len(send.values) for send in windows if send.values[0] in loads] == [3, 3, 3]
    assert loops_in(op.body)[-1].ii == 1

    def further(load):
        line, place, channel = load.index
        return {"index": (line, place.shifted(2), channel)}

    gapped = spoiled(design, Read, further, lambda load: load.fill and load.index[1].const == -1, everywhere=True)
    assert "takes 3 cycles a trip, at an II of 1" in str(certify(gapped))
    assert run(gapped, inputs).cycles > run(design, inputs).cycles
