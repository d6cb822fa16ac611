"""The tiles at which the model looks at a run, and how much has been loaded and stored by each."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshloom.cost.matmul.plan import ProductPlan
from meshloom.cost.matmul.problem import Many


class SampleTile(NamedTuple):
    """One tile of the run: its number and its panel's, how much of each operand it needs in all and how much of that
    is new, where its panel starts, and the results that come before it and before the tile before."""

    tile: Many
    panel: Many
    outer: Many
    inner: Many
    new_outer: Many
    new_inner: Many
    panel_start: Many
    stored: Many
    stored_earlier: Many


def sample_tiles(plan: ProductPlan) -> Iterator[SampleTile]:
    """The tiles at which what limits the run may change, in order."""
    panel, last = plan.s.panel, plan.tiling.tiles - 1
    last_panel = last + 1 - panel * plan.tiling.streamed
    tiles = (0, 1, panel - 1, last_panel + panel - 1, last + 1 - 2 * panel, last + 1 - panel, last - 1, last)
    ordered = np.sort(np.clip(np.broadcast_arrays(*tiles), 0, last), axis=0)
    return (_cut(plan, tile) for index, tile in enumerate(ordered) if not index or np.any(tile > ordered[index - 1]))


def _cut(plan: ProductPlan, tile: Many) -> SampleTile:
    s, tiling, one = plan.s, plan.tiling, plan.one
    batch, within, sweep, place = _counters(plan, tile)
    panel = batch * tiling.panels + within
    panel_start = batch * one + within * plan.first_panel
    size = np.minimum(plan.first_panel, one - within * plan.first_panel)
    outer_before, outer = (np.minimum(size, tiles * plan.outer.first_tile) for tiles in (place, place + 1))
    inner_before, inner = (np.minimum(one, tiles * plan.inner.first_tile) for tiles in (sweep, sweep + 1))
    fetches = s.keeps * sweep == 0
    return SampleTile(
        tile,
        panel,
        np.where(
            s.keeps,
            panel_start + np.where(fetches, outer, size),
            plan.outer.total * panel_start + (sweep + 1) * size,
        ),
        panel * one + inner,
        (outer - outer_before) * fetches,
        (inner - inner_before) * (place == 0),
        panel_start,
        results_before(plan, tile),
        results_before(plan, np.maximum(0, tile - 1)),
    )


def _counters(plan: ProductPlan, tile: Many) -> tuple[Many, Many, Many, Many]:
    """A tile's batch, its panel, its sweep and its place in the panel."""
    sweep, place = np.divmod(tile, plan.s.panel)
    panel, sweep = np.divmod(sweep, plan.tiling.streamed)
    return *np.divmod(panel, plan.tiling.panels), sweep, place


def results_before(plan: ProductPlan, tile: Many) -> Many:
    batch, panel, sweep, place = _counters(plan, tile)
    first = panel * plan.s.panel
    along_outer, along_inner = plan.result_shares
    start, here, end = (np.minimum(1, (first + tiles) * along_outer) for tiles in (0, place, plan.s.panel))
    swept, sweeping = (np.minimum(1, tiles * along_inner) for tiles in (sweep, sweep + 1))
    return (batch + start + (end - start) * swept + (here - start) * (sweeping - swept)) * plan.one
