"""Weights are loaded during earlier layers, into the buffers of the product that needs them."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace
from support import models
from support.faults import get, put

import meshloom
from meshloom.design.preloading import destination
from meshloom.design.storage import dumps, loads
from meshloom.errors import CheckFailed
from meshloom.pipeline.graphs import preloading
from meshloom.sim.run import run
from meshloom.verify import certify
from meshloom.verify.findings import Findings, Refuted
from meshloom.verify.preloads import check

CHIP = {"timing.reconfigure_cycles": 20}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Convolutions that leave the DRAM idle, and a classifier that would wait for it."""
    graph = models.Graph()
    x, channels = graph.input("x", [1, 8, 20, 20]), 8
    for filters in (48, 64, 128):
        x = graph.Relu(graph.Conv(x, graph.weight(filters, channels, 3, 3, terms=9 * channels), pads=[1] * 4))
        channels = filters
    x = graph.MatMul(graph.Flatten(graph.GlobalAveragePool(x)), graph.weight(128, 1024, terms=128))
    return graph.save(tmp_path_factory.mktemp("preloads") / "classifier.onnx", x)


@pytest.fixture(scope="module")
def early(model):
    return meshloom.compile(model, "plasticine", set=CHIP)


def test_a_classifier_finds_its_weights_on_the_chip(model, early, monkeypatch):
    done = early.simulate()
    ((output, expected),) = models.runtime_outputs(model, done.inputs).items()
    np.testing.assert_allclose(done.outputs[output], expected, atol=1e-4)
    assert (
        any("preloads" in each for each in early.certificate.proves) and certify(loads(dumps(early.design))).rechecked
    )
    assert [row.simulation.dram_bytes for row in done.rows] == [row.dram_bytes for row in early.rows]
    for row in done.rows[1:]:
        assert row.lower_bound_cycles <= row.simulation.cycles == pytest.approx(row.modeled_cycles, rel=0.1)
    monkeypatch.setattr(preloading, "WORTH_SHARE", 1)
    late = meshloom.compile(model, "plasticine", set=CHIP)
    assert early.total.dram_bytes == pytest.approx(late.total.dram_bytes, rel=0.01)
    assert done.cycles < late.total.cycles - 0.8 * late.rows[-1].modeled_cycles


def test_the_layer_alone_runs_as_if_they_had_been_loaded(early):
    alone = early.results[-1]
    assert any("loaded by earlier calls" in each for each in alone.row.certificate.assumes)
    assert (done := alone.simulate()).matches_reference and done.cycles < 1.1 * alone.row.modeled_cycles


def test_where_one_stream_cannot_fill_the_dram_a_courier_has_many_at_once(tmp_path):
    graph = models.Graph()
    x = graph.input("x", [1, 16, 16, 16])
    for channels, filters in pairwise((16, 32, 48, 64)):
        x = graph.Relu(graph.Conv(x, graph.weight(filters, channels, 3, 3, terms=9 * channels), pads=[1] * 4))
    x = graph.MatMul(graph.Flatten(graph.GlobalAveragePool(x)), graph.weight(64, 4096, terms=64))
    model = graph.save(tmp_path / "wide.onnx", x)
    result = meshloom.compile(model, "plasticine-sara", set=CHIP)
    starts = Counter((each.courier, each.delay) for each in result.design.preloads)
    done = result.simulate()
    assert max(starts.values()) > 4 and result.certificate.rechecked and done.matches_reference
    assert done.cycles == pytest.approx(result.total.cycles, rel=0.05)
    assert result.rows[-1].modeled_cycles < 4 * 64 * 4096 / result.design.target.read_rate


def outputs(design):
    rng = np.random.default_rng(0)
    return run(design, {each.name: rng.uniform(-1, 1, each.shape) for each in design.tensors if each.comes_in}).outputs


FIRST = "preloads", 0
FAULTS = {
    "a stream is left out": (("preloads",), lambda preloads: preloads[1:], "is loaded once", "wrong"),
    "a row is left out": ((*FIRST, "stop"), lambda stop: stop - 1, "is loaded once", "wrong"),
    "it comes too late": (FIRST, lambda each: replace(each, courier=each.user), "does not come before", ""),
    "its route is cut": ((*FIRST, "route", "exits"), lambda _: (0,), "does not reach", "deadlock"),
    "its input is past the last": ((*FIRST, "port"), lambda _: 3, "past the 3 vector inputs", ""),
    "it is wider than a link": ((*FIRST, "lanes"), lambda _: 17, "at that time or rate", ""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_refuted(early, fault):
    path, change, complaint, symptom = FAULTS[fault]
    design = put(early.design, path, change(get(early.design, path)))
    assert complaint in " ".join(certify(design).failures)
    if symptom == "wrong":
        assert all(np.isnan(each).any() for each in outputs(design).values())
    elif symptom:
        with pytest.raises(CheckFailed, match=symptom):
            outputs(design)


def test_a_courier_may_not_take_the_room_that_the_rows_need(early):
    design, proofs = early.design, [certify(part) for part in early.design.parts]
    assert all(np.isfinite(each).all() for each in outputs(design).values())
    for preload in design.preloads:
        (phase,), site = design.parts[part := design.order[preload.courier]].phases, destination(design, preload).site
        for at, buffer in enumerate(phase.buffers):
            if phase.units[buffer.units[0]].site == site and buffer.name.startswith("A"):
                depth = design.target.pmu.bytes // (4 * buffer.words)
                greedy = put(design, ("parts", part, "phases", 0, "buffers", at, "depth"), depth)
                assert f"site {site} holds" in " ".join(certify(greedy, proofs).failures)
                return
    pytest.fail("no preload shares a unit with a feed buffer")


def test_room_is_not_proved_beside_a_home_that_moves_or_a_call_with_calls(early):
    design = early.design.rewritten
    last = "parts", design.order[-1]
    (phase,) = get(design, last).phases
    (unit,) = next(buffer.units for buffer in phase.buffers if buffer.name == "A")
    for path, value, complaint in (
        ((*last, "phases", 0, "units", unit, "site"), destination(design, design.preloads[0]).site, "two homes"),
        ((*last, "parts"), design.parts[:1], "calls of its own"),
    ):
        with pytest.raises(Refuted, match=complaint):
            check(put(design, path, value), Findings())


def test_a_classifier_with_ragged_rows_is_stored_by_columns(tmp_path):
    graph = models.Graph()
    path = graph.save(tmp_path / "m.onnx", graph.MatMul(graph.input("x", [1, 64]), graph.weight(64, 100, terms=64)))
    result = meshloom.compile(path, "plasticine")
    assert [digit.stride for (digit,) in result.design.workload.nodes[0].reads[1].layout.axes] == [64, 1]
    done = result.simulate()
    ((output, expected),) = models.runtime_outputs(path, done.inputs).items()
    np.testing.assert_allclose(done.outputs[output], expected, atol=1e-5)
