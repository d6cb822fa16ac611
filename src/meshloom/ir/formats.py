"""How each precision holds values in NumPy."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshloom.ir.precision import Precision

Array = NDArray[Any]


@cache
def carrier(precision: Precision) -> np.dtype[Any]:
    """The NumPy type that holds every value of a format exactly."""
    return np.dtype(np.float32 if precision.is_float else f"int{max(8, precision.bits)}")
