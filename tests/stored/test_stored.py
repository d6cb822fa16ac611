"""Files of each released format still open. They are never rewritten: a change of format needs a migration."""

import json
import shutil
from pathlib import Path

import pytest
from support.command import meshloom

HERE = Path(__file__).parent
ARGUMENTS = {
    "rdu-kernel": "--arg x=[1.0,2,3] --arg y=[4.0,5,6]",
    "tensix-flat": "--arg x=float32[80,96] --arg y=float32[40,96]",
    "rdu-loop-product": "--arg a=[[1.0,2,3],[4,5,6]] --arg b=[[1.0,2],[3,4],[5,6]] --arg c=[[7.0,8],[9,1]]",
}


def stored(pattern):
    return pytest.mark.parametrize("path", sorted(HERE.glob(pattern)), ids=lambda path: str(path.relative_to(HERE)))


@stored("*/*.json")
def test_a_design_is_proved_and_runs(path):
    (row,) = meshloom(f"simulate '{path}' {ARGUMENTS.get(path.stem, '')} --json").json["rows"]
    assert row["certificate"]["rechecked"]
    assert row["simulation"]["matches_reference"]


@stored("*/[!s]*.toml")
def test_a_target_maps_a_product(path):
    assert meshloom(f"map gemm:4x4x4 -t '{path}' --json").json["rows"][0]["target"] == path.stem


@stored("*/suite.toml")
def test_a_suite_gives_its_rows(path):
    rows = meshloom(f"map '{path}' --json").json["rows"]
    assert [(row["name"], row["target"]) for row in rows] == [("small", "plasticine"), ("small", "half")]


@stored("*/sweep.*")
def test_a_finished_sweep_reopens_unchanged(path, tmp_path):
    copy = Path(shutil.copy(path, tmp_path))
    assert meshloom(f"sweep gemm:8x8x8 --vary par=1,2 -o '{copy}'").code == 0
    assert copy.read_bytes() == path.read_bytes()


@stored("1/tensix-layer-*.json")
def test_a_tensix_layer_says_what_has_no_stages_and_keeps_it(path, tmp_path):
    (row,) = meshloom(f"map '{path}' -o '{tmp_path}' --json").json["rows"]
    assert "plain product" in row["assumed"][-1] and row["assumed"][-1] in row["certificate"]["assumes"]
    layer, saved = json.loads(path.read_text())["workload"], json.loads((tmp_path / "design.json").read_text())
    assert layer == saved["workload"] | json.loads(saved["undesigned"])
