"""CPU time and success of place and route on synthetic GEMM grids, over ten seeds, with the kernels cached."""

import sys
from pathlib import Path
from statistics import median
from time import process_time

from meshloom.pnr import Unroutable, grid_start, place_and_route
from meshloom.target.load import load_target

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.netlists import faults, gemm_grid

SEEDS = 10
GRIDS = {
    "plasticine": [(1, 1, 1, 2), (4, 16, 1, 2), (8, 8, 1, 2), (16, 4, 1, 2), (7, 9, 1, 2)],
    "plasticine-sara": [(20, 10, 1, 1), (12, 12, 2, 3), (14, 14, 2, 3), (10, 20, 2, 3), (20, 10, 2, 3)],
    "sn40l": [(26, 40, 1, 1)],
}


def main():
    for name, shapes in GRIDS.items():
        target = load_target(name)
        graph = target.graph
        for rows, cols, a_streams, b_streams in shapes:
            design, grid = gemm_grid(target, rows, cols, a_streams, b_streams)
            seconds, routed = [], 0
            for seed in range(SEEDS):
                began = process_time()
                try:
                    start = grid_start(design.units, design.nets, graph, grid)
                    placed = place_and_route(design.units, design.nets, graph, seed=seed, start=start)
                except Unroutable:
                    placed = None
                seconds.append(process_time() - began)
                routed += placed is not None and not faults(placed, graph)
            shape = f"{rows}x{cols}, {a_streams}+{b_streams} streams, {len(design.units)} units"
            print(f"{name:16} {shape:34} routed {routed}/{SEEDS}  median {1000 * median(seconds):6.0f} ms")


if __name__ == "__main__":
    main()
