"""Finds the columns that a mask on the indexes, such as causal attention's, makes idle for a stretch of rows."""

import math
from bisect import bisect_left
from functools import cache

from meshloom.analysis.intervals import ANY, Interval, of_operation, of_order
from meshloom.analysis.masks import HIDING, ZERO, of_float_operation
from meshloom.design.cells import Immediate
from meshloom.ir.addresses import addresses
from meshloom.ir.formats import Array
from meshloom.ir.layout import Layout
from meshloom.ir.ops import IDENTITIES, OPS
from meshloom.mapping.rdu.rowwise.steps import RowProduct, RowStep, RowSweep, Steps
from meshloom.mapping.rdu.terms import MatrixTerm, upstream

MAX_SIDE = 2**22


class MaskedAxis:
    """The axis along which the group's last product sums. `shortened` are the steps whose columns lie along it, and
    `summing` the products that sum over it. Neither has any if the axis cannot be cut short."""

    def __init__(self, steps: Steps) -> None:
        self.shortened: set[RowStep] = set()
        self.summing: set[RowProduct] = set()
        self._idle: dict[MatrixTerm, float] = {}
        last = steps.multiplies[-1:]
        self.length, pending = sum(step.depth for step in last), [steps.inputs(step)[0].maker for step in last]
        while pending:
            step = pending.pop()
            if step and step not in self.shortened:
                self.shortened.add(step)
                for link in steps.outputs(step):
                    if link.term.op == "fold":
                        self._idle[link.term.args[0]] = _merged(
                            self._idle, link.term.args[0], IDENTITIES[link.term.combiner]
                        )
                    elif isinstance(link.user, RowProduct):
                        self._idle[link.term] = _merged(self._idle, link.term, 0)
                        self.summing.add(link.user)
                    else:
                        pending.append(link.user)
                if isinstance(step, RowSweep):
                    pending += [link.maker for link in steps.inputs(step) if link.term.op != "fold"]
        self._terms = upstream(self._idle)
        stores = any(isinstance(step, RowSweep) and step.stores for step in self.shortened)
        # The report's lower bound leaves out only the work that `visible_shares` knows to be masked.
        masked = steps.group.masked_products >= sum(isinstance(x, RowProduct) for x in self.shortened) + len(
            self.summing
        )
        if stores or not masked or max(steps.batch, steps.rows, self.length) > MAX_SIDE:
            self.shortened, self.summing = set(), set()
        self.needed = cache(self._needed)

    def _needed(self, first: int, stop: int) -> int:
        """How many columns those rows need."""
        if not self.shortened:
            return self.length
        return bisect_left(range(self.length), True, 1, key=lambda column: self._is_idle(slice(first, stop), column))

    def _is_idle(self, rows: slice, column: int) -> bool:
        known: dict[MatrixTerm, Interval] = {}
        for term in self._terms:
            if term.op == "position" and term.layout:
                parts = [
                    table[part]
                    for table, part in zip(_tables(term.layout), (slice(None), rows, slice(column, None)), strict=True)
                ]
                known[term] = sum(int(each.min()) for each in parts), sum(int(each.max()) for each in parts)
            elif isinstance(term.scalar, Immediate):
                value = -math.inf if term.scalar.value <= HIDING else term.scalar.value
                known[term] = ANY if abs(value) != math.inf and abs(value) > 1e20 else (value, value)
            else:
                known[term] = _bounds(term.op, [known[arg] for arg in term.args]) if term.op in OPS else ANY
        return all(known[term] == (value, value) for term, value in self._idle.items())


def _merged(idle: dict[MatrixTerm, float], term: MatrixTerm, value: float) -> float:
    """No value is idle for two uses that ask for different ones."""
    return value if idle.get(term, value) == value else math.nan


@cache
def _tables(layout: Layout) -> list[Array]:
    return [
        addresses(Layout("", (axis,)), [range(size)])[0] for axis, size in zip(layout.axes, layout.shape, strict=True)
    ]


def _bounds(op: str, args: list[Interval]) -> Interval:
    """Follows a mask's conditions, to the side of a select that they choose."""
    match op, args:
        case "select" | "fselect", [test, chosen, other]:
            return other if test == ZERO else chosen if test[0] > 0 else ANY
        case "add" | "sub" | "and", _:
            return of_operation(op, args)
        case "le" | "lt", _:
            return of_order(op, of_operation("sub", args))
        case "fne", [a, b] if a == b == ZERO:
            return ZERO
    return of_float_operation(op, args)
