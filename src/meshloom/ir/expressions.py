"""Shorthand for code that builds expressions itself, and has no source text to read them from."""

from meshloom.errors import Span
from meshloom.ir.function import Apply, Assign, Const, Expr, Var
from meshloom.ir.precision import Kind

NOWHERE = Span()


def scalar(op: str, *args: Expr | int | float, span: Span = NOWHERE) -> Expr:
    """A scalar operation of `ir.ops.OPS`. A plain number among its operands stands for a constant."""
    return Apply(op, tuple(Const(arg) if isinstance(arg, int | float) else arg for arg in args), span)


def zero_of(kind: Kind) -> Const:
    return Const(0.0 if kind == "float" else 0)


def assignment(target: Var, value: Expr) -> Assign:
    return Assign(target, value, NOWHERE)
