"""Linear algebra and optimisation, as they are commonly written."""

import numpy as np
import numpy.linalg as la


def conjugate_gradient(A, b, tol=1e-4, max_iter=50):
    x = np.zeros_like(b)
    r = b - A @ x
    p = r.copy()
    rs_old = r @ r
    for _ in range(max_iter):
        Ap = A @ p
        alpha = rs_old / np.dot(p, Ap)
        x = x + alpha * p
        r -= alpha * Ap
        rs_new = r.dot(r)
        if np.sqrt(rs_new) < tol:
            break
        p = r + (rs_new / rs_old) * p
        rs_old = rs_new
    return x


def jacobi_solve(A, b, x0=None, tol=1e-3):
    x = np.zeros(len(b)) if x0 is None else x0
    D = np.diag(A)
    R = A - np.diagflat(D)
    err, it = np.inf, 0
    while err > tol and it < 100:
        x_new = (b - np.dot(R, x)) / D
        err = la.norm(x_new - x, ord=np.inf)
        x = x_new
        it += 1
    return x, it


def gauss_seidel(A, b, sweeps):
    n = A.shape[0]
    x = np.zeros(n, dtype=A.dtype)
    for _ in range(sweeps):
        x_old = x.copy()
        for i in range(n):
            x[i] = (b[i] - A[i, :i] @ x[:i] - A[i, i + 1 :] @ x_old[i + 1 :]) / A[i, i]
    return x


def power_iteration(A, iterations=8):
    v = np.ones(A.shape[1])
    for _ in range(iterations):
        w = A.dot(v)
        v = w / np.linalg.norm(w)
    return v @ A @ v, v


def lu_pivoted(A):
    n = len(A)
    U, L, order = A.astype(float), np.eye(n), np.arange(n)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(U[k:, k]))
        if p != k:
            U[[k, p], k:] = U[[p, k], k:]
            L[[k, p], :k] = L[[p, k], :k]
            order[[k, p]] = order[[p, k]]
        L[k + 1 :, k] = U[k + 1 :, k] / U[k, k]
        U[k + 1 :, k:] -= np.outer(L[k + 1 :, k], U[k, k:])
    return order, L, np.triu(U)


def cholesky(A):
    A[0, 0] = np.sqrt(A[0, 0])
    for i in range(1, A.shape[0]):
        for j in range(i):
            A[i, j] -= np.dot(A[i, :j], A[j, :j])
            A[i, j] /= A[j, j]
        A[i, i] = np.sqrt(A[i, i] - np.sum(A[i, :i] ** 2))


def gram_schmidt(A):
    Q = np.zeros_like(A)
    R = np.zeros((A.shape[1], A.shape[1]), dtype=A.dtype)
    for k in range(A.shape[1]):
        v = A[:, k].copy()
        R[:k, k] = Q[:, :k].T @ v
        v -= Q[:, :k] @ R[:k, k]
        R[k, k] = la.norm(v)
        Q[:, k] = v / R[k, k]
    return Q, R


def householder(A):
    m, n = A.shape
    R = A.copy()
    Q = np.identity(m)
    for k in range(n):
        v = R[k:, k].copy()
        v[0] += np.copysign(np.linalg.norm(v), v[0])
        v /= np.linalg.norm(v)
        H = np.eye(m)
        H[k:, k:] -= 2.0 * np.outer(v, v)
        R = H @ R
        Q = Q @ H.T
    return Q, np.triu(R)


def thomas(a, b, c, d):
    n = len(d)
    b, d = map(np.array, (b, d))
    for i in range(1, n):
        w = a[i - 1] / b[i - 1]
        b[i] -= w * c[i - 1]
        d[i] -= w * d[i - 1]
    x = np.empty(n)
    x[-1] = d[-1] / b[-1]
    for i in reversed(range(n - 1)):
        x[i] = (d[i] - c[i] * x[i + 1]) / b[i]
    return x


def levinson(r):
    y = np.empty_like(r)
    alpha, beta = -r[0], 1.0
    y[0] = alpha
    for k in range(1, r.shape[0]):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + np.flip(r[:k]) @ y[:k]) / beta
        y[:k] += alpha * y[k - 1 :: -1]
        y[k] = alpha
    return y


def ridge(X, y, strength=0.1):
    X = np.hstack([np.ones((X.shape[0], 1)), X])
    w = np.linalg.solve(X.T @ X + strength * np.eye(X.shape[1]), X.T @ y)
    return w, 1 - np.sum((y - X @ w) ** 2) / np.sum((y - y.mean()) ** 2)


def newton(x):
    def residual(v):
        return np.array([v[0] ** 2 + v[1] ** 2 - 4, np.exp(v[0]) + v[1] - 1])

    def jacobian(v):
        return np.array([[2 * v[0], 2 * v[1]], [np.exp(v[0]), 1]])

    while np.linalg.norm(residual(x)) > 1e-3:
        x = x - np.linalg.solve(jacobian(x), residual(x))
    return x


def kalman(F, H, zs):
    n = F.shape[0]
    x, P = np.zeros((n, 1)), np.eye(n)
    track = np.ndarray((len(zs), n), dtype=np.float64)
    for t, z in enumerate(zs):
        x = F @ x
        P = F @ P @ F.T + 0.01 * np.eye(n)
        K = P @ H.T @ np.linalg.inv(H @ P @ H.T + np.eye(len(z)))
        x = x + K @ (z.reshape(-1, 1) - H @ x)
        P = (np.eye(n) - K @ H) @ P
        track[t] = x[:, 0]
    return track


def pagerank(links, damping=0.85):
    n = links.shape[0]
    M = links / links.sum(axis=0, keepdims=True)
    rank, last = np.full(n, 1.0 / n), np.zeros(n)
    while not np.allclose(rank, last, atol=1e-3):
        last = rank
        rank = damping * M @ rank + (1 - damping) / n
    return rank


def sparse_product(starts, columns, values, x):
    y = np.empty(starts.size - 1, values.dtype)
    for row in range(len(y)):
        span = slice(starts[row], starts[row + 1])
        y[row] = values[span] @ x[columns[span]]
    return y


def shortest_paths(distance):
    for k in range(len(distance)):
        distance[:] = np.minimum(distance, np.add.outer(distance[:, k], distance[k, :]))


def correlation(data):
    spread = data.std(axis=0)
    spread[spread <= 0.1] = 1.0
    data -= data.mean(axis=0)
    data /= np.sqrt(len(data)) * spread
    m = data.shape[1]
    result = np.eye(m, dtype=data.dtype)
    for i in range(m - 1):
        result[i + 1 :, i] = result[i, i + 1 :] = data[:, i] @ data[:, i + 1 :]
    return result
