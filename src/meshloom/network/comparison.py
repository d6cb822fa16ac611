"""A graph's simulated outputs beside those of its reference."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from meshloom.ir.formats import Array, rounded
from meshloom.ir.network import Reference, Values
from meshloom.ir.precision import Precision
from meshloom.pipeline.gemm_reference import largest_error

FP32_TOLERANCE = 1e-4
"""An output may differ from the reference's by this share of its largest value, and by some roundings."""
ROUNDINGS = 8
COARSEST_TOLERANCE = 0.05
"""Eight roundings of a 4-bit format would let any output pass."""
SPREADS = 4


class Agreement(NamedTuple):
    """`notes` say where the comparison shows less than it seems to."""

    close: bool
    error: float
    notes: tuple[str, ...] = ()


def compare(found: Mapping[str, Array], reference: Reference, inputs: Values, precision: Precision) -> Agreement:
    """Some graphs magnify a rounding: a softmax of huge, nearly equal values picks any of them. So an output that is
    too far is measured against how far the reference itself moves when its products are off by a few roundings."""
    expected = reference(inputs)
    errors = {name: _relative_error(found[name], expected[name]) for name in found}
    rounding = _rounding(precision)
    tolerance = FP32_TOLERANCE + min(ROUNDINGS * rounding, COARSEST_TOLERANCE)
    usual = {name: tolerance if values.dtype.kind == "f" else 0.0 for name, values in expected.items()}
    notes = [
        f"The reference's output {name} has no finite value but zero, so comparing it shows little."
        for name, values in expected.items()
        if values.dtype.kind == "f" and not _largest(values)
    ]
    close = True
    if far := [name for name, error in errors.items() if error > usual[name]]:
        disturbed = reference(inputs, 2 * max(rounding, 2.0**-22))
        for name in far:
            spread = _relative_error(disturbed[name], expected[name])
            if errors[name] <= usual[name] + SPREADS * spread < np.inf:
                notes.append(
                    f"Rounding in {precision} alone moves the output {name} by {spread:.1e}, so it is compared only "
                    "that closely. Each layer is still held to its own reference."
                )
            else:
                close = False
    return Agreement(close, max(errors.values()), tuple(notes))


def _relative_error(found: Array, expected: Array) -> float:
    """The largest error over the largest value. Of integers, the share that differ."""
    if found.shape != expected.shape:
        return np.inf
    if expected.dtype.kind != "f":
        return float(np.mean(found != expected))
    return largest_error(np.atleast_1d(found), np.atleast_1d(expected)) / (_largest(expected) or 1.0)


def _largest(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _rounding(precision: Precision) -> float:
    """The most that a format moves a value between 1 and 2."""
    values = np.linspace(1, 2, 1000, endpoint=False, dtype=np.float32)
    return float(np.abs(rounded(values, precision) - values).max())
