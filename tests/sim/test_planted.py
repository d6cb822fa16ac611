"""The simulator runs the design it is given: a fault in a finished design changes its answer or its timing."""

import numpy as np
import pytest
from msgspec.structs import replace

import meshloom
from meshloom import CheckFailed, Gemm
from meshloom.design.program import Signal
from meshloom.pipeline import Result
from meshloom.sim.engine import Bandwidth, Clock
from meshloom.sim.run import run


@pytest.fixture(scope="module")
def good():
    return meshloom.compile(Gemm(2, 32, 1024), par=2, tile=(1, 32), tile_k=32).simulate()


def rerun(good, **changes):
    design = replace(good.design, phases=(replace(good.design.phases[0], **changes),))
    return Result(design, good.row).simulate()


def exchanged(good, first, second, *fields):
    """The nets, with two of them holding each other's `fields`."""
    nets = {net.name: net for net in good.design.phases[0].nets}
    one, other = nets[first], nets[second]
    nets[first] = replace(one, **{field: getattr(other, field) for field in fields})
    nets[second] = replace(other, **{field: getattr(one, field) for field in fields})
    return tuple(nets.values())


def test_the_unchanged_design_repeats(good):
    again = rerun(good)
    assert again.matches_reference
    assert again.cycles == good.cycles


def test_two_streams_routed_to_each_others_ports_give_a_wrong_answer(good):
    wrong = rerun(good, nets=exchanged(good, "B0.0", "B1.0", "leaves"))
    assert not wrong.matches_reference
    np.testing.assert_array_equal(wrong.outputs["C"], np.roll(good.outputs["C"], 16, axis=1))


def test_two_swapped_routes_leave_an_input_starved(good):
    with pytest.raises(CheckFailed, match=r"deadlock.*no route reaches it"):
        rerun(good, nets=exchanged(good, "load A0.0", "load B0.0", "route"))


def test_a_shallower_buffer_with_its_credits_is_slower(good):
    phase = good.design.phases[0]
    buffers = tuple(replace(each, depth=1) if each.name[0] == "A" else each for each in phase.buffers)
    channels = tuple(replace(each, credits=1) if each.buffers[0][0] == "A" else each for each in phase.channels)
    slower = rerun(good, buffers=buffers, channels=channels)
    assert slower.matches_reference
    assert slower.cycles > 1.2 * good.cycles


def test_a_shallower_buffer_without_fewer_credits_is_overrun(good):
    buffers = tuple(replace(each, depth=1) if each.name[0] == "A" else each for each in good.design.phases[0].buffers)
    with pytest.raises(CheckFailed, match="overrun"):
        rerun(good, buffers=buffers)


def test_a_deadlock_is_reported_as_the_cycle_of_waits(good):
    channels = good.design.phases[0].channels
    with pytest.raises(CheckFailed) as failure:
        rerun(good, channels=(replace(channels[0], credits=0), *channels[1:]))
    assert failure.value.details["waits"] == [
        "multiply waits for a token of load A0.0",
        "load A0.0 waits for a credit of load A0.0",
    ]


def test_lost_signals_deadlock(good):
    stages = list(good.design.phases[0].stages)

    def silenced(program):
        return tuple(
            replace(op, body=silenced(op.body)) if hasattr(op, "body") else op
            for op in program
            if not isinstance(op, Signal)
        )

    stages[0] = replace(stages[0], program=silenced(stages[0].program))
    with pytest.raises(CheckFailed, match="deadlock"):
        rerun(good, stages=tuple(stages))


def test_the_simulator_takes_nothing_from_the_schedule(good):
    phase = good.design.phases[0]
    assert (
        rerun(good, regions=phase.rescheduled(replace(phase.schedule, chunk=1, rows=99)).regions).cycles == good.cycles
    )


def test_streams_share_bandwidth_and_leave_what_they_cannot_use():
    clock, ends = Clock(), {}
    shared = Bandwidth(clock, 10)
    for name, amount, limit in (("slow", 20, 2), ("short", 20, 100), ("long", 100, 100)):
        shared.start(amount, limit, lambda name=name: ends.update({name: clock.now}))
    clock.run()
    assert ends == pytest.approx({"short": 5, "slow": 10, "long": 14})


def test_a_design_that_stores_into_an_operand_leaves_the_callers_array_alone():
    design = meshloom.compile(Gemm(4, 4, 4)).design
    (phase,) = design.phases
    windows = phase.windows | {"C": replace(phase.windows["C"], tensor="A")}
    a, b = np.ones((2, 4, 4), np.float32)
    run(replace(design, phases=(replace(phase, windows=windows),)), {"A": a, "B": b})
    assert (a == 1).all()
