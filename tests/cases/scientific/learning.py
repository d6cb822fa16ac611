"""Small networks, statistics and signal processing, as they are commonly written."""

import numpy as np


def relu(x):
    return np.maximum(x, 0)


def sigmoid(x):
    return 1.0 / (1.0 + np.exp(-x))


def softmax(x, axis=-1):
    e = np.exp(x - np.max(x, axis=axis, keepdims=True))
    return e / np.sum(e, axis=axis, keepdims=True)


def perceptron(x, w1, b1, w2, b2):
    for w, b in zip([w1, w2], [b1, b2], strict=True):
        x = relu(x @ w + b)
    return softmax(x)


def train(X, labels, W1, W2, epochs, rate=0.1):
    n = X.shape[0]
    losses = []
    for _ in range(epochs):
        hidden = np.tanh(X.dot(W1))
        probabilities = softmax(hidden.dot(W2), axis=1)
        losses.append(-np.log(probabilities[range(n), labels]).mean())
        delta = probabilities
        delta[np.arange(n), labels] -= 1
        delta /= n
        back = delta @ W2.T * (1 - np.power(hidden, 2))
        W2 -= rate * hidden.T @ delta
        W1 -= rate * X.T @ back
    return np.array(losses)


def adam(X, y, steps, rate=0.1, betas=(0.9, 0.999)):
    w, b = np.zeros(X.shape[1]), 0.0
    m = v = 0
    for t in range(1, steps + 1):
        error = sigmoid(X @ w + b) - (y > 0)
        gradient = X.T @ error / len(y)
        m = betas[0] * m + (1 - betas[0]) * gradient
        v = betas[1] * v + (1 - betas[1]) * gradient**2
        w -= rate * (m / (1 - betas[0] ** t)) / (np.sqrt(v / (1 - betas[1] ** t)) + 1e-8)
        b -= rate * error.mean()
    return w, b


def convolve(images, filters):
    k = filters.shape[0]
    n, height, width, _ = images.shape
    out = np.empty((n, height - k + 1, width - k + 1, filters.shape[3]), dtype=np.float32)
    for i in range(out.shape[1]):
        for j in range(out.shape[2]):
            patch = images[:, i : i + k, j : j + k, :, np.newaxis]
            out[:, i, j, :] = np.sum(patch * filters[np.newaxis], axis=(1, 2, 3))
    return out


def small_cnn(images, filters, dense):
    x = relu(convolve(images, filters))
    x = (x - x.mean(axis=0, keepdims=True)) / np.sqrt(x.var(axis=0, keepdims=True) + 1e-2)
    n, h, w, c = x.shape
    x = x.reshape(n, h // 2, 2, w // 2, 2, c).max(axis=(2, 4))
    return np.reshape(x, (n, -1)) @ dense


def lstm(xs, W, U, bias):
    h = np.zeros(U.shape[0], dtype=xs.dtype)
    c = np.zeros_like(h)
    outputs = []
    for x in xs:
        i, f, o, g = np.split(x @ W + h @ U + bias, 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        outputs.append(h)
    return np.stack(outputs)


def transformer_block(tokens, table, qkv, out, heads=2):
    x = table[tokens]
    T, D = x.shape
    normed = (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-5)
    q, k, v = [part.reshape(T, heads, D // heads).transpose(1, 0, 2) for part in np.split(normed @ qkv, 3, axis=-1)]
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(D // heads) + (1 - np.tri(T, dtype=x.dtype)) * -1e10
    y = (softmax(scores) @ v).transpose(1, 0, 2).reshape(T, D) @ out
    return x + 0.5 * y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))


def k_means(points, k, iterations=3):
    centres = points[:k].copy()
    for _ in range(iterations):
        distances = np.linalg.norm(points[:, np.newaxis] - centres, axis=2)
        labels = np.argmin(distances, axis=1)
        centres = np.array([points[labels == j].mean(axis=0) for j in range(k)])
    return centres, labels


def nearest_neighbours(train, values, queries, k=3):
    d2 = (queries**2).sum(1)[:, None] - 2 * queries @ train.T + (train**2).sum(1)
    return values[np.argsort(d2, axis=1)[:, :k]].mean(axis=1)


def mixture(x, mu, iterations):
    sigma, weight = np.ones_like(mu), np.full(mu.shape, 1 / mu.size)
    for _ in range(iterations):
        r = weight * np.exp(-0.5 * ((x[:, None] - mu) / sigma) ** 2) / sigma
        r /= r.sum(axis=1)[:, None]
        n = r.sum(axis=0)
        mu, weight = r.T @ x / n, n / len(x)
        sigma = np.sqrt(np.einsum("ik,ik->k", r, (x[:, None] - mu) ** 2) / n)
    return mu, sigma


def viterbi(seen, move, emit):
    score = np.log(emit[:, seen[0]])
    came_from = np.zeros((len(seen), len(move)), dtype=np.int32)
    for t in range(1, len(seen)):
        options = score[:, None] + np.log(move)
        came_from[t] = options.argmax(axis=0)
        score = options.max(axis=0) + np.log(emit[:, seen[t]])
    path = [int(score.argmax())]
    for t in range(len(seen) - 1, 0, -1):
        path.append(came_from[t, path[-1]])
    return path[::-1]


def edges(image):
    kernel = np.array([[1, 0, -1], [2, 0, -2], [1, 0, -1]], dtype=np.float64)
    padded = np.pad(image, ((1, 1), (1, 1)), mode="edge")
    gx, gy = np.zeros_like(image), np.zeros_like(image)
    for i, j in np.ndindex(*image.shape):
        window = padded[i : i + 3, j : j + 3]
        gx[i, j], gy[i, j] = (window * kernel).sum(), np.sum(window * kernel.T)
    size = np.sqrt(gx**2 + gy**2)
    return np.clip(size / size.max(), 0.1, 0.9)


def moving_statistics(x, window=4):
    sums = np.cumsum(np.insert(x, 0, 0))
    smooth = np.convolve(x, np.ones(window) / window, mode="valid")
    drawdown = np.max(np.maximum.accumulate(x) - x)
    return (sums[window:] - sums[:-window]) / window, smooth, drawdown, np.percentile(x, 75)


def factorise(V, W, H, iterations):
    for _ in range(iterations):
        H *= (W.T @ V) / (W.T @ W @ H + 1e-9)
        W *= (V @ H.T) / (W @ H @ H.T + 1e-9)
    return np.linalg.norm(V - W @ H, "fro")
