import numpy as np


def histogram(values, bins):
    counts = np.zeros(bins, dtype=np.int32)
    for value in values:
        counts[value] += 1
    return counts
