"""Small Tensix designs, their inputs, and their exact results."""

import os
import random

import numpy as np
import pytest
from msgspec.structs import replace
from support.faults import get, put, walk

from meshloom.design.program import Loop, When
from meshloom.ir.gemm import Gemm
from meshloom.ir.workload import Options
from meshloom.mapping.tensix import map_gemm
from meshloom.sim.formats import rounded
from meshloom.target.load import load_target

CHIPS = ("wormhole", "blackhole")
HOST = os.environ.get("MESHLOOM_TTNN_HOST")
needs_host = pytest.mark.skipif(not HOST, reason="MESHLOOM_TTNN_HOST does not give a ttnn host")


def mapped(shape, chip="wormhole", mesh=None, **settings):
    """`settings` are fields of the product and of the options, mixed."""
    options = {name: settings.pop(name) for name in Options.__struct_fields__ if name in settings}
    changes = {"mesh.rows": mesh[0], "mesh.cols": mesh[1]} if mesh else None
    return map_gemm(Gemm(*shape, **{"dtype": "bf16", **settings}), load_target(chip, changes), Options(**options))


def inputs(design, seed=0):
    """Seeded arrays, as their formats store them."""
    rng = np.random.default_rng(seed)
    return {
        tensor.name: rounded(
            rng.normal(size=tensor.shape) if tensor.precision.is_float else rng.integers(-127, 128, tensor.shape),
            tensor.precision,
        )
        for tensor in design.tensors
        if tensor.role == "input"
    }


def error(design, arrays, c):
    """The error's norm over the result's, or over that of its terms where they cancel."""
    gemm = design.workload
    a, b, bias = (np.asarray(arrays.get(name, 0), np.float64) for name in ("A", "B", "bias"))
    a, b = a.swapaxes(-1, -2) if gemm.transpose_a else a, b.swapaxes(-1, -2) if gemm.transpose_b else b
    exact = np.maximum(a @ b + bias, 0) if gemm.relu else a @ b + bias
    return np.linalg.norm(c - exact) / max(np.linalg.norm(exact), np.sqrt((a**2 @ b**2 + bias**2).sum()))


def random_case(seed, longest=300):
    """The arguments of `mapped` for a small product with a random share of every feature."""
    rng = random.Random(seed)
    shape = tuple(
        rng.choice([1, 32, 64, rng.randint(2, longest), rng.randint(longest // 2, longest)]) for _ in range(3)
    )
    settings = {"chip": rng.choice(CHIPS), "mesh": (rng.randint(1, 4), rng.randint(1, 4))}
    settings |= {flag: rng.random() < 0.25 for flag in ("transpose_a", "transpose_b", "bias", "relu")}
    settings["batch"] = rng.choice([1, 1, 1, 2, 5])
    if rng.random() < 0.25:
        settings["dtype"] = "int8"
    else:
        settings["dtype"], settings["dtype_b"] = (rng.choice(["bf16", "bf16", "bfp8", "bfp4"]) for _ in "AB")
        settings["out_dtype"] = rng.choice([None, "bf16", "fp32"])
        settings["acc"] = rng.choice([None, None, "native"])
        settings["fidelity"] = rng.choice([None, None, None, "lofi", "hifi2"])
    settings["tile"] = rng.choice([None, None, (32,), (64, 96), (96, 32), (128,)])
    settings["tile_k"] = rng.choice([None, 32, 64, 96])
    settings["subblock"] = rng.choice([None, None, (1, 1)])
    names = ["A", "B", "C"] + ["bias"] * settings["bias"]
    if settings["mesh"] != (1, 1) and settings["batch"] < 5:
        settings["tier"] = {name: "sram" for name in names if rng.random() < 0.2}
    return shape, settings


def rewritten(design, change):
    """The design with `change(op)`, a list of operations, in place of each operation of every stage."""

    def body(program):
        inner = (replace(op, body=body(op.body)) if isinstance(op, Loop | When) else op for op in program)
        return tuple(new for op in inner for new in change(op))

    stages = tuple(replace(stage, program=body(stage.program)) for stage in design.phases[0].stages)
    return put(design, ("phases", 0, "stages"), stages)


def program_faults(design, count, seed):
    """Designs in which one operation is dropped, repeated, moved, or has one field changed."""
    rng = random.Random(seed)
    records = list(walk(design.phases[0].stages, ("phases", 0, "stages")))
    bodies = [(*path, field) for path, record in records for field in ("program", "body") if hasattr(record, field)]
    fields = [(*path, field) for path, record in records if len(path) > 4 for field in record.__struct_fields__]
    fields = [path for path in fields if path[-1] not in ("program", "body")]
    while count:
        path = rng.choice(bodies if count % 2 else fields)
        old = get(design, path)
        new = (
            _reordered(old, rng)
            if count % 2
            else _nudged(old, [get(design, p) for p in fields if p[-1] == path[-1]], rng)
        )
        if new != old:
            count -= 1
            yield put(design, path, new), f"{path[3:]}: {old!r:.200} became {new!r:.200}"


def _reordered(program, rng):
    ops, at = list(program), rng.randrange(len(program))
    op = ops.pop(at)
    for _ in range(rng.choice([0, 1, 1, 2])):
        ops.insert(max(0, at + rng.randint(-2, 2)), op)
    return tuple(ops)


def _nudged(value, others, rng):
    others = [other for other in others if type(other) is type(value)]
    if isinstance(value, bool):
        return not value
    if isinstance(value, dict) and value:
        key = rng.choice(list(value))
        return value | {key: value[key] + rng.choice([-1, 1])}
    if isinstance(value, tuple) and value and all(isinstance(each, int) for each in value):
        at = rng.randrange(len(value))
        return (*value[:at], value[at] + rng.choice([-1, 1]), *value[at + 1 :])
    if isinstance(value, int) and max(others) > 1:
        return value + rng.choice([-1, 1])
    return rng.choice(others)
