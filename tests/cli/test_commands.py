"""The commands, their files, their exit codes and their messages."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.command import meshloom
from support.paths import EXAMPLES_DIR

PUBLISHED_FIELDS = """name kind target provenance par par_capacity router routed_statically stages pipeline_ii
critical_stage buffers channels control pcu_used pcu_total pcu_utilization_pct pmu_used pmu_total pmu_utilization_pct
fu_utilization_pct ag_stages total_hops max_hops max_link_occupancy vector_links iterations fill_cycles compute_cycles
operand_stall_cycles dram_bytes dram_cycles modeled_cycles bound throughput_iters_per_cycle gflops pct_of_peak_fp32
operands certificate certificate_omitted vm_anchor gemm"""

WRONG = """
map gemm:4x4
map gemm:0x4x4
map gemm:4x-4x4
map gemm:4x4x4 --tile 0
map gemm:4x4x4 --tile big
map gemm:4x4x4 --par -1
map gemm:4x4x4 --batch 0
map gemm:4x4x4 --dtype fp23
map gemm:4x4x4 --dtype A=int32,B=fp32
map gemm:4x4x4 --fn f
map gemm:4x4x4 --tier D=sram
map gemm:4x4x4 --set mesh.row=4
map gemm:4x4x4 --set mesh.rows
map gemm:4x4x4 -t plasticene
map gemm:4x4x4 --arg Q=1
map gemm:4x4x4 --dtype bf16
map gemm:4096x4096x4096 --tile 2048
map absent.lg
map notes.txt
map loops.lg
map loops.lg --fn sum
map loops.lg --fn summ --arg n=3
map loops.lg --fn sum --arg n=ten
map loops.lg --fn sum --arg n=3 -t wormhole
map loops.lg --fn affine --arg n=300
map broken.lg
run forever.lg
simulate gemm:2x2x2 --arg A=[1,2,3]
simulate gemm:2x2x2 --arg A=absent.npy
emit gemm:4x4x4 -o out
verify loops.lg
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES_DIR / "loops.lg", tmp_path)
    (tmp_path / "broken.lg").write_text("## To f -> Int:\n    Return 1 +.\n")
    (tmp_path / "forever.lg").write_text("## Main\nLet i be 0.\nWhile i is less than 1:\n    Set i to i * 2.\n")
    return tmp_path


def test_a_row_has_the_42_published_fields_and_they_agree():
    document = meshloom("map gemm:640x640x640 --json").json
    (row,) = document["rows"]
    assert document["schema"] == 1
    assert list(row)[:42] == PUBLISHED_FIELDS.split()
    assert row["compute_cycles"] == row["fill_cycles"] + (row["iterations"] - 1) * row["pipeline_ii"]
    assert row["modeled_cycles"] >= max(row["compute_cycles"], row["dram_cycles"], row["lower_bound_cycles"])
    assert row["dram_bytes"] == sum(operand["bytes_moved"] for operand in row["operands"])
    assert row["max_link_occupancy"] <= row["vector_links"]
    assert row["control"]["nets"] == 2 * len(row["channels"])
    assert row["certificate"]["rechecked"] and row["certificate_omitted"] is None
    for channel in row["channels"]:
        assert channel["n_buffer_depth"] == channel["reader"] - channel["writer"] + 1
        assert channel["depth"] == max(channel["n_buffer_depth"], channel["credit_depth"])


def test_the_summary_leads_with_time_share_of_peak_and_limit():
    first, second, *_ = meshloom("map gemm:640x640x640").out.splitlines()
    assert " us, " in first and "% of the fp32 peak" in first and "modelled" in first
    assert second.startswith("  limited by")


