"""Holds a loop transformation beside its checker and beside a run of both functions."""

import numpy as np
from msgspec.structs import replace

from meshloom.interp.evaluate import evaluate
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.transform.loops.schedules import Outline
from meshloom.verify.findings import Findings, Refuted, Undecided
from meshloom.verify.rewrites import reschedule

CHIP = Outline(4, 30, 4, Precision.Int32, 2**18)


def is_proved(function, step):
    try:
        reschedule.check(function, step, Options(), Findings())
    except (Refuted, Undecided):
        return False
    return True


def verdicts(function, step, args):
    """Whether the step gives the same bits, and whether it is proved."""
    ours, theirs = (evaluate(each, args) for each in (step.result, replace(function, as_numpy=None)))
    same = all(np.array_equal(ours.arrays[name], array) for name, array in theirs.arrays.items())
    return same and ours.scalars == theirs.scalars, is_proved(function, step)
