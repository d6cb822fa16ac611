"""Users' arguments, checked against what a function takes."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from meshloom.errors import BadInput, suggest
from meshloom.ir.array_shapes import distinct
from meshloom.ir.complex_parts import REAL, parted
from meshloom.ir.formats import Array, carrier
from meshloom.ir.function import ArrayVar, Function, Scalar

ArgumentValue = int | float | Array


def argument(name: str, value: Any) -> ArgumentValue:
    """A number as a Python number, and anything else as an array of booleans, integers or floats."""
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadInput(f"the rows of argument '{name}' differ in length", field=name) from None
    if array.dtype.kind == "c":
        raise BadInput(f"argument '{name}' is complex, where a real one is needed", field=name)
    if array.dtype.kind not in "biuf" and "float" not in array.dtype.name:
        raise BadInput(f"argument '{name}' must be a number, or an array of floats or 64-bit integers", field=name)
    if array.dtype.kind not in "biu" and array.dtype not in (np.float16, np.float32, np.float64):
        array = array.astype(np.float64)
    result: ArgumentValue = array if array.ndim else array.item()
    return result


def check_names(function: str, given: Iterable[str], valid: Iterable[str]) -> None:
    valid = list(valid)
    for name in given:
        if name not in valid:
            raise BadInput(f"'{function}' has no parameter '{name}'; {suggest(name, valid)}", field=name)


def missing(function: str, name: str) -> BadInput:
    return BadInput(f"'{function}' needs the argument '{name}': give it with --arg {name}=VALUE", field=name)


def bind(function: Function, args: Mapping[str, Any]) -> dict[str, ArgumentValue]:
    """A value for every parameter. A scalar that is left out keeps the value that the function was read with."""
    arrays = function.parameter_arrays
    args = parted(args, function.parameter_names)
    check_names(function.name, args, function.parameter_names)
    bound: dict[str, ArgumentValue] = {}
    for scalar in function.scalars:
        bound[scalar.name] = _scalar(scalar, argument(scalar.name, args.get(scalar.name, scalar.value)))
        if scalar.name in function.sizes and bound[scalar.name] != scalar.value:
            message = f"'{scalar.name}' fixed a size, at {scalar.value}; compile again to give it another value"
            raise BadInput(message, field=scalar.name)
    for array in arrays:
        if array.name not in args:
            raise missing(function.name, array.name.removesuffix(REAL))
        bound[array.name] = _array(array, argument(array.name, args[array.name]))
    for written, other in itertools.permutations(arrays, 2):
        if written.writes_through and np.shares_memory(bound[written.name], bound[other.name]):
            message = f"'{written.name}' is written and shares memory with '{other.name}'; pass a copy"
            raise BadInput(message, field=written.name)
    return bound


def within_fp32(args: dict[str, ArgumentValue]) -> dict[str, ArgumentValue]:
    """A design's floats are narrower than the reference's, and would make an infinity of a huge argument."""
    for name, value in args.items():
        if (array := distinct(np.asarray(value))).dtype == np.float64:
            sizes = np.abs(array)
            if np.any((sizes > np.finfo(np.float32).max) & (sizes < np.inf)):
                raise BadInput(f"argument '{name}' holds a value that does not fit fp32", field=name)
    return args


def _scalar(scalar: Scalar, value: ArgumentValue) -> int | float:
    if isinstance(value, int) and scalar.kind == "int":
        return int(value)
    if isinstance(value, int | float) and scalar.kind == "float":
        return as_float(scalar.name, value)
    wanted = "an integer" if scalar.kind == "int" else "a number"
    raise BadInput(f"argument '{scalar.name}' must be {wanted}", field=scalar.name)


def as_float(name: str, value: int | float) -> float:
    try:
        return float(value)
    except OverflowError:
        raise BadInput(f"argument '{name}' is too large for a float", field=name) from None


def _array(array: ArrayVar, value: ArgumentValue) -> Array:
    name = array.name
    if not isinstance(value, np.ndarray) or value.shape != array.shape:
        raise BadInput(f"argument '{name}' must have the shape {array.shape}, not {np.shape(value)}", field=name)
    if array.precision.is_float or not value.size:
        return value
    if value.dtype.kind == "f":
        raise BadInput(f"argument '{name}' must hold integers", field=name)
    held = distinct(value)
    if array.nonnegative and held.min() < 0:
        raise BadInput(f"'{name}' had no negative index when compiled; compile again to give it one", field=name)
    limits = np.iinfo(carrier(array.precision))
    if (
        not np.can_cast(value.dtype, limits.dtype)
        and not limits.min <= int(held.min()) <= int(held.max()) <= limits.max
    ):
        raise BadInput(f"argument '{name}' holds a value that does not fit {array.precision}", field=name)
    return value
