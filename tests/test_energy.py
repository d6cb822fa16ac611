"""Energy and area: the model counts what the simulator does, and the figures follow the chip's fields."""

import csv
from collections import Counter

import msgspec
import numpy as np
import pytest
from support import models
from support.command import ROOT
from support.command import meshloom as command

import meshloom
from meshloom.sim.counters import counted
from meshloom.sim.run import run
from meshloom.target.inventory import areas_mm2
from meshloom.target.load import preset_names


@meshloom.kernel
def normalise(x, y):
    for i in range(x.shape[0]):
        total = 0.0
        for j in range(x.shape[1]):
            total += x[i, j] * x[i, j]
        for j in range(x.shape[1]):
            y[i, j] = x[i, j] / np.sqrt(total)


def normalising(target, rows=64, columns=256):
    args = {"x": np.ones((rows, columns), np.float32), "y": np.zeros((rows, columns), np.float32)}
    return meshloom.compile(normalise, target, args=args)


def assert_counted_alike(rows):
    """Within 2%. An event that is a thousandth of the commonest may be off by more."""
    model, simulated = (
        sum(map(Counter, counts), Counter())
        for counts in ([row.activity for row in rows], [row.simulation.activity for row in rows])
    )
    rare = max(model.values()) / 1000
    assert len(simulated) >= 5
    for name in model.keys() | simulated.keys():
        assert model.get(name, 0) == pytest.approx(simulated.get(name, 0), rel=0.02, abs=0.02 * rare), name
    for row in rows:
        assert row.energy_uj == pytest.approx(sum(msgspec.structs.astuple(row.energy)))
        assert row.power_w == pytest.approx(row.energy_uj / row.time_us)


@pytest.mark.parametrize(
    ("workload", "target", "options"),
    [
        ("gemm:200x300x100", "plasticine", {"bias": True, "relu": True}),
        ("gemm:64x64x1000", "plasticine", {"dataflow": "reduction", "tier": {"A": "sram"}}),
        ("gemm:256x128x200", "sn40l", {"dtype": "bf16", "dataflow": "weight-stationary"}),
        ("gemm:300x520x200", "wormhole", {"bias": True}),
        ("gemm:256x256x256", "blackhole", {"dtype": "bfp8", "tier": {"B": "sram"}}),
        ("gemm:8x8x16", "cgra-4x4", {}),
    ],
)
def test_a_product_is_counted_as_it_runs(workload, target, options):
    assert_counted_alike([meshloom.compile(workload, target, **options).simulate().row])


@pytest.mark.parametrize(("target", "rows"), [("plasticine", 64), ("wormhole", 64), ("cgra-4x4", 4)])
def test_a_kernel_is_counted_as_it_runs(target, rows):
    assert_counted_alike([normalising(target, rows).simulate().row])


@pytest.mark.parametrize(("target", "model"), [("plasticine", "small_cnn"), ("wormhole", "transformer_block")])
def test_a_network_is_counted_as_it_runs(target, model, tmp_path):
    ran = meshloom.compile(getattr(models, model)(tmp_path / "m.onnx"), target).simulate()
    assert_counted_alike(ran.rows)
    between = ran.total.energy.static - sum(row.energy.static for row in ran.rows)
    assert ran.total.energy_uj == pytest.approx(sum(row.energy_uj for row in ran.rows) + between)


def test_a_stencils_taps_share_the_cache_of_a_tensix_engine():
    @meshloom.kernel
    def blur(x):
        return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]

    row = meshloom.compile(blur, "wormhole", args={"x": np.ones((200, 203), np.float32)}).simulate().row
    assert row.dram_bytes == pytest.approx(row.simulation.dram_bytes, rel=0.1)
    assert row.modeled_cycles == pytest.approx(row.simulation.cycles, rel=0.05)


def test_the_simulator_counts_the_run_and_not_the_plan():
    @meshloom.kernel
    def total(x, n):
        s = 0.0
        for i in range(n):
            s += x[i % 4]
        return s

    design = meshloom.compile(total, "cgra-4x4", args={"x": np.ones(4), "n": 10}).design
    assert counted(run(design, {"x": np.ones(4), "n": 1000}))["FAdd fp32"] == 1000


def test_plasticines_units_have_their_published_areas():
    areas = areas_mm2(meshloom.load_target("plasticine"))
    assert (round(areas["compute"] / 64, 3), round(areas["sram"] / 64, 3)) == (0.849, 0.532)


def test_a_large_product_on_wormhole_stays_within_its_board():
    assert 40 < meshloom.compile("gemm:4096x4096x4096", "wormhole").row.power_w < 160


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_is_priced(name):
    target = meshloom.load_target(name)
    assert target.energy and all(areas_mm2(target).values())


