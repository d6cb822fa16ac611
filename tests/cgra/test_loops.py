"""Functions and products on the array, against the reference."""

import numpy as np
import pytest
from support import programs
from support.cgra import VARIANTS, agree, configuration, mapped, needs_icarus, random_control

import meshloom
from meshloom.cost.cgra import estimate
from meshloom.errors import BadInput, Refused
from meshloom.ir.gemm import Gemm, StoredOperand
from meshloom.ir.layout import Border, Digit, Layout
from meshloom.ir.precision import Precision
from meshloom.jobs import Job
from meshloom.sim.cgra import anchor
from meshloom.sim.run import run
from meshloom.target.load import load_target, to_toml
from meshloom.verify import certify

PACKED = {"packed": "I16x4"}
AXPY = "def f(a, x, y):\n    for i in range(len(x)):\n        y[i] = a * x[i] + y[i]\n"
AFFINE = "def f(n):\n    s = 1\n    for i in range(n):\n        s = 3 * s + i\n    return s\n"


def loop_of(design):
    return next(context for context in configuration(design).contexts if context.loop is not None)


def axpy_arguments(size=103, dtype=np.int16):
    return {"a": 3, "x": (np.arange(size) % 50).astype(dtype), "y": np.ones(size, dtype)}


@needs_icarus
@pytest.mark.parametrize("name", programs.SEVEN_LOOPS)
def test_the_seven_loops(name):
    function, args, result = programs.seven_loop(name)
    design = mapped(function, args)
    found, runs, model = agree(design, args, outside=True), anchor(design, args), estimate(design)
    returned = function.results[0].name
    assert found.scalars[returned] == runs.fabric.scalars[returned] == result
    assert (model.modeled_cycles, model.details["ii_proved_least"], runs.hazards_at_ii) == (found.cycles, True, 0)
    assert runs.hazards_below_ii is None if model.details["ii"] == 1 else runs.hazards_below_ii > 0


@pytest.mark.parametrize("name", programs.EXAMPLES)
def test_examples(name):
    compiled = meshloom.compile(Job(*programs.example(name, 64)), "cgra-4x4")
    simulation = compiled.simulate()
    assert compiled.row.certificate.rechecked
    assert simulation.matches_reference
    assert compiled.row.lower_bound_cycles <= simulation.cycles == pytest.approx(compiled.row.modeled_cycles, rel=0.05)


@pytest.mark.parametrize("seed", range(20, 44))
def test_random_control(seed):
    text, args = random_control(seed)
    agree(mapped(text, args, VARIANTS[seed % len(VARIANTS)]), args)


def test_arguments_are_inputs_and_a_loop_may_have_no_iteration():
    design = mapped(AFFINE, {"n": 5})
    assert [agree(design, {"n": n}).scalars[design.workload.results[0].name] for n in (-3, 0, 1, 9)] == [1, 1, 3, 24599]


@pytest.mark.parametrize(
    ("body", "ii"),
    [("a[i] = a[i + 1] + 1", 1), ("a[i + 2] = a[i] + 1", 2), ("a[i + 3] = a[i] + 1", 1), ("a[a[i] % 4] += 1", 8)],
)
def test_only_a_true_dependence_through_memory_holds_up_the_loop(body, ii):
    args = {"a": np.arange(20)}
    design = mapped(f"def f(a):\n    for i in range(16):\n        {body}\n", args)
    agree(design, args)
    assert loop_of(design).ii == ii
    assert ("the array a on line 3" in estimate(design).limited_by) == (ii > 1)


def test_an_open_loop_overlaps_its_iterations_and_leaves_no_trace_of_the_cancelled():
    text = "def f(a, b):\n    i = 0\n    while a[i] * a[i] < 50:\n        b[i] = i\n        i += 1\n    return i\n"
    args = {"a": np.arange(9), "b": np.full(20, -1)}
    design = mapped(text, args)
    assert agree(design, args).outputs["b"][7:9].tolist() == [7, -1]
    assert loop_of(design).ii == 1 < loop_of(design).length


