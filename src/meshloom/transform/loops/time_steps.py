"""Unrolls a loop round sweeps that each write the same elements in every iteration, such as a stencil's time loop.

Each time step then writes a *version* of each array, which starts as a copy of the one before. So once the sweeps are
fused, each hands its rows on to the next, and no memory unit has two steps' stores.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from meshloom.analysis import variables
from meshloom.analysis.polyhedra import AffineLoop, Piece, Polyhedra, flows_within, size, users
from meshloom.ir import walk
from meshloom.ir.affine import Affine, linear, single, spelled
from meshloom.ir.function import Apply, ArrayVar, Const, For, If, Load, Stmt, Store, Var
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.transform.loops.names import FreshNames
from meshloom.transform.loops.statements import Copier, StandIn
from meshloom.transform.loops.unrolling import length


def pipelined(nest: Polyhedra, factor: int, streamed: bool = False) -> Rewrite | None:
    """Usually the versions are filled once, before the loop, and the last is the source's array. If `streamed`, they
    are filled afresh in each iteration, and the source's arrays are only copied in at its start and out at its end.
    Then no version outlives an iteration, and all can shrink to line buffers."""
    function, source = nest.function, nest.function.body[nest.start]
    if not isinstance(source, For) or not nest.pieces or not nest.pieces[0].loops:
        return None
    loop, written = nest.pieces[0].loops[0], sorted(variables.stored(source.body) - nest.temporaries)
    if (fresh := _fresh_loads(nest, loop, written)) is None:
        return None
    steps, count = _TimeSteps(nest, source, fresh, factor, streamed), length(loop) or 0
    body = [each for step in range(factor) for each in steps.step(step)]
    middle = Const(loop.start.const + (count - count % factor) * loop.step)
    before, body = ([], [*steps.filled(), *body, *steps.copied_out()]) if streamed else (steps.filled(), body)
    main = replace(source, stop=middle, step=loop.step * factor, body=tuple(body))
    rest = replace(source, start=middle, body=steps.copier.copy(source.body, loop.place + 1, {}))
    note = f"the loop at line {source.span.line} is unrolled {factor} times, each with its own {' and '.join(written)}"
    made = (*before, main, *([rest] if count % factor else []))
    return steps.copier.step(function, range(nest.start, nest.stop), made, steps.added, [note])


class _TimeSteps:
    """Step number n writes version n of an array, and the first step reads the last version."""

    def __init__(self, nest: Polyhedra, source: For, fresh: dict[str, int], factor: int, streamed: bool) -> None:
        self._nest, self._source, self._fresh, self._streamed = nest, source, fresh, streamed
        self._names, self.copier, self.added = FreshNames(nest.function), Copier(), list[ArrayVar]()
        self._arrays = {array.name: array for array in nest.function.arrays}
        self._versions = {
            name: [self._local(name) for _ in range(factor + 1)]
            if streamed
            else [*(self._local(name) for _ in range(factor - 1)), self._arrays[name]]
            for name in sorted(fresh)
        }

    def _local(self, name: str) -> ArrayVar:
        array = self._arrays[name]
        self.added.append(ArrayVar(self._names.fresh(name), array.precision, array.shape, "local"))
        return self.added[-1]

    def filled(self) -> list[Stmt]:
        """Copies the source's arrays to the versions that start from them."""
        starting = slice(-1, None) if self._streamed else slice(-1)
        return [self._copied(self._arrays[name], own[starting]) for name, own in self._versions.items()]

    def step(self, number: int) -> Iterator[Stmt]:
        body, loop = self._source.body, self._nest.pieces[0].loops[0]
        scratch, index = self._scratch(), {loop.var: single(loop.var).shifted(number * loop.step)}
        for at, statement in enumerate(body):
            place = loop.place + 1 + size(body[:at])
            begun = variables.stored([statement]).intersection(self._versions) - variables.stored(body[:at])
            for own in (self._versions[name] for name in sorted(begun) if self._streamed):
                yield self._copied(own[number - 1], [own[number]])

            def stand_in(name: str, writes: bool, place: int = place) -> StandIn | None:
                if name in self._versions:
                    return StandIn(self._versions[name][number if writes or place > self._fresh[name] else number - 1])
                return scratch.get(name)

            (made,) = self.copier.copy((statement,), place, index, stand_in)
            yield self._by_rows(made) if self._streamed else made

    def _scratch(self) -> dict[str, StandIn]:
        """New stand-ins for the arrays and the scalars that each step fills afresh."""
        scalars, private = variables.assigned(self._source.body), users(self._nest.pieces)
        names = sorted(each.name for each in private if each.name in scalars and len(each.private) == 1)
        found = {name: StandIn(replace(scalars[name], name=self._names.fresh(name))) for name in names}
        return found | {name: StandIn(self._local(name)) for name in sorted(self._nest.temporaries)}

    def copied_out(self) -> Iterator[Stmt]:
        """Gives the source's arrays the last step's values, wherever a step stores."""
        span = self._source.span
        for piece in self._nest.pieces:
            for store in (each for each in piece.touches if each.writes and each.variable.name in self._versions):
                name, index = store.variable.name, tuple(spelled(axis, span) for axis in store.axes if axis)
                copy: Stmt = Store(name, index, Load(self._versions[name][-2].name, index, span), span)
                for guard in piece.guards:
                    copy = If(Apply("le", (Const(0), spelled(guard, span)), span), (copy,), (), span)
                for loop in reversed(piece.loops[1:]):
                    copy = For(loop.var, spelled(loop.start, span), spelled(loop.stop, span), loop.step, (copy,), span)
                yield self._by_rows(copy)

    def _copied(self, array: ArrayVar, copies: list[ArrayVar]) -> Stmt:
        index, span = tuple(Var(self._names.fresh("index"), "int") for _ in array.shape), self._source.span
        body: Body = tuple(Store(each.name, index, Load(array.name, index, span), span) for each in copies)
        return walk.in_loops([each.name for each in index], array.shape, body, span)[0]

    def _by_rows(self, statement: Stmt) -> Stmt:
        """Work on one row, such as a boundary's, gets a loop over just that row, so that it can join the sweeps'."""
        stores = (each for each in walk.statements([statement]) if isinstance(each, Store) and each.index)
        rows = {linear(each.index[0]) for each in stores}
        if len(rows) != 1 or (row := rows.pop()) is None or row.terms:
            return statement
        return For(self._names.fresh("row"), Const(row.const), Const(row.const + 1), 1, (statement,), statement.span)


