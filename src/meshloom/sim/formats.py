"""How the chip rounds a value to a format. The reference rounds by other code."""

import numpy as np

from meshloom.ir.formats import Array, carrier
from meshloom.ir.precision import Precision


def rounded(values: Array, precision: Precision) -> Array:
    """Floats as `precision` stores them, in its carrier. Integers are cast and must already fit."""
    values = np.asarray(values, carrier(precision))
    match precision:
        case Precision.Fp16:
            return values.astype(np.float16).astype(np.float32)
        case Precision.Bf16 | Precision.Fp8:
            import ml_dtypes

            narrow = ml_dtypes.bfloat16 if precision is Precision.Bf16 else ml_dtypes.float8_e4m3fn
            return values.astype(narrow).astype(np.float32)
        case Precision.Bfp8 | Precision.Bfp4:
            return _shared_exponent(values, precision.bits - 1)
    return values


def _shared_exponent(values: Array, mantissa_bits: int) -> Array:
    """Each run of 16 along the last axis keeps its largest exponent, and each element a sign and a mantissa.
    An infinity or a NaN has the exponent after the last finite one, and stays what it is."""
    width = values.shape[-1]
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -width % 16)])
    runs = padded.reshape(*values.shape[:-1], -1, 16)
    largest = np.abs(runs).max(axis=-1, keepdims=True)
    exponent = np.where(largest < np.inf, np.frexp(largest)[1], np.int32(129))
    mantissa = np.minimum(np.rint(np.ldexp(np.abs(runs), mantissa_bits - exponent)), 2**mantissa_bits - 1)
    with np.errstate(over="ignore"):
        result: Array = np.copysign(np.ldexp(mantissa, exponent - mantissa_bits), runs)
    np.copyto(result, runs, where=np.isnan(runs))
    return result.reshape(padded.shape)[..., :width]
