"""The faults that people meet in their kernels: ours do not have them, and `verify` catches each when planted."""

import re

import numpy as np
import pytest
from msgspec.structs import replace
from support.faults import faults, put
from support.tensix import CHIPS, error, inputs, mapped, program_faults, random_case, rewritten

from meshloom.design.access import Affine
from meshloom.design.program import Loop, Signal, Wait
from meshloom.design.tensix import (
    Math,
    Movement,
    Multiply,
    NocBarrier,
    Pack,
    Packer,
    SpreadRow,
    TileLoad,
    TileWrite,
    Unpacker,
    ZeroPadding,
)
from meshloom.design.tensix_error import tolerance
from meshloom.emit.metalium import kernels
from meshloom.errors import CheckFailed, Refused
from meshloom.ir.precision import Precision
from meshloom.sim.run import run
from meshloom.verify import certify


@pytest.fixture(scope="module")
def design():
    """A 2-D multicast on 2x3 cores, with ragged edges and several chunks."""
    found = mapped((150, 250, 200), mesh=(2, 3), par=6, tile=(96,), tile_k=64, subblock=(1, 3), bias=True)
    assert found.phases[0].schedule.split == (2, 3) and certify(found).rechecked
    return found


def changed(design, kind, **fields):
    return rewritten(design, lambda op: [replace(op, **fields) if isinstance(op, kind) else op])


def without(design, unwanted):
    return rewritten(design, lambda op: [] if unwanted(op) else [op])


def with_fanouts(design, change):
    def changing(op):
        return [replace(op, fanout=change(op.fanout, op.noc)) if isinstance(op, Movement) and op.fanout else op]

    return rewritten(design, changing)


def refuted(design, reason):
    certificate = certify(design)
    assert certificate.verdict == "refuted"
    assert re.search(reason, certificate.failures[0]), certificate.failures


def goes_wrong(design):
    arrays = inputs(design)
    try:
        return not error(design, arrays, run(design, arrays).outputs["C"]) <= tolerance(design)
    except CheckFailed:
        return True


def test_no_read_barrier(design):
    faulty = without(design, lambda op: op == NocBarrier("read"))
    refuted(faulty, "before the read barrier")
    assert goes_wrong(faulty)


def test_no_handshake(design):
    channels = design.phases[0].channels
    faulty = without(design, lambda op: isinstance(op, Wait | Signal) and not channels[op.channel].buffers)
    refuted(faulty, "without the handshake")
    assert goes_wrong(faulty)


def test_no_wait_for_the_receivers(design):
    channels = design.phases[0].channels
    faulty = without(design, lambda op: getattr(op, "side", "") == "credit" and not channels[op.channel].buffers)
    refuted(faulty, "without the handshake")


@pytest.mark.parametrize("excess", [-1, 1])
def test_a_wrong_num_dests(design, excess):
    faulty = with_fanouts(design, lambda fanout, _: replace(fanout, num_dests=fanout.num_dests + excess))
    refuted(faulty, "has num_dests")
    assert goes_wrong(faulty)


def test_corners_that_are_not_swapped_on_noc_1():
    design = mapped((288, 288, 256), mesh=(3, 3), par=9, tile=(96,))
    faulty = with_fanouts(design, lambda at, noc: replace(at, start=at.end, end=at.start) if noc else at)
    refuted(faulty, "not in the order that NOC 1 needs")
    assert goes_wrong(faulty)


def test_a_subblock_of_16_tiles():
    settings = {"mesh": (1, 1), "tile": (128,), "acc": "native"}
    with pytest.raises(Refused, match="DST tiles: needs 16, has 8"):
        mapped((128, 128, 64), subblock=(4, 4), **settings)
    faulty = changed(mapped((128, 128, 64), subblock=(2, 4), **settings), Multiply | Pack, shape=(4, 4))
    refuted(faulty, "needs 4x4 tiles of DST, which holds 8")
    assert goes_wrong(faulty)


