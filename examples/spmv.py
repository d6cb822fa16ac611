import numpy as np


def spmv(starts, columns, values, x):
    """A sparse matrix, in compressed rows, times a vector."""
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total
    return y
