"""ZigZag, SCALE-Sim and Stream, each in an environment of its own, as commands to time."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache

from inputs import ROOT, SHARED

CONFIGURATIONS = SHARED / "peers"
RESNET = SHARED / "onnx" / "resnet18.onnx"
SWIGLU = SHARED / "onnx" / "swiglu_512_4096_14336.onnx"
REQUIREMENTS = {
    "zigzag": ["zigzag-dse==3.10.*"],
    "scalesim": ["scalesim==3.0.*", "numpy<2"],
    "stream": ["stream-dse==2.1.*", "six"],
}

ZIGZAG = """
import sys
from zigzag.api import get_hardware_performance_zigzag
get_hardware_performance_zigzag(*sys.argv[1:], dump_folder="zigzag", loma_show_progress_bar=False)
"""
STREAM = """
import sys
from stream.api import SolveOptions, evaluate_mapping
print(evaluate_mapping(*sys.argv[1:], "stream", options=SolveOptions(artifacts=False)).cycles)
"""


def interpreter(peer):
    """The Python that the peer's environment is made from, or None. Stream needs 3.12 or later."""
    if peer != "stream":
        return sys.executable
    default = sys.executable if sys.version_info >= (3, 12) else "python3.12"
    return shutil.which(os.environ.get("STREAM_PYTHON") or default)


def is_installed(peer):
    return (ROOT / f".venv-{peer}" / "installed").exists()


@cache
def environment(peer):
    """The peer's environment, which is made on first use."""
    folder = ROOT / f".venv-{peer}"
    if not is_installed(peer):
        print(f"installing {' '.join(REQUIREMENTS[peer])} in {folder.name}", file=sys.stderr)
        subprocess.run([interpreter(peer), "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", *REQUIREMENTS[peer]], check=True)
        (folder / "installed").touch()
    return folder


def zigzag(workload, machine, mapping):
    return [environment("zigzag") / "bin/python", "-c", ZIGZAG, workload, machine, mapping]


def zigzag_gemm(size, folder):
    """A cubic fp32 product on a machine like `plasticine`."""
    layer = {
        "id": 0,
        "name": "product",
        "operator_type": "Gemm",
        "equation": "O[m][n]+=I[m][k]*W[k][n]",
        "loop_dims": ["M", "N", "K"],
        "loop_sizes": [size] * 3,
        "operand_precision": {"I": 32, "W": 32, "O": 32, "O_final": 32},
        "operand_source": {"I": 0, "W": 0},
    }
    workload = folder / "product.yaml"
    workload.write_text(json.dumps([layer]))
    return zigzag(workload, CONFIGURATIONS / "zigzag_machine.yaml", CONFIGURATIONS / "zigzag_mapping.yaml")


def zigzag_resnet():
    """On the TPU-like machine that ZigZag ships for its own example, since the product's mapping has no convolution."""
    (inputs,) = environment("zigzag").glob("lib/*/site-packages/zigzag/inputs")
    return zigzag(RESNET, inputs / "hardware/tpu_like.yaml", inputs / "mapping/tpu_like.yaml")


def stream_swiglu():
    """On Stream's own TPU-like machine. It draws no figures, since `map` draws none."""
    (machine,) = environment("stream").glob("lib/*/site-packages/stream/inputs/examples/hardware/tpu_like_quad*.yaml")
    return [environment("stream") / "bin/python", "-c", STREAM, machine, SWIGLU]


def scalesim_gemm(size, folder):
    topology = folder / "product.csv"
    topology.write_text(f"Layer,M,N,K,\nproduct,{size},{size},{size},\n")
    files = ["-c", CONFIGURATIONS / "scalesim.cfg", "-l", CONFIGURATIONS / "scalesim_layout.csv", "-t", topology]
    return [environment("scalesim") / "bin/python", "-m", "scalesim.scale", *files, "-i", "gemm", "-p", "scalesim"]
