"""Lowers Python's branches and loops.

A loop is unrolled only where it must be: over a tuple of arrays, where a shape depends on its counter, and far enough
to undo a swap of arrays, so that a swap copies nothing. One iteration on slices is no loop: its views stay views.
"""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from meshloom.errors import BadInput, Span
from meshloom.frontend.core import terms
from meshloom.frontend.core.build import NOT_ONE_LOOP
from meshloom.frontend.core.values import (
    ArrayView,
    ChangesKind,
    Counted,
    NeedsConstant,
    Number,
    Shrinks,
    Storage,
    Symbol,
    Value,
    counted_in,
    is_ndarray,
    literal,
    storages,
)
from meshloom.frontend.core.writer import TooLarge
from meshloom.frontend.python import hinting
from meshloom.frontend.python.carried import CarriedSlots
from meshloom.frontend.python.expressions import Expressions
from meshloom.frontend.python.library import holds_only_numbers
from meshloom.frontend.python.liveness import Liveness, leaves_early, rebound, rotation, updated
from meshloom.frontend.python.numpy_calls.site import MAX_ITEMS
from meshloom.ir.function import Assign, Const, Var

LoopNode = ast.For | ast.While
_ALWAYS_UNROLLED = 4  # iterations of a loop in one of NumPy's functions
_SHORT = 12  # iterations of a loop that is better unrolled than given arrays of varying size


def _shrinking(error: BadInput) -> str | None:
    return "shrinking" if isinstance(error, Shrinks) else None


