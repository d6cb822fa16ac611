import math

import numpy as np


def layer_norm(x, gain, bias, epsilon=1e-5):
    """Each row is brought to mean 0 and variance 1, then scaled and shifted."""
    rows, width = x.shape
    y = np.zeros((rows, width))
    for r in range(rows):
        total = 0.0
        for c in range(width):
            total += x[r, c]
        mean = total / width
        squares = 0.0
        for c in range(width):
            squares += (x[r, c] - mean) ** 2
        scale = 1.0 / math.sqrt(squares / width + epsilon)
        for c in range(width):
            y[r, c] = (x[r, c] - mean) * scale * gain[c] + bias[c]
    return y