@pytest.mark.parametrize(
    ("change", "area", "energy"),
    [
        ({"pcu.lanes": 32}, "compute", "static"),
        ({"pcu.stages": 12}, "compute", "static"),
        ({"pcu.vector_in": 6}, "compute", "static"),
        ({"pmu.kib": 1024}, "sram", "sram"),
        ({"links.vector": 4}, "links", "links"),
        ({"mesh.rows": 32}, "links", "static"),
        ({"clock_ghz": 1.5}, None, "compute"),
    ],
)
def test_the_figures_follow_the_chips_fields(change, area, energy):
    from meshloom.cost.energy import energy as priced

    activity = {"FMul fp32": 1, "sram_read_bytes": 1, "hop_bytes": 1}
    plain, changed = meshloom.load_target("plasticine"), meshloom.load_target("plasticine", change)
    assert getattr(priced(changed, activity, 1), energy) > 1.02 * getattr(priced(plain, activity, 1), energy)
    assert not area or areas_mm2(changed)[area] > 1.05 * areas_mm2(plain)[area]


@pytest.mark.parametrize(
    ("target", "field"),
    [("wormhole", "vector.lanes"), ("plasticine", "ag.bytes_per_cycle")]
    + [("plasticine", f"{unit}.scalar_{way}") for unit in ("pcu", "pmu", "ag") for way in ("in", "out")]
    + [("plasticine", f"{unit}.vector_{way}") for unit in ("pcu", "pmu") for way in ("in", "out")],
)
def test_no_port_or_lane_is_free(target, field):
    narrow, wide = (sum(areas_mm2(meshloom.load_target(target, {field: count})).values()) for count in (16, 32))
    assert narrow < wide


def test_a_target_with_no_tables_gives_nulls():
    row = command(f"map gemm:32x32x32 -t {ROOT / 'tests/stored/1/plasticine.toml'} --json").json["rows"][0]
    assert (row["energy_uj"], row["energy"], row["area_mm2"]) == (None, None, None) and row["activity"]


def test_a_sweeps_csv_has_the_parts_of_energy_and_area(tmp_path):
    meshloom.sweep("gemm:8x8x8", {"target": ["plasticine", "wormhole", "cgra-4x4"]}, output=tmp_path / "found.csv")
    rows = list(csv.DictReader((tmp_path / "found.csv").read_text().splitlines()))
    assert len(rows) == 3
    for row in rows:
        for whole, unit in (("energy_uj", "_uj"), ("area_mm2", "_mm2")):
            parts = [float(cell) for name, cell in row.items() if cell and name.endswith(unit) and name != whole]
            assert len(parts) >= 4 and sum(parts) == pytest.approx(float(row[whole]))


def test_an_unknown_area_item_is_named():
    with pytest.raises(meshloom.BadInput, match="unknown item 'regster' in area; did you mean 'register'"):
        meshloom.load_target("plasticine", {"area.regster": 1})


@pytest.mark.parametrize(("table", "typed", "meant"), [("dram_pj_per_byte", "dddr", "ddr"), ("add_pj", "fp33", "fp32")])
def test_an_unknown_tier_or_format_is_named(table, typed, meant):
    with pytest.raises(meshloom.BadInput, match=f"energy.{table}: unknown key '{typed}'; did you mean '{meant}'"):
        meshloom.load_target("plasticine", {f"energy.{table}.{typed}": 1})


@pytest.mark.parametrize("target", ["plasticine", "wormhole", "cgra-4x4"])
def test_minimising_is_never_worse_than_the_default(target):
    fast, frugal, both = (
        meshloom.compile("gemm:96x64x80", target, minimize=aim).row for aim in ("time", "energy", "edp")
    )
    assert frugal.energy_uj <= fast.energy_uj and both.energy_uj * both.time_us <= fast.energy_uj * fast.time_us


def test_the_least_energy_may_take_longer(tmp_path):
    fast, frugal = (meshloom.compile("gemm:2048x2048x2048", minimize=aim).row for aim in ("time", "energy"))
    assert frugal.energy_uj < 0.95 * fast.energy_uj and frugal.time_us > fast.time_us and frugal.certificate
    (tmp_path / "net.csv").write_text("name,M,N,K\nonly,2048,2048,2048\n")
    assert meshloom.compile(tmp_path / "net.csv", minimize="energy").total.energy_uj < 0.95 * fast.energy_uj


def test_energy_cannot_be_minimised_without_its_table():
    ran = command(f"map gemm:32x32x32 -t {ROOT / 'tests/stored/1/plasticine.toml'} --minimize energy")
    assert ran.code == 2 and "has no [energy] table" in ran.err
