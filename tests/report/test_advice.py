"""Advice is followed from outside, and must help."""

import random
import re

import numpy as np
import pytest
from support.command import meshloom as command
from support.paths import CASES, EXAMPLES_DIR

import meshloom

SMALL_MESH = {"mesh.rows": 4, "mesh.cols": 4, "ag.count": 8}


def drawn(seed):
    """A workload with its keywords, and a changed target, of each family in turn."""
    rng = random.Random(seed)
    name, changes = [("plasticine", SMALL_MESH), ("wormhole", {"mesh.rows": 2}), ("cgra-4x4", {"mesh.rows": 2})][
        seed % 3
    ]
    gbps = meshloom.load_target(name).dram.gbps * rng.choice([0.03, 0.2, 1, 1])
    target = meshloom.load_target(name, changes | {"dram.gbps": gbps})
    if name != "wormhole" and rng.random() < 0.5:
        x = np.ones(rng.choice([64, 20_000]), np.float32)
        args = rng.choice([("saxpy", {"a": 2.0, "x": x, "y": x.copy()}), ("prefix_sum", {"x": x})])
        return EXAMPLES_DIR / f"{args[0]}.py", target, {"args": args[1]}
    sides = [2, 4, 30] if name == "cgra-4x4" else [16, 64, 512, 2048]
    return "gemm:" + "x".join(str(rng.choice(sides)) for _ in range(3)), target, {}


def speedup(row, workload, target, change, **keywords):
    return row.time_us / meshloom.compile(workload, target, set=change, **keywords).row.time_us


@pytest.mark.parametrize("seed", range(18))
def test_a_change_that_a_report_names_gains_five_percent(seed):
    workload, target, keywords = drawn(seed)
    row = meshloom.compile(workload, target, **keywords).row
    assert "would" not in row.limited_by
    assert (row.limit == "dram") == ("Doubling dram.gbps" in row.limited_by)
    if advice := re.search(r"Doubling (.*) makes it", row.limited_by):
        assert row.limited_by.endswith("as fast with the same design.")
        change = {
            f"{table}.{field}": (2 * np.array(getattr(getattr(target, table), field))).tolist()
            for table, field in re.findall(r"(\w+)\.(\w+)", advice[1])
        }
        assert speedup(row, workload, target, change, **keywords) >= 1.05


@pytest.mark.parametrize("seed", range(6))
def test_what_if_is_reproduced_by_set(seed):
    workload, target, keywords = drawn(seed)
    row = meshloom.compile(workload, target, what_if=True, **keywords).row
    gains = [each.speedup for each in row.what_if]
    assert len(gains) > 5 and gains == sorted(gains, reverse=True)
    assert speedup(row, workload, target, row.what_if[0].set, **keywords) == pytest.approx(gains[0], rel=1e-3)
    assert ("No single resource" in row.limited_by) == (gains[0] < 1.05)


def test_where_nothing_helps_the_report_says_so():
    ran = command(f"map {CASES}/no_phi.dot -t cgra-4x4 --what-if")
    assert "the recurrence of s1" in ran.out and "No single resource of the chip, doubled, gains 5%" in ran.out


def test_elements_that_all_have_ports_are_not_ports():
    row = meshloom.compile(CASES / "six_ops.dot", "cgra-4x4", set={"mesh.rows": 2, "mesh.cols": 1}).row
    assert row.limit == "compute" and row.limited_by.startswith("the 2 elements, at")


def test_the_links_round_the_banks_are_not_dram():
    row = meshloom.compile("gemm:256x2048x256000", "wormhole").row
    assert row.limit == "links" and "--tier" not in row.limited_by
    assert speedup(row, "gemm:256x2048x256000", "wormhole", {"dram.gbps": 2880}) < 1.05


def test_a_network_has_its_own_and_its_layers(tmp_path):
    (tmp_path / "net.csv").write_text("name,M,N,K\na,256,2048,64000\nb,32,32,32\n")
    found = command(f"map {tmp_path}/net.csv -t wormhole --what-if --json").json
    assert [row["limit"] for row in found["rows"]] == ["links", "launch"]
    (best, *_), first, second = found["total"]["what_if"], *(row["what_if"][0]["speedup"] for row in found["rows"])
    assert "noc.bytes_per_cycle" in best["set"] and second < best["speedup"] <= first
    assert "Of the time: links 100%" in command(f"map {tmp_path}/net.csv -t wormhole").out


def test_results_give_a_dataframe():
    pytest.importorskip("pandas")
    frame = meshloom.compile("gemm:8x8x8").simulate().to_dataframe()
    assert frame.loc[0, ["gemm.m", "simulation.matches_reference"]].tolist() == [8, True]
    frame = meshloom.sweep("gemm:8x8x8", {"par": [1, 4000], "target": ["plasticine"]}).to_dataframe()
    assert frame[["par", "target", "status", "on_front"]].values.tolist() == [
        [1, "plasticine", "ok", True],
        [4000, "plasticine", "refused", False],
    ]
