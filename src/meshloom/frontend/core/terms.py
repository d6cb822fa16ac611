"""Expressions with their constants folded."""

from meshloom.errors import Span
from meshloom.ir import walk
from meshloom.ir.affine import linear, spelled
from meshloom.ir.function import Apply, Const, Expr, Load
from meshloom.ir.ops import OPS

ZERO, ONE = Const(0), Const(1)

# `wrap(k, length, first)` stands for an index that counts from `first`, or from the end if it is negative. It is
# spelled out last, where its sign is still unknown.
WRAP = "wrap"

_FOLDED_BITS = 256
_DIVISIONS = {"div", "rem", "floordiv", "mod", "fdiv"}
_PARTIAL = {"shl", "shr", "pow", "sqrt", "exp", "log", "sin", "cos", "fpow", "ftoi"}


def fold(op: str, span: Span, *args: Expr) -> Expr:
    """`op` applied to `args`. An operation that has no value is left for the run to report."""
    if op in ("select", "fselect") and isinstance(args[0], Const):
        return args[1] if args[0].value else args[2]
    constants = [arg.value for arg in args if isinstance(arg, Const)]
    if op != WRAP and len(constants) == len(args):
        try:
            value = OPS[op].meaning(*constants)
        except (ArithmeticError, ValueError):
            return Apply(op, args, span)
        if isinstance(value, float) or value.bit_length() <= _FOLDED_BITS:
            return Const(value)
    if (op in ("add", "sub") and args[1] == ZERO) or (op in ("mul", "div", "floordiv") and args[1] == ONE):
        return args[0]
    if (op == "add" and args[0] == ZERO) or (op == "mul" and args[0] == ONE):
        return args[1]
    return Apply(op, args, span)


def negated(condition: Expr, span: Span) -> Expr:
    match condition:
        case Apply("lt" | "le" as op, (left, right)):
            return Apply("le" if op == "lt" else "lt", (right, left), condition.span)
        case Apply("eq" | "ne" as op, args):
            return Apply("ne" if op == "eq" else "eq", args, condition.span)
    return fold("eq", span, condition, ZERO)


def can_fail(*expressions: Expr) -> bool:
    """Whether evaluating them may stop the run, in which case they stay even if nothing uses them."""
    for part in walk.parts(*expressions):
        if isinstance(part, Load):
            return True
        if isinstance(part, Apply) and part.op in _PARTIAL:
            return True
        if isinstance(part, Apply) and part.op in _DIVISIONS:
            divisor = part.args[1]
            if not isinstance(divisor, Const) or not divisor.value:
                return True
    return False


def trip_count(start: Expr, stop: Expr, step: int, span: Span) -> Expr:
    """The length of range(start, stop, step)."""
    distance = fold("sub", span, stop, start) if step > 0 else fold("sub", span, start, stop)
    rounded_up = fold("add", span, distance, Const(abs(step) - 1))
    if (form := linear(rounded_up)) is not None:
        rounded_up = spelled(form, span)
    return fold("max", span, fold("floordiv", span, rounded_up, Const(abs(step))), ZERO)
