"""Unrolls loops. The copies of a body get units and copies of their arrays of their own, so they run at once."""

from collections.abc import Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from meshloom.analysis import variables
from meshloom.analysis.polyhedra import AffineLoop, Footprint, Piece, Polyhedra, flows_within, size, users
from meshloom.errors import Span
from meshloom.ir import walk
from meshloom.ir.affine import Affine, linear, single, spelled
from meshloom.ir.function import Apply, ArrayVar, Const, For, If, Load, Stmt, Store, Var
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.transform.loops.names import FreshNames
from meshloom.transform.loops.statements import Copier, Home


def length(loop: AffineLoop) -> int | None:
    return None if loop.start.terms or loop.stop.terms else len(range(loop.start.const, loop.stop.const, loop.step))


def gathering_loops(nest: Polyhedra) -> list[AffineLoop]:
    """The innermost loops that store nothing. A memory unit takes one store a cycle, but loads can have copies."""
    everything = list(walk.statements(nest.function.body))
    inner = dict.fromkeys(piece.loops[-1] for piece in nest.pieces if piece.loops and abs(piece.loops[-1].step) == 1)
    bodies = {loop: walk.blocks(everything[loop.place])[0] for loop in inner}
    return [loop for loop, body in bodies.items() if not walk.loops(body) and not variables.stored(body)]


def unrolled(nest: Polyhedra, factors: Mapping[AffineLoop, int]) -> Rewrite:
    """Each iteration of these loops does so many of the source's. A second loop does what is left over."""
    function, copier, notes = nest.function, Copier(), []
    by_place = {loop.place: loop for loop in factors}

    def block(body: Body, first: int) -> Body:
        made: list[Stmt] = []
        for at, statement in enumerate(body):
            place = first + size(body[:at])
            if isinstance(statement, For) and (loop := by_place.get(place)):
                notes.append(f"the loop at line {statement.span.line} is unrolled {factors[loop]} times")
                made += _unrolled(statement, loop, factors[loop], copier)
            elif any(place < inner < place + size([statement]) for inner in by_place):
                made.append(walk.with_blocks(statement, partial(block, first=place + 1)))
            else:
                made += copier.copy((statement,), place, {})
        return tuple(made)

    body = block(function.body[nest.start : nest.stop], size(function.body[: nest.start]))
    return copier.step(function, range(nest.start, nest.stop), body, [], notes)


def _unrolled(source: For, loop: AffineLoop, factor: int, copier: Copier) -> Body:
    count, span = length(loop), source.span
    if count is not None and count <= factor:
        values = (loop.start.shifted(at * loop.step) for at in range(count))
        return tuple(each for value in values for each in copier.copy(source.body, loop.place + 1, {loop.var: value}))
    values = (single(loop.var).shifted(at * loop.step) for at in range(factor))
    body = tuple(each for value in values for each in copier.copy(source.body, loop.place + 1, {loop.var: value}))
    main = replace(
        source, stop=spelled(loop.stop.shifted((1 - factor) * loop.step), span), step=loop.step * factor, body=body
    )
    rest = replace(source, body=copier.copy(source.body, loop.place + 1, {}))
    if count is not None:
        return main, *[replace(rest, start=Const(loop.start.const + (count - count % factor) * loop.step))] * bool(
            count % factor
        )
    left = Apply("mod", (spelled(loop.stop.plus(loop.start, -1).times(loop.step), span), Const(factor)), span)
    start = Apply("sub" if loop.step > 0 else "add", (source.stop, left), span)
    return main, replace(rest, start=Apply("max" if loop.step > 0 else "min", (source.start, start), span))


