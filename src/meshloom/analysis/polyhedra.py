"""A run of loop nests as integer sets: the instances of each statement, what they touch, and their dependences.

Scalars and scratch arrays that each iteration of a loop fills afresh are *private* to it. They are taken to have a copy
for each iteration, so they keep no two iterations in order.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import islpy as isl

from meshloom.analysis import variables
from meshloom.analysis.symbols import integer_set
from meshloom.ir import walk
from meshloom.ir.affine import Affine, linear, single
from meshloom.ir.function import Apply, Assign, Expr, For, Function, If, Load, Stmt, Store, Var
from meshloom.ir.walk import Body


class AffineLoop(NamedTuple):
    """A For whose bounds are affine in the loops outside it. `place` is its number among the function's statements."""

    place: int
    var: str
    start: Affine
    stop: Affine
    step: int


class Variable(NamedTuple):
    """A scalar or an array, with a copy for each iteration of the loops `private`."""

    name: str
    private: tuple[AffineLoop, ...] = ()


class Footprint(NamedTuple):
    """An index is None where it is not affine. A write is `certain` if every instance makes it."""

    variable: Variable
    axes: tuple[Affine | None, ...]
    writes: bool
    certain: bool = True

    @property
    def cell(self) -> tuple[Affine | None, ...]:
        return (*(single(loop.var) for loop in self.variable.private), *self.axes)


@dataclass(frozen=True, eq=False)
class Piece:
    """Statements that stay together, from the function's number `place` on, at each iteration of `loops` where all of
    `guards` are at least 0. Anything but an affine loop is kept whole inside a piece."""

    place: int
    body: Body
    loops: tuple[AffineLoop, ...]
    touches: tuple[Footprint, ...] = ()
    guards: tuple[Affine, ...] = ()

    def names(self, prefix: str) -> list[str]:
        return [f"{prefix}{level}" for level in range(len(self.loops))]

    def text(self, form: Affine, prefix: str) -> str:
        """A form over its loops' variables in isl's notation."""
        names = dict(zip((loop.var for loop in self.loops), self.names(prefix), strict=True))
        return "(" + " + ".join([*(f"{each}*{names[term]}" for term, each in form.terms), str(form.const)]) + ")"

    def facts(self, prefix: str) -> list[str]:
        found = [f"{self.text(guard, prefix)} >= 0" for guard in self.guards]
        for name, loop in zip(self.names(prefix), self.loops, strict=True):
            start, stop = self.text(loop.start, prefix), self.text(loop.stop, prefix)
            found.append(f"{start} <= {name} < {stop}" if loop.step > 0 else f"{start} >= {name} > {stop}")
            if abs(loop.step) > 1:
                found.append(f"({name} - {start}) mod {abs(loop.step)} = 0")
        return found

    def points(self, *facts: str) -> isl.Set:
        return integer_set(self.names("a"), [*self.facts("a"), *facts])


def pairs(a: Piece, b: Piece, *facts: str) -> isl.Set:
    """Pairs of an instance of `a`, whose variables are a0, a1 and so on, and one of `b`."""
    return integer_set([*a.names("a"), *b.names("b")], facts)


def common_loops(a: Piece, b: Piece) -> int:
    return sum(first == second for first, second in zip(a.loops, b.loops, strict=False))


def dependences(a: Piece, b: Piece) -> isl.Set | None:
    """The pairs in which `a` comes first in the source, the two may touch one cell, and one of them writes it."""
    meetings = {
        _same_cell(a, first.cell, b, second.cell)
        for first, second in product(a.touches, b.touches)
        if first.variable == second.variable and (first.writes or second.writes)
    }
    if not meetings:
        return None
    found = pairs(a, b, *a.facts("a"), *b.facts("b"), _either(sorted(meetings)), _earlier(a, b, 0, a.place < b.place))
    return None if found.is_empty() else found.coalesce()


def _stores_before(writer: Piece, store: Footprint, reader: Piece, load: Footprint, shared: int) -> isl.Set:
    """Pairs of a store and a later load of its element, in one iteration of the outermost `shared` loops."""
    order = _earlier(writer, reader, shared, writer.place < reader.place)
    cell = _same_cell(writer, store.axes, reader, load.axes)
    return pairs(writer, reader, *writer.facts("a"), *reader.facts("b"), cell, order)


