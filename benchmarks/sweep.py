"""A 200-point sweep of a GEMM as a whole command: straight through, then killed half way and resumed."""

import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import rows_of

POINTS = 200
COMMAND = [
    *(sys.executable, "-m", "meshloom", "sweep", "gemm:1024x1024x1024"),
    *("--vary", "dram.gbps=12.8,25.6,51.2,102.4,204.8"),
    *("--vary", "mesh.rows=4,8,12,16,20"),
    *("--vary", "pmu.kib=32,64,128,256"),
    *("--vary", "links.vector=2,3"),
]


def start(path: Path) -> subprocess.Popen[bytes]:
    return subprocess.Popen([*COMMAND, "-o", path], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def rows(path: Path) -> list[dict[str, str]]:
    return rows_of(path) if path.exists() else []


with TemporaryDirectory() as folder:
    whole, killed = Path(folder, "whole.csv"), Path(folder, "killed.csv")
    began = time.monotonic()
    assert start(whole).wait() == 0
    wall, usage = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    expected = sorted(rows(whole), key=lambda row: int(row["point"]))
    mapped = sum(row["status"] == "ok" for row in expected)
    print(f"{len(expected)} points, {mapped} mapped: {usage.ru_utime + usage.ru_stime:.1f} CPU s, {wall:.1f} s wall")

    with start(killed) as sweep:
        while sweep.poll() is None and len(rows(killed)) < POINTS // 2:
            time.sleep(0.1)
        sweep.kill()
    kept = len(rows(killed))
    assert start(killed).wait() == 0
    assert kept < POINTS == len(expected) and sorted(rows(killed), key=lambda row: int(row["point"])) == expected
    print(f"killed after {kept} points and resumed: the same {POINTS} rows, each once")
