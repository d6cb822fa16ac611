"""Times whole Tensix commands, and compares the model with the simulator on seeded shapes."""

import random
from statistics import mean

from processes import reported

import meshloom

COMMANDS = (
    "map gemm:8192x8192x8192 -t wormhole",
    "map gemm:8192x8192x8192 -t blackhole --set mesh.cols=13",
    "simulate gemm:1024x1024x1024 -t wormhole",
)
SHAPES = 80
SEED = 2
"""The model was tuned on the shapes of seeds 0 and 1."""


def model_error(rng):
    m, n, k = (int(2 ** rng.uniform(4, 11)) for _ in range(3))
    batch = rng.choice([1, 1, 4, 12, 64]) if m * n * k < 2 * 10**7 else 1
    gemm = meshloom.Gemm(m, n, k, batch, dtype=rng.choice(["bf16", "bf16", "bfp8", "int8"]), bias=rng.random() < 0.2)
    result = meshloom.compile(gemm, target=rng.choice(["wormhole", "blackhole"]))
    simulation = result.simulate().row.simulation
    assert simulation.matches_reference and result.row.certificate.rechecked
    return abs(result.row.modeled_cycles / simulation.cycles - 1)


def main():
    for command in COMMANDS:
        seconds = min(reported(*command.split())[1] for _ in range(2))
        print(f"{seconds:5.2f} CPU s  meshloom {command}")
    rng = random.Random(SEED)
    errors = [model_error(rng) for _ in range(SHAPES)]
    print(f"model against simulator on {SHAPES} shapes: {mean(errors):.1%} in the mean, {max(errors):.1%} at worst")


if __name__ == "__main__":
    main()
