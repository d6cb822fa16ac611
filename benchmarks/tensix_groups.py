"""The figures of fused groups and whole networks on Wormhole, which docs/tenstorrent.md quotes.

With --simulate, it compares the model with the simulator instead: on small convolutions, and on ResNet-50's layers.
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import mean

import numpy as np
from processes import reported

import meshloom
from meshloom.cost.tensix import estimate
from meshloom.sim.run import run

ROOT = Path(__file__).resolve().parents[1]
MODELS = ROOT.parent / "shared" / "data" / "models"
HEADS = "float32[8,2048,128]"
OPTIONS = {
    "attention": "--dim seq=2048",
    "attention_causal": "--dim seq=2048",
    "llama8b_decode": "--dim batch=1,past=1023,total=1024 --dtype bfp8",
    "mobilenetv2": "--dim batch=10 --dtype bfp8",
    "resnet50": "--dim batch=16 --dtype bfp8",
}
BATCHES = {"mobilenetv2": 10, "resnet50": 16}
CONVOLUTIONS, SEED = 60, 1
"""The model was tuned on the convolutions of seeds 0 and 2."""


def mapped(*arguments, chip="wormhole"):
    """The report, and the CPU seconds and megabytes that it took."""
    return reported("map", *map(str, arguments), "-t", chip)


def modelled():
    (row,) = mapped("gemm:32x14336x4096", "--dtype", "A=bf16,B=bfp8")[0]["rows"]
    print(f"gemm:32x14336x4096 with bfp8 weights moves {row['dram_bytes'] / row['time_us'] / 1e3:.0f} GB/s")
    (row,) = mapped("gemm:32x256x14336")[0]["rows"]
    print(f"gemm:32x256x14336 takes {row['modeled_cycles'] / row['lower_bound_cycles']:.2f} times its bound")
    (row,) = mapped(ROOT / "examples/attention.py", *(f"--arg={name}={HEADS}" for name in "qkv"))[0]["rows"]
    print(f"attention moves {row['dram_bytes'] / (4 * 2 * 8 * 2048 * 128):.2f} times its compulsory bytes")
    for path in sorted(MODELS.glob("*.onnx")):
        report, seconds, _ = mapped(path, *OPTIONS.get(path.stem, "").split())
        rate = BATCHES.get(path.stem, 0) / report["total"]["time_us"] * 1e6
        print(f"{path.stem}: mapped in {seconds:.1f} CPU s" + f"; {rate:,.0f} images a second" * bool(rate))
    if MODELS.exists():
        for chip, *options in (("wormhole", "--fidelity=lofi"), ("blackhole",)):
            report, _, _ = mapped(MODELS / "resnet50.onnx", *OPTIONS["resnet50"].split(), *options, chip=chip)
            rate = BATCHES["resnet50"] / report["total"]["time_us"] * 1e6
            print(f"resnet50 on {' '.join([chip, *options])}: {rate:,.0f} images a second")


def both_times(design):
    """Each call's modelled and simulated cycles. Equal calls are simulated once, on zeros, which take as long."""
    parts, counts = {id(part): part for _, part in design.calls}, Counter(id(part) for _, part in design.calls)
    for key, part in parts.items():
        zeros = {tensor.name: np.zeros(tensor.shape) for tensor in part.tensors}
        yield from [(estimate(part.rewritten).modeled_cycles, run(part, zeros).cycles)] * counts[key]


def compared(what, times):
    errors = [modelled / simulated - 1 for modelled, simulated in times]
    print(f"{what}: off by {mean(map(abs, errors)):.1%} in the mean, from {min(errors):+.0%} to {max(errors):+.0%}")


def small_convolution(rng, folder):
    taps, stride = rng.choice([1, 3, 3, 5, 7]), rng.choice([1, 1, 2])
    side, channels = rng.choice([7, 14, 16, 28, 32, 56]) + taps - 1, rng.choice([3, 16, 24, 32, 64, 128])
    layer = side, side, taps, taps, channels, rng.choice([16, 32, 48, 64, 128]), stride
    (path := folder / "list.csv").write_text(f"name,H,W,R,S,C,filters,stride\nconv,{','.join(map(str, layer))}\n")
    design = meshloom.compile(meshloom.load(path, dtype=rng.choice(["bf16", "bfp8"])), "wormhole").design
    return tuple(map(sum, zip(*both_times(design), strict=True)))


def simulated():
    with tempfile.TemporaryDirectory() as folder:
        rng = random.Random(SEED)
        compared("small convolutions", [small_convolution(rng, Path(folder)) for _ in range(CONVOLUTIONS)])
    for fidelity in (None, "lofi") if MODELS.exists() else ():
        job = meshloom.load(MODELS / "resnet50.onnx", dims={"batch": BATCHES["resnet50"]}, dtype="bfp8")
        design = meshloom.compile(job, "wormhole", fidelity=fidelity).design
        compared(f"ResNet-50's layers at {fidelity or 'the default fidelity'}", times := list(both_times(design)))
        seconds = sum(simulated for _, simulated in times) / design.target.sustained_ghz / 1e9
        print(f"resnet50: {BATCHES['resnet50'] / seconds:,.0f} images a second in the simulator")


if __name__ == "__main__":
    simulated() if "--simulate" in sys.argv else modelled()
