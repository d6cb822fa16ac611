"""Puts constants and loop indexes in place of the scalars that hold them, so that bounds and indexes become affine.

A loop over a window that moves, such as range(low, low + 64), then counts from 0. So it runs alike on every lane, and
its stores lie in a box that moves with the loop outside. A loop over a slice that shrinks, such as a[k + 1 :], may
instead count the elements that it stores, which lets it change places with the loop outside.
"""

from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from meshloom.analysis import intervals
from meshloom.analysis.intervals import ANY, Interval
from meshloom.errors import Span
from meshloom.ir import walk
from meshloom.ir.affine import Affine, linear, single, spelled
from meshloom.ir.function import Apply, Assign, Const, Expr, For, Function, If, Load, Stmt, Store, Var, While
from meshloom.ir.ops import OPS
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.transform.loops.names import FreshNames

_LARGEST = 2**62
"""A constant from here up is left to a cell, which reports an overflow with its line."""


class Known:
    """The scalars whose `values` are known at one point, in terms of the loop indexes there, which have `ranges`."""

    def __init__(self, values: Mapping[str, Expr], ranges: Mapping[str, Interval]) -> None:
        self.values, self.ranges = dict(values), dict(ranges)

    @classmethod
    def on_entry(cls, function: Function) -> "Known":
        return cls({name: Const(value) for name, value in function.size_values.items()}, {})

    def copy(self) -> "Known":
        return Known(self.values, self.ranges)

    def forget(self, statement: Stmt) -> None:
        for name in walk.writes([statement]):
            self.values.pop(name, None)

    def run(self, statement: Stmt) -> None:
        value = self.simplified(statement.value) if isinstance(statement, Assign) else None
        self.forget(statement)
        if isinstance(statement, Assign) and value and self._is_piecewise(value):
            self.values[statement.target.name] = value

    def constant(self, expression: Expr) -> int | None:
        found = self.simplified(expression)
        return found.value if isinstance(found, Const) and isinstance(found.value, int) else None

    def form(self, expression: Expr) -> Affine | None:
        found = linear(expression)
        return found if found and self.ranges.keys() >= set(found.unknowns) else None

    def _is_piecewise(self, expression: Expr) -> bool:
        if isinstance(expression, Apply) and expression.op in ("min", "max"):
            return all(map(self._is_piecewise, expression.args))
        return self.form(expression) is not None

    def interval(self, expression: Expr) -> Interval:
        if form := self.form(expression):
            return intervals.of_form(form, self.ranges.__getitem__)
        if isinstance(expression, Apply) and self._is_piecewise(expression):
            return intervals.of_operation(expression.op, [self.interval(arg) for arg in expression.args])
        return ANY

    def simplified(self, expression: Expr) -> Expr:
        match expression:
            case Var(name):
                return self.values.get(name, expression)
            case Load(array, index, span):
                return Load(array, tuple(map(self.simplified, index)), span)
            case Apply(op, args, span):
                made = Apply(op, tuple(map(self.simplified, args)), span)
                return self._decided(made) or made
        return expression

    def _decided(self, made: Apply) -> Expr | None:
        op, args = made.op, made.args
        numbers = [arg.value for arg in args if isinstance(arg, Const) and isinstance(arg.value, int)]
        if op in ("select", "fselect"):
            return args[1 if args[0].value else 2] if isinstance(args[0], Const) else None
        if len(numbers) == len(args) and OPS[op].gives == "int":
            with suppress(ArithmeticError, ValueError):
                return Const(number) if abs(number := OPS[op].meaning(*numbers)) < _LARGEST else None
        elif form := self.form(made):
            return spelled(form, made.span)
        elif op in ("min", "max", "lt", "le") and all(map(self._is_piecewise, args)):
            gap = Apply("sub", args, made.span)
            ends = [self.interval(arg) for arg in args]
            low, high = self.interval(gap) if self.form(gap) else intervals.of_operation("sub", ends)
            if op in ("min", "max"):
                return args[op == "max"] if high <= 0 else args[op == "min"] if low >= 0 else None
            least, most = intervals.of_order(op, (low, high))
            return Const(int(least)) if least == most else None
        return None


