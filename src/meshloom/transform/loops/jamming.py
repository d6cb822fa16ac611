"""Unroll-and-jam: a few iterations of a serial loop share one run of the loop inside it.

What one of them stores for the next then passes between cells, and the way through a memory unit is paid once for all.
"""

from collections.abc import Collection, Iterator
from itertools import combinations, product

from msgspec.structs import replace

from meshloom.analysis import variables
from meshloom.analysis.polyhedra import AffineLoop, Piece, Polyhedra, dependences, pairs, size
from meshloom.ir import walk
from meshloom.ir.affine import Affine, single
from meshloom.ir.function import Const, For
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.transform.loops.names import FreshNames
from meshloom.transform.loops.statements import Copier, StandIn
from meshloom.transform.loops.unrolling import MAX_STATEMENTS, length


def jammed(nest: Polyhedra, places: Collection[int], factor: int) -> Rewrite | None:
    """For those of the loops with these statement numbers that allow it."""
    function, copier, names, notes = nest.function, Copier(), FreshNames(nest.function), []
    chosen = (loop for piece in nest.pieces for loop in piece.loops if loop.place in places)
    jams = {loop.place: jam for loop in dict.fromkeys(chosen) if (jam := _Jam(nest, loop, factor)).is_legal()}

    def rewritten(loop: For, place: int) -> Body:
        notes.append(f"{factor} iterations of the loop at line {loop.span.line} share their inner loop")
        return jams[place].written(loop, copier, names)

    body = copier.with_loops(nest, jams.keys(), rewritten)
    return copier.step(function, range(nest.start, nest.stop), body, [], notes) if notes else None


class _Jam:
    """The `outer` loop's body is statements, one loop, and more statements. The inner loop may grow by an iteration at
    its end each time, as under a diagonal. A group of iterations runs all their first statements, the inner iterations
    that they have in common, and then what is left of each in turn."""

    def __init__(self, nest: Polyhedra, outer: AffineLoop, factor: int) -> None:
        self._outer, self._factor = outer, factor
        self._pieces = [piece for piece in nest.pieces if outer in piece.loops]
        self._level = self._pieces[0].loops.index(outer)
        self._inside = {loop for piece in self._pieces for loop in piece.loops[self._level + 1 :]}
        self._inner = min(self._inside, default=outer)
        self._growth = self._inner.stop.coefficient(outer.var) * outer.step
        touched = (touch.variable for piece in self._pieces for touch in piece.touches if not touch.axes)
        self._scalars = sorted({each.name for each in touched if outer in each.private})

    def is_legal(self) -> bool:
        outer, inner, pieces = self._outer, self._inner, self._pieces
        if len(self._inside) != 1 or (length(outer) or 0) < self._factor or inner.start.coefficient(outer.var):
            return False
        if abs(outer.step) > 1 or sum(size(piece.body) for piece in pieces) * self._factor > MAX_STATEMENTS:
            return False
        if any(piece.guards or walk.loops(piece.body) for piece in pieces):
            return False
        if self._growth and (self._growth != 1 or inner.step != 1 or not self._never_ends_early()):
            return False
        return not any(self._overtakes(a, b) for a, b in product(pieces, repeat=2))

    def _never_ends_early(self) -> bool:
        """Whether the inner loop's end is never before its start."""
        gap = self._inner.stop.plus(self._inner.start, -1).substituted({self._outer.var: self._outer.start})
        return not gap.terms and gap.const >= 0

    def _overtakes(self, a: Piece, b: Piece) -> bool:
        """Whether `b` would run before an instance of `a` that it depends on. Arrays get no copies here."""
        if (found := dependences(self._shared(a), self._shared(b))) is None:
            return False
        level, step = self._level, self._outer.step
        same = [f"a{outer} = b{outer}" for outer in range(level)]
        for early, late in combinations(range(self._factor), 2):
            apart = f"b{level} = a{level} + {(late - early) * step}"
            for (first, here), (second, there) in product(self._parts(a, "a", early), self._parts(b, "b", late)):
                order = [f"{self._inner.step}*a{level + 1} > {self._inner.step}*b{level + 1}"] * (first == second == 1)
                if (first > second or order) and not found.is_disjoint(pairs(a, b, *same, apart, here, there, *order)):
                    return True
        return False

    def _shared(self, piece: Piece) -> Piece:
        outside = piece.loops[: self._level]
        touches = (
            each._replace(variable=each.variable._replace(private=each.variable.private[: len(outside)]))
            if each.axes
            else each
            for each in piece.touches
        )
        return Piece(piece.place, piece.body, piece.loops, tuple(touches))

    def _parts(self, piece: Piece, prefix: str, number: int) -> Iterator[tuple[int, str]]:
        """When the instances of a group's iteration `number` run, and which those are: 0 before the shared loop, 1 in
        it, and 2 after it."""
        if self._inner not in piece.loops:
            yield 2 * (piece.place > self._inner.place), "true"
        elif not self._growth:
            yield 1, "true"
        else:
            index, stop = f"{prefix}{self._level + 1}", piece.text(self._inner.stop.shifted(-number), prefix)
            yield from ((1, f"{index} < {stop}"), (2, f"{index} >= {stop}"))

    def written(self, source: For, copier: Copier, names: FreshNames) -> Body:
        """A second loop does the iterations that are left over."""
        outer, inner, numbers = self._outer, self._inner, range(self._factor)
        at, loop = next((at, each) for at, each in enumerate(source.body) if isinstance(each, For))
        kinds = variables.assigned(source.body)
        own = [{name: StandIn(replace(kinds[name], name=names.fresh(name))) for name in self._scalars} for _ in numbers]

        def copy(body: Body, place: int, number: int, **more: Affine) -> Body:
            values = {outer.var: single(outer.var).shifted(number * outer.step), **more}
            return copier.copy(body, place, values, lambda name, _: own[number].get(name))

        body = [each for number in numbers for each in copy(source.body[:at], outer.place + 1, number)]
        shared = (each for number in numbers for each in copy(loop.body, inner.place + 1, number))
        body.append(replace(loop, body=tuple(shared)))
        for number in numbers:
            for extra in range(number * self._growth):
                body += copy(loop.body, inner.place + 1, number, **{inner.var: inner.stop.shifted(extra)})
            body += copy(source.body[at + 1 :], inner.place + size([loop]), number)
        count = length(outer) or 0
        middle = Const(outer.start.const + (count - count % self._factor) * outer.step)
        main = replace(source, stop=middle, step=outer.step * self._factor, body=tuple(body))
        if count % self._factor == 0:
            return (main,)
        return main, replace(source, start=middle, body=copier.copy(source.body, outer.place + 1, {}))
