"""Stored results resume from any byte, and nothing else is ever written over."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from support.paths import EXAMPLES_DIR

import meshloom
from meshloom import BadInput, sweeps
from meshloom.sweeps.plan import make_plan

GEMM, VARY = "gemm:32x32x32", {"dtype": ["fp32", "bf16"], "par": [1, None]}
FORMS = ["rows.csv", "rows.jsonl"]


@pytest.fixture(scope="module")
def whole():
    return meshloom.sweep(GEMM, VARY)


@pytest.fixture
def mapped(whole, monkeypatch):
    """The points that get mapped. Their rows come from `whole`, so that a sweep costs nothing."""
    indexes = []
    monkeypatch.setattr(sweeps, "evaluate", lambda plan, index: indexes.append(index) or whole.points[index])
    return indexes


@pytest.mark.parametrize("name", FORMS)
def test_a_file_cut_anywhere_resumes_with_none_lost_or_repeated(tmp_path, whole, mapped, name):
    path = tmp_path / name
    meshloom.sweep(GEMM, VARY, output=path)
    content = path.read_bytes()
    ends = [at + step for at, byte in enumerate(content) if byte == 10 for step in (-1, 0, 1, 2)]
    for length in {*range(0, len(content), 29), *ends}:
        path.write_bytes(content[:length])
        mapped.clear()
        kept = max(0, content[:length].count(b"\n") - name.endswith("csv"))
        found = meshloom.sweep(GEMM, VARY, output=path)
        assert (found.points, found.resumed, mapped) == (whole.points, kept, list(range(kept, 4)))
        assert path.read_bytes() == content


@pytest.mark.parametrize("name", FORMS)
def test_a_deleted_row_is_mapped_again_and_a_damaged_one_is_named(tmp_path, whole, mapped, name):
    path = tmp_path / name
    meshloom.sweep(GEMM, VARY, output=path)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:-3] + lines[-2:]))
    assert meshloom.sweep(GEMM, VARY, output=path).points == whole.points and mapped == [0, 1, 2, 3, 1]
    for damage in (lines[-1], lines[-1][:20] + "\n", "a note"):
        path.write_text("".join(lines) + damage)
        with pytest.raises(BadInput, match=f":{len(lines) + 1}: this line is not a row"):
            meshloom.sweep(GEMM, VARY, output=path)
        assert path.read_text() == "".join(lines) + damage


@pytest.mark.parametrize("name", [*FORMS, "folder"])
@pytest.mark.parametrize(
    "change",
    [
        {"workload": "gemm:32x32x33"},
        {"vary": VARY | {"par": [2, None]}},
        {"vary": {"lanes": [1]}},
        {"target": "plasticine-sara"},
        {"set": {"clock_ghz": 2}},
        {"seed": 1},
        {"relu": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_different_sweep_is_refused(tmp_path, mapped, name, change):
    meshloom.sweep(GEMM, VARY, output=tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(BadInput, match=r"different sweep|not the report of this sweep"):
        meshloom.sweep(**{"workload": GEMM, "vary": VARY} | change, output=tmp_path / name)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_a_sweep_is_known_by_what_its_files_hold(tmp_path, monkeypatch):
    def identity(path, x):
        return make_plan(path, {"par": [1]}, None, {}, {"args": {"a": 2.0, "x": x, "y": x.copy()}}).id

    source, zeros = (EXAMPLES_DIR / "saxpy.py").read_text(), np.zeros(8, np.float32)
    (tmp_path / "saxpy.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    first = identity(tmp_path / "saxpy.py", zeros)
    assert first == identity("saxpy.py", zeros) != identity("saxpy.py", zeros + 1)
    Path("saxpy.py").write_text(source.replace("+", "-"))
    assert first != identity("saxpy.py", zeros)


@pytest.mark.parametrize("name", [*FORMS, "out/results.csv", "out/report.json", "out/report.html"])
@pytest.mark.parametrize(
    "content", [b"Layer,M,N,K\na,1,2,3\n", b"no line end", b'{"a": 1}\n', b"\xff\x00\n", b"\0\0", b"\n"]
)
def test_a_file_that_is_not_its_own_is_left_alone(tmp_path, mapped, name, content):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    with pytest.raises(BadInput, match=r"this is not|no record of writing"):
        meshloom.sweep(GEMM, VARY, output=tmp_path / name.split("/")[0])
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == content and not mapped


def test_outputs_that_cannot_be_used(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for name, message in (("rows.json", "a .jsonl file"), ("notes", "cannot write"), ("notes/a.csv", "cannot write")):
        with pytest.raises(BadInput, match=message):
            meshloom.sweep(GEMM, VARY, output=tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_later_format_is_refused(tmp_path, mapped):
    path = tmp_path / "rows.jsonl"
    meshloom.sweep(GEMM, VARY, output=path)
    path.write_text(path.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(BadInput, match="have format 2, and this release reads format 1"):
        meshloom.sweep(GEMM, VARY, output=path)


def test_a_folder_gets_the_table_and_both_reports_again_and_again(tmp_path, whole, mapped):
    for _ in range(2):
        meshloom.sweep(GEMM, VARY, output=tmp_path)
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [(row["dtype"], row["par"], row["status"]) for row in rows[1:3]] == [
        ("fp32", "auto", "ok"),
        ("bf16", "1", "refused"),
    ]
    assert json.loads((tmp_path / "report.json").read_text())["pareto"] == [point.point for point in whole.front]
    assert "Pareto front" in (tmp_path / "report.html").read_text() and len(mapped) == 4


def test_names_stay_text_in_a_spreadsheet_and_in_the_page(tmp_path):
    (tmp_path / "@net.csv").write_text("Layer,M,N,K\n=1+1,64,32,32\n<script>,8,8,8\n")
    chip = replace(meshloom.load_target("plasticine"), name="-2<script>")
    given = {"set": {"timing.reconfigure_cycles": 0}}
    found = meshloom.sweep(tmp_path / "@net.csv", {"target": [chip]}, **given, output=tmp_path / "out")
    (row,) = csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines())
    assert (row["workload"], row["target"], row["limited_by"][:2]) == ("'@net", "'-2<script>", "Of")
    assert "The slowest layer, =1+1, takes" in row["limited_by"]
    page, own = (tmp_path / "out/report.html").read_text(), "<script>// Shows"
    assert "<script>" not in page.replace(own, "", 1) and "-2&lt;script&gt;" in page
    assert (
        meshloom.sweep(tmp_path / "@net.csv", {"target": [chip]}, **given, output=tmp_path / "out").points
        == found.points
    )


def test_an_interruption_that_the_first_release_stored_is_mapped_again(tmp_path, whole, mapped):
    path = tmp_path / "rows.jsonl"
    meshloom.sweep(GEMM, VARY, output=path)
    *lines, last = path.read_text().splitlines(keepends=True)
    failed = json.loads(last) | {"status": "check_failed", "reason": "a fault: error('Caught keyboard interrupt')"}
    path.write_text("".join([*lines, json.dumps(failed), "\n"]))
    assert meshloom.sweep(GEMM, VARY, output=path).points == whole.points and mapped == [0, 1, 2, 3, 3]
    assert path.read_text() == "".join([*lines, last])


def test_an_error_that_ctrl_c_caused_is_not_stored(tmp_path, monkeypatch):
    def importing(*_, **__):
        raise ImportError from KeyboardInterrupt()

    monkeypatch.setattr("meshloom.jobs.compile", importing)
    with pytest.raises(KeyboardInterrupt):
        meshloom.sweep(GEMM, VARY, output=tmp_path / "rows.jsonl")
    assert not (tmp_path / "rows.jsonl").read_text()
