"""The cycles that the steps of a group take. Like the target's other rates, the model and the simulator share them."""

from collections.abc import Mapping
from math import ceil

from meshloom.design.tensix_groups import (
    EXTREMES,
    ZERO_BYTES,
    ByRow,
    Contract,
    DstSweep,
    Gather,
    Hide,
    Reduce,
    TileStep,
    Unpack,
    Vector,
)
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Fidelity
from meshloom.target.tensix import PASSES, TILE, Tensix

_BITWISE_STEPS = 7
"""Two floats are made integers, and the result a float again."""


def making_cycles(
    sweep: DstSweep,
    subblock: tuple[int, int],
    shapes: Mapping[str, tuple[int, int]],
    formats: Mapping[str, Precision],
    target: Tensix,
    fidelity: Fidelity,
) -> tuple[float, float]:
    """Those that come before the first subblock of a shape, and those that each takes."""
    steps = sum(_step_cycles(step, subblock, shapes, formats, target, fidelity) for step in sweep.steps)
    if not sweep.prepares_once(shapes):
        return 0.0, target.core.subblock_cycles + steps
    setup, units = target.vector.setup_cycles, len(set(map(type, sweep.steps)))
    return setup * units, target.core.subblock_cycles + steps - setup * len(sweep.steps)


def _step_cycles(
    step: TileStep,
    subblock: tuple[int, int],
    shapes: Mapping[str, tuple[int, int]],
    formats: Mapping[str, Precision],
    target: Tensix,
    fidelity: Fidelity,
) -> float:
    """On one subblock, with the setting up that comes before it."""
    tiles, setup = subblock[0] * subblock[1], target.vector.setup_cycles
    match step:
        case Contract(_, a, b):
            return setup + step.depth(shapes) * target.step_cycles(subblock, fidelity, formats[a], formats[b])
        case ByRow(op, _, a, b):
            passes = target.core.pass_cycles * (PASSES[fidelity] if op == "fmul" else 1)
            return setup + tiles * max(passes, target.load_cycles(formats[a]) + target.load_cycles(formats[b]))
        case Unpack(_, buffer):
            return setup + tiles * target.load_cycles(formats[buffer]) * (1 + bool(step.minus))
        case Hide(_, tests):
            return setup + tiles * len(tests) * _vector("", 0, target)
        case Reduce(op, _, buffer, axis):
            length = shapes[buffer][axis]
            folding = length * target.load_cycles(formats[buffer]) + (length - 1) * _vector(op, 2, target)
            return 3 * setup + folding + target.vector.reduce_cycles
        case Vector(op, _, operands):
            registers = sum(isinstance(each, int) for each in operands)
            return setup + tiles * _vector("fmul" if (op, registers) == ("fdiv", 1) else op, registers, target)
    return setup + tiles * _vector("", 0, target)


def fill_cycles(op: Gather, size: float, target: Tensix) -> float:
    """For a run of so many bytes outside the borders, which the engine stores a word at a time, or has copied."""
    if op.fill.bits or size < ZERO_BYTES / 2:
        return size / 4 * target.core.store_cycles
    return ceil(size / ZERO_BYTES) * target.noc.issue_cycles


def _vector(op: str, registers: int, target: Tensix) -> float:
    """Each vector of a tile is loaded from each register, worked on, and stored."""
    unit = target.funcs.get(OPS[op].func or "") if op in OPS else None
    work = unit.interval if unit else _BITWISE_STEPS if op in ("and", "or", "xor") else 1
    work *= max(1, registers - 1) if op in EXTREMES else 1
    return TILE * TILE / target.vector.lanes * (registers + work + 1)