def test_contexts_that_do_not_fit_together_are_fetched_in_turn():
    text = "def f(n):\n    s = 1\n" + "    for i in range(n):\n        s = (3 * s + i) & 255\n" * 3 + "    return s\n"
    roomy, tight = (mapped(text, {"n": 5}, {"config_words": words}) for words in (32, 4))
    fetched = sum(context.ii for context in configuration(tight).contexts if not context.resident)
    assert agree(tight, {}).cycles - agree(roomy, {}).cycles == fetched >= 9


def test_fusion_shortens_a_recurrence():
    plain, fused = (mapped(AFFINE, {"n": 20}, {"fusion": window}) for window in (1, 2))
    agree(fused, {})
    assert (loop_of(plain).ii, loop_of(fused).ii) == (2, 1)


def test_packed_lanes_take_four_elements_an_iteration():
    args = axpy_arguments()
    packed, plain = (mapped(AXPY, args, PACKED, lanes=lanes) for lanes in (None, 1))
    assert agree(plain, args).cycles - agree(packed, args).cycles >= 103 - 26 - 2
    with pytest.raises(BadInput, match=r"k\.py:3.*16 bits of a packed lane"):
        run(packed, args | {"a": 1000, "y": np.full(103, -30000, np.int16)})


@pytest.mark.parametrize(
    ("text", "args", "reason"),
    [
        (AXPY, axpy_arguments(dtype=np.int32), "is int32, and a lane"),
        (
            AXPY.replace("x[i]", "int(x[i])").replace("+ y[i]", "+ int(y[i])"),
            axpy_arguments() | {"a": 1000, "y": np.full(103, -30000, np.int16)},
            "may need over 16 bits",
        ),
        (AXPY.replace("y[i] =", "x[i + 2] =").replace("(x)", "(x) - 2"), axpy_arguments(5), "depend on each other"),
        (AXPY.replace("a *", "i *"), axpy_arguments(), "index as a value"),
    ],
    ids=["wide", "range", "dependence", "index"],
)
def test_a_loop_that_cannot_pack_runs_on_one_lane_unless_lanes_are_given(text, args, reason):
    design = mapped(text, args, PACKED)
    agree(design, args)
    assert loop_of(design).lanes == 1
    with pytest.raises(Refused, match=reason):
        mapped(text, args, PACKED, lanes=4)


def test_the_lower_bound_holds_for_a_design_with_other_options():
    packed, plain = (estimate(mapped(AXPY, axpy_arguments(), PACKED, lanes=lanes)) for lanes in (None, 1))
    assert 0 < plain.lower_bound_cycles <= packed.modeled_cycles
    assert (packed.precision, plain.precision) == (Precision.Int16, Precision.Int64)


def test_fusion_doubles_the_integer_peak():
    plain, fused = (load_target("cgra-4x4", {"fusion": window}) for window in (1, 2))
    assert [each.peak_macs(Precision.Int32) for each in (plain, fused)] == [8, 16]
    assert fused.peak_macs(Precision.Fp32) == 8


@pytest.mark.parametrize("n", [0, 100])
def test_the_rows_cycles_follow_from_its_iterations_and_its_ii(n):
    text = "def f(a, n):\n    s = 2\n    for i in range(n):\n        s += a[i]\n"
    text += "    for j in range(n // 50):\n        s = s * s % 7\n    return s\n"
    row = estimate(mapped(text, {"a": np.arange(100), "n": n}))
    ii = max(stage.ii for stage in row.stages)
    assert row.compute_cycles == (row.fill_cycles + (row.iterations - 1) * ii if n else 0)
    assert [(each.name, each.bytes_moved) for each in row.operands or ()] == [("a", 800)] * bool(n)


