"""An output replaces a run of meshloom's own as a whole, and nothing else unless it is forced to."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.command import meshloom
from support.paths import EXAMPLES_DIR, ROOT

import meshloom as api

SIMULATE, MAP = "simulate gemm:4x4x4", "map gemm:4x4x8"
EMIT, SWEEP = "emit gemm:32x32x32 -t wormhole", "sweep gemm:4x4x4 --vary par=1"
SAXPY = f"simulate {EXAMPLES_DIR}/saxpy.py --arg a=2 --arg x=[1.0,2]"
SMT = f"verify {ROOT}/tests/stored/1/cgra-loop.json --smt"
MAPPED = {".meshloom.json", "design.json", "report.json", "report.html"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tree(folder="."):
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")
    }


def done(line):
    ran = meshloom(line)
    assert ran.code == 0, ran.err


def refused(line, *words):
    before, ran = tree(), meshloom(line)
    assert ran.code == 2 and all(word in ran.err for word in words), ran.err
    assert tree() == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (SIMULATE, "C.npy"),
        (MAP, "design.json"),
        (MAP, ".meshloom.json"),
        (EMIT, "README.md"),
        (EMIT, "kernels"),
        (SWEEP, "report.html"),
        (SWEEP, "results.csv"),
    ],
)
def test_a_file_of_the_users_is_replaced_only_by_force(command, name):
    Path(name).write_text("mine\n")
    Path("other").write_text("mine too")
    refused(f"{command} -o .", name, "--force")
    done(f"{command} -o . --force")
    done(f"{command} -o .")
    assert tree()[name] != b"mine\n" and tree()["other"] == b"mine too"


@pytest.mark.parametrize(("command", "name"), [(EMIT, "kernels/compute.cpp"), (SWEEP, "report.html")])
def test_an_edited_file_is_not_replaced(command, name):
    done(f"{command} -o out")
    Path("out", name).write_text(Path("out", name).read_text().replace("e", "E", 1))
    refused(f"{command} -o out", name, "edited")


def test_a_run_replaces_the_last_as_a_whole_but_for_what_was_edited():
    for command in (f"{SIMULATE} -t plasticine -t wormhole", SIMULATE, EMIT):
        done(f"{command} -o out")
        done(f"{MAP} -o out")
        assert tree("out").keys() == MAPPED
    done(f"{EMIT} -o out")
    Path("out/host.py").write_text("mine")
    done(f"{MAP} -o out")
    assert tree("out").keys() == MAPPED | {"host.py"}


def test_an_input_is_neither_replaced_nor_removed():
    np.save("y.npy", np.ones(2))
    refused(f"{SAXPY} --arg y=y.npy -o .", "y.npy", "an input")
    done(f"{SIMULATE} -o out")
    Path("link.npy").symlink_to("out/C.npy")
    Path("suite.toml").write_text('workloads = [{ source = "gemm:4x4x4", args = { A = "out/C.npy" } }]')
    for line in (f"{SIMULATE} --arg A=out/C.npy", f"{SIMULATE} --arg A=link.npy", "simulate suite.toml"):
        refused(f"{line} -o out", "C.npy", "an input")
    with pytest.raises(api.BadInput, match="an input"):
        api.compile("gemm:4x4x4", args={"A": "out/C.npy"}).simulate().save("out")
    done("map gemm:4x4x4 --arg A=out/C.npy -o out")
    assert tree("out").keys() == MAPPED | {"C.npy"}


def test_a_design_runs_again_into_its_own_folder():
    done(f"{EMIT} -o out")
    Path("out/design.json").write_text(text := json.dumps(json.loads(Path("out/design.json").read_text()), indent=1))
    for command in ("simulate", "emit"):
        done(f"{command} out/design.json -o out")
    assert Path("out/design.json").read_text() == text and "C.npy" not in tree("out")


def test_nothing_is_written_through_a_link():
    Path("elsewhere").mkdir()
    Path("elsewhere/notes").write_text("mine")
    done(f"{EMIT} -o out")
    os.link("out/report.json", "elsewhere/kept.json")
    shutil.rmtree("out/kernels")
    Path("out/kernels").symlink_to("../elsewhere")
    Path("out/host.py").unlink()
    Path("out/host.py").symlink_to("../elsewhere/notes")
    before = tree("elsewhere")
    refused(f"{EMIT} -o out", "kernels", "host.py")
    done(f"{EMIT} --relu -o out --force")
    assert tree("elsewhere") == before and not Path("out/kernels").is_symlink()


def test_a_manifest_reaches_nothing_outside_its_folder():
    done(f"{MAP} -o out")
    shutil.copy("out/report.json", "kept.json")
    manifest = json.loads(Path("out/.meshloom.json").read_text())
    manifest["files"] |= dict.fromkeys(
        ["../kept.json", str(Path.cwd() / "kept.json")], manifest["files"]["report.json"]
    )
    Path("out/.meshloom.json").write_text(json.dumps(manifest))
    done(f"{MAP} -o out")
    assert Path("kept.json").exists()


def test_not_even_force_replaces_a_folder():
    Path("out/report.json").mkdir(parents=True)
    refused(f"{MAP} -o out --force", "not an ordinary file")


@pytest.mark.parametrize("method", ["write_bytes", "replace"])
def test_a_failure_at_any_step_leaves_the_old_run_whole(monkeypatch, method):
    done(f"{SIMULATE} -o out")
    before, result, real = tree(), api.compile("gemm:32x32x32", "wormhole"), getattr(Path, method)

    def failing(*given):
        if next(steps) == failing_step:
            raise KeyboardInterrupt
        return real(*given)

    monkeypatch.setattr(Path, method, failing)
    for failing_step in range(100):  # noqa: B007
        steps = iter(range(1000))
        try:
            result.emit("out")
            break
        except KeyboardInterrupt:
            assert tree() == before
    assert failing_step > 5 and "C.npy" not in tree("out")


def test_a_designs_report_and_code_can_be_saved_side_by_side():
    result = api.compile("gemm:32x32x32", "wormhole")
    result.save("out")
    result.emit("out")
    result.save("out")
    assert tree("out").keys() > MAPPED | {"host.py"}
    api.compile("gemm:4x4x4").save("out")
    assert tree("out").keys() == MAPPED


def test_a_lone_file():
    done(f"{SMT} proof.smt2")
    done(f"{SMT} proof.smt2")
    Path("proof.smt2").write_text(Path("proof.smt2").read_text() + "(get-model)\n")
    refused(f"{SMT} proof.smt2", "edited")
    shutil.copy(ROOT / "tests/stored/1/cgra-loop.json", "design.json")
    refused("verify design.json --smt design.json", "an input")
    refused(f"{SMT} design.json", "no record")
    done(f"{SMT} proof.smt2 --force")
    assert tree().keys() == {"proof.smt2", "design.json"}


def test_a_sweep_is_replaced_only_by_force():
    done(f"{SWEEP} -o out")
    for command in (MAP, EMIT, f"{SWEEP},2"):
        refused(f"{command} -o out", "sweep", "--force")
    done(f"{SWEEP},2 -o out --force")
    assert meshloom(f"{SWEEP},2 -o out --force --json").json["resumed"] == 2
    for name in ("report.json", "report.html"):
        Path("out", name).unlink()
    refused(f"{MAP} -o out", "holds a sweep")


@pytest.fixture
def unlisted():
    """A folder that release 0.1.0 wrote, and a file of the user's."""
    shutil.copytree(ROOT / "tests/stored/1/folders/simulate", "out")
    Path("out/result.npy").write_text("mine")
    for path in Path("out").iterdir():
        os.utime(path, (1e9, 1e9))


def test_a_folder_of_the_first_release_is_replaced(unlisted):
    done(f"{MAP} -o out")
    assert tree("out").keys() == MAPPED | {"result.npy"}


@pytest.mark.parametrize("name", ["design.json", "report.json", "report.html", "trace.json", "y.npy"])
def test_an_edit_in_a_folder_of_the_first_release_is_kept(unlisted, name):
    Path("out", name).write_bytes(Path("out", name).read_bytes().replace(b"2", b"3", 1))
    refused(f"{SAXPY} --arg y=[1.0,2] -o out", name, "--force")
