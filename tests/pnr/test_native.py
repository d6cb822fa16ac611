import os
import subprocess
import sys

import numpy as np
import pytest
from support.netlists import faults, gemm_grid

from meshloom.pnr import annealing, congestion_moves, flow, maze, pathfinder, place_and_route, placer
from meshloom.target.load import load_target

PROGRAM = """
import logging, sys
from typing import NamedTuple
import numpy as np
from meshloom.native import kernel

class Scaled(NamedTuple):
    values: np.ndarray
    scale: float

def term(scaled, index):
    return scaled.values[index] * scaled.scale

@kernel
def total(scaled, count):
    result = 0.0
    for index in range(count):
        result += term(scaled, index)
    return int(result)

logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message)s")
print(total(Scaled(np.arange(5, dtype=np.int16), 1.5), 5), "numba" in sys.modules)
"""
COMPILED = ["compiling the total kernel (first run only) ...", "15 True"]
LOADED = ["15 False"]


def start(folder, cache):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    return subprocess.Popen([sys.executable, folder / "program.py"], env=environment, stdout=subprocess.PIPE, text=True)


def output(process):
    return process.communicate()[0].splitlines()


def test_code_is_compiled_once_and_again_when_damaged_or_stale(tmp_path):
    cache = tmp_path / "cache"
    (tmp_path / "program.py").write_text(PROGRAM)
    racers = [start(tmp_path, cache) for _ in range(2)]
    outputs = [output(racer) for racer in racers]
    assert COMPILED in outputs and all(lines in (COMPILED, LOADED) for lines in outputs)
    (stored,) = (cache / "meshloom").iterdir()
    assert output(start(tmp_path, cache)) == LOADED

    stored.write_bytes(stored.read_bytes()[:-9])
    assert output(start(tmp_path, cache)) == COMPILED
    assert output(start(tmp_path, cache)) == LOADED

    (tmp_path / "program.py").write_text(PROGRAM.replace("* scaled.scale", "+ scaled.scale"))
    assert output(start(tmp_path, cache))[-1] == "17 True"


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    assert output(start(tmp_path, cache=tmp_path / "program.py")) == COMPILED


def test_a_kernel_that_can_raise_is_rejected(tmp_path):
    program = PROGRAM.replace("    result = 0.0", "    assert count > 0\n    result = 0.0")
    (tmp_path / "program.py").write_text(program)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    run = subprocess.run([sys.executable, tmp_path / "program.py"], env=environment, capture_output=True, text=True)
    assert "the kernel total may raise or allocate" in run.stderr


def test_a_strided_array_is_rejected():
    with pytest.raises(TypeError, match="contiguous"):
        annealing.settle(np.arange(4)[::2])


def test_the_kernels_stay_within_their_arrays(monkeypatch):
    """Machine code checks no bounds, so run the same functions interpreted, on a design that needs all of them."""
    calls = set()

    def interpreted(function):
        return lambda *arguments: calls.add(function.__name__) or function.__wrapped__(*arguments)

    for module, function in (
        (placer, annealing.settle),
        (placer, annealing.anneal),
        (maze, maze.reroute),
        (pathfinder, congestion_moves.relieve),
    ):
        monkeypatch.setattr(module, function.__name__, interpreted(function))
    monkeypatch.setattr(flow, "ATTEMPTS_FROM_A_START", [(1.0, 20)])
    target = load_target("plasticine", {"mesh.rows": 6, "mesh.cols": 6, "ag.count": 14, "links.vector": 1})
    design, grid = gemm_grid(target, 3, 4, 1, 2)
    start = {unit: (2 * row, 2 * col) for (row, col), unit in grid.items()}
    placed = place_and_route(design.units, design.nets, target.graph, seed=0, start=start)
    assert faults(placed, target.graph) == []
    assert len(calls) == 4
