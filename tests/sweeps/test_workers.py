"""Real processes: the pool under a kill, and a Dask cluster on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from distributed import LocalCluster
from support.models import small_cnn

import meshloom
from meshloom.cli import run
from meshloom.sweeps import cluster
from meshloom.sweeps.plan import make_plan

POINTS = 40
WORDS = ["sweep", "gemm:32x32x32", "--par", "2", "--vary", "seed=" + ",".join(map(str, range(POINTS)))]
SCRIPT = """
import sys, time
from meshloom import cli, sweeps
from meshloom.pipeline import pool

def evaluate(plan, index, real=sweeps.evaluate):
    time.sleep(3600 * (index == 5) + 3600 * (index > 20))
    return real(plan, index)

sweeps.evaluate, pool.WORTH_SECONDS = evaluate, 0
cli.main()
"""
"""A script with no main guard, whose workers get stuck at point 5 and after point 20."""

needs_pool = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="the pool needs Linux and two cores"
)


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("it never happened")


def status(pid):
    """A process's state and its parent. One that has gone counts as a zombie."""
    try:
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return "Z", 0
    return state, int(parent)


def children(pid):
    return [int(path.name) for path in Path("/proc").glob("[0-9]*") if status(path.name)[1] == pid]


@pytest.fixture
def stuck(tmp_path):
    """A sweep that has stored 20 rows, its workers, and its file."""
    path = tmp_path / "rows.jsonl"
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", *WORDS, "-o", path]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as parent:
        try:
            until(lambda: path.exists() and path.read_bytes().count(b"\n") == 20)
            yield parent, children(parent.pid), path
        finally:
            parent.kill()


@needs_pool
@pytest.mark.parametrize("how", ["kill -9", "Ctrl-C", "a worker dies"])
def test_workers_end_with_the_sweep_and_it_resumes(stuck, capsys, how):
    parent, workers, path = stuck
    assert len(workers) >= 2
    assert run([*WORDS, "-o", str(path)]) == 2 and "another sweep is writing" in capsys.readouterr().err
    if how == "Ctrl-C":
        os.killpg(parent.pid, signal.SIGINT)
    else:
        os.kill(parent.pid if how == "kill -9" else workers[0], signal.SIGKILL)
    until(lambda: all(status(pid)[0] == "Z" for pid in workers))
    assert "Traceback" not in parent.communicate(timeout=120)[1]
    assert parent.returncode == {"kill -9": -9, "Ctrl-C": 130, "a worker dies": 1}[how]
    before = path.read_text()
    assert run([*WORDS, "-o", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["resumed"] == 20 and path.read_text().startswith(before)
    assert sorted(json.loads(line)["point"] for line in path.read_text().splitlines()) == list(range(POINTS))


@pytest.fixture(scope="module")
def dask():
    settings = {"dashboard_address": None, "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **settings) as started:
        yield started


def test_a_cluster_gives_the_same_rows_and_shares_a_file_with_the_pool(dask, tmp_path, capsys, monkeypatch):
    words = ["sweep", "gemm:64x64x32", "--vary", "par=1,4,4000", "--vary", "dram.gbps=5,50", "--json", "-o"]
    assert run([*words, str(tmp_path / "rows.csv")]) == 0
    local, lines = json.loads(capsys.readouterr().out), (tmp_path / "rows.csv").read_text().splitlines(keepends=True)
    (tmp_path / "rows.csv").write_text("".join(lines[:2]))
    monkeypatch.setattr("meshloom.jobs.compile", None)  # so no point can be mapped in this process
    assert run([*words, str(tmp_path / "rows.csv"), "--scheduler", dask.scheduler_address]) == 0
    assert json.loads(capsys.readouterr().out) == local | {"resumed": 1}
    assert sorted((tmp_path / "rows.csv").read_text().splitlines(keepends=True)) == sorted(lines)


def test_workers_need_none_of_the_users_files(dask, tmp_path):
    small_cnn(tmp_path / "cnn.onnx")
    job = meshloom.load(tmp_path / "cnn.onnx")
    (tmp_path / "cnn.onnx").unlink()
    (point,) = meshloom.sweep(job, {"mesh.rows": [2]}, "wormhole", scheduler=dask.scheduler_address).points
    assert point.modeled_cycles == meshloom.compile(job, "wormhole", set={"mesh.rows": 2}).total.cycles


def test_workers_of_another_release_are_refused(dask, monkeypatch):
    monkeypatch.setattr(cluster, "__version__", "99")
    with pytest.raises(meshloom.BadInput, match=f"has meshloom {meshloom.__version__}, and needs 99"):
        meshloom.sweep("gemm:8x8x8", {"par": [1]}, scheduler=dask.scheduler_address)


def test_a_scheduler_that_is_not_there(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{closed.getsockname()[1]}", "nonsense://", ""):
            with pytest.raises(meshloom.BadInput, match="cannot reach a Dask scheduler"):
                meshloom.sweep("gemm:8x8x8", {"par": [1]}, scheduler=address)


def in_process_cluster():
    settings = {"dashboard_address": None, "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    return LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", host="127.0.0.1", **settings
    )


@pytest.mark.parametrize("release", [meshloom.__version__, "0.0.1"])
def test_a_later_worker_takes_over_only_if_it_has_this_release(monkeypatch, release):
    """The first worker leaves after one point, and another joins."""
    monkeypatch.setattr(cluster, "REJOIN_SECONDS", 1)
    plan = make_plan("gemm:8x8x8", {"seed": range(6)}, None, {}, {})
    with in_process_cluster() as started:
        points = cluster.finishing(plan, list(range(6)), started.scheduler_address)
        done = [next(points)]
        monkeypatch.setattr(meshloom, "__version__", release)
        for workers in (0, 1):
            started.scale(workers)
            until(lambda workers=workers: len(started.scheduler.workers) == workers)
        if release == cluster.__version__:
            assert sorted(point.point for point in (*done, *points)) == list(range(6))
        else:
            with pytest.raises(meshloom.CheckFailed, match=r"no worker left; the worker at .* has meshloom 0\.0\.1"):
                done += points
            assert [worker.state.executed_count for worker in started.workers.values()] == [0]


SOLVING = """
import os, signal, subprocess, sys, time
from pysat.examples.genhard import PHP
from pysat.solvers import Cadical195
import meshloom.jobs
from meshloom.pnr.sat import interruptible

@interruptible
def solve(*_, **__):
    with Cadical195(bootstrap_with=PHP(14).clauses) as solver:
        killer = subprocess.Popen(["sh", "-c", f"sleep 0.05; kill -INT {os.getpid()}"])
        solver.conf_budget(40_000)
        solver.solve_limited()
    killer.wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
meshloom.jobs.compile = solve
for action in (lambda: meshloom.sweep("gemm:8x8x8", {"par": [1]}, output=sys.argv[1]), lambda: signal.raise_signal(2)):
    try:
        action()
    except KeyboardInterrupt:
        print("interrupted")
"""


def test_ctrl_c_inside_a_sat_call_is_an_interruption(tmp_path):
    ran = subprocess.run([sys.executable, "-c", SOLVING, tmp_path / "rows.jsonl"], capture_output=True, timeout=120)
    assert (ran.stdout, (tmp_path / "rows.jsonl").read_text()) == (b"interrupted\n" * 2, ""), ran.stderr
