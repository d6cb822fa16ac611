"""Compares what the front end makes of a program with what real NumPy does."""

import warnings

import numpy as np
from support import programs

from meshloom.frontend.functions import read_function
from meshloom.frontend.reference import run_function
from meshloom.interp.evaluate import evaluate


def assert_close(ours, theirs, tolerance):
    assert np.shape(ours) == np.shape(theirs)
    theirs = np.asarray(theirs)
    if theirs.dtype.kind == "f":
        tolerance = max(tolerance, 200 * np.finfo(theirs.dtype).eps)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(np.asarray(ours, float), theirs, rtol=tolerance, atol=tolerance * min(scale, 1))
    else:
        assert np.asarray(ours).dtype.kind in ("b" if theirs.dtype.kind == "b" else "iu")
        np.testing.assert_array_equal(ours, theirs)


def assert_like_numpy(source, fn, args, tolerance=1e-9):
    """Both the reference and the function that mappers get. Gives that function."""
    function = read_function(source, fn, args)
    with warnings.catch_warnings(action="ignore"):
        returned, after = programs.cpython(source, fn, args)
    for outcome in (run_function(function, args), evaluate(function, args)):
        for ours, theirs in zip(outcome.returned(function), returned, strict=True):
            assert_close(ours, theirs, tolerance)
        for name, value in after.items():
            if isinstance(value, np.ndarray):
                assert_close(np.asarray(outcome.arrays.get(name, args[name]), value.dtype), value, tolerance)
    return function
