"""Unrolls loops. The copies of a body get units and copies of their arrays of their own, so they run at once."""

from collections.abc import Mapping

from msgspec.structs import replace

from meshloom.analysis import variables
from meshloom.analysis.polyhedra import AffineLoop, Polyhedra
from meshloom.ir import walk
from meshloom.ir.affine import Affine, single, spelled
from meshloom.ir.function import Apply, Const, For
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.transform.loops.statements import Copier

MAX_STATEMENTS = 48
"""In the body of a loop that is unrolled for its recurrence's sake."""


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

    def rewritten(loop: For, place: int) -> Body:
        notes.append(f"the loop at line {loop.span.line} is unrolled {factors[by_place[place]]} times")
        return _unrolled(loop, by_place[place], factors[by_place[place]], copier)

    body = copier.with_loops(nest, by_place.keys(), rewritten)
    return copier.step(function, range(nest.start, nest.stop), body, [], notes)


def _unrolled(source: For, loop: AffineLoop, factor: int, copier: Copier) -> Body:
    count, span = length(loop), source.span

    def copies(first: Affine, number: int) -> Body:
        values = (first.shifted(at * loop.step) for at in range(number))
        return tuple(each for value in values for each in copier.copy(source.body, loop.place + 1, {loop.var: value}))

    if count is not None and count <= factor:
        return copies(loop.start, count)
    body = copies(single(loop.var), factor)
    main = replace(
        source, stop=spelled(loop.stop.shifted((1 - factor) * loop.step), span), step=loop.step * factor, body=body
    )
    rest = replace(source, body=copier.copy(source.body, loop.place + 1, {}))
    if count is not None:
        done = count - count % factor
        return (main,) if done == count else (main, replace(rest, start=Const(loop.start.const + done * loop.step)))
    left = Apply("mod", (spelled(loop.stop.plus(loop.start, -1).times(loop.step), span), Const(factor)), span)
    start = Apply("sub" if loop.step > 0 else "add", (source.stop, left), span)
    return main, replace(rest, start=Apply("max" if loop.step > 0 else "min", (source.start, start), span))
