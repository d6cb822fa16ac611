"""The matrix unit and the packer, rounding where the chip does.

The multiplier is 7 bits of A by 5 of B, and a fidelity is how many of the four pairs of high and low parts it adds.
It rounds each product to the last place of the largest among eight, and adds sixteen at a time to DST.
"""

import numpy as np
from numpy.typing import NDArray

from meshloom import native
from meshloom.ir.formats import Array
from meshloom.ir.precision import Precision
from meshloom.sim.formats import rounded
from meshloom.target.tensix import FACE, TILE

GROUP = 8
TF32_BITS = 11

_EXPONENT = 0x7F80_0000
_PASS_SCALES = np.array([1, 2.0**-5, 2.0**-7, 2.0**-12], np.float32) * np.float32(1.5 * 2**13)
"""Adding a number this many times a group's largest exponent rounds a product to the multiplier's last place."""
_AWAY = np.float32(1 + 2.0**-16)
"""Too small a factor to change a product, but it sends a tie away from zero."""


def multiply(dst: Array, a: Array, b: Array, passes: int, accumulator: Precision) -> None:
    """Adds a @ b to `dst`, which is contiguous."""
    if not accumulator.is_float:
        dst += (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
        return
    (rows, depth), columns = a.shape, b.shape[1]
    a, b = np.ascontiguousarray(a), np.ascontiguousarray(b)
    a_high, b_high = truncated(a, 7), truncated(b, 5)
    a_parts = np.stack([a_high * _AWAY, (a - a_high) * _AWAY, _masked(a, _EXPONENT)])
    b_parts = np.stack([b_high, b - b_high, _masked(b, _EXPONENT)])
    scratch = np.empty((TILE // GROUP + 2) * columns, np.float32)
    narrow = int(accumulator is Precision.Bf16)
    _accumulate(dst, dst.view(np.uint32), a_parts, b_parts, scratch, _PASS_SCALES, rows, depth, columns, passes, narrow)


def scaled(a: Array, b: Array, passes: int) -> Array:
    """The products of two arrays' elements, from the same parts as those of matrices."""
    a_high, b_high = truncated(a, 7), truncated(b, 5)
    parts = [x * y for x in (a_high, a - a_high) for y in (b_high, b - b_high)]
    return np.asarray(sum(parts[:passes]))


def truncated(values: Array, bits: int) -> Array:
    """The leading `bits` significant bits of each float."""
    return _masked(values, 2**32 - 2 ** (24 - bits))


def packed(values: Array, precision: Precision) -> Array:
    """DST as the packer stores it. Ties go away from zero, and bfp4 is bfp8 cut short."""
    if precision is Precision.Bf16:
        return nearest(values, 8)
    if not precision.is_block:
        return values
    runs = rounded(nearest(values, 7) * _AWAY, Precision.Bfp8).reshape(-1, FACE)
    if precision is Precision.Bfp4:
        _, exponent = np.frexp(np.abs(runs).max(axis=1, keepdims=True))
        runs = np.ldexp(np.trunc(np.ldexp(runs, 3 - exponent)), exponent - 3)
    return runs.reshape(values.shape)


def nearest(values: Array, bits: int) -> Array:
    return truncated((values.view(np.uint32) + np.uint32(2 ** (23 - bits))).view(np.float32), bits)


def _masked(values: Array, mask: int) -> Array:
    return (values.view(np.uint32) & np.uint32(mask)).view(np.float32)


@native.kernel
def _accumulate(
    dst: native.Floats,
    dst_bits: NDArray[np.uint32],
    a: native.Floats,
    b: native.Floats,
    scratch: native.Floats,
    scales: native.Floats,
    rows: int,
    depth: int,
    columns: int,
    passes: int,
    narrow: int,
) -> int:
    """`a` and `b` each hold three matrices: the high parts, the low parts and the exponents.

    `scratch` has a row for the largest exponents of each group of a tile, one for a group's sum, and one for a face's.
    """
    a_size, b_size = rows * depth, depth * columns
    group_sum = TILE // GROUP * columns
    face_sum = group_sum + columns
    for row in range(rows):
        out = row * columns
        for first in range(0, depth, TILE):
            for j in range(face_sum + columns):
                scratch[j] = 0
            for k in range(first, first + TILE):
                a_exponent, exponents = a[2 * a_size + row * depth + k], 2 * b_size + k * columns
                largest = (k - first) // GROUP * columns
                for j in range(columns):
                    scratch[largest + j] = max(scratch[largest + j], a_exponent * b[exponents + j])
            for phase in range(passes):
                scale = scales[phase]
                for group in range(TILE // GROUP):
                    largest = group * columns
                    for j in range(columns):
                        scratch[group_sum + j] = scratch[largest + j] * scale
                    for k in range(first + group * GROUP, first + (group + 1) * GROUP):
                        a_part, b_parts = a[phase // 2 * a_size + row * depth + k], phase % 2 * b_size + k * columns
                        for j in range(columns):
                            scratch[group_sum + j] += a_part * b[b_parts + j]
                    for j in range(columns):
                        scratch[face_sum + j] += scratch[group_sum + j] - scratch[largest + j] * scale
                    if (group + 1) * GROUP % FACE:
                        continue
                    for j in range(columns):
                        dst[out + j] += scratch[face_sum + j]
                        scratch[face_sum + j] = 0
                    if narrow:
                        for j in range(columns):
                            dst_bits[out + j] = (dst_bits[out + j] + 0x8000) & 0xFFFF_0000
    return 0
