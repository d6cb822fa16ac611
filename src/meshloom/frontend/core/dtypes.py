"""NumPy's rules for the type of a result, and for what a narrow type does to its value.

A design works floats in fp32 and signed integers exactly. NumPy rounds to each result's own type, and overflows. Where
the two can differ the program is read a second time, as NumPy runs it, and that reading is the reference.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from meshloom.errors import Span
from meshloom.frontend.core.values import PYTHON, Dtypes, Number, literal

if TYPE_CHECKING:
    from meshloom.frontend.core.code import Code

Rule = Literal["same", "number", "quotient", "float"]
"""A result has its operands' common type; or that, but never a boolean; or float64 for integers; or the narrowest float
that holds them."""


def promoted(numbers: tuple[Number, ...], rule: Rule = "same", by_numpy: bool = False) -> Dtypes:
    """Python's operators leave its own numbers so, but a function of NumPy's gives one of its types."""
    choices = [[name or _python_zero(number) for name in number.dtypes] for number in numbers]
    return frozenset(_result_type(rule, by_numpy, *each) for each in product(*choices))


def _python_zero(number: Number) -> Any:
    return 0.0 if number.is_float else False if number.type == "bool" else 0


def _result_type(rule: Rule, by_numpy: bool, *operands: Any) -> str:
    if not by_numpy and not any(isinstance(operand, str) for operand in operands):
        return ""
    dtype = np.result_type(*(np.dtype(each) if isinstance(each, str) else each for each in operands))
    if rule == "quotient" and dtype.kind != "f":
        return "float64"
    return np.result_type(
        dtype, {"float": np.float16, "number": np.int8 if dtype.kind == "b" else bool}.get(rule, bool)
    ).name


def is_float(dtypes: Dtypes) -> bool:
    return any(name.startswith("float") for name in dtypes)


def rounded(code: "Code", number: Number, dtypes: Dtypes, span: Span) -> Number:
    """A number as a float of the widest of `dtypes`."""
    widest = max(name for name in dtypes if name.startswith("float"))
    number = code.as_float(number, span)
    if widest == "float16":
        number = code.apply("round_fp16", span, number)
    elif widest == "float32" and code.reads_as_numpy():
        number = code.apply("round_fp32", span, number)
    return replace(number, type="float", dtypes=dtypes)


def operands(code: "Code", numbers: tuple[Number, ...], dtypes: Dtypes, span: Span) -> list[Number]:
    """Python's numbers take the type of the NumPy numbers that they meet."""
    if not is_float(dtypes):
        return list(numbers)
    return [
        rounded(code, number, dtypes, span) if "" in number.dtypes else code.as_float(number, span)
        for number in numbers
    ]


def narrowed(code: "Code", number: Number, dtypes: Dtypes, span: Span, grows: bool = True) -> Number:
    """A result in its type. An integer may have left the type's range only if the operation `grows`."""
    if number.is_float:
        number = unambiguous(code, number, dtypes, span) if grows else number
        return rounded(code, number, dtypes, span) if is_float(dtypes) else number
    names = sorted(name for name in dtypes if name and not name.startswith("float")) if grows else ()
    if names and len(dtypes) == 1 and names[0] in ("uint8", "uint16", "uint32"):
        return wrapped(code, number, names[0], span)
    for name in names:
        low, high = limits(name)
        what = f"this overflows {name}, where NumPy wraps and a design does not; widen an operand first, as with int(x)"
        number = required(code, number, lambda n, low=low, high=high: _within(code, n, low, high, span), what, span)  # type: ignore[misc]
    return replace(number, dtypes=dtypes)


def unambiguous(code: "Code", number: Number, dtypes: Dtypes, span: Span) -> Number:
    """A number that is a float on some paths and a narrow integer on others runs as a float, so it cannot wrap."""
    for name in sorted(name for name in dtypes if name.startswith(("uint", "int")) and name != "int64"):

        def holds(value: Number, name: str = name) -> Number:
            low, high = (literal(float(end)) for end in limits(name))
            outside = code.apply("or", span, code.apply("flt", span, value, low), code.apply("flt", span, high, value))
            is_whole = code.apply("feq", span, code.apply("frem", span, value, literal(1.0)), literal(0.0))
            return code.negation(code.apply("and", span, outside, is_whole), span)

        what = f"this is a float on some paths, and on others overflows {name}; convert it first, as with float(x)"
        number = required(code, number, holds, what, span)
    return number


def wrapped(code: "Code", number: Number, name: str, span: Span) -> Number:
    """An integer's low bits, read as a type of under 64 bits."""
    low, high = limits(name)
    number = code.apply("and", span, number, literal(high - low))
    if low:
        number = code.apply("add", span, code.apply("xor", span, number, literal(-low)), literal(low))
    return replace(number, dtypes=frozenset({name}))


def required(code: "Code", number: Number, holds: Callable[[Number], Number], message: str, span: Span) -> Number:
    """The number, after the reference has stopped with `message` unless something `holds` of it."""
    if code.reads_as_numpy():
        number = code.reusable(number, span)
        code.check(holds(number).expr, message, span)
    return number


def _within(code: "Code", number: Number, low: int, high: int, span: Span) -> Number:
    return code.apply(
        "and", span, code.apply("le", span, literal(low), number), code.apply("le", span, number, literal(high))
    )


@cache
def limits(name: str) -> tuple[int, int]:
    """A design holds a uint64 in a signed word."""
    return (0, 1) if name == "bool" else (int(np.iinfo(name).min), min(int(np.iinfo(name).max), 2**63 - 1))


def is_python(*numbers: Number) -> bool:
    return all(number.dtypes == PYTHON for number in numbers)
