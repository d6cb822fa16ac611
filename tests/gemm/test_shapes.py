"""Products of any shape, mapped, proved and simulated."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshloom
from meshloom import Gemm
from meshloom.ir.gemm import StoredOperand
from meshloom.ir.layout import Border, Digit, Layout

sides = st.sampled_from([1, 2, 3, 7, 16, 31, 64, 97, 127, 251]) | st.integers(1, 200)
depths = sides | st.sampled_from([1009, 4099, 20011])


def run(gemm, target="plasticine", **options):
    """Simulates on operands of the test's own, and holds the design to what every design must meet."""
    random = np.random.default_rng(1)
    batch = (gemm.batch,) * (gemm.batch > 1)
    a, b = (random.integers(-4, 5, (*batch, *shape)) for shape in ((gemm.m, gemm.k), (gemm.k, gemm.n)))
    stored = {"A": a.swapaxes(-1, -2) if gemm.transpose_a else a, "B": b.swapaxes(-1, -2) if gemm.transpose_b else b}
    simulation = meshloom.compile(gemm, target, **options).simulate(**stored)
    row = simulation.row
    np.testing.assert_array_equal(simulation.outputs["C"], a @ b)
    assert simulation.matches_reference
    assert row.certificate.rechecked
    assert min(simulation.cycles, row.modeled_cycles) >= row.lower_bound_cycles
    assert row.dram_bytes == row.simulation.dram_bytes
    return row


@settings(max_examples=40)
@given(sides, sides, depths)
def test_any_shape_matches_numpy_and_the_model(m, n, k):
    row = run(Gemm(m, n, k))
    assert abs(row.modeled_cycles - row.simulation.cycles) <= max(50, 0.05 * row.simulation.cycles)


@settings(max_examples=15)
@given(
    sides, sides, sides, st.integers(1, 3), st.booleans(), st.booleans(), st.sampled_from(["fp32", "int32", "int64"])
)
def test_batches_transposes_and_formats(m, n, k, batch, transpose_a, transpose_b, dtype):
    run(Gemm(m, n, k, batch, dtype, transpose_a=transpose_a, transpose_b=transpose_b))


@settings(max_examples=20)
@given(
    st.tuples(st.integers(1, 60), st.integers(1, 60), st.integers(1, 300)),
    st.sampled_from([None, 4, 10, (16, 8), 1000]),
    st.sampled_from([None, 7, 32, 1000]),
    st.sampled_from([None, 1, 2, 6]),
    st.sampled_from([None, 1, 5, 16]),
    st.sampled_from([None, "reduction", "output-stationary"]),
)
def test_given_options_are_obeyed(shape, tile, tile_k, par, lanes, dataflow):
    m, n, k = shape
    row = run(Gemm(*shape), tile=tile, tile_k=tile_k, par=par, lanes=lanes, dataflow=dataflow)
    if tile:
        rows, columns = np.broadcast_to(tile, 2)
        assert (row.gemm.tile_m, row.gemm.tile_n) == (min(rows, m), min(columns, n))
    assert row.gemm.k_tile == min(tile_k or row.gemm.k_tile, k)
    assert (row.par, row.gemm.lanes, row.gemm.dataflow) == (par or row.par, lanes or 16, dataflow or row.gemm.dataflow)


def test_a_thin_product_splits_k_where_bandwidth_allows():
    assert run(Gemm(1, 1, 200_000), "plasticine-sara").gemm.kk > 1


def test_ordered_floats_sum_on_one_lane_of_one_unit():
    row = run(Gemm(1, 1, 5000), "plasticine-sara", ordered_floats=True)
    assert row.gemm.kk == 1
    assert row.simulation.cycles > 5000


@pytest.mark.parametrize("dataflow", ["reduction", "output-stationary", "weight-stationary"])
def test_each_dataflow_of_a_systolic_target(dataflow):
    small = {"mesh.rows": 8, "mesh.cols": 6, "ag.count": 18}
    row = run(Gemm(40, 50, 70, dtype="bf16", out_dtype="fp32"), "sn40l", set=small, dataflow=dataflow)
    assert row.gemm.dataflow == dataflow