def test_simulate_writes_its_files_and_the_design_reopens(folder):
    np.save("a.npy", a := np.arange(12.0).reshape(3, 4))
    first = meshloom("simulate gemm:3x2x4 --arg A=a.npy --arg B=[[1,0],[0,1],[1,0],[0,1]] -o out --json")
    names = {path.name for path in (folder / "out").iterdir()}
    assert names == {"design.json", "report.json", "report.html", "trace.json", "C.npy", ".meshloom.json"}
    np.testing.assert_array_equal(np.load("out/C.npy"), a[:, :2] + a[:, 2:])
    assert json.loads((folder / "out/report.json").read_text()) == first.json
    assert meshloom("verify out/design.json").code == 0
    again = meshloom("simulate out/design.json --json").json["rows"][0]
    assert again["simulation"]["cycles"] == first.json["rows"][0]["simulation"]["cycles"]
    assert again["modeled_cycles"] == first.json["rows"][0]["modeled_cycles"]


def test_a_saved_loop_runs_on_another_argument():
    assert meshloom("map loops.lg --fn sum --arg n=1000 -o out").code == 0
    assert meshloom("simulate out/design.json --arg n=10 --json").json["rows"][0]["simulation"]["result"] == 56


def test_a_long_loop_is_anchored_on_a_shorter_run_and_says_so():
    anchor = meshloom("map loops.lg --fn sum --arg n=1000000000 --json").json["rows"][0]["vm_anchor"]
    (n,) = anchor["params"]
    assert anchor["vm"] == anchor["fabric"] == anchor["pipelined_at_ii"] == 1 + n * (n + 1) // 2
    assert "shorter run" in anchor["note"]


def test_a_tampered_design_fails_its_check(folder):
    meshloom("map gemm:20x20x20 -o out")
    design = json.loads((folder / "out/design.json").read_text())
    design["phases"][0]["units"][0]["site"] = design["phases"][0]["units"][1]["site"]
    (folder / "out/design.json").write_text(json.dumps(design))
    for command in ("verify", "simulate"):
        failed = meshloom(f"{command} out/design.json --json")
        assert (failed.code, failed.json["error"]["kind"]) == (1, "check_failed")


def test_several_targets_get_a_row_and_a_folder_each(folder):
    rows = meshloom("map gemm:64x64x64 -t plasticine -t plasticine-sara -o out --json").json["rows"]
    assert [row["target"] for row in rows] == ["plasticine", "plasticine-sara"]
    assert len(list(folder.glob("out/*/design.json"))) == 2


def test_a_seed_fixes_the_design(folder):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        meshloom(f"map gemm:100x100x100 --seed {seed} -o {name}")
    a, b, c = (json.loads((folder / name / "design.json").read_text())["phases"] for name in "abc")
    assert a == b != c


def test_a_printed_target_is_a_target_file(folder):
    (folder / "mine.toml").write_text(meshloom("targets plasticine --set mesh.rows=4").out)
    assert meshloom("map gemm:64x64x64 -t mine.toml --json").json["rows"][0]["pcu_total"] == 16
    assert "wormhole" in meshloom("targets").out


def test_error_messages(golden):
    lines = []
    for line in WRONG.strip().splitlines():
        ran = meshloom(f"{line} --json")
        error = ran.json["error"]
        assert {2: "bad_input", 3: "refused"}[ran.code] == error["kind"]
        assert error["message"] in ran.err
        lines.append(f"$ meshloom {line}\n[{ran.code}] {error['message']}\n")
    golden("errors.txt", "\n".join(lines))


def test_help_loads_nothing_heavy():
    script = "import sys; from meshloom.cli import run; run(['--help'])"
    script += "; sys.exit(bool({'numpy', 'msgspec'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_formats_given_in_several_options_all_count():
    apart, together, last = (
        meshloom(f"map gemm:64x64x64 -t wormhole {formats} --json").json["rows"][0]["dram_bytes"]
        for formats in ("--dtype A=bfp8 --dtype B=bfp4", "--dtype A=bfp8,B=bfp4", "--dtype B=bfp4")
    )
    assert apart == together != last