def may_meet(piece: Piece, first: Footprint, second: Footprint, *facts: str) -> bool:
    """Whether two accesses of a piece touch one cell, in instances a and b of which the `facts` hold."""
    cell = _same_cell(piece, first.cell, piece, second.cell)
    return not pairs(piece, piece, *piece.facts("a"), *piece.facts("b"), cell, *facts).is_empty()


def flows_within(writer: Piece, store: Footprint, reader: Piece, load: Footprint, shared: int) -> bool:
    return not _stores_before(writer, store, reader, load, shared).is_empty()


def _either(options: Sequence[str]) -> str:
    return "(" + " or ".join(f"({each})" for each in options or ["false"]) + ")"


def _same_cell(a: Piece, first: Sequence[Affine | None], b: Piece, second: Sequence[Affine | None]) -> str:
    axes = zip(first, second, strict=True)
    return " and ".join(f"{a.text(x, 'a')} = {b.text(y, 'b')}" for x, y in axes if x and y) or "true"


def _earlier(a: Piece, b: Piece, shared: int, by_text: bool) -> str:
    """`a` runs before `b`, in the same iteration of the outermost `shared` loops."""
    same = [f"a{level} = b{level}" for level in range(common_loops(a, b))]
    signs = ["<" if loop.step > 0 else ">" for loop in a.loops]
    options = [[*same[:level], f"a{level} {signs[level]} b{level}"] for level in range(shared, len(same))]
    return _either([" and ".join(each) or "true" for each in options + ([same] if by_text else [])])


