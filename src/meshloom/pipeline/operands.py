"""A product's operands: those that the user gives, checked, and seeded values for the others."""

from collections.abc import Mapping
from math import prod, sqrt
from typing import Any
from zlib import crc32

import numpy as np

from meshloom.errors import BadInput
from meshloom.ir.arguments import argument, check_names
from meshloom.ir.formats import Array, carrier, rounded
from meshloom.ir.gemm import Gemm
from meshloom.ir.precision import Precision


def given_operands(gemm: Gemm, given: Mapping[str, Any]) -> dict[str, Array]:
    """The user's operands, each in its format."""
    storage = gemm.storage
    check_names(gemm.name, given, [name for name in storage if name != "C"])
    return {name: _checked(name, value, storage[name].shape, gemm.precision(name)) for name, value in given.items()}


def seeded_operands(gemm: Gemm, given: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """Every input: the one that is given, or else a random one."""
    return {name: given[name] if name in given else _seeded(gemm, name, seed) for name in gemm.storage if name != "C"}


def _checked(name: str, value: Any, shape: tuple[int, ...], precision: Precision) -> Array:
    array = np.asarray(argument(name, value))
    if array.shape != shape and (
        array.size != prod(shape) or array.squeeze().shape != tuple(n for n in shape if n > 1)
    ):
        raise BadInput(f"argument '{name}' must have the shape {shape}, not {array.shape}", field=name)
    with np.errstate(all="ignore"):
        stored = rounded(array.reshape(shape), precision)
    finite = np.isfinite(array.reshape(shape))
    if not (
        np.array_equal(np.isfinite(stored), finite)
        if precision.is_float
        else np.array_equal(stored, array.reshape(shape))
    ):
        raise BadInput(f"argument '{name}' holds a value that does not fit {precision}", field=name)
    # The reference starts from doubles as they were given: only a narrower format counts as an argument's own.
    return array.reshape(shape) if precision is Precision.Fp32 and array.dtype == np.float64 else stored


def _seeded(gemm: Gemm, name: str, seed: int) -> Array:
    """Values are small enough that a sum of K products stays well inside the result's format."""
    random = np.random.default_rng([seed, crc32(name.encode())])
    precision, shape = gemm.precision(name), gemm.storage[name].shape
    if precision.is_float:
        values = random.random(shape, np.float32)
        values -= 0.5
        values *= min(2, 20 / gemm.k**0.25)
        return rounded(values, precision)
    largest = int(min(127, max(1, sqrt(2 ** (gemm.precision("C").bits - 1) / 3 / sqrt(gemm.k)))))
    return random.integers(-largest, largest, shape, carrier(precision), endpoint=True)
