"""Whole networks: the time and memory of `map`, simulations beside onnxruntime, and real files.

    python benchmarks/networks.py [map] [limits] [sram] [simulate] [files]

Times are CPU seconds of the whole process and its workers. `limits`, `sram` and `files` need ../shared/data
beside the repository.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from inputs import ROOT, SHARED, rows_of
from processes import reported

TEMPLATE_SIZES = {"B": 4, "H": 128, "D": 64}
sys.path.insert(0, str(ROOT / "tests"))


def show(path, dims):
    report, seconds, megabytes = reported("map", path, *(f"--dim={name}={size}" for name, size in dims.items()))
    total, rows = report["total"], report["rows"]
    proved = sum(bool(row["certificate"]) for row in rows)
    print(
        f"{path.name:28} {proved:3}/{len(rows):<3} layers proved {total['macs']:>20,} multiply-adds "
        f"{total['cycles']:>16,} cycles {seconds:5.1f} s {megabytes:4.0f} MB",
        flush=True,
    )
    return total["macs"]


@contextmanager
def built(name):
    """A model is built in another process, so that this one stays small: a child starts with its parent's peak."""
    script = f"import sys; from support import models; models.{name}(sys.argv[1])"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.onnx")
        subprocess.run([sys.executable, "-c", script, path], cwd=ROOT / "tests", check=True)
        yield path


def time_maps():
    for name, dims in (("resnet18", {}), ("gpt2", {"batch": 1, "tokens": 1024})):
        with built(name) as path:
            show(path, dims)


def map_files():
    from support import models

    for path in sorted([*SHARED.glob("layers/*.csv"), *SHARED.glob("onnx/*.onnx")]):
        dims = TEMPLATE_SIZES if "template" in path.name else {}
        counted = models.listed_macs(path, dims) if path.suffix == ".csv" else models.counted_macs(path)
        if show(path, dims) != counted:
            raise SystemExit(f"{path.name}: an independent count gives {counted:,} multiply-adds")


def baseline(target):
    return [row for row in rows_of(SHARED / "models" / "baseline.csv") if row["target"] == target]


def mapped(row, *options):
    """The total of one of the baseline's networks at batch 1, and the seconds that it took."""
    dims = ["--dim=batch=1"] * (row["name"] in ("resnet50", "mobilenetv2"))
    path = SHARED / "models" / f"{row['name']}.onnx"
    report, seconds, _ = reported("map", path, f"--target={row['target']}", *dims, *options)
    return report["total"], seconds


def sram():
    """Their traffic over the compulsory on `plasticine`, with 64 times its SRAM."""
    for row in baseline("plasticine"):
        total, _ = mapped(row, "--dtype=fp32", "--set=pmu.kib=16384")
        print(f"{row['name']:12} {total['dram_bytes'] / int(row['compulsory_bytes']):5.2f}x", flush=True)


def limits():
    """Five networks at batch 1 beside their limits: the longer of their multiply-adds at the best legal rate, and of
    moving their weights, inputs and outputs once. baseline.csv has those, and the times of release 0.1.0."""
    for target, dtype in (("plasticine", "fp32"), ("sn40l", "bf16")):
        ratios = []
        for row in baseline(target):
            total, seconds = mapped(row, f"--dtype={dtype}")
            ratios.append(total["time_us"] / float(row["limit_us"]))
            print(
                f"{row['name']:12} {target:11} {total['time_us']:>9,.1f} us {ratios[-1]:6.2f}x its limit "
                f"{total['dram_bytes'] / int(row['compulsory_bytes']):7.2f}x its compulsory bytes {seconds:5.1f} s",
                flush=True,
            )
            if not total["certificate"] or total["time_us"] > 1.02 * float(row["time_us"]):
                raise SystemExit(f"{row['name']} is not proved, or is slower than the {row['time_us']} us of 0.1.0")
        print(f"geometric mean on {target}: {statistics.geometric_mean(ratios):.2f}x")


def simulate():
    import numpy as np
    from support import models

    import meshloom

    for name in ("small_cnn", "transformer_block", "resnet18"):
        with built(name) as path:
            result = meshloom.compile(path, "plasticine-sara")
            start = time.process_time()
            run = result.simulate()
            seconds = time.process_time() - start
            ((output, expected),) = models.runtime_outputs(path, run.inputs).items()
        error = np.abs(run.outputs[output] - expected).max() / np.abs(expected).max()
        print(
            f"{name:18} {result.total.cycles:>9,} cycles modelled {run.cycles:>9,} simulated "
            f"{error:.1e} from onnxruntime {seconds:5.1f} s",
            flush=True,
        )
        if not run.matches_reference or error > 1e-5:
            raise SystemExit(f"{name} does not match")


if __name__ == "__main__":
    parts = {"map": time_maps, "limits": limits, "sram": sram, "files": map_files, "simulate": simulate}
    for part in sys.argv[1:] or parts:
        parts[part]()