def propagated(function: Function, start: int, stop: int, by_element: bool = False) -> Rewrite | None:
    """For the top-level statements `start` to `stop`. None unless a loop there gets fixed bounds by it, or with
    `by_element` comes to count the elements that it stores."""
    known, writer = Known.on_entry(function), _Propagator(function, by_element)
    for statement in function.body[:start]:
        known.run(statement)
    body = (*function.body[:start], *writer.block(function.body[start:stop], known), *function.body[stop:])
    what, spans = (
        ("counts the elements that it stores", writer.moved) if by_element else ("gets fixed bounds", writer.fixed)
    )
    notes = tuple(dict.fromkeys(f"the loop at line {span.line} {what}" for span in spans))
    return Rewrite("propagation", replace(function, body=body), notes) if notes else None


class _Propagator:
    """`fixed` are the places of the loops whose bounds have become constants, and `moved` of those that have come to
    count elements."""

    def __init__(self, function: Function, by_element: bool) -> None:
        self._names, self._sizes, self._by_element = FreshNames(function), Known.on_entry(function), by_element
        self.fixed, self.moved = list[Span](), list[Span]()

    def block(self, body: Body, known: Known) -> Body:
        return tuple(self._statement(statement, known) for statement in body)

    def _statement(self, old: Stmt, known: Known) -> Stmt:
        if isinstance(old, While):
            known.forget(old)
        new = walk.with_operands(old, known.simplified)
        if isinstance(old, For) and isinstance(new, For):
            known.forget(old)
            new = self._loop(new, known.copy())
            if _has_fixed_bounds(new, self._sizes) and not _has_fixed_bounds(old, self._sizes):
                self.fixed.append(old.span)
        else:
            new = walk.with_blocks(new, lambda body: self.block(body, known.copy()))
        known.run(old)
        return new

    def _loop(self, loop: For, known: Known) -> For:
        old, limits = loop.var, list[Expr]()
        if window := _window(loop, known):
            start, length, limits = window
            loop = replace(loop, var=self._names.fresh(old), start=Const(0), stop=Const(length))
            known.values[old] = spelled(start.plus(single(loop.var)), loop.span)
        elif self._by_element and (offset := _offset(loop, known)):
            ends = (known.simplified(Apply("add", (end, offset), loop.span)) for end in (loop.start, loop.stop))
            loop = replace(loop, var=self._names.fresh(old), start=next(ends), stop=next(ends))
            known.values[old] = Apply("sub", (Var(loop.var, "int"), offset), loop.span)
            self.moved.append(loop.span)
        else:
            known.values.pop(old, None)
        known.ranges[loop.var] = intervals.of_index(known.interval(loop.start), known.interval(loop.stop), loop.step)
        first, last = known.constant(loop.start), known.constant(loop.stop)
        if loop.var == old and first is not None and last is not None and len(range(first, last, loop.step)[:2]) == 1:
            known.values[old] = Const(first)
        guards = [Apply("lt", (known.values[old], limit), loop.span) for limit in limits]
        body = self.block(loop.body, known)
        return replace(loop, body=(If(guards[0], body, (), loop.span),) if guards else body)


def _has_fixed_bounds(loop: For, sizes: Known) -> bool:
    return None not in (sizes.constant(loop.start), sizes.constant(loop.stop))


def _offset(loop: For, known: Known) -> Expr | None:
    """What a store adds to a loop's index, where the sum stops at the same element whatever the loops outside are."""
    stop = known.form(loop.stop)
    for store in walk.statements(loop.body) if stop and stop.terms and known.form(loop.start) else ():
        for form in filter(None, map(linear, store.index if isinstance(store, Store) else ())):
            offset = form.without([loop.var])
            if stop and form.coefficient(loop.var) == 1 and not stop.plus(offset).terms:
                return spelled(offset, loop.span)
    return None


def _window(loop: For, known: Known) -> tuple[Affine, int, list[Expr]] | None:
    """Where a loop starts, if that moves; its fixed length; and the limit that may cut it short, if it has one."""
    start, stop = known.form(loop.start), loop.stop
    ends = stop.args if isinstance(stop, Apply) and stop.op == "min" and loop.step > 0 else (stop,)
    forms = [known.form(end) for end in ends]
    for at, form in enumerate(forms if start and start.terms and all(forms) else ()):
        if start and form and (length := form.plus(start, -1).constant) is not None:
            return start, length, [*ends[:at], *ends[at + 1 :]]
    return None
