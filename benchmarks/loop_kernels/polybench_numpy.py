"""The kernels of polybench/, written with NumPy's slices and products. Each has the name and arguments of its loops."""

import numpy as np


def gemm(alpha, beta, C, A, B):
    C *= beta
    C += alpha * (A @ B)


def two_mm(alpha, beta, A, B, C, D):
    D[:] = alpha * A @ B @ C + beta * D


def atax(A, x, y):
    y[:] = A.T @ (A @ x)


def bicg(A, s, q, p, r):
    s[:] = r @ A
    q[:] = A @ p


def gemver(alpha, beta, A, u1, v1, u2, v2, w, x, y, z):
    A += np.outer(u1, v1) + np.outer(u2, v2)
    x += beta * (A.T @ y) + z
    w += alpha * (A @ x)


def gesummv(alpha, beta, A, B, x, y):
    y[:] = alpha * (A @ x) + beta * (B @ x)


def doitgen(A, C4):
    A[:] = A @ C4


def syrk(alpha, beta, C, A):
    for i in range(len(C)):
        C[i, : i + 1] = beta * C[i, : i + 1] + alpha * (A[: i + 1] @ A[i])


def trisolv(L, x, b):
    for i in range(len(b)):
        x[i] = (b[i] - L[i, :i] @ x[:i]) / L[i, i]


def lu(A):
    for k in range(len(A)):
        A[k + 1 :, k] /= A[k, k]
        A[k + 1 :, k + 1 :] -= np.outer(A[k + 1 :, k], A[k, k + 1 :])


def durbin(r, y):
    y[0] = alpha = -r[0]
    beta = 1.0
    for k in range(1, len(r)):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + r[:k][::-1] @ y[:k]) / beta
        y[:k] += alpha * y[:k][::-1]
        y[k] = alpha


def correlation(data, corr):
    stddev = data.std(axis=0)
    stddev[stddev <= 0.1] = 1.0
    data[:] = (data - data.mean(axis=0)) / (len(data) ** 0.5 * stddev)
    corr[:] = data.T @ data
    np.fill_diagonal(corr, 1.0)


def floyd_warshall(path):
    for k in range(len(path)):
        path[:] = np.minimum(path, path[:, k, None] + path[k])


def jacobi_1d(steps, A, B):
    for _ in range(steps):
        B[1:-1] = 0.33333 * (A[:-2] + A[1:-1] + A[2:])
        A[1:-1] = 0.33333 * (B[:-2] + B[1:-1] + B[2:])


def jacobi_2d(steps, A, B):
    for _ in range(steps):
        B[1:-1, 1:-1] = 0.2 * (A[1:-1, 1:-1] + A[1:-1, :-2] + A[1:-1, 2:] + A[2:, 1:-1] + A[:-2, 1:-1])
        A[1:-1, 1:-1] = 0.2 * (B[1:-1, 1:-1] + B[1:-1, :-2] + B[1:-1, 2:] + B[2:, 1:-1] + B[:-2, 1:-1])
