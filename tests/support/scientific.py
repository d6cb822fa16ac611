"""Seeded arguments for the programs in cases/scientific."""

import numpy as np
from support.paths import CASES
from support.programs import source_of

FOLDER = CASES / "scientific"


def _arguments():
    rng = np.random.default_rng(0)

    def f(*shape):
        return rng.uniform(-1, 1, shape)

    def f32(*shape):
        return f(*shape).astype(np.float32)

    def positive(*shape):
        return rng.uniform(0.1, 0.9, shape)

    def definite(n):
        return (a := f(n, n)) @ a.T / n + 2 * np.eye(n)

    solvers = {
        "conjugate_gradient": (definite(8), f(8)),
        "jacobi_solve": (definite(8), f(8)),
        "gauss_seidel": (definite(6), f(6), 3),
        "power_iteration": (definite(8),),
        "lu_pivoted": (f(6, 6),),
        "cholesky": (definite(6),),
        "gram_schmidt": (f(8, 5),),
        "householder": (f(6, 4),),
        "thomas": (f(7), f(8) + 4, f(7), f(8)),
        "levinson": (f(8) / 8,),
        "ridge": (f(12, 3), f(12)),
        "newton": (np.array([1.0, -1.5]),),
        "kalman": (f(3, 3), f(2, 3), f(4, 2)),
        "pagerank": (positive(8, 8),),
        "sparse_product": (np.array([0, 3, 3, 7, 12], np.uint32), rng.integers(0, 6, 12, np.uint32), f(12), f(6)),
        "shortest_paths": (rng.integers(1, 50, (7, 7), np.int32),),
        "correlation": (f(12, 6),),
    }
    physics = {
        "heat": (f(8, 9), 3),
        "heat_3d": (4, f(5, 6, 7), f(5, 6, 7)),
        "laplace": (f(8, 8), f(8)),
        "wave": (12, 7),
        "cavity": (f(7, 7), f(7, 7), f(7, 7), 2),
        "gray_scott": (positive(6, 8), positive(6, 8), 3),
        "life": (rng.integers(0, 2, (6, 7), np.uint8), 3),
        "lattice_boltzmann": (positive(5, 6, 5), 2),
        "multigrid": (np.zeros(17), f(17)),
        "fdtd": (f(6, 7), f(6, 7), f(6, 7), f(3)),
        "limited_diffusion": (f(8, 9, 3), np.zeros((4, 5, 3)), f(4, 5, 3)),
        "n_body": (f(6, 3), f(6, 3), positive(6, 1)),
        "lennard_jones": (2 * f(7, 3),),
        "lorenz": (f(3), 5),
        "pendulums": (f(6), 5),
        "deposit": (positive(20), 8),
        "haversine": (60 * f(6), 80 * f(6)),
        "radial_profile": (f(7, 8), 4),
        "option_tree": (100.0, 95.0, 80),
        "mandelbrot": (8, 6),
        "spectrum": (f(8),),
        "spectral_poisson": (f(6, 6),),
        "split_step": (f(12), 3),
    }
    learning = {
        "perceptron": (f32(4, 8), f32(8, 6), f32(6), f32(6, 3), f32(3)),
        "train": (f(8, 4), rng.integers(0, 3, 8), f(4, 5), f(5, 3), 3),
        "adam": (f(10, 4), f(10), 4),
        "small_cnn": (f32(3, 6, 6, 2), f32(3, 3, 2, 3), f32(12, 4)),
        "lstm": (f32(4, 3), f32(3, 16), f32(4, 16), f32(16)),
        "transformer_block": (rng.integers(0, 9, 5), f32(9, 8), f32(8, 24), f32(8, 8)),
        "k_means": (f(16, 2), 3),
        "nearest_neighbours": (f(9, 3), f(9), f(4, 3)),
        "mixture": (f(12), f(3), 3),
        "viterbi": (rng.integers(0, 4, 6), positive(3, 3), positive(3, 4)),
        "edges": (f(5, 6),),
        "moving_statistics": (f(12),),
        "factorise": (positive(6, 5), positive(6, 2), positive(2, 5), 3),
    }
    files = {"solvers": solvers, "physics": physics, "learning": learning}
    return {name: (file, args) for file, programs in files.items() for name, args in programs.items()}


PROGRAMS = _arguments()


def program(name):
    """Its source, and its arguments by name."""
    file, values = PROGRAMS[name]
    source, scope = source_of(FOLDER / f"{file}.py"), {}
    exec(source.text, scope)
    return source, dict(zip(scope[name].__code__.co_varnames, values, strict=False))
