"""PolyBench kernels written with NumPy's slices, beside the same kernels written as loops.

    python benchmarks/numpy_kernels.py [--simulate] [--size small] [--target TARGET] [KERNEL ...]

Cycles are modelled, unless --simulate, which also checks that the two forms leave the same arrays.
"""

import time
from statistics import geometric_mean

import numpy as np
from inputs import KERNELS
from loop_kernels import polybench_numpy
from loop_kernels.cases import CASES
from loop_nests import command_line

import meshloom

FUNCTIONS = {name: fn for name in CASES if hasattr(polybench_numpy, fn := name.replace("2mm", "two_mm"))}


def compare(name, size, target, simulate):
    """The cycles of the loops and of the slices, the CPU seconds to map the slices, and what there is to remark."""
    file, arguments, _ = CASES[name]
    args = arguments(size)
    loops, start = meshloom.compile(KERNELS / file, target, args=args), time.process_time()
    slices = meshloom.compile(polybench_numpy.__file__, target, fn=FUNCTIONS[name], args=args)
    seconds, remark = time.process_time() - start, slices.row.certificate.verdict
    if not simulate:
        return loops.row.modeled_cycles, slices.row.modeled_cycles, seconds, remark
    first, second = loops.simulate(), slices.simulate()
    agree = all(np.allclose(second.outputs[key], each, 1e-3, 1e-3) for key, each in first.outputs.items())
    return (
        first.cycles,
        second.cycles,
        seconds,
        f"{remark}, {'matches' if agree and second.matches_reference else 'DIFFERS'}",
    )


def main():
    asked, ratios = command_line(), []
    print("| kernel | cycles as loops | as NumPy | ratio | CPU seconds to map | |")
    for name in asked.names or FUNCTIONS:
        loops, slices, seconds, remark = compare(name, asked.size, asked.target, asked.simulate)
        print(f"| {name} | {loops:,} | {slices:,} | {slices / loops:.2f} | {seconds:.1f} | {remark} |", flush=True)
        ratios.append(slices / loops)
    within = sum(ratio <= 1.5 for ratio in ratios)
    print(
        f"{within} of {len(ratios)} are within 1.5x of their loops; the geometric mean is {geometric_mean(ratios):.2f}x"
    )


if __name__ == "__main__":
    main()
