"""Runs the statement instances of some loop nests in another order, with the storage that this needs."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import inf

from meshloom.analysis.polyhedra import Piece, Polyhedra, Variable, dependences, pairs
from meshloom.ir import walk
from meshloom.ir.affine import Affine, single
from meshloom.ir.function import ArrayVar, Function
from meshloom.ir.rewrites import Rewrite
from meshloom.transform.loops.generation import LoopGenerator, Unwritable, times_of
from meshloom.transform.loops.names import FreshNames
from meshloom.transform.loops.recent_values import kept_apart
from meshloom.transform.loops.schedules import Band, Freedom, Outline, best_schedule, in_one_pass, ties
from meshloom.transform.loops.storage import stand_ins

MAX_PIECES = 24
MAX_SWEEPS = 40
"""Sweeps that are only fused, in their order, leave the search less to try."""
_PROMISE = 1.1


def reschedules(function: Function, start: int, stop: int, outline: Outline, fusing: bool = False) -> Iterator[Rewrite]:
    """The forms of all the `orders`."""
    return (form for forms in orders(function, start, stop, outline, fusing) for form in forms)


def orders(
    function: Function, start: int, stop: int, outline: Outline, fusing: bool = False
) -> Iterator[list[Rewrite]]:
    """Other orders of the top-level statements `start` to `stop`: first with every scalar still a scalar, then with
    copies where those promise more, then split round a pivot or at a diagonal. With `fusing`, only one that is a
    single nest. Each has a form for each way to keep its values.

    Only `function.sizes` are taken as constants.
    """
    nest, least = Polyhedra(function, start, stop), inf
    pieces = nest.running_pieces()
    split = [] if fusing else [part for piece in pieces for part in _split(piece)]
    searches = [(pieces, True)]
    if ties(pieces) and not fusing:
        searches.append((pieces, False))
    if len(split) > len(pieces):
        searches.append((split, False))
    for each, tied in searches:
        nodes, cycles = best_schedule(each, outline, tied) if 0 < len(each) <= MAX_PIECES else ((), inf)
        if cycles < least and (len(nodes) == 1 or not fusing):
            least = cycles / _PROMISE
            notes = [f"line {part.body[0].span.line} is split round a pivot" for part in each if part not in pieces]
            forms = [form for recent in (False, True) if (form := _rewrite(nest, each, nodes, outline, notes, recent))]
            yield from [forms] if forms else ()
    halves = {} if fusing else {piece: found for piece in pieces if (found := _halves(piece))}
    parts = [part for piece in pieces for part in halves.get(piece, [piece])]
    if halves and len(parts) <= MAX_PIECES:
        nodes, cycles = best_schedule(
            parts, outline, True, dict(item for each in halves.values() for item in each.items())
        )
        notes = [f"line {piece.body[0].span.line} is split at the diagonal" for piece in halves]
        if cycles < least and (form := _rewrite(nest, parts, nodes, outline, notes)):
            yield [form]


def fused_sweeps(
    function: Function, place: int, outline: Outline, kept: Container[str], freedom: Freedom
) -> Rewrite | None:
    """The loop at `place` with the nests inside it fused. The `kept` arrays get no copies."""
    nest = Polyhedra(function, place, place + 1, kept)
    pieces = nest.running_pieces()
    nodes = best_schedule(pieces, outline, tied=True, freedom=freedom)[0] if 0 < len(pieces) <= MAX_SWEEPS else ()
    return _rewrite(nest, pieces, nodes, outline, []) if nodes else None


def streamed_once(function: Function, start: int, stop: int, outline: Outline, array: str) -> Rewrite | None:
    """The top-level statements `start` to `stop`, with one pass down the rows of an array for all that use it."""
    nest = Polyhedra(function, start, stop)
    pieces = nest.running_pieces()
    leading: dict[Piece, str] = {}
    for piece in pieces:
        for row in (touch.axes[0] for touch in piece.touches if touch.variable.name == array):
            if not row or len(row.terms) != 1 or leading.setdefault(piece, row.unknowns[0]) != row.unknowns[0]:
                return None
    nodes = in_one_pass(pieces, outline, leading) if leading and len(pieces) <= MAX_PIECES else ()
    return _rewrite(nest, pieces, nodes, outline, []) if nodes else None


def _split(piece: Piece) -> list[Piece]:
    """Cuts a piece round a pivot: where it stores `a[j]` and loads `a[k]`, into j < k, j = k and j > k. The
    dependence is then between the parts, and the large ones are parallel."""
    gaps: dict[Affine, None] = {}
    levels = {loop.var: level for level, loop in enumerate(piece.loops)}
    for store, load in product(piece.touches, repeat=2):
        if store.writes and not load.writes and store.variable == load.variable:
            for stored, loaded in zip(store.axes, load.axes, strict=True):
                if stored and loaded and len(stored.terms) == 1 and abs(stored.terms[0][1]) == 1:
                    level = levels[stored.terms[0][0]]
                    if all(levels[term] < level for term in loaded.unknowns) and _is_carried(piece, level):
                        gaps[stored.plus(loaded, -1)] = None
    parts = [piece]
    for gap in list(gaps)[:2]:
        sides = (gap.times(-1).shifted(-1),), (gap, gap.times(-1)), (gap.shifted(-1),)
        parts = [replace(part, guards=(*part.guards, *side)) for part in parts for side in sides]
    return [part for part in parts if not part.points().is_empty()]


def _halves(piece: Piece) -> dict[Piece, str]:
    """Where each pass of an outer loop updates a corner of a matrix from its other elements: the part below the
    diagonal, which can be finished a column at a time, and the rest, a row at a time. Each has that loop's variable."""
    inner = {single(loop.var): loop.var for loop in piece.loops[1:]}
    if len(inner) != 2 or not any(loop.start.terms for loop in piece.loops):
        return {}
    for store, load in product(piece.touches, repeat=2):
        if store.writes and store.variable == load.variable and store.axes != load.axes and len(store.axes) == 2:
            row, column = store.axes
            if row and column and {row, column} == inner.keys():
                sides = (row.plus(column, -1).shifted(-1), inner[column]), (column.plus(row, -1), inner[row])
                parts = {replace(piece, guards=(*piece.guards, guard)): var for guard, var in sides}
                return {part: var for part, var in parts.items() if not part.points().is_empty()}
    return {}


