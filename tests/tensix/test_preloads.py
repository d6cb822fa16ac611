"""A model's layers load weights for one another, make windows into tiles in pieces, and pack flat blocks in place."""

import numpy as np
import pytest
from msgspec.structs import replace
from support.faults import put
from support.tensix import rewritten
from support.tensix_groups import bottlenecks, error, graph_of, seeded

import meshloom
from meshloom.design.engines import preloaded
from meshloom.design.program import counted
from meshloom.design.tensix import NocBarrier, TilePreload
from meshloom.design.tensix_groups import DstSweep, Gather, Scatter, Vector
from meshloom.design.tensix_storage import slot_tiles
from meshloom.errors import CheckFailed, Refused
from meshloom.ir.workload import Options
from meshloom.pipeline.graphs import map_graph
from meshloom.sim.run import run
from meshloom.target.load import load_target
from meshloom.verify import certify
from meshloom.verify.findings import Refuted
from meshloom.verify.tensix import handovers
from meshloom.verify.tensix.preloads import check_preloaded

MESH = {"mesh.rows": 2, "mesh.cols": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = bottlenecks(tmp_path_factory.mktemp("model") / "m.onnx", side=9)
    return meshloom.compile(path, "wormhole", set=MESH)


@pytest.fixture(scope="module")
def arrays(model):
    return seeded(model.design.tensors)


@pytest.fixture(scope="module")
def right(model, arrays):
    return run(model.design, arrays)


def nested_ops(design):
    """Each operation, the counts of the loops round it, and its phase's slots."""
    for phase in design.running_phases:
        slots = {each.name: slot_tiles(each.shape) for each in phase.buffers}
        yield from ((*found, slots) for stage in phase.stages for found in counted(stage.program, {}))


def with_part(design, has, change):
    """`change` is made to each operation of the first part that `has` one of some kind."""
    number = next(n for n, part in enumerate(design.parts) if any(map(has, part.phases[0].ops)))
    return put(design, ("parts", number), rewritten(design.parts[number], lambda op: change(op) if has(op) else [op]))


def differs(design, arrays, right):
    try:
        (wrong,), (expected,) = run(design, arrays).outputs.values(), right.outputs.values()
    except CheckFailed:
        return True
    return not np.allclose(wrong, expected, 0.1, 0.1)


def test_the_model_takes_each_shortcut_and_matches(model):
    ops = list(nested_ops(model.design))
    assert {bool(loops) for op, loops, _ in ops if isinstance(op, Gather) and op.preloaded} == {True, False}
    assert any(isinstance(op, TilePreload) and op.top and op.fanout for op, _, _ in ops)
    assert any(isinstance(op, DstSweep) and op.pieces > 1 for op, _, _ in ops)
    assert any(isinstance(op, Scatter) and op.in_place and op.is_narrow(slots[op.buffer]) for op, _, slots in ops)
    done = model.simulate()
    assert certify(model.design).verdict == "proved" and done.matches_reference
    assert sum(row.modeled_cycles for row in model.rows) == pytest.approx(done.cycles, rel=0.08)


def test_preloads_save_time_and_their_bytes_count_once(model, arrays, right):
    alone = map_graph(model.network.graph, (), model.design.target, Options(), {})
    plain = run(alone, arrays)
    assert not any(isinstance(op, TilePreload) for op, _, _ in nested_ops(alone))
    assert right.cycles < 0.95 * plain.cycles
    assert right.dram_bytes == pytest.approx(sum(row.dram_bytes for row in model.rows), rel=0.01)
    found, left = (
        [row.details.get(key, 0) for row in model.rows] for key in ("preloaded_bytes", "bytes_for_later_layers")
    )
    assert any(left) and all(sent / 4 <= kept <= sent for kept, sent in zip(found[1:], left, strict=False))


def test_a_layer_runs_alone_but_is_emitted_only_with_its_model(model):
    layer = model.results[2]
    assert layer.simulate().matches_reference
    with pytest.raises(Refused, match="emit their whole model"):
        layer.code()


def is_preload(op):
    return isinstance(op, TilePreload) and op.fanout and op.slot[0] > 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda op: [], "is not preloaded"),
        (lambda op: [replace(op, first=op.first + 1)], "other pages"),
        (lambda op: [replace(op, pitch=0)], "other pages"),
        (lambda op: [replace(op, top=op.top + 1)], "other pages"),
        (lambda op: [replace(op, fanout=None)], "is not preloaded"),
        (lambda op: [replace(op, fanout=replace(op.fanout, num_dests=op.fanout.num_dests + 1))], "num_dests"),
        (lambda op: [replace(op, fanout=replace(op.fanout, start=op.fanout.end, end=op.fanout.start))], "corners"),
    ],
)
def test_a_wrong_preload_is_refuted_and_shows(model, arrays, right, change, message):
    faulty = with_part(model.design, is_preload, change)
    assert message in "".join(certify(faulty).failures) and differs(faulty, arrays, right)


