import csv
from itertools import pairwise
from statistics import mean

import msgspec
import pytest
from support.paths import MEASUREMENTS
from support.tensix import CHIPS, mapped

from meshloom.cost.tensix import estimate
from meshloom.errors import BadInput, Refused
from meshloom.ir.gemm import Gemm, StoredOperand
from meshloom.ir.layout import strided
from meshloom.ir.workload import Dataflow, Options
from meshloom.mapping.tensix import map_gemm
from meshloom.target.load import load_target
from meshloom.verify import certify

PUBLISHED = MEASUREMENTS / "tenstorrent_gemm.csv"


def cycles(*arguments, **settings):
    return estimate(mapped(*arguments, **settings)).modeled_cycles


@pytest.mark.parametrize(
    ("shape", "multicast"),
    [((2048, 2048, 2048), "2-D"), ((32, 4096, 1024), "1-D"), ((8192, 32, 512), "1-D"), ((1, 1, 1), "none")],
)
def test_the_shape_decides_the_multicast(shape, multicast):
    assert estimate(mapped(shape)).details["multicast"] == multicast


def test_a_batch_is_spread_over_teams():
    assert mapped((64, 64, 64), batch=32).phases[0].schedule.teams > 8


def test_given_options_are_obeyed():
    design = mapped(
        (1000, 900, 800), tile=(192, 64), tile_k=160, subblock=(3, 2), par=12, fidelity="lofi", acc="native"
    )
    found = estimate(design)
    assert (found.gemm.tile_m, found.gemm.tile_n, found.gemm.k_tile, found.par) == (192, 64, 160, 12)
    assert (found.details["subblock"], found.details["fidelity"], found.gemm.accumulator) == ("3x2", "lofi", "Bf16")
    assert certify(design).rechecked


def test_a_tile_larger_than_its_dimension_is_the_dimension():
    row = estimate(mapped((70, 50, 90), tile=(1000,), tile_k=1000)).gemm
    assert (row.tile_m, row.tile_n, row.k_tile) == (70, 50, 90)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tile": (48,)}, "--tile 48 is not a multiple of the 32-element tile"),
        ({"tile_k": 20}, "--tile-k 20 is not a multiple"),
        ({"tile": (96,), "subblock": (2, 2)}, "does not divide a block of 3x3 tiles"),
        ({"subblock": (2, 4)}, "DST tiles: needs 8, has 4"),
        ({"par": 65}, "cores: needs 65, has 64"),
        ({"par": 11}, "no arrangement of 11 cores"),
        ({"lanes": 8}, "cannot obey --lanes"),
        ({"dataflow": Dataflow.Reduction}, "cannot obey --dataflow"),
        ({"ordered_floats": True}, "cannot obey --ordered-floats"),
        ({"dtype": "fp32"}, "multiplies only"),
        ({"dtype_b": "int8"}, "cannot multiply bf16 by int8"),
        ({"out_dtype": "fp16"}, "not fp16"),
        ({"dtype": "int8", "acc": "native"}, "inexact"),
        ({"dtype": "int8", "fidelity": "hifi2"}, "inexact"),
        ({"tier": {"A": "hbm"}}, "has no hbm"),
        ({"batch": 4096, "tier": {"A": "sram"}}, "L1 bytes"),
        ({"batch": 2**20}, "DRAM bytes"),
    ],
)
def test_what_the_chip_cannot_do_is_refused(settings, message):
    with pytest.raises(Refused, match=message) as refusal:
        mapped((512, 512, 512), **settings)
    assert refusal.value.missing


def test_an_int8_sum_that_could_saturate_is_refused():
    with pytest.raises(Refused, match="int32"):
        mapped((1, 1, 140_000), dtype="int8")


@pytest.mark.parametrize("limit", ["core.semaphores", "core.circular_buffers", "core.runtime_args"])
def test_the_targets_limits_bind(limit):
    with pytest.raises(Refused, match="needs"):
        map_gemm(Gemm(512, 512, 512, dtype="bf16"), load_target("wormhole", {limit: 1}), Options(par=64))


