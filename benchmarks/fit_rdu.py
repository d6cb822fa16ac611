"""Fits the RDU timing constants to runs of Stanford's Tungsten simulator, and gives the error that is left.

    python benchmarks/fit_rdu.py          the errors of the shipped constants
    python benchmarks/fit_rdu.py --fit    also searches for better ones, to copy into the target files

The runs are the LOGOS project's, at ../shared/data/published/tungsten.json. Each is compiled once with its schedule
pinned; the search then changes one constant at a time and asks the model again.
"""

import json
import sys
from math import prod
from pathlib import Path
from statistics import mean

import numpy as np
from msgspec.structs import replace

import meshloom
from meshloom.pipeline.families import estimate

ROOT = Path(__file__).parents[1]
RUNS = ROOT.parent / "shared/data/published/tungsten.json"
TARGET = "plasticine-ddr4"
GROUPS = {"dot, GEMM and loops": ("dot", "gemm", "counted_loop"), "outer product and Q6": ("outer", "tpchq6")}
STEPS = {
    "dram.read_latency": (32, 8, 2),
    "dram.write_latency": (32, 8, 2),
    "dram.read_efficiency": (0.02, 0.005),
    "dram.write_efficiency": (0.02, 0.005),
    "timing.startup_cycles": (4, 1),
    "timing.handover_cycles": (16, 4, 1),
}


def compiled(kind, p):
    par = prod(value for key, value in p.items() if key.startswith(("op", "loop_")))
    pinned = {"lanes": p.get("ip", 1), "par": par}
    if kind == "dot":
        return meshloom.compile(meshloom.Gemm(1, 1, p["N"]), TARGET, tile_k=p["ts"], dataflow="reduction", **pinned)
    if kind == "gemm":
        gemm = meshloom.Gemm(p["M"], p["N"], p["K"], dtype="int32")
        return meshloom.compile(gemm, TARGET, tile=p["ts"], tile_k=p["ts"], dataflow="reduction", **pinned)
    if kind == "counted_loop":
        loop = meshloom.load(ROOT / "examples/loops.lg", fn=p["loop"], args={"n": p["n"]})
        return meshloom.compile(loop, TARGET, as_written=pinned == {"lanes": 1, "par": 1}, **pinned)
    random = np.random.default_rng(0)
    if kind == "outer":
        args = {"a": random.random(p["M"]), "b": random.random(p["N"])}
        return meshloom.compile(ROOT / "examples/outer.py", TARGET, args=args, tile=(p["ts1"], p["ts2"]), **pinned)
    ranges = {"date": (8400, 9500), "quantity": (1, 51), "discount": (0, 11), "price": (900, 9000)}
    args = {name: random.integers(*span, p["N"], np.int32) for name, span in ranges.items()}
    return meshloom.compile(ROOT / "examples/tpchq6.py", TARGET, args=args, tile=p["ts"], **pinned)


def errors(runs, cycles):
    return {
        group: mean(
            abs(ours / run["cycles"] - 1) for run, ours in zip(runs, cycles, strict=True) if run["kind"] in kinds
        )
        for group, kinds in GROUPS.items()
    }


def fit(runs, results):
    """Coordinate descent on the sum of the two groups' mean errors, each over its goal."""

    def loss(constants):
        try:
            target = meshloom.load_target(TARGET, constants)
        except meshloom.BadInput:
            return np.inf
        cycles = {
            key: estimate(replace(result.design, target=target)).modeled_cycles for key, result in results.items()
        }
        first, second = errors(runs, [cycles[configuration(run)] for run in runs]).values()
        return first / 0.02 + second / 0.06

    shipped = meshloom.load_target(TARGET)
    best = {key: getattr(getattr(shipped, key.split(".")[0]), key.split(".")[1]) for key in STEPS}
    moves = [(key, sign * step) for key, steps in STEPS.items() for step in steps for sign in (1, -1)]
    least, improved = loss(best), True
    while improved:
        improved = False
        for key, step in moves:
            while (tried := loss(trial := best | {key: round(best[key] + step, 3)})) < least - 1e-4:
                best, least, improved = trial, tried, True
    return best


def configuration(run):
    return run["kind"], *run["params"].items()


def main():
    if not RUNS.exists():
        print("Tungsten: skipped, its runs are absent")
        return
    runs = json.loads(RUNS.read_text())
    results = {key: compiled(key[0], dict(key[1:])) for key in dict.fromkeys(map(configuration, runs))}
    simulated = {key: result.simulate().cycles for key, result in results.items()}
    for key, result in results.items():
        theirs = [run["cycles"] for run in runs if configuration(run) == key]
        ours = f"modelled {result.row.modeled_cycles}, simulated {simulated[key]}"
        print(f"{key[0]} {dict(key[1:])}: Tungsten {theirs}, {ours}")
    for label, cycles in (
        ("modelled", {key: each.row.modeled_cycles for key, each in results.items()}),
        ("simulated", simulated),
    ):
        for group, error in errors(runs, [cycles[configuration(run)] for run in runs]).items():
            print(f"{group}: {error:.2%} mean error, {label}")
    if "--fit" in sys.argv:
        print("fitted:", fit(runs, results))


if __name__ == "__main__":
    main()
