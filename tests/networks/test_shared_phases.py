"""Short layers take turns in one configuration, each on its share of the units."""

import numpy as np
import pytest
from msgspec.structs import replace
from support import models
from support.faults import get, put

import meshloom
from meshloom.design.access import Pin
from meshloom.design.storage import dumps, loads
from meshloom.errors import CheckFailed
from meshloom.sim.barriers import pauses
from meshloom.verify import certify

BLOCKS = 5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Equal blocks of a convolution and a pool, neither of which can stream into the other."""
    graph = models.Graph()
    x = graph.input("x", [1, 8, 6, 6])
    for _ in range(BLOCKS):
        x = graph.Relu(graph.Conv(x, graph.weight(8, 8, 3, 3, terms=72), pads=[1] * 4))
        x = graph.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)
    return graph.save(tmp_path_factory.mktemp("shared") / "blocks.onnx", x)


@pytest.fixture(scope="module")
def looping(model):
    return meshloom.compile(model, "plasticine-sara")


def test_equal_blocks_go_round_one_configuration(model, looping):
    design, run = looping.design, looping.simulate()
    assert any(shared.calls > len(shared.barriers) + 1 for shared in design.shared)
    assert (
        any("shared phases" in proof for proof in looping.certificate.proves)
        and certify(loads(dumps(design))).rechecked
    )
    ((output, expected),) = models.runtime_outputs(model, run.inputs).items()
    np.testing.assert_allclose(run.outputs[output], expected, atol=1e-5)
    assert run.cycles == pytest.approx(looping.total.cycles, rel=0.05) and pauses(design) == design.reconfigurations
    assert run.cycles < 0.6 * meshloom.compile(model, "plasticine-sara", no_fuse=True).simulate().cycles


def test_no_phase_is_shared_where_a_configuration_costs_less_than_a_barrier(model):
    assert not meshloom.compile(model, "plasticine-sara", set={"timing.reconfigure_cycles": 20}).design.shared


@pytest.mark.parametrize(
    ("side", "kind", "refutation", "stop"),
    [
        ("arrive", "ag", "just the address generators", "overrun"),
        ("arrive", "pmu", "does not wait for each home", "overrun"),
        ("release", "ag", "just the address generators", "deadlock"),
        ("release", "pmu", "does not hold back stage", "deadlock"),
    ],
)
def test_a_barrier_must_reach_every_stream(looping, side, kind, refutation, stop):
    shared = looping.design.shared[0]
    number, net, at = next(
        (number, net, at)
        for number, net in enumerate(getattr(barrier, side) for barrier in shared.barriers)
        for at, leaf in enumerate(net.leaves)
        if shared.units[leaf.unit].kind == kind
    )
    exits = net.route.exits[:at] + net.route.exits[at + 1 :]
    short = replace(net, leaves=net.leaves[:at] + net.leaves[at + 1 :], route=replace(net.route, exits=exits))
    faulty = put(looping.design, ("shared", 0, "barriers", number, side), short)
    assert refutation in certify(faulty, [looping.certificate] * len(faulty.parts)).failures[0]
    with pytest.raises(CheckFailed, match=stop):
        pauses(faulty)


def test_parts_hand_their_tensors_over_in_homes_whose_ports_they_share(looping):
    design = looping.design
    parts = [design.parts[number] for number in design.order[design.shared[0].first :][:2]]
    site = parts[0].options.sites["y0"][0]
    assert parts[1].options.sites["x0"][0] == site
    number, (phase,) = design.parts.index(parts[1]), parts[1].phases
    home = next(at for at, unit in enumerate(phase.units) if unit.site == site)
    net = next(net for net in phase.nets if net.network == "vector" and net.root.unit == home)
    last = Pin(home, design.target.pmu.vector_in - 1)
    wider = replace(
        net, leaves=(*net.leaves, last), route=replace(net.route, exits=(*net.route.exits, net.route.entry))
    )
    faulty = put(design, ("parts", number, "phases", 0, "nets", phase.nets.index(net)), wider)
    assert "vector inputs of unit" in certify(faulty, [looping.certificate] * len(faulty.parts)).failures[0]


BARRIER = "shared", 0, "barriers", 0
FAULTS = {
    "a route is cut": ((*BARRIER, "release", "route", "links"), lambda links: links[:-1], "not reach", "deadlock"),
    "a port is taken": ((*BARRIER, "release", "leaves", 0), lambda pin: Pin(pin.unit, 0), "share a scalar input", ""),
    "a barrier is missing": (("shared", 0, "barriers"), lambda barriers: barriers[:-1], "one barrier between", ""),
    "the barriers are swapped": (("shared", 0, "barriers"), lambda barriers: barriers[::-1], "generators", "overrun"),
    "it runs past the end": (("shared", 0, "calls"), lambda calls: calls + 99, "not one of the design's", ""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_refuted(looping, fault):
    path, change, refutation, stop = FAULTS[fault]
    faulty = put(looping.design, path, change(get(looping.design, path)))
    assert refutation in certify(faulty, [looping.certificate] * len(faulty.parts)).failures[0]
    if stop:
        with pytest.raises(CheckFailed, match=stop):
            pauses(faulty)


def test_parts_that_overlap_are_refuted_and_do_not_run(looping):
    design = looping.design
    first, second = design.order[design.shared[0].first :][:2]
    taken = next(unit.site for unit in design.parts[first].phases[0].units if unit.kind == "pcu")
    number = next(at for at, unit in enumerate(design.parts[second].phases[0].units) if unit.kind == "pcu")
    faulty = put(design, ("parts", second, "phases", 0, "units", number, "site"), taken)
    assert f"share site {taken}" in certify(faulty, [looping.certificate] * len(faulty.parts)).failures[0]
    with pytest.raises(CheckFailed, match="on the same unit"):
        pauses(faulty)
