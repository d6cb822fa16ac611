"""Where private scalars and temporary arrays live under a new schedule: with as few copies as it needs."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import islpy as isl

from meshloom.analysis import variables
from meshloom.analysis.polyhedra import Footprint, Piece, Polyhedra, Variable, users
from meshloom.ir.affine import Affine, single
from meshloom.ir.function import ArrayVar, Var
from meshloom.ir.precision import Precision
from meshloom.transform.loops.names import FreshNames
from meshloom.transform.loops.schedules import Band, Outline
from meshloom.transform.loops.statements import StandIn

MAX_ELEMENTS = 2**24

Uses = list[tuple[Piece, Footprint]]
PieceTimes = Mapping[Piece, Sequence[Affine]]
"""When each instance runs: a vector, of the same length for every piece, that is compared from the left."""


def stand_ins(
    nest: Polyhedra,
    pieces: Sequence[Piece],
    nodes: Sequence[Band | Piece],
    times: PieceTimes,
    names: FreshNames,
    outline: Outline,
) -> dict[Variable, StandIn] | None:
    """The variables that move. None if one would need too many copies."""
    function, found = nest.function, {}
    arrays, scalars = {array.name: array for array in function.arrays}, variables.assigned(function.body)
    for variable, uses in users(pieces).items():
        array, depth = arrays.get(variable.name), len(variable.private)
        if not (depth or variable.name in nest.temporaries):
            continue
        if not array and len({piece.place for piece, _ in uses}) == 1 and depth == len(uses[0][0].loops):
            continue
        exact = all(touch.certain for _, touch in uses)
        rows = _ring(array, uses, nodes, times, outline.memory) if array else None
        is_float = array and exact and array.precision is Precision.Fp32
        if array and is_float and (rows or 1) == 1 and not _clash(uses, times, [], len(array.shape)):
            found[variable] = StandIn(Var(names.fresh(variable.name), "float"))
            continue
        kept = list(range(depth))
        if not array and not _clash(uses, times, []):
            found[variable] = StandIn(Var(names.fresh(variable.name), scalars[variable.name].kind))
            continue
        # Instances need copies of their own, even where one would do for one instance.
        shared = {level for level in kept if variable.private[level].var in _dealt(uses[0][0], nodes)}
        for level in range(depth):
            if level not in shared and not _clash(uses, times, fewer := [each for each in kept if each != level]):
                kept = fewer
        if array and not kept:
            if rows and rows < array.shape[0]:
                ring = ArrayVar(names.fresh(variable.name), array.precision, (rows, *array.shape[1:]), "local")
                found[variable] = StandIn(ring, ring=True)
            continue
        ranges = [_values(uses, variable.private[level].var) for level in kept]
        shape = (*map(len, ranges), *(array.shape if array else ()))
        if prod(shape) > MAX_ELEMENTS:
            return None
        usual = Precision.Fp32 if array or scalars[variable.name].kind == "float" else outline.integers
        copies = ArrayVar(names.fresh(variable.name), array.precision if array else usual, shape, "local")
        prefix = (
            single(variable.private[level].var).shifted(-each.start) for level, each in zip(kept, ranges, strict=True)
        )
        found[variable] = StandIn(copies, tuple(prefix))
    return found


def _dealt(piece: Piece, nodes: Sequence[Band | Piece]) -> Iterator[str]:
    """The variables of the parallel loops at the top of a piece's nest, which may be cut into tiles."""
    for node in nodes:
        if isinstance(node, Band) and piece in node.rows and node.parallel:
            yield from node.rows[piece].unknowns
            yield from _dealt(piece, node.children) if len(node.children) == 1 else ()


def _values(uses: Uses, var: str) -> range:
    ends = []
    for piece in dict.fromkeys(piece for piece, _ in uses):
        level, points = [loop.var for loop in piece.loops].index(var), piece.points()
        ends += [points.dim_min_val(level).to_python(), points.dim_max_val(level).to_python()]
    return range(min(ends), max(ends) + 1)


def _ring(array: ArrayVar, uses: Uses, nodes: Sequence[Band | Piece], times: PieceTimes, memory: int) -> int | None:
    """How many rows a line buffer for an array needs: a power of two, above those that are in use at once. None if the
    array fits a memory unit as it is, or if instances may each take some of its rows."""
    is_small = array.bytes <= memory
    if is_small or any(_dealt(uses[0][0], nodes)) or not all(touch.axes[0] for _, touch in uses):
        return None
    depth = len(uses[0][1].variable.private)
    apart: int = _in_use_together(uses, times, 1).deltas().dim_max_val(depth).to_python()
    return 1 << apart.bit_length()


def _clash(uses: Uses, times: PieceTimes, kept: list[int], axes: int = 0) -> bool:
    """Whether two copies that agree on the loops `kept` are ever in use at once."""
    both = _in_use_together(uses, times, axes)
    for level in kept:
        both = both.equate(isl.dim_type.in_, level, isl.dim_type.out, level)
    return not both.is_subset(isl.Map.identity(both.get_space()))


def _in_use_together(uses: Uses, times: PieceTimes, axes: int) -> isl.Map:
    """The pairs of copies whose times of use overlap. An index on the array's first `axes` also makes a copy."""
    copy_at = None
    for piece, touch in uses:
        copy = touch.cell[: len(touch.variable.private) + axes]
        time, cell = (", ".join(piece.text(form, "a") for form in forms if form) for forms in (times[piece], copy))
        names, facts = ", ".join(piece.names("a")), " and ".join(piece.facts("a")) or "true"
        when, which = (isl.Map(f"{{ [{names}] -> [{text}] : {facts} }}") for text in (time, cell))
        own = when.reverse().apply_range(which)
        copy_at = own if copy_at is None else copy_at.union(own)
    assert copy_at is not None
    used_at = copy_at.coalesce().reverse()
    before = used_at.lex_le_map(used_at)
    return before.intersect(before.reverse())
