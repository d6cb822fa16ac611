"""Keeps the last few wavefronts or rows of a large array in a small one, from which the next are computed.

The large array still gets every store, but no recurrence passes through its chain of memory units, or through DRAM.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from meshloom.analysis.polyhedra import Footprint, Piece, Polyhedra, Variable, users
from meshloom.ir.affine import Affine, single, spelled
from meshloom.ir.function import ArrayVar, Load, Store
from meshloom.transform.loops.names import FreshNames
from meshloom.transform.loops.schedules import Band
from meshloom.transform.loops.statements import StandIn, ring_index

MAX_AGE = 7
"""The most iterations of the outer loop between a store and a load of its element."""
_NO_STATEMENT = -(2**31)
"""The place of a piece that only copies."""

Nodes = tuple[Band | Piece, ...]


class Recent(NamedTuple):
    """A schedule in which a `ring` stands in for a `variable`."""

    nodes: Nodes
    variable: Variable
    ring: StandIn


def kept_apart(nest: Polyhedra, nodes: Sequence[Band | Piece], names: FreshNames, memory: int) -> Recent | None:
    """For the first array of over `memory` bytes that an outer loop computes from its own last few iterations."""
    for at, band in enumerate(nodes):
        for array in nest.function.arrays if isinstance(band, Band) and not band.parallel else ():
            assert isinstance(band, Band)
            uses = users(list(band.rows)).get(Variable(array.name), [])
            if array.bytes > memory and (sweep := _sweep(array, band, uses)) and sweep.ring_bytes <= memory:
                found = sweep.through(names.fresh(array.name))
                return found._replace(nodes=(*nodes[:at], *found.nodes, *nodes[at + 1 :]))
    return None


def _sweep(array: ArrayVar, band: Band, uses: list[tuple[Piece, Footprint]]) -> "_Sweep | None":
    """One store must write a box, an element in each iteration, and each load be a fixed way behind it."""
    stores = [(piece, touch) for piece, touch in uses if touch.writes]
    if len(stores) != 1 or len(uses) < 2 or len(array.shape) < 2:
        return None
    ((writer, store),) = stores
    loops = {single(loop.var): loop for loop in writer.loops}
    is_box = not writer.guards and not any(x.start.terms or x.stop.terms or abs(x.step) > 1 for x in writer.loops)
    if not is_box or len(store.axes) != len(loops) or set(store.axes) != loops.keys() or not store.certain:
        return None
    offsets = []
    for piece, load in (use for use in uses if not use[1].writes):
        gaps = [axis and own and axis.plus(own, -1).constant for axis, own in zip(load.axes, store.axes, strict=True)]
        if piece.loops != writer.loops or band.rows[piece] != band.rows[writer] or None in gaps:
            return None
        offsets.append([gap for gap in gaps if isinstance(gap, int)])
    found = _Sweep(array, band, writer, [axis for axis in store.axes if axis], offsets)
    return found if min(found.ages) > 0 and max(found.ages) <= MAX_AGE else None


class _Sweep:
    """In the `band`, the `writer` stores the element at `axes`, and loads are at `offsets` from there."""

    def __init__(
        self, array: ArrayVar, band: Band, writer: Piece, axes: list[Affine], offsets: list[list[int]]
    ) -> None:
        self._array, self._band, self._writer, self._axes, self._offsets = array, band, writer, axes, offsets
        self._vars = [axis.unknowns[0] for axis in axes]
        self._skew = tuple(map(band.rows[writer].coefficient, self._vars))
        self.ages = [-sum(map(prod, zip(self._skew, offset, strict=True))) for offset in offsets]
        dropped = max(at for at, each in enumerate(self._skew) if each)
        self._shape = (1 << max(self.ages).bit_length(), *array.shape[:dropped], *array.shape[dropped + 1 :])
        self.ring_bytes = prod(self._shape) * array.precision.bytes

    def through(self, name: str) -> Recent:
        array, writer, span = self._array, self._writer, self._writer.body[0].span
        ring = StandIn(ArrayVar(name, array.precision, self._shape, "local"), ring=True, skew=self._skew)
        variable, index = Variable(array.name, writer.loops[:1]), tuple(spelled(axis, span) for axis in self._axes)
        small, large = Load(name, ring_index(ring, index, span), span), Load(array.name, index, span)
        out = Piece(_NO_STATEMENT, (Store(array.name, index, small, span),), writer.loops)

        def moved(piece: Piece) -> Piece:
            own = (x._replace(variable=variable) if x.variable.name == array.name else x for x in piece.touches)
            return replace(piece, touches=tuple(own))

        becomes = {piece: [moved(piece), *[out] * (piece is writer)] for piece in self._band.rows}

        def rebuilt(node: Band | Piece) -> Sequence[Band | Piece]:
            if isinstance(node, Piece):
                return becomes[node]
            rows = {new: row for piece, row in node.rows.items() for new in becomes[piece]}
            return [node._replace(rows=rows, children=tuple(new for each in node.children for new in rebuilt(each)))]

        (band,) = rebuilt(self._band)
        assert isinstance(band, Band)
        for box in self._margins():
            ends = dict(zip(self._vars, box, strict=True))
            loops = (
                x._replace(start=Affine(ends[x.var].start), stop=Affine(ends[x.var].stop), step=1) for x in writer.loops
            )
            margin = Piece(_NO_STATEMENT, (Store(name, small.index, large, span),), tuple(loops))
            inner: Band | Piece = margin
            for var in reversed(self._vars):
                inner = Band({margin: single(var)}, (inner,), parallel=True)
            band = band._replace(rows=band.rows | {margin: self._band.rows[writer]}, children=(inner, *band.children))
        return Recent((band,), variable, ring)

    def _margins(self) -> Iterator[list[range]]:
        """Boxes round the one that is stored, which hold what is loaded from outside it. Each of their elements is
        copied in at the time when it would have been stored."""
        by_var = {loop.var: range(loop.start.const, loop.stop.const, loop.step) for loop in self._writer.loops}
        stored = [by_var[var][:: by_var[var].step] for var in self._vars]
        sides = zip(stored, zip(*self._offsets, strict=True), self._array.shape, strict=True)
        loaded = [
            range(max(0, own.start + min(0, *gaps)), min(size, own.stop + max(0, *gaps))) for own, gaps, size in sides
        ]
        for axis, (own, whole) in enumerate(zip(stored, loaded, strict=True)):
            for side in filter(None, [range(whole.start, own.start), range(own.stop, whole.stop)]):
                yield [*stored[:axis], side, *loaded[axis + 1 :]]
