"""The gated feed-forward layer of a language model."""

import numpy as np


def silu(z):
    return z / (1 + np.exp(-z))


def swiglu(x, gate, up, down):
    return (silu(x @ gate) * (x @ up)) @ down
