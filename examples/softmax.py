import math

import numpy as np


def softmax(x):
    """Taking away the largest value first keeps every exponential at or below 1."""
    largest = x[0]
    for value in x:
        largest = max(largest, value)
    total = 0.0
    for value in x:
        total += math.exp(value - largest)
    y = np.zeros(len(x))
    for i in range(len(x)):
        y[i] = math.exp(x[i] - largest) / total
    return y
