"""Odd files, lack of memory, closed pipes and Ctrl-C end in an exit code, never in a traceback."""

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import edits
from support.command import meshloom as command

import meshloom
from meshloom.design import storage

PROGRAM = [sys.executable, "-m", "meshloom"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("deep.toml").write_text("a" + ".a" * 3000 + " = 1")
    Path("quoted.toml").write_text("[a" + ' . "a\\"" ' * 3000 + "]")
    Path("nested.toml").write_text("a = " + "[" * 9000)
    Path("twice.py").write_text("def f(a):\n    return 2 * a\n")
    Path("loud.lg").write_text("for i from 1 to 10 ** 7:\n    Show i.\n")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("map gemm:4x4x4 -t deep.toml", "deep.toml:1: a key has more than"),
        ("map gemm:4x4x4 -t quoted.toml", "a key has more than"),
        ("map gemm:4x4x4 -t nested.toml", "nested too deeply"),
        ("map gemm:4x4x4 --set provenance=3", "provenance: expected"),
        ("map gemm:4x4x4 --set mesh.rows=" + "9" * 5000, "mesh.rows: expected"),
        ("map gemm:4x4x4 --set capacity_dram.gbps=3", "'capacity_dram.tier' is missing"),
        ("map twice.py --arg a=" + "9" * 5000, "limit of 4,300 digits"),
        ("simulate twice.py --arg a=1e300", "does not fit fp32"),
        ("run loud.lg --arg n=3", "Main takes no --arg"),
        ("verify " + "a" * 5000, "too long"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input(line, words):
    ran = command(f"{line} --json")
    assert ran.code == 2 and words in ran.json["error"]["message"]


def test_numpy_numbers_change_a_target():
    assert meshloom.load_target("plasticine", {"mesh.rows": np.int64(4)}).mesh.rows == 4


@pytest.mark.parametrize("number", range(len(edits.SAVED)))
def test_an_edited_design_runs_or_gets_a_typed_error(number):
    text, args = edits.saved_designs()[number]
    errors = 0
    for seed in range(25):
        document, _ = edits.edited(text, np.random.default_rng(seed).bytes(4))
        try:
            meshloom.compile(storage.loads(json.dumps(document)), args=args).simulate()
        except meshloom.MeshloomError:
            errors += 1
    assert errors > 5


@pytest.mark.parametrize(
    ("number", "edit", "words"),
    [
        (3, lambda design: design["phases"][0]["stages"][0]["program"][0].update(outputs=[]), "refuted"),
        (5, lambda design: design["workload"]["body"][0].update(var="x"), "array 'x' as a number"),
        (2, lambda design: design["phases"][0]["stages"][0]["program"][0]["heap"]["B"].update(precision="x"), "fp32"),
        (3, lambda design: design["workload"].update(name="other"), "no function 'other'"),
    ],
)
def test_a_design_that_contradicts_itself(number, edit, words):
    design = json.loads(edits.saved_designs()[number][0])
    edit(design)
    with pytest.raises(meshloom.MeshloomError, match=words):
        meshloom.compile(storage.loads(json.dumps(design)))


@pytest.mark.parametrize(
    "change",
    [{"mesh.rows": 1, "mesh.cols": 1}, {"pcu.stages": 1}, {"ag.count": 1}, {"pcu.vector_in": 1}, {"pmu.banks": 1}],
)
@pytest.mark.parametrize("number", [0, 3, 5])
def test_a_tiny_target_gives_a_right_design_or_a_refusal(change, number):
    source, target, given, _ = edits.SAVED[number]
    with contextlib.suppress(meshloom.Refused):
        assert meshloom.compile(edits.workload(source, **given), target, set=change).simulate().matches_reference


def test_a_simulation_that_the_host_cannot_hold_is_refused():
    script = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31)); import meshloom.__main__"
    ran = subprocess.run(
        [sys.executable, "-c", script, "simulate", "gemm:30000x30000x1", "--json"], capture_output=True
    )
    assert (ran.returncode, json.loads(ran.stdout)["error"]["missing"]) == (3, ["host memory"])


@pytest.mark.parametrize(
    ("stop", "code"), [(lambda run: run.stdout.close(), 141), (lambda run: run.send_signal(signal.SIGINT), 130)]
)
def test_a_closed_pipe_and_ctrl_c_are_quiet(stop, code):
    with subprocess.Popen([*PROGRAM, "run", "loud.lg"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"1\n"
        stop(run)
        errors = run.stderr.read()
    assert run.returncode == code and b"Traceback" not in errors


@pytest.mark.parametrize("module", ["click", "json", "numpy"])
def test_ctrl_c_during_an_import_is_quiet(module):
    hook = f"lambda event, given: event == 'import' and given[0] == '{module}' and signal.raise_signal(signal.SIGINT)"
    script = f"import signal, sys; sys.addaudithook({hook}); import meshloom.__main__"
    ran = subprocess.run([sys.executable, "-c", script, "map", "gemm:4x4x4"], capture_output=True)
    assert (ran.returncode, ran.stderr.strip()) == (130, b"")


def test_a_product_on_an_array_with_no_float_units_is_refused():
    assert command("map gemm:3x4x5 -t cgra-4x4 --set funcs={} --json").json["error"]["missing"] == [
        "Func(FAdd)",
        "Func(FMul)",
    ]