def test_confining_a_unit_moves_its_operations_and_removing_it_refuses():
    design = mapped(AFFINE, {"n": 9}, {"only.Mul.at": [[3, 3]]})
    agree(design, {})
    words = [word for word in loop_of(design).words if word.instruction]
    assert [word.site for word in words if word.instruction.cells[0].op == "mul"] == [15]
    with pytest.raises(Refused) as refusal:
        mapped(AFFINE, {"n": 9}, {"only.Mul.at": []})
    assert refusal.value.missing == ["Alu(Mul)"]


def test_a_slow_heap_stalls_the_array():
    args = axpy_arguments(dtype=np.int64)
    design = mapped(AXPY, args, {"dram.gbps": 4})
    model = estimate(design)
    assert agree(design, args).cycles == pytest.approx(model.modeled_cycles, rel=0.02)
    assert (model.bound, model.dram_cycles) == ("dram", 103 * 24 // 4)


@pytest.mark.parametrize(
    ("body", "args", "changes", "message"),
    [
        ("s = 3 * s + i", {"n": 50}, {}, "does not fit the 64 bits"),
        ("s = 3 * s + i", {"n": 12}, {"word_bits": 16, "precisions": ["int16"]}, "does not fit the 16 bits"),
        ("s += 7 // (i - 3)", {"n": 5}, {}, "division by zero"),
        ("s += m[i, 0]", {"n": 4}, {}, "out of range"),
        ("s += m[0, i]", {"n": 5}, {}, "index 4 is out of range for an axis of 4"),
        ("m[i, 0] = 1", {"n": 4}, {}, "out of range"),
        ("m[0, 0] = 100 * i", {"n": 3}, {}, "200 does not fit 'm', which is int8"),
    ],
)
def test_a_fault_names_its_line(body, args, changes, message):
    good = {"m": np.ones((3, 4), np.int8), "n": 2}
    design = mapped(f"def f(m, n):\n    s = 1\n    for i in range(n):\n        {body}\n    return s\n", good, changes)
    agree(design, good)
    with pytest.raises(BadInput, match=rf"k\.py:4.*{message}"):
        run(design, good | args)


def test_a_fault_on_the_side_not_taken_is_none():
    text = "def f(a, n):\n    s = 0\n    for i in range(n):\n        s += a[i] // i if 0 < i < 4 else 0\n    return s\n"
    args = {"a": np.arange(4) * 12, "n": 9}
    assert 36 in agree(mapped(text, args), args).scalars.values()


def test_what_does_not_fit_a_word_is_bad_input():
    narrow = {"word_bits": 32}
    with pytest.raises(BadInput, match=r"k\.py:4.*constant"):
        mapped(AFFINE.replace("3 *", "5000000000 *"), {"n": 1}, narrow)
    with pytest.raises(BadInput, match="argument 'n' does not fit"):
        run(mapped(AFFINE, {"n": 1}, narrow), {"n": 2**31})


@pytest.mark.parametrize(
    "gemm",
    [
        Gemm(1, 1, 1, dtype="int32"),
        Gemm(5, 3, 7, dtype="int8", transpose_a=True, batch=2),
        Gemm(3, 4, 5, dtype="fp32", bias=True, relu=True),
    ],
)
def test_products(gemm):
    compiled = meshloom.compile(gemm, "cgra-4x4")
    simulation = compiled.simulate()
    assert simulation.matches_reference
    assert compiled.row.certificate.rechecked
    assert compiled.row.lower_bound_cycles <= simulation.cycles == compiled.row.modeled_cycles


@pytest.mark.parametrize("tile", [(1,), (3, 2), (5, 100)])
def test_a_tile_is_the_block_of_sums_that_the_inner_loop_keeps(tile):
    compiled = meshloom.compile(Gemm(7, 5, 3, dtype="int32"), "cgra-4x4", tile=tile)
    assert compiled.simulate().matches_reference
    sums = [
        word for word in loop_of(compiled.design).words if word.instruction and word.instruction.capture is not None
    ]
    assert len(sums) == compiled.row.gemm.tile_m * compiled.row.gemm.tile_n == tile[0] * min(tile[-1], 5)


def test_a_tile_is_refused_where_it_cannot_be_held_or_has_no_meaning():
    with pytest.raises(Refused, match="scalars: needs 81, has 64"):
        mapped(Gemm(64, 64, 64), tile=(9,))
    with pytest.raises(Refused, match="--tile cannot be obeyed"):
        mapped(AFFINE, {"n": 3}, tile=(9,))


def test_a_padded_convolution_is_a_product():
    axes = (Digit(1, 0),), (Digit(6, 1, 0, 1),), (Digit(2, 6), Digit(3, 1, 0, 1))
    gemm = Gemm(6, 1, 6, dtype="int32", operands=(StoredOperand((2, 6), Layout("A", axes, -1, (Border(-1, 6),))),))
    args = {"A": np.arange(12).reshape(2, 6), "B": np.arange(1, 7).reshape(6, 1)}
    design = mapped(gemm)
    expected = sum(
        np.correlate(row, taps, "same") for row, taps in zip(args["A"], args["B"].reshape(2, 3), strict=True)
    )
    assert run(design, args).outputs["C"].ravel().tolist() == expected.tolist()
    assert certify(design).verdict == "proved"


def test_a_run_too_long_to_simulate_is_refused_at_once():
    with pytest.raises(Refused, match="simulated cycles"):
        run(mapped(AFFINE, {"n": 5}), {"n": 10**12})
    agree(mapped(AFFINE, {"n": 10**12}), {"n": 5})


@pytest.mark.parametrize("options", [{"tile_k": 2}, {"par": 2}, {"lanes": 4}, {"acc": "native"}, {"reserved": (0,)}])
def test_an_option_that_cannot_be_obeyed_is_refused(options):
    with pytest.raises(Refused, match=f"--{next(iter(options)).replace('_', '-')} cannot be obeyed"):
        mapped(Gemm(4, 4, 4), **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"only.Mull.cols": [0]}, "did you mean 'Mul'"),
        ({"memory.cols": [4]}, "memory lies outside the 4x4 mesh"),
        ({"packed": "I8x8", "word_bits": 32}, "needs words of 64 bits"),
        ({"precisions": ["bf16"]}, "cannot have bf16"),
        ({"topology": "ring"}, "unknown value 'ring'"),
    ],
)
def test_a_wrong_target_field_is_named(changes, message):
    with pytest.raises(BadInput, match=message):
        load_target("cgra-4x4", changes)


