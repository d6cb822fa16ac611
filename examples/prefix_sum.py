import numpy as np


def prefix_sum(x):
    sums = np.zeros_like(x)
    total = 0
    for i in range(len(x)):
        total += x[i]
        sums[i] = total
    return sums
