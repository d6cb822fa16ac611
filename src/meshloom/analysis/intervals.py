"""Interval arithmetic on exact integers."""

from collections.abc import Callable, Iterable, Sequence
from math import inf, isinf

from meshloom.ir.affine import Affine, T
from meshloom.ir.ops import COMPARISONS

Interval = tuple[float, float]
"""Inclusive ends: integers, or infinite."""

ANY: Interval = (-inf, inf)
HUGE = 2**256
"""A bound past this counts as none, which keeps every sum and product of bounds cheap and finite."""


def hull(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


def is_finite(interval: Interval) -> bool:
    return interval[0] > -inf and interval[1] < inf


def is_inside(index: Iterable[Interval], shape: Sequence[int]) -> bool:
    """Whether an element is sure to be inside an array of that shape."""
    return all(low >= 0 and high < size for (low, high), size in zip(index, shape, strict=True))


def clamped(low: float, high: float) -> Interval:
    return min(low, HUGE - 1) if low > -HUGE else -inf, max(high, 1 - HUGE) if high < HUGE else inf


def of_form(form: Affine[T], of_term: Callable[[T], Interval]) -> Interval:
    low: float = form.const
    high: float = form.const
    for term, coefficient in form.terms:
        least, most = of_term(term)
        low += coefficient * (least if coefficient > 0 else most)
        high += coefficient * (most if coefficient > 0 else least)
    return low, high


def of_index(start: Interval, stop: Interval, step: int) -> Interval:
    """The values of a loop's index."""
    low, high = (start[0], stop[1] - 1) if step > 0 else (stop[0] + 1, start[1])
    if start[0] == start[1] and low <= high and is_finite((low, high)):
        slack = (high - low) % abs(step)
        return (low, high - slack) if step > 0 else (low + slack, high)
    return low, max(low, high)


def of_operation(op: str, args: list[Interval]) -> Interval:
    """The values of an operation of `ir.ops.OPS` that gives an integer."""
    if op in COMPARISONS:
        return 0, 1
    if op == "popcount":
        return 0, 64
    if len(args) < 2:
        return ANY
    (a, b), (c, d) = args[-2:]
    match op:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            products = [x * y if x and y else 0 for x in (a, b) for y in (c, d)]
            return min(products), max(products)
        case "min":
            return min(a, c), min(b, d)
        case "max":
            return max(a, c), max(b, d)
        case "select":
            return min(a, c), max(b, d)
        case "floordiv" | "div" if c > 0 and (op == "floordiv" or a >= 0):
            return min(_quotient(a, c), _quotient(a, d)), max(_quotient(b, c), _quotient(b, d))
        case "mod" | "rem" if c > 0 and (op == "mod" or a >= 0):
            return 0, d - 1
        case "floordiv" | "div":
            return 0 if min(a, c) >= 0 else -max(-a, b), max(-a, b)
        case "mod" | "rem":
            return 0 if min(a, c) >= 0 else -max(-c, d), max(-c, d)
        case "and" if a >= 0 or c >= 0:
            return 0, min(b if a >= 0 else inf, d if c >= 0 else inf)
        case "and" | "or" | "xor":
            size = max(-a - 1, b, -c - 1, d)
            bound = inf if size == inf else 1 << int(size).bit_length()
            return (0, min(bound - 1, b + d)) if min(a, c) >= 0 else (-bound, bound - 1)
        case "shr":
            return min(a, 0), max(b, 0)
        case "shl" if 0 <= c == d <= 64:
            return a * 2**c, b * 2**c
        case "wadd" | "wsub" | "wmul" | "wshl" | "ushr":
            return -(2**63), 2**63 - 1
        case "shl" | "pow" if a >= 0:
            return 0, inf
    return ANY


def of_order(op: str, gap: Interval) -> Interval:
    """The values of "lt" or "le", whose first operand less its second lies in `gap`."""
    strict = op == "lt"
    return int(gap[1] + strict <= 0), int(gap[0] + strict <= 0)


def _quotient(a: float, b: float) -> float:
    """Floor division by a positive b, where either may be infinite."""
    return a if isinf(a) else -(a < 0) if isinf(b) else a // b
