"""The softmax of each row, in plain NumPy."""

import numpy as np


def row_softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
