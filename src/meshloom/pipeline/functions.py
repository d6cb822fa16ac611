"""A function's simulated results, as a user gets them."""

from typing import Any

import numpy as np

from meshloom.interp.outcome import Outcome
from meshloom.ir.complex_parts import joined
from meshloom.ir.formats import Array
from meshloom.ir.function import Function
from meshloom.sim.run import Run


def outcome(function: Function, run: Run) -> Outcome:
    """A run's results, in the shape of the reference's."""
    return Outcome.of(function, run.outputs.__getitem__, run.scalars.__getitem__)


def returned_scalars(function: Function, found: Outcome) -> Any:
    """The returned scalar, a list where there are several, or None."""
    values = [value for value in found.returned_whole(function) if not isinstance(value, np.ndarray)]
    return values[0] if len(values) == 1 else values or None


def reported_scalars(function: Function, found: Outcome) -> Any:
    """The same for a report, where a complex number is text such as "1+2j", since JSON has none."""
    values = returned_scalars(function, found)
    return [_reported(value) for value in values] if isinstance(values, list) else _reported(values)


def _reported(value: Any) -> Any:
    return str(value).strip("()") if isinstance(value, complex) else value


def named_outputs(function: Function, found: Outcome) -> dict[str, Array]:
    """Written parameters by their names, and returned arrays as result, or result0, result1 and so on."""
    outputs = joined({array.name: found.arrays[array.name] for array in function.output_arrays})
    arrays = {at: value for at, value in enumerate(found.returned_whole(function)) if isinstance(value, np.ndarray)}
    for at, array in arrays.items():
        name = "result" if len(arrays) == 1 else f"result{at}"
        outputs[f"returned_{name}" if name in outputs else name] = array
    return outputs
