"""Complex numbers and arrays, as pairs of real ones."""

import ast
from collections.abc import Callable
from functools import partial

import numpy as np

from meshloom.frontend.core.values import NOTHING, Complex, Number, Symbol, Value, is_ndarray, literal, number, typed
from meshloom.frontend.python.numpy_calls.site import CallSite

RealOperator = Callable[[ast.operator, Value, Value], Value]
RealCall = Callable[[str, list[Value], dict[str, Value]], Value]

_ZERO, _MAX_FACTORS = literal(0.0), 16
_PARTS = {"complex": "float64", "complex128": "float64", "cdouble": "float64", "complex64": "float32"}
_LINEAR = (
    "sum mean cumsum trace reshape ravel .flatten transpose swapaxes moveaxis expand_dims squeeze flip fliplr flipud "
    "roll tile repeat take diag diagonal triu tril diff copy .copy broadcast_to .item concatenate stack hstack vstack "
    "column_stack array asarray .astype zeros_like empty_like fft.fftshift fft.ifftshift"
)
_BILINEAR = "dot matmul inner outer tensordot einsum kron convolve multiply.outer"
_OPERATORS = {"add": ast.Add(), "subtract": ast.Sub(), "multiply": ast.Mult(), "divide": ast.Div(), "power": ast.Pow()}


def holds_complex(value: Value) -> bool:
    return any(map(holds_complex, value)) if isinstance(value, tuple) else isinstance(value, Complex)


def part_type(value: Value) -> str | None:
    """The type of the parts, if the value names a complex type."""
    if not isinstance(value, Symbol):
        return None
    return _PARTS.get(str(value.target) if value.name in ("str", "dtype") else value.name.removeprefix("numpy."))


def _parts(value: Value) -> tuple[Value, Value]:
    return (value.real, value.imag) if isinstance(value, Complex) else (value, _ZERO)


def joined(at: CallSite, real: Value, imag: Value) -> Complex:
    """With both parts of one shape and one float type."""
    if isinstance(real, Number) and isinstance(imag, Number):
        dtype = _float_type(at, real, imag) if real.dtype or imag.dtype else None
        parts = (typed(at.code.as_float(part, at.span), dtype) for part in (real, imag))
        return Complex(*(at.code.settled(part, at.span) for part in parts))
    one, other = at.of(real), at.of(imag)
    shape, dtype = at.common_shape(one.shape, other.shape), _float_type(at, real, imag)
    arrays = (
        a if (a.shape, a.dtype) == (shape, dtype) else at.copy(at.broadcast(a, shape), dtype) for a in (one, other)
    )
    return Complex(*map(at.value, arrays))


def _float_type(at: CallSite, *parts: Value) -> str:
    types = [part.dtype if isinstance(part, Number) else at.of(part).dtype for part in parts]
    return np.result_type(np.float32, *filter(None, types)).name


def promoted(at: CallSite, value: Value) -> Complex:
    return value if isinstance(value, Complex) else joined(at, value, _ZERO)


def _is_zero(at: CallSite, value: Value) -> bool:
    return isinstance(value, Number) and at.code.constant(value) == 0


def factors(at: CallSite, power: Value) -> int:
    """The power, if it is a constant small enough to be multiplied out. Otherwise 0."""
    real, imag = _parts(power)
    count = at.code.constant(real) if isinstance(real, Number) and _is_zero(at, imag) else None
    return int(count or 0) if count in range(1, _MAX_FACTORS + 1) else 0


def product(at: CallSite, real: RealOperator, multiply: Callable[[Value, Value], Value], x: Value, y: Value) -> Complex:
    """`multiply` is linear in each side. Terms with a part that is the constant 0 are left out."""
    (a, b), (c, d) = _parts(x), _parts(y)

    def combined(op: ast.operator, *pairs: tuple[Value, Value]) -> Value:
        one, other = (_ZERO if _is_zero(at, p) or _is_zero(at, q) else multiply(p, q) for p, q in pairs)
        return one if other is _ZERO else other if one is _ZERO and isinstance(op, ast.Add) else real(op, one, other)

    if all(_is_zero(at, part) for part in (a, b)) or all(_is_zero(at, part) for part in (c, d)):
        return joined(at, multiply(a, c), _ZERO)
    first = at.code.pinned(combined(ast.Sub(), (a, c), (b, d)), at.span)
    return joined(at, first, combined(ast.Add(), (a, d), (b, c)))