def pipelined(nest: Polyhedra, factor: int, streamed: bool = False) -> Rewrite | None:
    """Unrolls a loop round sweeps that each write the same elements in every iteration, such as a stencil's time loop.

    Each copy of the body but the last writes arrays of its own, which start as copies of the source's. So once the
    sweeps are fused, each hands its rows on to the next, and no memory unit has two writers at once.

    If `streamed`, those copies are made afresh in each iteration, each from the one before, and the source's arrays
    are only copied in at its start and out at its end. All the others can then shrink to line buffers.
    """
    function, source = nest.function, nest.function.body[nest.start]
    if not isinstance(source, For) or not nest.pieces or not nest.pieces[0].loops:
        return None
    loop, arrays = nest.pieces[0].loops[0], {array.name: array for array in function.arrays}
    written = sorted(variables.stored(source.body) - nest.temporaries)
    if (fresh := _fresh_loads(nest, loop, written)) is None:
        return None
    names, copier, span = FreshNames(function), Copier(), source.span

    def local(name: str) -> ArrayVar:
        return ArrayVar(names.fresh(name), arrays[name].precision, arrays[name].shape, "local")

    # An array's last version is the one that the first copy of the body reads.
    versions = {name: [local(name) for _ in range(factor + streamed - (not streamed))] for name in written}
    added = [each for own in versions.values() for each in own]
    for name in () if streamed else written:
        versions[name].append(arrays[name])
    scratch = [
        {name: replace(arrays[name], name=names.fresh(name)) for name in sorted(nest.temporaries)}
        for _ in range(factor)
    ]
    body = [_copied(arrays[name], versions[name][-1:], names, span) for name in written if streamed]
    for copy in range(factor):
        for at, statement in enumerate(source.body):
            place = loop.place + 1 + size(source.body[:at])
            begun = variables.stored([statement]).intersection(written) - variables.stored(source.body[:at])
            for own in (versions[name] for name in sorted(begun) if streamed):
                body.append(_copied(own[copy - 1], [own[copy]], names, span))

            def home(name: str, writes: bool, copy: int = copy, place: int = place) -> Home | None:
                if name in versions:
                    return Home(versions[name][copy if writes or place > fresh[name] else copy - 1])
                return Home(scratch[copy][name]) if name in scratch[copy] else None

            (made,) = copier.copy((statement,), place, {loop.var: single(loop.var).shifted(copy * loop.step)}, home)
            body.append(_by_rows(made, names) if streamed else made)
    for piece in nest.pieces if streamed else ():
        stores = (touch for touch in piece.touches if touch.writes and touch.variable.name in versions)
        back = (_copied_back(piece, each, versions[each.variable.name][factor - 1], span) for each in stores)
        body += (_by_rows(each, names) for each in back)
    count = length(loop) or 0
    middle = Const(loop.start.const + (count - count % factor) * loop.step)
    rest = replace(source, start=middle, body=copier.copy(source.body, loop.place + 1, {}))
    main = replace(source, stop=middle, step=loop.step * factor, body=tuple(body))
    starts = (_copied(arrays[name], versions[name][:-1], names, span) for name in written if not streamed)
    added += [each for own in scratch for each in own.values()]
    notes = [f"the loop at line {span.line} is unrolled {factor} times, each with its own {' and '.join(written)}"]
    return copier.step(
        function, range(nest.start, nest.stop), (*starts, main, *[rest] * bool(count % factor)), added, notes
    )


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


def _copied(array: ArrayVar, copies: list[ArrayVar], names: FreshNames, span: Span) -> Stmt:
    index = tuple(Var(names.fresh("index"), "int") for _ in array.shape)
    body: Body = tuple(Store(each.name, index, Load(array.name, index, span), span) for each in copies)
    for var, stop in reversed(list(zip(index, array.shape, strict=True))):
        body = (For(var.name, Const(0), Const(stop), 1, body, span),)
    return body[0]


def _by_rows(statement: Stmt, names: FreshNames) -> Stmt:
    """Work on one row, such as a boundary's, gets a loop over just that row, so that it can join the sweeps'."""
    rows = {linear(each.index[0]) for each in walk.statements([statement]) if isinstance(each, Store) and each.index}
    if len(rows) != 1 or (row := rows.pop()) is None or row.terms:
        return statement
    return For(names.fresh("row"), Const(row.const), Const(row.const + 1), 1, (statement,), statement.span)


def _copied_back(piece: Piece, store: Footprint, version: ArrayVar, span: Span) -> Stmt:
    """Gives the source's array a version's values, wherever a store of the piece goes in one outermost iteration."""
    index = tuple(spelled(axis, span) for axis in store.axes if axis)
    copy: Stmt = Store(store.variable.name, index, Load(version.name, index, span), span)
    for guard in piece.guards:
        copy = If(Apply("le", (Const(0), spelled(guard, span)), span), (copy,), (), span)
    for loop in reversed(piece.loops[1:]):
        copy = For(loop.var, spelled(loop.start, span), spelled(loop.stop, span), loop.step, (copy,), span)
    return copy