@pytest.mark.parametrize("operands", ["A", "B", "C", "ABC"])
def test_operands_on_the_chip_cost_no_dram(operands):
    row = run(Gemm(96, 96, 768), tier=dict.fromkeys(operands, "sram"))
    assert [operand.bytes_moved == 0 for operand in row.operands] == [name in operands for name in "ABC"]


def test_the_slower_tier_is_slower():
    small = {"mesh.rows": 8, "mesh.cols": 6, "ag.count": 18}
    hbm, ddr = (run(Gemm(8, 512, 512), "sn40l", set=small, tier={"B": tier}) for tier in ("hbm", "ddr"))
    assert ddr.simulation.cycles > 3 * hbm.simulation.cycles


def test_bias_and_relu_are_applied_on_the_way_out():
    random = np.random.default_rng(2)
    a, b, bias = (random.integers(-9, 10, shape) for shape in ((70, 40), (40, 90), (90,)))
    simulation = meshloom.compile(Gemm(70, 90, 40, bias=True, relu=True)).simulate(A=a, B=b, bias=bias)
    np.testing.assert_array_equal(simulation.outputs["C"], np.maximum(a @ b + bias, 0))
    assert simulation.row.certificate.rechecked


def test_a_convolution_is_a_product_with_strided_loads():
    channels, side, filters = 3, 9, 5
    taps = (Digit(channels, side * side), Digit(3, side, 0, 1), Digit(3, 1, 1, 1))
    pixels = (Digit(5, 2 * side, 0, 2), Digit(5, 2, 1, 2))
    window = Layout("B", ((Digit(1, 0),), taps, pixels), -side - 1, (Border(-1, side), Border(-1, side)))
    random = np.random.default_rng(3)
    weights, image = random.integers(-4, 5, (filters, channels, 3, 3)), random.integers(-4, 5, (channels, side, side))
    gemm = Gemm(filters, 25, 27, operands=(StoredOperand(image.shape, window),))
    simulation = meshloom.compile(gemm).simulate(A=weights.reshape(filters, 27), B=image)
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(image, ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2))
    expected = np.einsum("fcrs,cyxrs->fyx", weights, patches[:, ::2, ::2])
    np.testing.assert_array_equal(simulation.outputs["C"], expected.reshape(filters, 25))
    assert simulation.row.dram_bytes == simulation.row.simulation.dram_bytes


def test_the_published_products_take_far_fewer_cycles():
    assert run(Gemm(640, 640, 640)).simulation.cycles * 3 < 623_051
    assert meshloom.compile(Gemm(4096, 4096, 4096)).row.dram_bytes < 700e6


def test_a_grid_that_does_not_route_is_narrowed_and_the_row_says_so():
    row = run(Gemm(256, 256, 512), "plasticine-sara", set={"links.vector": 1, "mesh.rows": 12, "mesh.cols": 12})
    assert row.par < row.par_capacity
    assert "did not route" in row.limited_by


@pytest.mark.parametrize(
    ("shape", "chip", "grown"),
    [
        ((39, 80, 128), {"mesh.rows": 13, "mesh.cols": 5, "dram.gbps": 48}, {"mesh.rows": 14}),
        ((1024, 229, 263), {"mesh.cols": 10, "dram.gbps": 53}, {"mesh.cols": 12}),
        ((222, 19, 491), {"mesh.cols": 6, "dram.gbps": 83}, {"mesh.cols": 7}),
    ],
)
def test_a_larger_mesh_is_no_slower(shape, chip, grown):
    before, after = (meshloom.compile(Gemm(*shape), set=each).row.modeled_cycles for each in (chip, chip | grown))
    assert after <= before + max(50, 0.02 * before)


