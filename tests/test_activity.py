"""The model counts the events that the simulator does."""

from collections import Counter

import msgspec
import numpy as np
import pytest
from support import models
from support.array_programs import random_array_program
from support.random_programs import random_nest

import meshloom
from meshloom.cost.activity.tensix_distances import Distances
from meshloom.cost.tensix import cache
from meshloom.sim.counters import counted
from meshloom.sim.run import run
from meshloom.sim.tensix.noc import Nocs
from meshloom.target.load import load_target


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
    model, simulated = (
        sum(map(Counter, counts), Counter())
        for counts in ([row.activity for row in rows], [row.simulation.activity for row in rows])
    )
    assert len(simulated) >= 5
    for name in model.keys() | simulated.keys():
        assert model.get(name, 0) == pytest.approx(simulated.get(name, 0), rel=0.02), name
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


@pytest.mark.parametrize("target", ["sn40l", "wormhole"])
def test_a_network_on_two_chips_is_counted_as_it_runs(target, tmp_path):
    assert_counted_alike(
        meshloom.compile(models.transformer_block(tmp_path / "m.onnx"), target, chips=2).simulate().rows
    )


def test_packets_go_the_way_of_their_noc():
    """Wormhole's torus is 10 by 12, and its first three cores are neighbours in a row."""
    nocs = Nocs(load_target("wormhole"))
    assert [nocs.switches(0, [1], 0), nocs.switches(0, [1], 1), nocs.switches(0, [1, 2], 0)] == [2, 10, 3]
    assert [nocs.mean(0, (1, 2), 0, writes) for writes in (True, False)] == [2.5, 9.5]


def test_bytes_from_tensixs_dram_pass_switches_and_a_wrong_distance_shows(monkeypatch):
    row = normalising("wormhole").row
    assert row.activity["hop_bytes"] > 5 * row.activity["ddr_bytes"]
    monkeypatch.setattr(Distances, "mean", lambda *_: 1.0)
    with pytest.raises(AssertionError, match="hop_bytes"):
        assert_counted_alike([normalising("wormhole").simulate().row])


@pytest.mark.parametrize("seed", range(506, 520))
def test_a_cgras_guards_and_exits_are_counted_exactly(seed, tmp_path):
    source, args = random_nest(seed, exits=seed % 2, floats=seed % 3 == 0)
    (tmp_path / "nest.py").write_text(source.text)
    row = meshloom.compile(tmp_path / "nest.py", "cgra-4x4", args=args).simulate().row
    assert row.activity.get("heap_bytes") == row.simulation.activity.get("heap_bytes")


@meshloom.kernel
def keep_large(x, y):
    for i in range(x.shape[0]):
        if x[i] > 0.5:
            y[i] = x[i]


def test_a_guard_on_data_is_counted_if_they_are_given_and_is_else_a_bound():
    x = np.random.default_rng(0).random(300, np.float32)
    given = meshloom.compile(keep_large, "cgra-4x4", args={"x": x, "y": "float32[300]"}).row
    assert given.dram_bytes == 4 * (300 + (x > 0.5).sum()) and not given.assumed
    unknown = meshloom.compile(keep_large, "cgra-4x4", args={"x": "float32[300]", "y": "float32[300]"}).row
    assert unknown.dram_bytes == 4 * 600 and "upper bound" in " ".join(unknown.assumed)


def test_a_guard_on_counters_needs_no_data_and_is_sampled_in_a_long_loop():
    @meshloom.kernel
    def lower_chequers(y):
        for i in range(y.shape[0]):
            for j in range(y.shape[1]):
                if j <= i and (i + j) % 2 == 0:
                    y[i, j] = 1.0

    short, long = (
        meshloom.compile(lower_chequers, "cgra-4x4", args={"y": f"float32[{n},{n}]"}).row for n in (40, 6000)
    )
    assert short.dram_bytes == 4 * 20 * 21 and not short.assumed
    assert long.dram_bytes == pytest.approx(4 * 3000 * 3001, rel=0.01) and "sample" in " ".join(long.assumed)


@pytest.mark.parametrize(
    ("target", "channels", "side", "stride"), [("cgra-4x4", 2, 5, 1), ("wormhole", 5, 21, 2), ("wormhole", 32, 9, 1)]
)
def test_a_convolutions_padding_is_not_fetched(target, channels, side, stride, tmp_path):
    graph = models.Graph()
    y = models.conv_norm(graph, graph.input("x", [1, channels, side, side]), channels, 4, 3, stride)
    assert_counted_alike(meshloom.compile(graph.save(tmp_path / "m.onnx", y), target).simulate().rows)


@pytest.mark.parametrize("followed", [cache.FOLLOWED, 10_000])
@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        ("x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]", (200, 203)),
        ("x[:-2, 1:-1, 1:-1] + x[1:-1, 2:, 2:]", (30, 41, 93)),
        ("x.transpose(2, 0, 1)[1:] + 1", (27, 50, 91)),
        ("x[::-2, ::3] * 2", (300, 401)),
    ],
)
def test_the_lines_of_a_tensix_engines_cache_are_counted(expression, shape, followed, tmp_path, monkeypatch):
    """With few addresses `followed`, these are sampled as large arrays are."""
    monkeypatch.setattr(cache, "FOLLOWED", followed)
    (tmp_path / "f.py").write_text(f"def f(x):\n    return {expression}\n")
    design = (result := meshloom.compile(tmp_path / "f.py", "wormhole", args={"x": np.ones(shape, np.float32)})).design
    ran = run(design, {"x": np.ones(shape, np.float32)})
    assert result.row.activity["ddr_bytes"] == pytest.approx(counted(ran)["ddr_bytes"], rel=0.02)
    assert result.row.modeled_cycles == pytest.approx(ran.cycles, rel=0.1)


@pytest.mark.parametrize("width", [96, 40, 37])
def test_rows_that_are_looked_up_move_the_bursts_that_their_alignment_needs(width, tmp_path):
    (tmp_path / "f.py").write_text("def f(x, i):\n    return x[i] * 2\n")
    args = {"x": np.ones((900, width), np.float32), "i": np.random.default_rng(0).integers(0, 900, 300, np.int32)}
    assert_counted_alike([meshloom.compile(tmp_path / "f.py", args=args).simulate().row])


@pytest.mark.parametrize("seed", [703, 706, 713])
def test_a_random_array_program_is_counted_as_it_runs_on_tensix(seed, tmp_path):
    source, args = random_array_program(seed, sizes=(7, 33, 50, 90))
    (tmp_path / "f.py").write_text(source.text)
    assert_counted_alike([meshloom.compile(tmp_path / "f.py", "wormhole", args=args).simulate().row])


def test_the_simulator_counts_the_run_and_not_the_plan():
    @meshloom.kernel
    def total(x, n):
        s = 0.0
        for i in range(n):
            s += x[i % 4]
        return s

    design = meshloom.compile(total, "cgra-4x4", args={"x": np.ones(4), "n": 10}).design
    assert counted(run(design, {"x": np.ones(4), "n": 1000}))["FAdd fp32"] == 1000
