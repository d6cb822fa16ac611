"""Counting bursts, against walking every address."""

from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meshloom.cost.traffic import box_bursts
from meshloom.cost.traffic import origins as origins_of
from meshloom.design.access import Affine, Box, affine
from meshloom.ir.addresses import addresses, bursts, inner_axis
from meshloom.ir.layout import Border, Digit, Layout, strided


def walked(layout, origins, extent, words, transposed=False, joined=False):
    total = 0
    for starts in product(*origins):
        ranges = [range(max(s, 0), min(s + n, size)) for s, n, size in zip(starts, extent, layout.shape, strict=True)]
        if all(ranges):
            address, real = (each.T if transposed else each for each in addresses(layout, ranges))
            for run in [address.ravel()] if joined else (row[keep] for row, keep in zip(address, real, strict=True)):
                total += int((np.diff(run // words) != 0).sum()) + (run.size > 0)
    return total


@given(st.integers(2, 40), st.integers(2, 70), st.integers(2, 9), st.integers(2, 80), st.integers(-1, 0), st.booleans())
def test_a_matrix_in_boxes(rows, columns, height, width, first, transposed):
    origins = [np.arange(0, rows, height), np.arange(first, columns, width)]
    joined = origins[1].size == 1
    layout, extent = strided("x", (rows, columns), (columns, 1)), (height, width)
    if transposed:
        layout, origins, extent = strided("x", (columns, rows), (1, columns)), origins[::-1], extent[::-1]
    assert bursts(layout, origins, extent, 16) == walked(layout, origins, extent, 16, transposed, joined)


@given(st.integers(5, 20), st.integers(1, 2), st.integers(2, 10), st.integers(2, 40))
def test_a_padded_convolution_window(side, stride, height, width):
    out = (side - 1) // stride + 1
    taps = (Digit(2, side * side), Digit(3, side, 0, 1), Digit(3, 2, 1, 2))
    pixels = (Digit(out, stride * side, 0, stride), Digit(out, 1, 1, 1))
    layout = Layout("x", (taps, pixels), -side - 2, (Border(-1, side), Border(-2, side)))
    origins = [np.arange(0, 18, height), np.arange(0, out * out, width)]
    along_taps = inner_axis(layout, (height, width)) == 0
    assert bursts(layout, origins, (height, width), 16) == walked(layout, origins, (height, width), 16, along_taps)


@given(st.integers(1, 7), st.integers(1, 40), st.integers(-9, 0), st.booleans())
def test_a_long_walk_counted_from_one_period(width, panel, first, along_rows):
    size, counts = 7919, {"p": -(-7919 // (width * panel)) + 1, "s": panel}
    walk = affine(first, p=width * panel, s=width)
    origin, extent, shape = (Affine(), walk), (3, width), (3, size)
    if along_rows:
        origin, extent, shape = origin[::-1], extent[::-1], shape[::-1]
    layout, box = strided("x", shape, (shape[1], 1)), Box("x", origin, extent)
    assert box_bursts(layout, box, counts, 16) == bursts(layout, origins_of(box, counts), extent, 16)


def test_a_convolution_is_walked_along_its_pixels_and_a_narrow_matrix_along_its_rows():
    taps = (Digit(8, 900), Digit(3, 30), Digit(3, 1))
    assert inner_axis(Layout("x", (taps, (Digit(28, 30), Digit(28, 1)))), (72, 64)) == 1
    assert inner_axis(strided("x", (1000, 2), (2, 1)), (64, 2)) == 1
