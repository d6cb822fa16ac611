"""The seven loops and the examples on an RDU: simulated and modelled cycles, and CPU time.

    python benchmarks/kernels.py [TARGET] [ELEMENTS]

The roofline is the time that the DRAM takes to move each argument and each result once.
"""

import sys
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.kernels import target_named, trial
from support.programs import EXAMPLES, PUBLISHED_CYCLES, example, seven_loop

from meshloom.sim.run import run
from meshloom.verify import certify


def seven_loops(target):
    print("| loop | published | simulated | modelled | instances x lanes | II |")
    gains = []
    for name, published in PUBLISHED_CYCLES.items():
        found = trial(*seven_loop(name)[:2], target)
        gains.append(published / found.run.cycles)
        shape = f"{found.schedule.par} x {found.schedule.lanes} | {max(stage.ii for stage in found.model.stages)}"
        print(f"| {name} | {published:,} | {found.run.cycles:,} | {found.model.modeled_cycles:,} | {shape} |")
    print(f"{geometric_mean(gains):.2f}x fewer cycles in geometric mean, {min(gains):.3f}x at worst\n")


def examples(target, elements):
    print("| example | simulated | model error | over the roofline | instances x lanes | verdict | simulation, CPU s |")
    for name in EXAMPLES:
        found = trial(*example(name, elements), target)
        start = time.process_time()
        run(found.design, found.args)
        seconds, cycles = time.process_time() - start, found.run.cycles
        moved = [*found.args.values(), *found.run.outputs.values()]
        roofline = sum(each.nbytes for each in moved if isinstance(each, np.ndarray)) / target_named(target).dram.gbps
        shapes = ", ".join(f"{phase.schedule.par} x {phase.schedule.lanes}" for phase in found.design.phases)
        figures = f"{cycles:,} | {found.model.modeled_cycles / cycles - 1:+.1%} | {cycles / roofline:.2f}x"
        print(f"| {name} | {figures} | {shapes} | {certify(found.design).verdict} | {seconds:.2f} |")


def main(target="plasticine", elements=1_000_000):
    seven_loops(target)
    examples(target, int(elements))


if __name__ == "__main__":
    main(*sys.argv[1:])
