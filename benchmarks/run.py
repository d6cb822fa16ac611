"""The speed of whole commands, beside ZigZag, SCALE-Sim and Stream and against fixed limits; then the Tungsten check.

    python benchmarks/run.py [map] [resnet] [swiglu] [simulate] [limits] [first] [tungsten]

A time is the CPU time of a process and its workers, with one BLAS thread. The exit code is 1 if a goal is missed.
Stream needs Python 3.12: put python3.12 on PATH, or name one in STREAM_PYTHON.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
from inputs import ROOT
from processes import Usage, meshloom, waited

SIZES = (128, 512, 1024, 4096)
REPEATS = 3
THREADS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def measured(command, folder, **variables):
    """Bytecode is cached for everyone, as in an ordinary install."""
    environment = os.environ | THREADS | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    log = folder / "log.txt"
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
        usage = waited(process)
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-2000:]}")
    return usage


def median(command, folder):
    """Of a few runs, so that one which fills a cache does not count."""
    return sorted(measured(command, folder) for _ in range(REPEATS))[REPEATS // 2]


def cube(size):
    return f"gemm:{size}x{size}x{size}"


def row(*cells, met):
    print(f"| {' | '.join(map(str, cells))} | {'met' if met else 'MISSED'} |", flush=True)
    return met


def beside(work, ours, peer, theirs, goal):
    ratio = theirs.seconds / ours.seconds
    return row(work, ours, f"{peer}: {theirs}", f"{ratio:.1f}x", f"{goal}x", met=ratio >= goal)


def within(work, ours, seconds, megabytes=None):
    goal = f"{seconds} s" + (f", {megabytes:,} MB" if megabytes else "")
    return row(work, ours, "", "", goal, met=ours.seconds < seconds and ours.megabytes < (megabytes or float("inf")))


def map_products(folder):
    for size in SIZES:
        ours, theirs = median(meshloom("map", cube(size)), folder), median(peers.zigzag_gemm(size, folder), folder)
        yield beside(f"`map` {size}³", ours, "ZigZag", theirs, 10)


def map_resnet(folder):
    ours = median(meshloom("map", peers.RESNET), folder)
    yield beside("`map` ResNet-18", ours, "ZigZag", measured(peers.zigzag_resnet(), folder), 10)


def map_swiglu(folder):
    if not (peers.is_installed("stream") or peers.interpreter("stream")):
        print("swiglu: skipped, because Stream needs Python 3.12. Put python3.12 on PATH, or set STREAM_PYTHON to one")
        return
    theirs = median(peers.stream_swiglu(), folder)
    for target in ("plasticine", "wormhole", "sn40l"):
        ours = median(meshloom("map", peers.SWIGLU, "-t", target), folder)
        yield beside(f"`map` SwiGLU on `{target}`", ours, "Stream", theirs, 2)


def simulate(folder):
    ours = median(meshloom("simulate", cube(512)), folder)
    yield beside("`simulate` 512³", ours, "SCALE-Sim", measured(peers.scalesim_gemm(512, folder), folder), 50)


def limits(folder):
    yield within("`--help`", median(meshloom("--help"), folder), 0.2)
    runs = [median(meshloom("map", cube(size)), folder) for size in SIZES]
    yield within(f"`map`, the worst of {SIZES[0]}³ to {SIZES[-1]}³", Usage(*map(max, *runs)), 1.5, 500)
    largest = meshloom("map", cube(8192), "-t", "sn40l", "--dtype", "bf16")
    yield within("`map` 8192³ in bf16 on `sn40l`", measured(largest, folder), 10)
    yield within("`simulate` 4096³", measured(meshloom("simulate", cube(4096)), folder), 60, 2000)


def first_run(folder):
    """From a read-only copy of the package that has no bytecode, with an empty cache."""
    install, cache = folder / "install", folder / "cache"
    shutil.copytree(ROOT / "src", install, ignore=shutil.ignore_patterns("__pycache__"))
    files = sorted(install.rglob("*"))
    for path in (install, *files):
        path.chmod(0o555)
    variables = {"PYTHONPATH": str(install), "XDG_CACHE_HOME": str(cache), "PYTHONDONTWRITEBYTECODE": "1"}
    usage = measured(meshloom("simulate", cube(640)), folder, **variables)
    if sorted(install.rglob("*")) != files or not any(cache.rglob("*.bin")):
        raise SystemExit("the first run must write its kernels to the cache, and nothing to the install")
    yield within("the first `simulate` 640³, JIT included", usage, 30)


def hardware():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{model}, {os.cpu_count()} cores, Python {platform.python_version()}"


BESIDE_PEERS = {"map": map_products, "resnet": map_resnet, "swiglu": map_swiglu, "simulate": simulate}
TIMED = BESIDE_PEERS | {"limits": limits, "first": first_run}


def main(parts):
    if unknown := set(parts) - {*TIMED, "tungsten"}:
        raise SystemExit(f"no part is called {min(unknown)}\n\n{__doc__}")
    if not peers.CONFIGURATIONS.exists() and (skipped := [part for part in parts if part in BESIDE_PEERS]):
        print(f"{', '.join(skipped)}: skipped, because ../shared/data/peers is absent")
        parts = [part for part in parts if part not in skipped]
    met = []
    if timed := [TIMED[part] for part in parts if part in TIMED]:
        print(f"{hardware()}\n\n| work | meshloom | peer | ratio | goal | |\n{'| --- ' * 6}|", flush=True)
    for part in timed:
        with tempfile.TemporaryDirectory() as folder:
            met += part(Path(folder))
    if "tungsten" in parts:
        print(flush=True)
        met.append(subprocess.run([sys.executable, Path(__file__).with_name("fit_rdu.py")]).returncode == 0)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [*TIMED, "tungsten"]))
