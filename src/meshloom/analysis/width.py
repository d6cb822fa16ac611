"""The width that a function's integers need, from the ranges that its arguments give them."""

from collections.abc import Mapping
from math import inf

from meshloom.analysis import variables
from meshloom.analysis.intervals import Interval, hull, of_operation
from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Check, Const, Expr, For, Function, If, Load, Stmt, Var, While
from meshloom.ir.ops import OPS, signed_range

_TRIES = 3
_MAX_STEPS = 20_000

VariableRanges = dict[str, Interval]


def integers_fit(function: Function, bits: int) -> bool:
    """Whether every integer provably fits, for the sizing arguments and any contents of the arrays."""
    ranges = _Ranges(function, 2 ** (bits - 1))
    env: VariableRanges = {each.name: (each.value, each.value) for each in function.scalars if each.kind == "int"}
    ranges.block(function.body, env)
    return ranges.fits


def integer_width(function: Function) -> int:
    """An int32 operation that overflows in NumPy is an error, so its result may be taken to fit."""
    return 32 if any(each and integers_fit(each, 32) for each in (function, function.as_numpy)) else 64


def _joined(a: VariableRanges, b: VariableRanges) -> VariableRanges:
    return {name: hull(a.get(name, (0, 0)), b.get(name, (0, 0))) for name in a.keys() | b.keys()}


class _Ranges:
    def __init__(self, function: Function, limit: int) -> None:
        self.fits, self.limit = True, limit
        self.steps = 0
        self.precisions = {array.name: array.precision for array in function.arrays}

    def expression(self, expression: Expr, env: Mapping[str, Interval]) -> Interval:
        """Floats count as 0."""
        found: Interval = (0, 0)
        match expression:
            case Const(value=int(number)):
                found = number, number
            case Var():
                found = env.get(expression.name, found)
            case Apply():
                args = [self.expression(arg, env) for arg in expression.args]
                found = of_operation(expression.op, args) if OPS[expression.op].gives == "int" else found
            case Load():
                for index in expression.index:
                    self.expression(index, env)
                precision = self.precisions[expression.array]
                found = found if precision.is_float else signed_range(precision.bits)
        self.steps += 1
        if found[0] < -self.limit or found[1] >= self.limit or self.steps > _MAX_STEPS:
            self.fits, found = False, (-self.limit, self.limit - 1)
        return found

    def block(self, body: tuple[Stmt, ...], env: VariableRanges) -> VariableRanges:
        for statement, following in zip(body, (*body[1:], None), strict=False):
            if not self.fits:
                break
            if (
                isinstance(statement, Assign)
                and isinstance(statement.value, Apply)
                and (bounds := _checked(statement, following))
            ):
                low, high = of_operation(
                    statement.value.op, [self.expression(arg, env) for arg in statement.value.args]
                )
                env = env | {statement.target.name: (max(low, bounds[0]), min(high, bounds[1]))}
                continue
            read = [self.expression(each, env) for each in walk.operands(statement)]
            if isinstance(statement, Assign):
                env = env | {statement.target.name: read[0]}
            elif isinstance(statement, If):
                env = _joined(self.block(statement.then, env), self.block(statement.otherwise, env))
            elif isinstance(statement, For):
                values = hull(*read)
                iterations = (values[1] - values[0]) // abs(statement.step) + 1
                env = self._loop(statement, env | {statement.var: values}, iterations)
            elif isinstance(statement, While):
                env = self._loop(statement, env, inf)
                self.expression(statement.condition, env)
        return env

    def _loop(self, loop: For | While, env: VariableRanges, iterations: float) -> VariableRanges:
        """Looks for ranges that one more iteration keeps. A variable that is only ever added to needs none: it moves by
        at most one iteration's change, times their number."""
        sums = _sums(loop) if iterations < inf else set()
        for _ in range(_TRIES):
            after = self.block(loop.body, env | dict.fromkeys(sums, (0, 0)))
            grown = _joined(env, after | {name: env.get(name, (0, 0)) for name in sums})
            if grown == env:
                for name in sums:
                    (low, high), (down, up) = env.get(name, (0, 0)), hull(after[name], (0, 0))
                    grown[name] = low + iterations * down, high + iterations * up
                self.block(loop.body, grown)
                return grown
            env = grown
        self.fits = False
        return env


def _checked(statement: Assign, following: Stmt | None) -> Interval | None:
    """The range that the next statement requires of an assigned value."""
    match following:
        case Check(Apply("and", (Apply("le", (Const(low), first)), Apply("le", (second, Const(high)))))):
            return (low, high) if first == second == statement.target else None
    return None


def _sums(loop: For | While) -> set[str]:
    """Variables that the loop reads nowhere but in their own `s = s + x - y` and the like."""
    candidates = set(variables.assigned(loop.body))
    for statement in walk.statements(loop.body):
        read = walk.operands(statement)
        if isinstance(statement, Assign):
            value, terms = statement.value, list[Expr]()
            while isinstance(value, Apply) and value.op in ("add", "sub"):
                terms.append(value.args[1])
                value = value.args[0]
            if terms and value == statement.target:
                read = tuple(terms)
            else:
                candidates.discard(statement.target.name)
        candidates -= variables.names(read)
    return candidates
