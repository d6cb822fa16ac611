"""A Tensix design as TT-Metalium kernels, and a host program that launches them."""

import io
import json
from collections.abc import Mapping
from importlib.resources import files as package_files
from string import Template
from typing import Any

import msgspec
import numpy as np

from meshloom.design.design import Design
from meshloom.design.engines import laid_over_shards, preloaded, preloads
from meshloom.design.kernel import Kernel
from meshloom.design.tensix import TileLoad, is_transposed
from meshloom.design.tensix_arena import preloaded_places
from meshloom.design.tensix_error import tolerance
from meshloom.design.tensix_groups import GroupSchedule
from meshloom.design.tensix_storage import held_as, offsets, shard_bytes, zeroed
from meshloom.emit.metalium import launches
from meshloom.emit.metalium.interface import Interface, bindings, described, own_interface
from meshloom.emit.metalium.launches import core_of, rectangles
from meshloom.emit.metalium.movement import of_next_call, semaphores, slot_of
from meshloom.emit.metalium.printer import circular_buffers, spacings
from meshloom.errors import Refused
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div
from meshloom.ir.tensor import Tensor
from meshloom.target.tensix import TILE, Tensix, tile_bytes

__all__ = ["Interface", "files", "kernels", "weights_file"]


def kernels(design: Design, args: Mapping[str, Any] | None = None) -> tuple[Kernel, ...]:
    """Those of each distinct program. Where there are several, a kernel's name starts with its program's number."""
    return tuple(kernel for _, found in _programs(design, args or {}) for kernel in found)


def files(design: Design, args: Mapping[str, Any] | None = None, interface: Interface | None = None) -> dict[str, str]:
    """Each file's text, by its path in the output folder. `args` may give scalars, which become constants."""
    if any(preloaded(phase) or preloads(phase) for phase in design.phases):
        raise Refused("this layer and its neighbours load weights for one another: emit their whole model", ["Emit"])
    programs, source, here = _programs(design, args or {}), design.workload, package_files(__name__)
    found = tuple(kernel for _, each in programs for kernel in each)
    whole: dict[str, Any] = {"schema": 1, "target": design.target.name}
    if isinstance(source, Gemm):
        fields = ("m", "n", "k", "batch", "transpose_a", "transpose_b", "relu")
        whole |= {"product": {field: getattr(source, field) for field in fields}, "tolerance": tolerance(design)}
        kind, readme = (
            "product",
            Template((here / "product.md.txt").read_text()).substitute(_readme(design, source, found)),
        )
    else:
        whole |= described(interface or own_interface(design), design)
        rows = [
            f"| `{json.dumps(name)[1:-1]}` | {use[:-1]} | {' x '.join(map(str, each['shape']))} |"
            for use in ("inputs", "outputs")
            for name, each in whole[use].items()
        ]
        fill = {"arrays": "\n".join(rows), "calls": len(bindings(design)), "programs": len(programs)}
        kind, readme = "graph", Template((here / "graph.md.txt").read_text()).substitute(fill)
    if isinstance(design.program, Gemm):
        only = _program(*programs[0])
        whole |= {"cores": only.pop("cores"), "tensors": _tensors(design), **only}
    else:
        whole |= _sequence(design, programs)
    host = (here / f"{kind}.py.txt").read_text().replace("$common", (here / "host.py.txt").read_text().strip())
    return {
        **{_path(each): each.source for each in found},
        "program.json": _json(whole) + "\n",
        "host.py": host,
        "README.md": readme,
    }


def weights_file(interface: Interface) -> dict[str, bytes]:
    """The file that holds an interface's weights, if it has any."""
    file = io.BytesIO()
    np.savez(file, *interface.weights.values(), *interface.places.values())
    return {"weights.npz": file.getvalue()} if interface.weights or interface.places else {}


def _programs(design: Design, args: Mapping[str, Any]) -> list[tuple[Design, tuple[Kernel, ...]]]:
    parts, found = {id(part): part for _, part in bindings(design)}, []
    for number, part in enumerate(parts.values()):
        scalars = {each.name: float(args.get(each.name, each.value)) for each in getattr(part.program, "scalars", ())}
        own, prefix = launches.kernels(part.rewritten, scalars), f"{number}_" * (len(parts) > 1)
        found.append((part, tuple(msgspec.structs.replace(each, name=prefix + each.name) for each in own)))
    return found


def _path(kernel: Kernel) -> str:
    return f"kernels/{kernel.name}.cpp"


