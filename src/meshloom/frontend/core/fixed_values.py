"""The values that constants and scalar arguments fix before the run."""

from collections.abc import Mapping
from typing import NamedTuple

from meshloom.frontend.core.terms import WRAP, fold
from meshloom.ir.function import Apply, Const, Expr, Scalar, Var


class FixedValue(NamedTuple):
    """`arguments` are those that it rests on. One that `is_rounded` comes from a float that was made an integer."""

    value: int | float
    arguments: frozenset[str] = frozenset()
    is_rounded: bool = False


class FixedValues:
    def __init__(self, scalars: Mapping[str, Scalar]) -> None:
        self._scalars = scalars
        self._variables: dict[str, FixedValue | None] = {}

    def define(self, name: str, value: Expr) -> None:
        """For a variable that is assigned only once."""
        self._variables[name] = self.of(value)

    def of(self, node: Expr) -> FixedValue | None:
        match node:
            case Const(value):
                return FixedValue(value)
            case Var(name) if name in self._scalars:
                return FixedValue(self._scalars[name].value, frozenset({name}))
            case Var(name):
                return self._variables.get(name)
            case Apply("select" | "fselect", (test, then, otherwise)):
                first = self.of(test)
                chosen = first and self.of(then if first.value else otherwise)
                return first and chosen and _resting_on(chosen.value, [first, chosen])
            case Apply(op, args) if op != WRAP:
                operands = [found for arg in args if (found := self.of(arg))]
                if len(operands) == len(args):
                    made = fold(op, node.span, *(Const(operand.value) for operand in operands))
                    return _resting_on(made.value, operands, op == "ftoi") if isinstance(made, Const) else None
        return None


def _resting_on(value: int | float, operands: list[FixedValue], is_rounded: bool = False) -> FixedValue:
    arguments = frozenset[str]().union(*(operand.arguments for operand in operands))
    return FixedValue(value, arguments, is_rounded or any(operand.is_rounded for operand in operands))
