"""Scales each row to a root mean square of 1, and then by a gain."""

import numpy as np


def rms_norm(x, gain, epsilon=1e-6):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
