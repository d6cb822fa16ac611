"""A sweep's rows are what `compile` gives, and its front is the front."""

import json
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.paths import EXAMPLES_DIR

import meshloom
from meshloom import jobs
from meshloom.cli import run
from meshloom.report.sweep import Point, Sweep

GEMM = "gemm:64x48x32"


def command(capsys, *words, workload=GEMM):
    code = run(["sweep", workload, *words, "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_each_point_is_what_compile_gives():
    vary = {"dram.gbps": np.array([2.0, 51.2]), "par": [2, None], "tile-k": range(16, 33, 16)}
    found = meshloom.sweep(GEMM, vary, set={"mesh.rows": 8}, lanes=8)
    for point, (gbps, par, tile_k) in zip(found.points, product(*vary.values()), strict=True):
        row = meshloom.compile(
            GEMM, set={"dram.gbps": float(gbps), "mesh.rows": 8}, par=par, tile_k=tile_k, lanes=8
        ).row
        assert point.settings == {"dram.gbps": gbps, "par": par or "auto", "tile-k": tile_k}
        assert (point.modeled_cycles, point.pcu_used, point.limited_by) == (
            row.modeled_cycles,
            row.pcu_used,
            row.limited_by,
        )
        assert (point.pcu_total, point.sram_used_bytes, point.proved) == (32, row.pmu_used * 256 * 1024, True)


@pytest.mark.parametrize(
    ("varied", "same"),
    [
        ("tile=16x8", "--tile 16x8"),
        ("tile_k=8", "--tile-k 8"),
        ("dataflow=Reduction", "--dataflow reduction"),
        ("tier.A=sram", "--tier A=sram"),
        ("dtype=int64", "--dtype int64"),
        ("batch=3", "--batch 3"),
        ("bias=true", "--bias"),
        ("target=wormhole", "-t wormhole"),
        ("dram.read_efficiency=0.1", "--set dram.read_efficiency=0.1"),
        ('precisions=["int64","int16"]', '--set precisions=["int64","int16"]'),
    ],
)
def test_a_key_means_what_its_option_means(capsys, varied, same):
    figures = []
    for words in (["sweep", GEMM, "--vary", varied], ["map", GEMM, *same.split()], ["map", GEMM]):
        assert run([*words, "--json"]) == 0
        (row,) = json.loads(capsys.readouterr().out)["rows"]
        figures.append((row["modeled_cycles"], row["dram_bytes"]))
    assert figures[0] == figures[1] != figures[2]


def test_one_operands_format_varies_beside_the_others():
    (point,) = meshloom.sweep(GEMM, {"dtype.B": ["bfp8"]}, "wormhole", dtype="bf16").points
    alone = meshloom.compile(meshloom.load(GEMM, dtype={"A": "bf16", "B": "bfp8"}), "wormhole")
    assert point.dram_bytes == alone.row.dram_bytes


def test_a_loops_argument_varies(capsys):
    _, found = command(capsys, "--fn", "sum", "--vary", "arg.n=100,100000", workload=str(EXAMPLES_DIR / "loops.lg"))
    short, long = found["rows"]
    assert short["settings"] == {"arg.n": 100} and short["modeled_cycles"] < long["modeled_cycles"]


def test_a_network_is_one_row(tmp_path):
    (tmp_path / "net.csv").write_text("Layer,M,N,K\na,32,32,32\nb,64,32,16\n")
    (point,) = meshloom.sweep(tmp_path / "net.csv", {"clock_ghz": [2]}).points
    alone = meshloom.compile(tmp_path / "net.csv", set={"clock_ghz": 2})
    assert (point.time_us, point.macs) == (alone.total.time_us, 2 * 32**3)
    assert point.pcu_used == max(row.pcu_used for row in alone.rows)


def test_a_point_with_no_design_is_a_row_with_its_reason(capsys):
    code, found = command(capsys, "-t", "plasticine", "-t", "wormhole", "--dtype=bf16", "--vary", "mesh.cols=2,12")
    assert code == 0 and found["pareto"] == [2]
    assert [row["status"] for row in found["rows"]] == ["refused", "refused", "ok", "bad_input"]
    assert "Precision(Bf16)" in found["rows"][0]["reason"] and "mesh.cols is 12" in found["rows"][3]["reason"]


def test_a_crash_in_one_point_fails_the_sweep_and_spares_the_others(capsys, monkeypatch, tmp_path):
    real = jobs.compile
    monkeypatch.setattr(jobs, "compile", lambda *given, par: real(*given, par=2 // (par - 1)))
    code, found = command(capsys, "--vary", "par=1,2", "-o", str(tmp_path / "rows.jsonl"))
    assert code == 1 and "par=1" in found["error"]["message"] and "ZeroDivisionError" in found["error"]["message"]
    rows = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    assert [row["status"] for row in rows] == ["check_failed", "ok"]


MANY = ",".join(map(str, range(1, 102)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--vary dram.gpbs=1,2", "did you mean 'dram.gbps'?"),
        ("--vary gbps=1,2", "did you mean 'dram.gbps'?"),
        ("--vary tilek=8", "did you mean 'tile-k'?"),
        ("--vary par=1 --set mesh.row=4", "did you mean 'rows'?"),
        ("--vary par=1,0", "par: expected int >= 1"),
        ("--vary par=1 --lanes 0", "lanes: expected int >= 1"),
        ("--vary par=1,2 --vary mesh.rows=4,many", "mesh.rows: expected int"),
        ("--vary dtype=fp32,fp33", "did you mean 'fp32'?"),
        ("--vary dtype=A=bf16,B=bfp8", "write dtype.NAME=V1,V2"),
        ("--vary par=1,,2", "'' is not a value"),
        ("--vary par=1,2,1", "the value 1 more than once"),
        ("--vary par=1 --vary par=2", "par is given twice"),
        ("--vary tile-k=8 --vary tile_k=16", "vary the same thing"),
        ("--vary par=1 --par 2", "both given and varied"),
        ("--vary tier.A=ddr --tier A=sram", "both given and varied"),
        ("--vary clock_ghz=1 --set clock_ghz=2", "both given and varied"),
        ("--vary target=sn50 -t sn40l", "both given and varied"),
        ("--vary dim.n=1,2", "--dim does not apply"),
        ("--vary par", "not of the form"),
        ("", "needs something to vary"),
        (f"--vary par={MANY} --vary seed={MANY}", "limit of 10,000 points"),
    ],
)
def test_bad_input_fails_before_anything_is_written(capsys, tmp_path, words, message):
    code, found = command(capsys, *words.split(), "-o", str(tmp_path / "out"))
    assert code == 2 and message in found["error"]["message"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("vary", "options", "message"),
    [
        ({"par": 4}, {}, "a list of values"),
        ({"par": []}, {}, "has no values"),
        ({"seed": range(10**18)}, {}, "over the limit"),
        ({"par": [1]}, {"tiles": 4}, "did you mean 'tile'"),
        ({"dtype": ["fp32"]}, {}, "a workload given by name"),
    ],
)
def test_bad_input_from_python(vary, options, message):
    with pytest.raises(meshloom.BadInput, match=message):
        meshloom.sweep(meshloom.Gemm(8, 8, 8), vary, **options)


def made(index, time, units, sram, gbps, chip=9):
    costs = {"pcu_used": units, "pcu_total": chip, "sram_used_bytes": sram, "sram_total_bytes": 9, "dram_gbps": gbps}
    named = {"settings": {"n": index}, "workload": "w", "target": "t", "status": "ok", "bound": "dram"}
    return Point(point=index, time_us=time, modeled_cycles=time, limited_by="x", **costs, **named)


@given(st.lists(st.tuples(*[st.integers(1, 4)] * 4), max_size=30))
def test_the_front_is_all_that_nothing_beats(figures):
    sweep = Sweep("s", "w", ("n",), tuple(made(index, *each) for index, each in enumerate(figures)))
    beaten = {a for a in figures for b in figures if a != b and all(y <= x for x, y in zip(a, b, strict=True))}
    assert [point.point for point in sweep.front] == [figures.index(each) for each in sorted(set(figures) - beaten)]


def test_where_chips_differ_a_point_costs_its_chip():
    """The larger chip is faster with fewer units in use, and still does not beat the smaller."""
    sweep = Sweep("s", "w", ("n",), (made(0, 10, 8, 1, 1, chip=8), made(1, 9, 7, 1, 1, chip=64)))
    assert [point.point for point in sweep.front] == [1, 0]
    assert str(sweep).splitlines()[-3:] == [
        "n      time  units on the chip  SRAM in use  DRAM GB/s  bound",
        "1  9.000 us                 64          1 B          1   dram",
        "0   10.0 us                  8          1 B          1   dram",
    ]


def test_several_chips_cost_all_their_units_and_bandwidth():
    """Two chips are faster, and must not push one chip off the front as if they cost the same."""
    sweep = meshloom.sweep("gemm:1024x1024x1024", {"chips": [1, 2]}, "wormhole")
    one, two = sweep.points
    for field in ("pcu_total", "sram_total_bytes", "dram_gbps"):
        assert getattr(two, field) == 2 * getattr(one, field)
    assert one in sweep.front


def test_what_a_network_leaves_out_is_said_in_its_rows(tmp_path):
    (tmp_path / "net.csv").write_text("a,8,8,8,2:4\n")
    found = meshloom.sweep(tmp_path / "net.csv", {"par": [1]})
    for text in (found.points[0].notes, str(found), found._repr_html_()):
        assert "Sparsity is not modelled" in text
