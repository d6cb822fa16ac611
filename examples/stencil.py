import numpy as np


def stencil(grid):
    """One Jacobi step: each inner point becomes the mean of itself and its four neighbours."""
    rows, columns = grid.shape
    out = np.zeros((rows - 2, columns - 2))
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            out[i - 1, j - 1] = 0.2 * (grid[i, j] + grid[i - 1, j] + grid[i + 1, j] + grid[i, j - 1] + grid[i, j + 1])
    return out
