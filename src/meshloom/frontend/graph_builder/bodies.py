"""The scalar body of an operation, from a formula."""

from collections.abc import Callable

from meshloom.ir.expressions import NOWHERE
from meshloom.ir.function import Apply, Assign, Const, Expr, Var
from meshloom.ir.ops import OPS

ElementFormula = Callable[..., Expr]
"""Gives an element of the result from one element of each operand."""


def three_address(value: Expr) -> tuple[Assign, ...]:
    """One assignment for each distinct operation in the expression. The last one gives its value."""
    made: dict[Expr, Var] = {}
    visited: dict[int, Expr] = {}

    def name(part: Expr) -> Expr:
        if not isinstance(part, Apply):
            return part
        if id(part) not in visited:
            flat = Apply(part.op, tuple(map(name, part.args)), NOWHERE)
            visited[id(part)] = made.setdefault(flat, Var(f"v{len(made)}", OPS[part.op].gives))
        return visited[id(part)]

    name(value)
    if isinstance(value, Var):
        made[value] = Var("v0", value.kind)
    elif isinstance(value, Const):
        made[value] = Var("v0", "float" if isinstance(value.value, float) else "int")
    return tuple(Assign(target, each, NOWHERE) for each, target in made.items())
