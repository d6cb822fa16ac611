"""Runs the statement instances of some loop nests in another order, with the storage that this needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from msgspec import structs

from meshloom.analysis.polyhedra import Piece, Polyhedra, dependences, pairs, size
from meshloom.ir import walk
from meshloom.ir.affine import Affine
from meshloom.ir.function import ArrayVar, Function
from meshloom.ir.rewrites import Rewrite
from meshloom.transform.loops.generation import Generator, Unwritable, times_of
from meshloom.transform.loops.names import Names
from meshloom.transform.loops.schedules import Band, Outline, best_schedule
from meshloom.transform.loops.storage import Home, homes

MOST_PIECES = 24


def reschedules(function: Function, start: int, stop: int, chip: Outline) -> Iterator[Rewrite]:
    """Other forms of the top-level statements `start` to `stop`. Only `function.sizes` are taken as constants."""
    nest = Polyhedra(function, start, stop)
    pieces = [piece for piece in nest.pieces if not piece.points().is_empty()]
    split = [part for piece in pieces for part in _split(piece)]
    for each in (pieces, split) if len(split) > len(pieces) else (pieces,):
        nodes = best_schedule(each, chip)[0] if 0 < len(each) <= MOST_PIECES else ()
        if nodes and (step := _rewrite(nest, each, nodes, chip)):
            yield step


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


def _is_carried(piece: Piece, level: int) -> bool:
    same = (f"a{outer} = b{outer}" for outer in range(level))
    found = dependences(piece, piece)
    return found is not None and not found.is_disjoint(pairs(piece, piece, *same, f"a{level} != b{level}"))


def _rewrite(nest: Polyhedra, pieces: Sequence[Piece], nodes: Sequence[Band | Piece], chip: Outline) -> Rewrite | None:
    function, names, times = nest.function, Names(nest.function), times_of(nodes)
    if (moved := homes(nest, pieces, nodes, times, names, chip.integers)) is None:
        return None

    def home(piece: Piece, name: str) -> Home | None:
        return next((moved.get(touch.variable) for touch in piece.touches if touch.variable.name == name), None)

    spans = {place: statement.span for place, statement in enumerate(walk.statements(function.body))}
    notes = list(dict.fromkeys(_changes(nodes, 0, {place: span.line for place, span in spans.items()})))
    notes += [
        f"{name} is split round a pivot"
        for name in {f"line {each.body[0].span.line}" for each in pieces if each.guards}
    ]
    for variable, new in moved.items():
        if isinstance(new.holder, ArrayVar):
            notes.append(
                f"{variable.name} gets a copy for each {' and '.join(each.unknowns[0] for each in new.prefix)}"
            )
        elif variable.name in nest.temporaries:
            notes.append(f"the array {variable.name} becomes a scalar")
    if not notes:
        return None
    try:
        loops = Generator(times, home, names, spans)
    except Unwritable:
        return None
    before = function.body[: nest.start]
    body = (*before, *loops.body, *function.body[nest.stop :])
    used = walk.writes(body) | walk.reads(
        *(each for statement in walk.statements(body) for each in walk.operands(statement))
    )
    arrays = [each for each in function.arrays if each.name in used or each.name not in nest.temporaries]
    arrays += [new.holder for new in moved.values() if isinstance(new.holder, ArrayVar)]
    result = structs.replace(function, arrays=tuple(arrays), body=body, source=None, as_numpy=None)
    return Rewrite("reschedule", result, tuple(dict.fromkeys(notes)), loops.witness(size(before)))


def _changes(nodes: Sequence[Band | Piece], depth: int, lines: dict[int, int]) -> Iterator[str]:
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
        if len(places) > 1:
            yield f"the loops at lines {', '.join(str(lines[place]) for place in places)} are fused"
        yield from (f"the loop at line {lines[place]} is distributed" for place in places if place in seen)
        seen |= places.keys()
        yield from _changes(node.children, depth + 1, lines)
