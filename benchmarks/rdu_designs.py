"""How good the RDU designs are: against the published cycles, the roofline and the simulator, and as the chip grows.

    python benchmarks/rdu_designs.py [published] [roofline] [model] [growth] [sizes] [--seed N] [--count N]

The DeepBench figures need that list at ../shared/data/layers. `--count` is of random products for each target.
"""

import argparse
import sys
import time
from collections import defaultdict
from itertools import pairwise
from random import Random
from statistics import geometric_mean, mean

import rdu_designs_cases as cases
from inputs import ROOT, SHARED, rows_of

import meshloom

sys.path.insert(0, str(ROOT / "tests"))

from support.programs import PUBLISHED_CYCLES, SEVEN_LOOPS

DEEPBENCH = SHARED / "layers/deepbench_gemm.csv"

# The LOGOS project's Plasticine report: modelled by its authors, and the same on both meshes.
PUBLISHED_GEMMS = {"gemm:640x640x640": 623_051, "gemm:2048x1024x512": 2_098_187}
TARGETS = ("plasticine", "plasticine-sara")


def simulated(workload, target, **options):
    run = meshloom.compile(workload, target, **options).simulate()
    assert run.matches_reference and run.row.certificate
    return run.cycles


def published():
    for shape, cycles in PUBLISHED_GEMMS.items():
        for dataflow in (None, "reduction"):
            for target in TARGETS:
                ours = simulated(shape, target, dataflow=dataflow)
                print(f"{shape} {target} {dataflow or 'free'}: {ours:,} simulated cycles, {cycles / ours:.1f}x fewer")
    ratios = []
    for name, cycles in PUBLISHED_CYCLES.items():
        args, _ = SEVEN_LOOPS[name]
        ours = simulated(meshloom.load(ROOT / "examples/loops.lg", fn=name, args=args), "plasticine")
        ratios.append(cycles / ours)
        print(f"{name}: {ours:,} simulated cycles, {ratios[-1]:.2f}x fewer")
    print(f"seven loops: {geometric_mean(ratios):.2f}x fewer in geometric mean")


def roofline():
    row = meshloom.compile("gemm:4096x4096x4096").row
    over = row.modeled_cycles / row.lower_bound_cycles
    print(f"4096^3 on plasticine: {row.dram_bytes / 1e6:.0f} MB, {over:.3f}x its bound")
    row = meshloom.compile(meshloom.Gemm(8192, 8192, 8192, dtype="bf16"), "sn40l").row
    print(f"8192^3 in bf16 on sn40l: {row.pct_of_peak:.1f}% of peak, modelled")
    if not DEEPBENCH.exists():
        print("DeepBench: skipped, its list is absent")
        return
    shapes = {
        (*(int(each[key]) for key in "mnk"), each["a_t"] == "true", each["b_t"] == "true")
        for each in rows_of(DEEPBENCH)
    }
    ratios = {}
    for m, n, k, a_t, b_t in sorted(shapes):
        bound = max(m * n * k / 2048, 4 * (m * k + k * n + m * n) / 51.2)
        cycles = meshloom.compile(meshloom.Gemm(m, n, k, transpose_a=a_t, transpose_b=b_t)).row.modeled_cycles
        ratios[m, n, k, a_t, b_t] = cycles / bound, bound
    worst = sorted(((ratio, shape) for shape, (ratio, bound) in ratios.items() if bound > 10_000), reverse=True)[:3]
    typical = geometric_mean(ratio for ratio, _ in ratios.values())
    print(f"DeepBench, {len(ratios)} shapes: {typical:.3f}x the roofline in geometric mean; worst {worst}")


def model(seed, count):
    """The model against the simulator. An error counts where it is over 50 cycles."""
    for target in TARGETS:
        random = Random(f"{seed} {target}")
        errors = defaultdict(list)
        for index in range(count):
            kind = cases.KINDS[index % len(cases.KINDS)]
            gemm, options = cases.product(kind, random)
            try:
                run = meshloom.compile(gemm, target, **options).simulate()
            except meshloom.Refused as refusal:
                print(f"refused: {cases.name(gemm, options)} on {target}: {refusal.message}")
                continue
            assert run.matches_reference and run.row.certificate
            gap = run.row.modeled_cycles - run.cycles
            errors[kind].append((abs(gap) / run.cycles, abs(gap) > max(50, 0.05 * run.cycles)))
            if errors[kind][-1][1]:
                print(
                    f"{gap / run.cycles:+.1%} of {run.cycles:,} cycles: {kind} {cases.name(gemm, options)} on {target}"
                )
        errors["all"] = [each for found in errors.values() for each in found]
        for kind, found in errors.items():
            beyond = [error for error, counts in found if counts]
            print(
                f"{target}, {kind}: {mean(error for error, _ in found):.1%} mean error; {len(beyond)} of {len(found)} "
                f"beyond 5% and 50 cycles{f', at worst {max(beyond):.1%}' if beyond else ''}",
                flush=True,
            )


def growth(seed, count):
    """Each product on a random chip, which then grows by one step after another."""
    slower = checked = 0
    for target in TARGETS:
        random = Random(f"{seed} {target}")
        for _ in range(count // 4):
            gemm, before = cases.any_size(random), None
            for chip in cases.growing(meshloom.load_target(target), random):
                cycles = meshloom.compile(gemm, target, set=chip).row.modeled_cycles
                checked += before is not None
                if before and cycles > before[0] + max(50, 0.02 * before[0]):
                    slower += 1
                    print(f"{cycles / before[0] - 1:.1%} slower: {gemm.name} on {target}, {before} -> {cycles, chip}")
                before = cycles, chip
    print(f"a larger chip was slower in {slower} of {checked} steps")


def sizes():
    """CPU seconds of mapping and of simulating, in this process, as each kind of product grows."""
    for target in (*TARGETS, "plasticine-ddr4", "sn40l", "sn50"):
        for label, products in cases.SCALED.items():
            print(
                f"{target}, {label}: {'; '.join(timed(gemm, target, options) for gemm, options in products)}",
                flush=True,
            )


def timed(gemm, target, options):
    times = [time.process_time()]
    try:
        result = meshloom.compile(gemm, target, **options)
        times.append(time.process_time())
        assert result.simulate().matches_reference
        ending = ""
    except meshloom.Refused:
        ending = " to refuse"
    times.append(time.process_time())
    return " + ".join(f"{end - start:.2f}" for start, end in pairwise(times)) + ending


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=140)
    given = parser.parse_args()
    parts = {
        "published": published,
        "roofline": roofline,
        "model": lambda: model(given.seed, given.count),
        "growth": lambda: growth(given.seed, given.count),
        "sizes": sizes,
    }
    if unknown := set(given.parts) - set(parts):
        parser.error(f"no part is called {min(unknown)}")
    for part in given.parts or parts:
        parts[part]()


if __name__ == "__main__":
    main()
