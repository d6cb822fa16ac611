"""The terms of affine forms inside a loop nest: their ranges, and their constraints in isl's notation."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from meshloom.analysis import intervals
from meshloom.analysis.intervals import ANY, Interval
from meshloom.ir.affine import Affine, T

if TYPE_CHECKING:
    import islpy

PIECEWISE = frozenset({"min", "max", "floordiv", "mod"})
"""The operations that isl can express, the last two with a positive constant for their divisor."""


class TermDefinition(NamedTuple):
    """What is known of a term. It can change only in the outermost `depth` loops around it.

    `op` is "index" for a loop's index, whose `args` are its start and its stop; or one of `PIECEWISE`; or else empty.
    """

    depth: int
    op: str = ""
    args: tuple[Affine[Any], ...] = ()
    step: int = 1


class Symbols(Generic[T]):
    def __init__(self, define: Callable[[T], TermDefinition]) -> None:
        self._define = define
        self._known: dict[T, tuple[TermDefinition, Interval]] = {}

    def definition(self, term: T) -> TermDefinition:
        return self._entry(term)[0]

    def interval(self, form: Affine[T]) -> Interval:
        return intervals.of_form(form, lambda term: self._entry(term)[1])

    def _entry(self, term: T) -> tuple[TermDefinition, Interval]:
        """An operation on data stays unknown: it might wrap at the design's width, which a checker must allow for."""
        if term not in self._known:
            found, values = self._define(term), ANY
            args = [self.interval(arg) for arg in found.args]
            if found.op == "index":
                values = intervals.of_index(args[0], args[1], found.step)
            elif found.op in ("floordiv", "mod") and (found.args[1].constant or 0) <= 0:
                found = TermDefinition(found.depth)
            elif all(map(intervals.is_finite, args)):
                values = intervals.of_operation(found.op, args)
            else:
                found = TermDefinition(found.depth)
            self._known[term] = found, values if intervals.is_finite(values) else ANY
        return self._known[term]


class Constraints(Generic[T]):
    """Integer variables for the terms at some places of a nest, and what holds between them, as text for isl.

    Each place is a `side`, and all sides are in the same iteration of the outermost `shared` loops.
    """

    def __init__(self, symbols: Symbols[T], shared: int) -> None:
        self._symbols, self._shared = symbols, shared
        self.names: dict[tuple[T, int], str] = {}
        self.facts: list[str] = []

    def text(self, form: Affine[T], side: int) -> str:
        return " + ".join([*(f"{each}*{self.name(term, side)}" for term, each in form.terms), str(form.const)])

    def name(self, term: T, side: int) -> str:
        known = self._symbols.definition(term)
        key = term, side if known.depth > self._shared else -1
        if key not in self.names:
            name = self.names[key] = f"v{len(self.names)}"
            if known.op == "index":
                self._bound(name, known, side)
            elif known.op:
                a, b = (self.text(arg, side) for arg in known.args)
                forms = {"floordiv": f"floor(({a})/{b})", "mod": f"({a}) mod {b}"}
                self.facts.append(f"{name} = {forms.get(known.op) or f'{known.op}({a}, {b})'}")
        return self.names[key]

    def _bound(self, name: str, loop: TermDefinition, side: int) -> None:
        signs = (">=", "<") if loop.step > 0 else ("<=", ">")
        for place, (sign, bound) in enumerate(zip(signs, loop.args, strict=True)):
            is_bare = not bound.const and [each for _, each in bound.terms] == [1]
            if is_bare or intervals.is_finite(self._symbols.interval(bound)):
                self.facts.append(f"{name} {sign} {self.text(bound, side)}")
                if place == 0 and abs(loop.step) > 1:
                    self.facts.append(f"({name} - ({self.text(bound, side)})) mod {abs(loop.step)} = 0")


def integer_set(names: Iterable[str], facts: Iterable[str]) -> "islpy.Set":
    """The points of which all the facts hold."""
    return _points(", ".join(names), tuple(facts))


@lru_cache(maxsize=2**13)
def _points(names: str, facts: tuple[str, ...]) -> "islpy.Set":
    """isl takes longer to read a fact than to use it, and most questions start with the same bounds. So each fact is
    read once, and each run of first facts is put together once."""
    import islpy

    if len(facts) > 1:
        return _points(names, facts[:-1]).intersect(_points(names, facts[-1:]))
    return islpy.Set(f"{{ [{names}] : {facts[0] if facts else 'true'} }}")