def _is_carried(piece: Piece, level: int) -> bool:
    same = (f"a{outer} = b{outer}" for outer in range(level))
    found = dependences(piece, piece)
    return found is not None and not found.is_disjoint(pairs(piece, piece, *same, f"a{level} != b{level}"))


def _rewrite(
    nest: Polyhedra,
    pieces: Sequence[Piece],
    nodes: Sequence[Band | Piece],
    outline: Outline,
    notes: list[str],
    recent: bool = False,
) -> Rewrite | None:
    """None if it would change nothing, or cannot be written. With `recent`, a large array's last few wavefronts get a
    small one of their own."""
    function, names = nest.function, FreshNames(nest.function)
    apart = kept_apart(nest, nodes, names, outline.memory) if recent else None
    if recent and not apart:
        return None
    if (moved := stand_ins(nest, pieces, nodes, times_of(nodes), names, outline)) is None:
        return None
    spans = [statement.span for statement in walk.statements(function.body)]
    notes = [*notes, *_changes(nodes, 0, [span.line for span in spans])]
    for variable, new in moved.items():
        if isinstance(new.holder, ArrayVar) and new.ring:
            notes.append(f"{variable.name} becomes a line buffer of {new.holder.shape[0]} rows")
        elif isinstance(new.holder, ArrayVar):
            notes.append(
                f"{variable.name} gets a copy for each {' and '.join(each.unknowns[0] for each in new.prefix)}"
            )
        elif variable.name in nest.temporaries:
            notes.append(f"the array {variable.name} becomes a scalar")
    if apart and Variable(apart.variable.name) in moved:
        return None
    if apart:
        notes.append(f"the latest values of {apart.variable.name} are kept apart")
        nodes, moved = apart.nodes, moved | {apart.variable: apart.ring}
    if not notes:
        return None
    try:
        loops = LoopGenerator(nodes, moved, names, spans, function.arrays)
    except Unwritable:
        return None
    added = [new.holder for new in moved.values() if isinstance(new.holder, ArrayVar)]
    return loops.copier.step(function, range(nest.start, nest.stop), loops.body, added, notes)


def _changes(nodes: Sequence[Band | Piece], depth: int, lines: list[int]) -> Iterator[str]:
    """How the loops differ from the source's."""
    seen: set[int] = set()
    for node in nodes:
        if isinstance(node, Piece):
            continue
        places: dict[int, None] = {}
        for piece, row in node.rows.items():
            loops = [loop for loop in piece.loops if row.coefficient(loop.var)]
            if len(loops) > 1:
                over = " and ".join(loop.var for loop in loops)
                yield f"the loops over {over} at line {lines[loops[0].place]} run as a wavefront"
            elif piece.loops.index(loops[0]) > depth:
                yield f"the loop over {loops[0].var} at line {lines[loops[0].place]} moves out to depth {depth + 1}"
            places[loops[0].place] = None
        if len(own := dict.fromkeys(str(lines[place]) for place in places)) > 1:
            yield f"the loops at lines {', '.join(own)} are fused"
        elif len(places) > 1:
            yield f"the loops at line {', '.join(own)} are fused"
        yield from (f"the loop at line {lines[place]} is distributed" for place in places if place in seen)
        seen |= places.keys()
        yield from _changes(node.children, depth + 1, lines)
