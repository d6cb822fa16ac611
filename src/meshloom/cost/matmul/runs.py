"""What an operand's boxes cost in bursts, taking every alignment that they can have as equally likely."""

from math import gcd

import numpy as np

from meshloom.cost.matmul.problem import Many, MatmulProblem
from meshloom.ir.addresses import is_plain, matrix_inner_axis, stretch
from meshloom.ir.rounding import ceil_div


def _lowest_bit(a: Many, b: Many) -> Many:
    """Far quicker than the greatest common divisor, and equal to it where either is a power of two."""
    either = a | b
    return either & -either


class Runs:
    """An operand in boxes of `rows` x `columns`. `bursts` is for one pass over it.

    Boxes start afresh at each `tile` of rows and columns, which need not hold a whole number of them.
    """

    def __init__(
        self, problem: MatmulProblem, name: str, rows: Many, columns: Many, tile: tuple[Many, Many] | None = None
    ) -> None:
        layout, words = problem.windows[name], problem.burst_words(name)
        self._shape, self._inner = layout.shape, matrix_inner_axis(layout)
        strides, steady = zip(*map(stretch, layout.axes), strict=True)
        size, stride, across = self._shape[self._inner], strides[self._inner], strides[3 - self._inner]
        self._run, height = (rows, columns) if self._inner == 1 else (columns, rows)
        lines = self._shape[3 - self._inner] if across else ceil_div(self._shape[3 - self._inner], height)
        padded = (digit.stride for digit in layout.digits if digit.border >= 0)
        grain = gcd(words, layout.offset, strides[0], *padded)
        common: Many = np.gcd if words & (words - 1) else _lowest_bit
        runs: Many = lines * ceil_div(size, self._run)
        step = common(np.where(self._run < size, self._run * stride, words), gcd(grain, across))
        if tile:
            span = tile[self._inner - 1]
            runs = lines * (size // span * ceil_div(span, self._run) + ceil_div(size % span, self._run))
            step = common(step, span * stride * (span < size))
        if (length := steady[self._inner]) < size:
            runs = runs + lines * (size / length - ceil_div(size, np.lcm(self._run, length)))
            step = common(step, gcd(length * stride, *(digit.stride for digit in layout.axes[self._inner][:-1])))
        elif across == size * stride and is_plain(layout):
            whole = self._run >= size
            runs = np.where(whole, ceil_div(lines, height), runs)
            step = np.where(whole, common(np.where(height < lines, height * across, words), grain), step)
        self._waste = (words - step) / max(stride, 1) * (stride < words)
        self.bursts = self._shape[0] * np.minimum(
            lines * size, (lines * size * max(stride, 1) + runs * (words - step)) / words
        )

    def first_tile(self, axis: int, tile: Many) -> Many:
        """The share of the bursts that falls to the first tile along an axis. A narrow last tile has more than its
        share, because each run wastes part of a burst."""
        size = self._shape[axis]
        if axis != self._inner:
            return np.minimum(1, tile / size)
        whole, rest = np.divmod(size, tile)
        full, ragged = (length + self._waste * ceil_div(length, self._run) for length in (tile, rest))
        return np.minimum(1, full / (whole * full + ragged))
