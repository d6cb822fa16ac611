"""Constant masks that are a triangle or a band, as tests on indexes: they take no memory, and blocks can be skipped."""

from functools import partial, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from meshloom.analysis.masks import HIDING
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue, Host, scalar
from meshloom.frontend.onnx.call import NodeCall, is_known, known_number
from meshloom.ir.function import Expr
from meshloom.ir.layout import Layout

MAX_ELEMENTS = 2**27


class Diagonals(NamedTuple):
    """The points whose column, less their row, is from `low` to `high`. None is no limit."""

    low: int | None
    high: int | None

    def tests(self, row: Expr, column: Expr) -> list[Expr]:
        def shifted(by: int) -> Expr:
            return scalar("add", row, by) if by else row

        below = [] if self.high is None else [scalar("le", column, shifted(self.high))]
        return below + ([] if self.low is None else [scalar("le", shifted(self.low), column)])


def outside_band(builder: GraphBuilder, scores: GraphValue, band: Diagonals, fill: float) -> Layout:
    """The scores, with `fill` outside a band of their last two axes."""

    def masked(score: Expr, row: Expr, column: Expr) -> Expr:
        return scalar("fselect", reduce(partial(scalar, "and"), band.tests(row, column)), score, fill)

    return builder.map(masked, scores, *(builder.positions(scores.shape, axis) for axis in (-2, -1)))


def by_indexes(builder: GraphBuilder, call: NodeCall) -> Layout | None:
    """The result of a Where or an Add that only hides the scores outside a band."""
    if call.op == "Where":
        mask, *sides = call.inputs
        hides = (fill := known_number(sides[0])) is not None
        scores, fill = (sides[1], fill) if hides else (sides[0], known_number(sides[1]))
        found = fill is not None and fill <= HIDING and _band_of(call, scores, mask, hides)
        return outside_band(builder, scores, found[0], fill or 0.0) if found else None
    scores, mask = sorted(call.inputs, key=lambda value: isinstance(value, Host))
    added = builder.kind(scores) == "float" and _band_of(call, scores, mask, hides=True)
    return outside_band(builder, scores, *added) if added and added[1] <= HIDING else None


def _band_of(call: NodeCall, scores: GraphValue, mask: GraphValue, hides: bool) -> tuple[Diagonals, float] | None:
    """Every layer of a model may read the same mask, so each is examined once."""
    shape, examined = call.shape, call.model.masks
    if not isinstance(scores, Layout) or scores.shape != shape or not is_known(mask):
        return None
    if len(shape) < 2 or mask.shape[-2:] != shape[-2:] or not prod(shape[-2:]) == prod(mask.shape) <= MAX_ELEMENTS:
        return None
    if 1 < shape[-2] <= shape[-1] and (mask, hides) not in examined:
        examined[mask, hides] = _band(mask, hides)
    band: tuple[Diagonals, float] | None = examined.get((mask, hides))
    return band


def _band(mask: Host, hides: bool) -> tuple[Diagonals, float] | None:
    """Where a matrix is zero if it `hides`, and else where it is not; and the one value that it has elsewhere."""
    values = mask.value({}).reshape(mask.shape[-2:])
    visible, (rows, columns) = (values == 0) == hides, values.shape
    if not visible[0].any() or not visible[-1].any():
        return None
    low, high = int(np.flatnonzero(visible[-1])[0]) - (rows - 1), int(np.flatnonzero(visible[0])[-1])
    if visible.all() or np.any(visible != (np.tri(rows, columns, high, bool) & ~np.tri(rows, columns, low - 1, bool))):
        return None
    others = values[~visible]
    band = Diagonals(low if low > 1 - rows else None, high if high < columns - 1 else None)
    return (band, float(others[0])) if np.all(others == others[0]) else None
