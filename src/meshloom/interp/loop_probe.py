"""Reads a loop of the IR, and its variables, for the rules of termination and for the watchdog."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

from meshloom.interp import termination
from meshloom.interp.watchdog import gap
from meshloom.ir import walk
from meshloom.ir.function import Apply, Check, Const, Expr, For, If, Load, Store, Var, While
from meshloom.ir.ops import COMPARISONS, OPS

ValueOf = Callable[[str], Any]

_PLAIN_UNITS = {None, "FAdd", "FMul"}


def work(loop: For | While) -> int:
    """The weight of one iteration, for a `Watchdog`. An inner loop counts its own."""
    sixths, pending = 6, list(loop.body)
    operands = [loop.condition] if isinstance(loop, While) else []
    while pending:
        statement = pending.pop()
        sixths += 6 if isinstance(statement, Store) else 2
        operands += walk.operands(statement)
        if isinstance(statement, If):
            pending += (*statement.then, *statement.otherwise)
    for part in walk.parts(*operands):
        if isinstance(part, Load | Apply):
            sixths += 2 if isinstance(part, Apply) and OPS[part.op].func in _PLAIN_UNITS else 5
    return sixths // 6


class LoopProbe:
    def __init__(self, loop: For | While, arrays: Collection[str]) -> None:
        self.loop, self.arrays = loop, arrays

    @cached_property
    def _written(self) -> set[str]:
        return walk.varying([self.loop])

    @cached_property
    def is_endless(self) -> bool:
        if isinstance(self.loop, For):
            return False
        may_leave = any(isinstance(statement, Check) for statement in walk.statements(self.loop.body))
        return termination.is_endless(walk.reads(self.loop.condition), self._written, may_leave)

    def sure_steps(self, variables: ValueOf) -> int:
        """The steps of those inner loops that always run, with bounds that no iteration changes."""
        if isinstance(self.loop, While):
            return 0
        return self._iterations(self.loop).steps(variables) - _trip_count(self.loop, variables)

    def _iterations(self, loop: For) -> termination.SureIterations:
        inner = (each for each in loop.body if isinstance(each, For))
        fixed = (each for each in inner if not walk.reads(each.start, each.stop) & self._written)
        return termination.SureIterations(partial(_trip_count, loop), tuple(map(self._iterations, fixed)))

    def seen(self, variables: ValueOf) -> tuple[list[float], object]:
        """The gap of each comparison, and the state that decides whether the loop goes on, if scalars hold it all."""
        if isinstance(self.loop, For):
            return [], None
        parts = walk.parts(*walk.expressions([self.loop]))
        tests = [part for part in parts if isinstance(part, Apply) and part.op in COMPARISONS]
        gaps = [gap(*(_value(side, variables) for side in test.args)) for test in tests]
        changing = sorted(_deciders(self.loop) & self._written)
        return gaps, None if any(name in self.arrays for name in changing) else [*map(variables, changing)]


def _deciders(loop: While) -> set[str]:
    inner = walk.statements(loop.body)
    effects = [walk.Effect(walk.writes([each]), walk.reads(*walk.operands(each))) for each in inner]
    return walk.feeding(walk.reads(loop.condition), effects)


def _trip_count(loop: For, variables: ValueOf) -> int:
    start, stop = _value(loop.start, variables), _value(loop.stop, variables)
    return 0 if start is None or stop is None else max(0, -int((start - stop) // loop.step))


def _value(node: Expr, variables: ValueOf) -> Any:
    """An expression of scalars, or None if it reads an array or has no value."""
    if isinstance(node, Const | Var):
        return node.value if isinstance(node, Const) else variables(node.name)
    if isinstance(node, Load) or None in (args := [_value(arg, variables) for arg in node.args]):
        return None
    try:
        return OPS[node.op].meaning(*args)
    except (ArithmeticError, ValueError):
        return None