@dataclass
class Polyhedra:
    """The `pieces` of the top-level statements `start` to `stop`. `temporaries` are the arrays among them that hold
    nothing before and nothing of use after, but for those that are `kept` as they are."""

    function: Function
    start: int
    stop: int
    kept: Container[str] = ()
    pieces: list[Piece] = field(default_factory=list)
    temporaries: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        function, written = self.function, walk.writes(self.function.body)
        self._sizes = {name: Affine[str](value) for name, value in function.size_values.items() if name not in written}
        live = variables.live_before(function.body[self.stop :], set(variables.returned(function)))
        self._block(function.body[self.start : self.stop], size(function.body[: self.start]), (), live, {})
        later = variables.loaded(function.body[self.stop :]) | {result.name for result in function.results}
        for array in function.arrays:
            if array.role == "local" and array.name not in later and array.name not in self.kept:
                self._privatise(array.name)

    def running_pieces(self) -> list[Piece]:
        """Those that have any instance."""
        return [piece for piece in self.pieces if not piece.points().is_empty()]

    def form(self, expression: Expr, loops: Sequence[AffineLoop]) -> Affine | None:
        found = linear(expression)
        found = found and found.substituted(self._sizes)
        return found if found and {loop.var for loop in loops}.issuperset(found.unknowns) else None

    def _block(
        self,
        body: Body,
        place: int,
        loops: tuple[AffineLoop, ...],
        live: set[str],
        private: Mapping[str, Variable],
        guards: tuple[Affine, ...] = (),
    ) -> None:
        """`live` are the scalars that are read after the block."""
        forms = [self._loop(each, place + size(body[:at]), loops) for at, each in enumerate(body)]
        tests = [
            (
                isinstance(each, If)
                and not each.otherwise
                and walk.loops(each.then)
                and self._guards(each.condition, loops)
            )
            or ()
            for each in body
        ]
        run: list[Stmt] = []
        for at, (statement, loop) in enumerate(zip(body, forms, strict=True)):
            after = variables.live_before(body[at + 1 :], live)
            if loop and isinstance(statement, For):
                carried = after | variables.live_before(statement.body, set())
                inner = (*loops, loop)
                own = {
                    name: Variable(name, inner) for name in variables.assigned(statement.body) if name not in carried
                }
                self._block(statement.body, loop.place + 1, inner, carried, {**private, **own}, guards)
                continue
            if isinstance(statement, If) and (given := tests[at]):
                self._block(statement.then, place + size(body[:at]) + 1, loops, after, private, (*guards, *given))
                continue
            run.append(statement)
            # Statements that pass scalars to each other stay together.
            goes_on = at + 1 < len(body) and not forms[at + 1] and not tests[at + 1]
            if not (goes_on and any(name in after and name in private for name in variables.assigned(run))):
                touches = tuple(dict.fromkeys(self._touches(tuple(run), loops, private)))
                self.pieces.append(Piece(place + size(body[: at + 1]) - size(run), tuple(run), loops, touches, guards))
                run = []

    def _guards(self, condition: Expr, loops: tuple[AffineLoop, ...]) -> tuple[Affine, ...]:
        """Forms that are all at least 0 just where a condition holds; none if there are no such."""
        if not isinstance(condition, Apply) or condition.op not in ("and", "lt", "le"):
            return ()
        if condition.op == "and":
            first, second = (self._guards(arg, loops) for arg in condition.args)
            return (*first, *second) if first and second else ()
        left, right = (self.form(arg, loops) for arg in condition.args)
        return (right.plus(left, -1).shifted(-(condition.op == "lt")),) if left and right else ()

    def carries(self, level: int) -> bool:
        """Whether the loop at that level round all the pieces has a dependence from one iteration to another."""
        found = ((dependences(a, b), pairs(a, b, f"a{level} != b{level}")) for a, b in product(self.pieces, repeat=2))
        return any(own is not None and not own.is_disjoint(apart) for own, apart in found)

    def _loop(self, statement: Stmt, place: int, loops: tuple[AffineLoop, ...]) -> AffineLoop | None:
        if not isinstance(statement, For):
            return None
        start, stop = self.form(statement.start, loops), self.form(statement.stop, loops)
        return AffineLoop(place, statement.var, start, stop, statement.step) if start and stop else None

    def _touches(
        self, body: Body, loops: tuple[AffineLoop, ...], private: Mapping[str, Variable]
    ) -> Iterator[Footprint]:
        assigned = variables.assigned(self.function.body[self.start : self.stop])
        for statement in walk.statements(body):
            for part in (statement, *walk.parts(*walk.operands(statement))):
                if isinstance(part, Load | Store):
                    index = tuple(self.form(each, loops) for each in part.index)
                    certain = None not in index and any(statement is each for each in body)
                    yield Footprint(Variable(part.array), index, isinstance(part, Store), certain)
                elif isinstance(part, Assign):
                    yield Footprint(private.get(part.target.name, Variable(part.target.name)), (), writes=True)
                elif isinstance(part, Var) and part.name in assigned:
                    yield Footprint(private.get(part.name, Variable(part.name)), (), writes=False)

    def _privatise(self, name: str) -> None:
        """Finds the deepest loop in each iteration of which every load of an array follows a store of its element."""
        own = [(piece, touch) for piece in self.pieces for touch in piece.touches if touch.variable.name == name]
        if not own or not all(touch.certain for _, touch in own if touch.writes):
            return
        first = own[0][0]
        for depth in range(min(common_loops(first, piece) for piece, _ in own), -1, -1):
            if all(self._is_covered(piece, touch, own, depth) for piece, touch in own if not touch.writes):
                self.temporaries.add(name)
                variable = Variable(name, first.loops[:depth])
                for at, piece in enumerate(self.pieces):
                    touches = (
                        each._replace(variable=variable) if each.variable.name == name else each
                        for each in piece.touches
                    )
                    self.pieces[at] = replace(piece, touches=tuple(touches))
                return

    def _is_covered(self, reader: Piece, load: Footprint, own: list[tuple[Piece, Footprint]], depth: int) -> bool:
        left = reader.points()
        for writer, store in own if None not in load.axes else ():
            if store.writes:
                met = _stores_before(writer, store, reader, load, depth)
                left = left.subtract(met.project_out(isl.dim_type.set, 0, len(writer.loops)))
        return bool(left.is_empty())


def size(body: Sequence[Stmt]) -> int:
    """How many statements a block has, at any depth."""
    return sum(1 for _ in walk.statements(body))


def users(pieces: Sequence[Piece]) -> dict[Variable, list[tuple[Piece, Footprint]]]:
    found: dict[Variable, list[tuple[Piece, Footprint]]] = defaultdict(list)
    for piece in pieces:
        for touch in piece.touches:
            found[touch.variable].append((piece, touch))
    return found
