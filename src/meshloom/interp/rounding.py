"""What each float format can hold, worked out on doubles. The simulator rounds by other code."""

import math
from typing import Any, NamedTuple

import numpy as np

from meshloom.ir.formats import Array
from meshloom.ir.precision import Precision

_BLOCK = 16


class FloatFormat(NamedTuple):
    """A float format has `bits` significant bits, no place finer than `finest`, and no size over `largest`."""

    bits: int
    finest: float
    largest: float


FORMATS = {
    Precision.Fp32: FloatFormat(24, 2.0**-149, (2 - 2.0**-23) * 2.0**127),
    Precision.Bf16: FloatFormat(8, 2.0**-133, (2 - 2.0**-7) * 2.0**127),
    Precision.Fp16: FloatFormat(11, 2.0**-24, 65504.0),
    Precision.Fp8: FloatFormat(4, 2.0**-9, 448.0),
    Precision.Bfp8: FloatFormat(7, 2.0**-133, 2.0**128),
    Precision.Bfp4: FloatFormat(3, 2.0**-129, 2.0**128),
}


def last_place(values: Array, precision: Precision) -> Array:
    """For each value, the gap between the format's numbers there."""
    binades = (np.asarray(values, np.float64).view(np.int64) & 0x7FF << 52).view(np.float64)
    if precision.is_block and binades.ndim and binades.size:
        width = binades.shape[-1]
        tops = np.maximum.reduceat(np.where(binades < np.inf, binades, 0), np.arange(0, width, _BLOCK), axis=-1)
        binades = np.repeat(tops, _BLOCK, axis=-1)[..., :width]
    bits, finest, largest = FORMATS[precision]
    places: Array = np.clip(binades * 2.0 ** (1 - bits), finest, largest)
    return places


def nearest(values: Array, precision: Precision, dither: Any = None) -> Array:
    """The format's nearest numbers, with ties to even. A `dither` of under half a place is added first."""
    if precision is Precision.Fp32 and dither is None:
        return np.asarray(values, np.float32).astype(np.float64)
    values = np.asarray(values, np.float64)
    bits, _, largest = FORMATS[precision]
    places = last_place(values, precision)
    counts = np.rint(values / places if dither is None else values / places + dither)
    if precision.is_block:
        counts = np.where(np.isfinite(counts), np.clip(counts, 1 - 2**bits, 2**bits - 1), counts)
    result = counts * places
    return np.where(np.abs(result) > largest, result * (math.nan if precision is Precision.Fp8 else math.inf), result)
