"""Predictive commoning: what one iteration stores and the next loads is carried in a scalar."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.analysis.polyhedra import AffineLoop, Piece, Polyhedra
from meshloom.ir import walk
from meshloom.ir.affine import Affine, single, spelled
from meshloom.ir.function import Assign, Expr, For, Load, Stmt, Store, Var
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.transform.loops.names import FreshNames
from meshloom.transform.loops.statements import Copier

_KINDS = (Precision.Fp32, Precision.Int32, Precision.Int64)
"""A scalar holds an element of these whole."""


class _Carried(NamedTuple):
    """In each iteration of its last loop, a `piece` stores `array[stored]`, which is `before` in the next."""

    piece: Piece
    array: str
    stored: tuple[Affine, ...]
    before: tuple[Affine, ...]


def carried_on(nest: Polyhedra, places: Collection[int]) -> Rewrite | None:
    """For those of the loops with these statement numbers that load what they stored last time."""
    copier, names, notes = Copier(), FreshNames(nest.function), []
    found = {each.piece.loops[-1].place: each for each in _carried(nest) if each.piece.loops[-1].place in places}

    def rewritten(loop: For, place: int) -> Body:
        carried, span = found[place], loop.span
        own, array = carried.piece.loops[-1], next(x for x in nest.function.arrays if x.name == carried.array)
        scalar = Var(names.fresh(array.name), "float" if array.precision.is_float else "int")

        def held(part: Expr) -> Expr:
            index = [nest.form(each, carried.piece.loops) for each in part.index] if isinstance(part, Load) else []
            if isinstance(part, Load) and (part.array, *index) == (array.name, *carried.before):
                return scalar
            return walk.with_children(part, held)

        def taken(index: Iterator[Affine] | tuple[Affine, ...]) -> Stmt:
            return Assign(scalar, Load(array.name, tuple(spelled(axis, span) for axis in index), span), span)

        copies = copier.copy(loop.body, place + 1, {})
        body = [copier.changed(each, *walk.rewritten((each,), held)) for each in copies]
        notes.append(f"the loop at line {span.line} carries its last element of {array.name}")
        first = taken(axis.substituted({own.var: own.start}) for axis in carried.before)
        return first, replace(loop, body=(*body, taken(carried.stored)))

    body = copier.with_loops(nest, found.keys(), rewritten)
    return copier.step(nest.function, range(nest.start, nest.stop), body, [], notes) if notes else None


def _carried(nest: Polyhedra) -> Iterator[_Carried]:
    """The store must be the loop's only one to its array, and the first load's element must exist."""
    arrays = {array.name: array for array in nest.function.arrays if array.precision in _KINDS}
    for piece in (piece for piece in nest.pieces if piece.loops and not piece.guards):
        loop = piece.loops[-1]
        touches = [touch for each in nest.pieces if loop in each.loops for touch in each.touches]
        for store in (each for each in piece.body if isinstance(each, Store) and each.array in arrays):
            own = [touch for touch in touches if touch.variable.name == store.array]
            writes = [each for each in walk.statements(_body(nest, loop)) if isinstance(each, Store)]
            index = tuple(filter(None, (nest.form(each, piece.loops) for each in store.index)))
            before = tuple(axis.substituted({loop.var: single(loop.var).shifted(-loop.step)}) for axis in index)
            is_alone = sum(each.array == store.array for each in writes) == 1 and len(index) == len(store.index)
            if is_alone and before != index and any(touch.axes == before and not touch.writes for touch in own):
                first = (piece.text(axis.substituted({loop.var: loop.start}), "a") for axis in before)
                inside = (
                    f"0 <= {axis} < {length}" for axis, length in zip(first, arrays[store.array].shape, strict=True)
                )
                outside = Piece(piece.place, (), piece.loops[:-1])
                if outside.points().is_subset(outside.points(*inside)):
                    yield _Carried(piece, store.array, index, before)


def _body(nest: Polyhedra, loop: AffineLoop) -> Body:
    return walk.blocks(list(walk.statements(nest.function.body))[loop.place])[0]
