"""Energy and area: the figures follow the chip's fields, and the searches follow the figures."""

import csv
import json

import numpy as np
import pytest
from support.command import ROOT
from support.command import meshloom as command
from support.programs import python
from support.tensix_groups import graph_of

import meshloom
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.pipeline.families import family
from meshloom.pipeline.objective import Spending
from meshloom.pipeline.request import checked
from meshloom.target.inventory import areas_mm2
from meshloom.target.load import preset_names
from meshloom.verify import certify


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


TIGHT = {"energy.idle_w": 0, "energy.leakage_w_per_mm2": 0.001}
"""A chip that hardly leaks, so that time buys little energy."""
BLUR = "def f(x):\n    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]"
SEARCHES = {
    "a CGRA's schedule": ("cgra-4x4", lambda: python(BLUR, x=np.ones((9, 9), np.float32))),
    "a Tensix product": ("wormhole", lambda: meshloom.load("gemm:1100x2500x900").workload),
    "a Tensix group": ("wormhole", lambda: graph_of("linear", m=32, n=2048, k=2048)),
    "an RDU's joined groups": ("plasticine", lambda: graph_of("attention", Precision.Fp32)),
}


@pytest.mark.parametrize("search", SEARCHES)
def test_energy_steers_each_familys_own_search(search):
    name, make = SEARCHES[search]
    chip = family(target := meshloom.load_target(name, TIGHT))
    workload = checked(make(), target, Options())
    fast, frugal = (chip.map(workload, Options(minimize=aim), {}) for aim in ("time", "energy"))
    assert Spending.of(frugal).energy < 0.98 * Spending.of(fast).energy and certify(frugal).verdict != "refuted"


def test_a_cgra_takes_a_larger_block_of_a_product_for_less_energy():
    fast, frugal = (meshloom.compile("gemm:12x12x8", "cgra-4x4", minimize=aim) for aim in ("time", "energy"))
    assert frugal.row.dram_bytes < fast.row.dram_bytes and frugal.row.energy_uj < fast.row.energy_uj
    assert frugal.simulate().matches_reference


def test_energy_steers_a_language_model(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "vocab_size": 500}
    (tmp_path / "m.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1, **sizes}))
    ask = f"llm {tmp_path / 'm.json'} -t wormhole --prompt 1 --generate 1 --set energy.idle_w=0 --json --minimize"
    fast, frugal = (command(f"{ask} {aim}").json["llm"]["joules_per_token"] for aim in ("time", "energy"))
    assert frugal < fast


def test_a_smaller_product_with_time_is_not_bought_with_more_energy():
    usual = Spending(energy=10, time=10)
    assert Spending(9, 11).improves(usual, "edp") and Spending(9, 20).improves(usual, "energy")
    assert not Spending(11, 5).improves(usual, "edp") and not Spending(9, 12).improves(usual, "edp")


def test_the_least_energy_may_take_longer(tmp_path):
    fast, frugal = (meshloom.compile("gemm:2048x2048x2048", minimize=aim).row for aim in ("time", "energy"))
    assert frugal.energy_uj < 0.95 * fast.energy_uj and frugal.time_us > fast.time_us and frugal.certificate
    (tmp_path / "net.csv").write_text("name,M,N,K\nonly,2048,2048,2048\n")
    assert meshloom.compile(tmp_path / "net.csv", minimize="energy").total.energy_uj < 0.95 * fast.energy_uj


def test_energy_cannot_be_minimised_without_its_table():
    ran = command(f"map gemm:32x32x32 -t {ROOT / 'tests/stored/1/plasticine.toml'} --minimize energy")
    assert ran.code == 2 and "has no [energy] table" in ran.err
