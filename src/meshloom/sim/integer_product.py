"""Integer matrix products at the speed of floating point, where that is exact."""

import numpy as np

from meshloom.ir.formats import Array


def magnitude(values: Array) -> int:
    return max(int(values.max(initial=0)), -int(values.min(initial=0)))


def exact_product(a: Array, b: Array) -> Array:
    """The product of integer matrices, modulo 2**64."""
    if magnitude(a) * magnitude(b) * a.shape[-1] < 2**53:
        return np.matmul(a, b, dtype=np.float64).astype(np.int64)  # type: ignore[no-any-return]
    return np.matmul(a, b, dtype=np.int64)  # type: ignore[no-any-return]