def binary(at: CallSite, real: RealOperator, op: ast.operator, x: Value, y: Value) -> Value:
    """`real` is the same operator on real values."""
    (a, b), (c, d) = (tuple(at.code.pinned(part, at.span) for part in _parts(side)) for side in (x, y))
    x, y, times = Complex(a, b), Complex(c, d), partial(real, ast.Mult())
    match op:
        case ast.Add() | ast.Sub():
            return joined(at, real(op, a, c), real(op, b, d))
        case ast.Mult() | ast.MatMult():
            return product(at, real, partial(real, op), x, y)
        case ast.Div() if _is_zero(at, d):
            return joined(at, real(op, a, c), real(op, b, c))
        case ast.Div():
            above = product(at, real, times, x, Complex(c, times(d, literal(-1))))
            return binary(at, real, op, above, real(ast.Add(), times(c, c), times(d, d)))
        case ast.Pow() if power := factors(at, y):
            total = product(at, real, times, x, literal(1.0)) if power == 1 else x
            for _ in range(power - 1):
                total = product(at, real, times, total, x)
            return total
    raise at.error("complex numbers take +, -, *, /, @ and ** in a kernel")


def attribute(at: CallSite, value: Complex, name: str, of_real: Callable[[Value], Value]) -> Value:
    match name:
        case "real" | "imag":
            return value.real if name == "real" else value.imag
        case "dtype":
            return Symbol("dtype", "complex64" if at.of(value.real).dtype == "float32" else "complex128")
        case "shape" | "size" | "ndim":
            return of_real(value.real)
        case "T" | "mT" | "flat":
            return Complex(of_real(value.real), of_real(value.imag))
    raise at.error(f"a complex value's .{name} is out of reach in a kernel")


def store(at: CallSite, target: Complex, value: Value, put: Callable[[Value, Value], object]) -> None:
    real, imag = (at.code.pinned(part, at.span) for part in _parts(value))
    if is_ndarray(imag) and at.of(imag).source is at.of(target.real).source:
        imag = at.apart(at.of(imag), at.of(target.real))
    put(target.real, real)
    put(target.imag, imag)


def _side(at: CallSite, value: Value, which: int) -> Value:
    """The real or the imaginary part of each array among some."""
    if isinstance(value, tuple):
        return tuple(_side(at, item, which) for item in value)
    pair = promoted(at, value)
    return pair.imag if which else pair.real


def call(
    at: CallSite, real: RealOperator, apply: RealCall, name: str, args: list[Value], keywords: dict[str, Value]
) -> Value:
    """A library function that is given a complex value or type. `apply` calls one on real values."""
    last, given = name.removeprefix("numpy."), [*args, *keywords.values()]
    wanted = next(filter(None, map(part_type, given)), None)

    def plain(value: Value) -> Value:
        return Symbol("dtype", wanted) if part_type(value) else value

    rest, named = [*map(plain, args[1:])], {key: plain(value) for key, value in keywords.items()}
    if "out" in keywords and isinstance(out := keywords.pop("out"), Complex):
        store(at, out, call(at, real, apply, name, args, keywords), at.write)
        return out
    if last in _PARTS and len(args) == 2 and not holds_complex(tuple(args)):
        return joined(at, number(args[0], at.span), number(args[1], at.span))
    if last in _PARTS and len(args) == 1:
        return call(at, real, apply, "numpy.asarray", [args[0], Symbol(name)], {})
    if last in ("zeros", "empty", "ndarray", "ones", "eye", "identity", "arange", "linspace") and wanted:
        first = apply(name, [args[0], *rest], named)
        return Complex(first, apply("numpy.zeros_like", [first], {}))
    if last in ("shape", "size", "ndim", "len"):
        return apply(name, [_side(at, args[0], 0), *rest], named)
    if last in _LINEAR.split() and args and not holds_complex(tuple(given[1:])):
        if last in ("array", "asarray", ".astype", "zeros_like", "empty_like") and len(given) > 1 and not wanted:
            return apply(name, [_side(at, args[0], 0), *rest], named)  # a real type drops the imaginary part
        pair = args[0] if isinstance(args[0], tuple) else promoted(at, args[0])
        return Complex(*(at.code.pinned(apply(name, [_side(at, pair, k), *rest], named), at.span) for k in (0, 1)))
    if last in _OPERATORS and len(args) == 2 and not keywords:
        return binary(at, real, _OPERATORS[last], args[0], args[1])
    if last in _BILINEAR.split() and len(args) >= 2 and (last != "einsum" or len(args) == 3):
        k = int(last == "einsum")
        return product(
            at, real, lambda a, b: apply(name, [*args[:k], a, b, *args[k + 2 :]], keywords), *args[k : k + 2]
        )
    if last == "where" and len(args) == 3:
        return joined(at, *(apply(name, [args[0], _parts(args[1])[k], _parts(args[2])[k]], {}) for k in (0, 1)))
    return NOTHING