def _fresh_loads(nest: Polyhedra, loop: AffineLoop, written: list[str]) -> dict[str, int] | None:
    """For each array, the number of the last statement that stores to it. Loads after that see this iteration's
    values, and the others must see only the last one's. None where that is not so."""
    everything, found = list(walk.statements(nest.function.body)), {}
    for variable, uses in users(nest.pieces).items():
        stores = [(piece, touch) for piece, touch in uses if touch.writes]
        if variable.name in nest.temporaries and not variable.private:
            return None
        if variable.name not in written:
            continue
        if not all(touch.certain and loop.var not in _variables(piece, touch.axes) for piece, touch in stores):
            return None
        last = max((piece.loops[1].place if piece.loops[1:] else piece.place) for piece, _ in stores)
        found[variable.name] = max(
            last + size([everything[last]]) - 1, *(piece.place + size(piece.body) - 1 for piece, _ in stores)
        )
        early = [(piece, touch) for piece, touch in uses if not touch.writes and piece.place <= found[variable.name]]
        if any(
            flows_within(*store, *load, 1) or (store[0] is load[0] and len(store[0].body) > 1)
            for store in stores
            for load in early
        ):
            return None
    return found


def _variables(piece: Piece, axes: tuple[Affine | None, ...]) -> Iterator[str]:
    """Those that decide which elements a piece touches."""
    for form in (*axes, *piece.guards, *(end for loop in piece.loops for end in (loop.start, loop.stop))):
        yield from form.unknowns if form else ()
