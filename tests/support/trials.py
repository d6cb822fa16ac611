"""Small designs of every shape that the RDU mappers make, and a second opinion on a faulty copy of one."""

from collections import Counter
from functools import cache
from math import prod

import numpy as np
from msgspec.structs import replace
from support import netlists, programs

from meshloom.errors import MeshloomError
from meshloom.ir.gemm import Gemm
from meshloom.ir.workload import Dataflow, Options
from meshloom.mapping.rdu.cells import map_function
from meshloom.mapping.rdu.group import group_of
from meshloom.mapping.rdu.layout import lay_out
from meshloom.mapping.rdu.matmul import map_gemm
from meshloom.mapping.rdu.matmul.build import GemmBuilder
from meshloom.mapping.rdu.matmul.task import task_of
from meshloom.sim.run import run
from meshloom.target.load import load_target

SMALL = {"mesh.rows": 6, "mesh.cols": 6, "ag.count": 14}

# fmt: off
SCHEDULE = {
    "dataflow": Dataflow.OutputStationary, "lanes_m": 2, "lanes_n": 8, "lanes_k": 1, "a_streams": 1, "b_streams": 2,
    "rows": 2, "cols": 2, "groups": 1, "block_m": 2, "block_n": 8, "chunk": 32, "skip": 0, "spills": False,
    "outer_b": True, "keeps": False, "panel": 1, "a_depth": 3, "b_depth": 3, "c_depth": 2, "a_share": 2, "b_share": 4,
    "gather_rows": 1, "gather_cols": 2, "funnels": 0, "move_lanes": 16,
}
ONE_SUM = {"a_streams": 1, "b_streams": 1, "b_share": 2}
REDUCTION = {**ONE_SUM, "dataflow": Dataflow.Reduction, "lanes_m": 1, "lanes_n": 1, "lanes_k": 8, "gather_cols": 1}

PRODUCTS = {
    "plain": (Gemm(40, 50, 70), "plasticine", {}, {"rows": 4, "cols": 3, "chunk": 70, "a_share": 4, "b_share": 6}),
    "panels": (
        Gemm(10, 150, 40, batch=2), "plasticine", {},
        {"chunk": 16, "keeps": True, "panel": 3, "a_depth": 6, "b_depth": 9},
    ),
    "split": (
        Gemm(2, 2, 900), "plasticine", {},
        {**REDUCTION, "rows": 1, "cols": 1, "groups": 3, "block_m": 1, "block_n": 1, "chunk": 64},
    ),
    "spilled": (
        Gemm(30, 34, 50), "plasticine", {},
        {**REDUCTION, "cols": 1, "block_m": 16, "block_n": 16, "chunk": 16, "spills": True},
    ),
    "short": (Gemm(4, 32, 80), "plasticine", {}, {"skip": 16}),
    "epilogue": (Gemm(13, 47, 20, bias=True, relu=True), "plasticine", {}, {"chunk": 20}),
    "funnels": (Gemm(20, 48, 48, dtype="int32"), "plasticine", {}, {"rows": 4, "a_share": 4, "funnels": 2}),
    "on chip": (Gemm(20, 24, 40, transpose_b=True), "plasticine", {"A": "sram", "C": "sram"}, {"funnels": 1}),
    "weights": (
        Gemm(40, 40, 40, dtype="bf16"), "sn40l", {},
        {**ONE_SUM, "dataflow": Dataflow.WeightStationary, "lanes_m": 1, "lanes_n": 16, "lanes_k": 8, "block_m": 20,
         "block_n": 14, "spills": True},
    ),
    "systolic": (
        Gemm(70, 70, 64, dtype="bf16"), "sn40l", {},
        {**ONE_SUM, "lanes_m": 16, "lanes_n": 16, "block_m": 16, "block_n": 14},
    ),
}
"""The product, the target, the operands' tiers, and how the schedule differs from `SCHEDULE`."""
# fmt: on


@cache
def product(name):
    """The schedule is fixed, so that a better search does not move what the tests plant their faults in."""
    gemm, target, tiers, choices = PRODUCTS[name]
    target, options = load_target(target, SMALL), Options(tier=tiers)
    design = map_gemm(gemm, target, options)
    schedule = replace(design.phases[0].schedule, **SCHEDULE | choices)
    phase = GemmBuilder(task_of(group_of(gemm), target, options), schedule).build()
    return replace(design, phases=(lay_out(phase, target, options),))


LOOPS = [*programs.SEVEN_LOOPS, *programs.EXAMPLES]


@cache
def loop(name):
    """The design of one of the seven loops or of an example, and its arguments."""
    function, arguments = programs.seven_loop(name)[:2] if name in programs.SEVEN_LOOPS else programs.example(name, 128)
    return map_function(function, load_target("plasticine"), Options(), arguments), arguments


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