def test_a_preload_that_may_not_have_landed_or_has_no_room_is_refuted(model, monkeypatch):
    design, places = model.design, handovers.preloaded_places(model.design)
    number = next(n for n, part in enumerate(design.parts) if any(map(is_preload, part.phases[0].ops)))
    hasty = rewritten(design.parts[number], lambda op: [] if op == NocBarrier("all") else [op])
    assert "without the barrier" in certify(hasty).failures[0]
    misread = with_part(design, is_preload, lambda op: [replace(op, slot=(op.slot[0], op.slot[1] + 1))])
    assert "misreads the slots" in certify(misread).failures[0]
    lowest = [{name: range(len(place)) for name, place in each.items()} for each in places]
    monkeypatch.setattr(handovers, "preloaded_places", lambda _: lowest)
    assert "overwrites what is in use" in certify(design).failures[0]


def test_only_weights_are_preloaded_and_only_between_two_calls(model):
    design = model.design.rewritten
    user = next(at for at, (_, part) in enumerate(design.calls) if preloaded(part.phases[0]))
    (call, part), rooms = design.calls[user], handovers.preloaded_places(design)
    weight = call.reads[next(iter(preloaded(part.phases[0]).values())).window.tensor]
    written = tuple(replace(each, role="inout") if each.name == weight else each for each in design.tensors)
    kept = [[range(0)] for _ in design.order]
    check_preloaded(design, rooms, kept)
    for faulty, tensors, message in (
        (replace(design, tensors=written), kept, "while it may be written"),
        (design, [[] for _ in design.order], "an arena that is not kept"),
        (replace(design, order=(design.order[user], *design.order[1:])), kept, "that no call has loaded"),
        (replace(design, order=(*design.order[:-1], design.order[user - 1])), kept, "loads weights for no call"),
    ):
        with pytest.raises(Refuted, match=message):
            check_preloaded(faulty, rooms, tensors)


def is_piece(op):
    return isinstance(op, DstSweep) and op.piece == 1


def is_narrow(op):
    return isinstance(op, Scatter) and op.in_place and op.grain == "runs" and len(op.origin[op.columns].terms) > 1


def spread_columns(op):
    origin = [each.times(2) if n == op.columns else each for n, each in enumerate(op.origin)]
    return [replace(op, origin=tuple(origin))]


@pytest.mark.parametrize(
    ("has", "change", "shows"),
    [
        (is_piece, lambda op: [], True),
        (is_piece, lambda op: [replace(op, piece=0)], True),
        (is_narrow, spread_columns, False),
    ],
)
def test_a_piece_or_a_narrow_block_out_of_place_is_refuted(model, arrays, right, has, change, shows):
    faulty = with_part(model.design, has, change)
    assert certify(faulty).verdict == "refuted" and (not shows or differs(faulty, arrays, right))


@pytest.mark.parametrize(
    "change",
    [
        lambda step: replace(step, operands=step.operands[:-1]),
        lambda step: replace(step, op="fmin"),
        lambda step: replace(step, op="fadd"),
    ],
)
def test_a_pool_takes_four_registers_at_once_and_needs_them_all(change):
    graph = graph_of("max_pool", channels=32)
    design, arrays = map_graph(graph, (), load_target("wormhole", MESH), Options(), {}), seeded(graph.tensors)
    assert certify(design).verdict == "proved" and error(graph, arrays, run(design, arrays).outputs) == 0

    def is_wide(step):
        return isinstance(step, Vector) and len(step.operands) == 4

    faulty = with_part(
        design,
        lambda op: isinstance(op, DstSweep) and any(map(is_wide, op.steps)),
        lambda op: [replace(op, steps=tuple(change(s) if is_wide(s) else s for s in op.steps))],
    )
    assert certify(faulty).verdict == "refuted"
