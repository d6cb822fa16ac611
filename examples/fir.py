import numpy as np


def fir(x, taps):
    """A finite impulse response filter, over the outputs that every tap reaches."""
    y = np.zeros(len(x) - len(taps) + 1)
    for i in range(len(y)):
        total = 0.0
        for k in range(len(taps)):
            total += taps[k] * x[i + len(taps) - 1 - k]
        y[i] = total
    return y
