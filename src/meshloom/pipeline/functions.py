"""A function's simulated results beside those of its reference."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from meshloom.interp.outcome import Outcome
from meshloom.ir.formats import Array
from meshloom.ir.function import Function
from meshloom.pipeline.gemm_reference import MANTISSA_BITS, largest_error
from meshloom.sim.run import Run

FLOAT_TOLERANCE = 1e-3
"""A design's fp32 may differ from the reference's doubles by this share of the largest value of an array."""


def outcome(function: Function, run: Run) -> Outcome:
    """A run's results, in the shape of the reference's."""
    arrays = {array.name: run.outputs[array.name] for array in function.arrays if array.writes_through}
    scalars = {}
    for result in function.results:
        if result.name in run.outputs:
            arrays[result.name] = run.outputs[result.name][: int(run.scalars[result.length]) if result.length else None]
        else:
            scalars[result.name] = run.scalars[result.name]
    return Outcome(scalars, arrays)


def returned_scalars(function: Function, found: Outcome) -> Any:
    """The returned scalar, a list where there are several, or None."""
    values = [value for value in found.returned(function) if not isinstance(value, np.ndarray)]
    return values[0] if len(values) == 1 else values or None


def named_outputs(function: Function, found: Outcome) -> dict[str, Array]:
    """Written parameters by their names, and returned arrays as result, or result0, result1 and so on."""
    outputs = {array.name: found.arrays[array.name] for array in function.arrays if array.writes_through}
    arrays = {at: value for at, value in enumerate(found.returned(function)) if isinstance(value, np.ndarray)}
    for at, array in arrays.items():
        name = "result" if len(arrays) == 1 else f"result{at}"
        outputs[f"returned_{name}" if name in outputs else name] = array
    return outputs


def compare(function: Function, found: Outcome, expected: Outcome, args: Mapping[str, Any]) -> tuple[bool, float]:
    """Whether the results agree, integers exactly, and the largest relative error.

    A float scalar may be a sum that cancels, so it may also be off by a rounding of the sum of an argument's sizes.
    An array may also be off by one rounding to its own format.
    """
    floats = [np.abs(value[np.isfinite(value)]) for value in map(np.asarray, args.values()) if value.dtype.kind == "f"]
    slack = 2.0**-23 * max((float(each.sum(dtype=float)) for each in floats), default=0.0)
    names = [result.name for result in function.results]
    pairs = [*zip(names, found.returned(function), expected.returned(function), strict=True)]
    written = [array.name for array in function.arrays if array.writes_through]
    pairs += [(name, found.arrays[name], expected.arrays[name]) for name in written]
    roundings = {
        each.name: 2.0 ** -MANTISSA_BITS[each.precision] for each in function.arrays if each.precision.is_float
    }
    matches, worst = True, 0.0
    for name, ours, theirs in ((name, np.asarray(a), np.asarray(b)) for name, a, b in pairs):
        if ours.shape != theirs.shape:
            return False, np.inf
        error = largest_error(np.atleast_1d(ours), np.atleast_1d(theirs))
        sizes = np.abs(np.atleast_1d(theirs).astype(float))
        scale = float(sizes[np.isfinite(sizes)].max(initial=0))
        share = FLOAT_TOLERANCE + roundings.get(name, 0)
        allowed = share * scale + slack * (ours.ndim == 0) if ours.dtype.kind == "f" else 0
        matches, worst = matches and error <= allowed, max(worst, error / scale if scale else error)
    return matches, worst
