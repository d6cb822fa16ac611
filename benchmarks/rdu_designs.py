"""How good the RDU designs are: against the published cycles, against the roofline, and as the chip grows.

Run it from the repository root. The DeepBench part needs that list at ../shared/data/layers.
"""

import csv
import sys
from pathlib import Path
from statistics import geometric_mean

import meshloom

ROOT = Path(__file__).parents[1]
DEEPBENCH = ROOT.parent / "shared/data/layers/deepbench_gemm.csv"

# The LOGOS project's Plasticine report: modelled by its authors, and the same on both meshes.
PUBLISHED_GEMMS = {"gemm:640x640x640": 623_051, "gemm:2048x1024x512": 2_098_187}
PUBLISHED_LOOPS = {
    "sum": ({"n": 1000}, 6999),
    "affine": ({"n": 30}, 209),
    "affine_deep": ({"n": 20}, 139),
    "mul_chain": ({"n": 12}, 83),
    "no_carry": ({"n": 1000}, 1005),
    "select": ({"n": 1000}, 6999),
    "argmax": ({"x": 3}, 895),
}
GROWTH = {
    "plasticine": [{"mesh.rows": 18}, {"mesh.cols": 10}, {"mesh.rows": 32, "mesh.cols": 16}, {"links.vector": 3}, {"dram.gbps": 56}, {"dram.gbps": 200}],
    "plasticine-sara": [{"mesh.rows": 22}, {"links.vector": 3}, {"dram.gbps": 2000}],
}  # fmt: skip
GROWN_SHAPES = [
    "1x1x1024",
    "37x53x101",
    "64x64x64",
    "128x1500x1280",
    "640x640x640",
    "1x4096x4096",
    "1000x17x3001",
    "4096x4096x4096",
]


def simulated(workload, target, **options):
    run = meshloom.compile(workload, target, **options).simulate()
    assert run.matches_reference and run.row.certificate
    return run.cycles


def published():
    for shape, cycles in PUBLISHED_GEMMS.items():
        for dataflow in (None, "reduction"):
            for target in ("plasticine", "plasticine-sara"):
                ours = simulated(shape, target, dataflow=dataflow)
                print(f"{shape} {target} {dataflow or 'free'}: {ours:,} simulated cycles, {cycles / ours:.1f}x fewer")
    ratios = []
    for name, (args, cycles) in PUBLISHED_LOOPS.items():
        ours = simulated(meshloom.load(ROOT / "examples/loops.lg", fn=name, args=args), "plasticine")
        ratios.append(cycles / ours)
        print(f"{name}: {ours:,} simulated cycles, {ratios[-1]:.2f}x fewer")
    print(f"seven loops: {geometric_mean(ratios):.2f}x fewer in geometric mean")


def roofline():
    row = meshloom.compile("gemm:4096x4096x4096").row
    print(
        f"4096^3 on plasticine: {row.dram_bytes / 1e6:.0f} MB, {row.modeled_cycles / row.lower_bound_cycles:.3f}x its bound"
    )
    row = meshloom.compile(meshloom.Gemm(8192, 8192, 8192, dtype="bf16"), "sn40l").row
    print(f"8192^3 in bf16 on sn40l: {row.pct_of_peak:.1f}% of peak, modelled")
    if not DEEPBENCH.exists():
        print("DeepBench: skipped, its list is absent")
        return
    with DEEPBENCH.open() as file:
        shapes = {
            (*(int(each[key]) for key in "mnk"), each["a_t"] == "true", each["b_t"] == "true")
            for each in csv.DictReader(file)
        }
    ratios = {}
    for m, n, k, a_t, b_t in sorted(shapes):
        bound = max(m * n * k / 2048, 4 * (m * k + k * n + m * n) / 51.2)
        cycles = meshloom.compile(meshloom.Gemm(m, n, k, transpose_a=a_t, transpose_b=b_t)).row.modeled_cycles
        ratios[m, n, k, a_t, b_t] = cycles / bound, bound
    worst = sorted(((ratio, shape) for shape, (ratio, bound) in ratios.items() if bound > 10_000), reverse=True)[:3]
    mean = geometric_mean(ratio for ratio, _ in ratios.values())
    print(f"DeepBench, {len(ratios)} shapes: {mean:.3f}x the roofline in geometric mean; worst {worst}")


def growth():
    slower = checked = 0
    for target, changes in GROWTH.items():
        for shape in GROWN_SHAPES:
            before = meshloom.compile(f"gemm:{shape}", target).row.modeled_cycles
            for change in changes:
                after = meshloom.compile(f"gemm:{shape}", target, set=change).row.modeled_cycles
                checked += 1
                if after > before + max(50, 0.02 * before):
                    slower += 1
                    print(f"slower: {shape} on {target} with {change}: {before:,} -> {after:,}")
    print(f"a larger chip was slower in {slower} of {checked} cases")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("published", "roofline", "growth"):
        {"published": published, "roofline": roofline, "growth": growth}[part]()