class ControlFlow(Expressions):
    """Branches and loops, on top of a function's expressions. `Statements` adds the other statements, and `run`."""

    liveness: Liveness
    slots: CarriedSlots

    def run(self, body: Sequence[ast.stmt]) -> None:
        raise NotImplementedError

    def set(self, name: ast.Name, value: Value) -> None:
        self.slots.assign(name.id, value, self.span(name))

    def overwritten_by(self, target: ast.expr) -> frozenset[Storage]:
        return self.slots.overwritten_by(target.id) if isinstance(target, ast.Name) else frozenset()

    def _block(self, body: Sequence[ast.stmt]) -> None:
        with self.names.scope():
            self.run(body)

    @contextmanager
    def _joining(self, node: LoopNode | ast.If, but: Sequence[str] = ()) -> Iterator[None]:
        live = self.liveness.joined[node].difference(but)
        may_shrink = self._remedy(node) == "shrinking"
        with self.slots.joining(rebound([node]), updated([node]), live, may_shrink, self.span(node)):
            yield

    def _remedy(self, node: LoopNode | ast.If) -> str | None:
        """What an earlier reading chose for the statement: a branch is "decided" by the arguments, a loop is
        "unrolled" or has its first iteration "peeled", or either has arrays that are "shrinking"."""
        return self.code.lessons.remedies.get((self.code.path, node))

    @contextmanager
    def _trying(self, node: LoopNode | ast.If, remedy: Callable[[BadInput], str | None]) -> Iterator[None]:
        """If something inside has to be known and is not, the next reading takes the statement apart. So too
        for any error in a branch that the arguments decide, such as a `print` under `if verbose`."""
        path = self.code.path
        try:
            yield
        except BadInput as error:
            may_help = isinstance(error, NeedsConstant) or (
                isinstance(node, ast.If) and not isinstance(error, TooLarge)
            )
            if may_help and not self.code.lessons.news and (chosen := remedy(error)):
                self.code.lessons.start_again((path, node), chosen)
            raise

    def branch(self, node: ast.If, span: Span) -> None:
        test = self.condition(node.test)
        taken = self.code.known(test) if self._remedy(node) == "decided" else test.constant
        if taken is not None:
            self.run(node.body if taken else node.orelse)
            return
        test = self.code.settled(test, span) if self._carries_arrays(node) else test

        def remedy(error: BadInput) -> str | None:
            return "decided" if self.code.known(test) is not None else _shrinking(error)

        with self._trying(node, remedy), self._joining(node):
            self.code.branch(test, partial(self._block, node.body), partial(self._block, node.orelse), span)

    def _carries_arrays(self, node: ast.If) -> bool:
        return any((binding := self.names.find(name)) and is_ndarray(binding.value) for name in rebound([node]))

    # Counted loops.

    def count(self, node: ast.For, span: Span) -> None:
        at, code, over = self.site(span), self.code, self._iterable(node, span)
        is_straight = not leaves_early(node.body, ast.Break, ast.Continue)
        if span in code.hints and not self._is_one_loop(node, over):
            raise BadInput(NOT_ONE_LOOP, span)
        if is_straight and self._is_unrolled(node, over):
            for k, item in enumerate(at.items(over)):
                self._iteration(node, item, k)
            return
        counted = at.counted(over)
        length = code.temporary(self.arrays.length(over, span), span) if isinstance(over, ArrayView) else None

        def remedy(error: BadInput) -> str | None:
            trip_count = self._trip_count(counted, span) if is_straight else None
            if isinstance(error, Shrinks) and (trip_count is None or trip_count > _SHORT):
                return "shrinking"
            if trip_count and isinstance(error, ChangesKind) and not self._remedy(node):
                return "peeled"
            return "unrolled" if trip_count is not None and trip_count <= MAX_ITEMS else None

        def visit(item: Value) -> None:
            with self.names.scope():
                self.unpack(node.target, item, self.set)
                self.run(node.body)

        def nest(factors: Sequence[Value], *items: Value) -> None:
            if factors:
                at.loop(factors[0], "k", lambda item: nest(factors[1:], *items, item))
            else:
                visit(items)

        def iteration(point: Number) -> None:
            visit(counted.at(point))
            if isinstance(over, ArrayView) and over.grows and length:
                same = code.compare("==", self.arrays.length(over, span), length, span)
                code.check(same.expr, "a list changes its length while a loop runs over it; use while", span)

        start = counted.start
        if self._remedy(node) == "peeled" and self._trip_count(counted, span):
            self._iteration(node, counted.at(Number(start, "int")), 0)
            start = terms.fold("add", span, start, Const(counted.step))
        hint = node.target.id if isinstance(over, Symbol) and isinstance(node.target, ast.Name) else "k"
        with self._trying(node, remedy), self._iterating(node, over):
            if swap := self._swap(node):
                self._count_swapping(node, Counted(start, counted.stop, counted.step, counted.at), swap, hint)
            elif counted.factors and start == counted.start and not leaves_early(node.body, ast.Break):
                with self._joining(node):
                    nest(counted.factors)
            else:
                with self._joining(node):
                    code.count(hint, start, counted.stop, counted.step, iteration, span)

    def _iterable(self, node: ast.For, span: Span) -> Value:
        match node.iter:
            case ast.Call(ast.Name() | ast.Attribute(ast.Name()) as func, args, named) if self._is_hint(func):
                keywords = {str(keyword.arg): self.value(keyword.value) for keyword in named}
                return self.site(span).bound(
                    "par", hinting.hinted_loop, self.values(args, span, as_tuples=True), keywords
                )
        return self.iterable(node.iter)

    def _is_hint(self, func: ast.expr) -> bool:
        owner = self.value(func.value if isinstance(func, ast.Attribute) else func)
        return isinstance(owner, Symbol) and self.value(func) in hinting.PAR

    def _is_one_loop(self, node: ast.For, over: Value) -> bool:
        is_product = isinstance(over, Symbol) and over.name == "itertools.product"
        is_apart = self._is_unrolled(node, over) or self._remedy(node) == "peeled" or self._swap(node)
        return not (is_product or is_apart or leaves_early(node.body, ast.Break))

    def _is_unrolled(self, node: ast.For, over: Value) -> bool:
        if self._remedy(node) == "unrolled":
            return True
        slices = any(isinstance(part, ast.Slice) for part in ast.walk(node))
        if isinstance(over, tuple):
            return not holds_only_numbers(over) or (len(over) <= MAX_ITEMS and (slices or bool(self.helper.call)))
        if self.helper.call and (counted := counted_in(over)):
            trip_count = self._trip_count(counted, self.span(node))
            # Each copy of a store takes a port of its array's memory.
            stores = any(isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Store) for part in ast.walk(node))
            return trip_count is not None and trip_count <= (1 if stores else _ALWAYS_UNROLLED)
        if slices and (counted := counted_in(over)):
            count = terms.trip_count(counted.start, counted.stop, counted.step, self.span(node))
            return self.code.constant(Number(count, "int")) == 1 and self.span(node) not in self.code.hints
        return False

    def _trip_count(self, over: Counted, span: Span) -> int | None:
        return self.code.known(Number(terms.trip_count(over.start, over.stop, over.step, span), "int"))

    def _iteration(self, node: ast.For, item: Value, copy: int) -> None:
        """One iteration, in line with the code around the loop."""
        with self.code.instance(copy):
            if not self.names.frames[-1].ended:
                self.unpack(node.target, item, self.set)
                self.run(node.body)

    @contextmanager
    def _iterating(self, node: ast.For, over: Value) -> Iterator[None]:
        """The loop goes on over the same arrays, whatever their names come to stand for."""
        walked = counted.walked if (counted := counted_in(over)) else storages(over)
        if any(self.slots.overwritten_by(name) & walked for name in rebound([node])):
            raise BadInput("this loop assigns the name of the array that it runs over; use another", self.span(node))
        before, self.names.walked = self.names.walked, self.names.walked | walked
        yield
        self.names.walked = before

    # Open loops.

    def repeat(self, node: ast.While, span: Span) -> None:
        code, test = self.code, partial(self.condition, node.test)
        if self._remedy(node) == "unrolled":
            for k in range(MAX_ITEMS + 1):
                with code.instance(k):
                    if (holds := code.known(test())) == 0 or self.names.frames[-1].ended:
                        return
                    if holds is None:
                        break
                    self.run(node.body)
            message = f"a shape depends on this loop, so constants must end it within {MAX_ITEMS} iterations"
            raise NeedsConstant(message, span)
        with code.writing([]):
            if self._may_be_unrolled(node) and code.fixed.of(test().expr):
                code.lessons.decided.add((code.path, node))
        is_known = (code.path, node) in code.lessons.decided
        with self._trying(node, lambda error: "unrolled" if is_known else _shrinking(error)):
            if swap := self._swap(node):
                with self._swapping(node, swap, is_open=True) as round_of:
                    code.repeat(test, lambda: round_of(lambda k: self._stop_unless(test, span) if k else None), span)
            else:
                with self._joining(node):
                    code.repeat(test, partial(self._block, node.body), span)

    def _may_be_unrolled(self, node: ast.While) -> bool:
        calls = any(isinstance(part, ast.Call) and ast.unparse(part.func) != "len" for part in ast.walk(node.test))
        return not calls and not leaves_early(node.body, ast.Break, ast.Continue)

    def _stop_unless(self, test: Callable[[], Number], span: Span) -> None:
        self.code.branch(
            self.code.negation(test(), span), lambda: self.names.leave_loop("break", span), lambda: None, span
        )

    # Loops that swap arrays.

    def _swap(self, node: LoopNode) -> tuple[list[str], int] | None:
        """The names of the arrays that the loop passes round, and the number of iterations in one round."""
        live = self.liveness.joined[node]
        arrays = {name for name in live if (binding := self.names.find(name)) and is_ndarray(binding.value)}
        names, period = rotation(node, live, arrays)
        return (names, period) if period > 1 and not leaves_early(node.body, ast.Continue) else None

    def _count_swapping(self, node: ast.For, over: Counted, swap: tuple[list[str], int], hint: str) -> None:
        code, span, period = self.code, self.span(node), swap[1]
        trip_count = None if leaves_early(node.body, ast.Break) else self._trip_count(over, span)
        whole = over.stop
        if trip_count is not None:
            whole = code.offset(over.start, Const(trip_count // period * period), over.step, span)

        def item(first: Number, k: int) -> Value:
            point = Number(code.offset(first.expr, Const(k), over.step, span), "int")
            if k and trip_count is None:
                self._stop_unless(
                    lambda: code.compare("<" if over.step > 0 else ">", point, Number(over.stop, "int"), span), span
                )
            return over.at(point)

        with self._swapping(node, swap, is_open=trip_count is None) as round_of:

            def iterations(first: Number) -> None:
                round_of(lambda k: self.unpack(node.target, item(first, k), self.set))

            code.count(hint, over.start, whole, over.step * period, iterations, span)
        for k in range((trip_count or 0) % period):
            self._iteration(node, item(Number(whole, "int"), k), period + k)

    @contextmanager
    def _swapping(
        self, node: LoopNode, swap: tuple[list[str], int], is_open: bool
    ) -> Iterator[Callable[[Callable[[int], None]], None]]:
        """Gives a function that lowers one round, calling its argument before each iteration. A loop that `is_open`
        may end within a round, so a variable tracks which name has which array."""
        code, names, span, (swapped, period) = self.code, self.names, self.span(node), swap
        live = [name for name in swapped if name in self.liveness.joined[node]]

        def holdings() -> tuple[Value, ...]:
            return tuple(self.value(ast.copy_location(ast.Name(name, ast.Load()), node)) for name in live)

        states = [holdings()]
        state = code.variable(literal(0), span, "swapped") if is_open else None

        def round_of(begin: Callable[[int], None]) -> None:
            with names.scope():
                for name, value in zip(live, states[0], strict=True):
                    names.declare(name, value, span)
                for k in range(period):
                    with code.instance(k), names.scope():
                        begin(k)
                        for statement in node.body:
                            self.run([statement])
                            if state and set(swapped) & set(rebound([statement])):
                                states.extend([] if holdings() in states else [holdings()])
                                code.emit(Assign(state, Const(states.index(holdings())), span))

        with self._joining(node, but=swapped):
            yield round_of
        if state:
            self._settle(node, live, states, state)

    def _settle(self, node: LoopNode, names: list[str], states: list[tuple[Value, ...]], state: Var) -> None:
        """Gives each name that is still needed a copy of the array that it ended with."""
        span = self.span(node)
        at = self.site(span)
        needed = [k for k, name in enumerate(names) if name in self.liveness.after[node]]
        tests = [self.code.compare("==", Number(state, "int"), literal(k), span) for k in range(len(states))]
        chosen = [at.chosen(tests, [each[k] for each in states], names[k]) for k in needed]
        for k, value in zip(needed, chosen, strict=True):
            self.slots.assign(names[k], value, span)
