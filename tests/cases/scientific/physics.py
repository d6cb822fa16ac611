"""Stencils, particles and integrators, as they are commonly written."""

import math

import numpy as np
from numpy import cos, pi, sin

G = 1.0
VELOCITIES = np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]])
WEIGHTS = np.array([1 / 3] + [1 / 6] * 4)


def heat(u, steps, alpha=0.1):
    for _ in range(steps):
        un = u.copy()
        u[1:-1, 1:-1] = un[1:-1, 1:-1] + alpha * (
            un[2:, 1:-1] + un[:-2, 1:-1] + un[1:-1, 2:] + un[1:-1, :-2] - 4 * un[1:-1, 1:-1]
        )
        u[0, :] = u[-1, :] = 0
        u[:, 0] = u[:, 1]
    return u


def heat_3d(steps, A, B):
    inner = (slice(1, -1),) * 3
    for _ in range(1, steps):
        B[inner] = A[inner] + 0.125 * (A[2:, 1:-1, 1:-1] + A[:-2, 1:-1, 1:-1] + A[1:-1, 1:-1, 2:] - 3 * A[inner])
        A, B = B, A


def laplace(p, y, target=0.05):
    change = 1
    pn = np.empty_like(p)
    while change > target:
        pn = p.copy()
        p[1:-1, 1:-1] = 0.25 * (pn[1:-1, 2:] + pn[1:-1, 0:-2] + pn[2:, 1:-1] + pn[0:-2, 1:-1])
        p[:, -1] = y
        p[0, :] = p[1, :]
        change = np.sum(np.abs(p[:] - pn[:])) / np.sum(np.abs(pn[:]))
    return p


def wave(nx, nt, courant=0.5):
    x = np.linspace(0, 1, nx + 1)
    u, u_1, u_2 = np.zeros(nx + 1), sin(pi * x), sin(pi * x)
    for _ in range(nt):
        u[1:-1] = 2 * u_1[1:-1] - u_2[1:-1] + courant**2 * np.diff(u_1, 2)
        u[[0, -1]] = 0
        u_2, u_1, u = u_1, u, u_2
    return u_1


def source_term(b, u, v, dt, h):
    du = (u[1:-1, 2:] - u[1:-1, :-2]) / (2 * h)
    dv = (v[2:, 1:-1] - v[:-2, 1:-1]) / (2 * h)
    b[1:-1, 1:-1] = (du + dv) / dt - du**2 - dv**2


def pressure(p, b, h, sweeps):
    for _ in range(sweeps):
        pn = p.copy()
        p[1:-1, 1:-1] = (pn[1:-1, 2:] + pn[1:-1, :-2] + pn[2:, 1:-1] + pn[:-2, 1:-1] - h**2 * b[1:-1, 1:-1]) / 4
        p[:, -1] = p[:, -2]
        p[-1, :] = 0


def cavity(u, v, p, steps, dt=0.01, h=0.5):
    b = np.zeros(u.shape)
    for _ in range(steps):
        un, vn = u.copy(), v.copy()
        source_term(b, u, v, dt, h)
        pressure(p, b, h, sweeps=3)
        u[1:-1, 1:-1] -= dt / h * (un[1:-1, 1:-1] * (un[1:-1, 1:-1] - un[1:-1, :-2]) + (p[1:-1, 2:] - p[1:-1, :-2]) / 2)
        v[1:-1, 1:-1] -= dt / h * (vn[1:-1, 1:-1] * (vn[1:-1, 1:-1] - vn[:-2, 1:-1]) + (p[2:, 1:-1] - p[:-2, 1:-1]) / 2)
        u[-1, :] = 1
    return u, v, p


