"""Jacobi relaxation: each step gives every inner point the mean of its four neighbours."""


def jacobi(grid, steps=10):
    old, new = grid.copy(), grid.copy()
    for _ in range(steps):
        new[1:-1, 1:-1] = 0.25 * (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:])
        old, new = new, old
    return old
