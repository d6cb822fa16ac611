"""PolyBench and MachSuite kernels, written as plain loops, against their rooflines and release 0.1.0.

    python benchmarks/loop_nests.py [--simulate] [--size small] [--target TARGET] [KERNEL ...]

The roofline is max(operations / 2,048, compulsory bytes / 51.2) cycles, which ignores dependences. It and the cycles of
0.1.0, in loop_kernels/baseline.csv, are for the medium size on plasticine. Cycles are modelled, unless --simulate.
"""

import argparse
import sys
import time
from statistics import geometric_mean, median

from inputs import KERNELS, rows_of
from loop_kernels.cases import CASES

import meshloom


def measure(name, size, target, simulate):
    """Cycles, the CPU seconds to map and prove, and what there is to remark."""
    file, arguments, _ = CASES[name]
    args, start = arguments(size), time.process_time()
    result = meshloom.compile(KERNELS / file, target, args=args)
    seconds, cycles = time.process_time() - start, result.row.modeled_cycles
    remarks = [result.row.certificate.verdict if result.row.certificate else "NOT PROVED"]
    if simulate:
        run = result.simulate()
        remarks += ["matches" if run.matches_reference else "DIFFERS", f"model {cycles / run.cycles - 1:+.1%}"]
        cycles = run.cycles
    return cycles, seconds, ", ".join(remarks + [step.kind for step in result.design.rewrites])


def command_line():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--size", default="medium")
    parser.add_argument("--target", default="plasticine")
    return parser.parse_args()


def main():
    asked = command_line()
    rows = [row for row in rows_of(KERNELS / "baseline.csv") if row["name"] in (asked.names or CASES)]
    print("| kernel | cycles | over the roofline | fewer than 0.1.0 | CPU seconds to map | |")
    suites, times = {}, []
    for row in rows:
        cycles, seconds, remarks = measure(row["name"], asked.size, asked.target, asked.simulate)
        over, gain = cycles / int(row["roofline_cycles"]), int(row["cycles"]) / cycles
        print(f"| {row['name']} | {cycles:,} | {over:.1f}x | {gain:.2f}x | {seconds:.1f} | {remarks} |", flush=True)
        suites.setdefault(row["suite"], []).append((over, gain))
        times.append(seconds)
    for suite, figures in suites.items():
        over, gain = map(geometric_mean, zip(*figures, strict=True))
        print(f"{suite}: {over:.1f}x over the roofline, and {gain:.1f}x fewer cycles than 0.1.0, in geometric mean")
    print(f"CPU seconds to map: {median(times):.1f} for the median kernel, {max(times):.1f} for the slowest")


if __name__ == "__main__":
    sys.exit(main())
