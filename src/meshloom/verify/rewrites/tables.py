"""Tables in registers: a load gives way to selects among the elements of its array, by the bits of its index.

The two functions are walked side by side. Each value that the index may have must lead through the selects to the load
of that very element. Any other value must stop the run, as the load did: so a check of the index's range comes just
before the statement, under the conditions on which the load was reached. There is no other new check.
"""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from meshloom.errors import Span
from meshloom.ir import walk
from meshloom.ir.function import Apply, Check, Const, Expr, Function, Load, Stmt, While
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.ir.workload import Options, Workload
from meshloom.verify import instances
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.instances import shape_of
from meshloom.verify.steps import functions

_SELECTS = ("select", "fselect")


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    before, after = functions(before, step.result)
    require(replace(after, body=()) == replace(before, body=()), "holding tables changes more than the body")
    _Lookups(before).block(before.body, after.body, [])
    findings.steps += instances.count(after.body)


class _Lookups:
    def __init__(self, function: Function) -> None:
        self._arrays = {array.name: array for array in function.arrays}

    def block(self, olds: Body, news: Body, closing: list[Expr]) -> None:
        """A While's body ends with the checks for its condition: those are `closing`."""
        for old in olds:
            at, ranges = self._partner(old, news)
            inner = ranges if isinstance(old, While) else []
            for blocks in zip(walk.blocks(old), walk.blocks(news[at]), strict=True):
                self.block(*blocks, inner)
            news = news[at + 1 :]
        require(_are_checks(news, closing), "holding tables adds a statement, or leaves out a check")

    def _partner(self, old: Stmt, news: Body) -> tuple[int, list[Expr]]:
        """The place of the statement that stands for an old one, and the conditions of the checks ahead of it."""
        for at, new in enumerate(news):
            if _bare(old) == _bare(new):
                with suppress(Refuted):
                    operands = zip(walk.operands(old), walk.operands(new), strict=True)
                    ranges = [each for pair in operands for each in self._ranges(*pair)]
                    if _are_checks(news[:at], ranges):
                        return at, ranges
            if not isinstance(new, Check):
                break
        raise Refuted(f"holding tables changes the statement at line {old.span.line}, or the checks of its indexes")

    def _ranges(self, old: Expr, new: Expr) -> Iterator[Expr]:
        """What must hold for the new expression to have the old one's value. It is refuted if nothing would do."""
        if isinstance(old, Load) and isinstance(new, Apply):
            yield from self._lookup(old, new)
        elif isinstance(old, Load) and isinstance(new, Load):
            require((old.array, len(old.index)) == (new.array, len(new.index)), "another load")
            yield from (each for pair in zip(old.index, new.index, strict=True) for each in self._ranges(*pair))
        elif isinstance(old, Apply) and isinstance(new, Apply):
            require((old.op, len(old.args)) == (new.op, len(new.args)), "another operation")
            for at, pair in enumerate(zip(old.args, new.args, strict=True)):
                for each in self._ranges(*pair):
                    sides = [each if at == side else Const(1) for side in (1, 2)]
                    yield Apply("select", (new.args[0], *sides), Span()) if at and old.op in _SELECTS else each
        else:
            require(shape_of(old) == shape_of(new), "another operand")

    def _lookup(self, load: Load, selects: Apply) -> Iterator[Expr]:
        table = self._arrays[load.array]
        require(len(table.shape) == len(load.index) == 1, "no table")
        index, op = _bit_test(selects)[0], _SELECTS[table.precision.is_float]
        (length,), counted = table.shape, _from_either_end(load.index[0], table.shape[0])
        least = -length if counted else 0
        yield from self._ranges(counted or load.index[0], index)
        for value in range(least, length):
            chosen: Expr = selects
            while isinstance(chosen, Apply):
                tested, mask = _bit_test(chosen)
                require(chosen.op == op and shape_of(tested) == shape_of(index), "another index")
                chosen = chosen.args[1 if value & mask else 2]
            require(shape_of(chosen) == shape_of(Load(load.array, (Const(value % length),), Span())), "another element")
        ends = Apply("le", (Const(least), index), Span()), Apply("lt", (index, Const(length)), Span())
        yield Apply("and", ends, Span())


def _from_either_end(index: Expr, length: int) -> Expr | None:
    """The value in an index that adds the length to it if it is negative. Its bits will do for a power of two."""
    if not isinstance(index, Apply) or length & (length - 1):
        return None
    own = index.args[-1]
    sides = Apply("lt", (own, Const(0)), Span()), Apply("add", (own, Const(length)), Span()), own
    return own if shape_of(index) == shape_of(Apply("select", sides, Span())) else None


def _bit_test(select: Apply) -> tuple[Expr, int]:
    match select.args:
        case (Apply("and", (tested, Const(int(mask)))), _, _):
            return tested, mask
    raise Refuted("no test of a bit")


def _bare(statement: Stmt) -> object:
    return shape_of(walk.with_blocks(walk.with_operands(statement, lambda _: Const(0)), lambda _: ()))


def _are_checks(statements: Body, conditions: list[Expr]) -> bool:
    found = [shape_of(each.condition) if isinstance(each, Check) else None for each in statements]
    return found == [*map(shape_of, conditions)]