@pytest.mark.parametrize(
    ("gemm", "target", "on_chip"),
    [
        (Gemm(32, 94, 13), "plasticine", "B"),
        (Gemm(38, 128, 32), "plasticine-sara", "AC"),
        (Gemm(20, 53, 1720, batch=6), "plasticine-sara", ""),
    ],
)
def test_the_model_follows_mixed_tiers_funnels_and_brief_panels(gemm, target, on_chip):
    row = run(gemm, target, tier=dict.fromkeys(on_chip, "sram"))
    assert abs(row.modeled_cycles - row.simulation.cycles) <= max(50, 0.05 * row.simulation.cycles)


def test_multipliers_and_buffers_keep_within_few_banks():
    run(Gemm(40, 50, 70), set={"pmu.banks": 4})
    result = meshloom.compile(Gemm(96, 96, 512), "sn40l", set={"mesh.rows": 6, "mesh.cols": 6, "ag.count": 14})
    for buffer in result.design.phases[0].buffers:
        assert np.prod(buffer.banking) <= result.design.target.bank_words(buffer.precision)


def test_tiny_blocks_map_at_any_count_and_are_too_many_to_simulate():
    assert meshloom.compile(Gemm(1, 1, 2**26), tile_k=1).row.dram_bytes == 64 * (2**27 + 1)
    with pytest.raises(meshloom.Refused, match="simulated steps"):
        meshloom.compile(Gemm(500, 500, 500), tile=1, tile_k=1, par=1).simulate()


def test_the_largest_product_is_counted_without_overflow():
    smaller, largest = (meshloom.compile(Gemm(2**26, 2**26, 2**26, batch)).row for batch in (1, 2**26))
    assert smaller.lower_bound_cycles < smaller.modeled_cycles
    assert largest.modeled_cycles == pytest.approx(2**26 * smaller.modeled_cycles, rel=0.02)


@pytest.mark.parametrize("tile_k", [None, 16])
def test_ordered_floats_are_the_sum_in_order_to_the_last_bit(tile_k):
    a, b = (np.random.default_rng(4).standard_normal(shape, np.float32) for shape in ((9, 70), (70, 9)))
    found = meshloom.compile(Gemm(9, 9, 70), ordered_floats=True, tile_k=tile_k).simulate(A=a, B=b).outputs["C"]
    np.testing.assert_array_equal(found, sum(a[:, k, None] * b[k] for k in range(70)))


@pytest.mark.parametrize("change", [{"pcu.registers": 3}, {"pcu.registers": 4}, {"pcu.vector_in": 4096}])
def test_unusual_compute_units(change):
    run(Gemm(20, 12, 40), set=change)


def test_a_large_pinned_tile_still_gets_a_multiplier_for_each_tile():
    assert meshloom.compile(Gemm(640, 640, 640), tile=128).row.par == 25


def test_a_long_k_spills_its_sums_and_fetches_its_operands_once():
    row = meshloom.compile(Gemm(96, 96, 200_000)).row
    assert row.certificate and row.modeled_cycles < 1.1 * row.lower_bound_cycles
    row = meshloom.compile(Gemm(4096, 4096, 100_003)).row
    assert row.modeled_cycles < 3.7 * row.lower_bound_cycles


def test_a_long_k_is_cut_into_parts_whose_panels_fit():
    row = meshloom.compile(Gemm(100_000, 100_000, 100_000)).row
    assert row.certificate.verdict == "proved" and row.modeled_cycles < 1.1 * row.lower_bound_cycles
    gemm, small = Gemm(192, 192, 4096, bias=True, transpose_b=True), meshloom.load_target("plasticine", {"pmu.kib": 8})
    cut, whole = (meshloom.compile(gemm, small, ordered_floats=ordered) for ordered in (False, True))
    assert "partial_folds" in [step.kind for step in cut.design.rewrites] and not whole.design.rewrites
    simulation = cut.simulate()
    assert simulation.matches_reference and simulation.cycles < whole.row.modeled_cycles / 1.5
    assert simulation.cycles == pytest.approx(cut.row.modeled_cycles, rel=0.1)
