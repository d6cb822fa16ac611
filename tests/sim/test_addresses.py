"""Counting bursts, against walking every address."""

from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meshloom.ir.addresses import addresses, bursts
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
    assert bursts(layout, origins, (height, width), 16) == walked(layout, origins, (height, width), 16)
