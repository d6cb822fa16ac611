"""Fits the Tensix targets' timing constants to Tenstorrent's published measurements, and reports the error.

    python benchmarks/fit_tensix.py            the error of the shipped constants, and the gain of a free blocking
    python benchmarks/fit_tensix.py --write    fits them again and rewrites the two presets
    python benchmarks/fit_tensix.py --held-out fits without one kind of run at a time, and predicts it

The NOC table gives the rates and latencies directly. The matmul runs give the rest, by a search that minimises the
mean error of the model on the schedule that each run used.
"""

import argparse
import re
from math import log
from statistics import geometric_mean, mean, median
from typing import NamedTuple

from inputs import published_rows
from msgspec.structs import replace

from meshloom.cost.tensix import estimate
from meshloom.cost.tensix.model import product_cost
from meshloom.cost.tensix.problem import TensixProblem
from meshloom.design.tensix import TensixSchedule
from meshloom.ir.gemm import Gemm
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.mapping.tensix import map_gemm
from meshloom.target.load import PRESETS, load_target
from meshloom.target.tensix import TILE

CARDS = {"wormhole": "n150", "blackhole": "p150"}
LONG_US = 50

START = {
    "core.unpack_bytes_per_cycle": 128.0,
    "core.unpack_exposed": 0.1,
    "core.subblock_cycles": 30.0,
    "noc.issue_cycles": 40.0,
    "noc.multicast_cycles": 400.0,
    "timing.sustained_clock": 0.95,
    "timing.launch_cycles": 2000.0,
}
"""The constants that the matmul runs decide. One that they leave open stays near its start."""
PULL_TO_START = 5e-4


class Run(NamedTuple):
    gemm: Gemm
    options: Options
    schedule: TensixSchedule
    time_us: float
    math_cycles: float

    @property
    def mesh(self):
        return {"mesh.rows": self.schedule.team[0], "mesh.cols": self.schedule.team[1]}


def published_runs(chip):
    return [_run(row) for row in published_rows("tenstorrent_gemm.csv") if row["card"] == CARDS[chip]]


def _run(row):
    """ttnn sends A on NOC 1 and B on NOC 0, and exchanges them in the right half of the grid."""

    def numbers(*columns):
        return tuple(int(row[column]) for column in columns)

    grid, block = numbers("grid_y", "grid_x"), numbers("out_block_h", "out_block_w")
    subblock, chunk, fidelity = numbers("subblock_h", "subblock_w"), int(row["in0_block_w"]), row["fidelity"].lower()
    options = Options(
        tile=(block[0] * TILE, block[1] * TILE),
        tile_k=chunk * TILE,
        subblock=subblock,
        fidelity=fidelity,
        acc="native",
        tier={name: "sram" for name, column in (("A", "in0"), ("B", "in1"), ("C", "out")) if row[column] != "DRAM"},
    )
    swap_from = grid[1] // 2 + 1
    schedule = TensixSchedule(
        grid, 1, grid, block, chunk, subblock, 1, 0, swap_from, fidelity, Precision.Bf16, "packer"
    )
    gemm = Gemm(*numbers("M", "N", "K"), dtype=row["dtype"])
    return Run(gemm, options, schedule, float(row["time_ns"]) / 1000, float(row["math_kernel_cycles"]))


def fit_noc(chip):
    """Rates from long trains of tile-sized transfers, and latencies from single ones."""
    rows = [row for row in published_rows("tenstorrent_noc.csv") if row["arch"] == chip]
    cores = load_target(chip).cores

    def cycles(pattern, memory, transactions, size, noc=None):
        wanted = [row for row in rows if (row["pattern"], row["memory"]) == (pattern, memory)]
        wanted = [row for row in wanted if int(row["num_transactions"]) == transactions and noc in (None, row["noc"])]
        return mean(float(row[f"cycles_{size}B"]) for row in wanted)

    def dram_rates(pattern):
        trains = [(count, size) for count in (64, 256) for size in (1024, 2048)]
        return [
            median(
                cores * count * size / cycles(pattern, "DRAM_interleaved", count, size, noc) for count, size in trains
            )
            for noc in "01"
        ]

    link = 256 * 8192 / cycles("ONE_TO_ONE", "L1", 256, 8192)
    return {
        "noc.bytes_per_cycle": link,
        "noc.l1_latency": cycles("ONE_FROM_ONE", "L1", 1, 2048) - 2048 / link,
        "dram.latency": cycles("ONE_FROM_ALL", "DRAM_interleaved", 1, 2048) - 2048 / link,
        "dram.read_bytes_per_cycle": dram_rates("ALL_FROM_ALL"),
        "dram.write_bytes_per_cycle": dram_rates("ALL_TO_ALL"),
    }


def with_constants(target, constants):
    for key, value in constants.items():
        group, field = key.split(".")
        target = replace(target, **{group: replace(getattr(target, group), **{field: value})})
    return target


def modelled(run, target):
    return product_cost(TensixProblem.of(run.gemm, run.options.tier), target, run.schedule)


