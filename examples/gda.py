import numpy as np


def gda(x, label, mean0, mean1):
    """Gaussian discriminant analysis: the scatter of the samples about the mean of their own class."""
    samples, features = x.shape
    scatter = np.zeros((features, features))
    offset = np.zeros(features)
    for r in range(samples):
        for i in range(features):
            offset[i] = x[r, i] - (mean1[i] if label[r] else mean0[i])
        for i in range(features):
            for j in range(features):
                scatter[i, j] += offset[i] * offset[j]
    return scatter
