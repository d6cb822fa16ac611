"""A product's operands, and its reference: NumPy in doubles or exact integers, on the operands as they are stored."""

from collections.abc import Iterator, Mapping
from math import prod, sqrt
from typing import Any
from zlib import crc32

import numpy as np

from meshloom.design.design import Design
from meshloom.errors import BadInput
from meshloom.ir.addresses import gather, is_plain, plain_view
from meshloom.ir.arguments import argument, check_names
from meshloom.ir.elementwise import run_steps
from meshloom.ir.formats import Array, carrier, rounded
from meshloom.ir.gemm import Gemm
from meshloom.ir.precision import Precision
from meshloom.ir.products import exact_product, magnitude

MANTISSA_BITS = {
    Precision.Fp32: 24,
    Precision.Fp16: 11,
    Precision.Bf16: 8,
    Precision.Bfp8: 6,
    Precision.Fp8: 4,
    Precision.Bfp4: 2,
}
_BLOCK_WORDS = 2**22
"""The reference is worked out in blocks of rows of about this size, to keep its memory small."""


def given_operands(gemm: Gemm, given: Mapping[str, Any]) -> dict[str, Array]:
    """The user's operands, each in its format."""
    storage = gemm.storage
    check_names(gemm.name, given, [name for name in storage if name != "C"])
    return {name: _checked(name, value, storage[name].shape, gemm.precision(name)) for name, value in given.items()}


def seeded_operands(gemm: Gemm, given: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """Every input: the one that is given, or else a random one."""
    return {name: given[name] if name in given else _seeded(gemm, name, seed) for name in gemm.storage if name != "C"}


def _checked(name: str, value: Any, shape: tuple[int, ...], precision: Precision) -> Array:
    array = np.asarray(argument(name, value))
    if array.shape != shape and (
        array.size != prod(shape) or array.squeeze().shape != tuple(n for n in shape if n > 1)
    ):
        raise BadInput(f"argument '{name}' must have the shape {shape}, not {array.shape}", field=name)
    with np.errstate(all="ignore"):
        stored = rounded(array.reshape(shape), precision)
    finite = np.isfinite(array.reshape(shape))
    if not (
        np.array_equal(np.isfinite(stored), finite)
        if precision.is_float
        else np.array_equal(stored, array.reshape(shape))
    ):
        raise BadInput(f"argument '{name}' holds a value that does not fit {precision}", field=name)
    return stored


def _seeded(gemm: Gemm, name: str, seed: int) -> Array:
    """Values are small enough that a sum of K products stays well inside the result's format."""
    random = np.random.default_rng([seed, crc32(name.encode())])
    precision, shape = gemm.precision(name), gemm.storage[name].shape
    if precision.is_float:
        values = random.random(shape, np.float32)
        values -= 0.5
        values *= min(2, 20 / gemm.k**0.25)
        return rounded(values, precision)
    largest = int(min(127, max(1, sqrt(2 ** (gemm.precision("C").bits - 1) / 3 / sqrt(gemm.k)))))
    return random.integers(-largest, largest, shape, carrier(precision), endpoint=True)


def compare(design: Design, gemm: Gemm, inputs: Mapping[str, Array], result: Array) -> tuple[bool, float]:
    """Whether the result is the reference's within the formats' rounding, and its relative error.

    The error is the largest, over the largest result. On Tensix, whose coarse formats are judged as a whole, it is the
    norm of the errors over that of the results. Where sums happen to cancel, the size of a typical sum of K such
    products stands in for the results. Integers must be equal, and one that does not fit is the user's error.
    """
    worst = largest = errors = results = typical = 0.0
    with np.errstate(all="ignore"):
        for found, expected, squares in _blocks(gemm, inputs, result):
            worst, typical = max(worst, largest_error(found, expected)), typical + squares
            real = np.isfinite(expected)
            gaps, sizes = (found - expected)[real].astype(float), expected[real].astype(float)
            largest = max(largest, sizes.max(initial=0), -sizes.min(initial=0))
            errors, results = errors + float(gaps @ gaps), results + float(sizes @ sizes)
    scale = max(largest, sqrt(typical / (gemm.batch * gemm.m * gemm.n)))
    error = worst / scale if scale else worst
    if design.target.family == "tensix" and 0 < worst < np.inf and scale:
        error = sqrt(errors / max(results, typical))
    return bool(error <= _tolerance(design, gemm)), float(error)


def _blocks(gemm: Gemm, inputs: Mapping[str, Array], result: Array) -> Iterator[tuple[Array, Array, float]]:
    """Rows of the result and of the reference, with the sum of the squares of the products behind them."""
    rows = max(1, _BLOCK_WORDS // max(gemm.n, gemm.k))
    for batch in range(gemm.batch):
        b = _block(gemm, "B", inputs["B"], batch, range(gemm.k))
        b_squares = np.einsum("kn,kn->k", b, b, dtype=float)
        for first in range(0, gemm.m, rows):
            span = range(first, min(first + rows, gemm.m))
            extras = {name: _block(gemm, name, array, batch, span) for name, array in inputs.items() if name != "B"}
            a = extras.pop("A")
            squares = np.einsum("mk,mk->k", a, a, dtype=float) * b_squares
            yield (
                _block(gemm, "C", result, batch, span),
                _reference(gemm, a, b, extras),
                squares[np.isfinite(squares)].sum(),
            )


def largest_error(found: Array, expected: Array) -> float:
    """Infinities and NaNs must be in the same places."""
    differs = (found != expected) & ((found == found) | (expected == expected))
    with np.errstate(all="ignore"):
        gaps = np.abs(found[differs].astype(float) - expected[differs].astype(float))
    exact = found.dtype.kind != "f"
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=exact and differs.any()))


def _block(gemm: Gemm, name: str, stored: Array, batch: int, rows: range) -> Array:
    layout, flat = gemm.storage[name].layout, stored.reshape(-1)
    if is_plain(layout):
        block = plain_view(layout, flat)[batch, rows.start : rows.stop]
    else:
        block = gather(layout, flat, [range(batch, batch + 1), rows, range(layout.shape[2])])[0]
    return block.astype(np.float64 if block.dtype.kind == "f" else np.int64)


def _reference(gemm: Gemm, a: Array, b: Array, extras: dict[str, Array]) -> Array:
    if gemm.precision("C").is_float:
        return [*run_steps(gemm.epilogue, extras | {"product": a @ b}).values()][-1]
    narrow = magnitude(a) * magnitude(b) * gemm.k + sum(map(magnitude, extras.values())) < 2**63
    values = run_steps(
        gemm.epilogue, extras | {"product": exact_product(a, b) if narrow else a.astype(object) @ b.astype(object)}
    )
    for value, precision in (
        *((each, gemm.accumulator.value) for each in values.values()),
        ([*values.values()][-1], gemm.precision("C")),
    ):
        limits = np.iinfo(carrier(precision))
        if value.min() < limits.min or value.max() > limits.max:
            raise BadInput(
                f"a result of {gemm.name} does not fit {precision}; give a wider --out-dtype", field="out_dtype"
            )
    return value.astype(np.int64)


def _tolerance(design: Design, gemm: Gemm) -> float:
    if not gemm.precision("C").is_float:
        return 0.0
    if design.target.family == "tensix":
        from meshloom.sim.tensix import tolerance

        return tolerance(design)
    return 2.0 ** -MANTISSA_BITS[gemm.precision("C")] + 2.0**-23 * (8 + sqrt(gemm.k))
