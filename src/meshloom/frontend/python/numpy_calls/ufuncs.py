"""Element-wise functions, which NumPy calls ufuncs, with their `outer`, `reduce`, `accumulate` and `at`."""

import math
from collections.abc import Callable
from functools import partial

from meshloom.frontend.core.nests import nest
from meshloom.frontend.core.values import NOTHING, ElementIndexes, Number, Value, literal, typed
from meshloom.frontend.python.numbers import SCALAR_FUNCTIONS, Numbers, arity, call_scalar, check_arity
from meshloom.frontend.python.numpy_calls import indexing, reductions
from meshloom.frontend.python.numpy_calls.site import FIRST_AXIS, FUNCTIONS, NO, CallSite, function

_SYNONYMS = {"true_divide": "divide", "remainder": "mod", "pow": "power", "deg2rad": "radians", "rad2deg": "degrees"}
_COMPARISONS = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}


def _angle(at: Numbers, y: Number, x: Number) -> Number:
    """arctan2, for which a chip has no unit. Each of two corrections cubes the error of a guess within 0.005."""
    op, keep = at.op, partial(at.code.temporary, span=at.span)
    y, x = keep(y), keep(x)
    across, up = keep(op("fabs", x)), keep(op("fabs", y))
    is_steep = keep(op("flt", across, up))
    ratio = op("fdiv", op("fselect", is_steep, across, up), op("fselect", is_steep, up, across))
    ratio = keep(op("fselect", op("feq", across, up), op("itof", op("fne", up, 0.0)), ratio))
    angle = keep(op("fdiv", ratio, op("fadd", op("fmul", op("fmul", ratio, ratio), 0.28), 1.0)))
    for _ in range(2):
        sine, cosine = keep(op("sin", angle)), keep(op("cos", angle))
        miss = op("fdiv", op("fsub", op("fmul", ratio, cosine), sine), op("fadd", cosine, op("fmul", ratio, sine)))
        angle = keep(op("fadd", angle, miss))
    angle = keep(op("fselect", is_steep, op("fsub", math.pi / 2, angle), angle))
    angle = keep(op("fselect", _sign_bit(at, x), op("fsub", math.pi, angle), angle))
    return op("fselect", _sign_bit(at, y), op("fneg", angle), angle)


def _sign_bit(at: Numbers, x: Number) -> Number:
    return at.op("or", at.op("flt", x, 0.0), at.op("flt", at.op("fdiv", 1.0, x), 0.0), type="bool")


def _other_side(at: Numbers, x: Number) -> Number:
    return at.op("sqrt", at.op("fmul", at.op("fsub", 1.0, x), at.op("fadd", 1.0, x)))


_FLOATS: dict[str, Callable[..., Number]] = {
    "arctan2": _angle,
    "arctan": lambda at, x: _angle(at, x, literal(1.0)),
    "arcsin": lambda at, x: _angle(at, x, _other_side(at, x)),
    "arccos": lambda at, x: _angle(at, _other_side(at, x), x),
    "copysign": lambda at, x, y: at.op("fmul", at.op("fabs", x), at.op("fselect", _sign_bit(at, y), -1.0, 1.0)),
}


def _element_function(at: CallSite, name: str) -> tuple[Callable[..., Number], int]:
    """With the number of its operands."""
    module, _, last = name.rpartition(".")
    if last in _COMPARISONS:
        return lambda a, b: typed(at.code.compare(_COMPARISONS[last], a, b, at.span), "bool"), 2
    if (work := _FLOATS.get(last) or _FLOATS.get(f"arc{last[1:]}")) is None:
        name = f"numpy.{_SYNONYMS[last]}" if module == "numpy" and last in _SYNONYMS else name
        return lambda *numbers: call_scalar(at.code, name, [*numbers], at.span), arity(SCALAR_FUNCTIONS[name])

    def of_floats(*numbers: Number) -> Number:
        operands = (at.code.reusable(each, at.span) for each in numbers)
        result = at.numbers.promoting(partial(work, at.numbers), *operands, rule="float")
        return result if module == "numpy" else typed(result, None)

    return of_floats, arity(work)


def apply(
    name: str, at: CallSite, *args: Value, out: Value = NOTHING, where: Value = NOTHING, dtype: Value = NOTHING
) -> Value:
    work, count = _element_function(at, name)
    if len(args) == count + 1 and name.startswith("numpy."):
        args, out = args[:-1], args[-1]
    check_arity(name, count, len(args), at.span)
    if dtype != NOTHING:
        args = tuple(at.copy(at.of(arg), at.dtype(dtype, "")) for arg in args)
    result = at.map(work, *args)
    if where == NOTHING:
        return result if out == NOTHING else at.write(out, result)
    if out == NOTHING:
        raise at.error("with where=, also give out=, which has the other elements")
    indexing.assign_where(at, at.of(out), at.of(where), at.of(result))
    return out


def _outer(name: str, at: CallSite, a: Value, b: Value) -> Value:
    left, right = at.of(a), at.of(b)
    return apply(name, at, at.with_axes(left, range(len(left.shape), len(left.shape + right.shape))), right)


def _at(name: str, at: CallSite, a: Value, indices: Value, b: Value) -> Value:
    """Unlike `a[indices] += b`, it takes an index that repeats each time."""
    work, _ = _element_function(at, name)
    target = indexing.place(at, at.of(a), indices)
    operand = at.broadcast(at.apart(at.of(b), target), target.shape)

    def update(index: ElementIndexes) -> None:
        element = at.element_at(target, index)
        at.store(element, (), work(at.element(element, ()), at.element(operand, index)))

    nest(at.code, target.shape, update, at.span)
    at.wrote(target)
    return NOTHING


def _reduce(op: str, at: CallSite, array: Value, axis: Value = FIRST_AXIS, *, keepdims: Value = NO) -> Value:
    return reductions.reduce(op, at, array, axis, keepdims=keepdims)


def _accumulate(op: str, at: CallSite, array: Value, axis: Value = FIRST_AXIS) -> Value:
    return reductions.scan(op, at, array, axis)


@function()
def where(at: CallSite, condition: Value, x: Value = NOTHING, y: Value = NOTHING, /) -> Value:
    return indexing.nonzero(at, condition) if x == y == NOTHING else apply("numpy.where", at, condition, x, y)


UFUNCS = {name for name in SCALAR_FUNCTIONS if name.startswith("numpy.")} - {"numpy.where", "numpy.clip", "numpy.round"}
UFUNCS |= {f"numpy.{name}" for name in (*_SYNONYMS, *_COMPARISONS, *_FLOATS)}
UFUNCS |= {"abs", "pow", "math.atan2", "math.atan", "math.asin", "math.acos", "math.copysign"}
for _name in UFUNCS:
    FUNCTIONS.update({_name: partial(apply, _name), f"{_name}.outer": partial(_outer, _name)})
    FUNCTIONS[f"{_name}.at"] = partial(_at, _name)
for _name, _op in reductions.COMBINERS.items():
    FUNCTIONS[f"numpy.{_name}.reduce"] = partial(_reduce, _op)
    FUNCTIONS[f"numpy.{_name}.accumulate"] = partial(_accumulate, _op)
FUNCTIONS["scipy.special.erf"] = partial(apply, "math.erf")
FUNCTIONS["scipy.special.erfc"] = partial(apply, "math.erfc")