def _sequence(design: Design, programs: list[tuple[Design, tuple[Kernel, ...]]]) -> dict[str, Any]:
    graph, mesh, numbers = design.program, design.target.mesh, {id(part): n for n, (part, _) in enumerate(programs)}
    assert isinstance(graph, Graph)
    tensors, starts, found, ends = _tensors(design), offsets(graph), dict[str, Any](), list[int]()
    for name in zeroed(graph):
        tensors[name]["zeros"] = True
    for each in (each for each in graph.tensors if each.shard):
        tensors[each.name] |= {"memory": "l1", "shard": each.shard, "offset": starts[each.name]}
        ends.append(starts[each.name] + shard_bytes(each))
    calls: list[dict[str, Any]] = [{"program": numbers[id(part)], "tensors": bound} for bound, part in bindings(design)]
    for at, places in enumerate(preloaded_places(design) if design.parts else ()):
        if places:
            slots = {slot_of(name): place.start for name, place in places.items()}
            weights = sorted(op.window.tensor for op in preloaded(design.part_of(at).phases[0]).values())
            courier, calls[at]["offsets"] = calls[at - 1], slots
            courier["offsets"] = courier.get("offsets", {}) | {of_next_call(name): slots[name] for name in slots}
            courier["tensors"] |= {of_next_call(name): calls[at]["tensors"][name] for name in weights}
            ends += (place.stop for place in places.values())
    if ends:
        size = ceil_div(max(ends), tile_bytes(Precision.Bf16))
        found = {"cores": [((0, 0), (mesh.cols - 1, mesh.rows - 1))], "arena_tiles": size}
    return found | {"tensors": tensors, "programs": [_program(*each) for each in programs], "calls": calls}


def _program(design: Design, found: tuple[Kernel, ...]) -> dict[str, Any]:
    phase = design.phases[0]
    loads = [op for op in phase.ops if isinstance(op, TileLoad)]
    direct, steps = {load.buffer for load in loads if load.direct}, spacings(design)
    laid = {name: op.window.tensor for name, op in laid_over_shards(phase).items()}
    laid |= {name: slot_of(name) for name in preloaded(phase)}
    buffers = [
        {
            "name": buffer.name,
            "index": index,
            "format": buffer.precision,
            "tile_bytes": tile_bytes(buffer.precision),
            "tiles": buffer.depth * (steps[buffer.name][1] or buffer.words // TILE**2),
            "unpack_to_dst": buffer.name in direct,
        }
        | ({"over": laid[buffer.name]} if buffer.name in laid else {})
        for index, buffer in enumerate(circular_buffers(design))
    ]
    return {
        "cores": rectangles(core_of(stage.units[0], design) for stage in phase.stages),
        "buffers": buffers,
        "semaphores": [{"name": name, "index": n, "initial": 0} for n, name in enumerate(semaphores(phase))],
        "kernels": [msgspec.to_builtins(kernel) | {"source": _path(kernel)} for kernel in found],
    }


def _tensors(design: Design) -> dict[str, dict[str, Any]]:
    """Each tensor as the first program that touches it stores it. The others agree."""
    target, tensors, found = design.target, design.tensors_by_name, dict[str, dict[str, Any]]()
    assert isinstance(target, Tensix)
    for bound, part in bindings(design):
        schedule = part.phases[0].schedule
        for own in (each for each in part.tensors if bound[each.name] not in found):
            entry = found[bound[own.name]] = _tensor(own, part) if own.paging is None else _paged(own)
            entry |= (
                {"sign_magnitude": True} if own.paging is None and design.parts and not own.precision.is_float else {}
            )
            if isinstance(schedule, GroupSchedule) and (shard := schedule.banked.get(own.name)):
                banks = [(bank, 0) for bank in range(len(target.dram.banks))]
                entry |= {"memory": "banks", "shard_shape": [side * TILE for side in shard], "shard_cores": banks}
    for name, tensor in tensors.items():
        entry = found.setdefault(name, _paged(tensor) | {"zeros": True})
        entry |= {"shape": tensor.shape} if "paging" in entry else {}
        entry |= {"temporary": True} if tensor.role == "temporary" else {}
    return {name: found[name] for name in tensors}


def _paged(tensor: Tensor) -> dict[str, Any]:
    return {"shape": tensor.shape, "format": held_as(tensor), "memory": "dram", "paging": tensor.paging or ()}


def _tensor(tensor: Tensor, design: Design) -> dict[str, Any]:
    """A product's. In L1 it has the shape of its shards as it is stored, and their cores in the order of its cuts."""
    gemm = design.program
    assert isinstance(gemm, Gemm)
    entry: dict[str, Any] = {"shape": tensor.shape, "format": tensor.precision, "memory": "dram"}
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
            entry |= {"memory": "l1", "shard_shape": shape, "shard_cores": cores}
    return entry


def _readme(design: Design, gemm: Gemm, found: tuple[Kernel, ...]) -> dict[str, object]:
    tensors = [
        f"| {tensor.name} | {' x '.join(map(str, tensor.shape))} | {tensor.precision} | "
        f"{'sharded in L1' if tensor.tier == 'sram' else 'DRAM'} |"
        for tensor in design.tensors
        if tensor.role != "temporary"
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