def test_host_and_kernel_agree_on_the_order_of_arguments(design):
    """tt-metal 42802. The grid is not square, so an exchanged x and y would show."""
    for kernel in kernels(design):
        declared = re.findall(r"uint32_t (\w+) = get_arg_val<uint32_t>\((\d+)\)", kernel.source)
        assert declared == [(name, str(index)) for index, name in enumerate(kernel.runtime_args)]
        assert set(re.findall(r'compile_time_arg_val\("(\w+)"\)', kernel.source)) == set(kernel.compile_args)
        for launch in kernel.launches:
            for (x, y), values in launch.runtime_args:
                given = dict(zip(kernel.runtime_args, values, strict=True))
                assert (given.get("first_row", 3 * y), given.get("first_col", 3 * x)) == (3 * y, 3 * x)
                if "sender_x" in given:
                    assert (given["sender_x"], given["sender_y"]) in [("x:0", f"y:{y}"), (f"x:{x}", "y:0")]


def test_pushes_and_pops_that_do_not_balance(design):
    """tt-metal 19987 and 38930."""
    channels = design.phases[0].channels

    def is_pop(op):
        return isinstance(op, Signal) and op.side == "credit" and channels[op.channel].buffers == ("b",)

    refuted(without(design, is_pop), "deadlock")
    refuted(rewritten(design, lambda op: [op, op] if is_pop(op) else [op]), "credits")
    assert goes_wrong(without(design, is_pop))


def test_buffers_that_outgrow_l1(design):
    """tt-metal 36426."""
    with pytest.raises(Refused, match="L1 bytes"):
        mapped((4096, 4096, 4096), tile=(1024,), tile_k=256)
    refuted(put(design, ("target", "core", "l1_bytes"), 50_000), "bytes of L1")


def test_edge_blocks_that_write_past_the_output(design):
    """tt-metal 51550."""
    faulty = changed(design, TileWrite, limit=(1, 6, 9))
    refuted(faulty, "clips C at")
    assert goes_wrong(faulty)


def test_padding_that_is_not_zeroed(design):
    """tt-metal 39270."""
    faulty = without(design, lambda op: isinstance(op, ZeroPadding))
    refuted(faulty, "does not zero the K padding")
    assert goes_wrong(faulty) and not goes_wrong(design)


def test_a_multicast_that_is_not_flushed(design):
    """tt-metal 27979 and 20192."""
    faulty = without(design, lambda op: op == NocBarrier("flush"))
    refuted(faulty, "before the multicast is flushed")
    assert goes_wrong(faulty)


def test_partial_sums_reloaded_as_tf32():
    """tt-metal 50250. Floats never reload, so the fault is planted in the program that int8 does it with."""
    settings = {"chip": "blackhole", "mesh": (1, 1), "tile": (64,), "tile_k": 32, "subblock": (1, 1)}
    spilling, floats = (mapped((64, 64, 256), **settings, dtype=dtype) for dtype in ("int8", "bf16"))
    phase = spilling.phases[0]
    formats = {"sums": Precision.Fp32}
    buffers = tuple(replace(each, precision=formats.get(each.name, Precision.Bf16)) for each in phase.buffers)
    schedule = replace(phase.schedule, accumulator=Precision.Fp32)
    exact = replace(floats, phases=(replace(phase.rescheduled(schedule), buffers=buffers),))
    exact = changed(exact, Math, accumulator=Precision.Fp32)
    assert certify(exact).rechecked
    refuted(changed(exact, TileLoad, direct=False), "reloads an fp32 partial sum as TF32")


@pytest.mark.parametrize("chip", CHIPS)
def test_a_finished_fp32_sum_cut_to_tf32(chip):
    design = mapped((64, 64, 128), chip, (1, 1), tile=(64,), tile_k=64, subblock=(1, 2), out_dtype="fp32", relu=True)
    refuted(changed(design, TileLoad, direct=False), "cuts an fp32 result")


