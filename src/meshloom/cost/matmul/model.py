"""The cycles of a product, in closed form, for one schedule or for many at once.

The run is sampled at eight tiles, whatever its length. Each is done at the latest of: the sample before it plus the
compute between them, and the arrival of its own operands plus its compute. The run ends when the stores that follow a
sample have drained.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from meshloom.cost.matmul.flows import largest, together
from meshloom.cost.matmul.plan import ProductPlan
from meshloom.cost.matmul.problem import Many
from meshloom.cost.matmul.sample_tiles import SampleTile, results_before, sample_tiles
from meshloom.cost.matmul.throughput import Pace, panel_stall


class Passed(NamedTuple):
    """A sample, when its tile is done, and the cycles that memory has stood `idle` by the time it has brought so much
    of the `outer` and the `inner` operand."""

    sample: SampleTile
    done: Many
    idle: Many
    outer: Many
    inner: Many


class Model(ProductPlan):
    """`cycles` is the whole run."""

    @cached_property
    def cycles(self) -> Many:
        return self.problem.target.timing.startup_cycles + largest(*self._paths())

    @property
    def least_cycles(self) -> Many:
        """The two plainest paths alone: far quicker to work out, and close for any schedule that is any good."""
        head = self.time_to(self.outer.first_tile * self.first_chunk, self.inner.first_tile * self.first_chunk, 0)
        first_tile = self.time_to(self.outer.first_tile, self.inner.first_tile, 0)
        computing = np.maximum(
            head + self._pace(self.tiling.tiles, started=True), first_tile + self.computing - self.tile
        )
        computing = computing + (self.tiling.panels / self.one - 1) * panel_stall(self)
        loading = self.time_to(self.outer.total, self.inner.total, 0) + self.last_step
        return np.maximum(
            np.maximum(computing, loading) + self.latency.load + self.tail, self.moving + self.latency.store
        )

    def _paths(self) -> Iterator[Many]:
        latency, stall = self.latency, panel_stall(self)
        past: list[Passed] = []
        for sample in sample_tiles(self):
            previous = past[-1].done + self._pace(np.maximum(0, sample.tile - past[-1].sample.tile - 1)) if past else 0
            first_chunk, _ = self._ready(sample, 1 - self.first_chunk, previous, past)
            last_chunk, rooms = self._ready(sample, 0, previous, past)
            if not past:
                head = first_chunk
            done = largest(
                head + self._pace(sample.tile + 1, started=True),
                first_chunk + self._pace(1, started=True),
                last_chunk + self.last_step,
                self._slot_freed(sample, past) + self.last_step,
                *(
                    each.done + self._pace(sample.tile - each.sample.tile) + (sample.panel - each.sample.panel) * stall
                    for each in past
                ),
            )
            if past:
                done = np.where(sample.tile > past[-1].sample.tile, done, past[-1].done)
            # Until this tile is done, memory can only fill the empty slots and store the earlier results.
            idle = np.maximum(past[-1].idle if past else 0, done + latency.spill - self.time_to(*rooms, sample.stored))
            past.append(Passed(sample, done, idle, *rooms))
            funnelling = (self.tiling.tiles - 1 - sample.tile) * self.slowest_funnel + self.tail
            storing = latency.product + self.funnel + together((self.result, 1 - sample.stored)) + latency.store
            yield done + np.maximum(storing, funnelling)
        yield idle + self.moving + latency.store

    def _ready(
        self, sample: SampleTile, to_come: Many, previous: Many, past: list[Passed]
    ) -> tuple[Many, tuple[Many, Many]]:
        """When all but the share `to_come` of a tile's new operands are in their buffers, and how much of each operand
        there is room for by then. `previous` is the earliest that the tile before is done."""
        s, latency, outer, inner = self.s, self.latency, self.outer, self.inner
        outer_now, inner_now = sample.outer - to_come * sample.new_outer, sample.inner - to_come * sample.new_inner
        outer_room = outer.room(np.where(s.keeps, sample.panel_start, outer_now - outer.block))
        inner_room = inner.room(np.where(s.panel > 1, sample.inner - inner.first_tile, inner_now - inner.block))
        waited = largest(
            0, *(each.idle * ((outer_now > each.outer + 1e-9) | (inner_now > each.inner + 1e-9)) for each in past)
        )
        # Streams share alike, so the operand that needs less runs ahead meanwhile.
        pace = inner.flow.own / outer.flow.own
        loads = (
            np.maximum(outer_now, np.minimum(outer_room, inner_now * pace)),
            np.maximum(inner_now, np.minimum(inner_room, outer_now / pace)),
        )
        if not past:
            return self.arrival(*loads, 0), (outer_room, inner_room)
        loaders = np.maximum(
            1, outer.flow.streams * (sample.new_outer > 0) + inner.flow.streams * (sample.new_inner > 0)
        )

        def stored_beside(loaded: Many, done: Many) -> Many:
            """Results that are stored while loads go on until `loaded`, from a tile that is `done`."""
            overlap = (
                loaded + latency.doubt * (loaded - waited) / (sample.tile + 1) - done - latency.product - self.funnel
            )
            return np.maximum(0, overlap) * self._store_rate / loaders

        earlier = np.minimum(sample.stored_earlier, stored_beside(waited + self.time_to(*loads, 0), past[0].done))
        loaded = waited + self.time_to(*loads, earlier)
        a_tile_ago = loaded + latency.load + self.last_step - self.moving / self.tiling.tiles * (1 - to_come)
        previous = np.maximum(previous, a_tile_ago * (sample.tile - past[-1].sample.tile > 1))
        stored = earlier + np.minimum(sample.stored - sample.stored_earlier, stored_beside(loaded, previous))
        return waited + self.arrival(*loads, stored), (outer_room, inner_room)

    def _slot_freed(self, sample: SampleTile, past: list[Passed]) -> Many:
        """When the results that a tile's own will replace in the collectors have been stored."""
        latency, replaced = self.latency, sample.tile - self.s.c_depth * (1 + self.s.funnels)
        stored = results_before(self, np.maximum(0, replaced + 1))
        ends = (
            (each.done + together((self.result, np.maximum(0, stored - each.sample.stored))))
            * (replaced >= each.sample.tile)
            for each in past[:3]
        )
        return (largest(0, *ends) + latency.product + self.funnel + latency.store + latency.credit) * (replaced >= 0)

    @cached_property
    def _store_rate(self) -> Many:
        """Results that are stored for each cycle of one stream's loading beside them."""
        return self.result.streams / together((self.result, 1))

    @cached_property
    def _pace(self) -> Callable[..., Many]:
        return Pace(self).cycles