@pytest.mark.parametrize("changes", VARIANTS)
def test_a_target_reads_back_from_its_toml(tmp_path, changes):
    target = load_target("cgra-4x4", changes)
    (tmp_path / "t.toml").write_text(to_toml(target))
    assert load_target(tmp_path / "t.toml") == target


def test_a_recurrence_longer_than_the_words_runs_one_iteration_at_a_time():
    text = "def f(n):\n    s = 1\n    for i in range(n):\n" + "        s = (s * s + i) % 1009\n" * 7 + "    return s\n"
    design = mapped(text, {"n": 6})
    model = estimate(design)
    assert agree(design, {}).cycles == model.modeled_cycles
    assert "configuration words: needs 42, has 32" in model.limited_by
    assert (model.details["ii"] > 42, model.details["ii_proved_least"]) == (True, False)


def test_a_body_larger_than_the_array_is_cut_into_several_contexts():
    text = "def f(n):\n    s = 1\n    for i in range(n):\n" + "        s = (s * 5 ^ i) & 1023\n" * 20 + "    return s\n"
    design = mapped(text, {"n": 3}, {"mesh.rows": 2, "mesh.cols": 2, "config_words": 8})
    assert agree(design, {}).cycles == estimate(design).modeled_cycles
    assert len(configuration(design).contexts) > 4


def test_a_guarded_sum_has_a_recurrence_of_one_cycle():
    text = "def f(n):\n    s = 5\n    for i in range(n):\n        if i & 2:\n            s = s + i - 3\n    return s\n"
    design = mapped(text, {"n": 11})
    agree(design, {})
    assert loop_of(design).ii == 1