def test_a_split_bias_that_is_not_added_whole():
    design = mapped((64, 64, 64), mesh=(1, 1), out_dtype="fp32", bias=True)
    refuted(changed(design, SpreadRow, split=False), "not fed the bias")
    refuted(changed(design, TileLoad, row=Affine()), "not its result")
    copying = Unpacker("copy", "bias_row")
    refuted(rewritten(design, lambda op: [copying if op == Unpacker("add", "bias_row") else op]), "must add the halves")


def test_an_operation_that_never_runs_but_would_set_the_kernel_up(design):
    """The printer takes the shape for `matmul_block_init` from the first product that it meets."""

    def shadowed(op):
        return [Loop("k", 0, (replace(op, shape=(1, 1)),)), op] if isinstance(op, Multiply) else [op]

    refuted(rewritten(design, shadowed), "never runs")


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("carry", lambda _: "dst"),
        ("split", lambda _: (1, 6)),
        ("a_noc", lambda noc: 1 - noc),
        ("c_noc", lambda noc: 1 - noc),
        ("swap_from", lambda _: 3),
        ("bias_terms", lambda _: 3),
        ("out_strips", lambda _: 1),
    ],
)
def test_a_schedule_that_would_mislead_the_model(design, field, change):
    value = change(getattr(design.phases[0].schedule, field))
    refuted(put(design, ("phases", 0, "regions", 0, "schedule", field), value), "the schedule says")


def test_partial_sums_kept_as_bf16(design):
    index = [buffer.name for buffer in design.phases[0].buffers].index("sums")
    refuted(put(design, ("phases", 0, "buffers", index, "precision"), Precision.Bf16), "accumulator policy")


def test_hifi4_with_an_fp32_accumulator_on_wormhole(design):
    """tt-metal 38306."""
    assert design.phases[0].schedule.fidelity == "hifi3"
    assert mapped((64, 64, 64), "blackhole").phases[0].schedule.fidelity == "hifi4"
    refuted(changed(design, Math, fidelity="hifi4"), "rare wrong floats")
    assert any("rare wrong floats" in line for line in certify(mapped((64, 64, 64), fidelity="hifi4")).assumes)


@pytest.mark.parametrize(
    ("unwanted", "reason"),
    [
        (lambda op: op == NocBarrier("all"), "ends without the barrier"),
        (lambda op: op == Unpacker("multiply"), "unpacker set to load"),
        (lambda op: isinstance(op, Packer) and op.accumulate, "not its result|TF32"),
        (lambda op: isinstance(op, SpreadRow), "spread the bias"),
    ],
)
def test_a_step_left_out(design, unwanted, reason):
    refuted(without(design, unwanted), reason)


def test_a_route_that_is_not_the_fixed_one(design):
    number, net = next((n, net) for n, net in enumerate(design.phases[0].nets) if "multicast" in net.name)
    other = {"noc0": "noc1", "noc1": "noc0"}[net.network]
    moved = replace(net, network=other, root=replace(net.root, port=30))
    moved = replace(moved, leaves=tuple(replace(leaf, port=30) for leaf in net.leaves))
    refuted(put(design, ("phases", 0, "nets", number), moved), "leaves the fixed route")


def test_the_proof_does_not_grow_with_the_trip_counts():
    settings = {"tile": (128,), "tile_k": 64, "subblock": (2, 2), "par": 64}
    small, large = (certify(mapped((side, side, side), **settings)) for side in (4096, 32768))
    assert small.rechecked and large.rechecked
    assert large.steps < 1.5 * small.steps


@pytest.mark.parametrize("seed", range(8))
def test_every_random_fault_is_caught_or_harmless(seed):
    shape, settings = random_case(seed, longest=160)
    design = mapped(shape, **settings | {"mesh": (2, 2)})
    arrays = inputs(design)
    right = run(design, arrays).outputs["C"]
    planted = [*program_faults(design, 45, seed), *((f.design, f.description) for f in faults(design, 25, seed))]
    accepted = [(faulty, description) for faulty, description in planted if certify(faulty).rechecked]
    assert len(accepted) < len(planted) / 4
    for faulty, description in accepted:
        assert np.array_equal(run(faulty, arrays).outputs["C"], right), description