def time_error(run, target):
    return modelled(run, target).cycles / target.sustained_ghz / 1000 / run.time_us - 1


def fit_matmul(target, runs):
    """Where C stays in L1 the math thread runs for the whole kernel, so its cycles tell the clock from the work."""

    def loss(constants):
        trial = with_constants(target, constants)
        errors = [abs(time_error(run, trial)) for run in runs]
        for run in runs:
            if "C" in run.options.tier:
                errors.append(abs((modelled(run, trial).cycles - trial.timing.launch_cycles) / run.math_cycles - 1))
        return mean(errors) + PULL_TO_START * sum(log(constants[key] / START[key]) ** 2 for key in START)

    def moved(constants, changes):
        found = constants | {key: constants[key] * factor for key, factor in changes}
        return found | {key: min(1.0, found[key]) for key in ("timing.sustained_clock", "core.unpack_exposed")}

    best, least, step = dict(START), loss(START), 1.5
    while step > 1.002:
        singles = [(key, factor) for key in START for factor in (step, 1 / step)]
        pairs = [[one, other] for one in singles for other in singles if one[0] < other[0]]
        before = least
        for changes in [[single] for single in singles] + pairs:
            if (value := loss(trial := moved(best, changes))) < least:
                best, least = trial, value
        if before - least < 1e-5:
            step **= 0.5
    return best


def write(chip, constants):
    path = PRESETS / f"{chip}.toml"
    text = path.read_text()
    for key, value in constants.items():
        group, field = key.split(".")
        shown = [float(f"{each:.3g}") for each in value] if isinstance(value, list) else float(f"{value:.3g}")
        text = re.sub(rf"(?ms)(^\[{group}\]$.*?^{field} = )[^\n]*", rf"\g<1>{shown}", text, count=1)
        print(f"{chip} {key} = {shown}")
    path.write_text(text)


def mapped_us(run, chip, options):
    target = load_target(chip, run.mesh)
    return estimate(map_gemm(run.gemm, target, options)).modeled_cycles / target.sustained_ghz / 1000


def roofline_us(run, chip):
    target = load_target(chip, run.mesh)
    return run.gemm.macs / target.peak_at(run.options.fidelity) / target.clock_ghz / 1000


def report(chip, verbose):
    """Goes through the mapper as a user does: the options pin the blocking, and it chooses the grid and the NOCs."""
    runs = published_runs(chip)
    pinned = [mapped_us(run, chip, run.options) for run in runs]
    free = [mapped_us(run, chip, replace(run.options, tile=None, tile_k=None, subblock=None)) for run in runs]
    errors = [time / run.time_us - 1 for run, time in zip(runs, pinned, strict=True)]
    gains = [time / better for time, better in zip(pinned, free, strict=True)]
    for run, error, gain in zip(runs, errors, gains, strict=True) if verbose else ():
        own = time_error(run, load_target(chip))
        name = f"{run.gemm.name} {run.gemm.dtype} {run.options.fidelity}"
        print(f"  {name:38}{run.time_us:11.1f} us  pinned {error:+6.1%}  with ttnn's NOCs {own:+6.1%}  gain {gain:.2f}")
    long = [abs(error) for run, error in zip(runs, errors, strict=True) if run.time_us >= LONG_US]
    short = [abs(error) for run, error in zip(runs, errors, strict=True) if run.time_us < LONG_US]
    as_run = mean(abs(time_error(run, load_target(chip))) for run in runs if run.time_us >= LONG_US)
    roofline = mean(abs(roofline_us(run, chip) / run.time_us - 1) for run in runs if run.time_us >= LONG_US)
    print(
        f"{chip}: mean error {mean(long):.1%} on {len(long)} runs of {LONG_US} us or more (worst {max(long):.1%}, "
        f"with ttnn's NOCs {as_run:.1%}, roofline {roofline:.1%}), {mean(short):.1%} on {len(short)} shorter; "
        "a free blocking is modelled "
        f"{geometric_mean(gains):.3f}x faster (least {min(gains):.3f}, most {max(gains):.3f})"
    )


def held_out(chip):
    target, runs = load_target(chip), published_runs(chip)
    for kind in sorted({(run.gemm.dtype, run.options.fidelity) for run in runs}):
        unseen = [run for run in runs if (run.gemm.dtype, run.options.fidelity) == kind]
        fitted = with_constants(target, fit_matmul(target, [run for run in runs if run not in unseen]))
        error = mean(abs(time_error(run, fitted)) for run in unseen if run.time_us >= LONG_US)
        print(f"{chip}: fitted without {' '.join(kind)}, its long runs are off by {error:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="a line for each run")
    options = parser.parse_args()
    for chip in CARDS:
        if options.write:
            constants = fit_noc(chip)
            target = with_constants(load_target(chip), constants)
            write(chip, constants | fit_matmul(target, published_runs(chip)))
        elif options.held_out:
            held_out(chip)
        else:
            report(chip, options.verbose)


if __name__ == "__main__":
    main()
