"""Small designs of every shape that the RDU mappers make, and a second opinion on a faulty copy of one."""

from collections import Counter
from functools import cache
from math import prod

import numpy as np
from support import netlists

from meshloom.errors import MeshloomError
from meshloom.ir.gemm import Gemm
from meshloom.ir.workload import Dataflow, Options
from meshloom.mapping.rdu.gemm import map_gemm
from meshloom.sim.run import run
from meshloom.target.load import load_target

SMALL = {"mesh.rows": 6, "mesh.cols": 6, "ag.count": 14}

PRODUCTS = {
    "plain": (Gemm(40, 50, 70), "plasticine", SMALL, Options()),
    "panels": (
        Gemm(70, 90, 40, batch=2),
        "plasticine",
        {**SMALL, "pmu.kib": 4},
        Options(tile=(4, 8), tile_k=16, par=4),
    ),
    "split": (Gemm(1, 2, 900), "plasticine", SMALL, Options(par=6, dataflow=Dataflow.Reduction)),
    "spilled": (Gemm(30, 34, 50), "plasticine", SMALL, Options(tile=(16,), tile_k=16, par=2)),
    "short": (Gemm(8, 16, 80), "plasticine", SMALL, Options(tile=(4, 8), tile_k=32, par=4)),
    "epilogue": (Gemm(33, 47, 20, bias=True, relu=True), "plasticine", SMALL, Options()),
    "funnels": (Gemm(48, 48, 48, dtype="int32"), "plasticine", {"ag.count": 4}, Options(par=16)),
    "on chip": (Gemm(20, 24, 40, transpose_b=True), "plasticine", SMALL, Options(tier={"A": "sram", "C": "sram"})),
    "weights": (Gemm(40, 40, 40, dtype="bf16"), "sn40l", SMALL, Options(dataflow=Dataflow.WeightStationary)),
    "systolic": (Gemm(70, 70, 64, dtype="bf16"), "sn40l", SMALL, Options(dataflow=Dataflow.OutputStationary)),
}


@cache
def product(name):
    gemm, target, changes, options = PRODUCTS[name]
    return map_gemm(gemm, load_target(target, changes), options)


def small_integers(design):
    """Inputs whose sums are exact in any order, so that a changed result is never only rounding."""
    rng = np.random.default_rng(0)
    return {tensor.name: rng.integers(-3, 4, tensor.shape) for tensor in design.tensors if tensor.role == "input"}


def outcome(design, arguments):
    """What a simulation returns, or the error that stops it."""
    try:
        result = run(design, arguments)
    except MeshloomError as error:
        return error.message
    return {name: np.asarray(value).tobytes() for name, value in result.outputs.items()}, repr(result.scalars)


def broken_rules(design):
    """Rules of placement, routing and capacity, by code that the checker does not share."""
    target, found = design.target, []
    for phase in design.phases:
        found += [fault for fault in netlists.faults(phase, target.graph) if fault != "dangling link"]
        depths, held = {buffer.name: buffer.depth for buffer in phase.buffers}, Counter()
        for buffer in phase.buffers:
            size = prod(buffer.shape) * buffer.depth * buffer.precision.bytes
            held.update(dict.fromkeys(buffer.units, size / len(buffer.units)))
        if max(held.values(), default=0) > target.pmu.kib * 1024:
            found.append("memory unit over capacity")
        if any(channel.credits > depths[name] for channel in phase.channels for name in channel.buffers):
            found.append("more credits than slots")
    return found