def test_the_search_keeps_within_the_semaphores_and_buffers():
    target = load_target("wormhole", {"core.semaphores": 2, "core.circular_buffers": 3})
    design = map_gemm(Gemm(2048, 2048, 2048, dtype="bf16"), target, Options())
    assert estimate(design).details["multicast"] == "1-D" and certify(design).rechecked


def test_a_blocking_with_room_for_only_one_strip_of_c_is_obeyed():
    blocking = {"tile": (512,), "tile_k": 128, "subblock": (1, 8), "acc": "native"}
    design = mapped((4096, 4096, 4096), dtype="bfp8", tier={"A": "sram", "C": "sram"}, **blocking)
    assert design.phases[0].schedule.out_strips == 1 and certify(design).rechecked


def test_a_design_that_is_slower_for_the_sake_of_ttsim_says_so():
    gemm = Gemm(2048, 2048, 4096, dtype="bf16", out_dtype="fp32", relu=True)
    targets = (load_target("wormhole", {"core.avoid_direct_unpack": avoid}) for avoid in (True, False))
    held, spilled = (estimate(map_gemm(gemm, target, Options())) for target in targets)
    assert "avoid_direct_unpack=false" in held.limited_by and "ttsim" not in spilled.limited_by
    assert spilled.modeled_cycles < held.modeled_cycles


def test_a_mesh_that_the_chip_lacks_is_bad_input():
    assert load_target("blackhole", {"mesh.cols": 13}).cores == 130
    with pytest.raises(BadInput, match=r"mesh\.cols is 9, but the chip has 8"):
        load_target("wormhole", {"mesh.cols": 9})


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (96, 3000, 700), (5000, 200, 64)])
def test_a_larger_mesh_is_never_slower(shape):
    times = [cycles(shape, "blackhole", mesh) for mesh in ((2, 2), (4, 7), (10, 11), (10, 13))]
    assert all(later <= 1.02 * earlier for earlier, later in pairwise(times))


@pytest.mark.parametrize("chip", CHIPS)
def test_a_large_product_is_near_peak_and_its_design_is_small(chip):
    design = mapped((8192, 8192, 8192), chip)
    found = estimate(design)
    assert found.modeled_cycles < 1.3 * found.lower_bound_cycles
    assert len(msgspec.json.encode(design)) < 600_000
    assert certify(design).rechecked


def test_a_product_with_layouts_of_its_own_is_refused():
    turned = StoredOperand((256, 256), strided("A", (1, 256, 256), (0, 1, 256)))
    with pytest.raises(Refused, match="must be given as a graph"):
        mapped((256, 256, 256), operands=(turned,))


@pytest.mark.parametrize(("chip", "card"), [("wormhole", "n150"), ("blackhole", "p150")])
def test_the_model_meets_the_published_runs(chip, card):
    """With each run's blocking pinned. Every third run is also mapped freely."""
    with PUBLISHED.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["card"] == card and float(row["time_ns"]) >= 50_000]
    errors = []
    for index, row in enumerate(rows):
        size = {key: int(value) for key, value in row.items() if value.isdigit()}
        shape, mesh = (size["M"], size["N"], size["K"]), (size["grid_y"], size["grid_x"])
        tier = {name: "sram" for name, column in (("A", "in0"), ("C", "out")) if row[column] != "DRAM"}
        settings = {"dtype": row["dtype"], "fidelity": row["fidelity"].lower(), "acc": "native", "tier": tier}
        blocking = {
            "tile": (32 * size["out_block_h"], 32 * size["out_block_w"]),
            "tile_k": 32 * size["in0_block_w"],
            "subblock": (size["subblock_h"], size["subblock_w"]),
        }
        pinned = cycles(shape, chip, mesh, **settings, **blocking)
        errors.append(abs(pinned / load_target(chip).sustained_ghz / float(row["time_ns"]) - 1))
        if index % 3 == 0:
            assert cycles(shape, chip, mesh, **settings) <= pinned
    assert mean(errors) < 0.06
