"""The one value that an expression has over a box of rows and columns, where tests of the indexes settle it."""

import math
from functools import cache

import numpy as np

from meshloom.ir.formats import Array
from meshloom.ir.layout import Digit, Layout
from meshloom.verify.findings import Undecided
from meshloom.verify.matrices import Matrices
from meshloom.verify.strides import offsets

ASSUMPTION = "no row is all masked and no value that a mask meets is over 1e20 in size, so masked columns add nothing"
MAX_SIDE = 2**24

Possible = range | float | None
"""An integer's possible values, a float's one value, or None if nothing is known."""


def settled(matrices: Matrices, value: int, rows: range, first_column: int) -> float | None:
    """The value in every batch, in those rows, from that column to the last."""

    @cache
    def known(number: int) -> Possible:
        match matrices.keys[number]:
            case "literal", str(text):
                return range(int(text), int(text) + 1) if text.lstrip("-").isdigit() else _literal(float(text))
            case "position", Layout(axes=(batch, down, across), offset=offset):
                column = _table(down)
                parts = (
                    _table(batch),
                    column[min(max(0, rows.start), column.size - 1) : rows.stop],
                    _table(across)[first_column:],
                )
                if not all(part.size for part in parts):
                    return None
                return range(offset + sum(int(x.min()) for x in parts), offset + sum(int(x.max()) for x in parts) + 1)
            case "rounded", int(inner), _:
                return 0.0 if known(inner) == 0.0 else None
            case str(op), *args if op in _RULES:
                return _applied(op, [known(arg) for arg in args if isinstance(arg, int)])
        return None

    found = known(value)
    return found if isinstance(found, float) else None


_RULES = ("select", "fselect", "add", "sub", "le", "lt", "and", "fmul", "fdiv", "fadd", "fsub", "exp", "fne")


def _literal(value: float) -> float | None:
    """Beside values of the assumed size, -1e30 does all that minus infinity does in a sum, a maximum and an exp."""
    return -math.inf if value <= -1e30 else value if abs(value) <= 1e20 else math.nan


def _applied(op: str, args: list[Possible]) -> Possible:
    a, b, false = args[0], args[-1], range(1)
    if op.endswith("select"):
        return b if a == false else args[1] if isinstance(a, range) and 0 not in a else None
    if op == "and":
        return false if false in args else None
    if isinstance(a, range) and isinstance(b, range):
        if op in ("add", "sub"):
            least, most = (a[0] + b[0], a[-1] + b[-1]) if op == "add" else (a[0] - b[-1], a[-1] - b[0])
            return range(least, most + 1) if least >= -(2**31) and most < 2**31 else None
        if op in ("le", "lt"):
            always, ever = (a[-1] <= b[0], a[0] <= b[-1]) if op == "le" else (a[-1] < b[0], a[0] < b[-1])
            return range(always, ever + 1)
    if any(isinstance(arg, range) for arg in args):
        return None
    # What is not known is finite by the assumption, and a divisor is not 0. The answer must be the same for all such.
    choices = [[arg] if arg is not None else [-3.0, 0.5, 7.0, *([0.0] if op != "fdiv" else [])] for arg in args]
    functions = {"fmul": np.multiply, "fdiv": np.divide, "fadd": np.add, "fsub": np.subtract, "exp": np.exp}
    if op == "fne":
        return false if a == b == 0.0 else None
    if op in ("fmul", "fdiv") and -math.inf in args:
        return None
    if op not in functions or not {0.0, -math.inf} & {*args}:
        return None
    with np.errstate(all="ignore"):
        results = set(functions[op](*np.meshgrid(*choices)).ravel().tolist())
    return results.pop() if results == {-math.inf if op in ("fadd", "fsub") else 0.0} else None


@cache
def _table(digits: tuple[Digit, ...]) -> Array:
    if math.prod(digit.size for digit in digits) > MAX_SIDE:
        raise Undecided("skips columns of a matrix that is too large to follow")
    return offsets(digits)
