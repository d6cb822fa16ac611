import math

import numpy as np


def kmeans(points, centres):
    """One step of Lloyd's algorithm: each centre moves to the mean of the points nearest to it."""
    clusters, dimensions = centres.shape
    sums = np.zeros((clusters, dimensions))
    counts = np.zeros(clusters, dtype=np.int32)
    for p in range(len(points)):
        nearest, least = 0, math.inf
        for c in range(clusters):
            distance = 0.0
            for d in range(dimensions):
                distance += (points[p, d] - centres[c, d]) ** 2
            if distance < least:
                nearest, least = c, distance
        counts[nearest] += 1
        for d in range(dimensions):
            sums[nearest, d] += points[p, d]
    moved = np.zeros((clusters, dimensions))
    for c in range(clusters):
        for d in range(dimensions):
            moved[c, d] = sums[c, d] / max(counts[c], 1)
    return moved
