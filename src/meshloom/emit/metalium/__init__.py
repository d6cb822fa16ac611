"""A Tensix design as TT-Metalium kernels, and a host program that launches them."""

import json
from importlib.resources import files as package_files
from string import Template
from typing import Any

import msgspec

from meshloom.design.design import Design
from meshloom.design.kernel import Kernel
from meshloom.design.program import leaves
from meshloom.design.tensix import Load, is_transposed
from meshloom.design.tensix_error import tolerance
from meshloom.emit.metalium.launches import core_of, kernels, rectangles
from meshloom.emit.metalium.movement import semaphores
from meshloom.emit.metalium.printer import rings
from meshloom.ir.gemm import Gemm
from meshloom.ir.rounding import ceil_div
from meshloom.ir.tensor import Tensor
from meshloom.target.tensix import TILE, tile_bytes

__all__ = ["files", "kernels"]


def files(design: Design) -> dict[str, str]:
    """Each file's text, by its path in the output folder."""
    found = kernels(design)
    gemm = design.workload
    assert isinstance(gemm, Gemm)
    here = package_files(__name__)
    return {
        **{_path(kernel): kernel.source for kernel in found},
        "program.json": _json(_program(design, gemm, found)) + "\n",
        "host.py": (here / "host.py.txt").read_text(),
        "README.md": Template((here / "README.md.txt").read_text()).substitute(_readme(design, gemm, found)),
    }


def _path(kernel: Kernel) -> str:
    return f"kernels/{kernel.name}.cpp"


def _program(design: Design, gemm: Gemm, found: tuple[Kernel, ...]) -> dict[str, Any]:
    phase = design.phases[0]
    loads = [op for stage in phase.stages for op in leaves(stage.program) if isinstance(op, Load)]
    direct = {load.buffer for load in loads if load.direct}
    buffers = [
        {
            "name": buffer.name,
            "index": index,
            "format": buffer.precision,
            "tile_bytes": tile_bytes(buffer.precision),
            "tiles": buffer.depth * buffer.words // TILE**2,
            "unpack_to_dst": buffer.name in direct,
        }
        for index, buffer in enumerate(rings(phase))
    ]
    described = [msgspec.to_builtins(kernel) | {"source": _path(kernel)} for kernel in found]
    return {
        "schema": 1,
        "target": design.target.name,
        "product": {
            field: getattr(gemm, field) for field in ("m", "n", "k", "batch", "transpose_a", "transpose_b", "relu")
        },
        "tolerance": tolerance(design),
        "cores": rectangles(core_of(stage.units[0], design) for stage in phase.stages),
        "tensors": {tensor.name: _tensor(tensor, design, gemm) for tensor in design.tensors},
        "buffers": buffers,
        "semaphores": [{"name": name, "index": n, "initial": 0} for n, name in enumerate(semaphores(phase))],
        "kernels": described,
    }


def _tensor(tensor: Tensor, design: Design, gemm: Gemm) -> dict[str, Any]:
    """A tensor in L1 has the shape of its shards as it is stored, and their cores in the order that it is cut."""
    described: dict[str, Any] = {"shape": tensor.shape, "format": tensor.precision, "memory": "dram"}
    for home in design.phases[0].buffers:
        if home.name == tensor.name:
            batch, rows, columns = home.shape
            cores = [core_of(unit, design) for unit in home.units]
            if is_transposed(gemm, tensor.name):
                down, across = ceil_div(tensor.shape[-1], rows), ceil_div(tensor.shape[-2], columns)
                teams = range(0, len(cores), down * across)
                cores = [cores[team + r * across + c] for team in teams for c in range(across) for r in range(down)]
                rows, columns = columns, rows
            shape = (batch, rows, columns) if len(tensor.shape) == 3 else (rows, columns)
            described |= {"memory": "l1", "shard_shape": shape, "shard_cores": cores}
    return described


def _readme(design: Design, gemm: Gemm, found: tuple[Kernel, ...]) -> dict[str, object]:
    tensors = [
        f"| {tensor.name} | {' x '.join(map(str, tensor.shape))} | {tensor.precision} | "
        f"{'sharded in L1' if tensor.tier == 'sram' else 'DRAM'} |"
        for tensor in design.tensors
    ]
    rows = []
    for kernel in found:
        role = kernel.role
        nocs = " and ".join(str(launch.noc) for launch in kernel.launches)
        runs = (
            f"RISC-V {role.engine}, NOC {nocs}"
            if role.kind == "movement"
            else f"{role.fidelity}, {role.accumulator} DST"
        )
        corners = [rectangle for launch in kernel.launches for rectangle in launch.rectangles]
        cores = sum((x1 - x0 + 1) * (y1 - y0 + 1) for (x0, y0), (x1, y1) in corners)
        rows.append(f"| `{_path(kernel)}` | {runs} | {cores} |")
    product = f"{'A^T' if gemm.transpose_a else 'A'} {'B^T' if gemm.transpose_b else 'B'}{' + bias' * gemm.bias}"
    return {
        "formula": f"relu({product})" if gemm.relu else product,
        "tensors": "\n".join(tensors),
        "kernels": "\n".join(rows),
        "bias_option": " --bias bias.npy" * gemm.bias,
        "bias_argument": ", bias" * gemm.bias,
    }


def _json(value: Any, indent: str = "") -> str:
    """JSON in which whatever is short stays on one line."""
    flat = json.dumps(value)
    if len(flat) + len(indent) <= 116 or not isinstance(value, dict | list | tuple):
        return flat
    inner = indent + "  "
    if isinstance(value, dict):
        items, ends = [f"{json.dumps(key)}: {_json(item, inner)}" for key, item in value.items()], "{}"
    else:
        items, ends = [_json(item, inner) for item in value], "[]"
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{ends[1]}"