def periodic_laplacian(Z):
    return sum(np.roll(Z, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * Z


def gray_scott(U, V, steps, feed=0.04, kill=0.06):
    for _ in range(steps):
        reaction = U * V**2
        U += 0.16 * periodic_laplacian(U) - reaction + feed * (1 - U)
        V += 0.08 * periodic_laplacian(V) + reaction - (feed + kill) * V


def life(board, steps):
    for _ in range(steps):
        padded = np.pad(board, 1, mode="wrap")
        neighbours = np.zeros(board.shape, dtype=int)
        for i in range(3):
            for j in range(3):
                neighbours += padded[i : i + board.shape[0], j : j + board.shape[1]]
        board = ((neighbours == 3) | ((board == 1) & (neighbours == 4))).astype(board.dtype)
    return board


def lattice_boltzmann(f, steps, omega=1.2):
    for _ in range(steps):
        rho = np.sum(f, axis=2)
        u = np.einsum("xyq,qd->xyd", f, VELOCITIES) / rho[..., np.newaxis]
        f += omega * (rho[:, :, None] * WEIGHTS * (1 + 3 * u @ VELOCITIES.T) - f)
        for q, (cx, cy) in enumerate(VELOCITIES):
            f[:, :, q] = np.roll(np.roll(f[:, :, q], cx, axis=0), cy, axis=1)
    return rho


def red_black(u, f, sweeps):
    for _ in range(sweeps):
        u[1:-1:2] = 0.5 * (u[:-2:2] + u[2::2] + f[1:-1:2])
        u[2:-1:2] = 0.5 * (u[1:-2:2] + u[3::2] + f[2:-1:2])
    return u


def v_cycle(u, f):
    u = red_black(u, f, 1)
    if len(u) > 3:
        r = np.zeros_like(u)
        r[1:-1] = f[1:-1] + u[:-2] - 2 * u[1:-1] + u[2:]
        e = v_cycle(np.zeros(len(u) // 2 + 1), 4 * r[::2])
        u[::2] += e
        u[1::2] += (e[:-1] + e[1:]) / 2
    return red_black(u, f, 1)


def multigrid(u, f):
    return v_cycle(u, f)


def fdtd(ex, ey, hz, pulse):
    for t in range(pulse.shape[0]):
        ey[0, :] = pulse[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


def limited_diffusion(field, out, k):
    lap = 4.0 * field[1:-1, 1:-1, :] - (field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2])
    flux = lap[1:, 1:-1] - lap[:-1, 1:-1]
    flux = np.where(flux * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0, flux)
    out[:, :, :] = field[2:-2, 2:-2] - k * (flux[1:] - flux[:-1])


def accelerations(pos, mass, softening):
    x, y, z = pos[:, 0:1], pos[:, 1:2], pos[:, 2:3]
    dx, dy, dz = x.T - x, y.T - y, z.T - z
    inverse = dx**2 + dy**2 + dz**2 + softening**2
    inverse[inverse > 0] = inverse[inverse > 0] ** (-1.5)
    return G * np.hstack(((dx * inverse) @ mass, (dy * inverse) @ mass, (dz * inverse) @ mass))


def n_body(pos, vel, mass, end=0.03, dt=0.01):
    vel -= np.mean(mass * vel, 0) / np.mean(mass)
    steps = int(np.ceil(end / dt))
    energy = np.zeros(steps)
    acc = accelerations(pos, mass, softening=0.1)
    for i in range(steps):
        vel += acc * dt / 2.0
        pos += vel * dt
        acc = accelerations(pos, mass, 0.1)
        vel += acc * dt / 2.0
        energy[i] = 0.5 * np.sum(np.sum(mass * vel**2))
    return energy


def lennard_jones(pos, box=4.0, cutoff=2.5):
    d = pos[:, None, :] - pos[None, :, :]
    d -= box * np.round(d / box)
    r2 = (d**2).sum(-1) + 0.5
    np.fill_diagonal(r2, np.inf)
    inv6 = np.where(r2 < cutoff**2, r2**-3, 0.0)
    force = np.sum((48 * inv6 * (inv6 - 0.5) / r2)[..., None] * d, axis=1)
    return force, 4 * np.sum((inv6**2 - inv6)[np.triu_indices(len(pos), k=1)])


def lorenz_slope(state, t, sigma=10.0, rho=28.0, beta=8 / 3):
    x, y, z = state
    return np.array([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])


def runge_kutta(f, y0, times):
    path = np.zeros((len(times), len(y0)))
    path[0] = y = y0
    for i, h in enumerate(np.diff(times)):
        k1 = f(y, times[i])
        k2 = f(y + h / 2 * k1, times[i] + h / 2)
        k3 = f(y + h / 2 * k2, times[i] + h / 2)
        k4 = f(y + h * k3, times[i] + h)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path[i + 1] = y
    return path


def lorenz(y0, n):
    return runge_kutta(lorenz_slope, y0, np.linspace(0, 0.05, n))


def pendulums(theta, steps, dt=0.05):
    omega = np.zeros_like(theta)
    history = []
    for _ in range(steps):
        omega = omega - dt * sin(theta)
        theta = theta + dt * omega
        history.append(theta)
    history = np.array(history)
    return history[::2], (1 - cos(history)).mean(axis=0)


def deposit(x, cells):
    left = np.floor(x * cells).astype(int)
    share = x * cells - left
    density = np.bincount(left, weights=1 - share, minlength=cells)
    np.add.at(density, np.mod(left + 1, cells), share)
    field = -np.gradient(density, 1 / cells)
    return (1 - share) * field[left] + share * field[(left + 1) % cells]


def haversine(lat, lon):
    lat, lon = np.radians(lat), np.deg2rad(lon)
    a = sin((lat[:, None] - lat) / 2) ** 2 + np.outer(cos(lat), cos(lat)) * sin((lon[:, None] - lon) / 2) ** 2
    return 2 * 6371 * np.arctan2(np.sqrt(a), np.sqrt(1 - a))


def radial_profile(image, bins):
    yy, xx = np.mgrid[: image.shape[0], : image.shape[1]]
    radius = np.hypot(xx - 3.3, yy - 2.6)
    means = np.zeros(bins)
    for i in range(bins):
        ring = np.logical_and(i <= radius, radius < i + 1)
        means[i] = image[ring].mean()
    return means


def option_tree(spot, strike, steps, rate=0.05, sigma=0.2):
    up = math.exp(sigma * math.sqrt(1 / steps))
    p = (math.exp(rate / steps) - 1 / up) / (up - 1 / up)
    value = np.maximum(spot * up ** np.arange(-steps, steps + 1, 2) - strike, 0)
    for _ in range(steps):
        value = math.exp(-rate / steps) * (p * value[1:] + (1 - p) * value[:-1])
    return value[0]


def mandelbrot(n, iterations):
    X, Y = np.linspace(-2, 0.5, n), np.linspace(-1.2, 1.2, n)
    C = X + Y[:, None] * 1j
    Z = np.zeros(C.shape, dtype=np.complex128)
    count = np.zeros(C.shape, dtype=np.int64)
    for i in range(iterations):
        inside = np.less(abs(Z), 2.0)
        count[inside] = i
        Z[inside] = Z[inside] ** 2 + C[inside]
    return count


def spectrum(x):
    n = np.arange(len(x))
    X = np.exp(-2j * np.pi * n[:, None] * n / len(x)) @ x
    return np.abs(X) ** 2, (X * X.conj()).real.sum(), X.imag


def spectral_poisson(f, length=2 * pi):
    k = 2 * pi * np.fft.fftfreq(f.shape[0], d=length / f.shape[0])
    kx, ky = np.meshgrid(k, k, indexing="ij")
    k2 = kx**2 + ky**2
    k2[0, 0] = 1
    u_hat = -np.fft.fft2(f) / k2
    u_hat[0, 0] = 0
    return np.real(np.fft.ifft2(u_hat))


def split_step(potential, steps, dt=0.05):
    x = np.linspace(-4, 4, len(potential), endpoint=False)
    psi = np.exp(-(x**2)) * np.exp(1j * x)
    drift = np.exp(-0.5j * dt * (2 * pi * np.fft.fftfreq(len(x), x[1] - x[0])) ** 2)
    for _ in range(steps):
        psi *= np.exp(-1j * dt * potential)
        psi = np.fft.ifft(drift * np.fft.fft(psi))
    return np.abs(psi / np.linalg.norm(psi)) ** 2
