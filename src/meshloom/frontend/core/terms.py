"""Expressions with their constants folded, and their linear forms."""

from collections.abc import Mapping

from meshloom.errors import Span
from meshloom.ir import walk
from meshloom.ir.function import Apply, Const, Expr, Load, Var
from meshloom.ir.ops import OPS

ZERO, ONE = Const(0), Const(1)

# `wrap(k, length, first)` stands for an index that counts from `first`, or from the end if it is negative. It is
# spelled out last, where its sign is still unknown.
WRAP = "wrap"

# A sum of variables, each with its coefficient. The constant term has the name "".
Linear = Mapping[str, int]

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


def combined(left: Linear, right: Linear, factor: int = 1) -> Linear:
    """left + factor * right"""
    total = dict(left)
    for name, coefficient in right.items():
        total[name] = total.get(name, 0) + factor * coefficient
    return {name: coefficient for name, coefficient in total.items() if coefficient}


def constant(form: Linear | None) -> int | None:
    return form.get("", 0) if form is not None and form.keys() <= {""} else None


def linear(expression: Expr) -> Linear | None:
    match expression:
        case Const(int(value)):
            return {"": value} if value else {}
        case Var(name, "int"):
            return {name: 1}
        case Apply("add" | "sub" | "mul" as op, (a, b)):
            left, right = linear(a), linear(b)
            if left is None or right is None:
                return None
            if op != "mul":
                return combined(left, right, 1 if op == "add" else -1)
            if (factor := constant(left)) is not None:
                return combined({}, right, factor)
            if (factor := constant(right)) is not None:
                return combined({}, left, factor)
    return None


def spelled(form: Linear, span: Span) -> Expr:
    """The plain expression of a linear form: what is added first, and the constant last."""
    total: Expr = ZERO
    for name, coefficient in sorted(form.items(), key=lambda term: (term[1] < 0, not term[0])):
        size = Const(abs(coefficient))
        term = fold("mul", span, Var(name, "int"), size) if name else size
        total = fold("add" if coefficient > 0 else "sub", span, total, term)
    return total


def trips(start: Expr, stop: Expr, step: int, span: Span) -> Expr:
    """The length of range(start, stop, step)."""
    distance = fold("sub", span, stop, start) if step > 0 else fold("sub", span, start, stop)
    rounded_up = fold("add", span, distance, Const(abs(step) - 1))
    if (form := linear(rounded_up)) is not None:
        rounded_up = spelled(form, span)
    return fold("max", span, fold("floordiv", span, rounded_up, Const(abs(step))), ZERO)
