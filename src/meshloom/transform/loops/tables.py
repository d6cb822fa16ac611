"""Holds a small table in registers: a load at an index that data choose becomes selects among all its elements.

The elements are loaded ahead of the loop, so a recurrence through the index no longer passes through a memory unit.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from meshloom.analysis import variables
from meshloom.ir import walk
from meshloom.ir.function import Apply, Check, Const, Expr, Function, Load, Stmt, While
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body

MAX_ELEMENTS = 16


def in_registers(function: Function, place: int) -> Rewrite | None:
    """For the tables that the top-level statement at `place` only loads, at indexes that its scalars decide."""
    writer = _TableWriter(function, function.body[place])
    body = (*function.body[:place], *writer.block(function.body[place : place + 1]), *function.body[place + 1 :])
    notes = tuple(f"{name} is held in registers" for name in writer.held)
    return Rewrite("tables", replace(function, body=body), notes) if notes else None


class _TableWriter:
    def __init__(self, function: Function, loop: Stmt) -> None:
        stored, self._scalars = variables.stored([loop]), variables.assigned([loop]).keys()
        small = (each for each in function.arrays if len(each.shape) == 1 and 1 < each.shape[0] <= MAX_ELEMENTS)
        self._tables = {each.name: each for each in small if each.name not in stored}
        self.held: dict[str, None] = {}

    def block(self, body: Body) -> Body:
        """A check before each statement stops the run where one of its loads would have."""
        made: list[Stmt] = []
        for old in body:
            checks = [check for operand in walk.operands(old) for check in self._checks(operand)]
            new = walk.with_blocks(walk.with_operands(old, self._expression), self.block)
            made += [*checks, replace(new, body=(*new.body, *checks)) if isinstance(new, While) else new]
        return tuple(made)

    def _is_lookup(self, load: Load) -> bool:
        return load.array in self._tables and not self._scalars.isdisjoint(variables.names(load.index))

    def _expression(self, old: Expr) -> Expr:
        if not (isinstance(old, Load) and self._is_lookup(old)):
            return walk.with_children(old, self._expression)
        table, span, bit = self._tables[old.array], old.span, 1
        index = self._expression(_by_bits(old.index[0], table.shape[0])[0])
        self.held[table.name] = None
        select = "fselect" if table.precision.is_float else "select"
        level: list[Expr] = [Load(table.name, (Const(at),), span) for at in range(table.shape[0])]
        while len(level) > 1:
            is_set, twos = Apply("and", (index, Const(bit)), span), range(0, len(level) - 1, 2)
            chosen = [Apply(select, (is_set, level[at + 1], level[at]), span) for at in twos]
            level, bit = [*chosen, *level[2 * len(chosen) :]], 2 * bit
        return level[0]

    def _checks(self, old: Expr) -> Iterator[Check]:
        """Those of an index come before that of its load."""
        if isinstance(old, Load) and self._is_lookup(old):
            (length,), span = self._tables[old.array].shape, old.span
            own, least = _by_bits(old.index[0], length)
            yield from self._checks(own)
            index = self._expression(own)
            ends = Apply("le", (Const(least), index), span), Apply("lt", (index, Const(length)), span)
            yield Check(Apply("and", ends, span), f"an index is out of range for {old.array}", span)
        elif isinstance(old, Load):
            yield from (check for index in old.index for check in self._checks(index))
        for at, arg in enumerate(old.args) if isinstance(old, Apply) else ():
            for check in self._checks(arg):
                if isinstance(old, Apply) and old.op in ("select", "fselect") and at:
                    sides = (check.condition, Const(1)) if at == 1 else (Const(1), check.condition)
                    reached = Apply("select", (self._expression(old.args[0]), *sides), check.span)
                    yield replace(check, condition=reached)
                else:
                    yield check


def _by_bits(index: Expr, length: int) -> tuple[Expr, int]:
    """What to take the bits of, and its least value. An index that may count from the end need not be turned round
    first, where that leaves its low bits alone."""
    match index:
        case Apply("select", (Apply("lt", (own, Const(0))), Apply("add", (turned, Const(added))), kept)):
            if own == turned == kept and added == length and length.bit_count() == 1:
                return own, -length
    return index, 0
