"""Fits the RDU timing constants to runs of Stanford's Tungsten simulator, and gives the error that is left.

    python benchmarks/fit_rdu.py             the errors of the shipped constants
    python benchmarks/fit_rdu.py --fit       also searches for better ones, to copy into the target files
    python benchmarks/fit_rdu.py --held-out  also fits without some runs at a time, and predicts those

Each configuration is compiled once with its schedule pinned. A search then changes one constant at a time and asks the
model again.
"""

import argparse
from functools import cache
from operator import attrgetter
from statistics import mean
from typing import NamedTuple

import numpy as np
from inputs import ROOT, published_rows
from msgspec.structs import replace

import meshloom
from meshloom.pipeline.families import estimate

TARGET = "plasticine-ddr4"
GROUPS = {"dot, GEMM and loops": ("dot", "gemm", "loop"), "outer product and Q6": ("outer", "tpchq6")}
STEPS = {
    "dram.read_latency": (32, 8, 2),
    "dram.write_latency": (32, 8, 2),
    "dram.read_efficiency": (0.02, 0.005),
    "dram.write_efficiency": (0.02, 0.005),
    "timing.startup_cycles": (4, 1),
    "timing.handover_cycles": (16, 4, 1),
}
GUESS = dict(zip(STEPS, (100, 100, 0.9, 0.9, 0, 0), strict=True))
"""Where a fit that leaves runs out starts. The shipped constants would not do: they have seen every run."""


class Configuration(NamedTuple):
    kernel: str
    size: tuple[int, ...]
    tile: tuple[int, ...]
    lanes: int
    par: int

    @property
    def kind(self):
        return self.kernel if self.tile else "loop"


def published_runs():
    """Each run's configuration and cycles."""
    for row in published_rows("tungsten.csv"):
        size, tile = (tuple(int(side) for side in row[column].split("x") if side) for column in ("size", "tile"))
        yield Configuration(row["kernel"], size, tile, int(row["lanes"]), int(row["par"])), int(row["cycles"])


@cache
def compiled(configuration):
    kernel, size, tile, lanes, par = configuration
    pinned = {"lanes": lanes, "par": par}
    if kernel == "dot":
        return meshloom.compile(meshloom.Gemm(1, 1, *size), TARGET, tile_k=tile[0], dataflow="reduction", **pinned)
    if kernel == "gemm":
        gemm = meshloom.Gemm(*size, dtype="int32")
        return meshloom.compile(gemm, TARGET, tile=tile[0], tile_k=tile[0], dataflow="reduction", **pinned)
    if configuration.kind == "loop":
        loop = meshloom.load(ROOT / "examples/loops.lg", fn=kernel, args={"n": size[0]})
        return meshloom.compile(loop, TARGET, as_written=True, **pinned)
    random = np.random.default_rng(0)
    if kernel == "outer":
        args = {"a": random.random(size[0]), "b": random.random(size[1])}
    else:
        ranges = {"date": (8400, 9500), "quantity": (1, 51), "discount": (0, 11), "price": (900, 9000)}
        args = {name: random.integers(*span, size, np.int32) for name, span in ranges.items()}
    return meshloom.compile(ROOT / f"examples/{kernel}.py", TARGET, args=args, tile=tile, **pinned)


@cache
def target_with(*values):
    return meshloom.load_target(TARGET, dict(zip(STEPS, values, strict=True)))


@cache
def modelled(configuration, *values):
    return estimate(replace(compiled(configuration).design, target=target_with(*values))).modeled_cycles


def errors(runs, predict):
    """Each group's relative errors, where `predict` gives a configuration's cycles."""
    return {
        group: [abs(predict(each) / cycles - 1) for each, cycles in runs if each.kind in kinds]
        for group, kinds in GROUPS.items()
    }


def fit(runs, start):
    """Coordinate descent on the sum of the two groups' mean errors, each over its goal."""

    def loss(constants):
        try:
            first, second = errors(runs, lambda each: modelled(each, *constants.values())).values()
        except meshloom.BadInput:
            return np.inf
        return mean(first) / 0.02 + mean(second) / 0.06

    moves = [(key, sign * step) for key, steps in STEPS.items() for step in steps for sign in (1, -1)]
    best, least, improved = start, loss(start), True
    while improved:
        improved = False
        for key, step in moves:
            while (tried := loss(trial := best | {key: round(best[key] + step, 3)})) < least - 1e-4:
                best, least, improved = trial, tried, True
    return best


def held_out(runs, fold):
    """Each configuration's modelled cycles, with constants fitted to the runs of the other folds only."""

    @cache
    def without(left_out):
        return fit([(each, cycles) for each, cycles in runs if fold(each) != left_out], GUESS)

    return {each: modelled(each, *without(fold(each)).values()) for each, _ in runs}


def report(label, runs, cycles):
    for group, found in errors(runs, cycles.get).items():
        print(f"{group}, {label}: {mean(found):.1%} mean error, {max(found):.1%} at worst", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--held-out", action="store_true")
    options = parser.parse_args()
    runs = list(published_runs())
    results = {each: compiled(each) for each, _ in runs}
    simulated = {each: result.simulate().cycles for each, result in results.items()}
    for each, result in results.items():
        theirs = [cycles for other, cycles in runs if other == each]
        print(*each, f"Tungsten {theirs}, modelled {result.row.modeled_cycles}, simulated {simulated[each]}")
    report("modelled", runs, {each: result.row.modeled_cycles for each, result in results.items()})
    report("simulated", runs, simulated)
    if options.fit:
        shipped = meshloom.load_target(TARGET)
        print("fitted:", fit(runs, {key: attrgetter(key)(shipped) for key in STEPS}))
    if options.held_out:
        report("each configuration left out", runs, held_out(runs, lambda each: each))
        report("each kind of kernel left out", runs, held_out(runs, attrgetter("kind")))


if __name__ == "__main__":
    main()
