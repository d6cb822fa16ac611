"""How far a correct Tensix run may be from the exact product of its stored operands."""

from math import sqrt

from meshloom.design.design import Design
from meshloom.design.tensix import Math, TensixSchedule
from meshloom.ir.gemm import Gemm
from meshloom.ir.precision import Precision
from meshloom.target.tensix import PASSES, tiles

MULTIPLIER_ERROR = 2.0**-9
"""Products are rounded to the largest of eight."""
B_CUT_ERROR, A_CUT_ERROR = 2.0**-4, 2.0**-7
"""The first pass takes 5 bits of B, and the first two take 7 of A."""

_STORED = {Precision.Fp32: 0.0, Precision.Bf16: 2.0**-8, Precision.Bfp8: 2.0**-5, Precision.Bfp4: 2.0**-1}


def tolerance(design: Design) -> float:
    """A bound on the error's norm over the result's, for sums that do not cancel. It is 0 for integers."""
    gemm, phase = design.workload, design.running_phases[0]
    (math,) = {op for stage in phase.stages if isinstance(op := stage.program[0], Math)}
    assert isinstance(gemm, Gemm)
    if not math.accumulator.is_float:
        return 0.0
    passes = PASSES[math.fidelity]
    error = MULTIPLIER_ERROR + _STORED[gemm.precision("C")]
    if passes < 2 and gemm.precision("B") is not Precision.Bfp4:
        error += B_CUT_ERROR
    if passes < 3 and gemm.precision("A") is Precision.Bf16:
        error += A_CUT_ERROR
    if math.accumulator is Precision.Bf16 and isinstance(schedule := phase.schedule, TensixSchedule):
        depth = tiles(gemm.k)
        held = depth if schedule.carry == "dst" else schedule.chunk
        roundings = 2 * passes * held + depth / held
        # Roundings walk at random, until a sum is so long that it swallows its terms.
        error += 2.0**-8 * max(sqrt(roundings), roundings / 16)
    return error
